// The selected node, or else the one that has just fired: why it fired or not, its tensors, attributes and kernels.
import { visibleFindings } from "../banner";
import { button, type Child, fill, html, setAttributes } from "../dom";
import type { Run, Scope } from "../run";
import type { Part, Picked, Store } from "../store";
import { choices, nameCell } from "./list";
import { Query } from "./query";
import { TensorView } from "./tensor";

interface Listed {
  role: string;
  name: string;
  type: string;
  gradient: boolean;
}

interface Details {
  title: string;
  name: string;
  why: string[];
  tensors: Listed[];
  /** From a file, whose reasons were worked out for the end of the run. */
  isAtTheEnd?: boolean;
  source?: string | null;
  formula?: string;
  attributes?: [string, string][];
  kernels?: { kernel: string; matches: boolean; reason: string }[];
}

interface Question {
  scope: Scope;
  name: string;
  step: number;
}

type Side = "value" | "gradient";

const FASTEST_FOLLOWED_SPEED = 2;

export class Inspector implements Part {
  private readonly above = html("div");
  private readonly below = html("div");
  private readonly tensor: TensorView;
  readonly element: HTMLElement;
  private readonly query: Query<Details, Question>;
  /** What is on screen, which stays under its own heading until the answer about the next thing has come. */
  private shown: { run: Run; name: string; details: Details } | null = null;
  private asked?: Run;
  private failure = "";
  private drawn = "";

  constructor(private readonly store: Store) {
    this.tensor = new TensorView(store);
    this.element = html("div", { class: "wb-inspector" }, this.above, this.tensor.element, this.below);
    const onAnswer = (details: Details, { name }: Question) => {
      [this.shown, this.failure] = [{ run: this.asked as Run, name, details }, ""];
      store.update();
    };
    this.query = new Query(store, "inspect", onAnswer, (message) => {
      this.shown = null;
      this.failure = message;
      store.update();
    });
  }

  draw(): void {
    const { viewed, picked, playing, speed } = this.store;
    const fired = viewed.scene.nodes[viewed.fired ?? -1];
    const name = picked?.name ?? (viewed.scene.nodes[fired?.origin] ?? fired)?.name;
    const hurried = playing && speed > FASTEST_FOLLOWED_SPEED;
    if (name !== undefined && !hurried) {
      this.asked = viewed;
      this.query.want({ scope: viewed.scope, name, step: viewed.cursor });
    }
    const shown = name === undefined ? null : this.shown;
    const isCurrent = shown?.name === name && shown?.run === viewed;
    setAttributes(this.element, { "data-stale": hurried || (shown !== null && !isCurrent) });
    if (shown && !isCurrent) return;
    const subject: Picked | null = shown && (picked ?? { run: shown.run, name: shown.name });
    const { tensors = [] } = shown?.details ?? {};
    const listed = tensors.find((each) => each.name === (subject?.tensor ?? blamedOutput(viewed, name))) ?? tensors[0];
    const side = listed?.gradient ? (this.store.side ?? (viewed.phase === "backward" ? "gradient" : "value")) : "value";
    if (!hurried) this.tensor.show(subject && listed ? { ...subject, tensor: listed.name } : null, side === "gradient");
    const why = shown && this.reasons(shown.run, shown.details);
    const key = JSON.stringify([
      shown?.details,
      viewed.scope,
      why,
      !name,
      listed,
      side,
      viewed.findings.length,
      this.failure,
    ]);
    if (key === this.drawn) return;
    this.drawn = key;
    const hint = name === undefined ? "Click a node to inspect it." : this.failure || "Waiting for the kernel…";
    const summary = shown && why && this.summary(shown.run, { ...shown.details, why }, listed, side);
    fill(this.above, ...(summary ?? [html("p", { class: "wb-key" }, hint)]));
    fill(this.below, ...(shown ? this.particulars(shown.run, shown.details) : []));
  }

