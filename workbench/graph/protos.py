"""Graphs, nodes and types as ONNX messages: for saving, and for ONNX's own shape inference and evaluators."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import onnx

from workbench.graph.dtypes import Array, DType, to_onnx
from workbench.graph.graph import Declaration, Graph, Shape
from workbench.graph.names import Namespace
from workbench.graph.node import Node
from workbench.graph.order import topological
from workbench.graph.schemas import schema_of

# What ONNX has no field for is kept in metadata under these keys. Files hold them, so their meaning never changes.
ALIAS, AXES, ROLE, SOURCE = "workbench.v1.alias", "workbench.v1.axes", "workbench.v1.role", "workbench.v1.source"
DETACH = "workbench.v1.detach"  # On an Identity that passes no gradient.

WriteTensor: TypeAlias = Callable[[Array], onnx.TensorProto]


def tensor_proto(array: Array) -> onnx.TensorProto:
    return onnx.numpy_helper.from_array(array)


def as_onnx_has_it(node: Node) -> Node:
    """A Detach is written as an Identity with a mark, by which it is known again."""
    if not node.is_own("Detach"):
        return node
    return replace(node, op="Identity", domain="", metadata={**node.metadata, DETACH: "1"})


def node_proto(
    node: Node,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    write: WriteTensor = tensor_proto,
) -> onnx.NodeProto:
    """The node as ONNX writes it, optionally with other tensor names."""
    node = as_onnx_has_it(node)
    proto = onnx.helper.make_node(
        node.op,
        node.inputs if inputs is None else inputs,
        node.outputs if outputs is None else outputs,
        domain=node.domain or None,
        overload=node.overload or None,
    )
    schema = schema_of(node)
    formals = schema.onnx.attributes if schema else {}
    for name, value in node.attributes.items():
        kind = int(formals[name].type) if name in formals else None
        proto.attribute.append(_attribute(name, value, kind, write))
    return proto


def _attribute(name: str, value: Any, kind: Any, write: WriteTensor) -> onnx.AttributeProto:
    def message(item: Any) -> Any:
        if isinstance(item, Graph):
            body = onnx.GraphProto()
            fill_graph(body, item, write)
            return body
        return write(item) if isinstance(item, np.ndarray) else item

    if kind == onnx.AttributeProto.SPARSE_TENSOR and isinstance(value, np.ndarray):
        where = np.flatnonzero(value).astype(np.int64)
        sparse = onnx.helper.make_sparse_tensor(write(value.ravel()[where]), write(where), value.shape)
        return onnx.helper.make_attribute(name, sparse)
    if kind == onnx.AttributeProto.FLOAT and isinstance(value, int):
        value = float(value)
    if isinstance(value, tuple) and (not value or kind == onnx.AttributeProto.FLOATS):
        is_a_list = kind and onnx.AttributeProto.AttributeType.Name(int(kind)).endswith("S")
        return onnx.helper.make_attribute(name, list(value), attr_type=kind if is_a_list else onnx.AttributeProto.INTS)
    return onnx.helper.make_attribute(name, list(map(message, value)) if isinstance(value, tuple) else message(value))


def fill_graph(proto: onnx.GraphProto, graph: Graph, write: WriteTensor) -> None:
    """Writes in place, since every copy of a graph copies its weights. Writers come before readers, as ONNX asks."""
    proto.name = proto.name or graph.name or "graph"
    for node in map(as_onnx_has_it, dict.fromkeys([*topological(graph), *graph.nodes])):
        proto.node.append(node_proto(node, write=write))
        proto.node[-1].name = node.name
        if node.doc:
            proto.node[-1].doc_string = node.doc
        _annotate(proto.node[-1], {**node.metadata, SOURCE: node.source})
    unused = Namespace(graph.by_name)
    for label, tensor in graph.aliases.items():
        _annotate(proto.node.add(op_type="Identity", input=[tensor], output=[label]), {ALIAS: "1"})
        proto.node[-1].name = unused.fresh(label)
    usual = usual_constants(graph)
    for name, array in graph.weights.items():
        weight = proto.initializer.add()
        weight.CopyFrom(write(array))
        weight.name = name
        role = "constant" if name in graph.constants else "parameter"
        unusual = (name in graph.constants) != (name in usual)
        _annotate(weight, {ROLE: role if unusual else None, AXES: _axes(graph.declared.get(name))})
    listed = [name for name in graph.weights if name in graph.listed_weights]
    proto.input.extend(value_info(graph, name) for name in (*graph.inputs, *listed) if name not in graph.captured)
    proto.output.extend(value_info(graph, name) for name in graph.outputs)


def usual_constants(graph: Graph) -> frozenset[str]:
    """A file does not say which weights were trained. A lone exponent was not, and its gradient is often NaN."""
    exponents = {name for node in graph.nodes if node.op == "Pow" for name in node.inputs[1:]}
    return frozenset(
        name
        for name, array in graph.weights.items()
        if "float" not in array.dtype.name or (name in exponents and array.size == 1)
    )


def value_info(graph: Graph, name: str) -> onnx.ValueInfoProto:
    """With no type if the graph declares none."""
    declared = graph.declared.get(name, Declaration())
    if name in graph.weights and declared.dtype is None:
        declared = Declaration(graph.weights[name].shape, graph.weights[name].dtype)
    info = onnx.ValueInfoProto(name=name)
    if declared.container is not None:
        info.type.CopyFrom(declared.container)
    elif declared.dtype is not None:
        info.type.CopyFrom(type_proto(declared.dtype, declared.shape))
    _annotate(info, {AXES: _axes(declared)})
    return info


def _axes(declared: Declaration | None) -> str | None:
    return json.dumps(declared.axes) if declared and declared.axes else None


def _annotate(message: Any, entries: dict[str, str | None]) -> None:
    for key, value in entries.items():
        if value is not None:
            message.metadata_props.add(key=key, value=value)


def type_proto(dtype: DType, shape: Shape | None) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(to_onnx(dtype), shape)


def shape_from_proto(tensor_type: Any) -> Shape | None:
    if not tensor_type.HasField("shape"):
        return None
    # Some exporters write -1 for a dynamic axis.
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor_type.shape.dim
    )
