// What Python sends: see workbench/views/scene.py. Nodes, ports and tensors are referred to by number; -1 is none.

import type { Comparison } from "./panels/comparison";
import type { Arena } from "./panels/memory";
import type { Placement } from "./panels/placement";
import type { Mending } from "./panels/precision";
import type { Run } from "./run";

export type Phase = "dims" | "forward" | "backward";
export type NodeState = "waiting" | "ready" | "done" | "failed" | "stalled" | "blocked";
/** Elements and tokens. */
export type Pair = [number, number];
/** A number, or "NaN", "Infinity" or "-Infinity". */
export type Portable = number | string;

/** From the outside in: each run of a body, and then a node or a tensor. An iteration of -1 is the latest. */
export type Address = [name: string, iteration: number][];

export interface Scene {
  title: string;
  first: number;
  planned: Partial<Record<Phase, number>>;
  order: { policy: string; reason: string; workers: number; measured: boolean };
  nodes: SceneNode[];
  ports: [node: number, input: number, tensor: number, required: number][];
  tensors: Tensor[];
  /** The user's graph; the same with its shape arithmetic; and, if it is small, with its backward nodes. */
  drawings: { plain: Drawing; shapes?: Drawing; backward?: Drawing };
  run: Steps;
  /** Of a large run, which comes without its steps: the last of them, and the node to look at meanwhile. */
  paged?: { last: number; opensAt: number };
  placement?: Placement;
  arena?: Arena;
  comparison?: Comparison;
  mending?: Mending;
}

export interface SceneNode {
  name: string;
  op: string;
  backward: boolean;
  origin: number;
  outputs: number[];
  /** How many bodies it has: 2 for an If. */
  branches?: number;
  /** In which drawings it has no box of its own. */
  folded?: "plain" | "always";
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
  /** Whether the same reader hands back other parts of this gradient too. */
  sharesEdge?: boolean;
}

export interface Drawing {
  width: number;
  height: number;
  boxes: Box[];
  edges: Edge[];
  /** Until its layout is fetched, `boxes` has only its groups, with no frames, and this counts the others. */
  lacks?: number;
}

export type Frame = [x: number, y: number, width: number, height: number];

export interface Box {
  /** A tensor enters and leaves a group by an entry or exit. An open group or section is a frame. */
  kind: "node" | "input" | "output" | "group" | "section" | "frame" | "entry" | "exit" | "branch";
  name: string;
  title: string;
  lines: string[];
  family: string;
  members: number[];
  /** The weights folded into a node, or the tensor of an input or output. */
  tensors: number[];
  frame: Frame;
  inside?: Drawing;
  /** Only a section has any. It is a stretch of a long drawing, which is open as soon as its layout is here. */
  rows?: number;
  /** For each tiny weight: the line that has its value, with its gradient on the next. */
  numbered?: [line: number, tensor: number, name: string][];
  /** Of a group or a node with a body: its path, which is the same in every drawing and every iteration. */
  key?: string;
  /** Set by the browser: the run whose numbers these are, and of a branch, whether it is the one that ran. */
  run: Run;
  ran?: boolean;
  /** Also set by the browser: how the kernel finds a group. */
  variant: keyof Scene["drawings"];
  path: number[];
}

export interface Edge {
  source: number;
  target: number;
  tensor: number;
  /** The inputs that it leads to; none on the way to an output. */
  ports: number[];
  points: number[];
  label: [x: number, y: number, width: number, height: number] | null;
  long: boolean;
  run: Run;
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
  /** Of the parts that share an edge, once all of them are there. */
  normOfSum: (Portable | null)[];
  progress: ("pending" | "running" | "finished" | "stalled")[];
}

export type Change = [field: keyof State, index: number, before: unknown, after: unknown];

export interface Words {
  text: string;
  /** The end of `text` that says what is ready now. */
  ready?: string;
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
  inside?: Firing;
  /** The tensors that were set by hand. -1 is one inside this step's node. */
  edited?: number[];
  /** Only if the order is not the file's: the nodes that join the queue, of which the lowest rank goes first, */
  ranks?: [node: number, rank: number][];
  /** the node that a function or a list has chosen to fire next, */
  choice?: number;
  /** and where and when it ran, in ticks or in a profile's seconds. */
  span?: [worker: number, start: number, finish: number];
}

/** One firing of a node with a body, or of its gradient: the iterations that it ran, and in which branch. */
export interface Firing {
  step: number;
  first: number;
  count: number;
  branch: number;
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
  /** The NaN or Inf in that tensor which is blamed. */
  element: number[] | null;
  iteration: number;
  /** The way to the node at fault, if that lies in a body. */
  inside?: Address;
  path: number[];
  waiting: number[];
}

export interface DebuggerStatus {
  /** The runs of bodies that it stands in, each with the firing that holds it, as far as that has come. */
  stack: { node: string; firing: Firing; run: number; cursor: number; last: number }[];
  breakpoints: {
    text: string;
    node: string | null;
    phase: Phase | "both" | null;
    inside: string[] | null;
    iteration: number | null;
  }[];
  edits: Address[];
  canUndo: boolean;
  canRedo: boolean;
  stopped: string | null;
  /** The node at which it stopped, in the innermost of those runs. */
  at: string | null;
}
