"""How far one tensor is from another, in numbers."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.diagnosis.nonfinite.elements import index_in
from workbench.graph.dtypes import SURELY_MASKED, Array, is_float

MASKED = -9e3
"""Attention masks are -1e4 or lower. They say nothing about the size of the values beside them."""

_LOWEST = np.finfo(np.float32).min  # Where one runtime masks with -Inf, another takes this.
_SAMPLE = 2048
_SAFE_TO_SQUARE = (1e-12, 1e12)


@dataclass(frozen=True, slots=True)
class Difference:
    """The error of a tensor against the reference's.

    max_absolute: the largest |value - expected|.
    relative: the largest |value - expected| / (|expected| + scale), where scale is the reference's typical magnitude.
    cosine: the cosine similarity. sqnr: the ratio of signal to error in dB, which is Inf for equal tensors.
    index, value, expected: the element with the largest relative error. None if there is no error or the shapes differ.

    NaN equals NaN. A NaN or Inf that only one side has, and a difference of shape, are infinite errors.
    """

    max_absolute: float
    relative: float
    cosine: float
    sqnr: float
    index: tuple[int, ...] | None = None
    value: Any = None
    expected: Any = None


EQUAL = Difference(0.0, 0.0, 1.0, math.inf)


def measure(actual: Array, expected: Array, *, narrowed: bool = False, slack: Any = None) -> Difference:
    """With `narrowed`, a mask equals a smaller one. `slack` is taken off each element's error for `relative`."""
    if actual.shape != expected.shape:
        return Difference(math.inf, math.inf, 0.0, -math.inf)
    with np.errstate(all="ignore"):
        unequal = np.ravel(actual != expected)
        if not unequal.any():
            return EQUAL
        if "O" in (actual.dtype.kind, expected.dtype.kind) or expected.dtype.kind in "US":
            return _unbounded(actual, expected, unequal)
        ours, theirs = _flat(actual, expected)
        if not (_is_plain(ours) and _is_plain(theirs)):
            alike = ~unequal | (np.isnan(ours) & np.isnan(theirs))
            alike |= (np.minimum(ours, theirs) == -np.inf) & (np.maximum(ours, theirs) == _LOWEST)
            if narrowed:
                alike |= (np.maximum(ours, theirs) <= MASKED) & (np.minimum(ours, theirs) <= SURELY_MASKED)
            special = ~(np.isfinite(ours) & np.isfinite(theirs))
            if (special & ~alike).any():
                return _unbounded(actual, expected, special & ~alike)
            if alike.all():
                return EQUAL
            left_out = alike & (special | (theirs <= MASKED))
            ours, theirs = np.where(left_out, 0, ours), np.where(left_out, 0, theirs)
        numbers, worst = _numbers(ours, theirs, slack)
        if not numbers[0] and not is_float(actual.dtype):  # Integers past 2**53 that are the same float.
            return _unbounded(actual, expected, unequal)
        return Difference(*numbers, *_element(actual, expected, worst))


def why_not_comparable(actual: Any, expected: Any) -> str:
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return "it is a sequence, a map or an optional, and no tensor"
    kinds = [array.dtype.kind in "iu" and array.itemsize == 1 for array in (actual, expected)]
    if any(kinds) and (is_float(actual.dtype) or is_float(expected.dtype)):
        return "one side holds it as 8-bit integers, whose scale is not known"
    if (actual.dtype.kind in "OUS") != (expected.dtype.kind in "OUS"):
        return "one side holds it as text"
    return ""


def same_elements(first: Any, second: Any) -> bool:
    """Whatever their shapes. NaN equals NaN."""
    first, second = np.ravel(first), np.ravel(second)
    return np.array_equal(first, second, equal_nan=is_float(first.dtype) and is_float(second.dtype))


def _is_plain(array: Array) -> bool:
    """Whether it holds no mask, NaN or Inf."""
    return bool(array.real.min() > MASKED and array.real.max() < np.inf)


def _flat(actual: Array, expected: Array) -> tuple[Array, Array]:
    dtypes = actual.dtype, expected.dtype
    fits = all(is_float(dtype) and dtype.itemsize <= 4 for dtype in dtypes)
    wide = np.complex128 if any(dtype.kind == "c" for dtype in dtypes) else np.float32 if fits else np.float64
    return np.ravel(actual.astype(wide, copy=False)), np.ravel(expected.astype(wide, copy=False))


def _numbers(ours: Array, theirs: Array, slack: Any) -> tuple[tuple[float, float, float, float], int]:
    sizes, unit = np.abs(theirs), 1.0
    masks = theirs <= MASKED
    own_norm, norm = _norm(ours), _norm(theirs)
    if not all(_SAFE_TO_SQUARE[0] < each < _SAFE_TO_SQUARE[1] for each in (own_norm, norm)):
        unit = float(max(sizes.max(), np.abs(ours).max())) or 1.0
        ours, theirs, sizes = (array / np.float64(unit) for array in (ours, theirs, sizes))
        own_norm, norm = _norm(ours), _norm(theirs)
    errors = np.abs(ours - theirs)
    largest, noise = float(errors.max()) * unit, _norm(errors)
    if slack is not None:
        errors = np.maximum(errors - np.ravel(slack) / unit, 0)
    scale = typical(sizes[~masks] if masks.any() else sizes) or typical(sizes) or typical(np.abs(ours)) or 1.0
    errors /= sizes + scale
    worst = int(errors.argmax())
    # By the law of cosines, which keeps its digits where a dot product would round to 1.
    cosine = 1 - (noise**2 - (own_norm - norm) ** 2) / (2 * own_norm * norm) if own_norm * norm else 0.0
    sqnr = float(20 * np.log10(np.float64(norm) / noise)) if noise else math.inf
    return (largest, float(errors[worst]), min(1.0, max(-1.0, cosine)), sqnr), worst


def typical(sizes: Array) -> float:
    """The median magnitude, zeros aside. Outliers lift it only as far as their own rounding reaches."""
    sample = sizes[:: sizes.size // _SAMPLE | 1]
    sample = sample[sample > 0]
    spread = _norm(sizes) / math.sqrt(sizes.size or 1)
    return max(float(np.partition(sample, sample.size // 2)[sample.size // 2]), spread / 100) if sample.size else spread


def _norm(array: Array) -> float:
    return math.sqrt(abs(np.vdot(array, array)))


def _unbounded(actual: Array, expected: Array, wrong: Array) -> Difference:
    return Difference(math.inf, math.inf, 0.0, -math.inf, *_element(actual, expected, int(wrong.argmax())))


def _element(actual: Array, expected: Array, position: int) -> tuple[tuple[int, ...], Any, Any]:
    index = index_in(actual, position)
    return index, actual.item(index), expected.item(index)
