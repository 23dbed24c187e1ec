"""Operators that pad, repeat, mask or shuffle a tensor."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core import links
from workbench.ops.core.adjoints import by_tracing, positions, sent_back
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info, Mismatch, Suspect, integers
from workbench.ops.core.layouts import Layout, check_choice, check_layout
from workbench.ops.core.links import Link, Relation, link
from workbench.ops.core.registry import define
from workbench.text import shape_text


def _widths(rank: int, pads: Any, axes: Any) -> list[tuple[int, int]]:
    amounts, chosen = integers(pads), range(rank) if axes is None else integers(axes)
    widths = [(0, 0)] * rank
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        widths[axis] = before, after
    return widths


def _blank(dtype: Any) -> Any:
    return "" if dtype.kind == "O" else np.zeros((), dtype)


def pad(x: Array, pads: Any, constant_value: Any = None, axes: Any = None, mode: Any = "constant") -> Any:
    """A negative amount crops."""
    widths = _widths(x.ndim, pads, axes)
    if not any(map(any, widths)):
        return x
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    kept = x[tuple(slice(max(-b, 0), max(n + min(a, 0), 0)) for n, (b, a) in zip(x.shape, widths, strict=True))]
    if mode != "constant":
        return np.pad(kept, np.maximum(widths, 0), mode)
    absent = constant_value is None or not np.size(constant_value)
    result = np.full(shape, _blank(x.dtype) if absent else np.reshape(constant_value, ()), x.dtype)
    result[tuple(slice(max(b, 0), max(b, 0) + n) for n, (b, _) in zip(kept.shape, widths, strict=True))] = kept
    return result


def _check_pad(call: Call) -> None:
    check_choice(call, "mode", "constant", "reflect", "edge", "wrap")
    pads, axes = call.integers("pads") or (), call.integers("axes")
    needed = 2 * (call.rank() if axes is None else len(call.axes(axes)))
    if len(pads) != needed:
        raise Mismatch(f"{shape_text(call.shape())} needs {needed} pads, two per axis, not {list(pads)}", call.whole(0))


def _pad_info(call: Call) -> list[Info]:
    """ONNX's own inference refuses axes given as int32."""
    widths = _widths(call.rank(), call.argument("pads"), call.argument("axes"))
    sizes = [
        size + sum(width) if isinstance(size, int) else None if sum(width) else size
        for size, width in zip(call.shape(), widths, strict=True)
    ]
    return [Info(tuple(sizes), call.dtype())]


def _pad_gradient(g: Backward) -> Any:
    mode, axes = g.call.argument("mode", "constant"), g.inputs[3] if g.call.has(3) else None
    pads = np.array(g.call.integers("pads"), np.int64)
    fill = math.prod(g.call.sizes())  # The constant counts as one more element.
    dx, d_fill = sent_back(g, g.Pad(positions(g), pads, fill, axes, mode=mode), g.call.sizes(), ())
    return g.Pad(g.dy, -pads, None, axes) if mode == "constant" else dx, None, d_fill


define(
    "Pad", "shape", pad, any_dtype=True, check=_check_pad, infer=_pad_info, axes=links.unchanged, gradient=_pad_gradient
)


def _check_tile(call: Call) -> None:
    check_layout(call, Layout({1: (call.rank(),)} if call.node.opset >= 6 else {}))
    for element, times in enumerate(call.integers("repeats") or ()):
        if times < 0:
            raise Mismatch(f"it cannot repeat an axis {times} times", Suspect(f"The {times}", 1, elements=(element,)))


def _tile_gradient(g: Backward) -> Any:
    shape = g.call.sizes()
    split = [size for pair in zip(g.call.integers("repeats") or (), shape, strict=True) for size in pair]
    return g.sum(g.reshape(g.dy, split), range(0, len(split), 2), keepdims=0)


def _tile_axes(call: Call) -> Iterator[Link]:
    for axis, times in enumerate(call.integers("repeats") or ()):
        yield link(axis, axis, Relation.SAME if times == 1 else Relation.SIZED)
        if times != 1:
            yield link(axis, axis, Relation.GIVEN, input=1)


