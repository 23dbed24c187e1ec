"""`wb.load`: opening an ONNX model."""

import io
import mmap
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from workbench.errors import WorkbenchError
from workbench.formats.files import reading, user_path
from workbench.formats.onnx.weights import Weights
from workbench.formats.onnx.wire import parse_model
from workbench.formats.signatures import what_it_is
from workbench.graph.collector import few_collections
from workbench.graph.graph import Graph
from workbench.graph.nesting import bodies_of, check_limits, checked_extent
from workbench.graph.order import reachable
from workbench.graph.reading import MissingWeights, Reader, Scope, detached, opsets_of
from workbench.limits import MOST_NESTING
from workbench.text import quoted

_HEADER_FIELDS = ("ir_version", "producer_name", "producer_version", "domain", "model_version", "doc_string")
_HINTS = {
    "state_dict": " Open a PyTorch module with wb.from_torch(module, args).",
    "model_proto": " Pass its model_proto.",
    "initializer": " Wrap it with onnx.helper.make_model.",
    "getvalue": " Pass its getvalue().",
    "read": " Pass its path.",
}


def load(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> Graph:
    """Open an ONNX model from a path, from its bytes, or from an `onnx.ModelProto`.

    A model that is wrong still opens, so that it can be drawn and run up to its fault. A file that is no ONNX model
    raises WorkbenchError. Weights in external files are mapped into memory, so leave those files as they are.
    """
    if isinstance(source, onnx.ModelProto):
        return _graph(source, Weights(None), "This model")
    if isinstance(source, bytes | bytearray | memoryview):
        content = bytes(source)
        return _read(content, io.BytesIO(content), None)
    if not isinstance(source, str | os.PathLike):
        hint = next((hint for attribute, hint in _HINTS.items() if hasattr(source, attribute)), "")
        raise WorkbenchError(f"load takes a path, bytes or an onnx.ModelProto, not {type(source).__name__}.{hint}")
    path = user_path(source, "load")
    with reading(path, holding="*.onnx"), path.open("rb") as file:
        if not path.stat().st_size:
            return _read(b"", file, path)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
            return replace(_read(mapping, file, path), name=path.name)


def _read(content: Any, file: io.BufferedIOBase, path: Path | None) -> Graph:
    what, head = quoted(str(path)) if path else "These bytes", content[:512]
    try:
        model, spans = parse_model(content)
    except DecodeError as error:
        if head[:1] == b"\x08" and "depth" in str(error).lower():
            check_limits(0, MOST_NESTING + 1)
        model, spans = onnx.ModelProto(), {}
    if not (model.graph.node or model.graph.output):
        raise WorkbenchError(f"{what} cannot be opened as an ONNX model: {what_it_is(head)}.")
    if not model.opset_import and model.ir_version >= 3:
        raise WorkbenchError(f"{what} cannot be opened as an ONNX model: it names no opset, so it may be cut short.")
    if isinstance(content, mmap.mmap):
        content.close()  # Its pages would count as ours, beside the arrays.
    return _graph(model, Weights(path, file, spans), what)


def _graph(model: onnx.ModelProto, weights: Weights, what: str) -> Graph:
    try:
        with few_collections():
            graph = Reader(weights, model.functions).graph(model.graph, Scope(opsets_of(model.opset_import)))
        _check_text(graph)
        functions = tuple(map(detached, model.functions))
        graph = replace(graph, functions=functions, header=_header(model), mapped_files=weights.mapped)
    except MissingWeights as missing:
        raise WorkbenchError(f"{what} has a sparse weight that could not be loaded: {missing}") from missing
    except KeyError as error:
        raise WorkbenchError(
            f"{what} has a tensor of element type {error}, which is unknown. It is damaged, or needs a newer onnx."
        ) from error
    except (TypeError, ValueError) as error:
        raise WorkbenchError(f"{what} cannot be opened as an ONNX model: it is damaged ({error}).") from error
    checked_extent(graph)
    return graph


def _check_text(graph: Graph) -> None:
    """Protobuf hands over bytes where a name is not UTF-8, and joining refuses those."""
    try:
        for part in reachable([graph], lambda outer: [body for node in outer.nodes for body in bodies_of(node)]):
            for node in part.nodes:
                "".join((node.name, node.op, node.domain, node.overload, *node.inputs, *node.outputs, *node.attributes))
            sizes = (size for declared in part.declared.values() for size in declared.shape or ())
            axes = (size for size in sizes if not isinstance(size, int | None))
            "".join((part.name, *part.sources, *part.outputs, *part.opsets, *axes))
    except TypeError as error:
        raise ValueError("a name is not UTF-8 text") from error


def _header(model: onnx.ModelProto) -> onnx.ModelProto:
    header = onnx.ModelProto(**{name: getattr(model, name) for name in _HEADER_FIELDS if model.HasField(name)})
    header.metadata_props.extend(model.metadata_props)
    header.graph.name = model.graph.name
    header.graph.metadata_props.extend(model.graph.metadata_props)
    if model.graph.doc_string:
        header.graph.doc_string = model.graph.doc_string
    return header
