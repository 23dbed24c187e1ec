"""Arithmetic, each operator with its gradient beside it."""

import functools
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, is_float
from workbench.ops.core.backward import Backward
from workbench.ops.core.broadcasting import pointwise
from workbench.ops.core.definition import zero_gradient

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
pointwise("Tan", np.tan, lambda g: g.dy * (1 + g.y * g.y))
pointwise("Asin", np.arcsin, lambda g: g.dy / g.Sqrt(1 - g.x * g.x))
pointwise("Acos", np.arccos, lambda g: -g.dy / g.Sqrt(1 - g.x * g.x))
pointwise("Atan", np.arctan, lambda g: g.dy / (1 + g.x * g.x))
pointwise("Sinh", np.sinh, lambda g: g.dy * g.Cosh(g.x))
pointwise("Cosh", np.cosh, lambda g: g.dy * g.Sinh(g.x))
pointwise("Asinh", np.arcsinh, lambda g: g.dy / g.Cosh(g.y))
pointwise("Acosh", np.arccosh, lambda g: g.dy / g.Sinh(g.y))
pointwise("Atanh", np.arctanh, lambda g: g.dy / (1 - g.x * g.x))
pointwise("Expm1", np.expm1, lambda g: g.dy * g.Exp(g.x))
pointwise("Log1p", np.log1p, lambda g: g.dy / (1 + g.x))
pointwise("Round", np.rint, zero_gradient)
pointwise(
    "Mean",
    lambda *terms: functools.reduce(np.add, terms) / len(terms),
    lambda g: [g.dy / len(g.inputs)] * len(g.inputs),
)


def _divide(a: Array, b: Array) -> Any:
    if is_float(a.dtype):
        return a / b
    if not b.all():
        raise ZeroDivisionError("an integer is divided by zero")
    return (a - np.fmod(a, b)) // b  # ONNX rounds towards zero, and NumPy down.


def _divide_gradient(g: Backward) -> Any:
    da = g.dy / g.inputs[1]
    return da, -da * g.y


def _remainder(a: Array, b: Array, fmod: int = 0) -> Any:
    if not is_float(a.dtype) and not b.all():
        raise ZeroDivisionError("an integer is divided by zero")
    return np.fmod(a, b) if fmod else np.mod(a, b)


pointwise("Div", _divide, _divide_gradient)
pointwise("Mod", _remainder, lambda g: (g.dy, -g.dy * g.Round((g.x - g.y) / g.inputs[1])))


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


def _extreme_gradient(g: Backward) -> Any:
    """Operands that tie share the gradient equally."""
    winners = [g.Cast(g.Equal(operand, g.y), to=g.y.dtype) for operand in g.inputs]
    share = g.dy / g.Sum(*winners)
    return [share * winner for winner in winners]


pointwise("Max", lambda *operands: functools.reduce(np.maximum, operands), _extreme_gradient)
pointwise("Min", lambda *operands: functools.reduce(np.minimum, operands), _extreme_gradient)
