// An open group, body or branch, and the dots by which tensors enter and leave a group.
import { button, html, setAttributes, setText, svg } from "../dom";
import { ICONS, icon } from "../icons";
import type { Box, Frame } from "../scene";
import type { Store } from "../store";
import { FRAME_HEADER } from "./arrangement";
import { textWidth } from "./lettering";

const CONTROL_WIDTH = 205;

export class FrameView {
  readonly element: SVGGElement;
  /** Its title, which no label may cover. */
  readonly solid?: Frame;

  constructor({ kind, name, key, title, ran, rows, frame: [x, y, width, height] }: Box, index: number) {
    const place = { transform: `translate(${x} ${y})` };
    const outline = svg("rect", { class: "wb-outline", width, height, rx: 9 });
    if (!rows && title) this.solid = [x, y + 3, textWidth(title, 12, true) + 25, FRAME_HEADER - 1];
    if (rows) {
      // A section shows only while its layout is on the way.
      const isAwaited = kind === "section" && svg("title", {}, `Fetching ${title}`);
      this.element = svg("g", { ...place, class: "wb-section" }, isAwaited, isAwaited && outline);
    } else if (kind === "branch") {
      const label = svg("g", { class: "wb-header" }, svg("text", { x: 10, y: 17.5 }, title));
      this.element = svg("g", { ...place, class: "wb-branch", "data-branch": name, "data-ran": ran }, outline, label);
    } else if (kind === "frame") {
      const header = svg(
        "g",
        { class: "wb-header", "data-box": index },
        svg("title", {}, `${key}: click to close`),
        svg("rect", { width, height: FRAME_HEADER + 6, rx: 9 }),
        svg("path", { class: "wb-chevron", d: ICONS.open, transform: "translate(5 5)" }),
        svg("text", { x: 23, y: 17.5 }, title),
      );
      this.element = svg("g", { ...place, class: "wb-frame", "data-frame": key }, outline, header);
    } else {
      const dot = svg("circle", { class: "wb-gate", cx: width / 2, cy: height / 2, r: 3 });
      this.element = svg("g", place, svg("title", {}, name), dot);
    }
  }

  draw(): void {}
}

/** In the head of an open body: which of its runs is drawn. */
export class IterationControl {
  readonly element: SVGForeignObjectElement;
  private readonly field: HTMLInputElement;
  private readonly range = html("span", { class: "wb-muted" });
  private readonly control: HTMLElement;
  private readonly note = html("span", { class: "wb-muted" });
  private iteration = 0;

  constructor(
    private readonly store: Store,
    private readonly box: Box,
  ) {
    const choose = (iteration: number) => {
      this.field.value = String(this.iteration); // It heads the numbers that are drawn, until others come.
      this.element.closest<HTMLElement>(".wb")?.focus({ preventScroll: true });
      if (Number.isInteger(iteration)) store.chooseIteration(box.run, box.members[0], iteration);
    };
    const onchange = () => choose(this.field.valueAsNumber);
    this.field = html("input", { type: "number", "aria-label": `Iteration of ${box.name}`, onchange });
    this.control = html(
      "span",
      {},
      "iteration",
      button(`Earlier iteration of ${box.name}`, () => choose(this.iteration - 1), icon("back")),
      this.field,
      button(`Later iteration of ${box.name}`, () => choose(this.iteration + 1), icon("step")),
      this.range,
    );
    const place = { x: box.frame[2] - CONTROL_WIDTH - 28, y: 3, width: CONTROL_WIDTH, height: 24 };
    this.element = svg("foreignObject", place, html("div", { class: "wb-iteration" }, this.control, this.note));
  }

  draw(): void {
    const { store, box } = this;
    const link = store.bodies.shown.get(box.key as string)?.find((run) => run.hasRun)?.link;
    const count = store.iterationsOf(box.run, box.members[0]);
    setAttributes(this.control, { hidden: !link || !box.run.repeats(box.members[0]) });
    setText(this.note, link ? "" : box.run.now.state[box.members[0]] === "done" ? "never ran" : "has not run");
    setText(this.range, count === null ? "" : `of 0–${count - 1}`);
    this.iteration = link?.iteration ?? 0;
    if (document.activeElement !== this.field) this.field.value = String(this.iteration);
  }
}
