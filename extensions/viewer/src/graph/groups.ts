// Which groups are open.
import type { Box, Drawing } from "../scene";

const MOST_BOXES_AT_FIRST = 18;

/** Gives each group its key, and the nodes and tensors of all that it holds. */
export function nameGroups(drawing: Drawing, prefix = ""): void {
  const seen = new Map<string, number>();
  for (const box of drawing.boxes) {
    if (!box.inside) continue;
    seen.set(box.name, (seen.get(box.name) ?? 0) + 1);
    box.key = `${prefix}/${box.name}${seen.get(box.name) === 1 ? "" : ` (${seen.get(box.name)})`}`;
    nameGroups(box.inside, box.key);
    const contents = box.inside.boxes.filter((inner) => !isGate(inner));
    box.members = contents.flatMap((inner) => inner.members);
    box.tensors = contents.flatMap((inner) => inner.tensors);
  }
}

export function isGate(box: Box): boolean {
  return box.kind === "entry" || box.kind === "exit";
}

function visibleBoxes(drawing: Drawing, open: Set<string>): Box[] {
  return drawing.boxes.flatMap((box) =>
    box.inside && open.has(box.key as string) ? visibleBoxes(box.inside, open) : isGate(box) ? [] : [box],
  );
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
    if (!closed.length || (!isMostOfTheModel && visibleBoxes(drawing, more).length > MOST_BOXES_AT_FIRST)) return open;
    open = more;
  }
}

export function openOneLevel(drawing: Drawing, open: Set<string>): Set<string> {
  return including(open, closedGroups(drawing, open));
}

/** Closes the open groups that show no open group inside. */
export function closeOneLevel(drawing: Drawing, open: Set<string>): Set<string> {
  const openIn = (within: Drawing) => within.boxes.filter((box) => open.has(box.key as string));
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
  const closed = path.filter((box) => box.inside && !open.has(box.key as string));
  return closed.length ? including(open, closed) : open;
}
