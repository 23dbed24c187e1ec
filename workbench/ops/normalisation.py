"""Normalisation layers."""

from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.graph.schemas import input_name
from workbench.ops import links
from workbench.ops.backward import Backward, NoGradient
from workbench.ops.broadcasting import check_stretches
from workbench.ops.call import Call, Mismatch, differ
from workbench.ops.reduction import mean
from workbench.ops.registry import define
from workbench.text import shape_text

_EPSILON = 1e-5


def check_per_channel(call: Call) -> None:
    """Every input after the first must hold one value per channel."""
    x = call.shape()
    if len(x) < 2:
        return
    for index in call.given[1:]:
        shape = call.shape(index)
        if len(shape) != 1 or differ(shape[0], x[1]):
            raise Mismatch(
                f"{shape_text(x)} has {x[1]} channels, but its {input_name(call.node, index)} is {shape_text(shape)}",
                call.suspect(0, 1),
                call.suspect(index, *range(len(shape))),
                remedy="It needs one value per channel, and the channels on axis 1.",
            )


def _batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    running_mean: Array,
    variance: Array,
    epsilon: float = _EPSILON,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:
    per_channel = (-1,) + (1,) * (x.ndim - 2)
    result = x - running_mean.astype(x.dtype, copy=False).reshape(per_channel)
    result *= (scale / np.sqrt(variance + epsilon)).reshape(per_channel)
    result += bias.reshape(per_channel)
    return result


def _refuse_training(call: Call) -> str | None:
    training = call.argument("training_mode") or any(call.node.outputs[1:])
    return "it does not compute batch statistics, as training mode asks" if training else None


def _batch_norm_gradient(g: Backward) -> Any:
    if refusal := _refuse_training(g.call):
        raise NoGradient(refusal)
    x, scale, _, running_mean, variance = g.inputs
    rank = g.call.rank()
    per_channel, others = (-1,) + (1,) * (rank - 2), [0, *range(2, rank)]
    inverse = 1 / g.Sqrt(variance + g.call.argument("epsilon", _EPSILON))
    gain = scale * inverse
    d_bias = g.sum(g.dy, others, keepdims=0)
    d_scale = g.sum(g.dy * (x - g.Reshape(running_mean, per_channel)), others, keepdims=0) * inverse
    return g.dy * g.Reshape(gain, per_channel), d_scale, d_bias, -d_bias * gain, -0.5 * d_scale * gain * inverse


define(
    "BatchNormalization",
    "normalisation",
    _batch_norm,
    supports=_refuse_training,
    check=check_per_channel,
    axes=links.unchanged,
    gradient=_batch_norm_gradient,
)


def _layer_norm(
    x: Array, scale: Array, bias: Array | None = None, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Any:
    axes = tuple(range(axis % x.ndim, x.ndim))
    centre = mean(x, axes)
    result = x - centre
    inverse = 1 / np.sqrt(mean(result * result, axes) + epsilon)
    result *= inverse
    result *= scale
    if bias is not None:
        result += bias
    return result, centre.astype(np.float32), inverse.astype(np.float32)


def _check_layer_norm(call: Call) -> None:
    x = call.shape()
    call.axis(-1)
    for index in call.given[1:]:
        try:
            check_stretches(call, index, x, f"its {input_name(call.node, index)}")
        except Mismatch as mismatch:
            normalised = call.suspect(0, *range(call.axis(-1), len(x)))
            raise Mismatch(str(mismatch), normalised, *mismatch.suspects) from None


def _layer_norm_gradient(g: Backward) -> Any:
    if any(dy is not None for dy in g.dys[1:]):
        raise NoGradient("its Mean and InvStdDev outputs are not differentiated")
    axes = list(range(g.call.axis(-1), g.call.rank()))
    centred = g.x - g.ReduceMean(g.x, axes)
    inverse = 1 / g.Sqrt(g.ReduceMean(centred * centred, axes) + g.call.argument("epsilon", _EPSILON))
    normal, d_normal = centred * inverse, g.dy * g.inputs[1]
    dx = inverse * (d_normal - g.ReduceMean(d_normal, axes) - normal * g.ReduceMean(d_normal * normal, axes))
    return dx, g.dy * normal, g.dy


define(
    "LayerNormalization",
    "normalisation",
    _layer_norm,
    check=_check_layer_norm,
    axes=links.unchanged,
    gradient=_layer_norm_gradient,
)
