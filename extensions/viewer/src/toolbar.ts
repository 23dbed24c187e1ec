// The transport controls, where the run stands, and the sentence about this step.
import { button, fill, html, setAttributes, setText } from "./dom";
import { icon } from "./icons";
import type { DebuggerStatus } from "./scene";
import type { Part, Store } from "./store";

const SPEEDS = [0.5, 1, 2, 4, 16, 64, 256];
const MOST_WORKING_LINES = 2;

export class Toolbar implements Part {
  readonly element: HTMLElement;
  private readonly play: HTMLButtonElement;
  private readonly position = html("span", { class: "wb-position" });
  private readonly trail = html("span", { class: "wb-trail wb-cut" });
  private readonly out: HTMLButtonElement;
  private readonly sentence = html("div", { class: "wb-sentence", "aria-live": "polite" });
  private readonly breakpoints = html("div", { class: "wb-breakpoints" });
  private readonly working = html("div", { class: "wb-working" });
  private readonly words = html("div", { class: "wb-words" }, this.sentence, this.working);
  private readonly predict: HTMLInputElement;
  private drawn = "";

  constructor(
    private readonly store: Store,
    toggleFullScreen: () => void,
  ) {
    this.play = button("Play", () => store.togglePlay(), null, "wb-primary");
    this.out = button("Step out", () => store.step("out"), icon("out"));
    const hasBodies = store.run.holders.length > 0 && store.run.last >= 0;
    const speed = html(
      "select",
      { "aria-label": "Speed", title: "Speed", onchange: () => store.update({ speed: Number(speed.value) }) },
      ...SPEEDS.map((value) => html("option", { value, selected: value === store.speed }, `${value}×`)),
    );
    const hasRun = store.run.last >= 0 && !store.ownTab;
    const onchange = () => store.predict(this.predict.checked);
    this.predict = html("input", { type: "checkbox", role: "switch", onchange });
    const predict = html("label", { title: "Hide each step until you have said what it is" }, this.predict, "Predict");
    const controls = html(
      "div",
      { class: "wb-controls" },
      button("Go to the start", () => store.seekStart(), icon("start")),
      button("Step back", () => store.step("back"), icon("back")),
      this.play,
      button("Step", () => store.step("over"), icon("step")),
      button("Go to the end", () => store.seekEnd(), icon("end")),
      hasBodies && button("Step into", () => store.step("into"), icon("into")),
      hasBodies && this.out,
      store.status &&
        button("Continue", () => store.resume(), html("span", {}, icon("resume"), "Continue"), "wb-labelled"),
      speed,
      html("span", { class: "wb-place" }, this.trail, this.position),
      store.status && this.breakpoints,
      hasRun && predict,
      document.fullscreenEnabled && button("Full screen", toggleFullScreen, icon("screen")),
    );
    this.element = html("div", { class: "wb-toolbar" }, controls, this.words);
  }

  draw(): void {
    const { frame: run, playing, status, notice, busy, predicting } = this.store;
    const total = run.ended ? ` of ${run.last}` : "";
    const waves = -run.scene.first;
    const place =
      run.cursor < 0
        ? `wave ${run.cursor + waves + 1} of ${waves}`
        : `${run.scene.placement ? "decision" : "step"} ${run.cursor}${total}`;
    const phase = !run.isPaging && html("b", { class: "wb-phase" }, run.nameOf(run.phase));
    fill(this.position, phase, ` ${place}`, busy && " · running…");
    this.predict.checked = predicting;
    const { text: whole, ready = "" } = this.store.wordsAt(run, run.cursor) ?? {};
    const begins = run.link && run.cursor === run.start;
    const words = begins
      ? `This is the start of ${run.link?.backward ? "the backward pass through " : ""}${run.titles.join(" › ")}. Nothing has fired in it yet.`
      : whole?.slice(0, whole.length - (predicting ? ready.length : 0));
    const isVerdict = (run.scene.comparison || run.scene.mending) && run.cursor === run.last; // The banner has what there is to say.
    const text = notice || [status?.stopped, !isVerdict && words].filter(Boolean).join(" ");
    setText(this.sentence, text);
    setAttributes(this.sentence, {
      title: text,
      "data-notice": Boolean(notice),
      "aria-live": playing ? "off" : "polite",
    });
    this.drawWorking(isVerdict || begins ? [] : run.numbers.workings[run.cursor]);
    const key = JSON.stringify([
      playing,
      run.title,
      this.operators(),
      status?.breakpoints.length,
      status?.edits.length,
      status?.canUndo,
      status?.canRedo,
    ]);
    if (key === this.drawn) return;
    this.drawn = key;
    setAttributes(this.play, { title: playing ? "Pause" : "Play", "aria-label": playing ? "Pause" : "Play" });
    fill(this.play, icon(playing ? "pause" : "play"));
    this.out.disabled = !run.outer;
    setAttributes(this.trail, { hidden: !run.outer, title: run.title });
    fill(this.trail, html("bdi", {}, run.title));
    if (status) this.drawBreakpoints(status);
  }

  /** It is as high at every step, so that the graph holds still while the run plays. */
  private drawWorking(lines: string[] = []): void {
    const { frame, run, ownTab } = this.store;
    const most = Math.min(Math.max(frame.numbers.mostLines, run.numbers.mostLines), MOST_WORKING_LINES);
    setAttributes(this.words, { style: `--lines: ${ownTab ? 0 : most}` });
    setText(this.working, ownTab ? "" : lines.join("\n"));
  }

  /** Those that a debugger can stop before: of the graph, and of the bodies that are open. */
  private operators(): string[] {
    const { run, bodies, status } = this.store;
    const runs = status ? [run, ...[...bodies.shown.values()].flat()] : [];
    return [...new Set(runs.flatMap(({ operators }) => [...operators]))].sort();
  }

  private drawBreakpoints({ breakpoints, edits, canUndo, canRedo }: DebuggerStatus): void {
    const { store } = this;
    const { planned } = store.run.scene;
    const offers: [string, object][] = [["after the first NaN or Inf", { when: "nonfinite" }]];
    if (planned.backward) offers.push(["at the start of the backward pass", { phase: "backward" }]);
    for (const op of this.operators()) offers.push([`before every ${op}`, { op }]);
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
    const chip = (count: number, what: string) => {
      const text = `${count} ${what}${count > 1 ? "s" : ""}`;
      return (
        count > 0 && button(text, () => store.update({ tab: "Edits", sought: "" }), text, `wb-chip wb-${what}-chip`)
      );
    };
    const history = (["undo", "redo"] as const).map((kind) => {
      const control = button(kind === "undo" ? "Undo" : "Redo", () => store.command(kind, {}), icon(kind));
      control.disabled = !(kind === "undo" ? canUndo : canRedo);
      return (canUndo || canRedo) && control;
    });
    fill(this.breakpoints, ...history, chip(edits.length, "edit"), chip(breakpoints.length, "breakpoint"), add);
  }
}
