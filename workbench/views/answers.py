"""The answers that a kernel would give, worked out ahead for a page that has none. See the viewer's offline.ts."""

import base64
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.graph.dtypes import Array
from workbench.views import queries, statistics
from workbench.views.numbering import Json
from workbench.views.scene import packed
from workbench.views.subjects.comparison import ComparisonSubject
from workbench.views.subjects.run import Subject

_ALWAYS_WHOLE = 1024  # Elements.
_LEAST_BYTES_PER_ELEMENT = 2
_MOST_ITERATIONS = 200
_MOST_UNFINISHED_EXPLAINED = 200  # Each explanation walks up a chain of waiting nodes.
_MOST_MISFITS = 20


class _Entry(NamedTuple):
    array: Array
    described: Json


def answers(subject: Subject, value_bytes: float) -> Json:
    """Every tensor has its statistics. As many as fit have a first slice, and then, smallest first, every value."""
    budget = _Budget(value_bytes)
    passes = subject.plan.passes if subject.last >= 0 else {}
    result: Json = {
        "inspect": dict(_inspections(subject)),
        "schedule": {phase: queries.schedule(subject, phase) for phase in passes},
        "measures": {kind: queries.measures(subject, kind) for kind in ("bytes", "magnitude")},
        "difference": _differences(subject, budget) if isinstance(subject, ComparisonSubject) else {},
        "tensor": {},
    }
    entries = list(_entries(subject, result["tensor"]))
    for array, described in entries:
        if budget.is_open:
            described["piece"] = budget.spend(_whole(array) if array.size <= _ALWAYS_WHOLE else _first_slice(array))
    budget.reopen()
    for array, described in sorted(entries, key=lambda entry: entry.array.size):
        if budget.is_open and _ALWAYS_WHOLE < array.size <= budget.left / _LEAST_BYTES_PER_ELEMENT:
            described["piece"] = budget.spend(_whole(array), described.get("piece"))
    return result


def as_text(content: bytes) -> str:
    return base64.b64encode(content).decode()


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
        yield node.name, queries.inspect(subject, node.name, step) | {"inner": []}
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
        by_name[name] = {"steps": steps, "axes": plan.dims._names.of(plan.primal(name)) or [], "values": {}}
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
