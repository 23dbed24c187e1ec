"""What random attributes do not reach: worked examples, precision, randomness, guards and the fallback."""

import importlib.util
import math

import ml_dtypes
import numpy as np
import onnx
import pytest

import workbench as wb
from tests.ops import layer_recipes  # noqa: F401  It fills RECIPES.
from tests.ops.cases import draws, one_node
from workbench.ops import convolution


def run(op, opset, /, *operands, **keywords):
    case = one_node(op, opset, *operands, **keywords)
    return wb.run(wb.load(case.model), case.inputs)


def result(op, opset, /, *operands, **keywords):
    trace = run(op, opset, *operands, **keywords)
    assert trace.findings == []
    return trace.value("y0")


def parsed(body, opsets='"" : 18'):
    return wb.load(onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {body}"))


def test_softmax_before_opset_13_flattens_from_its_axis_on():
    y = result("Softmax", 11, np.arange(4, dtype=np.float32).reshape(1, 2, 2), axis=1)
    np.testing.assert_allclose(y.ravel(), [0.0320586, 0.0871443, 0.2368828, 0.6439143], 1e-6)


def test_average_pool_counts_padding_but_not_what_hangs_over_it():
    x = np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4)
    y = result(
        "AveragePool", 19, x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1
    )
    assert y.ravel()[[0, -1]] == pytest.approx([1.5555556, 4.0])


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_a_half_precision_mean_accumulates_wider(half):
    y = result("ReduceMean", 18, np.random.default_rng(0).random((1, 3, 512, 512)).astype(half))
    assert (y.dtype, float(y.item())) == (half, pytest.approx(0.5, abs=4e-3))


def test_half_precision_rounds_after_every_node():
    graph = parsed("g (float16[1] x, float16[1] one) => (float16[1] y) { sum = Add(x, one) y = Sub(sum, x) }")
    assert wb.run(graph, {"x": [2048], "one": [1]}).value("y") == 0


def test_empty_optional_names_make_no_edge():
    nodes = [
        onnx.helper.make_node("Dropout", ["x"], ["kept", ""]),
        onnx.helper.make_node("Clip", ["kept", "", "top"], ["clipped"]),
        onnx.helper.make_node("Dropout", ["clipped", "", ""], ["y", ""]),
    ]
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [3]) for name in "xy")
    graph = onnx.helper.make_graph(nodes, "g", [x], [y], [onnx.numpy_helper.from_array(np.float32(1), "top")])
    trace = wb.run(wb.load(onnx.helper.make_model(graph)), {"x": [-5, 0.5, 5]}, backward=True, wrt="x")
    assert (trace.findings, trace.value("y").tolist(), trace.grad("x").tolist()) == ([], [-5, 0.5, 1], [1, 1, 0])


def fused_matmul():
    body = "g (float[2,3] a) => (float[2,2] y) { [fused] y = com.microsoft.TransposeMatMul<alpha=0.5, transB=1>(a, a) }"
    return parsed(body, '"" : 18, "com.microsoft" : 1')


def test_a_vendor_operator_runs_through_onnxruntime():
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    trace = wb.run(fused_matmul(), {"a": a})
    assert (trace.findings, trace.value("y").tolist()) == ([], (0.5 * a @ a.T).tolist())
    assert [choice.kernel for choice in trace.kernels("fused") if choice.matches] == ["onnxruntime"]


