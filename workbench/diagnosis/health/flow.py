"""What the checks of gradient health share: the backward pass, read as a flow from the seeds to the inputs.

Each run of a body has a backward pass of its own. The flow goes through those as if they were written out in place of
the node that holds them, so a Loop looks like a deep network, and a function like its layers.
"""

import math
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple, TypeAlias

import numpy as np

from workbench.autodiff.emitting import BackwardPass
from workbench.autodiff.operators import SEED, ZERO_FILL
from workbench.findings import Finding
from workbench.graph.dtypes import Array
from workbench.graph.graph import Graph
from workbench.graph.learning import learned_weights
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.values import as_operand
from workbench.graph.wiring import Wiring, place_inside, wirings
from workbench.ops.core import registry
from workbench.trace.norms import norm
from workbench.trace.recording import Recording

Gradient: TypeAlias = tuple[Recording, str]
"""A tensor of the backward pass of one run."""


class Stop(NamedTuple):
    """A node of the backward pass of one run."""

    run: Recording
    node: Node

    @property
    def origin(self) -> Node:
        return self.run.plan.graph.by_name[str(self.node.origin)]


class Around(NamedTuple):
    """What a run of a body lies in. later: the run that took over its states, if that has a backward pass."""

    holder: Stop
    wiring: Wiring
    later: Recording | None


