import numpy as np
import pytest
from hypothesis import given, settings

import workbench as wb
from tests.support.examples import conv_then_fc, from_text, only_finding
from tests.support.oracles import as_onnx, onnxruntime_tensors
from tests.support.random_graphs import shape_changing_graphs


def ones(*shape):
    return np.ones(shape, np.float32)


@settings(max_examples=150)
@given(shape_changing_graphs())
def test_inferred_shapes_equal_those_of_onnxruntime(case):
    graph, shape = case
    bound, unbound = wb.infer_dims(graph, {"x": shape}), wb.infer_dims(graph)
    sizes = {f"axis{index}": size for index, size in enumerate(shape)}
    assert bound.ok
    assert unbound.ok
    for name, real in onnxruntime_tensors(as_onnx(graph), {"x": ones(*shape)}).items():
        assert (bound.shape(name), bound.dtype(name)) == (real.shape, real.dtype)
        assert all(
            size is None or sizes.get(size, size) == n for size, n in zip(unbound.shape(name), real.shape, strict=True)
        )


def test_a_wrong_size_is_traced_to_the_axes_of_the_input():
    assert wb.run(conv_then_fc(), ones(1, 3, 16, 16)).findings == []
    trace = wb.run(conv_then_fc(), ones(1, 3, 18, 18), backward=True)
    finding = only_finding(trace)
    assert (finding.kind, finding.node, finding.path[:3]) == ("shape", "fc", ("x", "conv", "flat"))
    assert finding.message.startswith(
        'MatMul "fc": 1×256 cannot multiply 196×10. '
        'The 256 comes from input "x" (H=18, W=18) through "conv" and "flat".'
    )
    assert trace.order() == ["conv", "flat", "aside"]
    assert trace.value("flat").shape == (1, 256)
    assert finding.message in trace.why("Relu_1")
    assert wb.infer_dims(conv_then_fc(), {"H": 18, "W": 18}).findings == [finding]


def test_the_builder_s_line_is_in_the_message():
    finding = only_finding(wb.infer_dims(conv_then_fc(), {"x": (1, 3, 18, 18)}))
    assert "Made at examples.py:" in finding.message
    assert "b.MatMul(flat" in finding.message


def test_a_shape_that_was_baked_in_at_export_is_blamed():
    graph = from_text("y = Reshape(x, baked)", "(float[seq, 8] x) => (float[4, 2, 4] y) <int64[3] baked = {4, 2, 4}>")
    assert wb.run(graph, ones(4, 8)).ok
    finding = only_finding(wb.run(graph, ones(5, 8)))
    assert finding.tensor == "baked"
    assert 'the value [4, 2, 4] that is baked into constant "baked"' in finding.message
    assert "seq=5" in finding.message


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda b, x: b.Add(x, ones(4)), ["1×3×5×5", "4"]),
        (lambda b, x: b.MatMul(x, ones(6, 2)), ["1×3×5×5", "6×2"]),
        (lambda b, x: b.Gemm(b.Flatten(x), ones(2, 70), transB=1), ["1×75", "2×70"]),
        (lambda b, x: b.Conv(x, ones(2, 4, 3, 3)), ["1×3×5×5", "2×4×3×3"]),
        (lambda b, x: b.Conv(x, ones(2, 3, 7, 7)), ["1×3×5×5", "7"]),
        (lambda b, x: b.MaxPool(x, kernel_shape=[6, 6]), ["1×3×5×5", "6"]),
        (lambda b, x: b.Reshape(x, [4, -1]), ["1×3×5×5", "[4, -1]"]),
        (lambda b, x: b.Concat(x, ones(1, 3, 4, 5), axis=1), ["1×3×5×5", "1×3×4×5"]),
        (lambda b, x: b.BatchNormalization(x, *[ones(4)] * 4), ["1×3×5×5", "4"]),
        (lambda b, x: b.LayerNormalization(x, ones(4)), ["1×3×5×5", "4"]),
        (lambda b, x: b.Add(x, b.constant([1], "int64")), ["float32", "int64"]),
    ],
)
def test_each_kind_of_mismatch_is_one_finding_that_leads_back_to_the_input(make, shapes):
    b = wb.Builder()
    wrong = make(b, b.Relu(b.input("x", (1, 3, 5, 5)), name="relu"))
    trace = wb.run(b.build(b.Neg(b.Neg(wrong))))
    finding = only_finding(trace)
    assert (finding.kind, finding.severity, finding.node) == ("shape", "error", wrong.name)
    assert all(shape in finding.message for shape in shapes)
    assert 'input "x"' in finding.message
    assert {"x", "relu"} <= set(finding.path)
    assert trace.value("relu").shape == (1, 3, 5, 5)


def test_a_shape_that_depends_on_data_waits_for_the_run():
    graph = from_text("i = NonZero(x) y = Cast<to=1>(i)", "(float[3] x) => (float[1, n] y)")
    dims = wb.infer_dims(graph)
    assert (dims.findings, dims.shape("y"), dims.dtype("y")) == ([], (1, None), np.float32)
    assert wb.run(graph, [1, 0, 1]).outputs["y"].tolist() == [[0, 2]]


def test_a_mismatch_that_only_the_run_can_see_is_a_shape_finding_too():
    graph = from_text("i = NonZero(x) f = Cast<to=1>(i) y = Add(f, x)", "(float[3] x) => (float[1, 3] y)")
    finding = only_finding(wb.run(graph, [1, 0, 1]))
    assert (finding.kind, finding.node, finding.phase) == ("shape", "Add_1", "forward")
    assert "1×2 and 3 do not broadcast" in finding.message


