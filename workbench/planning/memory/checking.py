"""Running a graph inside one buffer, to see whether a memory plan holds.

Our kernels return their results, which are then copied to their place. A device's kernel writes while it reads. To be
as strict, a result's place is filled with junk before its kernel runs, and so is a block whose lifetime is over. Every
64 bytes also remember what last changed them, so an overlap is named even if these values happen to survive it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from workbench.findings import Finding
from workbench.graph.dtypes import Array, is_float, read_only
from workbench.graph.iterations import Value
from workbench.planning.memory.blocks import ALIGNMENT, Block, Member, may_give_view, works_in_place
from workbench.planning.workload import Work, Workload, is_constant
from workbench.text import number, quoted, shape_text

_JUNK = 0xA5
_TOLERANCE = {8: 1e-9, 4: 1e-4}  # By the bytes of a float. Narrower ones get the last.
_NARROW_TOLERANCE = 2e-2


@dataclass(frozen=True, eq=False, repr=False)
class MemoryCheck:
    """The verdict of `plan.check()`.

    ok: every tensor was intact whenever it was read. findings: if not, which one, and what wrote over it.
    outputs: name → array, as read from the arena at the end, with the gradients as "d(name)". Empty unless ok.
    difference: the most that one of those differs from a plain run's, as a fraction of its largest value.
    """

    ok: bool
    findings: list[Finding]
    outputs: Mapping[str, Any]
    difference: float

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        agreement = f"differ from a plain run's by {number(self.difference)}" if self.difference else "are identical"
        verdict = f"ok; the outputs {agreement}" if self.ok else "failed"
        return "\n  ".join([f"<MemoryCheck: {verdict}>", *map(str, self.findings[:3])])


class _Broken(Exception):
    def __init__(self, message: str, work: Work | None, tensor: str | None = None) -> None:
        node = work.node.name if work else None
        self.finding = Finding("kernel", "error", message, node, tensor, work.phase if work else "forward")


def check(workload: Workload, blocks: Sequence[Block], other_order: Sequence[Work] | None) -> MemoryCheck:
    """In the order of the steps, and before that in a placement's `other_order`, to which lifetimes do not apply."""
    try:
        for block in blocks:
            if block.offset < 0 or block.offset % ALIGNMENT:
                raise _Broken(f"{block!r} must start at 0 or a later multiple of {ALIGNMENT} bytes.", None)
        if other_order is not None:
            _Arena(workload, blocks).run(other_order, expire=False)
        outputs = _Arena(workload, blocks).run(workload.works, expire=True)
    except _Broken as broken:
        return MemoryCheck(False, [broken.finding], {}, np.inf)
    findings, largest = [], 0.0
    for name, array in outputs.items():
        difference = _difference(array, workload.load(workload.results[name]))
        largest = max(largest, difference)
        if difference and difference > (_TOLERANCE.get(array.itemsize, _NARROW_TOLERANCE) * is_float(array.dtype)):
            message = (
                f"{quoted(name)} differs from a plain run's by {number(difference)} of its largest value, though no "
                "tensor was damaged. Sums round differently in another memory order; or a kernel is not repeatable."
            )
            findings.append(Finding("kernel", "warning", message, tensor=name, phase="forward"))
    return MemoryCheck(True, findings, outputs, largest)


