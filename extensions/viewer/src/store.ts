// What the user has chosen. Every part of the viewer is drawn from this, at most once a frame.

import { Bodies, unrun, type Way } from "./bodies";
import { type Colouring, colourings } from "./overlay";
import { fetchSteps } from "./paging";
import type { Run } from "./run";
import type { Address, DebuggerStatus, Finding, Scene, Steps, Words } from "./scene";

/** The kernel, as far as the viewer needs it. */
export interface Kernel {
  ask<T>(kind: string, parameters: object): Promise<T>;
  report(cursor: number): void;
  select(address: Address | null): void;
}

/** What was clicked: a node, input or weight of a run, and in the inspector one of its tensors and a place in that. */
export interface Picked {
  /** When its body goes on to another iteration, the pick goes along. */
  run: Run;
  name: string;
  tensor?: string;
  /** Of a Builder's loop. That of a body is its run's. */
  iteration?: number;
  element?: number[];
}

export type Tab =
  "Compare" | "Placement" | "Memory" | "Precision" | "Node" | "Counters" | "Gradients" | "Schedule" | "Log" | "Edits";
export type Variant = keyof Scene["drawings"];

export interface Part {
  readonly element: Element;
  draw(): void;
}

const MILLISECONDS_PER_STEP = 900;
const STEPS_PER_PAGE = 500;

export class Store {
  picked: Picked | null = null;
  /** The run that the controls move through: `run`, or that of a body which has been stepped into. */
  frame: Run;
  readonly bodies: Bodies;
  /** What the inspector shows, once the user has chosen. */
  side: "value" | "gradient" | null = null;
  /** The order that the Schedule tab sets beside this one. */
  rival: { policy: string; workers: number } | null = null;
  /** The finding whose path is lit. */
  lit: Finding | null = null;
  /** The nodes that a panel points out in the graph. */
  marked: { run: Run; nodes: Set<number> } | null = null;
  tab: Tab;
  variant: Variant = "plain";
  colouring: Colouring;
  /** The keys of the open groups and bodies. It is replaced, never changed. */
  open = new Set<string>();
  /** The text of the search, and how many times Enter has gone on to the next match. */
  sought = "";
  found = -1;
  playing = false;
  speed = 1;
  /** Then only a right answer goes forward: see predict.ts. */
  predicting = false;
  /** Null unless a debugger is shown. */
  status: DebuggerStatus | null = null;
  notice = "";
  /** Counts the requests to bring the selection into view. */
  reveals = 0;
  /** Resolves when all that the kernel has sent so far is taken over. */
  following: Promise<void> = Promise.resolve();
  onDraw = () => {};
  private isReplacing = false;
  private animationFrame = 0;
  private moving: Promise<unknown> = Promise.resolve();
  private readonly awaited = new WeakSet<Promise<Run>>();
  private timer = 0;
  private commandsRunning = 0;
  /** The first step of each page whose words have been asked for, and each run whose steps have. */
  private readonly asked = new WeakSet<object>();

  constructor(
    public run: Run,
    readonly kernel: Kernel,
  ) {
    this.frame = run;
    this.bodies = new Bodies(kernel);
    this.tab = this.ownTab ?? "Counters";
    [this.colouring] = colourings(run.scene);
  }

  /** The node that fires at the next step. */
  get next(): number | undefined {
    const { frame: run } = this;
    if (run.cursor < 0) return undefined;
    return run.cursor < run.last ? run.stepAt(run.cursor + 1).node : run.ended ? undefined : run.queue()[0];
  }

  /** The panel that is the point of what is shown, if that is more than a run. */
  get ownTab(): Tab | undefined {
    const { comparison, placement, arena, mending } = this.run.scene;
    if (mending) return "Precision";
    return comparison ? "Compare" : placement ? "Placement" : arena && "Memory";
  }

  /** The run that the panels are about. */
  get viewed(): Run {
    return this.picked?.run ?? this.frame;
  }

  /** The selection as the outermost run sees it. */
  get selection(): string | null {
    return this.picked && (this.picked.run.path[0] ?? this.picked.name);
  }

  get address(): Address | null {
    if (!this.picked) return null;
    const { run, name, iteration = -1 } = this.picked;
    const around = run.trail.slice(1).map(({ link }, depth): Address[0] => [run.path[depth], link?.iteration ?? 0]);
    return [...around, [name, iteration]];
  }

