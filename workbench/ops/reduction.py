"""Operators that collapse axes, or run along one."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, is_float
from workbench.ops.core import links
from workbench.ops.core.adjoints import by_kernel
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, integers
from workbench.ops.core.links import Link, Relation, link
from workbench.ops.core.registry import define

Axes = tuple[int, ...]

_SHORT_ROW = 1024  # A longer sum needs the accuracy of adding in pairs.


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
    op: str, collapse: Callable[[Array, Axes], Any], gradient: Callable[[Backward, Any, Any, Axes], Any], **facts: Any
) -> None:
    """`collapse` keeps the reduced axes, and `gradient` is given dy and y with those axes in place."""

    def kernel(x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = tuple({range(x.ndim)[axis] for axis in integers(axes)}) if axes is not None else ()
        chosen = chosen or (() if noop_with_empty_axes else tuple(range(x.ndim)))
        result = np.asarray(collapse(x, chosen))
        if result.dtype.kind == "f" and x.dtype.kind in "iu":  # A float beyond an integer type has no defined cast.
            result = np.asarray(result.clip(np.iinfo(x.dtype).min, np.nextafter(np.iinfo(x.dtype).max + 1.0, 0)))
        result = result.astype(x.dtype, copy=False)
        return result if keepdims else result.squeeze(chosen)

    def rule(g: Backward) -> Any:
        axes, dy, y = _reduced(g.call), g.dy, g.y
        if 0 < len(g.call.output_shape()) < g.call.rank():
            dy, y = g.Unsqueeze(dy, axes), g.Unsqueeze(y, axes)
        return gradient(g, dy, y, axes)

    define(
        op,
        "reduction",
        kernel,
        check=_reduced,
        axes=lambda call: reduced_links(call, _reduced(call)),
        gradient=rule,
        **facts,
    )


def _along_short_rows(x: Array, axes: Axes) -> bool:
    """NumPy's reductions take longer to start on such a row than to read it."""
    return axes == (x.ndim - 1,) and x.dtype == np.float32 and 0 < x.shape[-1] <= _SHORT_ROW and x.flags.c_contiguous


def total(x: Array, axes: Axes) -> Any:
    if _along_short_rows(x, axes):
        return np.einsum("...i->...", x)[..., None]
    return np.add.reduce(x, axes, keepdims=True)


def sum_to(x: Array, shape: tuple[int, ...]) -> Any:
    """Undoes a broadcast from `shape`."""
    extra = x.ndim - len(shape)
    return total(x, (*range(extra), *(extra + axis for axis, size in enumerate(shape) if size == 1))).reshape(shape)


def _as_floats(x: Array) -> Array:
    """A sum of integers can overflow where its mean, root or logarithm does not."""
    return x.astype(np.float64) if x.dtype.kind in "iu" else x


def mean(x: Array, axes: Axes) -> Any:
    return total(_as_floats(x), axes) / math.prod(x.shape[axis] for axis in axes)


def mean_gradient(g: Backward, dy: Any, _: Any, axes: Axes) -> Any:
    shape = g.call.sizes()
    # A reciprocal, because the count itself can be too large for float16.
    return g.expand(dy * (1 / max(1, math.prod(shape[axis] for axis in axes))), shape)


def _bounds(x: Array) -> tuple[Any, Any]:
    if x.dtype == bool:
        return False, True
    return (-np.inf, np.inf) if is_float(x.dtype) else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def largest(x: Array, axes: Axes) -> Any:
    if _along_short_rows(x, axes):
        return np.take_along_axis(x, x.argmax(-1, keepdims=True), -1)
    return np.maximum.reduce(x, axes, keepdims=True, initial=_bounds(x)[0])


def _smallest(x: Array, axes: Axes) -> Any:
    return np.minimum.reduce(x, axes, keepdims=True, initial=_bounds(x)[1])


def extreme_gradient(g: Backward, dy: Any, y: Any, axes: Axes) -> Any:
    """Elements that tie share the gradient equally."""
    winners = g.Cast(g.Equal(g.x, y), to=g.x.dtype)
    return winners * (dy / g.sum(winners, axes))


def _log_sum_exp(x: Array, axes: Axes) -> Any:
    x = _as_floats(x)
    shift = np.nan_to_num(largest(x, axes), posinf=0, neginf=0)
    return np.log(total(np.exp(x - shift), axes)) + shift


