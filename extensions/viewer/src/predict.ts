// The Predict switch: the next step stays hidden until the student has clicked its node, or typed its gradient.
import { button, fill, html, setAttributes, setText } from "./dom";
import { isGuessed, type Tiny, tinyText } from "./numbers";
import type { Run } from "./run";
import type { Part, Store } from "./store";

export class Predict implements Part {
  readonly element = html("div", { class: "wb-predict" });
  private readonly reply = html("span", { class: "wb-reply", role: "status" });
  private drawn: unknown[] = [];

  constructor(private readonly store: Store) {}

  draw(): void {
    const { store } = this;
    const { frame: run, next, predicting } = store;
    this.element.hidden = !predicting;
    if (!predicting) setText(this.reply, "");
    const asked = predicting ? this.gradientAsked() : undefined;
    const key = [predicting, run, run.cursor, next, asked?.name];
    if (key.every((part, index) => part === this.drawn[index])) return;
    const isOneOn = this.drawn[1] !== run || this.drawn[2] === run.cursor - 1 || this.drawn[2] === run.cursor;
    this.drawn = key;
    if (!isOneOn) setText(this.reply, "");
    if (!predicting) return;
    if (next === undefined) {
      fill(
        this.element,
        html("b", {}, run.cursor < 0 ? "Step on to the forward pass." : "Nothing more fires."),
        this.reply,
      );
      return;
    }
    // A node that has no box of its own cannot be clicked.
    const { folded } = run.scene.nodes[next];
    if (folded === "always" || (folded && store.variant === "plain")) store.move("over");
    const onkeydown = (event: KeyboardEvent) => asked && event.key === "Enter" && this.typed(field.value, asked);
    const field = html("input", {
      type: "text",
      "aria-label": "Your gradient",
      placeholder: "0.25, or 1/4",
      onkeydown,
    });
    fill(
      this.element,
      html("b", {}, "Which node fires next?"),
      html("label", {}, asked ? `Click it, or type ${asked.name} = ` : "Click it.", asked && field),
      button("Show me", () => this.goOn(""), "Show me", "wb-labelled"),
      this.reply,
    );
  }

  /** A click on the box on which these nodes play. */
  clicked(run: Run, nodes: number[], name: string): void {
    const { frame, next } = this.store;
    if (next === undefined) return;
    if (run === frame && nodes.includes(next)) this.goOn("Right.");
    else this.say(run === frame ? this.whyNot(nodes, `"${name}"`) : `"${name}" is in another graph.`, false);
  }

  private typed(text: string, { name, value }: { name: string; value: Tiny }): void {
    const isRight = isGuessed(text, value);
    const { length } = value.elements;
    if (isRight) this.goOn(`Right: ${name} = ${tinyText(value)}.`);
    else if (isRight === null) this.say(length > 1 ? `Type ${length} numbers, row by row.` : "Type one number.", false);
    else this.say(`${text.trim()} is not it, to three digits.`, false);
  }

  private goOn(reply: string): void {
    this.say(reply, true);
    this.store.move("over");
  }

  private say(reply: string, isRight: boolean): void {
    setText(this.reply, reply);
    setAttributes(this.reply, { "data-right": String(isRight) });
  }

  private whyNot(nodes: number[], name: string): string {
    const { frame: run, next = -1 } = this.store;
    const { scene, now } = run;
    const own = nodes.filter((node) => scene.nodes[node].backward === scene.nodes[next].backward);
    const due = own.filter((node) => now.state[node] !== "done");
    if (!due.length) return own.length ? `${name} has had its turn.` : `Nothing fires at ${name} in this pass.`;
    if (due.some((node) => now.state[node] === "ready"))
      return `${name} is ready too, but another goes first, as ${scene.order.reason}.`;
    const port = run.portsOf[due[0]].find((each) => !run.counter(each).satisfied);
    if (port === undefined) return `${name} is not ready.`;
    const { consumed, required, produced } = run.counter(port);
    const counter = required[0] ? `: C ${consumed[0]} + R ${required[0]} > P ${produced[0]}` : "";
    return `${name} still waits for "${scene.tensors[scene.ports[port][2]].name}"${counter}.`;
  }

  /** The first tiny gradient that the next step computes, once that step has been recorded. */
  private gradientAsked(): { name: string; value: Tiny } | undefined {
    const { frame: run, next } = this.store;
    const { nodes, tensors } = run.scene;
    for (const tensor of next !== undefined && nodes[next].backward ? nodes[next].outputs : []) {
      const { primal = tensor, whole, stream = tensors[primal].stream, iteration } = tensors[tensor];
      const value = run.numbers.of(tensor, run.cursor + 1);
      const name = `d(${tensors[primal].name}${stream ? `[${iteration}]` : ""})`;
      const first = nodes[next as number].outputs.filter((other) => tensors[other].primal === primal).length > 1;
      if (value) return { name: whole ? name : `its ${first ? "first " : ""}part of ${name}`, value };
    }
    return undefined;
  }
}