  selectedIn(run: Run): string | null {
    return this.picked?.run === run ? this.picked.name : null;
  }

  breakpointsIn({ path }: Run): DebuggerStatus["breakpoints"] {
    return this.status?.breakpoints.filter(({ inside }) => JSON.stringify(inside) === JSON.stringify(path)) ?? [];
  }

  get isOnItsOwnTab(): boolean {
    return this.tab === this.ownTab && !this.sought;
  }

  get stepMilliseconds(): number {
    return MILLISECONDS_PER_STEP / this.speed;
  }

  get canAdvance(): boolean {
    return this.frame !== this.run || this.run.cursor < this.run.last || (this.status !== null && !this.run.ended);
  }

  get busy(): boolean {
    return this.commandsRunning > 0 && !this.playing;
  }

  /** If they are not here yet, they are asked for, and so are those just ahead. */
  wordsAt(run: Run, step: number): Words | undefined {
    for (const wanted of [step, Math.min(step + STEPS_PER_PAGE / 2, run.last)]) {
      const start = wanted - ((wanted - run.scene.first) % STEPS_PER_PAGE);
      if (run.isPaging || run.stepAt(wanted).words || this.asked.has(run.stepAt(start))) continue;
      this.asked.add(run.stepAt(start));
      const last = Math.min(start + STEPS_PER_PAGE - 1, run.last);
      this.kernel.ask<{ words: Words[] }>("words", { scope: run.scope, start, last }).then(
        ({ words }) => {
          for (const [offset, each] of words.entries()) run.stepAt(start + offset).words = each;
          this.update();
        },
        () => this.asked.delete(run.stepAt(start)),
      );
    }
    return run.stepAt(step).words;
  }

  update(changes: Partial<Store> = {}): void {
    Object.assign(this, changes);
    this.animationFrame ||= requestAnimationFrame(() => this.drawNow());
  }

  drawNow(): void {
    cancelAnimationFrame(this.animationFrame);
    this.animationFrame = 0;
    if (this.isReplacing) return;
    this.refreshBodies();
    for (const run of [...this.frame.trail, ...[...this.bodies.shown.values()].flat()])
      run.numbers.refresh(this.kernel, () => this.update());
    this.onDraw();
    this.pageIn();
  }

  /** Says so if Predict keeps the user from going forward. */
  isHeldBack(): boolean {
    if (!this.predicting || this.next === undefined) return false;
    this.update({ notice: "Predict is on: click the node that fires next, or press Show me." });
    return true;
  }

  predict(predicting: boolean): void {
    this.pause();
    if (predicting && this.frame === this.run && (this.run.cursor < 0 || !this.canAdvance)) this.seek(0);
    this.update({ predicting, notice: "" });
  }

  /** To a step of the outermost run. */
  seek(step: number): void {
    this.goTo(this.run, step);
  }

  /** A debugger is moved along, and takes the steps that it has not taken yet. */
  goTo(run: Run, step: number): void {
    if (!run.hasRun) return;
    const isRecorded = run === this.run && this.frame === run && (step <= run.last || run.ended);
    if (this.status && !isRecorded) this.command("go", { scope: run.scope, step: Math.max(step, run.start, 0) });
    else {
      this.arrive(run, step);
      this.kernel.report(this.run.cursor);
    }
    this.update({ notice: "" });
  }

  /** Resolves to whether it could not. */
  async move(way: Way): Promise<boolean> {
    const { run, frame, status } = this;
    const to = run.cursor + (way === "back" ? -1 : 1);
    const staysOutside = frame === run && (way !== "into" || run.cursor < 0) && !this.commandsRunning;
    if (way === "out" && frame === run && !this.commandsRunning) return true;
    if (staysOutside && !(status && !run.ended && to > run.last)) this.seek(to);
    else if (status) return (await this.command(way, {})).stopped;
    else return this.inTurn(async () => this.goTo(...(await this.bodies.walk([this.frame, this.frame.cursor], way))));
    return false;
  }

  step(way: Way): void {
    this.pause();
    if (way === "back" || !this.isHeldBack()) this.move(way);
  }

  resume(): void {
    this.pause();
    if (this.status && !this.isHeldBack()) this.command("advance", { steps: null });
  }

  fire(node: string): void {
    this.pause();
    this.command("over", { node });
  }

