"""Whether two tensors, or the attributes of two nodes, are the same but for rounding and spelling."""

from typing import Any

import numpy as np
import onnx

from workbench.compare import tolerance as rules
from workbench.compare.difference import measure, why_not_comparable
from workbench.graph.node import Node
from workbench.graph.schemas import schema_of

_ON_EVERY_AXIS = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}
"""Defaults that ONNX gives in words only."""


def close(ours: Any, theirs: Any) -> bool:
    if why_not_comparable(ours, theirs):
        return False
    grain = rules.coarsest(map(rules.grain_of, (ours, theirs)))
    return measure(ours, theirs, narrowed=rules.is_narrow(grain)).relative <= rules.relative_tolerance(grain)


def sqnr(ours: Any, theirs: Any) -> float:
    return -np.inf if why_not_comparable(ours, theirs) else measure(ours, theirs).sqnr


def changed_attributes(node: Node, twin: Node) -> list[str]:
    """One that is left out equals its default. Graphs among the attributes are not looked into."""

    def differs(key: str) -> bool:
        if key in node.attributes and key in twin.attributes:
            return _differ(node.attributes[key], twin.attributes[key])
        written, silent = (node, twin) if key in node.attributes else (twin, node)
        return not _goes_without_saying(silent, key, written.attributes[key])

    return list(filter(differs, dict.fromkeys([*node.attributes, *twin.attributes])))


def _goes_without_saying(node: Node, key: str, value: Any) -> bool:
    if key in _ON_EVERY_AXIS:
        return bool(np.all(np.equal(value, _ON_EVERY_AXIS[key])))
    if key == "kernel_shape" and "Conv" in node.op:  # It repeats the shape of the filters.
        return True
    schema = schema_of(node)
    if not (schema and key in schema.onnx.attributes):  # Another opset added it, and its default keeps the old way.
        return isinstance(value, int) and not value
    default = schema.onnx.attributes[key].default_value
    given = onnx.helper.get_attribute_value(default) if default.type else None
    return given is not None and not _differ(value, given.decode() if isinstance(given, bytes) else given)


def _differ(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, np.ndarray | float) and isinstance(theirs, np.ndarray | float):
        return not close(np.asarray(ours, getattr(ours, "dtype", np.float32)), np.asarray(theirs))
    return not hasattr(ours, "nodes") and (type(ours) is not type(theirs) or bool(ours != theirs))
