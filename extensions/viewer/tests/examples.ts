// Small made-up scenes, and seeded random numbers.
import { Run } from "../src/run";
import type { Box, Change, Drawing, Edge, Frame, Scene, Step } from "../src/scene";

export function randomNumbers(seed: number): (below: number) => number {
  let state = seed + 1;
  return (below) => {
    state = (state * 48271) % 2147483647;
    return state % below;
  };
}

export function box(kind: Box["kind"], name: string, frame: Frame, more: Partial<Box> = {}): Box {
  return { kind, name, title: name, lines: [name], family: "other", members: [], tensors: [0], frame, ...more } as Box;
}

export function edge(boxes: Box[], source: number, target: number): Edge {
  const [[x0, y0, width0, height0], [x1, y1, width1]] = [boxes[source].frame, boxes[target].frame];
  const [start, end] = [
    [x0 + width0 / 2, y0 + height0],
    [x1 + width1 / 2, y1],
  ];
  return { source, target, tensor: 0, ports: [], points: [...start, ...start, ...end, ...end], label: null } as Edge;
}

/** The steps of a chain of nodes: the start, and then one for each. */
export function chainSteps(length: number): Step[] {
  const ready = (node: number): Change[] => (node < length ? [["state", node, "waiting", "ready"]] : []);
  const fired = Array.from(
    { length },
    (_, node): Step => ({
      ...{ phase: "forward", lines: 0, node },
      changes: [["state", node, "ready", "done"], ["produced", node, [0, 0], [4, 1]], ...ready(node + 1)],
    }),
  );
  return [{ phase: "dims", lines: 0, changes: [] }, { phase: "forward", lines: 0, changes: ready(0) }, ...fired];
}

export function chain(length: number, more: Partial<Scene> = {}, plain?: Drawing): Run {
  const numbers = [...Array(length).keys()];
  return new Run({
    title: "chain",
    first: -1,
    planned: { forward: length },
    order: { policy: "file", reason: "", workers: 1, measured: false },
    nodes: numbers.map((node) => ({ name: `n${node}`, op: "Relu", backward: false, origin: -1, outputs: [node] })),
    ports: numbers.slice(1).map((node) => [node, 0, node - 1, 4]),
    tensors: numbers.map((tensor) => ({ name: `t${tensor}`, shape: "4" })),
    drawings: { plain: plain ?? { width: 0, height: 0, boxes: [], edges: [] } },
    run: { start: -1, steps: chainSteps(length), ended: true, findings: [] },
    ...more,
  });
}
