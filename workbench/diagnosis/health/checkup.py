"""Gradient health: the `gradient` warnings that follow a backward pass, and the search for gradients that never arrive.

Each says where the trouble begins. A cause hides its consequences: behind a layer of dead units, no parameter is
reported for having no gradient.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from workbench.autodiff.operators import SEED, ZERO_FILL
from workbench.autodiff.request import may_be_float
from workbench.diagnosis.health.drift import drifts
from workbench.diagnosis.health.flow import Flow, is_pointwise_activation, warning
from workbench.findings import Finding
from workbench.graph.dtypes import Array, float_limits, is_float
from workbench.graph.learning import is_exported, learned_weights
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.order import children, needed_for, reachable
from workbench.ops.core import registry
from workbench.ops.core.control import runs_inside
from workbench.ops.core.definition import zero_gradient
from workbench.text import names, number, quoted
from workbench.trace.trace import Trace

_MOST_OF_A_KIND = 3
_ENOUGH_VALUES = 16
_ENOUGH_SAMPLES = 32
_NEARLY_ALL = 0.9
_MANY = 0.25
_NOWHERE = (None, "")


def gradient_health(trace: Trace) -> list[Finding]:
    backward = trace.plan.backward
    spoiled = any(finding.severity == "error" and finding.phase != "backward" for finding in trace.findings)
    if backward is None or spoiled:
        return []
    flow = Flow(trace, backward)
    with np.errstate(all="ignore"):
        if finding := _constant_sum(flow):
            return [finding]
        causes = [*drifts(flow), *islice(_dead_units(flow), _MOST_OF_A_KIND)]
        return [*causes, *islice(_starved_parameters(flow, is_explained=bool(causes)), _MOST_OF_A_KIND)]


class _Units(NamedTuple):
    """A unit is a channel, or else a place on the last axis."""

    heights: Array  # The largest input of each.
    samples: int  # The positions of one picture or text count as one: they rise and fall together.
    values: int


def _dead_units(flow: Flow) -> Iterator[Finding]:
    """A healthy Relu is off half of the time, and on one sample that is half of its units. So it takes more."""
    graph = flow.graph
    fed_by_a_layer = set(reachable(flow.layers.values(), partial(children, graph)))
    behind_the_dead: set[Node] = set()
    for node in graph.nodes:
        if registry.find(node).rectifies and node in fed_by_a_layer and node not in behind_the_dead:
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


def _constant_sum(flow: Flow) -> Finding | None:
    """`backward=True` differentiates the sum of the outputs, and that of a Softmax is the same whatever the weights."""
    seeds = [node for node in flow.backward.nodes if node.is_own(SEED)]
    last = flow.graph.writer.get(seeds[0].inputs[0]) if len(seeds) == 1 and not seeds[0].attributes else None
    if last is None or not registry.find(last).sums_to_one or not flow.layers:
        return None
    message = (
        f"No gradient passes {last.title}: it is seeded with ones, and its results always add up to 1. The gradients "
        "before it are 0, or rounding errors. Differentiate a loss, or seed one class: "
        f"backward={{{quoted(last.outputs[0])}: seed}}."
    )
    return warning(message, last, last.outputs[0])


def _starved_parameters(flow: Flow, is_explained: bool) -> Iterator[Finding]:
    """One finding for each cause. With `is_explained`, another finding has said why values or gradients are 0."""
    starved = {
        name: gradient
        for name in _parameters(flow)
        if (gradient := flow.backward.gradients.get((name, 0))) and _is_zero(flow.array(gradient))
    }
    if not starved:
        return
    causes, groups = _Causes(flow), dict[tuple[Node | None, str], list[str]]()
    for name, gradient in starved.items():
        is_cut_off = flow.writer[gradient].is_own(ZERO_FILL)
        cause = causes.cut(name) if is_cut_off else _NOWHERE if is_explained else causes.zeroed(name, gradient)
        if cause != _NOWHERE:
            groups.setdefault(cause, []).append(name)
    for (node, reason), group in groups.items():
        subject = f"parameters {names(group)} get" if len(group) > 1 else f"parameter {names(group)} gets"
        yield warning(f"The {subject} no gradient: {reason}", node, group[0])


def _parameters(flow: Flow) -> list[str]:
    """A file's float weights include masks, thresholds and scales, so only those that a layer reads count there."""
    graph, wanted = flow.graph, set(flow.backward.wrt)

    def is_learned(name: str) -> bool:
        readers = map(registry.find, graph.readers.get(name, ()))
        return any(reader.weighted or reader.family == "normalisation" for reader in readers)

    return [name for name in learned_weights(graph) if name in wanted and (not is_exported(graph) or is_learned(name))]


