"""Where recorded tensors are kept: in memory up to a budget, and past it in a temporary file.

The budget is for all traces of the process together. While a run goes on, its limits hold, and the oldest tensors move
first, whichever trace they belong to.

Reshape, Transpose and Slice give views, so several tensors can lie in one buffer. It is the buffer that is counted and
moved, and each tensor comes back as the same view of it. That keeps results bit for bit the same at any budget, since
a float sum depends on the layout of its operand.

Tensors hold their Store and nothing else does for long, so memory and disk are given back as soon as a trace goes. No
Python code runs at that moment, as Python would swallow an interrupt that came during it.
"""

import gc
import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import IO, Any

import numpy as np

from workbench.graph.dtypes import Array, read_only
from workbench.graph.graph import Graph
from workbench.graph.nesting import bodies_of
from workbench.graph.order import reachable
from workbench.graph.values import Lazy, SharedSequence, as_operand, loaded
from workbench.limits import Limits
from workbench.text import byte_size

_SMALL_BYTES = 1024  # Keeping track of a smaller buffer would take as much memory as it has.
_SHARE_LEFT_IN_MEMORY = 31 / 32  # Of the budget, after making room, so that the next node need not make more.
_SHARE_OF_DISK_FOR_ONE_RUN = 3 / 4  # After a loop that never ended, there must be room to run the mended model.


class OutOfRoom(OSError):
    """Memory and disk are both used up. Its text says why, and what to do."""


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
    """The tensors of one run, and of the runs inside it. What the graph itself holds stays as it is."""

    def __init__(self, limits: Limits, graph: Graph | None = None) -> None:
        self._limits = limits
        self._graph = graph
        self._buffers: dict[int, weakref.ref[_Buffer]] = {}  # By the id of the array that owns the memory.
        self._in_memory: deque[tuple[weakref.ref[_Buffer], int]] = deque()  # With sizes, oldest first.
        self._file: IO[bytes] | None = None
        self.bytes_in_memory = 0
        self.bytes_on_disk = 0

    def keep(self, value: Any) -> Any:
        """What to hold in place of a value. `loaded` gives the value back."""
        if type(value) is not np.ndarray:
            return self._keep_items(as_operand(value)) if isinstance(value, list | SharedSequence) else value
        owner = value if value.base is None else _owner(value)
        if owner.nbytes < _SMALL_BYTES or id(owner) in self._graphs_own or owner.dtype.hasobject:
            return value
        if not value.size or not (owner.base is None or owner.flags.forc):  # Another library's memory may have gaps.
            return self.keep(read_only(value.copy("K")))
        known = self._buffers.get(id(owner))
        buffer = known() if known else None
        if buffer is None or buffer.owner() is not owner:
            buffer = _Buffer(owner, self)
            self._buffers[id(owner)] = weakref.ref(buffer)
            self._count(buffer, owner.nbytes)
        return buffer if value is owner else _View(buffer, value, value.ctypes.data - owner.ctypes.data)

    def make_room(self) -> None:
        """Moves the oldest tensors to disk until the rest fit the budget. If that raises OutOfRoom, nothing is lost."""
        if _PROCESS.most_in_memory > self._limits.memory_bytes:
            try:
                _PROCESS.make_room(self, self._limits)
            except OutOfRoom:
                gc.collect()  # A trace that is no longer used may still lie in a cycle of the user's objects.
                _PROCESS.make_room(self, self._limits)

    @cached_property
    def _graphs_own(self) -> dict[int, Array]:
        """The memory of weights and attributes, by id. Moving it to disk would free nothing."""
        graphs = reachable([self._graph] if self._graph else [], lambda g: [b for n in g.nodes for b in bodies_of(n)])
        values = [value for graph in graphs for value in graph.weights.values()]
        values += [value for graph in graphs for node in graph.nodes for value in node.attributes.values()]
        return {id(owner): owner for owner in (_owner(value) for value in values if isinstance(value, np.ndarray))}

    def _keep_items(self, sequence: SharedSequence) -> SharedSequence:
        """In place, so that every sequence which shares a piece lets go of its arrays."""
        if not sequence.is_kept:
            for part in sequence.parts:
                self._keep_items(part)
            sequence.item, sequence.is_kept = self.keep(sequence.item), True
        return sequence

    def _count(self, kept: "_Buffer", size: int) -> None:
        with _PROCESS.lock:
            if not self._in_memory:
                _PROCESS.stores.setdefault(weakref.ref(self, _PROCESS.stores.pop))
            self._in_memory.append((weakref.ref(kept), size))
            self.bytes_in_memory += size
            _PROCESS.most_in_memory += size

    def _write(self, array: Array) -> int:
        """Gives its position. The file has no name, so the system removes it however the process ends."""
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="workbench-", buffering=0)  # noqa: SIM115
            close_with(self, self._file)
        self._file.seek(position := self.bytes_on_disk)
        rest = _memory(array)
        while rest:
            rest = rest[self._file.write(rest) :]
        self.bytes_on_disk += array.nbytes
        return position

    def _read(self, position: int, into: Array) -> None:
        file: Any = self._file
        file.seek(position)
        rest = _memory(into)
        while rest and (got := file.readinto(rest)):  # One call reads at most 2 GiB.
            rest = rest[got:]
        if rest:
            raise OSError("the temporary file of this trace was cut short")


