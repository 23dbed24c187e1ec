// How one run falls on a drawing, which may also hold the runs around and inside it.
// On the user's own graph, the backward nodes have no boxes: each plays on the box of
// the node that it belongs to, and its results travel along the forward edges, the other way.
import type { Run } from "../run";
import type { Drawing, Edge, NodeState } from "../scene";
import { isGate } from "./groups";

const MOST_TELLING_FIRST: NodeState[] = ["failed", "stalled", "ready", "blocked", "waiting", "done"];

/** The gradients that travel back along an edge. They are `several` if it leads to several readers' parts. */
export interface Returning {
  gradients: number[];
  several: boolean;
  /** Whether no other edge hands back a part. */
  isOnlyReader?: boolean;
}

export class Projection {
  /** By node: the box on which it plays. */
  readonly boxOf: number[];
  readonly boxOfTensor = new Map<number, number>();
  /** By box: the backward nodes that play on it. */
  readonly backwardNodes: number[][];
  private readonly seeds = new Map<number, number[]>();
  private readonly drawsBackward: boolean;

  constructor(
    readonly run: Run,
    readonly drawing: Drawing,
  ) {
    const { nodes, tensors } = run.scene;
    this.boxOf = nodes.map(() => -1);
    this.backwardNodes = drawing.boxes.map(() => []);
    const outputBoxes = new Map<number, number>();
    for (const [index, box] of drawing.boxes.entries()) {
      if (isGate(box) || box.run !== run) continue;
      for (const node of box.members) this.boxOf[node] = index;
      for (const tensor of box.tensors) if (!this.boxOfTensor.has(tensor)) this.boxOfTensor.set(tensor, index);
      if (box.kind === "output") outputBoxes.set(box.tensors[0], index);
    }
    this.drawsBackward = nodes.some((node, index) => node.backward && this.boxOf[index] >= 0);
    for (let index = 0; index < nodes.length; index++) {
      if (this.boxOf[index] >= 0) continue;
      const node = nodes[index];
      const primal = tensors[node.outputs[0]]?.primal ?? -1;
      const seeded = node.op === "Seed" ? outputBoxes.get(primal) : undefined;
      if (seeded !== undefined) this.seeds.set(primal, node.outputs);
      this.boxOf[index] = seeded ?? this.boxOf[node.origin] ?? this.boxOfTensor.get(primal) ?? -1;
      this.backwardNodes[this.boxOf[index]]?.push(index);
    }
  }

  /** The box of a node's or a tensor's name, or -1. */
  find(name: string | null): number {
    if (name === null) return -1;
    const node = this.run.nodeNamed.get(name);
    if (node !== undefined) return this.boxOf[node];
    const tensor = this.run.tensorNamed.get(name) ?? -1;
    return this.boxOfTensor.get(tensor) ?? this.boxOf[this.run.writerOf[tensor]] ?? -1;
  }

  returning({ tensor, ports }: Edge): Returning {
    const { run } = this;
    if (this.drawsBackward || !ports.length) return { gradients: this.seeds.get(tensor) ?? [], several: false };
    const all = run.partsOf(tensor);
    const parts = [...new Set(ports.map((port) => all.get(run.scene.ports[port][0])))].filter(
      (own) => own !== undefined,
    );
    const isOnlyReader = !this.seeds.has(tensor) && parts.length === all.size;
    if (parts.length > 1 && isOnlyReader) return { gradients: run.gradientsOf[tensor], several: false };
    return { gradients: parts.flat(), several: parts.length > 1, isOnlyReader };
  }

  /** The node that makes a box ready: its own, or one of its gradient's. -1 if none does. */
  readyNodeOf(box: number): number {
    const nodes = [...this.drawing.boxes[box].members.slice(0, 1), ...this.backwardNodes[box]];
    return nodes.find((node) => this.run.now.state[node] === "ready") ?? -1;
  }

  playsBackward(box: number): boolean {
    return this.run.phase === "backward" && this.backwardNodes[box].length > 0;
  }

  /** The state of a box, and the share of its nodes that are done in the pass that plays on it. */
  progressOf(index: number): { state: NodeState; done: number } {
    const { kind, members } = this.drawing.boxes[index];
    const forward = this.summarise(kind === "group" ? members : members.slice(0, 1));
    return forward.state === "done" && this.playsBackward(index) ? this.summarise(this.backwardNodes[index]) : forward;
  }

  private summarise(nodes: number[]): { state: NodeState; done: number } {
    const { state } = this.run.now;
    let [rank, done] = [MOST_TELLING_FIRST.length - 1, 0];
    for (const node of nodes) {
      if (state[node] === "done") done++;
      else rank = Math.min(rank, MOST_TELLING_FIRST.indexOf(state[node]));
    }
    return { state: MOST_TELLING_FIRST[rank], done: done / (nodes.length || 1) };
  }
}
