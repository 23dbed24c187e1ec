"""A whole tensor in a few numbers: its norm, its extremes and where they are, its moments and a histogram."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from workbench.graph.dtypes import SURELY_MASKED, Array, DType, float_limits, is_float

_BINS = 32
_PIECE = 2**15  # Elements converted at a time, so that they stay in the cache, and no tensor doubles its memory.


def portable(value: float) -> float | str:
    """JSON has no NaN or Inf. The browser's Number() reads these words."""
    return value if math.isfinite(value) else str(value).replace("nan", "NaN").replace("inf", "Infinity")


def is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OUSc"


def norm(value: Any) -> float:
    """The Euclidean norm, summed in float64: a gradient of 1e-30 is small, and must not be shown as zero."""
    if not is_numeric(value):
        return math.nan
    with np.errstate(all="ignore"):
        return math.sqrt(sum(float(np.vdot(piece, piece)) for piece in _pieces(value.T if value.flags.fnc else value)))


def magnitude(array: Array) -> float:
    """The largest absolute value, masks aside. It is NaN if any element is."""
    if array.size <= 1:
        largest = abs(float(array.item())) if array.size else 0.0
    else:
        largest = max(abs(float(array.min())), abs(float(array.max())))
    masks = _masks(array.dtype)
    if not any(abs(largest / abs(mask) - 1) < 0.01 for mask in masks):
        return largest
    rest = (piece[np.all([np.abs(piece / mask - 1) >= 0.01 for mask in masks], 0)] for piece in _pieces(array))
    return max(float(np.abs(piece).max(initial=0)) for piece in rest)


@cache
def _masks(dtype: DType) -> list[float]:
    """The numbers that stand for "never" in an attention mask, or for "no end" in a Slice."""
    if dtype.kind == "i" and dtype.itemsize >= 4:
        return [2.0**31, -(2.0**31), 2.0**63, -(2.0**63)]
    if not is_float(dtype) or dtype.itemsize < 2:
        return []
    return [float(float_limits(dtype).min), float(np.finfo(np.float32).min), SURELY_MASKED]


def index_of(position: int, shape: tuple[int, ...]) -> list[int]:
    """From a position in the flattened array."""
    index = []
    for size in reversed(shape):
        position, at = divmod(position, size)
        index.append(at)
    return index[::-1]


def statistics(array: Array) -> dict[str, Any]:
    """Of the finite elements; the others are counted. "smallest" and "largest" are the indices of the extremes."""
    nans = finite = zeros = 0
    (low, lowest), (high, highest), total, squares = (math.inf, 0), (-math.inf, 0), 0.0, 0.0
    with np.errstate(all="ignore"):
        for number, piece in enumerate(_pieces(array)):
            least, most, kept = piece.argmin(), piece.argmax(), piece
            if not math.isfinite(piece[least] + piece[most]):
                nans += int(np.count_nonzero(np.isnan(piece)))
                if not (kept := piece[mask := np.isfinite(piece)]).size:
                    continue
                least, most = np.flatnonzero(mask)[[kept.argmin(), kept.argmax()]]
            if piece[least] < low:
                low, lowest = float(piece[least]), number * _PIECE + int(least)
            if piece[most] > high:
                high, highest = float(piece[most]), number * _PIECE + int(most)
            finite, zeros = finite + kept.size, zeros + int(np.count_nonzero(kept == 0))
            total, squares = total + float(kept.sum()), squares + float(piece.dot(piece))
        counts = {"size": array.size, "nans": nans, "infinities": array.size - finite - nans, "zeros": zeros}
        if not finite:
            return counts
        histogram, deviation = _spread(array, finite, low, high, total / finite)
    moments = {"min": low, "max": high, "mean": total / finite, "std": deviation, "norm": math.sqrt(squares)}
    if finite < array.size:
        moments["norm"] = math.nan if nans else math.inf
    places = {"smallest": index_of(lowest, array.shape), "largest": index_of(highest, array.shape)}
    of_several = places | {"histogram": histogram} if array.size > 1 else {}
    return counts | {name: portable(value) for name, value in moments.items()} | of_several


def _spread(array: Array, finite: int, low: float, high: float, mean: float) -> tuple[list[int], float]:
    """The histogram and the standard deviation."""
    if low == high:
        return [0] * (_BINS // 2) + [finite] + [0] * (_BINS // 2 - 1), 0.0
    bins, squares = np.zeros(_BINS + 1, int), 0.0
    width = max(high / _BINS - low / _BINS, math.ulp(0))  # The whole range could overflow.
    for piece in _pieces(array):
        piece = piece if finite == array.size else piece[np.isfinite(piece)]
        centred = piece - mean
        squares += float(centred.dot(centred))
        piece -= low
        piece /= width
        bins += np.bincount(np.minimum(piece, _BINS, out=piece).astype(np.intp), minlength=_BINS + 1)
    *counts, last, top = bins.tolist()
    return [*counts, last + top], math.sqrt(squares / finite)


def _pieces(array: Array) -> Iterator[Array]:
    """Copies in float64, in the order of the indices."""
    if array.flags.c_contiguous or array.size <= 32 * _PIECE:
        flat: Any = array.ravel()
    else:
        flat = array.flat
    return (flat[start : start + _PIECE].astype(np.float64) for start in range(0, array.size, _PIECE))
