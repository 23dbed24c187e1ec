// The row above the viewer, which says how to run the model.
import { InputDialog } from "@jupyterlab/apputils";
import { element } from "./dom";
import type { Options, State } from "./protocol";

const TENSOR_FILE = /\.(npz|npy|pb)$|^test_data_set_\d+$/i;
const MODEL_FILE = /\.(onnx|wbtrace)$/i;
const ANOTHER_FILE = "/"; // No file has this name.

let forms = 0;

export class Form {
  readonly node: HTMLFormElement;
  private readonly axes = element("span", { className: "wb-tab-axes" });
  private readonly files = element("datalist", { id: `wb-tab-files-${forms++}` });
  private readonly inputs = element("input", { placeholder: "generated", spellcheck: false, autocomplete: "off" });
  private readonly backward = element("input", { type: "checkbox" });
  private readonly run = element("button", { className: "wb-tab-primary", title: "Run to the end" }, "Run");
  private readonly debug = element("button", { title: "Start paused, to step and set breakpoints" }, "Debug");
  private readonly compare = element("select", { ariaLabel: "Compare with…", title: "Find where the two part ways" });
  private sizes = new Map<string, HTMLInputElement>();
  private filledFrom = "";
  private offered = "";

  /** `neighbours` gives the names of the other files in the model's folder. */
  constructor(
    private readonly submit: (options: Options) => void,
    private readonly neighbours: () => Promise<string[]>,
  ) {
    const aboutInputs = "A tensor file, relative to the model's folder. Without one, inputs are made from a fixed seed";
    this.node = element(
      "form",
      { className: "wb-tab-form", hidden: true, ariaLabel: "How to run the model" },
      this.axes,
      element("label", { className: "wb-tab-inputs", title: aboutInputs }, "Inputs file", this.inputs),
      this.files,
      element("label", { title: "Also send gradients back from every float output" }, this.backward, "Backward"),
      element("span", { className: "wb-tab-buttons" }, this.run, this.debug, this.compare),
    );
    this.node.onsubmit = (event) => {
      event.preventDefault();
      submit(this.options(event.submitter === this.debug));
    };
    this.inputs.setAttribute("list", this.files.id);
    this.inputs.oninput = () => this.lockSizes();
    this.inputs.onfocus = this.compare.onfocus = this.compare.onpointerenter = () => this.offerFiles();
    this.compare.onchange = () => this.startComparison();
  }

  show({ options, axes, progress }: State): void {
    this.node.hidden = options === null;
    if (options && !this.offered) void this.offerFiles();
    this.run.disabled = this.debug.disabled = this.compare.disabled = progress !== null;
    // What is typed during a run stays: the fields are filled only when the kernel has news about them.
    const source = JSON.stringify([options, axes.map(([name]) => name)]);
    if (options && source !== this.filledFrom) this.fill(options, axes);
    this.filledFrom = source;
    for (const [name, size] of axes) this.sizes.get(name)?.setAttribute("placeholder", String(size ?? "auto"));
  }

  private async offerFiles(): Promise<void> {
    const names = await this.neighbours().catch(() => []);
    if (JSON.stringify(names) === this.offered) return; // A list that is open would close.
    this.offered = JSON.stringify(names);
    const [models, tensors] = [MODEL_FILE, TENSOR_FILE].map((kind) => names.filter((name) => kind.test(name)));
    const option = (value: string, text = value) => element("option", { value }, text);
    this.files.replaceChildren(...tensors.map((name) => option(name)));
    this.compare.replaceChildren(
      element("option", { value: "", hidden: true }, "Compare with…"),
      ...["onnxruntime", ...models, ...tensors].map((name) => option(name)),
      option(ANOTHER_FILE, "Another file…"),
    );
  }

  private async startComparison(): Promise<void> {
    const chosen = this.compare.value;
    this.compare.value = "";
    if (!this.node.reportValidity()) return;
    const label = "A model, a saved trace or a tensor file, relative to the model's folder";
    const asking = { title: "Compare with another file", label, okLabel: "Compare" };
    const reference = chosen === ANOTHER_FILE ? (await InputDialog.getText(asking)).value?.trim() : chosen;
    if (reference) this.submit({ ...this.options(false), reference });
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
      reference: "",
    };
  }
}
