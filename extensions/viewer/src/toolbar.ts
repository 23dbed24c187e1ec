// The transport controls, where the run stands, and the sentence about this step.
import { button, fill, html, setAttributes, setText } from "./dom";
import { icon } from "./icons";
import type { Part, Store } from "./store";

const SPEEDS = [0.5, 1, 2, 4, 16, 64, 256];

export class Toolbar implements Part {
  readonly element: HTMLElement;
  private readonly play: HTMLButtonElement;
  private readonly position = html("span", { class: "wb-position" });
  private readonly sentence = html("div", { class: "wb-sentence", "aria-live": "polite" });
  private readonly breakpoints = html("div", { class: "wb-breakpoints" });
  private drawn = "";

  constructor(private readonly store: Store) {
    this.play = button("Play", () => store.togglePlay(), null, "wb-primary");
    const speed = html(
      "select",
      { "aria-label": "Speed", title: "Speed", onchange: () => store.update({ speed: Number(speed.value) }) },
      ...SPEEDS.map((value) => html("option", { value, selected: value === store.speed }, `${value}×`)),
    );
    const resume = () => {
      store.pause();
      store.command("advance", { steps: null });
    };
    const controls = html(
      "div",
      { class: "wb-controls" },
      button("Go to the start", () => store.seekStart(), icon("start")),
      button("Step back", () => store.stepBy(-1), icon("back")),
      this.play,
      button("Step", () => store.stepBy(1), icon("step")),
      button("Go to the end", () => store.seekEnd(), icon("end")),
      store.status && button("Continue", resume, html("span", {}, icon("resume"), "Continue"), "wb-labelled"),
      speed,
      this.position,
      store.status && this.breakpoints,
    );
    this.element = html("div", { class: "wb-toolbar" }, controls, this.sentence);
  }

  draw(): void {
    const { run, playing, status, notice, busy } = this.store;
    const total = run.ended ? ` of ${run.last}` : "";
    const waves = -run.scene.first;
    const place =
      run.cursor < 0
        ? `wave ${run.cursor + waves + 1} of ${waves}`
        : `${run.scene.placement ? "decision" : "step"} ${run.cursor}${total}`;
    fill(this.position, html("b", { class: "wb-phase" }, run.nameOf(run.phase)), ` ${place}`, busy && " · running…");
    const text = notice || [status?.stopped, this.store.wordsAt(run.cursor)?.text].filter(Boolean).join(" ");
    setText(this.sentence, text);
    setAttributes(this.sentence, {
      title: text,
      "data-notice": Boolean(notice),
      "aria-live": playing ? "off" : "polite",
    });
    const key = JSON.stringify([playing, status?.breakpoints]);
    if (key === this.drawn) return;
    this.drawn = key;
    setAttributes(this.play, { title: playing ? "Pause" : "Play", "aria-label": playing ? "Pause" : "Play" });
    fill(this.play, icon(playing ? "pause" : "play"));
    this.drawBreakpoints();
  }

  private drawBreakpoints(): void {
    const { store } = this;
    const { nodes, planned } = store.run.scene;
    const offers: [string, object][] = [["after the first NaN or Inf", { when: "nonfinite" }]];
    if (planned.backward) offers.push(["at the start of the backward pass", { phase: "backward" }]);
    for (const op of [...new Set(nodes.map((node) => node.op))].sort()) offers.push([`before every ${op}`, { op }]);
    const add = html(
      "select",
      {
        "aria-label": "Add a breakpoint",
        title: "Add a breakpoint. For one node, click the dot beside it.",
        onchange: () => store.command("toggle_breakpoint", offers[add.selectedIndex - 1][1]),
      },
      html("option", { selected: true, disabled: true }, "Stop at…"),
      ...offers.map(([text]) => html("option", {}, text)),
    );
    const chips = (store.status?.breakpoints ?? []).map(({ text }, index) =>
      button(
        `Remove the breakpoint ${text}`,
        () => store.command("remove_breakpoint", { index }),
        `${text} ×`,
        "wb-chip",
      ),
    );
    fill(this.breakpoints, ...chips, add);
  }
}
