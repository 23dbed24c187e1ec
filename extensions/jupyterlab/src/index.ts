// Makes Workbench the way that JupyterLab opens .onnx and .wbtrace files, and lets saved notebooks play.
import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { WidgetTracker } from "@jupyterlab/apputils";
import { ABCWidgetFactory, type DocumentRegistry, DocumentWidget } from "@jupyterlab/docregistry";
import { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { leaveFileAlone, unreadModelFactory } from "./document";
import { modelIcon, traceIcon } from "./icons";
import { outputPlugin } from "./output";
import { Tab } from "./tab";
import { tourPlugin } from "./tour";

const FACTORY = "Workbench";
const FILE_TYPES = [
  { name: "onnx", displayName: "ONNX Model", extensions: [".onnx"], icon: modelIcon },
  { name: "wbtrace", displayName: "Workbench Trace", extensions: [".wbtrace"], icon: traceIcon },
];

class TabFactory extends ABCWidgetFactory<DocumentWidget<Tab>> {
  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly rendermime: IRenderMimeRegistry,
  ) {
    const fileTypes = FILE_TYPES.map(({ name }) => name);
    super({
      name: FACTORY,
      modelName: unreadModelFactory.name,
      fileTypes,
      defaultFor: fileTypes,
      readOnly: true,
      shutdownOnClose: true,
    });
  }

  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget<Tab> {
    leaveFileAlone(context);
    const widget = new DocumentWidget({ context, content: new Tab(this.app, context, this.rendermime.clone()) });
    widget.title.icon = this.app.docRegistry.getFileTypesForPath(context.path)[0]?.icon;
    widget.toolbar.hide();
    return widget;
  }
}

const tabPlugin: JupyterFrontEndPlugin<void> = {
  id: "nn-workbench-jupyterlab:tab",
  description: "Opens ONNX models and saved traces in Workbench.",
  autoStart: true,
  requires: [IRenderMimeRegistry],
  optional: [ILayoutRestorer],
  activate(app, rendermime: IRenderMimeRegistry, restorer: ILayoutRestorer | null) {
    for (const type of FILE_TYPES) {
      app.docRegistry.addFileType({ ...type, fileFormat: "base64", mimeTypes: ["application/octet-stream"] });
    }
    const factory = new TabFactory(app, rendermime);
    app.docRegistry.addModelFactory(unreadModelFactory);
    app.docRegistry.addWidgetFactory(factory);

    const tracker = new WidgetTracker<DocumentWidget<Tab>>({ namespace: "workbench" });
    factory.widgetCreated.connect((_, widget) => {
      void tracker.add(widget);
      widget.context.pathChanged.connect(() => void tracker.save(widget));
    });
    void restorer?.restore(tracker, {
      command: "docmanager:open",
      args: ({ context }) => ({ path: context.path, factory: FACTORY }),
      name: ({ context }) => context.path,
    });
  },
};

export default [tabPlugin, tourPlugin, outputPlugin];
