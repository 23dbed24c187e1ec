"""Faults in the wiring of a graph, found without shapes or values."""

from collections.abc import Iterator, Sequence

from workbench.findings import Finding
from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.graph.order import children, cycle_above, prerequisites, reachable, topological
from workbench.text import quoted

_MOST_NODES_SHOWN = 12


def second_writers(graph: Graph) -> Iterator[Finding]:
    for node in graph.nodes:
        for name in node.outputs:
            if name and (first := graph.writer.get(name)) is not node:
                owner = f"written by {first.title}" if first else graph.source_title(name)
                message = (
                    f"{node.title} writes {quoted(name)}, which is already {owner}. Give one of them another name."
                )
                yield Finding("graph", "error", message + node.made_at, node.name, name)
                break


def loose_ends(graph: Graph) -> Iterator[Finding]:
    """Tensors that nothing writes, and cycles. A run reports these as stalls, with their counters."""
    files: set[str] = set()  # One file may hold hundreds of weights.
    for name in dict.fromkeys((*graph.readers, *graph.output_tensors)):
        reader = graph.readers[name][0] if name in graph.readers else None
        if name in graph.unreadable and graph.unreadable[name] not in files:
            files.add(graph.unreadable[name])
            message = unloaded_weight(graph, name, reader)
        elif name not in graph.writer and name not in graph.sources:
            who = f"{reader.title} reads {quoted(name)}" if reader else f"{quoted(name)} is an output"
            message = f"{who}, but {why_absent(graph, name)}"
        else:
            continue
        yield Finding("graph", "error", message, reader.name if reader else None, name)
    settled = set(topological(graph))
    position = {node: index for index, node in enumerate(graph.nodes)}

    def unsettled_parent(node: Node) -> Node:
        parents = (graph.writer[name] for name in prerequisites(node) if name in graph.writer)
        return next(parent for parent in parents if parent not in settled)

    for node in graph.nodes:
        if node not in settled:
            cycle = cycle_above(node, unsettled_parent, position.__getitem__)
            yield Finding("graph", "error", describe_cycle(cycle), cycle[0].name, path=cycle_tensors(cycle))
            reachable(cycle, lambda parent: children(graph, parent), settled)


def read_too_early(graph: Graph) -> tuple[Node, str] | None:
    """A node that comes before the writer of a tensor that it reads, unless a cycle leaves no better order."""
    read: set[str] = set()
    for node in graph.nodes:
        read.update(node.reads)
        for name in node.outputs:
            if name in read and graph.writer.get(name) is node:
                return (graph.readers[name][0], name) if len(topological(graph)) == len(graph.nodes) else None
    return None


def unloaded_weight(graph: Graph, weight: str, reader: Node | None) -> str:
    """It begins with the file, which is what has to be mended."""
    needed = f", which {reader.title} reads" if reader else ""
    return f"{graph.unreadable[weight]} It holds the weight {quoted(weight)}{needed}."


def why_absent(graph: Graph, tensor: str) -> str:
    """The cause and the remedy, for a tensor that no node writes and that has no value."""
    feed = f"inputs={{{quoted(tensor)}: ...}}"
    if whole := graph.cuts.get(tensor):
        writer = whole.writer[tensor]
        return f"its writer, {writer.title}, is outside this graph. Feed it with {feed}, or keep that node."
    if tensor in graph.unreadable:
        return f"that weight could not be loaded: {graph.unreadable[tensor]}"
    if tensor in graph.inputs:
        return f"that input was not fed. Pass {feed}, or leave the inputs out to have them all generated."
    return "no node writes it, and it is no input or weight. Correct the name, or add the node that should write it."


def describe_cycle(cycle: Sequence[Node]) -> str:
    shown = [quoted(node.name) for node in cycle]
    if len(shown) > _MOST_NODES_SHOWN:
        shown[_MOST_NODES_SHOWN - 2 : -1] = [f"{len(shown) - _MOST_NODES_SHOWN + 1:,} more"]
    circle = " → ".join([*shown, shown[0]])
    return f"The cycle {circle} waits for itself. Break it, or carry the value round with memorize."


def cycle_tensors(cycle: Sequence[Node]) -> tuple[str, ...]:
    following = [*cycle[1:], cycle[0]]
    return tuple(
        next(name for name in node.outputs if name and name in reader.reads)
        for node, reader in zip(cycle, following, strict=True)
    )
