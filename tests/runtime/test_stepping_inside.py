"""The debugger inside the bodies of If, Loop, Scan and functions, and taking edits back."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.control import CASES, parsed
from tests.support.examples import diamond, from_text, power, running_sum

X = {"x": [2, 3]}


def nested():
    return from_text(
        """n = Constant<value_int=2>()
        [outer] z = Loop(n, "", x) <body = a (int64 i, bool go, float[2] old) => (bool go, float[2] new) {
            [inner] mid = Loop(n, "", old) <body = b (int64 j, bool on, float[2] was) => (bool on, float[2] now) {
                [times] now = Mul(was, x) }>
            [aside] spare = Neg(old)
            [copy] new = Identity(mid) }>
        [last] y = Identity(z)""",
        "(float[2] x) => (float[2] y)",
    )


def where(debugger):
    return [(frame.node, frame.iteration) for frame in debugger.stack], debugger.next_node


def test_into_over_and_out():
    debugger = wb.debug(nested(), X)
    debugger.run_to("outer")
    debugger.step_into()
    assert where(debugger) == ([("outer", 0)], "inner")
    debugger.step_into()
    assert where(debugger) == ([("outer", 0), ("inner", 0)], "times")
    assert (debugger.step().node, debugger.value("now").tolist()) == ("times", [4, 9])
    assert (debugger.step().node, debugger.value("now").tolist()) == ("times", [8, 27])
    assert debugger.step_out().node == "inner"
    assert where(debugger) == ([("outer", 0)], "aside")
    assert debugger.why("copy") == 'Identity "copy" is ready, behind "aside".'
    assert str(debugger.counters("copy")[0]) == "C 0:0 + R 2:1 ≤ P 2:1"
    assert debugger.why("last").state == "waiting"
    debugger.step_out()
    assert where(debugger) == ([], "last")
    with pytest.raises(wb.WorkbenchError, match="inside no node"):
        debugger.step_out()


def test_a_loop_that_never_ends_can_be_stepped():
    debugger = wb.debug(power(2**62), {"x": [1, 1]}, limits=wb.Limits(firings=2**63))
    debugger.break_at("times", iteration=3)
    debugger.resume()
    assert where(debugger) == ([("repeat", 3)], "times")


@pytest.mark.parametrize("case", CASES)
def test_stepping_into_everything_ends_like_a_run_and_stepping_back_retraces_it(case):
    graph, inputs = wb.load(parsed(CASES[case][0])), CASES[case][1]
    debugger, whole, fired = wb.debug(graph, inputs, True), wb.run(graph, inputs, True), []
    while event := debugger.step_into():
        fired.append((where(debugger)[0], event))
    assert (debugger.trace.events, debugger.stack) == (whole.events, [])
    assert any(stack for stack, _ in fired) or not any(map(whole.iterations_inside, graph.by_name))
    debugger.seek(0)
    assert [(where(debugger)[0], event) for event in iter(debugger.step_into, None)] == fired


def test_the_gradient_of_a_loop_is_entered_at_its_last_iteration():
    debugger = wb.debug(power(), X, backward=True)
    debugger.run_to("repeat", "backward")
    debugger.step_into()
    assert where(debugger) == ([("repeat", 2)], "new.seed")
    debugger.run_to("times", "backward", iteration=1)
    assert where(debugger) == ([("repeat", 1)], "times.grad")
    assert debugger.value("d(new)").tolist() == [2, 3]
    debugger.set_value("d(new)", [0, 0])
    assert where(debugger) == ([("repeat", 1)], "times.grad")
    debugger.resume()
    assert debugger.trace.grad("x").tolist() == [8, 27]  # Only the last factor is left of 4x³.


def test_stepping_back_goes_through_the_iterations_and_out():
    debugger = wb.debug(power(), X)
    debugger.run_to("times", iteration=2)
    places = [where(debugger) for _ in iter(debugger.step_back, False)]
    assert places[:3] == [([("repeat", 1)], "times"), ([("repeat", 0)], "times"), ([], "repeat")]


@pytest.mark.parametrize(
    ("point", "stops"),
    [
        ({"node": "times"}, [[0, 0], [0, 1], [1, 0], [1, 1]]),
        ({"node": "times", "inside": ["outer", "inner"], "iteration": 1}, [[0, 1], [1, 1]]),
        ({"node": "times", "inside": "inner", "iteration": 1}, [[0, 1], [1, 1]]),
        ({"node": "inner", "inside": "outer", "iteration": 1}, [[1]]),
        ({"node": "outer", "iteration": 1}, [[1]]),
        ({"inside": "outer", "phase": "backward"}, [[1], [0]]),
        ({"op": "Identity", "phase": "forward"}, [[0], [1], []]),
        ({"op": "Identity", "inside": ()}, [[]]),
        ({"node": "times", "phase": "backward"}, [[1, 1], [1, 0], [0, 1], [0, 0]]),
        ({"op": "Mul", "when": lambda y: y.max() > 50}, [[1, 0], [1, 1]]),
    ],
)
def test_a_breakpoint_takes_a_place_and_an_iteration(point, stops):
    debugger = wb.debug(nested(), X, backward=True)
    debugger.break_at(**point)
    assert [[frame.iteration for frame in debugger.stack] for _ in iter(debugger.resume, None)] == stops


@pytest.mark.parametrize(
    ("point", "words"),
    [
        ({"node": "times", "inside": "outer"}, r"at inside=\['outer', 'inner'\]"),
        ({"node": "times", "inside": "last"}, "has no graph inside"),
        ({"node": "last", "iteration": 2}, "is in no loop"),
        ({"node": "outer", "iteration": 1, "when": "nonfinite"}, "is in no loop"),
        ({"inside": ["inner", "outer"]}, "from the outside in"),
        ({"op": "Neg", "inside": ()}, "no operator"),
        ({"node": "times", "iteration": -1}, "whole number"),
    ],
)
def test_a_breakpoint_that_could_never_stop_is_an_error(point, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.debug(nested(), X).break_at(**point)


def test_a_breakpoint_takes_an_iteration_of_a_builders_loop():
    debugger = wb.debug(running_sum(), backward=True)
    debugger.break_at("add", iteration=2)
    debugger.break_at("add", phase="backward", iteration=1)
    stops = [(debugger.next_node, debugger.trace.iterations("add")) for _ in iter(debugger.resume, None)]
    assert stops == [("add", 2), ("add.grad[1]", 3)]


def test_after_the_first_nan_it_stands_at_the_inner_node():
    debugger = wb.debug(nested(), {"x": [1e10, 1]})
    debugger.break_at(when="nonfinite")
    debugger.resume()
    assert where(debugger)[0] == [("outer", 1), ("inner", 0)]
    assert (np.isinf(debugger.value("now")).tolist(), np.isfinite(debugger.value("was")).all()) == ([True, False], True)


def test_an_edit_inside_holds_for_that_iteration_and_undoes_only_what_depends_on_it():
    debugger = wb.debug(nested(), X)
    debugger.run_to("copy", iteration=1)
    debugger.step()
    debugger.set_value("mid", [1, 10])
    assert where(debugger) == ([("outer", 1)], "copy")
    assert debugger.stack[0].trace.order() == ["inner", "aside"]
    debugger.resume()
    trace = debugger.trace
    assert (trace.outputs["y"].tolist(), trace.inside("outer", 0).value("mid").tolist()) == ([1, 10], [8, 27])
    assert trace.edited == ("outer[1] › mid",) and "set by hand" in repr(trace)


def test_an_edit_of_a_state_or_further_out_discards_those_behind_it():
    debugger = wb.debug(power(), X)
    debugger.run_to("times", iteration=2)
    debugger.set_value("old", [1, 1])
    debugger.step_back()
    assert where(debugger) == ([("repeat", 1)], "times")
    debugger.set_value("old", [5, 5])
    assert [str(edit) for edit in debugger.edits] == ["repeat[1] › old"]
    debugger.resume()
    assert debugger.trace.outputs["y"].tolist() == [20, 45]
    debugger.set_value("x", [1, 2])
    debugger.resume()
    assert (debugger.trace.outputs["y"].tolist(), debugger.trace.edited) == ([1, 16], ("x",))


@pytest.mark.parametrize(
    ("first", "later", "stands", "rows"),
    [
        ("row", "old", True, [10, -7, -14]),  # A row is not carried on.
        ("old", "factor", True, [-10, -20, -140]),  # No state leads to the factor.
        ("old", "row", False, [-10, -20, -40]),
        ("go", "factor", False, [-2, -4, -8]),
    ],
)
def test_an_edit_in_a_loop_discards_only_the_later_ones_that_it_feeds(first, later, stands, rows):
    graph = from_text(
        """n = Constant<value_int=3>()
        [loop] last, y = Loop(n, "", x) <body = a (int64 i, bool go, float old) => (bool go, float new, float row) {
            [factor] factor = Identity(x)  [new] new = Mul(old, factor)  [row] row = Neg(old) }>""",
        "(float x) => (float[3] y)",
    )
    debugger = wb.debug(graph, {"x": 2})
    debugger.run_to("factor", iteration=1)
    debugger.set_value(later, 7)
    debugger.seek(0)
    debugger.run_to("factor", iteration=0)
    debugger.set_value(first, True if first == "go" else 10)
    debugger.resume()
    assert (len(debugger.edits), debugger.value("y").tolist()) == (1 + stands, rows)


def test_undo_redo_and_clearing_one_edit():
    def result():
        debugger.resume()
        return debugger.trace.outputs["add"].round(2).tolist(), [edit.name for edit in debugger.edits]

    debugger = wb.debug(diamond(), {"x": [0, 0]})
    assert (debugger.undo(), debugger.redo(), result()) == (False, False, ([-1, -1], []))
    debugger.set_value("b", [10, 20])
    debugger.set_value("d", [1, 1])
    assert result() == ([-9, -19], ["b", "d"])
    debugger.set_value("x", [-1, -1])
    assert result() == ([-1, -1], ["x"])
    assert debugger.undo() and debugger.why("add").state != "done"
    assert result() == ([-9, -19], ["b", "d"])
    assert debugger.redo() and result() == ([-1, -1], ["x"])
    debugger.undo()
    debugger.clear_edits("b")
    assert (result(), debugger.redo()) == (([0, 0], ["d"]), False)
    while debugger.undo():
        pass
    assert (result(), debugger.trace.edited) == (([-1, -1], []), ())


MOVES = ["step", "step_into", "step_into", "step_back", "out", "edit", "undo", "redo", "other"]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(MOVES), max_size=40))
def test_any_walk_with_all_edits_undone_ends_like_a_plain_run(moves):
    debugger = wb.debug(nested(), X, backward=True)
    debugger.run_to("outer")
    for move in moves:
        trace = debugger.stack[-1].trace if debugger.stack else debugger.trace
        floats = [name for name in trace.plan.full_graph.writer if trace.iterations(name) and name != "n"]
        if move == "edit" and floats:
            debugger.set_value(floats[-1], [7, 7])
            assert debugger.edits[-1].name == floats[-1]
        elif move == "other" and debugger.ready:
            assert debugger.step(name := debugger.ready[-1]).node == name
        elif move == "out" and debugger.stack:
            debugger.step_out()
        elif move.startswith(("step", "undo", "redo")):
            getattr(debugger, move)()
    while debugger.undo():
        pass
    debugger.resume()
    assert debugger.trace.findings == [] and debugger.trace.edited == ()
    assert (debugger.value("y").tolist(), debugger.trace.grad("x").tolist()) == ([2**5, 3**5], [5 * 2**4, 5 * 3**4])


def two_states():
    return wb.load(
        onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "f" : 1]>
        g (double x) => (double y) { [first] a = Sin(x) [call] b = f.F(a, x) [last] y = Mul(b, a) }
        <domain: "f", opset_import: ["" : 18]> F (p, q) => (r) {
            n = Constant<value_int=2>()  one = Constant<value_int=1>()
            [loop] s, t = Loop(n, "", p, q) <body = l (int64 i, bool go, double old, double same)
                => (bool go, double new, double same) {
                early = Less(i, one)
                [if] m = If(early) <then_branch = a () => (double u) { [u] u = Sin(old) },
                    else_branch = b () => (double v) { [v] v = Mul(old, q) }>
                [new] new = Mul(m, old) }>
            [sum] r = Add(s, t) }""")
    )


