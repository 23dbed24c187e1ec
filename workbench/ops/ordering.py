"""Operators that rank or search: the largest elements, those that are not zero, the best boxes."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core import links
from workbench.ops.core.adjoints import positions, sent_back
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Mismatch, Suspect
from workbench.ops.core.definition import zero_gradient
from workbench.ops.core.layouts import Layout, laid_out
from workbench.ops.core.links import Link, Relation
from workbench.ops.core.registry import define
from workbench.ops.reduction import reduced_links
from workbench.text import shape_text


def _arg_extreme(op: str, find: Callable[..., Any]) -> None:
    def kernel(x: Array, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        found = find(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims)).astype(np.int64)
        return x.shape[axis] - 1 - found if select_last_index else found

    define(op, "reduction", kernel, axes=lambda call: reduced_links(call, (call.axis(0),)), gradient=zero_gradient)


_arg_extreme("ArgMax", np.argmax)
_arg_extreme("ArgMin", np.argmin)


def _top_k(x: Array, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    # Equal elements keep their order. Negating would overflow an integer, so the descending sort runs on a mirror.
    if largest:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    indices = np.take(order, np.arange(np.asarray(k).item()), axis).astype(np.int64, copy=False)
    return np.take_along_axis(x, indices, axis), indices


def _check_top_k(call: Call) -> None:
    axis, k = call.axis(-1), np.asarray(call.argument("K" if call.has(1) else "k")).item()
    if isinstance(size := call.shape()[axis], int) and not 0 <= k <= size:
        asked = [Suspect(f"The {k}", 1, elements=(0,))] if call.has(1) else []
        text = f"it cannot pick {k} of the {size} elements on axis {axis} of {shape_text(call.shape())}"
        raise Mismatch(text, call.suspect(0, axis), *asked)


def _top_k_axes(call: Call) -> Iterator[Link]:
    for shared in links.all_alike(call):
        ranked = shared.inputs[0][1] == call.axis(-1)
        yield shared._replace(relation=Relation.NAMED) if ranked else shared
        if ranked and call.has(1):
            yield Link(((1, 0),), shared.outputs, Relation.GIVEN)


def _top_k_gradient(g: Backward) -> Any:
    return sent_back(g, g.GatherElements(positions(g), g.outputs[1], axis=g.call.axis(-1)), g.call.sizes())


define("TopK", "reduction", _top_k, check=_check_top_k, axes=_top_k_axes, gradient=_top_k_gradient)
define("NonZero", "shape", lambda x: np.argwhere(x).T.astype(np.int64, order="C"), gradient=zero_gradient)


def _survivors(low: Array, high: Array, order: Array, most: int, threshold: Any) -> Iterator[int]:
    areas = np.prod(high - low, 1)
    for _ in range(min(most, len(order))):
        if not len(order):
            return
        best, order = order[0], order[1:]
        yield best
        shared = np.prod(np.maximum(np.minimum(high[order], high[best]) - np.maximum(low[order], low[best]), 0), 1)
        order = order[~(shared / (areas[order] + areas[best] - shared) > threshold)]


def _suppress(
    boxes: Array, scores: Array, most: Any = None, overlap: Any = None, least: Any = None, center_point_box: int = 0
) -> Array:
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    limits = [0 if value is None else value.reshape(())[()] for value in (most, overlap)]
    chosen: list[tuple[int, int, int]] = []
    for batch, kind in np.ndindex(scores.shape[:2]):
        order = np.argsort(-scores[batch, kind], kind="stable")
        if least is not None:
            order = order[scores[batch, kind, order] > least.reshape(())]
        chosen += ((batch, kind, box) for box in _survivors(low[batch], high[batch], order, *limits))
    return np.array(chosen, np.int64).reshape(-1, 3)


define(
    "NonMaxSuppression",
    "reduction",
    _suppress,
    gradient=zero_gradient,
    **laid_out(lambda call: Layout({0: ("batch", "boxes", 4), 1: ("batch", "classes", "boxes")})),
)
