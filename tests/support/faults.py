"""Copies of a graph with one thing changed."""

from dataclasses import replace


def with_node(graph, name, *, attributes=None, **changes):
    """`attributes` are added to the node's own, unless the operator changes too."""
    node = graph.node(name)
    kept = {} if "op" in changes else node.attributes
    changed = replace(node, attributes={**kept, **(attributes or {})}, **changes)
    return replace(graph, nodes=tuple(changed if each is node else each for each in graph.nodes))


def with_weight(graph, name, change):
    weight = graph.weights[name]
    return replace(graph, weights={**graph.weights, name: change(weight).astype(weight.dtype)})
