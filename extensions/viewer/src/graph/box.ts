// One node, open or closed, or a closed group, input or output on screen.
import { fill, setAttributes, setText, svg } from "../dom";
import { clamp } from "../format";
import { ICONS } from "../icons";
import { tinyText } from "../numbers";
import { type Overlay, paintedNodes } from "../overlay";
import { BRANCHES } from "../run";
import type { Box, Frame } from "../scene";
import type { Store } from "../store";
import { BODY_HEADER } from "./arrangement";
import type { Focus } from "./focus";
import { IterationControl } from "./frame";
import { grown } from "./geometry";
import type { Label, Size } from "./labels";
import { textWidth } from "./lettering";
import type { Projection } from "./projection";

const NOTE_HEIGHT = 14;
const BESIDE = 8;
const LONGEST_NAME_IN_A_NOTE = 12;

/** Its label is the note beside it. */
export class BoxView implements Label {
  readonly element: SVGGElement;
  /** What no label may cover. */
  readonly solid: Frame;
  private readonly lines: SVGTextElement[];
  private readonly box: Box;
  private readonly mark = svg("path", { class: "wb-state" });
  private readonly note: SVGTextElement;
  private readonly iteration?: IterationControl;
  private readonly head?: SVGGElement;
  private readonly pencil = svg("g", { class: "wb-pencil" });
  private readonly progress: SVGRectElement | false;

  constructor(
    private readonly store: Store,
    private readonly projection: Projection,
    private readonly index: number,
  ) {
    this.box = projection.drawing.boxes[index];
    const { kind, name, key, title, lines, family, frame, inside } = this.box;
    const [x, y, width, height] = frame;
    const isGroup = kind === "group";
    const isPill = kind !== "node" && !isGroup;
    const [opens, isOpen] = [key !== undefined, kind === "node" && inside !== undefined];
    if (isOpen) this.iteration = new IterationControl(store, this.box);
    const rx = isPill ? height / 2 : 6;
    setAttributes(this.mark, { transform: `translate(${width - 22} 6)` });
    setAttributes(this.pencil, { transform: `translate(${width - 8} ${(isOpen ? BODY_HEADER : height) - 10})` });
    this.note = svg("text", { class: "wb-note" });
    const behind = opens && !isOpen ? 3 : 0;
    this.solid = grown([x, y, width + behind, isOpen ? BODY_HEADER : height + behind], 0.5);
    this.lines = (isOpen ? [] : lines).map((line, row) =>
      svg("text", { class: row ? "wb-weight" : "wb-name", x: 11, y: 34 + 14 * row }, line),
    );
    this.progress = isGroup && svg("rect", { class: "wb-group-progress", x: 11, y: height - 9, height: 3, rx: 1.5 });
    const head = [
      isOpen && svg("rect", { class: "wb-body wb-head-of-body", width, height: BODY_HEADER, rx }),
      opens && svg("path", { class: "wb-chevron", d: isOpen ? ICONS.open : ICONS.step, transform: "translate(6 6)" }),
      svg(
        "text",
        { class: "wb-title", x: isPill ? width / 2 : opens ? 23 : 11, y: 18.5 },
        title,
        isOpen && svg("tspan", { class: "wb-name", dx: 8 }, lines[0]),
      ),
      this.iteration?.element,
      isOpen &&
        svg("rect", {
          class: "wb-close",
          x: 6,
          width: 16,
          height: BODY_HEADER,
          role: "button",
          "aria-label": `Close ${name}`,
        }),
      !isPill && this.mark,
      kind === "node" &&
        store.status &&
        svg(
          "rect",
          { class: "wb-fire", x: width - 25, y: 3, width: 22, height: 22, rx: 4 },
          svg("title", {}, "Fire it now"),
        ),
      this.note,
      kind === "node" &&
        store.status &&
        svg("circle", { class: "wb-dot", cx: -1, cy: 14, r: 6, role: "button", "aria-label": `Breakpoint at ${name}` }),
      this.pencil,
    ];
    if (isOpen) this.head = svg("g", {}, ...head);
    this.element = svg(
      "g",
      {
        class: isPill ? "wb-box wb-pill" : isOpen ? "wb-box wb-open" : "wb-box",
        transform: `translate(${x} ${y})`,
        [`data-${kind}`]: isGroup ? key : name,
        "data-box": index,
        "data-family": !isPill && family,
      },
      svg("title", {}, isGroup ? `${key}: click to open` : isPill ? `${kind} ${name}` : name),
      svg("rect", { class: "wb-halo", x: -4, y: -4, width: width + 8, height: height + 8, rx: rx + 4 }),
      opens && !isOpen && svg("rect", { class: "wb-body wb-behind", x: 3, y: 3, width, height, rx }),
      svg("rect", { class: "wb-body", width, height, rx }),
      ...this.lines,
      this.progress,
      ...(this.head ? [this.head] : head),
    );
  }

  /** The head of an open body stays on screen for as long as the body is, below those of the bodies around it. */
  pin(top: number): void {
    const { frame, run } = this.box;
    const down = clamp(top + BODY_HEADER * run.path.length - frame[1], 0, frame[3] - BODY_HEADER);
    if (this.head) setAttributes(this.head, { transform: `translate(0 ${down})` });
  }

