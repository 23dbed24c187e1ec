"""Nodes and types as ONNX messages, for ONNX's own shape inference and evaluators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from workbench.graph.dtypes import DType, to_onnx
from workbench.graph.graph import Shape
from workbench.graph.node import Node
from workbench.graph.schemas import schema_of


def node_proto(node: Node, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None) -> onnx.NodeProto:
    """The node as ONNX writes it, optionally with other tensor names."""
    proto = onnx.helper.make_node(
        node.op,
        node.inputs if inputs is None else inputs,
        node.outputs if outputs is None else outputs,
        domain=node.domain or None,
    )
    schema = schema_of(node)
    formals = schema.onnx.attributes if schema else {}
    for name, value in node.attributes.items():
        kind = int(formals[name].type) if name in formals else None
        proto.attribute.append(_attribute(name, value, kind))
    return proto


def _attribute(name: str, value: Any, kind: Any) -> onnx.AttributeProto:
    if isinstance(value, np.ndarray):
        return onnx.helper.make_attribute(name, onnx.numpy_helper.from_array(value))
    if kind == onnx.AttributeProto.FLOAT and isinstance(value, int):
        value = float(value)
    if isinstance(value, tuple) and (not value or kind == onnx.AttributeProto.FLOATS):
        return onnx.helper.make_attribute(name, list(value), attr_type=kind or onnx.AttributeProto.INTS)
    return onnx.helper.make_attribute(name, value)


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
