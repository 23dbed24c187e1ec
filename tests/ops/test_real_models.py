"""Whole models: every tensor against onnxruntime, and gradients against PyTorch."""

import warnings

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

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


def assert_matches_onnxruntime(path, inputs, tolerance=1e-4, noise=()):
    """`noise` names the tensors that hold random numbers, which differ from one runtime to another."""
    graph = wb.load(path)
    trace = wb.run(graph, inputs)
    assert [str(finding) for finding in trace.findings] == []
    for name, expected in onnxruntime_tensors(path, inputs).items():
        actual, node = trace.value(name), graph.writer[name]
        if isinstance(expected, np.ndarray):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
            if name not in noise:
                masked = ~(np.abs(expected) < 1e30)  # Beside these, any error of the rest would look small.
                np.testing.assert_allclose(actual[masked], expected[masked], 1e-6, err_msg=name)
                # The mean of centred values is nothing but rounding, so it is measured against those values.
                scale = np.abs(trace.value(node.inputs[0]) if node.op == "ReduceMean" else expected[~masked])
                limit = tolerance * scale.max(initial=0) if expected.dtype.kind == "f" else 0
                np.testing.assert_allclose(actual[~masked], expected[~masked], 0, limit, err_msg=name)
    return graph


def assert_gradients_match_pytorch(graph, module, inputs):
    """Returns how many it compared: those of float inputs, and of the weights that the exporter left as they were."""
    import torch

    tensors = {name: torch.from_numpy(array).requires_grad_(array.dtype.kind == "f") for name, array in inputs.items()}
    output = module(*tensors.values())
    seed = np.random.default_rng(0).standard_normal(output.shape, np.float32)
    output.backward(torch.from_numpy(seed))
    trace = wb.run(graph, inputs, backward={graph.outputs[0]: seed})
    assert [str(finding) for finding in trace.findings] == []
    named = {
        name: weight
        for name, weight in module.named_parameters(remove_duplicate=False)
        if name in graph.parameters and np.array_equal(graph.weights[name], weight.detach())
    }
    expected = {name: tensor.grad.numpy() for name, tensor in (tensors | named).items() if tensor.grad is not None}
    rounding = 1e-6 * max(np.abs(gradient).max() for gradient in expected.values())
    for name, gradient in expected.items():
        if name.endswith("bias") and np.abs(gradient).max() < rounding:  # A softmax or a normalisation cancels it.
            assert np.abs(trace.grad(name)).max() < rounding, name
        else:
            assert relative_error(trace.grad(name), gradient) < 1e-3, name
    return len(expected)


def from_torch(module, inputs):
    """The graph, and the inputs under the names that it gives them."""
    graph = wb.from_torch(module, tuple(inputs))
    return graph, dict(zip(graph.inputs, inputs, strict=True))


@pytest.mark.parametrize(
    ("path", "inputs"), [(models.resnet_path, models.resnet_inputs(2)), (models.gpt2_path, models.gpt2_inputs(64))]
)
def test_every_tensor_matches_onnxruntime(path, inputs):
    assert_matches_onnxruntime(path(), inputs)


def test_a_piper_voice_matches_onnxruntime():
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = np.random.default_rng(0).integers(1, 100, (1, 12))
    inputs = {"input": phonemes, "input_lengths": np.int64([12]), "scales": np.float32([0, 1, 0])}  # With no noise.
    noise = {"/dp/RandomNormalLike_output_0", "/RandomNormalLike_output_0", "/Mul_5_output_0"}
    graph = assert_matches_onnxruntime(path, inputs, 1e-3, noise)
    assert wb.run(graph, inputs, backward=True).ok


def test_gradients_pass_through_a_split_of_a_dynamic_axis():
    import torch

    class Splitting(torch.nn.Module):
        def forward(self, x):
            head, tail = x.split([1, x.shape[0] - 1])
            wide, _, narrow = tail.split(2, -1)
            return wide * narrow + head.sum()

    graph = wb.from_torch(Splitting(), torch.ones(4, 5), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    x = np.random.default_rng(0).standard_normal((6, 5), np.float32)
    assert assert_gradients_match_pytorch(graph, Splitting(), {"x": x}) == 1


def take_the_same_side_of_each_kink(module, trace):
    """A few of ResNet's nine million Relu operands are within rounding of 0, and which ones depends on the processor.

    One such flip moves PyTorch's own input gradient by 1.3e-3 from its float64 one. Gives the flips of each Relu.
    """
    import torch

    operands, flips = (trace.value(node.inputs[0]) for node in trace.graph.nodes if node.op == "Relu"), []

    def nudge(_, given):
        (theirs,), ours = given, torch.tensor(next(operands))
        flipped = (ours > 0) != (theirs > 0)
        assert ((ours - theirs)[flipped].abs() < 1e-4).all()
        flips.append(int(flipped.sum()))
        return torch.where(flipped, theirs - theirs.detach() + ours, theirs)

    for layer in module.modules():
        if isinstance(layer, torch.nn.ReLU):
            layer.register_forward_pre_hook(nudge)
    return flips


def test_the_gradients_of_resnet_50_match_pytorch():
    module = models.resnet_module()
    graph, inputs = from_torch(module, models.resnet_inputs().values())
    flips = take_the_same_side_of_each_kink(module, wb.run(graph, inputs))
    assert assert_gradients_match_pytorch(graph, module, inputs) == 1 + 161
    assert len(flips) == 49
    assert sum(flips) < 30


def test_the_weight_gradients_of_distilgpt2_match_pytorch():
    module = models.gpt2_module()
    graph, inputs = from_torch(module, models.gpt2_inputs(24).values())
    assert assert_gradients_match_pytorch(graph, module, inputs) == 76


def test_the_input_gradient_of_distilgpt2_matches_pytorch():
    module, (ids, mask) = models.gpt2_module("inputs_embeds"), models.gpt2_inputs(24).values()
    graph, inputs = from_torch(module, [module.model.transformer.wte.weight.detach().numpy()[ids], mask])
    assert assert_gradients_match_pytorch(graph, module, inputs) == 1 + 76


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_architecture_runs_clean_and_right(architecture, exporter, tmp_path):
    import torch

    from tests.ops import architectures

    module, arguments = architectures.built(architecture)
    inputs = {f"x{index}": argument.numpy() for index, argument in enumerate(arguments)}
    path, options = tmp_path / "model.onnx", EXPORTERS[exporter]
    if not options["dynamo"]:
        options = {**options, "dynamic_axes": {name: {0: "batch"} for name in inputs}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, arguments, path, input_names=list(inputs), verbose=False, **options)
    graph = assert_matches_onnxruntime(path, inputs)
    assert wb.infer_dims(graph).findings == []
    assert assert_gradients_match_pytorch(graph, module.eval(), inputs) > 0