def test_an_unbound_axis_keeps_its_name():
    b = wb.Builder()
    x = b.input("x", ("batch", "tokens", 8))
    leading = b.Gather(b.Shape(x), [0, 1])
    dims = wb.infer_dims(b.build(y=b.Reshape(x, b.Concat(leading, [2, 4], axis=0))))
    assert dims.shape("y") == ("batch", "tokens", 2, 4)


def test_a_tensor_past_the_limit_is_refused_before_it_is_allocated():
    b = wb.Builder()
    huge = b.Add(b.input("x", (10**6, 1)), ones(1, 10**6), name="huge")
    trace = wb.run(b.build(b.Relu(huge)))
    assert (only_finding(trace).node, trace.order()) == ("huge", [])
    assert "3.638 TiB and past the limit of 4 GiB" in trace.findings[0].message
    assert not wb.run(conv_then_fc(), ones(1, 3, 16, 16), limits=wb.Limits(tensor_bytes=1000)).ok
    assert wb.infer_dims(b.build(huge), limits=wb.Limits(tensor_bytes=2**50)).ok


def test_so_is_one_whose_size_comes_from_data_and_a_generated_input():
    graph = from_text("c = ConstantOfShape(s) y = Relu(c)", "(int64[2] s) => (float[] y)")
    assert "past the limit" in only_finding(wb.run(graph, [10**6, 10**6])).message
    with pytest.raises(wb.WorkbenchError, match="past the limit"):
        wb.run(from_text("y = Relu(x)", "(float[n] x) => (float[n] y)"), dims={"n": 10**12})


def test_a_stale_declaration_of_an_output_is_a_warning():
    trace = wb.run(from_text("y = Relu(x)", "(float[2] x) => (float[3] y)"))
    assert (trace.ok, only_finding(trace).severity) == (True, "warning")


def test_two_writers_of_one_tensor():
    finding = only_finding(wb.run(from_text("y = Relu(x) y = Neg(x)")))
    assert (finding.kind, finding.node) == ("graph", "Neg_1")


def test_a_wrong_size_that_depends_on_data_is_given_as_it_was():
    b = wb.Builder()
    target = b.input("target", (None,), "int64")
    reshaped = b.Reshape(b.input("x", (2, 3)), b.Compress(target, target > 0), name="reshaped")
    trace = wb.run(b.build(b.MatMul(b.Relu(reshaped, name="relu"), ones(5, 5))), {"x": ones(2, 3), "target": [3, 2]})
    assert 'The 2 comes from Relu "relu" (axis 1 is 2)' in only_finding(trace).message


def test_a_batch_size_that_is_baked_in_beside_a_minus_one_is_blamed():
    b = wb.Builder()
    flat = b.Reshape(b.input("x", ("N", 3, 4)), [1, -1], name="flat")
    graph = b.build(b.MatMul(flat, b.parameter("w", np.ones((12, 2), np.float32)), name="fc"))
    assert wb.infer_dims(graph, {"x": (1, 3, 4)}).ok
    (finding,) = wb.infer_dims(graph, {"x": (2, 3, 4)}).findings
    assert "N=2" in finding.message
    assert "the value [1, -1] that is baked into" in finding.message


@pytest.mark.parametrize(
    ("shape", "node", "words"),
    [
        ((2, 3, 4), lambda b, x: b.Reshape(x, [-1, 5]), "or change its other sizes"),
        ((0, 4), lambda b, x: b.Reshape(x, [0, -1]), "could be any size"),
        ((2, 9), lambda b, x: b.Slice(x, [0, 0], [1], [1]), "starts has 2, ends has 1 and axes has 1"),
    ],
)
def test_the_message_fits_the_mistake(shape, node, words):
    b = wb.Builder()
    graph = b.build(node(b, b.input("x", ("a", "b", "c")[: len(shape)])))
    assert words in wb.infer_dims(graph, {"x": shape}).findings[0].message


def reshaping(target, before="r = Relu(x)", after="y = Neg(v)", output="batch, ?"):
    nodes = f"{before} s = Constant<value_ints = {target}>() [view] v = Reshape(r, s) {after}"
    return from_text(nodes, f"(float[batch, 3, 4] x) => (float[{output}] y)")


@pytest.mark.parametrize(
    ("graph", "batch"),
    [
        (reshaping([1, -1]), 2),
        (reshaping([2, -1]), 1),
        (reshaping([1, -1, 4], before="r = Flatten<axis = 2>(x)", output="batch, ?, 4"), 2),
        (reshaping([1, -1, 4], after="t = Constant<value_ints = [1, -1]>() y = Reshape(v, t)"), 2),
    ],
)
def test_a_batch_that_is_baked_into_a_reshape(graph, batch):
    finding = only_finding(wb.infer_dims(graph, {"batch": batch}))
    assert (finding.node, finding.severity) == ("view", "error")
    assert f'it is {batch} on the input "x", but {3 - batch} on the output "y"' in finding.message
    assert wb.infer_dims(graph, {"batch": 3 - batch}).findings == []


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "graph",
    [
        reshaping([-1, 4]),
        reshaping([0, -1]),
        reshaping([1, -1], before="r = ReduceMean<axes = [0]>(x)"),
        reshaping([12, -1], before="r = Transpose<perm = [1, 2, 0]>(x)"),
        reshaping([-1, 12], after="y = Transpose(v)"),
    ],
)
def test_a_stale_name_on_an_output_blames_no_reshape(graph, batch):
    assert wb.infer_dims(graph, {"batch": batch}).findings == []
