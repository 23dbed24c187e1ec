import numpy as np
import onnx
import pytest

import workbench as wb
from tests.support.examples import from_text

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


def network(torch):
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
            self.fc, self.tied = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
            self.tied.weight = self.fc.weight
            self.register_buffer("gain", torch.rand(4))

        def forward(self, image, shift):
            pooled = self.block(image).mean((2, 3))
            return self.tied(self.fc(pooled[None])) ** 2 * self.gain + shift

    torch.manual_seed(0)
    return Net()


@pytest.mark.parametrize("training", [False, True])
def test_outputs_and_gradients_match_pytorch(torch, training):
    module, args = network(torch).train(training), (torch.randn(2, 3, 5, 5), torch.randn(4))
    graph = wb.from_torch(module, args)
    assert (graph.name, graph.inputs) == ("Net", ("image", "shift"))
    assert set(graph.parameters) == set(dict(module.named_parameters()))
    trace = wb.run(graph, args, backward=True)
    (output := module(*args)).sum().backward()
    assert trace.ok
    np.testing.assert_allclose(trace.value(graph.outputs[0]), output.detach(), atol=1e-5)
    for name, parameter in module.named_parameters():
        np.testing.assert_allclose(trace.grad(name), parameter.grad, atol=1e-5, err_msg=name)


def test_scopes_sources_and_roles_are_kept_and_survive_saving(torch, tmp_path, capfd):
    graph = wb.from_torch(
        network(torch).eval(),
        np.ones((2, 3, 5, 5), np.float32),
        kwargs={"shift": torch.ones(4)},
        dynamic_shapes={"image": {0: "batch"}, "shift": None},
    )
    assert capfd.readouterr() == ("", "")
    wb.save(graph, tmp_path / "m.onnx")
    for each in graph, wb.load(tmp_path / "m.onnx"):
        conv = next(node for node in each.nodes if node.op == "Conv")
        assert conv.source.startswith("test_torch.py:")
        assert conv.source.endswith("pooled = self.block(image).mean((2, 3))")
        assert "block.0" in conv.metadata["pkg.torch.onnx.name_scopes"]
        assert {"gain", "block.1.running_mean"} <= set(each.weights) - set(each.parameters)
        assert wb.run(each, dims={"batch": 5}).value(each.outputs[0]).shape == (1, 5, 4)


def test_a_branch_is_differentiated_as_pytorch_does(torch):
    class Gate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.tensor([2.0, 3.0]))

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x, w: (x * w).sin(), lambda x, w: (x + w).cos(), (x, self.w))

    graph, w = wb.from_torch(Gate(), torch.ones(2)), np.float32([2, 3])
    np.testing.assert_allclose(wb.run(graph, [1, 2], True).grad("w"), [1, 2] * np.cos([1, 2] * w), rtol=1e-5)
    np.testing.assert_allclose(wb.run(graph, [-1, -2], True).grad("w"), -np.sin(w - [1, 2]), rtol=1e-5)


def test_what_cannot_be_exported_is_one_sentence(torch, capfd):
    with pytest.raises(wb.WorkbenchError, match="could not export Linear: ") as raised:
        wb.from_torch(torch.nn.Linear(3, 2), torch.ones(1, 5))
    assert "\n" not in str(raised.value)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(wb.WorkbenchError, match=r"takes a torch\.nn\.Module"):
        wb.from_torch({}, ())
    with pytest.raises(wb.WorkbenchError, match="from_torch"):
        wb.load(torch.nn.ReLU())


def test_tensors_are_converted_to_the_declared_dtype(torch):
    for x in torch.tensor([1.5, -2], dtype=torch.bfloat16), torch.tensor([1.5, -2], dtype=float, requires_grad=True):
        np.testing.assert_array_equal(wb.run(from_text("y = Relu(x)"), x).value("y"), np.float32([1.5, 0]), strict=True)


def test_a_checkpoint_is_named(torch, tmp_path):
    for zipped in True, False:
        torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "m.onnx", _use_new_zipfile_serialization=zipped)
        with pytest.raises(wb.WorkbenchError, match="PyTorch checkpoint"):
            wb.load(tmp_path / "m.onnx")


