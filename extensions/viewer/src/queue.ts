// The ready queue, in order, with why the first is first. In a debugger a click fires that node.
import { button, fill, html } from "./dom";
import type { Part, Store } from "./store";

const MOST_SHOWN = 12;

export class Queue implements Part {
  readonly element = html("div", { class: "wb-queue" });
  private drawn = "";

  constructor(private readonly store: Store) {}

  draw(): void {
    const { store } = this;
    const { frame: run, status } = store;
    this.element.hidden = store.predicting;
    const { nodes, order } = run.scene;
    const ready = run.queue();
    const [next, first] = [run.stepAt(run.cursor + 1)?.node, ready[0]];
    const isStuck = run.now.progress.includes("stalled") && next === undefined && run.ended;
    const turn = next !== undefined && next !== first && `Here ${nodes[next].name} was fired out of turn.`;
    const reason = isStuck
      ? "None of them fires: the order broke off."
      : turn || (ready.length > 1 && `First, as ${order.reason}.`);
    const key = JSON.stringify([run.key, ready.slice(0, MOST_SHOWN), ready.length, reason, run.isPaging]);
    if (key === this.drawn) return;
    this.drawn = key;
    const chips = ready.slice(0, MOST_SHOWN).map((node) => {
      const { name } = nodes[node];
      const onclick = () => (status ? store.fire(name) : store.inspect(store.frame, name, true));
      const chip = button(status ? `Fire ${name} now` : `Ready: ${name}`, onclick, html("bdi", {}, name), "wb-queued");
      chip.dataset.queued = name;
      return chip;
    });
    const more = ready.length > MOST_SHOWN && `and ${ready.length - MOST_SHOWN} more`;
    const words = chips.length > 0 && reason && html("span", { class: "wb-reason", title: reason }, reason);
    const rest =
      chips.length > 1 && html("span", { class: "wb-behind-it" }, !isStuck && "Then", ...chips.slice(1), more);
    const head = chips[0] ?? html("span", { class: "wb-muted" }, run.isPaging ? "…" : "none");
    fill(this.element, html("b", {}, "Ready"), head, ...(isStuck ? [rest, words] : [words, rest]));
  }
}