class Flow:
    """A norm is computed when it is first needed.

    layers: the gradient of each matrix product or convolution with weights, in the order of the flow.
    inside: the gradient of a node with a body → the runs that it went through, the last first.
    """

    def __init__(self, run: Recording) -> None:
        self.run = run
        self.layers: list[Stop] = []
        self.inside: dict[Stop, list[Recording]] = {}
        self.around: dict[Recording, Around] = {}
        self._norms: dict[Gradient, float] = {}
        self._writers: dict[Gradient, Stop] = {}
        self._enter(run, run.plan.graph.weights.keys(), set(learned_weights(run.plan.graph)), repeats=False)

    def _enter(self, run: Recording, weights: Set[str], learned: Set[str], repeats: bool) -> None:
        """In a loop with no other layer, a product with a parameter is one: it too is applied again and again."""
        graph, found = run.plan.graph, len(self.layers)
        steps = {firing.node: step for step in run.inside if (firing := run.firings[step])}
        stops = [Stop(run, node) for node in backward_of(run).nodes if node.domain == GRADIENT_DOMAIN]
        for stop in stops:
            if stop.node in steps:
                self._enter_runs(stop, run.inside[steps[stop.node]], weights, learned)
            elif registry.find(node := stop.origin).weighted and _stored(graph, node.inputs, weights):
                self.layers.append(stop)
        if repeats and len(self.layers) == found:
            self.layers += [s for s in stops if s.origin.op == "Mul" and _stored(graph, s.origin.inputs, learned)]

    def _enter_runs(self, holder: Stop, runs: Sequence[Recording], weights: Set[str], learned: Set[str]) -> None:
        node, graph, body = holder.origin, holder.run.plan.graph, runs[0].plan.graph
        wiring = next(wiring for wiring in wirings(node) if wiring.body is body)
        given = {name: node.reads[at] for name, at in wiring.operands.items() if name not in wiring.states}
        weights, learned = ({n for n in given if _stored(graph, [given[n]], outer)} for outer in (weights, learned))
        weights |= body.weights.keys()
        self.inside[holder], later = [run for run in reversed(runs) if run.plan.backward], None
        for run in self.inside[holder]:
            self.around[run], later = Around(holder, wiring, later), run
            self._enter(run, weights, learned, repeats=bool(wiring.states))

    def norm(self, gradient: Gradient | None) -> float:
        """NaN if it was never computed."""
        if gradient is not None and gradient not in self._norms:
            content = array(*gradient)
            self._norms[gradient] = math.nan if content is None else norm(content)
        return math.nan if gradient is None else self._norms[gradient]

    def arriving(self, stop: Stop) -> Gradient | None:
        """The largest of the gradients that a backward node reads. What seeds a body arrives from outside it."""
        run, node = stop
        if run.scope and node.is_own(SEED):
            return run, node.outputs[0]
        read = [(run, name) for name in node.inputs if name in backward_of(run).primals]
        return max(read, key=self.norm) if len(read) > 1 else next(iter(read), None)

    def before(self, stop: Stop) -> Stop | None:
        """The backward node that gives this one most of its gradient."""
        gradient = self._seeding(stop) if stop.run.scope and stop.node.is_own(SEED) else self.arriving(stop)
        return gradient and self.writer(gradient)

    def writer(self, gradient: Gradient) -> Stop:
        """For a gradient that comes out of a body, the node in there that gives the most."""
        run, name = gradient
        stop = Stop(run, run.plan.full_graph.writer[name])
        if gradient not in self._writers and self.inside.get(stop):
            parts = sorted(self._parts(stop, name), key=lambda part: self.writer(part).node.is_own(ZERO_FILL))
            self._writers[gradient] = self.writer(max(parts, key=self.norm)) if parts else stop
        return self._writers.get(gradient, stop)

    def _parts(self, holder: Stop, gradient: str) -> Iterator[Gradient]:
        runs, node = self.inside[holder], holder.node
        wiring, wanted = self.around[runs[0]].wiring, node.attributes["rule"].wanted
        position = np.flatnonzero(wanted)[node.outputs.index(gradient)]
        for name in (name for name, at in wiring.operands.items() if at == position):
            yield from gradients(runs[-1:] if name in wiring.states else runs, name)

    def _seeding(self, seed: Stop) -> Gradient | None:
        """A result of a body gets its gradient from the next iteration, or from a result of the node around it."""
        (holder, wiring, later), tensor = self.around[seed.run], seed.node.inputs[0]
        states = [state for state, result in zip(wiring.states, wiring.results, strict=False) if result == tensor]
        carried = max((g for name in states if later for g in gradients([later], name)), key=self.norm, default=None)
        dys = list(zip(wiring.outputs, holder.node.inputs[: len(holder.origin.outputs)], strict=False))
        dys = dys[len(wiring.results) :] if later else dys
        outer = max(((holder.run, dy) for name, dy in dys if dy and name == tensor), key=self.norm, default=None)
        return carried if outer is None or self.norm(carried) >= self.norm(self.arriving(seed)) / 2 else outer

    def holders(self, run: Recording) -> Iterator[tuple[Node, Recording]]:
        """The nodes around a run, from the inside out, each with the run of its body."""
        while run in self.around:
            holder = self.around[run].holder
            yield holder.origin, run
            run = holder.run

    def title(self, run: Recording, node: Node, *, in_every_run: bool = False) -> str:
        """How a message names a node at any depth."""
        places = (
            place_inside(holder, inner.plan.graph, None if in_every_run else inner.scope and inner.scope.iteration)
            for holder, inner in self.holders(run)
        )
        return " in ".join([node.title, *places])

    def outermost(self, run: Recording, node: Node) -> Node:
        return [node, *(holder for holder, _ in self.holders(run))][-1]

    def warning(
        self, message: str, run: Recording, node: Node | None, tensor: str | None = None, path: tuple[str, ...] = ()
    ) -> Finding:
        """The message names the inner node. The fields are names in the outermost graph."""
        made_at, name = (node.made_at, self.outermost(run, node).name) if node else ("", None)
        around = [(holder.name, inner.scope.iteration if inner.scope else 0) for holder, inner in self.holders(run)]
        inside = (*reversed(around), (node.name, 0)) if node and around else ()
        return Finding("gradient", "warning", message + made_at, name, tensor, "backward", path, inside=inside)


def backward_of(run: Recording) -> BackwardPass:
    return run.plan.backward or BackwardPass()


def array(run: Recording, tensor: str, iteration: int = 0) -> Array | None:
    """None for a sequence, and for what was never computed."""
    value = as_operand(run.values.get((tensor, iteration)))
    return value if isinstance(value, np.ndarray) else None


def gradients(runs: Sequence[Recording], tensor: str) -> list[Gradient]:
    return [(run, name) for run in runs if (name := backward_of(run).gradients.get((tensor, 0)))]


def _stored(graph: Graph, tensors: Sequence[str], weights: Set[str]) -> bool:
    """Whether one of the tensors is a weight, which may be transposed, cast or scaled on its way to a layer."""
    writers = ((name, graph.writer.get(name)) for name in tensors)
    return any((writer.inputs[0] if writer and writer.inputs else name) in weights for name, writer in writers)


def is_pointwise_activation(node: Node) -> bool:
    """A Softmax may rightly pass nothing on, as over a sequence of one token."""
    operator = registry.find(node)
    return operator.family == "activation" and operator.elementwise and not operator.random
