// When each firing could happen if any number ran at once: early step, slack, the critical path, and measured time.
import { fill, html } from "../dom";
import { formatSeconds } from "../format";
import type { Part, Store } from "../store";
import { List, nameCell } from "./list";
import { Query } from "./query";

type Slot = [step: number, early: number, late: number];

export class SchedulePanel implements Part {
  private readonly key = html("p", { class: "wb-key" });
  private readonly axis = html("div", { class: "wb-row wb-bar-row wb-head" });
  private readonly list = new List(
    (index) => this.row(index),
    (index) => this.store.visit(this.slots[index][0]),
  );
  readonly element = html("div", { class: "wb-column" }, this.key, this.axis, this.list.element);
  private readonly query: Query<{ slots: Slot[] }>;
  private slots: Slot[] = [];
  private length = 1;

  constructor(private readonly store: Store) {
    const onError = (message: string) => fill(this.key, message);
    this.query = new Query(store, "schedule", ({ slots }) => this.show(slots), onError);
  }

  draw(): void {
    const { run } = this.store;
    this.query.want({ phase: run.phase === "backward" ? "backward" : "forward" }, run.last);
    this.list.draw(
      this.slots.length,
      this.slots.findIndex(([step]) => step === run.cursor),
    );
  }

  private show(slots: Slot[]): void {
    const { store } = this;
    const { run } = store;
    if (!this.element.isConnected) return;
    this.slots = slots.filter(([step]) => step <= run.last);
    this.length = slots.reduce((longest, [, early]) => Math.max(longest, early), 1);
    const seconds = this.slots.reduce((total, [step]) => total + (run.stepAt(step).seconds ?? 0), 0);
    const swatch = (className: string) => html("span", { class: `wb-swatch ${className}` });
    if (slots.length === 0) fill(this.key, "No node has fired in this pass.");
    else {
      const totals = `${slots.length} firings, in ${formatSeconds(seconds)}, could take ${this.length} steps side by side.`;
      fill(
        this.key,
        totals,
        html("br"),
        swatch("wb-critical"),
        "critical path",
        swatch("wb-early"),
        "early step",
        swatch("wb-slack"),
        "slack",
      );
    }
    const scale = html(
      "span",
      { class: "wb-scale" },
      html("span", {}, "1"),
      "step",
      html("span", {}, String(this.length)),
    );
    fill(this.axis, html("span", {}, "node"), scale, html("span", {}, "time"));
    const critical = this.slots
      .filter(([, early, late]) => early === late)
      .map(([step]) => run.stepAt(step).node ?? -1);
    store.update({ marked: critical.length ? new Set(critical) : null });
  }

  private row(index: number): HTMLElement {
    const { run, selection } = this.store;
    const [step, early, late] = this.slots[index];
    const { node = -1, seconds = 0 } = run.stepAt(step);
    const { name } = run.scene.nodes[node];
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
        "data-selected": name === selection,
      },
      nameCell(name),
      html(
        "span",
        { class: "wb-lane" },
        late > early && block("wb-slack", early, late - early),
        block(late > early ? "wb-early" : "wb-critical", early - 1, 1),
      ),
      html("span", {}, formatSeconds(seconds)),
    );
  }
}
