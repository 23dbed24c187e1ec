"""Orders and walks over a graph. None of them recurses: graphs are deep."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from workbench.graph.graph import Graph, derived
from workbench.graph.node import Node

T = TypeVar("T", bound=Hashable)


def prerequisites(node: Node) -> tuple[str, ...]:
    """What a node reads before its first firing. A loop's state does not need its own update for that."""
    return node.inputs[:1] if node.is_own("Memorize") else node.reads


@derived
def topological(graph: Graph) -> Sequence[Node]:
    """Writers before readers, ties in the file's order. Nodes in or behind a cycle are left out."""
    if _is_sorted(graph):
        return graph.nodes
    position = {node: index for index, node in enumerate(graph.nodes)}
    waiting: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    missing = dict.fromkeys(graph.nodes, 0)
    for node in graph.nodes:
        for name in prerequisites(node):
            if parent := graph.writer.get(name):
                waiting[parent].append(node)
                missing[node] += 1
    ready = [position[node] for node in graph.nodes if not missing[node]]
    order = []
    while ready:
        order.append(graph.nodes[heapq.heappop(ready)])
        for child in waiting[order[-1]]:
            missing[child] -= 1
            if not missing[child]:
                heapq.heappush(ready, position[child])
    return order


def _is_sorted(graph: Graph) -> bool:
    unwritten = set(graph.writer)
    for node in graph.nodes:
        if not unwritten.isdisjoint(node.reads) and not unwritten.isdisjoint(prerequisites(node)):
            return False
        unwritten.difference_update(node.outputs)
    return True


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]], seen: set[T] | None = None) -> list[T]:
    """Everything that can be reached from `starts`, nearest first. What is in `seen` is skipped, and added to it."""
    seen = set() if seen is None else seen
    found = [item for item in dict.fromkeys(starts) if item not in seen]
    seen.update(found)
    for item in found:
        for neighbour in neighbours(item):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
    return found


def cycle_above(start: T, parent: Callable[[T], T], rank: Callable[[T], int]) -> list[T]:
    """Follow parents until one repeats. Returns that cycle in the direction of the data, lowest rank first."""
    visited: dict[T, int] = {}
    while start not in visited:
        visited[start] = len(visited)
        start = parent(start)
    cycle = list(visited)[visited[start] :][::-1]
    first = cycle.index(min(cycle, key=rank))
    return cycle[first:] + cycle[:first]


def children(graph: Graph, node: Node) -> list[Node]:
    return [reader for name in node.outputs if graph.writer.get(name) is node for reader in graph.readers.get(name, ())]


def behind(graph: Graph, node: Node, seen: set[Node]) -> tuple[str, ...]:
    """The nodes that depend on this one. Sharing `seen` between calls lists each under one cause only."""
    seen.add(node)
    return tuple(other.name for other in reachable(children(graph, node), lambda n: children(graph, n), seen))


def needed_for(graph: Graph, tensors: Sequence[str]) -> set[Node]:
    """The nodes that these tensors depend on."""

    def writers(names: Iterable[str]) -> list[Node]:
        return [graph.writer[name] for name in names if name in graph.writer]

    return set(reachable(writers(tensors), lambda node: writers(node.reads)))


def sources_of(graph: Graph, tensors: Sequence[str]) -> set[str]:
    """The inputs and weights that these tensors depend on."""
    return {*tensors, *(name for node in needed_for(graph, tensors) for name in node.reads)} & graph.sources.keys()
