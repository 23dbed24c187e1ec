"""Slices and gradients, saved as ONNX and run by onnxruntime."""

import numpy as np
import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis.extra.numpy import basic_indices

import workbench as wb
from tests.support import models, sliced
from tests.support.examples import cnn, from_text, mlp
from tests.support.oracles import onnxruntime_tensors, relative_error
from workbench.formats.onnx.save import to_model


def assert_onnxruntime_agrees(graph, inputs=None):
    model, trace = to_model(graph), wb.run(graph, inputs)
    onnx.checker.check_model(model, full_check=True)
    assert trace.ok and {node.domain for node in model.graph.node} == {""}
    theirs = onnxruntime_tensors(model, trace.inputs)
    for name in graph.writer:
        assert relative_error(theirs[name], trace.value(name)) < 1e-5, name


@settings(max_examples=60)
@given(basic_indices((3, 4, 2), allow_newaxis=True))
@example(np.s_[-9::-1])
@example(np.s_[:, :-1:-1, -1])
@example(np.s_[9:-9:-2, ..., None])
def test_reads(key):
    b = wb.Builder()
    assert_onnxruntime_agrees(b.build(b.input("x", ("N", 4, 2))[key]), np.arange(24).reshape(3, 4, 2))


@settings(max_examples=30)
@given(sliced.random_writes())
def test_writes_and_their_gradients(program):
    assert_onnxruntime_agrees(wb.differentiate(program[0]).graph)


@pytest.mark.parametrize("opset", [11, 13, 23])
def test_a_saved_graph_opens_again_with_its_names(tmp_path, opset):
    b = wb.Builder(opset=opset)
    x, c = b.input("x", (2, 2), "int64"), b.buffer("c", (4,))
    c[:2], c[3] = x[1, ::-1], 7
    graph = b.build(c, never=b.buffer("blank", (1,)))
    assert_onnxruntime_agrees(graph)
    wb.save(graph, tmp_path / "slices.onnx")
    assert wb.run(wb.load(tmp_path / "slices.onnx"), [[1, 2], [3, 4]]).outputs["c"].tolist() == [4, 3, 0, 7]


@pytest.mark.parametrize("graph", [mlp(), cnn(), sliced.critic()], ids=["mlp", "cnn", "critic"])
def test_first_and_second_derivatives(graph):
    first = wb.differentiate(graph)
    assert_onnxruntime_agrees(first.graph)
    assert_onnxruntime_agrees(wb.differentiate(first.graph, "d(w1)").graph)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Conv", {"strides": [2, 3], "pads": [1, 0, 2, 1], "group": 2}),
        ("Conv", {"dilations": [2, 1], "strides": [1, 2], "group": 2}),
        ("Conv", {"auto_pad": "SAME_LOWER", "strides": [2, 2], "group": 2}),
        ("MaxPool", {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 1, 0], "ceil_mode": 1}),
        ("AveragePool", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}),
        ("AveragePool", {"kernel_shape": [2, 3], "strides": [3, 3], "pads": [1] * 4, "count_include_pad": 1}),
        ("Gather", {"indices": [[1, -1], [1, 0]], "axis": 2}),
    ],
)
def test_the_helpers_of_gradient_rules(op, attributes):
    b = wb.Builder()
    weights = [b.input("w", (6, 2, 3, 2))] if op == "Conv" else []
    y = b.op(op, b.input("x", (2, 4, 7, 8)), *weights, **attributes)
    assert_onnxruntime_agrees(wb.differentiate(b.build(y * y)).graph)


def test_the_gradients_of_an_old_model():
    body = """
        u = Unsqueeze<axes=[0]>(x) s = Softmax<axis=1>(u) a, b = Split<axis=2>(s)
        m = Mul(a, b) y = ReduceMean<axes=[1]>(m)
    """
    graph = from_text(body, "(float[N,4] x) => (float[1,1,2] y)", opset=11)
    with pytest.raises(wb.WorkbenchError, match="ONNX has no operator"):
        to_model(wb.differentiate(graph).graph)
    fixed = wb.differentiate(graph, shapes={"N": 3}).graph
    assert_onnxruntime_agrees(fixed)
    assert not wb.run(fixed, np.ones((2, 4))).ok


@pytest.mark.models
@pytest.mark.parametrize(
    ("path", "inputs", "wrt"),
    [
        (models.minilm_path, models.minilm_inputs(), "embeddings.position_embeddings.weight"),
        (models.resnet_path, models.resnet_inputs(), "pixel_values"),
    ],
    ids=["MiniLM", "ResNet-50"],
)
def test_onnxruntime_computes_the_gradient_of_a_real_model(path, inputs, wrt):
    graph = wb.load(path())
    (output,) = graph.outputs
    seeds = {output: np.random.default_rng(0).normal(size=wb.run(graph, inputs).value(output).shape)}
    grads = wb.differentiate(graph, seeds, wrt, shapes={name: array.shape for name, array in inputs.items()})
    theirs = onnxruntime_tensors(to_model(grads.graph), inputs)[grads.gradient_of(wrt).tensor]
    error = relative_error(theirs, wb.run(graph, inputs, seeds, wrt).grad(wrt))
    assert error < 1e-3


@pytest.mark.parametrize("op", ["Cast", "CastLike"])
def test_a_cast_that_would_begin_to_saturate_is_not_saved(op):
    def built(opset, to):
        b = wb.Builder(opset=opset)
        x = b.input("x", (1,))
        y = (
            b.Cast(x, to=to)
            if op == "Cast"
            else b.CastLike(x, onnx.numpy_helper.to_array(onnx.helper.make_tensor("", to, [1], [0])))
        )
        return b.build(y=b.Cast(y, to=onnx.TensorProto.FLOAT), newer=b.Swish(x))

    fnuz = onnx.TensorProto.FLOAT8E4M3FNUZ
    with pytest.raises(wb.WorkbenchError, match=r"Builder\(opset=24\)"):
        to_model(built(21, fnuz))
    for graph, expected in (built(24, fnuz), 240), (built(21, onnx.TensorProto.FLOAT8E4M3FN), 448):
        assert wb.run(wb.load(to_model(graph)), [np.inf]).outputs["y"] == expected
