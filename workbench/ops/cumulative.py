"""Running sums and products along an axis."""

from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core import links
from workbench.ops.core.adjoints import by_kernel
from workbench.ops.core.backward import Backward
from workbench.ops.core.registry import define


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


def _sum_gradient(g: Backward) -> Any:
    return g.CumSum(g.dy, g.inputs[1], exclusive=g.call.argument("exclusive"), reverse=not g.call.argument("reverse"))


def _product_gradient(dys: Any, x: Array, axis: Array, exclusive: int = 0, reverse: int = 0) -> list[Array]:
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
    gradient=_sum_gradient,
)
define(
    "CumProd",
    "reduction",
    lambda x, axis, exclusive=0, reverse=0: _running(np.multiply, x, axis, exclusive, reverse),
    axes=links.unchanged,
    gradient=by_kernel("CumProd", _product_gradient, 0),
)
