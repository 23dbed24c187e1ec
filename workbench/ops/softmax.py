"""Softmax, its logarithm and its limit."""

import math
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops import links
from workbench.ops.backward import Backward
from workbench.ops.definition import zero_gradient
from workbench.ops.reduction import Axes, largest, total
from workbench.ops.registry import define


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
    return shifted - np.log(total(np.exp(shifted), axes))


def _hardmax(x: Array, axis: int = -1, trailing: int = 0) -> Array:
    rows, axis = (x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1) if trailing else (x, axis)
    result = np.zeros(rows.shape, x.dtype)
    if x.size:
        np.put_along_axis(result, rows.argmax(axis, keepdims=True), 1, axis)
    return result.reshape(x.shape)


def _summed(g: Backward, tensor: Any) -> Any:
    return g.sum(tensor, _normalised_axes(g.call.rank(), **g.call.attributes))


for _op, _kernel, _gradient in (
    ("Softmax", softmax, lambda g: g.y * (g.dy - _summed(g, g.dy * g.y))),
    ("LogSoftmax", log_softmax, lambda g: g.dy - g.Exp(g.y) * _summed(g, g.dy)),
    ("Hardmax", _hardmax, zero_gradient),
):
    define(_op, "activation", _kernel, check=lambda call: call.axis(-1), axes=links.unchanged, gradient=_gradient)
