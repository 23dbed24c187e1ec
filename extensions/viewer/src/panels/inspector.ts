// The selected node, or else the one that has just fired: why it fired or not, its tensors, attributes and kernels.
import { visibleFindings } from "../banner";
import { fitsIndex, formatIndex } from "../cells";
import { button, type Child, fill, html, setAttributes } from "../dom";
import type { Run, Scope } from "../run";
import type { Part, Picked, Store } from "../store";
import { follow, type Listed } from "./following";
import { choices, nameCell } from "./list";
import { Query } from "./query";
import { TensorView } from "./tensor";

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
  kernels?: [kernel: string, matches: boolean, reason: string][];
  /** Whether it only moves data, so that the kernel can tell where an element came from. */
  moves?: boolean;
}

interface Question {
  scope: Scope;
  name: string;
  step: number;
  iteration?: number;
}

/** An element of one of the node's tensors. */
interface Place {
  tensor: string;
  element: number[];
  iteration?: number;
}

type Side = "value" | "gradient";

const LONGEST_TYPE = 22;
const FASTEST_FOLLOWED_SPEED = 2;

export class Inspector implements Part {
  private readonly above = html("div");
  private readonly below = html("div");
  private readonly tensor: TensorView;
  readonly element: HTMLElement;
  private readonly query: Query<Details, Question>;
  private readonly sources: Query<Partial<Place>>;
  /** What is on screen, which stays under its own heading for the moment until the next answer comes. */
  private shown: { run: Run; name: string; details: Details } | null = null;
  private asked?: Run;
  private failure = "";
  private drawn = "";
  /** The element that is being followed, and what it is a copy of, or why that is not known. */
  private followed: (Place & { node: string; source?: Partial<Place> | string }) | null = null;

  constructor(private readonly store: Store) {
    this.tensor = new TensorView(store);
    this.element = html("div", { class: "wb-inspector" }, this.above, this.tensor.element, this.below);
    const onAnswer = (details: Details, { name }: Question) => {
      [this.shown, this.failure] = [{ run: this.asked as Run, name, details }, ""];
      store.update();
    };
    const onSilence = (message: string) => {
      [this.shown, this.failure] = [null, message];
      store.update();
    };
    this.query = new Query(store, "inspect", onAnswer, onSilence, onSilence);
    const onSource = (source: Partial<Place> | string) => {
      if (this.followed) this.followed.source = source;
      store.update();
    };
    this.sources = new Query(store, "source", onSource, onSource);
  }

  draw(): void {
    const { viewed, picked, playing, speed } = this.store;
    const fired = viewed.scene.nodes[viewed.fired ?? -1];
    const name = picked?.name ?? (viewed.scene.nodes[fired?.origin] ?? fired)?.name;
    const hurried = playing && speed > FASTEST_FOLLOWED_SPEED;
    if (name !== undefined && !hurried) {
      this.asked = viewed;
      this.query.want({ scope: viewed.scope, name, step: viewed.cursor, iteration: picked?.iteration });
    }
    const shown = name === undefined ? null : this.shown;
    const isCurrent = shown?.name === name && shown?.run === viewed;
    setAttributes(this.element, { "data-stale": hurried || (shown !== null && !isCurrent) });
    if (shown && (!isCurrent || hurried)) return;
    const { tensors = [] } = shown?.details ?? {};
    const listed = tensors.find((each) => each.name === (picked?.tensor ?? blamedOutput(viewed, name))) ?? tensors[0];
    const side = listed?.gradient ? (this.store.side ?? (viewed.phase === "backward" ? "gradient" : "value")) : "value";
    this.tensor.show(
      shown && listed ? { run: viewed, name, ...picked, tensor: listed.name } : null,
      side === "gradient",
    );
    const why = shown && this.reasons(shown.run, shown.details);
    const places = shown && listed ? this.places(shown.details, listed) : [];
    const { scope, findings } = viewed;
    const key = JSON.stringify([
      shown?.details,
      name,
      scope,
      why,
      listed,
      side,
      places,
      this.followed,
      this.firesNext(name),
      findings.length,
      this.failure,
    ]);
    if (key === this.drawn) return;
    this.drawn = key;
    const summary = shown && why && this.summary(shown.run, { ...shown.details, why }, listed, side, places);
    fill(this.above, ...(summary ?? this.withoutDetails(viewed, name)));
    fill(this.below, ...(shown ? this.particulars(shown.run, shown.details) : []));
  }

  private withoutDetails({ scene, nodeNamed }: Run, name: string | undefined): Child[] {
    if (name === undefined) return [html("p", { class: "wb-muted" }, "Click a node to inspect it.")];
    const title = scene.nodes[nodeNamed.get(name) ?? -1]?.op ?? "tensor";
    return [
      html("div", { class: "wb-subject" }, html("b", {}, title), nameCell(name)),
      html("p", { class: "wb-muted", role: "status" }, this.failure),
    ];
  }

