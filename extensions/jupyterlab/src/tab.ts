// The content of a tab: the form, a line for progress or an error, and the viewer.
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { PathExt } from "@jupyterlab/coreutils";
import type { DocumentRegistry } from "@jupyterlab/docregistry";
import type { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import type { Contents, Kernel, KernelMessage } from "@jupyterlab/services";
import { Panel, Widget } from "@lumino/widgets";
import { element } from "./dom";
import { Form } from "./form";
import { answerIn, ask, type Options, type State } from "./protocol";
import { hostWidgets, kernelOf } from "./session";
import { Stage } from "./stage";

const STARTING = "Starting a kernel";
const ENDED: Partial<Record<Kernel.Status, string>> = {
  autorestarting: "The kernel died, as happens when a run needs more memory than there is.",
  restarting: "The kernel was restarted.",
  dead: "The kernel was shut down.",
};

export class Tab extends Panel {
  private readonly form = new Form(
    (options) => void this.request(options),
    () => this.neighbours(),
  );
  private readonly message = element("span", { className: "wb-tab-message" });
  private readonly stop = element("button", { onclick: () => this.kernel?.interrupt() }, "Stop");
  private readonly retry = element("button", { onclick: () => this.request() }, "Try again");
  private readonly notice = element("div", { className: "wb-tab-notice" }, this.message, this.stop, this.retry);
  private readonly stage: Stage;
  private state: State = { options: null, axes: [], viewer: null, progress: STARTING, error: null };
  private opened = false;
  private hosting = false;

  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly context: DocumentRegistry.Context,
    private readonly rendermime: IRenderMimeRegistry,
  ) {
    super();
    this.addClass("wb-tab");
    this.node.tabIndex = -1;
    this.stage = new Stage(rendermime, () => this.handKeysToViewer());
    for (const node of [this.form.node, this.notice]) this.addWidget(new Widget({ node }));
    this.addWidget(this.stage);
    this.present({});
    // Every answer is followed, and not only those to this tab: a run goes on through a reload of the page.
    context.sessionContext.iopubMessage.connect(this.onMessage, this);
    context.sessionContext.statusChanged.connect(this.onStatus, this);
    context.sessionContext.sessionChanged.connect(this.onSession, this);
  }

  protected override onAfterAttach(): void {
    void this.openOnceSeen();
  }

  protected override onAfterShow(): void {
    void this.openOnceSeen();
  }

  protected override onActivateRequest(): void {
    (this.stage.viewer ?? this.node).focus();
  }

  private get kernel(): Kernel.IKernelConnection | null | undefined {
    return this.context.sessionContext.session?.kernel;
  }

  /** A restored workspace may have many models in the background, and each would take a kernel and a run. */
  private async openOnceSeen(): Promise<void> {
    await Promise.all([this.app.restored, this.context.ready]);
    if (this.opened || !this.isVisible) return;
    this.opened = true;
    await this.request();
  }

  /** Without options, the kernel shows what it has already, or else runs the model as it last did. */
  private async request(options?: Options): Promise<void> {
    this.present({ progress: this.kernel ? "Waiting for the kernel" : STARTING, error: null });
    try {
      const kernel = await kernelOf(this.context);
      if (!this.hosting) hostWidgets(this.context, this.rendermime);
      this.hosting = true;
      const path = this.context.localPath;
      await ask(kernel, options ? { kind: "run", path, options } : { kind: "open", path });
    } catch (error) {
      // If the kernel ended, onStatus has said so in better words.
      if (this.state.progress) this.present({ progress: null, error: (error as Error).message });
    }
  }

  private onMessage(_: unknown, message: KernelMessage.IMessage): void {
    const state = answerIn<State>(message);
    if (state && this.hosting) this.present(state);
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    const error = ENDED[status];
    if (error) this.present({ viewer: null, progress: null, error });
  }

  /** A session that is shut down from the list of running kernels goes without a last status. */
  private onSession(): void {
    if (this.hosting && !this.kernel) this.onStatus(null, "dead");
  }

  private present(news: Partial<State>): void {
    if (this.isDisposed) return;
    this.state = { ...this.state, ...news };
    const { options, viewer, progress, error } = this.state;
    // A button that is disabled or hidden would drop the focus out of the tab.
    if (progress && this.node.querySelector(".wb-tab-buttons :focus, .wb-tab-notice :focus")) this.node.focus();
    this.form.show(this.state);
    this.notice.hidden = !progress && !error;
    this.notice.role = error ? "alert" : "status";
    this.message.textContent = error ?? `${progress}…`;
    this.stop.hidden = !progress || !options || !this.kernel;
    this.retry.hidden = !error || options !== null;
    this.stage.display(viewer);
  }

  private handKeysToViewer(): void {
    if (document.activeElement === this.node) this.stage.viewer?.focus();
  }

  private async neighbours(): Promise<string[]> {
    const folder = await this.app.serviceManager.contents.get(PathExt.dirname(this.context.path), { content: true });
    const names = (folder.content as Contents.IModel[]).map(({ name }) => name);
    return names.filter((name) => name !== PathExt.basename(this.context.path)).sort();
  }
}
