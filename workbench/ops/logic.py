"""Comparing, choosing, and working on bits."""

from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core.broadcasting import binary, check_broadcast, pointwise
from workbench.ops.core.call import Call
from workbench.ops.core.layouts import check_choice

binary("Equal", np.equal, any_dtype=True, commutative=True, guard=True)
binary("Greater", np.greater)
pointwise("GreaterOrEqual", np.greater_equal)
binary("Less", np.less)
pointwise("LessOrEqual", np.less_equal)
binary("And", np.logical_and, commutative=True)
binary("Or", np.logical_or, commutative=True)
binary("Xor", np.logical_xor, commutative=True)
pointwise("Not", np.logical_not)
pointwise("IsNaN", np.isnan, any_dtype=True, guard=True)
pointwise(
    "Where",
    lambda condition, a, b: np.where(condition, a, b),
    lambda g: (None, g.Where(g.inputs[0], g.dy, 0), g.Where(g.inputs[0], 0, g.dy)),
    any_dtype=True,
    chooses=True,
    guard=True,
)


def _is_infinite(x: Array, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return np.isinf(x) & np.where(x > 0, bool(detect_positive), bool(detect_negative))


def _check_shift(call: Call) -> None:
    check_choice(call, "direction", "LEFT", "RIGHT")
    check_broadcast(call)


pointwise("IsInf", _is_infinite, any_dtype=True, guard=True)
pointwise("BitwiseAnd", np.bitwise_and, commutative=True)
pointwise("BitwiseOr", np.bitwise_or, commutative=True)
pointwise("BitwiseXor", np.bitwise_xor, commutative=True)
pointwise("BitwiseNot", np.invert)
pointwise("BitShift", lambda x, y, direction: x << y if direction == "LEFT" else x >> y, check=_check_shift)
