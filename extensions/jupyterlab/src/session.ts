// The kernel behind a tab. It is a session at the file's path, so a reloaded page finds it again.
import { registerWidgetManager } from "@jupyter-widgets/jupyterlab-manager";
import type { DocumentRegistry } from "@jupyterlab/docregistry";
import type { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import type { Kernel } from "@jupyterlab/services";
import { KERNEL } from "./protocol";

export const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";

type NotebookContext = Parameters<typeof registerWidgetManager>[0];

/** Starts one if the file has none. */
export async function kernelOf(context: DocumentRegistry.Context): Promise<Kernel.IKernelConnection> {
  const { sessionContext } = context;
  await sessionContext.ready;
  try {
    const kernel = sessionContext.session?.kernel ?? (await sessionContext.changeKernel(KERNEL));
    if (!kernel) throw new Error("The kernel did not start.");
    return kernel;
  } catch (error) {
    // JupyterLab ends the kernel of a closed tab only if it had finished starting.
    if (context.isDisposed) await sessionContext.sessionManager.stopIfNeeded(context.path);
    throw error;
  }
}

/** Lets `rendermime` draw the widgets of the context's kernel, which must have started. */
export function hostWidgets(context: DocumentRegistry.Context, rendermime: IRenderMimeRegistry): void {
  const registration = registerWidgetManager(context as NotebookContext, rendermime, [].values());
  context.disposed.connect(() => registration.dispose());
}
