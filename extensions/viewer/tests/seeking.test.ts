import assert from "node:assert/strict";
import { test } from "node:test";
import type { Run } from "../src/run";
import { chain, chainSteps, randomNumbers } from "./examples";

const page = (start: number, end: number, length: number) => ({
  start,
  steps: chainSteps(length).slice(start + 1, end + 2),
  ended: end === length,
  findings: [],
});

const paged = (last: number, length = last) =>
  chain(length, { paged: { last, opensAt: 0 }, run: { start: last + 1, steps: [], ended: false, findings: [] } });

function assertStandsAt(run: Run, step: number): void {
  const states = run.scene.nodes.map((_, node) => (node < step ? "done" : node === step ? "ready" : "waiting"));
  assert.equal(run.cursor, step);
  assert.deepEqual(run.now.state, states);
  assert.deepEqual(run.queue(), step >= 0 && step < states.length ? [step] : []);
}

test("the state at a step does not depend on the way there", () => {
  const [run, random] = [chain(30), randomNumbers(1)];
  for (let seeks = 0; seeks < 200; seeks++) {
    const step = random(32) - 1;
    run.seek(step);
    assertStandsAt(run, step);
  }
});

test("a seek stays within the run", () => {
  const run = chain(3);
  run.seek(99);
  assertStandsAt(run, 3);
  run.seek(-99);
  assertStandsAt(run, -1);
});

test("a counter is satisfied once its tensor is produced", () => {
  const run = chain(3);
  run.seek(1);
  assert.deepEqual([run.counter(0).satisfied, run.counter(1).satisfied], [true, false]);
});

test("steps that overlap those it has are taken once, and a gap is refused", () => {
  const run = chain(9, { run: page(-1, 3, 9) });
  assert.equal(run.extend(page(6, 9, 9)), false);
  assert.equal(run.extend(page(2, 6, 9)), true);
  run.seek(99);
  assertStandsAt(run, 6);
});

test("a run whose steps are on their way ends up where it was last sent", () => {
  const run = paged(9);
  run.seek(9);
  run.addPage(page(-1, 4, 9), 9);
  run.seek(run.cursor - 2);
  assert.equal(run.isPaging, true);
  assert.deepEqual(new Set(run.now.state), new Set(["waiting"]));
  run.addPage(page(5, 9, 9), 9);
  assert.equal(run.isPaging, false);
  assertStandsAt(run, 7);
});

test("it waits for the steps that a debugger takes meanwhile", () => {
  const run = paged(4, 9);
  run.extend(page(5, 6, 9));
  run.seek(6);
  run.addPage(page(-1, 4, 9), 4);
  assert.equal(run.isPaging, true);
  run.addPage(page(5, 6, 9), 6);
  assertStandsAt(run, 6);
});
