"""An operator that is registered with facts is understood by each part that asks for them."""

import numpy as np
import pytest

import workbench as wb
from tests.support.examples import from_text, only_finding
from tests.support.training import deep_mlp


def beyond_two(x):
    return "the root of less than two" if x < 2 else None


@pytest.fixture
def root():
    wb.register("Root", kernel=lambda x: np.sqrt(x - 2), elementwise=True, domain_error=beyond_two)


def test_nan_blame_follows_one_element_and_quotes_the_domain_error(root):
    finding = only_finding(wb.run(from_text("[root] r = custom.Root(x) y = Neg(r)"), [3, 1]))
    assert 'Root "root" made NaN at [1]: Root(1) is the root of less than two' in finding.message


def test_generated_inputs_lie_in_its_domain(root):
    trace = wb.run(from_text("y = custom.Root(x)"))
    assert trace.ok and trace.inputs["x"].min() > 2


@pytest.mark.parametrize(("elementwise", "role"), [(True, "in place"), (False, "owner")])
def test_a_memory_plan_writes_it_over_its_operand(elementwise, role):
    wb.register("Twice", kernel=lambda x: 2 * x, elementwise=elementwise)
    plan = wb.plan_memory(from_text("e = Exp(x) y = custom.Twice(e)"))
    assert plan.block_of("y").members[-1].role == role and plan.check().ok


def test_a_backend_that_does_not_broadcast_refuses_it():
    wb.register("Hypot", kernel=np.hypot, elementwise=True)
    backend = wb.Backend("npu", broadcasts=False, costs={("custom.Hypot", "float32"): {1: 1.0}})
    graph = from_text("y = custom.Hypot(a, b)", "(float[2, 2] a, float[2] b) => (y)")
    assert "does not broadcast" in wb.place(graph, [backend]).findings[0].message


def test_gradient_health_knows_that_it_saturates():
    def squash(x):
        return 1 / (1 + np.exp(-x))

    wb.register("Squash", squash, lambda dy, x: dy * squash(x) * (1 - squash(x)), elementwise=True, saturating=True)
    ours, theirs = (only_finding(wb.run(deep_mlp(op), backward=True)) for op in ("Squash", "Sigmoid"))
    assert ours.node == theirs.node and "Use Relu" in ours.message
