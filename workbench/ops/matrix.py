"""Matrix products."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops import links
from workbench.ops.backward import Backward
from workbench.ops.broadcasting import check_aligned, check_stretches
from workbench.ops.call import Call, Mismatch, differ
from workbench.ops.links import Link, link
from workbench.ops.registry import define
from workbench.text import shape_text


def _magnitude(x: Array) -> int:
    return max(-int(x.min(initial=0)), int(x.max(initial=0)))


def matmul(a: Array, b: Array) -> Any:
    if (
        a.dtype.kind in "iu" and _magnitude(a) * _magnitude(b) * a.shape[-1] <= 2**53
    ):  # Exact in float64, which has BLAS.
        return matmul(a.astype(np.float64), b.astype(np.float64)).astype(np.int64).astype(a.dtype, copy=False)
    if a.ndim > 2 and b.ndim == 2:  # One large product is faster than one per batch entry.
        return (a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return np.matmul(a, b)


def _check_inner(call: Call, left: int, right: int, a_text: str, b_text: str) -> None:
    if differ(call.shape(0)[left], call.shape(1)[right]):
        raise Mismatch(
            f"{a_text} cannot multiply {b_text}",
            call.suspect(0, left),
            call.suspect(1, right),
            remedy="These two sizes must be equal.",
        )


def check_matmul(call: Call) -> None:
    a, b = call.shape(0), call.shape(1)
    if not a or not b:
        raise Mismatch(f"{shape_text(a)} cannot multiply {shape_text(b)}", remedy="Use Mul for a scalar.")
    _check_inner(call, -1, -2 if len(b) > 1 else 0, shape_text(a), shape_text(b))
    check_aligned(call, {0: a[:-2], 1: b[:-2]})


def matmul_axes(call: Call) -> Iterator[Link]:
    a, b, result = call.shape(0), call.shape(1), call.output_shape()
    batch = max(len(a), len(b), 2) - 2
    yield from links.aligned_right({0: a[:-2], 1: b[:-2]}, result[:batch])
    if len(a) > 1:
        yield link(len(a) - 2, batch)
    if len(b) > 1:
        yield link(len(b) - 1, len(result) - 1, input=1)


def _matmul_gradient(g: Backward) -> Any:
    (a, b), dy = g.inputs, g.dy
    a_shape, b_shape = g.call.sizes(0), g.call.sizes(1)
    if len(a_shape) == 1 or len(b_shape) == 1:  # A vector counts as a matrix of one row or one column.
        a_shape = a_shape if len(a_shape) > 1 else (1, *a_shape)
        b_shape = b_shape if len(b_shape) > 1 else (*b_shape, 1)
        a, b = g.reshape(a, a_shape), g.reshape(b, b_shape)
        dy = g.reshape(dy, (*np.broadcast_shapes(a_shape[:-2], b_shape[:-2]), a_shape[-2], b_shape[-1]))
    da = dy @ g.transposed(b, len(b_shape))
    if len(b_shape) == 2 and len(a_shape) > 2:  # Sum over the batch inside the product, not after it.
        rows = math.prod(a_shape[:-1])
        db = g.transposed(g.reshape(a, (rows, a_shape[-1])), 2) @ g.reshape(dy, (rows, b_shape[-1]))
    else:
        db = g.transposed(a, len(a_shape)) @ dy
    return da, g.Squeeze(db, [-1]) if g.call.rank(1) == 1 else db


define("MatMul", "layer", matmul, check=check_matmul, axes=matmul_axes, gradient=_matmul_gradient)


def _gemm(
    a: Array, b: Array, c: Array | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Any:
    result = matmul(a.T if transA else a, b.T if transB else b)
    if alpha != 1:
        result = alpha * result
    if c is not None and beta != 0:
        bias = c if beta == 1 else beta * c
        result = np.add(result, bias, out=result if result.dtype == bias.dtype else None)
    return result.astype(a.dtype, copy=False)


def _row_and_column(call: Call) -> tuple[int, int]:
    """The axis of A that gives the rows, and the axis of B that gives the columns."""
    return int(bool(call.argument("transA"))), int(not call.argument("transB"))


def _check_gemm(call: Call) -> None:
    a, b = call.shape(0), call.shape(1)
    for index, shape in enumerate((a, b)):
        if len(shape) != 2:
            text = f"{shape_text(a)} and {shape_text(b)} must both be matrices"
            raise Mismatch(text, call.whole(index), remedy="Flatten it first, or use MatMul.")
    row, column = _row_and_column(call)
    a_text = shape_text(a) + (" transposed" if row else "")
    b_text = shape_text(b) + ("" if column else " transposed")
    _check_inner(call, 1 - row, 1 - column, a_text, b_text)
    if call.has(2):
        check_stretches(call, 2, (a[row], b[column]), "the bias")


def _gemm_axes(call: Call) -> list[Link]:
    row, column = _row_and_column(call)
    return [link(row, 0), link(column, 1, input=1)]


def _gemm_gradient(g: Backward) -> Any:
    a, b = g.inputs[:2]
    alpha, beta = g.call.argument("alpha", 1), g.call.argument("beta", 1)
    flip_a, flip_b = bool(g.call.argument("transA")), bool(g.call.argument("transB"))
    dy = g.dy if alpha == 1 else g.dy * alpha

    def turned(matrix: Any, flip: bool) -> Any:
        return g.transposed(matrix, 2) if flip else matrix

    da = turned(b, flip_b) @ turned(dy, True) if flip_a else dy @ turned(b, not flip_b)
    db = turned(dy, True) @ turned(a, flip_a) if flip_b else turned(a, not flip_a) @ dy
    return da, db, g.dy if beta == 1 else g.dy * beta


define("Gemm", "layer", _gemm, check=_check_gemm, axes=_gemm_axes, gradient=_gemm_gradient)
