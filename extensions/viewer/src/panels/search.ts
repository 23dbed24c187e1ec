// The nodes, inputs and weights that match the search. Every word must be in a name, a module, the operator or
// a shape. The values of the chosen match are shown below.
import { fill, html, setAttributes } from "../dom";
import { isGate } from "../graph/groups";
import type { Drawing } from "../scene";
import type { Part, Store } from "../store";
import { Inspector } from "./inspector";
import { List, nameCell } from "./list";

interface Entry {
  name: string;
  kind: string;
  node: number;
  module: string;
  /** The names and shapes of its tensors, to find which of them is meant. */
  own: { name: string; shape: string }[];
  text: string;
}

export class SearchPanel implements Part {
  private readonly key = html("p", { class: "wb-key" });
  private readonly list = new List(
    (index) => this.row(index),
    (found) => this.store.update({ found }),
  );
  private readonly inspector: Inspector;
  readonly element: HTMLElement;
  private readonly entries: Entry[];
  private matches: Entry[] = [];
  private sought = "";
  private found = -1;

  constructor(private readonly store: Store) {
    const { run } = store;
    const { nodes, tensors } = run.scene;
    this.inspector = new Inspector(store);
    this.element = html("div", { class: "wb-column wb-matches" }, this.key, this.list.element, this.inspector.element);
    const modules = modulesOf(run.scene.drawings.plain, "", []);
    const entry = (name: string, kind: string, node: number, numbers: number[]): Entry => {
      const [own, module = ""] = [numbers.map((tensor) => tensors[tensor]), modules[node]];
      const text = plain([name, kind, module, ...own.flatMap((tensor) => [tensor.name, tensor.shape])].join(" "));
      return { name, kind, node, module, own, text };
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
    if (store.found !== this.found && position >= 0) this.open(this.matches[position]);
    this.found = store.found;
    setAttributes(this.element, { "data-open": position >= 0 });
    this.inspector.element.hidden = position < 0;
    if (position >= 0) this.inspector.draw();
    this.list.draw(this.matches.length, position);
  }

  /** The Node tab goes on showing it after the search. */
  private open({ name, own }: Entry): void {
    const { store } = this;
    const tensor = own.find((each) => plain(each.name) === plain(this.sought))?.name;
    if (store.tab !== store.ownTab) store.tab = "Node";
    store.pick({ run: store.run, name, tensor }, true);
  }

  private search(): void {
    const { store } = this;
    this.sought = store.sought;
    const words = plain(this.sought.replace(/(\d)\s*[,x×]\s*(?=\d)/g, "$1x").replace(/[[\]()]/g, " ")).split(/\s+/);
    const isExact = ({ name, kind }: Entry) => [name, kind].some((text) => plain(text) === plain(this.sought));
    const matches = this.entries.filter(({ text }) => words.every((word) => text.includes(word)));
    // "h.1" means h.1 sooner than h.10.
    const cutsNumber = (text: string, word: string) =>
      text
        .split(word)
        .slice(1)
        .every((rest) => /^\d/.test(rest));
    const rank = (entry: Entry) =>
      isExact(entry) ? 0 : 1 + Number(words.some((word) => /\d$/.test(word) && cutsNumber(entry.text, word)));
    this.matches = [0, 1, 2].flatMap((wanted) => matches.filter((match) => rank(match) === wanted));
    store.marked = matches.length ? { run: store.run, nodes: new Set(matches.map((match) => match.node)) } : null;
    const some = `${matches.length} ${matches.length === 1 ? "match" : "matches"}. Enter opens the next.`;
    fill(this.key, matches.length ? some : "No name, module, operator or shape matches.");
  }

  private row(index: number): HTMLElement {
    const { name, kind, module, own } = this.matches[index];
    const label = module && !name.includes("/") ? `${module} › ${name}` : name;
    const attributes = {
      class: "wb-row wb-heading",
      "data-match": name,
      "data-current": name === this.store.selection,
    };
    return html("div", attributes, html("b", {}, kind), nameCell(label), own[0]?.shape);
  }
}

/** By node: the path of the groups that it is drawn in, as in transformer.h.3.attn. */
function modulesOf({ boxes }: Drawing, path: string, found: string[]): string[] {
  for (const { kind, inside, name, members } of boxes.filter((box) => !isGate(box))) {
    const own = kind === "group" ? `${path}${path && "."}${name}` : path;
    for (const node of members) found[node] = own;
    if (inside) modulesOf(inside, own, found);
  }
  return found;
}

function plain(text: string): string {
  return text.toLowerCase().replaceAll("×", "x");
}
