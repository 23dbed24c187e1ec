// Opening groups without a new layout. The plane is stretched where an open group lies until its inside fits, so
// nothing overlaps and everything else keeps its place relative to its neighbours.
import { clamp } from "../format";
import type { Box, Drawing, Edge, Frame } from "../scene";
import { between, middle, type Point, pairs, SAMPLES_PER_CURVE, samples } from "./geometry";
import { awaitsItsLayout, isOpen } from "./groups";

type Span = [from: number, length: number, wanted: number];

export const FRAME_HEADER = 20;
export const BODY_HEADER = 30;
const MOST_LEAN = 90;
const ONE_RANK = 80;

/** One flat drawing, in which each open group is a frame around its contents. */
export function arrange(drawing: Drawing, open: Set<string>): Drawing {
  const insides = new Map<number, Drawing>();
  for (const [index, box] of drawing.boxes.entries()) {
    if (box.inside && isOpen(box, open) && !awaitsItsLayout(box, open)) insides.set(index, arrange(box.inside, open));
  }
  const growing = [...drawing.boxes.keys()].filter((index) => insides.has(index) || drawing.boxes[index].rows);
  if (!growing.length) return drawing;
  const sizes = drawing.boxes.map((box, index): Point => {
    const [inside, [, , width, height]] = [insides.get(index), box.frame];
    if (!inside) return [width, Math.max(height, (box.rows ?? 0) * ONE_RANK)];
    const least = box.kind === "node" ? roomForAHead(box) : width;
    return [Math.max(inside.width + 2 * Math.abs(lean(inside)), least), Math.max(inside.height + headOf(box), height)];
  });
  const [alongX, alongY] = [0, 1].map((axis) =>
    stretch(
      growing.map((index): Span => {
        const { frame } = drawing.boxes[index];
        return [frame[axis], frame[axis + 2], sizes[index][axis]];
      }),
    ),
  );
  const warp = ([x, y]: Point): Point => [alongX(x), alongY(y)];
  const result: Drawing = { width: alongX(drawing.width), height: alongY(drawing.height), boxes: [], edges: [] };
  const gates = new Map<string, Frame>();
  const placed = drawing.boxes.map((box, index) => {
    const inside = insides.get(index);
    const [left, top, width, height] = box.frame;
    const corners = [warp([left, top]), warp([left + width, top + height])];
    const [x, y] = inside || box.rows ? between(corners[0], corners[1]) : warp(middle(box.frame));
    const frame: Frame = [x - sizes[index][0] / 2, y - sizes[index][1] / 2, ...sizes[index]];
    const own = result.boxes.push(
      inside && hasGates(box) ? { ...box, kind: "frame", members: [], tensors: [], frame } : { ...box, frame },
    );
    if (inside) {
      const by: Point = [x - inside.width / 2 + lean(inside), frame[1] + headOf(box)];
      for (const inner of inside.boxes) result.boxes.push(movedBox(inner, by));
      for (const edge of inside.edges) result.edges.push(movedEdge(edge, by, own));
      // Its own gates come last, after those of the groups that are open inside it.
      for (const gate of hasGates(box) ? result.boxes.slice(own) : [])
        if (gate.run === box.run) gates.set(`${index} ${gate.kind} ${gate.tensors[0]}`, gate.frame);
    }
    return own - 1;
  });
  for (const edge of drawing.edges) {
    const end = (index: number, kind: string, point: Point): Point => {
      const gate = gates.get(`${index} ${kind} ${edge.tensor}`);
      if (gate) return middle(gate);
      const [before, after] = [drawing.boxes[index].frame, result.boxes[placed[index]].frame];
      const [right, down] = [0, 1].map((axis) => (point[axis] - before[axis]) / before[axis + 2]);
      if (!insides.has(index)) return [after[0] + right * after[2], after[1] + down * after[3]];
      return [after[0] + clamp(right, 0.1, 0.9) * after[2], after[1] + (kind === "exit" ? after[3] : 0)];
    };
    const points = pairs(edge.points);
    const ends = [end(edge.source, "exit", points[0]), end(edge.target, "entry", points[points.length - 1])];
    const meetsABody = [edge.source, edge.target].some((at) => insides.has(at) && drawing.boxes[at].kind === "node");
    const rerouted = reroute(edge, points, warp, ends, meetsABody);
    const label = insides.has(edge.target) && hasGates(drawing.boxes[edge.target]) ? null : rerouted.label;
    result.edges.push({ ...edge, ...rerouted, label, source: placed[edge.source], target: placed[edge.target] });
  }
  return result;
}

function hasGates({ kind }: Box): boolean {
  return kind === "group" || kind === "section";
}

