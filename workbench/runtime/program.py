"""What is worked out once for a graph and serves all its runs. The graph itself is plain data."""

from collections.abc import Hashable, Mapping
from typing import Any

from workbench.autodiff.driver import backward_pass
from workbench.autodiff.request import Request
from workbench.dims.dims import Dims
from workbench.dims.shapes import Precedents
from workbench.graph.graph import Graph, derived
from workbench.graph.nesting import all_nodes
from workbench.limits import Limits
from workbench.ops.core import registry
from workbench.ops.core.call import Info
from workbench.ops.core.fallback import Fallback
from workbench.runtime.executor import Executor
from workbench.trace.plan import Plan

_PLANS_KEPT = 8
_MOST_PRECEDENTS = 50_000  # About 20 MB, from hundreds of input sizes.


class Program:
    """A graph with its operators fixed. `registered` are those of them that the user has defined or extended."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.registered = _registered_in(graph)
        self.fallback = Fallback(graph)
        self._precedents = Precedents()
        self._executors: dict[Hashable, Executor] = {}

    def executor(self, given: Mapping[str, Any], limits: Limits, request: Request | None = None) -> Executor:
        """A plan and its kernels, for tensors with the shapes and dtypes of those given. Their values play no part."""
        types = tuple([(name, getattr(v, "shape", None), getattr(v, "dtype", None)) for name, v in given.items()])
        key = types, limits, request and (tuple(request.seeds), request.wrt)
        if request and any(seed is not None for seed in request.seeds.values()):  # Its nodes hold the seeds.
            return self._with_backward(given, limits, request)
        if executor := self._executors.get(key):
            return executor
        if request:
            executor = self._with_backward(given, limits, request)
        else:
            infos = {name: Info(shape, dtype) for name, shape, dtype in types}
            dims = Dims(self.graph, infos, limits, self._precedents, for_run=True)
            executor = Executor(Plan(dims, None, limits), self.fallback, {*self.graph.weights, *given})
        if len(self._precedents) > _MOST_PRECEDENTS:
            self._precedents = Precedents()
        self._executors = dict([*self._executors.items(), (key, executor)][-_PLANS_KEPT:])
        return executor

    def _with_backward(self, given: Mapping[str, Any], limits: Limits, request: Request) -> Executor:
        dims = self.executor(given, limits).plan.dims
        return Executor(
            Plan(dims, backward_pass(dims.shapes, request, limits), limits),
            self.fallback,
            {*self.graph.weights, *given},
        )


def program_of(graph: Graph) -> Program:
    """It lives as long as the graph, or until one of the graph's operators is registered anew."""
    held = _holder(graph)
    if not held or held[0].registered != _registered_in(graph):
        held[:] = [Program(graph)]
    return held[0]


@derived
def _holder(graph: Graph) -> list[Program]:
    return []


def _registered_in(graph: Graph) -> dict[tuple[str, str], object]:
    return {key: operator for key, operator in registry.overrides.items() if key in _operators_of(graph)}


@derived
def _operators_of(graph: Graph) -> set[tuple[str, str]]:
    rules = (node.attributes.get("rule") for node in graph.nodes)  # A gradient's rule is that of its forward node.
    forward = [rule.forward for rule in rules if rule is not None and hasattr(rule, "forward")]
    return {(node.domain, node.op) for node in all_nodes([*graph.nodes, *forward])}
