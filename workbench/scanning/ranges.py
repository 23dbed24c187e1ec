"""Interval arithmetic: the range of a node's result, from the ranges of its operands."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from workbench.ops.core import registry
from workbench.ops.core.call import Call

_ROUNDING = 2.0  # A factor that covers the rounding of a long sum, or of a function such as Exp.
_FLOAT32_MOST = float(np.finfo(np.float32).max)


class Unbounded(Exception):
    """A result may be NaN or Inf, or there is no rule to tell."""


@dataclass(frozen=True, slots=True)
class Range:
    low: float
    high: float

    @staticmethod
    def around(*numbers: Any) -> "Range":
        if not all(abs(float(each)) <= _FLOAT32_MOST for each in numbers):
            raise Unbounded
        return Range(float(min(numbers)), float(max(numbers)))

    @staticmethod
    def of(array: Any) -> "Range":
        return Range.around(array.min(), array.max())

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    def holds(self, array: Any) -> bool:
        return bool(self.low <= array.min() and array.max() <= self.high)

    def __or__(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))

    def __neg__(self) -> "Range":
        return Range(-self.high, -self.low)

    def __add__(self, other: "Range") -> "Range":
        return _at_the_corners(np.add, self, other)

    def __mul__(self, other: "Range") -> "Range":
        return _at_the_corners(np.multiply, self, other)

    def __truediv__(self, other: "Range") -> "Range":
        _require(other.low > 0 or other.high < 0)
        return _at_the_corners(np.divide, self, other)

    def __abs__(self) -> "Range":
        return Range(max(0.0, self.low, -self.high), self.size)


_ZERO, _ONE, _UNIT, _SIGNED_UNIT = Range(0, 0), Range(1, 1), Range(0, 1), Range(-1, 1)
_ROUGHLY = Range(1 / _ROUNDING, _ROUNDING)


@np.errstate(all="ignore")
def range_of(call: Call, operands: list[Any]) -> Range:
    """Of every result of a built-in operator of ONNX. An operand that is left out is None."""
    if registry.find(call.node).moves:
        return reduce(Range.__or__, operands if registry.find(call.node).moves == "all" else operands[:1])  # type: ignore[no-any-return]
    _require(call.node.op in RULES and not any(call.node.outputs[1:]))
    _require(all(math.isfinite(each) for each in call.attributes.values() if isinstance(each, float)))
    return RULES[call.node.op](call, *operands)


def _require(condition: object) -> None:
    if not condition:
        raise Unbounded


def _at_the_corners(function: Callable[..., Any], first: Range, second: Range) -> Range:
    """In float32, whose rounding keeps the order of numbers. So a mask of the lowest float can be added to a score."""
    ours, theirs = (np.array([each.low, each.high], np.float32) for each in (first, second))
    return Range.around(*function(ours[:, None], theirs).flat)


def _within(size: float) -> Range:
    return Range.around(-size * _ROUNDING, size * _ROUNDING)


def _rising(function: Callable[..., Any], x: Range) -> Range:
    return Range.around(*function(np.array([x.low, x.high], np.float32))) * _ROUGHLY


def _sum(x: Range, terms: int) -> Range:
    return x * Range.around(1 / _ROUNDING, terms * _ROUNDING)


def _mean(call: Call, x: Range, *_: Any) -> Range:
    _sum(x, math.prod(call.sizes()))
    return (x | _ZERO) * _ROUGHLY


def _pooled(call: Call, x: Range) -> Range:
    """A window that holds nothing but padding has no largest element, and no mean."""
    _require(max(call.argument("pads", (0,))) < min(call.argument("kernel_shape")))
    _require(max(call.argument("dilations", (1,))) == 1)
    return x if call.node.op == "MaxPool" else _mean(call, x)


def _power(call: Call, x: Range, exponent: Range) -> Range:
    _require(exponent.low == exponent.high and exponent.low in (1, 2, 3, 4))
    return _rising(lambda ends: ends**exponent.low, x if exponent.low % 2 else abs(x))


def _clipped(call: Call, x: Range, least: Range | None = None, most: Range | None = None) -> Range:
    for choose, limit, name in ((np.maximum, least, "min"), (np.minimum, most, "max")):
        if limit := limit or (Range.around(call.attributes[name]) if name in call.attributes else None):
            x = _at_the_corners(choose, x, limit)
    return x


def _product(call: Call, x: Range, w: Range, bias: Range | None = None) -> Range:
    op, sizes = call.node.op, call.sizes(1)
    if op in ("MatMul", "Gemm"):
        terms = call.sizes()[0 if call.attributes.get("transA") else -1]
    else:
        terms = math.prod(sizes) // sizes[op == "ConvTranspose"]
    alpha, beta = (max(1, abs(call.attributes.get(name, 1))) for name in ("alpha", "beta"))
    return _within(alpha * terms * x.size * w.size + beta * (bias or _ZERO).size)


def _standardised(call: Call, x: Range, scale: Range, bias: Range | None = None) -> Range:
    """Among n numbers, none is more than √n standard deviations from their mean."""
    _require(call.argument("epsilon", 1e-5) > 1e-30 and call.argument("stash_type", 1) == 1)
    _sum(_within(2 * x.size) * _within(2 * x.size), elements := math.prod(call.sizes()))
    return _within(math.sqrt(elements) * scale.size + (bias or _ZERO).size)


def _batch_norm(call: Call, x: Range, scale: Range, bias: Range, mean: Range, variance: Range) -> Range:
    epsilon = call.argument("epsilon", 1e-5)
    least = variance.low + epsilon  # With one of them negative, float32 might round it to 0.
    _require(not call.argument("training_mode") and min(variance.low, epsilon) >= 0 and least > 1e-30)
    return _within(max(1, x.size + mean.size) * max(1, scale.size) * max(1, 1 / math.sqrt(least)) + bias.size)


def _cast(call: Call, x: Range) -> Range:
    kind = call.outputs[0].dtype.kind  # type: ignore[union-attr]
    return _UNIT if kind == "b" else x * _ONE if kind == "f" else Range(math.floor(x.low), math.ceil(x.high))


def _padded(call: Call, x: Range, pads: Range | None = None, value: Range | None = None, *_: Any) -> Range:
    return x | (value or Range.around(call.attributes.get("constant_value", 0)))


def _resized(call: Call, x: Range, *_: Any) -> Range:
    _require(call.argument("mode") != "cubic" and "crop" not in call.argument("coordinate_transformation_mode", ""))
    return _within(x.size)


_GROUPS: dict[str, Any] = {
    "Add Sum": lambda call, *terms: reduce(Range.__add__, terms),
    "Sub": lambda call, x, y: x + -y,
    "Mul": lambda call, x, y: abs(x) * abs(x) if len(set(call.node.inputs)) == 1 else x * y,
    "Div": lambda call, x, y: x / y,
    "Reciprocal": lambda call, x: _ONE / x,
    "Neg": lambda call, x: -x,
    "Abs": lambda call, x: abs(x),
    "Pow": _power,
    "Sqrt": lambda call, x: _rising(np.sqrt, x),
    "Log": lambda call, x: _rising(np.log, x),
    "Exp": lambda call, x: _rising(np.exp, x) | _ZERO,
    "Relu": lambda call, x: _at_the_corners(np.maximum, x, _ZERO),
    "Max": lambda call, *operands: reduce(lambda x, y: _at_the_corners(np.maximum, x, y), operands),
    "Min": lambda call, *operands: reduce(lambda x, y: _at_the_corners(np.minimum, x, y), operands),
    "Clip": _clipped,
    "Where": lambda call, condition, x, y: x | y,
    "LeakyRelu": lambda call, x: x | x * Range.around(call.argument("alpha", 0.01)),
    "PRelu": lambda call, x, slope: x | x * slope,
    "Gelu HardSwish": lambda call, x: _within(6 * x.size),
    "Sigmoid HardSigmoid Softmax": lambda call, x: _UNIT * _ROUGHLY,
    "Tanh Erf Sin Cos": lambda call, x: _SIGNED_UNIT * _ROUGHLY,
    "Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor Not IsNaN": lambda call, *_: _UNIT,
    "Cast": _cast,
    "Pad": _padded,
    "Resize": _resized,
    "ArgMax ArgMin": lambda call, x: Range(0, max(call.sizes(), default=1)),
    "ReduceMax ReduceMin GlobalMaxPool": lambda call, x, *_: x,
    "ReduceSum CumSum": lambda call, x, *_: _sum(x | _ZERO, math.prod(call.sizes())),
    "ReduceL2": lambda call, x, *_: _rising(np.sqrt, _sum(abs(x) * abs(x), math.prod(call.sizes()))),
    "ReduceMean GlobalAveragePool": _mean,
    "MaxPool AveragePool": _pooled,
    "MatMul Gemm Conv ConvTranspose": _product,
    "LayerNormalization RMSNormalization InstanceNormalization GroupNormalization": _standardised,
    "BatchNormalization": _batch_norm,
}
RULES: dict[str, Callable[..., Range]] = {op: rule for group, rule in _GROUPS.items() for op in group.split()}
