"""What the user feeds, as read-only copies in the dtypes that the model declares."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import onnx

from workbench.dims.dims import declaration, source_name
from workbench.errors import WorkbenchError
from workbench.formats.tensors import read_tensors
from workbench.graph.dtypes import converted, from_onnx
from workbench.graph.graph import Graph
from workbench.text import count, names, quoted


def fed_inputs(graph: Graph, inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, str | os.PathLike):
        inputs = read_tensors(inputs, {name: declaration(graph, name) for name in graph.inputs})
        if isinstance(inputs, dict) and inputs.keys() >= set(graph.inputs):  # A sample may hold its results too.
            inputs = {name: each for name, each in inputs.items() if name in graph.sources or name not in graph.outputs}
    if _are_arguments(graph, inputs):
        inputs = dict(zip(graph.inputs, inputs, strict=True))
    if not isinstance(inputs, Mapping):
        if len(graph.inputs) != 1:
            raise WorkbenchError(
                f"The model has {count(len(graph.inputs), 'input')}, so pass a dict from names to arrays. "
                f"Its inputs are {names(graph.inputs, most=30) or 'none'}."
            )
        inputs = {graph.inputs[0]: inputs}
    named = {source_name(graph, name): value for name, value in inputs.items()}
    return {name: _as_declared(graph, name, value) for name, value in named.items()}


def _are_arguments(graph: Graph, inputs: Any) -> bool:
    """One array per input, as a PyTorch module is called with, and not the rows of one input."""
    if not isinstance(inputs, tuple | list) or len(inputs) != len(graph.inputs):
        return False
    return len(inputs) != 1 or getattr(inputs[0], "ndim", 0) == len(declaration(graph, graph.inputs[0]).shape or ()) > 0


def _as_declared(graph: Graph, name: str, value: Any) -> Any:
    declared, what = declaration(graph, name), f"The input {quoted(name)}"
    if isinstance(value, os.PathLike) or (isinstance(value, str) and declared.dtype != object):
        stored = read_tensors(value, {name: declared})
        if isinstance(stored, dict) and name not in stored:
            raise WorkbenchError(f"{quoted(str(value))} holds {names(stored) or 'nothing'}, and no {quoted(name)}.")
        value = stored[name] if isinstance(stored, dict) else stored
    if declared.container is not None:
        return _contained(declared.container, value, what)
    if value is None:
        raise WorkbenchError(f"{what} is None. Give it an array, or leave it out.")
    return converted(value, declared.dtype, what)


def _contained(kind: onnx.TypeProto, value: Any, what: str) -> Any:
    """A sequence is a list, an empty optional is None, and a map is a dict."""
    if kind.HasField("optional_type"):
        return None if value is None else _contained(kind.optional_type.elem_type, value, what)
    if kind.HasField("sequence_type"):
        if not isinstance(value, list | tuple):
            raise WorkbenchError(f"{what} is a sequence, so it takes a list, not {type(value).__name__}.")
        return [_contained(kind.sequence_type.elem_type, item, what) for item in value]
    if kind.HasField("map_type"):
        return copy.copy(value)
    return converted(value, from_onnx(kind.tensor_type.elem_type) if kind.tensor_type.elem_type else None, what)
