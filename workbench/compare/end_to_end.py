"""Holding each output to the tolerance from end to end, and finding out why one is off though no row differs."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workbench.compare import tolerance as rules
from workbench.compare.alignment import Alignment
from workbench.compare.comparison import Row
from workbench.compare.difference import as_tensor, measure, why_not_comparable
from workbench.compare.isolation import Isolation, facts, region
from workbench.compare.measuring import ATTEMPTS, ROUNDING, Measurement, is_rounding
from workbench.diagnosis.nonfinite.elements import first_index
from workbench.errors import WorkbenchError
from workbench.graph.dtypes import FLOAT32, Array, DType, is_float
from workbench.graph.iterations import Address
from workbench.graph.order import reachable
from workbench.ops.core.ort import Refused
from workbench.runners.runner import Step, at_top
from workbench.text import quoted

_DRIFT = 100  # How many times its tolerance an output may be off, if rounding is shown to account for that.
_AMPLIFIED = 30  # The growth of an error in one step that singles the step out.
_NOTICEABLE = 0.1  # The share of the tolerance from which a row's error is looked into, once an output is off.
_NO_ROUNDING = 1000  # An error this many times what rounding was seen to do has another cause.
_FEW = 10


class Charge(NamedTuple):
    """A row that is within tolerance and yet to blame, with the reason. Or else `steps`, or a mere `problem`."""

    address: Address | None = None
    note: str = ""
    elements: Array | None = None  # Those that show it.
    gist: str = ""  # The verdict in a few words, where "the culprit" would mislead.
    steps: Sequence[Step] = ()
    problem: str = ""

    def applied_to(self, measured: Measurement) -> Measurement:
        if self.address is None:
            return measured
        row = measured.by_address[self.address]
        error = row.isolated
        if self.elements is not None:
            (ours, theirs), index = measured.arrays[row](), first_index(self.elements)
            error = replace(error or row.accumulated, index=index, value=ours.item(index), expected=theirs.item(index))
        return measured.with_row(row, replace(row, status="differs", isolated=error, note=self.note))


class EndToEnd:
    def __init__(self, alignment: Alignment, measured: Measurement, is_probe: bool) -> None:
        self._drift = math.inf if is_probe else _DRIFT
        self._alignment, self._measured, self._rows = alignment, measured, measured.by_address
        self._gauge = alignment.gauge
        self._subject, self._reference = alignment.gauge.subject, alignment.gauge.reference
        self.notes: list[str] = []

    def charge(self) -> Charge | None:
        """For the first output that is off."""
        gauge, measured = self._gauge, self._measured
        for address in self._subject.outputs.values():
            if address in self._rows and address not in measured.drawn and address not in measured.left_open:
                pair = self._alignment.pairs[address]
                on_the_way = [pair.grain, gauge.ours.since(address), gauge.theirs.since(pair.address)]
                grain = None if pair.grain is None else rules.coarsest(on_the_way)
                flaw = gauge.flaw(address, *self._arrays(address), grain)
                if flaw and not self._is_excused(address, grain):
                    return self.hidden_overflow(address) or self._underflow() or self._cause(address, flaw, grain)
                if drowned := self._drowned(address, grain):
                    return drowned
        return None

    def _drowned(self, output: Address, grain: DType | None) -> Charge | None:
        """For a channel that is plainly wrong, but too small beside the others for the tolerance to show that."""
        alignment, rows = self._alignment, self._rows
        whole = Isolation(self._gauge, against_one=True)
        if not (rows[output].accumulated.relative and (shown := self._wrong_channel(whole, output, grain))):
            return None
        before = (at for step in region(self._subject, output) for at in step.writes if at in rows)
        computed = (at for at in before if rows[at].isolated and not rows[at].note)
        charges = (self._wrong_channel(alignment.isolation, at, alignment.pairs[at].grain) for at in computed)
        return next(filter(None, charges), Charge(problem=f"In {quoted(output.name)}, {shown.note}."))

    def _wrong_channel(self, isolation: Isolation, address: Address, grain: DType | None) -> Charge | None:
        """It answers to its own rounding alone. If that of larger channels reaches it, the trials show as much."""
        ours, theirs = as_tensor(isolation.result(address)), self._arrays(address)[1]
        if grain is None or rules.is_narrow(grain) or not is_float(theirs.dtype) or np.shape(ours) != theirs.shape:
            return None
        ours = self._gauge.unpadded(ours, theirs, address in self._subject.outputs.values())
        allowed, noise = _DRIFT * self._gauge.allowed(grain), np.zeros(())
        for attempt in range(ATTEMPTS):
            is_off = rules.wrong_channel(ours, theirs, allowed, noise)
            if not is_off or (moved := isolation.moved(address, grain, attempt)) is None:
                return None
            noise = np.maximum(noise, _NO_ROUNDING * moved)
        if (found := rules.wrong_channel(ours, theirs, allowed, noise)) is None:
            return None
        axis, elements = found
        note = f"index {first_index(elements)[axis]} of axis {axis} is far off for its own small size"
        return Charge(address, note, elements)

    def _arrays(self, address: Address) -> tuple[Array, Array]:
        return self._measured.arrays[self._rows[address]]()

    def _is_excused(self, address: Address, grain: DType | None) -> bool:
        """Whether rounding is shown to account for an output, and has done no great harm."""
        row, subject, (ours, theirs) = self._rows[address], self._subject, self._arrays(address)
        computed = (at for at in subject.maker[address].reads if at in subject.maker and at not in subject.stored)
        is_from_its_own_step = all(read in self._rows and _is_within(self._rows[read]) for read in computed)
        if row.note == ROUNDING and ours.dtype == theirs.dtype and is_from_its_own_step:
            return True
        is_small = self._gauge.tolerance is None and row.accumulated.relative <= self._drift * row.tolerance
        if is_small and not rules.is_narrow(grain) and not self._small_fault and self._is_all_rounding(address, grain):
            self.notes.append(
                f"{quoted(row.tensor)} is past the tolerance, but within what this model makes of rounding."
            )
            return True
        return False

    def _is_all_rounding(self, address: Address, grain: DType | None) -> bool:
        """Whether a rounding error at every node, from the inputs on, moves the output as far."""
        theirs, flaw = self._arrays(address)[1], self._gauge.flaw
        return is_rounding(
            Isolation(self._gauge), address, theirs, grain, lambda left: not flaw(address, left, theirs, grain)
        )

    def _cause(self, output: Address, flaw: str, grain: DType | None) -> Charge:
        gauge, reference, subject, name = self._gauge, self._reference, self._subject, quoted(output.name)
        before = {at for step in region(subject, output) for at in step.writes}
        rows = {at: row for at, row in self._rows.items() if at in before and row.status != "overwritten"}
        looked_at = gauge.comparable(output, subject.value(output), self._alignment.pairs[output])
        agrees_if_looked_at = reference.delivered and not gauge.flaw(output, *looked_at, grain)
        if agrees_if_looked_at and not self._is_all_rounding(output, grain):
            note = "they agree only while every tensor is asked for, which keeps nodes from being fused"
            steps = self.where_the_plain_run_fails()
            return Charge(output, note, gist=f"{reference.title}'s optimisations go wrong" * bool(steps), steps=steps)
        alike = (at for at in rows if math.prod(subject.shape(at) or ()) == math.prod(subject.shape(output) or ()))
        for address in alike if flaw != rules.OUT_OF_TOLERANCE else ():
            alone, expected = self._alignment.isolated(address)
            if not why_not_comparable(alone, expected) and (own := gauge.flaw(address, alone, expected, grain)):
                return Charge(address, own)
        if self._small_fault in rows:
            return Charge(self._small_fault, f"that is within tolerance, but is no rounding, and it grows in {name}")
        if (amplifier := self._amplifier(rows)) and self._jumps(amplifier):
            note = "rounding puts an operand on the other side of a threshold, so neither side need be wrong"
            return Charge(amplifier, note, gist="a rounding error flips a decision")
        if amplifier:
            note = "it magnifies the rounding of its operands, so neither side need be wrong"
            return Charge(amplifier, note, gist="the model amplifies rounding")
        return Charge(
            problem=f"No node adds an error that is out of tolerance, but their errors add up in {name}: {flaw}. "
            "Follow the accumulated error in .rows to see where it grows."
        )

    @cached_property
    def _small_fault(self) -> Address | None:
        """The first of a few rows whose error is within tolerance, and yet more than their own rounding."""
        plain = ((at, row) for at, row in self._rows.items() if row.tolerance and not row.note)
        shares = {at: row.isolated.relative / row.tolerance for at, row in plain if row.isolated}

        def is_fault(address: Address) -> bool:
            grain, expected = self._alignment.pairs[address].grain, self._alignment.isolated(address)[1]
            bound, isolation = _NOTICEABLE * self._rows[address].tolerance, self._alignment.isolation
            if shares[address] <= _NOTICEABLE or rules.is_narrow(grain):
                return False
            return not is_rounding(
                isolation, address, expected, grain, lambda left: measure(left, expected).relative <= bound
            )

        faults = set(filter(is_fault, sorted(shares, key=shares.__getitem__)[-_FEW:]))
        return next((at for at in shares if at in faults), None) if len(faults) < _FEW else None

    def _amplifier(self, rows: Mapping[Address, Row]) -> Address | None:
        """The row whose accumulated error is the most times that of its operands."""

        def growth(address: Address) -> float:
            operands = (read for step in region(self._subject, address, rows) for read in step.reads if read in rows)
            grain = self._alignment.pairs[address].grain or FLOAT32
            floor = 0.01 if rules.is_quantised(grain) else rules.epsilon(grain)
            before = max([floor, *(rows[at].accumulated.relative for at in operands)])
            return min(rows[address].accumulated.relative, 1e6) / before

        off = (at for at, row in rows.items() if not _is_within(row) and at not in self._subject.stored)
        most = max(off, key=growth, default=None)
        return most if most and growth(most) >= _AMPLIFIED else None

    @np.errstate(all="ignore")
    def _jumps(self, address: Address) -> bool:
        """Whether its result stands still when the operands move on by as much again."""
        step, isolation = self._subject.maker[address], self._alignment.isolation
        sides = [(self._subject.value(read), isolation.operand(read)) for read in step.reads]
        if facts(step).stepwise or not rules.grain_of(self._subject.value(address)):
            return True
        if step.rerun is None or any(theirs is None for _, theirs in sides):
            return False
        results = step.rerun([np.asarray(2 * b - a, a.dtype) if rules.grain_of(a) else b for a, b in sides])
        return results is not None and np.array_equal(results[step.writes.index(address)], isolation.result(address))

    def where_the_plain_run_fails(self) -> list[Step]:
        """The fewest nodes in a row on which the reference's plain session fails, or gives other values."""
        subject, reference, graph = self._subject, self._reference, self._gauge.trace.graph
        if (retry := reference.retry) is None:
            return []
        own = [step for step in subject.steps if step.node and graph.by_name.get(step.node.name) is step.node]
        steps = [*{step.node: step for step in subject.varying(own)}.values()]

        def parents(step: Step, among: Any) -> list[Step]:
            return [subject.maker[read] for read in step.reads if read in subject.maker and read in among]

        def goes_wrong(start: int, end: int) -> bool:
            part = reachable(steps[start:end], lambda step: parents(step, subject.stored))  # Fusions need constants.
            try:
                results = retry([step.node for step in part if step in own and step.node])
            except (Refused, WorkbenchError):
                return bool(reference.failure)
            return not reference.failure and any(self._is_off(at_top(name), each) for name, each in results.items())

        if not (steps and goes_wrong(0, len(steps))):
            return []
        end = bisect_left(range(len(steps)), True, 1, key=lambda end: goes_wrong(0, end))
        start = bisect_left(range(end), True, 1, key=lambda start: not goes_wrong(start, end)) - 1
        written = {at for step in steps[start:end] for at in step.writes}
        return sorted(reachable([steps[end - 1]], lambda step: parents(step, written)), key=subject.order.__getitem__)

    def _is_off(self, address: Address, theirs: Any) -> bool:
        ours = self._subject.value(address)
        grain = self._gauge.ours.since(address) if rules.grain_of(ours) else None
        return not why_not_comparable(ours, theirs) and bool(self._gauge.flaw(address, ours, theirs, grain))

    # Values that leave the range of their type. The node at fault is within tolerance, and a later one shows the harm.

    def hidden_overflow(self, shown: Address | None) -> Charge | None:
        """onnxruntime hands out a float16 Inf, and computes on from the float32 number behind it."""
        if shown is None or not (is_float((theirs := self._arrays(shown)[1]).dtype) and np.isfinite(theirs).all()):
            return None
        steps = region(self._subject, shown, self._rows if self._rows[shown].status == "differs" else ())
        before = {read for step in steps for read in step.reads if read in self._rows}
        for address in (at_top(each.tensor or "") for each in self._gauge.trace.findings if each.kind == "nonfinite"):
            ours = self._subject.value(address) if address in before else np.zeros(0)
            if ours.dtype == np.float16 and np.isinf(ours).any() and self._rows[address].status != "differs":
                note = "it overflows float16, and the reference goes on rightly, as if it had kept a wider value"
                return Charge(address, note, np.isinf(ours))
        return None

    def _underflow(self) -> Charge | None:
        """The earliest of the values that became 0 on the way into the node that made a NaN or Inf."""
        errors = (each for each in self._gauge.trace.findings if each.kind == "nonfinite" and each.severity == "error")
        origin = next((at_top(each.tensor or "") for each in errors if each.phase == "forward"), None)

        def flushed(address: Address) -> Array:
            ours, theirs = self._arrays(address)
            return np.asarray(is_float(ours.dtype) and ours.shape == theirs.shape and (ours == 0) & (theirs != 0))

        def operands(address: Address) -> list[Address]:
            reads = self._subject.maker[address].reads if address in self._subject.maker else ()
            return [read for read in reads if read in self._rows and flushed(read).any()]

        way = set(reachable(operands(origin), operands)) if origin else set()
        address = next((address for address in self._rows if address in way), None)
        return address and Charge(
            address, "it underflows to 0, of which a later node makes NaN or Inf", flushed(address)
        )


def _is_within(row: Row) -> bool:
    return row.accumulated.relative <= row.tolerance
