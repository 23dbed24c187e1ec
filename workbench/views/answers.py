"""The answers that a kernel would give, worked out ahead for a page that has none. See the viewer's offline.ts."""

import json
from collections import deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from workbench.graph.dtypes import Array
from workbench.scheduler.orders import POLICIES
from workbench.views import looks, queries, statistics
from workbench.views.numbering import Json
from workbench.views.numbers import numbers
from workbench.views.playback import branch_taken
from workbench.views.scene import Scene, as_text, packed
from workbench.views.subjects.compared import ComparisonSubject
from workbench.views.subjects.inner import Link, branches, subject_inside
from workbench.views.subjects.placement import PlacementSubject
from workbench.views.subjects.subject import Subject
from workbench.views.timetable import live_bytes, schedule

_SMALL = 1024  # Elements.
_SHARE_OF_ONE_URGENT = 1 / 4
_MOST_BLAMED = 3
_MOST_ITERATIONS = 200
_MOST_UNFINISHED_EXPLAINED = 200  # Each explanation walks up a chain of waiting nodes.
_MOST_MISFITS = 20
_FIRST_RUNS = 20  # Of each firing's runs of a body; and the last one.
_MOST_BODIES, _MOST_NODES_INSIDE = 400, 10_000
_MOST_STEPS_PLANNED, _MOST_STEPS_REORDERED = 2000, 500
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class _Entry(NamedTuple):
    """`is_urgent`: a finding is about it, or it is an output."""

    array: Array
    described: Json
    is_urgent: bool


def answers(subject: Subject, value_bytes: float) -> tuple[Json, list[str]]:
    """For the outermost run, and under "bodies" for the runs inside it, whose values may take a quarter.

    The values come apart, as pieces of JSON which the answers refer to by number. Packing them would gain little.
    """
    pieces: list[str] = []
    share = _Budget(value_bytes / 4, pieces)
    bodies = {
        json.dumps(scope): as_text(
            packed(_answers(inner, share) | {"scene": as_text(Scene(inner, whole=True).content)})
        )
        for scope, inner in _bodies(subject)
    }
    result = _answers(subject, _Budget(value_bytes * 3 / 4 + share.left, pieces))
    workers = subject.recording.order.workers
    for policy in POLICIES if result["live"] and subject.last <= _MOST_STEPS_REORDERED else ():
        result["live"][f"{policy} {workers}"] = live_bytes(subject, policy, workers)
    return result | {"bodies": bodies}, pieces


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
    """Every tensor has its statistics. The values are kept as far as they fit."""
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
    blamed = [finding.element for _, finding in subject.findings() if finding.element is not None]
    _keep_values(list(_entries(subject, result["tensor"])), blamed[:_MOST_BLAMED], budget)
    return result


def _keep_values(entries: list[_Entry], blamed: list[tuple[int, ...]], budget: "_Budget") -> None:
    """The urgent and the small come first, then a few looks at each of the others, and then, smallest first, all."""
    first = sorted(entries, key=lambda entry: (not entry.is_urgent, not entry.is_urgent and entry.array.size > _SMALL))
    for array, described, is_urgent in first:
        fits = array.size <= _SMALL or (is_urgent and _whole_bytes(array) <= budget.left * _SHARE_OF_ONE_URGENT)
        if budget.is_open:
            described["piece"] = budget.spend(_whole(array) if fits else _looks(array, described, blamed * is_urgent))
            described["isWhole"] = fits
    budget.reopen()
    for array, described, _ in sorted(entries, key=lambda entry: entry.array.size):
        if budget.is_open and not described.get("isWhole") and _whole_bytes(array) <= budget.left:
            described["piece"] = budget.spend(_whole(array), described.get("piece"))


class _Budget:
    """It closes after a few pieces that did not fit, since making one takes time."""

    def __init__(self, size: float, pieces: list[str]) -> None:
        self.left = size
        self.pieces = pieces
        self._misfits = 0
        self._small: dict[str, int] = {}  # A model has the same few sizes and axes many times over.

    @property
    def is_open(self) -> bool:
        return self._misfits < _MOST_MISFITS

    def reopen(self) -> None:
        self._misfits = 0

    def spend(self, content: Json, instead_of: int | None = None) -> int | None:
        """Gives the number of the piece."""
        text = _encode(content)
        if text in self._small:
            return self._small[text]
        if (cost := len(text) - (0 if instead_of is None else len(self.pieces[instead_of]))) > self.left:
            self._misfits += 1
            return instead_of
        self.left -= cost
        if instead_of is not None:
            self.pieces[instead_of] = text
            return instead_of
        if "whole" in content and len(text) <= _SMALL:
            self._small[text] = len(self.pieces)
        self.pieces.append(text)
        return len(self.pieces) - 1


