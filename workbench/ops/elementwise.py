"""Arithmetic, comparisons and bits, each operator with its gradient beside it."""

import functools
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, is_float
from workbench.ops.core.backward import Backward
from workbench.ops.core.broadcasting import binary, check_broadcast, pointwise
from workbench.ops.core.call import Call
from workbench.ops.core.definition import zero_gradient
from workbench.ops.core.layouts import check_choice


def _logarithm_error(x: float) -> str | None:
    return "the logarithm of zero" if x == 0 else "the logarithm of a negative number" if x < 0 else None


def _root_error(x: float) -> str | None:
    return "the square root of a negative number" if x < 0 else None


def _division_error(a: float, b: float) -> str | None:
    return None if b != 0 else "zero divided by zero" if a == 0 else "a division by zero"


def _beyond_one(x: float) -> str | None:
    return "undefined, as the operand must lie between -1 and 1" if abs(x) >= 1 else None


def _below_one(x: float) -> str | None:
    return "undefined, as the operand must be at least 1" if x < 1 else None


binary("Add", np.add, lambda g: (g.dy, g.dy), symbol="+")
binary("Sub", np.subtract, lambda g: (g.dy, -g.dy), symbol="-")
binary("Mul", np.multiply, lambda g: (g.dy * g.inputs[1], g.dy * g.inputs[0]), symbol="×")
pointwise("Sum", lambda *terms: functools.reduce(np.add, terms), lambda g: [g.dy] * len(g.inputs), symbol="+")
pointwise("Neg", np.negative, lambda g: -g.dy)
pointwise("Abs", np.abs, lambda g: g.dy * g.Sign(g.x))
pointwise("Sign", np.sign, zero_gradient, stepwise=True)
pointwise("Floor", np.floor, zero_gradient, stepwise=True)
pointwise("Ceil", np.ceil, zero_gradient, stepwise=True)
pointwise("Reciprocal", np.reciprocal, lambda g: -g.dy * g.y * g.y, domain_error=lambda x: _division_error(1, x))
pointwise("Sqrt", np.sqrt, lambda g: g.dy / (2 * g.y), domain_error=_root_error)
pointwise("Exp", np.exp, lambda g: g.dy * g.y)
pointwise("Log", np.log, lambda g: g.dy / g.x, domain_error=_logarithm_error, rounds_against_one=True)
pointwise("Sin", np.sin, lambda g: g.dy * g.Cos(g.x), rounds_against_one=True)
pointwise("Cos", np.cos, lambda g: -g.dy * g.Sin(g.x), rounds_against_one=True)
pointwise("Tan", np.tan, lambda g: g.dy * (1 + g.y * g.y))
pointwise("Asin", np.arcsin, lambda g: g.dy / g.Sqrt(1 - g.x * g.x), domain_error=_beyond_one)
pointwise("Acos", np.arccos, lambda g: -g.dy / g.Sqrt(1 - g.x * g.x), domain_error=_beyond_one)
pointwise("Atan", np.arctan, lambda g: g.dy / (1 + g.x * g.x))
pointwise("Sinh", np.sinh, lambda g: g.dy * g.Cosh(g.x))
pointwise("Cosh", np.cosh, lambda g: g.dy * g.Sinh(g.x))
pointwise("Asinh", np.arcsinh, lambda g: g.dy / g.Cosh(g.y))
pointwise("Acosh", np.arccosh, lambda g: g.dy / g.Sinh(g.y), domain_error=_below_one)
pointwise("Atanh", np.arctanh, lambda g: g.dy / (1 - g.x * g.x), domain_error=_beyond_one)
pointwise("Expm1", np.expm1, lambda g: g.dy * g.Exp(g.x))
pointwise("Log1p", np.log1p, lambda g: g.dy / (1 + g.x), domain_error=lambda x: _logarithm_error(1 + x))
pointwise("Round", np.rint, zero_gradient, stepwise=True)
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


binary("Div", _divide, _divide_gradient, symbol="/", domain_error=_division_error)
pointwise(
    "Mod",
    _remainder,
    lambda g: (g.dy, -g.dy * g.Round((g.x - g.y) / g.inputs[1])),
    symbol="mod",
    domain_error=_division_error,
    stepwise=True,
)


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


def _power_error(base: float, exponent: float) -> str | None:
    if base == 0 and exponent < 0:
        return "a negative power of zero"
    return "a fractional power of a negative number" if base < 0 and not exponent.is_integer() else None


binary("Pow", _power, _power_gradient, symbol="^", domain_error=_power_error)


def _extreme_gradient(g: Backward) -> Any:
    """Operands that tie share the gradient equally."""
    winners = [g.Cast(g.Equal(operand, g.y), to=g.y.dtype) for operand in g.inputs]
    share = g.dy / g.Sum(*winners)
    return [share * winner for winner in winners]


pointwise("Max", lambda *operands: functools.reduce(np.maximum, operands), _extreme_gradient, guard=True)
pointwise("Min", lambda *operands: functools.reduce(np.minimum, operands), _extreme_gradient, guard=True)


binary("Equal", np.equal, any_dtype=True, guard=True)
binary("Greater", np.greater)
pointwise("GreaterOrEqual", np.greater_equal)
binary("Less", np.less)
pointwise("LessOrEqual", np.less_equal)
binary("And", np.logical_and)
binary("Or", np.logical_or)
binary("Xor", np.logical_xor)
pointwise("Not", np.logical_not)
pointwise("IsNaN", np.isnan, any_dtype=True, guard=True)
pointwise(
    "Where",
    lambda condition, a, b: np.where(condition, a, b),
    lambda g: (None, g.Where(g.inputs[0], g.dy, 0), g.Where(g.inputs[0], 0, g.dy)),
    any_dtype=True,
    guard=True,
    chooses=True,
)


def _is_infinite(x: Array, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return np.isinf(x) & np.where(x > 0, bool(detect_positive), bool(detect_negative))


def _check_shift(call: Call) -> None:
    check_choice(call, "direction", "LEFT", "RIGHT")
    check_broadcast(call)


pointwise("IsInf", _is_infinite, any_dtype=True, guard=True)
pointwise("BitwiseAnd", np.bitwise_and)
pointwise("BitwiseOr", np.bitwise_or)
pointwise("BitwiseXor", np.bitwise_xor)
pointwise("BitwiseNot", np.invert)
pointwise("BitShift", lambda x, y, direction: x << y if direction == "LEFT" else x >> y, check=_check_shift)
