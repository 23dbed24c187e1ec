"""Einsum. Its gradient is another Einsum."""

import re
import string
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info, Mismatch
from workbench.ops.core.layouts import Layout, laid_out
from workbench.ops.core.registry import define
from workbench.text import count, quoted

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def _unused(text: str) -> Iterator[str]:
    return (letter for letter in string.ascii_letters if letter not in text)


def _spelled_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A letter for every axis of each operand and of the result, with no ellipsis and nothing implied."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(map(_TERM.fullmatch, [*terms, result])):
        raise Mismatch(f"{quoted(equation)} is no equation for {count(len(ranks), 'operand')}")
    hidden = [max(0, rank - len(term) + 3) if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    dots = "".join(_unused(equation))[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [term.replace("...", dots[len(dots) - size :]) for term, size in zip(terms, hidden, strict=True)]
    result = result.replace("...", dots)
    if len(set(result)) < len(result) or not set(result) <= set("".join(terms)):
        raise Mismatch(f"each letter of the result of {quoted(equation)} must come once, and from an operand")
    return terms, result


def _letters(call: Call) -> tuple[list[str], str]:
    return _spelled_out(call.attributes["equation"], [call.rank(index) for index in call.given])


def _einsum(*operands: Array, equation: str) -> Any:
    terms, result = _spelled_out(equation, [operand.ndim for operand in operands])
    product = np.einsum(f"{','.join(terms)}->{result}", *operands, optimize=len(operands) > 1)
    return np.asarray(product, operands[0].dtype)


def _layout(call: Call) -> Layout:
    terms, result = _letters(call)
    return Layout(dict(enumerate(terms)), [result], stretches=True)


def _info(call: Call) -> list[Info]:
    terms, result = _letters(call)
    sizes: dict[str, Any] = {}
    for index, term in enumerate(terms):
        for letter, size in zip(term, call.shape(index), strict=True):
            if sizes.get(letter, 1) == 1 or (isinstance(size, int) and size != 1):
                sizes[letter] = size
    return [Info(tuple(sizes[letter] for letter in result), call.dtype())]


def _operand_gradient(g: Backward, index: int) -> Any:
    terms, result = _letters(g.call)
    fresh, dtype = _unused("".join(terms)), g.call.dtype()
    factors = [(result, g.dy), *(pair for at, pair in enumerate(zip(terms, g.inputs, strict=True)) if at != index)]
    target = ""
    for letter, size in zip(terms[index], g.call.sizes(index), strict=True):
        if letter in target:  # Only a diagonal was read.
            target += next(fresh)
            factors.append((letter + target[-1], g.EyeLike(g.zeros((size, size), dtype))))
            continue
        target += letter
        if not any(letter in term for term, _ in factors):  # It was summed away in this operand alone.
            factors.append((letter, g.constant(np.ones(size, dtype))))
    equation = f"{','.join(term for term, _ in factors)}->{target}"
    return g.Einsum(*(factor for _, factor in factors), equation=equation)


define(
    "Einsum",
    "layer",
    _einsum,
    infer=_info,
    gradient=lambda g: [_operand_gradient(g, index) for index in g.call.given],
    weighted=True,
    **laid_out(_layout),
)
