// The error along the depth of the model, a table of every tensor, and both sides of the chosen one.
import { fill, html, setAttributes, svg } from "../dom";
import { formatNumber } from "../format";
import type { Portable } from "../scene";
import type { Part, Store } from "../store";
import { DifferenceView } from "./difference";
import { List, nameCell } from "./list";

export interface Comparison {
  rows: ComparedRow[];
  /** The row to show first. */
  opening: number;
  skipped: [label: string, reason: string][];
}

/** An error is its norm over that of the reference. It is null if it is unknown, or excused by the note. */
export interface ComparedRow {
  label: string;
  node: number;
  /** Null inside a body. */
  tensor: [name: string, iteration: number, isGradient: boolean] | null;
  status: "agrees" | "inherited" | "differs" | "overwritten";
  note: string;
  accumulated: Portable | null;
  isolated: Portable | null;
  sqnr: Portable | null;
}

const COLUMNS = {
  tensor: "In the order in which they were computed",
  isolated: "The size of the error that this node adds, beside that of the tensor",
  sqnr: "The same, as the ratio of signal to error in dB",
  accumulated: "The size of the error with each side on its own values",
};
type Column = keyof typeof COLUMNS;

export class ComparisonPanel implements Part {
  readonly element: HTMLElement;
  private readonly comparison: Comparison;
  private readonly head = html("div", { class: "wb-row wb-error-row wb-head" });
  private readonly marker = svg("path", { class: "wb-cursor" });
  private readonly difference: DifferenceView;
  private readonly list = new List(
    (index) => this.row(index),
    (index) => this.choose(this.order[index]),
  );
  private order: number[] = [];
  private chosen: number;
  private selection: string | null;

  constructor(private readonly store: Store) {
    this.comparison = store.run.scene.comparison as Comparison;
    this.chosen = this.comparison.opening;
    this.selection = null;
    this.difference = new DifferenceView(store);
    this.element = html(
      "div",
      { class: "wb-column" },
      this.profile(),
      this.head,
      this.list.element,
      this.difference.element,
    );
    this.sortBy("isolated", false);
  }

  draw(): void {
    const { run, selection } = this.store;
    const { rows, skipped } = this.comparison;
    const node = run.nodeNamed.get(selection ?? "");
    if (selection !== this.selection && node !== undefined && rows[this.chosen]?.node !== node) {
      this.chosen = this.order.find((index) => rows[index].node === node) ?? -1;
    }
    this.selection = selection;
    setAttributes(this.marker, { d: `M${this.chosen + 0.5} 0v1` });
    this.difference.show(this.chosen, rows[this.chosen]?.label);
    this.list.draw(rows.length + skipped.length, this.order.indexOf(this.chosen));
  }

  private profile(): HTMLElement {
    const { rows } = this.comparison;
    const decades = rows.flatMap((row) => [row.accumulated, row.isolated]).map((error) => Math.log10(Number(error)));
    const finite = decades.filter(Number.isFinite);
    const high = Math.ceil(finite.reduce((a, b) => Math.max(a, b), finite[0] ?? 0));
    const low = Math.max(Math.ceil(finite.reduce((a, b) => Math.min(a, b), high)) - 1, high - 10);
    const height = (error: Portable | null) =>
      Math.min(Math.max((Math.log10(Number(error)) - low) / (high - low), 0), 1);
    const bars = (className: string, error: (row: ComparedRow) => Portable | null) =>
      svg("path", {
        class: className,
        d: rows.map((row, index) => (Number(error(row)) ? `M${index} 1v${-height(error(row))}h1V1z` : "")).join(""),
      });
    const chart = svg(
      "svg",
      {
        class: "wb-chart",
        viewBox: `0 0 ${rows.length} 1`,
        preserveAspectRatio: "none",
        role: "img",
        "aria-label": "Error by depth",
      },
      bars("wb-accumulated", (row) => row.accumulated),
      bars("wb-isolated", (row) => row.isolated),
      bars("wb-differs", (row) => (row.status === "differs" ? row.isolated : null)),
      this.marker,
    );
    chart.addEventListener("click", ({ clientX }) => {
      const { left, width } = chart.getBoundingClientRect();
      this.choose(Math.floor(((clientX - left) / width) * rows.length));
    });
    const key = (name: string) => html("span", {}, html("i", { class: `wb-swatch wb-${name}` }), name);
    const ends = [high, low].map((decade) => html("span", {}, formatNumber(10 ** decade)));
    return html(
      "div",
      { class: "wb-depth" },
      html("div", { class: "wb-ends" }, ...ends),
      html("div", { class: "wb-plot" }, chart),
      html(
        "div",
        { class: "wb-caption" },
        "Error from first to last:",
        key("accumulated"),
        key("isolated"),
        key("differs"),
      ),
    );
  }

  /** The worst come first. */
  private sortBy(column: Column, reversed: boolean): void {
    const { rows } = this.comparison;
    const rank = (index: number) =>
      column === "tensor" ? index : -Number(rows[index][column === "sqnr" ? "isolated" : column] ?? -1);
    this.order = [...rows.keys()].sort((a, b) => (rank(a) - rank(b) || 0) * (reversed ? -1 : 1));
    const heading = (other: Column) => {
      const onclick = () => this.sortBy(other, other === column && !reversed);
      const text = `${other === "sqnr" ? "SQNR" : other}${other === column ? (reversed ? " ↑" : " ↓") : ""}`;
      return html("button", { type: "button", title: COLUMNS[other], onclick }, text);
    };
    fill(this.head, ...(Object.keys(COLUMNS) as Column[]).map(heading));
    this.list.toTop(column === "tensor" || !this.element.isConnected ? -1 : this.order.indexOf(this.chosen));
    this.store.update();
  }

  private choose(index: number | undefined): void {
    const row = this.comparison.rows[index ?? -1];
    if (!row) return;
    this.chosen = index as number;
    const { store } = this;
    const name = store.run.scene.nodes[row.node]?.name;
    if (row.tensor) store.side = row.tensor[2] ? "gradient" : "value";
    const [tensor, iteration] = row.tensor ?? [];
    store.pick(name === undefined ? null : { run: store.run, name, tensor, iteration: iteration || undefined }, true);
  }

  private row(position: number): HTMLElement {
    const { rows, skipped } = this.comparison;
    if (position >= rows.length) {
      const [label, reason] = skipped[position - rows.length];
      const why = html("span", { title: reason }, `skipped: ${reason}`);
      return html("div", { class: "wb-row wb-skipped-row wb-muted" }, nameCell(label), why);
    }
    const { label, status, note, isolated, accumulated, sqnr } = rows[this.order[position]];
    return html(
      "div",
      {
        class: "wb-row wb-error-row",
        title: note ? `${status}: ${note}` : status,
        "data-compared": label,
        "data-status": status,
        "data-current": this.order[position] === this.chosen,
      },
      nameCell(label),
      html("span", {}, `${status === "differs" ? "✖ " : ""}${isolated === null ? "–" : formatNumber(isolated)}`),
      html("span", {}, sqnr === null ? "–" : formatNumber(sqnr)),
      html(
        "span",
        {},
        accumulated === null ? (status === "overwritten" ? status : "excused") : formatNumber(accumulated),
      ),
    );
  }
}
