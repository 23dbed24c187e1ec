"""Convolution in any number of dimensions, as a strided view and one matrix product."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.graph.emitter import Tensor
from workbench.graph.node import OWN_DOMAIN
from workbench.graph.regions import region_text
from workbench.ops.core import links
from workbench.ops.core.backward import Backward, Spelling
from workbench.ops.core.call import Call, Info, Mismatch, differ
from workbench.ops.core.links import Link, Relation, link
from workbench.ops.core.registry import define
from workbench.ops.indexing import shape_from_attribute
from workbench.ops.rearranging import pad
from workbench.ops.slices import spell_view
from workbench.ops.special import SCRATCH_ELEMENTS
from workbench.ops.window import Window, check_geometry, output_sizes, spell_spread
from workbench.text import count, shape_text

_PIECE_ELEMENTS = 1 << 18  # The windows are laid out piece by piece, so that they stay in the cache.


def _pieces(window: Window, samples: int, channels: int, filters: int) -> Iterator[tuple[slice, slice, slice]]:
    """Some samples, some rows of the positions, and those positions counted flat."""
    rows, per_row = window.output[0], math.prod(window.output[1:])
    if not rows * per_row:
        return
    # Every piece reads all the weights, so it is no smaller than they are.
    positions = max(filters, _PIECE_ELEMENTS // max(1, channels * math.prod(window.kernel)))
    rows_at_once = max(-(-positions // per_row), rows if window.is_pointwise else 1)  # That one copies nothing.
    together = max(1, rows_at_once // rows)
    for first, row in itertools.product(range(0, samples, together), range(0, rows, rows_at_once)):
        end = min(rows, row + rows_at_once)
        yield slice(first, first + together), slice(row, end), slice(row * per_row, end * per_row)


def _columns(x: Array, window: Window, filters: int, group: int) -> Iterator[tuple[Any, Array]]:
    """Pieces of N × group × (a group's channels · window elements) × positions, each with its place."""
    padded, depth = window.pad(x), x.shape[1] // group * math.prod(window.kernel)
    for samples, rows, positions in _pieces(window, len(x), x.shape[1], filters // group):
        piece = window.patches(padded[samples], rows)
        yield (samples, ..., positions), piece.reshape(len(piece), group, depth, positions.stop - positions.start)


def _by_group(y: Array, group: int) -> Array:
    return y.reshape(len(y), group, y.shape[1] // group, math.prod(y.shape[2:]))


def _filters(w: Array, group: int) -> Array:
    return w.reshape(group, len(w) // group, math.prod(w.shape[1:]))


def _longest_axis_first(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """A piece is at least one row of positions. If that is too much, as for sound laid out as 1 × samples, the first
    spatial axis changes places with the longest."""

    @functools.wraps(kernel)
    def turning(first: Array, second: Array, *bias: Any, **attributes: Any) -> Array:
        shapes = first.shape[2:], second.shape[2:], attributes.get("shape", first.shape)[2:]
        window, image = min(shapes, key=math.prod), max(shapes, key=math.prod)
        row = max(first.shape[1], second.shape[1]) * math.prod(window) * math.prod(image[1:])
        if row <= SCRATCH_ELEMENTS or 2 * image[0] > max(image):
            return kernel(first, second, *bias, **attributes)
        axis, rank = image.index(max(image)), len(image)
        order = [axis, *range(1, axis), 0, *range(axis + 1, rank)]
        orders = {"pads": [*order, *(rank + at for at in order)], "shape": [0, 1, *(2 + at for at in order)]}
        for name in attributes.keys() & {"kernel_shape", "strides", "dilations", *orders}:
            attributes[name] = attributes[name] and tuple(attributes[name][at] for at in orders.get(name, order))
        turned = kernel(first.swapaxes(2, 2 + axis), second.swapaxes(2, 2 + axis), *bias, **attributes)
        return turned.swapaxes(2, 2 + axis)

    return turning


@_longest_axis_first
def convolve(x: Array, w: Array, bias: Array | None = None, group: int = 1, **geometry: Any) -> Array:
    window = Window(x.shape[2:], w.shape[2:], geometry)
    y = np.empty((len(x), len(w), *window.output), x.dtype)
    for place, columns in _columns(x, window, len(w), group):
        np.matmul(_filters(w, group), columns, out=_by_group(y, group)[place])
    if bias is not None:
        y += bias.reshape(-1, *[1] * len(window.output))
    return y


@_longest_axis_first
def _input_gradient(dy: Array, w: Array, shape: tuple[int, ...], group: int = 1, **geometry: Any) -> Array:
    window, filters, dy = Window(shape[2:], w.shape[2:], geometry), _filters(w, group).mT, _by_group(dy, group)
    if window.is_pointwise:
        return np.reshape(filters @ dy, shape)
    multiply = np.multiply if len(w) == group else np.matmul  # With one filter per group there is nothing to sum.
    padded = window.blank(shape[:2], dy.dtype)
    for samples, rows, positions in _pieces(window, shape[0], shape[1], len(w) // group):
        columns = multiply(filters, dy[samples, ..., positions])
        columns = columns.reshape(
            len(columns), shape[1], math.prod(window.kernel), rows.stop - rows.start, *window.output[1:]
        )
        for index, tap in enumerate(window.taps(padded[samples])):
            tap[:, :, rows] += columns[:, :, index]
    return window.interior(padded)


@_longest_axis_first
def _weight_gradient(dy: Array, x: Array, shape: tuple[int, ...], group: int = 1, **geometry: Any) -> Array:
    dy = _by_group(dy, group)
    parts = (
        part
        for place, columns in _columns(x, Window(x.shape[2:], shape[2:], geometry), shape[0], group)
        for part in map(np.matmul, dy[place], columns.mT)
    )
    return functools.reduce(operator.iadd, parts).reshape(shape) if dy.size else np.zeros(shape, x.dtype)


def conv_info(call: Call) -> list[Info]:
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
    _check_bias(call, w[0], 0)
    return [Info((x[0], w[0], *spatial), call.dtype())]


def _check_bias(call: Call, filters: int, axis: int) -> None:
    if call.has(2) and (call.rank(2) != 1 or differ(call.shape(2)[0], filters)):
        weights = shape_text(call.shape(1))
        text = f"the bias is {shape_text(call.shape(2))}, but {weights} has {count(filters, 'filter')}"
        raise Mismatch(text, call.suspect(2, *range(call.rank(2))), call.suspect(1, axis))


def conv_axes(call: Call, filters: int = 0) -> Iterator[Link]:
    kept = [0, *range(2, call.rank())]
    yield from links.surviving(kept, kept)
    yield link(1, 1, Relation.NAMED)
    yield link(filters, 1, Relation.SIZED, input=1)


def _conv_gradient(g: Backward) -> Any:
    x, w = g.inputs[:2]
    return (
        g.own("ConvInputGradient", g.dy, w, shape=g.call.sizes(0), **g.call.attributes),
        g.own("ConvWeightGradient", g.dy, x, shape=g.call.sizes(1), **g.call.attributes),
        g.sum(g.dy, [0, *range(2, g.call.rank())], keepdims=0),
    )


def _spell_input_gradient(g: Spelling, dy: Tensor, w: Tensor, shape: Any, group: int = 1, **geometry: Any) -> Any:
    return spell_spread(g, dy, w, Window(shape[2:], g.sizes(w)[2:], geometry), group)


def _spell_weight_gradient(g: Spelling, dy: Tensor, x: Tensor, shape: Any, group: int = 1, **geometry: Any) -> Any:
    """A convolution of x with dy, in which batch and channels change places, and so do strides and dilations."""
    batch, _, *sizes = g.sizes(x)
    window, spatial = Window(sizes, shape[2:], geometry), range(2, len(shape))
    grouped = g.Transpose(g.reshape(x, [batch, group, shape[1], math.prod(sizes)]), perm=[2, 1, 0, 3])
    swapped = g.Conv(
        g.reshape(grouped, [shape[1], group * batch, *sizes]),
        g.Transpose(dy, perm=[1, 0, *spatial]),
        group=group,
        strides=window.dilations,
        dilations=window.strides,
        pads=[pads[side] for side in (0, 1) for pads in window.pads],
    )
    return g.Transpose(spell_view(g, swapped, region_text((..., *map(slice, shape[2:])))), perm=[1, 0, *spatial])


def _second_of_input(g: Backward) -> Any:
    (dy, w), geometry = g.inputs, g.attributes_except("shape")
    return g.Conv(g.dy, w, **geometry), g.own("ConvWeightGradient", dy, g.dy, shape=g.call.sizes(1), **geometry)


def _second_of_weights(g: Backward) -> Any:
    (dy, x), geometry = g.inputs, g.attributes_except("shape")
    return g.Conv(x, g.dy, **geometry), g.own("ConvInputGradient", dy, g.dy, shape=g.call.sizes(1), **geometry)


define(
    "Conv",
    "layer",
    convolve,
    infer=conv_info,
    axes=conv_axes,
    gradient=_conv_gradient,
    channels_first=True,
    weighted=True,
)
for _op, _kernel, _rule, _spelling in (
    ("ConvInputGradient", _input_gradient, _second_of_input, _spell_input_gradient),
    ("ConvWeightGradient", _weight_gradient, _second_of_weights, _spell_weight_gradient),
):
    define(_op, "layer", _kernel, domain=OWN_DOMAIN, infer=shape_from_attribute, gradient=_rule, spelling=_spelling)


class _Transposed:
    """ConvTranspose is the input gradient of an unpadded Conv, `full` in size, whose margins are then changed."""

    def __init__(self, sizes: Sequence[int], kernel: Sequence[int], attributes: Mapping[str, Any]) -> None:
        self.geometry = {name: attributes[name] for name in ("strides", "dilations", "group") if name in attributes}
        window, rank = Window(sizes, kernel, self.geometry), len(sizes)
        mode = attributes.get("auto_pad", "NOTSET")
        pads = (mode != "VALID" and attributes.get("pads")) or (0,) * 2 * rank
        extra = attributes.get("output_padding") or (0,) * rank
        wanted = attributes.get("output_shape", ())[-rank:]
        if not wanted and mode.startswith("SAME"):
            wanted = [size * stride for size, stride in zip(sizes, window.strides, strict=True)]
        self.full = [(sizes[axis] - 1) * window.strides[axis] + window.spans[axis] for axis in range(rank)]
        if wanted:
            excess = [max(0, self.full[axis] + extra[axis] - wanted[axis]) for axis in range(rank)]
            pads = [amount // 2 if mode == "SAME_UPPER" else amount - amount // 2 for amount in excess]
        self.output = wanted or [self.full[at] + extra[at] - pads[at] - pads[at + rank] for at in range(rank)]
        after = [self.output[axis] + pads[axis] - self.full[axis] for axis in range(rank)]
        self.margins = np.array([0, 0, *(-amount for amount in pads[:rank]), 0, 0, *after])


def _convolve_transposed(x: Array, w: Array, bias: Array | None = None, **attributes: Any) -> Any:
    plan = _Transposed(x.shape[2:], w.shape[2:], attributes)
    shape = (len(x), w.shape[1] * attributes.get("group", 1), *plan.full)
    y = pad(_input_gradient(x, w, shape=shape, **plan.geometry), plan.margins)
    if bias is not None:
        y += bias.reshape(-1, *[1] * len(plan.full))
    return y


def _transposed_info(call: Call) -> list[Info]:
    x, w, group = call.shape(0), call.sizes(1), call.argument("group", 1)
    if len(w) < 3 or call.argument("kernel_shape", w[2:]) != w[2:] or group < 1 or w[0] % group:
        window = shape_text(call.argument("kernel_shape", ["window"]))
        raise Mismatch(f"the weights {shape_text(w)} are not channels×filters×{window} in {count(group, 'group')}")
    check_geometry(call, w[2:])
    if differ(x[1], w[0]):
        text = f"{shape_text(x)} has {x[1]} channels, but the filters {shape_text(w)} take {w[0]}"
        raise Mismatch(text, call.suspect(0, 1), call.suspect(1, 0), remedy="These two must be equal.")
    _check_bias(call, w[1] * group, 1)
    output = _Transposed([size if isinstance(size, int) else 1 for size in x[2:]], w[2:], call.attributes).output
    spatial = [new if isinstance(old, int) else None for old, new in zip(x[2:], output, strict=True)]
    return [Info((x[0], w[1] * group, *spatial), call.dtype())]


def _transposed_gradient(g: Backward) -> Any:
    plan = _Transposed(g.call.sizes()[2:], g.call.sizes(1)[2:], g.call.attributes)
    d_full = g.Pad(g.dy, -plan.margins)
    return (
        g.Conv(d_full, g.inputs[1], **plan.geometry),
        g.own("ConvWeightGradient", g.x, d_full, shape=g.call.sizes(1), **plan.geometry),
        g.sum(g.dy, [0, *range(2, g.call.rank())], keepdims=0),
    )


define(
    "ConvTranspose",
    "layer",
    _convolve_transposed,
    infer=_transposed_info,
    axes=lambda call: conv_axes(call, filters=1),
    gradient=_transposed_gradient,
    channels_first=True,
    weighted=True,
)
