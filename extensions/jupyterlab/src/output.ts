// A viewer in a notebook's output: the widget while its kernel has it, and else what the notebook has saved of it.
// See workbench/views/jupyter/saved.py.
import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import type { ISessionContext } from "@jupyterlab/apputils";
import { PageConfig, URLExt } from "@jupyterlab/coreutils";
import type { DocumentRegistry } from "@jupyterlab/docregistry";
import type { IRenderMime, IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { Panel, Widget } from "@lumino/widgets";
import { element } from "./dom";
import { WIDGET_VIEW } from "./session";

const SAVED = "application/vnd.workbench.saved+json";
const WIDGET_STATE = "application/vnd.jupyter.widget-state+json";
const BEFORE_WIDGETS = -20; // The lowest rank wins, and theirs is -10.
const PATIENCE_MILLISECONDS = 1000; // A kernel that is starting or busy does not say what it has.

interface ViewerModule {
  playSaved(host: HTMLElement, saved: unknown): Promise<() => void>;
}

/** See extensions/viewer/src/saved.ts. */
interface ViewerElement extends HTMLElement {
  progress?: object;
}

interface NotebookPanel extends Widget {
  content: { rendermime: IRenderMimeRegistry };
  context: DocumentRegistry.IContext<DocumentRegistry.IModel & { getMetadata(key: string): unknown }>;
}

let viewerModule: Promise<ViewerModule> | undefined;

/** The one that is installed beside this extension. No code is ever taken from a notebook. */
async function loadViewer(): Promise<ViewerModule> {
  const folder = URLExt.join(PageConfig.getOption("fullLabextensionsUrl"), "nn-workbench-jupyterlab/viewer");
  const read = async (name: string) => (await fetch(`${folder}/${name}`, { cache: "no-cache" })).text();
  const [script, textContent] = await Promise.all([read("viewer.js"), read("viewer.css")]);
  const loaded = await import(
    /* webpackIgnore: true */ URL.createObjectURL(new Blob([script], { type: "text/javascript" }))
  );
  document.head.append(element("style", { textContent }));
  return loaded;
}

async function kernelHas(session: ISessionContext, widgetId: string): Promise<boolean> {
  await session.ready;
  const kernel = session.session?.kernel;
  if (!kernel) return false;
  if (kernel.hasComm(widgetId)) return true;
  const { content } = await kernel.requestCommInfo({ target_name: "jupyter.widget" });
  return content.status === "ok" && widgetId in content.comms;
}

class Output extends Panel implements IRenderMime.IRenderer {
  private latest = 0;
  private live: IRenderMime.IMimeModel | null = null;
  private isSaving = false;

  constructor(private readonly notebook: NotebookPanel) {
    super();
    notebook.context.saveState.connect(this.onSave, this);
  }

  /** The notebook does not wait for it. */
  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    if (!this.isSaving) void this.render(model, ++this.latest);
  }

  override dispose(): void {
    this.latest++;
    super.dispose();
  }

  private async render(model: IRenderMime.IMimeModel, turn: number): Promise<void> {
    this.live = null;
    const hasWidget = this.hasWidget(model).catch(() => false);
    const impatient = new Promise((resolve) => setTimeout(resolve, PATIENCE_MILLISECONDS, false));
    if (!(await Promise.race([hasWidget, impatient])) && turn === this.latest) this.showSaved(model);
    if (!(await hasWidget) || turn !== this.latest) return;
    const renderer = this.notebook.content.rendermime.createRenderer(WIDGET_VIEW);
    this.replace(renderer);
    this.live = model;
    await renderer.renderModel(model);
  }

  private async hasWidget({ data, trusted }: IRenderMime.IMimeModel): Promise<boolean> {
    const { model, sessionContext } = this.notebook.context;
    const id = (data[WIDGET_VIEW] as { model_id?: string } | undefined)?.model_id;
    if (!id || !trusted) return false; // A widget brings its own code.
    // Controls with no viewer among them are drawn from the state that ipywidgets may have saved.
    const saved = model.getMetadata("widgets") as Record<string, { state?: object } | undefined> | undefined;
    return (!data["image/svg+xml"] && id in (saved?.[WIDGET_STATE]?.state ?? {})) || kernelHas(sessionContext, id);
  }

  private showSaved({ data }: IRenderMime.IMimeModel): void {
    const [picture, alt] = [data["image/svg+xml"], String(data["text/plain"] ?? "")];
    const note = picture ? "Saved as a picture. Run the cell to play it and see values." : "Run the cell to see this.";
    const node = element("div", { className: "wb-saved" }, element("p", { className: "wb-saved-note" }, note));
    // In an img, SVG runs no script and makes no request, so a notebook that is not trusted may show it.
    if (picture) node.append(element("img", { alt, src: `data:image/svg+xml,${encodeURIComponent(String(picture))}` }));
    else if ((data[SAVED] as { isSummarised?: boolean })?.isSummarised) node.append(element("pre", {}, alt));
    const widget = new Widget({ node });
    this.replace(widget);
    viewerModule ??= loadViewer();
    viewerModule
      .then((viewer) => viewer.playSaved(node, data[SAVED]))
      .then((end) => (widget.isDisposed ? end() : widget.disposed.connect(end)))
      .catch((error) => console.warn("Workbench cannot play a saved run, and shows its picture.", error));
  }

  /** A debugger goes on after its output was made, and is saved as far as it has come. */
  private onSave(_: unknown, state: DocumentRegistry.SaveState): void {
    const [viewers, data] = [this.node.querySelectorAll<ViewerElement>(".wb"), this.live?.data];
    const saved = data?.[SAVED] as { runs: Record<string, string | number>[] } | undefined;
    if (state !== "started" || saved?.runs.length !== viewers.length) return;
    if (![...viewers].some(({ progress }) => progress)) return;
    const runs = saved.runs.map((run, index) => ({ ...run, ...viewers[index].progress }));
    this.isSaving = true;
    this.live?.setData({ data: { ...data, [SAVED]: { ...saved, runs } } });
    this.isSaving = false;
  }

  private replace(widget: Widget): void {
    this.widgets[0]?.dispose();
    this.addWidget(widget);
  }
}

export const outputPlugin: JupyterFrontEndPlugin<void> = {
  id: "nn-workbench-jupyterlab:output",
  description: "Plays the viewers of a saved notebook without their kernel.",
  autoStart: true,
  activate(app) {
    app.docRegistry.addWidgetExtension("Notebook", {
      createNew(widget) {
        const notebook = widget as NotebookPanel;
        const factory = { safe: true, mimeTypes: [SAVED], createRenderer: () => new Output(notebook) };
        notebook.content.rendermime.addFactory(factory, BEFORE_WIDGETS);
      },
    });
  },
};
