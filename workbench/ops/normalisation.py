"""Normalisation layers that learn a scale."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, from_onnx
from workbench.graph.schemas import input_name
from workbench.ops.core import links
from workbench.ops.core.backward import Backward
from workbench.ops.core.broadcasting import check_stretches, like_first
from workbench.ops.core.call import Call, Info, Mismatch, differ, filled_up
from workbench.ops.core.layouts import Layout, check_layout, numbered
from workbench.ops.core.registry import define
from workbench.ops.reduction import Axes, mean
from workbench.text import number, shape_text

_EPSILON = 1e-5
_MOMENTUM = 0.9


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


def _standardised(x: Array, axes: Axes, epsilon: float) -> tuple[Array, Array, Array]:
    """x with mean 0 and variance 1, as a new array; then the mean and the variance that it had."""
    centre = mean(x, axes)
    result = x - centre
    variance = mean(result * result, axes)
    result *= 1 / np.sqrt(variance + epsilon)
    return result, centre, variance


class _Standardising:
    """The same as nodes, for a gradient rule."""

    def __init__(self, g: Backward, x: Any, shape: Sequence[int], axes: Sequence[int]) -> None:
        self._g, self._axes, self._share = g, list(axes), 1 / max(1, math.prod(shape[axis] for axis in axes))
        self._centred = x - self._mean(x)
        self.inverse = 1 / g.Sqrt(self._mean(self._centred * self._centred) + g.call.argument("epsilon", _EPSILON))
        self.normal = self._centred * self.inverse

    def _mean(self, x: Any) -> Any:
        return self._g.ReduceMean(x, self._axes)

    def back(self, d_normal: Any, d_mean: Any = None, d_variance: Any = None) -> Any:
        """The gradient of x, from those of the three results that have one."""
        terms = [None if d_mean is None else d_mean * self._share]
        if d_normal is not None:
            along = self.normal * self._mean(d_normal * self.normal)
            terms.append(self.inverse * (d_normal - self._mean(d_normal) - along))
        if d_variance is not None:
            terms.append(d_variance * (2 * self._share) * self._centred)
        return self._g.total(*terms)


def _is_training(call: Call) -> bool:
    return bool(call.argument("training_mode", call.node.opset < 14 and any(call.node.outputs[1:])))


def _batch_layout(rank: int, parameter: Sequence[int]) -> tuple[tuple[int, ...], Axes]:
    """The shape that lines a parameter up with x, and the axes of x that share one of its elements."""
    return (*parameter, *[1] * (rank - 1 - len(parameter))), (0, *range(1 + len(parameter), rank))


def _batch_norm(
    x: Array,
    *parameters: Array,
    epsilon: float = _EPSILON,
    momentum: float = _MOMENTUM,
    training_mode: int = 0,
    spatial: int = 1,
    call: Call,
) -> Any:
    shape, axes = _batch_layout(x.ndim, parameters[0].shape)
    scale, bias, centre, variance = (parameter.astype(x.dtype, copy=False).reshape(shape) for parameter in parameters)
    statistics = []
    if _is_training(call):
        result, *batch = _standardised(x, axes, epsilon)
        saved = [new.reshape(old.shape).astype(old.dtype) for new, old in zip(batch, parameters[2:], strict=True)]
        running = [old * momentum + new * (1 - momentum) for new, old in zip(saved, parameters[2:], strict=True)]
        statistics = [*running, *saved]
    else:
        result, scale = x - centre, scale / np.sqrt(variance + epsilon)
    result *= scale
    result += bias
    return [result, *statistics] if statistics else [result] * len(call.node.outputs)


def _check_batch_norm(call: Call) -> None:
    if any(call.node.outputs[1:]) and not _is_training(call):
        raise Mismatch("it gives statistics only in training mode")
    if call.argument("spatial", 1):
        check_per_channel(call)
    else:
        labels = numbered(call.rank())
        check_layout(call, Layout({0: labels, **dict.fromkeys(range(1, 5), labels[1:])}))


def _batch_norm_gradient(g: Backward) -> Any:
    parameter = g.call.sizes(1)
    shape, axes = _batch_layout(g.call.rank(), parameter)

    def lined_up(tensor: Any) -> Any:
        return tensor if tensor is None else g.reshape(g.Cast(tensor, to=g.x.dtype), shape)

    def collected(tensor: Any) -> Any:
        return g.reshape(g.sum(tensor, axes), parameter)

    scale, _, centre, variance = map(lined_up, g.inputs[1:])
    dy = g.zeros(g.call.sizes(), g.call.dtype()) if g.dy is None else g.dy
    if not _is_training(g.call):
        inverse = 1 / g.Sqrt(variance + g.call.argument("epsilon", _EPSILON))
        gain, d_bias, d_scale = scale * inverse, g.sum(dy, axes), g.sum(dy * (g.x - centre), axes) * inverse
        small = d_scale, d_bias, -d_bias * gain, -0.5 * d_scale * gain * inverse
        return dy * gain, *(g.reshape(gradient, parameter) for gradient in small)
    momentum, dys = g.call.argument("momentum", _MOMENTUM), filled_up(g.dys, 5)
    d_running = [None if d is None else d * momentum for d in dys[1:3]]
    d_batch = [
        lined_up(g.total(None if d is None else d * (1 - momentum), dys[at])) for at, d in enumerate(dys[1:3], 3)
    ]
    batch = _Standardising(g, g.x, g.call.sizes(), axes)
    return batch.back(dy * scale, *d_batch), collected(dy * batch.normal), collected(dy), *d_running


def _variance_not_positive(*operands: Array) -> str | None:
    least = float(operands[4].min(initial=1))
    return f"a variance is {number(least)}, and it divides by the square root of that" if least <= 0 else None


define(
    "BatchNormalization",
    "normalisation",
    _batch_norm,
    check=_check_batch_norm,
    axes=links.unchanged,
    mixes=lambda call: [0, *range(2, call.rank())] if call.attributes.get("training_mode") else [],
    gradient=_batch_norm_gradient,
    nonfinite_cause=_variance_not_positive,
)


def _grouped(shape: Sequence[int], groups: int) -> tuple[int, int, int]:
    return shape[0], groups, math.prod(shape[1:]) // max(1, groups)


def _group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    num_groups: int = 0,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
    per_group: int = 0,
) -> Array:
    """With no groups it is instance normalisation. Opset 18 has a scale per group, and later ones per channel."""
    result = _standardised(x.reshape(_grouped(x.shape, num_groups or x.shape[1])), (2,), epsilon)[0]
    result = result.reshape(_grouped(x.shape, len(scale)))
    result *= scale[:, None]
    result += bias[:, None]
    return result.reshape(x.shape)


def _check_instance_norm(call: Call) -> None:
    if call.rank() < 2:
        raise Mismatch(f"{shape_text(call.shape())} has no axis of channels", call.whole(0))
    check_per_channel(call)


def _check_group_norm(call: Call) -> None:
    if call.rank() < 2:
        _check_instance_norm(call)
    channels, groups = call.shape()[1], call.attributes["num_groups"]
    if groups < 1 or (isinstance(channels, int) and channels % groups):
        text = f"the {channels} channels of {shape_text(call.shape())} do not divide into {groups} groups"
        raise Mismatch(text, call.suspect(0, 1))
    if not (call.argument("per_group") and call.shape(1) == call.shape(2) == (groups,)):
        check_per_channel(call)


def _group_norm_gradient(g: Backward) -> Any:
    shape = g.call.sizes()
    groups, scaled = _grouped(shape, g.call.argument("num_groups", shape[1])), _grouped(shape, g.call.sizes(1)[0])
    group, dy = _Standardising(g, g.reshape(g.x, groups), groups, [2]), g.reshape(g.dy, scaled)
    dx = group.back(g.reshape(dy * g.Unsqueeze(g.inputs[1], [1]), groups))
    d_scale = g.sum(dy * g.reshape(group.normal, scaled), [0, 2], keepdims=0)
    return g.reshape(dx, shape), d_scale, g.sum(dy, [0, 2], keepdims=0)


for _op, _check in (("InstanceNormalization", _check_instance_norm), ("GroupNormalization", _check_group_norm)):
    define(
        _op,
        "normalisation",
        _group_norm,
        check=_check,
        infer=like_first,
        axes=links.unchanged,
        mixes=lambda call: range(1 if "num_groups" in call.attributes else 2, call.rank()),
        gradient=_group_norm_gradient,
    )


def layer_norm(
    x: Array, scale: Array, bias: Array | None = None, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Any:
    result, centre, variance = _standardised(x, tuple(range(axis % x.ndim, x.ndim)), epsilon)
    result *= scale
    if bias is not None:
        result += bias
    return result, centre.astype(from_onnx(stash_type)), (1 / np.sqrt(variance + epsilon)).astype(from_onnx(stash_type))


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
    layer = _Standardising(g, g.x, g.call.sizes(), range(g.call.axis(-1), g.call.rank()))
    d_mean, d_inverse = (None if d is None else g.Cast(d, to=g.x.dtype) for d in filled_up(g.dys, 3)[1:])
    d_variance = None if d_inverse is None else -0.5 * d_inverse * layer.inverse**3
    if g.dy is None:
        return layer.back(None, d_mean, d_variance)
    return layer.back(g.dy * g.inputs[1], d_mean, d_variance), g.dy * layer.normal, g.dy


define(
    "LayerNormalization",
    "normalisation",
    layer_norm,
    check=_check_layer_norm,
    axes=links.unchanged,
    mixes=lambda call: range(call.axis(-1), call.rank()),
    gradient=_layer_norm_gradient,
)


def rms_norm(x: Array, scale: Array, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1) -> Any:
    result = x / np.sqrt(mean(x * x, tuple(range(axis % x.ndim, x.ndim))) + epsilon)
    result *= scale
    return result.astype(scale.dtype, copy=False)


def _rms_norm_gradient(g: Backward) -> Any:
    axes = list(range(g.call.axis(-1), g.call.rank()))
    dy, scale = (g.Cast(tensor, to=g.x.dtype) for tensor in (g.dy, g.inputs[1]))
    inverse = 1 / g.Sqrt(g.ReduceMean(g.x * g.x, axes) + g.call.argument("epsilon", _EPSILON))
    normal, d_normal = g.x * inverse, dy * scale
    return inverse * (d_normal - normal * g.ReduceMean(d_normal * normal, axes)), dy * normal


define(
    "RMSNormalization",
    "normalisation",
    rms_norm,
    check=_check_layer_norm,
    infer=lambda call: [Info(call.info(0).shape, call.dtype(1))],
    axes=links.unchanged,
    mixes=lambda call: range(call.axis(-1), call.rank()),
    gradient=_rms_norm_gradient,
)
