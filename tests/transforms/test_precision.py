import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import workbench as wb
from tests.support.examples import LOOP_INPUTS, cnn, from_text, mlp, running_sum
from tests.support.training import small_cnn

DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def rms_norm():
    b = wb.Builder("norm")
    x = b.input("x", (4,))
    mean = b.ReduceMean(b.Mul(x, x, name="square"), name="mean")
    return b.build(b.Div(x, b.Sqrt(mean, name="root"), name="y"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_node_rounds_its_result(dtype):
    def narrow(array):
        return array.astype(DTYPES[dtype]).astype(np.float32)

    graph, x = mlp(), np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
    trace, h = wb.run(wb.with_precision(graph, np.dtype(DTYPES[dtype])), x), narrow(x)
    for layer in (1, 2):
        h = narrow(h @ narrow(graph.weights[f"w{layer}"]) + narrow(graph.weights[f"b{layer}"]))
        assert trace.value(f"fc{layer}").dtype == DTYPES[dtype]
        np.testing.assert_array_equal(trace.value(f"fc{layer}").astype(np.float32), h)
        h = np.maximum(h, 0)
    assert graph.weights["w1"].dtype == trace.value("x").dtype == np.float32


def test_an_overflow_is_found_and_keeping_its_nodes_cures_it():
    graph, x = rms_norm(), [300, 1, 1, 1]
    comparison = wb.compare(wb.with_precision(graph, "float16"), graph, x)
    assert (comparison.culprit, comparison.worst(1)[0].node) == ("square", "square")
    assert "300 × 300 overflows float16" in repr(comparison)
    assert wb.compare(wb.with_precision(graph, "bfloat16"), graph, x).ok
    for keep in (["square", "mean"], ["Mul", "ReduceMean"]):
        assert wb.compare(wb.with_precision(graph, "float16", keep=keep), graph, x).ok
    assert not wb.compare(wb.with_precision(graph, "float16", keep="square"), graph, x).ok


def test_every_overflow_is_listed_though_the_first_spoils_the_rest():
    graph = from_text("[a] e = Exp(x)  [b] l = Log(e)  [c] p = Mul(l, l)  [d] q = Mul(p, p)  [e] y = Sqrt(q)")
    comparison = wb.compare(wb.with_precision(graph), graph, [20, 1])
    assert 'Inf where the reference is finite: "e" and "q"' in repr(comparison)


def test_a_weight_that_is_too_large_or_an_epsilon_that_is_too_small():
    b = wb.Builder()
    graph = b.build(b.Mul(b.input("x", (2,)), b.parameter("w", np.float32([1e5, 1])), name="scale"))
    comparison = wb.compare(wb.with_precision(graph), graph, [1e-3, 1])
    assert (comparison.culprit, comparison.trace.findings[0].tensor) == ("scale", "w")
    b = wb.Builder()
    x = b.input("x", (2,))
    graph = b.build(b.Div(x, b.Sqrt(b.Add(x * x, 1e-12, name="guard")), name="y"))
    comparison = wb.compare(wb.with_precision(graph), graph, [0, 1])
    assert not comparison.ok
    assert "zero divided by zero" in repr(comparison)


def test_cancellation_is_the_node_that_loses_most():
    graph = from_text("one = Constant<value = float {1}>()  c = Cos(x)  [minus] d = Sub(one, c)  y = Sqrt(d)")
    comparison = wb.compare(wb.with_precision(graph), graph, [0.01, 0.02])
    assert (comparison.ok, comparison.culprit, comparison.worst(1)[0].node) == (False, "minus", "minus")


def masked():
    b = wb.Builder()
    x = b.input("x", (2, 3))
    return b.build(b.Softmax(x + (1 - b.Cast(np.int64([1, 1, 0]), to="float32")) * np.finfo(np.float32).min))


def sliced():
    b = wb.Builder()
    x, buffer = b.input("x", (4,)), b.buffer("c", (4,))
    buffer[0:2], buffer[2:4] = b.Exp(x[2:4]), b.Sin(x[0:2])
    return b.build(b.Tanh(buffer))


GRAPHS = {
    "mlp": (mlp(), None),
    "cnn": (cnn(), None),
    "training": (small_cnn()[0], dict(zip(("x", "labels"), small_cnn()[1][0], strict=True))),
    "mask": (masked(), None),
    "slices": (sliced(), None),
    "loop": (running_sum(), LOOP_INPUTS),
    "resize": (
        from_text(
            "s = Constant<value = float[1] {2}>()  r = Resize(x, , s)  y = Sin(r)", "(float[2] x) => (float[4] y)"
        ),
        None,
    ),
    "branch": (
        from_text(
            """yes = Constant<value = bool {1}>()  s = Sin(x)  e = Exp(s)
            i = If(yes) <then_branch = a () => (float[2] r) { r = Neg(s) },
                else_branch = b () => (float[2] t) { t = Abs(s) }>
            y = Add(i, e)"""
        ),
        None,
    ),
    "old opset": (
        from_text("s = Softmax(x)  c = Clip<min = 0.1>(s)  y = Neg(c)", "(float[1,2,2] x) => (float[1,2,2] y)", 9),
        None,
    ),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", GRAPHS)
def test_a_tame_graph_agrees_with_itself(name, dtype):
    graph, inputs = GRAPHS[name]
    narrow = wb.with_precision(graph, dtype)
    comparison = wb.compare(narrow, graph, inputs)
    assert (comparison.ok, comparison.trace.findings) == (True, []), comparison
    assert comparison.trace.value(graph.outputs[0]).dtype.name == dtype
    assert {row.tensor for row in comparison.rows} >= set(graph.writer)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_in_half_precision(dtype):
    comparison = wb.compare(wb.with_precision(mlp(), dtype), wb.run(mlp(), backward=True))
    assert comparison.ok, comparison
    assert {row.tensor for row in comparison.rows if row.kind == "weight gradient"} == set(mlp().parameters)


def test_onnxruntime_runs_the_saved_copy(tmp_path):
    trace = wb.run(wb.with_precision(cnn(), keep=["norm"]))
    wb.save(trace.graph, tmp_path / "half.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "half.onnx").run(None, trace.inputs)
    assert (y.dtype, trace.value("norm").dtype) == (np.float16, np.float32)
    np.testing.assert_allclose(y, trace.outputs["y"], atol=2e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.with_precision("model.onnx"), "takes a graph"),
        (lambda: wb.with_precision(mlp(), "int8"), '"float16" or "bfloat16"'),
        (lambda: wb.with_precision(mlp(), "fp16"), '"float16" or "bfloat16"'),
        (lambda: wb.with_precision(mlp(), keep=["fc_1"]), 'Did you mean "fc1"'),
        (lambda: wb.with_precision(mlp("float64")), "No node of this graph"),
    ],
)
def test_a_wrong_call(call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call()


def guarded_norm():
    b = wb.Builder()
    x = b.input("x", (2, 2))
    total = b.Add(b.ReduceSum(b.Mul(x, x, name="square"), [1]), 1e-12, name="guard")
    return b.build(b.Div(x, b.Sqrt(total), name="y"))


@pytest.mark.parametrize(("small", "culprit"), [(0, "guard"), (1e-4, "square")])
def test_an_underflow_that_ends_in_a_division_by_zero_is_the_culprit(small, culprit):
    comparison = wb.compare(wb.with_precision(guarded_norm(), "float16"), guarded_norm(), {"x": [[small, 0], [1, 2]]})
    assert comparison.culprit == culprit
    assert "underflows to 0" in repr(comparison)


def test_an_overflow_that_onnxruntime_hides_is_blamed_where_it_happens():
    b = wb.Builder()
    x = b.input("x", (4,), dtype="float16")
    graph = b.build(b.Div(x, b.Sqrt(b.ReduceMean(b.Mul(x, x, name="square")))))
    assert wb.compare(graph, "onnxruntime", {"x": [300, 1, 1, 1]}).culprit == "square"
