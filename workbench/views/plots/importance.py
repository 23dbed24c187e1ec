"""Saliency: which parts of an input the result depends on most."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from workbench.autodiff.operators import SEED
from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array, is_float
from workbench.graph.order import children, reachable
from workbench.runtime.history import History
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.text import count, names, quoted
from workbench.trace.trace import Trace
from workbench.views.labels import short_name
from workbench.views.plots import canvas, maps, sources


def saliency(source: Trace | History, input: Any = None, ax: Axes | None = None, *, sample: int = 0) -> Axes | Figure:
    """The magnitude of the gradient of one sample of an input. For a training there is a panel for each kept step.

    A picture gets a heat map, with its own outlines drawn in grey. Features and tokens get a bar each; a token's is
    the norm of the gradient of its embedding.

    input: its name; by default the graph's first input.
    sample: the position in the batch.
    """
    traces = sources.traces(source, maps.MOST_PANELS)
    graph = next(iter(traces.values())).graph
    if input is None and not graph.inputs:
        raise WorkbenchError("This graph has no input. Name the tensor whose saliency to plot.")
    name = graph.tensor(graph.inputs[0] if input is None else input)
    found = {step: _saliency(trace, name, sample) for step, trace in traces.items()}
    heading = f"Saliency of {quoted(short_name(name, 40))}"
    if all(plane.values.ndim == 2 for plane, _ in found.values()):
        axes = maps.draw_planes(ax, {step: plane for step, (plane, _) in found.items()}, heading)
        for panel, (_, picture) in zip(axes, found.values(), strict=True):
            _outline(panel, picture)
        return canvas.drawn(axes)
    axes = canvas.panels(ax, len(found), canvas.WIDE if len(found) == 1 else (3, 2.4))
    for panel, (step, (plane, _)) in zip(axes, found.items(), strict=True):
        canvas.title(panel, sources.at_step(step))
        _bars(panel, plane)
    for panel in axes[1:]:
        panel.sharey(axes[0])
        panel.autoscale(axis="y")
    canvas.head(axes, heading)
    return canvas.drawn(axes)


def _saliency(trace: Trace, name: str, sample: Any) -> tuple[maps.Plane, Array | None]:
    """One or two axes of it, and the picture itself if the input is one."""
    sources.require_backward(trace)
    x = sources.numbers(trace, name, gradient=False)
    if is_float(trace.value(name).dtype):
        sizes = np.abs(_gradient(trace, name))
    else:
        sizes = np.hypot.reduce(np.abs(_gradient(trace, _embedding(trace, name))), -1).reshape(x.shape)
    axes = trace.dims.axes(name)
    labels = [
        label or f"axis {axis}" for axis, label in enumerate(axes if axes and len(axes) == x.ndim else [None] * x.ndim)
    ]
    if not x.size:
        return maps.Plane(np.zeros((0, 0)), ["", ""]), None
    batch = labels.index("N") if "N" in labels and x.ndim > 1 else 0
    samples = x.shape[batch] if x.ndim > 1 else 1
    if not (hasattr(sample, "__index__") and -samples <= sample < samples):
        raise WorkbenchError(f"{quoted(name)} holds {count(samples, 'sample')}, so no sample {sample!r}.")
    if x.ndim > 1:
        x, sizes = x.take(sample, batch), sizes.take(sample, batch)
        del labels[batch]
    if x.ndim < 3:
        return maps.Plane(np.atleast_1d(sizes), [*map(short_name, labels)] or [""]), None
    channels_last = labels[-1] == "C" or ("C" not in labels and x.shape[-1] <= 4 < x.shape[0])
    shown = range(x.ndim - 2 - channels_last, x.ndim - channels_last)
    rest = tuple(axis for axis in range(x.ndim) if axis not in shown)
    with np.errstate(all="ignore"):
        return maps.Plane(sizes.max(rest), [short_name(labels[axis]) for axis in shown]), x.mean(rest)


def _gradient(trace: Trace, tensor: str) -> Array:
    """A training differentiates only its weights, so a step is run again for the gradient of its input."""
    backward = trace._plan.backward
    assert backward is not None
    if (tensor, 0) not in backward.gradients:
        seeds = {node.inputs[0]: node.attributes.get("value", 1) for node in backward.nodes if node.is_own(SEED)}
        fed = {name: trace.value(name) for name in trace._recording.sources if name not in trace.graph.constants}
        trace = run_job(Job.of(trace.graph, fed, seeds, tensor, None, trace._plan.limits))
    return sources.numbers(trace, tensor, gradient=True)


def _embedding(trace: Trace, tokens: str) -> str:
    """The nearest tensor that holds a row of a table for each of these integers."""
    graph, size = trace.graph, trace.value(tokens).size
    moved = reachable(
        graph.readers.get(tokens, ()),
        lambda node: children(graph, node) if node.op in ("Reshape", "Cast", "Identity") else (),
    )
    for node in moved:
        if node.op == "Gather" and trace.iterations(node.outputs[0]):
            rows = trace.value(node.outputs[0])
            if is_float(rows.dtype) and rows.ndim and rows.size == size * rows.shape[-1]:
                return node.outputs[0]
    raise WorkbenchError(
        f"{quoted(tokens)} holds integers that no embedding looks up, so it has no saliency. "
        f"The inputs are {names(graph.inputs, most=30)}."
    )


def _outline(ax: Axes, picture: Array | None) -> None:
    if picture is not None and min(picture.shape) > 1 and np.isfinite(picture).all() and np.ptp(picture) > 0:
        ax.contour(picture, [picture.mean()], colors=canvas.MUTED, linewidths=0.7, alpha=0.8)


def _bars(ax: Axes, plane: maps.Plane) -> None:
    sizes = plane.values.ravel()
    heights = np.where(np.isfinite(sizes), sizes, 0)
    if sizes.size <= 200:
        ax.bar(range(sizes.size), heights, color=canvas.BACKWARD)
    else:
        ax.vlines(range(sizes.size), 0, heights, color=canvas.BACKWARD)
    canvas.mark_nonfinite(ax, ~np.isfinite(sizes))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    ax.set_xlabel(plane.labels[0], **canvas.as_text())
    ax.set_ylabel("magnitude of the gradient")
    canvas.tidy(ax)
