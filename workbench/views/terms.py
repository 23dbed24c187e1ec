"""A piece of arithmetic that can be written with names, written with numbers, and worked out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.graph.regions import WHOLE, region_key
from workbench.text import shape_text

COMPARISON, SUM, PRODUCT, POWER, ATOM = range(5)
"""How tightly a term binds."""

USUAL_DIGITS = 4
_ALL_DIGITS = 17
Sizes = tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    """An operand, known by its `slot`; a `literal`; or a `template` with a {} for each of its `parts`.

    least: how tightly each part must bind to go without brackets.
    function: works it out. None where numbers in place of the names would tell a reader nothing.
    """

    shape: Sizes
    template: str = ""
    parts: tuple["Term", ...] = ()
    least: tuple[int, ...] = ()
    binding: int = ATOM
    function: Callable[..., Any] | None = None
    slot: int = -1
    literal: Array | None = None
    size: int = 1

    def written(self, operands: Sequence[Any], digits: int = USUAL_DIGITS) -> str:
        """`operands` has a name or an array for each slot."""
        if not self.parts:
            content = operands[self.slot] if self.literal is None else self.literal
            return content if isinstance(content, str) else numbers_text(content, digits)
        texts = []
        for index, (part, least) in enumerate(zip(self.parts, self.least, strict=True)):
            text = part.written(operands, digits)
            leads = index == 0 and self.template.startswith("{") and least <= PRODUCT
            is_clear = part.binding >= least and (least == COMPARISON or leads or not text.startswith("−"))
            texts.append(text if is_clear else f"({text})")
        return self.template.format(*texts)

    def worked_out(self, operands: Sequence[Any], digits: int) -> Array | None:
        """What a reader gets from the numbers as they are written. None if an operand or a function is missing."""
        if not self.parts:
            content = operands[self.slot] if self.literal is None else self.literal
            return None if content is None else _rounded(content, digits)
        values = [part.worked_out(operands, digits) for part in self.parts]
        if self.function is None or any(value is None for value in values):
            return None
        with np.errstate(all="ignore"):
            return np.asarray(self.function(*values), np.float64)


def compound(
    shape: Sizes,
    template: str,
    parts: Sequence[Term],
    function: Callable[..., Any] | None,
    binding: int = ATOM,
    least: Sequence[int] = (),
) -> Term:
    least = tuple(least) or (COMPARISON,) * len(parts)
    return Term(shape, template, tuple(parts), least, binding, function, size=1 + sum(part.size for part in parts))


def literal(value: Any) -> Term:
    return Term(np.shape(value), literal=np.asarray(value))


def called(name: str, function: Callable[..., Any] | None, shape: Sizes, parts: Sequence[Term], *more: str) -> Term:
    return compound(shape, f"{as_template(name)}({', '.join(['{}'] * len(parts) + list(more))})", parts, function)


def infix(symbol: str, function: Callable[..., Any], binding: int, parts: Sequence[Term]) -> Term:
    """Element by element, and from left to right."""
    if len(parts) == 1:
        return parts[0]
    shape = np.broadcast_shapes(*(part.shape for part in parts))
    bare = [_without_leading_ones(part) for part in parts]
    parts = bare if np.broadcast_shapes(*(part.shape for part in bare)) == shape else parts
    least = [max(binding, SUM), *[binding + 1] * (len(parts) - 1)]
    template = f" {symbol} ".join(["{}"] * len(parts))
    return compound(shape, template, parts, lambda *values: reduce(function, values), binding, least)


def placed(part: Term, region: str, shape: Sizes) -> Term:
    """The part in a region of a tensor that is zero elsewhere."""

    def pad(value: Array) -> Array:
        whole = np.zeros(shape)
        whole[region_key(region)] = value
        return whole

    if region == WHOLE:
        return part
    return compound(shape, f"{{}} at [{as_template(region)}]", [part], pad, PRODUCT, [PRODUCT])


def reshaped(term: Term, shape: Sizes) -> Term:
    term = before_reshaping(term)
    if term.shape == shape:
        return term
    return called("reshape", lambda value: value.reshape(shape), shape, [term], shape_text(shape))


def before_reshaping(term: Term) -> Term:
    return term.parts[0] if term.template.startswith("reshape(") else term


def _without_leading_ones(term: Term) -> Term:
    """Broadcasting puts those back by itself."""
    inner = before_reshaping(term)
    return inner if term.shape == (1,) * (len(term.shape) - len(inner.shape)) + inner.shape else term


def as_template(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def numbers_text(array: Any, digits: int = USUAL_DIGITS) -> str:
    if np.ndim(array):
        return f"[{', '.join(numbers_text(row, digits) for row in array)}]"
    return _plain(array, digits).replace("-", "−").replace("nan", "NaN").replace("inf", "Inf")


def _plain(number: Any, digits: int) -> str:
    if np.asarray(number).dtype.kind in "iub":
        return str(int(number))
    value = float(number)
    if value == 0 and digits < _ALL_DIGITS:  # The sign of a zero rarely matters.
        return "0"
    if math.isfinite(value) and 10**digits <= abs(round(value)) < 10**6:
        return f"{value:.0f}"
    text = repr(value).removesuffix(".0") if digits >= _ALL_DIGITS else f"{value:.{digits}g}"
    mantissa, _, exponent = text.partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def _rounded(array: Array, digits: int) -> Array:
    return np.array([float(_plain(item, digits)) for item in array.flat]).reshape(array.shape)


def fewest_digits(term: Term, operands: Sequence[Any], result: Array) -> int | None:
    """With how many digits the operands must be written to give the result: a difference of near numbers takes more."""
    shown = _rounded(result, USUAL_DIGITS)
    for digits in (USUAL_DIGITS, 5, 6, 7, 9, _ALL_DIGITS):
        value = term.worked_out(operands, digits)
        if value is not None and value.shape == shown.shape and np.isclose(value, shown, 1e-3, 0, True).all():
            return digits
    return None
