"""Functions that NumPy lacks."""

import math

import numpy as np

from workbench.graph.dtypes import Array

# erf(x) = x · P(x²) / Q(x²), fitted on |x| ≤ 3.95 for the least largest relative error: 4.3e-7 when run in float32.
_ERF_NUMERATOR = (2.0006666e-05, -0.0019910005, 0.1467664, 3.8861635, 51.969917, 206.74751, 1151.5664)
_ERF_DENOMINATOR = (1.0, 14.875416, 118.480865, 523.40643, 1020.54926)
_ERF_SATURATES = 4.5  # The fit is above 1 here, so the tails are exactly ±1.
_CACHED_ELEMENTS = 1 << 15  # The polynomials make many passes, so they work on pieces that stay in the cache.
_exact_erf = np.frompyfunc(math.erf, 1, 1)


def _polynomial(x: Array, coefficients: tuple[float, ...]) -> Array:
    total = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    total += coefficients[-1]
    return total


def erf(x: Array) -> Array:
    if x.dtype != np.float32:
        return np.asarray(_exact_erf(x), np.float64).astype(x.dtype)
    flat = x.reshape(-1)
    result = np.empty_like(flat)
    for start in range(0, flat.size, _CACHED_ELEMENTS):
        piece = flat[start : start + _CACHED_ELEMENTS].clip(-_ERF_SATURATES, _ERF_SATURATES)
        square = piece * piece
        piece *= _polynomial(square, _ERF_NUMERATOR)
        piece /= _polynomial(square, _ERF_DENOMINATOR)
        piece.clip(-1, 1, out=result[start : start + _CACHED_ELEMENTS])
    return result.reshape(x.shape)


def positive_part(x: Array) -> Array:
    # A clip with two bounds is five times faster than np.maximum with a scalar.
    result: Array = x.clip(0, np.inf if x.dtype.kind == "f" else None)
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
