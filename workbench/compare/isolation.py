"""Running each step of the subject again, on the reference's values.

A tensor with a counterpart is *pinned* to it, so an error does not travel on. Any other is computed from the pinned
ones before it. The steps between one pinned tensor and the next form a *region*, and answer for it together.
"""

import heapq
import math
import re
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np

from workbench.compare.difference import is_equal, typical
from workbench.compare.tolerance import Gauge, epsilon, grain_of, is_narrow
from workbench.graph.dtypes import Array, DType, is_float, rounded
from workbench.graph.halves import cast
from workbench.graph.iterations import Address
from workbench.graph.order import reachable
from workbench.graph.values import count_nonfinite, loaded
from workbench.ops.core import registry
from workbench.ops.core.definition import Operator
from workbench.runners.runner import Run, Step, at_top
from workbench.trace.store import Store

_ALWAYS_WHOLE = 2.0**23  # In float32.


class Isolation:
    """With `against_one`, its trials of rounding also move a Sigmoid's result, and the like, by that of a 1."""

    def __init__(self, gauge: Gauge, *, against_one: bool = False) -> None:
        self._against_one = against_one
        self.subject, self._store = gauge.subject, Store(gauge.trace.plan.limits)
        self._edited = {at_top(edit.tensor, edit.iteration) for edit in gauge.trace.recording.edits}
        self.pinned: set[Address] = set()
        # Both hold only what is not the subject's own value, and None for what cannot be had.
        self._results: dict[Address, Any] = {}
        self._operands: dict[Address, Any] = {}
        self._nudged: dict[tuple[int, DType], dict[Address, Any]] = {}

    def result(self, address: Address) -> Any:
        """As its step computes it."""
        return loaded(self._results[address]) if address in self._results else self.subject.value(address)

    def operand(self, address: Address) -> Any:
        """As later steps read it."""
        return loaded(self._operands[address]) if address in self._operands else self.subject.value(address)

    def has_changed(self, address: Address) -> bool:
        """False if its result is sure to be the subject's own value."""
        return address in self._results

    def run(self, step: Step) -> None:
        """Computes its results from what is before it. Pin those that have a counterpart afterwards."""
        if any(read in self._operands for read in step.reads):
            for address, result in zip(step.writes, _results(step, self.operand), strict=True):
                if address not in self._edited:
                    self._results[address] = self._operands[address] = self._store.keep(result)
            self._store.make_room()

    def pin(self, address: Address, expected: Any) -> None:
        self.pinned.add(address)
        self._operands.pop(address, None)
        own = self.subject.value(address)
        fitted = narrowed(expected, own.dtype) if expected.shape == own.shape else None
        if fitted is None or not is_equal(fitted, own):
            self._operands[address] = self._store.keep(fitted)

    def trial(self, address: Address, value: Any, within: Sequence[Step] = ()) -> Iterator[tuple[Step, Address, Any]]:
        """What the next steps would give if a tensor had this value: up to the pinned ones, or all those `within`."""
        run, tried = self.subject, {address: value}
        waiting = sorted(seen := {run.order[step] for step in run.readers.get(address, ())})
        while waiting:
            step = run.steps[heapq.heappop(waiting)]
            if within and step not in within:
                continue
            results = _results(step, lambda read: tried[read] if read in tried else self.operand(read))
            for written, result in zip(step.writes, results, strict=True):
                if result is not None:
                    yield step, written, result
                    if (within or written not in self.pinned) and 0 not in facts(step).shape_only:
                        tried[written] = result
                        for later in {run.order[each] for each in run.readers.get(written, ())} - seen:
                            seen.add(later)
                            heapq.heappush(waiting, later)

    def noise(self, address: Address, grain: DType, attempt: int = 0) -> Array | None:
        """How far rounding in its region may have moved each element of a result, or None if that cannot be tried."""
        if (noise := self.moved(address, grain, attempt)) is None:
            return None
        # The median, so that the jump of a few elements at a tie does not excuse the others.
        usual = np.median(noise[live]) if (live := self.result(address) != 0).any() else typical(np.ravel(noise))
        # Sums round once per term, and are kept in float32 even for narrower types.
        return np.asarray((4 if is_narrow(grain) else 32) * np.maximum(noise, usual))

    def moved(self, address: Address, grain: DType, attempt: int) -> Array | None:
        """How far one draw of rounding errors does move each element."""
        actual, nudged = self.result(address), self._nudge_region(address, grain, attempt)
        if getattr(nudged, "shape", None) != actual.shape:
            return None
        with np.errstate(all="ignore"):
            wide = nudged.astype(np.complex128 if actual.dtype.kind == "c" else float)
            return np.asarray(np.nan_to_num(np.abs(wide - actual), posinf=0))

    def _nudge_region(self, address: Address, grain: DType, attempt: int) -> Any:
        """The result again, with every operand in its region moved by one rounding error."""
        run, known = self.subject, self._nudged.setdefault((attempt, grain), {})
        results: dict[Address, Any] = {}
        for step in region(run, address, self.pinned, known):
            random = np.random.default_rng([attempt, run.order[step]])
            operands = {read: known[read] if read in known else self.operand(read) for read in step.reads}
            if not (step.moves or facts(step).stepwise):
                floats = [read for read, value in operands.items() if is_float(getattr(value, "dtype", None))]
                # Weights are large, and one nudged factor is mostly enough. A rounded bias that cancels a sum is not.
                varying = [read for read in floats if read not in run.weights]
                for read in floats if not varying or (attempt and is_narrow(grain)) else varying:
                    operands[read] = _nudge(operands[read], epsilon(grain), random)
            results = dict(zip(step.writes, _results(step, operands.__getitem__), strict=True))
            if self._against_one and facts(step).rounds_against_one and grain_of(own := results[step.writes[0]]):
                results[step.writes[0]] = np.asarray(own + epsilon(grain) * random.normal(size=own.shape), own.dtype)
            for written in (each for each in step.writes if each not in self.pinned):
                is_smooth = is_float(getattr(results[written], "dtype", None)) and not facts(step).stepwise
                known[written] = results[written] if is_smooth else self.operand(written)
        return results.get(address)


