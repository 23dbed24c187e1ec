import numpy as np
import pytest

import workbench as wb
from tests.support.examples import cnn, conv_then_fc, from_text, mlp, only_finding, rnn
from workbench.events import AxesNamed

NCHW, NHWC = tuple("NCHW"), tuple("NHWC")


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda b, x: b.Tanh(x), NCHW),
        (lambda b, x: b.input("bias", (5,)) + x, NCHW),
        (lambda b, x: x + b.input("one", (2, 1, 4, 5), axes=("N", "other", "H", "W")), NCHW),
        (lambda b, x: b.Concat(ones(2, 1, 4, 5), x, axis=1), NCHW),
        (lambda b, x: b.Split(x, split=[1, 2], axis=1)[1], NCHW),
        (lambda b, x: b.ReduceMean(x, axes=[1]), NCHW),
        (lambda b, x: b.ReduceMean(x, axes=[1], keepdims=0), ("N", "H", "W")),
        (lambda b, x: b.GlobalAveragePool(x), NCHW),
        (lambda b, x: b.Transpose(x, perm=[0, 2, 3, 1]), NHWC),
        (lambda b, x: b.Flatten(x), ("N", "C·H·W")),
        (lambda b, x: b.Reshape(x, [2, 3, 20]), ("N", "C", "H·W")),
        (lambda b, x: b.Reshape(b.Flatten(x), [2, 3, 4, 5]), NCHW),
        (lambda b, x: b.Unsqueeze(x, [1]), ("N", None, "C", "H", "W")),
        (lambda b, x: b.Squeeze(b.Unsqueeze(x, [1]), [1]), NCHW),
        (lambda b, x: x @ b.parameter("w", ones(5, 7), axes=("W", "K")), ("N", "C", "H", "K")),
        (lambda b, x: b.Gemm(b.Flatten(x), b.parameter("w", ones(7, 60), axes=("K", None)), transB=1), ("N", "K")),
    ],
)
def test_the_rule_of_each_family(make, expected):
    b = wb.Builder()
    dims = wb.infer_dims(b.build(y=make(b, b.input("x", (2, 3, 4, 5), axes=NCHW))))
    assert (dims.axes("y"), dims.findings) == (expected, [])


def test_names_travel_down_then_up_then_down_again():
    b = wb.Builder()
    named, plain = b.input("named", (2, 3), axes=("N", "C")), b.input("plain", (2, 3))
    joined = b.Concat(b.Relu(named, name="relu"), b.Neg(plain, name="neg"), axis=0, name="joined")
    dims = wb.infer_dims(b.build(joined, b.Transpose(plain, name="aside")))
    assert (dims.axes("plain"), dims.axes("aside")) == (("N", "C"), ("C", "N"))
    waves = [event for event in dims.events if isinstance(event, AxesNamed)]
    assert [(event.tensor, event.direction) for event in waves] == [
        ("named", "down"),
        ("relu", "down"),
        ("joined", "down"),
        ("neg", "up"),
        ("plain", "up"),
        ("aside", "down"),
    ]
    assert len({event.step for event in waves}) == 6


def test_a_conv_names_its_input_unless_the_user_did():
    assert wb.infer_dims(cnn()).axes("x") == NCHW
    b = wb.Builder()
    x = b.input("x", (1, 3, 4, 4), axes=("image", "colour", "row", "column"))
    dims = wb.infer_dims(b.build(y=b.Conv(x, ones(2, 3, 1, 1))))
    assert (dims.axes("y"), dims.findings) == (("image", "colour", "row", "column"), [])


def test_a_merged_axis_joins_the_user_s_names_and_an_operator_s():
    assert wb.infer_dims(conv_then_fc(), {"H": 16, "W": 16}).axes("flat") == ("N", "C·H·W")


def test_a_generated_name_is_no_name():
    graph = from_text("y = Relu(x)", "(float[unk__12, tokens] x) => (float[] y)")
    assert wb.infer_dims(graph).axes("y") == (None, "tokens")


def test_adding_nhwc_to_nchw_runs_and_warns_once_with_the_permutation():
    b = wb.Builder()
    first, second = b.input("a", (2, 3, 3, 3), axes=NCHW), b.input("b", (2, 3, 3, 3), axes=NHWC)
    trace = wb.run(b.build(b.Add(first, second, name="add") * second))
    finding = only_finding(trace)
    assert (trace.ok, finding.kind, finding.severity, finding.node) == (True, "axes", "warning", "add")
    assert 'C from input "a" meets H from input "b"' in finding.message
    assert 'Transpose "b" with perm=[0, 3, 1, 2], or "a" with perm=[0, 2, 3, 1]' in finding.message


def test_a_forgotten_keepdims_is_named():
    b = wb.Builder()
    x = b.input("x", (3, 3), axes=("N", "C"))
    finding = only_finding(wb.infer_dims(b.build(x - b.ReduceMean(x, axes=[1], keepdims=0))))
    assert "a missing keepdims" in finding.message


def test_feeding_nhwc_to_a_conv_warns_and_the_permutation_cures_it():
    def convolved(perm):
        b = wb.Builder()
        x = b.input("x", (1, 3, 3, 3), axes=NHWC)
        return wb.run(b.build(b.Conv(b.Transpose(x, perm=perm) if perm else x, ones(2, 3, 1, 1), name="conv")))

    finding = only_finding(convolved(None))
    assert (finding.kind, finding.severity, finding.node) == ("axes", "warning", "conv")
    assert "perm=[0, 3, 1, 2]" in finding.message
    assert convolved([0, 3, 1, 2]).findings == []


def test_a_transpose_and_its_inverse_are_removable():
    b = wb.Builder()
    there = b.Transpose(b.input("x", (2, 3, 4)), perm=[1, 2, 0], name="there")
    finding = only_finding(wb.infer_dims(b.build(b.Transpose(there, perm=[2, 0, 1], name="back"))))
    assert (finding.kind, finding.node) == ("axes", "back")
    assert "removable" in finding.message


def test_a_cut_edge_keeps_its_names():
    assert wb.infer_dims(mlp().subgraph(["relu1"])).axes("relu1") == ("N", None)


@pytest.mark.parametrize("graph", [mlp(), cnn(), rnn()])
def test_healthy_graphs_get_no_warning(graph):
    assert wb.infer_dims(graph).findings == []
