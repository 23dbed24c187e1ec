// The score against the layers kept in float, and the layers by gain. Ticking one has the kernel measure that choice.
import { fill, html, setAttributes, setText, svg } from "../dom";
import { clamp, formatBytes, formatGain, formatNumber } from "../format";
import type { Portable } from "../scene";
import type { Part, Store } from "../store";
import { List, nameCell } from "./list";
import { Query } from "./query";

/** See workbench/views/subjects/gains.py. */
export interface Mending {
  unit: string;
  target: Portable;
  layers: { name: string; node: number; gain: Portable; kept: boolean; size: number; reasons: [string, string][] }[];
  curve: Point[];
}

interface Point {
  layers: number;
  score: Portable;
  size: number;
}

/** The ticks outlast the panel, which is made anew whenever its tab is opened. */
const TICKED = new WeakMap<Mending, Set<number>>();

export class PrecisionPanel implements Part {
  readonly element: HTMLElement;
  private readonly mending: Mending;
  private readonly ticked: Set<number>;
  private readonly found: Point;
  private readonly range: [low: number, high: number];
  private readonly marker = svg("path", { class: "wb-ticked-point" });
  private readonly outcome = html("p", { class: "wb-key", role: "status", "data-outcome": true });
  private readonly why = html("p", { class: "wb-needs" });
  private readonly list = new List(
    (index) => this.row(index),
    (index) => this.store.select(this.store.run.scene.nodes[this.mending.layers[index].node]?.name ?? null, true),
  );
  private readonly query: Query<Point>;
  /** Of the layers that are ticked; or why there is none yet. */
  private point: Point | string;

  constructor(private readonly store: Store) {
    this.mending = store.run.scene.mending as Mending;
    const { layers, curve, target } = this.mending;
    const kept = [...layers.keys()].filter((index) => layers[index].kept);
    this.ticked = TICKED.get(this.mending) ?? new Set(kept);
    TICKED.set(this.mending, this.ticked);
    this.found = curve.find((point) => point.layers === kept.length) as Point;
    this.point = this.found;
    // With every layer kept only rounding is left, which would flatten the rest of the curve.
    const shown = curve.length > 2 && this.mending.unit ? curve.slice(0, -1) : curve;
    const finite = [target, ...shown.map((point) => point.score)].map(Number).filter(Number.isFinite);
    this.range = [Math.min(...finite), Math.max(...finite)];
    this.query = new Query<Point>(
      store,
      "trial",
      (point) => this.show(point),
      (message) => this.show(message),
    );
    const head = ["keep", "layer", "why", "gain", "adds"].map((text) => html("span", {}, text));
    this.element = html(
      "div",
      { class: "wb-column wb-precision" },
      this.chart(),
      this.outcome,
      html("div", { class: "wb-row wb-gain-row wb-head" }, ...head),
      this.list.element,
      this.why,
    );
    this.measure();
  }

  draw(): void {
    const { run, selection } = this.store;
    const { layers } = this.mending;
    const chosen = layers.findIndex(({ node }) => node === run.nodeNamed.get(selection ?? ""));
    const reasons = layers[chosen]?.reasons.map(([, text]) => `${text[0].toUpperCase()}${text.slice(1)}.`);
    setText(this.why, reasons ? reasons.join(" ") || "Nothing unusual was found in its values." : "");
    const { point } = this;
    setAttributes(this.marker, { d: typeof point === "string" ? "" : `M${this.place(point)}h0` });
    setText(this.outcome, typeof point === "string" ? point : this.described(point));
    this.list.draw(layers.length, chosen);
  }

  private described({ layers, score, size }: Point): string {
    const { unit, target } = this.mending;
    const verdict = Number(score) >= Number(target) ? "reaches" : "misses";
    const change = formatGain(Number(score) - Number(this.found.score) || 0, unit);
    const beside = this.isAsFound ? "" : ` (${change} beside the search's choice)`;
    return `${layers} kept: ${this.score(score)}${beside}, ${formatBytes(size)}. That ${verdict} the target.`;
  }

  private score(score: Portable): string {
    const [value, { unit }] = [Number(score), this.mending];
    if (!Number.isFinite(value)) return `${formatNumber(value)} ${unit}`.trim();
    return unit ? `${value.toFixed(1)} ${unit}` : String(Number(value.toPrecision(6)));
  }

  private get isAsFound(): boolean {
    return this.mending.layers.every(({ kept }, index) => kept === this.ticked.has(index));
  }

  private show(point: Point | string): void {
    this.point = this.isAsFound ? this.found : point;
    this.store.update();
  }

  private measure(): void {
    this.show("Measuring…");
    this.query.forget();
    if (!this.isAsFound) this.query.want({ layers: [...this.ticked] });
  }

  /** In a square of side 100. A score that is off the scale lies on its edge. */
  private place({ layers, score }: Pick<Point, "layers" | "score">): string {
    const [low, high] = this.range;
    const height = clamp((Number(score) - low) / (high - low || 1), -0.05, 1.05) || 0;
    return `${(100 * layers) / (this.mending.curve.at(-1)?.layers || 1)} ${95 - 90 * height}`;
  }

  private chart(): HTMLElement {
    const { curve, target } = this.mending;
    const line = (className: string, points: Pick<Point, "layers" | "score">[]) =>
      svg("path", { class: className, d: `M${points.map((point) => this.place(point)).join("L")}` });
    const dots = curve.map((point) => {
      const title = svg("title", {}, `${point.layers} kept: ${this.score(point.score)}, ${formatBytes(point.size)}`);
      return svg("path", { class: "wb-curve-point", d: `M${this.place(point)}h0` }, title);
    });
    const ends = [curve[0], curve[curve.length - 1]];
    const level = ends.map(({ layers }) => ({ layers, score: target }));
    const chart = svg(
      "svg",
      { class: "wb-chart", viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" },
      line("wb-target", level),
      line("wb-curve", curve),
      ...dots,
      this.marker,
    );
    setAttributes(chart, { "aria-label": "Score by layers kept" });
    const caption = html("div", { class: "wb-caption" });
    const [first, last] = ends.map(({ layers, size }) => html("span", {}, `${layers} kept, ${formatBytes(size)}`));
    fill(caption, first, html("span", {}, `dashed: the target, ${this.score(target)}`), last);
    const scale = [...this.range].reverse().map((score) => html("span", {}, this.score(score)));
    const plot = html("div", { class: "wb-plot" }, chart);
    return html("div", { class: "wb-depth" }, html("div", { class: "wb-ends" }, ...scale), plot, caption);
  }

  private row(index: number): HTMLElement {
    const { name, node, gain, size, reasons } = this.mending.layers[index];
    const toggle = (event: Event) => {
      event.preventDefault(); // The row is drawn again from `ticked`.
      if (!this.ticked.delete(index)) this.ticked.add(index);
      this.measure();
    };
    const checked = this.ticked.has(index);
    const tick = html("input", { type: "checkbox", checked, "aria-label": `Keep ${name} in float`, onclick: toggle });
    // Picking the row would replace it before the click arrives.
    tick.addEventListener("pointerdown", (event) => event.stopPropagation());
    const isCurrent = node === this.store.run.nodeNamed.get(this.store.selection ?? "");
    return html(
      "div",
      { class: "wb-row wb-gain-row", "data-layer": name, "data-current": isCurrent },
      tick,
      nameCell(name),
      html("span", { class: "wb-muted" }, reasons[0]?.[0]),
      html("span", {}, formatGain(gain, this.mending.unit)),
      html("span", {}, size > 0 ? formatBytes(size) : ""),
    );
  }
}
