import numpy as np
import pytest

import workbench as wb
from tests.support import models
from tests.support.oracles import onnxruntime_tensors, relative_error

pytestmark = pytest.mark.models

CASES = {
    "ResNet-50": (models.resnet_path, models.resnet_inputs),
    "MiniLM": (models.minilm_path, lambda: models.minilm_inputs(2, 64, padding=5)),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    path, inputs = (make() for make in CASES[request.param])
    graph, tensors = wb.load(path), onnxruntime_tensors(path, inputs)
    return graph, inputs, {name: tensors[name] for name in graph.outputs}


def assert_agree(outputs, expected):
    assert all(relative_error(outputs[name], value) < 1e-4 for name, value in expected.items())


@pytest.mark.parametrize("backward", [False, True])
def test_the_arena_is_near_the_lower_bound_and_the_model_runs_in_it(case, backward):
    graph, inputs, expected = case
    plan = wb.plan_memory(graph, inputs, backward)
    assert plan.lower_bound <= plan.arena_bytes <= 1.1 * plan.lower_bound
    check = plan.check()
    assert check.ok and not check.findings and not plan.findings
    assert_agree(check.outputs, expected)


def test_a_placement_on_three_backends_runs_and_has_a_memory_plan(case):
    graph, inputs, expected = case
    costs = {("Add", "float32"): {1: 1e-7}, ("Add", "float32", True): {1: 1e-7}}
    npu = wb.Backend("npu", broadcasts=False, costs=costs)
    placement = wb.place(graph, ["numpy", "onnxruntime", npu], inputs)
    assert placement.ok and {slot.backend for slot in placement.slots.values()} == {"numpy", "onnxruntime", "npu"}
    for node in graph.nodes:
        if node.op == "Add":
            shapes = {np.shape(placement.trace.value(name)) for name in node.inputs}
            assert (placement.slots[node.name].backend == "npu") == (len(shapes) == 1)
    assert_agree(placement.run().outputs, expected)
    check = wb.plan_memory(graph, placement=placement).check()
    assert check.ok
    assert_agree(check.outputs, expected)
