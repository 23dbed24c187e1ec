// Notebook 7 takes its shortcuts before the viewer sees the key, so that → would leave it and "d d" delete its cell.

/** Keeps all but the keys that save or run from the notebook. Returns what ends that. */
export function shieldKeys(root: HTMLElement): () => void {
  function onKey({ target, ctrlKey, metaKey, altKey, shiftKey, key }: KeyboardEvent): void {
    const isTheirs = ctrlKey || metaKey || altKey || (shiftKey && key === "Enter");
    // On the target itself, since a shortcut for whatever has the focus is found before any parent is looked at.
    if (target instanceof Element && root.contains(target))
      target.toggleAttribute("data-lm-suppress-shortcuts", !isTheirs);
  }
  window.addEventListener("keydown", onKey, true);
  return () => window.removeEventListener("keydown", onKey, true);
}
