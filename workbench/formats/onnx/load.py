"""`wb.load`: opening an ONNX model."""

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.formats.files import reading, user_path
from workbench.formats.onnx.weights import Weights
from workbench.formats.onnx.wire import parse_model
from workbench.formats.signatures import HEAD_BYTES, what_it_is
from workbench.graph.checks import read_too_early
from workbench.graph.from_protos import MissingWeights, Reader, Scope, detached, opsets_of
from workbench.graph.graph import Graph, require_graph
from workbench.graph.learning import with_outer_weights
from workbench.graph.nesting import bodies_of, check_limits, checked_extent
from workbench.graph.order import reachable
from workbench.limits import MOST_NESTING
from workbench.text import printable, quoted
from workbench.tuning import few_collections

GraphOrPath: TypeAlias = Graph | str | os.PathLike[str]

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
    raises WorkbenchError. All weights are read into memory, so the files may change or go afterwards.
    """
    if isinstance(source, onnx.ModelProto):
        return _graph(source, Weights(None), "This model")
    if isinstance(source, bytes | bytearray | memoryview):
        return _read(io.BytesIO(source), None)
    if not isinstance(source, str | os.PathLike):
        hint = next((hint for attribute, hint in _HINTS.items() if hasattr(source, attribute)), "")
        raise WorkbenchError(f"load takes a path, bytes or an onnx.ModelProto, not {type(source).__name__}.{hint}")
    path = user_path(source, "load")
    with reading(path, holding="*.onnx"), path.open("rb") as file:
        return _read(file, path)


def as_graph(given: GraphOrPath, function: str) -> Graph:
    """The argument of a public function that takes a graph."""
    graph = load(given) if isinstance(given, str | os.PathLike) else given
    require_graph(graph, function)
    return graph


def _read(file: io.BufferedIOBase, path: Path | None) -> Graph:
    what, head = quoted(str(path)) if path else "These bytes", file.read(HEAD_BYTES)
    try:
        model, spans = parse_model(file)
    except DecodeError as error:
        if head[:1] == b"\x08" and "depth" in str(error).lower():
            check_limits(0, MOST_NESTING + 1)
        model, spans = onnx.ModelProto(), {}
    if not (model.graph.node or model.graph.output):
        raise WorkbenchError(f"{what} cannot be opened as an ONNX model: {what_it_is(head)}.")
    if not model.opset_import and model.ir_version >= 3:
        raise WorkbenchError(f"{what} cannot be opened as an ONNX model: it names no opset, so it may be cut short.")
    return _graph(model, Weights(path, file, spans), what)


def _graph(model: onnx.ModelProto, weights: Weights, what: str) -> Graph:
    try:
        with few_collections():
            model = with_outer_weights(model)
            reader = Reader(weights, model.functions)
            graph = reader.graph(model.graph, Scope(opsets_of(model.opset_import)))
        parts = reachable([graph], lambda outer: [body for node in outer.nodes for body in bodies_of(node)])
        _check_text(parts)
        warnings = tuple(Finding("graph", "warning", message) for message in _objections(parts, reader.repeated_name))
        graph = replace(
            graph,
            name=printable(weights.path.name) if weights.path else graph.name,
            functions=tuple(map(detached, model.functions)),
            header=_header(model, graph),
            files=weights.files,
            findings=(*_difference(model, graph), *warnings),
        )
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


def _difference(model: onnx.ModelProto, graph: Graph) -> Iterator[Finding]:
    """What `from_torch` found when it compared the graph with its module, unless this part lacks the node."""
    notes = {entry.key: entry.value for entry in model.metadata_props}
    node = notes.get("workbench.v1.difference.node")
    if (message := notes.get("workbench.v1.difference")) and (node is None or node in graph.by_name):
        yield Finding("graph", "error", printable(str(message)), node)
    if message := notes.get("workbench.v1.unchecked"):
        yield Finding("graph", "warning", printable(str(message)))


def _objections(parts: Sequence[Graph], repeated: str) -> Iterator[str]:
    """What runs here, and is refused elsewhere. `parts` are the graph and its bodies."""
    known = onnx.defs.C.schema_version_map()
    for domain, version in parts[0].opsets.items():
        if domain in known and version > (newest := known[domain][1]):
            yield (
                f"The model is of opset {version}{domain and f' of {domain}'}, and the installed onnx knows them only "
                f"up to {newest}. Its nodes run as of opset {newest}, which is wrong for an operator that has changed "
                "since. Upgrade onnx and Workbench."
            )
    if repeated:
        yield (
            f"Several nodes are called {quoted(repeated)}, so onnxruntime refuses the file. Here the later ones have "
            "a number added."
        )
    for part in parts:
        if early := read_too_early(part):
            refusers = "onnx.checker refuses" if part is parts[0] else "onnx.checker and onnxruntime refuse"
            yield (
                f"{early[0].title} comes before the writer of {quoted(early[1])}, which it reads, so {refusers} the "
                "file. List each node after those that it reads from."
            )
            break


def _check_text(parts: Sequence[Graph]) -> None:
    """Protobuf hands over bytes where a name is not UTF-8, and joining refuses those."""
    try:
        for part in parts:
            for node in part.nodes:
                "".join((node.name, node.op, node.domain, node.overload, *node.inputs, *node.outputs, *node.attributes))
            sizes = (size for declared in part.declared.values() for size in declared.shape or ())
            axes = (size for size in sizes if not isinstance(size, int | None))
            "".join((part.name, *part.sources, *part.outputs, *part.opsets, *axes))
    except TypeError as error:
        raise ValueError("a name is not UTF-8 text") from error


def _header(model: onnx.ModelProto, graph: Graph) -> onnx.ModelProto:
    header = onnx.ModelProto(**{name: getattr(model, name) for name in _HEADER_FIELDS if model.HasField(name)})
    header.metadata_props.extend(model.metadata_props)
    header.graph.name = model.graph.name
    header.graph.metadata_props.extend(model.graph.metadata_props)
    header.graph.value_info.extend(info for info in model.graph.value_info if info.name in graph.writer)
    if model.graph.doc_string:
        header.graph.doc_string = model.graph.doc_string
    return header
