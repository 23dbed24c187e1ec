// The state of a run at the cursor. Seeking only assigns what the change table says: no scheduling rule lives here.
import { clamp } from "./format";
import { nameGroups } from "./graph/groups";
import { Numbers } from "./numbers";
import type { Change, Finding, Firing, Pair, Phase, Scene, State, Step, Steps } from "./scene";
import type { Variant } from "./store";

export const BRANCHES = ["then", "else"];
const MOST_AT_ONCE = 256;
const READ_A_SLICE = ["ViewGrad", "SliceGrad"];
const NOT_HERE_YET: Step = { phase: "dims", lines: 0, changes: [] };

export interface Counter {
  consumed: Pair;
  required: Pair;
  produced: Pair;
  satisfied: boolean;
}

/** From a run to one inside it: the `run`-th of the firing at `step`. With a step of -1, a body that has not run. */
export interface Link {
  node: number;
  branch: number;
  step: number;
  run: number;
  iteration: number;
  backward: boolean;
}

/** A run as the kernel is told it: see workbench/views/subjects/inner.py. */
export type Scope = [node: string, branch: number, step: number, run: number][];

export class Run {
  /** The same for every run of one body. */
  readonly key: string;
  readonly scope: Scope;
  /** The nodes that have a body. */
  readonly holders: number[] = [];
  readonly operators = new Set<string>();
  /** The firing that a debugger stands in, which is no step yet. */
  pending: [node: number, Firing] | null = null;
  /** By tensor: the step at which it was first set by hand. */
  readonly editedAt = new Map<number, number>();
  private readonly firings = new Map<number, [node: number, Firing][]>();
  private readonly ranks = new Map<number, [step: number, rank: number][]>();
  private parts?: Map<number, Map<number, number[]>>;
  private readonly ready = new Set<number>();
  readonly now: State;
  readonly steps: Step[] = [];
  findings: Finding[] = [];
  ended = false;
  cursor: number;
  readonly numbers: Numbers = new Numbers(this);
  /** While the steps of a large run are on their way: the last one. The cursor moves, but `now` says nothing yet. */
  private awaited: number | null;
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

  constructor(
    readonly scene: Scene,
    readonly outer?: Run,
    readonly link?: Link,
  ) {
    const { nodes, ports, tensors } = scene;
    this.key = outer && link ? `${outer.keyOf(link.node)}/${link.branch}` : "";
    this.scope = outer && link ? outer.scopeWith(link) : [];
    this.now = {
      state: nodes.map(() => "waiting"),
      fired: nodes.map(() => 0),
      consumed: ports.map(() => [0, 0]),
      required: ports.map((port) => [port[3], 1]),
      stuck: ports.map(() => false),
      produced: tensors.map(() => [0, 0]),
      label: tensors.map(() => ""),
      norm: tensors.map(() => null),
      normOfSum: tensors.map(() => null),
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
      this.operators.add(node.op);
      for (const tensor of node.outputs) this.writerOf[tensor] = index;
      if (node.branches && !scene.placement) this.holders.push(index);
      if (node.origin >= 0) this.backwardOf[node.origin].push(index);
    }
    for (const [index, { name, whole, primal }] of tensors.entries()) {
      this.tensorNamed.set(name, index);
      if (whole && primal !== undefined) this.gradientsOf[primal].push(index);
    }
    this.seconds = nodes.map(() => null);
    for (const [variant, drawing] of Object.entries(scene.drawings))
      nameGroups(drawing, { run: this, key: this.key, variant: variant as Variant, path: [] });
    this.awaited = scene.paged?.last ?? null;
    this.cursor = scene.first - 1;
    this.extend(scene.run);
    this.seek(scene.first);
  }

  get isPaging(): boolean {
    return this.awaited !== null;
  }

  /** The last step that is here. */
  get held(): number {
    return this.scene.first + this.steps.length - 1;
  }

  get last(): number {
    return this.awaited ?? this.held;
  }

  get step(): Step {
    return this.stepAt(this.cursor);
  }

  get phase(): Phase {
    return this.link?.backward ? "backward" : this.step.phase;
  }

  /** A body's gradient has the forward steps again, which are passed over, as are the waves of its dims. */
  get start(): number {
    if (!this.link) return this.scene.first;
    return this.hasRun ? (this.link.backward ? this.lastForwardStep : 0) : this.last;
  }

  get hasRun(): boolean {
    return this.link?.step !== -1;
  }

  /** The node that has just fired. */
  get fired(): number | undefined {
    return this.link && this.cursor <= this.start ? undefined : this.step.node;
  }

  /** The runs that it lies in, from the outside in, and then itself. */
  get trail(): Run[] {
    return [...(this.outer?.trail ?? []), this];
  }

  /** The names of the nodes that it lies in. */
  get path(): string[] {
    return this.scope.map(([node]) => node);
  }