class _Arena:
    def __init__(self, workload: Workload, blocks: Sequence[Block]) -> None:
        self._workload = workload
        self._blocks = blocks
        self._buffer = np.full(max((block.offset + block.size for block in blocks), default=0), _JUNK, np.uint8)
        self._homes = {(m.tensor, m.iteration): (block, m) for block in blocks for m in block.members}
        self._values: dict[Value, Any] = {}
        self._changes: list[tuple[Block, str]] = []  # Whatever changed the buffer, in order.
        self._changed_by = np.zeros(-(-self._buffer.size // ALIGNMENT), np.int32)  # Positions in that list.
        self._made_by: dict[Value, int] = {}  # The change that must still be the last when a value is read.

    def run(self, works: Sequence[Work], *, expire: bool) -> dict[str, Any]:
        for value in self._workload.inputs:
            if value in self._homes:
                self._made_by[value] = self._change(self._homes[value][0], f"the input {quoted(value[0])} is put there")
            self._write(value, self._workload.load(value), None)
        mortal = sorted(self._blocks, key=lambda block: -block.last) if expire else []
        for work in works:
            while mortal and mortal[-1].last < work.step:
                self._expire(mortal.pop())
            self._fire(work)
        while mortal and mortal[-1].last < self._workload.trace.step:
            self._expire(mortal.pop())
        return {name: np.array(self._read(value, None)) for name, value in self._workload.results.items()}

    def _expire(self, block: Block) -> None:
        self._spoil(block, f"the block of {quoted(block.members[0].tensor)} was given up after step {block.last}")

    def _spoil(self, block: Block, cause: str) -> None:
        self._buffer[block.offset : block.offset + block.size] = _JUNK
        self._change(block, cause)

    def _change(self, block: Block, cause: str) -> int:
        self._last_changes(block)[:] = len(self._changes)
        self._changes.append((block, cause))
        return len(self._changes) - 1

    def _last_changes(self, block: Block) -> Array:
        return self._changed_by[block.offset // ALIGNMENT : -(-(block.offset + block.size) // ALIGNMENT)]

    def _fire(self, work: Work) -> None:
        causes: dict[Value, str] = {}
        for value in work.writes:
            block, member = self._homes.get(value, (None, None))
            if block and member and member.role != "view":
                causes[value] = f"{work.node.title} writes {quoted(value[0])} there at step {work.step}"
                if not self._works_in_place(work, self._place(block, member, work)):
                    self._spoil(block, causes[value])
        operands = {value: self._read(value, work) for value in work.reads}
        outcome = self._workload.execute(work, [value and operands[value] for value in work.firing.reads])
        if outcome.results is None:
            raise _Broken(outcome.finding.message if outcome.finding else f"{work.node.title} failed.", work)
        for value, cause in causes.items():
            self._made_by[value] = self._change(self._homes[value][0], cause)
        for written, result in zip(work.firing.writes, outcome.results, strict=True):
            if written is not None:
                self._write(written, result, work)

    def _works_in_place(self, work: Work, place: Array) -> bool:
        """Whether it is elementwise, and each operand in the result's bytes lies on it element for element."""
        operands = [self._values[value] for value in work.reads if value in self._made_by]
        under = [operand for operand in operands if np.may_share_memory(operand, place)]
        return bool(under and works_in_place(work.node)) and all(
            operand.flags.c_contiguous and operand.size == place.size and byte_bounds(operand) == byte_bounds(place)
            for operand in under
        )

    def _place(self, block: Block, member: Member, work: Work | None) -> Array:
        like = self._workload.load((member.tensor, member.iteration))
        if like.nbytes > block.size:
            message = f"{quoted(member.tensor)} takes {like.nbytes:,} bytes, which do not fit {block!r}."
            raise _Broken(message, work, member.tensor)
        return np.ndarray(like.shape, like.dtype, self._buffer, block.offset)

    def _write(self, value: Value, result: Any, work: Work | None) -> None:
        name, planned = quoted(value[0]), self._workload.load(value)
        if result.shape != planned.shape:
            message = f"{name} is {shape_text(result.shape)} this time, and was planned as {shape_text(planned.shape)}."
            raise _Broken(message, work, value[0])
        if value not in self._homes:
            if result.size and not self._belongs_to_weights(result, work):
                raise _Broken(f"{name} is in no block of the plan.", work, value[0])
            self._values[value] = result
            return
        block, member = self._homes[value]
        if member.role != "view":
            place = self._place(block, member, work)
            place[...] = result
            result = read_only(place)
        elif member.base in self._made_by and self._homes[member.base][0] is block and self._lies_in(result, block):
            self._made_by[value] = self._made_by[member.base]
        else:
            raise _Broken(f"{name} is planned as a view into {block!r}, and is none.", work, value[0])
        self._values[value] = result

    def _lies_in(self, view: Array, block: Block) -> bool:
        return np.may_share_memory(view, self._buffer[block.offset : block.offset + block.size])

    def _belongs_to_weights(self, result: Array, work: Work | None) -> bool:
        if work is None or is_constant(work.node):
            return work is not None
        outside = [self._read(value, work) for value in work.reads if value not in self._homes]
        return may_give_view(work.node) and any(np.may_share_memory(result, operand) for operand in outside)

    def _read(self, value: Value, work: Work | None) -> Any:
        if value in self._made_by and (self._last_changes(self._homes[value][0]) != self._made_by[value]).any():
            home = self._homes[value][0]
            start, end = home.offset, home.offset + home.size
            since = self._changes[self._made_by[value] + 1 :]
            cause = next(cause for block, cause in since if block.offset < end and start < block.offset + block.size)
            need = f"{work.node.title} reads it at step {work.step}" if work else "it is a result of the graph"
            message = f"{quoted(value[0])}, in the bytes {start:,} to {end:,}, is lost though {need}: {cause}."
            raise _Broken(message, work, value[0])
        return self._values[value] if value in self._values else self._workload.load(value)


def _difference(actual: Array, expected: Any) -> float:
    if actual.tobytes() == np.asarray(expected).tobytes() or actual.dtype == object:
        return 0.0
    wide = np.complex128 if actual.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        ours, theirs = actual.astype(wide), expected.astype(wide)
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        gap = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf).max(initial=0, where=~same)
        return float(gap / (np.abs(theirs).max(initial=0, where=np.isfinite(theirs)) or 1))
