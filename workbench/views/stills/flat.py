"""The viewer's boxes with every group opened, and the edges among some of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.views.drawing.boxes import Box, Drawing, Edge
from workbench.views.drawing.draw import Level
from workbench.views.labels import short_name


def boxes_of(level: Level, nodes: Iterable[Node]) -> list[Box]:
    """Only the groups that hold them are drawn."""
    found: dict[Node, Box] = {}
    for node in (nodes := list(nodes)):
        if node not in found:
            *_, innermost = level.down_to(node)
            found |= {box.members[0]: box for box in innermost.drawing().boxes if box.members}
    return [found[node] for node in nodes]


def among(graph: Graph, boxes: Sequence[Box]) -> Drawing:
    """Copies of these boxes, not laid out. What they read from others is an input, and what others read an output."""
    copies = [replace(box) for box in boxes]
    hosts = {node: box for box in copies for node in box.members}
    inputs = {name: Box("input", name, short_name(name)) for name in graph.inputs if name not in graph.readers}
    edges: dict[tuple[Box, str], Edge] = {}

    def edge_into(target: Box, tensor: str) -> Edge:
        if (target, tensor) not in edges:
            writer = graph.writer.get(tensor)
            source = hosts.get(writer) if writer else None
            source = source or inputs.setdefault(tensor, Box("input", tensor, short_name(tensor)))
            edges[target, tensor] = Edge(source, target, tensor, 0)
        return edges[target, tensor]

    for box in copies:
        for index, tensor in enumerate(box.members[0].reads):
            if tensor and tensor not in box.weights:
                edge_into(box, tensor).ports.append((box.members[0], index))
    outputs = [Box("output", tensor, short_name(label)) for label, tensor in _leaving(graph, copies, hosts)]
    for box in outputs:
        edge_into(box, box.name)
    return Drawing([*inputs.values(), *copies, *outputs], list(edges.values()))


def _leaving(graph: Graph, boxes: Iterable[Box], inside: Iterable[Node]) -> Iterator[tuple[str, str]]:
    written, nodes = [name for box in boxes for name in box.members[0].outputs if name], set(inside)
    for label, tensor in zip(graph.outputs, graph.output_tensors, strict=True):
        if tensor in written or tensor not in graph.writer:
            yield label, tensor
    for tensor in written:
        if tensor not in graph.output_tensors and not nodes.issuperset(graph.readers.get(tensor, ())):
            yield tensor, tensor
