import numpy as np
import pytest

import workbench as wb
from tests.support import models
from tests.support.oracles import onnxruntime_tensors, relative_error

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def minilm():
    return wb.load(models.minilm_path())


@pytest.mark.parametrize(("batch", "tokens", "padding"), [(1, 7, 0), (3, 40, 9)])
def test_shapes_and_values_equal_those_of_onnxruntime(minilm, batch, tokens, padding):
    inputs = models.minilm_inputs(batch, tokens, padding)
    expected = onnxruntime_tensors(models.minilm_path(), inputs)
    dims = wb.infer_dims(minilm, {name: array.shape for name, array in inputs.items()})
    trace = wb.run(minilm, inputs)
    assert (len(expected), dims.findings, trace.findings) == (637, [], [])
    for name, real in expected.items():
        assert (dims.shape(name), dims.dtype(name)) == (real.shape, real.dtype), name
        assert relative_error(trace.value(name), real) < 1e-4, name
    assert {next(c.kernel for c in trace.kernels(node.name) if c.matches) for node in minilm.nodes} == {"numpy"}


def test_weight_gradients_agree_with_finite_differences(minilm):
    """Each weight is moved along its own gradient, and along a random direction that would show a missing part."""
    inputs = models.minilm_inputs(2, 6, padding=2)
    random = np.random.default_rng(0)
    seed = random.standard_normal((2, 6, 384))
    trace = wb.run(minilm, inputs, backward={"last_hidden_state": seed})
    assert trace.findings == []

    def slope(name, direction, step):
        moved = (wb.run(minilm, {**inputs, name: minilm.weights[name] + s * direction}) for s in (step, -step))
        ahead, behind = (np.sum(run.outputs["last_hidden_state"] * seed) for run in moved)
        return (ahead - behind) / (2 * step)

    assert len(minilm.parameters) == 101
    for name in minilm.parameters:
        gradient = trace.grad(name).astype(np.float64)
        norm = np.linalg.norm(gradient)
        if name.endswith("key.bias"):  # Softmax ignores a shift, so this gradient is zero.
            assert norm < 1e-4
            continue
        noise = random.standard_normal(gradient.shape) * (gradient.any(-1, keepdims=True) if "embed" in name else 1)
        direction = gradient / norm + noise / np.linalg.norm(noise)
        assert slope(name, direction, min(0.03, 0.3 / norm)) == pytest.approx(np.sum(gradient * direction), rel=5e-3), (
            name
        )


@pytest.mark.parametrize(
    "shapes", [None, {"batch_size": 2, "sequence_length": 9}, {"batch_size": 1, "sequence_length": 12}]
)
def test_the_hidden_states_of_every_layer_keep_their_axis_names(minilm, shapes):
    dims = wb.infer_dims(minilm, shapes)
    assert dims.findings == []
    for layer in range(6):
        for block in ("attention/self/Reshape_3", "attention/output/LayerNorm/Add_1", "output/LayerNorm/Add_1"):
            assert dims.axes(f"/encoder/layer.{layer}/{block}")[:2] == ("batch_size", "sequence_length")
    assert dims.shape("last_hidden_state")[::2] == (shapes["batch_size"] if shapes else "batch_size", 384)


@pytest.mark.parametrize(
    ("path", "inputs"), [(models.resnet_path, models.resnet_inputs), (models.gpt2_path, models.gpt2_inputs)]
)
def test_other_healthy_models_get_no_finding(path, inputs):
    graph = wb.load(path())
    assert wb.infer_dims(graph).findings == []
    assert wb.infer_dims(graph, {name: array.shape for name, array in inputs().items()}).findings == []
