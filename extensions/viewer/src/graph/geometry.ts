import type { Frame } from "../scene";

export type Point = [x: number, y: number];

export const SAMPLES_PER_CURVE = 6;

export function middle([x, y, width, height]: Frame): Point {
  return [x + width / 2, y + height / 2];
}

export function overlap(a: Frame, b: Frame): boolean {
  return a[0] < b[0] + b[2] && b[0] < a[0] + a[2] && a[1] < b[1] + b[3] && b[1] < a[1] + a[3];
}

export function contains(outer: Frame, inner: Frame): boolean {
  return [0, 1].every(
    (axis) => outer[axis] <= inner[axis] && inner[axis] + inner[axis + 2] <= outer[axis] + outer[axis + 2],
  );
}

export function grown([x, y, width, height]: Frame, by: number): Frame {
  return [x - by, y - by, width + 2 * by, height + 2 * by];
}

/** 0 if the point lies in the frame. */
export function distance([left, top, width, height]: Frame, [x, y]: Point): number {
  return Math.hypot(Math.max(left - x, 0, x - left - width), Math.max(top - y, 0, y - top - height));
}

export function between([fromX, fromY]: Point, [toX, toY]: Point, share = 0.5): Point {
  return [fromX + (toX - fromX) * share, fromY + (toY - fromY) * share];
}

export function pairs(points: number[]): Point[] {
  return Array.from({ length: points.length / 2 }, (_, index) => [points[2 * index], points[2 * index + 1]]);
}

/** Points along cubic curves, which are given as a start and then three points each. */
export function samples(points: Point[]): Point[] {
  const found = [points[0]];
  for (let index = 0; index + 3 < points.length; index += 3) {
    for (let sample = 1; sample <= SAMPLES_PER_CURVE; sample++) {
      let level = points.slice(index, index + 4);
      while (level.length > 1) {
        level = level.slice(1).map((point, at) => between(level[at], point, sample / SAMPLES_PER_CURVE));
      }
      found.push(level[0]);
    }
  }
  return found;
}
