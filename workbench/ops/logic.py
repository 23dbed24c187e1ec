"""Comparing, choosing and casting."""

from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, from_onnx, is_ordinary
from workbench.ops import links
from workbench.ops.broadcasting import pointwise
from workbench.ops.call import Call
from workbench.ops.registry import define

pointwise("Equal", np.equal, any_dtype=True)
pointwise("Greater", np.greater)
pointwise("GreaterOrEqual", np.greater_equal)
pointwise("Less", np.less)
pointwise("LessOrEqual", np.less_equal)
pointwise("And", np.logical_and)
pointwise("Or", np.logical_or)
pointwise("Xor", np.logical_xor)
pointwise("Not", np.logical_not)
pointwise("IsNaN", np.isnan)
pointwise(
    "Where",
    lambda condition, a, b: np.where(condition, a, b),
    lambda g: (None, g.Where(g.inputs[0], g.dy, 0), g.Where(g.inputs[0], 0, g.dy)),
    any_dtype=True,
)


def _cast(x: Array, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    return x.astype(from_onnx(to), copy=False)


def _cast_refusal(call: Call) -> str | None:
    dtype = from_onnx(call.attributes["to"])
    return None if is_ordinary(dtype) else f"it does not cast to {dtype}"


define("Cast", "shape", _cast, supports=_cast_refusal, widen=False, axes=links.unchanged, gradient=lambda g: g.dy)
define(
    "CastLike",
    "shape",
    lambda x, like, saturate=1, round_mode="up": x.astype(like.dtype, copy=False),
    widen=False,
    axes=links.unchanged,
    gradient=lambda g: g.dy,
)
