import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import workbench as wb
from tests.support.examples import only_finding
from tests.support.oracles import finite_differences
from tests.support.sliced import (
    LOWER_ROWS,
    SHIFTED,
    UPPER_ROWS,
    critic,
    logarithm_and_square,
    quarters,
    random_writes,
    shifted_pair,
)
from workbench.views.narration import narrate


def helpers(trace, tensor):
    """The nodes that settle the gradient of a tensor."""
    roles = ("zeros", "sum", "assemble")
    return [role for name in trace.order("backward") for role in roles if name == f"{tensor}.{role}"]


def assert_matches_differences(graph, trace, names):
    for name in names:
        np.testing.assert_allclose(trace.grad(name), finite_differences(graph, trace.inputs, name), 1e-5, 1e-7)


@pytest.mark.parametrize(
    ("graph", "x", "v", "dx", "x_helpers", "y_helpers"),
    [
        (shifted_pair(), [0.44, -1.18], 5.3307278, [4.88, 1.3771278], ["sum"], ["sum"]),
        (logarithm_and_square(), [0.38, -2.8], -6.6496399, [15.5390314, 5.4184705], ["assemble"], ["sum"]),
        (
            logarithm_and_square(False),
            [0.21, -13.22],
            0.8749736,
            [-10.1014071, 0],
            ["zeros", "assemble"],
            ["zeros", "sum"],
        ),
    ],
    ids=["read", "written", "half written"],
)
def test_the_scalar_cases(graph, x, v, dx, x_helpers, y_helpers):
    trace = wb.run(graph, x, backward=True)
    assert trace.findings == []
    np.testing.assert_allclose(trace.outputs["v"], v, rtol=1e-6)
    np.testing.assert_allclose(trace.grad("x"), dx, rtol=1e-6)
    assert (helpers(trace, "x"), helpers(trace, "y")) == (x_helpers, y_helpers)


@pytest.mark.parametrize(
    ("boxes", "identity", "b_helpers", "warnings"),
    [
        (UPPER_ROWS + LOWER_ROWS, False, ["assemble"], []),
        (UPPER_ROWS, False, ["zeros", "assemble"], ["never written"]),
        (SHIFTED, False, ["zeros", "sum"], ["overlap", "never written"]),
        (SHIFTED, True, ["zeros", "sum"], ["overlap", "never written"]),
    ],
    ids=["quarters", "upper rows", "overlapping", "overlapping, then Identity"],
)
def test_the_convolution_cases(boxes, identity, b_helpers, warnings):
    pooled = boxes is not SHIFTED
    trace = wb.run(quarters(boxes, pooled, identity), backward=True)
    assert (helpers(trace, "b"), helpers(trace, "c")) == (b_helpers, [])
    assert [(f.kind, f.severity) for f in trace.findings] == [("graph", "warning")] * len(warnings)
    assert all(words in finding.message for words, finding in zip(warnings, trace.findings, strict=True))
    written = np.zeros((1, 128, 100, 100), bool)
    for box in boxes:
        written[box] = True
    np.testing.assert_array_equal(trace.value("c"), np.maximum(trace.value("b"), 0) * written)
    np.testing.assert_allclose(trace.grad("b"), (trace.value("b") > 0) * written / (10_000 if pooled else 1), 1e-6)


def test_a_buffer_with_two_readers_is_summed_before_its_parts_are_taken():
    graph = critic()
    trace = wb.run(graph, backward=True)
    assert trace.findings == []
    assert trace.order("backward")[-2:] == ["both.sum", "both.grad"]
    row = graph.weights["w1"].sum(1) + graph.weights["w2"].sum(1)
    np.testing.assert_allclose(trace.grad("obs"), np.tile(row[:4], (64, 1)), 1e-5)
    np.testing.assert_allclose(trace.grad("act"), np.tile(row[4:], (64, 1)), 1e-5)


@settings(max_examples=60)
@given(basic_indices((3, 4, 2), allow_newaxis=True))
def test_a_read_is_numpys(key):
    b = wb.Builder()
    x = np.arange(24.0).reshape(3, 4, 2)
    graph = b.build(y=b.input("x", x.shape, "float64")[key])
    trace = wb.run(graph, x, backward=True)
    expected = np.zeros_like(x)
    expected[key] = 1
    assert wb.infer_dims(graph).shape("y") == x[key].shape
    np.testing.assert_array_equal(trace.outputs["y"], x[key], strict=True)
    np.testing.assert_array_equal(trace.grad("x"), expected)
    assert helpers(trace, "x") == ["zeros", "assemble"][int(expected.all()) :]


@settings(max_examples=40)
@given(random_writes())
def test_writes_between_reads_are_numpys(program):
    graph, x, expected, overlaps, has_gaps = program
    trace = wb.run(graph, x, backward=True)
    np.testing.assert_allclose(trace.value("c"), expected)
    assert_matches_differences(graph, trace, ["x"])
    assert any("overlap" in finding.message for finding in trace.findings) == overlaps
    assert any("never written" in finding.message for finding in trace.findings) == has_gaps