  /** Its own part of a trail such as decode › iteration 3 › attention. */
  get titles(): string[] {
    const { outer, link } = this;
    if (!outer || !link) return [];
    const { name, branches } = outer.scene.nodes[link.node];
    const iteration = this.hasRun && outer.repeats(link.node) ? [`iteration ${link.iteration}`] : [];
    return [name, ...iteration, ...(branches === 2 ? [BRANCHES[link.branch]] : [])];
  }

  get title(): string {
    return this.trail.flatMap((run) => run.titles).join(" › ");
  }

  keyOf(node: number): string {
    return `${this.key}›${this.scene.nodes[node].name}`;
  }

  scopeWith({ node, branch, step, run }: Link): Scope {
    return [...this.scope, [this.scene.nodes[node].name, branch, step, run]];
  }

  /** Whether a node's body may run more than once. */
  repeats(node: number): boolean {
    const { op, outputs = [] } = this.scene.nodes[node] ?? {};
    return op === "Loop" || op === "Scan" || outputs.some((tensor) => this.scene.tensors[tensor].stream);
  }

  /** The firings of a node with a body and of its gradient, up to a step. */
  firingsOf(node: number, until: number): [node: number, Firing][] {
    const pending = this.pending && this.holderOf(this.pending[0]) === node ? [this.pending] : [];
    return [...(this.firings.get(node) ?? []), ...pending].filter(([, { step }]) => step <= until);
  }

  /** To an iteration of a node's body as it is at the cursor, or else to the latest. Undefined if none has run. */
  linkTo(node: number, wanted?: number): Link | undefined {
    const firings = this.firingsOf(node, this.cursor);
    const latest = firings.reduce((most, [, { first, count }]) => Math.max(most, first + count - 1), -1);
    const iteration = wanted === undefined || wanted < 0 ? latest : Math.min(wanted, latest);
    const found = firings.findLast(([, { first, count }]) => first <= iteration && iteration < first + count);
    return found && this.linkOf(...found, iteration - found[1].first);
  }

  /** To the first run inside a step. A gradient takes the last iteration first. */
  linkInto(step: number): Link | undefined {
    const { node = -1, inside } = this.stepAt(step) ?? {};
    return inside && this.linkOf(node, inside, this.scene.nodes[node].backward ? inside.count - 1 : 0);
  }

  /** To the run that the same firing takes after this one, or before it. */
  linkBeside(link: Link, way: number): Link | undefined {
    const by = link.backward ? -way : way;
    const exists = link.run + by >= 0 && link.run + by < (this.stepAt(link.step).inside?.count ?? 0);
    return exists ? { ...link, run: link.run + by, iteration: link.iteration + by } : undefined;
  }

  linkOf(fired: number, { step, first, branch }: Firing, run: number): Link {
    const { backward } = this.scene.nodes[fired];
    return { node: this.holderOf(fired), branch, step, run, iteration: first + run, backward };
  }

  /** The ready nodes, in the order of workbench/trace/why.py. */
  queue(): number[] {
    const { workers, policy } = this.scene.order;
    const busy = (this.step.span?.[0] ?? -1) + 1;
    const tickBegan = policy === "list" || busy === workers ? this.cursor : this.cursor - busy;
    const isBackward = this.now.progress[1] !== "pending";
    const turns = [...this.ready]
      .filter((node) => this.scene.nodes[node].backward === isBackward)
      .map((node) => {
        const [since, rank] = this.ranks.get(node)?.findLast(([step]) => step <= this.cursor) ?? [0, 0];
        return [Number(since > tickBegan), Number(node !== this.step.choice), rank, node];
      });
    return turns.sort((a, b) => a[0] - b[0] || a[1] - b[1] || a[2] - b[2] || a[3] - b[3]).map((turn) => turn[3]);
  }

  /** The steps up to the cursor whose nodes run while its own starts: with one worker, only that step. */
  together(): number[] {
    const { span, phase } = this.step;
    const [steps, workers] = [[this.cursor], new Set([span?.[0]])];
    for (let step = this.cursor - 1; span && step > 0 && step > this.cursor - MOST_AT_ONCE; step--) {
      const other = this.stepAt(step);
      if (!other.span || other.phase !== phase || workers.has(other.span[0])) continue;
      workers.add(other.span[0]);
      if (other.span[2] > span[1]) steps.push(step);
    }
    return steps;
  }

  /** The last step that starts at the same time as this one. */
  endOfTick(step: number): number {
    const start = this.stepAt(step)?.span?.[1];
    let last = step;
    while (start !== undefined && this.stepAt(last + 1)?.span?.[0] && this.stepAt(last + 1).span?.[1] === start) last++;
    return last;
  }

  private holderOf(fired: number): number {
    const { backward, origin } = this.scene.nodes[fired];
    return backward ? origin : fired;
  }

  nameOf(phase: Phase): string {
    return this.scene.placement ? "placement" : phase;
  }

