// The order of a pass: its memory, a lane for each worker, and the slack of each firing if any number ran at once.
import { type Child, fill, html, setAttributes, svg } from "../dom";
import { formatSeconds } from "../format";
import type { Run } from "../run";
import type { Part, Store } from "../store";
import { choices, List, nameCell } from "./list";
import { Orders } from "./orders";
import { Query } from "./query";

/** The last of a firing's parents to finish, and what it reads from that one. */
type Awaited = [step: number, tensor: number] | null;
type Slot = [step: number, early: number, late: number, worker: number, start: number, finish: number, Awaited];

interface Schedule {
  slots: Slot[];
  /** Of a paused run: the node that fires next. */
  next: [node: number, Awaited] | null;
}

const MOST_LANES = 16;
const MOST_NAMED = 40;

export class SchedulePanel implements Part {
  readonly element: HTMLElement;
  private readonly run: Run;
  private readonly orders: Orders;
  private readonly key = html("div", { class: "wb-key" });
  private readonly axis = html("div", { class: "wb-row wb-bar-row wb-head" });
  private readonly list = new List(
    (index) => this.row(index),
    (index) => this.store.visit(this.run, this.slots[index][0]),
  );
  private readonly slack = html("div", { class: "wb-column" }, this.axis, this.list.element);
  private readonly lanes = html("div", { class: "wb-workers" });
  private readonly doings = html("div", { class: "wb-doings" });
  private readonly workers = html("div", { class: "wb-by-worker" }, this.lanes, this.doings);
  private readonly query: Query<Schedule>;
  private slots: Slot[] = [];
  private next: Schedule["next"] = null;
  private length = 1;
  private end = 1;
  private laneCount = 1;
  private view: "workers" | "slack";
  private drawn = Number.NaN;

  constructor(private readonly store: Store) {
    this.run = store.viewed;
    this.view = this.hasLanes ? "workers" : "slack";
    this.orders = new Orders(store, this.run);
    this.element = html("div", { class: "wb-column" }, this.orders.element, this.key, this.slack, this.workers);
    const onError = (message: string) => fill(this.key, message);
    this.query = new Query(store, "schedule", (schedule) => this.show(schedule), onError, onError);
  }

  private get hasLanes(): boolean {
    const { workers, measured } = this.run.scene.order;
    return workers > 1 || measured;
  }

  /** A profile has times only for the forward pass. */
  private get isMeasured(): boolean {
    return this.run.scene.order.measured && this.run.phase !== "backward";
  }

  draw(): void {
    const { run } = this;
    this.query.want({ scope: run.scope, phase: run.phase === "backward" ? "backward" : "forward" }, run.last);
    this.orders.draw();
    [this.slack.hidden, this.workers.hidden] = [this.view !== "slack", this.view !== "workers"];
    const current = this.slots.findIndex(([step]) => step === run.cursor);
    if (this.view === "slack") this.list.draw(this.slots.length, current);
    else if (this.drawn !== run.cursor) this.drawWorkers(this.slots[current]);
  }

  private show({ slots, next }: Schedule): void {
    const { store, run } = this;
    if (!this.element.isConnected) return;
    [this.slots, this.next, this.drawn] = [slots.filter(([step]) => step <= run.last), next, Number.NaN];
    const most = (column: 1 | 3 | 5) => slots.reduce((found, slot) => Math.max(found, slot[column]), 0);
    [this.length, this.end] = [most(1) || 1, most(5) || 1];
    this.laneCount = Math.max(most(3) + 1, this.isMeasured ? 1 : run.scene.order.workers);
    const choose = (view: typeof this.view) => {
      this.view = view;
      this.show({ slots, next });
    };
    fill(this.key, this.hasLanes && choices(["workers", "slack"], this.view, choose), ...this.totals());
    const ends = html("span", { class: "wb-scale" }, html("span", {}, "1"), "step", html("span", {}, `${this.length}`));
    fill(this.axis, html("span", {}, "node"), ends, html("span", {}, this.isMeasured ? "profile" : "time"));
    const critical = this.slots.filter(([, early, late]) => early === late).map(([step]) => this.nodeAt(step));
    store.update({ marked: critical.length && this.view === "slack" ? { run, nodes: new Set(critical) } : null });
  }

  private totals(): Child[] {
    const { slots, laneCount } = this;
    if (!slots.length) return ["No node has fired in this pass."];
    if (this.view === "workers") {
      const busy = slots.reduce((total, slot) => total + slot[5] - slot[4], 0) / (this.end * laneCount);
      const lanes = `${laneCount} ${this.isMeasured ? "thread" : "worker"}${laneCount > 1 ? "s" : ""}`;
      const length = this.isMeasured ? `${formatSeconds(this.end)} in the profile` : `${this.end} ticks in this pass`;
      return [`${length}, on ${lanes}, ${Math.round(busy * 100)}% busy.`];
    }
    const seconds = formatSeconds(slots.reduce((total, slot) => total + this.secondsOf(slot), 0));
    const swatch = (className: string) => html("span", { class: `wb-swatch ${className}` });
    return [
      `${slots.length} firings, in ${seconds}, could take ${this.length} steps side by side.`,
      html("br"),
      ...[swatch("wb-critical"), "critical path", swatch("wb-early"), "early step", swatch("wb-slack"), "slack"],
    ];
  }

  private secondsOf([step, , , , start, finish]: Slot): number {
    return this.isMeasured ? finish - start : (this.run.stepAt(step).seconds ?? 0);
  }

