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
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator

from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array
from workbench.runtime.history import History
from workbench.text import axes_text, listing, quoted, shape_text
from workbench.trace.trace import Trace
from workbench.views.labels import short_name
from workbench.views.plots import canvas, sources

MOST_PANELS = 8
_MOST_CELLS = 256  # Along one axis. A screen would drop some of any more, and perhaps the one NaN.
_MASKED = 1e30


class Plane(NamedTuple):
    values: Array  # Rows and columns.
    labels: Sequence[str]
    note: str = ""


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
    planes = {
        step: _plane(sources.numbers(trace, tensor, gradient), trace.dims.axes(tensor), axes, at)
        for step, trace in traces.items()
    }
    name = quoted(short_name(next(iter(traces.values())).graph.tensor(tensor), 40))
    return canvas.drawn(draw_planes(ax, planes, f"Gradient of {name}" if gradient else name))


def _plane(array: Array, names: Sequence[str | None] | None, axes: Any, at: Any) -> Plane:
    names = names if names and len(names) == array.ndim else [None] * array.ndim
    labels = [short_name(name) if name else f"axis {axis}" for axis, name in enumerate(names)]

    def find(axis: Any) -> int:
        if isinstance(axis, str) and axis in names:
            return names.index(axis)
        if hasattr(axis, "__index__") and -array.ndim <= axis < array.ndim:
            return operator.index(axis) % array.ndim
        raise WorkbenchError(f"The tensor is {shape_text(array.shape)}, {axes_text(names)}, and has no axis {axis!r}.")

    if not isinstance(at, Mapping | None):
        raise WorkbenchError(f"at maps axes to positions, as in {{'N': 0}}. It is not {at!r}.")
    fixed = {find(axis): position for axis, position in (at or {}).items()}
    for axis, position in fixed.items():
        if not (hasattr(position, "__index__") and -array.shape[axis] <= position < array.shape[axis]):
            raise WorkbenchError(f"{labels[axis]} has the size {array.shape[axis]}, and no position {position!r}.")
    free = [axis for axis in range(array.ndim) if axis not in fixed]
    shown = free[-2:] if axes is None else [find(axis) for axis in (axes if isinstance(axes, list | tuple) else [axes])]
    if len(shown) > 2 or len(set(shown).difference(fixed)) < len(shown):
        raise WorkbenchError(f"axes takes one or two different axes that are not in `at`, not {axes!r}.")
    rest = [axis for axis in free if axis not in shown]
    ordered = array.transpose([*fixed, *shown, *rest])[(*fixed.values(), ...)]
    values = extreme(ordered, tuple(range(len(shown), ordered.ndim))) if array.size else np.zeros((0, 0))
    notes = [f"{labels[axis]} = {position}" for axis, position in fixed.items()]
    if reduced := [labels[axis] for axis in rest if array.shape[axis] > 1]:
        notes.append(f"largest along {listing(reduced)}")
    return Plane(np.atleast_2d(values), ["", "", *(labels[axis] for axis in shown)][-2:], ", ".join(notes))


def extreme(array: Array, axes: tuple[int, ...]) -> Array:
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


def draw_planes(ax: Axes | None, planes: Mapping[int | None, Plane], heading: str) -> list[Axes]:
    """On one colour scale, so that the panels can be compared."""
    axes = canvas.panels(ax, len(planes), (2.6, 2.6))
    colours = _colours(np.concatenate([plane.values.ravel() for plane in planes.values()]))
    for panel, (step, (values, labels, _)) in zip(axes, planes.items(), strict=True):
        canvas.title(panel, sources.at_step(step))
        if not values.size:
            canvas.nothing(panel, "The tensor is empty")
            continue
        rows, columns = values.shape
        cells = np.ma.masked_invalid(_thinned(values)).clip(colours.norm.vmin, colours.norm.vmax)
        aspect: Any = "equal" if 0.5 <= rows / columns <= 2 else "auto"
        extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
        panel.imshow(cells, colours.cmap, colours.norm, aspect=aspect, interpolation="nearest", extent=extent)
        for axis, label in zip((panel.yaxis, panel.xaxis), labels, strict=True):
            axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1) if label else NullLocator())
            axis.set_label_text(label, **canvas.as_text())
        if spoiled := int(np.count_nonzero(~np.isfinite(values))):
            panel.legend(
                handles=[Patch(color=canvas.LIT, label=f"NaN or Inf in {spoiled:,}")],
                fontsize="small",
                loc="upper right",
            )
    if any(plane.values.size for plane in planes.values()):
        axes[0].figure.colorbar(colours, ax=axes, aspect=30, pad=0.02)
    canvas.head(axes, "\n".join(filter(None, [heading, next(iter(planes.values())).note])))
    return axes


def _colours(values: Array) -> ScalarMappable:
    """White is 0, red is positive and blue negative. A mask of −1e38 is off the scale, and does not set it."""
    ordinary = values[np.abs(values) < _MASKED]
    ordinary = ordinary if ordinary.any() else values[np.isfinite(values)]
    largest = min(float(np.abs(ordinary).max(initial=0)), 1e300) or 1.0
    is_signed = bool((values < 0).any())
    colours = colormaps["RdBu_r" if is_signed else "Reds"].with_extremes(bad=canvas.LIT)
    return ScalarMappable(Normalize(-largest if is_signed else 0, largest), colours)
