// One tensor on its way to one reader: its line, its value, shape and counter, and the token that travels along it.
import { prefersStillness, setAttributes, setText, svg } from "../dom";
import { formatNumber, formatPair } from "../format";
import { tinyText } from "../numbers";
import type { Edge, Frame } from "../scene";
import type { Store } from "../store";
import type { Focus } from "./focus";
import { type Point, pairs, samples } from "./geometry";
import type { Label, Size } from "./labels";
import { textWidth } from "./lettering";
import type { Projection, Returning } from "./projection";

const METER_WIDTH = 46;
const LINE = 12;
const PLAIN_HEIGHT = 26;
const BESIDE_THE_LINE = 7;
const LONGEST_DASHED = 8000; // A browser works out every dash, on screen or not.

export class EdgeView implements Label {
  readonly element: SVGGElement;
  private readonly edge: Edge;
  private readonly returning: Returning;
  /** Whether it goes on into a group, and so has no arrow: forward, and backward. */
  private readonly passesOn: boolean[];
  private readonly path: string;
  private readonly arrow = svg("path", { class: "wb-arrow", d: "M0 0l-7 -3.5v7z" });
  // The texts stand on the bottom of the label, so that the room for a value is above them.
  private readonly value = svg("text", { class: "wb-value", y: -5 - 2 * LINE });
  private readonly shape = svg("text", { class: "wb-shape", y: -5 - LINE });
  private readonly counter = svg("text", { class: "wb-counter", y: -5 });
  private readonly meter = svg("rect", { class: "wb-meter", y: -2, width: METER_WIDTH, height: 2 });
  private readonly label = svg("g", { class: "wb-label" }, this.value, this.shape, this.counter, this.meter);
  private extent: Size | null = null;

  constructor(
    private readonly store: Store,
    projection: Projection,
    index: number,
  ) {
    this.edge = projection.drawing.edges[index];
    const { points, label, tensor, long, source, target } = this.edge;
    const { tensors } = this.edge.run.scene;
    this.returning = projection.returning(this.edge);
    this.passesOn = [target, source].map((box) =>
      ["frame", "section", "entry", "exit"].includes(projection.drawing.boxes[box].kind),
    );
    const extent = Math.max(...points.map((at, index) => Math.abs(at - points[index % 2])));
    this.path = `M${points.slice(0, 2)}C${points.slice(2)}`;
    this.element = svg(
      "g",
      { class: "wb-edge", "data-tensor": tensors[tensor].name, "data-long": long && extent < LONGEST_DASHED },
      svg("title", {}, tensors[tensor].name),
      svg("path", { class: "wb-line", d: this.path }),
      this.arrow,
      label && this.label,
    );
  }

  draw(focus: Focus): void {
    const { run, tensor, target, points, label } = this.edge;
    const { primal, shape: plainShape } = run.scene.tensors[tensor];
    const { gradients, several } = this.returning;
    const reversed = run.phase === "backward" && gradients.length > 0;
    const carried = reversed ? this.latestOf(gradients) : tensor;
    const sum = reversed ? run.now.normOfSum[carried] : null;
    const norm = reversed && several ? null : (sum ?? run.now.norm[carried]);
    const ports = reversed ? run.readersOf[carried] : this.edge.ports;
    const port =
      ports.find((other) => run.now.stuck[other]) ?? ports.find((other) => !run.isSpent(other)) ?? ports[0] ?? -1;
    const hasCounters = run.cursor >= 0 && !run.scene.placement && !run.isPaging;
    const [counter, filled] = hasCounters ? this.count(carried, port) : ["", 0];
    const hasRoom = label !== null && label[3] >= PLAIN_HEIGHT + LINE;
    const isOfAnIteration =
      reversed && run.scene.tensors[tensor].stream && run.scene.tensors[carried].primal === tensor;
    const hasValue = hasRoom && primal === undefined && hasCounters;
    const tiny =
      hasValue && (isOfAnIteration && norm !== null ? run.numbers.primalOf(carried) : run.numbers.of(tensor));
    const value = tiny ? (run.scene.tensors[tensor].stream ? `iter. ${tiny.iteration}: ` : "") + tinyText(tiny) : "";
    const shape = run.isPaging ? plainShape : run.now.label[primal ?? tensor];
    // Among values, the 2 of a vector's shape would read as another value.
    const named = hasRoom && /^\d+$/.test(shape) ? `shape ${shape}` : shape;
    const second = norm === null ? named : this.gradientText(carried, sum !== null, norm, hasRoom);
    const isStarved = run.now.stuck[port] ?? false;
    setText(this.value, value);
    setText(this.shape, second);
    setText(this.counter, counter);
    const widths = [
      textWidth(value, 11, true),
      textWidth(second, 10, norm !== null),
      textWidth(counter, 9.5, isStarved),
    ];
    const width = Math.max(...widths, filled ? METER_WIDTH : 0);
    this.extent = label && width ? [width, PLAIN_HEIGHT + (hasRoom ? LINE : 0)] : null;
    setAttributes(this.meter, { style: `transform: scaleX(${filled})` });
    setAttributes(this.arrow, { transform: arrowhead(points, reversed), hidden: this.passesOn[Number(reversed)] });
    const readers = this.edge.ports.map((other) => run.scene.ports[other][0]);
    setAttributes(this.element, {
      "data-unrun": !run.hasRun,
      "data-backward": reversed || primal !== undefined,
      "data-carried": hasCounters ? run.now.produced[carried][1] > 0 : Boolean(shape),
      "data-touched": focus.touched.has(carried),
      "data-norm": norm !== null && (Number.isFinite(Number(norm)) ? "finite" : "nonfinite"),
      "data-starved": isStarved,
      "data-lit": focus.litTensors.has(tensor) && (!readers.length || readers.some((node) => focus.litNodes.has(node))),
      "data-dimmed": focus.dimmed.has(target) || (run.now.state[readers[0]] === "blocked" && !isStarved),
    });
  }

