"""What ONNX says about an operator's inputs, outputs and types."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx

from workbench.graph.dtypes import DType, from_onnx
from workbench.graph.node import Node

user_operators: dict[str, tuple[str, int]] = {}
"""Name → (domain, number of outputs) of what `wb.register` added, so that a Builder offers it."""


@dataclass(frozen=True, slots=True)
class Formal:
    """One formal input or output. Those with the same `type_name` must have the same dtype."""

    name: str
    type_name: str
    dtypes: tuple[DType, ...]


@dataclass(frozen=True, slots=True)
class Schema:
    onnx: Any
    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]
    variadic: bool

    def input(self, index: int) -> Formal | None:
        if index < len(self.inputs):
            return self.inputs[index]
        return self.inputs[-1] if self.variadic else None

    def position(self, name: str) -> int | None:
        return next((index for index, formal in enumerate(self.inputs) if formal.name == name), None)


@cache
def find_schema(op: str, opset: int, domain: str = "") -> Schema | None:
    try:
        schema: Any = onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        return None

    def formal(parameter: Any) -> Formal:
        kinds = sorted(kind[7:-1].upper() for kind in parameter.types if kind.startswith("tensor("))
        dtypes = tuple(from_onnx(onnx.TensorProto.DataType.Value(kind)) for kind in kinds)
        return Formal(parameter.name, parameter.type_str if parameter.is_homogeneous else "", dtypes)

    variadic = any(parameter.option.name == "Variadic" for parameter in schema.inputs)
    return Schema(schema, tuple(map(formal, schema.inputs)), tuple(map(formal, schema.outputs)), variadic)


def schema_of(node: Node) -> Schema | None:
    return find_schema(node.op, node.opset, node.domain)


@cache
def first_opsets() -> dict[str, int]:
    """Every standard operator, with the opset that introduced it."""
    schemas = [schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain]
    return {schema.name: schema.since_version for schema in sorted(schemas, key=lambda s: -s.since_version)}


def input_name(node: Node, index: int) -> str:
    """What the ONNX documentation calls an input."""
    schema = schema_of(node)
    if schema and not schema.variadic and index < len(schema.inputs):
        return schema.inputs[index].name
    return f"input {index}"
