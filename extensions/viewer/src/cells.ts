// The elements of a tensor, or of a part of one, as workbench/views/looks.py sends them.

export type Cell = number | bigint | string;

/** `data` is a string while it is the base64 of a typed array. */
export interface Cells {
  shape: number[];
  type: keyof typeof ARRAYS | "text";
  data: string | ArrayLike<Cell>;
}

const ARRAYS = {
  bool: Uint8Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  float32: Float32Array,
  float64: Float64Array,
};

/** In the order of their indices. */
export function elementsOf(cells: Cells): ArrayLike<Cell> {
  if (typeof cells.data === "string" && cells.type !== "text")
    cells.data = new ARRAYS[cells.type](Uint8Array.from(atob(cells.data), (letter) => letter.charCodeAt(0)).buffer);
  return cells.data;
}

export function formatCell(cell: Cell, type: Cells["type"], digits = 5): string {
  if (type === "bool") return cell ? "True" : "False";
  if (typeof cell !== "number" || !type.startsWith("float")) return String(cell);
  if (!Number.isFinite(cell)) return String(cell).replace("Infinity", "Inf");
  const rounded = Number(cell.toPrecision(digits));
  const size = Math.abs(rounded);
  return size !== 0 && (size < 1e-4 || size >= 10 ** digits) ? rounded.toExponential() : String(rounded);
}

export function sizeOf(shape: number[]): number {
  return shape.reduce((product, size) => product * size, 1);
}

export function positionOf(index: number[], shape: number[]): number {
  return index.reduce((position, at, axis) => position * shape[axis] + at, 0);
}

export function indexOf(position: number, shape: number[]): number[] {
  return shape.map((size, axis) => Math.floor(position / sizeOf(shape.slice(axis + 1))) % size);
}

/** An axis at -1 stands for all of it. */
export function formatIndex(index: number[]): string {
  return `[${index.map((at) => (at < 0 ? ":" : at)).join(", ")}]`;
}

export function fitsIndex(index: number[], pattern: number[]): boolean {
  return index.length === pattern.length && pattern.every((at, axis) => at < 0 || at === index[axis]);
}
