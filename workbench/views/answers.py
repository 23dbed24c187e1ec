"""The answers that a kernel would give, worked out ahead for a page that has none. See the viewer's offline.ts."""

import json
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.graph.dtypes import Array
from workbench.scheduler.orders import POLICIES
from workbench.views import queries, statistics
from workbench.views.numbering import Json
from workbench.views.numbers import numbers
from workbench.views.playback import branch_taken
from workbench.views.scene import Scene, as_text, packed
from workbench.views.subjects.compared import ComparisonSubject
from workbench.views.subjects.inner import Link, branches, subject_inside
from workbench.views.subjects.placement import PlacementSubject
from workbench.views.subjects.subject import Subject
from workbench.views.timetable import live_bytes, schedule

_ALWAYS_WHOLE = 1024  # Elements.
_LEAST_BYTES_PER_ELEMENT = 2
_MOST_ITERATIONS = 200
_MOST_UNFINISHED_EXPLAINED = 200  # Each explanation walks up a chain of waiting nodes.
_MOST_MISFITS = 20
_FIRST_RUNS = 20  # Of each firing's runs of a body; and the last one.
_MOST_BODIES, _MOST_NODES_INSIDE = 400, 10_000
_MOST_STEPS_PLANNED, _MOST_STEPS_REORDERED = 2000, 500


class _Entry(NamedTuple):
    array: Array
    described: Json


def answers(subject: Subject, value_bytes: float) -> Json:
    """For the outermost run, and under "bodies" for the runs inside it, whose values may take a quarter."""
    share = _Budget(value_bytes / 4)
    bodies = {
        json.dumps(scope): as_text(
            packed(_answers(inner, share) | {"scene": as_text(Scene(inner, whole=True).content)})
        )
        for scope, inner in _bodies(subject)
    }
    result = _answers(subject, _Budget(value_bytes * 3 / 4 + share.left))
    workers = subject.recording.order.workers
    for policy in POLICIES if result["live"] and subject.last <= _MOST_STEPS_REORDERED else ():
        result["live"][f"{policy} {workers}"] = live_bytes(subject, policy, workers)
    return result | {"bodies": bodies}


def _bodies(outermost: Subject) -> Iterator[tuple[tuple[Link, ...], Subject]]:
    """The shallowest first, and of each firing its last run first, as that is the one which a body opens on."""
    due: deque[tuple[tuple[Link, ...], Subject]] = deque([((), outermost)])
    bodies = nodes = 0
    while due:
        scope, outer = due.popleft()
        for link in _links(outer):
            inner = subject_inside(outer, [link])
            bodies, nodes = bodies + 1, nodes + len(inner.plan.full_graph.nodes)
            if bodies > _MOST_BODIES or nodes > _MOST_NODES_INSIDE:
                return
            due.append(((*scope, link), inner))
            yield due[-1]


def _links(subject: Subject) -> Iterator[Link]:
    recording = subject.recording
    firings = [
        (Link(firing.node.origin or firing.node.name, branch_taken(recording, firing), step, 0), len(runs))
        for step, runs in recording.inside.items()
        if step <= subject.last and (firing := recording.firings[step])
    ]
    yield from (link._replace(run=runs - 1) for link, runs in firings)
    for node in subject.plan.graph.nodes:
        yield from (Link(node.name, branch, -1, 0) for branch in range(len(branches(node))))
    for run in range(_FIRST_RUNS):
        yield from (link._replace(run=run) for link, runs in firings if run < runs - 1)


def _answers(subject: Subject, budget: "_Budget") -> Json:
    """Every tensor has its statistics. As many as fit have a first slice, and then, smallest first, every value."""
    passes = subject.plan.passes if subject.last >= 0 else {}
    result: Json = {
        "inspect": dict(_inspections(subject)),
        "schedule": {phase: schedule(subject, phase) for phase in passes},
        "measures": {kind: queries.measures(subject, kind) for kind in ("bytes", "magnitude")},
        "difference": _differences(subject, budget) if isinstance(subject, ComparisonSubject) else {},
        "numbers": numbers(subject, 0),
        "tensor": {},
        "live": {},
    }
    if passes and subject.last <= _MOST_STEPS_PLANNED and not isinstance(subject, PlacementSubject):
        workers = subject.recording.order.workers
        result["live"][f" {workers}"] = live_bytes(subject, None, workers)
    entries = list(_entries(subject, result["tensor"]))
    for array, described in entries:
        if budget.is_open:
            described["piece"] = budget.spend(_whole(array) if array.size <= _ALWAYS_WHOLE else _first_slice(array))
    budget.reopen()
    for array, described in sorted(entries, key=lambda entry: entry.array.size):
        if budget.is_open and _ALWAYS_WHOLE < array.size <= budget.left / _LEAST_BYTES_PER_ELEMENT:
            described["piece"] = budget.spend(_whole(array), described.get("piece"))
    return result


