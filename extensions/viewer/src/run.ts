// The state of a run at the cursor. Seeking only assigns what the change table says: no scheduling rule lives here.
import { clamp } from "./format";
import { nameGroups } from "./graph/groups";
import type { Change, Finding, Pair, Phase, Scene, State, Step, Steps } from "./scene";

export interface Counter {
  consumed: Pair;
  required: Pair;
  produced: Pair;
  satisfied: boolean;
}

export class Run {
  readonly now: State;
  readonly steps: Step[] = [];
  findings: Finding[] = [];
  ended = false;
  cursor: number;
  private lastForwardStep = 0;
  /** By node. */
  readonly portsOf: number[][];
  /** By tensor: the node that writes it, the ports that read it, and its gradient on each iteration. */
  readonly writerOf: number[];
  readonly readersOf: number[][];
  readonly gradientsOf: number[][];
  /** By forward node: the backward nodes that belong to it. */
  readonly backwardOf: number[][];
  readonly nodeNamed = new Map<string, number>();
  readonly tensorNamed = new Map<string, number>();
  /** By node: its time in kernels, over all recorded steps. */
  readonly seconds: (number | null)[];

  constructor(readonly scene: Scene) {
    const { nodes, ports, tensors } = scene;
    this.now = {
      state: nodes.map(() => "waiting"),
      fired: nodes.map(() => 0),
      consumed: ports.map(() => [0, 0]),
      required: ports.map((port) => [port[3], 1]),
      stuck: ports.map(() => false),
      produced: tensors.map(() => [0, 0]),
      label: tensors.map(() => ""),
      norm: tensors.map(() => null),
      progress: ["pending", "pending"],
    };
    this.portsOf = nodes.map(() => []);
    this.backwardOf = nodes.map(() => []);
    this.writerOf = tensors.map(() => -1);
    this.readersOf = tensors.map(() => []);
    this.gradientsOf = tensors.map(() => []);
    for (const [port, [node, , tensor]] of ports.entries()) {
      this.portsOf[node].push(port);
      this.readersOf[tensor].push(port);
    }
    for (const [index, node] of nodes.entries()) {
      this.nodeNamed.set(node.name, index);
      for (const tensor of node.outputs) this.writerOf[tensor] = index;
      if (node.origin >= 0) this.backwardOf[node.origin].push(index);
    }
    for (const [index, { name, whole, primal }] of tensors.entries()) {
      this.tensorNamed.set(name, index);
      if (whole && primal !== undefined) this.gradientsOf[primal].push(index);
    }
    this.seconds = nodes.map(() => null);
    for (const drawing of Object.values(scene.drawings)) nameGroups(drawing);
    this.cursor = scene.first - 1;
    this.extend(scene.run);
    this.seek(scene.first);
  }

  get last(): number {
    return this.scene.first + this.steps.length - 1;
  }

  get step(): Step {
    return this.stepAt(this.cursor);
  }

  get phase(): Phase {
    return this.step.phase;
  }

  nameOf(phase: Phase): string {
    return this.scene.placement ? "placement" : phase;
  }

  stepAt(number: number): Step {
    return this.steps[number - this.scene.first];
  }

  /** Returns false if steps are missing before these. */
  extend({ start, steps, ended, findings }: Steps): boolean {
    if (start > this.last + 1) return false;
    if (start + steps.length <= this.last) return true;
    for (const step of steps.slice(this.last + 1 - start)) {
      this.steps.push(step);
      if (step.phase !== "backward") this.lastForwardStep = this.last;
      if (step.node !== undefined && step.seconds !== undefined) {
        this.seconds[step.node] = (this.seconds[step.node] ?? 0) + step.seconds;
      }
    }
    this.ended = ended;
    this.findings = findings;
    return true;
  }

  seek(wanted: number): void {
    const target = clamp(wanted, this.scene.first, this.last);
    const assign = ([field, index]: Change, value: unknown) => {
      (this.now[field] as unknown[])[index] = value;
    };
    while (this.cursor < target) {
      for (const change of this.stepAt(++this.cursor).changes) assign(change, change[3]);
    }
    while (this.cursor > target) {
      for (const change of this.stepAt(this.cursor--).changes.toReversed()) assign(change, change[2]);
    }
  }

  /** The first and last step of each phase. A debugger's run is drawn as long as it is planned to be. */
  spans(): { phase: Phase; from: number; to: number }[] {
    const { first, planned } = this.scene;
    const spans: { phase: Phase; from: number; to: number }[] =
      first < 0 ? [{ phase: "dims", from: first, to: -1 }] : [];
    if (planned.forward === undefined) return spans;
    const turn = this.lastForwardStep;
    const forwardEnd = this.ended || turn < this.last ? turn : Math.max(turn + 1, planned.forward);
    spans.push({ phase: "forward", from: 0, to: forwardEnd });
    const end = this.ended ? this.last : Math.max(this.last + 1, forwardEnd + (planned.backward ?? 0));
    if (planned.backward !== undefined) spans.push({ phase: "backward", from: forwardEnd + 1, to: end });
    return spans;
  }

  counter(port: number): Counter {
    const [consumed, required] = [this.now.consumed[port], this.now.required[port]];
    const produced = this.now.produced[this.scene.ports[port][2]];
    const satisfied = consumed[0] + required[0] <= produced[0] && consumed[1] + required[1] <= produced[1];
    return { consumed, required, produced, satisfied };
  }

  /** Whether a port's node has no firing left, so that its R no longer matters. */
  isSpent(port: number): boolean {
    return this.now.state[this.scene.ports[port][0]] === "done";
  }

  /** The norm of the latest of these gradients to have been computed, or null. */
  latestNorm(gradients: number[]): number | null {
    const known = gradients.findLast((tensor) => this.now.norm[tensor] !== null);
    return known === undefined ? null : Number(this.now.norm[known]);
  }
}
