"""Softmax, its logarithm and its limit, and the classification losses that are built on them."""

import math
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core import links
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call
from workbench.ops.core.definition import zero_gradient
from workbench.ops.core.layouts import Layout, check_choice, laid_out, numbered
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
    facts |= {
        "check": lambda call: call.axis(-1),
        "mixes": lambda call: _normalised_axes(call.rank(), **call.attributes),
    }
    define(op, "activation", kernel, axes=links.unchanged, gradient=gradient, **facts)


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


def _likelihood(
    x: Array, target: Array, weight: Array | None = None, ignore_index: int | None = None, reduction: str = "mean"
) -> Any:
    counted = target != ignore_index if ignore_index is not None else np.ones(target.shape, bool)
    classes = np.where(counted, target, 0)
    if (outside := (classes < 0) | (classes >= x.shape[1])).any():
        raise IndexError(f"the label {classes[outside][0]} is not among the {x.shape[1]} classes")
    weights = counted.astype(x.dtype) if weight is None else np.where(counted, weight[classes], 0)
    losses = np.where(counted, -np.take_along_axis(x, classes[:, None], 1)[:, 0] * weights, 0)
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


def _cross_entropy(
    x: Array, target: Array, weight: Array | None = None, ignore_index: int | None = None, reduction: str = "mean"
) -> Any:
    log_probabilities = log_softmax(x, 1)
    return _likelihood(log_probabilities, target, weight, ignore_index, reduction), log_probabilities


def _layout(call: Call) -> Layout:
    check_choice(call, "reduction", "mean", "sum", "none")
    rest = numbered(call.rank() - 2, start=2)
    scores, labels = ["batch", "classes", *rest], ["batch", *rest]
    loss = labels if call.argument("reduction") == "none" else []
    return Layout({0: scores, 1: labels, 2: ["classes"]}, [loss, scores])


def _labels(call: Call) -> tuple[int, Any]:
    return 1, call.shape()[1:2]


def _likelihood_gradient(g: Backward, x: Any) -> Any:
    target, ignored = g.Cast(g.inputs[1], to=np.int64), g.call.argument("ignore_index")
    skipped = g.Equal(target, -1 if ignored is None else ignored)  # The kernel has refused a label of -1.
    classes = g.Where(skipped, 0, target)
    places = g.Unsqueeze(classes, [1])
    weights = g.Where(skipped, 0, g.Gather(g.inputs[2], classes) if g.call.has(2) else g.constant(1, x.dtype))
    share, losses = g.dy, -g.Squeeze(g.GatherElements(x, places, axis=1), [1])
    if g.call.argument("reduction", "mean") == "mean":
        share, losses = g.dy / g.ReduceSum(weights, keepdims=0), losses - g.y
    picked = g.Unsqueeze(g.Where(skipped, 0, -share * weights), [1])
    dx = g.ScatterElements(g.zeros(g.call.sizes(), x.dtype), places, picked, axis=1, reduction="add")
    return dx, None, g.own("Ungather", g.Where(skipped, 0, share * losses), classes, axis=0, shape=g.call.sizes()[1:2])


def _cross_entropy_gradient(g: Backward) -> Any:
    log_probabilities = g.LogSoftmax(g.x, axis=1)
    d_log, _, d_weight = _likelihood_gradient(g, log_probabilities) if g.dy is not None else (None, None, None)
    d_log = g.total(d_log, *g.dys[1:])
    return d_log - g.Exp(log_probabilities) * g.sum(d_log, [1]), None, d_weight


define(
    "NegativeLogLikelihoodLoss",
    "reduction",
    _likelihood,
    gradient=lambda g: _likelihood_gradient(g, g.x),
    indices=_labels,
    **laid_out(_layout),
)
define(
    "SoftmaxCrossEntropyLoss",
    "reduction",
    _cross_entropy,
    gradient=_cross_entropy_gradient,
    indices=_labels,
    rounds_against_one=True,
    **laid_out(_layout),
)
