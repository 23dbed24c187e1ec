// The drawing: which groups are open, where the camera looks, and what a click does.
import { button, fill, html, svg } from "../dom";
import { clamp } from "../format";
import { icon } from "../icons";
import type { Box, Drawing, Frame } from "../scene";
import type { Part, Store } from "../store";
import { arrange } from "./arrangement";
import { Camera } from "./camera";
import { Canvas } from "./canvas";
import { Focus } from "./focus";
import { listenForGestures } from "./gestures";
import { closeOneLevel, openAround, openAtFirst, openOneLevel, pathTo } from "./groups";
import { Minimap } from "./minimap";
import { Options } from "./options";
import { Projection } from "./projection";

const SHORTEST_ANIMATION_MILLISECONDS = 100;

export class GraphView implements Part {
  readonly element: HTMLElement;
  readonly camera: Camera;
  readonly options: Options;
  private readonly pane: HTMLElement;
  private readonly surface = svg("svg", { class: "wb-surface", role: "img", "aria-label": "The graph" });
  private canvas?: Canvas;
  private minimap?: Minimap;
  private focus!: Focus;
  private arranged?: { drawing: Drawing; open: Set<string> };
  /** The group that was clicked, which stays where it is on screen. */
  private anchor?: Box;
  private cursor: number;
  private reveals = -1;

  /** `earlier` is the camera of the run that an edit replaced. */
  constructor(
    private readonly store: Store,
    private earlier?: Camera,
  ) {
    const { plain } = store.run.scene.drawings;
    this.cursor = store.run.cursor;
    if (earlier) this.reveals = store.reveals;
    else store.open = openAtFirst(plain);
    this.options = new Options(store);
    this.camera = new Camera(plain);
    this.camera.onMove = () => {
      this.canvas?.look(this.camera);
      this.minimap?.draw();
    };
    listenForGestures(this.surface, this.camera, (target) => this.onClick(target));
    const hasGroups = plain.boxes.some((box) => box.inside);
    const zoom = html(
      "div",
      { class: "wb-zoom" },
      hasGroups && button("Open one more level of groups", () => this.unfold(1), icon("unfold")),
      hasGroups && button("Close one level of groups", () => this.unfold(-1), icon("fold")),
      button("Zoom in", () => this.zoom(1), icon("larger")),
      button("Zoom out", () => this.zoom(-1), icon("smaller")),
      button("Fit", () => this.fit(), icon("fit")),
    );
    this.pane = html("div", { class: "wb-graph" }, this.surface, zoom, this.options.legend);
    this.element = html("div", { class: "wb-stage" }, this.options.element, this.pane);
  }

  private get drawing(): Drawing {
    const { drawings } = this.store.run.scene;
    return drawings[this.store.variant] ?? drawings.plain;
  }

  private get projection(): Projection {
    return (this.canvas as Canvas).projection;
  }

  draw(): void {
    const { store, camera } = this;
    const { run } = store;
    const revealing = store.reveals !== this.reveals && store.selection !== null;
    if (revealing) this.uncover(store.selection as string);
    this.options.draw();
    // Measuring makes the browser lay out the page, which a plain step should not wait for.
    if (revealing || run.cursor === this.cursor)
      [camera.width, camera.height] = [this.pane.clientWidth, this.pane.clientHeight];
    if (this.drawing !== this.arranged?.drawing || store.open !== this.arranged.open) this.rearrange(revealing);
    else {
      this.focus = new Focus(store, this.projection);
      this.canvas?.redraw(this.focus, this.options.overlayOn(this.projection.drawing));
      const target = revealing ? this.frameOf(this.focus.selected) : run.cursor !== this.cursor && this.action();
      if (target) camera.reveal(target, store.playing && store.stepMilliseconds < 3 * SHORTEST_ANIMATION_MILLISECONDS);
      camera.onMove();
    }
    if (run.cursor === this.cursor + 1 && store.stepMilliseconds >= SHORTEST_ANIMATION_MILLISECONDS)
      this.canvas?.animate();
    [this.cursor, this.reveals] = [run.cursor, store.reveals];
  }

  zoom(direction: number): void {
    this.camera.zoom(1.3 ** direction);
  }

  fit(): void {
    this.camera.fit();
  }

  unfold(direction: number): void {
    this.store.update({ open: (direction > 0 ? openOneLevel : closeOneLevel)(this.drawing, this.store.open) });
  }

  selectNeighbour(direction: number): void {
    const { store } = this;
    const leaves = (drawing: Drawing): Box[] =>
      drawing.boxes.flatMap((box) =>
        box.inside ? leaves(box.inside) : ["node", "input"].includes(box.kind) ? [box] : [],
      );
    const boxes = leaves(this.drawing);
    const selected = boxes.findIndex((box) => box.name === store.selection);
    const current = boxes.findIndex((box) => box.members.includes(store.run.step.node ?? -1));
    store.update({ tab: "Node" });
    store.select(boxes[clamp(selected >= 0 ? selected + direction : current, 0, boxes.length - 1)]?.name ?? null, true);
  }

