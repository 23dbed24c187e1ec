"""Reading and writing single elements, or slices, at the places that a tensor of indices gives."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, is_float
from workbench.graph.graph import Dim
from workbench.ops.core import links
from workbench.ops.core.adjoints import by_tracing, positions, sent_back
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Mismatch
from workbench.ops.core.layouts import Layout, check_choice, check_layout, laid_out, numbered
from workbench.ops.core.links import Link, link
from workbench.ops.core.registry import define
from workbench.ops.indexing import along_axis
from workbench.text import shape_text

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_MODES = ("none", *_REDUCTIONS, "mean")


def _element_places(indices: Array, axis: int) -> tuple[Array, ...]:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


def _slice_places(indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    return (*np.indices(indices.shape[:-1], sparse=True)[:batch_dims], *np.moveaxis(indices, -1, 0))


def _check_elements(call: Call) -> None:
    data, indices, axis = call.shape(0), call.shape(1), call.axis(0)
    text = f"the indices {shape_text(indices)} do not fit the data {shape_text(data)}"
    if len(data) != len(indices):
        raise Mismatch(f"{text}: they need as many axes", call.whole(1))
    for other, (size, picked) in enumerate(zip(data, indices, strict=True)):
        if other != axis and isinstance(size, int) and isinstance(picked, int) and picked > size:
            raise Mismatch(f"{text} on axis {other}", call.suspect(1, other), call.suspect(0, other))
    check_layout(call, Layout({1: numbered(len(data)), 2: numbered(len(data))}))
    check_choice(call, "reduction", *_MODES)


def _slices_layout(call: Call) -> Layout:
    """Of GatherND, and of ScatterND, whose updates are shaped as GatherND's result."""
    batch, depth = call.argument("batch_dims", 0), call.shape(1)[-1]
    if not isinstance(depth, int):
        return Layout({})
    if batch + depth > call.rank():
        text = f"each index has {depth} numbers, but {shape_text(call.shape())} has {call.rank() - batch} axes to index"
        raise Mismatch(text, call.suspect(1, -1))
    data = numbered(call.rank())
    picks = [*data[:batch], *numbered(call.rank(1) - 1 - batch, "index axis", batch)]
    result = [*picks, *data[batch + depth :]]
    return Layout({0: data, 1: [*picks, None], 2: result}, [result])


def _leading_axes(call: Call) -> tuple[int, Sequence[Dim]]:
    depth = call.shape(1)[-1]
    return 1, call.shape()[call.argument("batch_dims", 0) :][:depth] if isinstance(depth, int) else ()


def _check_scatter_slices(call: Call) -> None:
    check_choice(call, "reduction", *_MODES)
    check_layout(call, _slices_layout(call))


define(
    "GatherElements",
    "shape",
    lambda data, indices, axis=0: data[_element_places(indices, axis)],
    moves="first",
    check=_check_elements,
    axes=lambda call: (link(axis, axis, input=1) for axis in range(call.rank(1))),
    gradient=by_tracing,
    indices=along_axis,
)
define(
    "GatherND",
    "shape",
    lambda data, indices, batch_dims=0: np.asarray(data[_slice_places(indices, batch_dims)], data.dtype),
    moves="first",
    gradient=by_tracing,
    indices=_leading_axes,
    **laid_out(_slices_layout),
)


