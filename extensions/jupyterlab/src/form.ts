// The row above the viewer, which says how to run the model.
import { element } from "./dom";
import type { Options, State } from "./protocol";

let forms = 0;

export class Form {
  readonly node: HTMLFormElement;
  private readonly axes = element("span", { className: "wb-tab-axes" });
  private readonly files = element("datalist", { id: `wb-tab-files-${forms++}` });
  private readonly inputs = element("input", { placeholder: "generated", spellcheck: false, autocomplete: "off" });
  private readonly backward = element("input", { type: "checkbox" });
  private readonly run = element("button", { className: "wb-tab-primary", title: "Run to the end" }, "Run");
  private readonly debug = element("button", { title: "Start paused, to step and set breakpoints" }, "Debug");
  private sizes = new Map<string, HTMLInputElement>();
  private filledFrom = "";

  constructor(submit: (options: Options) => void, tensorFiles: () => Promise<string[]>) {
    const aboutInputs = "A tensor file, relative to the model's folder. Without one, inputs are made from a fixed seed";
    this.node = element(
      "form",
      { className: "wb-tab-form", hidden: true, ariaLabel: "How to run the model" },
      this.axes,
      element("label", { className: "wb-tab-inputs", title: aboutInputs }, "Inputs file", this.inputs),
      this.files,
      element("label", { title: "Also send gradients back from every float output" }, this.backward, "Backward"),
      element("span", { className: "wb-tab-buttons" }, this.run, this.debug),
    );
    this.node.onsubmit = (event) => {
      event.preventDefault();
      submit(this.options(event.submitter === this.debug));
    };
    this.inputs.setAttribute("list", this.files.id);
    this.inputs.oninput = () => this.lockSizes();
    this.inputs.onfocus = async () => {
      this.files.replaceChildren(...(await tensorFiles()).map((value) => element("option", { value })));
    };
  }

  show({ options, axes, progress }: State): void {
    this.node.hidden = options === null;
    this.run.disabled = this.debug.disabled = progress !== null;
    // What is typed during a run stays: the fields are filled only when the kernel has news about them.
    const source = JSON.stringify([options, axes.map(([name]) => name)]);
    if (options && source !== this.filledFrom) this.fill(options, axes);
    this.filledFrom = source;
    for (const [name, size] of axes) this.sizes.get(name)?.setAttribute("placeholder", String(size ?? "auto"));
  }

  private fill(options: Options, axes: State["axes"]): void {
    const field = () => element("input", { type: "number", min: "0" });
    const sizes = new Map(axes.map(([name]) => [name, this.sizes.get(name) ?? field()]));
    if (sizes.size !== this.sizes.size || [...sizes.keys()].some((name) => !this.sizes.has(name))) {
      const label = ([name, input]: [string, HTMLElement]) =>
        element("label", { title: `The size of the dynamic axis ${name}` }, element("span", {}, name), input);
      this.axes.replaceChildren(...[...sizes].map(label));
    }
    this.sizes = sizes;
    const given = new Map(Object.entries(options.sizes));
    for (const [name, input] of sizes) input.value = String(given.get(name) ?? "");
    this.inputs.value = options.inputs;
    this.backward.checked = options.backward;
    this.lockSizes();
  }

  /** The tensors in a file have their own sizes. */
  private lockSizes(): void {
    for (const input of this.sizes.values()) input.disabled = this.inputs.value.trim() !== "";
  }

  private options(paused: boolean): Options {
    const given = [...this.sizes].filter(([, input]) => input.value !== "" && !input.disabled);
    return {
      sizes: Object.fromEntries(given.map(([name, input]) => [name, input.valueAsNumber])),
      inputs: this.inputs.value.trim(),
      backward: this.backward.checked,
      paused,
    };
  }
}
