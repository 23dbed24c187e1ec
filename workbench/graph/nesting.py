"""Graphs inside nodes: the branches of an If, the body of a Loop or Scan, and a local function.

The first three are Graphs among the node's attributes, and a function is the node's `body`. Only these make the code
recurse, and MOST_NESTING bounds that.
"""

from collections.abc import Iterable

from workbench.errors import WorkbenchError
from workbench.graph.graph import Graph, derived
from workbench.graph.node import Node
from workbench.graph.order import reachable
from workbench.limits import MOST_NESTING, MOST_NODES


def graphs_in(attributes: Iterable[object]) -> list[Graph]:
    items = (item for value in attributes for item in (value if isinstance(value, tuple) else (value,)))
    return [item for item in items if isinstance(item, Graph)]


def bodies_of(node: Node) -> list[Graph]:
    if node.calls_function and node.body:
        return [node.body]
    return graphs_in(node.attributes.values()) if node.attributes else []


def is_onnx_loop(node: Node) -> bool:
    """Whether one firing runs its body many times."""
    return node.op in ("Loop", "Scan") and not node.calls_function


def captures_of(attributes: Iterable[object]) -> tuple[str, ...]:
    """The outer tensors that the graphs among a node's attributes read."""
    return tuple(dict.fromkeys(name for body in graphs_in(attributes) for name in body.captured))


def with_bodies(graph: Graph) -> list[Graph]:
    """The graph, and every graph that an attribute holds, at any depth."""
    return reachable([graph], lambda outer: graphs_in(v for node in outer.nodes for v in node.attributes.values()))


def all_nodes(nodes: Iterable[Node]) -> list[Node]:
    """These nodes, and those inside them at any depth."""
    return reachable(nodes, lambda outer: [node for body in bodies_of(outer) for node in body.nodes])


@derived
def checked_extent(graph: Graph) -> tuple[int, int]:
    """How many nodes a graph stands for, and how deep graphs lie in it. Raises if either is past its limit."""
    inner = [checked_extent(body) for node in graph.nodes for body in bodies_of(node)]
    extent = len(graph.nodes) + sum(nodes for nodes, _ in inner), max((depth + 1 for _, depth in inner), default=0)
    check_limits(*extent)
    return extent


def check_limits(nodes: int, nesting: int) -> None:
    if nodes > MOST_NODES:
        raise WorkbenchError(
            f"The model has at least {nodes:,} nodes, past the limit of {MOST_NODES:,}. Those in a local function "
            "count once per call. Export a part of the model."
        )
    if nesting > MOST_NESTING:
        raise WorkbenchError(
            f"The model nests branches, loops or functions more than {MOST_NESTING} deep, which is the limit."
        )
