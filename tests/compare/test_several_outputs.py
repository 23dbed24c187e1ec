"""Outputs that are joined from parts, that hold a decision, or that one side lacks; and inputs in another order."""

import numpy as np
import pytest

import workbench as wb
from tests.compare.test_verdicts import headline, region

RANDOM = np.random.default_rng(0)
X = {"x": RANDOM.normal(size=(8, 32)).astype(np.float32) / 3}
BOX, CLS = (RANDOM.normal(size=(rows, 8)).astype(np.float32) / 3 for rows in (4, 5))
ENDS = {
    "joined": (lambda b, y: y, lambda y: y),
    "transposed": (lambda b, y: b.Transpose(y), np.transpose),
    "flat": (lambda b, y: b.Reshape(y, np.int64([-1])), np.ravel),
    "joined again": (lambda b, y: b.Concat(y, y, axis=1), lambda y: np.hstack([y, y])),
}


def detector(bias, shift=0.0, end="joined", with_class=False):
    b = wb.Builder()
    x = b.input("x", (8, 32))
    boxes = b.Exp(b.MatMul(BOX, x)) * np.float32(320)
    logits = b.Add(b.MatMul(CLS, x), np.float32([[bias + shift], *[[bias]] * 4]), name="bias")
    scores = b.Sigmoid(logits)
    classes = [b.ArgMax(scores, axis=0, keepdims=0, name="pick")] * with_class
    return b.build(ENDS[end][0](b, b.Concat(boxes, scores, axis=0)), *classes)


def detected(bias):
    x = X["x"].astype(float)
    return np.vstack([np.exp(BOX @ x) * 320, 1 / (1 + np.exp(-(CLS @ x + bias)))]).astype(np.float32)


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize(
    ("bias", "shift", "half"), [(-6, 0.01, 0), (-12, 1, 0), (-12, -9, 0), (-6, 0.5, 1), (-6, -9, 1)]
)
def test_large_boxes_do_not_hide_wrong_scores(bias, shift, half, end):
    def status(shift):
        graph = detector(bias, shift, end)
        return wb.compare(wb.with_precision(graph) if half else graph, lambda _: ENDS[end][1](detected(bias)), X).status

    assert (status(0), status(shift)) == ("agrees", "differs")


@pytest.mark.parametrize("bias", [-6, -12, -16, -30])
def test_a_sigmoid_that_rounds_against_one_raises_no_alarm(bias):
    assert wb.compare(detector(bias, end="transposed"), "onnxruntime", X).ok


@pytest.mark.parametrize("size", [1, 1000])
def test_a_part_that_is_all_rounding_raises_no_alarm(size):
    b = wb.Builder()
    x = b.input("x", (8, 32)) * np.float32(size)
    graph = b.build(b.Concat(x, x / np.float32(3) * np.float32(3) - x, axis=0))
    assert wb.compare(graph, lambda fed: np.vstack([fed["x"] * size, 0 * fed["x"]]), X).ok


def test_a_decision_is_not_the_culprit_if_its_operand_was_not_compared():
    expected = detected(-6)
    comparison = wb.compare(detector(-6, 0.3, with_class=True), lambda _: (expected, expected[4:].argmax(0)), X)
    assert comparison.status == "differs" and "the culprit" not in headline(comparison)
    assert "bias" in region(comparison)


def test_an_output_that_only_a_function_has():
    b = wb.Builder()
    graph = b.build(b.Neg(b.Abs(b.input("x", (8, 32)), name="size"), name="y"))
    y, size = -np.abs(X["x"]), np.abs(X["x"])
    for returned, lacking in (((y, size), "result 1"), ({"y": y, "more": y + 1}, "more")):
        comparison = wb.compare(graph, lambda _, returned=returned: returned, X)
        assert comparison.status == "inconclusive" and f'"{lacking}", which the subject lacks' in comparison.problems[0]
    assert wb.compare(graph, lambda _: {"y": y, "inner": size, "hidden_states.0": y + 1}, X).ok


def test_inputs_that_are_paired_in_the_wrong_order_blame_no_node():
    def model(first, second, swap=False):
        b = wb.Builder()
        x, y = (b.input(first, (8, 32)), b.input(second, (8, 32)))[:: -1 if swap else 1]
        return b.build(b.Exp(x, name="exp") - b.Tanh(y))

    inputs = {"a": X["x"], "b": X["x"][::-1]}
    comparison = wb.compare(model("a", "b", swap=True), model("x", "y"), inputs)
    assert (headline(comparison), comparison.culprit) == ("not ok, the inputs may be swapped", None)
    assert "exp" in region(wb.compare(model("a", "b", swap=True), model("a", "b"), inputs))


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("large", [1e3, 1e5, 1e7])
def test_large_channels_do_not_hide_a_wrong_small_one(large, rows):
    x, sizes = X["x"].T[:rows], np.float32([large, large, large, 1])

    def regressor(gain):
        b = wb.Builder()
        head = b.MatMul(b.Tanh(b.input("x", x.shape)), BOX.T * sizes * np.float32([1, 1, 1, gain]), name="head")
        return b.build(b.Add(head, sizes / 10))

    expected = (np.tanh(x.astype(float)) @ BOX.T * sizes + sizes / 10).astype(np.float32)
    assert [wb.compare(regressor(gain), expected, x).status for gain in (1, 1.2)] == ["agrees", "differs"]
    assert headline(wb.compare(regressor(1.2), "onnxruntime", x)) == "ok"
    assert headline(wb.compare(regressor(1.2), regressor(1), x)) == 'not ok, the culprit is MatMul "head"'


@pytest.mark.parametrize("logit", [-13, -15, -17])
def test_a_small_channel_may_hold_a_sigmoids_rounding_scaled_up(logit):
    b = wb.Builder()
    graph = b.build(b.Sigmoid(b.input("x", (1, 3))) * np.float32(640))
    assert wb.compare(graph, "onnxruntime", [[0.3, logit + 0.1, 1.2]]).ok
