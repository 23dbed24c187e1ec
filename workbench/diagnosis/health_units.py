"""Dead units: those of a Relu that are off for every sample, and so pass no gradient.

A healthy Relu is off half of the time, and on one sample that is half of its units. So being off is not enough.
"""

from collections.abc import Iterator

import numpy as np

from workbench.diagnosis.health_flow import Flow, warning
from workbench.findings import Finding
from workbench.graph.dtypes import Array
from workbench.graph.node import Node
from workbench.graph.order import children, reachable
from workbench.text import number

_ENOUGH_SAMPLES = 32
_NEARLY_ALL = 0.9
_MANY = 0.25
_FAR_BELOW = 3.0  # Times the height that a living unit usually reaches.
_ENOUGH_UNITS = 4


def dead_units(flow: Flow) -> Iterator[Finding]:
    graph = flow.graph
    layers = set(flow.layers.values())
    fed_by_a_layer = set(reachable(layers, lambda node: children(graph, node))) if layers else set()
    behind_the_dead: set[Node] = set()
    for node in graph.nodes:
        if node.op == "Relu" and node in fed_by_a_layer and node not in behind_the_dead:
            heights, samples = _heights(flow, node)
            if dead := _count_dead(heights, samples):
                reachable([node], lambda node: children(graph, node), behind_the_dead)
                message = (
                    f"Dead units: {dead:,} of the {heights.size:,} units of {node.title} are 0 for every sample, so no "
                    f"gradient passes through them. Their input is at most {number(np.sort(heights)[dead - 1])}. Check the "
                    "bias and the scale of the layer before it, lower the learning rate, or use LeakyRelu."
                )
                yield warning(message, node, node.outputs[0])


def _heights(flow: Flow, node: Node) -> tuple[Array, int]:
    """The largest input of each unit, and how many inputs each had. A unit is a channel, or a place on the last axis."""
    name, recording = node.inputs[0], flow.trace._recording
    heights, samples = np.zeros(0), 0
    for iteration in range(len(recording.written_at(name))):
        x = flow.array(name, iteration)
        if x is not None and x.size and x.ndim and (node.outputs[0], iteration) in flow.backward.gradients:
            axes = flow.trace.dims.axes(name) or ()
            units = axes.index("C") if "C" in axes else 1 if x.ndim > 3 else x.ndim - 1
            highest = x.max(tuple(axis for axis in range(x.ndim) if axis != units)).astype(np.float64)
            heights = np.maximum(heights, highest) if heights.shape == highest.shape else highest
            samples += x.size // highest.size
    return heights, samples


def _count_dead(heights: Array, samples: int) -> int:
    """0 unless there are too many to be chance."""
    units, off = heights.size, int((heights <= 0).sum())
    if units * samples < _ENOUGH_UNITS**2 or not off:
        return 0
    if off == units or (off >= _NEARLY_ALL * units and samples >= _ENOUGH_SAMPLES):
        return off
    living = heights[heights > 0]
    far_below = int((heights < -_FAR_BELOW * np.sqrt(np.mean(living**2))).sum()) if living.size >= _ENOUGH_UNITS else 0
    return off if far_below >= _MANY * units and samples > 1 else 0
