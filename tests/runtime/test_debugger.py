import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.examples import (
    LOOP_INPUTS,
    ONE_TO_FIFTY,
    conv_then_fc,
    diamond,
    from_text,
    running_sum,
    without_its_source,
)
from tests.support.random_graphs import wirings, wirings_and_parts
from workbench import events
from workbench.scheduler.machine import Scheduler
from workbench.trace.changes import change_table


def mirror(debugger):
    """A user's own view: a list that follows the events."""
    seen = []

    def on_event(event):
        if isinstance(event, events.Rewound):
            seen[:] = [kept for kept in seen if kept.step <= event.step]
        else:
            seen.append(event)

    debugger.subscribe(on_event)
    return seen


def test_step_and_step_back():
    dbg = wb.debug(diamond(), {"x": [1, 2]})
    assert (dbg.trace.order(), dbg.next_node, dbg.trace.paused, dbg.step_back()) == ([], "a", True, False)
    assert [dbg.step().node for _ in range(3)] == ["a", "b", "c"]
    held = dbg.trace
    assert dbg.step_back()
    assert (dbg.trace.order(), held.order()) == (["a", "b"], ["a", "b", "c"])
    with pytest.raises(wb.WorkbenchError, match="is ready, and fires next"):
        dbg.trace.value("c")
    assert dbg.resume() is None
    assert (dbg.step(), dbg.trace.paused) == (None, False)


@pytest.mark.parametrize(
    ("where", "stops"),
    [
        ({"node": "a"}, ["a"]),
        ({"node": "c"}, ["c"]),
        ({"op": "Tanh"}, ["d"]),
        ({"phase": "backward"}, ["add.seed"]),
        ({"node": "b", "phase": "backward"}, ["b.grad"]),
        ({"op": "Tanh", "phase": "backward"}, ["d.grad"]),
        ({"when": lambda array: array < -2, "phase": "forward"}, ["d", "add.seed"]),
        ({"node": "b", "when": lambda array: array.max() > 100}, []),
    ],
)
def test_a_breakpoint_stops_where_it_says(where, stops):
    dbg = wb.debug(diamond(), {"x": [1, 2]}, backward=True)
    point = dbg.break_at(**where)
    seen = []
    while hit := dbg.resume():
        assert hit is point
        seen.append(dbg.next_node)
    assert seen == stops


def test_a_breakpoint_in_a_loop_stops_on_every_iteration_until_cleared():
    dbg = wb.debug(running_sum(), LOOP_INPUTS)
    dbg.break_at("add")
    for done in range(2):
        dbg.resume()
        assert (dbg.next_node, dbg.trace.iterations("add")) == ("add", done)
    dbg.clear_breakpoints()
    assert dbg.resume() is None


def test_first_non_finite_and_run_to():
    dbg = wb.debug(diamond(), {"x": [1, 1000]})
    dbg.break_at(when="nonfinite")
    dbg.run_to("add")
    assert dbg.trace.order() == ["a", "b"]
    dbg.clear_breakpoints()
    dbg.run_to("add")
    assert (dbg.next_node, dbg.breakpoints) == ("add", [])


@pytest.mark.parametrize(
    "where",
    [
        {},
        {"node": "nope"},
        {"op": "relu"},
        {"phase": "backward"},
        {"phase": "dims"},
        {"when": 3},
        {"node": "a", "op": "Exp"},
    ],
)
def test_a_breakpoint_that_could_never_stop_is_an_error(where):
    with pytest.raises(wb.WorkbenchError):
        wb.debug(diamond()).break_at(**where)


def test_an_edit_discards_only_what_depended_on_it():
    calls = []
    wb.register("Tanh", kernel=lambda x: calls.append(x) or np.tanh(x))
    fed, edit = np.float32([1, 2]), np.float32([5, 6])
    dbg = wb.debug(diamond(), {"x": fed}, backward=True)
    seen = mirror(dbg)
    dbg.resume()
    before = dbg.trace
    dbg.set_value("b", edit)
    edit[:] = 0
    assert dbg.trace.order() == ["a", "b", "d"]
    dbg.resume()
    np.testing.assert_allclose(dbg.trace.outputs["add"], np.tanh(fed) - [5, 6])
    np.testing.assert_allclose(dbg.trace.grad("x"), 1 - np.tanh(fed) ** 2 - np.exp(fed), rtol=1e-6)
    np.testing.assert_allclose(before.outputs["add"], np.tanh(fed) - np.exp(fed))
    assert (len(calls), fed.flags.writeable, seen) == (1, True, list(dbg.trace.events))


@pytest.mark.parametrize(
    "body",
    [
        "h = Sqrt(x)",
        "h = Pow(x, half)",
        "h = If (yes) <then_branch = a () => (float[2] r) { r = Sqrt(x) }, "
        "else_branch = b () => (float[2] r) { r = Neg(x) }>",
    ],
)
def test_the_gradient_through_an_edit_does_not_depend_on_how_a_rule_is_written(body):
    signature = "(float[2] x) => (float[2] y) <float half = {0.5}, bool yes = {1}>"
    dbg = wb.debug(from_text(f"{body} y = Mul(h, h)", signature), [1, 4], backward=True)
    dbg.set_value("h", [0, 10])
    dbg.resume()
    assert dbg.trace.grad("x").tolist() == [0, 5]  # 2h, by hand, times 1 / (2√x).


