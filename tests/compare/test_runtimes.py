"""Other runtimes as the reference: what is judged is the session that a user gets."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import workbench as wb
from tests.compare.test_verdicts import X, headline, parsed, region
from tests.support.examples import cnn, from_text, mlp
from tests.support.faults import with_node
from workbench.runners import child, runtimes


def session(graph, tmp_path, **options):
    wb.save(graph, path := tmp_path / f"{len([*tmp_path.iterdir()])}.onnx")
    chosen = onnxruntime.SessionOptions()
    for key, value in options.items():
        setattr(chosen, key, value)
    return onnxruntime.InferenceSession(path, chosen)


FAILING_FUSIONS = {
    "Relu and Clip": """g (double[2] x) => (double[2] y) <double a = {-1}, double b = {1}>
        { n = Neg(x)  [one] r = Relu(n)  [two] c = Clip(r, a, b)  y = Abs(c) }""",
    "Div and Mul": """g (float[2] x) => (float[2] y) <float a = {1}, float b = {1}>
        { [one] c = Cast<to = 1>(x)  d = Div(a, b)  [two] y = Mul(d, c) }""",
}


@pytest.mark.parametrize("name", FAILING_FUSIONS)
def test_a_default_session_must_load(name, tmp_path):
    wb.save(graph := parsed(FAILING_FUSIONS[name]), path := tmp_path / "m.onnx")
    try:
        onnxruntime.InferenceSession(path)
    except Exception:  # Its errors share no base class.
        comparison = wb.compare(path, "onnxruntime")
        assert (comparison.status, comparison.culprit) == ("differs", "two")
        assert {"one", "two"} <= region(comparison) and len(region(comparison)) <= 3
        assert "only with optimisations off" in repr(comparison) and "the subject stops" not in repr(comparison)
        assert wb.save_reproduction(comparison, tmp_path / "bug")
    else:
        assert wb.compare(graph, "onnxruntime").ok


def test_a_fusion_that_gives_a_wrong_answer_is_named(monkeypatch):
    """No release is sure to have such a bug, so this one is made: the plain session takes Neg(Sin(x)) for Sin(x)."""

    def in_child(function, *arguments):
        if function is runtimes._run_kept or (function is runtimes._run_file and arguments[-1]):
            model = onnx.load(arguments[1])
            for node in model.graph.node if {"Sin", "Neg"} <= {node.op_type for node in model.graph.node} else ():
                node.op_type = node.op_type.replace("Neg", "Identity")
            return runtimes._run_onnxruntime(onnxruntime.InferenceSession(model.SerializeToString()), arguments[2])
        return child.in_child(function, *arguments)

    monkeypatch.setattr(runtimes, "in_child", in_child)
    comparison = wb.compare(from_text("a = Exp(x)  [sin] b = Sin(a)  [neg] c = Neg(b)  y = Tanh(c)"), "onnxruntime")
    assert (comparison.status, comparison.suspects, comparison.culprit) == ("differs", ("sin",), "neg")
    assert headline(comparison) == 'not ok, onnxruntime\'s optimisations go wrong at Neg "neg"'


def test_the_outputs_are_those_of_the_plain_session(tmp_path):
    """With every tensor as an output, onnxruntime rounds each to float16. Left alone, it stays in float32."""
    graph = from_text("[square] s = Mul(x, x)  r = Sqrt(s)  y = Div(x, r)", "(float16[2] x) => (float16[2] y)")
    inputs = {"x": np.float16([300, 2])}
    comparison = wb.compare(graph, "onnxruntime", inputs)
    np.testing.assert_array_equal(comparison.arrays("y")[1], session(graph, tmp_path).run(None, inputs)[0])
    assert (comparison.culprit, comparison.arrays("y")[1].tolist()) == ("square", [1, 1])
    assert 'First difference: "s" is Inf at [0]. It overflows float16' in repr(comparison)


def test_it_is_the_untouched_file_that_must_load(tmp_path):
    text = "g (float[2] x) => (float[2] y) { [twice] a = Neg(x)  [twice] y = Abs(a) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}'), path := tmp_path / "m.onnx")
    comparison = wb.compare(wb.load(path), "onnxruntime")
    assert (comparison.status, comparison.culprit) == ("differs", None)
    assert "two nodes with same node name" in repr(comparison)


def test_a_file_that_has_changed_since_is_not_taken_for_the_graph(tmp_path):
    wb.save(mlp(), path := tmp_path / "m.onnx")
    graph = wb.load(path)
    assert wb.compare(with_node(graph, "relu1", op="Abs"), "onnxruntime").ok
    wb.save(with_node(mlp(), "relu1", op="Abs"), path)
    assert wb.compare(graph, "onnxruntime").ok


def test_a_crash_is_a_verdict_and_the_next_comparison_works():
    graph = from_text("a = Abs(z)  n = Neg(a)  [divide] y = Div(x, n)", "(int64[1] x, int64[1] z) => (int64[1] y)")
    comparison = wb.compare(graph, "onnxruntime", {"x": [-(2**63)], "z": [1]})
    if comparison.status != "agrees":  # Only some processors trap it.
        assert (comparison.status, comparison.culprit, comparison.suspects) == ("differs", "divide", ())
        assert "it crashes (Floating point exception)" in repr(comparison)
    with pytest.raises(runtimes.Refused, match="crashes"):
        child.in_child(sys.exit, 3)
    assert wb.compare(mlp(), "onnxruntime", X).ok


def test_a_script_needs_no_main_guard(tmp_path):
    wb.save(mlp(), tmp_path / "m.onnx")
    (tmp_path / "s.py").write_text("import workbench as wb\nprint(wb.compare('m.onnx', 'onnxruntime').status)")
    done = subprocess.run([sys.executable, "s.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("agrees\n", "")


def test_a_session_brings_its_own_options(tmp_path):
    graph, off = parsed(FAILING_FUSIONS["Relu and Clip"]), onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    comparison = wb.compare(graph, session(graph, tmp_path, graph_optimization_level=off))
    assert (comparison.ok, len(comparison.rows)) == (True, 4)


def test_a_session_of_another_model_on_either_side(tmp_path):
    faulty = with_node(mlp(), "relu2", op="Abs")
    assert wb.compare(session(mlp(), tmp_path), mlp(), X).ok
    assert wb.compare(mlp(), session(faulty, tmp_path), X).culprit == "relu2"
    assert wb.compare(session(faulty, tmp_path), session(mlp(), tmp_path), X).culprit == "relu2"


def test_sequences_and_maps_among_the_outputs_are_compared():
    text = """g (float[2,2] x) => (seq(map(int64, float)) y)
        { s = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(s) }"""
    graph = parsed(text, '"" : 17, "ai.onnx.ml": 3')
    assert wb.compare(graph, lambda inputs: {"y": [{4: 0.5, 7: 0.5}] * 2}, np.zeros((2, 2))).ok
    assert not wb.compare(graph, lambda inputs: {"y": [{4: 0.4, 7: 0.6}] * 2}, np.zeros((2, 2))).ok


def test_a_function():
    graph = from_text("[sin] a = Sin(x)  [cos] b = Cos(x)", "(float[2] x) => (float[2] a, float[2] b)")
    assert wb.compare(graph, lambda inputs: (np.sin(inputs["x"]), np.cos(inputs["x"]))).ok
    assert wb.compare(lambda inputs: {"q": np.cos(inputs["x"]), "p": np.sin(inputs["x"], out=inputs["x"])}, graph).ok
    assert wb.compare(graph, lambda inputs: (np.cos(inputs["x"]), np.sin(inputs["x"]))).status == "differs"
    failed = wb.compare(graph, lambda inputs: inputs["z"])
    assert (failed.status, failed.problems) == ("inconclusive", ("The reference raised KeyError: 'z'.",))


def test_two_functions():
    assert wb.compare(lambda inputs: inputs["x"] * 2, lambda inputs: inputs["x"] + inputs["x"], X).ok
    comparison = wb.compare(lambda inputs: inputs["x"] * 2, lambda inputs: inputs["x"], X)
    assert (comparison.status, comparison.culprit) == ("differs", None)
    assert "multiplied by 2" in repr(comparison)


@pytest.mark.models
def test_openvino():
    comparison = wb.compare(cnn(), "openvino")
    assert (comparison.ok, len(comparison.rows)) == (True, len(cnn().nodes)), comparison
    wb.register("Relu", kernel=np.abs)
    assert wb.compare("openvino", mlp(), X).culprit == "relu1"
    assert "openvino" not in sys.modules
    loaded = "[name for name, module in __import__('sys').modules.items() if module and 'telemetry' in name]"
    assert child.in_child(eval, loaded, {}) == []


def test_an_opset_that_the_runtime_does_not_know_yet_is_no_fault_of_the_model():
    comparison = wb.compare(from_text("y = Relu(x)", opset=99), "onnxruntime")
    assert comparison.status == "inconclusive"
    assert "and the model has opset 99" in comparison.problems[0] and len(comparison.problems[0]) < 200
