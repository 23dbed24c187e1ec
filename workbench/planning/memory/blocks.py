"""The blocks of a memory plan: which tensors share one, and for which steps each is needed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.findings import Finding
from workbench.graph.dtypes import Array
from workbench.graph.iterations import Value
from workbench.graph.node import Node
from workbench.ops.core import registry
from workbench.planning.workload import Work, Workload, has_user_kernel, is_constant
from workbench.text import byte_size, names, quoted

ALIGNMENT = 64


class Reader(NamedTuple):
    """A node that reads a tensor, and the step at which it does."""

    node: str
    step: int


class Member(NamedTuple):
    """A tensor in a block.

    role: "owner" for the one that the block was made for, "view" for another look at `base`, and "in place" for one
        that is written over `base`. A base is (tensor, iteration).
    writer, step: the node that makes it and when; None and 0 for an input.
    kept: it is an output or a wanted gradient, so it lives to the end.
    """

    tensor: str
    iteration: int
    role: Literal["owner", "view", "in place"]
    base: Value | None
    shape: tuple[int, ...]
    dtype: str
    writer: str | None
    step: int
    readers: tuple[Reader, ...]
    kept: bool


@dataclass(frozen=True, slots=True, repr=False)
class Block:
    """`size` bytes of the arena at `offset`, taken from step `first` to step `last`, both included.

    members: the tensors in it, in the order in which they are made.
    """

    offset: int
    size: int
    first: int
    last: int
    members: tuple[Member, ...]

    @property
    def tensors(self) -> tuple[str, ...]:
        """The names of its members."""
        return tuple(dict.fromkeys(member.tensor for member in self.members))

    def readers_after(self, step: int) -> tuple[Reader, ...]:
        """Who is yet to read any of its members once that step is done."""
        readers = {reader for member in self.members for reader in member.readers if reader.step > step}
        return tuple(sorted(readers, key=lambda reader: reader.step))

    def __repr__(self) -> str:
        place = f"{byte_size(self.size)} at {self.offset:,}, steps {self.first} to {self.last}"
        return f"<Block of {names(self.tensors, most=4)}: {place}>"


Precedes = Callable[[int, int], bool]
"""Whether one step is sure to be over before another begins."""


@dataclass(slots=True, eq=False)
class _Draft:
    """users: the steps that touch what it holds now. kept: that includes a result."""

    bytes: int
    members: list[Member] = field(default_factory=list)
    users: list[int] = field(default_factory=list)
    last: int = 0
    kept: bool = False


def misfits(workload: Workload) -> list[Finding]:
    """A finding for the first value that has no fixed size in bytes, if there is one."""
    for value in (*workload.inputs, *workload.writer):
        content, work = workload.load(value), workload.writer.get(value)
        is_array = isinstance(content, np.ndarray)
        if (not is_array or content.dtype.kind in "OUS") and not (work and is_constant(work.node)):
            message = (
                f"{quoted(value[0])}{f' from {work.node.title}' if work else ''} "
                f"{'holds text' if is_array else 'is a sequence or an optional'}, which has no fixed place in a "
                "buffer. Plan the rest with graph.subgraph."
            )
            return [Finding("unsupported", "error", message, work.node.name if work else None, value[0], "forward")]
    return []


def blocks_of(workload: Workload, precedes: Precedes) -> list[Block]:
    """The blocks in order of birth, all at offset 0. Weights, views of them and empty tensors are in none."""
    walk = _Walk(workload, precedes)
    for value in workload.inputs:
        walk.add(value, None)
    for work in workload.works:
        walk.visit(work)
    end = workload.trace.step
    return [
        Block(0, -(-d.bytes // ALIGNMENT) * ALIGNMENT, d.members[0].step, end if d.kept else d.last, tuple(d.members))
        for d in walk.drafts
    ]


class _Walk:
    def __init__(self, workload: Workload, precedes: Precedes) -> None:
        self.drafts: list[_Draft] = []
        self._workload = workload
        self._precedes = precedes
        self._kept = {*workload.results.values(), *workload.awaited}
        self._readers: dict[Value, list[Reader]] = {}
        for work in workload.works:
            for value in work.reads:
                self._readers.setdefault(value, []).append(Reader(work.node.name, work.step))
        self._home: dict[Value, _Draft] = {}
        self._laid_out: dict[Value, Array] = {}  # With the strides that they will have in the arena.
        self._partial: set[Value] = set()  # Views that are not their whole block in its own order.

    def visit(self, work: Work) -> None:
        views = self._views(work) if may_give_view(work.node) else {}
        for value in () if is_constant(work.node) else work.writes:
            if value not in views:
                self.add(value, work, self._overwritable(work, value))
                continue
            base, view = views[value]
            self._laid_out[value] = view
            if base in self._home:
                if not (view.flags.c_contiguous and view.nbytes == self._home[base].bytes):
                    self._partial.add(value)
                self._join(self._home[base], value, work, "view", base)
        for value in work.reads:
            if self._readers[value][-1].step == work.step:
                self._laid_out.pop(value, None)

    def add(self, value: Value, work: Work | None, over: Value | None = None) -> None:
        array = self._workload.load(value)
        if over is not None:
            self._home[over].users.clear()
            self._join(self._home[over], value, work, "in place", over)
        elif array.size:
            self.drafts.append(_Draft(array.nbytes))
            self._join(self.drafts[-1], value, work, "owner", None)

    def _join(
        self,
        draft: _Draft,
        value: Value,
        work: Work | None,
        role: Literal["owner", "view", "in place"],
        base: Value | None,
    ) -> None:
        array, readers, kept = self._workload.load(value), self._readers.get(value, []), value in self._kept
        writer, step = (work.node.name, work.step) if work else (None, 0)
        draft.members.append(Member(*value, role, base, array.shape, str(array.dtype), writer, step, (*readers,), kept))
        draft.users += [step, *(reader.step for reader in readers)]
        draft.last = max(draft.last, draft.users[-1])
        draft.kept |= kept
        self._home[value] = draft

    def _overwritable(self, work: Work, value: Value) -> Value | None:
        """The operand that an elementwise node may write over, if there is one."""
        if not works_in_place(work.node):
            return None
        result = self._workload.load(value)
        in_arena = [operand for operand in work.reads if operand in self._home]
        # In x + xᵀ, writing over x would spoil elements that are yet to be read through the other view.
        spoilt = {
            self._home[operand]
            for operand in in_arena
            if operand in self._partial or self._workload.load(operand).size != np.size(result)
        }
        for operand in in_arena:
            draft = self._home[operand]
            if draft in spoilt or draft.kept or draft.last != work.step or draft.bytes != result.nbytes:
                continue
            if all(user == work.step or self._precedes(user, work.step) for user in draft.users):
                return operand
        return None

    def _views(self, work: Work) -> dict[Value, tuple[Value, Array]]:
        """Result → (base, the view). The kernel is tried, since a Reshape of a Transpose, say, has to copy."""
        operands = {value: self._as_in_arena(value) for value in work.reads}
        outcome = self._workload.execute(work, [value and operands[value] for value in work.firing.reads])
        views = {}
        for value, result in zip(work.firing.writes, outcome.results or (), strict=False):
            if value is not None and isinstance(result, np.ndarray):
                bases = [base for base, operand in operands.items() if np.may_share_memory(result, operand)]
                if bases:
                    views[value] = next((base for base in bases if operands[base] is result), bases[0]), result
        return views

    def _as_in_arena(self, value: Value) -> Any:
        if value not in self._laid_out:
            array = self._workload.load(value)
            # A copy, because a plain run may leave a result in any order, or let two results share their memory.
            self._laid_out[value] = np.array(array, order="C") if value in self._home else array
        return self._laid_out[value]


def works_in_place(node: Node) -> bool:
    """Whether its one result may be written over an operand."""
    parts = (node,) if node.body is None or has_user_kernel(node) else node.body.nodes
    return len(node.outputs) == 1 and all(registry.find(part).in_place for part in parts)


def may_give_view(node: Node) -> bool:
    """Whether a result can be an operand seen through other strides. Only a trial tells whether it is."""
    if node.body is None or has_user_kernel(node):
        return registry.find(node).may_give_view
    handed_on = set(node.body.inputs)
    for part in node.body.nodes:
        if registry.find(part).may_give_view and part.inputs[0] in handed_on:
            handed_on.update(part.outputs)
    return not handed_on.isdisjoint(node.body.outputs)
