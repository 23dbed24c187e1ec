"""Histograms side by side: one for each layer, or for each step of one tensor."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array
from workbench.runtime.history import History
from workbench.text import quoted
from workbench.trace.trace import Trace
from workbench.views.labels import short_name
from workbench.views.plots import canvas, sources

_BINS = 64
_MOST_SHAPES = 40  # Past that a column is too thin for a shape, and shows its counts as shades.
_MOST_PANELS = 6
_MOST_STEPS = 200
_LARGEST = 1e30  # Beyond it lie masks, which would squeeze all else into one bin.


class _Column:
    """One tensor. On a log scale its points are the powers of ten of its magnitudes."""

    def __init__(self, trace: Trace, tensor: str, gradient: bool) -> None:
        self._source = trace, tensor, gradient
        values = self._values()
        points = self._points(values)
        self.range = (float(points.min()), float(points.max())) if points.size else None
        self.zeros = float(np.mean(values == 0)) if gradient and values.size else 0.0
        self.is_spoiled = not np.isfinite(values).all()

    def counts(self, edges: Array) -> Array:
        """As shares of the fullest bin. The tensor is read again, so that only one is in memory at a time."""
        counts = np.histogram(self._points(self._values()).astype(np.float64), _BINS, (edges[0], edges[-1]))[0]
        shares: Array = counts / max(1, counts.max())
        return shares

    def _values(self) -> Array:
        return sources.numbers(*self._source)

    def _points(self, values: Array) -> Array:
        if self._source[2]:
            return np.asarray(np.log10(np.abs(values[np.isfinite(values) & (values != 0)])))
        return np.asarray(values[np.abs(values) < _LARGEST])


def histograms(
    source: Trace | History, tensors: Any = None, ax: Axes | None = None, *, gradient: bool = False
) -> Axes | Figure:
    """How the values of each layer are spread, side by side.

    tensors: the names of the tensors to show; by default the output of each layer.
    gradient: show the magnitudes of their gradients, on a log scale.

    For a training, one tensor gets a histogram for each kept step, and several get a panel for each.
    """
    one_tensor = tensors is not None and (isinstance(tensors, str) or not isinstance(tensors, Iterable))
    traces = sources.traces(source, _MOST_STEPS if one_tensor else _MOST_PANELS)
    for trace in traces.values() if gradient else ():
        sources.require_backward(trace)
    what, chosen = "Gradients" if gradient else "Values", [tensors] if one_tensor else tensors and list(tensors)
    if one_tensor and None not in traces:
        name = quoted(short_name(next(iter(traces.values())).graph.tensor(tensors)))
        columns = {f"{step:,}": _Column(trace, tensors, gradient) for step, trace in traces.items()}
        groups, across = {f"{what} of {name} over the training": columns}, "step"
    else:
        across = "layer, from the input to the output" if tensors is None else ""
        groups = {
            ", ".join(filter(None, [f"{what} by layer", sources.at_step(step)])): _columns(trace, chosen, gradient)
            for step, trace in traces.items()
        }
    edges = _edges([column for columns in groups.values() for column in columns.values()])
    axes = canvas.panels(ax, len(groups), canvas.WIDE if len(groups) == 1 else (4.5, 3.2), in_a_row=2)
    for panel, (heading, columns) in zip(axes, groups.items(), strict=True):
        canvas.title(panel, heading)
        if columns:
            _draw(panel, columns, edges, gradient)
            panel.set(xlabel=across, ylabel="magnitude of the gradient" if gradient else "value")
        else:
            canvas.nothing(panel, "Nothing was computed")
    return canvas.drawn(axes)


def _columns(trace: Trace, tensors: Sequence[Any] | None, gradient: bool) -> dict[str, _Column]:
    if tensors is not None:
        return {trace.graph.tensor(name): _Column(trace, name, gradient) for name in tensors}
    columns = {}
    for node, output in sources.layer_outputs(trace).items():
        with suppress(WorkbenchError):  # A run that stopped has values for its first layers only.
            columns[node.name] = _Column(trace, output, gradient)
    return columns


def _edges(columns: Sequence[_Column]) -> Array:
    ranges = [column.range for column in columns if column.range] or [(0, 0)]
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    margin = 0 if high - low > 1e-9 * max(abs(low), abs(high)) else max(abs(low), 1) / 2
    return np.linspace(low - margin, high + margin, _BINS + 1)


def _draw(ax: Axes, columns: Mapping[str, _Column], edges: Array, gradient: bool) -> None:
    colour = canvas.BACKWARD if gradient else canvas.FORWARD
    shares = np.array([column.counts(edges) for column in columns.values()])
    if len(columns) <= _MOST_SHAPES:
        for place, share in enumerate(shares):
            width = np.repeat(np.where(share > 0, np.maximum(share, 0.03), 0), 2) * 0.44  # A lone outlier still shows.
            ax.fill_betweenx(np.repeat(edges, 2)[1:-1], place - width, place + width, color=colour, linewidth=0)
    else:
        shades = LinearSegmentedColormap.from_list("shares", [(colour, 0.15), (colour, 1)])
        ax.pcolormesh(
            np.arange(len(columns) + 1) - 0.5,
            edges,
            np.ma.masked_equal(shares.T, 0),
            cmap=shades,
            vmin=0,
            vmax=1,
            rasterized=True,
        )
    room = (edges[-1] - edges[0]) * 0.09
    ax.set_ylim(edges[0] - room, edges[-1] + room)
    if gradient:
        ax.yaxis.set_major_locator(MaxNLocator(8, integer=True))
        ax.yaxis.set_major_formatter(FuncFormatter(lambda power, _: f"$10^{{{power:g}}}$"))
    canvas.mark_zeros(ax, [column.zeros >= 0.9 for column in columns.values()], "90% or more are 0")
    canvas.mark_nonfinite(ax, [column.is_spoiled for column in columns.values()], "holds NaN or Inf")
    canvas.name_the_columns(ax, list(columns))
    canvas.tidy(ax)
