// The drawing: which groups are open, where the camera looks, and what a click does.
import { button, fill, html, svg } from "../dom";
import { clamp } from "../format";
import { icon } from "../icons";
import { Queue } from "../queue";
import type { Run } from "../run";
import type { Box, Drawing, Frame } from "../scene";
import type { Part, Store } from "../store";
import { arrange } from "./arrangement";
import { Camera } from "./camera";
import { Canvas } from "./canvas";
import type { Focus } from "./focus";
import { listenForGestures } from "./gestures";
import { closeOneLevel, openAround, openAtFirst, openOneLevel, pathTo, withBodies } from "./groups";
import { Minimap } from "./minimap";
import { Options } from "./options";

const SHORTEST_ANIMATION_MILLISECONDS = 100;

export class GraphView implements Part {
  readonly element: HTMLElement;
  readonly camera: Camera;
  readonly options: Options;
  private readonly pane: HTMLElement;
  private readonly surface = svg("svg", { class: "wb-surface", role: "group", "aria-label": "The graph" });
  private canvas?: Canvas;
  private minimap?: Minimap;
  private readonly queue?: Queue;
  /** The variant, the open groups and the runs of the open bodies. */
  private arranged: unknown[] = [];
  /** The bodies whose groups have been opened as they are at first. */
  private readonly seen = new Set<string>();
  /** The group that was clicked, which stays where it is on screen. */
  private anchor?: Box;
  private place: [run: Run, cursor: number];
  private isBehind = false;
  private reveals = -1;

  /** `earlier` is the camera of the run that an edit replaced. */
  constructor(
    private readonly store: Store,
    private earlier?: Camera,
  ) {
    const { plain } = store.run.scene.drawings;
    this.place = [store.frame, store.frame.cursor];
    if (earlier) this.reveals = store.reveals;
    else store.open = new Set([...store.open, ...openAtFirst(plain)]);
    if (store.run.last >= 0 && !store.ownTab) this.queue = new Queue(store);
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
    this.element = html("div", { class: "wb-stage" }, this.options.element, this.queue?.element, this.pane);
  }

  private drawingOf({ scene: { drawings } }: Run): Drawing {
    return drawings[this.store.variant] ?? drawings.plain;
  }

  private get drawing(): Drawing {
    return withBodies(this.store.run, (run) => this.drawingOf(run), this.store.bodies.shown);
  }

  private focusOn(run: Run): Focus {
    return (this.canvas as Canvas).focusOn(run);
  }

  draw(): void {
    const { store, camera } = this;
    const { frame, picked } = store;
    const [before, cursor] = this.place;
    const revealing = store.reveals !== this.reveals && picked !== null;
    const hasMoved = frame !== before || frame.cursor !== cursor;
    for (const run of [...store.bodies.shown.values()].flat()) {
      if (!this.seen.has(run.key)) store.open = new Set([...store.open, ...openAtFirst(run.scene.drawings.plain)]);
      this.seen.add(run.key);
    }
    if (revealing) this.uncover(picked.run, picked.name);
    else if (frame.key !== before.key && frame.outer) this.uncover(frame.outer, frame.path.at(-1) as string);
    this.options.draw();
    this.queue?.draw();
    // Measuring makes the browser lay out the page, which a plain step should not wait for.
    if (revealing || !hasMoved) [camera.width, camera.height] = [this.pane.clientWidth, this.pane.clientHeight];
    const arranged = [store.variant, store.open, store.bodies.shown];
    const isNew = arranged.some((part, index) => part !== this.arranged[index]);
    const isFirst = !this.canvas;
    if (isNew) this.rearrange(revealing);
    else this.canvas?.redraw(this.options.overlayOn(this.canvas.drawing));
    this.arranged = arranged;
    // A body may come a moment after the move or the selection that needs it.
    const target = revealing ? this.selected() : (hasMoved || (isNew && this.isBehind)) && this.action();
    const isQuick = store.playing && store.stepMilliseconds < 3 * SHORTEST_ANIMATION_MILLISECONDS;
    if (target && !isFirst) camera.reveal(target, isQuick || isNew);
    camera.onMove();
    if (hasMoved || isNew) this.isBehind = target === undefined;
    const isOneStep = frame === before ? frame.cursor > cursor && frame.together().includes(cursor + 1) : hasMoved;
    if (isOneStep && store.stepMilliseconds >= SHORTEST_ANIMATION_MILLISECONDS) this.canvas?.animate();
    this.place = [frame, frame.cursor];
    if (!revealing || target || !picked.run.outer) this.reveals = store.reveals;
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
    const run = store.viewed;
    const leaves = (drawing: Drawing): Box[] =>
      drawing.boxes.flatMap((box) =>
        box.inside ? leaves(box.inside) : ["node", "input"].includes(box.kind) ? [box] : [],
      );
    const boxes = leaves(this.drawingOf(run));
    const selected = boxes.findIndex((box) => box.name === store.selectedIn(run));
    const current = boxes.findIndex((box) => box.members.includes(run.fired ?? -1));
    store.update({ tab: "Node" });
    store.select(
      boxes[clamp(selected >= 0 ? selected + direction : current, 0, boxes.length - 1)]?.name ?? null,
      true,
      run,
    );
  }

