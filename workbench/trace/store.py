"""Where recorded tensors are kept: in memory up to a budget, and past it in a temporary file.

Reshape, Transpose and Slice give views, so several tensors can lie in one buffer. It is the buffer that is counted and
moved, and each tensor comes back as the same view of it. That keeps results bit for bit the same at any budget, since
a float sum depends on the layout of its operand.
"""

import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, DType, read_only

_SMALL_BYTES = 1024  # Keeping track of a smaller buffer would take as much memory as it has.


class Lazy(ABC):
    """Stands for an array that may be on disk."""

    __slots__ = ()
    shape: tuple[int, ...] | None

    @abstractmethod
    def load(self) -> Any:
        """The array, read-only."""


def loaded(kept: Any) -> Any:
    return kept.load() if type(kept) is not np.ndarray and isinstance(kept, Lazy) else kept


class LazyMapping(Mapping[str, Any]):
    """Name → array, where an array is loaded when it is asked for."""

    def __init__(self, kept: Mapping[str, Any]) -> None:
        self.kept = kept

    def __getitem__(self, name: str) -> Any:
        return loaded(self.kept[name])

    def __contains__(self, name: object) -> bool:
        return name in self.kept

    def __iter__(self) -> Iterator[str]:
        return iter(self.kept)

    def __len__(self) -> int:
        return len(self.kept)


def as_kept(arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same mapping, such that reading it loads nothing."""
    return arrays.kept if isinstance(arrays, LazyMapping) else arrays


class Store:
    """The tensors of one run, and of the runs inside it. `given` are its inputs and weights, which stay as they are.

    With no budget, nothing is counted. That saves a tenth of the time of a model with many small nodes.
    """

    def __init__(self, budget: float | None, given: Iterable[Any] = ()) -> None:
        self._budget = budget
        self._given = {
            id(owner): owner for value in given if isinstance(value, np.ndarray) for owner in [_owner(value)]
        }
        self._file = _File()
        self._buffers: weakref.WeakValueDictionary[int, _Buffer] = weakref.WeakValueDictionary()  # By id of the memory.
        self._in_memory: deque[_Buffer] = deque()
        self.bytes_in_memory = 0

    @property
    def bytes_on_disk(self) -> int:
        return self._file.size

    def keep(self, value: Any) -> Any:
        """What to hold in place of a value. `loaded` gives the value back."""
        if self._budget is None or not isinstance(value, np.ndarray):
            return value
        owner = value if value.base is None else _owner(value)
        if owner.nbytes < _SMALL_BYTES or id(owner) in self._given or owner.base is not None or owner.dtype == object:
            return value
        if not value.size:
            return read_only(value.copy())
        buffer = self._buffers.get(id(owner))
        if buffer is None or buffer.owner() is not owner:
            buffer = self._buffers[id(owner)] = _Buffer(owner, self._file, self._buffers)
            self._in_memory.append(buffer)
            self.bytes_in_memory += buffer.size
        offset = 0 if value is owner else value.ctypes.data - owner.ctypes.data
        return View(buffer, value.shape, value.dtype, offset, value.strides)

    def make_room(self) -> None:
        """Moves the oldest buffers to disk until the rest fit the budget. If that raises OSError, nothing is lost."""
        while self._budget is not None and self.bytes_in_memory > self._budget:
            self._in_memory[0].move_to_disk()
            self.bytes_in_memory -= self._in_memory.popleft().size


class View(Lazy):
    __slots__ = ("_buffer", "_layout", "shape")
    shape: tuple[int, ...]

    def __init__(
        self, buffer: "_Buffer", shape: tuple[int, ...], dtype: DType, offset: int, strides: tuple[int, ...]
    ) -> None:
        self.shape = shape
        self._buffer = buffer
        self._layout = dtype, offset, strides

    def load(self) -> Array:
        dtype, offset, strides = self._layout
        return np.ndarray(self.shape, dtype, self._buffer.content(), offset, strides)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, View) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple[object, ...]:
        return self._buffer, self.shape, self._layout


class _Buffer:
    __slots__ = ("__weakref__", "_bytes", "_file", "_known", "_position", "owner", "size")

    def __init__(self, owner: Array, file: "_File", known: "weakref.WeakValueDictionary[int, _Buffer]") -> None:
        self.size = owner.nbytes
        self.owner = weakref.ref(read_only(owner))
        self._bytes: Array | None = owner.ravel(order="K").view(np.uint8)  # A view, as the owner has no gaps.
        self._file = file
        self._known = known
        self._position = 0

    def content(self) -> Array:
        if self._bytes is not None:
            return self._bytes
        owner = self.owner()  # It stays in memory for as long as somebody holds a view of it.
        if owner is None:
            owner = self._file.read(self._position, self.size)
            self.owner, self._known[id(owner)] = weakref.ref(owner), self
        return owner.ravel(order="K").view(np.uint8)

    def move_to_disk(self) -> None:
        self._position = self._file.append(self.content())
        self._bytes = None


class _File:
    """Has no name, so the system removes it however the process ends. It is closed with the last tensor in it."""

    def __init__(self) -> None:
        self.size = 0
        self._handle: Any = None
        self._lock = threading.Lock()

    def append(self, content: Array) -> int:
        with self._lock:
            if self._handle is None:
                self._handle = tempfile.TemporaryFile(prefix="workbench-", buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._handle.close)
            self._handle.seek(position := self.size)
            rest = content.data
            while rest:
                rest = rest[self._handle.write(rest) :]
            self.size += content.size
        return position

    def read(self, position: int, size: int) -> Array:
        content = np.empty(size, np.uint8)
        with self._lock:
            self._handle.seek(position)
            rest = content.data
            while rest and (got := self._handle.readinto(rest)):  # One call reads at most 2 GiB.
                rest = rest[got:]
        if rest:
            raise OSError("the temporary file of this trace was cut short")
        return read_only(content)


def _owner(array: Array) -> Array:
    """The array whose memory a view lies in. A strided view has an object that is no array between the two."""
    base = array.base
    while base is not None:
        if isinstance(base, np.ndarray):
            array = base
        base = getattr(base, "base", None)
    return array