  size(): Size | null {
    return this.extent;
  }

  /** Where the layout left room, and then on either side of the line, nearest to that first. */
  *places([width, height]: Size): Iterable<Frame> {
    const [x, y] = this.edge.label as number[];
    yield [x, y - height / 2, width, height];
    const line = pairs(this.edge.points);
    const [start, end] = [line[0], line[line.length - 1]];
    const snug = height / 2 + 3; // From a box, the nearest that the label's middle can be.
    const along: Point[] = [...samples(line), [start[0], start[1] + snug], [end[0], end[1] - snug]];
    for (const [atX, atY] of along.sort((a, b) => Math.abs(a[1] - y) - Math.abs(b[1] - y))) {
      yield [atX + BESIDE_THE_LINE, atY - height / 2, width, height];
      yield [atX - BESIDE_THE_LINE - width, atY - height / 2, width, height];
    }
  }

  put(frame: Frame | null): void {
    setAttributes(this.label, { hidden: !frame, transform: frame && `translate(${frame[0]} ${frame[1] + frame[3]})` });
  }

  /** Sends a token along, if this step delivered what the edge carries. */
  animate(focus: Focus): void {
    const [{ run }, { stepMilliseconds }] = [this.edge, this.store];
    const returning = this.returning.gradients.some((gradient) => focus.touched.has(gradient));
    if (prefersStillness() || !(returning || focus.touched.has(this.edge.tensor))) return;
    const token = svg("circle", { class: "wb-token", r: 4.5, style: `offset-path: path("${this.path}")` });
    this.element.append(token);
    const direction = returning || run.step.up ? "reverse" : "normal";
    const timing = { duration: Math.min(stepMilliseconds * 0.7, 900), easing: "ease-in-out", direction } as const;
    token.animate({ offsetDistance: ["0%", "100%"] }, timing).onfinish = () => token.remove();
  }

  private latestOf(gradients: number[]): number {
    return gradients.findLast((part) => this.edge.run.now.norm[part] !== null) ?? gradients[0];
  }

  /** What the reader hands back: all its elements if they are few, or else their norm. */
  private gradientText(carried: number, isSummed: boolean, norm: number | string, hasRoom: boolean): string {
    const { numbers, scene } = this.edge.run;
    const { iteration, sharesEdge, whole } = scene.tensors[carried];
    const parts = this.returning.gradients.filter((part) => scene.tensors[part].iteration === iteration);
    const tiny = hasRoom && numbers.sumOf(isSummed ? parts : [carried]);
    if (!tiny) return `${sharesEdge && !isSummed ? "part " : ""}|g| ${formatNumber(norm)}`;
    return `${whole || (isSummed && this.returning.isOnlyReader) ? "grad" : "part"} ${tinyText(tiny)}`;
  }

  /** The counter in words, and how much of what is required has been produced. */
  private count(tensor: number, port: number): [string, number] {
    const { run } = this.edge;
    const [elements, tokens] = run.now.produced[tensor];
    if (port < 0) return [`P ${elements}`, Math.min(tokens, 1)];
    const { consumed, required, satisfied } = run.counter(port);
    if (run.isSpent(port)) return [`consumed ${consumed[0]} of ${elements}`, 1];
    if (satisfied && run.now.stuck[port])
      return [`consumed ${consumed[0]} of ${elements}: unread`, consumed[0] / elements];
    // With no elements to wait for, only the tokens tell.
    const [c, r, p] = [consumed, required, run.now.produced[tensor]].map((pair) =>
      required[0] ? pair[0] : formatPair(pair),
    );
    const text = `C ${c} + R ${r} ${satisfied ? "≤" : ">"} P ${p}`;
    return [text, satisfied ? 1 : elements / (consumed[0] + required[0] || 1)];
  }
}

function arrowhead(points: number[], reversed: boolean): string {
  const along = pairs(points);
  const [[x, y], ...earlier] = reversed ? along : along.toReversed();
  const [fromX, fromY] = earlier.find(([otherX, otherY]) => Math.hypot(otherX - x, otherY - y) > 3) ?? [x, y - 1];
  return `translate(${x} ${y}) rotate(${Math.round((Math.atan2(y - fromY, x - fromX) * 180) / Math.PI)})`;
}
