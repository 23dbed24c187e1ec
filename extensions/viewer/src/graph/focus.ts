// What stands out in the drawing at this moment.
import { visibleFindings } from "../banner";
import type { Finding } from "../scene";
import type { Store } from "../store";
import type { Projection } from "./projection";

export class Focus {
  /** Boxes. */
  readonly current: number;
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
    private readonly projection: Projection,
  ) {
    const { run, lit } = store;
    const { boxOf, boxOfTensor } = projection;
    const boxOfAny = (tensor: number) => boxOfTensor.get(tensor) ?? -1;
    this.current = boxOf[run.step.node ?? -1] ?? -1;
    this.selected = projection.find(store.selection);
    for (const [field, index] of run.step.changes) {
      if (field === (run.cursor < 0 ? "label" : "produced")) this.touched.add(index);
    }
    for (const { node } of store.status?.breakpoints ?? []) this.breakpoints.add(projection.find(node));
    for (const finding of visibleFindings(store).toReversed()) {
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
