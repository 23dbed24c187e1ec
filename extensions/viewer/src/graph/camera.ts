// Which part of the drawing is on screen.
import { prefersStillness } from "../dom";
import { clamp } from "../format";
import type { Drawing, Frame } from "../scene";
import { middle } from "./geometry";

const GLIDE_MILLISECONDS = 260;

export class Camera {
  /** The point of the drawing in the middle of the screen. */
  x = 0;
  y = 0;
  scale = 1;
  width = 0;
  height = 0;
  /** The scale at which a large drawing opens, and the least at which a small one is shown whole. */
  readable = 1;
  legible = 1;
  onMove = () => {};
  private glide = 0;
  /** What it was opened on, until it moves. */
  private opening: { focus?: Frame } | null = null;

  constructor(public drawing: Drawing) {}

  get visible(): Frame {
    const [width, height] = [this.width / this.scale, this.height / this.scale];
    return [this.x - width / 2, this.y - height / 2, width, height];
  }

  get showsAll(): boolean {
    return this.scale <= this.fittingScale * 1.001;
  }

  private get largest(): number {
    return this.readable * 1.4;
  }

  private get fittingScale(): number {
    return Math.min(this.width / this.drawing.width, this.height / this.drawing.height);
  }

  /** All of the drawing if its text is readable so, else the part around `focus`. */
  open(focus: Frame | undefined): void {
    const fits = this.fittingScale >= this.legible;
    this.scale = fits ? Math.min(this.fittingScale, this.largest) : this.readable;
    const [x, y] = fits || !focus ? [this.drawing.width / 2, this.drawing.height / 2] : middle(focus);
    this.moveTo(...this.withoutEmptySpace(x, y));
    this.opening = { focus };
  }

  resize(width: number, height: number): void {
    const hasChanged = width !== this.width || height !== this.height;
    [this.width, this.height] = [width, height];
    if (hasChanged && this.opening) this.open(this.opening.focus);
  }

  takeOver(other: Camera): void {
    this.scale = other.scale;
    this.moveTo(other.x, other.y);
  }

  /** After the drawing has been stretched: what lay at a place in a frame stays where it is on screen. */
  follow(before: Frame, after: Frame): void {
    const moved = (at: number, axis: number) => {
      const within = clamp(at - before[axis], 0, before[axis + 2]);
      return at - before[axis] + after[axis] + within * (after[axis + 2] / before[axis + 2] - 1);
    };
    this.moveTo(moved(this.x, 0), moved(this.y, 1));
  }

  /** After a box has grown or shrunk: its top stays at its height on screen, and it is brought into view. */
  keepInPlace(before: Frame, after: Frame): void {
    const [, , width, height] = this.visible;
    const top = clamp(
      before[1] - this.y,
      -height * 0.45,
      after[3] > before[3] ? Math.max(height * 0.45 - after[3], -height * 0.4) : height,
    );
    const aside = Math.max(width * 0.45 - after[2] / 2, 0);
    this.moveTo(middle(after)[0] - clamp(middle(before)[0] - this.x, -aside, aside), after[1] - top);
  }

  /** Zooms out for a body that has been opened, as far as its text stays readable. */
  makeRoomFor([, , width, height]: Frame): void {
    const fitting = 0.88 * Math.min(this.width / width, this.height / height);
    this.scale = Math.min(this.scale, Math.max(fitting, this.readable));
  }

  fit(): void {
    this.scale = this.allowed(Math.min(this.fittingScale, this.largest));
    this.moveTo(...this.withoutEmptySpace(this.x, this.y));
  }

  moveTo(x: number, y: number): void {
    cancelAnimationFrame(this.glide);
    this.opening = null;
    this.x = clamp(x, 0, this.drawing.width);
    this.y = clamp(y, 0, this.drawing.height);
    this.onMove();
  }

  /** Keeps still the point that is `right` and `down` of the middle of the screen. */
  zoom(factor: number, right = 0, down = 0): void {
    const before = this.scale;
    this.scale = this.allowed(before * factor);
    const shift = 1 / before - 1 / this.scale;
    this.moveTo(this.x + right * shift, this.y + down * shift);
  }

  /** Moves only if the frame is near the edge of the screen or beyond it. */
  reveal(frame: Frame, atOnce: boolean): void {
    const [x, y] = middle(frame);
    const [, , width, height] = this.visible;
    const [offX, offY] = [Math.abs(x - this.x) + frame[2] / 2 > width * 0.42, Math.abs(y - this.y) > height * 0.3];
    if (!offX && !offY) return;
    const [fromX, fromY] = [this.x, this.y];
    const [toX, toY] = this.withoutEmptySpace(x, y);
    if (atOnce || prefersStillness() || Math.hypot(toX - fromX, toY - fromY) > 2 * height) {
      this.moveTo(toX, toY);
      return;
    }
    const started = performance.now();
    const advance = () => {
      const eased = 1 - (1 - Math.min((performance.now() - started) / GLIDE_MILLISECONDS, 1)) ** 3;
      this.moveTo(fromX + (toX - fromX) * eased, fromY + (toY - fromY) * eased);
      if (eased < 1) this.glide = requestAnimationFrame(advance);
    };
    advance();
  }

  /** Zooming out stops before more nodes are on screen than the browser can move smoothly. */
  private allowed(scale: number): number {
    return clamp(scale, Math.min(Math.max(this.fittingScale * 0.7, 0.12), 0.6), 3);
  }

  private withoutEmptySpace(x: number, y: number): [number, number] {
    const [, , width, height] = this.visible;
    const within = (at: number, seen: number, whole: number) =>
      seen >= whole ? whole / 2 : clamp(at, seen / 2, whole - seen / 2);
    return [within(x, width, this.drawing.width), within(y, height, this.drawing.height)];
  }
}
