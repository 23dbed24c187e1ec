"""Giving blocks their offsets: the largest first, each at the lowest offset that is free for its whole lifetime.

Comparing each block with all the others would take quadratic time, and a backward pass does keep most blocks alive at
once. So the steps are the leaves of a binary tree, and each branch keeps the bytes that are taken during its steps, as
merged ranges. Any lifetime is made of a few branches.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from workbench.graph.dtypes import Array
from workbench.planning.memory.blocks import Block

Ranges: TypeAlias = "array[int]"
"""start, end, start, end, … in ascending order. No two touch."""


def largest_first(blocks: Sequence[Block]) -> list[int]:
    """Among equals the earliest goes first, which for blocks of one size is the best order there is."""
    return sorted(range(len(blocks)), key=lambda index: (-blocks[index].size, blocks[index].first))


def offsets_in_sequence(blocks: Sequence[Block], steps: int) -> list[int]:
    """For steps that run one after the other."""
    leaves, empty = 1 << steps.bit_length(), partial(array, "q")
    throughout: dict[int, Ranges] = defaultdict(empty)  # Taken by blocks that have this branch as a part.
    sometime: dict[int, Ranges] = defaultdict(empty)  # Taken by those that have it, or a branch below it, as a part.
    offsets = [0] * len(blocks)
    for index in largest_first(blocks):
        block = blocks[index]
        parts, above = _branches(leaves + block.first, leaves + block.last + 1)
        taken = [*(sometime[branch] for branch in parts), *(throughout[branch] for branch in above)]
        bounds = np.frombuffer(b"".join(taken), np.int64)
        in_order = 2 * np.argsort(bounds[::2], kind="stable")
        offset = offsets[index] = lowest_free(bounds[in_order], bounds[in_order + 1], block.size)
        for ranges in (*(throughout[branch] for branch in parts), *(sometime[branch] for branch in (*parts, *above))):
            _take(ranges, offset, offset + block.size)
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


def lowest_free(starts: Array, ends: Array, size: int) -> int:
    """The lowest offset at which `size` bytes meet none of these ranges. They start in order, and may overlap."""
    floors = np.concatenate([[0], np.maximum.accumulate(ends)])
    fits = np.flatnonzero(starts - floors[:-1] >= size)
    return int(floors[fits[0] if fits.size else -1])


def _take(ranges: Ranges, start: int, end: int) -> None:
    low, high = bisect_left(ranges, start), bisect_right(ranges, end)
    # An odd position lies inside a range, which then grows.
    ranges[low:high] = array("q", (start, end)[low & 1 : 2 - (high & 1)])
