"""Reading an ONNX model into a Graph, as it is: nothing is converted, sorted or repaired."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from workbench.errors import WorkbenchError
from workbench.formats.signatures import what_it_is
from workbench.formats.weights import MissingWeights, read_sparse, read_tensor
from workbench.graph.dtypes import Array, from_onnx, is_float
from workbench.graph.graph import Declaration, Graph
from workbench.graph.names import Namespace
from workbench.graph.node import EMPTY, Node
from workbench.graph.protos import shape_from_proto
from workbench.text import quoted


def load(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> Graph:
    """Open an ONNX model from a path, from its bytes, or from an `onnx.ModelProto`.

    A model that is wrong still opens, so that it can be drawn and run up to its fault. A file that is no ONNX model
    raises WorkbenchError.
    """
    if isinstance(source, onnx.ModelProto):
        return _graph(source, source.graph.name or "model", None)
    if isinstance(source, bytes | bytearray | memoryview):
        model = _parse(bytes(source), "These bytes")
        return _graph(model, model.graph.name or "model", None)
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(f"load takes a path, bytes or an onnx.ModelProto, not {type(source).__name__}.")
    path = Path(source).expanduser()
    try:
        model = _parse(path.read_bytes(), quoted(str(path)))
    except OSError as error:
        raise WorkbenchError(f"Cannot read {quoted(str(path))}: {error.strerror}.") from error
    return _graph(model, path.name, path.parent)


def _parse(content: bytes, what: str) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        model = None
    if model is None or not (model.graph.node or model.graph.output):
        raise WorkbenchError(f"{what} cannot be opened as an ONNX model: {what_it_is(content)}.")
    if not model.opset_import and model.ir_version >= 3:
        raise WorkbenchError(f"{what} cannot be opened as an ONNX model: it names no opset, so it may be cut short.")
    return model


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _graph(model: onnx.ModelProto, name: str, folder: Path | None) -> Graph:
    proto = model.graph
    opsets = {_domain(opset.domain): opset.version for opset in model.opset_import}
    declared = {info.name: _declaration(info.type) for info in (*proto.output, *proto.input)}
    weights: dict[str, Array] = {}
    unreadable: dict[str, str] = {}
    for tensor in proto.initializer:
        try:
            weights[tensor.name] = read_tensor(tensor, folder)
        except MissingWeights as missing:
            unreadable[tensor.name] = str(missing)
            declared[tensor.name] = Declaration(tuple(tensor.dims), from_onnx(tensor.data_type))
    weights |= {sparse.values.name: read_sparse(sparse, folder) for sparse in proto.sparse_initializer}
    try:
        nodes = tuple(_nodes(proto, opsets, folder))
    except MissingWeights as missing:
        raise WorkbenchError(f"A constant of {quoted(name)} could not be loaded: {missing}") from missing
    return Graph(
        name=name,
        nodes=nodes,
        inputs=tuple(dict.fromkeys(i.name for i in proto.input if i.name not in weights and i.name not in unreadable)),
        outputs=tuple(dict.fromkeys(info.name for info in proto.output)),
        weights=MappingProxyType(weights),
        constants=_constants(weights, nodes),
        declared=declared,
        unreadable=unreadable,
        opsets=opsets,
        functions=tuple(_detached(function) for function in model.functions),
    )


def _constants(weights: Mapping[str, Array], nodes: Sequence[Node]) -> frozenset[str]:
    """A file does not say which weights were trained. A lone exponent was not, and its gradient is often NaN."""
    exponents = {name for node in nodes if node.op == "Pow" for name in node.inputs[1:]}
    return frozenset(
        name for name, array in weights.items() if not is_float(array.dtype) or (name in exponents and array.size == 1)
    )


def _declaration(proto: onnx.TypeProto) -> Declaration:
    if not proto.HasField("tensor_type"):
        return Declaration(container=_detached(proto) if proto.WhichOneof("value") else None)
    element_type = proto.tensor_type.elem_type
    return Declaration(shape_from_proto(proto.tensor_type), from_onnx(element_type) if element_type else None)


def _nodes(graph: onnx.GraphProto, opsets: Mapping[str, int], folder: Path | None) -> Iterator[Node]:
    unused = Namespace(node.name for node in graph.node)
    named: set[str] = {""}
    for proto in graph.node:
        name = proto.name if proto.name not in named else unused.numbered(proto.name or proto.op_type)
        named.add(name)
        domain = _domain(proto.domain)
        attributes = {attribute.name: _attribute(attribute, folder) for attribute in proto.attribute}
        metadata = {entry.key: entry.value for entry in proto.metadata_props}
        yield Node(
            name,
            proto.op_type,
            _without_trailing_blanks(proto.input),
            _without_trailing_blanks(proto.output),
            MappingProxyType(attributes) if attributes else EMPTY,
            domain,
            opsets.get(domain, 1),
            captures=_captures(proto) if attributes else (),
            metadata=metadata or EMPTY,
        )


def _without_trailing_blanks(names: Any) -> tuple[str, ...]:
    kept = names[:]
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)


def _attribute(proto: onnx.AttributeProto, folder: Path | None) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return read_tensor(value, folder)
        if isinstance(value, onnx.SparseTensorProto):
            return read_sparse(value, folder)
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return value if np.isscalar(value) or value is None else _detached(value)

    value = onnx.helper.get_attribute_value(proto)
    return tuple(map(plain, value)) if isinstance(value, list) else plain(value)


def _detached(message: Any) -> Any:
    """A copy, since a part of the model would keep all of it in memory, and change when the caller changes it."""
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def _captures(node: onnx.NodeProto) -> tuple[str, ...]:
    """The outer tensors that a node's branches or bodies read. Protobuf limits how deep this recursion can go."""
    captured: dict[str, None] = {}
    for attribute in node.attribute:
        for graph in (attribute.g,) if attribute.HasField("g") else attribute.graphs:
            local = {"", *(value.name for value in graph.input), *(weight.name for weight in graph.initializer)}
            local.update(name for inner in graph.node for name in inner.output)
            read = [name for inner in graph.node for name in (*inner.input, *_captures(inner))]
            captured |= {name: None for name in (*read, *(value.name for value in graph.output)) if name not in local}
    return tuple(captured)
