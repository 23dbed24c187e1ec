"""What is drawn of a graph: a box per node, input, output and module, with weights folded into their readers."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from workbench.autodiff.emitting import BackwardPass
from workbench.graph.graph import Graph
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.order import topological
from workbench.ops.core import registry
from workbench.text import count, number, shape_text
from workbench.trace.plan import Plan
from workbench.views.drawing.boxes import Box, Drawing, Edge
from workbench.views.drawing.groups import Group, grouped
from workbench.views.drawing.hidden_nodes import constant_nodes, shape_arithmetic
from workbench.views.drawing.layout import lay_out
from workbench.views.labels import shape_label, short_name, text_width

Variant = Literal["plain", "shapes", "backward"]

TASK_DOMAIN = "workbench.tasks"
"""Nodes that stand for the tasks of `wb.heft`. Their edges carry nothing that a label could say."""

_MOST_CHIPS = 3
_LONGEST_CHIP_NAME = 14
_MOST_NODES_LEFT_UNGROUPED = 16
_MOST_NODES_DRAWN_WITH_THEIR_GRADIENTS = 90


def drawings(plan: Plan) -> dict[Variant, Drawing]:
    """The plain one; one with the shape arithmetic, if there is any; and one with the backward pass, if small."""
    graph, program = plan.graph, plan.full_graph
    order = list(dict.fromkeys([*topological(graph), *graph.nodes]))
    constants = constant_nodes(graph)
    arithmetic = shape_arithmetic(plan, order, constants)
    made: dict[Variant, Drawing] = {"plain": _Sketch(plan, graph, order, constants | arithmetic).drawing}
    if arithmetic:
        made["shapes"] = _Sketch(plan, graph, order, constants).drawing
    if plan.backward and len(program.nodes) <= _MOST_NODES_DRAWN_WITH_THEIR_GRADIENTS:
        made["backward"] = _Sketch(plan, program, [*order, *plan.backward.nodes], constants).drawing
    for drawing in made.values():
        lay_out(drawing)
    return made


class _Sketch:
    """Makes `drawing`, in which nothing has a position yet."""

    def __init__(self, plan: Plan, graph: Graph, order: Sequence[Node], folded: set[Node]) -> None:
        self.drawing = Drawing()
        self._plan, self._graph, self._folded = plan, graph, folded
        self._boxes: dict[Node, Box] = {}
        self._around: dict[Box, tuple[Box, ...]] = {}  # The groups that a box lies in, outermost first.
        self._inputs = {name: Box("input", name, short_name(name)) for name in graph.inputs}
        self._gates: dict[tuple[Box, str, str], Box] = {}
        self._edges: dict[tuple[Box, Box, str], Edge] = {}
        self._labelled: set[tuple[Box, Box]] = set()
        self._label_widths: dict[tuple[object, ...], float] = {}
        drawn = [node for node in order if node not in folded]
        self._add(self._parts(drawn), self.drawing, ())
        for node in drawn:
            self._feed(node)
        for label, tensor in zip(graph.outputs, graph.output_tensors, strict=True):
            self.drawing.boxes.append(Box("output", tensor, short_name(label)))
            self._connect(tensor, self.drawing.boxes[-1], None)
        if plan.backward and graph is plan.full_graph:
            self._add_results_of(plan.backward)
        self.drawing.boxes[:0] = self._inputs.values()
        hosts = dict(self._boxes)
        for node in reversed(order):
            if node in folded:
                readers = (hosts[reader] for reader in graph.readers[node.outputs[0]] if reader in hosts)
                if host := next(readers, None):
                    hosts[node] = host
                    host.members.append(node)

    def _add_results_of(self, backward: BackwardPass) -> None:
        for name in backward.wrt:
            if (gradient := backward.gradients.get((name, 0))) and gradient not in self._graph.readers:
                self.drawing.boxes.append(Box("output", gradient, short_name(gradient), family="gradient"))
                self._connect(gradient, self.drawing.boxes[-1], None)

    def _parts(self, nodes: Sequence[Node]) -> Sequence[Node | Group]:
        if len(nodes) <= _MOST_NODES_LEFT_UNGROUPED or self._graph is not self._plan.graph:
            return nodes
        parents: dict[Node, list[Node]] = {}
        for node in nodes:
            parents[node] = [writer for name in node.reads if (writer := self._graph.writer.get(name)) in parents]
        return grouped(nodes, parents)

    def _add(self, parts: Sequence[Node | Group], drawing: Drawing, around: tuple[Box, ...]) -> None:
        for part in parts:
            if isinstance(part, Node):
                box = self._boxes[part] = self._node_box(part, bool(around))
            else:
                name, kind = part.module
                lines = [" · ".join(filter(None, [short_name(kind), count(part.size, "node")]))]
                box = Box("group", name, short_name(name), lines, inside=(inside := Drawing()))
                self._add(part.parts, inside, (*around, box))
                families = Counter(inner.family for inner in inside.boxes)
                box.family = "layer" if families["layer"] else families.most_common(1)[0][0]
            self._around[box] = around
            drawing.boxes.append(box)

    def _node_box(self, node: Node, is_grouped: bool) -> Box:
        plan = self._plan
        family = registry.find(node).family if plan.phase_of(node) == "forward" else "gradient"
        name = "/".join(node.name.split("/")[-2:]) if is_grouped else node.name
        box = Box("node", node.name, short_name(node.op), [short_name(name)], family, [node])
        if node.domain == GRADIENT_DOMAIN and not plan.streams:
            box.beside = self._boxes.get(plan.graph.by_name[str(node.origin)])
        return box

    def _feed(self, node: Node) -> None:
        box = self._boxes[node]
        for index, tensor in enumerate(node.reads):
            if tensor in self._graph.weights or self._graph.writer.get(tensor) in self._folded:
                box.weights.append(tensor)
            elif tensor:
                self._connect(tensor, box, (node, index))
        chips = [_chip(self._plan, tensor) for tensor in box.weights[:_MOST_CHIPS]]
        if len(box.weights) > _MOST_CHIPS:
            chips[-1] = f"+ {len(box.weights) - _MOST_CHIPS + 1} more"
        box.lines += chips

    def _connect(self, tensor: str, target: Box, port: tuple[Node, int] | None) -> None:
        """Out of the groups around the writer, across, and into those around the reader."""
        if writer := self._graph.writer.get(tensor):
            source = self._boxes[writer]
        else:
            source = self._inputs.setdefault(tensor, Box("input", tensor, short_name(tensor)))
        leaving, entering = self._around.get(source, ()), self._around.get(target, ())
        shared = sum(left is entered for left, entered in zip(leaving, entering, strict=False))
        for group in reversed(leaving[shared:]):
            self._join(group, source, self._gate(group, "exit", tensor), tensor, port)
            source = group
        host = leaving[shared - 1] if shared else None
        for group in entering[shared:]:
            self._join(host, source, group, tensor, port)
            host, source = group, self._gate(group, "entry", tensor)
        self._join(host, source, target, tensor, port)

    def _gate(self, group: Box, kind: Literal["entry", "exit"], tensor: str) -> Box:
        if (key := (group, kind, tensor)) not in self._gates:
            self._gates[key] = Box(kind, tensor)
            (group.inside or self.drawing).boxes.append(self._gates[key])
        return self._gates[key]

    def _join(self, group: Box | None, source: Box, target: Box, tensor: str, port: tuple[Node, int] | None) -> None:
        if (key := (source, target, tensor)) not in self._edges:
            edge = self._edges[key] = Edge(source, target, tensor, 0)
            if target.family == "gradient":
                edge.way = "up" if source.family == "gradient" else "across"
            is_parallel = (source.inside or target.inside) and (source, target) in self._labelled
            if target.kind != "exit" and edge.way != "across" and not is_parallel and not _is_task(target):
                edge.label_width = self._label_width(tensor)
                self._labelled.add((source, target))
            ((group and group.inside) or self.drawing).edges.append(edge)
        if port:
            self._edges[key].ports.append(port)

    def _label_width(self, tensor: str) -> float:
        info = self._plan.info(tensor)
        axes = self._plan.dims.names.of(self._plan.primal(tensor))
        if (key := (info.shape, axes)) not in self._label_widths:
            counter = f"C 0 + R {info.elements or 0} ≤ P {info.elements or 0}"
            self._label_widths[key] = round(max(text_width(shape_label(*key), 10), text_width(counter, 9.5)))
        return self._label_widths[key]


def _chip(plan: Plan, tensor: str) -> str:
    info = plan.info(tensor)
    if tensor in plan.graph.weights and tensor not in plan.graph.constants:
        return f"{short_name(_last_part(tensor), _LONGEST_CHIP_NAME)} {shape_text(info.shape)}"
    if info.value is not None and info.value.size <= 4:
        items = info.value.ravel().tolist()
        values = ", ".join(number(item) if isinstance(item, float) else shape_text([item]) for item in items)
        return short_name(f"[{values}]" if info.value.ndim else values)
    is_computed = (writer := plan.graph.writer.get(tensor)) and writer.op not in ("Constant", "Identity")
    return f"{'computed' if is_computed else 'constant'} {shape_text(info.shape)}"


def _last_part(name: str) -> str:
    """A box already says which module `layer.0.dense.weight` belongs to."""
    last = name.rpartition(".")[2]
    return last if last[:1].isalpha() else name


def _is_task(box: Box) -> bool:
    return bool(box.members) and box.members[0].domain == TASK_DOMAIN