  private reasons(run: Run, { name, why, isAtTheEnd }: Details): string[] {
    const node = run.nodeNamed.get(name);
    if (node === undefined) return why;
    if (!run.hasRun) return ["The body that it is in has not run."];
    const inner = this.store.frame.trail.find(({ outer, link }) => outer === run && link?.node === node);
    if (inner) return [`It is running, and stands in ${inner.titles.join(" › ")}.`];
    const state = run.now.state[node];
    if (!isAtTheEnd || run.cursor === run.last) return why;
    return state === "done" ? why.slice(0, 1) : [`At this step it is ${state}.`];
  }

  private summary(run: Run, details: Details, listed: Listed | undefined, side: Side): Child[] {
    const { title, name, why, formula, tensors } = details;
    const { store } = this;
    const node = run.nodeNamed.get(name);
    const runTo = () => {
      const isPast = run.outer
        ? store.run.now.progress[1] !== "pending"
        : node !== undefined && run.now.state[node] === "done" && run.backwardOf[node].length > 0;
      store.command("run_to", { node: name, phase: isPast ? "backward" : null, inside: run.path });
    };
    const row = ({ role, name: tensor, type }: Listed) => {
      const onclick = () => store.pick({ run: store.viewed, name, tensor, iteration: store.picked?.iteration });
      const attributes = {
        type: "button",
        class: "wb-listed",
        "aria-pressed": String(tensor === listed?.name),
        onclick,
      };
      return html(
        "button",
        attributes,
        html("span", { class: "wb-muted" }, role),
        nameCell(tensor),
        html("span", { title: type }, type),
      );
    };
    return [
      run.outer && html("div", { class: "wb-scope wb-cut" }, html("bdi", {}, run.title)),
      html(
        "div",
        { class: "wb-subject" },
        html("b", {}, title),
        nameCell(name),
        store.status && node !== undefined && button("Run to here", runTo, "Run to here", "wb-labelled"),
      ),
      ...why.map((text) => html("p", { class: "wb-why" }, text)),
      formula && html("p", { class: "wb-formula", title: "Its gradient rule" }, formula),
      html("div", { class: "wb-tensors" }, ...tensors.map(row)),
      listed?.gradient && choices<Side>(["value", "gradient"], side, (other) => store.update({ side: other })),
    ];
  }

  private particulars(run: Run, { name, attributes, kernels, source }: Details): Child[] {
    const node = run.nodeNamed.get(name);
    const tracebacks = (run.outer ? run.findings : visibleFindings(this.store)).filter(
      (finding) => finding.node === node && finding.details,
    );
    const section = (title: string, rows: [Child, Child][] = []) =>
      rows.length > 0 &&
      html(
        "section",
        {},
        html("h4", {}, title),
        html("dl", {}, ...rows.flatMap(([term, text]) => [html("dt", {}, term), html("dd", {}, text)])),
      );
    const winner = kernels?.find((candidate) => candidate.matches);
    return [
      ...tracebacks.map((finding) =>
        html("section", {}, html("h4", {}, "Traceback"), html("pre", {}, finding.details)),
      ),
      section("Attributes", attributes),
      section(
        "Kernel choice",
        kernels?.map((candidate) => [
          candidate === winner ? html("b", {}, candidate.kernel) : candidate.kernel,
          `${candidate === winner ? "chosen" : candidate.matches ? "also matches" : "refuses"}: ${candidate.reason}`,
        ]),
      ),
      source && html("section", {}, html("h4", {}, "Made at"), html("pre", {}, source)),
    ];
  }
}

/** Of a node's outputs, the one that a finding is about is shown first. */
function blamedOutput({ findings, scene, nodeNamed }: Run, name: string): string | undefined {
  const outputs = scene.nodes[nodeNamed.get(name) ?? -1]?.outputs ?? [];
  const blamed = findings.flatMap(({ tensor, path }) => [tensor, ...path]).find((tensor) => outputs.includes(tensor));
  return scene.tensors[blamed ?? -1]?.name;
}
