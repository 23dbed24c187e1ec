"""Checks that follow from an operator's schema alone: its operands, attributes and dtypes."""

from typing import Any

import numpy as np
import onnx

from workbench.graph.node import Node
from workbench.graph.schemas import Schema, input_name
from workbench.ops.core.call import Call, Mismatch, Suspect
from workbench.text import count, listing, quoted, shape_text

_KINDS: dict[str, tuple[Any, str]] = {
    "INT": (int, "whole number"),
    "FLOAT": (int | float, "number"),
    "STRING": (str | bytes, "text"),
    "TENSOR": (np.ndarray, "tensor"),
}
_DTYPES = ("to", "stash_type", "output_datatype")
_DTYPES_OR_ZERO = ("dtype", "output_dtype", "precision")


class Malformed(Mismatch):
    """The node is wrong whatever it is given."""


def check_form(node: Node, schema: Schema) -> None:
    formal = schema.onnx
    for role, given, least, most in (
        ("input", len(node.inputs), formal.min_input, formal.max_input),
        ("output", len(node.outputs), formal.min_output, formal.max_output),
    ):
        if not least <= given <= most:
            bound = "" if least == most else "at least " if given < least else "at most "
            raise Malformed(f"it takes {bound}{count(least if given < least else most, role)}, and has {given}")
    for index, name in enumerate(node.inputs):
        if not name and formal.inputs[min(index, len(formal.inputs) - 1)].option.name == "Single":
            raise Malformed(f"its input {quoted(input_name(node, index))} is left out, and is not optional")
    for name, output in zip(node.outputs, formal.outputs, strict=False):
        if not name and output.option.name == "Single":
            raise Malformed(f"its output {quoted(output.name)} is left out, and is not optional")
    for name, attribute in formal.attributes.items():
        if attribute.required and name not in node.attributes:
            raise Malformed(f"it needs the attribute {quoted(name)}")
    for name, value in node.attributes.items():
        if name in formal.attributes:
            _check_attribute(name, value, formal.attributes[name].type.name)


def _check_attribute(name: str, value: Any, kind: str) -> None:
    is_list = kind.endswith("S")
    types, word = _KINDS.get(kind.removesuffix("S"), (object, "value"))
    if is_list != isinstance(value, tuple) or not all(
        isinstance(item, types) for item in (value if is_list else [value])
    ):
        raise Malformed(f"its attribute {quoted(name)} must be {f'a list of {word}s' if is_list else f'one {word}'}")
    names_a_dtype = kind == "INT" and (name in _DTYPES or (name in _DTYPES_OR_ZERO and value))
    if names_a_dtype and value not in onnx.helper.get_all_tensor_dtypes():
        raise Malformed(f"its {name} is {value}, which is the number of no dtype")


def check_dtypes(call: Call, schema: Schema, *, any_dtype: bool) -> None:
    """`any_dtype` is for an operator with a user's kernel, which may take more than ONNX allows."""
    first_of_type: dict[str, int] = {}
    for index, info in enumerate(call.inputs[: len(call.node.inputs)]):
        formal = schema.input(index)
        if info is None or info.dtype is None or formal is None:
            continue
        first = first_of_type.setdefault(formal.type_name, index) if formal.type_name else index
        if (other := call.info(first)).dtype != info.dtype:
            raise Mismatch(
                f"{shape_text(other.shape)} {other.dtype} and {shape_text(info.shape)} {info.dtype} "
                "must have the same dtype",
                Suspect(f"The {info.dtype}", index),
                Suspect(f"The {other.dtype}", first),
                remedy="Cast one of them.",
            )
        if formal.dtypes and info.dtype not in formal.dtypes and not any_dtype:
            raise Mismatch(
                f"its {input_name(call.node, index)} is {shape_text(info.shape)} {info.dtype}, "
                f"and it takes only {listing(map(str, formal.dtypes), most=16)}",
                Suspect(f"The {info.dtype}", index),
                remedy="Cast it.",
            )
