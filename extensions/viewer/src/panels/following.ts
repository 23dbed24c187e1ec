// Where an element of one of a node's tensors lies in the others. See workbench/views/operands.py.
import { indexOf, positionOf } from "../cells";

export interface Listed {
  role: string;
  name: string;
  type: string;
  shape: number[] | null;
  gradient: boolean;
  /** Of an operand: its axes and those of the first result that count through the same places. */
  ties?: [operand: number[], result: number[]][];
}

/** The first of `tensors` is the result. An axis along which nothing is known gets -1. */
export function follow([result]: Listed[], from: Listed, element: number[], to: Listed): number[] | undefined {
  if (from.name === to.name) return element;
  if (!result.shape || !to.shape || from.shape?.length !== element.length) return;
  const back = from.ties?.map(([own, theirs]) => [theirs, own]) ?? [];
  const inResult = from === result ? element : carry(element, from.shape, result.shape, back);
  const found = to === result ? inResult : carry(inResult, result.shape, to.shape, to.ties ?? []);
  const { shape } = to;
  const isTied = found.some((at, axis) => at >= 0 && shape[axis] > 1);
  return isTied ? found : undefined;
}

function carry(element: number[], from: number[], to: number[], ties: number[][][]): number[] {
  const found = to.map((size): number => (size === 1 ? 0 : -1));
  for (const [targets, sources] of ties) {
    const of = (values: number[], axes: number[]) => axes.map((axis) => values[axis]);
    if (of(element, sources).includes(-1)) continue;
    const index = indexOf(positionOf(of(element, sources), of(from, sources)), of(to, targets));
    for (const [at, axis] of targets.entries()) found[axis] = index[at];
  }
  return found;
}
