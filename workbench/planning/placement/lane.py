"""The idle time of one backend.

A wide graph leaves thousands of gaps that are too short for anything. To pass over them quickly, the gaps form a search
tree in order of time, where each knows the longest below it. Random priorities keep the tree shallow (a treap).
"""

import math
import random
from dataclasses import dataclass


@dataclass(slots=True)
class _Gap:
    start: float
    end: float
    priority: float
    earlier: "_Gap | None" = None
    later: "_Gap | None" = None
    longest: float = 0.0

    def refreshed(self) -> "_Gap":
        own = self.end - self.start + 2 * math.ulp(self.end)  # An exact fit can look too short after a subtraction.
        self.longest = max(own, self.earlier.longest if self.earlier else 0, self.later.longest if self.later else 0)
        return self


class Lane:
    """The last gap never ends, and two tasks that touch leave one of no length, for a task that takes no time."""

    def __init__(self) -> None:
        self._random = random.Random(0).random
        self._root = _Gap(0.0, math.inf, self._random()).refreshed()

    def earliest(self, ready: float, duration: float) -> float:
        """The first moment from `ready` on at which the backend is idle for that long."""
        return _first_fit(self._root, ready, duration)

    def book(self, start: float, finish: float) -> None:
        """Takes a stretch that `earliest` has found."""
        self._root = self._without(self._root, start, finish)

    def _without(self, gap: _Gap, start: float, finish: float) -> _Gap:
        if gap.earlier and start < gap.start:
            gap.earlier = self._without(gap.earlier, start, finish)
        elif gap.later and finish > gap.end:
            gap.later = self._without(gap.later, start, finish)
        else:
            gap.later = _with_first(gap.later, _Gap(finish, gap.end, self._random()))
            gap.end = start
        return _balanced(gap)


def _first_fit(gap: _Gap | None, ready: float, duration: float) -> float:
    """Infinite if none of these gaps will do."""
    if gap is None or gap.longest < duration:
        return math.inf
    if ready + duration <= gap.end:
        if (sooner := _first_fit(gap.earlier, ready, duration)) < math.inf:
            return sooner
        if (start := max(gap.start, ready)) + duration <= gap.end:
            return start
    return _first_fit(gap.later, ready, duration)


def _with_first(gap: _Gap | None, first: _Gap) -> _Gap:
    if gap is None:
        return first.refreshed()
    gap.earlier = _with_first(gap.earlier, first)
    return _balanced(gap)


def _balanced(gap: _Gap) -> _Gap:
    """Lifts a child of higher priority into the gap's place."""
    if (child := gap.earlier) and child.priority > gap.priority:
        gap.earlier = child.later
        child.later = gap.refreshed()
        return child.refreshed()
    if (child := gap.later) and child.priority > gap.priority:
        gap.later = child.earlier
        child.earlier = gap.refreshed()
        return child.refreshed()
    return gap.refreshed()
