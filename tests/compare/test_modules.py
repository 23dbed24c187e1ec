"""A live PyTorch module as the reference."""

import copy
import dataclasses
import types
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import workbench as wb

pytestmark = pytest.mark.models


@pytest.fixture(autouse=True)
def _import():
    global torch, nn, planted
    import torch
    from torch import nn

    from tests.compare import planted

    torch.manual_seed(0)


def legacy(module, args, tmp_path, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, args, path := tmp_path / "m.onnx", dynamo=False, **options)
    return wb.load(path)


def module_of(forward, **parts):
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module.eval()


SPOILERS = {
    "blocks.1.gate": (lambda part: setattr(part, "baked", True), "torch.sigmoid(x)"),
    "blocks.1.norm2": (lambda part: setattr(part, "eps", 1e-2), "self.norm2(x)"),
    "blocks.1.act": (lambda part: setattr(part, "approximate", "tanh"), "self.act("),
    "blocks.1.attention.key": (lambda part: part.weight.data.add_(0.01 * torch.randn(32, 32)), "each(x)"),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_the_module_and_the_line_of_a_fault_in_a_legacy_export(name, tmp_path):
    (module, x), (spoil, line) = planted.built("encoder"), SPOILERS[name]
    module.blocks[1].down.weight.data *= 4  # So that the tanh form of GELU moves the output past the tolerance.
    spoil((stale := copy.deepcopy(module)).get_submodule(name))
    graph = legacy(stale, (x,), tmp_path, opset_version=14)
    comparison = wb.compare(graph, module, x)
    assert (comparison.status, comparison.module) == ("differs", name), comparison
    assert line in comparison.source and comparison.source.startswith("planted.py:")
    assert all(name.split(".")[-1] in each for each in comparison.suspects)
    assert repr(comparison).partition("\n")[0].endswith(f'not ok, the fault is in the module "{name}"')
    assert ('"blocks.1.attention.key.weight"' in repr(comparison)) == name.endswith("key")
    assert wb.compare(stale, graph, x).ok
    assert wb.compare(stale, module, x).module == name


def test_a_legacy_export_against_another_export(tmp_path):
    module, x = planted.built("encoder")
    reference = wb.load(planted.exported("encoder", "dynamo"))
    module.blocks[1].norm2.eps = 1e-3
    comparison = wb.compare(legacy(module, (x,), tmp_path, opset_version=14), reference, x)
    assert (comparison.status, comparison.module) == ("differs", "blocks.1.norm2")
    assert {row.status for row in comparison.rows[-5:]} <= {"agrees", "inherited"}


def test_constant_folding_on_and_off(tmp_path):
    module, x = planted.built("encoder")
    one, other = (legacy(module, (x,), tmp_path, do_constant_folding=each) for each in (True, False))
    assert wb.compare(one, other).ok
    assert wb.compare(other, one).ok


def test_a_fault_of_the_exporter_that_two_exports_share(tmp_path):
    module = module_of(lambda self, x: self.pool(x) + 1, pool=nn.AvgPool2d(2, divisor_override=1))
    with warnings.catch_warnings(action="ignore"):
        model = torch.onnx.export(module, (x := torch.randn(1, 2, 4, 4),), verbose=False).model_proto
    is_right = np.allclose(wb.run(wb.load(model), x).outputs[model.graph.output[0].name], module(x))
    assert "would share a fault of its exporter" in repr(wb.compare(model, model, x))
    comparison = wb.compare(model, module, x)
    assert (comparison.ok, comparison.module) == ((True, None) if is_right else (False, "pool"))


def test_generated_inputs_find_a_length_and_a_branch_that_are_baked_in(tmp_path):
    def by_length(self, x):
        return self.fc(x).reshape(1, int(x.shape[1]), 2, 2).sum(-1)

    def by_sign(self, x):
        return self.fc(x if x.min() > 0 else x.abs())

    for forward, words in ((by_length, "tokens = "), (by_sign, "both signs")):
        module, axes = module_of(forward, fc=nn.Linear(4, 4)), {"x": {1: "tokens"}}
        graph = legacy(module, (torch.rand(1, 8, 4),), tmp_path, input_names=["x"], dynamic_axes=axes)
        comparison = wb.compare(graph, module)
        assert (comparison.status, comparison.module) == ("differs", ""), comparison
        assert words in repr(comparison) and "return self.fc(x" in comparison.source


def test_an_export_for_training(tmp_path):
    module, x = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2)), torch.randn(3, 4)
    graph = legacy(module, (x,), tmp_path, training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)
    assert wb.compare(graph, module.train(), x).status == "inconclusive"
    comparison = wb.compare(graph, module.eval(), x)
    assert (comparison.status, graph.node(comparison.culprit).op) == ("differs", "Dropout")
    comparison = wb.compare(legacy(module, (x,), tmp_path), module.train(), x)
    assert (comparison.status, comparison.module) == ("differs", "1")
    assert "call its eval()" in repr(comparison)