  draw(focus: Focus, overlay: Overlay | null): void {
    const { index, projection, box } = this;
    const [{ run }, { playing, predicting }] = [box, this.store];
    const marked = this.store.marked?.run === run ? this.store.marked.nodes : null;
    const { state, done } = focus.progressOf(index);
    const current = focus.running.has(index);
    const isRunning = focus.entered === index || (current && playing && state !== "failed");
    const shown = isRunning ? "running" : state === "blocked" || (predicting && state === "ready") ? "waiting" : state;
    const backward = projection.playsBackward(index) || Boolean(run.scene.nodes[box.members[0]]?.backward);
    const hasNodes = box.members.length > 0;
    const offPath =
      marked !== null &&
      hasNodes &&
      ![...box.members, ...projection.backwardNodes[index]].some((node) => marked.has(node));
    const isBlamed = focus.severities.get(index) === "error";
    const paint = hasNodes ? overlay?.paint(paintedNodes(box)) : null;
    setAttributes(this.element, {
      "data-state": hasNodes && (run.isPaging ? "unknown" : shown),
      "data-backward": backward,
      "data-current": current,
      "data-selected": focus.selected === index,
      "data-edited": focus.edited.has(index),
      "data-unrun": !run.hasRun,
      "data-fires":
        !predicting && run === this.store.frame && box.kind === "node" && projection.readyNodeOf(index) >= 0,
      "data-lit": focus.litBoxes.has(index),
      "data-dimmed": offPath || (done === 0 && (state === "blocked" || focus.dimmed.has(index))),
      "data-breakpoint": focus.breakpoints.has(index),
      "data-finding": focus.severities.get(index),
      "data-painted": hasNodes && overlay && (paint ? "yes" : "no"),
      style: paint && `--paint: ${paint.colour}`,
    });
    setAttributes(this.mark, {
      d: run.cursor < 0 || run.isPaging ? "" : ICONS[shown === "done" && isBlamed ? "blamed" : shown],
    });
    if (this.progress) setAttributes(this.progress, { width: done * (box.frame[2] - 22) });
    const fired = box.kind === "node" ? run.now.fired[box.members[0]] : 0;
    const firings = fired > 1 || (fired && run.now.state[box.members[0]] !== "done") ? `×${fired}` : "";
    const ran = box.key && box.kind === "node" && !box.inside ? run.linkTo(box.members[0]) : undefined;
    const inside =
      ran &&
      (run.repeats(ran.node)
        ? `${ran.iteration + 1}× inside`
        : run.scene.nodes[ran.node].branches === 2 && BRANCHES[ran.branch]);
    const gradient = this.gradient();
    setText(this.note, paint?.text ?? [inside || firings, gradient].filter(Boolean).join(" "));
    setAttributes(this.note, { "data-gradient": !paint && gradient !== "" });
    this.drawWeights();
    this.iteration?.draw();
    if (focus.edited.has(index) && !this.pencil.firstChild)
      fill(
        this.pencil,
        svg("title", {}, "Set by hand"),
        svg("circle", { cx: 8, cy: 8, r: 8.5 }),
        svg("path", { d: ICONS.edited }),
      );
  }

  size(): Size | null {
    const text = this.note.textContent;
    return text ? [textWidth(text, 10.5, this.note.hasAttribute("data-gradient")), NOTE_HEIGHT] : null;
  }

  /** Those within the drawing first, since the screen may end there. */
  places([wide, high]: Size): Frame[] {
    const [x, y, width, height] = this.box.frame;
    const beside = [y + 7, y + height - high].flatMap((top) => [
      [x + width + BESIDE, top],
      [x - BESIDE - wide, top],
    ]);
    const beyond = [y - high - 1, y + height + 4].flatMap((top) => [
      [x + width - wide, top],
      [x, top],
    ]);
    const isCut = ([left]: Frame) => Number(left < 0 || left + wide > this.projection.drawing.width);
    return [...beside, ...beyond]
      .map(([left, top]): Frame => [left, top, wide, high])
      .sort((a, b) => isCut(a) - isCut(b));
  }

  put(frame: Frame | null): void {
    const [x, y] = this.box.frame;
    setAttributes(this.note, { hidden: !frame, x: frame && frame[0] - x, y: frame && frame[1] - y + 11 });
  }

  /** Where the parts on several edges meet: the whole gradient of its tiny result. */
  private gradient(): string {
    const { run, kind, members, tensors } = this.box;
    if (run.phase !== "backward" || this.store.variant === "backward") return "";
    const results = kind === "input" ? tensors : kind === "node" ? run.scene.nodes[members[0]].outputs : [];
    const whole = results.length === 1 && run.hasParts(results[0]) && run.numbers.gradientOf(results[0]);
    if (!whole) return "";
    const { name } = run.scene.tensors[results[0]];
    return `${name.length <= LONGEST_NAME_IN_A_NOTE ? `d(${name}) =` : "grad"} ${tinyText(whole)}`;
  }

  private drawWeights(): void {
    const { run, numbered = [], lines } = this.box;
    for (const [line, tensor, name] of this.lines.length ? numbered : []) {
      const [value, gradient] = [run.numbers.of(tensor), run.numbers.gradientOf(tensor)];
      setText(this.lines[line], value ? `${name} = ${tinyText(value)}` : lines[line]);
      if (lines[line + 1] !== "") continue;
      setText(this.lines[line + 1], gradient ? `grad ${tinyText(gradient)}` : "");
      setAttributes(this.lines[line + 1], { "data-gradient": true });
    }
  }
}
