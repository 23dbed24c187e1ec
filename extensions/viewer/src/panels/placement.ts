// A lane per backend, with time running down as in the graph. It fills one decision at a time.
import { type Child, fill, html, setAttributes, svg } from "../dom";
import { formatNumber, formatSeconds } from "../format";
import { backendColour } from "../overlay";
import type { Part, Store } from "../store";

export interface Placement {
  backends: string[];
  inSeconds: boolean;
  simulated: boolean;
  /** Step n shows the first n. A lane is a backend's number; -1 is none, or the host. */
  decisions: Decision[];
}

export interface Decision {
  task: string;
  node: number;
  /** Which of its node's tasks it is: in a loop, the iteration. */
  iteration: number;
  lane: number;
  offers: { lane: number; start: number | null; finish: number | null; reason: string | null; simulated: boolean }[];
  transfers: [fromLane: number, start: number, toLane: number, finish: number][];
}

const AXIS = 52;
const MARGIN = 8;
const LABEL_HEIGHT = 11;
const MOST_DRAWN_ONE_BY_ONE = 400;

export class PlacementPanel implements Part {
  private readonly key = html("p", { class: "wb-key" });
  private readonly chart = svg("svg", { class: "wb-chart", role: "img", "aria-label": "The backends over time" });
  private readonly offers = html("div", { class: "wb-offers" });
  readonly element: HTMLElement;
  private readonly placement: Placement;
  /** The time that the chart covers. */
  private readonly span: number;
  private size = [0, 0];
  private drawn = "";

  constructor(private readonly store: Store) {
    this.placement = store.run.scene.placement as Placement;
    this.span = finishOf(this.placement.decisions) || 1;
    const { backends } = this.placement;
    const heads = backends.map((name, lane) => html("b", { style: `color: ${backendColour(lane)}` }, name));
    const lanes = html("div", { class: "wb-lanes", style: `padding-left: ${AXIS}px` }, ...heads);
    this.element = html(
      "div",
      { class: "wb-column" },
      this.key,
      lanes,
      html("div", { class: "wb-plot" }, this.chart),
      this.offers,
    );
    this.chart.addEventListener("click", (event) => this.pick(event));
  }

  draw(): void {
    const { run, selection, picked } = this.store;
    const { decisions, backends, simulated } = this.placement;
    const made = decisions.slice(0, run.cursor);
    const isPicked = ({ node, iteration }: Decision) =>
      node === run.nodeNamed.get(selection ?? "") && iteration === (picked?.iteration ?? iteration);
    const current = made.findLast(isPicked) ?? made.at(-1);
    this.offers.style.height = `${Math.min(backends.length + 1, 5) * 19 + 10}px`;
    this.size = [this.chart.clientWidth, this.chart.clientHeight];
    const key = JSON.stringify([run.cursor, current?.task, this.size]);
    if (key === this.drawn) return;
    this.drawn = key;
    const done = `${made.length === decisions.length ? "Makespan" : "So far"} ${this.time(finishOf(made))}`;
    fill(
      this.key,
      html("b", {}, done),
      simulated ? " (simulated)" : " (from measured costs)",
      this.placement.inSeconds ? ". Arrows are transfers; the caller is at the left edge." : ". Arrows are transfers.",
    );
    const rivals = current === made.at(-1) ? (current?.offers ?? []).filter(({ lane }) => lane !== current?.lane) : [];
    fill(
      this.chart,
      ...this.ticks(),
      ...this.slots(made, current),
      ...rivals.map(
        ({ lane, start, finish }) => finish !== null && this.bar(lane, start ?? 0, finish, { class: "wb-rival" }),
      ),
      svg("path", { class: "wb-transfer", d: this.arrows(made.slice(-MOST_DRAWN_ONE_BY_ONE)) }),
      svg("path", { class: "wb-transfer", "data-current": true, d: this.arrows(current ? [current] : []) }),
    );
    fill(this.offers, ...(current ? this.explain(current) : []));
  }

  private time(value: number): string {
    return this.placement.inSeconds ? formatSeconds(value) : formatNumber(value);
  }

  private get laneWidth(): number {
    return (this.size[0] - AXIS) / this.placement.backends.length;
  }

  private x(lane: number): number {
    return lane < 0 ? AXIS : AXIS + (lane + 0.5) * this.laneWidth;
  }

  private y(time: number): number {
    return MARGIN + (time / this.span) * (this.size[1] - 2 * MARGIN);
  }

  private ticks(): Child[] {
    const decade = 10 ** Math.floor(Math.log10(this.span / 5));
    const gap = decade * ([1, 2, 5].find((factor) => factor * decade * 6 > this.span) ?? 10);
    return Array.from({ length: Math.floor(this.span / gap) + 1 }, (_, index) => index * gap).flatMap((time) => {
      const y = this.y(time);
      return [
        svg("path", { class: "wb-grid", d: `M${AXIS} ${y}H${this.size[0]}` }),
        svg("text", { class: "wb-tick", x: AXIS - 5, y: y + 3 }, this.time(time)),
      ];
    });
  }

