"""ONNX messages as Graphs, as they are: nothing is converted, sorted or repaired."""

import json
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import onnx

from workbench.errors import WorkbenchError
from workbench.graph.code_lines import exported_source
from workbench.graph.dtypes import Array, from_onnx, read_only
from workbench.graph.graph import Declaration, Graph, Shape
from workbench.graph.names import Namespace
from workbench.graph.nesting import captures_of, check_limits
from workbench.graph.node import EMPTY, OWN_DOMAIN, Node
from workbench.graph.protos import ALIAS, AXES, DETACH, ROLE, SOURCE, shape_from_proto, usual_constants
from workbench.graph.schemas import find_schema
from workbench.limits import DEFAULT_LIMITS
from workbench.text import byte_size, quoted


class MissingWeights(Exception):
    """A tensor's external file is not there, or not whole. The rest of the model can still be drawn."""


class Scope(NamedTuple):
    """What the nodes that are being read lie in."""

    opsets: Mapping[str, int]
    depth: int = 0
    arguments: Mapping[str, Any] = EMPTY  # In a local function: the attributes of its call.
    left_out: frozenset[str] = frozenset()  # In a local function: the inputs that its call does not give.
    callers: tuple[Hashable, ...] = ()


def inline_tensor(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise MissingWeights("Another file was not looked for. Load the model by its path.")
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("it has a negative size")
        return read_only(onnx.numpy_helper.to_array(tensor))
    except (ValueError, TypeError, KeyError, MemoryError) as error:
        raise WorkbenchError(f"The tensor {quoted(str(tensor.name))} is damaged: {error}.") from error


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(opset.domain): max(0, min(opset.version, 2**31 - 1)) for opset in imports}


