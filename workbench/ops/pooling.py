"""Pooling, as a loop over the elements of the window."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.graph.dtypes import INT64, Array, is_float
from workbench.graph.emitter import Tensor
from workbench.graph.node import OWN_DOMAIN
from workbench.ops import reduction
from workbench.ops.core import links
from workbench.ops.core.adjoints import by_kernel
from workbench.ops.core.backward import Backward, Spelling
from workbench.ops.core.broadcasting import like_first
from workbench.ops.core.call import Call, Info
from workbench.ops.core.registry import define
from workbench.ops.indexing import shape_from_attribute
from workbench.ops.window import Window, output_sizes, spell_spread


def _pool_info(call: Call) -> list[Info]:
    shape = (*call.shape()[:2], *output_sizes(call, call.attributes["kernel_shape"]))
    return [Info(shape, call.dtype()), Info(shape, INT64)]


def _fold(window: Window, padded: Array, combine: np.ufunc) -> Array:
    taps = window.taps(padded)
    result = next(taps).copy()
    for tap in taps:
        combine(result, tap, out=result)
    return result


def _spread(window: Window, shares: Array) -> Array:
    """Adds each position's share to every element of its window."""
    padded = window.blank(shares.shape[:2], shares.dtype)
    for tap in window.taps(padded):
        tap += shares
    return window.interior(padded)


def _lowest(x: Array) -> Any:
    return -np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min


def _max_pool(x: Array, kernel_shape: tuple[int, ...], storage_order: int = 0, *, call: Call, **geometry: Any) -> Any:
    window = Window(x.shape[2:], kernel_shape, geometry)
    padded = window.pad(x, _lowest(x))
    y = _fold(window, padded, np.maximum)
    if not any(call.node.outputs[1:]):
        return [y] * len(call.node.outputs)
    plane = math.prod(window.sizes)
    places = window.pad(np.arange(plane).reshape(window.sizes, order="F" if storage_order else "C"), -1)
    indices = np.full(y.shape, -1, np.int64)
    for seen, place in zip(window.taps(padded), window.taps(places), strict=True):
        np.copyto(indices, place, where=(indices < 0) & ((seen == y) | np.isnan(seen)))
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(kernel_shape))
    return y, indices + planes * plane


def _max_pool_gradient(x: Array, y: Array, dy: Array, kernel_shape: tuple[int, ...], **geometry: Any) -> Array:
    """Each window's gradient goes to the first of its largest elements."""
    window = Window(x.shape[2:], kernel_shape, geometry)
    dx = window.blank(x.shape[:2], dy.dtype)
    unclaimed = np.ones(y.shape, bool)
    for seen, tap in zip(window.taps(window.pad(x, _lowest(x))), window.taps(dx), strict=True):
        winner = unclaimed & ((seen == y) | np.isnan(seen))
        tap += np.where(winner, dy, 0)
        unclaimed ^= winner
    return window.interior(dx)


def _spell_max_gradient(g: Spelling, x: Tensor, y: Tensor, dy: Tensor, storage_order: int = 0, **geometry: Any) -> Any:
    return g.scattered(g.sizes(x), [(dy, g.MaxPool(x, outputs=2, **geometry)[1])], reduction="add")


def _second_of_max(g: Backward) -> Any:
    _, winners = g.MaxPool(g.x, outputs=2, **g.attributes_except("storage_order"))
    return None, None, g.Gather(g.reshape(g.dy, [g.call.info(0).elements]), winners)


define(
    "MaxPool",
    "reduction",
    _max_pool,
    infer=_pool_info,
    axes=links.all_alike,
    gradient=lambda g: g.own("MaxPoolGradient", g.x, g.y, g.dy, **g.call.attributes),
    channels_first=True,
)
define(
    "MaxPoolGradient",
    "reduction",
    _max_pool_gradient,
    domain=OWN_DOMAIN,
    infer=like_first,
    gradient=_second_of_max,
    spelling=_spell_max_gradient,
)


