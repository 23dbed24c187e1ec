"""What is drawn of a graph: a box per node, input, output and module, with weights folded into their readers.

Each group is a level of its own, which is drawn and laid out when somebody first looks into it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal

from workbench.autodiff.emitting import BackwardPass
from workbench.graph.dtypes import is_float
from workbench.graph.graph import Graph
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.order import topological
from workbench.graph.regions import VIEW
from workbench.ops.core import registry
from workbench.text import count, number, shape_text
from workbench.trace.plan import Plan
from workbench.views.drawing.boxes import Box, Drawing, Edge
from workbench.views.drawing.groups import Group, Module, grouped, nodes_of
from workbench.views.drawing.hidden_nodes import constant_nodes, shape_arithmetic
from workbench.views.drawing.layout import lay_out
from workbench.views.drawing.sections import sectioned
from workbench.views.labels import is_tiny, shape_label, short_name, text_width

Variant = Literal["plain", "shapes", "backward"]

TASK_DOMAIN = "workbench.tasks"
"""Nodes that stand for the tasks of `wb.heft`. Their edges carry nothing that a label could say."""

_MOST_CHIPS = 3
_LONGEST_CHIP_NAME = 14
_MOST_NODES_LEFT_UNGROUPED = 16
_MOST_NODES_DRAWN_WITH_THEIR_GRADIENTS = 90
_MOST_NODES_WITH_ROOM_FOR_VALUES = 300
_WORD_WIDTH, _ELEMENT_WIDTH = 34, 32
_LINE_HEIGHT = 12


def drawings(plan: Plan) -> dict[Variant, Drawing]:
    return {variant: level.drawing() for variant, level in outermost_levels(plan).items()}


def outermost_levels(plan: Plan) -> dict[Variant, "Level"]:
    """The plain one; one with the shape arithmetic, if there is any; and one with the backward pass, if small."""
    graph, program = plan.graph, plan.full_graph
    order = list(dict.fromkeys([*topological(graph), *graph.nodes]))
    constants = constant_nodes(graph)
    arithmetic = shape_arithmetic(plan, order, constants)
    made: dict[Variant, Outline] = {"plain": Outline(plan, graph, order, constants | arithmetic)}
    if arithmetic:
        made["shapes"] = Outline(plan, graph, order, constants)
    if plan.backward and len(program.nodes) <= _MOST_NODES_DRAWN_WITH_THEIR_GRADIENTS:
        made["backward"] = Outline(plan, program, [*order, *plan.backward.nodes], constants)
    return {variant: Level(outline, outline.whole) for variant, outline in made.items()}


class Outline:
    """What all levels of one drawing share.

    held: the tensors that are listed in their readers' boxes. guests: the folded nodes, by the node whose box has them.
    """

    def __init__(self, plan: Plan, graph: Graph, order: Sequence[Node], folded: set[Node]) -> None:
        self.plan, self.graph, self.folded = plan, graph, folded
        self.held = {*graph.weights, *(node.outputs[0] for node in folded)}
        self.parents: dict[Node, list[Node]] = {}
        for node in order:
            if node not in folded:
                self.parents[node] = [
                    writer for name in node.reads if (writer := graph.writer.get(name)) in self.parents
                ]
        drawn = list(self.parents)
        has_groups = len(drawn) > _MOST_NODES_LEFT_UNGROUPED and graph is plan.graph
        self.whole = Group(Module(""), drawn, grouped(drawn, self.parents) if has_groups else drawn)
        self.guests: dict[Node, list[Node]] = {}
        hosts: dict[Node, Node] = {}
        for node in (node for node in reversed(order) if node in folded):
            readers = (hosts.get(reader, reader) for reader in graph.readers[node.outputs[0]])
            if host := next((reader for reader in readers if reader not in folded), None):
                hosts[node] = host
                self.guests.setdefault(host, []).append(node)

    @cached_property
    def ports(self) -> dict[str, list[tuple[Node, int]]]:
        """By tensor: the inputs of drawn nodes that it leads to."""
        ports: dict[str, list[tuple[Node, int]]] = {}
        for node in self.whole.nodes:
            for index, tensor in enumerate(node.reads):
                ports.setdefault(tensor, []).append((node, index))
        return ports

    def room_for_values(self, tensor: str) -> float:
        """How wide the elements of a tiny tensor are, after a word such as "grad". 0 for any other."""
        info = self.plan.info(tensor)
        has_room = len(self.graph.nodes) <= _MOST_NODES_WITH_ROOM_FOR_VALUES and is_tiny(info.shape)
        words = 2 if tensor in self.plan.streams else 1
        return _WORD_WIDTH * words + _ELEMENT_WIDTH * (info.elements or 0) if has_room else 0


class Level:
    """The outermost graph, or the inside of a group. `inner` has the levels of the groups in it, in order."""

    def __init__(self, outline: Outline, group: Group, *, in_a_module: bool = False) -> None:
        self.outline, self.group, self.in_a_module = outline, group, in_a_module
        self.laid_out: Drawing | None = None
        self.parts = sectioned(group.parts, outline.parents)
        self.inner = [
            Level(outline, part, in_a_module=in_a_module or not part.rows)
            for part in self.parts
            if isinstance(part, Group)
        ]

    def drawing(self) -> Drawing:
        if self.laid_out is None:
            lay_out(drawing := _Sketch(self).drawing)
            self.laid_out = drawing
        return self.laid_out

    def own_nodes(self) -> list[Node]:
        """Those that lie in no group inside it, and the nodes that are folded into them."""
        nodes, guests = [part for part in self.parts if isinstance(part, Node)], self.outline.guests
        return nodes + [guest for node in nodes if node in guests for guest in guests[node]]

    def own_weights(self) -> list[str]:
        held = self.outline.held
        return [name for part in self.parts if isinstance(part, Node) for name in part.reads if name in held]

    def down_to(self, node: Node | None) -> Iterator["Level"]:
        """Itself, and the levels inside it that hold a node."""
        level: Level | None = self
        while level:
            yield level
            level = next((inner for inner in level.inner if node in inner.group.nodes), None)

    def family(self) -> str:
        """Its colour: that of a layer if it has one, or else the commonest."""
        families = Counter(registry.find(node).family for node in self.group.nodes)
        return "layer" if families["layer"] else families.most_common(1)[0][0]


class _Sketch:
    """Makes the `drawing` of one level, in which nothing has a position yet."""

    def __init__(self, level: Level) -> None:
        self.drawing = Drawing()
        self._outline = outline = level.outline
        self._plan, self._graph = outline.plan, outline.graph
        self._is_outermost = level.group is outline.whole
        self._boxes: dict[Node, Box] = {}  # For a node in a group, that of the group.
        self._ways_in: dict[str, Box] = {}
        self._edges: dict[tuple[Box, Box, str], Edge] = {}
        self._labelled: set[tuple[Box, Box]] = set()
        for name in self._graph.inputs if self._is_outermost else ():
            self._source_of(name)
        inner = iter(level.inner)
        for part in level.parts:
            box = self._node_box(part, level.in_a_module) if isinstance(part, Node) else _group_box(next(inner))
            self._boxes |= dict.fromkeys(nodes_of(part), box)
            self.drawing.boxes.append(box)
        for node, box in self._boxes.items():
            for index, tensor in enumerate(node.reads):
                if tensor and tensor not in outline.held:
                    source = self._source_of(tensor)
                    if source is not box or not box.level:
                        self._join(source, box, tensor).ports.append((node, index))
        if self._is_outermost:
            self._add_outputs()
        else:
            self._add_exits()
        self.drawing.boxes[:0] = self._ways_in.values()

    def _node_box(self, node: Node, in_a_module: bool) -> Box:
        plan, outline = self._plan, self._outline
        family = registry.find(node).family if plan.phase_of(node) == "forward" else "gradient"
        name = "/".join(node.name.split("/")[-2:]) if in_a_module else node.name
        members = [node, *outline.guests.get(node, ())]
        box = Box("node", node.name, short_name(node.op), [short_name(name)], family, members)
        if node.is_own(VIEW):
            box.title = short_name(f"{short_name(node.inputs[0], _LONGEST_CHIP_NAME)}[{node.attributes['region']}]")
        if node.domain == GRADIENT_DOMAIN and not plan.streams:
            box.beside = self._boxes.get(plan.graph.by_name[str(node.origin)])
        box.weights = [tensor for tensor in node.reads if tensor in outline.held]
        listed = box.weights if len(box.weights) <= _MOST_CHIPS else box.weights[: _MOST_CHIPS - 1]
        for tensor in listed:
            self._add_chip(box, tensor)
        if len(listed) < len(box.weights):
            box.lines.append(f"+ {len(box.weights) - len(listed)} more")
        return box

    def _add_chip(self, box: Box, tensor: str) -> None:
        """A tiny weight has a line for its value, and one for its gradient."""
        plan, room = self._plan, self._outline.room_for_values(tensor)
        if tensor not in plan.graph.weights or tensor in plan.graph.constants:
            box.lines.append(_constant_chip(plan, tensor))
            return
        name = short_name(_last_part(tensor), _LONGEST_CHIP_NAME)
        box.lines.append(f"{name} {shape_text(plan.info(tensor).shape)}")
        if room and is_float(plan.info(tensor).dtype) and box.family != "gradient":
            box.numbered.append((len(box.lines) - 1, tensor, name))
            box.lines += [""] * bool(plan.backward)
            box.least_width = max(box.least_width, room + text_width(name, 10.5))

    def _source_of(self, tensor: str) -> Box:
        if (writer := self._graph.writer.get(tensor)) in self._boxes:
            return self._boxes[writer]
        if tensor not in self._ways_in:
            self._ways_in[tensor] = (
                Box("input", tensor, short_name(tensor)) if self._is_outermost else Box("entry", tensor)
            )
        return self._ways_in[tensor]

    def _add_outputs(self) -> None:
        graph, backward = self._graph, self._plan.backward
        pairs = zip(graph.outputs, graph.output_tensors, strict=True)
        boxes = [Box("output", tensor, short_name(label)) for label, tensor in pairs]
        if backward and graph is self._plan.full_graph:
            boxes += (Box("output", name, short_name(name), family="gradient") for name in _results(backward, graph))
        for box in boxes:
            self._join(self._source_of(box.name), box, box.name)
        self.drawing.boxes += boxes

    def _add_exits(self) -> None:
        outputs = set(self._graph.output_tensors)
        for node, box in self._boxes.items():
            for tensor in (name for name in node.outputs if self._graph.writer.get(name) is node):
                outside = [port for port in self._outline.ports.get(tensor, ()) if port[0] not in self._boxes]
                if outside or tensor in outputs:
                    self.drawing.boxes.append(gate := Box("exit", tensor))
                    self._join(box, gate, tensor).ports = outside

    def _join(self, source: Box, target: Box, tensor: str) -> Edge:
        if (key := (source, target, tensor)) not in self._edges:
            edge = self._edges[key] = Edge(source, target, tensor)
            if target.family == "gradient":
                edge.way = "up" if source.family == "gradient" else "across"
            is_parallel = (source.level or target.level) and (source, target) in self._labelled
            if (
                target.kind not in ("exit", "section")
                and edge.way != "across"
                and not (is_parallel or _is_task(target))
            ):
                self._make_room_for_a_label(edge)
                self._labelled.add((source, target))
            self.drawing.edges.append(edge)
        return self._edges[key]

    def _make_room_for_a_label(self, edge: Edge) -> None:
        """It has the shape and the counter, and above them the value of a tiny tensor."""
        info, room = self._plan.info(edge.tensor), self._outline.room_for_values(edge.tensor)
        shape = shape_label(info.shape, self._plan.dims.names.of(self._plan.primal(edge.tensor)))
        counter = f"C 0 + R {info.elements or 0} ≤ P {info.elements or 0}"
        edge.label_width = round(max(text_width(shape, 10), text_width(counter, 9.5), room))
        edge.label_height += _LINE_HEIGHT * bool(room)


def _group_box(level: Level) -> Box:
    (name, kind), size = level.group.module, count(len(level.group.nodes), "node")
    if level.group.rows:
        return Box("section", name, size, level=level)
    lines = [" · ".join(filter(None, [short_name(kind), size]))]
    return Box("group", name, short_name(name), lines, level.family(), level=level)


def _results(backward: BackwardPass, graph: Graph) -> list[str]:
    gradients = (backward.gradients.get((name, 0)) for name in backward.wrt)
    return [gradient for gradient in gradients if gradient and gradient not in graph.readers]


def _constant_chip(plan: Plan, tensor: str) -> str:
    info = plan.info(tensor)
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
