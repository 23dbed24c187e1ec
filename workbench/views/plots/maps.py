"""Heat maps of a tensor along two of its axes."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from workbench.errors import WorkbenchError, is_whole
from workbench.graph.dtypes import Array
from workbench.text import listing, number, quoted, shape_text
from workbench.trace.trace import Trace
from workbench.training.history import History
from workbench.views.labels import short_name
from workbench.views.plots import canvas, sources
from workbench.views.plots.lettering import as_text, legible

MOST_PANELS = 8
_MOST_CELLS = 256  # Along one axis. A screen would drop some of any more, and perhaps the one NaN.
_MOST_NUMBERS = 6  # Along one axis, for the cells to have their numbers written in them.
_MOST_RINGS = 50


class Plane(NamedTuple):
    values: Array  # Rows and columns.
    labels: Sequence[str]
    note: str = ""
    picture: Array | None = None  # Its outlines are drawn over the values.


def heatmap(
    source: Trace | History,
    tensor: Any,
    axes: Sequence[str | int] | None = None,
    ax: Axes | None = None,
    *,
    at: Mapping[str | int, int] | None = None,
    gradient: bool = False,
) -> Axes | Figure:
    """A tensor, or its gradient, along two axes. For a training there is a panel for each kept step.

    axes: the axis of the rows and that of the columns, by name or position, as in ("H", "W"); by default the last two.
    at: a position on other axes, as in {"N": 0, "C": 3}. Along the rest, the value of the largest magnitude is shown.
    """
    traces = sources.traces(source, MOST_PANELS)
    planes = {step: _plane(trace, tensor, gradient, axes, at) for step, trace in traces.items()}
    name = quoted(short_name(next(iter(traces.values())).graph.tensor(tensor), 40))
    return draw_planes(ax, planes, f"Gradient of {name}" if gradient else f"Values of {name}")


def _plane(trace: Trace, tensor: Any, gradient: bool, axes: Any, at: Any) -> Plane:
    array = sources.numbers(trace, tensor, gradient)
    names = sources.axis_labels(trace, tensor, array.ndim)
    labels = [*map(short_name, names)]

    def find(axis: Any) -> int:
        if isinstance(axis, str) and axis in names:
            return names.index(axis)
        if is_whole(axis) and -array.ndim <= axis < array.ndim:
            return operator.index(axis) % array.ndim
        raise WorkbenchError(
            f"The tensor is {shape_text(array.shape)} ({', '.join(labels)}), and has no axis {axis!r}."
        )

    if not isinstance(at, Mapping | None):
        raise WorkbenchError(f"at maps axes to positions, as in {{'N': 0}}. It is not {at!r}.")
    fixed = {find(axis): position for axis, position in (at or {}).items()}
    for axis, position in fixed.items():
        if not (is_whole(position) and -array.shape[axis] <= position < array.shape[axis]):
            raise WorkbenchError(f"{labels[axis]} has the size {array.shape[axis]}, and no position {position!r}.")
    free = [axis for axis in range(array.ndim) if axis not in fixed]
    shown = free[-2:] if axes is None else [find(axis) for axis in (axes if isinstance(axes, list | tuple) else [axes])]
    if len(shown) > 2 or len(set(shown).difference(fixed)) < len(shown):
        raise WorkbenchError(f"axes takes one or two different axes that are not in `at`, not {axes!r}.")
    rest = [axis for axis in free if axis not in shown]
    ordered = array.transpose([*fixed, *shown, *rest])[(*fixed.values(), ...)]
    values = _extreme(ordered, tuple(range(len(shown), ordered.ndim))) if array.size else np.zeros((0, 0))
    notes = [f"{labels[axis]} = {position}" for axis, position in fixed.items()]
    if reduced := [labels[axis] for axis in rest if array.shape[axis] > 1]:
        notes.append(f"largest magnitude along {listing(reduced)}")
    return Plane(np.atleast_2d(values), ["", "", *(labels[axis] for axis in shown)][-2:], ", ".join(notes))


def _extreme(array: Array, axes: tuple[int, ...]) -> Array:
    """The value of the largest magnitude, with its sign. A NaN wins."""
    return _larger(array.min(axes), array.max(axes))


def _larger(low: Array, high: Array) -> Array:
    return np.where(-low > high, low, high)


def _thinned(values: Array) -> Array:
    for axis, size in enumerate(values.shape):
        if size > _MOST_CELLS:
            starts = np.arange(_MOST_CELLS) * size // _MOST_CELLS
            values = _larger(np.minimum.reduceat(values, starts, axis), np.maximum.reduceat(values, starts, axis))
    return values


def draw_planes(ax: Axes | None, planes: Mapping[int | None, Plane], heading: str) -> Axes | Figure:
    """The panels share a colour scale if they can, so that they can be compared."""
    first = next(iter(planes.values()))
    peaks = [_peak(plane.values) for plane in planes.values()]
    is_shared, is_signed = canvas.are_comparable(peaks), any((plane.values < 0).any() for plane in planes.values())
    alone = (7.2, 2.2) if len(first.values) == 1 else (5.8, 4.8) if _is_picture(first) else (7.2, 4.8)
    axes, subtitles = canvas.panels(ax, len(planes), alone, (2.3 if is_shared else 3.2, 2.4)), []
    for panel, (step, plane), peak in zip(axes, planes.items(), peaks, strict=True):
        subtitles.append(_subtitle(step, plane.values, peak))
        colours = _colours((max(peaks) if is_shared else peak) or 1, is_signed)
        if not plane.values.size:
            canvas.nothing(panel, "The tensor is empty")
            continue
        _draw(panel, plane, colours)
        if len(axes) == 1 and max(plane.values.shape) <= _MOST_NUMBERS and plane.picture is None:
            _write_numbers(panel, plane.values, colours)
        if not is_shared:
            panel.figure.colorbar(colours, ax=panel, pad=0.02)
    if is_shared and any(plane.values.size for plane in planes.values()):
        axes[0].figure.colorbar(colours, ax=axes, aspect=30 if len(first.values) > 1 else 8, pad=0.02)
    return canvas.finish(axes, "\n".join(filter(None, [heading, first.note])), subtitles)


def _subtitle(step: int | None, values: Array, peak: float) -> str:
    sizes = np.abs(values[np.isfinite(values)], dtype=np.float64)
    counts = {"NaN or Inf (magenta)": values.size - sizes.size, "off the scale": np.count_nonzero(sizes > peak)}
    remarks = [f"{amount:,} {what}" for what, amount in counts.items() if amount]
    return "\n".join(filter(None, [sources.at_step(step), *remarks]))


def _is_picture(plane: Plane) -> bool:
    """Whether its cells should be squares."""
    rows, columns = plane.values.shape
    return (rows == columns > 1) or (plane.picture is not None and rows / 3 <= columns <= rows * 3)


def _draw(ax: Axes, plane: Plane, colours: ScalarMappable) -> None:
    rows, columns = plane.values.shape
    cells = np.ma.masked_invalid(_thinned(plane.values.astype(np.float64))).clip(*colours.get_clim())
    aspect: Any = "equal" if _is_picture(plane) else "auto"
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    ax.imshow(cells, colours.cmap, clim=colours.get_clim(), aspect=aspect, interpolation="nearest", extent=extent)
    for axis, label in zip((ax.yaxis, ax.xaxis), plane.labels, strict=True):
        ticks = MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        axis.set_major_locator(ticks if label else NullLocator())
        axis.set_label_text(legible(label), **as_text())
    down, across = np.nonzero(~np.isfinite(plane.values))
    if 0 < down.size <= _MOST_RINGS and max(rows, columns) > 32:  # One magenta cell among so many is easily missed.
        ax.plot(across, down, "o", ms=14, mfc="none", mec=canvas.NONFINITE, mew=2.5, scalex=False, scaley=False)
    if plane.picture is not None:
        _outline(ax, plane.picture)


def _outline(ax: Axes, picture: Array) -> None:
    """Noise has outlines everywhere, and they would hide the map."""
    if min(picture.shape) > 1 and (np.abs(picture) < canvas.MASKED).all():
        is_bright = picture > picture.mean()
        if 0 < np.diff(is_bright, axis=0).mean() + np.diff(is_bright, axis=1).mean() < 0.5:
            ax.contour(picture, [picture.mean()], colors="#374151", linewidths=0.8, alpha=0.7)


def _write_numbers(ax: Axes, values: Array, colours: ScalarMappable) -> None:
    size, digits = ("large", 3) if values.shape[1] <= 4 else ("small", 2)
    for (row, column), value in np.ndenumerate(values):
        is_dark = np.isfinite(value) and abs(float(value)) > 0.6 * colours.get_clim()[1]
        text = number(float(f"{value:.{digits}g}")).replace("e-0", "e-").replace("e+0", "e").replace("-", "−")
        ax.text(column, row, text, ha="center", va="center", fontsize=size, color="white" if is_dark else "black")


def _peak(values: Array) -> float:
    """The magnitude that the darkest colour stands for. A mask of −1e38 is off the scale, and does not set it."""
    sizes = np.abs(values[np.isfinite(values)])
    peak = float(sizes[sizes < canvas.MASKED].max(initial=0) or sizes.max(initial=0))
    return peak and float(canvas.within_reach(peak))


def _colours(peak: float, is_signed: bool) -> ScalarMappable:
    """White is 0, red is positive and blue negative."""
    colours = colormaps["RdBu_r" if is_signed else "Reds"].with_extremes(bad=canvas.NONFINITE)
    return ScalarMappable(Normalize(-peak if is_signed else 0, peak), colours)
