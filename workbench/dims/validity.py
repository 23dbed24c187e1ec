"""Checks that follow from an operator's schema alone: its operands, attributes and dtypes."""

from workbench.graph.node import Node
from workbench.graph.schemas import Schema, input_name
from workbench.ops.core.call import Call, Mismatch, Suspect
from workbench.text import count, listing, quoted, shape_text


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
    for name, attribute in formal.attributes.items():
        if attribute.required and name not in node.attributes:
            raise Malformed(f"it needs the attribute {quoted(name)}")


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
