// What stands out in the drawing at this moment.
import { visibleFindings } from "../banner";
import type { Finding } from "../scene";
import type { Store } from "../store";
import type { Projection } from "./projection";

export class Focus {
  /** Boxes. */
  readonly current: number;
  /** Those that fire in this step, on any worker, and the one whose body the run stands in. */
  readonly running = new Set<number>();
  readonly entered: number;
  readonly edited = new Set<number>();
  readonly selected: number;
  readonly litBoxes = new Set<number>();
  readonly dimmed = new Set<number>();
  readonly breakpoints = new Set<number>();
  readonly severities = new Map<number, Finding["severity"]>();
  /** Nodes, and then tensors. */
  readonly litNodes = new Set<number>();
  readonly litTensors = new Set<number>();
  readonly touched = new Set<number>();

  private readonly progress = new Map<number, ReturnType<Projection["progressOf"]>>();

  constructor(
    store: Store,
    readonly projection: Projection,
  ) {
    const { run, boxOf, boxOfTensor } = projection;
    const lit = run.outer ? null : store.lit;
    const boxOfAny = (tensor: number) => boxOfTensor.get(tensor) ?? -1;
    const isFrame = run === store.frame;
    this.current = (isFrame ? boxOf[run.fired ?? -1] : -1) ?? -1;
    this.entered = boxOf[store.frame.trail.find((inner) => inner.outer === run)?.link?.node ?? -1] ?? -1;
    this.selected = projection.find(store.selectedIn(run));
    for (const step of isFrame && (!run.outer || run.cursor > run.start) ? run.together() : []) {
      const { node = -1, changes } = run.stepAt(step);
      this.running.add(boxOf[node]);
      for (const [field, index] of changes) if (field === (step < 0 ? "label" : "produced")) this.touched.add(index);
    }
    for (const { node } of store.breakpointsIn(run)) this.breakpoints.add(projection.find(node));
    for (const [tensor, step] of run.editedAt)
      if (step <= run.cursor) this.edited.add(boxOf[run.writerOf[tensor]] ?? boxOfAny(tensor));
    // An edit inside a body is no step of the run around it until that node is done.
    for (const address of store.status?.edits ?? []) {
      const isOurs = run.trail.slice(1).every(({ link }, depth) => {
        const [name, iteration] = address[depth] ?? [];
        return name === run.path[depth] && iteration === link?.iteration;
      });
      if (isOurs && run.hasRun && address.length > run.path.length + 1)
        this.edited.add(projection.find(address[run.path.length][0]));
    }
    for (const finding of (run.outer ? run.findings.filter(() => run.hasRun) : visibleFindings(store)).toReversed()) {
      if (finding.phase !== "dims" && finding.step > run.cursor) continue;
      this.severities.set(boxOf[finding.node] ?? boxOfAny(finding.tensor), finding.severity);
    }
    if (!lit) return;
    this.litBoxes.add(boxOf[lit.node]);
    if (lit.node >= 0) this.litNodes.add(lit.node);
    for (const tensor of lit.path) {
      const primal = run.scene.tensors[tensor].primal ?? tensor;
      this.litTensors.add(tensor).add(primal);
      this.litNodes.add(run.writerOf[primal]);
      this.litBoxes.add(boxOf[run.writerOf[tensor]]).add(boxOfAny(primal));
    }
    for (const node of lit.waiting) if (!this.litBoxes.has(boxOf[node])) this.dimmed.add(boxOf[node]);
  }

  /** Kept, since a group may hold thousands of nodes and many edges lead to it. */
  progressOf(box: number): ReturnType<Projection["progressOf"]> {
    const progress = this.progress.get(box) ?? this.projection.progressOf(box);
    this.progress.set(box, progress);
    return progress;
  }
}
