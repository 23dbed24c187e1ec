"""Curves: the gradient's norm from layer to layer, and the loss from step to step."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.ticker import MaxNLocator

from workbench.errors import WorkbenchError
from workbench.trace.norms import computed_gradient, norm
from workbench.trace.trace import Trace
from workbench.training.history import History
from workbench.views.plots import canvas, sources

_MOST_STEPS = 12
_MOST_MARKERS = 60
_OF_WEIGHTS, _OF_OUTPUTS = "weights", "output"
_STEP_COLOURS = ListedColormap(colormaps["Oranges"](np.linspace(0.25, 1, 256)))


def gradient_flow(source: Trace | History, ax: Axes | None = None) -> Axes:
    """The norm of the gradient at each layer, on a log scale. A line that falls to the left is a vanishing gradient.

    For a trace it shows the gradients of each layer's weights and of its output, in a loop for each iteration. For
    a training it shows those of the weights, with a line for each of up to 12 steps.
    """
    if isinstance(source, History):
        names, curves = _over_steps(source)
    else:
        (trace,) = sources.traces(source, 1).values()
        names, curves = _by_layer(trace)
    ax = canvas.one_axes(ax)
    canvas.title(ax, "Gradient flow")
    if not names:
        canvas.nothing(ax, "No gradient was computed")
        return ax
    marker = "o" if len(names) <= _MOST_MARKERS else "."
    if isinstance(source, History):
        colours = ScalarMappable(Normalize(0, max(1, *curves)), _STEP_COLOURS)
        for step, norms in curves.items():
            _log_curve(ax, norms, color=colours.to_rgba(step), marker=marker, markersize=4, linewidth=1.5)
        ax.figure.colorbar(colours, ax=ax, label="step", ticks=MaxNLocator(5, integer=True), aspect=30, pad=0.02)
    else:
        for label, norms in curves.items():
            colour = canvas.MUTED if label == _OF_OUTPUTS and len(curves) > 1 else canvas.BACKWARD
            _log_curve(ax, norms, label=label, color=colour, marker=marker, markersize=5, linewidth=2)
    _finish_log_axis(ax, list(curves.values()))
    canvas.name_the_columns(ax, names)
    ax.set(xlabel=canvas.ACROSS_THE_LAYERS, ylabel="L2 norm of the gradient")
    return ax


def _by_layer(trace: Trace) -> tuple[list[str], dict[Any, Any]]:
    sources.require_backward(trace)

    def joint_norm(tensors: Sequence[str], iteration: int = 0) -> float | None:
        gradients = (computed_gradient(trace, name, iteration) for name in tensors)
        norms = [norm(gradient) for gradient in gradients if gradient is not None and gradient.size]
        return math.hypot(*norms) if norms else None

    # In a loop the weights have one gradient for all iterations, which stands at the first.
    rows = {
        label: row
        for label, output, at, weights in sources.fired_layers(trace)
        if (row := (None if at else joint_norm(weights), joint_norm([output], at))) != (None, None)
    }
    curves = zip((_OF_WEIGHTS, _OF_OUTPUTS), zip(*rows.values(), strict=True), strict=False)
    return list(rows), {label: _with_gaps(norms) for label, norms in curves if set(norms) != {None}}


def _with_gaps(norms: Sequence[float | None]) -> Any:
    return np.ma.masked_array([size or 0.0 for size in norms], [size is None for size in norms])


def _over_steps(history: History) -> tuple[list[str], dict[Any, Any]]:
    norms = history.gradient_norms
    layers = sources.layers(history._untrained, norms)
    table = np.array([np.hypot.reduce([norms[name] for name in names]) for names in layers.values()])
    steps = sources.evenly(len(history.losses), _MOST_STEPS) if layers else []
    return [node.name for node in layers], {step: np.ma.masked_array(table[:, step]) for step in steps}


def _log_curve(ax: Axes, values: Any, **style: Any) -> None:
    ax.plot(np.ma.masked_where(~(np.isfinite(values.data) & (values.data > 0)), canvas.within_reach(values)), **style)


def _finish_log_axis(ax: Axes, curves: Sequence[Any]) -> None:
    """A log scale has no place for 0, NaN or Inf, so they are marked on its edges."""
    table = np.ma.stack(curves)
    drawable = table.data[np.isfinite(table.data) & (table.filled(0) > 0)]
    canvas.log_axis(ax, *(np.log10([drawable.min(), drawable.max()]) if drawable.size else (0, 0)))
    canvas.mark_low(ax, (table.filled(1) == 0).any(0), "exactly 0")
    canvas.mark_nonfinite(ax, ~np.isfinite(table.filled(0)).all(0))
    canvas.tidy(ax)


def loss(history: History, ax: Axes | None = None) -> Axes:
    """The loss at each step of a training. The scale is logarithmic if it spans more than two powers of ten."""
    if not isinstance(history, History):
        raise WorkbenchError(f"plot.loss takes the result of wb.train, not {type(history).__name__}.")
    ax, losses = canvas.one_axes(ax), history.losses
    finite = losses[np.isfinite(losses)]
    if finite.size and finite.min() > 0 and finite.max() / 100 > finite.min():
        canvas.log_axis(ax, *np.log10([finite.min(), finite.max()]))
    marker = "o" if losses.size <= _MOST_MARKERS else ""
    drawable = np.ma.masked_invalid(losses).clip(-canvas.FARTHEST, canvas.FARTHEST)
    ax.plot(drawable, color=canvas.FORWARD, marker=marker, markersize=4, linewidth=2)
    canvas.mark_nonfinite(ax, ~np.isfinite(losses))
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    ax.set(xlabel="step", ylabel="loss")
    canvas.title(ax, "Loss")
    canvas.tidy(ax)
    return ax
