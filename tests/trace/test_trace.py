import dataclasses

import numpy as np
import pytest

import workbench as wb
from tests.support.examples import LOOP_INPUTS, diamond, mlp, running_sum, without_its_source


def test_why_at_any_step():
    trace = wb.run(diamond(), backward=True)
    assert trace.why("c") == 'Neg "c" fired at step 3.'
    assert trace.why("d", step=1) == 'Tanh "d" is ready, behind "b".'
    waiting = trace.why("add", step=1)
    assert waiting == (
        'Add "add" waits for input 0, "c": C 0:0 + R 2:1 > P 0:0. '
        'That comes from "c", which waits for "b", which is ready.'
    )
    assert (waiting.state, waiting.input.tensor, waiting.chain) == ("waiting", "c", ("c", "b"))
    assert set(waiting.priors) == {"b", "d"}
    assert trace.why("add.seed", step=2).state == "waiting"


def test_why_in_a_loop_and_behind_a_stall():
    assert wb.run(running_sum(), LOOP_INPUTS).why("add") == 'Add "add" fired 3 times, at steps 5, 7 and 9.'
    assert "has nothing more to give" in wb.run(running_sum(count=5), LOOP_INPUTS).why("stack")
    answer = wb.run(without_its_source()).why("relu1")
    assert (answer.chain, answer.priors) == (("sqrt0", "relu0"), ("relu0", "source"))
    assert "outside this graph" in answer


def test_counters_at_any_step():
    trace = wb.run(diamond())
    assert [tuple(trace.counters("c", step)[0][2:5]) for step in (1, 2, 3)] == [(0, 2, 0), (0, 2, 2), (2, 2, 2)]
    with pytest.raises(wb.WorkbenchError, match="steps 0 to 5"):
        trace.counters("c", 6)


def test_the_schedule_has_slack_only_off_the_critical_path():
    slots = wb.run(diamond()).schedule()
    assert {slot.node: (slot.early, slot.slack) for slot in slots} == {
        "a": (1, 0),
        "b": (2, 0),
        "c": (3, 0),
        "d": (2, 1),
        "add": (4, 0),
    }
    assert all(slot.seconds > 0 for slot in slots)


def test_events_cover_every_decision_in_both_directions_and_are_frozen_lines():
    events = wb.run(mlp(), backward=True).events
    kinds = {(event.phase, type(event).__name__) for event in events}
    both = {
        (phase, kind) for phase in ("forward", "backward") for kind in ("Ready", "KernelChosen", "Fired", "Finished")
    }
    assert kinds >= {("dims", "DimsInferred"), ("dims", "AxesNamed"), *both}
    assert [event.step for event in events] == sorted(event.step for event in events)
    assert all("\n" not in str(event) for event in events)
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].step = 1


def test_values_are_read_only_copies():
    fed = np.float32([1, 2])
    trace = wb.run(diamond(), {"x": fed}, backward=True)
    fed[:] = 0
    assert trace.value("x").tolist() == [1, 2]
    for array in (trace.value("x"), trace.value("a"), trace.grad("x"), trace.outputs["add"]):
        assert not array.flags.writeable


@pytest.mark.parametrize(
    ("ask", "reason"),
    [
        (lambda trace: trace.value("sqrt"), 'Did you mean "sqrt0"'),
        (lambda trace: trace.value("sqrt0"), "outside this graph"),
        (lambda trace: trace.outputs["relu1"], "outside this graph"),
        (lambda trace: trace.outputs["y"], 'Its outputs are "relu1"'),
        (lambda trace: trace.grad("relu0"), "backward=True"),
        (lambda trace: trace.order("sideways"), '"forward" or "backward"'),
    ],
)
def test_asking_for_what_is_not_there_gives_the_reason(ask, reason):
    with pytest.raises(wb.WorkbenchError, match=reason):
        ask(wb.run(without_its_source()))


def test_generated_inputs_are_repeatable_and_the_trace_says_so():
    first, second = wb.run(mlp()), wb.run(mlp())
    assert first.generated == ("x",)
    assert 'generated inputs: "x" 4×6 float32' in repr(first)
    np.testing.assert_array_equal(first.value("x"), second.value("x"))
    assert wb.run(mlp(), first.inputs).generated == ()
