"""Running each node of the subject again, on the reference's values.

A value with a counterpart is *pinned* to it, so an error does not travel on. Any other value is computed from the
pinned ones before it. The nodes between one pinned value and the next form a *region*, and answer for it together.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.compare.tolerance import epsilon
from workbench.diagnosis.nonfinite.origins import was_edited
from workbench.graph.dtypes import Array, DType, is_float, rounded
from workbench.graph.loops import Value
from workbench.graph.order import reachable
from workbench.ops.core import registry
from workbench.runtime.engine import Rerun
from workbench.scheduler.state import Firing
from workbench.trace.store import Store, loaded
from workbench.trace.trace import Trace

_STEPWISE = frozenset({"Floor", "Ceil", "Round", "Sign", "Mod", "Hardmax"})
"""A nudge to their operands can make a whole step, which is no rounding noise."""


class Isolation:
    def __init__(self, trace: Trace) -> None:
        self._recording = trace.recording
        self._weights = trace.graph.weights
        self._rerun = Rerun(trace.recording)
        self._store = Store(trace.plan.limits)
        self._changed: dict[Value, Any] = {}  # Where they are not the subject's own. None if one cannot be had.
        self._open: dict[Value, Firing] = {}  # The values that are not pinned.
        self._order: dict[Firing, int] = {}
        self._nudged: dict[tuple[int, DType], dict[Value, Any]] = {}

    def value(self, value: Value) -> Any:
        return loaded(self._changed[value]) if value in self._changed else self._recording.load(value)

    def has_changed(self, value: Value) -> bool:
        """False if it is sure to be the subject's own value."""
        return value in self._changed

    def run(self, firing: Firing) -> None:
        """Computes its values from those before it. Pin the ones that have a counterpart afterwards."""
        self._order[firing] = len(self._order)
        self._open.update((value, firing) for value in firing.writes if value)
        if any(read in self._changed for read in firing.reads):
            results = self._execute(firing, [read and self.value(read) for read in firing.reads])
            self._changed.update(
                (value, self._store.keep(result))
                for value, result in zip(firing.writes, results, strict=True)
                if value and not was_edited(self._recording, value)
            )
            self._store.make_room()

    def pin(self, value: Value, expected: Array, *, equal: bool = False) -> None:
        """`equal` says that the subject's own value is the same."""
        self._open.pop(value, None)
        self._changed.pop(value, None)
        for known in self._nudged.values():  # Or its error would pass for rounding noise in the next node.
            known.pop(value, None)
        if not equal:
            own = self._recording.load(value)
            fitted = narrowed(expected, own.dtype) if expected.shape == own.shape else None
            self._changed[value] = self._store.keep(fitted)

    def region(self, firing: Firing, known: Any = ()) -> list[Firing]:
        """The firings that lead to this one from pinned or `known` values, in order, and then this one."""

        def parents(child: Firing) -> list[Firing]:
            return [self._open[read] for read in child.reads if read and read in self._open and read not in known]

        return sorted(reachable([firing], parents), key=self._order.__getitem__)

    def nudged(self, firing: Firing, value: Value, grain: DType, attempt: int) -> Any:
        """The value again, with every operand in its region moved by one rounding error."""
        known = self._nudged.setdefault((attempt, grain), {})
        for each in self.region(firing, known):
            random = np.random.default_rng([attempt, self._order[each]])
            operands: list[Any] = [read and (known[read] if read in known else self.value(read)) for read in each.reads]
            if not (registry.find(each.node).moves or each.node.op in _STEPWISE):
                # One nudged factor is enough, and weights are large.
                floats = [at for at, operand in enumerate(operands) if is_float(getattr(operand, "dtype", None))]
                for at in [at for at in floats if each.reads[at][0] not in self._weights] or floats:  # type: ignore[index]
                    operands[at] = _nudge(operands[at], epsilon(grain), random)
            results = dict(zip(each.writes, self._execute(each, operands), strict=True))
            for write in filter(None, each.writes):
                if write in self._open:
                    smooth = is_float(getattr(results[write], "dtype", None)) and each.node.op not in _STEPWISE
                    known[write] = results[write] if smooth else self.value(write)
        return results[value]

    def _execute(self, firing: Firing, operands: Sequence[Any]) -> Sequence[Any]:
        complete = all(operand is not None for read, operand in zip(firing.reads, operands, strict=True) if read)
        results = self._rerun(firing, operands).results if complete else None
        return [None] * len(firing.writes) if results is None else results


def narrowed(array: Array, dtype: DType) -> Array | None:
    """The array in another dtype, or None if a value is too large for that. A mask becomes the lowest number."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = rounded(array, dtype)
        if is_float(dtype) and array.dtype.kind != "c" and (np.isfinite(array) & ~np.isfinite(result)).any():
            return None
    return result


def _nudge(array: Array, step: float, random: np.random.Generator) -> Array:
    """Whole numbers are exact, and many are exponents or counts, so they stay."""
    wide = array.astype(np.float64 if array.itemsize > 4 else np.float32)
    signs = random.integers(0, 2, array.shape, np.int8) * 2 - 1
    with np.errstate(all="ignore"):
        return np.asarray(np.where(wide == np.rint(wide), wide, wide + wide * signs * step)).astype(array.dtype)
