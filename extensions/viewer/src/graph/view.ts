// The drawing. Of a large one, only what is on screen is in the page.
import { button, html, setAttributes, svg } from "../dom";
import { clamp } from "../format";
import { icon } from "../icons";
import type { Frame } from "../scene";
import type { Part, Store } from "../store";
import { BoxView } from "./box";
import { Camera, overlap } from "./camera";
import { EdgeView } from "./edge";
import { Focus } from "./focus";
import { listenForGestures } from "./gestures";
import { Minimap } from "./minimap";
import { Projection } from "./projection";

const ALWAYS_WHOLE = 120;
const MOST_EDGES = 1200;
const SHORTEST_ANIMATION_MILLISECONDS = 100;

export class GraphView implements Part {
  readonly element: HTMLElement;
  readonly camera: Camera;
  private readonly edgeLayer = svg("g");
  private readonly boxLayer = svg("g");
  private readonly world = svg("g", {}, this.edgeLayer, this.boxLayer);
  private readonly boxes = new Map<number, BoxView>();
  private readonly edges = new Map<number, EdgeView>();
  private projection!: Projection;
  private minimap!: Minimap;
  private focus!: Focus;
  private cursor: number;
  private reveals: number;

  /** `earlier` is the camera of the run that an edit replaced. */
  constructor(
    private readonly store: Store,
    private earlier?: Camera,
  ) {
    this.cursor = store.run.cursor;
    this.reveals = store.reveals;
    this.camera = new Camera(store.run.scene.drawings[0]);
    this.camera.onMove = () => this.drawVisible();
    const surface = svg("svg", { class: "wb-surface", role: "img", "aria-label": "The graph" }, this.world);
    listenForGestures(surface, this.camera, (target) => this.onClick(target));
    const zoom = html(
      "div",
      { class: "wb-zoom" },
      button("Zoom in", () => this.zoom(1), icon("larger")),
      button("Zoom out", () => this.zoom(-1), icon("smaller")),
      button("Fit", () => this.fit(), icon("fit")),
    );
    this.element = html("div", { class: "wb-graph" }, surface, zoom);
  }

  draw(): void {
    const { store, camera } = this;
    const { run } = store;
    const drawing = run.scene.drawings[Number(store.showsBackwardNodes)] ?? run.scene.drawings[0];
    const isNew = drawing !== this.projection?.drawing;
    if (isNew) this.replaceDrawing(new Projection(run, drawing));
    [camera.width, camera.height] = [this.element.clientWidth, this.element.clientHeight];
    this.focus = new Focus(store, this.projection);
    const selected = drawing.boxes[this.focus.selected]?.frame;
    const hurried = store.playing && store.stepMilliseconds < 3 * SHORTEST_ANIMATION_MILLISECONDS;
    if (isNew && this.earlier) {
      camera.scale = this.earlier.scale;
      camera.moveTo(this.earlier.x, this.earlier.y);
    } else if (isNew) camera.open(selected ?? this.action() ?? drawing.boxes[0]?.frame);
    else {
      const target = store.reveals !== this.reveals ? selected : run.cursor !== this.cursor ? this.action() : undefined;
      if (target) camera.reveal(target, hurried);
    }
    this.drawVisible();
    for (const view of [...this.edges.values(), ...this.boxes.values()]) view.draw(this.focus);
    if (run.cursor === this.cursor + 1 && store.stepMilliseconds >= SHORTEST_ANIMATION_MILLISECONDS) {
      for (const edge of this.edges.values()) edge.animate(this.focus);
    }
    [this.cursor, this.reveals, this.earlier] = [run.cursor, store.reveals, undefined];
  }

  zoom(direction: number): void {
    this.camera.zoom(1.3 ** direction);
  }

  fit(): void {
    this.camera.fit();
  }

