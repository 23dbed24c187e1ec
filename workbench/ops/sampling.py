"""Reading an image between its pixels: GridSample, the grids that it takes, and RoiAlign."""

import itertools
import math
from collections.abc import Iterator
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
        elif padding_mode == "zeros":
            inside = (pixel >= 0) & (pixel < size)
            weight, slope = weight * inside, slope * inside
        yield _Tap(np.clip(pixel, 0, size - 1), weight, slope)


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


def _grid_sample(x: Array, grid: Array, **attributes: Any) -> Any:
    pixels = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    y = np.zeros((*grid.shape[:-1], x.shape[1]), x.dtype)
    for places, taps in _corners(x, grid, **attributes):
        y += pixels[places] * np.expand_dims(math.prod(tap.weight for tap in taps), -1)
    return np.ascontiguousarray(np.moveaxis(y, -1, 1))


def _grid_sample_gradient(dys: Any, x: Array, grid: Array, **attributes: Any) -> list[Array]:
    pixels, dy = np.moveaxis(x, 1, -1), np.moveaxis(dys[0], 1, -1)
    d_pixels, d_grid = np.zeros(pixels.shape, x.dtype), np.zeros_like(grid)
    for places, taps in _corners(x, grid, **attributes):
        np.add.at(d_pixels, places, dy * np.expand_dims(math.prod(tap.weight for tap in taps), -1))
        pull = (dy * pixels[places]).sum(-1)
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


class _Bins(NamedTuple):
    """How a region is averaged along one axis."""

    pixels: slice
    weights: Array  # bins × pixels
    slopes: Array  # 2 × bins × pixels: how the weights move with the region's start and with its end.


def _bins(start: Any, end: Any, size: int, bins: int, least: float, samples: int) -> _Bins:
    extent = np.maximum(end - start, least)
    samples = samples or max(1, math.ceil(extent / bins))
    along = ((np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples) / bins)[..., None]
    at = start + along * extent
    clamped = np.clip(at, 0, size - 1)
    low, high = math.floor(clamped.min()), min(size, math.floor(clamped.max()) + 2)
    ahead = np.arange(low, high) - np.floor(clamped)
    weights = np.maximum(1 - np.abs(clamped - np.arange(low, high)), 0) * ((at >= -1) & (at <= size))
    slope = ((ahead == 1) * 1.0 - (ahead == 0)) * ((at >= 0) & (at < size - 1))
    with_end = slope * along * (end - start > least)
    slopes = np.stack((slope - with_end, with_end)).mean(2)
    return _Bins(slice(low, high), weights.mean(1).astype(start.dtype), slopes)


def _regions(x: Array, rois: Array, images: Array, **attributes: Any) -> Iterator[tuple[Any, _Bins, _Bins]]:
    centred = attributes.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    sampling = -math.inf if centred else 1, attributes.get("sampling_ratio", 0)
    boxes = rois * attributes.get("spatial_scale", 1.0) - (0.5 if centred else 0)
    for image, (left, top, right, bottom) in zip(images, boxes, strict=True):
        down = _bins(top, bottom, x.shape[2], attributes.get("output_height", 1), *sampling)
        across = _bins(left, right, x.shape[3], attributes.get("output_width", 1), *sampling)
        yield (image, slice(None), down.pixels, across.pixels), down, across


def _roi_align(x: Array, rois: Array, images: Array, **attributes: Any) -> Array:
    shape = (len(rois), x.shape[1], attributes.get("output_height", 1), attributes.get("output_width", 1))
    regions = _regions(x, rois, images, **attributes)
    pooled = [down.weights @ x[place] @ across.weights.T for place, down, across in regions]
    return np.array(pooled, x.dtype).reshape(shape)


def _roi_align_gradient(dys: Any, x: Array, rois: Array, images: Array, **attributes: Any) -> list[Array]:
    if attributes.get("mode", "avg") != "avg":
        raise NoGradient("only its mode avg is differentiated")
    dx, d_rois = np.zeros_like(x), np.zeros_like(rois)
    for dy, d_roi, (place, down, across) in zip(dys[0], d_rois, _regions(x, rois, images, **attributes), strict=True):
        dx[place] += down.weights.T @ dy @ across.weights
        d_roi[0::2] = np.tensordot(across.slopes, (dy.mT @ down.weights @ x[place]).sum(0))
        d_roi[1::2] = np.tensordot(down.slopes, (dy @ across.weights @ x[place].mT).sum(0))
    return [dx, d_rois * attributes.get("spatial_scale", 1.0)]


define(
    "RoiAlign",
    "reduction",
    _roi_align,
    supports=lambda call: None if call.argument("mode", "avg") == "avg" else "it only averages",
    gradient=by_kernel("RoiAlign", _roi_align_gradient, 0, 1),
    **laid_out(
        lambda call: Layout({0: ("N", "C", "H", "W"), 1: ("regions", 4), 2: ("regions",)}, [("regions", "C")]),
    ),
)
