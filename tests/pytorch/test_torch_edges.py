"""`wb.from_torch` against PyTorch itself, at the points where the exporter's own translations differ from it."""

import math

import numpy as np
import onnx
import pytest

import workbench as wb

pytestmark = pytest.mark.models

KINKS = [[0.0, 1, 6, -1], [2, 2, -3, -3], [0.1, 0.1, 0.1, 0.1], [0, 0, 0, 0], [200, -200, 7, 0.5]]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def module_of(torch, function):
    class Made(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return Made()


def assert_like_pytorch(torch, function, x, tolerance=1e-5, **options):
    """`function` gives a list of results. Each gets a backward pass of its own, so that no errors cancel."""
    graph = wb.from_torch(module_of(torch, function), x, **options)
    x = x.clone().requires_grad_()
    for index, (name, expected) in enumerate(zip(graph.outputs, function(x), strict=True)):
        seed = torch.rand(expected.shape).to(expected.dtype)
        trace = wb.run(graph, x, backward=expected.requires_grad and {name: seed.numpy()})
        assert not trace.findings, index
        close = {"rtol": tolerance, "atol": tolerance, "err_msg": f"result {index}", "strict": True}
        np.testing.assert_allclose(trace.value(name), expected.detach().numpy(), **close)
        if expected.requires_grad:
            (gradient,) = torch.autograd.grad(expected, x, seed, retain_graph=True)
            np.testing.assert_allclose(trace.grad("x"), gradient.numpy(), **close)
    return graph


def test_slopes_at_kinks_and_ties(torch, tmp_path):
    f = torch.nn.functional

    def results(x):
        return [
            *(f.relu6(x), torch.nn.ReLU6()(x), f.hardtanh(x), f.hardtanh(x, -3, 2), f.relu6(x + 0, inplace=True)),
            *(x.clamp(min=0), x.clamp(max=1), x.clamp(-1, 6), x.clamp_min(0), x.clamp_max(2), x.clip(0, 1)),
            *(x.clamp(x[0], x[0] + 1), x.clamp(min=x[3]), x.clamp_max(x[0]), x.clamp_min(x[0, 0]), x.long().clamp(0)),
            *(*x.max(-1), *x.min(0, keepdim=True), *x[0, 1].max(0), x.amax(-1), x.max(), x.maximum(x[0])),
            x.masked_fill(x < 0, math.inf).min(-1).values,
        ]

    graph = assert_like_pytorch(torch, results, torch.tensor(KINKS))
    wb.save(graph, tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 5e-3), ("float32", 1e-5), ("float64", 1e-12)])
def test_what_is_finite_in_pytorch_is_finite(torch, dtype, tolerance):
    def results(x):
        return [
            *(torch.atan2(x[:2, :, None], x[0]), torch.atan2(-x[:2, :, None], -x[0])),
            *(torch.nn.functional.logsigmoid(x), torch.logaddexp(x, x[0]), torch.nn.functional.relu6(x)),
            *(torch.logaddexp2(x, x[0]), x[:4].sinc(), torch.xlogy(x, x.detach().abs()), torch.xlogy(x, x[0] + 2)),
        ]

    x = torch.tensor(KINKS, dtype=getattr(torch, dtype))
    assert_like_pytorch(torch, results, x, tolerance, dynamic_shapes=({0: torch.export.Dim.AUTO},))


