// Plays what a notebook has saved of its viewers. See workbench/views/jupyter/saved.py.
import { html } from "./dom";
import { asText, pack, unpackText } from "./packing";
import { Run } from "./run";
import type { Scene, Steps } from "./scene";
import { shieldKeys } from "./shortcuts";
import { type Kernel, Store } from "./store";
import { Viewer } from "./viewer";

const VERSION = 1;
const MOST_BYTES = 2 ** 20;
const NOTE = "Saved with the notebook: steps and counters play. Run the cell to see values.";
const REFUSAL = "A saved notebook does not hold this. Run the cell to see it.";

interface Saved {
  version: number;
  /** `steps` are those that a debugger took after its scene was made. */
  runs: { scene: string; steps?: string; cursor: number; selection: string | null; height: number; isSized: boolean }[];
}

const noKernel: Kernel = { ask: () => Promise.reject(new Error(REFUSAL)), report() {}, select() {} };

/** Leaves on a debugger's element what JupyterLab is to save of it: see extensions/jupyterlab/src/output.ts. */
export async function noteProgress(root: HTMLElement, packedScene: BufferSource, { run, selection }: Store) {
  if (run.scene.paged) return;
  const { cursor, ended, findings } = run;
  const taken = pack({ start: run.scene.first, steps: run.steps, ended, findings } satisfies Steps);
  const [scene, steps] = [await asText(new Blob([packedScene])), await asText(await taken)];
  if (scene.length + steps.length <= MOST_BYTES) Object.assign(root, { progress: { scene, steps, cursor, selection } });
}

/** `host` has the picture, and keeps it unless every run can be played. Resolves to what ends the viewers. */
export async function playSaved(host: HTMLElement, { version, runs }: Saved): Promise<() => void> {
  if (version !== VERSION || !runs.length) return () => {};
  const stores = await Promise.all(
    runs.map(async ({ scene, steps, cursor, selection }) => {
      const store = new Store(new Run(await unpackText<Scene>(scene)), noKernel);
      if (steps) store.run.extend(await unpackText<Steps>(steps));
      store.run.seek(cursor);
      store.select(selection, true);
      return store;
    }),
  );
  const roots = runs.map(({ height, isSized }) =>
    html("div", { class: "wb", "data-sized": isSized, style: `height: ${Number(height)}px` }),
  );
  const viewers = stores.map((store, index) => new Viewer(roots[index], store));
  host.replaceChildren(html("p", { class: "wb-saved-note" }, NOTE), ...roots);
  const unshield = shieldKeys(host);
  return () => {
    unshield();
    for (const viewer of viewers) viewer.dispose();
  };
}
