// The arena: each block at its offset, for the steps that it lives. Below it, what is alive now and who needs it.
import { button, type Child, fill, html, setAttributes, setText, svg } from "../dom";
import { clamp, formatBytes } from "../format";
import type { Part, Store } from "../store";
import { List, nameCell, pickTensor } from "./list";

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
  members: Member[];
  readers: [node: number, step: number][];
}

type Member = [tensor: number, step: number, role: string, iteration: number];

const LEAST_LABEL = [22, 9]; // Pixels along the text, and across it.
const MOST_NAMED = 6;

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
  private readonly labels = html("div");
  private readonly plot = html("div", { class: "wb-plot" });
  private labelledFor = "";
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
    chart.addEventListener("click", (event) => {
      const [step, hit] = this.under(event);
      store.pause();
      store.seek(step);
      if (hit) this.select(hit);
    });
    chart.addEventListener("pointermove", (event) => {
      const [, hit] = this.under(event);
      setAttributes(this.plot, { title: hit && `${this.names(hit)}: ${place(hit)}` });
    });
    fill(this.plot, chart, this.labels);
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
      html(
        "div",
        { class: "wb-depth" },
        html("div", { class: "wb-ends" }, ...[bytes, bytes / 2, 0].map((offset) => span(formatBytes(offset)))),
        this.plot,
        html("div", { class: "wb-caption wb-scale" }, span("0"), span("step →, offset ↑"), span(`${live.length - 1}`)),
      ),
      this.needs,
      html(
        "div",
        { class: "wb-row wb-block-row wb-head" },
        ...["alive now", "needed next by", "offset", "size"].map(span),
      ),
      this.list.element,
    );
  }

  draw(): void {
    const { run, selection, picked } = this.store;
    const { blocks, live } = this.arena;
    const step = run.cursor;
    this.alive = blocks.filter(({ first, last }) => first <= step && step <= last).sort((a, b) => b.size - a.size);
    const written = run.scene.nodes[run.nodeNamed.get(selection ?? "") ?? -1]?.outputs;
    const own = (!picked?.tensor && written) || [run.tensorNamed.get(picked?.tensor ?? selection ?? "")];
    const isPicked = ([tensor, , , iteration]: Member) =>
      own.includes(tensor) && (!run.scene.tensors[tensor].stream || iteration === (picked?.iteration ?? iteration));
    const holdsIt = (block: Block) => block.members.some(isPicked);
    this.selected = selection === null ? undefined : (this.alive.find(holdsIt) ?? blocks.find(holdsIt));
    setText(this.now, `${formatBytes(live[step] ?? 0)} alive`);
    setAttributes(this.lit, { d: this.outline(this.alive) });
    setAttributes(this.picked, { d: this.outline(this.selected ? [this.selected] : []) });
    setAttributes(this.cursor, { d: `M${step + 0.5} 0v1` });
    const unplanned =
      selection === null ? "Click a block or a node to see who still needs it." : "It takes no room in the arena.";
    const member = this.selected?.members.find(isPicked);
    fill(this.needs, ...(this.selected && member ? this.explain(this.selected, member) : [unplanned]));
    this.drawLabels();
    this.list.draw(this.alive.length, this.selected ? this.alive.indexOf(this.selected) : -1);
  }

  /** Only where there is room, which a tall block may have on its side. */
  private drawLabels(): void {
    const { clientWidth, clientHeight } = this.plot;
    if (this.labelledFor === `${clientWidth} ${clientHeight}`) return;
    this.labelledFor = `${clientWidth} ${clientHeight}`;
    const [across, up] = [clientWidth / this.arena.live.length, clientHeight / this.arena.bytes];
    const label = (block: Block) => {
      const [width, height] = [(block.last + 1 - block.first) * across, block.size * up];
      if (Math.max(width, height) < LEAST_LABEL[0] || Math.min(width, height) < LEAST_LABEL[1]) return null;
      const style = `left: ${block.first * across}px; bottom: ${block.offset * up}px; width: ${width}px; height: ${height}px`;
      return html(
        "span",
        { class: "wb-block-name wb-cut", "data-upright": height > width, style },
        html("bdi", {}, this.names(block).replace(/_output_0\b/g, "")),
      );
    };
    fill(this.labels, ...this.arena.blocks.map(label));
  }

  private name([tensor, , , iteration]: Member): string {
    const { name, stream } = this.store.run.scene.tensors[tensor];
    return stream ? `${name}[${iteration}]` : name;
  }

  private names({ members }: Block): string {
    return members.map((member) => this.name(member)).join(" → ");
  }

  private outline(blocks: Block[]): string {
    const { bytes } = this.arena;
    const box = ({ first, last, offset, size }: Block) =>
      `M${first} ${1 - offset / bytes}H${last + 1}v${-size / bytes}H${first}z`;
    return blocks.map(box).join("");
  }

  /** A block passes from tensor to tensor, as views are taken and results are written in place. */
  private occupant({ members }: Block): Member {
    return members.findLast(([, step]) => step <= this.store.run.cursor) ?? members[0];
  }

  private readersLeft({ readers }: Block): Block["readers"] {
    return readers.filter(([, step]) => step > this.store.run.cursor);
  }

  private explain(block: Block, member: Member): Child[] {
    const { nodes } = this.store.run.scene;
    const quoted = (each: Member) => `"${this.name(each)}"`;
    const readers = this.readersLeft(block).map(([node, step]) => `"${nodes[node].name}" at step ${step}`);
    const needed = readers.length
      ? `Its block is still needed by ${some(readers)}.`
      : "No node reads it after this step.";
    const held = block.members.map((each) => quoted(each) + (each[2] === "owner" ? "" : ` (${each[2]})`));
    const sharing = this.arena.blocks.filter(
      ({ offset, size }) => offset < block.offset + block.size && block.offset < offset + size,
    );
    const before = sharing.filter(({ last }) => last < block.first).sort((a, b) => b.last - a.last);
    const after = sharing.filter(({ first }) => first > block.last).sort((a, b) => a.first - b.first);
    const owners = (blocks: Block[]) => some(blocks.map(({ members }) => quoted(members[0])));
    const sentences = [
      `: ${place(block)}, steps ${block.first} to ${block.last}.`,
      needed,
      block.kept && "It is a result, so it stays.",
      held.length > 1 && `The block holds ${some(held, ", then ")}.`,
      before.length && `Before it, its bytes hold ${owners(before)}.`,
      after.length && `After it, its bytes hold ${owners(after)}.`,
      !before.length && !after.length && "No other block shares its bytes.",
    ];
    return [html("b", {}, this.name(member)), sentences.filter(Boolean).join(" ")];
  }

  private select(block: Block): void {
    const [tensor, , , iteration] = this.occupant(block);
    pickTensor(this.store, this.store.run, tensor, iteration);
  }

  private under({ clientX, clientY }: MouseEvent): [step: number, block?: Block] {
    const { bytes, live, blocks } = this.arena;
    const { left, bottom, width, height } = this.plot.getBoundingClientRect();
    const step = clamp(Math.floor(((clientX - left) / width) * live.length), 0, live.length - 1);
    const at = ((bottom - clientY) / height) * bytes;
    const holds = ({ first, last, offset, size }: Block) =>
      first <= step && step <= last && offset <= at && at < offset + size;
    return [step, blocks.find(holds)];
  }

  private row(block: Block): HTMLElement {
    const name = this.name(this.occupant(block));
    const [next] = this.readersLeft(block);
    const reader = next
      ? nameCell(this.store.run.scene.nodes[next[0]].name)
      : html("span", { class: "wb-muted" }, block.kept ? "the caller" : "this step only");
    const attributes = { class: "wb-row wb-block-row", "data-block": name, "data-current": block === this.selected };
    const numbers = [block.offset.toLocaleString("en"), formatBytes(block.size)].map((text) => html("span", {}, text));
    return html("div", attributes, nameCell(name), reader, ...numbers);
  }
}

function place({ offset, size }: Block): string {
  return `${formatBytes(size)} at offset ${offset.toLocaleString("en")}`;
}

function some(items: string[], separator = ", "): string {
  const more = items.length - MOST_NAMED;
  return items.slice(0, MOST_NAMED).join(separator) + (more > 0 ? ` and ${more} more` : "");
}