def test_an_edited_run_says_so(tmp_path):
    dbg = wb.debug(diamond(), {"x": [1, 2]})
    dbg.set_value("b", [5, 6])
    dbg.resume()
    dbg.trace.save(tmp_path / "edited.wbtrace")
    trace = wb.open_trace(tmp_path / "edited.wbtrace")
    assert trace.edited == ("b",)
    assert all("set by hand" in text for text in (repr(trace), trace.why("b"), repr(wb.compare(trace, diamond()))))


@pytest.mark.parametrize("value", [5, [[1], [2], [3]]])
def test_a_computed_tensor_keeps_its_shape(value):
    with pytest.raises(wb.WorkbenchError, match="must keep its shape"):
        wb.debug(diamond()).set_value("b", value)


def test_a_shape_fault_can_be_passed_by_hand():
    dbg = wb.debug(conv_then_fc(), np.ones((1, 3, 18, 18)))
    dbg.resume()
    dbg.set_value("flat", np.ones((1, 196)))
    dbg.resume()
    assert (dbg.trace.findings, dbg.trace.value("fc").tolist()) == ([], [[196] * 10])


@pytest.mark.parametrize("steps", [1, 3, 20])
def test_registering_again_discards_what_the_old_kernel_and_rule_gave(steps):
    wb.register("Scale", lambda x: x * 2, lambda dy, x: dy * 2)
    b = wb.Builder()
    dbg = wb.debug(b.build(y=b.Neg(b.Scale(b.input("x", (2,))))), [1, 2], backward=True)
    dbg.seek(steps)
    wb.register("Scale", lambda x: x * 3, lambda dy, x: dy * 3)
    dbg.resume()
    assert (dbg.trace.outputs["y"].tolist(), dbg.trace.grad("x").tolist()) == ([-3, -6], [-3, -3])
    wb.register("Scale", gradient=lambda dy, x: dy * 7)
    dbg.resume()
    assert (dbg.trace.outputs["y"].tolist(), dbg.trace.grad("x").tolist()) == ([-3, -6], [-7, -7])


def test_a_condition_skips_empty_tensors_and_names_the_node_on_which_it_raises():
    b = wb.Builder()
    x = b.input("x", (2,))
    dbg = wb.debug(b.build(b.Relu(x[0:0]), b.Neg(x, name="neg")))
    dbg.break_at(when=lambda y: y.max() > y[5])
    with pytest.raises(wb.WorkbenchError, match='IndexError on the result of Neg "neg"'):
        dbg.resume()


def test_running_to_a_node_that_has_fired_goes_nowhere():
    dbg = wb.debug(diamond())
    dbg.run_to("c")
    with pytest.raises(wb.WorkbenchError, match="is past"):
        dbg.run_to("a")
    assert dbg.next_node == "c"


def test_an_edit_further_up_discards_an_earlier_edit():
    dbg = wb.debug(diamond(), {"x": [1, 2]})
    dbg.resume()
    dbg.set_value("b", [5, 6])
    dbg.set_value("x", [0, 0, 0])
    dbg.resume()
    assert dbg.trace.outputs["add"].tolist() == [-1, -1, -1]


def test_an_edit_ahead_of_the_run_and_of_a_gradient():
    dbg = wb.debug(diamond(), {"x": [0, 0]}, backward=True)
    dbg.set_value("c", [7, 8])
    dbg.resume()
    assert dbg.trace.outputs["add"].tolist() == [7, 8]
    dbg.set_value("d(add)", [2, 3])
    assert dbg.trace.order("backward") == ["add.seed"]
    dbg.resume()
    assert dbg.trace.grad("d").tolist() == [2, 3]
    with pytest.raises(wb.WorkbenchError, match="must keep its shape"):
        dbg.set_value("d(add)", [1, 2, 3])


def test_an_edit_of_one_iteration():
    dbg = wb.debug(running_sum(), LOOP_INPUTS)
    dbg.resume()
    dbg.set_value("add", [10, 10], iteration=1)
    dbg.resume()
    assert dbg.trace.outputs["stack"].tolist() == [[0, 0], [1, 2], [10, 10], [15, 16]]


def test_an_edit_of_a_shape_is_not_hidden_by_what_was_folded():
    b = wb.Builder()
    target = b.Concat(b.constant([2]), b.constant([3]), axis=0, name="target")
    dbg = wb.debug(b.build(y=b.Reshape(b.input("x", (6,)), target) * 2), backward=True)
    dbg.resume()
    dbg.set_value("target", [3, 2])
    dbg.resume()
    assert (dbg.trace.findings, dbg.trace.outputs["y"].shape, dbg.trace.grad("x").tolist()) == ([], (3, 2), [2] * 6)


