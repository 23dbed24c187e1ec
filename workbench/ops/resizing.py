"""Resize and Upsample. Each axis is resampled on its own, from a table of source indices and weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.graph.dtypes import Array, is_float
from workbench.graph.node import OWN_DOMAIN
from workbench.ops.core import links
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info, Mismatch, Unknown, integers
from workbench.ops.core.layouts import check_choice
from workbench.ops.core.legacy import named_inputs
from workbench.ops.core.links import Link, Relation, link
from workbench.ops.core.registry import define
from workbench.ops.indexing import shape_from_attribute, ungather
from workbench.ops.special import cubic_weights
from workbench.text import shape_text

_TRANSFORM = "coordinate_transformation_mode"
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Axis(NamedTuple):
    axis: int
    size: int
    length: int  # After resizing.
    scale: float
    region: tuple[float, float]


def _given(settings: Mapping[str, Any], name: str) -> list[Any]:
    value = settings.get(name)
    return [] if value is None else list(np.ravel(value).tolist())


def _plan(shape: Sequence[Any], settings: Mapping[str, Any]) -> list[_Axis]:
    """`settings` holds the attributes, and the inputs by their names."""
    axes = [range(len(shape))[axis] for axis in settings.get("axes") or range(len(shape))]
    scales, lengths, roi = (_given(settings, name) for name in ("scales", "sizes", "roi"))
    if bool(scales) == bool(lengths) or len(scales or lengths) != len(axes):
        text = f"{shape_text(shape)} needs either {len(axes)} scales or {len(axes)} sizes, not {scales} and {lengths}"
        raise Mismatch(text)
    sizes = [shape[axis] for axis in axes]
    if scales:
        if not all(0 < scale < math.inf for scale in scales):
            raise Mismatch(f"its scales must be finite and above 0, not {scales}")
        lengths = [_scaled(size, scale) for size, scale in zip(sizes, scales, strict=True)]
    else:
        scales = [new / old if isinstance(old, int) and old else 1 for new, old in zip(lengths, sizes, strict=True)]
        if (policy := settings.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
            lengths = [math.floor(scales[0] * size + 0.5) for size in sizes]
    cropping = settings.get(_TRANSFORM) == "tf_crop_and_resize" and roi
    regions = zip(roi[: len(axes)], roi[len(axes) :], strict=True) if cropping else [(0.0, 1.0)] * len(axes)
    return [_Axis(*fields) for fields in zip(axes, sizes, lengths, scales, regions, strict=True)]


def _scaled(size: Any, scale: float) -> Any:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    return size if scale == 1 else None


def _sources(plan: _Axis, transform: str, dtype: Any) -> Any:
    """Where each element of the result lies on the axis of the input."""
    at, scale, last = np.arange(plan.length, dtype=dtype), dtype(plan.scale), plan.size - 1
    start, end = map(dtype, plan.region)
    if transform in ("align_corners", "tf_crop_and_resize"):
        if plan.length > 1:
            return start * last + at * (end - start) * last / (plan.length - 1)
        return at if transform == "align_corners" else at + (start + end) * last / 2
    if transform == "asymmetric" or (transform == "pytorch_half_pixel" and plan.length == 1):
        return at / scale
    if transform == "tf_half_pixel_for_nn":
        return (at + 0.5) / scale
    offset = plan.size / 2 * (1 - plan.length / (scale * plan.size)) if transform == "half_pixel_symmetric" else 0
    return offset + (at + 0.5) / scale - 0.5


def _taps(plan: _Axis, settings: Mapping[str, Any]) -> tuple[Array, Array | None, Array]:
    """Indices and weights, each taps × length, and which elements of the result lie outside the input."""
    mode, transform = settings.get("mode", "nearest"), settings.get(_TRANSFORM, "half_pixel")
    # Which pixel is nearest can hang on the last bit, so that is worked out in float32, as runtimes do.
    at = _sources(plan, transform, np.float32 if mode == "nearest" else np.float64)
    outside = ((at < 0) | (at > plan.size - 1)) & (transform == "tf_crop_and_resize")
    if mode == "nearest":
        rounding = settings.get("nearest_mode", "round_prefer_floor")
        rounding = ("ceil" if plan.scale < 1 else "floor") if rounding == "by_scale" else rounding
        return np.clip(_ROUNDINGS[rounding](at).astype(np.intp), 0, plan.size - 1)[None], None, outside
    narrowing = min(1, plan.scale) if settings.get("antialias") else 1
    reach = math.ceil((2 if mode == "cubic" else 1) / narrowing)
    indices = np.floor(at).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(indices - at) * narrowing
    cubic = mode == "cubic"
    weights = cubic_weights(distance, settings.get("cubic_coeff_a", -0.75))[0] if cubic else np.maximum(1 - distance, 0)
    if settings.get("exclude_outside"):
        weights *= (indices >= 0) & (indices < plan.size)
    totals = weights.sum(0)
    return np.clip(indices, 0, plan.size - 1), weights / np.where(totals, totals, 1), outside


def _changing(shape: Sequence[int], settings: Mapping[str, Any]) -> list[_Axis]:
    """Those that grow most come first. Resizing takes them last, so that nothing on the way is larger than its ends."""
    changing = [plan for plan in _plan(shape, settings) if plan[2:] != (plan.size, 1, (0, 1))]
    return sorted(changing, key=lambda plan: -plan.scale)


def _along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape(-1, *[1] * (rank - 1 - axis))


def _resize(x: Array, *rest: Any, call: Call, **attributes: Any) -> Any:
    return _resample(x, {**attributes, **named_inputs(call.node, [x, *rest])})


def _resample(x: Array, settings: Mapping[str, Any]) -> Any:
    exact = is_float(x.dtype) or settings.get("mode", "nearest") == "nearest"
    y = x if exact else x.astype(np.float64)
    beyond: Any = np.False_
    for plan in reversed(_changing(x.shape, settings)):
        indices, weights, outside = _taps(plan, settings)
        beyond = beyond | _along(outside, plan.axis, x.ndim) if outside.any() else beyond
        source, y = y, np.take(y, indices[0], plan.axis)
        if weights is not None:
            weights = weights.astype(y.dtype)
            y *= _along(weights[0], plan.axis, x.ndim)
            for index, weight in zip(indices[1:], weights[1:], strict=True):
                y += np.take(source, index, plan.axis) * _along(weight, plan.axis, x.ndim)
    if beyond.any():
        y = np.where(beyond, settings.get("extrapolation_value", 0.0), y)
    if not exact:
        y = np.clip(np.rint(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype, copy=False)


def _unresize(dy: Array, shape: tuple[int, ...], original: tuple[int, ...], transposed: int, **settings: Any) -> Any:
    """Resizing is a linear map of an input shaped `original`. This is its transpose, or the transpose of that."""
    if not transposed:
        return _resample(dy, {**settings, "extrapolation_value": 0.0})
    for plan in _changing(original, settings):
        indices, weights, outside = _taps(plan, settings)
        shares = ((1 if weights is None else weights) * ~outside).astype(dy.dtype).reshape(indices.shape)
        spread = np.expand_dims(dy, plan.axis) * shares.reshape(*shares.shape, *[1] * (dy.ndim - 1 - plan.axis))
        dy = ungather(spread, indices, plan.axis, (*dy.shape[: plan.axis], plan.size, *dy.shape[plan.axis + 1 :]))
    return dy


def _settings(call: Call) -> dict[str, Any]:
    names = ["scales", "sizes", *(["roi"] if call.argument(_TRANSFORM) == "tf_crop_and_resize" else [])]
    return {**call.attributes, **{name: call.argument(name) for name in names}}


def _check(call: Call) -> None:
    check_choice(call, "mode", "nearest", "linear", "cubic")
    check_choice(call, _TRANSFORM, *_TRANSFORMS)
    check_choice(call, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if call.node.opset >= 11:
        check_choice(call, "nearest_mode", *_ROUNDINGS)


def _info(call: Call) -> list[Info]:
    shape = list(call.shape())
    try:
        lengths: dict[int, Any] = {plan.axis: plan.length for plan in _plan(shape, _settings(call))}
    except Unknown:
        lengths = dict.fromkeys(call.axes(call.argument("axes") or range(len(shape))))
    return [Info(tuple(lengths.get(axis, size) for axis, size in enumerate(shape)), call.dtype())]


def _axes(call: Call) -> Iterator[Link]:
    yield from links.unchanged(call)
    if call.has(3) and call.info(3).elements:
        for element, axis in enumerate(call.axes(integers(call.argument("axes", ())) or range(call.rank()))):
            if call.shape()[axis] != call.output_shape()[axis]:
                yield link(element, axis, Relation.GIVEN, input=3)


def _gradient(g: Backward) -> Any:
    settings = _settings(g.call)
    settings |= {name: _given(settings, name) or None for name in ("scales", "sizes", "roi")}
    return g.own("ResizeGradient", g.dy, shape=g.call.sizes(), original=g.call.sizes(), transposed=1, **settings)


def _second_gradient(g: Backward) -> Any:
    flipped = {"shape": g.call.sizes(), "transposed": 1 - g.call.attributes["transposed"]}
    return g.own("ResizeGradient", g.dy, **{**g.call.attributes, **flipped})


for _op in ("Resize", "Upsample"):
    define(_op, "layer", _resize, check=_check, infer=_info, axes=_axes, gradient=_gradient)
define("ResizeGradient", "layer", _unresize, domain=OWN_DOMAIN, infer=shape_from_attribute, gradient=_second_gradient)
