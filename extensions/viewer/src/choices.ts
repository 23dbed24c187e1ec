// Lets one viewer take over what the user chose in another, as when a tab runs its model again.
// The tab reaches it through the viewer's element: see extensions/jupyterlab/src/stage.ts.
import { colourings } from "./overlay";
import type { Store } from "./store";

type Choices = Pick<Store, "address" | "colouring" | "open" | "side" | "variant"> & { tab: Store["tab"] | null };

export function offerChoices(root: HTMLElement, store: Store): void {
  // A graph that has not run opens on the Node tab for want of another.
  const chosenTab = () => (store.run.last < 0 && store.tab === "Node" && !store.picked ? null : store.tab);
  Object.assign(root, {
    choices(): Choices {
      const { address, colouring, open, side, variant } = store;
      return { address, colouring, open, side, variant, tab: chosenTab() };
    },
    /** Before the viewer is first drawn. */
    async adopt({ address, colouring, open, side, variant, tab }: Choices): Promise<void> {
      if (store.ownTab) return; // A comparison opens on its verdict.
      const { scene, nodeNamed, tensorNamed } = store.run;
      store.update({ open: new Set([...store.open, ...open]), side });
      if (colourings(scene).includes(colouring)) store.update({ colouring });
      if (variant in scene.drawings) store.update({ variant });
      store.drawNow();
      // The file may have changed.
      if (address && (nodeNamed.has(address[0][0]) || tensorNamed.has(address[0][0])))
        await store.selectAddress(address);
      const isOffered = [...root.querySelectorAll("[role=tab]")].some(({ textContent }) => textContent === tab);
      if (tab && isOffered) store.update({ tab });
    },
  });
}
