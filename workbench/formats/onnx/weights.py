"""ONNX tensors as read-only arrays: from the model's own file, or mapped from the files beside it."""

import math
import mmap
import os
from collections.abc import Mapping
from io import BufferedIOBase
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx

from workbench.errors import WorkbenchError
from workbench.formats.onnx.wire import Span
from workbench.formats.signatures import LFS_POINTER, what_it_is
from workbench.graph.dtypes import Array, from_onnx, is_packed, read_only
from workbench.graph.graph import Graph
from workbench.graph.reading import MissingWeights, inline_tensor
from workbench.text import quoted


class Weights:
    """Reads the tensors of one model. `mapped` describes the external files as they were when they were opened."""

    def __init__(self, path: Path | None, file: BufferedIOBase | None = None, spans: Mapping[str, Span] | None = None):
        self.mapped: dict[str, os.stat_result] = {}
        self._path = path
        self._file = file
        self._spans = {key.encode(): span for key, span in (spans or {}).items()}
        self._contents: dict[str, mmap.mmap | bytes] = {}

    def __call__(self, tensor: onnx.TensorProto) -> Array:
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return _from_bytes(tensor, self._external(tensor))
            if self._file and self._spans and (span := self._spans.get(tensor.raw_data)):
                content = np.empty(span[1], np.uint8)
                self._file.seek(span[0])
                if self._file.readinto(content.data) != span[1]:
                    raise ValueError("the file changed while it was read")
                return _from_bytes(tensor, content)
        except (ValueError, TypeError) as error:
            raise WorkbenchError(f"The tensor {quoted(tensor.name)} is damaged: {error}.") from error
        return inline_tensor(tensor)

    def _external(self, tensor: onnx.TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location not in self._contents:
            self._contents[location] = self._map(self._locate(tensor.name, location))
        content, dtype = self._contents[location], from_onnx(tensor.data_type)
        offset = int(entries.get("offset", 0))
        usual = len(content) - offset if is_packed(dtype) else math.prod(tensor.dims) * dtype.itemsize
        length = int(entries.get("length", 0)) or usual
        if offset < 0 or length < 0:
            raise ValueError(f"it is said to take {length} bytes from byte {offset} of {quoted(location)}")
        if offset + length > len(content):
            raise MissingWeights(
                f"{quoted(location)} is cut short: it has {len(content):,} bytes, and needs {offset + length:,}. "
                "Fetch it again."
            )
        return np.frombuffer(content, np.uint8, length, offset)

    def _locate(self, name: str, location: str) -> Path:
        outside = WorkbenchError(f"The weights of {quoted(name)} are outside the model's folder: {quoted(location)}.")
        written = PureWindowsPath(location)  # It knows both kinds of slash.
        if written.anchor or ".." in written.parts:
            raise outside
        if self._path is None:
            raise MissingWeights(
                f"it is stored in {quoted(location)}. Load the model by its path, so that this is found."
            )
        file = self._path.parent / location
        # A download cache links both the model and its weights into one other folder.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        if not any(Path(os.path.realpath(file)).is_relative_to(folder) for folder in folders):
            raise outside
        return file

    def _map(self, path: Path) -> mmap.mmap | bytes:
        try:
            if path.exists() and not path.is_file():
                raise MissingWeights(f"{quoted(str(path))} is no ordinary file.")
            with path.open("rb") as file:
                if (head := file.read(512)).startswith(LFS_POINTER):
                    raise MissingWeights(f"{quoted(str(path))} holds no weights: {what_it_is(head)}.")
                status = os.fstat(file.fileno())
                # Every mapping keeps a file open, and some exporters write one file per tensor.
                if not head or len(self.mapped) >= _MOST_FILES_MAPPED:
                    return head + file.read()
                self.mapped[str(path.absolute())] = status
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise MissingWeights(f"{quoted(str(path))}: {error.strerror}. Put it beside the model.") from error


_MOST_FILES_MAPPED = 128


def _from_bytes(tensor: onnx.TensorProto, content: Array) -> Array:
    dtype = from_onnx(tensor.data_type)
    if is_packed(dtype) or min(tensor.dims, default=0) < 0:
        parts = {"name": tensor.name, "dims": tensor.dims, "data_type": tensor.data_type}
        return inline_tensor(onnx.TensorProto(**parts, raw_data=content.tobytes()))  # type: ignore[arg-type]
    array = read_only(content).view(dtype).reshape(tensor.dims)
    return array if array.flags.aligned else read_only(array.copy())  # BLAS would copy it on every use.


def check_unchanged(graph: Graph) -> None:
    """A mapped file that was written over would give other weights, or end the process."""
    for path, then in graph.mapped_files.items():
        try:
            now = Path(path).stat()
        except OSError:  # The mapping outlives the file's name.
            continue
        if os.path.samestat(then, now) and (then.st_size, then.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            raise WorkbenchError(f"The weights in {quoted(path)} have changed since they were loaded. Load them again.")
