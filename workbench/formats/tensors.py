"""Reading tensors from .npz, .npy and ONNX .pb files, and from folders of them. Nothing is unpickled."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from workbench.errors import WorkbenchError
from workbench.formats.files import reading, user_path
from workbench.formats.signatures import what_it_is
from workbench.graph.dtypes import Array
from workbench.graph.graph import Declaration
from workbench.graph.node import EMPTY
from workbench.graph.reading import MissingWeights, inline_tensor
from workbench.text import count, names, quoted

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
        head = file.read(512)
        file.seek(0)
        if head.startswith(_NUMPY) and not any(mark in head for mark in (b"data.pkl", b"trace.json")):
            return _numpy(file, path, expected)
    if len(expected) == 1:
        return {name: _protobuf(path, declared)[1] for name, declared in expected.items()}
    name, value = _protobuf(path, Declaration())
    return {name: value} if name else value


def _numpy(file: Any, path: Path, expected: Mapping[str, Declaration]) -> dict[str, Any] | Array:
    try:
        content = np.load(file, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        arrays = dict(content)
    except Exception as error:  # A damaged file trips zipfile, zlib and NumPy in many ways.
        reason = f"it is cut short or damaged ({error})"
        if "allow_pickle" in str(error):
            reason = f"it holds Python objects, which are never unpickled. {_HOW_TO_SAVE}"
        raise WorkbenchError(f"Cannot read the tensors in {quoted(str(path))}: {reason}.") from error
    if expected and list(arrays) == [f"arr_{index}" for index in range(len(expected))] and "arr_0" not in expected:
        return dict(zip(expected, arrays.values(), strict=True))  # As np.savez names what it is given by position.
    return arrays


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
