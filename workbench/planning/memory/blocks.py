"""The records of a memory plan: blocks of the arena, and the tensors that live in them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from workbench.graph.loops import Value
from workbench.text import byte_size, names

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