@settings(max_examples=60)
@given(st.lists(basic_indices((4, 5)), min_size=2, max_size=4))
def test_sums_and_zero_fills_are_exactly_where_they_are_needed(keys):
    b = wb.Builder()
    x, reads = b.input("x", (4, 5)), np.zeros((4, 5))
    trace = wb.run(b.build(*(x[key] for key in keys)), backward=True)
    for key in keys:
        reads[key] += 1
    np.testing.assert_array_equal(trace.grad("x"), reads)
    assert helpers(trace, "x") == ["zeros"] * int(reads.min() == 0) + ["sum" if reads.max() > 1 else "assemble"]


def test_onnx_slices_are_scheduled_alike():
    b = wb.Builder()
    x = b.input("x", (2, 4))
    trace = wb.run(b.build(b.Slice(x, [0], [2], [1]) * 2, b.Slice(x, [-1], [1], [1], [-1]) * 3), backward=True)
    assert helpers(trace, "x") == ["assemble"]
    assert trace.grad("x").tolist() == [[2, 2, 3, 3]] * 2


def test_a_slice_of_a_size_that_only_the_run_knows():
    b = wb.Builder()
    x = b.input("x", (4,))
    trace = wb.run(b.build(b.Compress(x, x > 0)[1:] * 2), [1, -1, 2, 3], backward=True)
    assert trace.grad("x").tolist() == [0, 0, 2, 2]


def test_slices_and_buffers_in_a_loop():
    b = wb.Builder()
    row, state = b.pop(b.input("x", (3, 2), "float64")), b.memorize(np.ones(2), steps=3)
    swapped = b.buffer("swapped", (2,))
    swapped[0], swapped[1] = state.feedback[1] * row[0], b.Sin(state.feedback[0] + row[1])
    state.update(swapped)
    graph = b.build(b.stack(state.value, count=4))
    trace = wb.run(graph, backward=True)
    assert trace.findings == []
    assert_matches_differences(graph, trace, ["x"])


def test_a_buffer_takes_the_dtype_of_its_first_tensor_and_broadcasts():
    b = wb.Builder()
    x, c = b.input("x", (1,), "float64"), b.buffer("c", (2, 3))
    c[0] = 0.1
    c[1, :2], c[1, 2] = x, x
    trace = wb.run(b.build(c), [5], backward=True)
    assert trace.value("c").tolist() == [[0.1] * 3, [5] * 3]
    assert trace.grad("x").tolist() == [3]


def test_a_buffer_that_is_never_written_is_zeros():
    b = wb.Builder()
    trace = wb.run(b.build(b.Add(b.buffer("c", (2,)), b.input("x", (2,)), name="add")), [1, 2], backward=True)
    assert trace.outputs["add"].tolist() == [1, 2]
    assert (only_finding(trace).node, only_finding(trace).tensor) == ("add", "c")


def test_axis_names_pass_through_slices():
    b = wb.Builder()
    x, c = b.input("x", (2, 3, 4), axes=("N", "T", "F")), b.buffer("c", (2, 8))
    c[:, :4], c[:, 4:] = x[:, 0], x[:, -1]
    dims = wb.infer_dims(b.build(c, first=x[None, 0]))
    assert (dims.axes("c"), dims.axes("first"), dims.findings) == (("N", "F"), (None, "T", "F"), [])


@pytest.mark.parametrize(
    ("key", "words"), [(2, "axis 0 has no index 2"), ((0, 0, 0), "has 3 indices, but the tensor has 2 dimensions")]
)
def test_a_read_outside_the_tensor_is_a_finding(key, words):
    b = wb.Builder()
    finding = only_finding(wb.run(b.build(b.input("x", (2, 3))[key]), backward=True))
    assert finding.kind == "shape" and words in finding.message and "test_slices.py" in finding.message


@pytest.mark.parametrize(
    ("shape", "dtype", "words"), [((3,), "float32", "3 does not fit [:2]"), ((2,), "int64", "is int64")]
)
def test_a_write_that_does_not_fit_is_a_finding(shape, dtype, words):
    b = wb.Builder()
    c = b.buffer("c", (4,), "float32")
    c[:2] = b.input("x", shape, dtype)
    assert words in only_finding(wb.run(b.build(c))).message


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda b, x: x[[0, 1]], "use Gather"),
        (lambda b, x: x[x > 0], "not Tensor"),
        (lambda b, x: x[::0], "cannot be 0"),
        (lambda b, x: x[..., ...], "one ellipsis"),
        (lambda b, x: x.__setitem__(0, 1), "into a buffer"),
        (lambda b, x: b.buffer("c", (2,)).__setitem__(2, x), "no index 2"),
        (lambda b, x: b.buffer("c", ("N",)), "fixed sizes"),
        (lambda b, x: b.buffer("x", (2,)), "is taken"),
    ],
)
def test_wrong_calls(wrong, words):
    b = wb.Builder()
    with pytest.raises(wb.WorkbenchError, match=words):
        wrong(b, b.input("x", (2,)))


def test_a_tensor_cannot_be_iterated():
    with pytest.raises(TypeError):
        list(wb.Builder().input("x", (2,)))


def test_each_kind_of_step_is_narrated():
    trace = wb.run(logarithm_and_square(False), [0.21, 1], backward=True)
    story = " ".join(narrate(trace.plan, trace.recording.events(step)) for step in range(trace.step + 1))
    for words in ('its slice of "y"', 'do not cover "x"', 'reads of "y" overlap', 'read from "x" do not overlap'):
        assert words in story
