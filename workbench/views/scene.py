"""What the browser is sent: the graph by numbers, its drawings, and the steps. See the viewer's scene.ts."""

import base64
import json
import zlib
from functools import lru_cache

from workbench.graph.node import Node
from workbench.scheduler.orders import Order
from workbench.text import shape_text
from workbench.tuning import few_collections
from workbench.views.drawing.describing import described
from workbench.views.numbering import Json
from workbench.views.subjects.inner import branches
from workbench.views.subjects.subject import Subject

_MOST_NODES_AT_ONCE, _MOST_STEPS_AT_ONCE = 2000, 4000
_shape_text = lru_cache(maxsize=1024)(shape_text)


class Scene:
    """`content` is packed, and `drawing` is the one that is shown first.

    One that `is_whole` leaves nothing to ask for but values. That of a large run has the graph, and the layout of the
    place where it opens. The browser asks for the steps and the other places: see paging.py.
    """

    def __init__(self, subject: Subject, *, whole: bool = False) -> None:
        self._subject, self._plan = subject, subject.plan
        program = self._plan.full_graph
        is_small = len(self._plan.graph.nodes) <= _MOST_NODES_AT_ONCE and subject.last <= _MOST_STEPS_AT_ONCE
        self.is_whole = whole or is_small
        with few_collections():
            self._numbers, levels = subject.numbers, subject.levels
            self.drawing = levels["plain"].drawing()
            self._folded = dict.fromkeys(levels["plain"].outline.folded, "plain")
            self._folded |= dict.fromkeys(levels.get("shapes", levels["plain"]).outline.folded, "always")
            steps = {"run": subject.steps(subject.first)} if self.is_whole else self._first_page()
            self.content = packed({
                "title": program.name,
                "first": subject.first,
                "order": _order(subject.recording.order),
                "nodes": list(map(self._node, program.nodes)),
                "ports": [self._port(*port) for port in self._numbers.ports],
                "tensors": list(map(self._tensor, self._numbers.tensors)),
                "drawings": {
                    variant: described(level, self._numbers, whole=self.is_whole) for variant, level in levels.items()
                },
                **steps,
                **subject.particulars(),
            })  # fmt: skip

    def _first_page(self) -> Json:
        """No step yet, but the findings and the node to open on, which is laid out now to save a round trip."""
        subject, graph = self._subject, self._plan.graph
        step, selection = subject.opening()
        firing = subject.trace(step).recording.firings[subject.trace(step).step]
        name = selection or (firing and (firing.node.origin or firing.node.name)) or ""
        node = graph.by_name.get(name) or subject.levels["plain"].group.nodes[-1 if step > 0 else 0]
        for level in subject.levels["plain"].down_to(node):
            level.drawing()
        paged = {"last": subject.last, "opensAt": self._numbers.nodes[node.name]}
        return {"run": subject.steps(subject.last + 1), "paged": paged}

    def _node(self, node: Node) -> Json:
        numbers = self._numbers
        facts: Json = {
            "name": node.name,
            "op": node.op,
            "backward": self._plan.phase_of(node) == "backward",
            "origin": numbers.nodes.get(node.origin or "", -1),
            "outputs": [numbers.tensors[name] for name in node.outputs if name in numbers.tensors],
        }
        if (node.attributes or node.body) and node.origin is None and (bodies := branches(node)):
            facts["branches"] = len(bodies)
        if node in self._folded:
            facts["folded"] = self._folded[node]
        return facts

    def _port(self, node: str, index: int) -> list[int]:
        tensor = self._plan.full_graph.by_name[node].reads[index]
        return [self._numbers.nodes[node], index, self._numbers.tensors[tensor], self._plan.info(tensor).elements or 0]

    def _tensor(self, name: str) -> Json:
        plan, primal = self._plan, self._plan.primal(name)
        facts: Json = {"name": name, "shape": _shape_text(plan.info(name).shape)}
        if primal != name and plan.backward:
            facts |= {
                "primal": self._numbers.tensors[primal],
                "whole": plan.backward.gradients.get(plan.backward.primals[name]) == name,
                "iteration": plan.backward.primals[name][1],
            }
        if name in self._numbers.parts_on_edge:
            facts["sharesEdge"] = True
        if name in self._subject.recording.sources:
            facts["fed"] = True
        if name in plan.streams:
            facts["stream"] = True
        return facts


def _order(order: Order) -> Json:
    return {"policy": order.policy, "reason": order.reason, "workers": order.workers, "measured": bool(order.measured)}


def as_text(content: bytes) -> str:
    return base64.b64encode(content).decode()


def packed(content: Json) -> bytes:
    return zlib.compress(json.dumps(content, separators=(",", ":"), allow_nan=False, check_circular=False).encode(), 1)
