"""Parameters that get no gradient, and the node at which it is lost."""

from collections.abc import Iterator, Sequence

import numpy as np

from workbench.autodiff.operators import SEED, ZERO_FILL
from workbench.autodiff.request import may_be_float
from workbench.diagnosis.health.flow import Flow, is_pointwise_activation, warning
from workbench.findings import Finding
from workbench.graph.dtypes import Array, float_limits, is_float
from workbench.graph.learning import is_exported, learned_weights
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.order import needed_for, reachable
from workbench.ops.core import registry
from workbench.ops.core.control import runs_inside
from workbench.ops.core.definition import zero_gradient
from workbench.text import names, quoted

_NOWHERE = (None, "")


def constant_sum(flow: Flow) -> Finding | None:
    """`backward=True` differentiates the sum of the outputs, and that of a Softmax is the same whatever the weights."""
    seeds = [node for node in flow.backward.nodes if node.is_own(SEED)]
    last = flow.graph.writer.get(seeds[0].inputs[0]) if len(seeds) == 1 and not seeds[0].attributes else None
    if last is None or last.op != "Softmax" or not flow.layers:
        return None
    message = (
        f"No gradient passes {last.title}: it is seeded with ones, and its results always add up to 1. The gradients "
        "before it are 0, or rounding errors. Differentiate a loss, or seed one class: "
        f"backward={{{quoted(last.outputs[0])}: seed}}."
    )
    return warning(message, last, last.outputs[0])


def starved_parameters(flow: Flow, is_explained: bool) -> Iterator[Finding]:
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
        return any(
            registry.find(node).family in ("layer", "normalisation") and node.op not in ("Resize", "Upsample")
            for node in graph.readers.get(name, ())
        )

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
                self._cuts |= dict.fromkeys(reachable(node.reads, self._made_from, seen), node)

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
        return node.op not in ("Shape", "Size") and (registry.find(node).gradient is zero_gradient or not gives_floats)

    def _made_from(self, tensor: str) -> Sequence[str]:
        writer = self._graph.writer.get(tensor)
        return writer.reads if writer and writer.op not in ("Shape", "Size") else ()
