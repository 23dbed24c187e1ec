import math
import random
from itertools import pairwise

import numpy as np
import pytest

import workbench as wb
from workbench.planning.placement.lane import Lane

# The example of Topcuoglu, Hariri and Wu (2002).
TIMES = {
    "P1": [14, 13, 11, 13, 12, 13, 7, 5, 18, 21],
    "P2": [16, 19, 13, 8, 13, 16, 15, 11, 12, 7],
    "P3": [9, 18, 19, 17, 10, 9, 11, 14, 20, 16],
}
COSTS = {task: {backend: times[task - 1] for backend, times in TIMES.items()} for task in range(1, 11)}
EDGES = {1: {2: 18, 3: 12, 4: 9, 5: 11, 6: 14}, 2: {8: 19, 9: 16}, 3: {7: 23}, 4: {8: 27, 9: 23}, 5: {9: 13}}
EDGES |= {6: {8: 15}, 7: {10: 17}, 8: {10: 11}, 9: {10: 13}}
TRANSFERS = {(parent, child): time for parent, children in EDGES.items() for child, time in children.items()}


def test_the_published_example():
    placement = wb.heft(COSTS, TRANSFERS)
    slots = [placement.slots[task] for task in range(1, 11)]
    assert placement.ok and placement.makespan == 80
    assert [slot.backend for slot in slots] == ["P3", "P1", "P3", "P2", "P3", "P2", "P3", "P1", "P2", "P2"]
    assert [slot.start for slot in slots] == [0, 27, 9, 18, 28, 26, 38, 57, 56, 73]
    assert [event.task for event in placement.events] == [1, 3, 4, 2, 5, 6, 9, 7, 8, 10]
    assert repr(placement) == "<Placement: makespan 80 (simulated); 2 on P1, 4 on P2 and 4 on P3; 9 transfers>"


def test_a_decision_holds_every_offer_and_its_transfers():
    decision = wb.heft(COSTS, TRANSFERS).why(4)
    assert decision.step == 3 and decision.rank == pytest.approx(80)
    assert [offer.finish for offer in decision.offers] == [31, 26, 45]
    assert [transfer[:6] for transfer in decision.transfers] == [(1, 4, "P3", "P2", 9, 18)]
    assert "goes to P2: P1 would finish at 31 (simulated)" in str(decision)


def test_a_later_task_fills_an_idle_gap():
    costs = {"a": {"gpu": 5}, "b": {"cpu": 10}, "fits": {"cpu": 8}, "too long": {"cpu": 9}}
    slots = wb.heft(costs, {("a", "b"): 3}).slots
    assert [slots[task].start for task in costs] == [0, 8, 0, 18]


@pytest.mark.parametrize("absent", [None, math.inf, np.float32("inf")])
def test_a_backend_without_a_cost_refuses_and_does_not_count_in_the_rank(absent):
    decision = wb.heft({"a": {"x": absent, "y": np.float32(4), "z": np.int64(6)}}, {}).why("a")
    assert (decision.backend, decision.rank) == ("y", 5)
    assert decision.offers[0].reason == "it has no cost for this task"


def test_a_task_that_nothing_runs_is_a_finding():
    with pytest.warns(wb.WorkbenchWarning, match="not ok"):
        placement = wb.heft({"a": {"x": None}, "b": {"x": 1}, "c": {"x": 2}}, {("a", "b"): 0})
    [finding] = placement.findings
    assert (finding.kind, finding.node, finding.waiting) == ("unsupported", "a", ("b",))
    assert not placement.ok and placement.makespan == math.inf and list(placement.slots) == ["c"]
    with pytest.raises(wb.WorkbenchError, match=r'Nothing was decided about "b"\. No backend takes the task "a"'):
        placement.why("b")


def test_no_tasks():
    assert wb.heft({}, {}).makespan == 0


