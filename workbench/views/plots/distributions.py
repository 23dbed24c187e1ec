"""Histograms side by side: one for each layer, or for each step of one tensor."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from workbench.errors import WorkbenchError, one_or_several
from workbench.graph.dtypes import Array
from workbench.text import quoted
from workbench.trace.trace import Trace
from workbench.training.history import History
from workbench.views.labels import short_name
from workbench.views.plots import canvas, sources

_BINS = 64
_MOST_SHAPES = 40  # Past that a column is too thin for a shape, and shows its counts as shades.
_MOST_PANELS = 6
_MOST_STEPS = 200
_CONSTANT = 1e-6  # A spread within this share of the values is too small to be cut into bins.
_MOST_LINEAR_RATIO = 50  # Between the widest column and the narrowest.


class _Column:
    """One tensor. It is read again to be counted, so that only one is in memory at a time."""

    def __init__(self, trace: Trace, tensor: str, gradient: bool, iteration: int | None = None) -> None:
        self._load, self._is_gradient = partial(sources.numbers, trace, tensor, gradient, iteration), gradient
        values = self._load()
        points, finite = self.points(values), np.count_nonzero(np.isfinite(values))
        self.range = (float(points.min()), float(points.max())) if points.size else None
        self.reach = max(map(abs, self.range or [0]))
        self.is_empty, self.is_spoiled = not values.size, finite < values.size
        self.is_mostly_zero = gradient and finite - points.size >= 0.9 * values.size > 0
        self.is_masked = not gradient and points.size < finite

    def points(self, values: Array | None = None) -> Array:
        """What the scale has a place for."""
        values = self._load() if values is None else values
        if self._is_gradient:
            return np.asarray(np.abs(values[np.isfinite(values) & (values != 0)]))
        return np.asarray(values[np.abs(values) < canvas.MASKED])


class _Scale:
    """Bins of equal height for all columns.

    Gradients are on a log scale. Values are on a linear one, unless the columns differ so much that some would be a
    mere line. Then it is linear only as far as the narrowest reaches, and logarithmic in both directions from there.
    """

    def __init__(self, columns: Sequence[_Column], gradient: bool) -> None:
        ranges = [column.range for column in columns if column.range] or [(1, 1)]
        reaches = [column.reach for column in columns if column.reach] or [1]
        is_wide = not gradient and max(reaches) > _MOST_LINEAR_RATIO * min(reaches)
        self._is_log, self._linear_reach = gradient, max(min(reaches) / 4, 1 / canvas.MASKED) if is_wide else None
        low, high = self._heights(np.array([min(low for low, _ in ranges), max(high for _, high in ranges)]))
        magnitude = max(abs(low), abs(high), 1 if gradient else 1 / canvas.FARTHEST)
        if high - low <= _CONSTANT * magnitude:  # A constant gets the middle of a bin.
            half = 1 if gradient else max(abs(low), 1 / canvas.MASKED) / 2 if low else 1
            low, high = low - half * (1 + 1 / _BINS), low + half * (1 - 1 / _BINS)
        self._range = low, high
        self.edges = self._values(np.linspace(low, high, _BINS + 1))

    def shares(self, column: _Column) -> Array:
        """How full each bin is, as a share of the fullest."""
        points = column.points().astype(np.float64)
        if self._linear_reach:
            counts = _density(points, self.edges)
        else:
            counts = np.histogram(self._heights(points).clip(*self._range), _BINS, self._range)[0]
        return np.asarray(counts / (counts.max() or 1))

    def apply(self, ax: Axes) -> None:
        low, high = self._range
        if self._is_log:
            canvas.log_axis(ax, low, high)
            return
        limits = self._values(np.array([low - (high - low) * 0.09, high + (high - low) * 0.09]))
        if self._linear_reach:
            ax.set_yscale("asinh", linear_width=self._linear_reach)
            first, last = math.ceil(math.log10(self._linear_reach)), math.floor(math.log10(np.abs(limits).max()))
            powers = range(last, first, -max(1, math.ceil((last - first) / 3)))
            ticks = {sign * 10.0**power: f"${sign * 10}^{{{power}}}$" for power in powers for sign in (-1, 1)}
            ax.set_yticks([0, *ticks], ["0", *ticks.values()])
            ax.yaxis.set_minor_locator(NullLocator())
        ax.set_ylim(*limits)

    def _heights(self, values: Array) -> Array:
        if self._is_log:
            return np.asarray(np.log10(canvas.within_reach(values)))
        return np.arcsinh(values / self._linear_reach) if self._linear_reach else values

    def _values(self, heights: Array) -> Array:
        if self._is_log:
            return 10**heights
        return np.sinh(heights) * self._linear_reach if self._linear_reach else heights


def _density(points: Array, edges: Array) -> Array:
    """Per unit of value, on bins that widen away from 0. Their plain counts would give a bell curve two humps.

    The narrowest may hold one point or none by chance, so the points are first counted in bins of their own scale.
    """
    if not points.size or np.ptp(points) <= _CONSTANT * max(np.abs(points).max(), 1 / canvas.MASKED):
        return np.histogram(points.clip(edges[0], edges[-1]), edges)[0]
    typical = max(2 * float(np.median(np.abs(points[points != 0]))), 1 / canvas.MASKED)
    counts, heights = np.histogram(np.arcsinh(points / typical), _BINS // 2)
    own = np.sinh(heights) * typical
    overlaps = (np.minimum.outer(edges[1:], own[1:]) - np.maximum.outer(edges[:-1], own[:-1])).clip(0)
    return np.asarray(overlaps @ (counts / np.diff(own)) / np.diff(edges))


def histograms(
    source: Trace | History, tensors: Any = None, ax: Axes | None = None, *, gradient: bool = False
) -> Axes | Figure:
    """How the values of each layer are spread, side by side. A shape is widest where most of its values lie.

    tensors: the names of the tensors to show; by default the output of each layer.
    gradient: show the magnitudes of their gradients, on a log scale.

    For a training, one tensor gets a histogram for each kept step, and several get a panel for each.
    """
    chosen = None if tensors is None else list(one_or_several(tensors))
    over_steps = isinstance(source, History) and chosen is not None and len(chosen) == 1
    traces = sources.traces(source, _MOST_STEPS if over_steps else _MOST_PANELS)
    first = next(iter(traces.values()))
    if gradient:
        sources.require_backward(first)
    what = "Gradients" if gradient else "Values"
    if chosen and over_steps:
        heading, across = f"{what} of {quoted(short_name(first.graph.tensor(chosen[0])))}", "step"
        groups = {"": {f"{step:,}": _Column(trace, chosen[0], gradient) for step, trace in traces.items()}}
    else:
        heading, across = (f"{what} by layer", canvas.ACROSS_THE_LAYERS) if chosen is None else (what, "")
        groups = {sources.at_step(step): _columns(trace, chosen, gradient) for step, trace in traces.items()}
    every = [column for columns in groups.values() for column in columns.values()]
    reaches = [max((column.reach for column in columns.values()), default=0) for columns in groups.values()]
    is_shared = gradient or canvas.are_comparable(reaches)
    axes = canvas.panels(ax, len(groups), canvas.WIDE, (4.5, 2.8))
    for panel, columns in zip(axes, groups.values(), strict=True):
        if not columns:
            canvas.nothing(panel, "Nothing was computed")
        elif all(column.is_empty for column in columns.values()):
            canvas.nothing(panel, "The tensor is empty" if len(columns) == 1 else "The tensors are empty")
        else:
            scale = _Scale(every if is_shared else [*columns.values()], gradient)
            _draw(panel, columns, scale, canvas.BACKWARD if gradient else canvas.FORWARD)
            panel.set(xlabel=across, ylabel="magnitude of the gradient" if gradient else "value")
    return canvas.finish(axes, heading, groups)


def _columns(trace: Trace, tensors: Sequence[Any] | None, gradient: bool) -> dict[str, _Column]:
    if tensors is not None:
        return {trace.graph.tensor(name): _Column(trace, name, gradient) for name in tensors}
    columns = {}
    for layer in sources.fired_layers(trace):
        with suppress(WorkbenchError):  # It has no gradient, or holds no numbers.
            columns[layer.label] = _Column(trace, layer.output, gradient, layer.iteration)
    return columns


def _draw(ax: Axes, columns: Mapping[str, _Column], scale: _Scale, colour: str) -> None:
    scale.apply(ax)
    shares = np.array([scale.shares(column) for column in columns.values()])
    if len(columns) <= _MOST_SHAPES:
        heights = np.repeat(scale.edges, 2)[1:-1]
        for place, share in enumerate(shares):
            width = np.repeat(np.where(share > 0, np.maximum(share, 0.03), 0), 2) * 0.44  # A lone outlier still shows.
            ax.fill_betweenx(heights, place - width, place + width, color=colour, linewidth=0)
    else:
        shades = LinearSegmentedColormap.from_list("shares", [(colour, 0.15), (colour, 1)])
        sides, cells = np.arange(len(columns) + 1) - 0.5, np.ma.masked_equal(shares.T, 0)
        ax.pcolormesh(sides, scale.edges, cells, cmap=shades, vmin=0, vmax=1, rasterized=True)
    canvas.mark_low(ax, [column.is_mostly_zero for column in columns.values()], "90% or more are 0")
    canvas.mark_low(ax, [column.is_masked for column in columns.values()], "beyond ±1e30", "D")
    canvas.mark_low(ax, [column.is_empty for column in columns.values()], "empty", "$∅$")
    canvas.mark_nonfinite(ax, [column.is_spoiled for column in columns.values()])
    canvas.name_the_columns(ax, list(columns))
    canvas.tidy(ax)
