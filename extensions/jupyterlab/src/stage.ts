// The area that holds the viewer, which is the same widget as in a notebook.
import { type IRenderMimeRegistry, MimeModel } from "@jupyterlab/rendermime";
import { Panel } from "@lumino/widgets";
import { WIDGET_VIEW } from "./session";

/** See extensions/viewer/src/choices.ts. */
interface ViewerElement extends HTMLElement {
  choices(): unknown;
  adopt(choices: unknown): Promise<void>;
}

export class Stage extends Panel {
  private wanted: string | null = null;
  private shown: string | null = null;
  /** The latest viewer, also once it is gone. */
  private before: ViewerElement | null = null;
  // The viewer is drawn some time after it is asked for.
  private readonly arrival = new MutationObserver(() => {
    const { before } = this;
    const coming = this.node.querySelector<ViewerElement>(".wb");
    this.before = coming ?? before;
    if (coming && before && coming !== before) void coming.adopt(before.choices());
    if (!this.viewer) return;
    this.arrival.disconnect();
    this.arrived();
  });

  constructor(
    private readonly rendermime: IRenderMimeRegistry,
    private readonly arrived: () => void,
  ) {
    super();
    this.addClass("wb-tab-stage");
  }

  get viewer(): HTMLElement | null {
    return this.node.querySelector("[data-workbench-ready]");
  }

  display(widgetId: string | null): void {
    this.wanted = widgetId;
    // A viewer fits the graph to its area, and that of a tab in the background is empty.
    if (this.wanted === this.shown || !this.isVisible) return;
    this.shown = this.wanted;
    this.widgets[0]?.dispose();
    if (this.shown === null) return;
    const renderer = this.rendermime.createRenderer(WIDGET_VIEW);
    this.addWidget(renderer);
    this.arrival.observe(this.node, { subtree: true, childList: true, attributeFilter: ["data-workbench-ready"] });
    void renderer.renderModel(new MimeModel({ data: { [WIDGET_VIEW]: { model_id: this.shown } }, trusted: true }));
  }

  protected override onAfterShow(): void {
    this.display(this.wanted);
  }
}
