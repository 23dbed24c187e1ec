// The whole screen: toolbar, banner, graph, panels and timeline.
import { Banner } from "./banner";
import { fill, html, setAttributes } from "./dom";
import { GraphView } from "./graph/view";
import { Panels } from "./panels/panels";
import { Predict } from "./predict";
import type { Run } from "./run";
import type { Part, Store } from "./store";
import { Timeline } from "./timeline";
import { Toolbar } from "./toolbar";

export class Viewer {
  private parts: Part[] = [];
  private graph: GraphView | null = null;
  private panels: Part | null = null;
  private run: Run | null = null;
  private usesThePointer = false;
  private readonly resizing: ResizeObserver;

  constructor(
    private readonly root: HTMLElement,
    private readonly store: Store,
  ) {
    setAttributes(root, {
      tabindex: 0,
      role: "group",
      "aria-label": `Workbench: ${store.run.scene.title}`,
      onkeydown: (event: KeyboardEvent) => this.onKey(event),
      onclick: (event: MouseEvent) => this.takeBackTheKeys(event),
      onchange: (event: Event) => this.takeBackTheKeys(event),
      onpointerdown: () => {
        this.usesThePointer = true;
      },
    });
    const [finding] = store.run.findings;
    store.lit = finding && finding.severity !== "info" && finding.step <= store.run.cursor ? finding : null;
    if (store.lit?.element && store.selection === store.run.scene.nodes[finding.node]?.name) store.pickBlamed(finding);
    if (store.picked || store.run.last < 0) store.tab = store.ownTab ?? "Node";
    store.onDraw = () => this.draw();
    // The first call comes when the page gives the viewer a size, which may be well after it was made.
    this.resizing = new ResizeObserver(() => store.update());
    this.resizing.observe(root);
    store.update();
  }

  dispose(): void {
    this.store.pause();
    this.resizing.disconnect();
  }

  private draw(): void {
    const { root, store } = this;
    if (!root.clientWidth) return;
    const hadFocus = root.contains(document.activeElement);
    if (this.run !== store.run) this.build();
    setAttributes(root, {
      "data-phase": store.frame.phase,
      "data-inside": store.frame.title,
      "data-cursor": !store.run.isPaging && store.frame.cursor,
      "data-playing": store.playing,
    });
    // The panels would give the next step away, and until the steps are here they would have nothing true to say.
    const hasPanels = !store.predicting && !store.run.isPaging;
    setAttributes(root, { "data-predicting": store.predicting, "data-paging": store.run.isPaging });
    for (const part of this.parts) if (hasPanels || part !== this.panels) part.draw();
    // A button that is drawn anew takes the focus with it, and the next key would go to the notebook.
    if (hadFocus && !root.contains(document.activeElement)) root.focus({ preventScroll: true });
    setAttributes(root, { "data-workbench-ready": "true" });
  }

  private build(): void {
    const { store } = this;
    this.run = store.run;
    const [predict, banner, panels, timeline] = [
      new Predict(store),
      new Banner(store),
      new Panels(store),
      new Timeline(store),
    ];
    const toolbar = new Toolbar(store, () => this.toggleFullScreen());
    this.graph = new GraphView(store, predict, this.graph?.camera);
    this.panels = panels;
    this.parts = [banner, panels, toolbar, predict, timeline, this.graph];
    const middle = html("div", { class: "wb-middle" }, this.graph.element, panels.element);
    fill(this.root, toolbar.element, predict.element, banner.element, middle, timeline.element);
  }

  private toggleFullScreen(): void {
    const changed =
      document.fullscreenElement === this.root ? document.exitFullscreen() : this.root.requestFullscreen();
    changed.catch(() => this.store.update({ notice: "This page is not allowed to take the whole screen." }));
  }

  /** A control that was clicked would keep Space and the arrows. One that was reached with Tab still does. */
  private takeBackTheKeys({ type, target }: Event): void {
    const controls = type === "change" ? "select" : "button, summary, [type=checkbox]";
    const focused = document.activeElement;
    if (this.usesThePointer && focused?.matches(controls) && (type === "click" || focused === target))
      this.root.focus({ preventScroll: true });
  }

  private onKey(event: KeyboardEvent): void {
    const { store, graph } = this;
    if (event.ctrlKey || event.metaKey || event.altKey || (event.key === "Enter" && event.shiftKey)) return;
    const target = event.target as HTMLElement;
    this.usesThePointer = false;
    if (event.key === "Escape" && target.matches("input")) this.root.focus({ preventScroll: true });
    const actions: Record<string, (() => void) | undefined> = {
      ArrowRight: () => store.step("over"),
      ArrowLeft: () => store.step("back"),
      i: () => store.step("into"),
      o: () => store.step("out"),
      u: () => store.status && store.command("undo", {}),
      r: () => store.status && store.command("redo", {}),
      ArrowDown: () => graph?.selectNeighbour(1),
      ArrowUp: () => graph?.selectNeighbour(-1),
      Home: () => store.seekStart(),
      End: () => store.seekEnd(),
      " ": target.matches("button, summary, input") ? undefined : () => store.togglePlay(),
      c: () => store.resume(),
      p: () => store.run.last >= 0 && !store.ownTab && store.predict(!store.predicting),
      F: () => this.toggleFullScreen(),
      b: () => store.picked && store.toggleBreakpoint(store.picked.run, store.picked.name),
      f: () => graph?.fit(),
      "+": () => graph?.zoom(1),
      "-": () => graph?.zoom(-1),
      "]": () => graph?.unfold(1),
      "[": () => graph?.unfold(-1),
      "/": () => graph?.options.search.focus(),
      Escape: () => {
        store.update({ lit: null, sought: "" });
        store.select(null);
      },
    };
    event.stopPropagation();
    const isTyping = target.matches("input:not([type=checkbox]), select");
    const action = isTyping ? undefined : actions[event.key];
    if (action) {
      event.preventDefault();
      action();
      store.drawNow();
    }
  }
}
