// The entry point for anywidget: it joins a Store to the widget's model. See workbench/views/jupyter/widget.py.
import "./styles/viewer.css";
import { html } from "./dom";
import { unpack } from "./packing";
import { Run } from "./run";
import type { Address, DebuggerStatus, Scene, Steps } from "./scene";
import { type Kernel, Store } from "./store";
import { Viewer } from "./viewer";

const REPORT_MILLISECONDS = 200;
const STEPS_BEFORE_A_BURST = 20;
const REDRAW_MILLISECONDS = 2000; // A cell that is moved is removed, and then drawn again.

interface Traits {
  cursor: number;
  address: Address | null;
  _height: number;
  _scene: DataView<ArrayBuffer>;
  _edition: number;
  _latest: DataView<ArrayBuffer>;
  _status: DebuggerStatus | null;
}

interface Reply {
  id: string;
  answer?: unknown;
  error?: string;
  rollCall?: boolean;
}

interface Model {
  get<K extends keyof Traits>(name: K): Traits[K];
  set<K extends keyof Traits>(name: K, value: Traits[K]): void;
  save_changes(): void;
  send(message: object): void;
  on(event: string, listener: (reply: Reply) => void): void;
}

function kernelOf(model: Model): Kernel & { isBehind(): boolean } {
  const waiting = new Map<string, (reply: Reply) => void>();
  const view = Math.random().toString(36); // Every view of a widget hears every reply.
  let asked = 0;
  // Each message makes JupyterLab redraw its own bars, so a burst of steps is reported only now and then.
  // Single steps go at once: a late report would undo a cursor that the kernel has set in the meantime.
  let resting = 0;
  let inARow = 0;
  let unreported: (() => void) | null = null;
  model.on("change:cursor", () => {
    unreported = null; // What the kernel sets is newer.
  });
  function flush(): void {
    clearTimeout(resting);
    resting = unreported ? setTimeout(flush, REPORT_MILLISECONDS) : 0;
    unreported?.();
  }
  model.on("msg:custom", (reply) => {
    waiting.get(reply.id)?.(reply);
    waiting.delete(reply.id);
  });
  let unanswered = 0;
  const kernel: Kernel & { isBehind(): boolean } = {
    isBehind: () => unanswered > 0,
    ask: <T>(kind: string, parameters: object) =>
      new Promise<T>((resolve, reject) => {
        const id = `${view} ${asked++}`;
        waiting.set(id, (reply) => (reply.error ? reject(new Error(reply.error)) : resolve(reply.answer as T)));
        model.send({ id, kind, arguments: parameters });
      }),
    report(cursor) {
      // A debugger must be where the page is before its next command comes, and a trait may be sent late.
      if (model.get("_status")) {
        unanswered++;
        const settle = () => unanswered--;
        kernel.ask("cursor", { step: cursor }).then(settle, settle);
        return;
      }
      unreported = () => {
        unreported = null;
        model.set("cursor", cursor);
        model.save_changes();
      };
      inARow = resting ? inARow + 1 : 0;
      if (inARow < STEPS_BEFORE_A_BURST) flush();
    },
    select(address) {
      flush();
      model.set("address", address);
      model.save_changes();
    },
  };
  return kernel;
}

async function draw(model: Model, el: HTMLElement): Promise<() => void> {
  let edition = model.get("_edition");
  const kernel = kernelOf(model);
  let latest: Traits["_latest"] | undefined;
  const store = new Store(new Run(await unpack<Scene>(model.get("_scene"))), kernel);
  const root = html("div", { class: "wb", style: `height: ${model.get("_height")}px` });

  let seen = { status: null as DebuggerStatus | null, address: "null", stop: "" };

  async function follow(): Promise<void> {
    let { run } = store;
    // The kernel may go on while this waits, and these belong together.
    const [current, steps, status] = [model.get("_edition"), model.get("_latest"), model.get("_status")];
    const wanted = model.get("cursor");
    if (edition !== current) run = new Run(await unpack<Scene>(model.get("_scene")));
    if (latest !== steps && steps.byteLength && !run.extend(await unpack<Steps>(steps))) {
      run.extend(await store.kernel.ask<Steps>("steps", { start: run.last + 1 }));
    }
    const theirs = model.get("_status") === status ? model.get("cursor") : wanted;
    const cursor = kernel.isBehind() && run === store.run ? run.cursor : theirs;
    if (run !== store.run || status !== seen.status || cursor !== run.cursor) await store.follow(run, cursor, status);
    [edition, latest] = [current, steps];
    const stop = status?.at ? JSON.stringify([status.at, store.frame.scope, store.frame.cursor]) : "";
    const address = JSON.stringify(model.get("address"));
    const isNew = address !== seen.address && address !== JSON.stringify(store.address);
    if (status?.at && stop !== seen.stop) store.inspect(store.frame, status.at, true);
    else if (isNew) await store.selectAddress(model.get("address"));
    seen = { status, address, stop };
  }

  // Unpacking takes a moment, and changes must be applied in the order in which they came.
  const complain = (error: Error) => store.update({ notice: error.message });
  store.following = follow().catch(complain);
  for (const name of ["cursor", "address", "_edition", "_latest", "_status"]) {
    model.on(`change:${name}`, () => {
      store.following = store.following.then(follow).catch(complain);
    });
  }
  await store.following;
  el.append(root);
  const viewer = new Viewer(root, store);
  return () => viewer.dispose();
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
