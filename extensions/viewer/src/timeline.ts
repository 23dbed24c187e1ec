// A bar per phase, to scrub through, with marks for findings and breakpoints.
import { visibleFindings } from "./banner";
import { fill, html, onDrag, setAttributes } from "./dom";
import { clamp } from "./format";
import type { Phase } from "./scene";
import type { Part, Store } from "./store";

const MOST_MARKS = 50;

export class Timeline implements Part {
  readonly element = html("div", { class: "wb-timeline", role: "slider", "aria-label": "Step" });
  private readonly tracks = new Map<Phase, HTMLElement>();

  constructor(private readonly store: Store) {
    onDrag(this.element, (event) => this.scrub(event.clientX));
  }

  draw(): void {
    const { frame: run } = this.store;
    if (run.isPaging) {
      const share = Math.round((100 * run.steps.length) / (run.last - run.scene.first + 1));
      this.tracks.clear();
      fill(this.element, html("div", { class: "wb-track" }, html("span", {}, `Fetching the steps: ${share}%`)));
      return;
    }
    const phases = run.spans().map(({ phase }) => phase);
    if (String(phases) !== String([...this.tracks.keys()])) {
      this.tracks.clear();
      for (const phase of phases) this.tracks.set(phase, html("div", { class: "wb-track", "data-track": phase }));
      fill(this.element, ...this.tracks.values());
    }
    setAttributes(this.element, {
      "aria-valuemin": run.start,
      "aria-valuemax": run.last,
      "aria-valuenow": run.cursor,
    });
    const findings = (run.outer ? [] : visibleFindings(this.store)).slice(0, MOST_MARKS);
    for (const { phase, from, to } of run.spans()) {
      const track = this.tracks.get(phase) as HTMLElement;
      const length = to - from + 1;
      const share = (step: number) => `${clamp((step - from + 1) / Math.max(length, 1), 0, 1) * 100}%`;
      const mark = (step: number, className: string, title: string) =>
        step >= from &&
        step <= to &&
        html("i", { class: `wb-mark ${className}`, style: `left: ${share(step)}`, title });
      const breakpoints = this.store.breakpointsIn(run).map(({ node, text, phase: where }) => {
        const index = run.nodeNamed.get(node ?? "") ?? -1;
        const target = where === "backward" ? (run.backwardOf[index]?.[0] ?? index) : index;
        // Until the node has fired, its place in the file stands in for its step.
        const fired = run.steps.findIndex((step) => step.node === target);
        return index >= 0 && mark(fired < 0 ? target : fired + run.scene.first - 1, "wb-breakpoint-mark", text);
      });
      const stalled = phase !== "dims" && run.now.progress[Number(phase === "backward")] === "stalled";
      track.style.flexGrow = String(
        phase === "dims" ? Math.min(length, Math.max(run.last, 4)) / 5 : Math.max(length, 1),
      );
      setAttributes(track, { "data-stalled": stalled });
      fill(
        track,
        html("div", { class: "wb-progress", style: `width: ${share(run.cursor)}` }),
        html("span", {}, stalled ? `${phase}: stalled` : [run.nameOf(phase), run.title].filter(Boolean).join(", in ")),
        ...findings.map((finding) => mark(finding.step, `wb-${finding.severity}-mark`, finding.message)),
        ...breakpoints,
        mark(run.cursor, "wb-handle", ""),
      );
    }
  }

  private scrub(x: number): void {
    const spans = this.store.frame
      .spans()
      .map((span) => ({ ...span, box: this.tracks.get(span.phase)?.getBoundingClientRect() as DOMRect }));
    if (!spans.length) return;
    const { from, to, box } = spans.findLast((span) => x >= span.box.left) ?? spans[0];
    const { store } = this;
    const step = clamp(from - 1 + Math.round(((x - box.left) / box.width) * (to - from + 1)), from, to);
    store.pause();
    if (step <= store.frame.cursor || !store.isHeldBack()) store.goTo(store.frame, step);
  }
}
