"""The idle time of one backend."""

import math
from bisect import bisect_left
from operator import itemgetter

_PAGE = 64
_end = itemgetter(1)


class Lane:
    """Gaps as (start, end) in order of time. The last never ends, and two tasks that touch leave one of no length.

    The gaps are kept in pages that know their longest, so a search skips a whole page of gaps that are too short.
    """

    def __init__(self) -> None:
        self._pages = [[(0.0, math.inf)]]
        self._longest = [math.inf]

    def earliest(self, ready: float, duration: float) -> float:
        """The first moment from `ready` on at which the backend is idle for that long."""
        first, index = self._gap_reaching(ready + duration)
        for number in range(first, len(self._pages)):
            # A gap of exactly this length can look shorter after a subtraction.
            if self._longest[number] + 2 * math.ulp(self._pages[number][-1][1]) >= duration:
                for start, end in self._pages[number][index:]:
                    if max(start, ready) + duration <= end:
                        return max(start, ready)
            index = 0
        raise AssertionError("The last gap has no end.")

    def book(self, start: float, finish: float) -> None:
        """Takes a stretch that `earliest` has found."""
        number, index = self._gap_reaching(finish)
        page = self._pages[number]
        page[index : index + 1] = (page[index][0], start), (finish, page[index][1])
        pages = [page] if len(page) <= _PAGE else [page[: _PAGE // 2], page[_PAGE // 2 :]]
        self._pages[number : number + 1] = pages
        self._longest[number : number + 1] = [max([end - begin for begin, end in part]) for part in pages]

    def _gap_reaching(self, moment: float) -> tuple[int, int]:
        number = bisect_left(self._pages, moment, key=lambda page: page[-1][1])
        return number, bisect_left(self._pages[number], moment, key=_end)
