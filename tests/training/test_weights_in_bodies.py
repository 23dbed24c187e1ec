import numpy as np
import onnx
import onnxruntime
import pytest

import workbench as wb
from tests.support.control import LOCAL, parsed

X = np.array([0.5, -1.0])
HEAD, LOSS = "g (double[2] x, bool c) => (double loss)", "loss = ReduceSum<keepdims = 0>(y)"
BRANCHES = """If(c) <
    then_branch = yes () => (double[2] a) <double[2] w = {1, 2}> { p = Mul(x, w)  a = Tanh(p) },
    else_branch = no () => (double[2] b) <double[2] w = {3, 4}> { b = Mul(x, w) }>"""

# Each with the weight that is used, and the loss as a function of it.
MODELS = {
    "two branches with one name": (f"{HEAD} {{ y = {BRANCHES} {LOSS} }}", "yes/w", lambda w: np.tanh(X * w)),
    "a branch that gives its weight": (
        f"""{HEAD} {{ v = If(c) <then_branch = yes () => (double[2] w) <double[2] w = {{1, 2}}> {{ }},
            else_branch = no () => (double[2] b) {{ b = Neg(x) }}>  y = Mul(v, v) {LOSS} }}""",
        "w",
        lambda w: w * w,
    ),
    "a branch in a loop": (
        f"""{HEAD} <int64 n = {{2}}> {{
            y = Loop(n, "", x) <body = l (int64 i, bool go, double[2] h) => (bool on, double[2] new) {{
                on = Identity(go)
                new = If(c) <then_branch = yes () => (double[2] a) <double[2] w = {{1, 2}}> {{ a = Mul(h, w) }},
                    else_branch = no () => (double[2] b) {{ b = Neg(h) }}> }}> {LOSS} }}""",
        "w",
        lambda w: X * w * w,
    ),
    "a scan": (
        f"""{HEAD} {{ y = Scan(x) <num_scan_inputs = 1,
            body = s (double row) => (double[2] out) <double[2] w = {{1, 2}}> {{ p = Mul(row, w) out = Sin(p) }}>
            {LOSS} }}""",
        "w",
        lambda w: np.sin(np.outer(X, w)),
    ),
    "a function called twice by another": (
        f"""{HEAD} {{ y = local.twice(x, c) {LOSS} }}
        {LOCAL} twice (x, c) => (y) {{ h = local.once(x, c)  y = local.once(h, c) }}
        {LOCAL} once (x, c) => (y) {{ y = {BRANCHES} }}""",
        "yes/w",
        lambda w: np.tanh(np.tanh(X * w) * w),
    ),
}


def slope(function, w):
    return np.array([(function(w + step).sum() - function(w - step).sum()) / 2e-6 for step in 1e-6 * np.eye(2)])


@pytest.mark.parametrize("case", MODELS)
def test_a_weight_in_a_body_has_a_gradient_and_is_trained_and_saved(case, tmp_path):
    text, name, function = MODELS[case]
    model, inputs, w = parsed(text), {"x": X, "c": np.array(True)}, np.array([1.0, 2.0])
    graph = wb.load(model)
    assert model == parsed(text)
    np.testing.assert_allclose(wb.run(graph, inputs, backward=True).grad(name), slope(function, w), atol=1e-8)
    for _ in range(3):
        w = w - 0.1 * slope(function, w)
    wb.save(wb.train(graph, inputs, 3, wb.SGD(0.1)).graph, path := tmp_path / "trained.onnx")
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_allclose(wb.load(path).weights[name], w, atol=1e-8)
    np.testing.assert_allclose(onnxruntime.InferenceSession(path).run(None, inputs)[0], function(w).sum(), atol=1e-7)


def test_a_name_that_a_body_hides_keeps_its_two_meanings():
    graph = wb.load(parsed(f"{HEAD} <double[2] w = {{10, 10}}> {{ h = {BRANCHES} y = Add(h, w) {LOSS} }}"))
    assert wb.run(graph, {"x": X, "c": False}).value("y").tolist() == [11.5, 6]


def test_running_statistics_in_a_loop_follow_every_iteration(tmp_path):
    text = """g (float[3, 4, 1] x) => (float loss) {
        y = Scan(x) <num_scan_inputs = 1, body = s (float[4, 1] row) => (float[4, 1] out)
            <float[1] scale = {1}, float[1] bias = {0}, float[1] mean = {0}, float[1] var = {1}> {
            out, m, v = BatchNormalization<training_mode = 1, momentum = 0.8>(row, scale, bias, mean, var) }>
        loss = ReduceSum<keepdims = 0>(y) }"""
    x, mean, var = np.random.default_rng(0).normal(3, 2, (3, 4, 1)).astype("f"), 0, 1
    for row in [*x, *x]:
        mean, var = 0.8 * mean + 0.2 * row.mean(), 0.8 * var + 0.2 * row.var()
    history = wb.train(wb.load(parsed(text)), x, 2)
    assert list(history.gradient_norms) == ["scale", "bias"]
    np.testing.assert_allclose([history.graph.weights[name][0] for name in ("mean", "var")], [mean, var], rtol=1e-5)
