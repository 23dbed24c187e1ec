// A document that the browser neither reads nor writes. Only the kernel touches the file, which may be gigabytes.
import { DocumentModel, type DocumentRegistry } from "@jupyterlab/docregistry";

class UnreadModel extends DocumentModel {
  override get readOnly(): boolean {
    return true;
  }

  override set readOnly(_: boolean) {}

  // With "Save Widget State Automatically" on, the widget manager would mark it as changed, and autosave would follow.
  override get dirty(): boolean {
    return false;
  }

  override set dirty(_: boolean) {}

  /** The widget manager looks here for the widgets that a notebook has saved. */
  getMetadata(): undefined {}
}

export const unreadModelFactory: DocumentRegistry.IModelFactory<UnreadModel> = {
  name: "workbench",
  contentType: "file",
  fileFormat: null,
  isDisposed: false,
  dispose() {},
  createNew: () => new UnreadModel(),
  preferredLanguage: () => "python",
};

/** JupyterLab copies each file that it opens into .ipynb_checkpoints, and would save this one as empty. */
export function leaveFileAlone(context: DocumentRegistry.Context): void {
  context.listCheckpoints = async () => [];
  context.createCheckpoint = async () => ({ id: "", last_modified: "" });
  context.save = async () => {};
  context.saveAs = async () => false;
}
