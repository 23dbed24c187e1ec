"""What the page asks the kernel about bodies and orders, and what it has a debugger do."""

import numpy as np
import pytest

import workbench as wb
from tests.support.control import CASES, parsed
from tests.support.examples import branches, cnn, decoder, diamond, from_text, rnn, running_sum
from workbench.scheduler.orders import POLICIES


def ask(view, kind, **arguments):
    replies = []
    view.send = replies.append
    view._answer({"id": 0, "kind": kind, "arguments": arguments})
    if "error" in replies[0]:
        raise wb.WorkbenchError(replies[0]["error"])
    return replies[0]["answer"]


def live(view, policy=None):
    return tuple(ask(view, "live_bytes", policy=policy, workers=1)["live"])


@pytest.mark.parametrize("make", [branches, cnn, rnn])
@pytest.mark.parametrize("backward", [False, True])
def test_live_bytes_are_those_of_the_memory_planner(make, backward, tmp_path):
    graph = make()
    planned = {order: wb.plan_memory(graph, backward=backward, order=order).live_bytes for order in POLICIES}
    trace = wb.run(graph, backward=backward, order="depth-first")
    trace.save(tmp_path / "t.wbtrace")
    for view in wb.show(trace), wb.show(wb.open_trace(tmp_path / "t.wbtrace")):
        assert live(view) == planned["depth-first"]
        assert {order: live(view, order) for order in POLICIES} == planned


@pytest.mark.parametrize("make", [branches, cnn, diamond])
def test_a_paused_debugger_has_the_live_bytes_so_far(make):
    whole = wb.plan_memory(make(), backward=True).live_bytes
    view = wb.show(debugger := wb.debug(make(), backward=True))
    while debugger.step():
        assert live(view) == whole[: debugger.trace.step + 1]


def test_a_paused_loop_has_no_live_bytes_and_says_why():
    assert (
        "once the run has finished"
        in ask(wb.show(wb.debug(running_sum())), "live_bytes", policy=None, workers=1)["absent"]
    )


def test_iterations_cost_nothing_until_one_is_opened():
    short, long = (wb.show(wb.run(decoder(times), [0, 0])) for times in (2, 2000))
    assert len(long._scene) < len(short._scene) + 50
    bodies = [ask(view, "body", scope=[["decode", 0, 1, 1]])["scene"] for view in (short, long)]
    assert len(bodies[1]) < len(bodies[0]) + 50


@pytest.mark.parametrize("case", CASES)
def test_the_page_can_see_and_go_to_every_place_that_a_debugger_steps_to(case, tmp_path):
    graph, inputs = wb.load(parsed(CASES[case][0])), CASES[case][1]
    view, places = wb.show(debugger := wb.debug(graph, inputs, True)), []
    while debugger.step_into():
        trace, scope = debugger.trace, []
        for level, frame in zip(view._status["stack"], debugger.stack, strict=True):
            scope.append([frame.node, level["firing"]["branch"], level["firing"]["step"], level["run"]])
            assert level["firing"]["first"] + level["run"] == frame.iteration
            trace = frame.trace
        assert ask(view, "body", scope=scope)["scene"]
        places.append((scope, trace.step, repr(debugger.stack), debugger.next_node))
    wb.export_html(debugger, tmp_path / "run.html")
    fresh = wb.debug(graph, inputs, True)
    for other, ways in ((debugger, places[::-1]), (fresh, places[::3])):
        view = wb.show(other)
        for scope, step, stack, following in ways:
            ask(view, "go", scope=scope, step=step)
            assert (repr(other.stack), other.next_node) == (stack, following)


def test_one_element_is_set_in_a_value_a_gradient_or_an_iteration():
    def edit(name, element, text, *, gradient=False, iteration=0):
        ask(view, "edit", scope=[], name=name, gradient=gradient, iteration=iteration, element=element, text=text)
        debugger.resume()

    view = wb.show(debugger := wb.debug(running_sum(), {"x": np.ones((3, 2)), "z": [0, 0]}, backward=True))
    debugger.resume()
    edit("add", [1], " −1e1 ", iteration=1)
    assert debugger.value("stack").tolist() == [[0, 0], [1, 1], [2, -10], [3, -9]]
    edit("stack", None, "0", gradient=True)
    assert not debugger.trace.grad("x").any()

    view = wb.show(debugger := wb.debug(from_text("y = Neg(x)", "(int8 x) => (int8 y)"), {"x": 1}))
    for text, words in [("1.5", "not a whole number"), ("300", "cannot hold"), ("", "not a whole number")]:
        with pytest.raises(wb.WorkbenchError, match=words):
            edit("x", [], text)
    edit("x", [], "7")
    assert (debugger.value("y"), len(debugger.edits)) == (-7, 1)


def test_the_address_is_the_selection_at_any_depth():
    view = wb.show(trace := wb.run(decoder(), [1, 2]))
    view.address = [("decode", 1), "twice"]
    assert (view.selection, trace.at(view.address).tolist()) == ("decode", [4, 8])
    view.selection = "square"
    assert view.address == (None, "square", -1)
    for wrong, words in [
        (["decode", "duble"], '"double"'),
        (["square", "x"], "graph inside"),
        ([("decode", "1")], "list of"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=words):
            view.address = wrong
