"""Arithmetic and activations, each with its gradient beside it."""

import functools
import math
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, is_float
from workbench.graph.node import OWN_DOMAIN
from workbench.ops import links
from workbench.ops.backward import Backward, NoGradient
from workbench.ops.broadcasting import like_first, pointwise
from workbench.ops.call import Call
from workbench.ops.definition import zero_gradient
from workbench.ops.registry import define
from workbench.ops.special import erf, sigmoid

pointwise("Add", np.add, lambda g: (g.dy, g.dy))
pointwise("Sub", np.subtract, lambda g: (g.dy, -g.dy))
pointwise("Mul", np.multiply, lambda g: (g.dy * g.inputs[1], g.dy * g.inputs[0]))
pointwise("Sum", lambda *terms: functools.reduce(np.add, terms), lambda g: [g.dy] * len(g.inputs))
pointwise("Neg", np.negative, lambda g: -g.dy)
pointwise("Abs", np.abs, lambda g: g.dy * g.Sign(g.x))
pointwise("Sign", np.sign, zero_gradient)
pointwise("Floor", np.floor, zero_gradient)
pointwise("Ceil", np.ceil, zero_gradient)
pointwise("Reciprocal", np.reciprocal, lambda g: -g.dy * g.y * g.y)
pointwise("Sqrt", np.sqrt, lambda g: g.dy / (2 * g.y))
pointwise("Exp", np.exp, lambda g: g.dy * g.y)
pointwise("Log", np.log, lambda g: g.dy / g.x)
pointwise("Sin", np.sin, lambda g: g.dy * g.Cos(g.x))
pointwise("Cos", np.cos, lambda g: -g.dy * g.Sin(g.x))
pointwise("Tanh", np.tanh, lambda g: g.dy * (1 - g.y * g.y), "activation")
pointwise("Sigmoid", sigmoid, lambda g: g.dy * g.y * (1 - g.y), "activation")
pointwise("Softplus", lambda x: np.logaddexp(x, 0), lambda g: g.dy * g.Sigmoid(g.x), "activation")
pointwise("Erf", erf, lambda g: g.dy * g.Exp(-g.x * g.x) * (2 / math.sqrt(math.pi)), "activation")


def _divide(a: Array, b: Array) -> Any:
    if is_float(a.dtype):
        return a / b
    if not b.all():
        raise ZeroDivisionError("an integer is divided by zero")
    return (a - np.fmod(a, b)) // b  # ONNX rounds towards zero, and NumPy down.


def _divide_gradient(g: Backward) -> Any:
    da = g.dy / g.inputs[1]
    return da, -da * g.y


pointwise("Div", _divide, _divide_gradient)


def _power(base: Array, exponent: Array) -> Any:
    if not is_float(base.dtype):
        exact = exponent.dtype.kind in "iu" and (exponent >= 0).all()
        return np.power(base, exponent.astype(base.dtype if exact else np.float64)).astype(base.dtype)
    if exponent.size == 1 and exponent.ndim <= base.ndim and exponent.item() in (1, 2, 3):
        return functools.reduce(np.multiply, [base] * int(exponent.item()))  # Many times faster than pow.
    return np.power(base, exponent.astype(base.dtype))


def _power_gradient(g: Backward) -> Any:
    base, exponent = g.inputs
    if exponent.dtype != base.dtype:
        exponent = g.Cast(exponent, to=base.dtype)
    # As limits, x⁰ is flat in x even at 0, and 0ᵖ is flat in p. The plain formulas would give 0 · Inf there.
    lowered = g.Where(g.Equal(exponent, 0), exponent, exponent - 1)
    return g.dy * exponent * base**lowered, g.dy * g.y * g.Log(g.Where(g.Equal(base, 0), 1, base))


pointwise("Pow", _power, _power_gradient)


