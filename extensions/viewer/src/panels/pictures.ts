// The heat map, the image and the histogram.
import { type Cells, elementsOf } from "../cells";
import { html, svg } from "../dom";
import { clamp, formatNumber } from "../format";
import type { Portable } from "../scene";

export interface Picture {
  /** Rows × columns × 1 or 3 channels, from 0 to 255. */
  pixels: Cells;
  channelsLast: boolean;
  /** The values that are black and white. */
  range: [number, number];
}

/** It gets the place of a click, as fractions of the height and the width. */
type OnPick = (down: number, right: number) => void;

const LEAST_MASK = 3e38;
// Zero is transparent, so that the map suits both themes.
const NEGATIVE = [47, 125, 225];
const POSITIVE = [232, 106, 23];
const NONFINITE = [230, 0, 200, 255];

/** The magnitude that gets the full colour. A few outliers would leave all else blank, so they lie beyond it. */
export function rangeOf(heat: Cells): number {
  const all = Float64Array.from(elementsOf(heat), (cell) => Math.abs(Number(cell))).filter(Number.isFinite);
  const sizes = (all.some((size) => size && size < LEAST_MASK) ? all.filter((size) => size < LEAST_MASK) : all).sort();
  const [largest, usual] = [sizes.at(-1) ?? 0, sizes[Math.floor(sizes.length * 0.98)]];
  return usual > 0 ? Math.min(largest, 2 * usual) : largest;
}

export function heatMap(heat: Cells, caption: string, onPick: OnPick, largest = rangeOf(heat)): HTMLElement {
  const pixels = Array.from(elementsOf(heat), Number).flatMap((value) =>
    Number.isFinite(value)
      ? [...(value < 0 ? NEGATIVE : POSITIVE), (255 * Math.abs(value)) / (largest || 1)]
      : NONFINITE,
  );
  const title = `Blue is negative and orange positive, at full colour from ${formatNumber(largest)}. Magenta is NaN or Inf.`;
  const canvas = painted(heat.shape, pixels, onPick, { class: "wb-heat", "aria-label": "Heat map", title });
  return figure(canvas, caption, `±${formatNumber(largest)}`);
}

export function image({ pixels, range }: Picture, onPick: OnPick): HTMLElement {
  const [levels, [rows, columns, channels]] = [elementsOf(pixels), pixels.shape];
  const colours = Array.from({ length: rows * columns * 4 }, (_, at) =>
    at % 4 === 3 ? 255 : Number(levels[(at >> 2) * channels + ((at % 4) % channels)]),
  );
  const title = `Black is ${formatNumber(range[0])} and white ${formatNumber(range[1])}.`;
  const canvas = painted(pixels.shape, colours, onPick, { class: "wb-image", "aria-label": "Image", title });
  return figure(canvas, channels === 1 ? "as grey" : "as RGB", "");
}

function painted([height, width]: number[], pixels: number[], onPick: OnPick, attributes: object): HTMLElement {
  const share = (offset: number, size: number) => clamp(offset, 0, size - 1) / size;
  const onclick = ({ offsetX, offsetY }: MouseEvent) =>
    onPick(share(offsetY, canvas.clientHeight), share(offsetX, canvas.clientWidth));
  const canvas = html("canvas", { ...attributes, width, height, role: "img", onclick });
  canvas.getContext("2d")?.putImageData(new ImageData(new Uint8ClampedArray(pixels), width, height), 0, 0);
  return canvas;
}

function figure(picture: Element, ...ends: string[]): HTMLElement {
  const captions = ends.map((end) => html("span", {}, end));
  return html("figure", {}, picture, html("figcaption", { class: "wb-scale" }, ...captions));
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
  return figure(svg("svg", attributes, svg("path", { d: bars.join("") })), formatNumber(least), formatNumber(most));
}
