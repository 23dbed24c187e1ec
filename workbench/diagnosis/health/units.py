"""Dead units: those of a Relu that are off for every sample, and so pass no gradient.

A healthy Relu is off half of the time, and on one sample that is half of its units. So being off is not enough.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from workbench.diagnosis.health.flow import Flow, warning
from workbench.findings import Finding
from workbench.graph.dtypes import Array
from workbench.graph.node import Node
from workbench.graph.order import children, reachable
from workbench.text import number

_ENOUGH_VALUES = 16
_ENOUGH_SAMPLES = 32
_NEARLY_ALL = 0.9
_MANY = 0.25


class _Units(NamedTuple):
    """A unit is a channel, or else a place on the last axis."""

    heights: Array  # The largest input of each.
    samples: int  # The positions of one picture or text count as one: they rise and fall together.
    values: int


def dead_units(flow: Flow) -> Iterator[Finding]:
    graph = flow.graph
    fed_by_a_layer = set(reachable(flow.layers.values(), partial(children, graph)))
    behind_the_dead: set[Node] = set()
    for node in graph.nodes:
        if node.op == "Relu" and node in fed_by_a_layer and node not in behind_the_dead:
            units = _units(flow, node)
            if _are_too_many_off(units):
                reachable([node], partial(children, graph), behind_the_dead)
                off = units.heights[units.heights <= 0]
                message = (
                    f"Dead units: {off.size:,} of the {units.heights.size:,} units of {node.title} are 0 for every "
                    f"sample, so no gradient passes through them. Their highest input is typically "
                    f"{number(float(np.median(off)))}. Check the bias and the scale of the layer before it, lower the "
                    "learning rate, or use LeakyRelu."
                )
                yield warning(message, node, node.outputs[0])


def _units(flow: Flow, node: Node) -> _Units:
    name = node.inputs[0]
    axes = flow.trace.dims.axes(name) or ()
    heights, samples, values = np.zeros(0), 0, 0
    for iteration in range(len(flow.trace.recording.written_at(name))):
        x = flow.array(name, iteration)
        if x is not None and x.size and x.ndim and (node.outputs[0], iteration) in flow.backward.gradients:
            kept = axes.index("C") if "C" in axes else 1 if x.ndim > 3 else x.ndim - 1
            highest = x.max(tuple(axis for axis in range(x.ndim) if axis != kept)).astype(np.float64)
            heights = np.maximum(heights, highest) if heights.shape == highest.shape else highest
            samples, values = len(x) if kept else 1, values + x.size
    return _Units(heights, samples, values)


def _are_too_many_off(units: _Units) -> bool:
    """All of them; nearly all, over many samples; or many, and far further below 0 than the others rise above it."""
    heights, living = units.heights, units.heights[~(units.heights <= 0)]
    if units.values < _ENOUGH_VALUES or not living.size:
        return units.values >= _ENOUGH_VALUES
    if living.size <= (1 - _NEARLY_ALL) * heights.size and units.samples >= _ENOUGH_SAMPLES:
        return True
    far = 3 if living.size >= _ENOUGH_VALUES else 10 if living.size >= 4 else np.inf  # A few may be low by chance.
    far_below = np.count_nonzero(heights < -far * np.sqrt(np.mean(living**2)))
    # A sparse layer, such as T5's, has many units far below too, and most of the rest just below.
    return bool(far_below >= _MANY * heights.size and 2 * living.size >= heights.size - far_below)