def test_the_module_is_left_as_it_was(tmp_path):
    def forward(self, x):
        self.calls.append(1)
        self.count += 1
        with torch.no_grad():
            self.fc.weight.clamp_(-0.1, 0.1)
        return self.norm(self.fc(x.mul_(2))) + 0 * torch.rand(1)

    module, x = module_of(forward, fc=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), calls=[], count=0), torch.randn(3, 4)
    graph = legacy(copy.deepcopy(module).fc, (x,), tmp_path)
    before, given, generator = copy.deepcopy(module.train().state_dict()), x.clone(), torch.get_rng_state()
    wb.compare(graph, module, x, backward=True)
    torch.testing.assert_close((module.state_dict(), x, torch.get_rng_state()), (before, given, generator))
    assert (module.calls, module.count, module.training, module.fc.weight.grad) == ([], 0, True, None)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())


def test_the_ways_to_call_a_module(tmp_path):
    def forward(self, x, mask, unused=None, twice=False):
        y = self.fc(x) * mask * (2 if twice else 1)
        return {"sum": y.sum(1), "rest": [y, None]}

    module, (x, mask) = module_of(forward, fc=nn.Linear(4, 4)), torch.randn(2, 3, 4)
    graph = legacy(module, (x, mask), tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    by_graph = dict(zip(graph.inputs, (x.numpy(), mask.tolist()), strict=True))
    for inputs in (None, (x, mask), [x, mask], (x, mask, x), {"x": x, "mask": mask}, by_graph):
        assert wb.compare(graph, module, inputs).ok, inputs
    assert wb.compare(session, module, (x, mask)).ok
    assert wb.compare(wb.run(graph), module).ok
    assert wb.compare(module, session, {"x": x, "mask": mask, "twice": True}).status == "differs"
    assert wb.compare(graph, module.double(), (x, mask)).ok
    failed = wb.compare(graph, nn.Linear(5, 5), (x, mask))
    assert (failed.status, "The module raised TypeError" in repr(failed)) == ("inconclusive", True)


@pytest.mark.parametrize("architecture", ["encoder", "resnet", "unet", "lstm", "mixer"])
@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
def test_gradients_agree(architecture, exporter):
    module, x = planted.built(architecture)
    comparison = wb.compare(planted.erased(planted.exported(architecture, exporter)), module, x, backward=True)
    assert comparison.ok, comparison
    assert any(row.kind == "weight gradient" for row in comparison.rows)


def test_a_backward_that_the_export_has_lost(tmp_path):
    class Clipped(torch.autograd.Function):
        forward = staticmethod(lambda context, x: torch.tanh(x))
        backward = staticmethod(lambda context, dy: dy.clamp(-0.1, 0.1))

    act = module_of(lambda self, x: Clipped.apply(x))
    module, x = nn.Sequential(nn.Linear(4, 8), act, nn.Linear(8, 2)).eval(), torch.randn(3, 4)
    graph = legacy(module, (x,), tmp_path)
    assert wb.compare(graph, module, x).ok
    comparison = wb.compare(graph, module, x, backward=True)
    assert (comparison.first.phase, graph.node(comparison.culprit).op, comparison.module) == ("backward", "Tanh", "1")


def test_a_loop_in_python_against_a_loop_in_the_file(tmp_path):
    def forward(self, x):
        for _ in range(x.shape[0]):
            x = torch.nn.functional.leaky_relu(self.fc(x), 0.1)
        return x

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

    Net.forward = forward
    module, x = Net().eval(), torch.randn(3, 4)
    graph = legacy(torch.jit.script(module), (x,), tmp_path, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    assert "Loop" in {node.op for node in graph.nodes}
    assert wb.compare(graph, module, x).ok
    assert wb.compare(graph, torch.jit.script(module), x).ok
    module.fc.bias.data += 0.1
    comparison = wb.compare(graph, module, x)
    assert (comparison.module, len(comparison.first.inside), comparison.first.turn) == ("fc", 1, 0)


@pytest.mark.parametrize("architecture", ["encoder", "unet"])
def test_planted_faults(architecture):
    """A part of what `make bench` measures."""
    outcomes = list(planted.outcomes([architecture], ["legacy"], each=1))
    assert len(outcomes) >= 30
    assert {each.status for each in outcomes} == {"differs"}
    assert [each for each in outcomes if not (each.in_region and each.size <= 12)] == []
    assert [each for each in outcomes if not each.right_module] == []


def test_pytorchs_own_verification_can_be_scored_on_the_same_faults():
    scores = [*planted.verified_by_pytorch(0, 1, ["unet"])]
    assert len(scores) == len([*planted.faults("unet", "dynamo", 0, 1)])
    assert any(is_right for _, is_right in scores)


def test_a_fault_that_a_normalisation_hides_from_one_reader(tmp_path):
    module, x = planted.built("decoder")
    (stale := copy.deepcopy(module)).embed.weight.data *= 1.02
    assert wb.compare(legacy(stale, (x,), tmp_path), module, x).module == "embed"


def test_a_batch_norm_that_the_export_has_folded(tmp_path):
    module, x = planted.built("resnet")
    graph, block = legacy(module, (x,), tmp_path), module[3]
    block.norm2.bias.data += 0.1  # A bias of the convolution would do the same.
    assert 'the module "3.conv2", or in "3.norm2" folded into it' in repr(wb.compare(graph, module, x))
    block.norm2.running_var *= torch.linspace(1, 2, 8)
    assert wb.compare(graph, module, x).module == "3.norm2"
    block.conv2.weight.data[0, 0, 0, 0] += 1
    assert wb.compare(graph, module, x).module == "3.conv2"


def test_the_parts_of_a_fused_node_are_told_apart(tmp_path):
    module, x = planted.built("resnet")
    legacy(module, (x,), tmp_path)
    fused = planted.optimised(onnx.load(tmp_path / "m.onnx"), "onnxruntime")
    (stale := copy.deepcopy(module))[4].conv1.weight.data *= 1.02
    assert wb.compare(fused, stale, x).module == "4.conv1"
    module[4].act = nn.LeakyReLU(0.1)
    assert wb.compare(fused, module, x).module == "4.act"


def test_an_argmax_does_not_move_the_blame(tmp_path):
    module, x = module_of(lambda self, x: self.fc(x).argmax(-1), fc=nn.Linear(16, 7)), torch.randn(2, 5, 16)
    graph = legacy(module, (x,), tmp_path)
    module.fc.bias.data[0] += 3
    assert wb.compare(graph, module, x).culprit == "/fc/Add"


def test_a_last_step_that_the_export_lacks(tmp_path):
    module, x = nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1)), torch.randn(2, 3, 4)
    comparison = wb.compare(legacy(module[:1], (x,), tmp_path), module, x)
    assert comparison.module == "1"
    assert "It equals what the reference has before _softmax" in repr(comparison)


