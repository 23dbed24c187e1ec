"""Tensor files: reading .npz, .npy and ONNX .pb files and folders of them, and writing .npz. Nothing is unpickled."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from workbench.errors import WorkbenchError
from workbench.formats.archives import Archive, whole_archive
from workbench.formats.files import reading, replacing, user_path
from workbench.formats.signatures import HEAD_BYTES, is_trace, what_it_is
from workbench.graph.dtypes import Array, is_float, require_plain
from workbench.graph.from_protos import MissingWeights, inline_tensor
from workbench.graph.graph import Declaration
from workbench.graph.node import EMPTY
from workbench.text import count, names, printable, quoted

_NUMPY = (b"PK", b"\x93NUMPY")
_HOW_TO_SAVE = "Save arrays with np.savez(file, name=array)"


def read_tensors(
    source: str | os.PathLike[str], expected: Mapping[str, Declaration] = EMPTY, role: str = "input"
) -> dict[str, Any] | Array:
    """Name → array, or the one array of a file that gives it no name.

    `expected` are the model's inputs or outputs, in order, for tensors that have a position and no name. `role` says
    which files of a folder are meant.
    """
    path = user_path(source, "Reading tensors")
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir can raise.)
        return _folder(path, expected, role)
    with reading(path), path.open("rb") as file:
        head = file.read(HEAD_BYTES)
        file.seek(0)
        if head.startswith(_NUMPY) and b"data.pkl" not in head and not is_trace(head):
            return _numpy(file, path, expected)
    if len(expected) == 1:
        return {name: _protobuf(path, declared)[1] for name, declared in expected.items()}
    name, value = _protobuf(path, Declaration())
    return {name: value} if name else value


def _numpy(file: IO[bytes], path: Path, expected: Mapping[str, Declaration]) -> dict[str, Any] | Array:
    what, arrays = quoted(str(path)), {}
    is_archive = file.read(2) == b"PK"
    file.seek(0)
    try:
        if not is_archive:
            return _array(file, what)
        archive = whole_archive(file)
        for entry in archive.infolist():  # Not by name, since a damaged name may be that of another entry.
            with archive.open(entry) as part:
                name = entry.filename.removesuffix(".npy")
                if not (entry.is_dir() or name.startswith("__MACOSX/")):  # Zipping a folder by hand adds these.
                    arrays[name] = _array(part, f"{quoted(name)} in {what}")
    except WorkbenchError:
        raise
    except Exception as error:  # A damaged file trips zipfile, zlib and NumPy in many ways.
        reason = f"it is cut short or damaged ({printable(str(error)[:200])})"
        if "allow_pickle" in str(error):
            reason = f"it holds Python objects, which are never unpickled. {_HOW_TO_SAVE}"
        raise WorkbenchError(f"Cannot read the tensors in {what}: {reason}.") from error
    if expected and list(arrays) == [f"arr_{index}" for index in range(len(expected))] and "arr_0" not in expected:
        return dict(zip(expected, arrays.values(), strict=True))  # As np.savez names what it is given by position.
    return arrays


def _array(file: IO[bytes], what: str) -> Array:
    array: Array = np.lib.format.read_array(file, allow_pickle=False)
    if file.read(1):  # An archive compares its checksum only at the end.
        raise WorkbenchError(f"Cannot read {what}: more follows its array, so it is damaged or was saved to twice.")
    try:
        require_plain(array.dtype)
    except ValueError as error:
        raise WorkbenchError(f"Cannot read {what}: {error}.") from error
    return array if array.dtype.isnative else array.byteswap(inplace=True).view(array.dtype.newbyteorder())


def _folder(folder: Path, expected: Mapping[str, Declaration], role: str) -> dict[str, Any]:
    numbered = {int(m[1]): file for file in folder.glob("*.pb") if (m := re.fullmatch(rf"{role}_(\d+)\.pb", file.name))}
    if not numbered and (arrays := [file for file in sorted(folder.glob("*.npy")) if file.stem in expected]):
        return {file.stem: read_tensors(file) for file in arrays}
    if not numbered:
        sets = sorted(str(inner) for inner in folder.glob("test_data_set*"))
        hint = f"Name one of its data sets: {names(sets)}." if sets else "Name a .npz, .npy or .pb file."
        raise WorkbenchError(
            f"The folder {quoted(str(folder))} has no {role}_0.pb, and no .npy named after an {role}. {hint}"
        )
    order, declarations = dict(enumerate(expected)), dict(enumerate(expected.values()))
    found = {at: _protobuf(numbered[at], declarations.get(at, Declaration())) for at in sorted(numbered)}
    by_name = dict(found.values())
    if len(by_name) == len(found) and "" not in by_name and (not expected or not by_name.keys().isdisjoint(expected)):
        return by_name
    if max(found) >= len(order):
        raise WorkbenchError(
            f"{quoted(str(numbered[max(found)]))} names no {role} of the model, which has {count(len(order), role)}."
        )
    return {order[at]: value for at, (_, value) in found.items()}


def _protobuf(path: Path, declared: Declaration) -> tuple[str, Any]:
    """Protobuf's bytes do not say what they are, so the model's declaration does."""
    with reading(path):
        content = path.read_bytes()
    kind = declared.container.WhichOneof("value") if declared.container else "tensor_type"
    try:
        message = _MESSAGES.get(kind, onnx.TensorProto).FromString(content)
        if isinstance(message, onnx.TensorProto) and not message.data_type:
            raise DecodeError
        return message.name, _value(message)
    except (DecodeError, MissingWeights) as error:
        what = "it is damaged, or is a model" if content[:1] == b"\x08" else what_it_is(content)
        raise WorkbenchError(
            f"{quoted(str(path))} is no .npz, .npy or ONNX tensor file: {what}. {_HOW_TO_SAVE}."
        ) from error


_MESSAGES: dict[str, Any] = {"sequence_type": onnx.SequenceProto, "optional_type": onnx.OptionalProto}


def _value(message: Any) -> Any:
    if isinstance(message, onnx.SequenceProto):
        return [*map(_value, message.tensor_values or message.sequence_values)]
    if isinstance(message, onnx.OptionalProto):
        held = [field for field in ("tensor_value", "sequence_value") if message.HasField(field)]
        return _value(getattr(message, held[0])) if held else None
    return inline_tensor(message)


def require_array(name: str, value: Any) -> None:
    if not isinstance(value, np.ndarray):
        raise WorkbenchError(f"{quoted(name)} is a sequence, a map or an optional, which a .npz cannot hold.")


def write_npz(path: Path, arrays: Iterable[tuple[str, Any]], comment: bytes = b"") -> None:
    """Unlike np.savez, it takes any name, and the arrays one at a time. Types that NumPy lacks are widened, exactly."""
    with replacing(path) as file, Archive(file, "w") as archive:
        archive.comment = comment
        for name, array in arrays:
            require_array(name, array)
            if array.dtype == object:
                array = array.astype(str)
            elif array.dtype.type.__module__ != "numpy":
                array = array.astype(np.float32 if is_float(array.dtype) else np.int8)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
