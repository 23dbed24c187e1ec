"""Old opsets, mapped onto each kernel's single signature. The user's graph is never rewritten.

An attribute that later became an input of the same name (`axes`, `starts`, `split`, `min`) needs nothing here: the
kernel's parameter takes either.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.graph.node import Node
from workbench.graph.schemas import input_name

Attributes = Mapping[str, Any]


def _flattening(attributes: Attributes) -> Attributes:
    # Before opset 13, all axes from `axis` on counted as one.
    return {"axis": attributes.get("axis", 1), "trailing": 1}


def _renaming(old: str, new: str) -> Callable[[Attributes], Attributes]:
    return lambda attributes: {new if name == old else name: value for name, value in attributes.items()}


def _first_resize(attributes: Attributes) -> Attributes:
    # The specification was silent. This is what onnxruntime does: it rounds down to enlarge, and up to shrink.
    return {**_one_word_mode(attributes), "coordinate_transformation_mode": "asymmetric", "nearest_mode": "by_scale"}


def _one_word_mode(attributes: Attributes) -> Attributes:
    return {name: value.removeprefix("bi") if name == "mode" else value for name, value in attributes.items()}


# Operator → (the first opset that needs no mapping, the mapping).
_MAPPINGS: dict[str, tuple[int, Callable[[Attributes], Attributes]]] = {
    "Softmax": (13, _flattening),
    "LogSoftmax": (13, _flattening),
    "Hardmax": (13, _flattening),
    "Pad": (11, _renaming("value", "constant_value")),
    "Resize": (11, _first_resize),
    "Upsample": (11, _first_resize),
    "DFT": (20, lambda attributes: {"axis": 1, **attributes}),
    "GridSample": (20, _one_word_mode),
    "RoiAlign": (16, lambda attributes: {"coordinate_transformation_mode": "output_half_pixel", **attributes}),
}


def modern_attributes(node: Node) -> Attributes:
    mapping = _MAPPINGS.get(node.op)
    if mapping and node.opset < mapping[0] and not node.domain:
        return mapping[1](node.attributes)
    return node.attributes


def named_inputs(node: Node, values: Sequence[Any]) -> dict[str, Any]:
    """For an operator whose inputs have changed places: each by the name that the node's own opset gives it."""
    return {input_name(node, index): value for index, value in enumerate(values)}