class Reader:
    def __init__(self, read: Callable[[onnx.TensorProto], Array], functions: Sequence[onnx.FunctionProto]) -> None:
        self._tensor = read
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self._instances: dict[Hashable, Graph] = {}
        self._nodes_read = 0
        self.repeated_name = ""  # The first that two nodes of one graph or body have.

    def graph(self, proto: onnx.GraphProto, scope: Scope) -> Graph:
        check_limits(self._nodes_read + len(proto.node), scope.depth)
        declared = {info.name: _declaration(info) for info in (*proto.output, *proto.input)}
        weights: dict[str, Array] = {}
        unreadable: dict[str, str] = {}
        roles: dict[str, str | None] = {}
        for tensor in proto.initializer:
            try:
                weights[tensor.name] = self._tensor(tensor)
            except MissingWeights as missing:
                unreadable[tensor.name] = str(missing)
                declared[tensor.name] = Declaration(tuple(tensor.dims), from_onnx(tensor.data_type))
            if metadata := _metadata(tensor):
                roles[tensor.name] = metadata.get(ROLE)
                if axes := _axes(metadata, tuple(tensor.dims)):
                    declared[tensor.name] = Declaration(tuple(tensor.dims), from_onnx(tensor.data_type), axes)
        weights |= {sparse.values.name: self._dense(sparse) for sparse in proto.sparse_initializer}
        listed = [info.name for info in proto.input]
        outputs = [info.name for info in proto.output]
        scope = scope._replace(left_out=scope.left_out.difference(listed, weights))
        nodes, aliases = _without_aliases(tuple(self._nodes(proto.node, scope, unreadable)), outputs)
        graph = Graph(
            name=proto.name or "model",
            nodes=nodes,
            inputs=tuple(dict.fromkeys(name for name in listed if name not in weights and name not in unreadable)),
            outputs=tuple(outputs if scope.depth else dict.fromkeys(outputs)),  # A body's outputs go by position.
            weights=MappingProxyType(weights),
            declared=declared,
            aliases=aliases,
            unreadable=unreadable,
            opsets=scope.opsets,
            listed_weights=frozenset(weights).intersection(listed),
        )
        usual = usual_constants(graph)
        constants = (n for n in weights if roles.get(n) == "constant" or (n in usual and roles.get(n) != "parameter"))
        graph = replace(graph, constants=frozenset(constants))
        return _capturing(graph) if scope.depth else graph

    def _nodes(self, protos: Sequence[onnx.NodeProto], scope: Scope, unreadable: dict[str, str]) -> Iterator[Node]:
        self._nodes_read += len(protos)
        wanted = [proto.name for proto in protos]
        unused = Namespace(wanted)
        named: set[str] = {""}
        for proto, name in zip(protos, wanted, strict=True):
            op, domain = proto.op_type, _domain(proto.domain)
            if name in named:
                self.repeated_name = self.repeated_name or name
                name = unused.numbered(name or op)
            named.add(name)
            try:
                attributes = dict(self._attributes(proto.attribute, scope)) if proto.attribute else None
            except MissingWeights as missing:  # A Constant with no value is a weight with no value.
                unreadable |= dict.fromkeys(proto.output, str(missing))
                continue
            inputs = proto.input[:]
            if scope.left_out:
                inputs = ["" if tensor in scope.left_out else tensor for tensor in inputs]
            metadata, doc = _metadata(proto) if proto.metadata_props else None, _text(proto.doc_string)
            source = metadata.pop(SOURCE, None) if metadata else None
            if metadata and (op, domain) == ("Identity", "") and metadata.pop(DETACH, None):
                op, domain = "Detach", OWN_DOMAIN
            node = Node(
                name,
                op,
                _without_trailing_blanks(inputs),
                _without_trailing_blanks(proto.output[:]),
                MappingProxyType(attributes) if attributes else EMPTY,
                domain,
                scope.opsets.get(domain, 1),
                source or (exported_source(metadata or EMPTY, doc) if metadata or doc else None),
                captures=captures_of(attributes.values()) if attributes else (),
                metadata=metadata or EMPTY,
                overload=proto.overload,
                doc=doc,
            )
            if self._functions and (key := (domain, op, node.overload)) in self._functions:
                node = self._calling(node, key, scope)
            yield node

    def _calling(self, node: Node, key: tuple[str, str, str], scope: Scope) -> Node:
        """The node with the function's graph as its body. Calls with the same attributes share one graph."""
        if find_schema(node.op, node.opset, node.domain):  # A standard operator goes first, as in onnxruntime.
            return node
        if key in scope.callers:
            raise WorkbenchError(f"The local function {quoted(node.op)} calls itself, which ONNX does not allow.")
        function = self._functions[key]
        check_limits(self._nodes_read, scope.depth + 1)
        given = [formal for formal, name in zip(function.input, node.inputs, strict=False) if name]
        instance = (key, tuple(given), _identity(tuple(node.attributes.items())))
        if instance not in self._instances:
            inner = Scope({**scope.opsets, **opsets_of(function.opset_import)}, scope.depth + 1)
            inner = inner._replace(left_out=frozenset(function.input).difference(given), callers=(*scope.callers, key))
            defaults = dict(self._attributes(function.attribute_proto, inner))
            unreadable: dict[str, str] = {}
            nodes = self._nodes(function.node, inner._replace(arguments={**defaults, **node.attributes}), unreadable)
            self._instances[instance] = Graph(
                name=function.name,
                nodes=tuple(nodes),
                inputs=(*given, *node.captures),
                outputs=tuple(function.output),
                unreadable=unreadable,
                opsets=inner.opsets,
                captured=node.captures,
            )
        return replace(node, body=self._instances[instance], calls_function=True)

    def _attributes(self, protos: Iterable[onnx.AttributeProto], scope: Scope) -> Iterator[tuple[str, Any]]:
        for proto in protos:
            if proto.ref_attr_name:
                value = scope.arguments.get(proto.ref_attr_name)
            else:
                value = _attribute_value(proto)
                many = isinstance(value, list)
                value = tuple(self._plain(item, scope) for item in value) if many else self._plain(value, scope)
            if value is not None:
                yield proto.name, value

    def _plain(self, value: Any, scope: Scope) -> Any:
        """One value of an attribute, as a Node holds it."""
        if isinstance(value, int | float | None):
            return value
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, onnx.TensorProto):
            return self._tensor(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self._dense(value)
        if isinstance(value, onnx.GraphProto):
            return self.graph(value, scope._replace(depth=scope.depth + 1))
        return detached(value)

    def _dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices, shape = self._tensor(sparse.values), self._tensor(sparse.indices), tuple(sparse.dims)
        what = f"The sparse tensor {quoted(sparse.values.name)}"
        if (size := math.prod(shape) * values.itemsize) > DEFAULT_LIMITS.tensor_bytes:
            raise WorkbenchError(f"{what} would take {byte_size(size)}, past the limit for one tensor.")
        try:
            dense = np.zeros(shape, values.dtype)
            dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
        except (ValueError, IndexError, TypeError) as error:
            raise WorkbenchError(f"{what} is damaged: {error}.") from error
        return read_only(dense)


def detached(message: Any) -> Any:
    """A copy, since a part of the model would keep all of it in memory, and change when the caller changes it."""
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def _identity(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    return id(value) if isinstance(value, np.ndarray | Graph) else repr(value)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _text(text: str | bytes) -> str:
    """Protobuf hands over bytes for what is not UTF-8, such as a Windows path in a stack trace."""
    return text if isinstance(text, str) else text.decode(errors="replace")


def _metadata(message: Any) -> dict[str, str]:
    return {_text(entry.key): _text(entry.value) for entry in message.metadata_props}


def _attribute_value(proto: onnx.AttributeProto) -> Any:
    if proto.type:
        return onnx.helper.get_attribute_value(proto)
    # The oldest exporters do not say which field they filled.
    filled = [value for field, value in proto.ListFields() if field.name not in ("name", "doc_string", "type")]
    if not filled:
        return None
    return list(filled[0]) if hasattr(filled[0], "extend") else filled[0]


def _declaration(info: onnx.ValueInfoProto) -> Declaration:
    proto = info.type
    if not proto.HasField("tensor_type"):
        return Declaration(container=detached(proto) if proto.WhichOneof("value") else None)
    shape, element_type = shape_from_proto(proto.tensor_type), proto.tensor_type.elem_type
    return Declaration(shape, from_onnx(element_type) if element_type else None, _axes(_metadata(info), shape))


def _axes(metadata: Mapping[str, str], shape: Shape | None) -> tuple[str | None, ...] | None:
    with suppress(KeyError, ValueError, RecursionError):
        axes = json.loads(metadata[AXES])
        if isinstance(axes, list) and len(axes) == len(shape or ()) and all(isinstance(a, str | None) for a in axes):
            return tuple(axes)
    return None


def _without_trailing_blanks(names: list[str]) -> tuple[str, ...]:
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _without_aliases(nodes: tuple[Node, ...], outputs: Sequence[str]) -> tuple[tuple[Node, ...], dict[str, str]]:
    """Takes out the Identity nodes that `save` wrote only to give an output its name."""
    marked = [node for node in nodes if ALIAS in node.metadata and node.op == "Identity"]
    if not marked:
        return nodes, {}
    unread = set(outputs).difference(name for node in nodes for name in node.reads)
    found = {node for node in marked if len(node.inputs) == len(node.outputs) == 1 and node.outputs[0] in unread}
    aliases = {node.outputs[0]: node.inputs[0] for node in marked if node in found}
    return tuple(node for node in nodes if node not in found), aliases


def _capturing(body: Graph) -> Graph:
    """What a body reads and does not define comes from the graph around it."""
    wanted = dict.fromkeys((*body.readers, *body.output_tensors))
    captured = tuple(name for name in wanted if name and name not in body.writer and name not in body.sources)
    return replace(body, inputs=(*body.inputs, *captured), captured=captured, nested=True)
