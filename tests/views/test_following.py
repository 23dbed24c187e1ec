"""An element is never followed to a place that it does not come from."""

import numpy as np
import pytest

import workbench as wb
from tests.ops import layer_recipes, recipes  # noqa: F401  They fill RECIPES.
from tests.ops.cases import RECIPES, draws, versions
from workbench.views.operands import ties


def place_of(index, shape, axes):
    return np.ravel_multi_index([index[axis] for axis in axes], [shape[axis] for axis in axes])


@pytest.mark.parametrize("op", sorted(RECIPES))
def test_a_changed_element_moves_only_the_results_that_are_tied_to_it(op):
    random = np.random.default_rng(0)
    for opset in {versions(op)[0], versions(op)[-1]}:
        for case in draws(op, opset):
            trace = wb.run(graph := wb.load(case.model), case.inputs)
            firing = trace.recording.firings[-1]
            for position, tied in ties(trace.recording, firing).items() if firing else ():
                operand = case.inputs.get(name := firing.node.reads[position])
                if operand is None or operand.dtype.kind != "f" or not operand.size:
                    continue
                changed, index = operand.copy(), tuple(map(random.integers, operand.shape))
                changed[index] += 5
                before = trace.value(result := firing.node.outputs[0])
                after = wb.run(graph, case.inputs | {name: changed})
                if not after.iterations(result) or after.value(result).shape != before.shape:
                    continue
                for moved in np.argwhere(~np.isclose(before, after.value(result), 1e-4, 1e-5, equal_nan=True)):
                    for own, theirs in tied:
                        assert place_of(moved, before.shape, theirs) == place_of(index, operand.shape, own)


def test_a_pad_that_shifts_and_keeps_the_size_does_not_tie_that_axis():
    b = wb.Builder()
    trace = wb.run(b.build(b.Pad(b.input("x", (3, 4)), np.array([1, 0, -1, 0]))))
    assert ([0], [0]) not in ties(trace.recording, trace.recording.firings[-1]).get(0, [])
