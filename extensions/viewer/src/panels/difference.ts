// One slice of a compared tensor: the subject's, the reference's, and what is left between them.
import { fill, html } from "../dom";
import type { Store } from "../store";
import { type Heat, heatMap, rangeOf } from "./pictures";
import { Query } from "./query";
import { indexField } from "./tensor";

export interface Difference {
  text: string;
  shape: number[];
  index: number[];
  heats?: [subject: Heat, reference: Heat, difference: Heat];
}

export class DifferenceView {
  private readonly controls = html("div", { class: "wb-slicer" });
  private readonly content = html("div");
  readonly element = html("div", { class: "wb-difference" }, this.content, this.controls);
  private readonly query: Query<Difference>;
  private row = Number.NaN;
  private at: number[] | null = null;
  private label = "";

  constructor(private readonly store: Store) {
    this.query = new Query(
      store,
      "difference",
      (answer) => this.draw(answer),
      (message) => fill(this.content, message),
    );
  }

  show(row: number, label: string | undefined): void {
    if (row !== this.row) {
      [this.row, this.at, this.label] = [row, null, label ?? ""];
      this.query.forget();
      fill(this.content, label === undefined && "Nothing of this node was compared.");
      fill(this.controls);
    }
    if (label !== undefined) this.query.want({ row, at: this.at });
  }

  private draw({ text, shape, index, heats }: Difference): void {
    if (!this.label) return;
    const shared = heats && Math.max(rangeOf(heats[0]), rangeOf(heats[1]));
    const captions = ["subject", "reference", "difference"];
    const maps = heats?.map((heat, side) => heatMap(heat, captions[side], () => {}, side < 2 ? shared : undefined));
    fill(
      this.content,
      html("p", {}, html("b", {}, this.label), ` ${text}`),
      maps && html("div", { class: "wb-pictures" }, ...maps),
    );
    if (this.at) return;
    const field = (value: number, axis: number) =>
      indexField(`axis ${axis}`, value, shape[axis], (chosen) => {
        this.at = (this.at ?? index).with(axis, chosen);
        this.store.update();
      });
    fill(this.controls, ...index.map(field));
  }
}