@pytest.mark.parametrize(
    ("costs", "transfers", "message"),
    [
        ({1: {"x": 1}, 2: {"x": 1}, 3: {"x": 1}}, {(1, 2): 0, (2, 1): 0, (2, 3): 0}, "cycle through 1 and 2,"),
        ({1: {"x": 1}}, {(1, 1): 0}, "cycle through 1,"),
        ({1: {"x": 1}}, {(1, "2"): 0}, "names the task '2'"),
        ({1: {"x": 1}}, {1: 0}, "is a pair"),
        ({1: {"x": -1}}, {}, "task 1 on 'x' must be a finite number"),
        ({1: {"x": math.nan}}, {}, "not nan"),
        ({1: {"x": 10**400}}, {}, "must be a finite number"),
        ({1: {"x": "3"}}, {}, "not '3'"),
        ({1: [1, 2]}, {}, "costs must look like"),
        ({1: {"x": 1}}, None, "transfers must look like"),
    ],
)
def test_a_wrong_call_is_refused(costs, transfers, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.heft(costs, transfers)


def test_tasks_without_a_graph_cannot_be_run():
    with pytest.raises(wb.WorkbenchError, match="has no graph"):
        wb.heft(COSTS, TRANSFERS).run()


def first_idle_moment(busy, ready, duration):
    moments = sorted({ready, *(finish for _, finish in busy if finish >= ready)})
    return next(at for at in moments if all(at + duration <= start or finish <= at for start, finish in busy))


@pytest.mark.parametrize("seed", range(40))
def test_schedules_are_valid_and_no_offer_could_be_earlier(seed):
    draw = random.Random(seed)
    tasks, backends = draw.sample(range(100), draw.randint(1, 40)), "abcd"[: draw.randint(1, 4)]
    unit = draw.choice([1, 0.1])
    costs = {
        task: {on: draw.randint(0, 9) * unit for on in draw.sample(backends, draw.randint(1, len(backends)))}
        for task in tasks
    }
    transfers = {(a, b): draw.randint(0, 20) * unit for a in tasks for b in tasks if a < b and draw.random() < 0.1}
    placement = wb.heft(costs, transfers)
    slots, busy = placement.slots, {backend: [] for backend in backends}
    assert set(slots) == set(tasks) and placement.makespan == max(slot.finish for slot in slots.values())
    assert all(a.rank >= b.rank - 1e-9 for a, b in pairwise(placement.events))
    for decision in placement.events:
        task, parents = decision.task, [a for a, b in transfers if b == decision.task]
        starts = {}
        for on, cost in costs[task].items():
            arrivals = [slots[a].finish + transfers[a, task] * (slots[a].backend != on) for a in parents]
            starts[on] = first_idle_moment(busy[on], max(arrivals, default=0), cost)
        assert {offer.backend: offer.start for offer in decision.offers if not offer.reason} == starts
        slot = slots[task]
        assert slot.start == starts[slot.backend] and slot.finish == slot.start + costs[task][slot.backend]
        assert slot.finish == min(start + costs[task][on] for on, start in starts.items())
        busy[slot.backend].append((slot.start, slot.finish))
    crossing = {(a, b) for a, b in transfers if slots[a].backend != slots[b].backend}
    assert {(transfer.source, transfer.target) for transfer in placement.transfers} == crossing


@pytest.mark.parametrize("unit", [1, 0.1])
def test_a_lane_with_many_gaps_finds_the_first_that_fits(unit):
    draw, lane, busy = random.Random(0), Lane(), []
    for _ in range(400):
        ready, duration = draw.randint(0, 1500) * unit, draw.randint(0, 8) * unit
        start = lane.earliest(ready, duration)
        assert start == first_idle_moment(busy, ready, duration)
        lane.book(start, start + duration)
        busy.append((start, start + duration))


def test_no_task_is_called_none():
    with pytest.raises(wb.WorkbenchError, match="no task None"):
        wb.heft({"a": {"cpu": 1}}, {}).why(None)
