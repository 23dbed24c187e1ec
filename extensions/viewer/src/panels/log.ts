// Every event, one line each. A click goes to its step.
import { html } from "../dom";
import type { Part, Store } from "../store";
import { List } from "./list";

export class LogPanel implements Part {
  private readonly list = new List(
    (index) => this.row(index),
    (index) => this.store.visit(this.store.viewed, this.lines[index].step),
    true,
  );
  readonly element = html("div", { class: "wb-column wb-log" }, this.list.element);
  private readonly lines: { step: number; line: number }[] = [];
  private readonly firstLines: number[] = [];

  constructor(private readonly store: Store) {}

  draw(): void {
    const run = this.store.viewed;
    for (let index = this.firstLines.length; index < run.steps.length; index++) {
      this.firstLines.push(this.lines.length);
      const lines = run.scene.first + index < run.start ? 0 : run.steps[index].lines;
      for (let line = 0; line < lines; line++) this.lines.push({ step: run.scene.first + index, line });
    }
    this.list.draw(this.lines.length, this.firstLines[run.cursor - run.scene.first]);
  }

  private row(index: number): HTMLElement {
    const run = this.store.viewed;
    const { step, line } = this.lines[index];
    const text = this.store.wordsAt(run, step)?.log[line] ?? "…";
    const attributes = {
      class: "wb-row",
      "data-step": step,
      "data-current": step === run.cursor,
      "data-future": step > run.cursor,
    };
    const number = this.lines[index - 1]?.step === step ? "" : String(step);
    return html(
      "div",
      attributes,
      html("span", { class: `wb-step wb-${run.stepAt(step).phase}` }, number),
      html("span", {}, text),
    );
  }
}