def _product_gradient(g: Backward, dy: Any, _: Any, axes: Axes) -> Any:
    """The product of the other elements. y / x would be 0 / 0 at a zero."""
    if not axes:
        return dy
    zero = g.Equal(g.x, 0)
    is_zero, nonzero = g.Cast(zero, to=g.x.dtype), g.Where(zero, 1, g.x)
    other_zeros = g.sum(is_zero, axes) - is_zero
    # A single other zero stays in as a factor, so that second derivatives see it.
    zeros = g.Where(zero, g.x, 0)
    factor = g.Where(other_zeros > 1, 0, g.Where(other_zeros > 0, g.sum(zeros, axes) - zeros, 1))
    return dy * factor * g.ReduceProd(nonzero, list(axes)) / nonzero


def norm(x: Array, axes: Axes, p: float = 2) -> Any:
    x = _as_floats(x)
    return np.sqrt(total(x * x, axes)) if p == 2 else total(np.abs(x) ** p, axes) ** (1 / p)


def norm_gradient(g: Backward, dy: Any, y: Any, _: Axes, p: float = 2) -> Any:
    """A norm of 0 has a kink, and gets the gradient 0."""
    share = g.x / g.Where(g.Equal(y, 0), 1, y)
    return dy * (share if p == 2 else g.Sign(g.x) * g.Abs(share) ** (p - 1))


def _sum_not_positive(x: Array, *_: Any) -> str | None:
    return "it takes the logarithm of a sum that is not positive" if np.isfinite(x).all() and (x <= 0).any() else None


_reduction("ReduceL1", lambda x, axes: total(np.abs(x), axes), lambda g, dy, y, axes: dy * g.Sign(g.x))
_reduction("ReduceL2", norm, norm_gradient)
_reduction("ReduceProd", lambda x, axes: np.multiply.reduce(x, axes, keepdims=True), _product_gradient)
_reduction(
    "ReduceLogSum",
    lambda x, axes: np.log(total(_as_floats(x), axes)),
    lambda g, dy, y, axes: dy / g.sum(g.x, axes),
    nonfinite_cause=_sum_not_positive,
)
_reduction("ReduceLogSumExp", _log_sum_exp, lambda g, dy, y, axes: dy * g.Exp(g.x - y))
_reduction("ReduceSum", total, lambda g, dy, y, axes: g.expand(dy, g.call.sizes()))
_reduction("ReduceMean", mean, mean_gradient)
_reduction("ReduceMax", largest, extreme_gradient)
_reduction("ReduceMin", _smallest, extreme_gradient)
_reduction("ReduceSumSquare", lambda x, axes: total(x * x, axes), lambda g, dy, y, axes: 2 * g.x * dy)


def _in_order(x: Array, axis: Array, reverse: int) -> Array:
    """A view whose first axis is the one to run along."""
    return np.moveaxis(x, axis.item(), 0)[:: -1 if reverse else 1]


def _running(combine: np.ufunc, x: Array, axis: Array, exclusive: int, reverse: int) -> Array:
    result = np.full(x.shape, combine.identity, x.dtype)
    source, target = _in_order(x, axis, reverse), _in_order(result, axis, reverse)
    if exclusive:
        source, target = source[:-1], target[1:]
    combine.accumulate(source, 0, x.dtype, target)
    return result


def _running_sum_gradient(g: Backward) -> Any:
    return g.CumSum(g.dy, g.inputs[1], exclusive=g.call.argument("exclusive"), reverse=not g.call.argument("reverse"))


def _running_product_gradient(dys: Any, x: Array, axis: Array, exclusive: int = 0, reverse: int = 0) -> list[Array]:
    """What comes before an element, times what comes after it. Nothing is divided, so zeros do no harm."""
    dx = _running(np.multiply, x, axis, 1, reverse)
    factors, dy, target = (_in_order(array, axis, reverse) for array in (x, dys[0], dx))
    after: Any = 0
    for step in reversed(range(len(factors))):
        reach = after if exclusive else after + dy[step]
        target[step] *= reach
        after = reach * factors[step] + (dy[step] if exclusive else 0)
    return [dx]


define(
    "CumSum",
    "reduction",
    lambda x, axis, exclusive=0, reverse=0: _running(np.add, x, axis, exclusive, reverse),
    axes=links.unchanged,
    gradient=_running_sum_gradient,
)
define(
    "CumProd",
    "reduction",
    lambda x, axis, exclusive=0, reverse=0: _running(np.multiply, x, axis, exclusive, reverse),
    axes=links.unchanged,
    gradient=by_kernel("CumProd", _running_product_gradient, 0),
)
