"""Picking elements by position."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.graph.emitter import Tensor
from workbench.graph.graph import Dim
from workbench.graph.node import OWN_DOMAIN
from workbench.graph.regions import region_text
from workbench.ops.core import links
from workbench.ops.core.backward import Backward, Spelling
from workbench.ops.core.call import Call, Info, Mismatch, integers
from workbench.ops.core.links import Link, link
from workbench.ops.core.registry import define
from workbench.ops.slices import spell_assemble
from workbench.text import listing, shape_text

_TO_THE_END = 2**31 - 1  # Exporters write this, or more, for an open end.


def _gather(data: Array, indices: Array, axis: int = 0) -> Any:
    return np.asarray(data.take(indices, axis), data.dtype)


def _gather_axes(call: Call) -> Iterator[Link]:
    axis, picked = call.axis(0), call.rank(1)
    yield from links.surviving(range(axis), range(axis))
    yield from (link(index, axis + index, input=1) for index in range(picked))
    yield from (link(later, later - 1 + picked) for later in range(axis + 1, call.rank()))


def _gather_gradient(g: Backward) -> Any:
    return g.own("Ungather", g.dy, g.inputs[1], axis=g.call.axis(0), shape=g.call.sizes())


def ungather(picked: Array, indices: Array, axis: int, shape: tuple[int, ...]) -> Array:
    """Zeros, plus each picked slice added back where it came from."""
    result = np.zeros(shape, picked.dtype)
    places: Any = (slice(None),) * axis + (indices,)
    np.add.at(result, places, picked)
    return result


def shape_from_attribute(call: Call) -> list[Info]:
    return [Info(call.attributes["shape"], call.dtype())]


def along_axis(call: Call) -> tuple[int, Sequence[Dim]]:
    """The second input indexes one axis of the first."""
    return 1, [call.shape()[call.axis(0)]]


def _spell_ungather(g: Spelling, picked: Tensor, indices: Tensor, axis: int, shape: tuple[int, ...]) -> Any:
    return g.scattered(shape, [(picked, g.Gather(g.positions(shape), indices, axis=axis))], reduction="add")


define("Gather", "shape", _gather, moves="first", axes=_gather_axes, gradient=_gather_gradient, indices=along_axis)
define(
    "Ungather",
    "shape",
    ungather,
    domain=OWN_DOMAIN,
    infer=shape_from_attribute,
    gradient=lambda g: g.Gather(g.dy, g.inputs[1], axis=g.call.attributes["axis"]),
    spelling=_spell_ungather,
)


def _python_slice(size: int, start: int, end: int, step: int) -> slice:
    # Going backwards, ONNX moves a start that lies before the front onto the first element. Python gives nothing.
    return slice(max(start, -size) if step < 0 else start, end, step)


def _ranges(starts: Any, ends: Any, axes: Any, steps: Any) -> Iterator[tuple[int, Any, Any, int]]:
    starts = integers(starts)
    axes = range(len(starts)) if axes is None else integers(axes)
    steps = [1] * len(starts) if steps is None else integers(steps)
    return zip(axes, starts, integers(ends), steps, strict=True)


def python_slices(shape: Sequence[int], starts: Any, ends: Any, axes: Any, steps: Any) -> tuple[slice, ...]:
    slices = [slice(None)] * len(shape)
    for axis, start, end, step in _ranges(starts, ends, axes, steps):
        slices[axis] = _python_slice(shape[axis], start, end, step)
    return tuple(slices)


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    return x[python_slices(x.shape, starts, ends, axes, steps)]


def _sliced_size(size: Dim, start: Any, end: Any, step: int) -> Dim:
    if not isinstance(start, int) or not isinstance(end, int):
        return None
    if isinstance(size, int):
        return len(range(size)[_python_slice(size, start, end, step)])
    return size if (start, step) == (0, 1) and end >= _TO_THE_END else None


def _slice_info(call: Call) -> list[Info]:
    shape = list(call.shape())
    bounds = call.argument("starts", symbolic=True), call.argument("ends", symbolic=True)
    lists = dict(
        zip(("starts", "ends", "axes", "steps"), (*bounds, call.argument("axes"), call.argument("steps")), strict=True)
    )
    lengths = {name: len(integers(items)) for name, items in lists.items() if items is not None}
    if len(set(lengths.values())) > 1:
        raise Mismatch(
            f"its lists must be equally long, and {listing(f'{name} has {n}' for name, n in lengths.items())}"
        )
    for axis, start, end, step in _ranges(*lists.values()):
        if step == 0:
            raise Mismatch(f"it slices axis {axis} of {shape_text(call.shape())} with a step of 0")
        (axis,) = call.axes([axis])
        shape[axis] = _sliced_size(shape[axis], start, end, step)
    return [Info(tuple(shape), call.dtype())]


def _slice_gradient(g: Backward) -> Any:
    bounds = {name: g.call.integers(name) for name in ("starts", "ends", "axes", "steps")}
    return g.own("Unslice", g.dy, shape=g.call.sizes(), **bounds)


def _unslice(part: Array, shape: tuple[int, ...], starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    """Zeros, with the part put back where it was cut from."""
    result = np.zeros(shape, part.dtype)
    result[python_slices(shape, starts, ends, axes, steps)] = part
    return result


def _unslice_gradient(g: Backward) -> Any:
    return g.Slice(g.dy, **g.attributes_except("shape"))


def _spell_unslice(g: Spelling, part: Tensor, shape: tuple[int, ...], **bounds: Any) -> Any:
    key = python_slices(shape, *map(bounds.get, ("starts", "ends", "axes", "steps")))
    return spell_assemble(g, part, shape=shape, regions=[region_text(key)])


define("Slice", "shape", _slice, moves="first", infer=_slice_info, axes=links.unchanged, gradient=_slice_gradient)
define(
    "Unslice",
    "shape",
    _unslice,
    domain=OWN_DOMAIN,
    infer=shape_from_attribute,
    gradient=_unslice_gradient,
    spelling=_spell_unslice,
)