class _Process:
    """All stores of the process. Its lock guards their counts and their files."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self.lock = threading.RLock()
        self.stores: dict[weakref.ref[Store], None] = {}  # Oldest first.
        self.most_in_memory = 0  # Traces that have gone are taken off only when this passes a budget.

    def make_room(self, running: Store, limits: Limits) -> None:
        with self.lock:
            stores = [store for reference in list(self.stores) if (store := reference())]
            self.most_in_memory = sum(store.bytes_in_memory for store in stores)
            try:
                if self.most_in_memory > limits.memory_bytes:
                    self._move_to_disk(stores, running, limits)
            except OSError as error:
                if self.most_in_memory > limits.memory_bytes:
                    raise OutOfRoom(
                        f"the tensors of all traces take more than {byte_size(limits.memory_bytes)} of memory, and no "
                        f"more can go to disk ({error.strerror or error}). Check that every loop ends, drop traces "
                        "that you no longer need (in a notebook, also with %reset -f out), set TMPDIR to a larger "
                        "disk, or pass limits=wb.Limits(memory_bytes=..., disk_bytes=...)."
                    ) from None

    def _move_to_disk(self, stores: list[Store], running: Store, limits: Limits) -> None:
        on_disk = sum(store.bytes_on_disk for store in stores)
        limit = min(limits.disk_bytes, (shutil.disk_usage(tempfile.gettempdir()).free + on_disk) // 2)
        reason = f"{byte_size(limit)} is {'the limit' if limit == limits.disk_bytes else 'half of the free space'}"
        for store in stores:
            while store._in_memory and self.most_in_memory > limits.memory_bytes * _SHARE_LEFT_IN_MEMORY:
                reference, size = store._in_memory[0]
                if (kept := reference()) is not None:
                    if on_disk + size > limit:
                        raise OSError(reason)
                    if store is running and store.bytes_on_disk + size > limit * _SHARE_OF_DISK_FOR_ONE_RUN:
                        raise OSError(f"{reason}, and one run may take {_SHARE_OF_DISK_FOR_ONE_RUN:.0%} of that")
                    kept.leave_memory()
                    on_disk += size
                store.bytes_in_memory -= size
                self.most_in_memory -= size
                store._in_memory.popleft()


_PROCESS = _Process()
if hasattr(os, "register_at_fork"):  # A forked child must not write to its parent's files.
    os.register_at_fork(after_in_child=_PROCESS.start)


class _Buffer(Lazy):
    """An array that owns its memory."""

    __slots__ = ("__weakref__", "_array", "_dtype", "_position", "_store", "_strides", "owner", "shape")
    shape: tuple[int, ...]

    def __init__(self, owner: Array, store: Store) -> None:
        self.shape, self._dtype, self._strides = owner.shape, owner.dtype, owner.strides
        self.owner = weakref.ref(read_only(owner))  # It stays in memory for as long as somebody holds a view of it.
        self._array: Array | None = owner
        self._store = store
        self._position = 0

    def load(self) -> Array:
        owner = self.owner()
        if owner is None:
            owner = np.ndarray(self.shape, self._dtype, strides=self._strides)
            with _PROCESS.lock:
                self._store._read(self._position, owner)
            self.owner = weakref.ref(read_only(owner))
            self._store._buffers[id(owner)] = weakref.ref(self)
        return owner

    def leave_memory(self) -> None:
        self._position = self._store._write(self.load())
        self._array = None


class _View(Lazy):
    __slots__ = ("_buffer", "_layout", "shape")
    shape: tuple[int, ...]

    def __init__(self, buffer: _Buffer, view: Array, offset: int) -> None:
        self.shape = view.shape
        self._buffer = buffer
        self._layout = view.dtype, offset, view.strides

    def load(self) -> Array:
        dtype, offset, strides = self._layout
        return np.ndarray(self.shape, dtype, self._buffer.load().ravel("K").view(np.uint8), offset, strides)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _View) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple[object, ...]:
        return self._buffer, self.shape, self._layout


_CLOSERS: dict[weakref.ref[Any], weakref.ref[Any]] = {}


def close_with(holder: object, file: IO[bytes]) -> None:
    """Closes a file when its holder goes. Unlike `weakref.finalize`, it runs no Python code then."""
    # A callback is called only if its reference is still alive. The key's, which is called last, clears the entry.
    key = weakref.ref(holder, _CLOSERS.pop)
    _CLOSERS[key] = weakref.ref(holder, partial(file.__exit__, None, None))


def _memory(owner: Array) -> memoryview:
    return owner.ravel("K").view(np.uint8).data  # No copy, as an owner has no gaps.


def _owner(array: Array) -> Array:
    """The array whose memory a view lies in. A strided view has an object that is no array between the two."""
    base = array.base
    while base is not None:
        if isinstance(base, np.ndarray):
            array = base
        base = getattr(base, "base", None)
    return array