def test_nested_arguments_and_numbers(tmp_path):
    module = module_of(lambda self, parts, gain: parts["p"].sin() + parts["q"][0] * gain)
    args = {"p": torch.randn(3), "q": [torch.randn(3)]}, 2.0
    assert wb.compare(graph := legacy(module, args, tmp_path), module, args).ok
    assert wb.compare(graph, module, (torch.randn(3),)).status == "inconclusive"


def between_layers(forward):
    return nn.Sequential(nn.Linear(4, 4), module_of(forward), nn.Linear(4, 3)).eval()


def test_a_branch_on_a_sum_shows_on_generated_inputs(tmp_path):
    module = module_of(lambda self, x: x.relu() if x.sum() > -5 else -x)
    graph = legacy(module, (x := torch.ones(10, 4),), tmp_path)
    assert wb.compare(graph, module).status == "differs"
    on_the_traced_branch = wb.compare(graph, module, x)
    assert on_the_traced_branch.ok and "may bake in the number that Python reads" in repr(on_the_traced_branch)


def test_a_write_through_a_view_that_the_export_lacks(tmp_path):
    def doubled(self, x):
        x.view(-1).mul_(2)
        return x

    module, x = between_layers(doubled), torch.randn(2, 5, 4)
    assert wb.compare(legacy(module, (x,), tmp_path), module, x).module == "1"


@pytest.mark.parametrize("forward", [lambda _, x: x + (x.round() - x).detach(), lambda _, x: x * x.detach()])
def test_a_gradient_that_the_export_takes_another_way(forward, tmp_path):
    module, x = between_layers(forward), torch.randn(2, 5, 4)
    graph = legacy(module, (x,), tmp_path)
    assert wb.compare(graph, module, x).ok
    comparison = wb.compare(graph, module, x, backward=True)
    assert (comparison.status, comparison.module) == ("differs", "1"), comparison


def test_a_module_may_keep_an_object_and_return_a_dataclass(tmp_path):
    def counting(self, x):
        self.state.calls += 1
        return dataclasses.make_dataclass("Result", ["y"])(self.layer(x))

    module, x = module_of(counting, layer=nn.Linear(4, 3), state=types.SimpleNamespace(calls=0)), torch.randn(2, 4)
    assert wb.compare(legacy(module.layer, (x,), tmp_path), module, x).ok
    assert module.state.calls == 0