  stepAt(number: number): Step {
    return this.isPaging ? NOT_HERE_YET : this.steps[number - this.scene.first];
  }

  /** Returns false if steps are missing before these. */
  extend({ start, steps, ended, findings }: Steps): boolean {
    const last = start + steps.length - 1;
    if (this.awaited !== null) this.awaited = Math.max(this.awaited, last);
    else if (start > this.last + 1) return false;
    else if (last <= this.last) return true;
    else this.append(steps.slice(this.last + 1 - start));
    this.ended = ended;
    this.findings = findings;
    return true;
  }

  /** `last` is the kernel's, which a debugger may have taken further meanwhile. */
  addPage({ start, steps, ended, findings }: Steps, last: number): void {
    this.append(steps.slice(this.held + 1 - start));
    this.awaited = Math.max(this.last, last);
    if (this.held < this.awaited) return;
    const wanted = this.cursor;
    Object.assign(this, { awaited: null, cursor: this.scene.first - 1, ended, findings });
    this.seek(wanted);
  }

  private append(steps: Step[]): void {
    for (const step of steps) {
      this.steps.push(step);
      if (step.phase !== "backward") this.lastForwardStep = this.held;
      if (step.inside && step.node !== undefined)
        append(this.firings, this.holderOf(step.node), [step.node, step.inside]);
      for (const [node, rank] of step.ranks ?? []) append(this.ranks, node, [this.held, rank]);
      for (const edited of step.edited ?? []) {
        const tensor = edited < 0 ? this.scene.nodes[step.node ?? -1]?.outputs[0] : edited;
        if (!this.editedAt.has(tensor)) this.editedAt.set(tensor, this.held);
      }
      if (step.node !== undefined && step.seconds !== undefined) {
        const isMeasured = this.scene.order.measured && step.phase === "forward";
        this.seconds[step.node] =
          (this.seconds[step.node] ?? 0) + (isMeasured && step.span ? step.span[2] - step.span[1] : step.seconds);
      }
    }
  }

  seek(wanted: number): void {
    const target = clamp(wanted, this.start, this.last);
    if (this.isPaging) this.cursor = target;
    const assign = ([field, index]: Change, value: unknown) => {
      (this.now[field] as unknown[])[index] = value;
      if (field === "state" && value === "ready") this.ready.add(index);
      else if (field === "state") this.ready.delete(index);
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
    if (this.isPaging) return [];
    const { first, planned } = this.scene;
    const spans: { phase: Phase; from: number; to: number }[] =
      first < 0 && !this.link ? [{ phase: "dims", from: first, to: -1 }] : [];
    if (planned.forward === undefined) return spans;
    const turn = this.lastForwardStep;
    const forwardEnd = this.ended || turn < this.last ? turn : Math.max(turn + 1, planned.forward);
    spans.push({ phase: "forward", from: 0, to: forwardEnd });
    const end = this.ended ? this.last : Math.max(this.last + 1, forwardEnd + (planned.backward ?? 0));
    if (planned.backward !== undefined) spans.push({ phase: "backward", from: forwardEnd + 1, to: end });
    return this.link ? spans.filter(({ phase }) => (phase === "backward") === this.link?.backward) : spans;
  }

  counter(port: number): Counter {
    const [consumed, required] = [this.now.consumed[port], this.now.required[port]];
    const produced = this.now.produced[this.scene.ports[port][2]];
    const satisfied = consumed[0] + required[0] <= produced[0] && consumed[1] + required[1] <= produced[1];
    return { consumed, required, produced, satisfied };
  }

  /** By the node that reads a tensor: the parts of its gradient which that node hands back. */
  partsOf(tensor: number): Map<number, number[]> {
    if (!this.parts) {
      const { nodes, tensors, ports } = this.scene;
      this.parts = new Map();
      for (const { op, outputs, origin } of nodes.filter((node) => node.origin >= 0 && node.op.endsWith("Grad"))) {
        for (const part of outputs) {
          // The reader of a slice hands back a gradient that has the slice's shape.
          const read = READ_A_SLICE.includes(op) ? ports[this.portsOf[origin][0]][2] : (tensors[part].primal ?? -1);
          const byReader = this.parts.get(read) ?? new Map<number, number[]>();
          this.parts.set(read, byReader);
          append(byReader, origin, part);
        }
      }
    }
    return this.parts.get(tensor) ?? new Map();
  }

  /** Whether a tensor's gradient is put together from parts, by a node that is no gradient rule. */
  hasParts(tensor: number): boolean {
    const writers = this.gradientsOf[tensor].map((gradient) => this.writerOf[gradient]);
    return writers.some((node) => this.portsOf[node]?.length > 1 && !this.scene.nodes[node].op.endsWith("Grad"));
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

function append<T>(lists: Map<number, T[]>, key: number, item: T): void {
  lists.get(key)?.push(item) ?? lists.set(key, [item]);
}
