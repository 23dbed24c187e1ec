// The launcher's card for the tour.
import type { JupyterFrontEnd, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette, Notification, showErrorMessage } from "@jupyterlab/apputils";
import { ILauncher } from "@jupyterlab/launcher";
import { modelIcon } from "./icons";
import { answerIn, ask, KERNEL, type Tour } from "./protocol";

const COMMAND = "workbench:open-tour";

/** The notebooks are in the Python package, so a kernel copies them. Returns the path of the tour. */
async function copyNotebooks(app: JupyterFrontEnd, folder: string): Promise<string> {
  const kernel = await app.serviceManager.kernels.startNew(KERNEL);
  let tour = { error: "The kernel gave no answer." } as Tour;
  kernel.iopubMessage.connect((_, message) => {
    tour = answerIn<Tour>(message) ?? tour;
  });
  try {
    await ask(kernel, { kind: "tour", path: folder });
  } finally {
    void kernel.shutdown();
  }
  if (tour.error !== undefined) throw new Error(tour.error);
  return tour.path;
}

async function openTour(app: JupyterFrontEnd, folder: string): Promise<unknown> {
  const notification = Notification.emit("Copying the Workbench notebooks…", "in-progress", { autoClose: false });
  try {
    return await app.commands.execute("docmanager:open", { path: await copyNotebooks(app, folder) });
  } catch (error) {
    void showErrorMessage("Cannot open the tour", error as Error);
  } finally {
    Notification.dismiss(notification);
  }
}

export const tourPlugin: JupyterFrontEndPlugin<void> = {
  id: "nn-workbench-jupyterlab:tour",
  description: "Offers the Workbench tour in the launcher.",
  autoStart: true,
  optional: [ILauncher, ICommandPalette],
  activate(app, launcher: ILauncher | null, palette: ICommandPalette | null) {
    app.commands.addCommand(COMMAND, {
      label: "Workbench Tour",
      caption: "Copy the Workbench notebooks into this folder, keeping any that are there, and open the tour",
      icon: ({ isPalette }) => (isPalette ? undefined : modelIcon),
      execute: ({ cwd }) => openTour(app, String(cwd ?? "")),
    });
    launcher?.add({ command: COMMAND, category: "Workbench", categoryRank: -1 });
    palette?.addItem({ command: COMMAND, category: "Workbench", args: { isPalette: true } });
  },
};
