// The selected node, or else the one that has just fired: why it fired or not, its tensors, attributes and kernels.
import { visibleFindings } from "../banner";
import { button, type Child, fill, html, setAttributes } from "../dom";
import type { Part, Store } from "../store";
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
  /** The tensors of the graph inside an If, a Loop, a Scan or a function. */
  inner?: Listed[];
  source?: string | null;
  formula?: string;
  attributes?: [string, string][];
  kernels?: { kernel: string; matches: boolean; reason: string }[];
}

type Side = "value" | "gradient";

const FASTEST_FOLLOWED_SPEED = 2;

export class Inspector implements Part {
  private readonly above = html("div");
  private readonly below = html("div");
  private readonly tensor: TensorView;
  readonly element: HTMLElement;
  private readonly query: Query<Details>;
  private details: Details | null = null;
  private chosen = 0;
  private side: Side | null = null;
  private drawn = "";

  constructor(private readonly store: Store) {
    this.tensor = new TensorView(store);
    this.element = html("div", { class: "wb-inspector" }, this.above, this.tensor.element, this.below);
    const onAnswer = (details: Details) => {
      if (details.name !== this.details?.name || !this.listed(details)) this.chosen = 0;
      this.details = details;
      store.update();
    };
    this.query = new Query(store, "inspect", onAnswer, (message) => fill(this.above, message));
  }

  draw(): void {
    const { run, selection, playing, speed } = this.store;
    const fired = run.scene.nodes[run.step.node ?? -1];
    const name = selection ?? (run.scene.nodes[fired?.origin] ?? fired)?.name;
    const hurried = playing && speed > FASTEST_FOLLOWED_SPEED;
    if (name !== undefined && !hurried) this.query.want({ name, step: run.cursor });
    const details = name === undefined ? null : this.details;
    const listed = details ? this.listed(details) : undefined;
    const within = details && this.chosen >= details.tensors.length ? details.name : null;
    const side = listed?.gradient ? (this.side ?? (run.phase === "backward" ? "gradient" : "value")) : "value";
    setAttributes(this.element, { "data-stale": hurried || (details !== null && details.name !== name) });
    if (!hurried) this.tensor.show(listed?.name ?? null, side === "gradient", within);
    const key = JSON.stringify([details, name === undefined, this.chosen, side, run.findings.length]);
    if (key === this.drawn) return;
    this.drawn = key;
    const hint = name === undefined ? "Click a node to inspect it." : "Waiting for the kernel…";
    fill(this.above, ...(details ? this.summary(details, side) : [html("p", { class: "wb-key" }, hint)]));
    fill(this.below, ...(details ? this.particulars(details) : []));
  }

  private listed({ tensors, inner = [] }: Details): Listed | undefined {
    return [...tensors, ...inner][this.chosen];
  }

  private innerChooser({ tensors, inner = [] }: Details): Child {
    const onchange = () => {
      this.chosen = tensors.length + chooser.selectedIndex - 1;
      this.store.update();
    };
    const chooser = html(
      "select",
      { "aria-label": "A tensor inside", class: "wb-inner", onchange },
      html("option", { selected: this.chosen < tensors.length, disabled: true }, "A tensor inside…"),
      ...inner.map(({ role, name, type }, index) =>
        html("option", { selected: this.chosen === tensors.length + index }, `${role} ${name}: ${type}`),
      ),
    );
    return inner.length > 0 && chooser;
  }

  private summary(details: Details, side: Side): Child[] {
    const { title, name, why, formula, tensors } = details;
    const { store } = this;
    const node = store.run.nodeNamed.get(name);
    const runTo = () => {
      const hasFired =
        node !== undefined && store.run.now.state[node] === "done" && store.run.backwardOf[node].length > 0;
      store.command("run_to", { node: name, phase: hasFired ? "backward" : null });
    };
    const row = ({ role, name: tensor, type }: Listed, index: number) => {
      const onclick = () => {
        this.chosen = index;
        store.update();
      };
      const attributes = { type: "button", class: "wb-listed", "aria-pressed": String(index === this.chosen), onclick };
      return html(
        "button",
        attributes,
        html("span", { class: "wb-muted" }, role),
        nameCell(tensor),
        html("span", { title: type }, type),
      );
    };
    const choose = (other: Side) => {
      this.side = other;
      store.update();
    };
    return [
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
      this.innerChooser(details),
      this.listed(details)?.gradient && choices<Side>(["value", "gradient"], side, choose),
    ];
  }

  private particulars({ name, attributes, kernels, source }: Details): Child[] {
    const node = this.store.run.nodeNamed.get(name);
    const tracebacks = visibleFindings(this.store).filter((finding) => finding.node === node && finding.details);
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
