// The numbers around an element, and the largest of its row.
import { type Cells, elementsOf, formatCell, formatIndex } from "../cells";
import { fill, html } from "../dom";
import { formatNumber } from "../format";
import type { Portable } from "../scene";

export interface Values {
  row: number;
  column: number;
  cells: Cells;
}

export type Top = [column: number, value: Portable, share: Portable][];

type AtCell<Rest extends unknown[] = []> = (row: number, column: number, ...rest: Rest) => void;

export function textAt({ row, column, cells }: Values, down: number, right: number, digits?: number): string {
  return formatCell(elementsOf(cells)[(down - row) * cells.shape[1] + right - column], cells.type, digits);
}

/** A click goes to an element, or in a debugger edits it. A number is never cut, so fewer columns may be shown. */
export function drawValues(parent: HTMLElement, values: Values, at: number[], go: AtCell, edit?: AtCell<[string]>) {
  const [row, column] = [0, 0, ...at].slice(-2);
  const [height, width] = values.cells.shape;
  const from = (first: number, length: number) => Array.from({ length }, (_, offset) => first + offset);
  for (let shown = width; shown > 0; shown--) {
    const skipped = Math.min(column - values.column - ((column - values.column) % shown), width - shown);
    const columns = from(values.column + skipped, shown);
    const cellAt = (down: number, right: number) => {
      const text = textAt(values, down, right);
      const element = html("td", {
        "data-alarm": /^-?(NaN|Inf)$/.test(text),
        "data-editable": Boolean(edit),
        "data-current": down === row && right === column,
        onclick: () => (edit ? openEditor(element, text, (typed) => edit(down, right, typed)) : go(down, right)),
      });
      fill(element, text);
      return element;
    };
    const head = html("tr", {}, html("th"), ...columns.map((right) => html("th", {}, String(right))));
    const lines = from(values.row, height).map((down) =>
      html("tr", {}, html("th", {}, String(down)), ...columns.map((right) => cellAt(down, right))),
    );
    fill(parent, html("table", {}, head, ...lines));
    if (parent.scrollWidth <= parent.clientWidth) return;
  }
}

/** Enter sets the value. Escape, or going elsewhere, leaves it as it was. */
function openEditor(element: HTMLElement, text: string, edit: (text: string) => void): void {
  if (element.firstElementChild) return;
  const onkeydown = (event: KeyboardEvent) => {
    if (event.key !== "Enter" && event.key !== "Escape") return;
    event.preventDefault();
    event.stopPropagation();
    element.closest<HTMLElement>(".wb")?.focus({ preventScroll: true });
    // What is shown is rounded, so setting it again would change the value.
    if (event.key === "Enter" && field.value !== text) edit(field.value);
  };
  const onblur = () => setTimeout(() => fill(element, text));
  const field = html("input", { type: "text", value: text, "aria-label": "New value", onkeydown, onblur });
  fill(element, field);
  field.focus();
  field.select();
}

/** `areLogits` adds each one's share of the softmax. */
export function topOfRow(top: Top, at: number[], areLogits: boolean, go: (column: number) => void): HTMLElement {
  const hasShares = areLogits && top.every(([, , share]) => Number.isFinite(Number(share)));
  const line = ([column, value, share]: Top[0]) =>
    html(
      "button",
      { type: "button", "data-top": column, onclick: () => go(column) },
      html("span", { class: "wb-muted" }, String(column)),
      html("span", {}, formatCell(Number(value), "float64")),
      hasShares && html("span", { class: "wb-muted" }, `${formatNumber(100 * Number(share))}%`),
    );
  const title = `Top five of ${formatIndex(at.with(-1, -1))}${hasShares ? ", with their softmax" : ""}`;
  return html("div", { class: "wb-top" }, html("p", { class: "wb-muted" }, title), ...top.map(line));
}
