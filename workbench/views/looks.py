"""A tensor as it is seen from one element: the values around it, its slice, its row and its image.

For the tensors that an exported page holds whole, the viewer's kept.ts does the same.
"""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, is_float
from workbench.views.numbering import Json
from workbench.views.statistics import index_of, is_numeric, portable

_HEAT_ROWS, _HEAT_COLUMNS = 64, 96
_VALUE_ROWS, _VALUE_COLUMNS = 10, 8
_TOP = 5
_LEAST_PIXELS, _MOST_PIXELS = 8, 224  # Along one side of an image.
_LONGEST_TEXT = 40


def look_at(array: Array, at: Sequence[int], *, pictures: bool = True) -> Json:
    """`at` is a valid index."""
    matrix = plane(array, at[:-2])[0]
    row, column = [0, 0, *at][-2:]
    top, left = row - row % _VALUE_ROWS, column - column % _VALUE_COLUMNS
    window = matrix[top : top + _VALUE_ROWS, left : left + _VALUE_COLUMNS]
    look: Json = {"at": list(at), "values": {"row": top, "column": left, "cells": cells(window)}}
    if is_numeric(array):
        if matrix.shape[1] > _VALUE_COLUMNS:
            look["top"] = _top_of(matrix[row])
        if pictures:
            look |= {"heat": heat_map(matrix), "image": image(array, at)}
    return look


def cells(array: Array) -> Json:
    """Exactly, as the bytes of one of the browser's typed arrays. What is no real number goes as text."""
    if not is_numeric(array):
        return {"shape": array.shape, "type": "text", "data": [str(item)[:_LONGEST_TEXT] for item in array.flat]}
    dtype = array.dtype
    kind = dtype.name if dtype.kind in "biu" else "float64" if dtype.itemsize == 8 else "float32"
    data = base64.b64encode(np.ascontiguousarray(array, kind).data).decode()
    return {"shape": array.shape, "type": kind, "data": data}


def element(array: Array, at: Sequence[int] | None) -> list[int]:
    """A valid index. Along axes that are -1 it is at the first NaN or Inf, else furthest from zero.

    With no `at`, it is at the first NaN or Inf, else at the start.
    """
    wanted = at if at is not None and len(at) == array.ndim else [-1] * array.ndim
    fixed = [None if at < 0 else min(at, size - 1) for at, size in zip(wanted, array.shape, strict=True)]
    part = array[(*(slice(None) if at is None else at for at in fixed), ...)]
    odd = next_nonfinite(part, None)
    is_sought = odd is None and wanted is at and is_numeric(part)
    found = iter(odd or index_of(int(np.abs(part.astype(np.float64)).argmax()) if is_sought else 0, part.shape))
    return [next(found) if at is None else at for at in fixed]


def next_nonfinite(array: Array, after: Sequence[int] | None) -> list[int] | None:
    """The next NaN, going round at the end. An Inf counts only where there is no NaN, since masks are full of them."""
    if array.dtype.kind in "biu" or not is_float(array.dtype) or np.isfinite(array).all():
        return None
    marks = np.ravel(nans if (nans := np.isnan(array)).any() else np.isinf(array))
    start = int(np.ravel_multi_index(tuple(after), array.shape)) + 1 if after else 0
    start = start if marks[start:].any() else 0
    return index_of(start + int(marks[start:].argmax()), array.shape)


def plane(array: Array, index: Sequence[int]) -> tuple[Array, list[int]]:
    """The matrix of the last two axes at `index` of the others, and that index, made valid."""
    leading = array.shape[:-2]
    valid = [min(max(int(at), 0), size - 1) for at, size in zip([*index, *[0] * len(leading)], leading, strict=False)]
    return np.atleast_2d(array[tuple(valid)] if valid else array), valid


def heat_map(matrix: Array) -> Json:
    """Each cell shows the element of its block that is furthest from zero, so that no NaN or spike is averaged away."""
    high: Any = matrix.astype(np.float64 if matrix.itemsize == 8 else np.float32, copy=False)
    low = high
    with np.errstate(all="ignore"):
        for axis, most in enumerate((_HEAT_ROWS, _HEAT_COLUMNS)):
            if (size := matrix.shape[axis]) > most:
                # A column of indices for each block. That is several times quicker than reduceat.
                edges = np.arange(most + 1) * size // most
                blocks = np.minimum(edges[:-1] + np.arange(-(-size // most))[:, None], edges[1:] - 1)
                high, low = high.take(blocks, axis).max(axis), low.take(blocks, axis).min(axis)
        return cells(np.where(-low > high, low, high))


def _top_of(row: Array) -> list[tuple[int, float | str, float | str]]:
    """The largest elements: each one's column, value and share of the row's softmax."""
    values = row.astype(np.float64)
    with np.errstate(all="ignore"):
        ranks = np.where(np.isnan(values), -np.inf, values)
        candidates = np.flatnonzero(ranks >= np.partition(ranks, -_TOP)[-_TOP])
        columns = candidates[np.argsort(-ranks[candidates], kind="stable")[:_TOP]]
        weights = np.exp(values - values.max())
        shares = weights[columns] / weights.sum()
    listed = zip(columns.tolist(), values[columns].tolist(), shares.tolist(), strict=True)
    return [(column, portable(value), portable(share)) for column, value, share in listed]


def image(array: Array, at: Sequence[int]) -> Json | None:
    """If the last three axes could be those of a picture, the one that `at` lies in, as rows × columns × channels."""
    if (channels_last := _has_channels_last(array.shape)) is None:
        return None
    sample = array[tuple(at[:-3])]
    pixels: Any = sample if channels_last else sample.transpose(1, 2, 0)
    stride = -(-max(pixels.shape[:2]) // _MOST_PIXELS)
    pixels = pixels[::stride, ::stride].astype(np.float64)
    finite = pixels[np.isfinite(pixels)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if array.dtype == np.uint8:
        low, high = 0, 255
    with np.errstate(all="ignore"):
        levels = np.nan_to_num((pixels - low) / (high - low) * 255).clip(0, 255).round().astype(np.uint8)
    return {"pixels": cells(levels), "channelsLast": channels_last, "range": [low, high]}


def _has_channels_last(shape: tuple[int, ...]) -> bool | None:
    """None if it is no picture. One channel counts only in a batch, or every 1 × tokens × features would be one."""
    if len(shape) in (3, 4):
        for is_last, channels, sides in ((False, shape[-3], shape[-2:]), (True, shape[-1], shape[-3:-1])):
            if (channels == 3 or (channels == 1 and len(shape) == 4)) and _LEAST_PIXELS <= min(sides) >= max(sides) / 4:
                return is_last
    return None
