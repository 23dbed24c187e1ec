"""Operators that give the same elements another shape. Their results are views where NumPy allows."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.graph.graph import Dim, Shape
from workbench.graph.node import OWN_DOMAIN
from workbench.ops.core import links
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info, Mismatch, Suspect, Unknown, differ, element_count, integers
from workbench.ops.core.definition import zero_gradient
from workbench.ops.core.links import Link, Relation, link
from workbench.ops.core.registry import define
from workbench.ops.creation import given_shape
from workbench.ops.sequences import define_on_any_value
from workbench.text import shape_text


def _reshape_back(g: Backward) -> Any:
    return g.reshape(g.dy, g.call.sizes())


define_on_any_value(
    "Identity",
    "shape",
    lambda x: x,
    moves="first",
    elementwise=True,
    in_place=True,
    axes=links.unchanged,
    gradient=lambda g: g.dy,
)
define(
    "Detach",
    "shape",
    lambda x: x,
    domain=OWN_DOMAIN,
    moves="first",
    infer=lambda call: [call.info(0)],
    axes=links.unchanged,
    gradient=zero_gradient,
    elementwise=True,
)


def _with_copied_sizes(target: tuple[Any, ...], source: Shape, allowzero: int) -> list[Any]:
    return [source[axis] if size == 0 and not allowzero else size for axis, size in enumerate(target)]


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape(_with_copied_sizes(integers(shape), x.shape, allowzero))


def _quotient(whole: Shape, part: list[Dim]) -> Dim:
    """The size that -1 stands for, with dynamic axes cancelling out. None if that is no single number or name."""
    left, right = (math.prod(size for size in sizes if isinstance(size, int)) for sizes in (whole, part))
    dynamic = Counter(size for size in whole if not isinstance(size, int))
    dynamic.subtract(size for size in part if not isinstance(size, int))
    if right == 0 or left % right or -dynamic or None in dynamic:
        return None
    remaining = list(dynamic.elements())
    if not remaining:
        return left // right
    return remaining[0] if len(remaining) == 1 and left == right else None


def _reshape_info(call: Call) -> list[Info]:
    try:
        target = integers(call.argument("shape", symbolic=True))
    except Unknown:
        return [Info((None,) * math.prod(call.sizes(1)), call.dtype())]
    source, allowzero = call.shape(), call.attributes.get("allowzero", 0)
    written = "[" + ", ".join(map(str, target)) + "]"
    suspect = Suspect("The target shape", 1, elements=tuple(range(len(target))))
    if target.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in target):
        raise Mismatch(f"{written} is no valid shape: only one size may be negative, and it must be -1", suspect)
    if not allowzero and 0 in target[len(source) :]:
        raise Mismatch(f"a 0 in {written} copies an axis that {shape_text(source)} does not have", suspect)
    sizes = _with_copied_sizes(target, source, allowzero)
    fixed = [size for size in sizes if size != -1]
    have, want = element_count(source), element_count(fixed)
    if want == 0 and -1 in sizes:
        raise Mismatch(f"the -1 in {written} could be any size, since another axis is 0", suspect)
    if have is not None and want is not None and (have % want if -1 in sizes else have != want):
        need = f"a multiple of {want:,}" if -1 in sizes else f"{want:,}"
        other_remedy = "change its other sizes" if -1 in sizes else "let the shape follow the input with a -1"
        raise Mismatch(
            f"{shape_text(source)} has {have:,} elements, but the shape {written} needs {need}",
            suspect,
            call.suspect(0, *range(len(source))),
            remedy=f"Feed the size that the shape was made for, or {other_remedy}.",
        )
    return [Info(tuple(_quotient(source, fixed) if size == -1 else size for size in sizes), call.dtype())]


def _reshape_axes(call: Call) -> Iterator[Link]:
    groups = links.reshaped(call.shape(), call.output_shape())
    yield from groups
    if (target := call.info(1).value) is not None:
        kept = {group.outputs[0][1] for group in groups if group.relation is Relation.SAME}
        changed = {axis: size for axis, size in enumerate(integers(target)) if size != 0 and axis not in kept}
        given = [axis for axis, size in changed.items() if size != -1]
        yield from (link(axis, axis, Relation.GIVEN, input=1) for axis in given)
        for rest in changed.keys() - given:
            yield from (link(axis, rest, Relation.LEFT_OVER, input=1) for axis in given)


define("Reshape", "shape", _reshape, moves="first", infer=_reshape_info, axes=_reshape_axes, gradient=_reshape_back)


def _flatten(x: Array, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _flatten_axes(call: Call) -> Iterator[Link]:
    axes, split = range(call.rank()), call.argument("axis", 1)
    return (links.regrouped(group, [target]) for target, group in enumerate((axes[:split], axes[split:])) if group)


define("Flatten", "shape", _flatten, moves="first", axes=_flatten_axes, gradient=_reshape_back)


def _squeezed(call: Call) -> tuple[int, ...]:
    axes = call.integers("axes")
    return call.axes(axes) if axes else tuple(axis for axis, size in enumerate(call.sizes()) if size == 1)


def _squeeze_info(call: Call) -> list[Info]:
    shape, dropped = call.shape(), _squeezed(call)
    for axis in dropped:
        if differ(shape[axis], 1):
            raise Mismatch(f"axis {axis} of {shape_text(shape)} cannot be dropped: it is not 1", call.suspect(0, axis))
    return [Info(tuple(size for axis, size in enumerate(shape) if axis not in dropped), call.dtype())]


def _squeeze_axes(call: Call) -> Iterator[Link]:
    kept = [axis for axis in range(call.rank()) if axis not in _squeezed(call)]
    return links.surviving(kept, range(len(kept)))


define(
    "Squeeze",
    "shape",
    lambda x, axes=(): np.squeeze(x, (axes is not None and integers(axes)) or None),
    moves="first",
    infer=_squeeze_info,
    axes=_squeeze_axes,
    gradient=_reshape_back,
)


def _unsqueeze(x: Array, axes: Any) -> Array:
    added = integers(axes)
    return x[None] if added == (0,) else np.expand_dims(x, added)  # Exporters do the first to each size of a shape.


def _unsqueeze_axes(call: Call) -> Iterator[Link]:
    rank = len(call.output_shape())
    added = call.axes(call.integers("axes") or (), rank)
    return links.surviving(range(call.rank()), (axis for axis in range(rank) if axis not in added))


define(
    "Unsqueeze",
    "shape",
    _unsqueeze,
    moves="first",
    axes=_unsqueeze_axes,
    gradient=_reshape_back,
)


def permutation(call: Call) -> tuple[int, ...]:
    return call.integers("perm") or tuple(reversed(range(call.rank())))


def _check_transpose(call: Call) -> None:
    if sorted(permutation(call)) != list(range(call.rank())):
        text = f"perm {list(permutation(call))} does not order the {call.rank()} axes of {shape_text(call.shape())}"
        raise Mismatch(text, call.whole(0))


define(
    "Transpose",
    "shape",
    lambda x, perm=None: x.transpose(perm or None),
    moves="first",
    check=_check_transpose,
    axes=lambda call: links.surviving(permutation(call), range(call.rank())),
    gradient=lambda g: g.Transpose(g.dy, perm=np.argsort(permutation(g.call))) if g.call.rank() else g.dy,
)


def _expand_info(call: Call) -> list[Info]:
    source, target = call.shape(), given_shape(call, "shape", 1)
    sizes = [1] * (len(source) - len(target)) + list(target)
    for back, size in enumerate(reversed(source), start=1):
        if size != 1 and sizes[-back] != 1 and differ(size, sizes[-back]):
            raise Mismatch(
                f"{shape_text(source)} cannot be expanded to {shape_text(target)}: {size} meets {sizes[-back]}",
                call.suspect(0, -back),
                Suspect(f"The {sizes[-back]}", 1, elements=(len(target) - back,)),
            )
        if sizes[-back] == 1 or (size != 1 and not isinstance(sizes[-back], int)):
            sizes[-back] = size
    return [Info(tuple(sizes), call.dtype())]


def _expand_axes(call: Call) -> Iterator[Link]:
    rank, given = len(call.output_shape()), math.prod(call.sizes(1))
    for shared in links.aligned_right({0: call.shape()}, call.output_shape()):
        axis = shared.outputs[0][1]
        yield shared if shared.inputs else link(axis - rank + given, axis, Relation.GIVEN, input=1)


define(
    "Expand",
    "shape",
    lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, integers(shape))),
    moves="first",
    infer=_expand_info,
    axes=_expand_axes,
    gradient=lambda g: g.dy,
)
