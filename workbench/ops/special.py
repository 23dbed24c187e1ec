"""Functions that NumPy lacks."""

import math

import numpy as np

from workbench.graph.dtypes import Array

# erf(x) = tanh(x · P(x²)), fitted on |x| ≤ 4 for the least largest relative error, which is 2.3e-7 in float32.
_ERF_POLYNOMIAL = (
    5.68931395e-09,
    2.21606134e-08,
    -4.7546592e-06,
    8.44619206e-05,
    -0.000614625211,
    -0.00019543344,
    0.102769897,
    1.12837925,
)
_ERF_SATURATES = 4.5
_CACHED_ELEMENTS = 1 << 15  # The polynomial makes many passes, so it works on pieces that stay in the cache.
_exact_erf = np.frompyfunc(math.erf, 1, 1)


def erf(x: Array) -> Array:
    if x.dtype != np.float32:
        return np.asarray(_exact_erf(x), np.float64).astype(x.dtype)
    flat = x.reshape(-1)
    result = np.empty_like(flat)
    for start in range(0, flat.size, _CACHED_ELEMENTS):
        piece = np.clip(flat[start : start + _CACHED_ELEMENTS], -_ERF_SATURATES, _ERF_SATURATES)
        square = piece * piece
        total = square * _ERF_POLYNOMIAL[0]
        for coefficient in _ERF_POLYNOMIAL[1:-1]:
            total += coefficient
            total *= square
        total += _ERF_POLYNOMIAL[-1]
        total *= piece
        np.tanh(total, out=result[start : start + _CACHED_ELEMENTS])
    return result.reshape(x.shape)


def sigmoid(x: Array) -> Array:
    # Where exp overflows the true result is below the smallest normal number, and 1 / Inf gives 0.
    result: Array = 1 / (1 + np.exp(-x))
    return result


def softplus(x: Array) -> Array:
    result: Array = np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))
    return result


def cubic_weights(distance: Array, a: float) -> tuple[Array, Array]:
    """The weight of a pixel at this distance in cubic convolution, and its slope."""
    d, near, far = distance, distance <= 1, distance >= 2
    weight = np.where(near, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2)
    slope = np.where(near, (3 * (a + 2) * d - 2 * (a + 3)) * d, a * (d - 2) * (3 * d - 4))
    return np.where(far, 0, weight), np.where(far, 0, slope)