def _is_zero(array: Array | None) -> bool:
    return array is not None and array.size > 0 and not array.flat[0] and not array.any()


class _Causes:
    """Each answer is a node and a reason, or _NOWHERE if there is nothing to warn about."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self._graph = flow, flow.graph
        self._before_an_output = needed_for(flow.graph, flow.graph.output_tensors)
        self._cuts: dict[str, Node] = {}  # A tensor → the first node after it that has no slope.
        self._losses: dict[Node, Node | None] = {}
        before_a_seed, seen = needed_for(flow.graph, flow.backward.seeds), set[str]()
        for node in self._graph.nodes:
            if node in before_a_seed and self._blocks(node):
                self._cuts |= dict.fromkeys(reachable(_elements_read(node), self._made_from, seen), node)

    def cut(self, name: str) -> tuple[Node | None, str]:
        """For a parameter from which no differentiable path leads to a seed."""
        readers = self._graph.readers.get(name, ())
        if node := self._cuts.get(name):
            return node, f"every path to the seed has a step with no slope, here {node.title}. Use a smooth operator."
        if self._before_an_output.isdisjoint(readers) and name not in self._graph.output_tensors:
            where = f"no output depends on {readers[0].title}" if readers else "no node reads it"
            return next(iter(readers), None), f"{where}. Connect it, or leave it out."
        return _NOWHERE  # It serves an output that was not seeded.

    def zeroed(self, name: str, gradient: str) -> tuple[Node | None, str]:
        """For a parameter whose gradient was computed, and came to 0."""
        flow = self._flow
        loser = self._where_it_is_lost(flow.writer[gradient])
        if loser is None or runs_inside(node := flow.origin(loser)):  # A branch that was not taken is no fault.
            return _NOWHERE
        dy = flow.array(flow.arriving(loser) or "")
        if dy is not None and np.abs(dy).max() < float_limits(dy.dtype).tiny:
            return node, f"it underflows in {dy.dtype} at {node.title}. Scale the loss up, or use a wider dtype."
        is_activation = is_pointwise_activation(node)
        operands = [] if is_activation else [other for other in node.inputs if other not in ("", name)]
        if zeros := [other for other in operands if self._is_zero_throughout(other)]:
            return node, f"it is lost at {node.title}, whose operand {quoted(zeros[0])} is all zeros."
        if is_activation:
            return node, f"it is lost at {node.title}, which is flat at all of its inputs. Check their scale."
        return _NOWHERE  # Terms that cancel, as for a bias before a normalisation, or a choice as by Where.

    def _where_it_is_lost(self, node: Node | None) -> Node | None:
        """The nearest gradient node towards the seed at which something other than zeros arrives."""
        flow, passed = self._flow, []
        while node is not None and node not in self._losses and not flow.norm(flow.arriving(node)) > 0:
            passed.append(node)
            node = flow.before(node)
        found = self._losses.get(node, node if node.domain == GRADIENT_DOMAIN else None) if node else None
        self._losses |= dict.fromkeys(passed, found)
        return found

    def _is_zero_throughout(self, tensor: str) -> bool:
        arrays = (self._flow.array(tensor, at) for at in range(max(1, self._flow.trace.iterations(tensor))))
        return all(array is not None and is_float(array.dtype) and _is_zero(array) for array in arrays)

    def _blocks(self, node: Node) -> bool:
        shapes = self._flow.trace.plan.shapes
        gives_floats = any(may_be_float(shapes, name) for name in node.outputs if name)
        return bool(_elements_read(node)) and (registry.find(node).gradient is zero_gradient or not gives_floats)

    def _made_from(self, tensor: str) -> Sequence[str]:
        writer = self._graph.writer.get(tensor)
        return _elements_read(writer) if writer else ()


def _elements_read(node: Node) -> list[str]:
    return [name for at, name in enumerate(node.reads) if at not in registry.find(node).shape_only]
