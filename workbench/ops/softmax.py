"""Softmax and its logarithm."""

from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops import links
from workbench.ops.backward import Backward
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


def _summed(g: Backward, tensor: Any) -> Any:
    return g.sum(tensor, _normalised_axes(g.call.rank(), **g.call.attributes))


define("Softmax", "activation", softmax, axes=links.unchanged, gradient=lambda g: g.y * (g.dy - _summed(g, g.dy * g.y)))
define(
    "LogSoftmax",
    "activation",
    log_softmax,
    axes=links.unchanged,
    gradient=lambda g: g.dy - g.Exp(g.y) * _summed(g, g.dy),
)
