// The drawing: which groups are open, where the camera looks, and what a click does.
import { button, fill, html, svg } from "../dom";
import { clamp } from "../format";
import { icon } from "../icons";
import { Layouts } from "../paging";
import type { Predict } from "../predict";
import { Queue } from "../queue";
import type { Run } from "../run";
import type { Box, Drawing } from "../scene";
import type { Part, Store } from "../store";
import { arrange } from "./arrangement";
import { Camera } from "./camera";
import { Canvas } from "./canvas";
import type { Focus } from "./focus";
import { distance, grown, overlap } from "./geometry";
import { listenForGestures } from "./gestures";
import {
  awaitsItsLayout,
  closeOneLevel,
  isGate,
  openAround,
  openAtFirst,
  openOneLevel,
  pathTo,
  withBodies,
} from "./groups";
import { useFontOf } from "./lettering";
import { Minimap } from "./minimap";
import { Options } from "./options";

const SHORTEST_ANIMATION_MILLISECONDS = 100;
const NEAR_PIXELS = 800;

export class GraphView implements Part {
  readonly element: HTMLElement;
  readonly camera: Camera;
  readonly options: Options;
  // Controls stand beside the drawing, so that they cover none of it.
  private readonly rail = html("div", { class: "wb-rail" });
  private readonly foot = html("div", { class: "wb-foot" });
  private readonly pane = html("div", { class: "wb-pane" });
  private readonly layouts: Layouts;
  /** The groups and sections in the drawing whose layouts are not here. */
  private awaited: Box[] = [];
  private readonly surface = svg("svg", { class: "wb-surface", role: "group", "aria-label": "The graph" });
  private canvas?: Canvas;
  private minimap?: Minimap;
  private readonly queue?: Queue;
  /** The variant, the open groups, the runs of the open bodies, and the version of the layouts. */
  private arranged: unknown[] = [];
  /** The bodies whose groups have been opened as they are at first. */
  private readonly seen = new Set<string>();
  /** The group that was clicked, which stays where it is on screen. */
  private anchor?: Box;
  private place: [run: Run, cursor: number];
  private isBehind = false;
  private wasPredicting = false;
  private reveals = -1;

  /** `earlier` is the camera of the run that an edit replaced. */
  constructor(
    private readonly store: Store,
    private readonly predict: Predict,
    private earlier?: Camera,
  ) {
    const { plain } = store.run.scene.drawings;
    this.place = [store.frame, store.frame.cursor];
    if (store.run.scene.paged) this.earlier = undefined; // Its sections are not those that were open.
    if (this.earlier) this.reveals = store.reveals;
    else store.open = new Set([...store.open, ...openAtFirst(plain)]);
    if (store.run.last >= 0 && !store.ownTab) this.queue = new Queue(store);
    this.options = new Options(store);
    this.camera = new Camera(plain);
    this.camera.onMove = () => {
      this.canvas?.look(this.camera);
      this.minimap?.draw();
      this.fetchWhatIsNear();
    };
    this.layouts = new Layouts(store.kernel, (error) => store.update(error && { notice: error.message }));
    listenForGestures(this.surface, this.camera, (target) => this.onClick(target));
    const hasGroups = openOneLevel(plain, new Set()).size > 0;
    const zoom = html(
      "div",
      { class: "wb-zoom" },
      hasGroups && button("Open one more level of groups", () => this.unfold(1), icon("unfold")),
      hasGroups && button("Close one level of groups", () => this.unfold(-1), icon("fold")),
      button("Zoom in", () => this.zoom(1), icon("larger")),
      button("Zoom out", () => this.zoom(-1), icon("smaller")),
      button("Fit", () => this.fit(), icon("fit")),
    );
    fill(this.pane, this.surface);
    fill(this.rail, zoom);
    fill(this.foot, this.options.legend);
    const graph = html("div", { class: "wb-graph" }, this.pane, this.rail, this.foot);
    this.element = html("div", { class: "wb-stage" }, this.options.element, this.queue?.element, graph);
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
    const hasGrown = (revealing || !hasMoved) && this.measure();
    const arranged = [store.variant, store.open, store.bodies.shown, this.layouts.version];
    const isNew = arranged.some((part, index) => part !== this.arranged[index]);
    const isFirst = !this.canvas;
    if (isNew) this.rearrange(revealing);
    else this.canvas?.redraw(this.options.overlayOn(this.canvas.drawing));
    this.arranged = arranged;
    if (hasGrown && !isFirst) camera.open((this.selected() ?? this.action())?.frame);
    // A body or a layout may come a moment after the move or the selection that needs it.
    const target = revealing
      ? this.selected()
      : hasMoved || this.isBehind || store.predicting !== this.wasPredicting
        ? this.action()
        : null;
    const isAwaited = Boolean(target && awaitsItsLayout(target, store.open));
    const isQuick = store.playing && store.stepMilliseconds < 3 * SHORTEST_ANIMATION_MILLISECONDS;
    if (target && isAwaited) this.fetch(target);
    else if (target && !isFirst) camera.reveal(target.frame, isQuick || isNew);
    camera.onMove();
    this.isBehind = !revealing && (isAwaited || target === undefined);
    const isOneStep = frame === before ? frame.cursor > cursor && frame.together().includes(cursor + 1) : hasMoved;
    if (isOneStep && store.stepMilliseconds >= SHORTEST_ANIMATION_MILLISECONDS) this.canvas?.animate();
    [this.place, this.wasPredicting] = [[frame, frame.cursor], store.predicting];
    if (!revealing || (target ? !isAwaited : !picked.run.outer)) this.reveals = store.reveals;
  }

