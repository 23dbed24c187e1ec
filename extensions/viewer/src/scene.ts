// What Python sends: see workbench/views/scene.py. Nodes, ports and tensors are referred to by number; -1 is none.

export type Phase = "dims" | "forward" | "backward";
export type NodeState = "waiting" | "ready" | "done" | "failed" | "stalled" | "blocked";
/** Elements and tokens. */
export type Pair = [number, number];
/** A number, or "NaN", "Infinity" or "-Infinity". */
export type Portable = number | string;

export interface Scene {
  title: string;
  first: number;
  planned: Partial<Record<Phase, number>>;
  nodes: SceneNode[];
  ports: [node: number, input: number, tensor: number, required: number][];
  tensors: Tensor[];
  /** The user's graph; the same with its shape arithmetic; and, if it is small, with its backward nodes. */
  drawings: { plain: Drawing; shapes?: Drawing; backward?: Drawing };
  run: Steps;
  placement?: Placement;
  arena?: Arena;
  comparison?: Comparison;
}

export interface SceneNode {
  name: string;
  op: string;
  backward: boolean;
  origin: number;
  outputs: number[];
}

export interface Tensor {
  name: string;
  shape: string;
  fed?: boolean;
  stream?: boolean;
  /** For a gradient: its tensor, which iteration of it, and whether this is all of it or one reader's part. */
  primal?: number;
  iteration?: number;
  whole?: boolean;
}

export interface Drawing {
  width: number;
  height: number;
  boxes: Box[];
  edges: Edge[];
}

export type Frame = [x: number, y: number, width: number, height: number];

export interface Box {
  /** A tensor enters and leaves a group by an entry or exit. A group that has been opened is a frame. */
  kind: "node" | "input" | "output" | "group" | "frame" | "entry" | "exit";
  name: string;
  title: string;
  lines: string[];
  family: string;
  members: number[];
  /** The weights folded into a node, or the tensor of an input or output. */
  tensors: number[];
  frame: Frame;
  inside?: Drawing;
  /** Of a group: its path, which is the same in every drawing of the graph. */
  key?: string;
}

export interface Edge {
  source: number;
  target: number;
  tensor: number;
  /** The inputs that it leads to; none on the way to an output. */
  ports: number[];
  points: number[];
  label: [x: number, y: number, width: number] | null;
  long: boolean;
}

export interface Steps {
  start: number;
  steps: Step[];
  ended: boolean;
  findings: Finding[];
}

export interface State {
  state: NodeState[];
  fired: number[];
  consumed: Pair[];
  required: Pair[];
  stuck: boolean[];
  produced: Pair[];
  label: string[];
  norm: (Portable | null)[];
  progress: ("pending" | "running" | "finished" | "stalled")[];
}

export type Change = [field: keyof State, index: number, before: unknown, after: unknown];

export interface Words {
  text: string;
  log: string[];
}

export interface Step {
  phase: Phase;
  /** Left out of the scene of a long run. `lines` is the length of their log. */
  words?: Words;
  lines: number;
  changes: Change[];
  node?: number;
  seconds?: number;
  up?: boolean;
}

export interface Finding {
  step: number;
  kind: string;
  severity: "error" | "warning" | "info";
  message: string;
  details: string;
  phase: Phase;
  node: number;
  tensor: number;
  path: number[];
  waiting: number[];
}

export interface DebuggerStatus {
  breakpoints: { text: string; node: string | null; phase: Phase | null }[];
  stopped: string | null;
  /** The node at which it stopped. */
  at: string | null;
}

export interface Placement {
  backends: string[];
  inSeconds: boolean;
  simulated: boolean;
  /** Step n shows the first n. A lane is a backend's number; -1 is none, or the host. */
  decisions: Decision[];
}

export interface Decision {
  task: string;
  node: number;
  lane: number;
  offers: { lane: number; start: number | null; finish: number | null; reason: string | null; simulated: boolean }[];
  transfers: [fromLane: number, start: number, toLane: number, finish: number][];
}

export interface Arena {
  bytes: number;
  /** By step. */
  live: number[];
  peak: number;
  blocks: Block[];
}

export interface Block {
  offset: number;
  size: number;
  first: number;
  last: number;
  kept: boolean;
  members: [tensor: number, step: number, role: string][];
  readers: [node: number, step: number][];
}

export interface Comparison {
  rows: ComparedRow[];
  /** The row to show first. */
  opening: number;
  skipped: [label: string, reason: string][];
}

/** The errors are relative ones. A node that could not be run on the reference's operands has no isolated one. */
export interface ComparedRow {
  label: string;
  node: number;
  status: "agrees" | "inherited" | "differs" | "overwritten";
  accumulated: Portable;
  isolated: Portable | null;
  sqnr: Portable;
}
