"""Operators that collapse axes."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, is_float
from workbench.ops import links
from workbench.ops.backward import Backward
from workbench.ops.call import Call, integers
from workbench.ops.links import Link, Relation, link
from workbench.ops.registry import define

Axes = tuple[int, ...]


def reduced_links(call: Call, reduced: Axes) -> Iterator[Link]:
    kept = [axis for axis in range(call.rank()) if axis not in reduced]
    if len(call.output_shape()) < call.rank():
        return links.surviving(kept, range(len(kept)))
    return (link(axis, axis, Relation.SAME if axis in kept else Relation.NAMED) for axis in range(call.rank()))


def _reduced(call: Call) -> Axes:
    if axes := call.integers("axes"):
        return tuple(sorted(set(call.axes(axes))))
    return () if call.argument("noop_with_empty_axes") else tuple(range(call.rank()))


def _reduction(
    op: str, collapse: Callable[[Array, Axes], Any], gradient: Callable[[Backward, Any, Any, Axes], Any] | None
) -> None:
    """`collapse` keeps the reduced axes, and `gradient` is given dy and y with those axes in place."""

    def kernel(x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = tuple({axis % x.ndim for axis in integers(axes)}) if axes is not None else ()
        chosen = chosen or (() if noop_with_empty_axes else tuple(range(x.ndim)))
        result = np.asarray(collapse(x, chosen)).astype(x.dtype, copy=False)
        return result if keepdims else result.squeeze(chosen)

    def rule(g: Backward) -> Any:
        assert gradient is not None
        axes, dy, y = _reduced(g.call), g.dy, g.y
        if 0 < len(g.call.output_shape()) < g.call.rank():
            dy, y = g.Unsqueeze(dy, axes), g.Unsqueeze(y, axes)
        return gradient(g, dy, y, axes)

    define(op, "reduction", kernel, axes=lambda call: reduced_links(call, _reduced(call)), gradient=gradient and rule)


def total(x: Array, axes: Axes) -> Any:
    return np.add.reduce(x, axes, keepdims=True)


def mean(x: Array, axes: Axes) -> Any:
    return total(x, axes) / math.prod(x.shape[axis] for axis in axes)


def mean_gradient(g: Backward, dy: Any, _: Any, axes: Axes) -> Any:
    shape = g.call.sizes()
    # A reciprocal, because the count itself can be too large for float16.
    return g.expand(dy * (1 / max(1, math.prod(shape[axis] for axis in axes))), shape)


def _bounds(x: Array) -> tuple[Any, Any]:
    if x.dtype == bool:
        return False, True
    return (-np.inf, np.inf) if is_float(x.dtype) else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def largest(x: Array, axes: Axes) -> Any:
    return np.maximum.reduce(x, axes, keepdims=True, initial=_bounds(x)[0])


def _smallest(x: Array, axes: Axes) -> Any:
    return np.minimum.reduce(x, axes, keepdims=True, initial=_bounds(x)[1])


def extreme_gradient(g: Backward, dy: Any, y: Any, axes: Axes) -> Any:
    """Elements that tie share the gradient equally."""
    winners = g.Cast(g.Equal(g.x, y), to=g.x.dtype)
    return winners * (dy / g.sum(winners, axes))


_reduction("ReduceSum", total, lambda g, dy, y, axes: g.expand(dy, g.call.sizes()))
_reduction("ReduceMean", mean, mean_gradient)
_reduction("ReduceMax", largest, extreme_gradient)
_reduction("ReduceMin", _smallest, extreme_gradient)
_reduction("ReduceSumSquare", lambda x, axes: total(x * x, axes), lambda g, dy, y, axes: 2 * g.x * dy)