def test_without_onnxruntime_a_vendor_operator_is_unsupported(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    (finding,) = wb.run(fused_matmul()).findings
    assert (finding.kind, finding.node) == ("unsupported", "fused")
    assert "pip install onnxruntime" in finding.message


def test_a_fallback_operator_on_the_backward_path_is_a_finding():
    (finding,) = wb.run(parsed("g (float[2,2] x) => (float y) { [det] y = Det(x) }"), backward=True).findings
    assert (finding.kind, finding.node, finding.phase) == ("unsupported", "det", "backward")


def test_an_optional_gives_back_what_it_was_made_from():
    nodes = "o = Optional(x)  y = OptionalGetElement(o)  has = OptionalHasElement(o)"
    body = f"g (float[2] x) => (float[2] y, bool has) {{ {nodes} }}"
    outputs = wb.run(parsed(body), {"x": [1, 2]}).outputs
    assert (outputs["y"].tolist(), outputs["has"].item()) == ([1, 2], True)


def test_erf_is_accurate_to_the_last_digits_and_saturates_exactly():
    x = np.float32([*np.linspace(-6, 6, 100_001), *np.geomspace(1e-30, 1, 1000), -np.inf, np.inf])
    y = result("Erf", 13, x)
    np.testing.assert_allclose(y, [math.erf(value) for value in x.tolist()], 5e-7)
    assert (np.abs(y[np.abs(x) >= 4]) == 1).all()


@pytest.mark.parametrize("op", ["Relu", "LeakyRelu", "Elu", "Erf", "Gelu", "Sigmoid", "Softplus", "Clip", "ReduceMax"])
def test_a_kernel_does_not_hide_a_nan(op):
    assert np.isnan(run(op, 22, np.float32([np.nan, 1])).value("y0")[0])


@pytest.mark.parametrize("length", [1, 7, 1024, 1025])
@pytest.mark.parametrize("odd", [1e30, np.inf, -np.inf, np.nan])
def test_short_and_long_rows_reduce_alike(length, odd):
    x = np.random.default_rng(0).random((3, length), np.float32)
    x[1, length // 2] = odd
    for op, oracle in (("ReduceSum", np.sum), ("ReduceMax", np.max)):
        actual = run(op, 18, x, axes=[-1], keepdims=0).value("y0")
        np.testing.assert_allclose(actual, oracle(x.astype(np.float64), -1), 1e-6)


def test_integer_products_are_exact_past_the_digits_of_a_float():
    a, b = np.full((1, 3001), 255, np.uint8), np.full((3001, 1), 255, np.uint8)
    assert result("MatMulInteger", 10, a, b).item() == 3001 * 255 * 255
    assert result("ConvInteger", 10, a[..., None], a[..., None]).item() == 3001 * 255 * 255
    assert result("MatMul", 13, np.int64([[2**31 + 1]]), np.int64([[2**31 + 1]])).item() == (2**31 + 1) ** 2


@pytest.mark.parametrize("elements", [1, 150, 2000])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_convolution_in_pieces_gives_the_same(op, elements, monkeypatch):
    def everything():
        for case in draws(op, 22, np.float64):
            trace = wb.run(wb.load(case.model), case.inputs, backward=True)
            yield from (trace.value("y0"), *map(trace.grad, case.inputs))

    whole = list(everything())
    monkeypatch.setattr(convolution, "_PIECE_ELEMENTS", elements)
    for actual, expected in zip(everything(), whole, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("op", "operands", "keywords", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": [20_000], "mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomUniform", [], {"shape": [20_000], "low": -1.0, "high": 2.0}, 0.5, 3 / 12**0.5),
        ("RandomNormalLike", [np.zeros(20_000)], {}, 0, 1),
        ("RandomUniformLike", [np.zeros(20_000)], {}, 0.5, 12**-0.5),
        ("Bernoulli", [np.full(20_000, 0.2)], {}, 0.2, 0.4),
        ("Multinomial", [np.log([[0.2, 0.8]])], {"sample_size": 20_000}, 0.8, 0.4),
        ("Dropout", [np.ones(20_000), np.float32(0.2), np.True_], {}, 1, 0.5),
    ],
)
def test_a_random_operator_has_its_distribution_and_follows_its_seed(op, operands, keywords, mean, deviation):
    seeds = (None, None, 1, 1, 2) if op == "Dropout" else (None, None, 1.0, 1.0, 1.5)
    named, named_again, seeded, again, other = (result(op, 22, *operands, **keywords, seed=seed) for seed in seeds)
    assert (seeded.mean(), seeded.std()) == pytest.approx((mean, deviation), abs=0.04)
    assert [np.array_equal(*pair) for pair in ((named, named_again), (seeded, again), (seeded, other))] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("op", "operands", "keywords", "says"),
    [
        ("Gelu", [np.ones(2)], {"approximate": "Tanh"}, "its approximate is 'Tanh'"),
        ("Pad", [np.ones(2)], {"pads": [1, 1], "mode": "mirror"}, "its mode is 'mirror'"),
        ("Gemm", [np.ones((2, 3, 4)), np.ones((4, 5))], {}, "must both be matrices"),
        ("Div", [np.int64([1]), np.int64([0])], {}, "divided by zero"),
        ("Gather", [np.ones(3), np.int64([3])], {}, "index 3 is out of bounds"),
        ("SoftmaxCrossEntropyLoss", [np.ones((1, 3)), np.int64([-1])], {}, "the label -1 is not among the 3 classes"),
    ],
)
def test_a_wrong_use_is_a_finding_and_gives_no_answer(op, operands, keywords, says):
    (finding,) = run(op, 22, *operands, **keywords).findings
    assert (finding.severity, finding.node) == ("error", "node")
    assert says in finding.message
