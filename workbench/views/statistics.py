"""A tensor made small enough to look at: statistics, a histogram, a heat map and a window of values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.diagnosis.nonfinite.elements import index_in
from workbench.graph.dtypes import Array, is_float

_BINS = 32
_HEAT_ROWS, _HEAT_COLUMNS = 64, 96
_VALUE_ROWS, _VALUE_COLUMNS = 10, 8
_PIECE = 2**20  # Elements converted at a time, so that looking at a tensor never doubles its memory.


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
        return math.sqrt(sum(float(np.vdot(piece, piece)) for piece in _pieces(value)))


def magnitude(array: Array) -> float:
    """The largest absolute value, which is NaN if any is."""
    with np.errstate(all="ignore"):
        return float(np.max([np.abs(piece).max() for piece in _pieces(array)], initial=0))


def look_at(array: Array, at: Sequence[int] | None) -> dict[str, Any]:
    """All that the inspector shows of one slice. By default it is that of the first NaN or Inf."""
    seen: dict[str, Any] = {"shape": array.shape}
    if array.size:
        at = first_nonfinite(array) if at is None else at
        matrix, index = plane(array, at[:-2])
        seen |= {"index": index, "values": value_window(matrix, *[0, 0, *at][-2:])}
        if is_numeric(array):
            seen |= {"statistics": statistics(array), "heat": heat_map(matrix)}
    return seen


def statistics(array: Array) -> dict[str, Any]:
    """Of the finite elements; the others are counted."""
    finite = nans = zeros = 0
    low, high, total, squares = math.inf, -math.inf, 0.0, 0.0
    with np.errstate(all="ignore"):
        for piece in _pieces(array):
            nans += int(np.isnan(piece).sum())
            piece = piece[np.isfinite(piece)]
            finite, zeros, total = finite + piece.size, zeros + int((piece == 0).sum()), total + float(piece.sum())
            low, high = float(piece.min(initial=low)), float(piece.max(initial=high))
        counts = {"size": array.size, "nans": nans, "infinities": array.size - finite - nans, "zeros": zeros}
        if not finite:
            return counts
        histogram = np.zeros(_BINS, int)
        for piece in _pieces(array):
            piece = piece[np.isfinite(piece)]
            squares += float(np.square(piece - total / finite).sum())
            place = (piece / 2 - low / 2) / (high / 2 - low / 2 or 1) if high > low else np.full(piece.size, 0.5)
            histogram += np.bincount(np.minimum(place * _BINS, _BINS - 1).astype(int), minlength=_BINS)
    moments = {"min": low, "max": high, "mean": total / finite, "std": math.sqrt(squares / finite), "norm": norm(array)}
    return counts | {name: portable(value) for name, value in moments.items()} | {"histogram": histogram.tolist()}


def plane(array: Array, index: Sequence[int]) -> tuple[Array, list[int]]:
    """The matrix of the last two axes at `index` of the others, and that index, made valid."""
    leading = array.shape[:-2]
    valid = [min(max(int(at), 0), size - 1) for at, size in zip([*index, *[0] * len(leading)], leading, strict=False)]
    return np.atleast_2d(array[tuple(valid)] if valid else array), valid


def first_nonfinite(array: Array) -> list[int]:
    """Where the inspector opens: at the first NaN or Inf, if there is one."""
    flat = int(np.argmin(np.isfinite(array))) if is_float(array.dtype) else 0
    return list(index_in(array, flat))


def heat_map(matrix: Array) -> dict[str, Any]:
    """Each cell shows the element of its block that is furthest from zero, so that no NaN or spike is averaged away."""
    starts = [
        np.unique(np.linspace(0, size, most, endpoint=False).astype(int))
        for size, most in zip(matrix.shape, (_HEAT_ROWS, _HEAT_COLUMNS), strict=True)
    ]
    extremes = []
    with np.errstate(all="ignore"):
        for band in np.split(matrix, starts[0][1:]):
            high = np.maximum.reduceat(band.max(0).astype(np.float64), starts[1])
            low = np.minimum.reduceat(band.min(0).astype(np.float64), starts[1])
            extremes += np.where(-low > high, low, high).tolist()
    return {
        "rows": len(starts[0]),
        "columns": len(starts[1]),
        "cells": [portable(float(f"{cell:.4g}")) for cell in extremes],
    }


def value_window(matrix: Array, row: int, column: int) -> dict[str, Any]:
    row = max(0, min(row, matrix.shape[0] - _VALUE_ROWS))
    column = max(0, min(column, matrix.shape[1] - _VALUE_COLUMNS))
    return {
        "row": row,
        "column": column,
        "cells": cells(matrix[row : row + _VALUE_ROWS, column : column + _VALUE_COLUMNS]),
    }


def cells(matrix: Array) -> list[list[str]]:
    return [[_cell(item) for item in line] for line in matrix.tolist()]


def _cell(item: Any) -> str:
    return f"{item:.5g}".replace("nan", "NaN").replace("inf", "Inf") if isinstance(item, float) else str(item)[:40]


def _pieces(array: Array) -> Any:
    flat = array.ravel("K") if array.flags.forc else array.flat
    return (flat[start : start + _PIECE].astype(np.float64) for start in range(0, array.size, _PIECE))
