"""Normalisations that have no weights."""

from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core import links
from workbench.ops.core.adjoints import by_kernel
from workbench.ops.core.backward import Backward
from workbench.ops.core.broadcasting import like_first
from workbench.ops.core.call import Call
from workbench.ops.core.layouts import check_choice
from workbench.ops.core.registry import define
from workbench.ops.reduction import mean, norm, norm_gradient

_MVN_AXES, _MVN_EPSILON = (0, 2, 3), 1e-9


def _to_unit_norm(x: Array, axis: int = -1, p: int = 2) -> Any:
    length = norm(x, (axis,), p)
    return x / np.where(length == 0, 1, length)


def _check_unit_norm(call: Call) -> None:
    check_choice(call, "p", 2, 1)
    call.axis(-1)


def _unit_norm_gradient(g: Backward) -> Any:
    axes, p = (g.call.axis(-1),), g.call.argument("p", 2)
    length = g.op(f"ReduceL{p}", g.x, axes)
    return (g.dy - norm_gradient(g, g.sum(g.dy * g.y, axes), length, axes, p)) / length


def _mean_variance(x: Array, axes: tuple[int, ...] = _MVN_AXES, epsilon: float = _MVN_EPSILON) -> Any:
    axes = axes or tuple(range(x.ndim))
    centred = x - mean(x, axes)
    return centred / (np.sqrt(mean(centred * centred, axes)) + epsilon)


def _mean_variance_gradient(g: Backward) -> Any:
    axes = list(g.call.argument("axes", _MVN_AXES) or range(g.call.rank()))
    centred = g.x - g.ReduceMean(g.x, axes)
    deviation = g.Sqrt(g.ReduceMean(centred * centred, axes))
    along = centred / g.Where(g.Equal(deviation, 0), 1, deviation) * g.ReduceMean(g.dy * g.y, axes)
    return (g.dy - g.ReduceMean(g.dy, axes) - along) / (deviation + g.call.argument("epsilon", _MVN_EPSILON))


def _across_channels(x: Array, before: int, after: int) -> Array:
    """Each channel plus its neighbours."""
    result = x.copy()
    for shift in range(1, min(max(before, after) + 1, x.shape[1])):
        if shift <= before:
            result[:, shift:] += x[:, :-shift]
        if shift <= after:
            result[:, :-shift] += x[:, shift:]
    return result


def _response(x: Array, size: int, alpha: float, bias: float) -> Any:
    return bias + alpha / size * _across_channels(x * x, (size - 1) // 2, size // 2)


def _local_response(x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Any:
    return x * _response(x, size, alpha, bias) ** -beta


def _local_response_gradient(
    dys: Any, x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> list[Array]:
    response = _response(x, size, alpha, bias)
    direct = dys[0] * response**-beta
    return [direct - 2 * alpha * beta / size * x * _across_channels(direct * x / response, size // 2, (size - 1) // 2)]


for _op, _kernel, _gradient, _check in (
    ("LpNormalization", _to_unit_norm, _unit_norm_gradient, _check_unit_norm),
    (
        "MeanVarianceNormalization",
        _mean_variance,
        _mean_variance_gradient,
        lambda call: call.axes(call.argument("axes", _MVN_AXES)),
    ),
    ("LRN", _local_response, by_kernel("LRN", _local_response_gradient, 0), None),
):
    define(_op, "normalisation", _kernel, check=_check, infer=like_first, axes=links.unchanged, gradient=_gradient)
