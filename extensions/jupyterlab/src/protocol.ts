// What the page and workbench/views/jupyter/tab.py say to each other.
import { PageConfig } from "@jupyterlab/coreutils";
import { type Kernel, KernelMessage } from "@jupyterlab/services";

/** The kernel of the environment that JupyterLab runs in, which is the one that brought this extension. */
export const KERNEL = { name: "python3" };

const MIME_TYPE = "application/vnd.workbench.tab+json";

// The only code that is ever sent. A request travels beside it as metadata, so a file name cannot become code.
// The working folder leaves the search path first, or an onnx.py beside the model would be imported.
const CODE = `import sys
sys.path[:] = filter(None, sys.path)
from workbench.views.jupyter.tab import answer
answer(get_ipython().kernel.get_parent()["metadata"]["workbench"])`;

export type Options = {
  sizes: Record<string, number>;
  inputs: string;
  backward: boolean;
  paused: boolean;
  /** What to compare with: "onnxruntime", or a file relative to the model's folder. Empty for a plain run. */
  reference: string;
};

/** `path` is relative to the server's root. */
export type Request = { path: string } & ({ kind: "open" | "tour" } | { kind: "run"; options: Options });

/** All that a tab shows. */
export type State = {
  /** Null while there is nothing to run: a saved trace, or a file that has not been read. */
  options: Options | null;
  /** The dynamic axes, each with the size that it had in the run. */
  axes: [string, number | null][];
  /** The id of the widget. */
  viewer: string | null;
  progress: string | null;
  error: string | null;
};

export type Tour = { path: string; error?: undefined } | { error: string };

/** Resolves when the kernel is done. Its answers come as messages, which `answerIn` picks out. */
export async function ask(kernel: Kernel.IKernelConnection, request: Request): Promise<void> {
  const workbench = { ...request, root: PageConfig.getOption("serverRoot") };
  const content = { code: CODE, store_history: false, stop_on_error: false, allow_stdin: false };
  const reply = (await kernel.requestExecute(content, true, { workbench }).done).content;
  if (reply.status !== "error") return;
  const advice = reply.ename === "ModuleNotFoundError" ? " Install Workbench in that kernel's environment." : "";
  throw new Error(`Workbench failed in the kernel "${kernel.name}". ${reply.ename}: ${reply.evalue}.${advice}`);
}

export function answerIn<T extends State | Tour>(message: KernelMessage.IMessage): T | undefined {
  return KernelMessage.isDisplayDataMsg(message) ? (message.content.data[MIME_TYPE] as T | undefined) : undefined;
}