function headOf({ kind }: Box): number {
  return kind === "node" ? BODY_HEADER : kind === "section" ? 0 : FRAME_HEADER;
}

/** The head of an open body has the operator, the node's name and the iteration. */
function roomForAHead({ title, lines, run, members }: Box): number {
  return 70 + 8.5 * title.length + 6.2 * lines[0].length + (run.repeats(members[0]) ? 205 : 70);
}

/** How far to move an inside so that the way through it runs down the middle of its frame, and edges stay straight. */
function lean({ boxes, width }: Drawing): number {
  if (!boxes.length) return 0;
  const gates = (["entry", "exit"] as const).map((kind) =>
    boxes.findLast((box) => box.kind === kind && box.run === boxes[0].run),
  );
  const way = gates.map((gate) => (gate ? middle(gate.frame)[0] : width / 2));
  return clamp(width / 2 - (way[0] + way[1]) / 2, -MOST_LEAN, MOST_LEAN);
}

/** A rising function of one coordinate that makes each span at least as long as it wants to be. */
function stretch(spans: Span[]): (at: number) => number {
  const cuts = [...new Set(spans.flatMap(([from, length]) => [from, from + length]))].sort((a, b) => a - b);
  const position = new Map(cuts.map((cut, index) => [cut, index]));
  const slopes = cuts.map(() => 1);
  for (const [from, length, wanted] of spans) {
    for (let index = position.get(from) as number; cuts[index] < from + length; index++) {
      slopes[index] = Math.max(slopes[index], wanted / length);
    }
  }
  const images = [cuts[0]];
  for (let index = 1; index < cuts.length; index++) {
    images.push(images[index - 1] + (cuts[index] - cuts[index - 1]) * slopes[index - 1]);
  }
  return (at) => {
    let [low, high] = [-1, cuts.length];
    while (high - low > 1) {
      const probe = (low + high) >> 1;
      if (cuts[probe] <= at) low = probe;
      else high = probe;
    }
    return low < 0 ? at : images[low] + (at - cuts[low]) * slopes[low];
  };
}

function reroute(
  edge: Edge,
  points: Point[],
  warp: (point: Point) => Point,
  [start, end]: Point[],
  meetsABody: boolean,
) {
  const labelAt = ([x, y]: Point): Edge["label"] => edge.label && [x + 7, y, edge.label[2], edge.label[3]];
  const drop = points[points.length - 1][1] - points[0][1];
  if (drop > 0 && drop < ONE_RANK && !edge.long) {
    const bend = between(start, end);
    const aside = clamp((start[0] - end[0]) / 4, -14, 12); // Where the curve runs flat, it would cross its label.
    return {
      points: [...start, start[0], bend[1], end[0], bend[1], ...end],
      // Above or below the curve it would lie on the body's frame, so there it goes beside it.
      label: labelAt(meetsABody ? [Math.max(start[0], end[0]), bend[1]] : [bend[0], bend[1] + aside]),
    };
  }
  // Stretching the curve itself, and not its control points, keeps it on the same side of every box.
  const original = samples(points);
  const warped = original.map(warp);
  const last = warped.length - 1;
  const path = warped.map((point, index) => {
    const [head, tail] = [index, last - index].map((steps) => Math.max(0, 1 - steps / SAMPLES_PER_CURVE) ** 2);
    const pulled = (axis: number) =>
      point[axis] + head * (start[axis] - warped[0][axis]) + tail * (end[axis] - warped[last][axis]);
    return [pulled(0), pulled(1)] as Point;
  });
  const offsets = original.map(([, y]) => Math.abs(y - (edge.label?.[1] ?? 0)));
  return { points: smoothed(path), label: labelAt(path[offsets.indexOf(Math.min(...offsets))]) };
}

/** Cubic curves that round each corner of a path, from the middle of one side to the middle of the next. */
function smoothed(path: Point[]): number[] {
  const points = [path[0]];
  for (let index = 1; index < path.length - 1; index++) {
    const to = index === path.length - 2 ? path[index + 1] : between(path[index], path[index + 1]);
    points.push(between(points[points.length - 1], path[index], 2 / 3), between(to, path[index], 2 / 3), to);
  }
  return points.flat();
}

function movedBox(box: Box, [right, down]: Point): Box {
  const [x, y, width, height] = box.frame;
  return { ...box, frame: [x + right, y + down, width, height] };
}

function movedEdge(edge: Edge, by: Point, boxesBefore: number): Edge {
  return {
    ...edge,
    source: edge.source + boxesBefore,
    target: edge.target + boxesBefore,
    points: edge.points.map((value, index) => value + by[index % 2]),
    label: edge.label && [edge.label[0] + by[0], edge.label[1] + by[1], edge.label[2], edge.label[3]],
  };
}
