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
  /** The user's graph and, if it is small, the graph with its backward nodes. */
  drawings: Drawing[];
  run: Steps;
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
  kind: "node" | "input" | "output";
  name: string;
  title: string;
  lines: string[];
  family: string;
  members: number[];
  /** The weights folded into a node, or the tensor of an input or output. */
  tensors: number[];
  frame: Frame;
}

export interface Edge {
  source: number;
  target: number;
  tensor: number;
  port: number;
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

export interface Step {
  phase: Phase;
  text: string;
  log: string[];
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
}
