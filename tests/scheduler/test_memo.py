"""A run that reuses the scheduler's answers must log what a debugger, which never does, logs."""

import numpy as np
import pytest

import workbench as wb
from tests.support.examples import from_text, running_sum
from workbench.events import Fired
from workbench.scheduler.machine import Scheduler


def stepped(graph, inputs, backward):
    debugger = wb.debug(graph, inputs, backward)
    debugger.resume()
    return debugger.trace


def log(trace):
    return [str(event) for event in trace.events]


@pytest.mark.parametrize("backward", [False, True])
def test_a_run_that_takes_another_turn_is_scheduled_anew(backward):
    graph = from_text(
        "r = Relu(x)  found = NonZero(r)  picked = Gather(x, i)  more = Gather(x, found)"
        "  s = ReduceSum<keepdims=0>(more)  y = Add(picked, s)",
        "(float[3] x, int64 i) => (float y)",
    )
    turns = [([1, 2, 3], 0), ([3, 2, 1], 1), ([1, 0, 0], 0), ([1, 0, 0], 7), ([1, 0, 0], 7), ([1, 2, np.nan], 0)]
    for x, i in [*turns, *turns[::-1]]:
        assert log(wb.run(graph, {"x": x, "i": i}, backward)) == log(stepped(graph, {"x": x, "i": i}, backward))


@pytest.mark.parametrize("count", [3, 4, 5])
def test_the_same_run_a_third_time_needs_no_scheduler_and_has_its_own_times(count, monkeypatch):
    graph = running_sum(count=count)
    first, _ = wb.run(graph, backward=True), wb.run(graph, backward=True)
    monkeypatch.delattr(Scheduler, "start")
    second = wb.run(graph, backward=True)
    assert (log(second), second.findings) == (log(first), first.findings)
    times = [[event.seconds for event in trace.events if isinstance(event, Fired)] for trace in (first, second)]
    assert times[0] != times[1]
