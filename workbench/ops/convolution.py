"""Convolution in any number of dimensions, as a strided view and one matrix product."""

import math
from collections.abc import Iterator
from typing import Any

from workbench.graph.dtypes import Array
from workbench.graph.node import OWN_DOMAIN
from workbench.ops import links
from workbench.ops.backward import Backward
from workbench.ops.call import Call, Info, Mismatch, differ
from workbench.ops.indexing import shape_from_attribute
from workbench.ops.links import Link, Relation, link
from workbench.ops.registry import define
from workbench.ops.window import Window, output_sizes
from workbench.text import count, shape_text


def _columns(x: Array, window: Window, group: int) -> Array:
    """N × group × (a group's channels · window elements) × positions."""
    depth = x.shape[1] // group * math.prod(window.kernel)
    return window.patches(window.pad(x)).reshape(len(x), group, depth, math.prod(window.output))


def _by_group(y: Array, group: int) -> Array:
    return y.reshape(len(y), group, y.shape[1] // group, math.prod(y.shape[2:]))


def convolve(x: Array, w: Array, bias: Array | None = None, group: int = 1, **geometry: Any) -> Array:
    window = Window(x.shape[2:], w.shape[2:], geometry)
    y: Array = (w.reshape(group, len(w) // group, -1) @ _columns(x, window, group)).reshape(
        len(x), len(w), *window.output
    )
    if bias is not None:
        y += bias.reshape(-1, *[1] * len(window.output))
    return y


def _input_gradient(dy: Array, w: Array, shape: tuple[int, ...], group: int = 1, **geometry: Any) -> Array:
    window = Window(shape[2:], w.shape[2:], geometry)
    columns = w.reshape(group, len(w) // group, -1).transpose(0, 2, 1) @ _by_group(dy, group)
    columns = columns.reshape(*shape[:2], math.prod(window.kernel), *window.output)
    padded = window.blank(shape[:2], dy.dtype)
    for index, tap in enumerate(window.taps(padded)):
        tap += columns[:, :, index]
    return window.interior(padded)


def _weight_gradient(dy: Array, x: Array, shape: tuple[int, ...], group: int = 1, **geometry: Any) -> Array:
    columns = _columns(x, Window(x.shape[2:], shape[2:], geometry), group)
    per_sample = _by_group(dy, group) @ columns.transpose(0, 1, 3, 2)
    result: Array = (per_sample[0] if len(x) == 1 else per_sample.sum(0)).reshape(shape)
    return result


def _conv_info(call: Call) -> list[Info]:
    x, w, group = call.shape(0), call.sizes(1), call.argument("group", 1)
    if len(w) < 3 or call.argument("kernel_shape", w[2:]) != w[2:] or group < 1 or w[0] % group:
        window = shape_text(call.argument("kernel_shape", ["window"]))
        raise Mismatch(f"the weights {shape_text(w)} are not filters×channels×{window} in {count(group, 'group')}")
    if len(x) == len(w) and differ(x[1], w[1] * group):
        groups = f" in {group} groups" if group > 1 else ""
        last = x[-1] == w[1] * group
        raise Mismatch(
            f"{shape_text(x)} has {x[1]} channels, but the filters {shape_text(w)}{groups} take {w[1] * group}",
            call.suspect(0, 1),
            call.suspect(1, 1),
            remedy="The channels seem to be last: transpose them to axis 1." if last else "These two must be equal.",
        )
    spatial = output_sizes(call, w[2:])
    if call.has(2) and (call.rank(2) != 1 or differ(call.shape(2)[0], w[0])):
        text = f"the bias is {shape_text(call.shape(2))}, but {shape_text(w)} has {count(w[0], 'filter')}"
        raise Mismatch(text, call.suspect(2, *range(call.rank(2))), call.suspect(1, 0))
    return [Info((x[0], w[0], *spatial), call.dtype())]


def conv_axes(call: Call) -> Iterator[Link]:
    kept = [0, *range(2, call.rank())]
    yield from links.surviving(kept, kept)
    yield link(1, 1, Relation.NAMED)
    yield link(0, 1, Relation.SIZED, input=1)


def _conv_gradient(g: Backward) -> Any:
    x, w = g.inputs[:2]
    return (
        g.own("ConvInputGradient", g.dy, w, shape=g.call.sizes(0), **g.call.attributes),
        g.own("ConvWeightGradient", g.dy, x, shape=g.call.sizes(1), **g.call.attributes),
        g.sum(g.dy, [0, *range(2, g.call.rank())], keepdims=0),
    )


define("Conv", "layer", convolve, infer=_conv_info, axes=conv_axes, gradient=_conv_gradient, channels_first=True)
define("ConvInputGradient", "layer", _input_gradient, domain=OWN_DOMAIN, infer=shape_from_attribute)
define("ConvWeightGradient", "layer", _weight_gradient, domain=OWN_DOMAIN, infer=shape_from_attribute)
