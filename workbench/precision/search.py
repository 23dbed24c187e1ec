"""Finds few layers whose keeping reaches a target. Every choice rests on a measured score.

Two orders are tried, since each is blind to something. Adding the layer that gains most sees how errors cancel, but
not a fault that takes two layers to mend, such as an overflow. Each layer's harm when it alone is low shows those.
"""

import bisect
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from workbench.precision.scoring import WORST, Score

Layer = TypeVar("Layer", bound=Hashable)
Measured = TypeVar("Measured", contravariant=True)
Item = TypeVar("Item")

# The greedy pass measures every layer after each pick if that takes no more trials than this. Else the most promising.
_TRIALS_PER_LAYER, _LEAST_TRIALS, _LEAST_PER_PICK = 5, 400, 4
_MOST_SECOND_LOOKS = 3
_NOTHING_LEFT = 1.0  # In dB. An output of zeros has 0.
_POINTS_PAST_THE_TARGET = 8
_MOST_POINTS_BEFORE_IT = 32


class Measure(Protocol[Measured]):
    def __call__(self, kept: Collection[Measured], *, remember: bool = False) -> Score: ...


class Search(Generic[Layer]):
    """`measure` is quick and close; `judge` is slow and final. `best` is usable whenever `run` is interrupted."""

    def __init__(
        self,
        layers: Sequence[Layer],
        target: float,
        measure: Measure[Layer],
        judge: Callable[[Collection[Layer]], Score],
        progress: Callable[[str, int, int], object],
    ) -> None:
        self.layers, self._target, self._measure, self._judge, self._progress = layers, target, measure, judge, progress
        self.best: list[Layer] = []
        self.gains: dict[Layer, Score] = {}
        self.alone: dict[Layer, Score] = {}  # The score when this layer is the only low one.
        self.curve: list[tuple[list[Layer], Score]] = []
        self._scores: dict[frozenset[Layer], Score] = {}

    def run(self) -> None:
        start = self._start_from([])
        for layer in self._each("Restoring each layer", self.layers):
            self.gains[layer] = _gain(self._score([layer]), start)
            if not self._reaches([]):
                self._offer([layer])
        order = self.ranking
        if self._judge([]).value >= self._target:
            self.best = []
        else:
            order = self._choose(order)
        if start.value == -math.inf or start.sqnr < _NOTHING_LEFT:
            self._gains_beside_the_kept()
        self._trace_curve(order)

    @property
    def ranking(self) -> list[Layer]:
        """The highest gain first. Of equal ones, that which does more harm alone."""
        by_harm = sorted(self.gains, key=lambda layer: self.alone.get(layer, WORST))
        return sorted(by_harm, key=self.gains.__getitem__, reverse=True)

    def _choose(self, by_gain: list[Layer]) -> list[Layer]:
        """Sets `best`, and gives all layers in the order in which more should be kept."""
        goal, ceiling = self._target, self._score(self.layers).value
        if ceiling < goal:  # Out of reach, so the fewest layers are sought that come close to what all of them give.
            self._target = ceiling - 0.01 * abs(ceiling)
        order = by_gain
        if not (len(self.best) == 1 and self._reaches(self.best)):
            self._offer(self._shortest_start(by_gain))
            self._start_from(self.layers)
            for layer in self._each("Lowering each layer", self.layers):
                self.alone[layer] = self._score([other for other in self.layers if other is not layer])
            order = sorted(by_gain, key=self.alone.__getitem__)
            self._offer(self._pruned(self._shortest_start(order)))
            self._offer(self._pruned(self._greedy()))
            self._offer(self._pruned(self.best))
        self._settle(order)
        return order

    def _shortest_start(self, order: list[Layer]) -> list[Layer]:
        return order[: bisect.bisect_left(range(len(order)), True, key=lambda size: self._reaches(order[:size]))]

    def _greedy(self) -> list[Layer]:
        """It stops where it can no longer do as well as `best`."""
        most, kept, gains = len(self.best), list[Layer](), dict(self.gains)
        width = max(_LEAST_PER_PICK, max(_LEAST_TRIALS, _TRIALS_PER_LAYER * len(gains)) // max(most, 1))
        for _ in self._each("Adding the best layer", range(most)):
            now = self._start_from(kept)
            if now.value >= self._target:
                break
            promising = sorted(gains, key=gains.__getitem__, reverse=True)[:width]
            gains |= {layer: _gain(self._score([*kept, layer]), now) for layer in promising}
            chosen = max(promising, key=lambda layer: self._score([*kept, layer]))
            if gains.pop(chosen) <= (0, 0):
                break
            kept.append(chosen)
        return kept

    def _pruned(self, kept: list[Layer]) -> list[Layer]:
        """Without the layers that are not needed. Dropping one can make another needless, so it goes round again."""
        size = math.inf
        while len(kept) < size and self._reaches(kept):
            size = len(kept)
            self._start_from(kept)
            for layer in self._each("Dropping what is not needed", kept[::-1]):
                if self._reaches(fewer := [other for other in kept if other is not layer]):
                    self._offer(kept := fewer)
                    self._start_from(kept)
        return kept

    def _settle(self, order: list[Layer]) -> None:
        """The judge's rounding differs a little from the trials', so it has the last word on the close calls."""
        kept, step = self.best, 1.0
        while self._judge(kept).value < self._target and (rest := [each for each in order if each not in kept]):
            self._progress("Checking the file", 0, 1)
            self._start_from(kept)
            likely = sorted(rest[: 2 * _LEAST_PER_PICK], key=lambda each: self._score([*kept, each]), reverse=True)
            kept = [*kept, *[*likely, *rest[len(likely) :]][: int(step)]]
            step *= 1.3  # If the two disagree widely, this still ends soon.
            self.best = kept
        self._start_from(kept)
        without = {layer: self._score([other for other in kept if other is not layer]) for layer in kept}
        closest = sorted(kept, key=without.__getitem__, reverse=True)
        misses = 0
        for layer in self._each("Checking the file", closest):
            if self._judge(fewer := [other for other in self.best if other is not layer]).value >= self._target:
                self.best = fewer
            elif (misses := misses + 1) == _MOST_SECOND_LOOKS:
                break

    def _gains_beside_the_kept(self) -> None:
        """While the output is all wrong no single layer gains anything, so each is measured with the kept ones."""
        self._start_from(self.best)
        for layer in self._each("Ranking", self.layers):
            others = [other for other in self.best if other is not layer]
            self.gains[layer] = _gain(self._score([*others, layer]), self._score(others))

    def _trace_curve(self, order: list[Layer]) -> None:
        kept, order = len(self.best), [*self.best, *(layer for layer in order if layer not in self.best)]
        sizes = {round(kept * at / _MOST_POINTS_BEFORE_IT) for at in range(_MOST_POINTS_BEFORE_IT)}
        past = range(_POINTS_PAST_THE_TARGET + 1)
        sizes |= {kept + math.ceil((len(order) - kept) * (at / _POINTS_PAST_THE_TARGET) ** 2) for at in past}
        for size in self._each("Tracing the curve", sorted(sizes)):
            self.curve.append((order[:size], self._score(order[:size])))

    def _offer(self, kept: list[Layer]) -> None:
        def merit(layers: list[Layer]) -> tuple[bool, int, Score]:
            return self._reaches(layers), -len(layers) * self._reaches(layers), self._score(layers)

        self.best = max(self.best, kept, key=merit)

    def _reaches(self, kept: Collection[Layer]) -> bool:
        return self._score(kept).value >= self._target

    def _score(self, kept: Collection[Layer]) -> Score:
        if (key := frozenset(kept)) not in self._scores:
            self._scores[key] = self._measure(key)
        return self._scores[key]

    def _start_from(self, kept: Collection[Layer]) -> Score:
        return self._scores.setdefault(frozenset(kept), self._measure(kept, remember=True))

    def _each(self, stage: str, items: Sequence[Item]) -> Iterator[Item]:
        for at, item in enumerate(items):
            self._progress(stage, at, len(items))
            yield item


def _gain(after: Score, before: Score) -> Score:
    return Score(*(0.0 if new == old else new - old for new, old in zip(after, before, strict=True)))
