// One tensor on its way to one reader: its line, its shape, its counter, and the token that travels along it.
import { prefersStillness, setAttributes, setText, svg } from "../dom";
import { formatNumber } from "../format";
import type { Edge } from "../scene";
import type { Store } from "../store";
import type { Focus } from "./focus";
import type { Projection } from "./projection";

const METER_WIDTH = 46;

export class EdgeView {
  readonly element: SVGGElement;
  private readonly edge: Edge;
  private readonly path: string;
  private readonly arrow = svg("path", { class: "wb-arrow", d: "M0 0l-7 -3.5v7z" });
  private readonly shape = svg("text", { class: "wb-shape", y: -4 });
  private readonly counter = svg("text", { class: "wb-counter", y: 8 });
  private readonly meter = svg("rect", { class: "wb-meter", y: 11, height: 2 });

  constructor(
    private readonly store: Store,
    private readonly projection: Projection,
    private readonly index: number,
  ) {
    this.edge = projection.drawing.edges[index];
    const { points, label, tensor, long, source, target } = this.edge;
    const { tensors, nodes } = store.run.scene;
    const [from, to] = [source, target].map((box) => nodes[projection.drawing.boxes[box].members[0]]?.backward);
    this.path = `M${points.slice(0, 2)}C${points.slice(2)}`;
    this.element = svg(
      "g",
      { class: "wb-edge", "data-tensor": tensors[tensor].name, "data-long": long || Boolean(to && !from) },
      svg("title", {}, tensors[tensor].name),
      svg("path", { class: "wb-line", d: this.path }),
      this.arrow,
      label && svg("g", { transform: `translate(${label[0]} ${label[1]})` }, this.shape, this.counter, this.meter),
    );
  }

  draw(focus: Focus): void {
    const { run } = this.store;
    const { tensor, source, target, points } = this.edge;
    const primal = run.scene.tensors[tensor].primal;
    const gradients = run.phase === "backward" ? this.projection.gradients[this.index] : [];
    const reversed = gradients.length > 0;
    const norm = run.latestNorm(reversed ? gradients : [tensor]);
    const carried = reversed ? (gradients.findLast((part) => run.now.norm[part] !== null) ?? gradients[0]) : tensor;
    const port = reversed ? (run.readersOf[carried][0] ?? -1) : this.edge.port;
    const [text, filled] = run.cursor < 0 ? ["", 0] : this.count(carried, port);
    setText(this.shape, norm === null ? run.now.label[primal ?? tensor] : `|g| ${formatNumber(norm)}`);
    setText(this.counter, text);
    this.meter.style.width = `${filled * METER_WIDTH}px`;
    setAttributes(this.arrow, { transform: arrowhead(points, reversed) });
    setAttributes(this.element, {
      "data-backward": reversed || primal !== undefined,
      "data-carried": run.cursor < 0 ? Boolean(run.now.label[tensor]) : run.now.produced[carried][1] > 0,
      "data-touched": focus.touched.has(carried),
      "data-norm": norm !== null && (Number.isFinite(norm) ? "finite" : "nonfinite"),
      "data-starved": run.now.stuck[port] ?? false,
      "data-lit": focus.litTensors.has(tensor) && focus.litBoxes.has(source) && focus.litBoxes.has(target),
      "data-dimmed": focus.dimmed.has(target) || this.projection.stateOf(target) === "blocked",
    });
  }

  /** Sends a token along, if this step delivered what the edge carries. */
  animate(focus: Focus): void {
    const { run, stepMilliseconds } = this.store;
    const returning = this.projection.gradients[this.index].some((gradient) => focus.touched.has(gradient));
    if (prefersStillness() || !(returning || focus.touched.has(this.edge.tensor))) return;
    const token = svg("circle", { class: "wb-token", r: 4.5, style: `offset-path: path("${this.path}")` });
    this.element.append(token);
    const direction = returning || run.step.up ? "reverse" : "normal";
    const timing = { duration: Math.min(stepMilliseconds * 0.7, 900), easing: "ease-in-out", direction } as const;
    token.animate({ offsetDistance: ["0%", "100%"] }, timing).onfinish = () => token.remove();
  }

  /** The counter in words, and how much of what is required has been produced. */
  private count(tensor: number, port: number): [string, number] {
    const { run } = this.store;
    const [elements, tokens] = run.now.produced[tensor];
    if (port < 0) return [`P ${elements}`, Math.min(tokens, 1)];
    const { consumed, required, satisfied } = run.counter(port);
    if (run.isSpent(port)) return [`C ${consumed[0]} of P ${elements}`, 1];
    const text = `C ${consumed[0]} + R ${required[0]} ${satisfied ? "≤" : ">"} P ${elements}`;
    return [text, satisfied ? 1 : elements / (consumed[0] + required[0] || 1)];
  }
}

function arrowhead(points: number[], reversed: boolean): string {
  const along = Array.from({ length: points.length / 2 }, (_, index) => points.slice(2 * index, 2 * index + 2));
  const [[x, y], ...earlier] = reversed ? along : along.toReversed();
  const [fromX, fromY] = earlier.find(([otherX, otherY]) => Math.hypot(otherX - x, otherY - y) > 3) ?? [x, y - 1];
  return `translate(${x} ${y}) rotate(${Math.round((Math.atan2(y - fromY, x - fromX) * 180) / Math.PI)})`;
}
