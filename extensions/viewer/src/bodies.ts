// The runs inside If, Loop, Scan and function nodes. One is fetched when it is opened or entered, and not before.
import { unpackText } from "./packing";
import { fetchSteps } from "./paging";
import { type Link, Run } from "./run";
import type { Scene } from "./scene";
import type { Kernel } from "./store";

/** A step of a run at any depth. */
export type Place = [run: Run, cursor: number];
export type Way = "over" | "into" | "out" | "back";

const RUNS_KEPT_PER_NODE = 8;

export class Bodies {
  /** The keys of the open groups and bodies are in the Store. By those keys: what each open body shows. */
  shown = new Map<string, Run[]>();
  /** By the same keys: the iteration that the user chose. Otherwise it is the latest. */
  readonly chosen = new Map<string, number>();
  private readonly fetched = new WeakMap<Run, Map<number, Map<string, Run | Promise<Run>>>>();

  constructor(private readonly kernel: Kernel) {}

  /** The run itself if it is here already. */
  get(outer: Run, link: Link): Run | Promise<Run> {
    const [runs, key] = [this.runsOf(outer, link.node), keyOf(link)];
    const fetch = async () => {
      try {
        const { scene } = await this.kernel.ask<{ scene: string }>("body", { scope: outer.scopeWith(link) });
        const run = new Run(await unpackText<Scene>(scene), outer, link);
        await fetchSteps(run, this.kernel);
        runs.set(key, run);
        return run;
      } catch (error) {
        runs.delete(key);
        throw error;
      }
    };
    const run = runs.get(key) ?? fetch();
    runs.delete(key);
    runs.set(key, run);
    if (runs.size > RUNS_KEPT_PER_NODE) runs.delete(runs.keys().next().value as string);
    return run;
  }

  /** For a run that a debugger has left before its end, and that may have gone on since. */
  forget({ outer, link }: Run): void {
    if (outer && link) this.runsOf(outer, link.node).delete(keyOf(link));
  }

  /**
   * Brings `shown` up to date if all that it needs is here, so that the drawing changes in one go. If not, it gives
   * what is on its way, by the key of the body.
   */
  refresh(frame: Run, open: Set<string>): Map<string, Promise<Run>> {
    const [shown, missing] = [new Map<string, Run[]>(), new Map<string, Promise<Run>>()];
    const { trail } = frame;
    const visit = (outer: Run) => {
      for (const node of outer.holders) {
        const key = outer.keyOf(node);
        if (!open.has(key)) continue;
        const entered = trail.find((run) => run.outer === outer && run.link?.node === node);
        const ran = entered?.link ?? outer.linkTo(node, this.chosen.get(key));
        const runs = Array.from({ length: outer.scene.nodes[node].branches ?? 0 }, (_, branch) =>
          ran?.branch === branch ? (entered ?? this.get(outer, ran)) : this.get(outer, unrun(node, branch)),
        );
        for (const run of runs) {
          if (run instanceof Promise) missing.set(key, run);
          else {
            if (run !== entered) run.seek(run.last);
            visit(run);
          }
        }
        shown.set(key, runs as Run[]);
      }
    };
    visit(trail[0]);
    const isSame = ([key, runs]: [string, Run[]]) => runs.every((run, at) => this.shown.get(key)?.[at] === run);
    if (!missing.size && !(shown.size === this.shown.size && [...shown].every(isSame))) this.shown = shown;
    return missing;
  }

  /** In a recorded run, as a Debugger moves in Python. */
  async walk([run, cursor]: Place, way: Way): Promise<Place> {
    if (way === "out") return run.outer && run.link ? [run.outer, run.link.step] : [run, cursor];
    const back = way === "back";
    while (run.outer && run.link && (back ? cursor <= run.start : cursor >= run.last)) {
      const link = run.outer.linkBeside(run.link, back ? -1 : 1);
      if (!link) return [run.outer, run.link.step - Number(back)];
      run = await this.get(run.outer, link);
      cursor = back ? run.last : run.start;
    }
    const first = way === "into" ? run.linkInto(cursor + 1) : undefined;
    if (!first) return [run, cursor + (back ? -1 : 1)];
    const inner = await this.get(run, first);
    return [inner, inner.start];
  }

  private runsOf(outer: Run, node: number) {
    const byNode = this.fetched.get(outer) ?? new Map<number, Map<string, Run | Promise<Run>>>();
    const runs = byNode.get(node) ?? new Map<string, Run | Promise<Run>>();
    this.fetched.set(outer, byNode.set(node, runs));
    return runs;
  }
}

export function unrun(node: number, branch: number): Link {
  return { node, branch, step: -1, run: 0, iteration: 0, backward: false };
}

function keyOf({ branch, step, run }: Link): string {
  return `${branch} ${step} ${run}`;
}
