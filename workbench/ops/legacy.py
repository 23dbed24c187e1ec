"""Old opsets, mapped onto each kernel's single signature. The user's graph is never rewritten.

An attribute that later became an input of the same name (`axes`, `starts`, `split`, `min`) needs nothing here: the
kernel's parameter takes either.
"""

from collections.abc import Callable, Mapping
from typing import Any

from workbench.graph.node import Node

Attributes = Mapping[str, Any]


def _flattening(attributes: Attributes) -> Attributes:
    # Before opset 13, all axes from `axis` on counted as one.
    return {"axis": attributes.get("axis", 1), "trailing": 1}


def _without_spatial(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if (name, value) != ("spatial", 1)}


# Operator → (the first opset that needs no mapping, the mapping).
_MAPPINGS: dict[str, tuple[int, Callable[[Attributes], Attributes]]] = {
    "Softmax": (13, _flattening),
    "LogSoftmax": (13, _flattening),
    "BatchNormalization": (9, _without_spatial),
}


def modern_attributes(node: Node) -> Attributes:
    mapping = _MAPPINGS.get(node.op)
    if mapping and node.opset < mapping[0] and not node.domain:
        return mapping[1](node.attributes)
    return node.attributes
