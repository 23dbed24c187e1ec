"""What a run holds besides plain arrays: those that may be on disk, and sequences. And the check for NaN and Inf."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from typing import Any

import numpy as np

from workbench.graph.dtypes import is_float, read_only

_NOTHING = read_only(np.zeros(16, np.uint8))  # Every element of the zeros of a sequence lies here.


class Lazy(ABC):
    """Stands for a value that may be on disk."""

    __slots__ = ()
    shape: tuple[int, ...] | None

    @abstractmethod
    def load(self) -> Any:
        """The array, read-only, or a new list of them."""


def loaded(kept: Any) -> Any:
    """The value as users see it, in which a sequence is a list."""
    return kept.load() if type(kept) is not np.ndarray and isinstance(kept, Lazy) else kept


def as_operand(kept: Any) -> Any:
    """The value as the engine hands it on, in which a sequence is a SharedSequence."""
    if type(kept) is np.ndarray or type(kept) is SharedSequence:
        return kept
    value = loaded(kept)
    return SharedSequence.of(value) if isinstance(value, list) else value


class SharedSequence(Lazy):
    """An ONNX sequence. It never changes, and shares most of its pieces with the one that it was made from.

    A loop that appends records a longer sequence on every iteration, so lists would take the square of its length.
    This is a binary tree instead: one `item`, or two `parts`. The second part is as long as the lowest bit of the
    length, or half of a length that has one bit. So sequences of one length have one form, and appending carries as
    counting does.

    is_kept: a Store has seen every item. is_zero: it comes from `zeros`.
    """

    shape = None
    is_kept = False

    def __init__(self, *parts: "SharedSequence", item: Any = ..., is_zero: bool = False) -> None:
        self.parts = parts
        self.item = read_only(item) if isinstance(item, np.ndarray) else item
        self.is_zero: bool = all(part.is_zero for part in parts) if parts else is_zero
        self._length: int = sum(map(len, parts)) if parts else int(item is not ...)

    @staticmethod
    def of(items: Iterable[Any]) -> "SharedSequence":
        return reduce(SharedSequence.appended, items, SharedSequence())

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        pending = [self] if self else []
        while pending:
            if (piece := pending.pop()).parts:
                pending += piece.parts[::-1]
            else:
                yield loaded(piece.item)

    def load(self) -> list[Any]:
        return list(self)

    def at(self, index: int) -> Any:
        """`index` counts from the front, here and in `replaced`."""
        if not self.parts:
            return loaded(self.item)
        front, back = self.parts
        return front.at(index) if index < len(front) else back.at(index - len(front))

    def replaced(self, index: int, item: Any) -> "SharedSequence":
        if not self.parts:
            return SharedSequence(item=item)
        front, back = self.parts
        if index < len(front):
            return SharedSequence(front.replaced(index, item), back)
        return SharedSequence(front, back.replaced(index - len(front), item))

    def appended(self, item: Any) -> "SharedSequence":
        front, back = self, SharedSequence(item=item)
        while len(front) & len(back) and len(front) > len(back):
            front, back = front.parts[0], SharedSequence(front.parts[1], back)
        return SharedSequence(front, back) if front else back

    def without_last(self) -> "SharedSequence":
        front, back = self.parts or (SharedSequence(), self)
        while back.parts:
            front, back = SharedSequence(front, back.parts[0]), back.parts[1]
        return front

    @cached_property
    def zeros(self) -> "SharedSequence":
        """They take no memory, since most of a sequence gets no gradient from any one reader."""
        if self.parts or not self:
            return SharedSequence(*(part.zeros for part in self.parts), is_zero=True)
        like = loaded(self.item)
        return SharedSequence(item=np.ndarray(like.shape, like.dtype, _NOTHING, strides=(0,) * like.ndim), is_zero=True)

    def __add__(self, other: "SharedSequence") -> "SharedSequence":
        """Item by item."""
        if self.is_zero or other.is_zero or not self:
            return other if self.is_zero else self
        if not self.parts:
            return SharedSequence(item=np.asarray(self.at(0) + other.at(0)))
        return SharedSequence(*(ours + theirs for ours, theirs in zip(self.parts, other.parts, strict=True)))

    @cached_property
    def nonfinite(self) -> tuple[int, int] | None:
        if not self.parts:
            return count_nonfinite(loaded(self.item))
        front, back = (part.nonfinite for part in self.parts)
        return (front[0] + back[0], front[1] + back[1]) if front and back else front or back

    def telling_items(self) -> list[Any]:
        """The first item with a NaN and the first with an Inf, if there are such."""
        found: list[SharedSequence] = []
        for kind in (0, 1):
            piece = self
            while spoiled := [part for part in piece.parts if part.nonfinite and part.nonfinite[kind]]:
                piece = spoiled[0]
            found += [] if piece.parts or not piece.nonfinite or piece in found else [piece]
        return [piece.at(0) for piece in found]


def count_nonfinite(value: Any) -> tuple[int, int] | None:
    """How many NaN and Inf an operand holds, or None if it holds neither. This check runs on every tensor."""
    if not isinstance(value, np.ndarray):
        return value.nonfinite if isinstance(value, SharedSequence) else None
    if not is_float(value.dtype):
        return None
    # A dot product is the fastest way to read every element. It can overflow, so only a finite one is proof.
    if value.dtype.char in "fd" and value.flags.c_contiguous and math.isfinite(np.vdot(value, value)):
        return None
    if value.dtype == np.float16 and (value.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00:  # The bits of Inf.
        return None
    finite = int(np.count_nonzero(np.isfinite(value)))
    if finite == value.size:
        return None
    nans = int(np.count_nonzero(np.isnan(value)))
    return nans, value.size - finite - nans


def in_a_row(value: Any) -> Any:
    """The floats of a list as one flat array. Anything else is given back as it is."""
    if not isinstance(value, list):
        return value
    floats = [item for item in value if isinstance(item, np.ndarray) and is_float(item.dtype)]
    return np.concatenate(floats, axis=None) if floats else np.zeros(0, np.float32)
