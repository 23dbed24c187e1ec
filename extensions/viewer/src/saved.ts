// Plays what a notebook has saved of its viewers. See workbench/views/jupyter/saved.py.
import { html } from "./dom";
import { unpackText } from "./packing";
import { Run } from "./run";
import type { Scene } from "./scene";
import { type Kernel, Store } from "./store";
import { Viewer } from "./viewer";

const VERSION = 1;
const NOTE = "Saved with the notebook: steps and counters play. Run the cell to see values.";
const REFUSAL = "A saved notebook does not hold this. Run the cell to see it.";

interface Saved {
  version: number;
  runs: { scene: string; cursor: number; selection: string | null; height: number; isSized: boolean }[];
}

const noKernel: Kernel = { ask: () => Promise.reject(new Error(REFUSAL)), report() {}, select() {} };

/** `host` has the picture, and keeps it unless every run can be played. Resolves to what ends the viewers. */
export async function playSaved(host: HTMLElement, { version, runs }: Saved): Promise<() => void> {
  if (version !== VERSION || !runs.length) return () => {};
  const stores = await Promise.all(
    runs.map(async ({ scene, cursor, selection }) => {
      const store = new Store(new Run(await unpackText<Scene>(scene)), noKernel);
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
  return () => {
    for (const viewer of viewers) viewer.dispose();
  };
}
