"""Giving blocks their offsets: the largest first, each at the lowest offset that is free while it lives."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import groupby
from typing import TypeAlias

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array
from workbench.planning.memory.blocks import Block
from workbench.planning.workload import Workload

MOST_STEPS = 30_000  # Under a placement, which takes a bit for every pair of steps.
Ranges: TypeAlias = "array[int]"
"""start, end, start, end, … in ascending order. No two touch."""


def _largest_first(blocks: Sequence[Block]) -> list[int]:
    """Among equals the earliest goes first, which for blocks of one size is the best order there is."""
    return sorted(range(len(blocks)), key=lambda index: (-blocks[index].size, blocks[index].first))


def offsets_in_sequence(blocks: Sequence[Block], steps: int) -> list[int]:
    """For steps that run one after the other.

    Comparing each block with all the others would take quadratic time, and a backward pass does keep most blocks alive
    at once. Blocks of one size come in order of birth, so of those only the living matter. For the larger ones, the
    steps are the leaves of a binary tree, and each branch keeps the bytes that are taken during its steps. Any lifetime
    is made of a few branches.
    """
    leaves, empty = 1 << steps.bit_length(), partial(array, "q")
    throughout: dict[int, Ranges] = defaultdict(empty)  # Taken by blocks that have this branch as a part.
    sometime: dict[int, Ranges] = defaultdict(empty)  # Taken by those that have it, or a branch below it, as a part.
    offsets = [0] * len(blocks)
    placed: list[tuple[int, int, list[int], set[int]]] = []
    for size, peers in groupby(_largest_first(blocks), lambda index: blocks[index].size):
        for start, end, parts, above in placed:  # Those of the size before.
            for ranges in (*map(throughout.__getitem__, parts), *map(sometime.__getitem__, (*parts, *above))):
                _take(ranges, start, end)
        living, deaths, placed = empty(), list[tuple[int, int]](), []
        for index in peers:
            block = blocks[index]
            while deaths and deaths[0][0] < block.first:
                _give_back(living, start := heappop(deaths)[1], start + size)
            parts, above = _branches(leaves + block.first, leaves + block.last + 1)
            taken = [living, *(sometime[branch] for branch in parts), *(throughout[branch] for branch in above)]
            bounds = np.frombuffer(b"".join(taken), np.int64)
            offset = offsets[index] = _lowest_free(np.sort(bounds[::2]), np.sort(bounds[1::2]), size)
            _take(living, offset, offset + size)
            heappush(deaths, (block.last, offset))
            placed.append((offset, offset + size, parts, above))
    return offsets


def _branches(low: int, high: int) -> tuple[list[int], set[int]]:
    """The fewest branches that make up the leaves from `low` to before `high`, and every branch above those.

    The root is 1, and the children of n are 2n and 2n + 1.
    """
    parts = []
    while low < high:
        if low & 1:
            parts.append(low)
        if high & 1:
            parts.append(high - 1)
        low, high = (low + 1) >> 1, high >> 1
    above: set[int] = set()
    for branch in parts:
        while (branch := branch >> 1) and branch not in above:
            above.add(branch)
    return parts, above


def _lowest_free(starts: Array, ends: Array, size: int) -> int:
    """The lowest offset at which `size` bytes fit between ranges that may overlap. Starts and ends both ascend."""
    # A gap follows the first n ends if no more than n ranges start before it is over, whichever ranges those are.
    floors = np.concatenate([[0], ends])
    fits = (starts - floors[:-1] >= size).nonzero()[0]
    return int(floors[fits[0] if fits.size else -1])


def _take(ranges: Ranges, start: int, end: int) -> None:
    low, high = bisect_left(ranges, start), bisect_right(ranges, end)
    # An odd position lies inside a range, which then grows.
    ranges[low:high] = array("q", (start, end)[low & 1 : 2 - (high & 1)])


def _give_back(ranges: Ranges, start: int, end: int) -> None:
    low, high = bisect_left(ranges, start), bisect_right(ranges, end)
    ranges[low:high] = array("q", (start, end)[1 - (low & 1) : 1 + (high & 1)])


class Precedence:
    """Under a placement, backends run side by side and at their own pace, so only dependencies order two steps."""

    def __init__(self, workload: Workload) -> None:
        self._steps = steps = workload.trace.step
        if steps > MOST_STEPS:
            raise WorkbenchError(
                f"Under a placement, memory is planned for up to {MOST_STEPS:,} steps, and this run has {steps:,}. "
                "Plan without the placement, or a part of the graph with graph.subgraph."
            )
        # Bit n is set if step n depends on this one. The inputs arrive at step 0, before everything.
        self._later = [(1 << steps + 1) - 2] + [0] * steps
        for work in reversed(workload.works):
            from_here = self._later[work.step] | 1 << work.step
            for value in work.reads:
                if parent := workload.writer.get(value):
                    self._later[parent.step] |= from_here

    def precedes(self, first: int, second: int) -> bool:
        return bool(self._later[first] >> second & 1)

    def offsets(self, blocks: Sequence[Block]) -> list[int]:
        """Two blocks may share bytes only if all who touch the one come before the first writer of the other."""
        order = _largest_first(blocks)
        width = self._steps // 8 + 1
        released = np.zeros((width, len(blocks)), np.uint8)  # A column of bits for each block: the steps after it.
        births = np.array([blocks[index].first for index in order], np.intp)
        # Each placed block's column, start and end. Kept in order of offset, since most blocks may be rivals.
        table = np.zeros((3, len(blocks)), np.int64)
        offsets = [0] * len(blocks)
        for placed, index in enumerate(order):
            block, (columns, starts, ends) = blocks[index], table[:, :placed]
            released[:, placed] = after = np.frombuffer(self._after(block).to_bytes(width, "little"), np.uint8)
            born_after = np.unpackbits(after, bitorder="little").take(births[:placed])
            gone_before = released[block.first >> 3, :placed] & 1 << (block.first & 7)
            rivals = ((born_after | gone_before) == 0).take(columns).nonzero()[0]
            reached = np.maximum.accumulate(ends.take(rivals))
            offset = offsets[index] = _lowest_free(starts.take(rivals), reached, block.size)
            at = starts.searchsorted(offset, "right")
            table[:, at + 1 : placed + 1] = table[:, at:placed]
            table[:, at] = placed, offset, offset + block.size
        return offsets

    def _after(self, block: Block) -> int:
        """The steps that cannot begin until the block is done with."""
        after = self._later[0]
        for member in block.members:
            for step in (member.step, *(reader.step for reader in member.readers)):
                after &= 0 if member.kept else self._later[step]
        return after
