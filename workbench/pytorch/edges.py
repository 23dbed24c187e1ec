"""Translations for the calls that PyTorch's exporter gets wrong at an edge: a kink, a tie, a zero, a masked row.

The exporter runs each function on symbolic tensors, whose dtype and rank are known. Parameters have PyTorch's names.
"""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from onnx import TensorProto


class _Operators:
    """ONNX's operators, from a package that is optional and slow to import."""

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("onnxscript").opset18, name)


op = _Operators()


def edge_translations(aten: Any) -> dict[Any, Callable[..., Any]]:
    """For the exporter's `custom_translation_table`."""
    return {
        aten.atan2.default: _atan2,
        aten.clamp.Tensor: _clamp,
        aten.clamp_max.Tensor: lambda self, max: _clamp(self, max=max),
        aten.clamp_min.Tensor: lambda self, min: _clamp(self, min=min),
        aten.hardtanh.default: _hardtanh,
        aten.log_sigmoid.default: lambda self: op.Neg(op.Softplus(op.Neg(self))),
        aten.logaddexp.default: _logaddexp,
        aten.max.dim: lambda self, dim, keepdim=False: _first_extreme(op.ArgMax, self, dim, keepdim),
        aten.min.dim: lambda self, dim, keepdim=False: _first_extreme(op.ArgMin, self, dim, keepdim),
        aten.relu6.default: lambda self: _hardtanh(self, 0, 6),
        aten.scaled_dot_product_attention.default: _attention,
    }


def _number(value: float, like: Any) -> Any:
    return op.Constant(value=import_module("onnxscript").ir.tensor(value, dtype=like.dtype))


def _hardtanh(self: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    """Slope 0 at the bounds, where Clip has 1."""
    if min_val == 0:
        raised = op.Relu(self)
    else:
        low = _number(min_val, self)
        raised = op.Where(op.LessOrEqual(self, low), low, self)
    high = _number(max_val, self)
    return op.Where(op.GreaterOrEqual(raised, high), high, raised)


def _clamp(self: Any, min: Any = None, max: Any = None) -> Any:
    """Slope 1 at the bounds, where Max and Min have a half."""
    are_numbers = all(bound is None or not len(getattr(bound, "shape", ())) for bound in (min, max))
    low, high = (None if bound is None else op.CastLike(bound, self) for bound in (min, max))
    if are_numbers:
        return op.Clip(self, low, high)
    for bound, within, outside in (low, op.GreaterOrEqual, op.Max), (high, op.LessOrEqual, op.Min):
        if bound is not None:
            self = op.Where(within(self, bound), self, outside(self, bound))
    return self


def _first_extreme(find: Any, self: Any, dim: int, keepdim: bool) -> Any:
    """The element whose index is returned gets the whole gradient. ReduceMax would share it among ties."""
    if not len(self.shape):
        return op.Identity(self), op.Constant(value_int=0)
    indices = find(
        op.Cast(self, to=TensorProto.UINT8) if self.dtype == TensorProto.BOOL else self, axis=dim, keepdims=1
    )
    results = op.GatherElements(self, indices, axis=dim), indices
    return results if keepdim else tuple(op.Squeeze(result, [dim]) for result in results)


def _atan2(self: Any, other: Any) -> Any:
    """Divides the smaller by the larger, so never by zero."""
    y, x, number = self, other, partial(_number, like=self)
    zero = number(0)
    steep = op.Less(op.Abs(x), op.Abs(y))
    small, large = op.Where(steep, x, y), op.Where(steep, y, x)
    origin = op.And(op.Equal(x, zero), op.Equal(y, zero))
    angle = op.Atan(op.Div(op.Where(origin, zero, small), op.Where(origin, number(1), large)))
    quarter = op.Where(op.Less(y, zero), number(-math.pi / 2), number(math.pi / 2))
    axis = op.Where(op.Less(x, zero), op.Add(quarter, quarter), zero)
    return op.Where(steep, op.Sub(quarter, angle), op.Add(axis, angle))


def _logaddexp(self: Any, other: Any) -> Any:
    pair = op.Expand(self, op.Shape(other)), op.Expand(other, op.Shape(self))
    return op.ReduceLogSumExp(op.Concat(*(op.Unsqueeze(each, [0]) for each in pair), axis=0), [0], keepdims=0)


def _widened(narrow: Any) -> Any:
    wide = op.Cast(narrow, to=TensorProto.FLOAT)
    wide.shape, wide.dtype = narrow.shape, import_module("onnxscript").ir.DataType.FLOAT
    return wide


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query that may see no key gives 0. Masks go on as floats: with a boolean one, the exporter hides every NaN."""
    exported = import_module("onnxscript.function_libs.torch_lib.ops.nn").aten_scaled_dot_product_attention
    if query.dtype in (TensorProto.FLOAT16, TensorProto.BFLOAT16):  # PyTorch keeps the scores in float32.
        wide = _attention(
            _widened(query), _widened(key), _widened(value), attn_mask, dropout_p, is_causal, scale, enable_gqa
        )
        return op.Cast(wide, to=query.dtype)
    if attn_mask is None:
        return exported(query, key, value, None, dropout_p, is_causal, scale, enable_gqa)
    zero, hidden = _number(0, query), _number(-math.inf, query)
    bias = op.Where(attn_mask, zero, hidden) if attn_mask.dtype == TensorProto.BOOL else op.CastLike(attn_mask, query)
    blind = op.Equal(op.ReduceMax(bias, [-1], keepdims=1), hidden)
    bias = op.Where(blind, zero, bias)
    return op.Where(blind, zero, exported(query, key, value, bias, dropout_p, is_causal, scale, enable_gqa))
