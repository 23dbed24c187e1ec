"""The `order` argument of a run, checked and worked out for one plan."""

import os
from collections.abc import Iterable, Mapping, Set
from typing import Any

from workbench.errors import WorkbenchError
from workbench.formats.firing_lists import listed_order, read_order
from workbench.graph.node import Node
from workbench.graph.order import children, topological
from workbench.scheduler.frugal import frugal_order
from workbench.scheduler.orders import POLICIES, Order
from workbench.text import names, quoted, suggestion
from workbench.trace.plan import Plan


def order_for(plan: Plan, given: Any) -> Order:
    graph = plan.full_graph
    if isinstance(given, str) and given in POLICIES:
        ranked = {"critical-path": _longest_chain_first, "memory": _least_memory_first}.get(given)
        return Order(given, ranks=ranked(plan) if ranked else {})
    if isinstance(given, str) and not os.path.exists(os.path.expanduser(given)):  # noqa: PTH110, PTH111 (Any text.)
        raise WorkbenchError(
            f"There is no policy and no file {quoted(given)}. The policies are {names(POLICIES)}."
            + suggestion(given, POLICIES)
        )
    if callable(given):
        return Order("function", function=given)
    if isinstance(given, str | os.PathLike):
        listed, measured = read_order(graph, plan.graph, given)
    elif isinstance(given, Iterable) and not isinstance(given, Set | Mapping):
        listed, measured = listed_order(graph, given), {}
    else:
        raise WorkbenchError(f"order takes a policy, a function, a list of node names or a path, not {given!r}.")
    return Order("list", listed=tuple(listed), measured=measured)


def _longest_chain_first(plan: Plan) -> dict[str, int]:
    graph, ranks = plan.full_graph, dict[str, int]()
    for node in reversed(topological(graph)):
        readers = (each for each in children(graph, node) if plan.phase_of(each) == plan.phase_of(node))
        ranks[node.name] = min((ranks.get(each.name, 0) for each in readers), default=0) - 1
    return ranks


def _least_memory_first(plan: Plan) -> dict[str, int]:
    """With a loop, or sizes that only the run can tell, no order is known to beat the file's, so that stays."""
    graph, backward = plan.full_graph, plan.backward
    if plan.streams or not all(plan.infos[name].concrete for name in graph.writer):
        return {}
    kept = (
        {*graph.output_tensors, *(backward.gradients.get((name, 0), "") for name in backward.wrt)}
        if backward
        else {*graph.output_tensors}
    )
    order: list[Node] = []
    for nodes in reversed(list(plan.passes.values())):
        order = [*frugal_order(graph, set(nodes), plan.infos, kept), *order]
        kept.update(name for node in nodes for name in node.reads)
    return {node.name: rank for rank, node in enumerate(order)}
