"""Functions that NumPy lacks."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from workbench.graph.dtypes import Array

SCRATCH_ELEMENTS = 1 << 20
"""A kernel works in pieces rather than make an array that is larger than this, and far larger than its operands."""

# erf(x) = tanh(x · P(x²)), fitted on |x| ≤ 4 for the least largest relative error: 2.3e-7 when run in float32.
# P only grows beyond that, so the tails are exactly ±1.
_ERF = (5.4216085e-09, 2.7576002e-08, -4.794605e-06, 8.459659e-05, -6.148383e-4, -1.952881e-4, 0.10276987, 1.1283792)
_CACHED_ELEMENTS = 1 << 16  # The polynomial makes many passes, so it works on pieces that stay in the cache.


def pieces(shape: Sequence[int], cost: int) -> Iterator[tuple[slice, ...]]:
    """Blocks that cover a shape, and stay within the scratch space if each element needs `cost` elements of it."""
    room, cuts = SCRATCH_ELEMENTS // max(1, cost), []
    for size in reversed(shape):
        step = max(1, min(size, room))
        cuts.append([slice(start, min(size, start + step)) for start in range(0, size, step)])
        room //= max(1, size)
    return itertools.product(*reversed(cuts))


def erf(x: Array) -> Array:
    if x.dtype != np.float32:
        return np.fromiter(map(math.erf, x.flat), np.float64, x.size).astype(x.dtype, copy=False).reshape(x.shape)
    flat = x.reshape(-1)
    result = np.empty_like(flat)
    for start in range(0, flat.size, _CACHED_ELEMENTS):
        piece, total = flat[start : start + _CACHED_ELEMENTS], result[start : start + _CACHED_ELEMENTS]
        square = piece * piece
        np.multiply(square, _ERF[0], out=total)
        for coefficient in _ERF[1:-1]:
            total += coefficient
            total *= square
        total += _ERF[-1]
        total *= piece
        np.tanh(total, out=total)
    return result.reshape(x.shape)


def positive_part(x: Array) -> Array:
    # A clip with two bounds takes longer to start than np.maximum with a scalar, and then is five times faster.
    result: Array = np.maximum(x, 0) if x.size < 1024 else x.clip(0, np.inf if x.dtype.kind == "f" else None)
    return result


def sigmoid(x: Array) -> Array:
    # Where exp overflows the true result is below the smallest normal number, and 1 / Inf gives 0.
    result: Array = 1 / (1 + np.exp(-x))
    return result


def softplus(x: Array) -> Array:
    result: Array = positive_part(x) + np.log1p(np.exp(-np.abs(x)))
    return result


def cubic_weights(distance: Array, a: float) -> tuple[Array, Array]:
    """The weight of a pixel at this distance in cubic convolution, and its slope."""
    d, near, far = distance, distance <= 1, distance >= 2
    weight = np.where(near, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2)
    slope = np.where(near, (3 * (a + 2) * d - 2 * (a + 3)) * d, a * (d - 2) * (3 * d - 4))
    return np.where(far, 0, weight), np.where(far, 0, slope)