def test_feeding_the_missing_tensor_cures_a_stall():
    dbg = wb.debug(without_its_source(), backward=True)
    dbg.resume()
    assert not dbg.trace.ok
    dbg.set_value("source", ONE_TO_FIFTY)
    dbg.resume()
    assert (dbg.trace.findings, dbg.trace.grad("source").flat[3]) == ([], 0.25)


def test_a_failed_node_can_be_given_a_value_or_a_new_kernel():
    wb.register("Exp", kernel=lambda x: 1 / 0)
    by_value, by_kernel = (wb.debug(diamond(), {"x": [0, 0]}) for _ in range(2))
    for dbg in (by_value, by_kernel):
        dbg.resume()
        assert dbg.why("b").state == "failed"
    by_value.set_value("b", [1, 1])
    by_value.resume()
    wb.register("Exp", kernel=np.exp)
    by_kernel.resume()
    for dbg in (by_value, by_kernel):
        assert (dbg.trace.findings, dbg.trace.outputs["add"].tolist()) == ([], [-1, -1])


@pytest.mark.parametrize("inside", ["a kernel", "the bookkeeping"])
def test_an_interrupt_leaves_the_debugger_usable(inside, monkeypatch):
    due = [False, False, True]

    def interrupted(function):
        def wrapper(*arguments):
            result = function(*arguments)
            if due and due.pop(0):
                raise KeyboardInterrupt
            return result

        return wrapper

    expected = wb.run(running_sum(), LOOP_INPUTS, backward=True)
    if inside == "a kernel":
        wb.register("Add", kernel=interrupted(np.add))
    else:
        monkeypatch.setattr(Scheduler, "fire", interrupted(Scheduler.fire))
    dbg = wb.debug(running_sum(), LOOP_INPUTS, backward=True)
    with pytest.raises(KeyboardInterrupt):
        dbg.resume()
    assert dbg.trace.paused
    dbg.resume()
    assert dbg.trace.order() == expected.order()
    assert dbg.trace.grad("x").tolist() == expected.grad("x").tolist()


@settings(max_examples=120)
@given(wirings_and_parts(), st.lists(st.booleans(), max_size=30))
def test_stepping_back_and_forward_gives_the_same_state(graph, moves):
    whole = wb.run(graph, backward=bool(graph.outputs))
    dbg = wb.debug(graph, backward=bool(graph.outputs))
    seen = mirror(dbg)
    for forward in moves:
        dbg.step() if forward else dbg.step_back()
        trace = dbg.trace
        assert seen == list(trace.events) == [event for event in whole.events if event.step <= trace.step]
        assert all(trace.why(node.name) == whole.why(node.name, trace.step) for node in graph.nodes)


@settings(max_examples=120)
@given(wirings_and_parts())
def test_the_change_table_equals_the_live_state_at_every_step(graph):
    dbg = wb.debug(graph, backward=bool(graph.outputs))
    scheduler, live = dbg._walker.engine.stack[0].scheduler, []
    while not live or dbg.step():
        live.append(
            {
                node: ([port.counter for port in task.ports], task.status.name.lower())
                for node, task in scheduler.tasks.items()
            }
        )
    table = change_table(dbg._walker.engine.recording)
    for step, state in enumerate(live):
        for node, (counters, status) in state.items():
            assert dbg.trace.counters(node.name, step) == counters
            recorded = table.at(node.name, "state", step)
            assert recorded == status or (recorded, status) in [
                ("blocked", "waiting"),
                ("stalled", "waiting"),
                ("stalled", "done"),
            ]


@settings(max_examples=80)
@given(wirings(), st.integers(0, 25), st.sampled_from(["x", "w"]))
def test_editing_an_input_at_any_step_ends_like_a_fresh_run(graph, step, name):
    inputs = {"x": [0.1, 0.2]}
    dbg = wb.debug(graph, inputs, backward=True)
    seen = mirror(dbg)
    dbg.seek(step)
    dbg.set_value(name, [0.5, -0.25])
    dbg.resume()
    edited, fresh = dbg.trace, wb.run(graph, {**inputs, name: [0.5, -0.25]}, backward=True)
    assert (seen, edited.ok) == (list(edited.events), fresh.ok)
    np.testing.assert_equal(dict(edited.outputs), dict(fresh.outputs))
    if fresh.ok:
        np.testing.assert_allclose(edited.grad("w"), fresh.grad("w"))


def test_a_breakpoint_in_both_passes_stops_before_a_node_and_before_its_gradient():
    b = wb.Builder()
    debugger = wb.debug(b.build(b.Neg(b.Abs(b.input("x", (2,)), name="abs"))), backward=True)
    debugger.break_at("abs", phase="both")
    stops = []
    for _ in range(3):
        debugger.resume()
        stops.append(debugger.next_node)
    assert stops == ["abs", "abs.grad", None]
    with pytest.raises(wb.WorkbenchError, match="needs a node or an op"):
        debugger.break_at(phase="both")
