"""What is drawn of a graph: a box per node, input and output, with weights and constants folded into their readers."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.ops import registry
from workbench.text import number, shape_text
from workbench.trace.plan import Plan
from workbench.views.labels import shape_label, short_name, text_width

_MOST_CHIPS = 3
_LONGEST_CHIP_NAME = 14


@dataclass(slots=True, eq=False)
class Box:
    kind: Literal["node", "input", "output"]
    name: str  # Of the node or the tensor.
    title: str
    lines: list[str] = field(default_factory=list)
    family: str = "other"
    members: list[Node] = field(default_factory=list)  # Its node first, then those folded into it.
    weights: list[str] = field(default_factory=list)  # The tensors folded into it.
    x: float = 0  # The centre.
    y: float = 0

    @property
    def width(self) -> float:
        widest = max([text_width(self.title, 13.5) + 16, *(text_width(line, 10.5) for line in self.lines)])
        return round(max(widest + 24, 104 if self.kind == "node" else 56))

    @property
    def height(self) -> float:
        return 28 + 14 * len(self.lines) + (2 if self.lines else 0)


@dataclass(slots=True, eq=False)
class Edge:
    source: Box
    target: Box
    tensor: str
    port: tuple[Node, int] | None  # None on the way to an output.
    label_width: float
    points: list[tuple[float, float]] = field(default_factory=list)  # A start, then three per cubic curve.
    label: tuple[float, float] | None = None  # The middle of its left side.
    is_long: bool = False


@dataclass(slots=True, eq=False)
class Drawing:
    boxes: list[Box]
    edges: list[Edge]
    width: float = 0
    height: float = 0


def draw(plan: Plan, graph: Graph) -> Drawing:
    """`graph` is the plan's own, or its program, to draw the backward nodes too. Nothing has a position yet."""
    folded = {node for node in graph.nodes if _folds(graph, node)}
    boxes = {node: _node_box(plan, node) for node in graph.nodes if node not in folded}
    inputs = {name: Box("input", name, short_name(name)) for name in graph.inputs}
    edges: dict[tuple[Box, str], Edge] = {}

    def connect(tensor: str, target: Box, port: tuple[Node, int] | None) -> None:
        writer = graph.writer.get(tensor)
        source = boxes[writer] if writer else inputs.setdefault(tensor, Box("input", tensor, short_name(tensor)))
        edges.setdefault((target, tensor), Edge(source, target, tensor, port, _label_width(plan, tensor)))

    for node, box in boxes.items():
        for index, tensor in enumerate(node.reads):
            writer = graph.writer.get(tensor)
            if writer in folded or tensor in graph.weights:
                box.weights.append(tensor)
                box.members += [writer] if writer else []
            elif tensor:
                connect(tensor, box, (node, index))
        chips = [_chip(plan, tensor) for tensor in box.weights]
        box.lines += chips if len(chips) <= _MOST_CHIPS else [*chips[: _MOST_CHIPS - 1], f"+ {len(chips) - 2} more"]
    outputs = []
    for label, tensor in zip(graph.outputs, graph.output_tensors, strict=True):
        outputs.append(Box("output", tensor, short_name(label)))
        connect(tensor, outputs[-1], None)
    return Drawing([*inputs.values(), *boxes.values(), *outputs], list(edges.values()))


def _folds(graph: Graph, node: Node) -> bool:
    """A graph without inputs starts from its constants, so there they are drawn."""
    if node.op != "Constant" or node.reads or len(node.outputs) != 1 or not graph.inputs:
        return False
    tensor = node.outputs[0]
    return graph.writer.get(tensor) is node and tensor in graph.readers and tensor not in graph.output_tensors


def _node_box(plan: Plan, node: Node) -> Box:
    family = registry.find(node).family if plan.phase_of(node) == "forward" else "gradient"
    return Box("node", node.name, short_name(node.op), [short_name(node.name)], family, [node])


def _chip(plan: Plan, tensor: str) -> str:
    info = plan.info(tensor)
    if tensor in plan.graph.constants or tensor in plan.graph.writer:
        if info.value is not None and info.value.size <= 4:
            values = ", ".join(
                number(item) if isinstance(item, float) else str(item) for item in info.value.ravel().tolist()
            )
            return short_name(f"[{values}]" if info.value.ndim else values)
        return f"constant {shape_text(info.shape)}"
    return f"{short_name(tensor, _LONGEST_CHIP_NAME)} {shape_text(info.shape)}"


def _label_width(plan: Plan, tensor: str) -> float:
    info = plan.info(tensor)
    shape = shape_label(info.shape, plan.dims._names.of(plan.primal(tensor)))
    counter = f"C 0 + R {info.elements or 0} ≤ P {info.elements or 0}"
    return round(max(text_width(shape, 10), text_width(counter, 9.5)))
