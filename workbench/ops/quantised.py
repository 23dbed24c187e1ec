"""Quantising, and integer products that go through float BLAS without losing a bit."""

from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from workbench.graph.dtypes import HALF_PRECISION, Array, DType, from_onnx, is_float
from workbench.ops.casting import cast
from workbench.ops.convolution import conv_axes, conv_info, convolve
from workbench.ops.core import links
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info, Mismatch, differ, filled_up
from workbench.ops.core.definition import zero_gradient
from workbench.ops.core.links import Link
from workbench.ops.core.registry import define
from workbench.ops.matrix import check_matmul, matmul, matmul_axes
from workbench.text import shape_text

_EXACT_IN_FLOAT32 = 2**24
_INT32 = np.dtype(np.int32)


def _spread(parameter: Array, x: Array, axis: int, block_size: int) -> Array:
    """A scale or zero point, per tensor, per axis or per block, made to broadcast against x."""
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        return np.take(parameter, np.arange(x.shape[axis]) // block_size, axis)
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _check_parameters(call: Call) -> None:
    block = call.argument("block_size", 0)
    for index in call.given[1:]:
        if call.info(index).elements in (1, None):
            continue
        x, shape, axis = call.sizes(), call.shape(index), call.axis(1)
        needed = (*x[:axis], -(-x[axis] // block), *x[axis + 1 :]) if block else (x[axis],)
        if len(shape) != len(needed) or any(map(differ, shape, needed)):
            raise Mismatch(
                f"its {'scale' if index == 1 else 'zero point'} is {shape_text(shape)}, but {shape_text(x)} "
                f"needs one number, or {shape_text(needed)} for axis {axis}",
                call.suspect(0, axis),
                call.whole(index),
            )


def _saturated(scaled: Any, zero: Any, dtype: DType) -> Array:
    """Rounds half to even, shifts and clamps. It writes over `scaled`."""
    bounds, result = ml_dtypes.iinfo(dtype), np.asarray(scaled)  # type: ignore[no-untyped-call]
    np.rint(result, out=result)
    result += zero
    np.clip(result, int(bounds.min), int(bounds.max), out=result)
    return result.astype(dtype)


def _quantise(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Any:
    dtype = from_onnx(output_dtype or 2) if zero is None else zero.dtype
    divided_in = from_onnx(precision) if precision else scale.dtype
    if divided_in not in HALF_PRECISION and divided_in != np.float64:
        divided_in = np.dtype(np.float32)
    scaled = x.astype(divided_in, copy=False) / _spread(scale.astype(divided_in), x, axis, block_size)
    scaled = scaled.astype(np.float32) if divided_in in HALF_PRECISION else scaled
    shift = 0 if zero is None else _spread(zero.astype(np.float32), x, axis, block_size)
    if is_float(dtype):
        return cast(np.asarray(scaled + shift if np.any(shift) else scaled), dtype, saturate)
    return _saturated(scaled, shift, dtype)


def _dequantise(
    x: Array, scale: Array, zero: Array | None = None, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Any:
    result = x.astype(np.float32)
    if zero is not None:
        result -= _spread(zero.astype(np.float32), x, axis, block_size)
    result *= _spread(scale.astype(np.float32), x, axis, block_size)
    return result.astype(from_onnx(output_dtype) if output_dtype else scale.dtype, copy=False)


def _dequantise_gradient(g: Backward) -> Any:
    x, scale = g.call.sizes(), g.call.sizes(1)
    layout = {name: g.call.argument(name) for name in ("axis", "block_size")}

    def collected(values: Any) -> Any:
        if g.call.info(1).elements == 1:
            return g.ReduceSum(values, keepdims=0)
        axis = g.call.axis(1)
        if block := layout["block_size"]:
            return g.own("Ungather", values, np.arange(x[axis]) // block, axis=axis, shape=scale)
        return g.sum(values, [other for other in range(len(x)) if other != axis], keepdims=0)

    ones = g.expand(g.constant(1, np.float32), scale)
    steps = g.DequantizeLinear(g.x, ones, *g.inputs[2:], **layout)
    dx = g.dy * g.DequantizeLinear(g.expand(g.constant(1, np.int8), x), g.Cast(g.inputs[1], to=np.float32), **layout)
    return dx, collected(g.dy * steps), -collected(dx)


def _quantise_dynamically(x: Array) -> Any:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / np.float32(255) if high != low else np.float32(1)
    zero = _saturated(-low / scale, 0, np.dtype(np.uint8))
    return _saturated(x / scale, np.float32(zero), zero.dtype), scale, zero


_PER_ELEMENT: dict[str, Any] = {"any_dtype": True, "check": _check_parameters, "axes": links.unchanged}
define("QuantizeLinear", "arithmetic", _quantise, gradient=zero_gradient, stepwise=True, **_PER_ELEMENT)
define("DequantizeLinear", "arithmetic", _dequantise, gradient=_dequantise_gradient, **_PER_ELEMENT)
# It has no rule: the gradient that passes through its scale alone would look like the model's, and is not.
define("DynamicQuantizeLinear", "arithmetic", _quantise_dynamically, axes=links.unchanged, stepwise=True)


def _centred(x: Array, zero: Array | None) -> tuple[Array, int]:
    """x − zero in float32, and a bound on its magnitude."""
    bounds, result = np.iinfo(x.dtype), x.astype(np.float32)
    if zero is None or not zero.any():
        return result, max(-bounds.min, bounds.max)
    result -= zero
    return result, max(int(zero.max()) - bounds.min, bounds.max - int(zero.min()))


def _per_row(parameter: Array | None) -> Any:
    return parameter[:, None] if parameter is not None and parameter.ndim == 1 and parameter.size > 1 else parameter


def _integer_matmul(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Any:
    (left, left_bound), (right, right_bound) = _centred(a, _per_row(a_zero)), _centred(b, b_zero)
    run = _EXACT_IN_FLOAT32 // (left_bound * right_bound)  # So many products add up without rounding, in any order.

    def part(start: int) -> Any:
        rows = right[start : start + run] if right.ndim == 1 else right[..., start : start + run, :]
        return matmul(left[..., start : start + run], rows).astype(np.int32)

    result = part(0)
    for start in range(run, left.shape[-1], run):
        result += part(start)
    return result


def _per_filter(parameter: Array | None, trailing: int) -> Any:
    return None if parameter is None else parameter.reshape(-1, *[1] * trailing)


def _integer_conv(x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **geometry: Any) -> Any:
    (image, image_bound), (filters, _) = _centred(x, x_zero), _centred(w, _per_filter(w_zero, w.ndim - 1))
    if image_bound * np.abs(filters).sum(tuple(range(1, w.ndim)), np.float64).max(initial=0) > _EXACT_IN_FLOAT32:
        image, filters = image.astype(np.float64), filters.astype(np.float64)
    return convolve(image, filters, **geometry).astype(np.int32)


def _requantised(total: Array, a_scale: Array, b_scale: Array, scale: Array, zero: Array) -> Array:
    return _saturated(total.astype(np.float32) * (a_scale * b_scale / scale), zero.astype(np.float32), zero.dtype)


def _linear_matmul(a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, *y: Array) -> Any:
    return _requantised(_integer_matmul(a, b, a_zero, b_zero), _per_row(a_scale), b_scale, *y)


def _linear_conv(*operands: Any, **geometry: Any) -> Array:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = filled_up(operands, 9)
    total = _integer_conv(x, w, x_zero, w_zero, **geometry)
    if bias is not None:
        total += _per_filter(bias, x.ndim - 2)
    return _requantised(total, x_scale, _per_filter(w_scale, x.ndim - 2), y_scale, y_zero)


def _seen_as(rule: Callable[[Call], Any], *positions: int) -> Callable[[Call], Any]:
    """A float operator's check or shape rule, for a node that has those operands at these positions."""

    def moved(call: Call) -> Any:
        try:
            return rule(Call(call.node, [call.inputs[at] if call.has(at) else None for at in positions], call.outputs))
        except Mismatch as mismatch:
            mismatch.suspects = tuple(suspect._replace(input=positions[suspect.input]) for suspect in mismatch.suspects)
            raise

    return moved


def _linked_as(rule: Callable[[Call], Any], *positions: int) -> Callable[[Call], Iterator[Link]]:
    def moved(call: Call) -> Iterator[Link]:
        for link in _seen_as(rule, *positions)(call):
            yield link._replace(inputs=tuple((positions[index], axis) for index, axis in link.inputs))

    return moved


define("MatMulInteger", "layer", _integer_matmul, check=check_matmul, axes=matmul_axes)
define("QLinearMatMul", "layer", _linear_matmul, check=_seen_as(check_matmul, 0, 3), axes=_linked_as(matmul_axes, 0, 3))
define(
    "ConvInteger",
    "layer",
    _integer_conv,
    infer=lambda call: [Info(_seen_as(conv_info, 0, 1)(call)[0].shape, _INT32)],
    axes=conv_axes,
    channels_first=True,
)
define(
    "QLinearConv",
    "layer",
    _linear_conv,
    infer=lambda call: [Info(_seen_as(conv_info, 0, 3, 8)(call)[0].shape, call.dtype(7))],
    axes=_linked_as(conv_axes, 0, 3),
    channels_first=True,
)