  /** Opens the groups around a node or weight, and draws the shape arithmetic if it is part of that. */
  private uncover(run: Run, name: string): void {
    const { store } = this;
    if (run.outer) this.uncover(run.outer, run.path.at(-1) as string);
    const { nodes, drawings } = run.scene;
    const tensor = run.tensorNamed.get(name) ?? -1;
    const named = run.nodeNamed.get(name) ?? run.writerOf[tensor] ?? -1;
    const node = nodes[named]?.backward ? nodes[named].origin : named;
    const holds = (box: Box) => (node >= 0 ? box.members.includes(node) : box.tensors.includes(tensor));
    const hasItsOwnBox = (drawing?: Drawing) => drawing && pathTo(drawing, holds).at(-1)?.members[0] === node;
    if (node >= 0 && !hasItsOwnBox(this.drawingOf(run)) && hasItsOwnBox(drawings.shapes)) store.variant = "shapes";
    store.open = openAround(pathTo(this.drawingOf(run), holds), store.open);
  }

  private rearrange(revealing: boolean): void {
    const { store, camera, earlier } = this;
    const old = this.canvas?.drawing;
    const before = old && this.landmark(old);
    const drawing = arrange(this.drawing, store.open);
    this.canvas = new Canvas(store, drawing, this.options.overlayOn(drawing));
    fill(this.surface, this.canvas.element);
    camera.drawing = drawing;
    this.minimap?.element.remove();
    this.minimap = new Minimap(camera, drawing);
    this.pane.append(this.minimap.element);
    const { boxes } = drawing;
    const wasOpen = new Map(old?.boxes.map((box) => [box.key, box]));
    // A body opens when its drawing has come, and that may be by a step into it.
    const changed = boxes.find(
      ({ kind, key, inside }) => kind === "node" && key && wasOpen.has(key) && !inside !== !wasOpen.get(key)?.inside,
    );
    const anchor = this.anchor ?? (changed && wasOpen.get(changed.key));
    const after = anchor ? boxes.find((box) => box.key === anchor.key)?.frame : undefined;
    const keepsItsGroups =
      this.arranged[0] === store.variant &&
      String(old?.boxes.filter(isFrame).map(({ key }) => key)) === String(boxes.filter(isFrame).map(({ key }) => key));
    if (anchor && after) {
      if (changed?.inside) camera.makeRoomFor(after);
      camera.keepInPlace(anchor.frame, after);
    } else if (earlier || keepsItsGroups) camera.takeOver(earlier ?? camera);
    else {
      const landmark = this.frameOf(this.focusOn(store.run).projection.boxOf[before ?? -1]);
      camera.open((revealing ? this.selected() : undefined) ?? landmark ?? this.action() ?? boxes[0]?.frame);
    }
    [this.anchor, this.earlier] = [undefined, undefined];
  }

  /** The node of the outermost graph that is nearest to the middle of the screen. */
  private landmark({ boxes }: Drawing): number | undefined {
    const { x, y } = this.camera;
    const distance = ({ frame, members, run }: Box) =>
      members.length && !run.outer ? Math.hypot(frame[0] - x, frame[1] - y) : Number.MAX_VALUE;
    return boxes.reduce((best, box) => (distance(box) < distance(best) ? box : best), boxes[0])?.members[0];
  }

  private frameOf(box: number | undefined): Frame | undefined {
    return this.canvas?.drawing.boxes[box ?? -1]?.frame;
  }

  private selected(): Frame | undefined {
    return this.frameOf(this.focusOn(this.store.viewed).selected);
  }

  /** Where this step happens. At the start of a run, that is the first node to fire. */
  private action(): Frame | undefined {
    const { frame: run } = this.store;
    const focus = this.focusOn(run);
    const { boxOf } = focus.projection;
    const touched = run.cursor < 0 ? [...focus.touched].map((tensor) => boxOf[run.writerOf[tensor]]) : [];
    const ready = run.cursor === Math.max(run.start, 0) ? boxOf[run.queue()[0]] : undefined;
    return this.frameOf(touched.findLast((box) => box >= 0) ?? ready ?? focus.current);
  }

  private onClick(target: Element): void {
    const index = Number(target.closest("[data-box]")?.getAttribute("data-box") ?? -1);
    const box = this.canvas?.drawing.boxes[index];
    const { store } = this;
    const toggle = (key: string) => {
      const open = new Set(store.open);
      if (!open.delete(key)) open.add(key);
      store.update({ open });
    };
    if (!box) {
      store.update({ lit: null });
      store.select(null);
    } else if (target.matches(".wb-dot")) store.toggleBreakpoint(box.run, box.name);
    else if (target.matches(".wb-fire"))
      store.fire(box.run.scene.nodes[this.focusOn(box.run).projection.readyNodeOf(index)].name);
    else if (box.key && box.kind !== "node") {
      this.anchor = box;
      toggle(box.key);
    } else {
      if (box.key && (box.inside ? target.matches(".wb-close") : !store.open.has(box.key))) toggle(box.key);
      store.inspect(box.run, box.name);
    }
  }
}

function isFrame({ kind, run }: Box): boolean {
  return kind === "frame" && !run.outer;
}
