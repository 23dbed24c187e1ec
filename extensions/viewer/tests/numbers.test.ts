import assert from "node:assert/strict";
import { test } from "node:test";
import { isGuessed, tinyText } from "../src/numbers";

const tiny = (shape: number[], ...elements: number[]) => ({ shape, elements });

test("a tiny tensor is written row by row", () => {
  assert.equal(tinyText(tiny([], 1 / 3)), "0.333");
  assert.equal(tinyText(tiny([1], Number.NaN)), "[NaN]");
  assert.equal(tinyText(tiny([2, 2], 1, 2, 3, 4)), "[1, 2; 3, 4]");
});

test("a guess counts to three digits, however it is typed", () => {
  for (const text of ["0.25", " .25 ", "1/4", "1 / 4", "[0.25]", "2.5e-1"]) assert.equal(isGuessed(text, tiny([], 0.25)), true);
  assert.equal(isGuessed("[−0.333, 0; inf nan]", tiny([2, 2], -1 / 3, 0, Number.POSITIVE_INFINITY, Number.NaN)), true);
  for (const text of ["0.26", "-0.25", "0", "nan"]) assert.equal(isGuessed(text, tiny([], 0.25)), false);
  assert.equal(isGuessed("0", tiny([], 1e-9)), false);
  for (const text of ["", "x", "1 2", "1/", "1/2/3"]) assert.equal(isGuessed(text, tiny([], 0.25)), null);
});
