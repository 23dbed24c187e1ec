// What has been done to a debugger's run: its edits and its breakpoints, each of which can be removed.
import { button, type Child, fill, html } from "../dom";
import type { Address } from "../scene";
import type { Part, Store } from "../store";

export class EditsPanel implements Part {
  readonly element = html("div", { class: "wb-inspector wb-edits" });
  private drawn = "";

  constructor(private readonly store: Store) {}

  draw(): void {
    const { store } = this;
    const { edits = [], breakpoints = [] } = store.status ?? {};
    const key = JSON.stringify([edits, breakpoints]);
    if (key === this.drawn) return;
    this.drawn = key;
    const row = (kind: "edit" | "breakpoint", text: string, index: number, content: Child = text) =>
      html(
        "div",
        { class: "wb-entry", [`data-${kind}-entry`]: text },
        html("span", {}, content),
        button(`Remove the ${kind} ${text}`, () => store.command(`remove_${kind}`, { index }), "Remove", "wb-labelled"),
      );
    const hint = (text: string) => html("p", { class: "wb-muted" }, text);
    fill(
      this.element,
      html("h4", {}, "Values set by hand"),
      ...edits.map((address, index) => {
        const text = this.textOf(address);
        const show = button(`Show ${text}`, () => store.selectAddress(address, true), text);
        return row("edit", text, index, show);
      }),
      !edits.length && hint("None. In the Node tab, click a number and type another."),
      html("h4", {}, "Breakpoints"),
      ...breakpoints.map(({ text }, index) => row("breakpoint", text, index)),
      !breakpoints.length && hint("None. Click the dot beside a node, or choose from “Stop at…”."),
    );
  }

  private textOf(address: Address): string {
    const { run } = this.store;
    const repeats = (name: string) =>
      run.repeats(run.nodeNamed.get(name) ?? -1) || run.scene.tensors[run.tensorNamed.get(name) ?? -1]?.stream;
    return address
      .map(([name, at], depth) => (at > 0 || (!depth && repeats(name)) ? `${name} › iteration ${at}` : name))
      .join(" › ");
  }
}