  /** Returns whether text must now be of another size, as on going to full screen. */
  private measure(): boolean {
    const { camera, pane } = this;
    const [before, style] = [camera.readable, getComputedStyle(pane)];
    [camera.readable, camera.legible] = ["--readable", "--legible"].map(
      (name) => Number(style.getPropertyValue(name)) || 1,
    );
    useFontOf(pane);
    camera.resize(pane.clientWidth, pane.clientHeight);
    return camera.readable !== before;
  }

  private fetchWhatIsNear(): void {
    const { x, y, visible } = this.camera;
    const near = this.awaited.filter(({ frame }) => overlap(frame, grown(visible, NEAR_PIXELS)));
    for (const box of near.sort((a, b) => distance(a.frame, [x, y]) - distance(b.frame, [x, y]))) this.fetch(box);
  }

  private fetch(wanted: Box): void {
    const isNear = ({ rows, frame }: Box) => rows && overlap(frame, grown(this.camera.visible, 2 * NEAR_PIXELS));
    this.layouts.fetch(wanted, () => this.canvas?.drawing.boxes.filter(isNear) ?? []);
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
    const { nodes } = run.scene;
    const drawn = (members: number[]) => members.filter((node) => !nodes[node].folded).map((node) => nodes[node].name);
    const namesIn = (drawing: Drawing): string[] =>
      drawing.boxes.flatMap(({ kind, name, inside, members }) => {
        if (inside) return inside.lacks === undefined ? namesIn(inside) : drawn(members);
        return kind === "node" || kind === "input" ? [name] : [];
      });
    const names = namesIn(this.drawingOf(run));
    const selected = names.indexOf(store.selectedIn(run) ?? "");
    const current = names.indexOf((nodes[nodes[run.fired ?? -1]?.origin] ?? nodes[run.fired ?? -1])?.name);
    store.update({ tab: "Node" });
    store.select(names[clamp(selected >= 0 ? selected + direction : current, 0, names.length - 1)] ?? null, true, run);
  }

