"""Memory under a placement. Backends run side by side and at their own pace, so only dependencies order two steps."""

from collections.abc import Sequence

import numpy as np

from workbench.errors import WorkbenchError
from workbench.planning.memory.blocks import Block
from workbench.planning.memory.offsets import largest_first, lowest_free
from workbench.planning.workload import Workload

MOST_STEPS = 30_000  # It takes a bit for every pair of steps.


class Precedence:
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
        order = largest_first(blocks)
        width = self._steps // 8 + 1
        released = np.zeros((width, len(blocks)), np.uint8)  # A column of bits for each block: the steps after it.
        births = np.array([blocks[index].first for index in order], np.intp)
        # The blocks that have their place, in order of offset: their columns and their bytes.
        table = np.zeros((3, len(blocks)), np.int64)
        offsets = [0] * len(blocks)
        for placed, index in enumerate(order):
            block, (columns, starts, ends) = blocks[index], table[:, :placed]
            released[:, placed] = after = np.frombuffer(self._after(block).to_bytes(width, "little"), np.uint8)
            born_after = np.unpackbits(after, bitorder="little").take(births[:placed])
            gone_before = released[block.first >> 3, :placed] & 1 << (block.first & 7)
            rivals = ((born_after | gone_before) == 0).take(columns).nonzero()[0]
            offset = offsets[index] = lowest_free(starts.take(rivals), ends.take(rivals), block.size)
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
