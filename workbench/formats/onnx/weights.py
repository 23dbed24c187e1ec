"""ONNX tensors as read-only arrays, from the model's own file or from the files beside it.

Each is read once, straight into its array. Nothing is mapped: a mapped array would change with its file, and end the
process if the file were cut.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from io import BufferedIOBase
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx

from workbench.errors import WorkbenchError
from workbench.formats.onnx.wire import Span
from workbench.formats.signatures import HEAD_BYTES, LFS_POINTER, what_it_is
from workbench.graph.dtypes import Array, from_onnx, is_packed, read_only
from workbench.graph.from_protos import MissingWeights, inline_tensor
from workbench.text import quoted

_STORED_BY_HASH = re.compile(r"blobs/([0-9a-f]{2}/)?[0-9a-f]{40,64}|\.git/(modules/.+/)?annex/objects/.+")
"""Where Hugging Face's cache and git-annex keep the files that they link to."""
_MOST_OVERLAP = 4  # Tensors that overlap in their file are each read, so a small file could fill the memory.


class Weights:
    """Reads the tensors of one model. `spans` say where in `file` those lie that were left out of its message."""

    def __init__(self, path: Path | None, file: BufferedIOBase | None = None, spans: Mapping[bytes, Span] = {}) -> None:
        self._located: dict[str, Path] = {}  # By the location that the model gives.
        self.path = path
        self._file = file
        self._spans = spans
        self._contents: dict[tuple[Path, Span], Array] = {}  # Tied weights may share their bytes.
        self._bytes_read: Counter[Path] = Counter()

    @property
    def files(self) -> tuple[Path, ...]:
        """The model's own, and those that its tensors have named so far."""
        return tuple(file.absolute() for file in (self.path, *self._located.values()) if file)

    def __call__(self, tensor: onnx.TensorProto) -> Array:
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return _from_bytes(tensor, self._external(tensor))
            if self._file and self._spans and (span := self._spans.get(tensor.raw_data)):
                return _from_bytes(tensor, _content(self._file, span))
        except (ValueError, TypeError) as error:
            raise WorkbenchError(f"The tensor {quoted(tensor.name)} is damaged: {error}.") from error
        return inline_tensor(tensor)

    def _external(self, tensor: onnx.TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = os.fsdecode(entries.get("location", ""))  # Protobuf hands over bytes for a name that is not UTF-8.
        if location not in self._located:
            self._located[location] = self._locate(tensor.name, location)
        path, dtype, offset = self._located[location], from_onnx(tensor.data_type), int(entries.get("offset", 0))
        size = self._size(path)
        usual = size - offset if is_packed(dtype) else math.prod(tensor.dims) * dtype.itemsize
        length = int(entries.get("length", 0)) or usual
        if offset < 0 or length < 0:
            raise ValueError(f"it is said to take {length} bytes from byte {offset} of {quoted(location)}")
        if offset + length > size:
            raise MissingWeights(f"{quoted(str(path))} is cut short: it ends after {size:,} bytes. Fetch it again.")
        if (path, span := (offset, length)) not in self._contents:
            self._bytes_read[path] += length
            if self._bytes_read[path] > _MOST_OVERLAP * size:
                raise ValueError(f"it and other tensors take {quoted(location)} over {_MOST_OVERLAP} times")
            with path.open("rb") as file:
                self._contents[path, span] = _content(file, span)
        return self._contents[path, span]

    def _locate(self, name: str, location: str) -> Path:
        outside = WorkbenchError(f"The weights of {quoted(name)} are outside the model's folder: {quoted(location)}.")
        written = PureWindowsPath(location)  # It knows both kinds of slash.
        if written.anchor or ".." in written.parts:
            raise outside
        if self.path is None:
            raise MissingWeights(f"{quoted(location)} was not looked for. Load the model by its path.")
        folders = self.path.parent, self.path.resolve().parent  # The model may be a link.
        places = [folder / way for folder in folders for way in (location, written.as_posix())]
        file = next(filter(os.path.lexists, places), places[0])
        if not any(_belongs_with(Path(os.path.realpath(file)), folder.resolve()) for folder in folders):
            raise outside
        return file

    def _size(self, path: Path) -> int:
        """Of a file that can be read, and that holds weights."""
        what = quoted(str(path))
        try:
            if path.exists() and not path.is_file():
                raise MissingWeights(f"{what} is no ordinary file.")
            with path.open("rb") as file:
                if (head := file.read(HEAD_BYTES)).startswith(LFS_POINTER):
                    raise MissingWeights(f"{what} holds no weights: {what_it_is(head)}.")
                return os.fstat(file.fileno()).st_size
        except OSError as error:
            remedy = "Fetch the file that it links to" if os.path.islink(path) else "Put it beside the model"  # noqa: PTH114
            raise MissingWeights(f"{what} cannot be read: {error.strerror}. {remedy}.") from error


def _belongs_with(file: Path, folder: Path) -> bool:
    """Whether a file is in a model's folder, or in the store of a cache or repository that the folder is part of."""
    ways = (file.relative_to(above).as_posix() for above in folder.parents if file.is_relative_to(above))
    return file.is_relative_to(folder) or any(map(_STORED_BY_HASH.fullmatch, ways))


def _content(file: BufferedIOBase, span: Span) -> Array:
    content = np.empty(span[1], np.uint8)
    file.seek(span[0])
    if file.readinto(content.data) != span[1]:
        raise ValueError("its file was cut while it was read")
    return read_only(content)


def _from_bytes(tensor: onnx.TensorProto, content: Array) -> Array:
    dtype = from_onnx(tensor.data_type)
    if is_packed(dtype) or min(tensor.dims, default=0) < 0:
        parts = {"name": tensor.name, "dims": tensor.dims, "data_type": tensor.data_type}
        return inline_tensor(onnx.TensorProto(**parts, raw_data=content.tobytes()))  # type: ignore[arg-type]
    return content.view(dtype).reshape(tensor.dims)
