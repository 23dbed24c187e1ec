// The arena: each block at its offset, for the steps that it lives. Below it, what is alive now and who needs it.
import { button, fill, html, setAttributes, setText, svg } from "../dom";
import { clamp, formatBytes } from "../format";
import type { Part, Store } from "../store";
import { List, nameCell } from "./list";

export interface Arena {
  bytes: number;
  /** By step. */
  live: number[];
  peak: number;
  blocks: Block[];
}

export interface Block {
  offset: number;
  size: number;
  first: number;
  last: number;
  kept: boolean;
  members: [tensor: number, step: number, role: string][];
  readers: [node: number, step: number][];
}

export class MemoryPanel implements Part {
  readonly element: HTMLElement;
  private readonly arena: Arena;
  private readonly now = html("b");
  private readonly lit = svg("path", { class: "wb-blocks wb-alive" });
  private readonly picked = svg("path", { class: "wb-blocks wb-picked" });
  private readonly cursor = svg("path", { class: "wb-cursor" });
  private readonly needs = html("p", { class: "wb-needs" });
  private readonly list = new List(
    (index) => this.row(this.alive[index]),
    (index) => this.select(this.alive[index]),
  );
  private alive: Block[] = [];
  private selected?: Block;

  constructor(private readonly store: Store) {
    this.arena = store.run.scene.arena as Arena;
    const { bytes, live, peak, blocks } = this.arena;
    const attributes = { class: "wb-chart", viewBox: `0 0 ${live.length} 1`, preserveAspectRatio: "none" };
    const all = svg("path", { class: "wb-blocks", d: this.outline(blocks) });
    const chart = svg(
      "svg",
      { ...attributes, role: "img", "aria-label": "Blocks by step and offset" },
      all,
      this.lit,
      this.picked,
      this.cursor,
    );
    chart.addEventListener("click", ({ clientX, clientY }) => {
      const { left, bottom, width, height } = chart.getBoundingClientRect();
      this.pick(
        clamp(Math.floor(((clientX - left) / width) * live.length), 0, live.length - 1),
        ((bottom - clientY) / height) * bytes,
      );
    });
    const span = (text: string) => html("span", {}, text);
    this.element = html(
      "div",
      { class: "wb-column wb-memory" },
      html(
        "div",
        { class: "wb-key wb-scale" },
        html("span", {}, this.now, ` of an arena of ${formatBytes(bytes)}`),
        button("Go to the peak", () => store.seek(peak), `Peak: ${formatBytes(live[peak])}`, "wb-labelled"),
      ),
      html("div", { class: "wb-plot" }, chart, ...blocks.map((block) => this.label(block))),
      html("div", { class: "wb-scale wb-muted" }, span("0"), span("step →, offset ↑"), span(String(live.length - 1))),
      this.needs,
      html("div", { class: "wb-row wb-block-row wb-head" }, span("alive now"), span("needed next by"), span("size")),
      this.list.element,
    );
  }

  draw(): void {
    const { run, selection } = this.store;
    const { blocks, live } = this.arena;
    const step = run.cursor;
    this.alive = blocks.filter(({ first, last }) => first <= step && step <= last).sort((a, b) => b.size - a.size);
    const own = run.scene.nodes[run.nodeNamed.get(selection ?? "") ?? -1]?.outputs ?? [
      run.tensorNamed.get(selection ?? ""),
    ];
    const holdsIt = (block: Block) => block.members.some(([tensor]) => own.includes(tensor));
    this.selected = selection === null ? undefined : (this.alive.find(holdsIt) ?? blocks.find(holdsIt));
    setText(this.now, `${formatBytes(live[step] ?? 0)} alive`);
    setAttributes(this.lit, { d: this.outline(this.alive) });
    setAttributes(this.picked, { d: this.outline(this.selected ? [this.selected] : []) });
    setAttributes(this.cursor, { d: `M${step + 0.5} 0v1` });
    const unplanned =
      selection === null ? "Click a block or a node to see who still needs it." : "It takes no room in the arena.";
    fill(this.needs, this.selected ? this.explain(this.selected) : unplanned);
    this.list.draw(this.alive.length, this.selected ? this.alive.indexOf(this.selected) : -1);
  }

  /** Only where there is room. */
  private label({ first, last, offset, size, members }: Block): HTMLElement | false {
    const { bytes, live } = this.arena;
    const [left, width, bottom, height] = [
      first / live.length,
      (last + 1 - first) / live.length,
      offset / bytes,
      size / bytes,
    ];
    const style = `left: ${left * 100}%; width: ${width * 100}%; bottom: ${bottom * 100}%; height: ${height * 100}%`;
    const name = members.map(([tensor]) => this.store.run.scene.tensors[tensor].name).join(" → ");
    return width >= 0.08 && height >= 0.08 && html("span", { class: "wb-block-name", style }, name);
  }

  private outline(blocks: Block[]): string {
    const { bytes } = this.arena;
    const box = ({ first, last, offset, size }: Block) =>
      `M${first} ${1 - offset / bytes}H${last + 1}v${-size / bytes}H${first}z`;
    return blocks.map(box).join("");
  }

  /** A block passes from tensor to tensor, as views are taken and results are written in place. */
  private occupant({ members }: Block): number {
    return (members.findLast(([, step]) => step <= this.store.run.cursor) ?? members[0])[0];
  }

  private readersLeft({ readers }: Block): Block["readers"] {
    return readers.filter(([, step]) => step > this.store.run.cursor);
  }

  private explain(block: Block): string {
    const { nodes, tensors } = this.store.run.scene;
    const names = block.members.map(
      ([tensor, , role]) => `"${tensors[tensor].name}"${role === "owner" ? "" : ` (${role})`}`,
    );
    const readers = this.readersLeft(block).map(([node, step]) => `"${nodes[node].name}" at step ${step}`);
    const needed = readers.length
      ? `Its block is still needed by ${readers.join(", ")}.`
      : "No node reads it after this step.";
    const held = `${formatBytes(block.size)}, steps ${block.first} to ${block.last}: ${names.join(", then ")}.`;
    return `${needed}${block.kept ? " It is a result, so it stays." : ""} ${held}`;
  }

  private select(block: Block): void {
    const { run } = this.store;
    const tensor = this.occupant(block);
    this.store.select((run.scene.nodes[run.writerOf[tensor]] ?? run.scene.tensors[tensor]).name, true);
  }

  private pick(step: number, at: number): void {
    const hit = this.arena.blocks.find(
      ({ first, last, offset, size }) => first <= step && step <= last && offset <= at && at < offset + size,
    );
    this.store.pause();
    this.store.seek(step);
    if (hit) this.select(hit);
  }

  private row(block: Block): HTMLElement {
    const { nodes, tensors } = this.store.run.scene;
    const { name } = tensors[this.occupant(block)];
    const [next] = this.readersLeft(block);
    const reader = next
      ? nameCell(nodes[next[0]].name)
      : html("span", { class: "wb-muted" }, block.kept ? "the caller" : "this step only");
    const attributes = { class: "wb-row wb-block-row", "data-block": name, "data-current": block === this.selected };
    return html("div", attributes, nameCell(name), reader, html("span", {}, formatBytes(block.size)));
  }
}
