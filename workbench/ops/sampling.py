"""Reading an image between its pixels: GridSample, the grids that it takes, and RoiAlign."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workbench.graph.dtypes import Array, is_float
from workbench.ops.core.adjoints import by_kernel
from workbench.ops.core.backward import Backward, NoGradient
from workbench.ops.core.call import Call, integers
from workbench.ops.core.layouts import Layout, check_choice, laid_out, numbered
from workbench.ops.core.registry import define
from workbench.ops.special import cubic_weights


class _Tap(NamedTuple):
    """One neighbour of every grid point, along one axis. `slope` is how its weight moves with the grid."""

    pixel: Array
    weight: Array
    slope: Array
    inside: Any  # Whether it lies in the image, and not among the zeros around it.


def _taps(grid: Array, size: int, mode: str, padding_mode: str, align_corners: int) -> Iterator[_Tap]:
    stretch = (size - 1 if align_corners else size) / 2
    at = (grid + 1) * stretch - (0 if align_corners else 0.5)
    at = np.clip(at, -(2.0**40), 2.0**40)  # Far enough outside, and still an index.
    first = np.rint(at) if mode == "nearest" else np.floor(at)
    for offset in {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]:
        pixel, distance = np.nan_to_num(first).astype(np.int64) + offset, np.abs(at - first - offset)
        if mode == "cubic":
            weight, slope = cubic_weights(distance, -0.75)
        else:
            weight, slope = (1 - distance, np.full_like(at, -1)) if mode == "linear" else (1 + 0 * at, 0 * at)
        slope = slope * (stretch if offset <= 0 else -stretch)
        if padding_mode == "reflection":
            period = max(1, int(4 * stretch))
            pixel %= period
            pixel = np.where(pixel < size, pixel, period - pixel - (0 if align_corners else 1))
        inside = (pixel >= 0) & (pixel < size) | (padding_mode != "zeros")
        yield _Tap(np.clip(pixel, 0, size - 1), weight * inside, slope * inside, inside)


def _corners(
    x: Array, grid: Array, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Iterator[tuple[Any, tuple[_Tap, ...]]]:
    """For each neighbour of the grid points: its places in x with the channels last, and its tap on every axis."""
    batch = np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 2))
    per_axis = [
        list(_taps(grid[..., -1 - axis], size, mode, padding_mode, align_corners))  # A point is (x, y), not (y, x).
        for axis, size in enumerate(x.shape[2:])
    ]
    for taps in itertools.product(*per_axis):
        yield (batch, *(tap.pixel for tap in taps)), taps


def _read(pixels: Array, places: Any, taps: Sequence[_Tap]) -> Array:
    """A weight of 0 would not keep out an infinity that lies on the border."""
    values: Array = pixels[places]
    values[~np.logical_and.reduce([tap.inside for tap in taps])] = 0
    return values


def _grid_sample(x: Array, grid: Array, **attributes: Any) -> Any:
    pixels = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    y = np.zeros((*grid.shape[:-1], x.shape[1]), x.dtype)
    for places, taps in _corners(x, grid, **attributes):
        y += _read(pixels, places, taps) * np.expand_dims(math.prod(tap.weight for tap in taps), -1)
    return np.ascontiguousarray(np.moveaxis(y, -1, 1))


def _grid_sample_gradient(dys: Any, x: Array, grid: Array, **attributes: Any) -> list[Array]:
    pixels, dy = np.moveaxis(x, 1, -1), np.moveaxis(dys[0], 1, -1)
    d_pixels, d_grid = np.zeros(pixels.shape, x.dtype), np.zeros_like(grid)
    for places, taps in _corners(x, grid, **attributes):
        np.add.at(d_pixels, places, dy * np.expand_dims(math.prod(tap.weight for tap in taps), -1))
        pull = (dy * _read(pixels, places, taps)).sum(-1)
        for axis, moved in enumerate(taps):
            d_grid[..., -1 - axis] += pull * math.prod(tap.slope if tap is moved else tap.weight for tap in taps)
    return [np.moveaxis(d_pixels, -1, 1), d_grid]


def _grid_layout(call: Call) -> Layout:
    check_choice(call, "mode", "linear", "nearest", "cubic")
    check_choice(call, "padding_mode", "zeros", "border", "reflection")
    spatial = call.rank() - 2
    points = numbered(spatial, "grid axis", 1)
    image = ["batch", "channels", *[None] * spatial]
    return Layout({0: image, 1: ["batch", *points, spatial]}, [["batch", "channels", *points]])


define(
    "GridSample",
    "layer",
    _grid_sample,
    supports=lambda call: None if is_float(call.dtype()) else "it samples only floats",
    gradient=by_kernel("GridSample", _grid_sample_gradient, 0, 1),
    channels_first=True,
    **laid_out(_grid_layout),
)


def _pixel_centres(size: tuple[int, ...], align_corners: int, dtype: Any) -> Array:
    """pixels × (x, y, perhaps z, 1), with the image spanning -1 to 1."""
    lines = [np.linspace(-1, 1, n) * (1 if align_corners else (n - 1) / n) for n in size[2:]]
    coordinates = np.meshgrid(*lines, indexing="ij")[::-1]
    return np.stack([*coordinates, np.ones(size[2:])], -1).reshape(-1, len(size) - 1).astype(dtype)


def _affine_grid(theta: Array, size: Array, align_corners: int = 0) -> Any:
    shape = integers(size)
    points = _pixel_centres(shape, align_corners, theta.dtype) @ theta.swapaxes(1, 2)
    return points.reshape(shape[0], *shape[2:], len(shape) - 2)


def _affine_gradient(g: Backward) -> Any:
    size = g.call.integers("size") or ()
    centres = _pixel_centres(size, g.call.argument("align_corners", 0), g.x.dtype)
    return g.transposed(g.reshape(g.dy, (size[0], len(centres), len(size) - 2)), 3) @ centres


def _affine_layout(call: Call) -> Layout:
    spatial = call.sizes(1)[0] - 2
    return Layout({0: ("batch", spatial, spatial + 1)}, [("batch",)])


define("AffineGrid", "data", _affine_grid, gradient=_affine_gradient, **laid_out(_affine_layout))


class _Bins:
    """The samples of a region along one axis. Those that lie outside the image are 0, and are left out."""

    def __init__(self, start: Any, end: Any, size: int, bins: int, least: float, samples: int) -> None:
        extent = np.maximum(end - start, least)
        self.count, self.samples = bins, samples or max(0, math.ceil(extent / bins))
        first, last = 0, bins * self.samples
        if not samples and last:  # A box far larger than the image has as many samples as it is large.
            edges = ((edge - float(start)) / float(extent) * last for edge in (-2, size + 1))
            first, last = (min(max(round(edge), 0), last) for edge in edges)
        numbers = first + np.arange(last - first, dtype=np.float64)
        along = (numbers + 0.5) / max(1, bins * self.samples)
        at = start + along * extent
        inside = (at >= -1) & (at <= size)
        self.bin, along, at = (numbers[inside] // max(1, self.samples)).astype(np.intp), along[inside], at[inside]
        clamped = np.clip(at, 0, size - 1)
        below = np.floor(clamped).astype(np.intp)
        self.pixels = slice(below.min(initial=size), min(size, below.max(initial=-2) + 2))
        # Each sample's two neighbours, counted within `pixels`, and their shares.
        self.neighbours = np.stack((below, np.minimum(below + 1, size - 1))) - self.pixels.start
        self.shares = np.stack((1 - (clamped - below), clamped - below)).astype(start.dtype)
        self._slope = np.array([[-1], [1]]) * ((at >= 0) & (at < size - 1))
        self._with_end = along * (end - start > least)

    def averaged(self, shares: Array) -> Array:
        """bins × pixels, from a number for each neighbour of each sample."""
        table = np.zeros((self.count, max(0, self.pixels.stop - self.pixels.start)), self.shares.dtype)
        np.add.at(table, (self.bin, self.neighbours), shares / max(1, self.samples))
        return table

    @cached_property
    def weights(self) -> Array:
        return self.averaged(self.shares)

    def slopes(self) -> Array:
        """2 × bins × pixels: how the weights move with the region's start and with its end."""
        return np.stack([self.averaged(self._slope * part) for part in (1 - self._with_end, self._with_end)])


