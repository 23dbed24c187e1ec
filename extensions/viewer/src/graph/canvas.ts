// The boxes and edges in the page. Of a large drawing, those are only the ones on screen.
import { setAttributes, svg } from "../dom";
import type { Overlay } from "../overlay";
import type { Frame } from "../scene";
import type { Store } from "../store";
import { BoxView } from "./box";
import { type Camera, overlap } from "./camera";
import { EdgeView } from "./edge";
import type { Focus } from "./focus";
import { FrameView } from "./frame";
import { isGate } from "./groups";
import type { Projection } from "./projection";

const ALWAYS_WHOLE = 120;
const MOST_EDGES = 1200;
const SPARE_PIXELS = 100;
const NEARBY_PIXELS = 5000;

interface View {
  element: Element;
  draw(focus: Focus, overlay: Overlay | null): void;
}

export class Canvas {
  private readonly layers = { frames: svg("g"), edges: svg("g"), boxes: svg("g") };
  readonly element = svg("g", {}, ...Object.values(this.layers));
  private readonly boxes = new Map<number, View>();
  private readonly edges = new Map<number, EdgeView>();
  /** What lies in a wide area round the camera, so that a small move need not look through everything. */
  private nearby?: { area: Frame; boxes: number[]; edges: number[] };

  constructor(
    private readonly store: Store,
    readonly projection: Projection,
    private focus: Focus,
    private overlay: Overlay | null,
  ) {}

  redraw(focus: Focus, overlay: Overlay | null): void {
    [this.focus, this.overlay] = [focus, overlay];
    for (const view of [...this.edges.values(), ...this.boxes.values()] as View[]) view.draw(focus, overlay);
  }

  animate(): void {
    for (const edge of this.edges.values()) edge.animate(this.focus);
  }

  look(camera: Camera): void {
    const { store, projection, layers } = this;
    const { boxes, width, height } = projection.drawing;
    const [x, y] = camera.visible;
    const area: Frame = boxes.length <= ALWAYS_WHOLE ? [0, 0, width, height] : grown(camera.visible, SPARE_PIXELS);
    if (!this.nearby || !contains(this.nearby.area, area)) {
      const wide = grown(area, NEARBY_PIXELS);
      const edges = indices(projection.edgeFrames, (frame) => overlap(frame, wide));
      this.nearby = { area: wide, boxes: indices(boxes, (box) => overlap(box.frame, wide)), edges };
    }
    this.keep(
      this.boxes,
      this.nearby.boxes.filter((index) => overlap(boxes[index].frame, area)),
      (index) =>
        boxes[index].kind === "frame" || isGate(boxes[index])
          ? [new FrameView(boxes[index], index), layers.frames]
          : [new BoxView(store, projection, index), layers.boxes],
    );
    const edges = this.nearby.edges.filter((index) => overlap(projection.edgeFrames[index], area)).slice(0, MOST_EDGES);
    this.keep(this.edges, edges, (index) => [new EdgeView(store, projection, index), layers.edges]);
    setAttributes(this.element, {
      transform: `scale(${camera.scale}) translate(${-x} ${-y})`,
      "data-far": camera.scale < 0.45,
    });
  }

  private keep<Kind extends View>(
    views: Map<number, Kind>,
    wanted: number[],
    make: (index: number) => [Kind, Element],
  ) {
    const staying = new Set(wanted);
    for (const [index, view] of views) {
      if (!staying.has(index)) {
        view.element.remove();
        views.delete(index);
      }
    }
    for (const index of wanted.filter((candidate) => !views.has(candidate))) {
      const [view, layer] = make(index);
      view.draw(this.focus, this.overlay);
      views.set(index, view);
      layer.append(view.element);
    }
  }
}

function indices<T>(items: T[], test: (item: T) => boolean): number[] {
  const found = [];
  for (let index = 0; index < items.length; index++) if (test(items[index])) found.push(index);
  return found;
}

function grown([x, y, width, height]: Frame, by: number): Frame {
  return [x - by, y - by, width + 2 * by, height + 2 * by];
}

function contains(outer: Frame, inner: Frame): boolean {
  return [0, 1].every(
    (axis) => outer[axis] <= inner[axis] && inner[axis] + inner[axis + 2] <= outer[axis] + outer[axis + 2],
  );
}