  /** To the start of the current run, and from there to that of the whole run, and to that of the dims phase. */
  seekStart(): void {
    const { frame, run } = this;
    this.pause();
    if (frame !== run && frame.cursor > frame.start) this.goTo(frame, frame.start);
    else this.seek(run.cursor > 0 || frame !== run ? 0 : run.scene.first);
  }

  seekEnd(): void {
    const { frame } = this;
    this.pause();
    if (this.isHeldBack()) return;
    this.goTo(frame.ended && frame.cursor === frame.last ? this.run : frame, Number.MAX_SAFE_INTEGER);
  }

  /** How many iterations of a node's body one can choose from. Null while a debugger is still running them. */
  iterationsOf(run: Run, node: number): number | null {
    const entered = this.entered(run, node)?.link;
    if (entered && entered.step > run.last && !entered.backward) return null;
    const firings = run.firingsOf(node, entered ? Number.POSITIVE_INFINITY : run.cursor);
    return firings.reduce((most, [, { first, count }]) => Math.max(most, first + count), 0);
  }

  /** In a body that has been stepped into, this moves the run. In another it only changes what is drawn. */
  chooseIteration(run: Run, node: number, iteration: number): void {
    const [count, entered] = [this.iterationsOf(run, node), this.entered(run, node)];
    this.pause();
    this.update({ notice: "" });
    if (iteration < 0 || (count !== null && iteration >= count)) {
      this.update({ notice: `"${run.scene.nodes[node].name}" has no iteration ${iteration}.` });
    } else if (!entered?.link) this.bodies.chosen.set(run.keyOf(node), iteration);
    else {
      const { backward } = entered.link;
      const alike = run
        .firingsOf(node, Number.POSITIVE_INFINITY)
        .filter(([fired]) => run.scene.nodes[fired].backward === backward);
      const begun = alike.filter(([, { first }]) => first <= iteration).sort((a, b) => a[1].first - b[1].first);
      const [fired, firing] = begun.at(-1) ?? alike[0];
      const link = run.linkOf(fired, firing, Math.max(iteration - firing.first, 0));
      const step = entered.cursor;
      if (this.status) this.command("go", { scope: run.scopeWith(link), step });
      else this.inTurn(async () => this.goTo(await this.bodies.get(run, link), step));
    }
  }

  /** Takes over a debugger's place in `run`, once the runs that it stands in are here. */
  async follow(run: Run, cursor: number, status: DebuggerStatus | null): Promise<void> {
    const entered: [Run, Run["pending"]][] = [];
    let frame = run;
    for (const { node, firing, run: index, last } of status?.stack ?? []) {
      const fired = frame.nodeNamed.get(node) as number;
      if (frame.last < firing.step - 1) await this.catchUp(frame);
      entered.push([frame, firing.step > frame.last ? [fired, firing] : null]);
      frame = await this.bodies.get(frame, frame.linkOf(fired, firing, index));
      if (frame.last < last) await this.catchUp(frame);
    }
    for (const left of this.frame.trail) {
      left.pending = null;
      if (!left.ended && !frame.trail.includes(left)) this.bodies.forget(left);
    }
    for (const [outer, pending] of entered) outer.pending = pending;
    const step = status?.stack.at(-1)?.cursor ?? cursor;
    if (run !== this.run) {
      // An edit has replaced the run. What is open stays so, and the screen changes only when all of it is here.
      for (const [depth, level] of frame.trail.entries())
        level.seek(frame.scope[depth] ? frame.scope[depth][2] - 1 : step);
      const missing = () => [...this.bodies.refresh(frame, this.open).values()];
      this.isReplacing = true;
      try {
        for (let due = missing(); due.length; due = missing()) await Promise.all(due);
      } finally {
        Object.assign(this, { run, frame: this.frame.key === frame.key ? frame : run, lit: null, isReplacing: false });
      }
    }
    this.status = status;
    this.arrive(frame, step);
    this.update();
  }

  select(name: string | null, reveal = false, run = this.run): void {
    this.pick(name === null ? null : { run, name }, reveal);
  }

  pick(picked: Picked | null, reveal = false): void {
    this.update({ picked, reveals: this.reveals + Number(reveal) });
    this.kernel.select(this.address);
  }