def _keep_where_positive(values: Array, gate: Array) -> Any:
    # Masking the bits is several times faster than np.where, and unlike a product it turns a NaN into 0 too.
    bits = np.dtype(f"i{values.itemsize}")
    return (values.view(bits) * ~(gate <= 0)).view(values.dtype)


pointwise("Relu", lambda x: np.maximum(x, 0), lambda g: g.own("WherePositive", g.dy, g.y), "activation")
pointwise(
    "WherePositive",
    _keep_where_positive,
    lambda g: g.own("WherePositive", g.dy, g.inputs[1]),
    domain=OWN_DOMAIN,
    infer=like_first,
)
pointwise(
    "LeakyRelu",
    lambda x, alpha=0.01: np.where(x > 0, x, x * alpha),
    lambda g: g.Where(g.x > 0, g.dy, g.dy * g.call.argument("alpha", 0.01)),
    "activation",
)

_GELU_CUBIC = 0.044715
_GELU_SCALE = math.sqrt(2 / math.pi)


def _gelu(x: Array, approximate: str = "none") -> Any:
    curve = np.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x)) if approximate == "tanh" else erf(x * math.sqrt(0.5))
    return 0.5 * x * (1 + curve)


def _gelu_gradient(g: Backward) -> Any:
    x, square = g.x, g.x * g.x
    if g.call.argument("approximate") == "tanh":
        curve = g.Tanh(_GELU_SCALE * x * (1 + _GELU_CUBIC * square))
        slope = (1 - curve * curve) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * square)
    else:
        curve, slope = g.Erf(x * math.sqrt(0.5)), g.Exp(-0.5 * square) * _GELU_SCALE
    return g.dy * 0.5 * (1 + curve + x * slope)


pointwise("Gelu", _gelu, _gelu_gradient, "activation")


def _clip(x: Array, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else np.maximum(x, np.asarray(min, x.dtype).reshape(()))
    return x if max is None else np.minimum(x, np.asarray(max, x.dtype).reshape(()))


def _clip_gradient(g: Backward) -> Any:
    kept = g.Equal(g.x, g.y)
    gradients = [g.Where(kept, g.dy, 0), None, None]
    if len(g.inputs) > 1:
        clipped = g.Where(kept, 0, g.dy)
        at_max = g.Equal(g.y, g.inputs[2]) if g.call.has(2) else g.constant(False)
        gradients[1:] = g.Where(at_max, 0, clipped), g.Where(at_max, clipped, 0)
    return gradients


define("Clip", "activation", _clip, gradient=_clip_gradient, axes=links.unchanged)


def _extreme_gradient(g: Backward) -> Any:
    """Operands that tie share the gradient equally."""
    winners = [g.Cast(g.Equal(operand, g.y), to=g.y.dtype) for operand in g.inputs]
    share = g.dy / g.Sum(*winners)
    return [share * winner for winner in winners]


pointwise("Max", lambda *operands: functools.reduce(np.maximum, operands), _extreme_gradient)
pointwise("Min", lambda *operands: functools.reduce(np.minimum, operands), _extreme_gradient)


def _dropout(x: Array, ratio: Any = None, training_mode: Any = None, seed: int = 0, *, call: Call) -> Any:
    if len(call.node.outputs) == 1:
        return x
    return x, np.ones(x.shape, bool if call.node.opset >= 10 else x.dtype)


def _only_inference(call: Call) -> str | None:
    return "it does not drop at random, as training mode asks" if call.argument("training_mode", False) else None


def _dropout_gradient(g: Backward) -> Any:
    if not g.call.argument("training_mode", False):
        return g.dy
    if len(g.outputs) < 2 or not g.call.node.outputs[1]:
        raise NoGradient("in training mode it needs the mask, and the node does not output one")
    return g.Where(g.outputs[1], g.dy / (1 - float(g.call.argument("ratio", 0.5))), 0)


define(
    "Dropout",
    "activation",
    _dropout,
    supports=_only_inference,
    any_dtype=True,
    foldable=False,
    axes=links.unchanged,
    gradient=_dropout_gradient,
)