def _inspections(subject: Subject) -> Iterator[tuple[str, Json]]:
    recording, outputs, unfinished = subject.recording, set(subject.plan.graph.output_tensors), 0
    for node in subject.plan.full_graph.nodes:
        unfinished += (waits := not any(map(recording.written_at, node.outputs)))
        step = -1 if waits and unfinished > _MOST_UNFINISHED_EXPLAINED else subject.last
        yield node.name, queries.inspect(subject, node.name, step)
    for name in subject.numbers.tensors:
        if name not in subject.numbers.nodes and (name not in subject.plan.full_graph.writer or name in outputs):
            yield name, queries.inspect(subject, name, subject.last)


def _differences(subject: ComparisonSubject, budget: _Budget) -> Json:
    """They are what a comparison is sent for, so they come first and may take half."""
    rows = subject.comparison.rows
    share = _Budget(budget.left / 2, budget.pieces)
    order = sorted(range(len(rows)), key=lambda row: (rows[row].status != "differs", -rows[row].accumulated.relative))
    pieces = {str(row): share.spend(subject.difference(row, None)) for row in order if share.is_open}
    budget.left = budget.left / 2 + share.left
    return pieces


def _entries(subject: Subject, by_name: Json) -> Iterator[_Entry]:
    """The tensors of findings come first, then the outputs, and the weights last. Fills `by_name` as it goes."""
    plan, recording, last = subject.plan, subject.recording, subject.trace(subject.last).step
    findings = [finding for _, finding in subject.findings()]
    blamed = filter(None, (plan.graph.by_name.get(finding.node or "") for finding in findings))
    gradients = {name: value for value, name in plan.backward.gradients.items()} if plan.backward else {}
    around = [name for node in blamed for name in (*node.outputs, *node.reads) if name]
    named = {finding.tensor for finding in findings} | {*around} if findings else set()
    of_gradients = [name for name, (primal, _) in gradients.items() if primal in named]
    urgent = dict.fromkeys((*around, *of_gradients, *plan.graph.output_tensors))
    in_order = sorted(subject.numbers.tensors, key=lambda name: plan.primal(name) in plan.graph.weights)
    known: dict[Hashable, Json] = {}
    for name in dict.fromkeys((*urgent, *in_order)):
        steps = [step for step in recording.written_at(name) if step <= last]
        kept = (at for at in range(len(steps)) if at < _MOST_ITERATIONS or at == len(steps) - 1)
        by_name[name] = {"steps": steps, "axes": plan.dims.names.of(plan.primal(name)) or [], "values": {}}
        if name in gradients:
            by_name[name]["of"] = gradients[name]
        if name in plan.streams:
            by_name[name]["isStream"] = True
        for iteration in kept:
            if isinstance(array := recording.load((name, iteration)), np.ndarray):
                described = by_name[name]["values"][iteration] = {"shape": array.shape}
                if array.size and statistics.is_numeric(array):
                    described["statistics"] = _statistics(array, known)
                if array.size:
                    yield _Entry(array, described, name in urgent)


def _statistics(array: Array, known: dict[Hashable, Json]) -> Json:
    if array.size > _SMALL:
        return statistics.statistics(array)
    key = array.dtype, array.shape, array.tobytes()
    return known.get(key) or known.setdefault(key, statistics.statistics(array))


def _looks(array: Array, described: Json, blamed: list[tuple[int, ...]]) -> Json:
    """From where it opens, with pictures; and from the blamed elements, the extremes, and the last row's start."""
    facts = described.get("statistics", {})
    is_finite = not (facts.get("nans") or facts.get("infinities"))
    # As a broadcast operand, it has the end of the index.
    places = [looks.element(array, at[-array.ndim :]) for at in blamed if len(at) >= array.ndim]
    opening = [0] * array.ndim if is_finite else looks.element(array, None)
    last_row = [*opening[:-2], array.shape[-2] - 1, 0] if array.ndim > 1 else opening
    others = dict.fromkeys(map(tuple, filter(None, [facts.get("largest"), facts.get("smallest"), last_row])))
    pictured = [looks.look_at(array, at) for at in dict.fromkeys(map(tuple, [opening, *places]))]
    return {"looks": pictured + [looks.look_at(array, at, pictures=False) for at in others]}


def _whole(array: Array) -> Json:
    image = looks.image(array, [0] * array.ndim) if statistics.is_numeric(array) else None
    return {"whole": looks.cells(array), "image": image}


def _whole_bytes(array: Array) -> float:
    return array.nbytes * 4 / 3
