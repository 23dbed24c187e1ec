// One node, input or output on screen.
import { setAttributes, setText, svg } from "../dom";
import { ICONS } from "../icons";
import type { Box } from "../scene";
import type { Store } from "../store";
import type { Focus } from "./focus";
import type { Projection } from "./projection";

export class BoxView {
  readonly element: SVGGElement;
  private readonly box: Box;
  private readonly mark = svg("path", { class: "wb-state" });
  private readonly firings: SVGTextElement;

  constructor(
    private readonly store: Store,
    private readonly projection: Projection,
    private readonly index: number,
  ) {
    this.box = projection.drawing.boxes[index];
    const { kind, name, title, lines, family, frame } = this.box;
    const [x, y, width, height] = frame;
    const isNode = kind === "node";
    const rx = isNode ? 6 : height / 2;
    setAttributes(this.mark, { transform: `translate(${width - 22} 6)` });
    this.firings = svg("text", { class: "wb-firings", x: width + 5, y: 18 });
    this.element = svg(
      "g",
      {
        class: isNode ? "wb-box" : "wb-box wb-pill",
        transform: `translate(${x} ${y})`,
        [isNode ? "data-node" : `data-${kind}`]: name,
        "data-box": index,
        "data-family": isNode && family,
      },
      svg("title", {}, isNode ? name : `${kind} ${name}`),
      svg("rect", { class: "wb-halo", x: -4, y: -4, width: width + 8, height: height + 8, rx: rx + 4 }),
      svg("rect", { class: "wb-body", width, height, rx }),
      svg("text", { class: "wb-title", x: isNode ? 11 : width / 2, y: 18.5 }, title),
      ...lines.map((line, row) => svg("text", { class: row ? "wb-weight" : "wb-name", x: 11, y: 34 + 14 * row }, line)),
      isNode && this.mark,
      this.firings,
      isNode &&
        store.status &&
        svg("circle", { class: "wb-dot", cx: -1, cy: 14, r: 6, role: "button", "aria-label": `Breakpoint at ${name}` }),
    );
  }

  draw(focus: Focus): void {
    const { index, projection, box } = this;
    const { run, playing, marked } = this.store;
    const state = projection.stateOf(index);
    const current = focus.current === index;
    const shown = current && playing && state !== "failed" ? "running" : state === "blocked" ? "waiting" : state;
    const backward = projection.playsBackward(index) || Boolean(run.scene.nodes[box.members[0]]?.backward);
    const offPath =
      marked !== null &&
      box.kind === "node" &&
      ![...box.members, ...projection.backwardNodes[index]].some((node) => marked.has(node));
    setAttributes(this.element, {
      "data-state": box.kind === "node" && shown,
      "data-backward": backward,
      "data-current": current,
      "data-selected": focus.selected === index,
      "data-lit": focus.litBoxes.has(index),
      "data-dimmed": offPath || state === "blocked" || focus.dimmed.has(index),
      "data-breakpoint": focus.breakpoints.has(index),
      "data-finding": focus.severities.get(index),
    });
    setAttributes(this.mark, { d: run.cursor < 0 ? "" : ICONS[shown] });
    const fired = run.now.fired[box.members[0]] ?? 0;
    setText(this.firings, fired > 1 || (fired && run.now.state[box.members[0]] !== "done") ? `×${fired}` : "");
  }
}