  private nodeAt(step: number): number {
    return this.run.stepAt(step).node ?? -1;
  }

  private nameAt(step: number): string {
    return this.run.scene.nodes[this.nodeAt(step)].name;
  }

  private drawWorkers(current: Slot | undefined): void {
    const { run, end, isMeasured } = this;
    this.drawn = run.cursor;
    const word = isMeasured ? "thread" : "worker";
    const together = new Set(run.together());
    const lanes = Array.from({ length: Math.min(this.laneCount, MOST_LANES) }, (_, worker) =>
      this.slots.filter((slot) => slot[3] === worker),
    );
    const lane = (slots: Slot[], worker: number) => {
      const bars = (className: string, test: (step: number) => boolean) => {
        const bar = ([, , , , start, finish]: Slot) => `M${start / end} 0H${finish / end}V1H${start / end}z`;
        const d = slots.flatMap((slot) => (test(slot[0]) ? [bar(slot)] : [])).join("");
        return svg("path", { class: className, d });
      };
      const names = (end <= MOST_NAMED && !isMeasured ? slots : []).map(([step, , , , start]) => {
        const style = `left: ${(start / end) * 100}%; width: ${100 / end}%`;
        return html("span", { class: "wb-block-name", style }, this.nameAt(step));
      });
      const chart = svg(
        "svg",
        { class: "wb-chart", viewBox: "0 0 1 1", preserveAspectRatio: "none", "data-dense": slots.length > 60 },
        bars("wb-later", (step) => step > run.cursor),
        bars("wb-earlier", (step) => step <= run.cursor),
        bars("wb-running", (step) => together.has(step)),
      );
      chart.addEventListener("click", ({ clientX }) => {
        const { left, width } = chart.getBoundingClientRect();
        const slot = slots.findLast(([, , , , start]) => start <= ((clientX - left) / width) * end) ?? slots[0];
        if (slot) this.store.visit(run, slot[0]);
      });
      const plot = html("div", { class: "wb-plot", "data-worker": worker }, chart, ...names);
      return [html("span", { class: "wb-muted" }, `${word} ${worker}`), plot];
    };
    const hidden = this.laneCount - lanes.length;
    fill(this.lanes, ...lanes.flatMap(lane), hidden > 0 && html("span", { class: "wb-muted" }, `+ ${hidden} more`));
    if (!current) {
      fill(this.doings, html("p", { class: "wb-muted" }, `Go to a firing to see what each ${word} does then.`));
      return;
    }
    const when = isMeasured ? `At ${formatSeconds(current[4])}` : `In tick ${current[5]}`;
    const doing = (slots: Slot[], worker: number) => {
      const line = html("p", {}, html("b", {}, `${word} ${worker} `), this.doingOf(slots, current));
      setAttributes(line, { "data-doing": worker });
      return line;
    };
    fill(this.doings, html("p", { class: "wb-muted" }, `${when}:`), ...lanes.map(doing));
  }

  /** What the worker of these slots does when `current` starts. */
  private doingOf(own: Slot[], current: Slot): string {
    const { run, slots, isMeasured } = this;
    const now = current[4];
    const busy = own.includes(current) ? current : own.find(([, , , , start, finish]) => start <= now && now < finish);
    if (busy) {
      const verb = busy[0] > run.cursor ? "also takes" : "runs";
      return `${verb} "${this.nameAt(busy[0])}"${isMeasured ? `, for ${formatSeconds(busy[5] - busy[4])}` : ""}.`;
    }
    // A simulated worker would take any node. Of a thread, the profile tells which one it took next.
    const later = (isMeasured ? own : slots).find(([, , , , start]) => start > now);
    const [node, awaited] = later ? [this.nodeAt(later[0]), later[6]] : (this.next ?? []);
    if (node === undefined) return `is idle: no work is left for it in this pass.`;
    const name = `"${run.scene.nodes[node].name}"`;
    const parent = slots.find(([step]) => step === awaited?.[0]);
    if (!awaited || !parent || parent[5] <= now)
      return later ? `is idle, though the inputs of ${name}, its next node, are there.` : `is free to take ${name}.`;
    const tensor = run.scene.tensors[awaited[1]].name;
    const source = tensor === this.nameAt(parent[0]) ? "" : ` from "${this.nameAt(parent[0])}"`;
    return `is idle: the next node, ${name}, waits for "${tensor}"${source}, on ${isMeasured ? "thread" : "worker"} ${parent[3]}.`;
  }

  private row(index: number): HTMLElement {
    const { run } = this;
    const [step, early, late] = this.slots[index];
    const name = this.nameAt(step);
    const block = (className: string, from: number, steps: number) =>
      html("span", {
        class: `wb-block ${className}`,
        style: `left: ${(from / this.length) * 100}%; width: ${(steps / this.length) * 100}%`,
      });
    return html(
      "div",
      {
        class: "wb-row wb-bar-row",
        title: `early ${early}, late ${late}, slack ${late - early}`,
        "data-slot": name,
        "data-current": step === run.cursor,
        "data-future": step > run.cursor,
        "data-selected": name === this.store.selectedIn(run),
      },
      nameCell(name),
      html(
        "span",
        { class: "wb-lane" },
        late > early && block("wb-slack", early, late - early),
        block(late > early ? "wb-early" : "wb-critical", early - 1, 1),
      ),
      html("span", {}, formatSeconds(this.secondsOf(this.slots[index]))),
    );
  }
}