  /** While the backward pass plays, a new breakpoint is for the node's gradient. */
  toggleBreakpoint(node: string | null): void {
    const { status, run } = this.store;
    const number = run.nodeNamed.get(node ?? "");
    if (!status || number === undefined) return;
    const index = status.breakpoints.findIndex((point) => point.node === node);
    const backward = run.now.progress[1] !== "pending" && run.backwardOf[number].length > 0;
    if (index >= 0) this.store.command("remove_breakpoint", { index });
    else this.store.command("toggle_breakpoint", { node, phase: backward ? "backward" : null });
  }

  /** Opens the groups around a node or weight, and draws the shape arithmetic if it is part of that. */
  private uncover(name: string): void {
    const { store } = this;
    const { run } = store;
    const { nodes, drawings } = run.scene;
    const tensor = run.tensorNamed.get(name) ?? -1;
    const named = run.nodeNamed.get(name) ?? run.writerOf[tensor] ?? -1;
    const node = nodes[named]?.backward ? nodes[named].origin : named;
    const holds = (box: Box) => (node >= 0 ? box.members.includes(node) : box.tensors.includes(tensor));
    const hasItsOwnBox = (drawing?: Drawing) => drawing && pathTo(drawing, holds).at(-1)?.members[0] === node;
    if (node >= 0 && !hasItsOwnBox(this.drawing) && hasItsOwnBox(drawings.shapes)) store.variant = "shapes";
    store.open = openAround(pathTo(this.drawing, holds), store.open);
  }

  private rearrange(revealing: boolean): void {
    const { store, camera, anchor, earlier } = this;
    const before = this.canvas && this.landmark();
    this.arranged = { drawing: this.drawing, open: store.open };
    const projection = new Projection(store.run, arrange(this.drawing, store.open));
    this.focus = new Focus(store, projection);
    this.canvas = new Canvas(store, projection, this.focus, this.options.overlayOn(projection.drawing));
    fill(this.surface, this.canvas.element);
    camera.drawing = projection.drawing;
    this.minimap?.element.remove();
    this.minimap = new Minimap(camera, projection.drawing);
    this.pane.append(this.minimap.element);
    const { boxes } = projection.drawing;
    const after = anchor ? boxes.find((box) => box.key === anchor.key)?.frame : undefined;
    if (anchor && after) camera.keepInPlace(anchor.frame, after);
    else if (earlier) camera.takeOver(earlier);
    else {
      const selected = revealing ? this.frameOf(this.focus.selected) : undefined;
      camera.open(selected ?? this.frameOf(projection.boxOf[before ?? -1]) ?? this.action() ?? boxes[0]?.frame);
    }
    [this.anchor, this.earlier] = [undefined, undefined];
  }

  /** The node nearest to the middle of the screen. */
  private landmark(): number | undefined {
    const { x, y } = this.camera;
    const distance = ({ frame, members }: Box) =>
      members.length ? Math.hypot(frame[0] - x, frame[1] - y) : Number.MAX_VALUE;
    const { boxes } = this.projection.drawing;
    return boxes.reduce((best, box) => (distance(box) < distance(best) ? box : best), boxes[0])?.members[0];
  }

  private frameOf(box: number | undefined): Frame | undefined {
    return this.projection.drawing.boxes[box ?? -1]?.frame;
  }

  /** Where this step happens. At the start of a run, that is the first node to fire. */
  private action(): Frame | undefined {
    const { run } = this.store;
    const { boxOf } = this.projection;
    const touched = run.cursor < 0 ? [...this.focus.touched].map((tensor) => boxOf[run.writerOf[tensor]]) : [];
    const ready = run.cursor === 0 ? boxOf[run.now.state.indexOf("ready")] : undefined;
    return this.frameOf(touched.findLast((box) => box >= 0) ?? ready ?? this.focus.current);
  }

  private onClick(target: Element): void {
    const box = this.projection.drawing.boxes[Number(target.closest("[data-box]")?.getAttribute("data-box") ?? -1)];
    const { store } = this;
    if (box?.key) {
      const open = new Set(store.open);
      if (!open.delete(box.key)) open.add(box.key);
      this.anchor = box;
      store.update({ open });
    } else if (box && target.matches(".wb-dot")) this.toggleBreakpoint(box.name);
    else {
      if (!box) store.update({ lit: null });
      else if (!store.isOnItsOwnTab) store.update({ tab: "Node", sought: "" });
      store.select(box?.name ?? null);
    }
  }
}
