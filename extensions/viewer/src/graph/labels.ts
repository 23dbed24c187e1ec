// Where labels go, so that none lies on another or on a box. The layout leaves room, but texts change and groups open.
import type { Frame } from "../scene";
import { overlap } from "./geometry";

export type Size = [width: number, height: number];

export interface Label {
  /** Null while it has no text. */
  size(): Size | null;
  /** The places that it could take, best first. */
  places(size: Size): Iterable<Frame>;
  /** Null if there is no room for it. */
  put(frame: Frame | null): void;
}

/** The earlier labels choose first. */
export function placeLabels(labels: Label[], obstacles: Frame[]): void {
  const taken = [...obstacles];
  for (const label of labels) {
    const size = label.size();
    let free: Frame | null = null;
    for (const frame of size ? label.places(size) : []) {
      if (taken.some((other) => overlap(frame, other))) continue;
      free = frame;
      taken.push(frame);
      break;
    }
    label.put(free);
  }
}
