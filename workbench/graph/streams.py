"""Which tensors belong to a loop.

A *stream* gets a new value on every iteration. Every other tensor is *steady*: it has one value, however often it is
read.
"""

from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.graph.order import reachable


def stream_tensors(graph: Graph) -> set[str]:
    def passed_on(tensor: str) -> list[str]:
        return [name for node in graph.readers.get(tensor, ()) if _repeats(node, tensor) for name in node.outputs]

    starts = [name for node in graph.nodes if node.is_own("Pop") or node.is_own("Memorize") for name in node.outputs]
    return set(reachable(starts, passed_on)) - {""}


def _repeats(node: Node, stream: str) -> bool:
    if node.picks:
        return any(name == stream and index not in node.picks for index, name in enumerate(node.reads))
    return not node.is_own("Stack")
