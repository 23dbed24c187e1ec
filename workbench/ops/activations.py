"""Activations, each with its gradient beside it."""

import math
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, float_limits, is_float
from workbench.graph.node import OWN_DOMAIN
from workbench.ops.core import links
from workbench.ops.core.backward import Backward
from workbench.ops.core.broadcasting import binary, check_stretches, like_first, pointwise
from workbench.ops.core.call import Call, Mismatch
from workbench.ops.core.layouts import check_choice
from workbench.ops.core.registry import define
from workbench.ops.special import erf, positive_part, sigmoid, softplus
from workbench.text import shape_text

_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
_GELU_CUBIC = 0.044715
_GELU_SCALE = math.sqrt(2 / math.pi)


def _activation(op: str, function: Any, gradient: Any, **parts: Any) -> None:
    pointwise(op, function, gradient, "activation", **parts)


def _keep_where_positive(values: Array, gate: Array) -> Any:
    # Masking the bits is several times faster than np.where, and unlike a product it turns a NaN into 0 too.
    bits = np.dtype(f"i{values.itemsize}")
    return (values.view(bits) * ~(gate <= 0)).view(values.dtype)


pointwise(
    "WherePositive",
    _keep_where_positive,
    lambda g: g.own("WherePositive", g.dy, g.inputs[1]),
    domain=OWN_DOMAIN,
    infer=like_first,
    spelling=lambda g, values, gate: g.Where(gate <= 0, 0, values),
)
_activation("Relu", positive_part, lambda g: g.own("WherePositive", g.dy, g.y), rectifies=True)
_activation("Tanh", np.tanh, lambda g: g.dy * (1 - g.y * g.y), saturating=True, rounds_against_one=True)
_activation("Sigmoid", sigmoid, lambda g: g.dy * g.y * (1 - g.y), saturating=True, rounds_against_one=True)
_activation("Softplus", softplus, lambda g: g.dy * g.Sigmoid(g.x), rounds_against_one=True)
_activation("Softsign", lambda x: x / (1 + np.abs(x)), lambda g: g.dy / (1 + g.Abs(g.x)) ** 2, saturating=True)
_activation(
    "Erf", erf, lambda g: g.dy * g.Exp(-g.x * g.x) * (2 / math.sqrt(math.pi)), saturating=True, rounds_against_one=True
)


def _leaky(x: Array, alpha: Any = 0.01) -> Any:
    if not np.isfinite(alpha).all():  # It must not reach the positive elements, as 0 · Inf would.
        return np.where(x < 0, x * alpha, x)
    return positive_part(x) + np.minimum(x, 0) * alpha  # Faster than np.where, whose branch is unpredictable here.


_activation("LeakyRelu", _leaky, lambda g: g.Where(g.x > 0, g.dy, g.dy * g.call.argument("alpha", 0.01)))
binary(
    "PRelu",
    _leaky,
    lambda g: (g.Where(g.x > 0, g.dy, g.dy * g.inputs[1]), g.Where(g.x > 0, 0, g.dy * g.x)),
    family="activation",
    check=lambda call: check_stretches(call, 1, call.shape(), "the slope"),
)
_activation(
    "ThresholdedRelu",
    lambda x, alpha=1.0: np.where(x > alpha, x, 0),
    lambda g: g.Where(g.x > g.call.argument("alpha", 1.0), g.dy, 0),
)
_activation(
    "Shrink",
    lambda x, bias=0.0, lambd=0.5: np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype),
    lambda g: g.Where(g.Abs(g.x) > g.call.argument("lambd", 0.5), g.dy, 0),
)


def _elu(x: Array, alpha: float = 1.0, width: float = 1.0) -> Any:
    return positive_part(x) + alpha * np.expm1(np.minimum(x, 0) / width)


def _elu_gradient(g: Backward, alpha: float, width: float = 1.0) -> Any:
    positive = g.x > 0
    return g.Where(positive, g.dy, g.dy * (alpha / width) * g.Exp(g.Where(positive, 0, g.x) / width))


_activation("Elu", _elu, lambda g: _elu_gradient(g, g.call.argument("alpha", 1.0)), rounds_against_one=True)
_activation(
    "Celu",
    lambda x, alpha=1.0: _elu(x, alpha, alpha),
    lambda g: _elu_gradient(g, *[g.call.argument("alpha", 1.0)] * 2),
    rounds_against_one=True,
)
_activation(
    "Selu",
    lambda x, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: gamma * _elu(x, alpha),
    lambda g: _elu_gradient(g, g.call.argument("alpha", _SELU_ALPHA)) * g.call.argument("gamma", _SELU_GAMMA),
    rounds_against_one=True,
)


