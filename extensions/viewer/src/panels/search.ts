// The nodes, inputs and weights that match the search. Every word must be in the name, the operator or a shape.
import { fill, html } from "../dom";
import type { Part, Store } from "../store";
import { List, nameCell } from "./list";

interface Entry {
  name: string;
  kind: string;
  shape: string;
  node: number;
  text: string;
}

export class SearchPanel implements Part {
  private readonly key = html("p", { class: "wb-key" });
  private readonly list = new List(
    (index) => this.row(index),
    (found) => this.store.update({ found }),
  );
  readonly element = html("div", { class: "wb-column" }, this.key, this.list.element);
  private readonly entries: Entry[];
  private matches: Entry[] = [];
  private sought = "";
  private found = -1;

  constructor(private readonly store: Store) {
    const { run } = store;
    const { nodes, tensors } = run.scene;
    const entry = (name: string, kind: string, node: number, own: number[]): Entry => {
      const words = own.flatMap((tensor) => [tensors[tensor].name, tensors[tensor].shape]);
      return { name, kind, node, shape: tensors[own[0]]?.shape ?? "", text: plain([name, kind, ...words].join(" ")) };
    };
    this.entries = [
      ...nodes.flatMap(({ name, op, backward, outputs }, node) => (backward ? [] : [entry(name, op, node, outputs)])),
      ...tensors.flatMap(({ name }, tensor) => (run.writerOf[tensor] < 0 ? [entry(name, "tensor", -1, [tensor])] : [])),
    ];
  }

  draw(): void {
    const { store } = this;
    if (store.sought !== this.sought) this.search();
    const position = store.found < 0 ? -1 : store.found % this.matches.length;
    if (store.found !== this.found && position >= 0) store.select(this.matches[position].name, true);
    this.found = store.found;
    this.list.draw(this.matches.length, position);
  }

  private search(): void {
    const { store } = this;
    this.sought = store.sought;
    const words = plain(this.sought.replace(/(\d)\s*[,x×]\s*(?=\d)/g, "$1x").replace(/[[\]()]/g, " ")).split(/\s+/);
    const isExact = ({ name, kind }: Entry) => [name, kind].some((text) => plain(text) === plain(this.sought));
    const matches = this.entries.filter(({ text }) => words.every((word) => text.includes(word)));
    this.matches = [...matches.filter(isExact), ...matches.filter((match) => !isExact(match))];
    store.marked = matches.length ? { run: store.run, nodes: new Set(matches.map((match) => match.node)) } : null;
    const some = `${matches.length} ${matches.length === 1 ? "match" : "matches"}. Enter goes to the next.`;
    fill(this.key, matches.length ? some : "No name, operator or shape matches.");
  }

  private row(index: number): HTMLElement {
    const { name, kind, shape } = this.matches[index];
    const attributes = {
      class: "wb-row wb-heading",
      "data-match": name,
      "data-current": name === this.store.selection,
    };
    return html("div", attributes, html("b", {}, kind), nameCell(name), shape);
  }
}

function plain(text: string): string {
  return text.toLowerCase().replaceAll("×", "x");
}