def divisors(window: Window, count_include_pad: int, dtype: Any) -> Array:
    """How many elements each window averages. What hangs over the stated padding never counts."""
    counted = window.blank((), dtype)
    if count_include_pad:
        counted[tuple(slice(size + sum(pads)) for size, pads in zip(window.sizes, window.pads, strict=True))] = 1
    else:
        window.interior(counted)[...] = 1
    return _fold(window, counted, np.add)


def _average_pool(x: Array, kernel_shape: tuple[int, ...], count_include_pad: int = 0, **geometry: Any) -> Any:
    window = Window(x.shape[2:], kernel_shape, geometry)
    return _fold(window, window.pad(x), np.add) / divisors(window, count_include_pad, x.dtype)


def _average_pool_gradient(
    dy: Array, shape: tuple[int, ...], kernel_shape: tuple[int, ...], count_include_pad: int = 0, **geometry: Any
) -> Array:
    window = Window(shape[2:], kernel_shape, geometry)
    return _spread(window, dy / divisors(window, count_include_pad, dy.dtype))


def _spell_average_gradient(
    g: Spelling, dy: Tensor, shape: Any, kernel_shape: Any, count_include_pad: int = 0, **geometry: Any
) -> Any:
    window = Window(shape[2:], kernel_shape, geometry)
    ones = g.constant(np.ones((shape[1], 1, *kernel_shape), dy.dtype))
    return spell_spread(g, dy / divisors(window, count_include_pad, dy.dtype), ones, window, shape[1])


define(
    "AveragePool",
    "reduction",
    _average_pool,
    infer=_pool_info,
    axes=links.unchanged,
    gradient=lambda g: g.own("AveragePoolGradient", g.dy, shape=g.call.sizes(), **g.call.attributes),
    channels_first=True,
)
define(
    "AveragePoolGradient",
    "reduction",
    _average_pool_gradient,
    domain=OWN_DOMAIN,
    infer=shape_from_attribute,
    gradient=lambda g: g.AveragePool(g.dy, **g.attributes_except("shape")),
    spelling=_spell_average_gradient,
)


def _lp_pool(x: Array, kernel_shape: tuple[int, ...], p: int = 2, **geometry: Any) -> Any:
    window = Window(x.shape[2:], kernel_shape, geometry)
    return _fold(window, window.pad(np.abs(x) ** p), np.add) ** (1 / p)


def _lp_pool_gradient(dys: Any, x: Array, kernel_shape: tuple[int, ...], p: int = 2, **geometry: Any) -> list[Array]:
    window, y = Window(x.shape[2:], kernel_shape, geometry), _lp_pool(x, kernel_shape, p, **geometry)
    return [_spread(window, dys[0] / np.where(y == 0, 1, y) ** (p - 1)) * np.sign(x) * np.abs(x) ** (p - 1)]


define(
    "LpPool",
    "reduction",
    _lp_pool,
    infer=_pool_info,
    axes=links.unchanged,
    gradient=by_kernel("LpPool", _lp_pool_gradient, 0),
    channels_first=True,
)


def _spatial(rank: int) -> reduction.Axes:
    return tuple(range(2, rank))


def _global_pool(op: str, collapse: Callable[..., Any], gradient: Callable[..., Any]) -> None:
    def rule(g: Backward) -> Any:
        return gradient(g, g.dy, g.y, _spatial(g.call.rank()), **g.call.attributes)

    define(
        op,
        "reduction",
        lambda x, **attributes: collapse(x, _spatial(x.ndim), **attributes),
        axes=lambda call: reduction.reduced_links(call, _spatial(call.rank())),
        gradient=rule,
        channels_first=True,
    )


_global_pool("GlobalAveragePool", reduction.mean, reduction.mean_gradient)
_global_pool("GlobalMaxPool", reduction.largest, reduction.extreme_gradient)
_global_pool("GlobalLpPool", reduction.norm, reduction.norm_gradient)