  /** Selects, and shows it in the panel that is for that. */
  inspect(run: Run, name: string, reveal = false): void {
    if (!this.isOnItsOwnTab || run !== this.run) this.update({ tab: "Node", sought: "" });
    this.select(name, reveal, run);
  }

  /** Opens the bodies on the way, each at its iteration. `isTensor`: a node of the same name is not meant. */
  selectAddress(address: Address | null, isTensor = false): Promise<boolean> {
    return this.inTurn(async () => {
      if (!address) return this.select(null);
      let { run } = this;
      for (const [depth, [holder, iteration]] of address.slice(0, -1).entries()) {
        const [node, inner] = [run.nodeNamed.get(holder) as number, address[depth + 1][0]];
        const entered = this.entered(run, node);
        if (entered && iteration >= 0 && entered.link?.iteration !== iteration)
          this.chooseIteration(run, node, iteration);
        this.bodies.chosen.set(run.keyOf(node), iteration);
        const link = entered?.link ?? run.linkTo(node, iteration) ?? unrun(node, 0);
        let body = entered ?? (await this.bodies.get(run, link));
        if (!body.nodeNamed.has(inner) && !body.tensorNamed.has(inner) && run.scene.nodes[node].branches === 2)
          body = await this.bodies.get(run, unrun(node, 1 - link.branch));
        if (body !== entered) body.seek(body.last);
        this.open = new Set(this.open).add(run.keyOf(node));
        run = body;
      }
      const [name, at] = address[address.length - 1];
      const { nodes, tensors } = run.scene;
      const own = run.tensorNamed.get(name) ?? -1;
      const { primal = own, iteration = at } = tensors[own] ?? {};
      this.inspect(run, name);
      if (!isTensor) return this.pick({ run, name, iteration: at < 0 ? undefined : at }, true);
      const tensor = tensors[primal]?.name ?? name;
      this.side = primal === own ? "value" : "gradient";
      this.pick({ run, name: nodes[run.writerOf[primal]]?.name ?? tensor, tensor, iteration }, true);
    });
  }

  /** Goes to a step and brings its node into view. */
  visit(run: Run, step: number): void {
    this.pause();
    this.goTo(run, step);
    const { node } = run.stepAt(step);
    if (node !== undefined) this.select(run.scene.nodes[node].name, true, run);
  }

  async showFinding(finding: Finding): Promise<void> {
    this.pause();
    if (!this.status) this.seek(finding.step < 0 ? this.run.last : finding.step);
    this.update({ tab: this.ownTab ?? "Node", sought: "" });
    this.pickBlamed(finding);
    if (!finding.inside?.length || (await this.selectAddress(finding.inside)) || !this.picked) return;
    const { run, name } = this.picked;
    const own = run.findings.find(({ node, kind }) => kind === finding.kind && run.scene.nodes[node]?.name === name);
    if (own) this.pickBlamed(own, run);
  }

  /** Its node, and in that the very element that it names. */
  pickBlamed(finding: Finding, run = this.run): void {
    const { nodes, tensors } = run.scene;
    const name = nodes[finding.node]?.name ?? tensors[finding.tensor]?.name;
    if (run === this.run) this.lit = finding;
    if (name === undefined || !finding.element) {
      this.select(name ?? null, true, run);
      return;
    }
    const { primal = finding.tensor, iteration = finding.iteration } = tensors[finding.tensor];
    this.side = primal === finding.tensor ? "value" : "gradient";
    this.pick({ run, name, tensor: tensors[primal].name, iteration, element: finding.element }, true);
  }

  /** It stops before the node and before its gradient. A gradient's own node stands for the node that it belongs to. */
  toggleBreakpoint(run: Run, name: string): void {
    const { nodes } = run.scene;
    const number = run.nodeNamed.get(name);
    if (!this.status || number === undefined) return;
    const node = nodes[nodes[number].origin]?.name ?? name;
    const set = this.breakpointsIn(run).find((point) => point.node === node || point.node === name);
    if (set) this.command("remove_breakpoint", { index: this.status.breakpoints.indexOf(set) });
    else
      this.command("toggle_breakpoint", {
        node,
        inside: run.path,
        phase: this.run.scene.planned.backward ? "both" : null,
      });
  }

