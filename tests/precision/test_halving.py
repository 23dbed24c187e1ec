import re

import ml_dtypes
import numpy as np
import onnx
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
        (lambda: wb.with_precision(3), "takes a graph"),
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


def parsed(text):
    return wb.load(onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 17, "local" : 1]>' + text))


def assert_overflows(graph, x, **options):
    assert wb.run(graph, x).ok
    narrow = wb.with_precision(graph, **options)
    with pytest.warns(wb.WorkbenchWarning, match="overflows float16"):
        assert not wb.run(narrow, x).ok
    return narrow


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "nodes",
    [
        "n = SimplifiedLayerNormalization(e, scale) y = MatMul(n, w)",
        "y = com.microsoft.FusedMatMul(e, w)",
        "n = custom.Same(e) y = MatMul(n, w)",
        "s = SequenceConstruct(e) n = ConcatFromSequence<axis = 0>(s) y = MatMul(n, w)",
    ],
)
def test_an_overflow_at_or_behind_an_operator_of_unknown_dtype(nodes):
    wb.register("Same", kernel=lambda x: x)
    weights = "<float[1, 2] table = {1, 1}, float[2] scale = {1, 1}, float[2, 1] w = {59795, 59795}>"
    graph = parsed(f"g (int64[1] ids) => (y) {weights} {{ e = Gather(table, ids) {nodes} }}")
    assert not wb.compare(assert_overflows(graph, [0]), graph, [0]).ok


BODIES = {
    "If": """g (float[2] x) => (float[2] y) <bool c = {1}> { s = Abs(x)
        y = If(c) <then_branch = t () => (float[2] a) { [square] m = Mul(s, s) a = Sqrt(m) },
                   else_branch = e () => (float[2] b) { b = Identity(s) }> }""",
    "Loop": """g (float[2] x) => (float[2] y) <int64 n = {2}, bool c = {1}> { s = Abs(x)
        y = Loop(n, c, s) <body = b (int64 i, bool go, float[2] old) => (bool on, float[2] new) { on = Identity(go)
            new = If(go) <then_branch = t () => (float[2] a) { [square] m = Mul(old, s) a = Sqrt(m) },
                          else_branch = e () => (float[2] b) { b = Neg(old) }> }> }""",
    "Scan": """g (float[2] x) => (float[2] y) {
        y = Scan(x) <num_scan_inputs = 1, body = b (float row) => (float a) {
            [square] m = Mul(row, row) a = Sqrt(m) }> }""",
    "function": """g (float[2] x) => (float[2] y) { s = local.Size(x) y = local.Size(s) }
        <domain: "local", opset_import: ["" : 17]> Size (p) => (q) { [square] m = Mul(p, p) q = Sqrt(m) }""",
}


@pytest.mark.parametrize("name", BODIES)
def test_bodies_are_converted(name, tmp_path):
    graph, large, small = parsed(BODIES[name]), np.float32([300, 1]), np.float32([0.1, 3.3])
    narrow = assert_overflows(graph, large)
    assert wb.run(wb.with_precision(graph, keep=["Mul", "Sqrt"] if name in ("If", "Loop") else "Sqrt"), small).ok
    assert wb.run(wb.with_precision(graph, "bfloat16"), large).ok
    wb.save(narrow, tmp_path / "half.onnx")
    onnx.checker.check_model(tmp_path / "half.onnx", full_check=True)
    y = wb.run(narrow, small).outputs["y"]
    assert (
        y.tolist()
        == small.astype(np.float16).tolist()
        == wb.run(wb.load(tmp_path / "half.onnx"), small).outputs["y"].tolist()
    )
    np.testing.assert_allclose(onnxruntime.InferenceSession(tmp_path / "half.onnx").run(None, {"x": small})[0], y, 2e-3)


def test_a_kept_node_keeps_all_inside_it():
    assert wb.run(wb.with_precision(parsed(BODIES["Loop"]), keep="Loop"), [300, 1]).ok


def test_what_no_run_reaches_is_named_and_inputs_reach_it():
    wb.register("Same", kernel=lambda x: x)
    graph = parsed("g (float[] x) => (y) { r = Relu(x) [same] s = custom.Same(r) [square] y = Mul(s, s) }")
    with pytest.warns(wb.WorkbenchWarning, match='left Same "same" and Mul "square" as they were'):
        wb.with_precision(graph)
    assert_overflows(graph, [300], inputs=[1])


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        ("block.1", {"/block.1/norm/Mul", "/block.1/Relu"}),
        ("/block.1/norm", {"/block.1/norm/Mul"}),
        ("*.norm", {"/block.1/norm/Mul", "/block.10/norm/Mul"}),
        (["*/Relu"], {"/block.1/Relu"}),
        (re.compile(r"block\.\d\d"), {"/block.10/norm/Mul"}),
    ],
)
def test_modules_and_patterns_are_kept(keep, expected):
    b = wb.Builder()
    x = b.input("x", (4,))
    x = b.Relu(b.Mul(x, x, name="/block.1/norm/Mul"), name="/block.1/Relu")
    graph = b.build(b.Neg(b.Mul(x, x, name="/block.10/norm/Mul")))
    low = wb.with_precision(graph, keep=keep)
    reads = {node.name: wb.run(low).value(low.node(node.name).inputs[0]).dtype for node in graph.nodes}
    assert {name for name, dtype in reads.items() if dtype == np.float32} == expected
    with pytest.raises(wb.WorkbenchError, match=r'matches "\*\.attention"'):
        wb.with_precision(graph, keep="*.attention")
