// How a run falls on a drawing. On the user's own graph, the backward nodes have no boxes: each plays on the box of
// the node that it belongs to, and its results travel along the forward edges, the other way.
import type { Run } from "../run";
import type { Drawing, Frame, NodeState } from "../scene";

const MOST_TELLING_FIRST: NodeState[] = ["failed", "stalled", "ready", "blocked", "waiting", "done"];

export class Projection {
  /** By node: the box on which it plays. */
  readonly boxOf: number[];
  readonly boxOfTensor = new Map<number, number>();
  readonly edgeFrames: Frame[];
  /** By box: the backward nodes that play on it. By edge: the gradients that travel back along it. */
  readonly backwardNodes: number[][];
  readonly gradients: number[][];

  constructor(
    private readonly run: Run,
    readonly drawing: Drawing,
  ) {
    const { nodes, tensors } = run.scene;
    this.boxOf = nodes.map(() => -1);
    this.backwardNodes = drawing.boxes.map(() => []);
    for (const [index, box] of drawing.boxes.entries()) {
      for (const node of box.members) if (this.boxOf[node] < 0) this.boxOf[node] = index;
      for (const tensor of box.tensors) if (!this.boxOfTensor.has(tensor)) this.boxOfTensor.set(tensor, index);
    }
    const outputBoxes = new Map(
      drawing.boxes.flatMap((box, index) => (box.kind === "output" ? [[box.tensors[0], index]] : [])),
    );
    const travelling = new Map<string, number[]>();
    for (const [index, node] of nodes.entries()) {
      if (this.boxOf[index] >= 0) continue;
      const primal = tensors[node.outputs[0]]?.primal ?? -1;
      const seeded = node.op === "Seed" ? outputBoxes.get(primal) : undefined;
      const box = seeded ?? this.boxOf[node.origin] ?? this.boxOfTensor.get(primal) ?? -1;
      this.boxOf[index] = box;
      this.backwardNodes[box]?.push(index);
      for (const gradient of node.outputs) {
        const key = `${box} ${tensors[gradient].primal}`;
        if (!travelling.get(key)?.push(gradient)) travelling.set(key, [gradient]);
      }
    }
    this.gradients = drawing.edges.map((edge) => travelling.get(`${edge.target} ${edge.tensor}`) ?? []);
    this.edgeFrames = drawing.edges.map(({ points, label }) => {
      const [xs, ys] = [0, 1].map((axis) => points.filter((_, index) => index % 2 === axis));
      if (label) xs.push(label[0] + label[2]);
      const [left, top] = [Math.min(...xs), Math.min(...ys)];
      return [left - 1, top, Math.max(...xs) - left + 2, Math.max(...ys) - top + 1];
    });
  }

  /** The box of a node's or a tensor's name, or -1. */
  find(name: string | null): number {
    if (name === null) return -1;
    const node = this.run.nodeNamed.get(name);
    if (node !== undefined) return this.boxOf[node];
    const tensor = this.run.scene.tensors.findIndex((candidate) => candidate.name === name);
    return this.boxOfTensor.get(tensor) ?? this.boxOf[this.run.writerOf[tensor]] ?? -1;
  }

  playsBackward(box: number): boolean {
    return this.run.phase === "backward" && this.backwardNodes[box].length > 0;
  }

  stateOf(box: number): NodeState {
    const { state } = this.run.now;
    const own = state[this.drawing.boxes[box].members[0]] ?? "done";
    if (own !== "done" || !this.playsBackward(box)) return own;
    const states = new Set(this.backwardNodes[box].map((node) => state[node]));
    return MOST_TELLING_FIRST.find((candidate) => states.has(candidate)) ?? own;
  }
}
