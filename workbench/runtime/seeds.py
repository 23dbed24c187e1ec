"""Which nodes draw random numbers, and how to make them draw others. With one seed, every run gives the same."""

import zlib
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from workbench.graph.graph import Graph
from workbench.graph.nesting import bodies_of
from workbench.graph.node import Node

_RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)


def may_draw(node: Node) -> bool:
    """Whether it, or a node inside it, can use random numbers. A Dropout needs its input training_mode for that."""
    if bodies := bodies_of(node):
        return any(may_draw(inner) for body in bodies for inner in body.nodes)
    return not node.domain and (node.op in _RANDOM or (node.op == "Dropout" and any(node.inputs[2:])))


def reseeded(graph: Graph, salt: str) -> Graph:
    """A graph that draws other numbers for each salt, or the same graph if it draws none."""
    nodes = tuple(_reseeded(node, salt) if may_draw(node) else node for node in graph.nodes)
    return graph if nodes == graph.nodes else replace(graph, nodes=nodes)


def _reseeded(node: Node, salt: str) -> Node:
    inside = f"{salt} {node.name}"  # Two calls of one function draw apart.
    if node.calls_function and node.body:
        return replace(node, body=reseeded(node.body, inside))
    changes: dict[str, Any]
    if bodies_of(node):
        changes = {key: reseeded(value, inside) for key, value in node.attributes.items() if isinstance(value, Graph)}
    else:
        seed = zlib.crc32(f"{node.attributes.get('seed', node.name)!r} {salt}".encode(errors="replace")) % 2**24
        changes = {"seed": seed if node.op == "Dropout" else float(seed)}  # ONNX types the two differently.
    return replace(node, attributes=MappingProxyType({**node.attributes, **changes}))
