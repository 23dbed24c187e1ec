"""One finite-difference check for every gradient rule, in every version, and for the rules of what those emit."""

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.ops import layer_recipes, recipes  # noqa: F401  They fill RECIPES.
from tests.ops.cases import EFFORT, RECIPES, draws, one_node, versions
from tests.ops.test_differential import TESTED_APART
from workbench.graph.dtypes import is_float, to_onnx
from workbench.graph.node import OWN_DOMAIN
from workbench.ops.core import registry
from workbench.ops.core.definition import zero_gradient

NOT_DIFFERENTIABLE = {
    "gives no floats": "And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Equal Greater GreaterOrEqual IsInf "
    "IsNaN Less LessOrEqual Not Or Xor ArgMax ArgMin NonMaxSuppression NonZero OptionalHasElement Shape Size "
    "Multinomial QuantizeLinear ConvInteger MatMulInteger QLinearConv QLinearMatMul",
    "reads no values": "Constant ConstantOfShape RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    "jumps": "Bernoulli DynamicQuantizeLinear",
}
DECLARED = {op for ops in NOT_DIFFERENTIABLE.values() for op in ops.split()}
ONLY_ONCE = {
    "Attention",
    "CumProd",
    "GRU",
    "GridSample",
    "LRN",
    "LSTM",
    "LpPool",
    "RNN",
    "RoiAlign",
    "RotaryEmbedding",
    "STFT",
}
DIFFERENTIABLE = sorted(set(RECIPES) - DECLARED)


def float_values(trace, names):
    return {name: value for name in names if is_float((value := trace.value(name)).dtype)}


def assert_matches_finite_differences(graph, inputs, label):
    """Moves each float input along a random direction, and weighs the outputs at random."""
    random = np.random.default_rng(0)
    outputs = float_values(wb.run(graph, inputs), graph.outputs)
    moved = [name for name, x in inputs.items() if is_float(x.dtype)]
    # An output that has only float32, as the mean of LayerNormalization does, forces a coarse step.
    exact = all(y.dtype == np.float64 for y in outputs.values())
    step, tolerance = (1e-6, 1e-6) if exact else (2e-3, 1e-2)
    arriving = [name for name, y in outputs.items() if np.isfinite(y).all()]
    arriving = [name for name in arriving if random.random() < 0.7] or arriving
    seeds = {name: random.standard_normal(outputs[name].shape) for name in arriving}
    trace = wb.run(graph, inputs, backward=seeds, wrt=moved)
    assert [
        str(finding)
        for finding in trace.findings
        if finding.kind not in ("gradient", "nonfinite") and finding.severity != "info"
    ] == [], label

    def total(name, change):
        run = wb.run(graph, {**inputs, name: inputs[name] + change})
        return sum(np.sum(run.value(output) * seed) for output, seed in seeds.items())

    for name in moved:
        direction, gradient = random.standard_normal(inputs[name].shape), trace.grad(name)
        assert (gradient.shape, gradient.dtype) == (inputs[name].shape, inputs[name].dtype), label
        slope = (total(name, step * direction) - total(name, -step * direction)) / (2 * step)
        assert np.sum(gradient * direction) == pytest.approx(slope, tolerance, tolerance), f"{name} of {label}"


def cases_of(op, opset):
    """In float64, but for the few versions that do not take it."""
    pairs = zip(draws(op, opset, np.float64), draws(op, opset), strict=True)
    return [wide if wide.valid else narrow for wide, narrow in pairs]


def test_every_operator_is_checked_or_declared_not_differentiable():
    operators = {op: operator for (domain, op), operator in registry.built_in.items() if not domain}
    assert set(operators) == set(DIFFERENTIABLE) | DECLARED | TESTED_APART
    assert [op for op in DIFFERENTIABLE if operators[op].gradient is None] == []
    assert [op for op in DECLARED if operators[op].gradient not in (None, zero_gradient)] == []


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_a_rule_matches_finite_differences(op):
    for opset in versions(op):
        for case in cases_of(op, opset):
            assert_matches_finite_differences(wb.load(case.model), case.inputs, case.label)


def first_derivative(case):
    """The gradient of Σ weight · output as a graph, and its inputs. The weights are inputs too, so dy moves as well."""
    model, inputs = onnx.ModelProto.FromString(case.model.SerializeToString()), dict(case.inputs)
    graph = wb.load(model)
    outputs = float_values(wb.run(graph, inputs), graph.outputs)
    del model.graph.output[:]
    for name, y in outputs.items():
        inputs[f"w_{name}"] = np.random.default_rng(1).standard_normal(y.shape).astype(y.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(f"w_{name}", to_onnx(y.dtype), y.shape))
        model.graph.node.append(onnx.helper.make_node("Mul", [name, f"w_{name}"], [f"weighted_{name}"]))
        model.graph.output.append(onnx.ValueInfoProto(name=f"weighted_{name}"))
    wrt = [name for name, x in case.inputs.items() if is_float(x.dtype)]
    return wb.differentiate(wb.load(model), wrt=wrt).graph, inputs


@pytest.mark.parametrize("op", sorted(set(DIFFERENTIABLE) - ONLY_ONCE))
def test_a_second_derivative_matches_finite_differences(op):
    for case in cases_of(op, versions(op)[-1])[: 2 * EFFORT]:
        assert_matches_finite_differences(*first_derivative(case), case.label)


@pytest.mark.parametrize("op", sorted(ONLY_ONCE))
def test_a_missing_second_derivative_is_a_finding(op):
    trace = wb.run(*first_derivative(cases_of(op, versions(op)[-1])[0]), backward=True)
    assert any(found.kind == "unsupported" and f"{op}Gradient" in found.message for found in trace.findings)


def test_no_other_helper_operator_lacks_a_rule():
    lacking = {
        op for (domain, op), operator in registry.built_in.items() if domain == OWN_DOMAIN and not operator.gradient
    }
    assert {op for op in lacking if not op.startswith("Vendor")} == {f"{op}Gradient" for op in (*ONLY_ONCE, "User")}


@pytest.mark.parametrize(
    ("op", "x", "keywords", "expected"),
    [
        ("Relu", [-1, 0, 2], {}, [0, 0, 1]),
        ("Abs", [-1, 0, 2], {}, [-1, 0, 1]),
        ("Clip", [-1, 0, 1, 2], {"min": 0.0, "max": 1.0}, [0, 1, 1, 0]),
        ("ReduceMax", [3, 1, 3], {}, [0.5, 0, 0.5]),
        ("ReduceProd", [2, 0, 3], {}, [0, 6, 0]),
        ("ReduceProd", [0, 0, 3], {}, [0, 0, 0]),
        ("ReduceL2", [0, 0], {}, [0, 0]),
        ("CumProd", [2, 0, 3], {"axis": 0}, [1, 8, 0]),
        ("Pow", [0, 2], {"Y": 0.0}, [0, 0]),
        ("MaxPool", [[[3, 3, 1]]], {"kernel_shape": [3]}, [[[1, 0, 0]]]),
        ("Elu", [1000], {}, [1]),
        ("Softplus", [-1000, 1000], {}, [0, 1]),
    ],
)
def test_kinks_ties_and_zeros_follow_pytorch(op, x, keywords, expected):
    case = one_node(op, versions(op)[-1], np.float64(x), **keywords)
    np.testing.assert_array_equal(wb.run(wb.load(case.model), case.inputs, backward=True).grad("x0"), expected)
