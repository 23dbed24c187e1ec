// Fetching what the scene of a large run leaves out. See workbench/views/paging.py.
import { nameGroups } from "./graph/groups";
import { unpackText } from "./packing";
import type { Run } from "./run";
import type { Box, Drawing, Steps } from "./scene";
import type { Kernel } from "./store";

const MOST_SECTIONS_KEPT = 24;
const MOST_ASKED_AT_ONCE = 2;
const RETRY_MILLISECONDS = 2000;

/** The steps, a page at a time. Once they are all here the run plays like any other, with no kernel. */
export async function fetchSteps(run: Run, kernel: Kernel, onPage = () => {}): Promise<void> {
  while (run.isPaging) {
    const page = await kernel.ask<{ steps: string; last: number }>("page", { scope: run.scope, start: run.held + 1 });
    run.addPage(await unpackText<Steps>(page.steps), page.last);
    onPage();
  }
}

/** The layouts of groups and sections. Sections that were fetched long ago are let go, so that opening stays quick. */
export class Layouts {
  /** Counts the changes to the drawings. */
  version = 0;
  private readonly asked = new Set<Drawing>();
  private readonly kept = new Map<Drawing, Drawing>();

  constructor(
    private readonly kernel: Kernel,
    private readonly onChange: (error?: Error) => void,
  ) {}

  /** `inUse` are the boxes whose layouts must stay. */
  async fetch(box: Box, inUse: () => Box[]): Promise<void> {
    const inside = insideOf(box);
    if (inside.lacks === undefined || this.asked.has(inside) || this.asked.size >= MOST_ASKED_AT_ONCE) return;
    this.asked.add(inside);
    try {
      const { run, variant, path } = box;
      const fetched = await this.kernel.ask<Drawing>("inside", { scope: run.scope, variant, path });
      nameGroups(fetched, box);
      if (box.rows && !fetched.boxes.some(({ rows }) => rows)) this.kept.set(inside, { ...inside });
      Object.assign(inside, fetched, { lacks: undefined });
      this.letGo(new Set([inside, ...inUse().map(insideOf)]));
      this.asked.delete(inside);
      this.version++;
      this.onChange();
    } catch (error) {
      setTimeout(() => this.asked.delete(inside), RETRY_MILLISECONDS);
      this.onChange(error as Error);
    }
  }

  private letGo(staying: Set<Drawing>): void {
    for (const [inside, outline] of this.kept) {
      if (this.kept.size <= MOST_SECTIONS_KEPT || staying.has(inside)) continue;
      Object.assign(inside, outline);
      this.kept.delete(inside);
    }
  }
}

/** The scene's own, of which a box on screen may hold a copy. */
function insideOf({ run, variant, path }: Box): Drawing {
  const groupsOf = (drawing: Drawing) => drawing.boxes.filter(({ inside }) => inside);
  return path.reduce((at, index) => groupsOf(at)[index].inside as Drawing, run.scene.drawings[variant] as Drawing);
}
