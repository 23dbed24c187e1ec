"""Concat and Split, each the other's gradient."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core import links
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Mismatch, Suspect, differ, integers
from workbench.ops.core.links import Link, Relation
from workbench.ops.core.registry import define
from workbench.text import shape_text


def _check_concat(call: Call) -> None:
    first, joined = call.shape(), call.axis(0)
    for index in call.given[1:]:
        other = call.shape(index)
        text = f"{shape_text(first)} and {shape_text(other)} cannot be joined on axis {joined}"
        if len(other) != len(first):
            raise Mismatch(f"{text}: they have {len(first)} and {len(other)} axes", call.whole(index))
        for axis, (left, right) in enumerate(zip(first, other, strict=True)):
            if axis != joined and differ(left, right):
                raise Mismatch(
                    f"{text}: on axis {axis}, {left} meets {right}",
                    call.suspect(0, axis),
                    call.suspect(index, axis),
                    remedy="Make every other axis equal, or join on that one.",
                )


def _concat_axes(call: Call) -> Iterator[Link]:
    for axis in range(call.rank()):
        relation = Relation.JOINED if axis == call.axis(0) else Relation.SAME
        yield Link(tuple((index, axis) for index in call.given), ((0, axis),), relation)


def _concat_gradient(g: Backward) -> Any:
    axis = g.call.axis(0)
    return g.Split(g.dy, [g.call.sizes(index)[axis] for index in g.call.given], axis=axis)


define(
    "Concat",
    "shape",
    lambda *parts, axis: np.concatenate(parts, axis),
    moves="all",
    check=_check_concat,
    axes=_concat_axes,
    gradient=_concat_gradient,
)


def _part_sizes(whole: int, split: Any, parts: int) -> tuple[int, ...]:
    if split is not None and len(split):
        return tuple(map(int, integers(split)))  # Opset 1 gives them as floats.
    usual = -(-whole // parts)
    return tuple(min(usual, max(0, whole - part * usual)) for part in range(parts))


def _split(x: Array, split: Any = None, axis: int = 0, num_outputs: int = 0, *, call: Call) -> list[Array]:
    sizes = _part_sizes(x.shape[axis], split, len(call.node.outputs))
    return np.split(x, np.cumsum(sizes[:-1], dtype=np.int64), axis)


def _check_split(call: Call) -> None:
    axis, sizes = call.axis(0), call.integers("split")
    if sizes and differ(sum(sizes), call.shape()[axis]):
        suspects = [Suspect(f"The {sum(sizes)}", 1, elements=tuple(range(len(sizes))))] if call.has(1) else []
        text = (
            f"the parts {list(sizes)} add up to {sum(sizes)}, and do not fit axis {axis} of {shape_text(call.shape())}"
        )
        raise Mismatch(text, call.suspect(0, axis), *suspects)


def _split_gradient(g: Backward) -> Any:
    axis, shape = g.call.axis(0), g.call.sizes()
    sizes = _part_sizes(shape[axis], g.call.argument("split"), len(g.dys))
    parts = [
        g.zeros((*shape[:axis], size, *shape[axis + 1 :]), g.call.dtype()) if dy is None else dy
        for size, dy in zip(sizes, g.dys, strict=True)
    ]
    return g.Concat(*parts, axis=axis)


define("Split", "shape", _split, moves="first", check=_check_split, axes=links.all_alike, gradient=_split_gradient)