define(
    "Tile",
    "shape",
    lambda x, repeats: np.tile(x, integers(repeats)),
    moves="first",
    supports=lambda call: "it has no Tile from before opset 6" if call.node.opset < 6 else None,
    check=_check_tile,
    axes=_tile_axes,
    gradient=_tile_gradient,
)


def _triangle(x: Array, k: Array | None = None, upper: int = 1) -> Any:
    rows, columns = x.shape[-2:]
    diagonal = np.arange(rows)[:, None] + (0 if k is None else min(max(k.item(), -rows), columns))
    return np.where(np.arange(columns) >= diagonal if upper else np.arange(columns) <= diagonal, x, _blank(x.dtype))


define(
    "Trilu",
    "shape",
    _triangle,
    any_dtype=True,
    axes=links.unchanged,
    gradient=lambda g: g.Trilu(g.dy, *g.inputs[1:], **g.call.attributes),
)

# Where N, C, H, block row, W, block column lie, once the channels of the deep tensor are split.
_BLOCK_ORDER = {"DCR": (0, 3, 4, 1, 5, 2), "CRD": (0, 1, 4, 2, 5, 3)}


def _depth_to_space(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    channels //= blocksize**2
    depth = (blocksize, blocksize, channels) if mode == "DCR" else (channels, blocksize, blocksize)
    blocks = x.reshape(batch, *depth, height, width).transpose(_BLOCK_ORDER[mode])
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


def _space_to_depth(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    return blocks.transpose(np.argsort(_BLOCK_ORDER[mode])).reshape(batch, channels * blocksize**2, height, width)


def _blocks(op: str, kernel: Any, powers: Sequence[int], inverse: str) -> None:
    """`powers` says, for each axis, which power of the block size must divide it."""

    def check(call: Call) -> None:
        check_layout(call, Layout({0: ("N", "C", "H", "W")}))
        check_choice(call, "mode", *_BLOCK_ORDER)
        for axis, (size, power) in enumerate(zip(call.shape(), powers, strict=True)):
            if isinstance(size, int) and size % (block := call.attributes["blocksize"] ** power):
                text = f"axis {axis} of {shape_text(call.shape())} is no multiple of {block}"
                raise Mismatch(text, call.suspect(0, axis))

    def gradient(g: Backward) -> Any:
        if g.call.argument("mode") == "CRD" and inverse == "SpaceToDepth":  # It has that mode only in late opsets.
            return by_tracing(g)
        mode = {"mode": g.call.argument("mode")} if inverse == "DepthToSpace" else {}
        return g.op(inverse, g.dy, blocksize=g.call.attributes["blocksize"], **mode)

    define(op, "shape", kernel, moves="first", check=check, axes=links.unchanged, gradient=gradient)


_blocks("DepthToSpace", _depth_to_space, (0, 2, 0, 0), "SpaceToDepth")
_blocks("SpaceToDepth", _space_to_depth, (0, 0, 1, 1), "DepthToSpace")


def _reverse_sequence(x: Array, lengths: Array, batch_axis: int = 1, time_axis: int = 0) -> Any:
    steps = np.arange(x.shape[time_axis])[:, None]
    if ((lengths < 0) | (lengths > len(steps))).any():
        raise ValueError(f"a sequence length lies outside 0 to {len(steps)}")
    source = np.where(steps < lengths, lengths - 1 - steps, steps)
    source = source.T if time_axis else source
    return np.take_along_axis(x, source.reshape(*source.shape, *[1] * (x.ndim - 2)), time_axis)


def _check_reverse(call: Call) -> None:
    labels: list[str | None] = [None] * call.rank()
    labels[call.argument("batch_axis", 1)] = "batch"
    check_layout(call, Layout({0: labels, 1: ("batch",)}))


define(
    "ReverseSequence",
    "shape",
    _reverse_sequence,
    moves="first",
    check=_check_reverse,
    axes=links.unchanged,
    gradient=lambda g: g.ReverseSequence(g.dy, g.inputs[1], **g.call.attributes),
)
