import assert from "node:assert/strict";
import { test } from "node:test";
import { arrange } from "../src/graph/arrangement";
import { contains, distance, grown, overlap } from "../src/graph/geometry";
import { awaitsItsLayout, closeOneLevel, openOneLevel } from "../src/graph/groups";
import { type Label, placeLabels, type Size } from "../src/graph/labels";
import type { Box, Drawing, Frame } from "../src/scene";
import { box, chain, edge, randomNumbers } from "./examples";

/** A grid of boxes, some of them groups, with an edge down each column. */
function grid(random: (below: number) => number, depth: number): Drawing {
  const [columns, rows] = [1 + random(3), 1 + random(3)];
  const boxes = Array.from({ length: columns * rows }, (_, index) => {
    const frame: Frame = [16 + 140 * (index % columns), 16 + 90 * Math.floor(index / columns), 104, 44];
    return depth && random(2)
      ? box("group", `g${index}`, frame, { inside: grid(random, depth - 1) })
      : box("node", `n${index}`, frame, { members: [0] });
  });
  const edges = boxes.slice(columns).map((_, index) => edge(boxes, index, index + columns));
  return { width: 140 * columns, height: 90 * rows, boxes, edges };
}

const groupsOf = ({ boxes }: Drawing): Box[] => boxes.flatMap((each) => (each.inside ? [each, ...groupsOf(each.inside)] : []));

test("whichever groups are open, no two boxes overlap and every edge meets its boxes", () => {
  for (let seed = 0; seed < 60; seed++) {
    const random = randomNumbers(seed);
    const { plain } = chain(1, {}, grid(random, 3)).scene.drawings;
    const open = new Set(groupsOf(plain).flatMap(({ key }) => (random(4) ? [key as string] : [])));
    const { boxes, edges, width, height } = arrange(plain, open);
    for (const [index, one] of boxes.entries()) {
      assert.ok(contains(grown([0, 0, width, height], 1), one.frame));
      for (const other of boxes.slice(index + 1))
        assert.ok(!overlap(one.frame, other.frame) || (one.kind === "frame" && contains(grown(one.frame, 1), other.frame)));
    }
    for (const { source, target, points } of edges) {
      assert.ok(distance(boxes[source].frame, [points[0], points[1]]) < 1);
      assert.ok(distance(boxes[target].frame, points.slice(-2) as [number, number]) < 1);
    }
  }
});

test("groups open and close a level at a time", () => {
  const group = (name: string, boxes: Box[]) =>
    box("group", name, [0, 0, 9, 9], { inside: { width: 9, height: 9, boxes, edges: [] } });
  const { plain } = chain(1, {}, group("", [group("a", [group("b", [])])]).inside).scene.drawings;
  const twice = openOneLevel(plain, openOneLevel(plain, new Set()));
  assert.deepEqual([...twice], ["/a", "/a/b"]);
  assert.deepEqual([...closeOneLevel(plain, twice)], ["/a"]);
});

test("a section that has no layout yet keeps room for its rows", () => {
  const inside = { width: 0, height: 0, boxes: [], edges: [], lacks: 50 };
  const boxes = [box("section", "s", [0, 0, 60, 28], { rows: 50, inside }), box("output", "y", [0, 60, 60, 28])];
  const [section, output] = arrange({ width: 60, height: 90, boxes, edges: [] }, new Set()).boxes;
  assert.ok(awaitsItsLayout(section, new Set()));
  assert.ok(section.frame[3] >= 50 * 44 && output.frame[1] > section.frame[1] + section.frame[3]);
});

test("a label takes its best free place, and none if all are taken", () => {
  const placed: (Frame | null)[] = [];
  const label = (size: Size | null): Label => ({
    size: () => size,
    places: ([width, height]) => [0, 20, 40].map((x): Frame => [x, 0, width, height]),
    put: (frame) => placed.push(frame),
  });
  placeLabels([label(null), label([15, 9]), label([15, 9]), label([15, 9])], [[0, 0, 5, 5]]);
  assert.deepEqual(placed, [null, [20, 0, 15, 9], [40, 0, 15, 9], null]);
});
