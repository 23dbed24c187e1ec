"""View reads a region of a tensor. Assemble writes parts to regions of a new one, and SumSlices adds them there."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, from_onnx
from workbench.graph.emitter import Tensor
from workbench.graph.graph import Shape
from workbench.graph.node import OWN_DOMAIN
from workbench.graph.regions import (
    ASSEMBLE,
    SUM_SLICES,
    VIEW,
    WHOLE,
    Canvas,
    region_axes,
    region_key,
    region_shape,
)
from workbench.ops.core.backward import Backward, Spelling
from workbench.ops.core.call import Call, Info, Mismatch, differ
from workbench.ops.core.links import Link, Relation, link
from workbench.ops.core.registry import define
from workbench.text import shape_text

_END = 2**63 - 1


def _kept_axes(region: str, rank: int) -> list[int | None]:
    """For each axis of a region, the axis of the whole tensor that it lies along."""
    return [axis for axis, item in region_axes(region, rank) if isinstance(item, slice)]


def _view_info(call: Call) -> list[Info]:
    try:
        return [Info(region_shape(call.attributes["region"], call.shape()), call.dtype())]
    except IndexError as error:
        raise Mismatch(str(error), call.whole(0)) from error


def _view_axes(call: Call) -> Iterator[Link]:
    kept = _kept_axes(call.attributes["region"], call.rank())
    return (link(source, target) for target, source in enumerate(kept) if source is not None)


def spell_view(g: Spelling, x: Tensor, region: str) -> Any:
    """Axes after the ellipsis are counted from the back, so the rank need not be known."""
    key = region_key(region)

    def numbered(items: Sequence[Any]) -> list[tuple[int, Any]]:
        middle = items.index(...)
        return [(at if at < middle else at - len(items), item) for at, item in enumerate(items) if at != middle]

    indexed = numbered([item for item in key if item is not None])
    slices = [(axis, slice(item, item + 1 or None) if isinstance(item, int) else item) for axis, item in indexed]
    forwards = [(axis, *_ascending(item)) for axis, item in slices if item != slice(None)]
    backwards = [(axis, -1, -_END, item.step) for axis, item in slices if (item.step or 1) < 0]
    for cuts in filter(None, (forwards, backwards)):
        axes, starts, ends, steps = map(list, zip(*cuts, strict=True))
        x = g.Slice(x, starts=starts, ends=ends, axes=axes, **({"steps": steps} if set(steps) != {1} else {}))
    if dropped := [axis for axis, item in indexed if isinstance(item, int)]:
        x = g.Squeeze(x, axes=dropped)
    added = [axis for axis, item in numbered([item for item in key if not isinstance(item, int)]) if item is None]
    return g.Unsqueeze(x, axes=added) if added else x


def _ascending(item: slice) -> tuple[int, int, int]:
    """Going backwards, ONNX and NumPy clamp a start differently. So such a slice is cut forwards, and then reversed."""
    if (item.step or 1) > 0:
        return item.start or 0, _END if item.stop is None else item.stop, item.step or 1
    start = 0 if item.stop is None else item.stop + 1 or _END
    return start, _END if item.start is None else item.start + 1 or _END, 1


define(
    VIEW,
    "shape",
    lambda x, region: x[region_key(region)],
    domain=OWN_DOMAIN,
    moves="first",
    infer=_view_info,
    axes=_view_axes,
    mixes=lambda call: range(call.rank()),  # An axis that keeps its size may be reversed.
    gradient=lambda g: g.own(ASSEMBLE, g.dy, shape=g.call.sizes(), regions=[g.call.attributes["region"]]),
    spelling=spell_view,
)


def _assemble(
    *parts: Array, shape: Sequence[int], regions: Sequence[str], dtype: int = 0, buffer: str = "", resumes: int = 0
) -> Array:
    """It is a state of the Builder's `buffer`, if that is given. With `resumes`, the first part is the state before."""
    whole = np.zeros(shape, parts[0].dtype if parts else from_onnx(dtype))
    for part, region in zip(parts, regions, strict=True):
        whole[region_key(region)] = part
    return whole


