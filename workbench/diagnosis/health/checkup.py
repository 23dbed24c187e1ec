"""Gradient health: the `gradient` warnings that follow a backward pass, and the search for gradients that never arrive.

Each says where the trouble begins. A cause hides its consequences: behind a layer of dead units, no parameter is
reported for having no gradient.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import cache, partial
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from workbench.autodiff.operators import SEED, ZERO_FILL
from workbench.autodiff.request import may_be_float
from workbench.diagnosis.health.drift import drifts
from workbench.diagnosis.health.flow import Flow, Stop, array, backward_of, gradients, is_pointwise_activation
from workbench.findings import Finding
from workbench.graph.dtypes import Array, float_limits, is_float
from workbench.graph.graph import Graph
from workbench.graph.learning import is_exported, learned_weights, weights_inside
from workbench.graph.nesting import bodies_of
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.order import children, needed_for, reachable
from workbench.ops.core import registry
from workbench.ops.core.definition import zero_gradient
from workbench.ops.core.registry import runs_inside
from workbench.text import names, number, quoted
from workbench.trace.plan import Plan
from workbench.trace.recording import Recording
from workbench.trace.trace import Trace

_MOST_OF_A_KIND = 3
_ENOUGH_VALUES = 16
_ENOUGH_SAMPLES = 32
_NEARLY_ALL = 0.9
_MANY = 0.25
_Cause: TypeAlias = tuple[Recording, Node | None, str]
"""Why a gradient is 0: a node with the run that it is in, and the reason."""


def gradient_health(trace: Trace) -> list[Finding]:
    spoiled = any(finding.severity == "error" and finding.phase != "backward" for finding in trace.findings)
    if trace.plan.backward is None or spoiled:
        return []
    flow = Flow(trace.recording)
    with np.errstate(all="ignore"):
        if finding := _constant_sum(flow):
            return [finding]
        dead = _dead_units(flow, _layers_and_their_holders(flow), [flow.run], ())
        causes = [*drifts(flow), *islice(dead, _MOST_OF_A_KIND)]
        return [*causes, *islice(_starved_parameters(flow, is_explained=bool(causes)), _MOST_OF_A_KIND)]


class _Units(NamedTuple):
    """A unit is a channel, or else a place on the last axis."""

    heights: Array  # The largest input of each.
    samples: int  # The positions of one picture or text count as one: they rise and fall together.
    values: int


def _layers_and_their_holders(flow: Flow) -> set[tuple[Recording, Node]]:
    stops = reachable(flow.layers, lambda stop: [flow.around[stop.run].holder] if stop.run.scope else [])
    return {(stop.run, stop.origin) for stop in stops}


def _dead_units(
    flow: Flow, layers: Set[tuple[Recording, Node]], runs: Sequence[Recording], fed: Iterable[str]
) -> Iterator[Finding]:
    """In all runs of one graph together. `fed` are those of its inputs that come from a layer.

    A healthy Relu is off half of the time, and on one sample that is half of its units. So it takes more.
    """
    graph = runs[0].plan.graph
    starts = [node for node in graph.nodes if any((run, node) in layers for run in runs)]
    fed = {*fed, *(flow.around[runs[0]].wiring.states if starts and runs[0].scope else ())}
    starts += [reader for name in fed for reader in graph.readers.get(name, ())]
    fed_by_a_layer, behind_the_dead = set(reachable(starts, partial(children, graph))), set[Node]()
    fed.update(name for node in fed_by_a_layer for name in node.outputs)
    bodies = _bodies(flow, runs)
    for node in graph.nodes:
        if node in fed_by_a_layer and node not in behind_the_dead:
            findings = list(_dead_units_of(flow, runs, node)) if registry.find(node).rectifies else []
            for inner in bodies.get(node, {}).values():
                operands = flow.around[inner[0]].wiring.operands.items()
                findings += _dead_units(flow, layers, inner, [name for name, at in operands if node.reads[at] in fed])
            if findings:
                reachable([node], partial(children, graph), behind_the_dead)
            yield from findings


def _bodies(flow: Flow, runs: Sequence[Recording]) -> dict[Node, dict[Graph, list[Recording]]]:
    """The runs directly inside these, by their node and their body."""
    found: dict[Node, dict[Graph, list[Recording]]] = {}
    for run in (run for run in runs if run.inside):
        for holder in (Stop(run, node) for node in backward_of(run).nodes):
            for inner in flow.inside.get(holder, ()):
                found.setdefault(holder.origin, {}).setdefault(inner.plan.graph, []).append(inner)
    return found


def _dead_units_of(flow: Flow, runs: Sequence[Recording], node: Node) -> Iterator[Finding]:
    if _are_too_many_off(units := _units(runs, node)):
        off, run = units.heights[units.heights <= 0], runs[0]
        message = (
            f"Dead units: {off.size:,} of the {units.heights.size:,} units of "
            f"{flow.title(run, node, in_every_run=True)} are 0 for every sample, so no gradient passes through them. "
            f"Their highest input is typically {number(float(np.median(off)))}. Check the bias and the scale of the "
            "layer before it, lower the learning rate, or use LeakyRelu."
        )
        yield flow.warning(message, run, node, flow.outermost(run, node).outputs[0])


def _units(runs: Sequence[Recording], node: Node) -> _Units:
    name = node.inputs[0]
    axes = runs[0].plan.dims.axes(name) or ()
    heights, samples, values = np.zeros(0), 0, 0
    for run, iteration in ((each, at) for each in runs for at in range(len(each.written_at(name)))):
        x = array(run, name, iteration)
        if x is not None and x.size and x.ndim and (node.outputs[0], iteration) in backward_of(run).gradients:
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
    seeds = [node for node in backward_of(flow.run).nodes if node.is_own(SEED)]
    if len(seeds) != 1 or seeds[0].attributes or not flow.layers:
        return None
    run, tensor = flow.run, seeds[0].inputs[0]
    while (last := run.plan.graph.writer.get(tensor)) and (body := _bodies(flow, [run]).get(last)):
        run = next(iter(body.values()))[0]
        tensor = flow.around[run].wiring.outputs[last.outputs.index(tensor)]
    if last is None or not registry.find(last).sums_to_one:
        return None
    message = (
        f"No gradient passes {flow.title(run, last)}: it is seeded with ones, and its results always add up to 1. The "
        "gradients before it are 0, or rounding errors. Differentiate a loss, or seed one class: "
        f"backward={{{quoted(seeds[0].inputs[0])}: seed}}."
    )
    return flow.warning(message, run, last, seeds[0].inputs[0])


def _starved_parameters(flow: Flow, is_explained: bool) -> Iterator[Finding]:
    """One finding for each cause. With `is_explained`, another finding has said why values or gradients are 0."""
    run, causes, groups = flow.run, _Causes(flow), dict[_Cause, list[str]]()
    for name in _parameters(run):
        if (gradient := backward_of(run).gradients.get((name, 0))) and _is_zero(array(run, gradient)):
            writer = flow.writer((run, gradient))
            if writer.node.is_own(ZERO_FILL):
                cause = causes.cut(writer)
            else:
                cause = None if is_explained else causes.zeroed(name, writer)
            if cause:
                groups.setdefault(cause, []).append(name)
    for (inner, node, reason), group in groups.items():
        subject = f"parameters {names(group)} get" if len(group) > 1 else f"parameter {names(group)} gets"
        yield flow.warning(f"The {subject} no gradient: {reason}", inner, node, group[0])


def _parameters(run: Recording) -> list[str]:
    """A file's float weights include masks, thresholds and scales, so only those that a layer reads count there."""
    graph, wanted = run.plan.graph, set(backward_of(run).wrt)
    weights = [name for name in learned_weights(graph) if name in wanted]
    layered = set(_read_by_layers(graph, {name: name for name in weights}) if is_exported(graph) else weights)
    return [name for name in weights if name in layered]