  async command(kind: string, parameters: object): Promise<{ stopped: boolean }> {
    this.commandsRunning++;
    this.update({ notice: "" });
    try {
      const answer = await this.kernel.ask<{ stopped: boolean }>(kind, parameters);
      await this.following;
      return answer;
    } catch (error) {
      this.notice = (error as Error).message;
      return { stopped: true };
    } finally {
      this.commandsRunning--;
      this.update();
    }
  }

  togglePlay(): void {
    if (this.playing) {
      this.pause();
      return;
    }
    if (this.isHeldBack()) return;
    const restarts = !this.canAdvance;
    if (restarts) this.seek(this.run.last > 0 ? 0 : this.run.scene.first);
    this.update({ playing: true });
    this.schedule(restarts ? this.stepMilliseconds : 0);
  }

  pause(): void {
    clearTimeout(this.timer);
    this.timer = 0;
    if (this.playing) this.update({ playing: false });
  }

  /** After the first picture has been painted, so that the kernel does not keep that waiting. */
  private pageIn(): void {
    const { run } = this;
    if (!run.isPaging || this.asked.has(run)) return;
    this.asked.add(run);
    const complain = ({ message }: Error) => this.update({ notice: `The steps could not be fetched. ${message}` });
    const start = () => fetchSteps(run, this.kernel, () => this.update()).catch(complain);
    requestAnimationFrame(() => setTimeout(start));
  }

  private entered(run: Run, node: number): Run | undefined {
    return this.frame.trail.find((inner) => inner.outer === run && inner.link?.node === node);
  }

  private async catchUp(run: Run): Promise<void> {
    run.extend(await this.kernel.ask<Steps>("steps", { scope: run.scope, start: run.last + 1 }));
  }

  /** Moves that wait for a body are taken one after the other, so that none is lost. Resolves to whether it failed. */
  private inTurn(action: () => Promise<void>): Promise<boolean> {
    const turn = this.moving.then(async () => {
      this.commandsRunning++;
      try {
        await action();
        return false;
      } catch (error) {
        this.notice = (error as Error).message;
        return true;
      } finally {
        this.commandsRunning--;
        this.update();
      }
    });
    this.moving = turn;
    return turn;
  }

  private arrive(run: Run, cursor: number): void {
    run.seek(cursor);
    for (const { outer, link } of run.trail) {
      if (!outer || !link) continue;
      outer.seek(link.step - 1);
      if (run.key !== this.frame.key) this.open = new Set(this.open).add(outer.keyOf(link.node));
    }
    // The panels go along into a body, and out of it.
    if (run.key !== this.frame.key && this.picked && this.picked.run.key !== run.key) this.select(null);
    this.frame = run;
  }

  private refreshBodies(): void {
    const { bodies, picked } = this;
    const missing = bodies.refresh(this.frame, this.open);
    for (const [key, fetching] of missing) {
      if (this.awaited.has(fetching)) continue;
      this.awaited.add(fetching);
      fetching.then(
        () => this.update(),
        ({ message }: Error) => {
          const open = new Set(this.open);
          if (!bodies.chosen.delete(key)) open.delete(key);
          this.update({ open, notice: message });
        },
      );
    }
    const runs = [...this.frame.trail, ...[...bodies.shown.values()].flat()];
    if (!picked || missing.size || runs.includes(picked.run)) return;
    const run = runs.find(({ key }) => key === picked.run.key);
    const isThere = run && (run.nodeNamed.has(picked.name) || run.tensorNamed.has(picked.name));
    this.pick(isThere ? { ...picked, run } : null);
  }

  private schedule(milliseconds: number): void {
    const timer = setTimeout(async () => {
      const stride = Math.ceil(this.speed / 32);
      let stopped = !this.canAdvance || this.isHeldBack();
      // Only the kernel knows whether a breakpoint stops a debugger.
      const { run } = this;
      if (run.isPaging) stopped = false;
      else if (!stopped && this.status && run.cursor >= 0)
        ({ stopped } = await this.command("advance", { steps: stride }));
      else if (!stopped && this.frame !== run) stopped = await this.move("over");
      else if (!stopped)
        this.seek(run.cursor < 0 ? Math.min(run.cursor + stride, 0) : run.endOfTick(run.cursor + stride));
      if (this.timer !== timer) return;
      if (stopped) this.pause();
      else this.schedule(this.stepMilliseconds * stride);
    }, milliseconds);
    this.timer = timer;
  }
}