def region(run: Run, address: Address, *bounds: Container[Address]) -> list[Step]:
    """The steps that lead to a tensor from the nearest bounds before it, in order."""

    def parents(step: Step) -> list[Step]:
        unbound = (read for read in step.reads if not any(read in each for each in bounds))
        return [run.maker[read] for read in unbound if read in run.maker]

    return sorted(reachable([run.maker[address]] if address in run.maker else [], parents), key=run.order.__getitem__)


def cleared(run: Run, agreeing: Sequence[Address], paired: Container[Address]) -> set[Address]:
    """A tensor that agrees clears what it was computed from, unless it would agree as well if that were wrong."""
    agreed = set(agreeing)

    def operands(address: Address) -> list[Address]:
        if (step := run.maker.get(address)) is None:
            return []
        if address != step.writes[0] and not step.moves and step.writes[0] not in agreed:
            return []  # A further result, such as an attention's cache, needs only some of the operands.
        size, unread = math.prod(run.shape(address) or ()), facts(step).shape_only
        reads = [read for position, read in enumerate(step.reads) if read not in paired and position not in unread]
        if re.search("norm|softmax", step.op, re.IGNORECASE):  # It gives the same for an operand scaled or shifted.
            reads = [read for read in reads if read != step.reads[0]]
        if step.moves or size == 1:  # A slice says nothing of the rest, and one number little of many.
            reads = [read for read in reads if read != step.reads[0] or math.prod(run.shape(read) or ()) <= size]
        if reads and not grain_of(run.value(address)):  # Nor does a comparison say much of the floats behind it.
            return [read for read in reads if not grain_of(run.value(read)) or read in run.stored]
        return reads

    return set(reachable(agreeing, operands))


def facts(step: Step) -> Operator:
    return registry.find(step.node) if step.node else Operator()


def narrowed(array: Array, dtype: DType) -> Array | None:
    """The array in another dtype, or None if a value is too large for that. A mask becomes the lowest number."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        if array.dtype.kind != "c" and not count_nonfinite(result := cast(array, dtype)):
            return result
        result = rounded(array, dtype)
        if is_float(dtype) and array.dtype.kind != "c" and (np.isfinite(array) & ~np.isfinite(result)).any():
            return None
    return result


def _results(step: Step, value: Callable[[Address], Any]) -> Sequence[Any]:
    operands = [*map(value, step.reads)]
    is_complete = all(operand is not None for operand in operands)
    return (step.rerun and is_complete and step.rerun(operands)) or [None] * len(step.writes)


def _nudge(array: Array, step: float, random: np.random.Generator) -> Array:
    """Whole numbers are exact, and many are exponents or counts, so they stay. Huge ones are whole by rounding."""
    wide: Array = array.astype(np.float64 if array.itemsize > 4 else np.float32)
    signs = random.integers(0, 2, array.shape, np.int8) * 2 - 1
    with np.errstate(all="ignore"):
        stays = (wide == np.rint(wide)) & (wide < _ALWAYS_WHOLE)  # Also masks, which are far below 0.
        return np.asarray(np.where(stays, wide, wide + wide * signs * step)).astype(array.dtype)