def test_options_that_the_exporter_drops(torch, tmp_path):
    f, labels, weights = torch.nn.functional, torch.tensor([0, 3, -100, 1, 1]), torch.rand(4)
    index = torch.tensor([[0, 1, 2, 0], [0, 1, 0, 0], [3, 1, 2, 2]])

    def results(x):
        image = x[None, None]
        return [
            *(f.cross_entropy(x, labels, label_smoothing=0.1), f.cross_entropy(x[0], labels[1])),
            *(f.cross_entropy(x, labels, weights, reduction=r, label_smoothing=0.2) for r in ("mean", "sum", "none")),
            f.cross_entropy(x, x.flip(0).softmax(1), weights, label_smoothing=0.2),
            *(f.avg_pool2d(image, 2, divisor_override=1), f.avg_pool2d(image, 3, 2, 1, True, divisor_override=2)),
            *(x.scatter_reduce(0, index, x[:3] * 2, "mean", include_self=each) for each in (False, True)),
            *(x.scatter_add(0, index, x.detach()), x.scatter(1, index[:, :1], x.detach())),
            *(x.clamp(1e-6, 1), x.clamp(0, 0.5), torch.arange(0, 0.6, 0.1), torch.linalg.vector_norm(x, keepdim=True)),
        ]

    x = torch.randn(5, 4)
    graph = assert_like_pytorch(torch, results, x)
    wb.save(graph, tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert wb.compare(graph, "onnxruntime", x).ok


def test_slopes_at_zero(torch):
    def results(x):
        p, labels = (x * 20).sigmoid(), (x.flip(0) > 0).float()
        return [
            *(torch.nn.functional.binary_cross_entropy(p, each) for each in (labels, p.detach().round())),
            *(x.norm(p=3, dim=1), x[3].norm(p=3), x.norm(p=1.5, dim=1), x.std(1), x[2].std(), *torch.std_mean(x, 0)),
        ]

    assert_like_pytorch(torch, results, torch.tensor(KINKS), 1e-4)


def test_no_digit_is_lost_and_no_infinity(torch):
    def results(x):
        exact = [x * 0.1 + 0.2, x.masked_fill(x > 1, 0.1), x.clamp(max=0.1), torch.full_like(x, 0.1), x.log2()]
        exact += [torch.where(x > 1, x, 0.1), x.add(x, alpha=0.1), x**0.1, torch.full((2,), 0.1, dtype=x.dtype)]
        endless = x.masked_fill(x > 1, math.inf)
        return [*exact, x.log1p(), x.expm1(), endless.clamp(min=0), (-endless).clamp_max(0), endless.clamp_min(x[0])]

    x = torch.tensor([1e-30, 1e-10, 0.3, 0.7, 5], dtype=torch.float64)
    graph = wb.from_torch(module_of(torch, results), x)
    assert not graph.findings
    for index, (ours, expected) in enumerate(zip(wb.run(graph, x).outputs.values(), results(x), strict=True)):
        np.testing.assert_allclose(ours, expected.numpy(), rtol=1e-14, err_msg=f"result {index}", strict=True)


def test_a_query_that_sees_no_key_gives_zero(torch):
    attend = torch.nn.functional.scaled_dot_product_attention
    mask = torch.tensor([[True, True, False], [False, False, False], [False, True, False]])
    bias = torch.randn(3, 3).masked_fill(~mask, -math.inf)

    def results(x):
        return [
            *(attend(x, x, x, each) for each in (mask, bias, mask[:2, None, None], None)),
            attend(x, x[:, :2], x[:, 2:], mask, scale=0.3, enable_gqa=True),
            attend(x, x, x, is_causal=True),
        ]

    x = torch.randn(2, 4, 3, 2)
    assert wb.compare(assert_like_pytorch(torch, results, x), "onnxruntime", x).ok


def test_a_mask_hides_no_nan_in_a_query(torch):
    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x.log(), x, x, torch.ones(2, 2).bool().tril())

    x = torch.tensor([[[[1.0, -1], [2, 3]]]])
    graph = wb.from_torch(module_of(torch, attend), x)
    trace = wb.run(graph, x)
    np.testing.assert_allclose(trace.value(graph.outputs[0]), attend(x), rtol=1e-5)
    assert not trace.ok
    assert graph.node(trace.findings[0].node).op == "Log"


def test_attention_keeps_its_dropout(torch):
    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x * 0, x, x, dropout_p=0.5)

    x = torch.eye(16)[None, None]
    (output,) = wb.run(wb.from_torch(module_of(torch, attend), x), x).outputs.values()
    np.testing.assert_allclose(np.unique(output), attend(x).unique(), rtol=1e-5)


def test_the_source_is_the_innermost_line_of_the_users_code(torch):
    def helper(x):
        y = torch.nn.functional.normalize(x).log()
        return torch.utils._pytree.tree_map(torch.sin, y)

    before = torch.fx.proxy.TracerBase._filter_traceback_frames
    graph = wb.from_torch(module_of(torch, helper), torch.ones(2, 3))
    lines = {node.op: node.source.partition(": ")[2] for node in graph.nodes if node.source}
    assert lines["Log"] == lines["Div"] == "y = torch.nn.functional.normalize(x).log()"
    assert lines["Sin"] == "return torch.utils._pytree.tree_map(torch.sin, y)"
    assert torch.fx.proxy.TracerBase._filter_traceback_frames is before


def test_float16_attention_keeps_its_scores_wide(torch):
    attend, mask = torch.nn.functional.scaled_dot_product_attention, torch.zeros(4, 4).half()
    mask[1] = torch.finfo(torch.half).min
    x = torch.randn(1, 2, 4, 8).half()
    assert_like_pytorch(torch, lambda x: [attend(x, x, x, mask), attend(x * 150, x * 150, x)], x, 1e-2)


def test_the_largest_of_booleans(torch):
    assert_like_pytorch(torch, lambda x: [*(x > 1).max(1)], torch.tensor(KINKS))