def _sum_slices(*parts: Array, shape: Sequence[int], regions: Sequence[str]) -> Array:
    whole = np.zeros(shape, parts[0].dtype)
    for part, region in zip(parts, regions, strict=True):
        whole[region_key(region)] += part
    return whole


def _whole_info(call: Call) -> list[Info]:
    declared = call.attributes.get("dtype")
    return [Info(call.attributes["shape"], call.dtype() if declared is None else from_onnx(declared))]


def _check_parts(call: Call) -> None:
    ((shape, dtype, _),) = _whole_info(call)
    for index, region in enumerate(call.attributes["regions"]):
        part, room = call.info(index), region_shape(region, shape or ())
        if part.dtype is not None and part.dtype != dtype:
            raise Mismatch(f"it holds {dtype}, but what is written to [{region}] is {part.dtype}", remedy="Cast it.")
        if part.shape is not None and not _fits(part.shape, room):
            raise Mismatch(
                f"{shape_text(part.shape)} does not fit [{region}], which is {shape_text(room)}", call.whole(index)
            )


def _fits(part: Shape, room: Shape) -> bool:
    padded = (1,) * len(part) + room
    return not any(size != 1 and differ(size, space) for size, space in zip(part[::-1], padded[::-1], strict=False))


def _part_axes(call: Call) -> Iterator[Link]:
    shape = call.attributes["shape"]
    slots: dict[int, list[tuple[int, int]]] = {}
    for index, region in enumerate(call.attributes["regions"]):
        axes = zip(_kept_axes(region, len(shape))[::-1], range(call.rank(index))[::-1], strict=False)
        for target, source in axes:
            if target is not None and (call.shape(index)[source] != 1 or shape[target] == 1):
                slots.setdefault(target, []).append((index, source))
    for target, sources in slots.items():
        whole = all(call.shape(index)[source] == shape[target] for index, source in sources)
        yield Link(tuple(sources), ((0, target),), Relation.SAME if whole else Relation.JOINED)


def _assemble_gradient(g: Backward) -> Any:
    """A part gets the gradient of its region, but not where a later part replaced it."""
    shape, regions = g.call.attributes["shape"], g.call.attributes["regions"]
    canvas, left = Canvas(shape, regions), g.dy
    taken: list[str] = []
    gradients = []
    for region in reversed(regions):
        if canvas.paint(region) is not None:  # Regions are cleared only when they are about to be read.
            zeros = [g.constant(0, g.dy.dtype)] * len(taken)
            left, taken = g.own(ASSEMBLE, left, *zeros, shape=shape, regions=[WHOLE, *taken]), []
        gradients.append(g.own(VIEW, left, region=region))
        taken.append(region)
    return gradients[::-1]


def spell_assemble(
    g: Spelling,
    *parts: Tensor,
    shape: tuple[int, ...],
    regions: Sequence[str],
    adds: bool = False,
    **rest: Any,
) -> Any:
    filled = [
        (part, region) for part, region in zip(parts, regions, strict=True) if 0 not in region_shape(region, shape)
    ]
    if not filled:
        zeros = g.ConstantOfShape(np.array(shape, np.int64))
        return g.CastLike(zeros, parts[0]) if parts else g.Cast(zeros, to=rest["dtype"])
    positions = g.positions(shape)
    options = {"reduction": "add"} if adds else {}
    return g.scattered(shape, [(part, spell_view(g, positions, region)) for part, region in filled], **options)


_JOINING: dict[str, Any] = {"domain": OWN_DOMAIN, "check": _check_parts, "infer": _whole_info, "axes": _part_axes}
define(ASSEMBLE, "shape", _assemble, moves="all", gradient=_assemble_gradient, spelling=spell_assemble, **_JOINING)
define(
    SUM_SLICES,
    "arithmetic",
    _sum_slices,
    gradient=lambda g: [g.own(VIEW, g.dy, region=region) for region in g.call.attributes["regions"]],
    spelling=partial(spell_assemble, adds=True),
    **_JOINING,
)
