"""What the browser is sent: the graph by numbers, its drawings, and the steps. See the viewer's scene.ts."""

import base64
import json
import zlib

from workbench.graph.node import Node
from workbench.scheduler.orders import Order
from workbench.text import shape_text
from workbench.tuning import few_collections
from workbench.views.drawing.boxes import Box, Drawing, Edge
from workbench.views.drawing.draw import drawings
from workbench.views.numbering import Json
from workbench.views.subjects.inner import branches
from workbench.views.subjects.subject import Subject

_MOST_STEPS_WORDED_AT_ONCE = 4000


class Scene:
    """`content` is packed, and `drawing` is the one that is shown first. A `whole` one leaves no words to ask for."""

    def __init__(self, subject: Subject, *, whole: bool = False) -> None:
        self._subject, self._plan, self._numbers = subject, subject.plan, subject.numbers
        program = self._plan.full_graph
        with few_collections():
            drawn = drawings(self._plan)
            self.drawing = drawn["plain"]
            worded = whole or subject.last - subject.first <= _MOST_STEPS_WORDED_AT_ONCE
            self.content = packed({
                "title": program.name,
                "first": subject.first,
                "order": _order(subject.recording.order),
                "nodes": list(map(self._node, program.nodes)),
                "ports": [self._port(*port) for port in self._numbers.ports],
                "tensors": list(map(self._tensor, self._numbers.tensors)),
                "drawings": {variant: self._drawing(drawing) for variant, drawing in drawn.items()},
                "run": subject.steps(subject.first, worded=worded),
                **subject.particulars(),
            })  # fmt: skip

    def _node(self, node: Node) -> Json:
        return {
            "name": node.name,
            "op": node.op,
            "backward": self._plan.phase_of(node) == "backward",
            "origin": self._numbers.nodes.get(node.origin or "", -1),
            "outputs": [self._numbers.tensors[name] for name in node.outputs if name in self._numbers.tensors],
            **({"branches": len(bodies)} if node.origin is None and (bodies := branches(node)) else {}),
        }

    def _port(self, node: str, index: int) -> list[int]:
        tensor = self._plan.full_graph.by_name[node].reads[index]
        return [self._numbers.nodes[node], index, self._numbers.tensors[tensor], self._plan.info(tensor).elements or 0]

    def _tensor(self, name: str) -> Json:
        plan, primal = self._plan, self._plan.primal(name)
        described: Json = {"name": name, "shape": shape_text(plan.info(name).shape)}
        if primal != name and plan.backward:
            described |= {
                "primal": self._numbers.tensors[primal],
                "whole": plan.backward.gradients.get(plan.backward.primals[name]) == name,
                "iteration": plan.backward.primals[name][1],
            }
        if name in self._numbers.parts_on_edge:
            described["sharesEdge"] = True
        if name in self._subject.recording.sources:
            described["fed"] = True
        if name in plan.streams:
            described["stream"] = True
        return described

    def _drawing(self, drawing: Drawing) -> Json:
        numbers = {box: index for index, box in enumerate(drawing.boxes)}
        return {
            "width": drawing.width,
            "height": drawing.height,
            "boxes": list(map(self._box, drawing.boxes)),
            "edges": [self._edge(edge, numbers) for edge in drawing.edges],
        }

    def _box(self, box: Box) -> Json:
        width, height = box.width, box.height
        return {
            "kind": box.kind,
            "name": box.name,
            "title": box.title,
            "lines": box.lines,
            "family": box.family,
            "members": [self._numbers.nodes[node.name] for node in box.members],
            "tensors": [self._numbers.tensors[n] for n in (box.weights if box.members or box.inside else [box.name])],
            "frame": [round(box.x - width / 2), round(box.y - height / 2), width, height],
            **({"inside": self._drawing(box.inside)} if box.inside else {}),
        }

    def _edge(self, edge: Edge, boxes: dict[Box, int]) -> Json:
        return {
            "source": boxes[edge.source],
            "target": boxes[edge.target],
            "tensor": self._numbers.tensors[edge.tensor],
            "ports": [self._numbers.ports[node.name, index] for node, index in edge.ports],
            "points": [round(value) for point in edge.points for value in point],
            "label": edge.label and [round(edge.label[0]), round(edge.label[1]), edge.label_width],
            "long": edge.is_long,
        }


def _order(order: Order) -> Json:
    return {"policy": order.policy, "reason": order.reason, "workers": order.workers, "measured": bool(order.measured)}


def as_text(content: bytes) -> str:
    return base64.b64encode(content).decode()


def packed(content: Json) -> bytes:
    return zlib.compress(json.dumps(content, separators=(",", ":"), allow_nan=False, check_circular=False).encode(), 1)