class _Budget:
    """It closes after a few pieces that did not fit, since making one takes time."""

    def __init__(self, size: float) -> None:
        self.left = size
        self._misfits = 0

    @property
    def is_open(self) -> bool:
        return self._misfits < _MOST_MISFITS

    def reopen(self) -> None:
        self._misfits = 0

    def spend(self, content: Json, instead_of: str | None = None) -> str | None:
        text = as_text(packed(content))
        if (cost := len(text) - len(instead_of or "")) > self.left:
            self._misfits += 1
            return instead_of
        self.left -= cost
        return text


def _inspections(subject: Subject) -> Iterator[tuple[str, Json]]:
    trace, outputs, unfinished = subject.trace(subject.last), set(subject.plan.graph.output_tensors), 0
    for node in subject.plan.full_graph.nodes:
        unfinished += (waits := not any(trace.iterations(name) for name in node.outputs if name))
        step = -1 if waits and unfinished > _MOST_UNFINISHED_EXPLAINED else subject.last
        yield node.name, queries.inspect(subject, node.name, step)
    for name in subject.numbers.tensors:
        if name not in subject.numbers.nodes and (name not in subject.plan.full_graph.writer or name in outputs):
            yield name, queries.inspect(subject, name, subject.last)


def _differences(subject: ComparisonSubject, budget: _Budget) -> Json:
    """They are what a comparison is sent for, so they come first and may take half."""
    rows = subject.comparison.rows
    share = _Budget(budget.left / 2)
    order = sorted(range(len(rows)), key=lambda row: (rows[row].status != "differs", -rows[row].accumulated.relative))
    pieces = {str(row): share.spend(subject.difference(row, None)) for row in order if share.is_open}
    budget.left = budget.left / 2 + share.left
    return pieces


def _entries(subject: Subject, by_name: Json) -> Iterator[_Entry]:
    """The tensors of findings come first, then the outputs, and the weights last. Fills `by_name` as it goes."""
    plan, trace = subject.plan, subject.trace(subject.last)
    blamed = (plan.graph.by_name.get(finding.node or "") for _, finding in subject.findings())
    urgent = (name for node in blamed if node for name in (*node.outputs, *node.reads) if name)
    gradients = {name: value for value, name in plan.backward.gradients.items()} if plan.backward else {}
    in_order = sorted(subject.numbers.tensors, key=lambda name: plan.primal(name) in plan.graph.weights)
    for name in dict.fromkeys((*urgent, *plan.graph.output_tensors, *in_order)):
        steps = subject.recording.written_at(name)[: trace.iterations(name)]
        kept = (at for at in range(len(steps)) if at < _MOST_ITERATIONS or at == len(steps) - 1)
        by_name[name] = {"steps": steps, "axes": plan.dims.names.of(plan.primal(name)) or [], "values": {}}
        if name in gradients:
            by_name[name]["of"] = gradients[name]
        for iteration in kept:
            if isinstance(array := trace.value(name, iteration), np.ndarray):
                described = by_name[name]["values"][iteration] = {"shape": array.shape}
                if array.size and statistics.is_numeric(array):
                    described["statistics"] = statistics.statistics(array)
                if array.size:
                    yield _Entry(array, described)


def _slice(array: Array, index: list[int]) -> tuple[Array, Json]:
    matrix, index = statistics.plane(array, index)
    return matrix, {"index": index, "heat": statistics.heat_map(matrix) if statistics.is_numeric(array) else None}


def _first_slice(array: Array) -> Json:
    at = statistics.first_nonfinite(array)
    matrix, seen = _slice(array, at[:-2])
    return {"at": at, "planes": [seen | {"values": statistics.value_window(matrix, *[0, 0, *at][-2:])}]}


def _whole(array: Array) -> Json:
    slices = (_slice(array, list(index)) for index in np.ndindex(array.shape[:-2]))
    planes = [seen | {"values": {"row": 0, "column": 0, "cells": statistics.cells(matrix)}} for matrix, seen in slices]
    return {"at": statistics.first_nonfinite(array), "planes": planes}
