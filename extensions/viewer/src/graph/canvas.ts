// The boxes and edges in the page. Of a large drawing, those are only the ones on screen.
import { setAttributes, svg } from "../dom";
import type { Overlay } from "../overlay";
import type { Run } from "../run";
import type { Drawing, Edge, Frame } from "../scene";
import type { Store } from "../store";
import { BoxView } from "./box";
import type { Camera } from "./camera";
import { EdgeView } from "./edge";
import { Focus } from "./focus";
import { FrameView } from "./frame";
import { contains, grown, overlap } from "./geometry";
import { isGate } from "./groups";
import { type Label, placeLabels } from "./labels";
import { Projection } from "./projection";

const ALWAYS_WHOLE = 120;
const MOST_EDGES = 600;
const MOST_EDGES_PASSING = 60; // Of those that only cross the screen. They lie on top of each other in a few lanes.
const SPARE_PIXELS = 250;
const LEAST_SCALE_WITH_TEXT = 0.45;
const NEARBY_PIXELS = 5000;

interface View {
  element: Element;
  solid?: Frame;
  draw(focus: Focus, overlay: Overlay | null): void;
  pin?(top: number): void;
}

export class Canvas {
  private readonly layers = { frames: svg("g"), edges: svg("g"), boxes: svg("g"), bodies: svg("g") };
  readonly element = svg("g", {}, ...Object.values(this.layers));
  private readonly boxes = new Map<number, View>();
  private readonly edges = new Map<number, EdgeView>();
  /** What lies in a wide area round the camera, so that a small move need not look through everything. */
  private nearby?: { area: Frame; boxes: number[]; edges: number[] };

  /** What the labels were last placed for. */
  private labelled = "";
  private readonly edgeFrames: Frame[];
  private readonly projections = new Map<Run, Projection>();
  private readonly focuses = new Map<Run, Focus>();

  constructor(
    private readonly store: Store,
    readonly drawing: Drawing,
    private overlay: Overlay | null,
  ) {
    this.edgeFrames = drawing.edges.map(frameOf);
  }

  /** Worked out for the runs that are on screen, once for each drawing of them. */
  focusOn(run: Run): Focus {
    const projection = this.projections.get(run) ?? new Projection(run, this.drawing);
    const focus = this.focuses.get(run) ?? new Focus(this.store, projection);
    this.projections.set(run, projection);
    this.focuses.set(run, focus);
    return focus;
  }

  redraw(overlay: Overlay | null): void {
    this.overlay = overlay;
    this.focuses.clear();
    for (const [index, view] of this.edges) this.drawView(view, this.drawing.edges[index].run);
    for (const [index, view] of this.boxes) this.drawView(view, this.drawing.boxes[index].run);
  }

  animate(): void {
    for (const [index, edge] of this.edges) edge.animate(this.focusOn(this.drawing.edges[index].run));
  }

  look(camera: Camera): void {
    const { store, layers, edgeFrames } = this;
    const { boxes, width, height } = this.drawing;
    const [x, y] = camera.visible;
    const area: Frame = boxes.length <= ALWAYS_WHOLE ? [0, 0, width, height] : grown(camera.visible, SPARE_PIXELS);
    if (!this.nearby || !contains(this.nearby.area, area)) {
      const wide = grown(area, NEARBY_PIXELS);
      const edges = indices(edgeFrames, (frame) => overlap(frame, wide));
      this.nearby = { area: wide, boxes: indices(boxes, (box) => overlap(box.frame, wide)), edges };
    }
    this.keep(
      this.boxes,
      this.nearby.boxes.filter((index) => overlap(boxes[index].frame, area)),
      boxes,
      (index, projection) =>
        ["frame", "section", "branch"].includes(boxes[index].kind) || isGate(boxes[index])
          ? [new FrameView(boxes[index], index), layers.frames]
          : [
              new BoxView(store, projection, index),
              boxes[index].kind === "node" && boxes[index].inside ? layers.bodies : layers.boxes,
            ],
    );
    for (const view of this.boxes.values()) view.pin?.(y);
    const crossing = this.nearby.edges.filter((index) => overlap(edgeFrames[index], area));
    const endsHere = (index: number) => {
      const { source, target } = this.drawing.edges[index];
      return Number(this.boxes.has(source)) + Number(this.boxes.has(target));
    };
    const [passing, leaving, within] = [0, 1, 2].map((ends) => crossing.filter((index) => endsHere(index) === ends));
    const edges = [...within, ...leaving, ...passing.slice(0, MOST_EDGES_PASSING)].slice(0, MOST_EDGES);
    this.keep(this.edges, edges, this.drawing.edges, (index, projection) => [
      new EdgeView(store, projection, index),
      layers.edges,
    ]);
    const isFar = camera.scale < LEAST_SCALE_WITH_TEXT;
    setAttributes(this.element, { transform: `scale(${camera.scale}) translate(${-x} ${-y})`, "data-far": isFar });
    this.label(isFar);
  }

  private label(isFar: boolean): void {
    const inOrder = <Kind>(views: Map<number, Kind>) => [...views].sort(([a], [b]) => a - b).map(([, view]) => view);
    const boxes = inOrder(this.boxes);
    const labels: Label[] = [...(isFar ? [] : inOrder(this.edges)), ...boxes.filter((box) => box instanceof BoxView)];
    const key = `${[...this.boxes.keys()]} ${[...this.edges.keys()]} ${labels.map((label) => label.size())}`;
    if (key === this.labelled) return;
    this.labelled = key;
    placeLabels(
      labels,
      boxes.flatMap(({ solid }) => (solid ? [solid] : [])),
    );
  }

  /** The scale of a colouring is that of the outermost run. */
  private drawView(view: View, run: Run): void {
    view.draw(this.focusOn(run), run.outer ? null : this.overlay);
  }

  private keep<Kind extends View>(
    views: Map<number, Kind>,
    wanted: number[],
    parts: { run: Run }[],
    make: (index: number, projection: Projection) => [Kind, Element],
  ) {
    const staying = new Set(wanted);
    for (const [index, view] of views) {
      if (!staying.has(index)) {
        view.element.remove();
        views.delete(index);
      }
    }
    for (const index of wanted.filter((candidate) => !views.has(candidate))) {
      const [view, layer] = make(index, this.focusOn(parts[index].run).projection);
      this.drawView(view, parts[index].run);
      views.set(index, view);
      layer.append(view.element);
    }
  }
}

function frameOf({ points, label }: Edge): Frame {
  let [left, top, right, bottom] = [points[0], points[1], label ? label[0] + label[2] : points[0], points[1]];
  for (let index = 0; index < points.length; index += 2) {
    [left, right] = [Math.min(left, points[index]), Math.max(right, points[index])];
    [top, bottom] = [Math.min(top, points[index + 1]), Math.max(bottom, points[index + 1])];
  }
  return [left - 1, top, right - left + 2, bottom - top + 1];
}

function indices<T>(items: T[], test: (item: T) => boolean): number[] {
  const found = [];
  for (let index = 0; index < items.length; index++) if (test(items[index])) found.push(index);
  return found;
}
