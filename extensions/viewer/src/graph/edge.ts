// One tensor on its way to one reader: its line, its shape, its counter, and the token that travels along it.
import { prefersStillness, setAttributes, setText, svg } from "../dom";
import { formatNumber, formatPair } from "../format";
import type { Edge } from "../scene";
import type { Store } from "../store";
import { pairs } from "./arrangement";
import type { Focus } from "./focus";
import type { Projection, Returning } from "./projection";

const METER_WIDTH = 46;

export class EdgeView {
  readonly element: SVGGElement;
  private readonly edge: Edge;
  private readonly returning: Returning;
  /** Whether it goes on into a group, and so has no arrow: forward, and backward. */
  private readonly passesOn: boolean[];
  private readonly path: string;
  private readonly arrow = svg("path", { class: "wb-arrow", d: "M0 0l-7 -3.5v7z" });
  private readonly shape = svg("text", { class: "wb-shape", y: -4 });
  private readonly counter = svg("text", { class: "wb-counter", y: 8 });
  private readonly meter = svg("rect", { class: "wb-meter", y: 11, width: METER_WIDTH, height: 2 });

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
      ["frame", "entry", "exit"].includes(projection.drawing.boxes[box].kind),
    );
    this.path = `M${points.slice(0, 2)}C${points.slice(2)}`;
    this.element = svg(
      "g",
      { class: "wb-edge", "data-tensor": tensors[tensor].name, "data-long": long },
      svg("title", {}, tensors[tensor].name),
      svg("path", { class: "wb-line", d: this.path }),
      this.arrow,
      label && svg("g", { transform: `translate(${label[0]} ${label[1]})` }, this.shape, this.counter, this.meter),
    );
  }

  draw(focus: Focus): void {
    const { run } = this.edge;
    const { tensor, target, points } = this.edge;
    const primal = run.scene.tensors[tensor].primal;
    const { gradients, several } = this.returning;
    const reversed = run.phase === "backward" && gradients.length > 0;
    const carried = reversed ? (gradients.findLast((part) => run.now.norm[part] !== null) ?? gradients[0]) : tensor;
    const sum = reversed ? run.now.normOfSum[carried] : null;
    const norm = reversed && several ? null : (sum ?? run.now.norm[carried]);
    const part = reversed && sum === null && run.scene.tensors[carried].sharesEdge ? "part " : "";
    const ports = reversed ? run.readersOf[carried] : this.edge.ports;
    const port =
      ports.find((other) => run.now.stuck[other]) ?? ports.find((other) => !run.isSpent(other)) ?? ports[0] ?? -1;
    const hasCounters = run.cursor >= 0 && !run.scene.placement;
    const [text, filled] = hasCounters ? this.count(carried, port) : ["", 0];
    setText(this.shape, norm === null ? run.now.label[primal ?? tensor] : `${part}|g| ${formatNumber(norm)}`);
    setText(this.counter, text);
    setAttributes(this.meter, { style: `transform: scaleX(${filled})` });
    setAttributes(this.arrow, { transform: arrowhead(points, reversed), hidden: this.passesOn[Number(reversed)] });
    const readers = this.edge.ports.map((other) => run.scene.ports[other][0]);
    setAttributes(this.element, {
      "data-unrun": !run.hasRun,
      "data-backward": reversed || primal !== undefined,
      "data-carried": hasCounters ? run.now.produced[carried][1] > 0 : Boolean(run.now.label[tensor]),
      "data-touched": focus.touched.has(carried),
      "data-norm": norm !== null && (Number.isFinite(Number(norm)) ? "finite" : "nonfinite"),
      "data-starved": run.now.stuck[port] ?? false,
      "data-lit": focus.litTensors.has(tensor) && (!readers.length || readers.some((node) => focus.litNodes.has(node))),
      "data-dimmed": focus.dimmed.has(target) || (run.now.state[readers[0]] === "blocked" && !run.now.stuck[port]),
    });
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

  /** The counter in words, and how much of what is required has been produced. */
  private count(tensor: number, port: number): [string, number] {
    const { run } = this.edge;
    const [elements, tokens] = run.now.produced[tensor];
    if (port < 0) return [`P ${elements}`, Math.min(tokens, 1)];
    const { consumed, required, satisfied } = run.counter(port);
    if (run.isSpent(port)) return [`C ${consumed[0]} of P ${elements}`, 1];
    if (satisfied && run.now.stuck[port]) return [`C ${consumed[0]} of P ${elements}: unread`, consumed[0] / elements];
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
