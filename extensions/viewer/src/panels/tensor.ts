// One value or gradient, seen from one of its elements: statistics, pictures, and the numbers themselves.

import type { Cells } from "../cells";
import { fitsIndex, formatIndex } from "../cells";
import { button, type Child, fill, html, setAttributes, setText } from "../dom";
import { formatNumber } from "../format";
import type { Run, Scope } from "../run";
import type { Portable } from "../scene";
import type { Picked, Store } from "../store";
import { IndexFields } from "./fields";
import { heatMap, histogram, image, type Picture } from "./pictures";
import { Query } from "./query";
import { drawValues, type Top, textAt, topOfRow, type Values } from "./values";

interface Statistics extends Partial<Record<"min" | "max" | "mean" | "std" | "norm", Portable>> {
  size: number;
  nans: number;
  infinities: number;
  zeros: number;
  histogram?: number[];
  smallest?: number[];
  largest?: number[];
}

export interface Look {
  at: number[];
  values: Values;
  heat?: Cells;
  image?: Picture | null;
  top?: Top;
  /** The next NaN, or else Inf. A file may know only the first. */
  next?: number[] | null;
  isNextTheFirst?: boolean;
}

export interface Slice extends Partial<Look> {
  /** Why there are no values. */
  absent?: string;
  shape?: number[];
  axes?: (string | null)[];
  iterations?: number;
  iteration?: number;
  statistics?: Statistics;
}

export interface TensorQuestion {
  scope: Scope;
  name: string;
  gradient: boolean;
  iteration: number | null;
  at: number[] | null;
  step: number;
}

const FEW_ELEMENTS = 16;

export class TensorView {
  /** The iteration and the slice, and then the place in that. */
  private readonly fields = ["wb-slicer", "wb-in-slice"].map((name) => new IndexFields(name, () => this.drawNote()));
  private readonly note = html("p", { class: "wb-muted", role: "status" });
  private readonly content = html("div", { class: "wb-content" });
  private readonly controls = html("div", { class: "wb-index" }, ...this.fields.map(({ element }) => element));
  readonly element = html("div", { class: "wb-tensor" }, this.controls, this.note, this.content);
  private readonly query: Query<Slice, TensorQuestion>;
  private picked: Picked | null = null;
  private subject = "";
  private slice: Slice = {};
  /** Why the numbers that were asked for have not come. */
  private excuse = "";

  constructor(private readonly store: Store) {
    const onAnswer = (slice: Slice, question: TensorQuestion) => {
      [this.slice, this.excuse] = [slice, ""];
      this.draw(question);
      store.update();
    };
    const onSilence = (message: string) => {
      this.excuse = message;
      this.drawNote();
    };
    this.query = new Query(store, "tensor", onAnswer, onSilence, onSilence);
  }

  /** The element that is looked at, if it was chosen or stands out. It goes along to other tensors. */
  get place(): number[] | undefined {
    const { at, statistics } = this.slice;
    const chosen = this.picked?.element;
    if (chosen) return at && fitsIndex(at, chosen) ? at : chosen;
    return statistics?.nans || statistics?.infinities ? at : undefined;
  }

  show(picked: Picked | null, gradient: boolean): void {
    const subject = JSON.stringify([picked?.run.scope, picked?.tensor, gradient]);
    if (subject !== this.subject) {
      [this.slice, this.excuse] = [{}, ""];
      setAttributes(this.element, { "data-showing": null });
      this.drawNote();
      this.query.forget();
    }
    [this.picked, this.subject] = [picked, subject];
    this.element.hidden = !picked;
    if (!picked?.tensor) return;
    const { run, tensor: name, iteration = null } = picked;
    const blamed = blamedIn(run, name);
    const opening = blamed?.gradient === gradient && !run.scene.tensors[blamed.tensor].stream ? blamed.element : null;
    const at = picked.element ?? opening;
    this.query.want({ scope: run.scope, name, gradient, iteration, at, step: run.cursor });
  }

  private change(part: Partial<Picked>): void {
    if (this.picked) this.store.pick({ ...this.picked, ...part });
  }

  /** Numbers stand only under the index that they belong to. */
  private drawNote(): void {
    const note = this.fields.find((fields) => fields.complaint)?.complaint ?? this.excuse;
    setText(this.note, note);
    [this.note.hidden, this.content.hidden] = [!note, Boolean(note)];
  }

