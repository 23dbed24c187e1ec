// Which groups are open.
import { BRANCHES, type Run } from "../run";
import type { Box, Drawing } from "../scene";

const MOST_BOXES_AT_FIRST = 18;

/** Gives each group its key, and the nodes and tensors of all that it holds. All are told whose they are. */
export function nameGroups(drawing: Drawing, around: Pick<Box, "run" | "key" | "variant" | "path">): void {
  const { run, variant } = around;
  const seen = new Map<string, number>();
  let groups = 0;
  for (const edge of drawing.edges) edge.run = run;
  for (const box of drawing.boxes) {
    box.run = run;
    if (box.kind === "node" && run.scene.nodes[box.members[0]].branches && !run.scene.placement)
      box.key = run.keyOf(box.members[0]);
    if (!box.inside) continue;
    seen.set(box.name, (seen.get(box.name) ?? 0) + 1);
    // A section adds nothing to the keys inside it, since each drawing is cut differently.
    const own = box.rows ? "" : `/${box.name}${seen.get(box.name) === 1 ? "" : ` (${seen.get(box.name)})`}`;
    Object.assign(box, { key: around.key + own, variant, path: [...around.path, groups++] });
    nameGroups(box.inside, box);
    const inner = box.inside.boxes.filter(({ inside }) => inside);
    box.members = box.members.concat(inner.flatMap(({ members }) => members));
    box.tensors = box.tensors.concat(inner.flatMap(({ tensors }) => tensors));
  }
}

/** The drawing of a run, in which the node of each open body has that body's drawing inside it. */
export function withBodies(run: Run, drawingOf: (run: Run) => Drawing, shown: Map<string, Run[]>): Drawing {
  const inside = (runs: Run[]): Drawing => {
    const drawings = runs.map((body) => withBodies(body, drawingOf, shown));
    if (runs.length === 1) return drawings[0];
    const oneRan = runs.some((body) => body.hasRun);
    const boxes = runs.map(
      (body, branch): Box => ({
        ...{ kind: "branch", name: BRANCHES[branch], lines: [], family: "other", members: [], tensors: [] },
        ...{ variant: "plain", path: [] },
        title: BRANCHES[branch] + (body.hasRun ? ": taken" : oneRan ? ": not taken" : ""),
        frame: [10 + 130 * branch, 4, 120, 30],
        inside: drawings[branch],
        run: body,
        ran: body.hasRun,
      }),
    );
    return { width: 270, height: 44, boxes, edges: [] };
  };
  const filled = (drawing: Drawing): Drawing => ({
    ...drawing,
    boxes: drawing.boxes.map((box) => {
      const runs = box.kind === "node" && shown.get(box.key as string);
      return runs ? { ...box, inside: inside(runs) } : box.inside ? { ...box, inside: filled(box.inside) } : box;
    }),
  });
  return shown.size ? filled(drawingOf(run)) : drawingOf(run);
}

/** A body has an inside only while it is open. */
export function isOpen(box: Box, open: Set<string>): boolean {
  return box.inside !== undefined && (box.kind !== "group" || open.has(box.key as string));
}

/** An open group or a section is drawn closed until its layout has been fetched. */
export function awaitsItsLayout(box: Box, open: Set<string>): boolean {
  return isOpen(box, open) && box.inside?.lacks !== undefined;
}

export function isGate(box: Box): boolean {
  return box.kind === "entry" || box.kind === "exit";
}

function visibleBoxes(drawing: Drawing, open: Set<string>): Box[] {
  return drawing.boxes.flatMap((box) =>
    box.inside && isOpen(box, open) ? visibleBoxes(box.inside, open) : isGate(box) ? [] : [box],
  );
}

function countBoxes(drawing: Drawing, open: Set<string>): number {
  const own = (box: Box) => (box.inside && isOpen(box, open) ? countBoxes(box.inside, open) : Number(!isGate(box)));
  return drawing.boxes.reduce((total, box) => total + own(box), drawing.lacks ?? 0);
}

function closedGroups(drawing: Drawing, open: Set<string>): Box[] {
  return visibleBoxes(drawing, open).filter((box) => box.inside);
}

function including(open: Set<string>, groups: Box[]): Set<string> {
  return new Set([...open, ...groups.map((group) => group.key as string)]);
}

/** The largest groups, together with their peers, for as long as the whole stays easy to take in. */
export function openAtFirst(drawing: Drawing): Set<string> {
  const nodes = drawing.boxes.reduce((total, box) => total + box.members.length, 0);
  for (let open = new Set<string>(); ; ) {
    const closed = closedGroups(drawing, open);
    const largest = closed.reduce((most, group) => Math.max(most, group.members.length), 0);
    const more = including(
      open,
      closed.filter((group) => group.members.length * 2 >= largest),
    );
    const isMostOfTheModel = largest > 0.6 * nodes;
    if (!closed.length || (!isMostOfTheModel && countBoxes(drawing, more) > MOST_BOXES_AT_FIRST)) return open;
    open = more;
  }
}

export function openOneLevel(drawing: Drawing, open: Set<string>): Set<string> {
  return including(open, closedGroups(drawing, open));
}

/** Closes the open groups that show no open group inside. */
export function closeOneLevel(drawing: Drawing, open: Set<string>): Set<string> {
  const openIn = (within: Drawing): Box[] =>
    within.boxes.flatMap((box) =>
      box.kind === "branch" || box.rows ? openIn(box.inside as Drawing) : isOpen(box, open) ? [box] : [],
    );
  const staying = (within: Drawing): Box[] =>
    openIn(within).flatMap((box) =>
      openIn(box.inside as Drawing).length ? [box, ...staying(box.inside as Drawing)] : [],
    );
  return including(new Set(), staying(drawing));
}

/** The groups around a box, outermost first, and then the box. */
export function pathTo(drawing: Drawing, holds: (box: Box) => boolean): Box[] {
  const box = drawing.boxes.find((candidate) => !isGate(candidate) && holds(candidate));
  return box ? [box, ...(box.inside ? pathTo(box.inside, holds) : [])] : [];
}

export function openAround(path: Box[], open: Set<string>): Set<string> {
  const closed = path.filter((box) => box.inside && !box.rows && !open.has(box.key as string));
  return closed.length ? including(open, closed) : open;
}