  /** Opens the groups around a node or weight, and draws the shape arithmetic if it is part of that. */
  private uncover(run: Run, name: string): void {
    const { store } = this;
    if (run.outer) this.uncover(run.outer, run.path.at(-1) as string);
    const { nodes } = run.scene;
    const tensor = run.tensorNamed.get(name) ?? -1;
    const named = run.nodeNamed.get(name) ?? run.writerOf[tensor] ?? -1;
    const node = nodes[named]?.backward ? nodes[named].origin : named;
    const holds = (box: Box) => (node >= 0 ? box.members.includes(node) : box.tensors.includes(tensor));
    if (nodes[node]?.folded === "plain" && store.variant === "plain") store.variant = "shapes";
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
    (this.minimap.isWide ? this.foot : this.rail).append(this.minimap.element);
    this.measure();
    const { boxes } = drawing;
    this.awaited = boxes.filter((box) => awaitsItsLayout(box, store.open));
    const wasOpen = new Map(old?.boxes.filter(({ rows }) => !rows).map((box) => [box.key, box]));
    // A body opens when its drawing has come, and that may be by a step into it.
    const changed = boxes.find(
      ({ kind, key, inside }) => kind === "node" && key && wasOpen.has(key) && !inside !== !wasOpen.get(key)?.inside,
    );
    const anchor = this.anchor ?? (changed && wasOpen.get(changed.key));
    const after = anchor && boxes.find((box) => box.key === anchor.key && !box.rows);
    const sameVariant = this.arranged[0] === store.variant;
    const keepsItsGroups =
      sameVariant &&
      String(old?.boxes.filter(isFrame).map(({ key }) => key)) === String(boxes.filter(isFrame).map(({ key }) => key));
    const hasNewLayouts = sameVariant && this.arranged[1] === store.open && this.arranged[3] !== this.layouts.version;
    if (anchor && after) {
      if (changed?.inside) camera.makeRoomFor(after.frame);
      camera.keepInPlace(anchor.frame, after.frame);
    } else if (old && hasNewLayouts) this.holdStill(old, drawing);
    else if (earlier || keepsItsGroups) camera.takeOver(earlier ?? camera);
    else {
      const landmark = this.boxOf(store.run, before ?? store.run.scene.paged?.opensAt);
      camera.open(((revealing ? this.selected() : undefined) ?? landmark ?? this.action() ?? boxes[0])?.frame);
    }
    this.anchor = after && awaitsItsLayout(after, store.open) ? after : undefined;
    this.earlier = undefined;
  }

  /** By a box on screen that both drawings have, or else by the section in which the camera is. */
  private holdStill(old: Drawing, { boxes }: Drawing): void {
    const { camera } = this;
    const identity = ({ kind, name, key, path, run }: Box) => (path ? `${key} ${path}` : `${run.key} ${kind} ${name}`);
    const now = new Map(boxes.map((box) => [identity(box), box]));
    const remoteness = ({ frame, rows }: Box) =>
      distance(frame, [camera.x, camera.y]) - (!rows && overlap(frame, camera.visible) ? 1e6 : 0);
    const [nearest] = old.boxes
      .filter((box) => box.kind !== "frame" && !isGate(box) && now.has(identity(box)))
      .sort((a, b) => remoteness(a) - remoteness(b));
    if (nearest) camera.follow(nearest.frame, (now.get(identity(nearest)) as Box).frame);
  }

  /** The node of the outermost graph that is nearest to the middle of the screen. */
  private landmark({ boxes }: Drawing): number | undefined {
    const { x, y } = this.camera;
    const remoteness = ({ frame, members, run }: Box) =>
      members.length && !run.outer ? distance(frame, [x, y]) : Number.MAX_VALUE;
    return boxes.reduce((best, box) => (remoteness(box) < remoteness(best) ? box : best), boxes[0])?.members[0];
  }

  private boxOf(run: Run, node: number | undefined): Box | undefined {
    return this.canvas?.drawing.boxes[this.focusOn(run).projection.boxOf[node ?? -1]];
  }

  private selected(): Box | undefined {
    return this.canvas?.drawing.boxes[this.focusOn(this.store.viewed).selected];
  }

  /** Where this step happens. At the start of a run, that is the first node to fire. */
  private action(): Box | undefined {
    const { frame: run } = this.store;
    const touched = run.cursor < 0 ? [...this.focusOn(run).touched].map((tensor) => run.writerOf[tensor]) : [];
    const ready = run.cursor === Math.max(run.start, 0) ? run.queue()[0] : undefined;
    if (this.store.predicting && this.store.next !== undefined) return this.boxOf(run, this.store.next);
    return this.boxOf(run, touched.findLast((node) => node >= 0) ?? ready ?? run.fired);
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
    } else if (store.predicting && box.kind !== "group" && box.kind !== "frame") {
      const playing = [...box.members, ...this.focusOn(box.run).projection.backwardNodes[index]];
      this.predict.clicked(box.run, playing, box.name);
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

function isFrame({ kind, run, rows }: Box): boolean {
  return kind === "frame" && !rows && !run.outer;
}