def two_states_by_hand(x, edits):
    """With a complex x, the imaginary part carries the derivative, which an edit lets through."""

    def edited(name, value):
        return edits[name] + 1j * value.imag if name in edits else value

    a = edited("a", np.sin(x))
    old, same = edited("call › p", a), x
    for loop in "call › loop › ", "call › loop[1] › ":
        old, same = edited(loop + "old", old), edited(loop + "same", same)
        m = edited(loop + "if › v", old * x) if "1" in loop else edited(loop + "if › u", np.sin(old))
        old = edited(loop + "new", edited(loop + "m", m) * old)
    return edited("b", edited("call › r", edited("call › s", old) + edited("call › t", same))) * a


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 9), st.sampled_from("eeeurc")), max_size=6))
def test_results_and_gradients_are_those_of_the_edits_that_are_listed(moves):
    debugger, values = wb.debug(two_states(), {"x": 0.5}, backward=True), {}
    for steps, which, move in moves:
        debugger.seek(0)
        for _ in range(steps):
            debugger.step_into()
        trace = debugger.stack[-1].trace if debugger.stack else debugger.trace
        own = {*trace.graph.writer, *(trace.graph.inputs if "u" not in trace.graph.writer else ())}
        names = sorted(own & {"a", "b", "p", "r", "s", "t", "same", "m", "u", "v", "new"})
        if move == "e" and not (debugger.stack and trace.plan.backward):
            debugger.set_value(name := names[which % len(names)], value := ord(name[0]) / 100)
            values[name] = value
        elif move == "c" and debugger.edits:
            debugger.clear_edits(str(debugger.edits[0]))
        elif move in "ur":
            debugger.undo() if move == "u" else debugger.redo()
    debugger.resume()
    y = two_states_by_hand(0.5 + 1e-20j, {str(edit): values[edit.name] for edit in debugger.edits})
    np.testing.assert_allclose([debugger.value("y"), debugger.trace.grad("x")], [y.real, y.imag * 1e20])
    assert len(debugger.trace.edited) == len(debugger.edits)


