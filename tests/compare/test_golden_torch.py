"""Golden files that PyTorch writes from the layout in docs/golden-format.md, with nothing of ours."""

import json

import numpy as np
import pytest

import workbench as wb
from tests.support.training import small_cnn

pytestmark = pytest.mark.models

SETTINGS = [{"name": "sgd", "lr": 0.1}, {"name": "sgd", "lr": 0.05, "momentum": 0.9}, {"name": "adam", "lr": 0.01}]


def write(path, settings, *, hooks=(), in_place=False, **unsaid):
    """`hooks` change the gradient of a tensor in the last iteration. `unsaid` settings are kept from the file."""
    import torch
    from torch.nn import functional as f

    graph, batches = small_cnn()
    weights = {name: torch.tensor(array) for name, array in graph.weights.items()}
    trained = {name: weights[name].requires_grad_() for name in weights if name not in ("mean", "variance")}
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[settings["name"]]
    optimizer = kind(trained.values(), **{key: settings[key] for key in settings if key != "name"}, **unsaid)
    file = {"workbench_golden": json.dumps({"version": 1, "optimizer": settings, "loss": "loss"})}
    file |= {f"initial/{name}": weight.detach().numpy().copy() for name, weight in weights.items()}
    for step, (x, labels) in enumerate(batches):
        t = {"x": torch.tensor(x, requires_grad=True)}
        t["conv1"] = f.conv2d(t["x"], weights["w1"], padding=1)
        t["relu1"] = f.relu(f.batch_norm(t["conv1"], None, None, weights["scale"], weights["shift"], True), in_place)
        t["conv2"] = f.conv2d(f.max_pool2d(t["relu1"], 2), weights["w2"], weights["b2"])
        t["relu2"] = f.relu(t["conv2"], in_place)
        t["scores"] = f.linear(t["relu2"].flatten(1), weights["w3"], weights["b3"])
        loss = f.cross_entropy(t["scores"], torch.tensor(labels))
        for name, tensor in (t | trained).items():
            if name in hooks and step == len(batches) - 1:
                tensor.register_hook(lambda gradient: gradient * 1.01)
            tensor.retain_grad()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        now = {"input/x": t["x"], "input/labels": torch.tensor(labels), "loss": loss}
        now |= {f"output/{name}": tensor for name, tensor in t.items() if name != "x"}
        now |= {f"gradient/{name}": tensor.grad for name, tensor in (t | trained).items()}
        now |= {f"weight/{name}": weight for name, weight in trained.items()}
        file |= {f"{step}/{key}": tensor.detach().numpy().copy() for key, tensor in now.items()}
    np.savez(path, **file)
    return wb.compare(graph, path)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_pytorch_trains_as_we_do(settings, tmp_path):
    comparison = write(tmp_path / "torch.npz", settings)
    assert comparison.ok, comparison
    assert {row.status for row in comparison.rows} <= {"agrees", "inherited"}
    assert len(comparison.rows) == 4 * (5 + 1 + 13 + 7)


def test_layers_that_work_in_place(tmp_path):
    comparison = write(tmp_path / "torch.npz", SETTINGS[0], in_place=True)
    assert comparison.ok, comparison
    overwritten = {(row.tensor, row.phase) for row in comparison.rows if row.status == "overwritten"}
    assert overwritten == {("conv2", "forward"), ("conv2", "backward")}


@pytest.mark.parametrize(
    ("tensor", "node"), [("scores", "loss"), ("w3", "scores"), ("relu2", "Flatten_1"), ("w1", "conv1"), ("x", "conv1")]
)
def test_a_fault_in_the_gradient_of_the_first_or_last_layer(tensor, node, tmp_path):
    comparison = write(tmp_path / "torch.npz", SETTINGS[1], hooks=[tensor])
    wrong = [(row.iteration, row.phase, row.node, row.tensor) for row in comparison.rows if row.status == "differs"]
    assert wrong == [(3, "backward", node, tensor)]


def test_adam_on_a_gradient_that_is_only_rounding():
    """Softmax ignores the bias of the keys, so each side moves it by its own noise."""
    import torch
    from torch import nn

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            return (torch.softmax(self.query(x) @ self.key(x).T, -1) @ x).square().mean()

    torch.manual_seed(0)
    module, x = Attention(), torch.randn(6, 16)
    graph, optimizer, file = wb.from_torch(module, (x,)), torch.optim.Adam(module.parameters(), 0.01), {}
    for step in range(3):
        optimizer.zero_grad()
        module(x).backward()
        optimizer.step()
        file |= {f"{step}/weight/{name}": weight.detach().clone() for name, weight in module.named_parameters()}

    def compared(lr):
        settings = json.dumps({"version": 1, "optimizer": {"name": "adam", "lr": lr}})
        return wb.compare(graph, {**file, "workbench_golden": settings}, x)

    assert compared(0.01).ok, compared(0.01)
    assert "key.bias" in {row.tensor for row in compared(0.01).rows if "Adam magnifies" in row.note}
    wrong = {row.tensor for row in compared(0.0102).rows if row.status == "differs"}
    assert wrong == {"query.weight", "query.bias", "key.weight"}


@pytest.mark.parametrize("unsaid", [{"weight_decay": 1e-2}, {"nesterov": True}])
def test_an_optimizer_that_does_more_than_the_file_says(unsaid, tmp_path):
    first = write(tmp_path / "torch.npz", SETTINGS[1], **unsaid).first
    assert (first.iteration, first.phase) == (0, "update")
