"""Matrix products."""

import math
import string
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core import links
from workbench.ops.core.backward import Backward
from workbench.ops.core.broadcasting import check_aligned, check_stretches
from workbench.ops.core.call import Call, Mismatch, differ
from workbench.ops.core.links import Link, link
from workbench.ops.core.registry import define
from workbench.ops.special import SCRATCH_ELEMENTS
from workbench.text import shape_text

_GEMM_OF_ANY_RANK = 29  # From this opset on, A need not be a matrix.
_FEW_ROWS, _LARGE_WEIGHT, _COLUMNS_AT_ONCE = 96, 1 << 17, 1024


def _magnitude(x: Array) -> int:
    return max(-int(x.min(initial=0)), int(x.max(initial=0)))


def matmul(a: Array, b: Array) -> Any:
    if a.dtype.kind in "iu" and _magnitude(a) * _magnitude(b) * a.shape[-1] <= 2**53:
        # That is exact in float64, which has BLAS.
        return matmul(a.astype(np.float64), b.astype(np.float64)).astype(np.int64).astype(a.dtype, copy=False)
    if a.ndim > 2 and b.ndim == 2:  # One large product is faster than one per batch entry.
        return matmul(a.reshape(math.prod(a.shape[:-1]), a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    if a.ndim == b.ndim == 2 and 1 < len(a) <= _FEW_ROWS and b.size >= _LARGE_WEIGHT and b.flags.f_contiguous:
        return _with_transposed_weight(a, b)
    return np.matmul(a, b)


def _with_transposed_weight(a: Array, b: Array) -> Array:
    """With few rows, much of BLAS's time goes to packing `b`, which it does faster with the operands exchanged."""
    result = np.empty((len(a), b.shape[1]), a.dtype)
    for start in range(0, b.shape[1], _COLUMNS_AT_ONCE):  # A piece is turned back while it is in the cache.
        piece = slice(start, start + _COLUMNS_AT_ONCE)
        result[:, piece] = (b[:, piece].T @ a.T).T
    return result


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
    batch = np.broadcast_shapes(a_shape[:-2], b_shape[:-2])
    da = _summed_product(g, dy, g.transposed(b, len(b_shape)), batch, b_shape[:-2], a_shape)
    if len(b_shape) == 2 and len(a_shape) > 2:  # Sum over the batch inside the product, not after it.
        rows = math.prod(a_shape[:-1])
        db = g.transposed(g.reshape(a, (rows, a_shape[-1])), 2) @ g.reshape(dy, (rows, b_shape[-1]))
    else:
        db = _summed_product(g, g.transposed(a, len(a_shape)), dy, a_shape[:-2], batch, b_shape)
    return da, g.Squeeze(db, [-1]) if g.call.rank(1) == 1 else db


def _summed_product(g: Backward, a: Any, b: Any, a_batch: Any, b_batch: Any, shape: tuple[int, ...]) -> Any:
    """a @ b, for an operand of this shape. If it was broadcast, a matrix for each batch entry may be too much."""
    batch = np.broadcast_shapes(a_batch, b_batch)
    if math.prod(batch) * math.prod(shape[-2:]) <= max(SCRATCH_ELEMENTS, math.prod(shape)):
        return a @ b
    letters = string.ascii_uppercase[: len(batch)]
    left, right, own = (letters[len(batch) - len(sizes) :] for sizes in (a_batch, b_batch, shape[:-2]))
    kept = "".join(letter for letter, size in zip(own, shape, strict=False) if size != 1)
    return g.reshape(g.Einsum(a, b, equation=f"{left}ij,{right}jk->{kept}ik"), shape)


define("MatMul", "layer", matmul, check=check_matmul, axes=matmul_axes, gradient=_matmul_gradient, weighted=True)


def _turned(x: Array, flip: int) -> Array:
    return x.mT if flip and x.ndim > 1 else x


def _gemm(
    a: Array, b: Array, c: Array | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Any:
    result = np.asarray(matmul(_turned(a, transA), _turned(b, transB)))
    if alpha != 1:
        result = alpha * result
    if c is not None and beta != 0:
        bias = c if beta == 1 else beta * c
        result = np.add(result, bias, out=result if result.dtype == bias.dtype else None)
    return result.astype(a.dtype, copy=False)


def _gemm_layout(call: Call) -> tuple[list[int], int, int]:
    """The axes of A that the result keeps, the axis of A that is summed over, and the axis of B that gives columns."""
    rows = list(range(call.rank()))
    inner = rows.pop(-2 if call.argument("transA") and len(rows) > 1 else -1)
    return rows, inner, int(not call.argument("transB"))


def _check_gemm(call: Call) -> None:
    a, b = call.shape(0), call.shape(1)
    for index, shape in enumerate((a, b)):
        if len(shape) != 2 and not (index == 0 and shape and call.node.opset >= _GEMM_OF_ANY_RANK):
            text = f"{shape_text(a)} and {shape_text(b)} must both be matrices"
            raise Mismatch(text, call.whole(index), remedy="Flatten it first, or use MatMul.")
    rows, inner, column = _gemm_layout(call)
    a_text = shape_text(a) + (" transposed" if inner < len(a) - 1 else "")
    b_text = shape_text(b) + ("" if column else " transposed")
    _check_inner(call, inner, 1 - column, a_text, b_text)
    if call.has(2):
        check_stretches(call, 2, (*(a[axis] for axis in rows), b[column]), "the bias")


def _gemm_axes(call: Call) -> list[Link]:
    rows, _, column = _gemm_layout(call)
    return [*links.surviving(rows, range(len(rows))), link(column, len(rows), input=1)]


def _gemm_gradient(g: Backward) -> Any:
    (a, b), shape = g.inputs[:2], g.call.sizes()
    alpha, beta = g.call.argument("alpha", 1), g.call.argument("beta", 1)
    flip_a, flip_b = bool(g.call.argument("transA")) and len(shape) > 1, bool(g.call.argument("transB"))
    dy = g.dy if alpha == 1 else g.dy * alpha

    def turned(tensor: Any, flip: bool, rank: int = 2) -> Any:
        return g.transposed(tensor, rank) if flip else tensor

    da = turned(dy @ turned(b, not flip_b), flip_a, len(shape))
    a = turned(a, flip_a, len(shape))
    if len(shape) != 2:
        a, dy = g.Flatten(a, axis=-1), g.Flatten(dy, axis=-1)
    db = turned(dy, True) @ a if flip_b else turned(a, True) @ dy
    return da, db, g.dy if beta == 1 else g.dy * beta


define("Gemm", "layer", _gemm, check=_check_gemm, axes=_gemm_axes, gradient=_gemm_gradient, weighted=True)