def test_wrong_scores_beside_large_boxes_are_traced_to_their_layer(tmp_path):
    def forward(self, x):
        scores = self.cls(x).flatten(2).sigmoid()
        return torch.cat([self.box(x).flatten(2).exp() * 320, scores], 1).transpose(1, 2), scores.argmax(1)

    module, x = module_of(forward, box=nn.Conv2d(8, 4, 1), cls=nn.Conv2d(8, 5, 1)), torch.randn(1, 8, 4, 4) / 3
    module.cls.bias.data.fill_(-6)
    graph = legacy(module, (x,), tmp_path)
    assert wb.compare(graph, module, x).ok
    module.cls.bias.data[0] += 0.01
    assert wb.compare(graph, module, x).module == "cls"


def test_a_file_that_lacks_an_output_of_the_module(tmp_path):
    fc, x = nn.Linear(4, 4), torch.randn(2, 4)
    graph = legacy(fc, (x,), tmp_path)
    for name, status in (("boxes", "inconclusive"), ("hidden_states", "agrees")):
        module = module_of(lambda self, x, name=name: {"logits": self.fc(x), name: x.exp()}, fc=fc)
        comparison = wb.compare(graph, module, x)
        assert comparison.status == status and repr(comparison).count(f'also gives "{name}"') == 1


def test_a_file_that_takes_its_inputs_in_another_order(tmp_path):
    fc, args = nn.Linear(4, 4), (torch.randn(2, 4), torch.randn(2, 4))
    graph = legacy(module_of(lambda self, y, x: self.fc(x) - y, fc=fc), args, tmp_path, input_names=["a", "b"])
    comparison = wb.compare(graph, module_of(lambda self, x, y: self.fc(x) - y, fc=fc), args)
    assert (comparison.status, comparison.module) == ("differs", None) and "may be swapped" in repr(comparison)


@pytest.mark.parametrize("step", ["t", "flatten", "relu"])
def test_an_extra_last_step_is_not_laid_at_the_layer_before(step, tmp_path):
    fc, x = nn.Linear(4, 4), torch.randn(4, 4)
    graph = legacy(module_of(lambda self, x: getattr(self.fc(x), step)(), fc=fc), (x,), tmp_path)
    comparison = wb.compare(graph, module_of(lambda self, x: self.fc(x), fc=fc), x)
    assert "not ok, the reference ends before" in repr(comparison) and comparison.module != "fc"


def test_a_tensor_that_is_returned_twice(tmp_path):
    module, x = module_of(lambda self, x: (y := self.fc(x), y, -y), fc=nn.Linear(4, 4)), torch.randn(2, 4)
    assert wb.compare(legacy(module, (x,), tmp_path), module, x).ok


def test_ties_in_a_topk_are_called_so(tmp_path):
    module, x = module_of(lambda self, x: x.relu().topk(30)), torch.randn(3, 40)
    graph = legacy(module, (x,), tmp_path)
    assert "pick equal values" in repr(wb.compare(graph, module, x))
    other = module_of(lambda self, x: (x.relu().topk(30)[0], x.abs().topk(30)[1]))
    assert "pick equal values" not in repr(wb.compare(graph, other, x))


def test_an_epsilon_beside_large_values_is_not_overlooked(tmp_path):
    def forward(self, x):
        return self.conv((self.bank @ x.square() + 1e-6).log())

    module = module_of(forward, bank=torch.eye(20, 24), conv=nn.Conv1d(20, 2, 3))
    x = torch.randn(1, 24, 26) * torch.logspace(-4, 3, 24)[:, None]
    comparison = wb.compare(legacy(module, (x,), tmp_path), module, x, backward=True)
    assert comparison.ok and max(row.isolated.relative for row in comparison.rows) < 1e-5


def test_a_folded_weight_is_not_the_parameter_that_it_starts_equal_to():
    module, x = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3, bias=False)), torch.randn(2, 4)
    b = wb.Builder()
    graph = b.build(b.Gemm(b.input("input", (2, 4)), b.parameter("folded", module.weight.detach().numpy()), transB=1))
    assert wb.compare(graph, module, x, backward=True).ok


def test_weights_that_two_exports_merge_differently():
    def model(*biases):
        b = wb.Builder()
        h, zeros = (
            b.input("x", (2, 4)),
            {name: b.parameter(name, np.zeros(4, np.float32)) for name in set(biases) - {""}},
        )
        for name in biases:
            h = b.Sin(h + zeros[name] if name else h)
        return b.build(h)

    assert wb.compare(model("", "b", "b"), model("a", "a", "a"), torch.randn(2, 4).numpy(), backward=True).ok