def _hard_sigmoid_gradient(g: Backward) -> Any:
    alpha = g.call.argument("alpha", 0.2)
    line = g.x * alpha + g.call.argument("beta", 0.5)
    return g.Where(g.And(line > 0, line < 1), g.dy * alpha, 0)


_activation(
    "HardSigmoid",
    lambda x, alpha=0.2, beta=0.5: np.clip(x * alpha + beta, 0, 1),
    _hard_sigmoid_gradient,
    saturating=True,
)
_activation(
    "HardSwish",
    lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    lambda g: g.Where(g.x <= -3, 0, g.Where(g.x >= 3, g.dy, g.dy * (g.x / 3 + 0.5))),
)


def _mish_gradient(g: Backward) -> Any:
    curve = g.Tanh(g.Softplus(g.x))
    return g.dy * (curve + g.x * (1 - curve * curve) * g.Sigmoid(g.x))


def swish(x: Array, alpha: float = 1.0) -> Any:
    return x * sigmoid(x * alpha)


def _swish_gradient(g: Backward) -> Any:
    scaled = g.x * g.call.argument("alpha", 1.0)
    gate = g.Sigmoid(scaled)
    return g.dy * gate * (1 + scaled * (1 - gate))


def gelu(x: Array, approximate: str = "none") -> Any:
    curve = np.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x)) if approximate == "tanh" else erf(x * math.sqrt(0.5))
    curve += 1
    curve *= 0.5
    curve *= x
    return curve


def _gelu_gradient(g: Backward) -> Any:
    x, square = g.x, g.x * g.x
    if g.call.argument("approximate") == "tanh":
        curve = g.Tanh(_GELU_SCALE * x * (1 + _GELU_CUBIC * square))
        slope = (1 - curve * curve) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * square)
    else:
        curve, slope = g.Erf(x * math.sqrt(0.5)), g.Exp(-0.5 * square) * _GELU_SCALE
    return g.dy * 0.5 * (1 + curve + x * slope)


_activation("Mish", lambda x: x * np.tanh(softplus(x)), _mish_gradient, rounds_against_one=True)
_activation("Swish", swish, _swish_gradient)
_activation(
    "Gelu",
    gelu,
    _gelu_gradient,
    check=lambda call: check_choice(call, "approximate", "none", "tanh"),
    rounds_against_one=True,
)
_activation(
    "SwiGLU",
    lambda a, b, alpha=1.0: swish(a, alpha) * b,
    lambda g: (_swish_gradient(g) * g.inputs[1], g.dy * g.Swish(g.x, **g.call.attributes)),
)
_activation(
    "GeGLU",
    lambda a, b, approximate="none": gelu(a, approximate) * b,
    lambda g: (_gelu_gradient(g) * g.inputs[1], g.dy * g.Gelu(g.x, **g.call.attributes)),
    rounds_against_one=True,
)


def _clip(x: Array, min: Any = None, max: Any = None, *, call: Call) -> Any:
    """A bound that is left out is the largest finite number, so no infinity passes."""
    limits: Any = float_limits(call.dtype()) if is_float(x.dtype) else np.iinfo(x.dtype)
    if call.node.opset < 11 and x.dtype == np.float64:  # The bounds were float32 attributes.
        limits = np.finfo(np.float32)
    bounds = limits.min if min is None else min, limits.max if max is None else max
    low, high = (np.asarray(bound, x.dtype).reshape(()) for bound in bounds)
    return np.clip(x, low, high)


def _check_clip(call: Call) -> None:
    for index in call.given[1:]:
        if call.info(index).elements not in (1, None):
            text = f"a bound must be one number, not {shape_text(call.shape(index))}"
            raise Mismatch(text, call.whole(index), remedy="Use Min and Max for a bound per element.")


def _clip_gradient(g: Backward) -> Any:
    kept = g.Equal(g.x, g.y)
    gradients = [g.Where(kept, g.dy, 0), None, None]
    if len(g.inputs) > 1:
        clipped = g.Where(kept, 0, g.dy)
        at_max = g.Equal(g.y, g.inputs[2]) if g.call.has(2) else g.constant(False)
        at_min = g.And(g.Equal(g.y, g.inputs[1]), g.Not(at_max)) if g.call.has(1) else g.constant(False)
        gradients[1:] = g.Where(at_min, clipped, 0), g.Where(at_max, clipped, 0)
    return gradients


define(
    "Clip",
    "activation",
    _clip,
    check=_check_clip,
    gradient=_clip_gradient,
    axes=links.unchanged,
    elementwise=True,
    in_place=True,
    guard=True,
)
