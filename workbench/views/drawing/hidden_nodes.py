"""The nodes that get no box of their own, because they only prepare a constant or a shape for their reader."""

from collections.abc import Sequence

from workbench.graph.dtypes import is_float
from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.trace.plan import Plan

_LONGEST_SHAPE = 16


def constant_nodes(graph: Graph) -> set[Node]:
    """A graph without inputs starts from its constants, so there they are drawn."""

    def is_constant(node: Node) -> bool:
        copies_a_weight = node.op == "Identity" and all(name in graph.weights for name in node.reads)
        return copies_a_weight or (node.op == "Constant" and not node.reads)

    return {node for node in graph.nodes if is_constant(node) and _is_inner(graph, node)} if graph.inputs else set()


def shape_arithmetic(plan: Plan, order: Sequence[Node], constants: set[Node]) -> set[Node]:
    """Shape nodes, and the small sums on their results that an exporter writes before a Reshape."""
    graph = plan.graph
    found: set[Node] = set()

    def is_small(name: str) -> bool:
        elements = plan.info(name).elements
        return elements is not None and elements <= _LONGEST_SHAPE

    for node in order:
        writers = [graph.writer.get(name) for name in node.reads if name and name not in graph.constants]
        if node.op not in ("Shape", "Size"):
            if not all(writer in found or writer in constants for writer in writers):
                continue
            on_constants_only = found.isdisjoint(writers)
            if on_constants_only and (not graph.inputs or any(is_float(plan.info(n).dtype) for n in node.outputs)):
                continue
        if node not in constants and _is_inner(graph, node) and is_small(node.outputs[0]):
            found.add(node)
    return found


def _is_inner(graph: Graph, node: Node) -> bool:
    if len(node.outputs) != 1:
        return False
    (tensor,) = node.outputs
    return graph.writer.get(tensor) is node and tensor in graph.readers and tensor not in graph.output_tensors