def _regions(x: Array, rois: Array, images: Array, **attributes: Any) -> Iterator[tuple[Any, _Bins, _Bins]]:
    centred = attributes.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    sampling = -math.inf if centred else 1, attributes.get("sampling_ratio", 0)
    boxes = rois * attributes.get("spatial_scale", 1.0) - (0.5 if centred else 0)
    for image, (left, top, right, bottom) in zip(images, boxes, strict=True):
        down = _Bins(top, bottom, x.shape[2], attributes.get("output_height", 1), *sampling)
        across = _Bins(left, right, x.shape[3], attributes.get("output_width", 1), *sampling)
        yield (image, slice(None), down.pixels, across.pixels), down, across


def _roi_align(x: Array, rois: Array, images: Array, **attributes: Any) -> Array:
    shape = (len(rois), x.shape[1], attributes.get("output_height", 1), attributes.get("output_width", 1))
    y = np.zeros(shape, x.dtype)
    for pooled, (place, down, across) in zip(y, _regions(x, rois, images, **attributes), strict=True):
        is_max = attributes.get("mode") == "max"
        if is_max or not np.isfinite(x[place]).all():  # In a product of matrices, a NaN would reach every bin.
            _pool_bin_by_bin(x[place], down, across, is_max, pooled)
        else:
            pooled[...] = down.weights @ x[place] @ across.weights.T
    return y


