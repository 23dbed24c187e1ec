// The entry point for anywidget: it joins a Store to the widget's model. See workbench/views/jupyter/widget.py.
import "./styles/viewer.css";
import { offerChoices } from "./choices";
import { Connection, type Model } from "./connection";
import { html } from "./dom";
import { unpack } from "./packing";
import { Run } from "./run";
import { noteProgress } from "./saved";
import type { DebuggerStatus, Scene, Steps } from "./scene";
import { shieldKeys } from "./shortcuts";
import { Store } from "./store";
import { Viewer } from "./viewer";

const SETTLING_MILLISECONDS = 300;
const REDRAW_MILLISECONDS = 2000; // A cell that is moved is removed, and then drawn again.

async function draw(model: Model, el: HTMLElement): Promise<() => void> {
  let edition = model.get("_edition");
  // Kept as they come: to ask for steps that were missed, it would have to wait for a busy kernel.
  const arrived: { edition: number; parts: BufferSource[] }[] = [];
  const keepSteps = () => arrived.push({ edition: model.get("_edition"), parts: model.get("_latest") });
  keepSteps();
  model.on("change:_latest", keepSteps);
  const kernel = new Connection(model);
  const store = new Store(new Run(await unpack<Scene>(model.get("_scene"))), kernel);
  const root = html("div", {
    class: "wb",
    "data-sized": model.get("_is_sized"),
    style: `height: ${model.get("_height")}px`,
  });

  let noting: ReturnType<typeof setTimeout> | undefined;
  let seen = { status: null as DebuggerStatus | null, address: "null", stop: "" };

  async function follow(): Promise<void> {
    let { run } = store;
    // The kernel may go on while this waits, and these belong together.
    const [current, status] = [model.get("_edition"), model.get("_status")];
    const parts = arrived.splice(0).flatMap((each) => (each.edition === current ? each.parts : []));
    const theirs = kernel.position();
    if (edition !== current) run = new Run(await unpack<Scene>(model.get("_scene")));
    const news = await Promise.all(parts.map(unpack<Steps>));
    if (!news.every((steps) => run.extend(steps)))
      run.extend(await kernel.ask<Steps>("steps", { start: run.last + 1 }));
    const cursor = kernel.yieldsTo(theirs) || run !== store.run ? theirs.cursor : run.cursor;
    if (run !== store.run || status !== seen.status || cursor !== run.cursor) await store.follow(run, cursor, status);
    edition = current;
    const stop = status?.at ? JSON.stringify([status.at, store.frame.scope, store.frame.cursor]) : "";
    const address = JSON.stringify(model.get("address"));
    const isNew = address !== seen.address && address !== JSON.stringify(store.address);
    if (status?.at && stop !== seen.stop) store.inspect(store.frame, status.at, true);
    else if (isNew) await store.selectAddress(model.get("address"));
    seen = { status, address, stop };
    const note = () => edition === model.get("_edition") && noteProgress(root, model.get("_scene"), store);
    clearTimeout(noting);
    if (status) noting = setTimeout(note, SETTLING_MILLISECONDS);
  }

  // Unpacking takes a moment, and changes must be applied in the order in which they came.
  function followInTurn(): void {
    store.following = store.following.then(follow).catch((error: Error) => store.update({ notice: error.message }));
  }
  kernel.onCaughtUp = followInTurn;
  for (const name of ["cursor", "address", "_moves", "_edition", "_latest", "_status"])
    model.on(`change:${name}`, followInTurn);
  followInTurn();
  await store.following;
  offerChoices(root, store);
  el.append(root);
  const viewer = new Viewer(root, store);
  const unshield = shieldKeys(root);
  return () => {
    viewer.dispose();
    unshield();
  };
}

// One for each widget on this page. It tells the kernel whether it is shown: see workbench/views/jupyter/visibility.py.
export default function widget() {
  let views = 0;
  let tell = (_kind: "drawn" | "removed" | "absent") => {};
  return {
    initialize({ model }: { model: Model }): void {
      tell = (kind) => {
        try {
          model.send({ kind });
        } catch {
          // The kernel is gone, or the notebook was closed.
        }
      };
      model.on("msg:custom", ({ rollCall }) => {
        if (rollCall && views) tell("drawn");
        else if (rollCall) setTimeout(() => views || tell("absent"), REDRAW_MILLISECONDS);
      });
    },
    render({ model, el, signal }: { model: Model; el: HTMLElement; signal: AbortSignal }): Promise<() => void> {
      if (!signal.aborted && ++views === 1) tell("drawn");
      signal.addEventListener("abort", () => --views || tell("removed"));
      return draw(model, el);
    },
  };
}
export { renderPage } from "./offline";
export { playSaved } from "./saved";
