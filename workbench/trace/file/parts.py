"""The parts of a trace file, each checked as it is read."""

import errno
import json
import math
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.formats.archives import whole_archive
from workbench.formats.files import head_of, reading
from workbench.formats.signatures import is_model, what_it_is
from workbench.graph.dtypes import Array, DType, read_only
from workbench.graph.values import Lazy
from workbench.limits import Limits
from workbench.text import byte_size, printable, quoted
from workbench.trace.file.records import FORMAT, FREE_BYTES, MANIFEST, MOST_EXPANSION, MOST_JSON_BYTES, VERSION
from workbench.trace.store import close_with

_HEADER_READERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


class Parts:
    """An open trace file. It is closed when the last thing that was read from it is dropped."""

    def __init__(self, path: Path, limits: Limits) -> None:
        self._what = quoted(str(path))
        self._limits = limits
        with reading(path):
            head = head_of(path)
        if not head.startswith(b"PK"):
            what = "it looks like an ONNX model, so open it with wb.load" if is_model(head) else what_it_is(head)
            raise WorkbenchError(f"{self._what} is no saved trace: {what}.")
        file = self._copy_of(path)
        try:
            self._archive = whole_archive(file)
        except Exception as error:  # A damaged directory trips zipfile in many ways.
            raise WorkbenchError(
                f"{self._what} is cut short or damaged. Copy it again, or save the trace again."
            ) from error
        if MANIFEST not in self._archive.NameToInfo:
            raise WorkbenchError(f"{self._what} is no saved trace: {what_it_is(head)}, with no {MANIFEST} in it.")
        with self.checked(MANIFEST):
            manifest = self.json(MANIFEST)
            if manifest["format"] != FORMAT or manifest["version"] < 1:
                raise ValueError("it names no known format")
            if manifest["version"] > VERSION:
                raise WorkbenchError(
                    f"{self._what} is a trace of format version {manifest['version']}, and this release of Workbench "
                    f"reads up to version {VERSION}. Upgrade Workbench to open it."
                )
            self.fields: dict[str, list[str]] = manifest["records"]

    def _copy_of(self, path: Path) -> IO[bytes]:
        """Parts are read when they are asked for, and by then the file may have been written over."""
        try:
            if path.stat().st_size > shutil.disk_usage(tempfile.gettempdir()).free // 2:
                raise OSError(errno.ENOSPC, "it would take over half of the free space")
            copy = tempfile.TemporaryFile(prefix="workbench-")  # noqa: SIM115
            close_with(self, copy)
            with path.open("rb") as file:
                shutil.copyfileobj(file, copy, FREE_BYTES)
            copy.flush()
        except OSError as error:
            raise WorkbenchError(
                f"Cannot open {self._what}: it is read from a temporary copy, which could not be made "
                f"({error.strerror}). Set TMPDIR to a folder with room for it."
            ) from error
        return copy

    @contextmanager
    def checked(self, name: str) -> Iterator[None]:
        """Whatever goes wrong while a part is read and understood, the file is to blame."""
        try:
            yield
        except WorkbenchError:
            raise
        except Exception as error:
            reason = printable(f"{type(error).__name__}: {error}"[:200])
            raise WorkbenchError(
                f"{self._what} is damaged in its part {name} ({reason}). Copy it again, or save the trace again."
            ) from error

    def content(self, name: str) -> bytes:
        entry = self._archive.getinfo(name)
        self._refuse_past(
            name, entry.file_size, min(MOST_JSON_BYTES, max(FREE_BYTES, MOST_EXPANSION * entry.compress_size))
        )
        with self._archive.open(entry) as part:
            return part.read(entry.file_size + 1)  # With a size, no more than that is ever unpacked.

    def json(self, name: str, decode: Callable[[dict[str, Any]], Any] | None = None) -> Any:
        return json.loads(self.content(name), object_hook=decode)

    def require(self, name: str) -> None:
        self._archive.getinfo(name)

    def array(self, name: str, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        self._refuse_past(
            name, size, self._limits.tensor_bytes, " If it is meant, pass limits=wb.Limits(tensor_bytes=...)."
        )
        with self.checked(name), self._archive.open(name) as part:
            stored_shape, by_column, stored = _HEADER_READERS[np.lib.format.read_magic(part)[0]](part)
            whole = part.tell() + size == self._archive.getinfo(name).file_size
            if (
                stored_shape != shape
                or stored not in (dtype, f"u{min(dtype.itemsize, 8)}")
                or dtype.hasobject
                or not whole
            ):
                raise ValueError("it does not hold the array that the trace describes")
            content = np.empty(size, np.uint8)
            for start in range(0, size, FREE_BYTES):  # The checksum is compared when the last byte is read.
                content[start : start + FREE_BYTES] = np.frombuffer(part.read(FREE_BYTES), np.uint8)
            return np.ndarray(shape, dtype, read_only(content), order="F" if by_column else "C")

    def _refuse_past(self, name: str, size: int, limit: float, remedy: str = "") -> None:
        if size > limit:
            raise WorkbenchError(
                f"The part {name} of {self._what} is too large: it would take {byte_size(size)}, past the limit of "
                f"{byte_size(limit)}.{remedy}"
            )


class SavedArray(Lazy):
    """Read when it is asked for, and again once nobody holds it."""

    __slots__ = ("_dtype", "_latest", "_name", "_parts", "shape")
    shape: tuple[int, ...]

    def __init__(self, parts: Parts, number: int, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape = shape
        self._parts = parts
        self._name = f"arrays/{number}.npy"
        self._dtype = dtype
        self._latest: weakref.ref[Array] | None = None
        parts.require(self._name)
        if not (isinstance(dtype, np.dtype) and all(type(size) is int and size >= 0 for size in shape)):
            raise ValueError("an array has no valid shape and dtype")

    def load(self) -> Array:
        array = self._latest() if self._latest else None
        if array is None:
            array = self._parts.array(self._name, self.shape, self._dtype)
            self._latest = weakref.ref(array)
        return array