  private draw({ scope, name, gradient }: TensorQuestion): void {
    const { store, slice } = this;
    const { shape = [], statistics, values, at = [], iteration, top } = slice;
    setAttributes(this.element, { "data-showing": gradient ? "gradient" : "value" });
    this.drawFields();
    this.drawNote();
    const inSlice = (row: number, column: number) =>
      [...at.slice(0, -2), row, column].slice(shape.length < 2 ? 2 - shape.length : 0);
    const go = (row: number, column: number) => this.change({ element: inSlice(row, column) });
    const edit = (element: number[] | null, text: string) => {
      this.change({ element: element ?? this.picked?.element }); // It stays on screen when the step goes back.
      store.pause();
      store.command("edit", { scope, name, gradient, iteration, element, text });
    };
    const isEditable = store.status !== null && store.viewed.cursor >= 0;
    const table = html("div", { class: "wb-values" });
    const numbers = [
      table,
      values &&
        isEditable &&
        html(
          "p",
          { class: "wb-editing" },
          html("span", { class: "wb-muted" }, "Click a number to change it."),
          statistics && button("Set all to zero", () => edit(null, "0"), "Set all to zero", "wb-labelled"),
        ),
    ];
    const areLogits = !gradient && holdsLogits(store.viewed, name, statistics);
    const best = top?.length
      ? topOfRow(top, at, areLogits, (right) => this.change({ element: at.with(-1, right) }))
      : null;
    fill(
      this.content,
      this.landmarks(name),
      (slice.absent || !values) && html("p", { class: "wb-muted" }, slice.absent ?? "It is empty."),
      statistics && facts(statistics),
      areLogits && best,
      ...((statistics?.size ?? 0) <= FEW_ELEMENTS ? [...numbers, this.pictures(go)] : [this.pictures(go), ...numbers]),
      !areLogits && best,
    );
    const editCell = (row: number, column: number, text: string) => edit(inSlice(row, column), text);
    if (values) drawValues(table, values, at, go, isEditable ? editCell : undefined);
  }

  private drawFields(): void {
    const { shape = [], axes = [], at = [], iterations = 0, iteration = 0 } = this.slice;
    const indices = at.map((value, axis) => ({
      label: axes[axis] ?? (shape.length > 1 ? `axis ${axis}` : "index"),
      value,
      size: shape[axis],
      set: (chosen: number) => this.change({ element: (this.place ?? at).with(axis, chosen) }),
    }));
    const set = (chosen: number) => this.change({ iteration: chosen });
    this.fields[0].draw([{ label: "iteration", value: iteration, size: iterations, set }, ...indices.slice(0, -2)]);
    this.fields[1].draw(indices.slice(-2));
  }

  /** The element and its value, and the others that are one click away. */
  private landmarks(name: string): Child {
    const { at, values, statistics, next, isNextTheFirst } = this.slice;
    if (!at || statistics?.size === 1) return null;
    const to = (label: string, element?: number[] | null) =>
      element && button(`Go to the ${label}`, () => this.change({ element }), label, "wb-labelled");
    const blamed = blamedIn(this.store.viewed, name);
    const toBlamed = () => {
      this.store.side = blamed?.gradient ? "gradient" : "value";
      this.change({ element: blamed?.element, iteration: blamed?.iteration });
    };
    const [row, column] = [0, 0, ...at].slice(-2);
    const digits = values?.cells.type === "float64" ? 12 : 7;
    const odd = statistics?.nans ? "NaN" : statistics?.infinities ? "Inf" : null;
    return html(
      "div",
      { class: "wb-landmarks" },
      values && html("b", { "data-element": true }, `${formatIndex(at)} = ${textAt(values, row, column, digits)}`),
      to("largest", statistics?.largest),
      to("smallest", statistics?.smallest),
      odd && to(`${isNextTheFirst ? "first" : "next"} ${odd}`, next),
      blamed && button("Go to the blamed element", toBlamed, "blamed", "wb-labelled"),
    );
  }

  private pictures(go: (row: number, column: number) => void): Child {
    const { shape = [], at = [], statistics, heat, image: picture } = this.slice;
    if (!statistics || statistics.size < 2) return null;
    const [rows, columns] = [1, 1, ...shape].slice(-2);
    const goToPixel = (down: number, right: number) => {
      const axis = shape.length - (picture?.channelsLast ? 3 : 2);
      const pixel = [down, right].map((share, side) => Math.floor(share * shape[axis + side]));
      this.change({ element: at.toSpliced(axis, 2, ...pixel) });
    };
    const map = (down: number, right: number) => go(Math.floor(down * rows), Math.floor(right * columns));
    return html(
      "div",
      { class: "wb-pictures" },
      picture && image(picture, goToPixel),
      heat && !picture?.channelsLast && heatMap(heat, shape.slice(-2).join(" × "), map),
      statistics.histogram && histogram(statistics.histogram, statistics.min ?? 0, statistics.max ?? 0),
    );
  }
}

/** The element of a tensor, or of its gradient, that a finding names. */
function blamedIn({ findings, scene, tensorNamed }: Run, name: string) {
  const tensor = tensorNamed.get(name) as number;
  for (const { element, tensor: named, iteration: own } of findings) {
    const { primal = named, iteration = own } = scene.tensors[named] ?? {};
    if (element && primal === tensor) return { tensor, element, iteration, gradient: primal !== named };
  }
}

/** If nothing but a softmax reads them, and they are no probabilities already. */
function holdsLogits({ scene, readersOf, tensorNamed, writerOf }: Run, name: string, statistics?: Statistics): boolean {
  const tensor = tensorNamed.get(name) ?? -1;
  const readers = readersOf[tensor]?.map((port) => scene.nodes[scene.ports[port][0]]) ?? [];
  const isBounded = Number(statistics?.min) >= 0 && Number(statistics?.max) <= 1;
  return writerOf[tensor] >= 0 && !isBounded && readers.every(({ op, backward }) => backward || op.includes("Softmax"));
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
