// C, R and P of every input of every node in the pass that is playing.
import { html } from "../dom";
import { formatPair } from "../format";
import type { Part, Store } from "../store";
import { List, nameCell } from "./list";

export class CountersPanel implements Part {
  readonly element: HTMLElement;
  private readonly list = new List(
    (index) => this.row(index),
    (index) => this.pick(this.rows[index]),
  );
  /** A heading per node, whose port is -1, and then a row per port. */
  private rows: { node: number; port: number }[] = [];
  private rowOfNode = new Map<number, number>();
  private backward: boolean | null = null;
  private followed = { cursor: Number.NaN, selection: null as string | null, row: -1 };

  constructor(private readonly store: Store) {
    const titles = { consumed: "C: so far", required: "R: by one firing", produced: "P: so far" };
    const [c, r, p] = Object.entries(titles).map(([word, title]) => html("span", { title }, word));
    const head = html(
      "div",
      { class: "wb-row wb-port wb-head" },
      html("span", {}, "input"),
      c,
      html("i"),
      r,
      html("i"),
      p,
    );
    const key = html(
      "p",
      { class: "wb-key" },
      "A node fires when Consumed + Required ≤ Produced on every input. Each is elements:tokens.",
    );
    this.element = html("div", { class: "wb-column" }, key, head, this.list.element);
  }

  draw(): void {
    const run = this.store.viewed;
    const selection = this.store.selectedIn(run);
    const backward = run.phase === "backward";
    if (backward !== this.backward) this.listPass(backward);
    const { followed } = this;
    const selected = selection !== followed.selection ? run.nodeNamed.get(selection ?? "") : undefined;
    if (selected !== undefined || run.cursor !== followed.cursor) {
      followed.row = this.rowOfNode.get(selected ?? run.fired ?? -1) ?? 0;
    }
    Object.assign(followed, { cursor: run.cursor, selection });
    this.list.draw(this.rows.length, followed.row);
  }

  private pick({ node, port }: { node: number; port: number }): void {
    const run = this.store.viewed;
    const { nodes, ports, tensors } = run.scene;
    this.store.pick({ run, name: nodes[node].name, tensor: tensors[ports[port]?.[2]]?.name }, true);
  }

  private listPass(backward: boolean): void {
    const run = this.store.viewed;
    this.backward = backward;
    this.rows = [];
    this.rowOfNode.clear();
    for (const [node, described] of run.scene.nodes.entries()) {
      if (described.backward !== backward) continue;
      this.rowOfNode.set(node, this.rows.length);
      for (const port of [-1, ...run.portsOf[node]]) this.rows.push({ node, port });
    }
  }

  private row(index: number): HTMLElement {
    const run = this.store.viewed;
    const { node, port } = this.rows[index];
    const { name, op } = run.scene.nodes[node];
    const current = node === run.fired;
    if (port < 0) {
      const state = run.now.state[node] === "blocked" ? "waiting" : run.now.state[node];
      const cells = [html("b", {}, op), nameCell(name), html("span", { class: `wb-tag wb-${state}` }, state)];
      return html("div", { class: "wb-row wb-heading", "data-current": current }, ...cells);
    }
    const { consumed, required, produced, satisfied } = run.counter(port);
    const spent = run.isSpent(port);
    const tensor = run.scene.tensors[run.scene.ports[port][2]];
    // As `can_ask` in workbench/scheduler/state.py. Such a tensor is never what a node waits for.
    const comesAgain = produced[1] > 0 && !tensor.stream && op !== "Stack";
    const isOnDemand = !spent && !satisfied && !run.now.stuck[port] && (tensor.fed || comesAgain);
    const open = run.now.stuck[port] ? "stuck" : satisfied ? "met" : "short";
    const verdict = spent ? "spent" : isOnDemand ? "on demand" : open;
    return html(
      "div",
      {
        class: "wb-row wb-port",
        "data-port": `${name}:${run.scene.ports[port][1]}`,
        "data-verdict": verdict,
        "data-current": current,
      },
      nameCell(tensor.name),
      html("span", {}, formatPair(consumed)),
      html("i", {}, spent ? "" : "+"),
      html("span", { class: "wb-required" }, formatPair(required)),
      html("i", {}, spent ? "" : satisfied || isOnDemand ? "≤" : ">"),
      isOnDemand
        ? html(
            "span",
            { class: "wb-muted", title: "It is delivered when the node's other inputs are there" },
            "on demand",
          )
        : html("span", {}, formatPair(produced)),
    );
  }
}
