// Live bytes by step, as the memory planner counts them: of this run, and of the same run in another order.
import { fill, html, setAttributes, setText, svg } from "../dom";
import { clamp, formatBytes } from "../format";
import type { Run } from "../run";
import type { Part, Store } from "../store";
import { Query } from "./query";

interface Live {
  absent?: string;
  live?: number[];
  ticks?: number;
}

const POLICIES = ["file", "depth-first", "breadth-first", "critical-path", "memory"];

export class Orders implements Part {
  readonly element: HTMLElement;
  private readonly now = html("span");
  private readonly top = html("span");
  private readonly note = html("p", { class: "wb-muted" });
  private readonly cursor = svg("path", { class: "wb-cursor" });
  private readonly chart: SVGSVGElement;
  /** This run, and then the other order. */
  private readonly sides = ["wb-own-order", "wb-other-order"].map((name) => ({
    name,
    answer: {} as Live,
    line: svg("path", { class: name }),
    peak: html("span"),
    length: html("span"),
  }));
  private readonly queries: Query<Live>[];
  private steps = 1;

  constructor(
    private readonly store: Store,
    private readonly run: Run,
  ) {
    const { policy, workers } = run.scene.order;
    this.queries = this.sides.map((_, side) => {
      const onError = (absent: string) => this.show(side, { absent });
      return new Query<Live>(store, "live_bytes", (answer) => this.show(side, answer), onError);
    });
    const onchange = () => {
      if (!count.value || !count.validity.valid) count.value = String(store.rival?.workers ?? workers);
      this.show(1, {});
      this.queries[1].forget();
      store.update({ rival: other.value ? { policy: other.value, workers: count.valueAsNumber } : null });
    };
    const other = html(
      "select",
      { "aria-label": "Another order", onchange },
      html("option", { value: "" }, "compare with…"),
      ...POLICIES.map((value) => html("option", { value, selected: value === store.rival?.policy }, value)),
    );
    const value = store.rival?.workers ?? workers;
    const count = html("input", { type: "number", min: 1, value, "aria-label": "Its workers", onchange });
    const lines = this.sides.map(({ line }) => line);
    const attributes = { class: "wb-chart", preserveAspectRatio: "none", role: "img" };
    this.chart = svg("svg", { ...attributes, "aria-label": "Live bytes by step" }, ...lines, this.cursor);
    this.chart.addEventListener("click", ({ clientX }) => {
      const { left, width } = this.chart.getBoundingClientRect();
      store.goTo(run, clamp(Math.floor(((clientX - left) / width) * this.steps), 0, run.last));
    });
    const own = { function: "your function", list: "the given order" }[policy] ?? policy;
    const rows = [
      [html("span", {}, own), html("span", {}, String(workers))],
      [other, count],
    ].map((cells, side) => {
      const { name, peak, length } = this.sides[side];
      const swatch = html("i", { class: `wb-swatch ${name}` });
      return html("div", { "data-order": side ? "other" : "own" }, swatch, ...cells, peak, length);
    });
    const head = ["", "order", "workers", "peak", "length"].map((text) => html("span", { class: "wb-muted" }, text));
    this.element = html(
      "div",
      { class: "wb-orders" },
      html("div", { class: "wb-scale wb-muted" }, this.now, this.top),
      html("div", { class: "wb-plot" }, this.chart),
      html("div", { class: "wb-order-table" }, html("div", {}, ...head), ...rows),
      this.note,
    );
  }

  draw(): void {
    const { run, store } = this;
    const { scope } = run;
    this.queries[0].want({ scope, policy: null, workers: run.scene.order.workers }, run.last);
    if (store.rival) this.queries[1].want({ scope, ...store.rival }, Number(run.ended));
    const bytes = this.sides[0].answer.live?.[run.cursor];
    setText(
      this.now,
      `Live bytes by step${bytes === undefined ? "" : `: ${formatBytes(bytes)} at step ${run.cursor}`}`,
    );
    setAttributes(this.cursor, { d: `M${run.cursor + 0.5} 0v1` });
  }

  private show(side: number, answer: Live): void {
    const { run, sides, store } = this;
    sides[side].answer = side && !store.rival ? {} : answer;
    const peaks = sides.map(({ answer: { live = [] } }) => live.reduce((a, b) => Math.max(a, b), 0));
    const top = Math.max(...peaks);
    const planned = Object.values(run.scene.planned).reduce((a, b) => a + b, 1);
    this.steps = Math.max(run.ended ? 1 : planned, ...sides.map(({ answer: { live = [] } }) => live.length));
    setAttributes(this.chart, { viewBox: `0 0 ${this.steps} 1` });
    setText(this.top, top ? `top: ${formatBytes(top)}` : "");
    for (const [index, { answer: drawn, line, peak, length }] of sides.entries()) {
      const { live, ticks } = drawn;
      const stairs = live?.map((bytes, step) => `V${1 - (0.97 * bytes) / (top || 1)}H${step + 1}`).join("");
      setAttributes(line, { d: stairs ? `M0 1${stairs}V1` : "" });
      setText(peak, live ? formatBytes(peaks[index]) : "–");
      setText(length, live ? `${ticks} ${ticks === 1 ? "tick" : "ticks"}${run.ended ? "" : " so far"}` : "–");
    }
    fill(this.note, sides[0].answer.absent ?? sides[1].answer.absent);
    store.update();
  }
}
