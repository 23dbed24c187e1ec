import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from tests.support.examples import cnn, mlp
from tests.support.oracles import as_onnx, onnxruntime_tensors


def test_names_and_constants():
    b = wb.Builder()
    x, w = b.input("x", (2, 3)), b.parameter("w", np.ones((3, 1), "f"))
    y = b.Relu(x @ w + 1, name="relu0")
    graph = b.build(y, v=2 - np.float32([[1], [2]]) * y)
    assert (y.name, graph.outputs, graph.parameters) == ("relu0", ("relu0", "v"), ("w",))
    assert [node.op for node in graph.nodes] == ["MatMul", "Add", "Relu", "Mul", "Sub"]
    assert wb.run(graph, np.ones((2, 3))).outputs["v"].tolist() == [[-2], [-6]]


def test_numbers_take_the_dtype_beside_them():
    b = wb.Builder()
    graph = b.build(half=b.input("h", (1,), "float16") * 0.5, whole=b.input("i", (1,), "int32") + 1)
    assert {name: str(array.dtype) for name, array in wb.run(graph).outputs.items()} == {
        "half": "float16",
        "whole": "int32",
    }


def test_a_graph_does_not_change_with_the_user_s_array():
    b, array = wb.Builder(), np.ones(2, "f")
    graph = b.build(y=b.parameter("w", array) * 2)
    array[:] = 0
    assert wb.run(graph).outputs["y"].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.Relu(x, name="x"), "is taken"),
        (lambda b, x: b.Softmax(x, axes=1), 'no attribute or input "axes"'),
        (lambda b, x: b.Relu(wb.Builder().input("y", (1,))), "another Builder"),
        (lambda b, x: b.input("y", (1, 2), axes=("N",)), "2 dimensions, but 1 axis name"),
        (lambda b, x: b.input("y", (-1,)), "negative size"),
        (lambda b, x: b.input("y", "batch"), "tuple of sizes"),
        (lambda b, x: b.input("y", (1, 2), axes=(0, 1)), "must be names"),
        (lambda b, x: b.parameter(np.ones(2), "w"), "comes first"),
        (lambda b, x: wb.Builder(opset="17"), "whole number"),
        (lambda b, x: b.build(x).subgraph(None), "no node"),
        (lambda b, x: b.build(), "needs an output"),
        (lambda b, x: b.build(b.memorize(x, steps=2).value), "never updated"),
        (lambda b, x: b.stack(x, count=0), "1 or more"),
        (lambda b, x: bool(x > 0), "Where"),
        (lambda b, x: wb.run(b), "takes a graph"),
    ],
)
def test_a_wrong_call_says_what_to_do(mistake, message):
    b = wb.Builder()
    with pytest.raises(wb.WorkbenchError, match=message):
        mistake(b, b.input("x", (2,)))


def test_a_mistyped_operator_gets_a_suggestion():
    with pytest.raises(AttributeError, match='Did you mean "Relu"'):
        _ = wb.Builder().relu


def test_a_subgraph_keeps_its_weights_and_is_fed_at_the_cut():
    part = mlp().subgraph(["fc2", "relu2"])
    whole = wb.run(mlp())
    assert (part.inputs, part.outputs, set(part.weights)) == (("relu1",), ("relu2",), {"w2", "b2"})
    np.testing.assert_array_equal(wb.run(part, {"relu1": whole.value("relu1")}).outputs["relu2"], whole.value("relu2"))


@pytest.mark.parametrize("graph", [mlp(), cnn()], ids=["mlp", "cnn"])
def test_every_tensor_agrees_with_onnxruntime(graph):
    trace = wb.run(graph)
    for name, expected in onnxruntime_tensors(as_onnx(graph), trace.inputs).items():
        np.testing.assert_allclose(trace.value(name), expected, rtol=1e-4, atol=1e-6, err_msg=name)


def test_importing_the_package_loads_no_widgets_or_plots():
    code = "import sys, workbench; print([m for m in ('matplotlib', 'ipywidgets', 'anywidget') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
