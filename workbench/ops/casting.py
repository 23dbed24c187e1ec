"""Changing the dtype."""

from typing import Any

import numpy as np
import onnx

from workbench.graph.dtypes import Array, DType, from_onnx, is_float
from workbench.ops.core import links
from workbench.ops.core.call import Call
from workbench.ops.core.registry import define
from workbench.ops.strings import parsed, printed


def cast(x: Array, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Any:
    if x.dtype == dtype:
        return x
    if x.dtype == object:
        x = parsed(x, dtype)
    elif dtype.kind == "O":
        return printed(x)
    if x.dtype.type.__module__ != "numpy":  # The narrow types do not all convert to each other. This step is exact.
        x = x.astype(np.float32 if is_float(x.dtype) else np.int8)
    if dtype.name == "float8_e8m0fnu":
        return onnx.numpy_helper.to_float8e8m0(x, bool(saturate), round_mode).astype(dtype)
    if saturate and dtype.name.startswith("float8"):
        return onnx.numpy_helper.saturate_cast(x if is_float(x.dtype) else x.astype(np.float64), dtype)
    return x.astype(dtype, copy=False)


def _not_complex(call: Call) -> str | None:
    dtypes = [call.dtype(), from_onnx(call.attributes["to"]) if "to" in call.attributes else call.dtype(1)]
    return "it does not cast complex numbers" if any(dtype.kind == "c" for dtype in dtypes) else None


def _cast_to(x: Array, dtype: DType, call: Call, saturate: int = 1, round_mode: str = "up") -> Any:
    if call.node.opset < 24 and x.dtype != dtype and is_float(x.dtype) and dtype.name.endswith("fnuz"):
        x = np.where(np.isinf(x), np.array(np.nan, x.dtype), x)  # These types did not saturate an infinity.
    return cast(x, dtype, saturate, round_mode)


def _define(op: str, function: Any, **parts: Any) -> None:
    facts: dict[str, Any] = {"elementwise": True, "in_place": True, "hands_on": True, "axes": links.unchanged}
    define(op, "shape", function, supports=_not_complex, any_dtype=True, gradient=lambda g: g.dy, **facts, **parts)


_define("Cast", lambda x, to, *, call, **rounding: _cast_to(x, from_onnx(to), call, **rounding))
_define("CastLike", lambda x, like, *, call, **rounding: _cast_to(x, like.dtype, call, **rounding), shape_only=(1,))