def test_an_edit_of_a_loops_result_keeps_the_edits_inside_it():
    debugger = wb.debug(power(), X, backward=True)
    debugger.run_to("times", iteration=1)
    debugger.set_value("old", [1, 1])
    debugger.resume()
    before = debugger.trace.grad("x")
    debugger.set_value(debugger.trace.graph.node("repeat").outputs[0], [0, 0])
    debugger.resume()
    assert len(debugger.edits) == 2 and debugger.trace.grad("x").tolist() == before.tolist()


def test_an_iteration_is_that_of_the_loop_around_an_if():
    debugger = wb.debug(two_states(), {"x": 0.5})
    with pytest.raises(wb.WorkbenchError, match="is in no loop"):
        debugger.break_at("sum", iteration=1)
    debugger.run_to("loop", iteration=0)
    assert where(debugger)[0] == [("call", 0), ("loop", 0)]
    debugger.run_to("v", iteration=1)
    assert where(debugger) == ([("call", 0), ("loop", 1), ("if", 0)], "v")


def test_a_command_that_is_refused_leaves_the_debugger_where_it_was():
    debugger = wb.debug(nested(), X)
    debugger.run_to("copy", iteration=1)
    for command, words in [
        (lambda: debugger.run_to("copy", iteration=0), "is past"),
        (lambda: debugger.step("last"), "outside this body"),
        (lambda: debugger.value("old", iteration=0), "stands in iteration 1"),
        (lambda: debugger.set_value("old", [1, 1], iteration=0), "stands in iteration 1"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=words):
            command()
        assert where(debugger) == ([("outer", 1)], "copy")
    assert debugger.value("old", iteration=1).tolist() == [8, 27]
    debugger.clear_edits()
    assert not debugger.undo()


def test_a_failure_inside_is_shown_at_once_and_an_edit_of_the_result_gets_past_it():
    graph = from_text("""n = Constant<value_int=3>()
        [loop] y = Loop(n, "", x) <body = a (int64 i, bool go, float[2] old) => (bool go, float[2] new) {
            [pick] one = Gather(old, i) new = Add(old, one) }>""")
    debugger = wb.debug(graph, X)
    debugger.run_to("pick", iteration=2)
    debugger.step()
    assert 'Gather "pick" raised' in repr(debugger)
    debugger.set_value("y", [1, 1])
    debugger.resume()
    assert (debugger.trace.findings, debugger.value("y").tolist()) == ([], [1, 1])


def test_an_edit_in_an_inner_loop_of_the_builder_undoes_no_earlier_iteration():
    b = wb.Builder()
    row = b.stack(b.Neg(b.pop(b.pop(b.input("x", (2, 2))), name="e"), name="neg"), 2, name="row")
    debugger = wb.debug(b.build(y=b.stack(row, 2)), {"x": [[1, 2], [3, 4]]})
    debugger.run_to("neg", iteration=1)
    debugger.set_value("e", 9, iteration=0)
    assert where(debugger)[0] == [("e.loop", 1)]
    debugger.resume()
    assert debugger.trace.outputs["y"].tolist() == [[-1, -2], [-9, -4]]


def test_an_if_in_a_loop_of_the_builder_keeps_its_iterations_when_a_result_is_edited():
    branches = from_text(
        """y = If(c) <then_branch = a () => (float up) { [up] up = Constant<value_float=1.0>() },
            else_branch = b () => (float down) { down = Constant<value_float=-1.0>() }>""",
        "(bool c) => (float y)",
    ).nodes[0]
    b = wb.Builder()
    sign = b.If(b.pop(b.input("x", (3,))) > 0, **branches.attributes, name="sign")
    debugger = wb.debug(b.build(y=b.stack(sign, 3)), {"x": [1, -1, 1]})
    debugger.run_to("up", iteration=2)
    debugger.set_value("up", 7)
    debugger.set_value("sign", 5, iteration=0)
    debugger.resume()
    assert debugger.trace.outputs["y"].tolist() == [5, -1, 7]
