// The norm of each layer's gradient on a log scale. It fills in as the backward pass plays.
import { fill, html, setAttributes, svg } from "../dom";
import { formatNumber } from "../format";
import type { Part, Store } from "../store";
import { choices, List, nameCell, pickTensor } from "./list";

type Of = "layers" | "inputs and weights";

interface Row {
  name: string;
  gradient: number;
}

const ROWS_THAT_NEED_AN_OVERVIEW = 16;

export class GradientsPanel implements Part {
  private readonly head = html("div", { class: "wb-key" });
  private readonly axis = html("div", { class: "wb-row wb-bar-row wb-head" });
  private readonly profile = svg("path");
  private readonly overview = svg("svg", { class: "wb-overview", preserveAspectRatio: "none" }, this.profile);
  private readonly list = new List(
    (index) => this.row(index),
    (index) => this.pick(this.rows[index]),
  );
  readonly element = html("div", { class: "wb-column" }, this.head, this.overview, this.axis, this.list.element);
  private rows: Row[] = [];
  private decades = [0, 1];
  private stepsSeen = 0;
  private readonly stepOf = new Map<number, number>();

  constructor(private readonly store: Store) {
    this.show("layers");
    this.overview.addEventListener("click", (event) => {
      const { left, width } = this.overview.getBoundingClientRect();
      this.pick(this.rows[Math.floor(((event.clientX - left) / width) * this.rows.length)]);
    });
  }

  draw(): void {
    const run = this.store.viewed;
    if (this.stepsSeen !== run.steps.length) this.measure();
    const bars = this.rows.map((row, index) => `M${index} 1v${-this.share(row)}h1V1z`);
    setAttributes(this.profile, { d: bars.join("") });
    const written = run.scene.nodes[run.step.node ?? -1]?.outputs ?? [];
    this.list.draw(
      this.rows.length,
      this.rows.findIndex((row) => written.includes(row.gradient)),
    );
  }

  private show(of: Of): void {
    const run = this.store.viewed;
    const { nodes, tensors } = run.scene;
    this.rows = tensors
      .map((tensor, index) => ({ tensor, index, writer: run.writerOf[index] }))
      .filter(({ writer }) => writer >= 0 === (of === "layers"))
      .sort((a, b) => a.writer - b.writer)
      .flatMap(({ tensor, index, writer }) => {
        const { name } = nodes[writer]?.outputs.length === 1 ? nodes[writer] : tensor;
        return run.gradientsOf[index]
          .toSorted((a, b) => (tensors[a].iteration ?? 0) - (tensors[b].iteration ?? 0))
          .map((gradient) => ({
            name: tensor.stream ? `${name}[${tensors[gradient].iteration}]` : name,
            gradient,
          }));
      });
    this.stepsSeen = 0;
    setAttributes(this.overview, {
      viewBox: `0 0 ${this.rows.length} 1`,
      hidden: this.rows.length < ROWS_THAT_NEED_AN_OVERVIEW,
    });
    fill(
      this.head,
      "Gradient norm of ",
      choices<Of>(["layers", "inputs and weights"], of, (other) => this.show(other)),
    );
    this.store.update();
  }

  /** The scale covers every recorded step, so that it holds still while they play. */
  private measure(): void {
    const run = this.store.viewed;
    const listed = new Set(this.rows.map((row) => row.gradient));
    let [low, high] = [Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY];
    for (const [index, step] of run.steps.entries()) {
      for (const [field, tensor, , norm] of step.changes) {
        if (field !== "norm" || !listed.has(tensor)) continue;
        this.stepOf.set(tensor, run.scene.first + index);
        const decade = Math.log10(Number(norm));
        if (Number.isFinite(decade)) [low, high] = [Math.min(low, decade), Math.max(high, decade)];
      }
    }
    this.decades = low <= high ? [Math.ceil(low) - 1, Math.ceil(high)] : [-1, 0];
    this.stepsSeen = run.steps.length;
    const ends = this.decades.map((decade) => html("span", {}, formatNumber(10 ** decade)));
    fill(
      this.axis,
      html("span", {}, "first to last"),
      html("span", { class: "wb-scale" }, ends[0], "log", ends[1]),
      html("span", {}, "|g|"),
    );
  }

  private share({ gradient }: Row): number {
    const norm = this.store.viewed.latestNorm([gradient]);
    if (norm === null || norm === 0) return 0;
    const [low, high] = this.decades;
    return Number.isFinite(norm) ? Math.max((Math.log10(norm) - low) / (high - low), 0.02) : 1;
  }

  private pick(row: Row | undefined): void {
    const { store } = this;
    const { primal, iteration } = store.viewed.scene.tensors[row?.gradient ?? -1] ?? {};
    if (primal === undefined) return;
    store.side = "gradient";
    pickTensor(store, store.viewed, primal, iteration);
  }

  private row(index: number): HTMLElement {
    const run = this.store.viewed;
    const row = this.rows[index];
    const norm = run.latestNorm([row.gradient]);
    const current = this.stepOf.get(row.gradient) === run.cursor;
    const bar = html("span", {
      class: "wb-bar",
      "data-alarm": norm !== null && !Number.isFinite(norm),
      style: `width: ${this.share(row) * 100}%`,
    });
    return html(
      "div",
      { class: "wb-row wb-bar-row", "data-gradient": row.name, "data-current": current, "data-future": norm === null },
      nameCell(row.name),
      html("span", { class: "wb-lane" }, bar),
      html("span", {}, norm === null ? "–" : formatNumber(norm)),
    );
  }
}