  selectNeighbour(direction: number): void {
    const { boxes } = this.projection.drawing;
    const from = this.focus.selected >= 0 ? this.focus.selected + direction : Math.max(this.focus.current, 0);
    const last = boxes.findLastIndex((box) => box.kind !== "output");
    this.store.update({ tab: "Node" });
    this.store.select(boxes[clamp(from, 0, last)]?.name ?? null, true);
  }

  /** While the backward pass plays, a new breakpoint is for the node's gradient. */
  toggleBreakpoint(node: string | null): void {
    const { status, run } = this.store;
    if (!status || node === null || !run.nodeNamed.has(node)) return;
    const index = status.breakpoints.findIndex((point) => point.node === node);
    const box = this.projection.find(node);
    const backward = run.now.progress[1] !== "pending" && this.projection.backwardNodes[box]?.length > 0;
    if (index >= 0) this.store.command("remove_breakpoint", { index });
    else this.store.command("toggle_breakpoint", { node, phase: backward ? "backward" : null });
  }

  /** Where this step happens. At the start of a run, that is the first node to fire. */
  private action(): Frame | undefined {
    const { run } = this.store;
    const { boxOf, drawing } = this.projection;
    const touched = run.cursor < 0 ? [...this.focus.touched].map((tensor) => boxOf[run.writerOf[tensor]]) : [];
    const ready = run.cursor === 0 ? boxOf[run.now.state.indexOf("ready")] : undefined;
    return drawing.boxes[touched.findLast((box) => box >= 0) ?? ready ?? this.focus.current]?.frame;
  }

  private replaceDrawing(projection: Projection): void {
    this.projection = projection;
    this.camera.drawing = projection.drawing;
    for (const views of [this.boxes, this.edges]) views.clear();
    for (const layer of [this.boxLayer, this.edgeLayer]) layer.replaceChildren();
    this.minimap?.element.remove();
    this.minimap = new Minimap(this.camera, projection.drawing);
    this.element.append(this.minimap.element);
  }

  private drawVisible(): void {
    const { store, projection, camera } = this;
    const { boxes, width, height } = projection.drawing;
    const [x, y, seenWidth, seenHeight] = camera.visible;
    const area: Frame =
      boxes.length <= ALWAYS_WHOLE ? [0, 0, width, height] : [x - 100, y - 100, seenWidth + 200, seenHeight + 200];
    const keep = <View extends BoxView | EdgeView>(
      views: Map<number, View>,
      layer: Element,
      wanted: number[],
      make: (index: number) => View,
    ) => {
      const staying = new Set(wanted);
      for (const [index, view] of views) {
        if (!staying.has(index)) {
          view.element.remove();
          views.delete(index);
        }
      }
      for (const index of wanted.filter((candidate) => !views.has(candidate))) {
        const view = make(index);
        view.draw(this.focus);
        views.set(index, view);
        layer.append(view.element);
      }
    };
    keep(
      this.boxes,
      this.boxLayer,
      indices(boxes, (box) => overlap(box.frame, area)),
      (index) => new BoxView(store, projection, index),
    );
    const edges = indices(projection.edgeFrames, (frame) => overlap(frame, area)).slice(0, MOST_EDGES);
    keep(this.edges, this.edgeLayer, edges, (index) => new EdgeView(store, projection, index));
    setAttributes(this.world, {
      transform: `scale(${camera.scale}) translate(${-x} ${-y})`,
      "data-far": camera.scale < 0.45,
    });
    this.minimap.draw();
  }

  private onClick(target: Element): void {
    const box = this.projection.drawing.boxes[Number(target.closest("[data-box]")?.getAttribute("data-box") ?? -1)];
    const { store } = this;
    if (box && target.matches(".wb-dot")) this.toggleBreakpoint(box.name);
    else {
      store.update(box ? { tab: "Node" } : { lit: null });
      store.select(box?.name ?? null);
    }
  }
}

function indices<T>(items: T[], test: (item: T) => boolean): number[] {
  const found = [];
  for (let index = 0; index < items.length; index++) if (test(items[index])) found.push(index);
  return found;
}