def _read_by_layers(graph: Graph, weights: Mapping[str, str]) -> Iterator[str]:
    for node in dict.fromkeys(reader for name in weights for reader in graph.readers.get(name, ())):
        if (operator := registry.find(node)).weighted or operator.family == "normalisation":
            yield from (weights[name] for name in node.inputs if name in weights)
        for body in bodies_of(node):
            yield from _read_by_layers(body, weights_inside(node, weights))


def _is_zero(x: Array | None) -> bool:
    return x is not None and x.size > 0 and not x.flat[0] and not x.any()


class _Causes:
    """Each answer is None if there is nothing to warn about."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._cuts = cache(_cuts)
        self._before_an_output = cache(lambda graph: needed_for(graph, graph.output_tensors))
        self._losses: dict[Stop, Stop | None] = {}

    def cut(self, zeros: Stop) -> _Cause | None:
        """For the zero fill of a tensor from which no differentiable path leads to a seed."""
        run, name, title = zeros.run, zeros.node.inputs[0], partial(self._flow.title, zeros.run, in_every_run=True)
        graph = run.plan.graph
        if node := self._cuts(run.plan).get(name):
            reason = f"every path to the seed has a step with no slope, here {title(node)}. Use a smooth operator."
            return run, node, reason
        readers = graph.readers.get(name, ())
        if name in graph.output_tensors or not self._before_an_output(graph).isdisjoint(readers):
            return None  # It serves an output that was not seeded.
        if readers:
            return run, readers[0], f"no output depends on {title(readers[0])}. Connect it, or leave it out."
        if run.scope:
            outer, holder = (stop := self._flow.around[run].holder).run, stop.origin
            return outer, holder, f"no node in {self._flow.title(outer, holder)} reads {quoted(name)}. Connect it."
        return run, None, "no node reads it. Connect it, or leave it out."

    def zeroed(self, name: str, writer: Stop) -> _Cause | None:
        """For a parameter whose gradient was computed, and came to 0."""
        flow, loser = self._flow, self._where_it_is_lost(writer)
        if loser and loser.node.is_own(ZERO_FILL):
            return self.cut(loser)
        if loser is None or runs_inside(node := loser.origin):  # A branch that was not taken is no fault.
            return None
        run, arriving, title = loser.run, flow.arriving(loser), flow.title(loser.run, node)
        dy = arriving and array(*arriving)
        if dy is not None and np.abs(dy).max() < float_limits(dy.dtype).tiny:
            return run, node, f"it underflows in {dy.dtype} at {title}. Scale the loss up, or use a wider dtype."
        if is_pointwise_activation(node):
            return run, node, f"it is lost at {title}, which is flat at all of its inputs. Check their scale."
        if zeros := [other for other in node.inputs if other not in ("", name) and _is_zero_throughout(run, other)]:
            return run, node, f"it is lost at {title}, whose operand {quoted(zeros[0])} is all zeros."
        return None  # Terms that cancel, as for a bias before a normalisation, or a choice as by Where.

    def _where_it_is_lost(self, start: Stop) -> Stop | None:
        """The nearest gradient node towards the seed at which more than zeros arrives, or a cut in a body."""
        flow, passed = self._flow, []
        stop: Stop | None = start
        while stop and stop not in self._losses and not (_is_a_cut(stop) or flow.norm(flow.arriving(stop)) > 0):
            passed.append(stop)
            stop = flow.before(stop)
        found = stop and self._losses.get(
            stop, stop if stop.node.domain == GRADIENT_DOMAIN or _is_a_cut(stop) else None
        )
        self._losses |= dict.fromkeys(passed, found)
        return found


def _is_a_cut(stop: Stop) -> bool:
    """Whether it is all the gradient that an input of a body gets."""
    run, node = stop
    return bool(run.scope) and node.is_own(ZERO_FILL) and (run, node.outputs[0]) in gradients([run], node.inputs[0])


def _cuts(plan: Plan) -> dict[str, Node]:
    """A tensor → the first node after it that has no slope."""
    graph, cuts, seen = plan.graph, dict[str, Node](), set[str]()

    def made_from(tensor: str) -> Sequence[str]:
        return _elements_read(graph.writer[tensor]) if tensor in graph.writer else ()

    before_a_seed = needed_for(graph, plan.backward.seeds if plan.backward else ())
    for node in (node for node in graph.nodes if node in before_a_seed):
        gives_floats = any(may_be_float(plan.shapes, name) for name in node.outputs if name)
        if registry.find(node).gradient is zero_gradient or not gives_floats:
            cuts |= dict.fromkeys(reachable(_elements_read(node), made_from, seen), node)
    return cuts


def _is_zero_throughout(run: Recording, tensor: str) -> bool:
    arrays = (array(run, tensor, at) for at in range(max(1, len(run.written_at(tensor)))))
    return all(each is not None and is_float(each.dtype) and _is_zero(each) for each in arrays)


def _elements_read(node: Node) -> list[str]:
    return [name for at, name in enumerate(node.reads) if at not in registry.find(node).shape_only]
