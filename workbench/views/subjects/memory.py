"""A memory plan: the run that it was made from, with the blocks of the arena."""

from workbench.findings import Finding
from workbench.planning.memory.arena import MemoryPlan
from workbench.planning.memory.blocks import Block
from workbench.views.numbering import Json
from workbench.views.subjects.subject import Subject


class MemorySubject(Subject):
    def __init__(self, memory: MemoryPlan) -> None:
        super().__init__(memory.trace.recording, memory.trace.step, memory)
        self._memory = memory

    def findings(self) -> list[tuple[int, Finding]]:
        return [(self.last, finding) for finding in self._memory.findings]

    def opening(self) -> tuple[int, str | None]:
        return (self._memory.peak_step, None) if self._memory.ok else super().opening()

    def particulars(self) -> Json:
        memory = self._memory
        if not memory.ok:
            return super().particulars()
        arena = {"bytes": memory.arena_bytes, "live": memory.live_bytes, "peak": memory.peak_step}
        return super().particulars() | {"arena": arena | {"blocks": list(map(self._block, memory.blocks))}}

    def _block(self, block: Block) -> Json:
        nodes, tensors = self.numbers.nodes, self.numbers.tensors
        return {
            "offset": block.offset,
            "size": block.size,
            "first": block.first,
            "last": block.last,
            "kept": any(member.kept for member in block.members),
            "members": [[tensors[each.tensor], each.step, each.role, each.iteration] for each in block.members],
            "readers": [[nodes[reader.node], reader.step] for reader in block.readers_after(-1)],
        }