def module_of(torch, forward, **members):
    """`forward(self, x)`, with a Linear `fc` and these members."""
    module = type("Made", (torch.nn.Module,), {"forward": forward})()
    torch.manual_seed(0)
    for name, member in {"fc": torch.nn.Linear(3, 3), **members}.items():
        setattr(module, name, member)
    return module


def assert_like_pytorch(graph, module, *args):
    trace = wb.run(graph, args, backward=True)
    module.zero_grad()
    (output := module(*args)).sum().backward()
    assert trace.ok
    np.testing.assert_allclose(trace.value(graph.outputs[0]), output.detach(), atol=1e-5)
    for name, parameter in module.named_parameters():
        np.testing.assert_allclose(trace.grad(name), parameter.grad, atol=1e-5, err_msg=name)


def test_gradients_stop_where_they_do_in_pytorch(torch, tmp_path):
    def forward(self, ids):
        hidden = self.fc(self.table(ids))
        with torch.no_grad():
            scale = hidden.sin().cos()
        with torch.inference_mode():
            shift = hidden.exp()
        hidden = hidden + shift
        rounded = hidden + (hidden.round() - hidden).detach()
        return torch.cond(scale.sum() > 0, lambda h, s: h.detach() * h * s, lambda h, s: h + s, (rounded, scale))

    module, ids = module_of(torch, forward, table=torch.nn.Embedding(4, 3, padding_idx=1)), torch.tensor([[1, 0, 1, 3]])
    with torch.no_grad():
        graph = wb.from_torch(module, ids)
    wb.save(graph, tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    for each in graph, wb.load(tmp_path / "m.onnx"):
        assert_like_pytorch(each, module, ids)
    assert wb.compare(graph, "onnxruntime", ids).ok


def test_a_parameter_behind_a_detach_is_reported(torch):
    graph = wb.from_torch(module_of(torch, lambda self, x: self.fc(x).detach() * x), np.ones((2, 3)))
    findings = wb.run(graph, backward=True).findings
    assert [(finding.kind, graph.node(finding.node).op) for finding in findings] == [("gradient", "Detach")]


def test_a_weight_may_have_the_name_of_an_input_or_an_operator(torch):
    weights = {name: torch.nn.Parameter(torch.rand(3)) for name in ("x", "sin")}
    module, x = module_of(torch, lambda self, x: self.fc(x * self.x).sin() * self.sin, **weights), torch.randn(2, 3)
    assert_like_pytorch(wb.from_torch(module, x), module, x)


def test_one_example_may_stand_for_two_inputs(torch):
    module, x = module_of(torch, lambda self, a, b: self.fc(a) * b), torch.randn(2, 3)
    assert_like_pytorch(wb.from_torch(module, (x, x)), module, x, x + 1)


def test_the_parts_of_a_split_have_shapes_and_gradients(torch):
    def forward(self, x):
        (a, b), (_, c) = self.fc(x).split(2, -1), x.chunk(2)
        return a * b * c.split([2, 1], 1)[0]

    module, x = module_of(torch, forward), torch.randn(2, 3)
    graph = wb.from_torch(module, x)
    assert wb.infer_dims(graph).shape(graph.outputs[0]) == (2, 2)
    assert_like_pytorch(graph, module, x)
    assert wb.compare(graph, "onnxruntime").ok


def test_a_parameter_that_is_changed_in_place_keeps_its_gradient(torch):
    def forward(self, x):
        with torch.no_grad():
            self.fc.weight.clamp_(-0.2, 0.2)
        return self.fc(x)

    module, x = module_of(torch, forward), torch.randn(2, 3)
    assert_like_pytorch(wb.from_torch(module, x), module, x)


def test_an_export_that_fails_late_is_one_sentence_too(torch):
    with pytest.raises(wb.WorkbenchError, match="could not export Made"):
        wb.from_torch(module_of(torch, lambda self, x: self.fc(x).data * self.fc(x)), torch.ones(2, 3))


def test_a_module_that_exports_only_with_gradients_off_opens(torch):
    import transformers

    config = transformers.T5Config(d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=4, vocab_size=50)
    module, ids = transformers.T5EncoderModel(config).eval(), torch.arange(6)[None]
    graph = wb.from_torch(module, ids)
    assert not graph.findings
    (output,) = wb.run(graph, ids).outputs.values()
    np.testing.assert_allclose(output, module(ids)[0].detach(), atol=1e-5)
