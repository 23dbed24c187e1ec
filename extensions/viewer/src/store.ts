// What the user has chosen. Every part of the viewer is drawn from this, at most once a frame.

import { type Colouring, colourings } from "./overlay";
import type { Run } from "./run";
import type { DebuggerStatus, Finding, Scene, Words } from "./scene";

/** The kernel, as far as the viewer needs it. */
export interface Kernel {
  ask<T>(kind: string, parameters: object): Promise<T>;
  report(cursor: number, selection: string | null): void;
}

export type Tab = "Compare" | "Placement" | "Memory" | "Node" | "Counters" | "Gradients" | "Schedule" | "Log";
export type Variant = keyof Scene["drawings"];

export interface Part {
  readonly element: Element;
  draw(): void;
}

const MILLISECONDS_PER_STEP = 900;
const STEPS_PER_PAGE = 500;

export class Store {
  selection: string | null = null;
  /** The finding whose path is lit. */
  lit: Finding | null = null;
  /** The nodes that a panel points out in the graph. */
  marked: Set<number> | null = null;
  tab: Tab;
  variant: Variant = "plain";
  colouring: Colouring;
  /** The keys of the open groups. It is replaced, never changed. */
  open = new Set<string>();
  /** The text of the search, and how many times Enter has gone on to the next match. */
  sought = "";
  found = -1;
  playing = false;
  speed = 1;
  /** Null unless a debugger is shown. */
  status: DebuggerStatus | null = null;
  notice = "";
  /** Counts the requests to bring the selection into view. */
  reveals = 0;
  onDraw = () => {};
  private frame = 0;
  private timer = 0;
  private commandsRunning = 0;
  /** The first step of each page whose words have been asked for. */
  private readonly asked = new WeakSet<object>();

  constructor(
    public run: Run,
    readonly kernel: Kernel,
  ) {
    this.tab = this.ownTab ?? "Counters";
    [this.colouring] = colourings(run.scene);
  }

  /** The panel that is the point of what is shown, if that is more than a run. */
  get ownTab(): Tab | undefined {
    const { comparison, placement, arena } = this.run.scene;
    return comparison ? "Compare" : placement ? "Placement" : arena && "Memory";
  }

  get isOnItsOwnTab(): boolean {
    return this.tab === this.ownTab && !this.sought;
  }

  get stepMilliseconds(): number {
    return MILLISECONDS_PER_STEP / this.speed;
  }

  get canAdvance(): boolean {
    return this.run.cursor < this.run.last || (this.status !== null && !this.run.ended);
  }

  get busy(): boolean {
    return this.commandsRunning > 0 && !this.playing;
  }

  /** If they are not here yet, they are asked for, and so are those just ahead. */
  wordsAt(step: number): Words | undefined {
    const { run } = this;
    for (const wanted of [step, Math.min(step + STEPS_PER_PAGE / 2, run.last)]) {
      const start = wanted - ((wanted - run.scene.first) % STEPS_PER_PAGE);
      if (run.stepAt(wanted).words || this.asked.has(run.stepAt(start))) continue;
      this.asked.add(run.stepAt(start));
      const last = Math.min(start + STEPS_PER_PAGE - 1, run.last);
      this.kernel.ask<{ words: Words[] }>("words", { start, last }).then(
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
    this.frame ||= requestAnimationFrame(() => this.drawNow());
  }

  drawNow(): void {
    cancelAnimationFrame(this.frame);
    this.frame = 0;
    this.onDraw();
  }

  /** A debugger is moved along, and takes the steps that it has not taken yet. */
  seek(step: number): void {
    const { run } = this;
    const beyond = step > run.last && this.status !== null && !run.ended;
    if (beyond) this.command("seek", { step });
    else {
      run.seek(step);
      this.kernel.report(run.cursor, this.selection);
    }
    this.update({ notice: "" });
  }

  stepBy(steps: number): void {
    this.pause();
    if (this.status && !this.run.ended && this.run.cursor + steps > this.run.last) this.command("step", {});
    else this.seek(this.run.cursor + steps);
  }

  /** To the start of the run, and from there to the start of the dims phase. */
  seekStart(): void {
    this.pause();
    this.seek(this.run.cursor > 0 ? 0 : this.run.scene.first);
  }

  seekEnd(): void {
    this.pause();
    this.seek(Number.MAX_SAFE_INTEGER);
  }

  select(selection: string | null, reveal = false): void {
    this.update({ selection, reveals: this.reveals + Number(reveal) });
    this.kernel.report(this.run.cursor, selection);
  }

  /** Goes to a step and brings its node into view. */
  visit(step: number): void {
    this.pause();
    this.seek(step);
    const { node } = this.run.stepAt(step);
    if (node !== undefined) this.select(this.run.scene.nodes[node].name, true);
  }

  showFinding(finding: Finding): void {
    const { nodes, tensors } = this.run.scene;
    this.pause();
    if (!this.status) this.seek(finding.step < 0 ? this.run.last : finding.step);
    this.update({ lit: finding, tab: this.ownTab ?? "Node", sought: "" });
    this.select(nodes[finding.node]?.name ?? tensors[finding.tensor]?.name ?? null, true);
  }

  async command(kind: string, parameters: object): Promise<{ stopped: boolean }> {
    this.commandsRunning++;
    this.update({ notice: "" });
    try {
      return await this.kernel.ask(kind, parameters);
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

  private schedule(milliseconds: number): void {
    const timer = setTimeout(async () => {
      const stride = Math.ceil(this.speed / 32);
      let stopped = !this.canAdvance;
      // Only the kernel knows whether a breakpoint stops a debugger.
      if (!stopped && this.status && this.run.cursor >= 0)
        ({ stopped } = await this.command("advance", { steps: stride }));
      else if (!stopped)
        this.seek(this.run.cursor < 0 ? Math.min(this.run.cursor + stride, 0) : this.run.cursor + stride);
      if (this.timer !== timer) return;
      if (stopped) this.pause();
      else this.schedule(this.stepMilliseconds * stride);
    }, milliseconds);
    this.timer = timer;
  }
}
