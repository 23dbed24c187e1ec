// One slice of a compared tensor: the subject's, the reference's, and what is left between them.
import { type Cells, formatIndex } from "../cells";
import { fill, html } from "../dom";
import type { Store } from "../store";
import { IndexFields } from "./fields";
import { heatMap, rangeOf } from "./pictures";
import { Query } from "./query";

export interface Difference {
  text: string;
  shape: number[];
  index: number[];
  heats?: [subject: Cells, reference: Cells, difference: Cells];
  /** A file holds no other. */
  isOnlySlice?: boolean;
}

export class DifferenceView {
  private readonly fields = new IndexFields("wb-index", () => this.draw());
  private readonly content = html("div");
  readonly element = html("div", { class: "wb-difference" }, this.content, this.fields.element);
  private readonly query: Query<Difference>;
  private row = Number.NaN;
  private at: number[] | null = null;
  private label = "";
  /** Or why there is none. */
  private answer: Difference | string = "";

  constructor(private readonly store: Store) {
    const take = (answer: Difference | string) => this.draw(answer);
    this.query = new Query<Difference>(store, "difference", take, take, take);
  }

  show(row: number, label: string | undefined): void {
    if (row !== this.row) {
      [this.row, this.at, this.label] = [row, null, label ?? ""];
      this.query.forget();
      this.fields.draw([]);
      this.draw(label === undefined ? "Nothing of this node was compared." : "");
    }
    if (label !== undefined) this.query.want({ row, at: this.at });
  }

  private draw(answer = this.answer): void {
    this.answer = answer;
    const heading = (text: string) => html("p", {}, html("b", {}, this.label), ` ${text}`);
    const shown = this.fields.complaint ?? answer;
    if (typeof shown === "string") {
      fill(this.content, heading(shown));
      return;
    }
    const { text, shape, index, heats, isOnlySlice } = shown;
    const shared = heats && Math.max(rangeOf(heats[0]), rangeOf(heats[1]));
    const captions = ["subject", "reference", "difference"];
    const maps = heats?.map((heat, side) => heatMap(heat, captions[side], () => {}, side < 2 ? shared : undefined));
    const onlySlice = `This file has only the slice ${formatIndex([...index, -1, -1])}.`;
    fill(
      this.content,
      heading(text),
      maps && html("div", { class: "wb-pictures" }, ...maps),
      isOnlySlice && index.some((_, axis) => shape[axis] > 1) && html("p", { class: "wb-muted" }, onlySlice),
    );
    const field = (value: number, axis: number) => {
      const set = (chosen: number) => {
        this.at = (this.at ?? index).with(axis, chosen);
        this.store.update();
      };
      return { label: `axis ${axis}`, value, size: shape[axis], set };
    };
    this.fields.draw(isOnlySlice ? [] : index.map(field));
  }
}
