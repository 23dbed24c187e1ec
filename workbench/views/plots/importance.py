"""Saliency: which parts of an input the result depends on most."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from workbench.errors import WorkbenchError, is_whole
from workbench.graph.dtypes import Array, is_float
from workbench.graph.order import children, reachable
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.text import count, names, quoted
from workbench.trace.trace import Trace
from workbench.training.history import History
from workbench.views.labels import short_name
from workbench.views.plots import canvas, maps, sources
from workbench.views.plots.lettering import as_text, legible

_MOST_BARS = 200  # Past that they are lines, which draw faster.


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
    planes = {step: _saliency(trace, name, sample) for step, trace in traces.items()}
    heading = f"Saliency of {quoted(short_name(name, 40))}"
    if all(plane.values.ndim == 2 for plane in planes.values()):
        return maps.draw_planes(ax, planes, heading)
    axes = canvas.panels(ax, len(planes), canvas.WIDE, (3.2, 2.3))
    peaks = [_bars(panel, plane) for panel, plane in zip(axes, planes.values(), strict=True)]
    for panel, peak in zip(axes, peaks, strict=True):
        top = max(peaks) if canvas.are_comparable(peaks) else peak
        panel.set_ylim(0, 1.1 * canvas.within_reach(top or 1))
    return canvas.finish(axes, heading, map(sources.at_step, planes))


def _saliency(trace: Trace, name: str, sample: Any) -> maps.Plane:
    """One or two axes of it."""
    sources.require_backward(trace)
    x = sources.numbers(trace, name, gradient=False)
    if is_float(trace.value(name).dtype):
        sizes = np.abs(_gradient(trace, name))
    else:
        sizes = np.hypot.reduce(np.abs(_gradient(trace, _embedding(trace, name))), -1).reshape(x.shape)
    labels = sources.axis_labels(trace, name, x.ndim)
    if not x.size:
        return maps.Plane(np.zeros((0, 0)), ["", ""])
    batch = labels.index("N") if "N" in labels and x.ndim > 1 else 0
    samples = x.shape[batch] if x.ndim > 1 else 1
    if not (is_whole(sample) and -samples <= sample < samples):
        raise WorkbenchError(f"{quoted(name)} holds {count(samples, 'sample')}, so no sample {sample!r}.")
    if x.ndim > 1:
        x, sizes = x.take(sample, batch), sizes.take(sample, batch)
        del labels[batch]
    if x.ndim < 3:
        return maps.Plane(np.atleast_1d(sizes), [*map(short_name, labels)] or [""])
    channels_last = labels[-1] == "C" or ("C" not in labels and x.shape[-1] <= 4 < x.shape[0])
    shown = range(x.ndim - 2 - channels_last, x.ndim - channels_last)
    rest = tuple(axis for axis in range(x.ndim) if axis not in shown)
    with np.errstate(all="ignore"):
        return maps.Plane(sizes.max(rest), [short_name(labels[axis]) for axis in shown], picture=x.mean(rest))


def _gradient(trace: Trace, tensor: str) -> Array:
    """A training differentiates only its weights, so a step is run again for the gradient of its input."""
    backward = trace.plan.backward
    assert backward is not None
    if (tensor, 0) not in backward.gradients:
        seeds = backward.seed_values()
        fed = {name: trace.value(name) for name in trace.recording.sources if name not in trace.graph.constants}
        job = Job.of(trace.graph, fed, seeds, tensor, None, trace.plan.limits)
        again = run_job(replace(job, salt=trace.recording.salt))
        results = ((sources.numbers(again, name, False), sources.numbers(trace, name, False)) for name in seeds)
        if not all(np.allclose(now, then, atol=0, equal_nan=True) for now, then in results):
            raise WorkbenchError(
                f"{quoted(tensor)} has no gradient, and running again gives another result than this trace holds, as "
                "after set_value. Add it to wrt."
            )
        trace = again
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


def _bars(ax: Axes, plane: maps.Plane) -> float:
    """Returns the highest."""
    sizes = plane.values.ravel().astype(np.float64)
    heights = np.where(np.isfinite(sizes), sizes, 0).clip(max=canvas.FARTHEST)
    if sizes.size <= _MOST_BARS:
        ax.bar(range(sizes.size), heights, color=canvas.BACKWARD)
    else:
        ax.vlines(range(sizes.size), 0, heights, color=canvas.BACKWARD)
    ax.set_xlim(-0.6 - sizes.size / 100, sizes.size * 1.01 - 0.4)
    canvas.mark_nonfinite(ax, ~np.isfinite(sizes))
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.ticklabel_format(axis="y", scilimits=(-2, 4), useMathText=True)
    ax.set_xlabel(legible(plane.labels[0]), **as_text())
    ax.set_ylabel("|gradient|")
    canvas.tidy(ax)
    return float(heights.max(initial=0))
