"""Giving every tensor of one run its row, or its reason for having none."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.autodiff.operators import SEED
from workbench.compare import tolerance as rules
from workbench.compare.difference import EQUAL, Difference, measure, why_not_comparable
from workbench.compare.excuses import (
    draws_random_numbers,
    overwriter,
    shares_its_gradient,
    within_rounding,
)
from workbench.compare.isolation import Isolation
from workbench.compare.range_faults import hidden_overflow, underflow
from workbench.compare.reference import Counterpart, Reference
from workbench.compare.rows import Row, RowKind, Skipped, Status
from workbench.graph.dtypes import Array
from workbench.graph.loops import Value
from workbench.graph.node import EMPTY, GRADIENT_DOMAIN, Node
from workbench.graph.order import needed_for
from workbench.scheduler.state import Firing
from workbench.text import quoted
from workbench.trace.trace import Trace

_SENSITIVE = "its operands' rounding accounts for the error"
_DRIFT = 100  # How many times its tolerance an output may be off, from the rounding of all the nodes before it.


class Judge:
    """rows, skipped and problems are filled on construction. `weights` are the reference's, if it has trained them."""

    def __init__(
        self,
        trace: Trace,
        reference: Reference,
        tolerance: float | None,
        iteration: int = 0,
        weights: Mapping[str, Array] = EMPTY,
        loss: str | None = None,
    ) -> None:
        self.trace, self.reference, self.isolation = trace, reference, Isolation(trace)
        self.rows: list[Row] = []
        self.skipped: list[Skipped] = []
        self.problems: list[str] = []
        self._tolerance, self._iteration, self._loss = tolerance, iteration, loss
        self._load, self._plan = trace.recording.load, trace.plan
        inputs = ((name, 0) for name in trace.graph.inputs)
        exact = reference.counterparts.keys() - reference.scales.keys()
        self._grains = rules.grains(trace, {*inputs, *exact, *reference.shared_weights})
        self._firings: dict[Row, Firing] = {}
        self._random: set[Value] = set()  # Computed from random numbers that the reference does not give.
        self._overwritten: dict[Value | None, Node | None] = {}
        self.drew = self._differs = False  # Whether the two sides drew different random numbers.
        for name, array in weights.items():
            self.isolation.pin((name, 0), array)
        for name in trace.inputs:
            self._judge_input((name, 0))
        for firing in rules.firings(trace):
            self.isolation.run(firing)
            is_random = draws_random_numbers(trace.recording, firing) or not self._random.isdisjoint(firing.reads)
            for value in filter(None, firing.writes):
                self._judge(firing, value, is_random)
        self.skipped += [*self._never_computed(), *(replace(each, iteration=iteration) for each in reference.unused)]
        if not (iteration or self.drew or self._differs):
            self._check_drift()
        if hidden := hidden_overflow(trace, self.rows):
            self._blame(*hidden)

    def region(self, row: Row) -> list[Firing]:
        """The firings that answer for a row together."""
        return self.isolation.region(self._firings[row]) if row in self._firings else []

    def _judge_input(self, value: Value) -> None:
        counterpart, actual = self.reference.counterparts.get(value), self._load(value)
        if counterpart is None or why_not_comparable(actual, counterpart.load()):
            return
        row = self._row(None, value, counterpart)
        if row.status != "overwritten":
            self.isolation.pin(value, counterpart.load(), equal=row.accumulated is EQUAL)
        if row.status == "differs":
            self.rows.append(replace(row, note="the two sides were not given the same inputs"))

    def _judge(self, firing: Firing, value: Value, is_random: bool) -> None:
        reference, node = self.reference, firing.node
        counterpart, row = reference.counterparts.get(value), None
        if counterpart is None:
            reason = reference.reasons.get(node.name, reference.absent)
        elif not (reason := why_not_comparable(reference.as_compared(value, self._load(value)), counterpart.load())):
            row = self._row(firing, value, counterpart, is_random)
            reason = reference.unchecked.get(node.name, "")
            if row.status == "differs" and is_random:
                reason, self.drew = "it depends on random numbers", True
        if row is not None and not reason:
            self.rows.append(row)
            self._firings[row] = firing
            reason = row.note if row.status == "overwritten" else ""
        if counterpart and row and row.status != "overwritten":
            scale, expected = reference.scales.get(value), counterpart.load()
            self.isolation.pin(
                value, scale.as_integers(expected) if scale else expected, equal=row.accumulated is EQUAL
            )
        elif is_random:
            self._random.add(value)
        if reason and self._is_listed(value):
            self.skipped.append(Skipped(**self._place(node, value), reason=reason))

    def _row(self, firing: Firing | None, value: Value, counterpart: Counterpart, is_random: bool = False) -> Row:
        load, as_compared = self._load, self.reference.as_compared
        actual, expected = as_compared(value, load(value)), counterpart.load()
        grain = rules.coarsest([self._grains.get(value), counterpart.grain, *map(rules.grain_of, (actual, expected))])
        grain = None if rules.grain_of(actual) is None else grain
        tolerance = rules.relative_tolerance(grain) if self._tolerance is None or grain is None else self._tolerance
        accumulated = measure(actual, expected, narrowed=rules.is_narrow(grain))
        isolated: Difference | None = accumulated
        if self.isolation.has_changed(value):
            alone = as_compared(value, self.isolation.value(value))
            isolated = None if alone is None else measure(alone, expected, narrowed=rules.is_narrow(grain))
        status: Status = "agrees" if rules.within(accumulated, grain, tolerance) else "inherited"
        note = ""
        if isolated is None:
            note = "it cannot be run on the reference's operands"
            if status == "inherited" and not self._differs:
                status = "differs"
        elif not rules.within(isolated, grain, tolerance):
            if self.reference.in_place and (later := self._overwriter(value, tolerance)):
                status, note = "overwritten", f"it was overwritten in place by {later.title}"
            elif (
                firing and not is_random and within_rounding(self.isolation, firing, value, expected, grain, tolerance)
            ):
                status, note = "agrees" if isolated is accumulated else status, _SENSITIVE
            else:
                status = "differs"
        self._differs |= status == "differs" and not (firing and firing.node.name in self.reference.unchecked)
        return Row(
            **self._place(firing and firing.node, value),
            status=status,
            accumulated=accumulated,
            isolated=isolated,
            tolerance=tolerance,
            counterpart=counterpart.name,
            matched_by=counterpart.matched_by,
            note=note,
            _arrays=lambda: (as_compared(value, load(value)), counterpart.load()),
        )

    def _overwriter(self, value: Value, tolerance: float) -> Node | None:
        later = overwriter(self.trace, self.reference, value, tolerance)
        if later is None and (backward := self._plan.backward):
            later = self._overwritten.get(backward.primals.get(value[0]))
            return later if later and shares_its_gradient(self.trace, self.reference, value, later) else None
        self._overwritten[value] = later
        return later

    def _place(self, node: Node | None, value: Value) -> dict[str, Any]:
        plan, (tensor, turn) = self._plan, value
        kind: RowKind = "input" if node is None else "loss" if tensor == self._loss else "output"
        if node and plan.backward and tensor in plan.backward.primals:
            tensor, turn = plan.backward.primals[tensor]
            kind = "weight gradient" if tensor in plan.graph.weights else "input gradient"
            if node.op == "Sum" and node.domain != GRADIENT_DOMAIN:  # The readers made its parts.
                parts = [plan.full_graph.writer[name] for name in node.inputs]
                node = next((part for part in parts if not part.is_own(SEED)), node)
        name = node and (node.origin if "gradient" in kind else node.name)
        return {"node": name, "tensor": tensor, "kind": kind, "iteration": self._iteration, "turn": turn}

    def _is_listed(self, value: Value) -> bool:
        """The parts of a gradient are ours alone, so no reference is expected to have them."""
        backward = self._plan.backward
        return not (backward and (primal := backward.primals.get(value[0]))) or backward.gradients[primal] == value[0]

    def _never_computed(self) -> Iterator[Skipped]:
        for name, node in self._plan.full_graph.writer.items():
            if not self.trace.iterations(name) and self._is_listed((name, 0)):
                yield Skipped(**self._place(node, (name, 0)), reason="the subject never computed it")

    def _check_drift(self) -> None:
        """Errors that are each within tolerance can add up to an output that is plainly wrong."""
        others = (each.grain for each in self.reference.counterparts.values())
        is_coarse = rules.is_narrow(rules.coarsest([*rules.grains(self.trace, ()).values(), *others]))
        outputs = set(self.trace.graph.output_tensors)
        for row in self.rows:
            if row.kind in ("output", "loss") and row.tensor in outputs and _drifts(row, is_coarse):
                self._blame_drift(row)
                return

    def _blame_drift(self, output: Row) -> None:
        if flushed := underflow(self.trace, self.rows):
            self._blame(*flushed)
            return
        before = {node.name for node in needed_for(self.trace.graph, [output.tensor])}
        sensitive = [row for row in self.rows if row.note == _SENSITIVE and row.node in before]
        if not sensitive:
            self.problems.append(
                f"No node adds an error that is out of tolerance, but their errors add up in {quoted(output.tensor)}. "
                "Follow the accumulated error in .rows to see where it grows."
            )
            return
        row = min(sensitive, key=lambda row: row.isolated.sqnr if row.isolated else np.inf)
        blamed = replace(
            row, status="differs", note="it magnifies the rounding of its operands, and the output shows it"
        )
        self._blame(row, blamed)

    def _blame(self, row: Row, blamed: Row) -> None:
        self.rows[self.rows.index(row)] = blamed
        self._firings[blamed] = self._firings[row]


def _drifts(row: Row, is_coarse: bool) -> bool:
    error = row.accumulated
    if row.status == "overwritten" or error.relative <= row.tolerance:
        return False
    if not row.tolerance:
        return True
    ours, theirs = row._arrays()
    if is_coarse or rules.is_narrow(rules.grain_of(theirs)):
        return error.sqnr < rules.LEAST_SQNR
    is_noise_on_both_sides = row.note == _SENSITIVE and ours.dtype == theirs.dtype
    return error.relative > _DRIFT * row.tolerance and not is_noise_on_both_sides
