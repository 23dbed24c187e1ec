// One value or gradient: statistics, a heat map of one slice, a histogram, and the numbers themselves.
import { type Child, fill, html, setAttributes } from "../dom";
import { formatNumber } from "../format";
import type { Portable } from "../scene";
import type { Store } from "../store";
import { type Heat, heatMap, histogram } from "./pictures";
import { Query } from "./query";

interface Statistics extends Partial<Record<"min" | "max" | "mean" | "std" | "norm", Portable>> {
  size: number;
  nans: number;
  infinities: number;
  zeros: number;
  histogram?: number[];
}

export interface Slice {
  /** Why there are no values, or why they are not those that were asked for. */
  absent?: string;
  shape: number[];
  axes: (string | null)[];
  iterations: number;
  iteration: number;
  index?: number[];
  statistics?: Statistics;
  heat?: Heat;
  values?: { row: number; column: number; cells: string[][] };
}

export class TensorView {
  private readonly controls = html("div", { class: "wb-slicer" });
  private readonly content = html("div");
  readonly element = html("div", { class: "wb-tensor" }, this.controls, this.content);
  private readonly query: Query<Slice>;
  private name: string | null = null;
  private gradient = false;
  private within: string | null = null;
  private iteration: number | null = null;
  private at: number[] | null = null;
  private controlled = "";

  constructor(private readonly store: Store) {
    this.query = new Query(
      store,
      "tensor",
      (slice) => this.draw(slice),
      (message) => fill(this.content, message),
    );
  }

  /** `within` is the node whose inner graph has the tensor. */
  show(name: string | null, gradient: boolean, within: string | null): void {
    const isAnother = name !== this.name || within !== this.within;
    if (isAnother) this.at = null;
    if (isAnother && (within === null || within !== this.within)) this.iteration = null;
    // Until the answer comes, the numbers on screen are those of something else.
    if (isAnother || gradient !== this.gradient) setAttributes(this.element, { "data-showing": null });
    [this.name, this.gradient, this.within] = [name, gradient, within];
    this.element.hidden = name === null;
    const { iteration, at } = this;
    if (name !== null) this.query.want({ name, gradient, iteration, at, within, step: this.store.run.cursor });
  }

  private draw(slice: Slice): void {
    const { shape = [], statistics, heat, values, index = [] } = slice;
    setAttributes(this.element, { "data-showing": this.gradient ? "gradient" : "value" });
    this.drawControls(slice);
    const [rows, columns] = [1, 1, ...shape].slice(-2);
    const moveWindow = (down: number, right: number) => {
      this.at = [...index, Math.floor(down * rows), Math.floor(right * columns)];
      this.store.update();
    };
    const plane = shape.map((size, axis) => (slice.axes[axis] ? `${slice.axes[axis]}=${size}` : size)).slice(-2);
    fill(
      this.content,
      statistics && facts(statistics),
      statistics &&
        statistics.size > 1 &&
        html(
          "div",
          { class: "wb-pictures" },
          heat && heatMap(heat, plane.join(" × "), moveWindow),
          statistics.histogram && histogram(statistics.histogram, statistics.min ?? 0, statistics.max ?? 0),
        ),
      (slice.absent || !values) && html("p", { class: "wb-muted" }, slice.absent ?? "It is empty."),
      values && table(values, rows > values.cells.length || columns > values.cells[0].length),
    );
  }

  /** Kept while they stay the same, so that typing in one is not interrupted. */
  private drawControls({ shape = [], axes, index = [], iterations = 0, iteration }: Slice): void {
    const key = JSON.stringify([this.name, shape, iterations, this.at || index]);
    if (key === this.controlled || this.controls.contains(document.activeElement)) return;
    this.controlled = key;
    const field = (label: string, value: number, size: number, set: (value: number) => void) =>
      indexField(label, value, size, (chosen) => {
        set(chosen);
        this.store.update();
      });
    fill(
      this.controls,
      field("iteration", iteration, iterations, (value) => {
        this.iteration = value;
      }),
      ...index.map((at, axis) =>
        field(axes[axis] ?? `axis ${axis}`, at, shape[axis], (value) => {
          this.at = (this.at ?? [...index, 0, 0]).with(axis, value);
        }),
      ),
    );
  }
}

export function indexField(label: string, value: number, size: number, set: (value: number) => void): Child {
  const oninput = () => input.value !== "" && input.validity.valid && set(input.valueAsNumber);
  const input: HTMLInputElement = html("input", { type: "number", min: 0, max: size - 1, value, oninput });
  return size > 1 && html("label", {}, label, input, html("span", { class: "wb-muted" }, `of 0–${size - 1}`));
}

function facts(statistics: Statistics): HTMLElement {
  const fact = (label: string, value: Portable, alarm = false) =>
    html("span", { "data-alarm": alarm }, html("span", { class: "wb-muted" }, label), ` ${formatNumber(value)}`);
  const moments = (["min", "max", "mean", "std", "norm"] as const).map((name) => {
    const value = statistics[name];
    return value !== undefined && fact(name, value);
  });
  const { nans, infinities, zeros } = statistics;
  const counts = [nans > 0 && fact("NaN", nans, true), infinities > 0 && fact("Inf", infinities, true)];
  return html("div", { class: "wb-facts" }, ...counts, ...moments, zeros > 0 && fact("zeros", zeros));
}

function table({ row, column, cells }: NonNullable<Slice["values"]>, isPart: boolean): HTMLElement {
  const head = html("tr", {}, html("th"), ...cells[0].map((_, index) => html("th", {}, String(column + index))));
  const lines = cells.map((line, index) =>
    html(
      "tr",
      {},
      html("th", {}, String(row + index)),
      ...line.map((text) => html("td", { "data-alarm": /^-?(NaN|Inf)$/.test(text) }, text)),
    ),
  );
  const hint = isPart && html("p", { class: "wb-muted" }, "Click the heat map to see the values there.");
  return html("div", { class: "wb-values" }, html("table", {}, head, ...lines), hint);
}
