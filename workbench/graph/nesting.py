"""Graphs inside nodes: the branches of an If, the body of a Loop or Scan, and a local function."""

from collections.abc import Iterable

from workbench.graph.graph import Graph
from workbench.graph.order import reachable


def graphs_in(attributes: Iterable[object]) -> list[Graph]:
    items = (item for value in attributes for item in (value if isinstance(value, tuple) else (value,)))
    return [item for item in items if isinstance(item, Graph)]


def with_bodies(graph: Graph) -> list[Graph]:
    """The graph, and every graph that an attribute holds, at any depth."""
    return reachable([graph], lambda outer: graphs_in(v for node in outer.nodes for v in node.attributes.values()))