  private frame(lane: number, start: number, finish: number) {
    const width = this.laneWidth * 0.56;
    return {
      x: this.x(lane) - width / 2,
      y: this.y(start),
      width,
      height: Math.max(this.y(finish) - this.y(start), 1),
    };
  }

  private bar(lane: number, start: number, finish: number, attributes: object): SVGElement {
    const element = svg("rect", { ...this.frame(lane, start, finish), rx: 2 });
    setAttributes(element, { ...attributes });
    return element;
  }

  /** The many tasks of a real model are one path per lane. */
  private slots(made: Decision[], current: Decision | undefined): Child[] {
    const isMany = this.placement.decisions.length > MOST_DRAWN_ONE_BY_ONE;
    const paths = this.placement.backends.map(() => "");
    const singles = made.flatMap((decision) => {
      const { lane, task } = decision;
      const [start, finish] = spanOf(decision);
      const { x, y, width, height } = this.frame(lane, start, finish);
      if (lane >= 0 && isMany) paths[lane] += `M${x} ${y}h${width}v${height}h${-width}z`;
      if (lane < 0 || (isMany && decision !== current)) return [];
      const attributes = {
        class: "wb-slot",
        "data-task": task,
        "data-lane": lane,
        "data-current": decision === current,
      };
      const text = task.length > width / 6 ? `…${task.slice(-width / 6)}` : task;
      return [
        this.bar(lane, start, finish, { ...attributes, style: `--paint: ${backendColour(lane)}` }),
        height >= LABEL_HEIGHT && svg("text", { class: "wb-task", x: x + width / 2, y: y + height / 2 + 3.5 }, text),
      ];
    });
    return [...paths.map((d, lane) => svg("path", { d, fill: backendColour(lane) })), ...singles];
  }

  private arrows(decisions: Decision[]): string {
    const arrow = ([fromLane, start, toLane, finish]: Decision["transfers"][number]) => {
      const reach = Math.sign(toLane - fromLane) * this.laneWidth * 0.28;
      const [fromX, toX] = [this.x(fromLane) + (fromLane < 0 ? 0 : reach), this.x(toLane) - (toLane < 0 ? 0 : reach)];
      const [fromY, toY] = [this.y(start), this.y(finish)];
      const angle = Math.atan2(toY - fromY, toX - fromX);
      const barb = (turn: number) => `M${toX} ${toY}l${-6 * Math.cos(angle + turn)} ${-6 * Math.sin(angle + turn)}`;
      return `M${fromX} ${fromY}L${toX} ${toY}${barb(0.45)}${barb(-0.45)}`;
    };
    return decisions.flatMap(({ transfers }) => transfers.map(arrow)).join("");
  }

  private explain({ task, lane: chosen, offers }: Decision): Child[] {
    const line = ({ lane, start, finish, reason, simulated }: Decision["offers"][number]) => {
      const times = `${this.time((finish ?? 0) - (start ?? 0))}${simulated ? " (simulated)" : ""}, finishing at ${this.time(finish ?? 0)}`;
      const text =
        finish === null ? `refuses: ${reason}` : `${lane === chosen ? "chosen: takes" : "would take"} ${times}`;
      const name = html("b", { style: `color: ${backendColour(lane)}` }, this.placement.backends[lane]);
      return html("div", { "data-offer": lane, class: lane === chosen ? null : "wb-muted" }, name, ` ${text}`);
    };
    return [html("div", {}, html("b", {}, task)), ...offers.map(line)];
  }

  private pick({ clientX, clientY }: MouseEvent): void {
    const { store } = this;
    const { left, top } = this.chart.getBoundingClientRect();
    const lane = Math.floor((clientX - left - AXIS) / this.laneWidth);
    const distance = (decision: Decision) => {
      const [from, to] = spanOf(decision).map((time) => top + this.y(time));
      return decision.lane === lane ? Math.max(from - clientY, clientY - to) : Number.POSITIVE_INFINITY;
    };
    const near = this.placement.decisions.slice(0, store.run.cursor).filter((decision) => distance(decision) <= 1);
    const [hit] = near.sort((a, b) => distance(a) - distance(b));
    const { run } = store;
    const isOneOfMany = this.placement.decisions.some(({ node, iteration }) => node === hit?.node && iteration > 0);
    const iteration = isOneOfMany ? hit.iteration : undefined;
    store.pick(hit ? { run, name: run.scene.nodes[hit.node].name, iteration } : null, true);
  }
}

function spanOf({ lane, offers }: Decision): [start: number, finish: number] {
  const taken = offers.find((offer) => offer.lane === lane);
  return [taken?.start ?? 0, taken?.finish ?? 0];
}

function finishOf(decisions: Decision[]): number {
  const finishes = decisions.flatMap((decision) => [spanOf(decision)[1], ...decision.transfers.map((sent) => sent[3])]);
  return finishes.reduce((latest, finish) => Math.max(latest, finish), 0);
}
