// The bar above the drawing: search, colour, and which nodes are drawn.
import { fill, html, setAttributes } from "../dom";
import { type Colouring, colourings, MEASURES, type Overlay, overlayOf, type Values } from "../overlay";
import { Query } from "../panels/query";
import type { Drawing } from "../scene";
import type { Part, Store, Variant } from "../store";

export class Options implements Part {
  readonly element: HTMLElement;
  readonly legend = html("div", { class: "wb-legend" });
  readonly search: HTMLInputElement;
  private overlay: Overlay | null = null;
  private readonly toggles = new Map<Variant, HTMLInputElement>();
  private readonly query: Query<{ values: Values }>;
  private measured: Values = [];
  private madeFrom: unknown[] = [];

  constructor(private readonly store: Store) {
    const { scene } = store.run;
    this.search = html("input", {
      type: "search",
      placeholder: "Find: name, operator, 2x8",
      "aria-label": "Find",
      value: store.sought,
      oninput: () => store.update({ sought: this.search.value.trim(), found: -1 }),
      onkeydown: (event: KeyboardEvent) => {
        if (event.key === "Enter") store.update({ found: store.found + 1 });
        if (event.key === "Escape") store.update({ sought: "" });
      },
    });
    const offered = colourings(scene);
    const colour = html(
      "select",
      { "aria-label": "Colour by", title: "Colour by", onchange: () => this.choose(colour.value as Colouring) },
      ...offered.map((value) => html("option", { value, selected: value === store.colouring }, `colour: ${value}`)),
    );
    const toggle = (variant: "shapes" | "backward", label: string, title: string) => {
      const onchange = () => store.update({ variant: input.checked ? variant : "plain" });
      const input = html("input", { type: "checkbox", onchange });
      this.toggles.set(variant, input);
      return scene.drawings[variant] && html("label", { title }, input, label);
    };
    this.element = html(
      "div",
      { class: "wb-options" },
      this.search,
      offered.length > 1 && colour,
      toggle("shapes", "shape nodes", "Draw the nodes that only compute shapes"),
      toggle("backward", "backward nodes", "Draw the backward pass as nodes of its own"),
    );
    const onAnswer = ({ values }: { values: Values }) => {
      this.measured = values;
      store.update();
    };
    this.query = new Query(store, "measures", onAnswer, (notice) => store.update({ notice }));
  }

  draw(): void {
    const { run, colouring, variant, sought } = this.store;
    for (const [kind, input] of this.toggles) input.checked = kind === variant;
    if (!sought && this.search.value.trim()) this.search.value = "";
    const kind = MEASURES[colouring];
    if (kind) this.query.want({ kind }, run.last);
  }

  overlayOn({ boxes }: Drawing): Overlay | null {
    const { run, colouring } = this.store;
    const inputs = [colouring, run.held, this.measured, boxes];
    if (inputs.some((input, index) => input !== this.madeFrom[index])) {
      this.madeFrom = inputs;
      const own = boxes.filter((box) => box.run === run && !box.rows);
      this.overlay = run.isPaging ? null : overlayOf(run, colouring, this.measured, own);
      setAttributes(this.legend, { hidden: !this.overlay });
      fill(this.legend, ...(this.overlay?.legend() ?? []));
    }
    return this.overlay;
  }

  private choose(colouring: Colouring): void {
    const [before, after] = [MEASURES[this.store.colouring], MEASURES[colouring]];
    if (after && after !== before) {
      this.measured = [];
      this.query.forget();
    }
    this.store.update({ colouring });
  }
}
