// A look at a tensor from what an exported page holds of it. With a kernel, workbench/views/looks.py gives the same.
import { type Cell, type Cells, elementsOf, fitsIndex, indexOf, positionOf } from "./cells";
import type { Picture } from "./panels/pictures";
import type { Look } from "./panels/tensor";

/** All its elements and its first image, or a few looks, of which the first is from where it opens. */
export type Kept = { whole: Cells; image: Picture | null } | { looks: Look[] };

const HEAT = [64, 96];
const WINDOW = [10, 8];
const TOP = 5;

/** Where the file does not hold the element, the look has no values. */
export function lookAt(kept: Kept, shape: number[], wanted: number[] | null): Partial<Look> {
  const pattern = shape.map((size, axis) => (wanted?.length === shape.length ? Math.min(wanted[axis], size - 1) : -1));
  if ("looks" in kept) return nearest(kept.looks, pattern);
  const { whole, image } = kept;
  const at =
    nextNonfinite(whole, -1, pattern) ??
    (wanted?.length === shape.length ? furthest(whole, pattern) : shape.map(() => 0));
  const [rows, columns] = [1, 1, ...shape].slice(-2);
  const [row, column] = [0, 0, ...at].slice(-2);
  const [elements, start] = [elementsOf(whole), positionOf(at, shape) - row * columns - column];
  const cell = (down: number, right: number) => elements[start + down * columns + right];
  const [top, left] = [row - (row % WINDOW[0]), column - (column % WINDOW[1])];
  const size = [Math.min(WINDOW[0], rows - top), Math.min(WINDOW[1], columns - left)];
  const cells = grid(size, whole.type, (down, right) => cell(top + down, left + right));
  const look = { at, values: { row: top, column: left, cells } };
  if (whole.type === "text") return look;
  return {
    ...look,
    heat: heatOf(rows, columns, cell),
    top: columns > WINDOW[1] ? topOf(Array.from({ length: columns }, (_, right) => Number(cell(row, right)))) : [],
    image: at.slice(0, -3).some(Boolean) ? null : image,
    next: nextNonfinite(whole, positionOf(at, shape), Array(shape.length).fill(-1)),
  };
}

function nearest(looks: Look[], pattern: number[]): Partial<Look> {
  const at = looks.find((look) => fitsIndex(look.at, pattern))?.at ?? pattern.map((each) => Math.max(each, 0));
  const sharing = (end: number) => looks.filter((look) => fitsIndex(look.at.slice(0, end), at.slice(0, end)));
  const [row, column] = [0, 0, ...at].slice(-2);
  const holdsIt = ({ values: { row: top, column: left } }: Look) =>
    top <= row && row < top + WINDOW[0] && left <= column && column < left + WINDOW[1];
  return {
    at,
    values: sharing(-2).find(holdsIt)?.values,
    heat: sharing(-2).find((look) => look.heat)?.heat,
    image: sharing(-3).find((look) => look.image)?.image,
    top: sharing(-1)[0]?.top,
    next: looks[0].at,
    isNextTheFirst: true,
  };
}

function grid([rows, columns]: number[], type: Cells["type"], cell: (row: number, column: number) => Cell): Cells {
  const data = Array.from({ length: rows * columns }, (_, at) => cell(Math.floor(at / columns), at % columns));
  return { shape: [rows, columns], type, data };
}

/** The positions that fit a pattern, in order. */
function positionsIn(pattern: number[], shape: number[]): number[] {
  const along = (axis: number) => (pattern[axis] < 0 ? [...Array(shape[axis]).keys()] : [pattern[axis]]);
  const extend = (starts: number[], size: number, axis: number) => {
    const places = along(axis);
    return starts.flatMap((start) => places.map((at) => start * size + at));
  };
  return shape.reduce(extend, [0]);
}

function furthest(whole: Cells, pattern: number[]): number[] {
  const size = (position: number) => Math.abs(Number(elementsOf(whole)[position]));
  return indexOf(
    positionsIn(pattern, whole.shape).reduce((a, b) => (size(b) > size(a) ? b : a)),
    whole.shape,
  );
}

function nextNonfinite(whole: Cells, after: number, pattern: number[]): number[] | undefined {
  if (!whole.type.startsWith("float")) return;
  const elements = elementsOf(whole) as Float64Array;
  if (elements.every(Number.isFinite)) return;
  const odd = positionsIn(pattern, whole.shape).filter((position) => !Number.isFinite(elements[position]));
  const nans = odd.filter((position) => Number.isNaN(elements[position]));
  const sought = nans.length ? nans : odd;
  return sought.length ? indexOf(sought.find((position) => position > after) ?? sought[0], whole.shape) : undefined;
}

function heatOf(rows: number, columns: number, cell: (row: number, column: number) => Cell): Cells {
  const shape = [Math.min(rows, HEAT[0]), Math.min(columns, HEAT[1])];
  const edge = (axis: number, block: number) => Math.floor((block * [rows, columns][axis]) / shape[axis]);
  return grid(shape, "float64", (down, right) => {
    let [low, high] = [Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY];
    for (let row = edge(0, down), bottom = edge(0, down + 1); row < bottom; row++) {
      for (let column = edge(1, right), end = edge(1, right + 1); column < end; column++) {
        low = Math.min(low, Number(cell(row, column)));
        high = Math.max(high, Number(cell(row, column)));
      }
    }
    return -low > high ? low : high;
  });
}

function topOf(row: number[]): Look["top"] {
  const rank = (column: number) => (Number.isNaN(row[column]) ? Number.NEGATIVE_INFINITY : row[column]);
  const largest = row.reduce((a, b) => Math.max(a, b));
  const total = row.reduce((sum, value) => sum + Math.exp(value - largest), 0);
  const columns = [...row.keys()].sort((a, b) => rank(b) - rank(a) || 0).slice(0, TOP);
  return columns.map((column) => [column, row[column], Math.exp(row[column] - largest) / total]);
}