def _pool_bin_by_bin(region: Array, down: _Bins, across: _Bins, is_max: bool, pooled: Array) -> None:
    """In mode max, ONNX takes the largest of each sample's four weighted neighbours, and not their sum."""
    for row, column in itertools.product(set(down.bin), set(across.bin)):
        rows, columns = down.bin == row, across.bin == column
        terms = region[:, down.neighbours[:, rows].reshape(-1, 1), across.neighbours[:, columns].ravel()]
        terms = terms * np.outer(down.shares[:, rows], across.shares[:, columns])
        samples = down.samples * across.samples
        least = -np.inf if rows.sum() * columns.sum() == samples else 0
        pooled[:, row, column] = terms.max((1, 2), initial=least) if is_max else terms.sum((1, 2)) / samples


def _roi_align_gradient(dys: Any, x: Array, rois: Array, images: Array, **attributes: Any) -> list[Array]:
    if attributes.get("mode", "avg") != "avg":
        raise NoGradient("only its mode avg is differentiated")
    dx, d_rois = np.zeros_like(x), np.zeros_like(rois)
    for dy, d_roi, (place, down, across) in zip(dys[0], d_rois, _regions(x, rois, images, **attributes), strict=True):
        dx[place] += down.weights.T @ dy @ across.weights
        d_roi[0::2] = np.tensordot(across.slopes(), (dy.mT @ down.weights @ x[place]).sum(0))
        d_roi[1::2] = np.tensordot(down.slopes(), (dy @ across.weights @ x[place].mT).sum(0))
    return [dx, d_rois * attributes.get("spatial_scale", 1.0)]


def _roi_layout(call: Call) -> Layout:
    check_choice(call, "mode", "avg", "max")
    check_choice(call, "coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    return Layout({0: ("N", "C", "H", "W"), 1: ("regions", 4), 2: ("regions",)}, [("regions", "C")])


define(
    "RoiAlign",
    "reduction",
    _roi_align,
    gradient=by_kernel("RoiAlign", _roi_align_gradient, 0, 1),
    **laid_out(_roi_layout),
)