  /** Where the element lies in each tensor of the node. One that was reached by following keeps the others' places. */
  private places({ name: node, tensors, moves }: Details, listed: Listed): (Place | undefined)[] {
    const { viewed, picked } = this.store;
    const element = this.tensor.place;
    const placeIn = (to: Listed): Place | undefined => {
      const { followed } = this;
      const from = followed?.node === node && tensors.find(({ name }) => name === followed.tensor);
      if (!followed || !from) return;
      const { source } = followed;
      if (typeof source === "object" && source.tensor && to.role !== "output")
        return source.tensor === to.name ? (source as Place) : undefined;
      const found = follow(tensors, from, followed.element, to);
      return found && { tensor: to.name, element: found, iteration: followed.iteration };
    };
    const implied = placeIn(listed)?.element;
    if (element && !(implied && fitsIndex(element, implied))) {
      this.followed = { node, tensor: listed.name, element, iteration: picked?.iteration };
      this.sources.forget();
    } else if (!element && implied) this.followed = null;
    if (moves && this.followed?.node === node && this.followed.tensor === listed.name && listed.role === "output") {
      const [{ scope, cursor: step }, iteration] = [viewed, picked?.iteration ?? null];
      this.sources.want({ scope, name: listed.name, step, iteration, at: this.followed.element });
    }
    return tensors.map(placeIn);
  }

  /** In a debugger: the node, or its gradient. */
  private firesNext(name: string): boolean {
    const { status, frame, viewed } = this.store;
    const next = status && frame === viewed && frame.cursor >= 0 ? frame.scene.nodes[frame.queue()[0]] : undefined;
    return next !== undefined && [next.name, frame.scene.nodes[next.origin]?.name].includes(name);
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

  private summary(
    run: Run,
    details: Details,
    listed: Listed | undefined,
    side: Side,
    places: (Place | undefined)[],
  ): Child[] {
    const { title, name, why, formula, tensors } = details;
    const { store } = this;
    const node = run.nodeNamed.get(name);
    const runTo = () => {
      const isPast = run.outer
        ? store.run.now.progress[1] !== "pending"
        : node !== undefined && run.now.state[node] === "done" && run.backwardOf[node].length > 0;
      store.command("run_to", { node: name, phase: isPast ? "backward" : null, inside: run.path });
    };
    const runButton = button("Run to here", runTo, "Run to here", "wb-labelled");
    if (this.firesNext(name)) setAttributes(runButton, { disabled: true, title: "The run is here: it fires next." });
    const here = (): Picked => ({
      run: store.viewed,
      name,
      tensor: listed?.name,
      iteration: store.picked?.iteration,
      element: this.tensor.place,
    });
    const turnTo = (other: Side) => {
      store.update({ side: other });
      if (this.tensor.place) store.pick(here());
    };
    const writer = run.scene.nodes[run.writerOf[run.tensorNamed.get(listed?.name ?? "") ?? -1]]?.name ?? name;
    const toWriter = () => store.pick({ ...here(), name: writer }, true);
    const { source } = this.followed ?? {};
    const isLost = typeof source === "string" && places[0] && !places.slice(1).some(Boolean);
    const row = ({ role, name: tensor, type, shape }: Listed, at: number) => {
      const place = places[at];
      // The index fields name the axes too.
      const isLong = shape && type.length > LONGEST_TYPE;
      const brief = isLong ? `${shape.join("×")}${type.match(/ [a-z]\w+$/) ?? ""}` : type;
      const onclick = () => store.pick({ ...here(), tensor, element: undefined, ...place });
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
        html("span", { title: type }, brief),
        html("span", { class: "wb-followed" }, place?.element.length ? formatIndex(place.element) : ""),
      );
    };
    return [
      run.outer && html("div", { class: "wb-scope wb-cut" }, html("bdi", {}, run.title)),
      html(
        "div",
        { class: "wb-subject" },
        html("b", {}, title),
        nameCell(name),
        store.status && node !== undefined && runButton,
      ),
      ...why.map((text) => html("p", { class: "wb-why" }, text)),
      formula && html("p", { class: "wb-formula", title: "Its gradient rule" }, formula),
      html("div", { class: "wb-tensors" }, ...tensors.map(row)),
      isLost && html("p", { class: "wb-muted" }, source),
      html(
        "div",
        { class: "wb-scale" },
        listed?.gradient ? choices<Side>(["value", "gradient"], side, turnTo) : html("span"),
        writer !== name && button("Go to the node that made it", toWriter, "↑ where it was made", "wb-labelled"),
      ),
    ];
  }

  private particulars(run: Run, { name, attributes, kernels, source }: Details): Child[] {
    const node = run.nodeNamed.get(name);
    const tracebacks = (run.outer ? run.findings : visibleFindings(this.store)).filter(
      (finding) => finding.node === node && finding.details && finding.kind !== "verdict",
    );
    const section = (title: string, rows: [Child, Child][] = []) =>
      rows.length > 0 &&
      html(
        "section",
        {},
        html("h4", {}, title),
        html("dl", {}, ...rows.flatMap(([term, text]) => [html("dt", {}, term), html("dd", {}, text)])),
      );
    const winner = kernels?.find(([, matches]) => matches)?.[0];
    return [
      ...tracebacks.map((finding) =>
        html("section", {}, html("h4", {}, "Traceback"), html("pre", {}, finding.details)),
      ),
      section("Attributes", attributes),
      section(
        "Kernel choice",
        kernels?.map(([kernel, matches, reason]) => [
          kernel === winner ? html("b", {}, kernel) : kernel,
          `${kernel === winner ? "chosen" : matches ? "also matches" : "refuses"}: ${reason}`,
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
