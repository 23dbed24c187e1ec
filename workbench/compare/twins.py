"""Finding the reference's tensors that hold the same values as an array, whatever their names and their layout."""

import itertools
import math
from collections.abc import Collection, Iterable
from functools import cache, cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np

from workbench.compare.difference import MASKED, Layout, layouts
from workbench.compare.tolerance import Gauge, grain_of, is_narrow, is_quantised
from workbench.graph.dtypes import Array
from workbench.graph.iterations import Address
from workbench.runners.runner import Run

_SAMPLE = 61
_MOST_CANDIDATES = 64
_NEAR = 4  # Computing steps.


class Twins:
    """Size and norm do not depend on the layout, so they pick the candidates. A sample of elements then ranks those."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge, self._run = gauge, gauge.reference
        self._leeway = 0.35 if is_quantised(gauge.coarsest) else max(3 * gauge.allowed(gauge.coarsest), 1e-3)
        self._norms: dict[int, Array] = {}  # By size.
        self._near = cache(partial(_after, self._run))

    def value(self, address: Address) -> Any:
        return self._gauge.theirs.as_floats(address, self._run.value(address))

    @cached_property
    def _by_size(self) -> dict[int, list[Address]]:
        found: dict[int, list[Address]] = {}
        for address in self._run.tensors:
            if (shape := self._run.shape(address)) is not None:
                found.setdefault(math.prod(shape), []).append(address)
        return found

    def near(self, anchors: Iterable[Address]) -> dict[Address, int]:
        """These tensors, and what the next few steps make of them, each with how many steps that takes."""
        found = itertools.chain.from_iterable(self._near(anchor).items() for anchor in anchors)
        return dict(sorted(found, key=itemgetter(1), reverse=True))

    def best(
        self, ours: Array, anchors: Iterable[Address], taken: Collection[Address], *, in_order: bool
    ) -> list[tuple[Address, Layout]]:
        """The nearest in value, the likeliest first. `in_order` rules out those with their axes in another order.

        Values that could be equal by chance count only near the `anchors`, which are the twins of what ours came from.
        """
        if ours.dtype.kind in "OUS" or not ours.size:
            return []
        same_size, norm = self._by_size.get(ours.size, []), _norm(ours)
        if ours.size not in self._norms:
            self._norms[ours.size] = np.array([_norm(self.value(address)) for address in same_size])
        found = [same_size[at] for at in np.flatnonzero(np.abs(self._norms[ours.size] - norm) <= self._leeway * norm)]
        near = self.near(anchors) if found else {}
        if found and not self.is_telling(ours):
            found = [address for address in found if address in near]
        if not found:
            return []
        if len(found) > _MOST_CANDIDATES:
            found = sorted(found, key=lambda address: (address not in near, address in taken))[:_MOST_CANDIDATES]
        distances = self._distances(ours, found, in_order)
        bound = min(2 * min(distances.values(), default=0) + 1e-7, 2 * self._leeway)

        def unlikeliness(candidate: tuple[Address, Layout]) -> tuple[int, ...]:
            address, layout = candidate
            is_reshaped = self._run.shape(address) != ours.shape
            is_inexact = distances[candidate] > 0  # A step may change little, as adding an epsilon does.
            return (
                bool(layout.axes),
                address not in near,
                is_inexact,
                is_reshaped,
                address in taken,
                near.get(address, 0),
            )

        return sorted((each for each, distance in distances.items() if distance <= bound), key=unlikeliness)

    def is_telling(self, array: Array) -> bool:
        """Whether another tensor would hardly have these values by chance."""
        is_precise = grain_of(array) is not None and not is_narrow(self._gauge.coarsest)
        if array.size == 1:
            return is_precise and bool(array.item().real % 0.125)
        return (is_precise or array.size >= 8) and bool((array != array.flat[0]).any())

    def _distances(self, ours: Array, found: list[Address], in_order: bool) -> dict[tuple[Address, Layout], float]:
        places = np.arange(_SAMPLE) * 7919 % ours.size if ours.size > _SAMPLE else slice(None)
        sample = _plain(ours.flat[places])
        size = _norm(sample) or _norm(ours) * math.sqrt(sample.size / ours.size)
        arrays = {address: self.value(address) for address in found}
        samples = {
            (address, layout): layout.transposed(theirs).flat[places]
            for address, theirs in arrays.items()
            if (grain_of(theirs) is None) == (grain_of(ours) is None)
            for layout in layouts(theirs.shape, ours.shape)[: 1 if in_order else None]
        }
        apart = np.linalg.norm(_plain(np.array([*samples.values()])) - sample, axis=1) if samples else np.zeros(0)
        return dict(zip(samples, (apart / (size or 1)).tolist(), strict=True))


def _after(run: Run, anchor: Address) -> dict[Address, int]:
    depths, found = {anchor: 0}, [anchor]
    for address in found:
        for step in run.readers.get(address, ())[:_MOST_CANDIDATES]:
            if (depth := depths[address] + (not step.moves)) <= _NEAR and len(found) < _MOST_CANDIDATES:
                fresh = [written for written in step.writes if written not in depths]
                depths |= dict.fromkeys(fresh, depth)
                found += fresh
    return depths


def _plain(array: Array) -> Array:
    """With one small number for all masks, NaN and Inf, which runtimes write differently."""
    with np.errstate(all="ignore"):
        wide = np.abs(array) if array.dtype.kind == "c" else array.astype(np.float64)
        return np.where(np.isfinite(wide) & (wide > MASKED), wide, -1.0)


def _norm(array: Any) -> float:
    if not isinstance(array, np.ndarray) or array.dtype.kind in "OUS":
        return math.nan
    if array.dtype == np.float32 and 1e-12 < (norm := math.sqrt(np.vdot(flat := array.ravel("K"), flat))) < -MASKED:
        return norm
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(_plain(array).ravel()))
