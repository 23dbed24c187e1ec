"""Softmax, its logarithm and its limit."""

import math
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core import links
from workbench.ops.core.backward import Backward
from workbench.ops.core.definition import zero_gradient
from workbench.ops.core.registry import define
from workbench.ops.reduction import Axes, largest, total


def _normalised_axes(rank: int, axis: int = -1, trailing: int = 0) -> Axes:
    return tuple(range(axis % rank, rank)) if trailing else (axis % rank,)


def softmax(x: Array, axis: int = -1, trailing: int = 0) -> Any:
    axes = _normalised_axes(x.ndim, axis, trailing)
    result = x - largest(x, axes)
    np.exp(result, out=result)
    result /= total(result, axes)
    return result


def log_softmax(x: Array, axis: int = -1, trailing: int = 0) -> Any:
    axes = _normalised_axes(x.ndim, axis, trailing)
    shifted = x - largest(x, axes)
    # The largest term is exactly 1. Leaving it out of the sum keeps the digits of a probability close to 1.
    terms, is_largest = np.exp(shifted), shifted == 0
    terms -= is_largest
    shifted -= np.log1p(total(terms, axes) + (total(is_largest, axes) - 1).astype(x.dtype))
    return shifted


def _hardmax(x: Array, axis: int = -1, trailing: int = 0) -> Array:
    rows, axis = (x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1) if trailing else (x, axis)
    result = np.zeros(rows.shape, x.dtype)
    if x.size:
        np.put_along_axis(result, rows.argmax(axis, keepdims=True), 1, axis)
    return result.reshape(x.shape)


def _summed(g: Backward, tensor: Any) -> Any:
    return g.sum(tensor, _normalised_axes(g.call.rank(), **g.call.attributes))


def _all_masked(x: Array) -> str | None:
    if np.isneginf(x).any() and not np.isposinf(x).any():
        return "every element of that row is -Inf, so the mask leaves nothing to choose from"
    return None


def _define(op: str, kernel: Any, gradient: Any, **facts: Any) -> None:
    define(op, "activation", kernel, check=lambda call: call.axis(-1), axes=links.unchanged, gradient=gradient, **facts)


_define(
    "Softmax", softmax, lambda g: g.y * (g.dy - _summed(g, g.dy * g.y)), nonfinite_cause=_all_masked, sums_to_one=True
)
_define(
    "LogSoftmax",
    log_softmax,
    lambda g: g.dy - g.Exp(g.y) * _summed(g, g.dy),
    nonfinite_cause=_all_masked,
    rounds_against_one=True,
)
_define("Hardmax", _hardmax, zero_gradient, stepwise=True)
