// The heat map and the histogram.
import { html, svg } from "../dom";
import { formatNumber } from "../format";
import type { Portable } from "../scene";

export interface Heat {
  rows: number;
  columns: number;
  cells: Portable[];
}

// Zero is transparent, so that the map suits both themes.
const NEGATIVE = [47, 125, 225];
const POSITIVE = [232, 106, 23];
const NONFINITE = [230, 0, 200, 255];

/** The magnitude that gets the full colour. A few outliers would leave all else blank, so they lie beyond it. */
export function rangeOf({ cells }: Heat): number {
  const sizes = Float64Array.from(cells.map(Number).filter(Number.isFinite), Math.abs).sort();
  const [largest, usual] = [sizes.at(-1) ?? 0, sizes[Math.floor(sizes.length * 0.98)]];
  return usual > 0 ? Math.min(largest, 2 * usual) : largest;
}

/** `onPick` gets the place of a click, as fractions of the height and the width. */
export function heatMap(
  { rows, columns, cells }: Heat,
  caption: string,
  onPick: (down: number, right: number) => void,
  largest = rangeOf({ rows, columns, cells }),
) {
  const values = cells.map(Number);
  const pixels = values.flatMap((value) =>
    Number.isFinite(value)
      ? [...(value < 0 ? NEGATIVE : POSITIVE), (255 * Math.abs(value)) / (largest || 1)]
      : NONFINITE,
  );
  const onclick = (event: MouseEvent) =>
    onPick(event.offsetY / canvas.clientHeight, event.offsetX / canvas.clientWidth);
  const title = `Blue is negative and orange positive, at full colour from ${formatNumber(largest)}. Magenta is NaN or Inf.`;
  const canvas = html("canvas", {
    class: "wb-heat",
    width: columns,
    height: rows,
    role: "img",
    "aria-label": "Heat map",
    title,
    onclick,
  });
  canvas.getContext("2d")?.putImageData(new ImageData(new Uint8ClampedArray(pixels), columns, rows), 0, 0);
  return html(
    "figure",
    {},
    canvas,
    html("figcaption", { class: "wb-scale" }, html("span", {}, caption), `±${formatNumber(largest)}`),
  );
}

export function histogram(counts: number[], least: Portable, most: Portable): HTMLElement {
  const tallest = Math.max(...counts);
  // A bin with anything in it stays visible, since outliers are what one looks for.
  const bars = counts.map((count, bin) => (count ? `M${bin} 1v${-Math.max(count / tallest, 0.03)}h.85V1z` : ""));
  const attributes = {
    class: "wb-histogram",
    viewBox: `0 0 ${counts.length} 1`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": "Histogram",
  };
  const ends = [least, most].map((end) => html("span", {}, formatNumber(end)));
  return html(
    "figure",
    {},
    svg("svg", attributes, svg("path", { d: bars.join("") })),
    html("figcaption", { class: "wb-scale" }, ...ends),
  );
}
