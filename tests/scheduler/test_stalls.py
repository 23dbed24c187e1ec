import numpy as np
import pytest

import workbench as wb
from tests.support.examples import (
    LOOP_INPUTS,
    ONE_TO_FIFTY,
    from_text,
    only_finding,
    running_sum,
    without_its_source,
)
from workbench.events import Finished, Stalled


def the_stall(trace):
    finding = only_finding(trace)
    assert (finding.kind, finding.severity, trace.ok) == ("stall", "error", False)
    return finding


def test_the_silent_stall_blames_the_first_node_and_names_what_is_outside():
    trace = wb.run(without_its_source(), backward=True)
    finding = the_stall(trace)
    assert (finding.node, finding.tensor, finding.waiting) == ("relu0", "source", ("sqrt0", "relu1"))
    assert "C 0:0 + R 50:1 > P 0:0" in finding.message
    assert 'Constant "source", is outside this graph. Feed it' in finding.message
    assert trace.dims.shape("relu1") == (2, 1, 5, 5)
    assert trace.order("forward") == trace.order("backward") == []
    assert [event.phase for event in trace.events if isinstance(event, Stalled | Finished)] == ["forward", "backward"]
    assert not any(isinstance(event, Finished) for event in trace.events)
    with pytest.raises(wb.WorkbenchError, match="outside this graph"):
        trace.grad("source")


def test_the_same_subgraph_runs_both_ways_when_it_is_fed():
    trace = wb.run(without_its_source(), {"source": ONE_TO_FIFTY}, backward=True)
    assert trace.findings == []
    assert trace.order("forward") == ["relu0", "sqrt0", "relu1"]
    assert trace.order("backward") == ["relu1.seed", "relu1.grad", "sqrt0.grad", "relu0.grad"]
    np.testing.assert_allclose(trace.grad("source").ravel()[:4], [0.5, 0.35355, 0.28868, 0.25], atol=1e-5)


def test_an_unfed_input_is_one_finding_however_many_read_it():
    graph = from_text("a = Relu(x) b = Add(a, z) y = Mul(b, z)", "(float[2] x, float[2] z) => (float[2] y)")
    trace = wb.run(graph, {"x": [1, 2]})
    finding = the_stall(trace)
    assert (finding.node, finding.tensor, finding.waiting) == ("Add_1", "z", ("Mul_1",))
    assert 'C 0:0 + R 2:1 > P 0:0, because that input was not fed. Pass inputs={"z": ...}' in finding.message
    assert trace.value("a").tolist() == [1, 2]


def test_two_unfed_inputs_are_two_findings():
    graph = from_text("y = Add(x, z)", "(float[2] x, float[2] z) => (float[2] y)")
    assert [finding.tensor for finding in wb.run(graph, {}).findings] == ["x", "z"]


def test_a_dangling_tensor():
    finding = the_stall(wb.run(from_text("a = Add(x, typo) y = Relu(a)"), backward=True))
    assert (finding.node, finding.tensor) == ("Add_1", "typo")
    assert "no node writes it" in finding.message


def test_an_output_that_nothing_writes():
    assert the_stall(wb.run(from_text("a = Relu(x)"))).tensor == "y"


def test_a_cycle_is_reported_with_its_nodes_in_order():
    trace = wb.run(from_text("y = Neg(c) a = Add(x, c) c = Tanh(b) b = Relu(a)"), backward=True)
    finding = the_stall(trace)
    assert '"Add_1" → "Relu_1" → "Tanh_1" → "Add_1"' in finding.message
    assert (finding.node, finding.path) == ("Add_1", ("a", "b", "c"))
    assert "cycle" in trace.why("Neg_1")
    with pytest.raises(wb.WorkbenchError, match="cycle"):
        trace.grad("x")


@pytest.mark.parametrize(
    ("graph", "node", "text"),
    [
        (running_sum(count=5), "stack", "C 8:4 + R 2:1 > P 8:4"),
        (running_sum(count=3), "stack", 'leaves 1 value of "state.value" unconsumed'),
        (running_sum(steps=4, count=5), "add", 'Pop "pop" has 3 rows to give'),
        (running_sum(steps=2, count=3), "add", 'Memorize "state" has steps=2'),
    ],
)
def test_a_loop_whose_lengths_differ_has_one_root(graph, node, text):
    finding = the_stall(wb.run(graph, LOOP_INPUTS, backward=True))
    assert finding.node == node
    assert text in finding.message


def test_the_remedy_and_why_agree_with_the_stall():
    assert 'Set its steps to 3, or give "pop" more rows' in the_stall(wb.run(running_sum(4, 5))).message
    unread = wb.run(running_sum(steps=2, count=3))
    assert unread.why("add") == the_stall(unread).message


def test_a_loop_past_the_firing_limit_is_refused_at_once():
    b = wb.Builder()
    state = b.memorize(b.input("z", (1,)), steps=10**9, name="state")
    state.update(state.feedback + 1)
    trace = wb.run(b.build(state.value), backward=True)
    assert "past the limit of 100,000 firings" in the_stall(trace).message
    assert trace.order("forward") == []
    assert not wb.run(running_sum(), limits=wb.Limits(firings=3)).ok
    assert wb.run(running_sum(), limits=wb.Limits(firings=4)).ok


def test_a_run_that_is_not_ok_warns_outside_a_notebook():
    with pytest.warns(wb.WorkbenchWarning, match="relu0"):
        wb.run(without_its_source())
