"""`wb.from_torch` compares its graph with the module: it finds each difference, and raises no false alarm."""

import copy
import random

import numpy as np
import pytest

import workbench as wb

pytestmark = pytest.mark.models


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def around(torch, function):
    """The function as the module "block.middle", among healthy layers and inside a residual connection."""
    nn = torch.nn

    class Middle(nn.Module):
        def forward(self, x):
            return function(x)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.block, self.last = nn.Linear(6, 6), nn.Sequential(), nn.Linear(6, 2)
            layers = {"norm": nn.LayerNorm(6), "drop": nn.Dropout(0.2), "middle": Middle(), "after": nn.SiLU()}
            for name, layer in layers.items():
                self.block.add_module(name, layer)

        def forward(self, x):
            hidden = self.first(x).relu()
            return self.last(hidden + self.block(hidden)).softmax(-1)

    return Net()


def error_of(torch, module):
    with pytest.warns(wb.WorkbenchWarning, match="not what the PyTorch module computes"):
        graph = wb.from_torch(module, torch.randn(5, 6))
    trace = wb.run(graph)
    assert not trace.ok
    assert not wb.infer_dims(graph).ok
    return graph, trace.findings[0]


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.01), ("float16", 1.5)])
def test_a_wrong_translation_is_traced_to_its_node(torch, monkeypatch, dtype, factor):
    from workbench.pytorch.translations import TRANSLATIONS, op

    def bend(x):
        return (x.to(getattr(torch, dtype)).cos().tanh() * 2).float()

    monkeypatch.setitem(TRANSLATIONS, torch.ops.aten.tanh.default, lambda x: op.Tanh(op.Mul(x, factor)))
    graph, finding = error_of(torch, around(torch, bend))
    assert graph.node(finding.node).op == "Tanh"
    assert 'in Middle "block.middle"' in finding.message
    assert f"test_torch_self_check.py:{bend.__code__.co_firstlineno + 1}: return (x.to(" in finding.message


def test_a_lost_backward_is_traced_to_its_line_and_stays_with_the_node(torch, tmp_path):
    class Rounding(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.round()

        @staticmethod
        def backward(context, dy):
            return dy

    graph, finding = error_of(torch, around(torch, Rounding.apply))
    assert 'the gradient of Round "node_round_1" in Middle "block.middle"' in finding.message
    assert finding.message.endswith("return x.round()")
    wb.save(graph, tmp_path / "m.onnx")
    assert wb.load(tmp_path / "m.onnx").findings == (finding,)
    assert graph.subgraph(finding.node).findings == (finding,)
    assert not graph.subgraph(graph.nodes[0].name).findings


@pytest.mark.parametrize("on", ["module", "parameter"])
def test_a_hook_that_changes_a_gradient_is_named(torch, on):
    module = around(torch, torch.sin)
    if on == "module":
        module.block.middle.register_full_backward_hook(lambda _, dx, dy: (dx[0].flip(0),))
    else:
        module.last.bias.register_hook(lambda gradient: gradient.flip(0))
    _, finding = error_of(torch, module)
    assert "PyTorch's backward pass ran test_torch_self_check.py:" in finding.message
    assert ".flip(0)" in finding.message
    assert finding.node is None


def test_a_difference_that_no_node_made_blames_none(torch):
    def shift(x):
        return x if torch.compiler.is_exporting() else x + 1

    class Last(torch.nn.Module):
        def forward(self, x):
            return shift(x.sin())

    _, finding = error_of(torch, Last())
    assert finding.node is None
    assert "could not be narrowed down" in finding.message


def test_the_module_and_the_example_are_left_as_they_were(torch):
    class Restless(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.norm = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)
            self.fc.bias.requires_grad_(False)
            self.calls, self.seen = 0, []

        def forward(self, x):
            self.calls += 1
            self.seen.append(random.random())
            with torch.no_grad():
                self.fc.weight.mul_(0.5)
            return torch.nn.functional.dropout(self.norm(self.fc(x.mul_(2)))) * np.random.rand()  # noqa: NPY002

    module, x = Restless(), torch.randn(4, 3)
    module.fc.weight.grad = torch.ones(3, 3)

    def state():
        tensors = [x, torch.get_rng_state(), module.fc.weight.grad, *module.state_dict().values()]
        parameters = [(id(p), p.requires_grad, p.grad is None, p._version) for p in module.parameters()]
        others = module.calls, module.seen, module.training, x.requires_grad, random.getstate()
        return copy.deepcopy(([tensor.tolist() for tensor in tensors], parameters, others))

    before = state()
    with torch.inference_mode():
        graph = wb.from_torch(module, x)
    assert not graph.findings
    assert state() == before


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_rounding_and_chance_are_no_difference(torch, dtype):
    nn, f = torch.nn, torch.nn.functional

    class Touchy(nn.Module):
        def __init__(self):
            super().__init__()
            self.attend = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.cancelled = nn.Sequential(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout1d())
            self.fc = nn.Linear(8, 8)

        def forward(self, x, ones):
            chaotic = self.fc(x).sigmoid()
            for _ in range(30):
                chaotic = 3.9 * chaotic * (1 - chaotic)
            return (
                *(self.attend(x), self.cancelled(x), x * torch.randn(8), chaotic.detach()),
                *(f.layer_norm(self.fc(x) + 1000, (8,)), f.layer_norm(ones * 0.1, (8,)), (self.fc(x) * 1e3).round()),
                *(*ones.float().topk(3), *x.float().relu().sort(), f.max_pool1d(ones, 2)),
            )

    x = torch.randn(3, 5, 8).to(getattr(torch, dtype))
    assert not wb.from_torch(Touchy().to(x.dtype), (x, torch.ones_like(x))).findings


def test_integers_are_compared_exactly(torch, monkeypatch):
    from workbench.pytorch.translations import TRANSLATIONS, op

    class Hash(torch.nn.Module):
        def forward(self, x):
            return -(x * 10**15 + 1), x > 2

    assert not wb.from_torch(Hash(), torch.arange(1, 5)).findings
    monkeypatch.setitem(TRANSLATIONS, torch.ops.aten.neg.default, lambda x: op.Sub(1, x))
    graph = wb.from_torch(Hash(), torch.arange(1, 5))
    assert [graph.node(finding.node).op for finding in graph.findings] == ["Sub"]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda torch, x: torch.nn.functional.gumbel_softmax(x), "the same random numbers"),
        (lambda torch, x: x.log(), "gradients were not checked .* NaN"),
    ],
)
def test_what_cannot_be_checked_is_said(torch, function, words, tmp_path):
    with pytest.warns(wb.WorkbenchWarning, match=words):
        graph = wb.from_torch(around(torch, lambda x: function(torch, x)), torch.randn(5, 6))
    assert [finding.severity for finding in graph.findings] == ["warning"]
    wb.save(graph, tmp_path / "m.onnx")
    assert wb.load(tmp_path / "m.onnx").findings == graph.findings


@pytest.mark.parametrize("before", [lambda x: x.where(x > 0, x * 3), lambda x: x - x.max().detach()])
def test_what_stops_a_gradient_in_pytorch_too_is_not_blamed(torch, before):
    def rows(x):
        return torch.nn.functional.embedding(torch.tensor([1, 1, 0, 2, 3]), before(x), scale_grad_by_freq=True)

    graph, finding = error_of(torch, around(torch, rows))
    assert graph.node(finding.node).op == "Gather"
