// One value or gradient: statistics, a heat map of one slice, a histogram, and the numbers themselves.
import { button, type Child, fill, html, setAttributes } from "../dom";
import { formatNumber } from "../format";
import type { Scope } from "../run";
import type { Portable } from "../scene";
import type { Picked, Store } from "../store";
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

interface Question {
  scope: Scope;
  name: string;
  gradient: boolean;
  iteration: number | null;
  at: number[] | null;
  step: number;
}

const FEW_ELEMENTS = 16;

export class TensorView {
  private readonly controls = html("div", { class: "wb-slicer" });
  private readonly content = html("div");
  readonly element = html("div", { class: "wb-tensor" }, this.controls, this.content);
  private readonly query: Query<Slice, Question>;
  private picked: Picked | null = null;
  private subject = "";
  private controlled = "";

  constructor(private readonly store: Store) {
    const onError = (message: string) => {
      setAttributes(this.element, { "data-showing": "nothing" });
      fill(this.content, message);
    };
    this.query = new Query(store, "tensor", (slice, question) => this.draw(slice, question), onError);
  }

  show(picked: Picked | null, gradient: boolean): void {
    const subject = JSON.stringify([picked?.run.scope, picked?.tensor, gradient]);
    // Until the answer comes, the numbers are those of something else, and are hidden.
    if (subject !== this.subject) {
      setAttributes(this.element, { "data-showing": null });
      this.query.forget();
    }
    [this.picked, this.subject] = [picked, subject];
    this.element.hidden = !picked;
    if (!picked?.tensor) return;
    const { run, tensor: name, iteration = null, element: at = null } = picked;
    this.query.want({ scope: run.scope, name, gradient, iteration, at, step: run.cursor });
  }

  private change(part: Partial<Picked>): void {
    if (this.picked) this.store.pick({ ...this.picked, ...part });
  }

  private draw(slice: Slice, { scope, name, gradient }: Question): void {
    const { store } = this;
    const { shape = [], statistics, heat, values, index = [], iteration } = slice;
    setAttributes(this.element, { "data-showing": gradient ? "gradient" : "value" });
    this.drawControls(slice);
    const [rows, columns] = [1, 1, ...shape].slice(-2);
    const moveWindow = (down: number, right: number) =>
      this.change({ element: [...index, Math.floor(down * rows), Math.floor(right * columns)] });
    const edit = (element: number[] | null, text: string) => {
      this.change({}); // So that it stays on screen when the step goes back.
      store.pause();
      store.command("edit", { scope, name, gradient, iteration, element, text });
    };
    const editCell = (row: number, column: number, text: string) => {
      if (values) this.picked &&= { ...this.picked, element: [...index, values.row, values.column] };
      edit([...index, ...(shape.length > 1 ? [row, column] : shape.length ? [column] : [])], text);
    };
    const isEditable = store.status !== null && store.viewed.cursor >= 0;
    const plane = shape.map((size, axis) => (slice.axes[axis] ? `${slice.axes[axis]}=${size}` : size)).slice(-2);
    const pictures =
      statistics &&
      statistics.size > 1 &&
      html(
        "div",
        { class: "wb-pictures" },
        heat && heatMap(heat, plane.join(" × "), moveWindow),
        statistics.histogram && histogram(statistics.histogram, statistics.min ?? 0, statistics.max ?? 0),
      );
    const isPart = values && (rows > values.cells.length || columns > values.cells[0].length);
    const numbers = [
      values && table(values, isEditable ? editCell : undefined),
      isPart && html("p", { class: "wb-muted" }, "Click the heat map to see the values there."),
      values &&
        isEditable &&
        html(
          "p",
          { class: "wb-editing" },
          html("span", { class: "wb-muted" }, "Click a number to change it."),
          statistics && button("Set all to zero", () => edit(null, "0"), "Set all to zero", "wb-labelled"),
        ),
    ];
    fill(
      this.content,
      statistics && facts(statistics),
      (slice.absent || !values) && html("p", { class: "wb-muted" }, slice.absent ?? "It is empty."),
      ...((statistics?.size ?? 0) <= FEW_ELEMENTS ? [...numbers, pictures] : [pictures, ...numbers]),
    );
  }

  /** Kept while they stay the same, so that typing in one is not interrupted. */
  private drawControls({ shape = [], axes, index = [], iterations = 0, iteration }: Slice): void {
    const key = JSON.stringify([this.subject, shape, iterations, iteration, index]);
    if (key === this.controlled || this.controls.contains(document.activeElement)) return;
    this.controlled = key;
    fill(
      this.controls,
      indexField("iteration", iteration, iterations, (value) => this.change({ iteration: value })),
      ...index.map((at, axis) =>
        indexField(axes[axis] ?? `axis ${axis}`, at, shape[axis], (value) =>
          this.change({ element: (this.picked?.element ?? [...index, 0, 0]).with(axis, value) }),
        ),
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

type Edit = (row: number, column: number, text: string) => void;

function table({ row, column, cells }: NonNullable<Slice["values"]>, edit?: Edit): HTMLElement {
  const head = html("tr", {}, html("th"), ...cells[0].map((_, index) => html("th", {}, String(column + index))));
  const lines = cells.map((line, down) =>
    html(
      "tr",
      {},
      html("th", {}, String(row + down)),
      ...line.map((text, right) => cell(text, edit && ((typed) => edit(row + down, column + right, typed)))),
    ),
  );
  return html("div", { class: "wb-values" }, html("table", {}, head, ...lines));
}

/** Enter sets the value. Escape, or going elsewhere, leaves it as it was. */
function cell(text: string, edit?: (text: string) => void): HTMLElement {
  const element = html("td", { "data-alarm": /^-?(NaN|Inf)$/.test(text), "data-editable": Boolean(edit) }, text);
  const open = () => {
    if (element.firstElementChild) return;
    const onkeydown = (event: KeyboardEvent) => {
      if (event.key !== "Enter" && event.key !== "Escape") return;
      event.preventDefault();
      event.stopPropagation();
      element.closest<HTMLElement>(".wb")?.focus({ preventScroll: true });
      // What is shown is rounded, so setting it again would change the value.
      if (event.key === "Enter" && field.value !== text) edit?.(field.value);
    };
    const onblur = () => setTimeout(() => fill(element, text));
    const field = html("input", { type: "text", value: text, "aria-label": "New value", onkeydown, onblur });
    fill(element, field);
    field.focus();
    field.select();
  };
  if (edit) element.addEventListener("click", open);
  return element;
}
