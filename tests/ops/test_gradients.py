"""One finite-difference check for every gradient rule, in every version, and for the rules of what those emit."""

import numpy as np
import pytest

import workbench as wb
from tests.ops import layer_recipes, recipes  # noqa: F401  They fill RECIPES.
from tests.ops.cases import RECIPES, draws, versions
from workbench.graph.dtypes import is_float
from workbench.ops import registry
from workbench.ops.definition import zero_gradient

NOT_DIFFERENTIABLE = {
    "gives no floats": "And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Equal Greater GreaterOrEqual IsInf IsNaN "
    "Less LessOrEqual Not Or Xor ArgMax ArgMin NonMaxSuppression NonZero OptionalHasElement Shape Size Multinomial "
    "QuantizeLinear ConvInteger MatMulInteger QLinearConv QLinearMatMul",
    "reads no values": "Constant ConstantOfShape RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    "jumps": "Bernoulli DynamicQuantizeLinear",
}
DECLARED = {op for ops in NOT_DIFFERENTIABLE.values() for op in ops.split()}
CONTROL_FLOW = {"If", "Loop", "Scan"}  # Their gradient is that of their bodies, and is tested with them.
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
    assert [str(finding) for finding in trace.findings if finding.kind not in ("gradient", "nonfinite")] == [], label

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
    assert set(operators) - CONTROL_FLOW == set(DIFFERENTIABLE) | DECLARED
    assert [op for op in DIFFERENTIABLE if operators[op].gradient is None] == []
    assert [op for op in DECLARED if operators[op].gradient not in (None, zero_gradient)] == []


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_a_rule_matches_finite_differences(op):
    for opset in versions(op):
        for case in cases_of(op, opset):
            assert_matches_finite_differences(wb.load(case.model), case.inputs, case.label)