def _scatter(data: Array, places: Any, updates: Array, reduction: str) -> Array:
    if reduction == "mean":
        counts = _scatter(np.ones(data.shape, np.int64), places, np.ones(updates.shape, np.int64), "add")
        wide = np.float64 if is_float(data.dtype) else object  # Python's integers do not overflow.
        sums = _scatter(data.astype(wide), places, updates.astype(wide), "add")
        return np.asarray(sums / counts if is_float(data.dtype) else sums // counts).astype(data.dtype)
    result = data.copy()
    if reduction == "none":
        result[places] = updates
    else:
        _REDUCTIONS[reduction].at(result, places, updates)
    return result


def _scatter_gradient(g: Backward) -> Any:
    data, indices, updates = g.inputs
    kind, reduction = "ND" if g.call.node.op == "ScatterND" else "Elements", g.call.argument("reduction", "none")
    axis: dict[str, Any] = {} if kind == "ND" else {"axis": g.call.axis(0)}

    def scatter(target: Any, values: Any, how: str) -> Any:
        return g.op(f"Scatter{kind}", target, indices, values, reduction=how, **axis)

    def gather(source: Any) -> Any:
        return g.op(f"Gather{kind}", source, indices, **axis)

    if reduction == "none":  # Of two updates to one place, only the one that stays gets a gradient.
        origins = scatter(positions(g), positions(g, 2, math.prod(g.call.sizes())), "none")
        d_data, d_updates = sent_back(g, origins, g.call.sizes(), g.call.sizes(2))
    elif reduction == "add":
        d_data, d_updates = g.dy, gather(g.dy)
    elif reduction == "mean":
        one = g.constant(1, data.dtype)
        d_data = g.dy / scatter(g.expand(one, g.call.sizes()), g.expand(one, g.call.sizes(2)), "add")
        d_updates = gather(d_data)
    elif reduction == "mul":
        d_data, d_updates = _product_gradient(g, scatter, gather)
    else:  # Elements that tie share the gradient equally.
        stayed, won = (g.Cast(g.Equal(a, b), to=data.dtype) for a, b in ((data, g.y), (updates, gather(g.y))))
        share = g.dy / scatter(stayed, won, "add")
        d_data, d_updates = share * stayed, gather(share) * won
    return d_data, None, d_updates


def _product_gradient(g: Backward, scatter: Callable[..., Any], gather: Callable[..., Any]) -> Any:
    data, _, updates = g.inputs
    is_zero = g.Cast(g.Equal(updates, 0), to=data.dtype)
    other_zeros = gather(scatter(g.zeros(g.call.sizes(), data.dtype), is_zero, "add")) - is_zero
    others = gather(scatter(g.dy * data, updates + is_zero, "mul")) / (updates + is_zero)
    return scatter(g.dy, updates, "mul"), g.Where(other_zeros > 0, 0, others)


def _scatter_elements(data: Array, indices: Array, updates: Array, axis: int = 0, reduction: str = "none") -> Array:
    return _scatter(data, _element_places(indices, axis), updates, reduction)


def _scatter_slices(data: Array, indices: Array, updates: Array, reduction: str = "none") -> Array:
    return _scatter(data, _slice_places(indices), updates, reduction)


for _op, _kernel, _check, _indices in (
    ("Scatter", _scatter_elements, _check_elements, along_axis),
    ("ScatterElements", _scatter_elements, _check_elements, along_axis),
    ("ScatterND", _scatter_slices, _check_scatter_slices, _leading_axes),
):
    define(_op, "shape", _kernel, check=_check, axes=links.unchanged, gradient=_scatter_gradient, indices=_indices)


def _compress_axes(call: Call) -> Iterator[Link]:
    return links.unchanged(call) if "axis" in call.attributes else iter(())


define(
    "Compress",
    "shape",
    lambda x, condition, axis=None: np.compress(condition, x, axis),
    moves="first",
    axes=_compress_axes,
    gradient=by_tracing,
)


def _one_hot(indices: Array, depth: Array, values: Array, axis: int = -1, wraps: int = 1) -> Any:
    classes = int(depth.item())
    wanted = indices.astype(np.int64)
    hot = np.where(wanted < 0, wanted + classes * wraps, wanted)[..., None] == np.arange(classes)
    return values[np.moveaxis(hot, -1, axis).astype(np.uint8, order="C")]


def _one_hot_axes(call: Call) -> Iterator[Link]:
    added = call.axis(-1, call.rank() + 1)
    yield from links.surviving(range(call.rank()), (axis for axis in range(call.rank() + 1) if axis != added))
    yield link(0, added, links.Relation.GIVEN, input=1)


def _one_hot_gradient(g: Backward) -> Any:
    indices, depth = g.inputs[:2]
    if not g.call.argument("wraps", 1):
        indices = g.Where(indices < 0, g.CastLike(depth, indices), indices)
    return None, None, *sent_back(g, g.OneHot(indices, depth, positions(g, 2), **g.attributes_except("wraps")), (2,))


define(
    "OneHot",
    "data",
    _one_hot,
    any_dtype=True,
    check=lambda call: check_layout(call, Layout({2: (2,)})),
    axes=_one_hot_axes,
    gradient=_one_hot_gradient,
    indices=lambda call: (0, [int(call.argument("depth").item())]),
)
