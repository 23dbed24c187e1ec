"""Whole models: every tensor against onnxruntime, and gradients against PyTorch."""

import warnings

import numpy as np
import pytest

import workbench as wb
from tests.support import models
from tests.support.oracles import onnxruntime_tensors, relative_error

pytestmark = pytest.mark.models

ARCHITECTURES = ["vit", "swin", "convnext", "mobilenet", "whisper", "wav2vec2", "t5", "llama", "lstm", "unet"]
EXPORTERS = {
    "old-14": {"dynamo": False, "opset_version": 14},
    "new": {"dynamo": True, "external_data": False},
    "new-23": {"dynamo": True, "external_data": False, "opset_version": 23},
}


def assert_matches_onnxruntime(path, inputs, tolerance=1e-4):
    graph = wb.load(path)
    trace = wb.run(graph, inputs)
    assert [str(finding) for finding in trace.findings] == []
    for name, expected in onnxruntime_tensors(path, inputs).items():
        actual = trace.value(name)
        if isinstance(expected, np.ndarray):
            assert actual.dtype == expected.dtype, name
            masked = ~(np.abs(expected) < 1e30)  # Beside these, any error of the rest would look small.
            np.testing.assert_allclose(actual[masked], expected[masked], 1e-6, err_msg=name)
            assert relative_error(actual[~masked], expected[~masked]) < tolerance, name
    return graph


def assert_gradients_match_pytorch(graph, module, inputs):
    """Returns how many gradients it compared: those of float inputs, and of the weights that kept their names."""
    import torch

    tensors = {name: torch.from_numpy(array).requires_grad_(array.dtype.kind == "f") for name, array in inputs.items()}
    output = module(*tensors.values())
    seed = np.random.default_rng(0).standard_normal(output.shape, np.float32)
    output.backward(torch.from_numpy(seed))
    trace = wb.run(graph, inputs, backward={graph.outputs[0]: seed})
    assert [str(finding) for finding in trace.findings] == []
    named = {
        name: weight for name, weight in module.named_parameters(remove_duplicate=False) if name in graph.parameters
    }
    expected = {name: tensor.grad.numpy() for name, tensor in (tensors | named).items() if tensor.grad is not None}
    for name, gradient in expected.items():
        assert relative_error(trace.grad(name), gradient) < 1e-3, name
    return len(expected)


@pytest.mark.parametrize(
    ("path", "inputs"), [(models.resnet_path, models.resnet_inputs(2)), (models.gpt2_path, models.gpt2_inputs(64))]
)
def test_every_tensor_matches_onnxruntime(path, inputs):
    assert_matches_onnxruntime(path(), inputs)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_architecture_runs_clean_and_right(architecture, exporter, tmp_path):
    import torch

    from tests.ops import architectures

    torch.manual_seed(0)
    module, arguments = getattr(architectures, architecture)()
    inputs = {f"x{index}": argument.numpy() for index, argument in enumerate(arguments)}
    path, options = tmp_path / "model.onnx", EXPORTERS[exporter]
    if not options["dynamo"]:
        options = {**options, "dynamic_axes": {name: {0: "batch"} for name in inputs}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), arguments, path, input_names=list(inputs), verbose=False, **options)
    graph = assert_matches_onnxruntime(path, inputs)
    assert wb.infer_dims(graph).findings == []
    assert_gradients_match_pytorch(graph, module.eval(), inputs)
