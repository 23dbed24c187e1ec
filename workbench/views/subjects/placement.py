"""A placement. Its steps are its decisions."""

import re
from collections.abc import Hashable
from functools import cached_property
from typing import Any

from workbench.dims.dims import infer_dims
from workbench.findings import Finding
from workbench.graph.graph import Graph
from workbench.graph.names import Namespace
from workbench.graph.node import Node
from workbench.planning.placement.heft import Decision
from workbench.planning.placement.placing import Placement
from workbench.text import count, duration, listing, number, printable, quoted
from workbench.trace.trace import Trace
from workbench.views.drawing.draw import TASK_DOMAIN
from workbench.views.labels import shape_label, short_name
from workbench.views.numbering import Json
from workbench.views.subjects.subject import Subject, without_a_run

_MOST_TASKS_EXPLAINED = 6


class PlacementSubject(Subject):
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._lanes = {backend: index for index, backend in enumerate(placement.backends)}
        if placement.trace:
            recording = placement.trace.recording
            self._nodes = {event.task: str(event.node) for event in placement.events}
        else:
            tasks = dict.fromkeys(
                [*(e.task for e in placement.events), *(t for d in placement.dependencies for t in d)]
            )
            unused = Namespace(())
            self._nodes = {task: unused.fresh(str(task)) for task in tasks}
            recording = without_a_run(infer_dims(_task_graph(placement, self._nodes)))
        super().__init__(recording, len(placement.events), placement)

    @property
    def first(self) -> int:
        return 0

    def trace(self, step: int) -> Trace:
        return self._placement.trace or Trace(self.recording, 0)

    def findings(self) -> list[tuple[int, Finding]]:
        refused = {self._nodes[event.task]: event.step for event in self._placement.events if event.backend is None}
        return [(refused.get(finding.node or "", self.last), finding) for finding in self._placement.findings]

    def why(self, node: Node, step: int) -> list[str]:
        return [self._sentence(decision) for decision in self._decisions.get(node.name, ())[:_MOST_TASKS_EXPLAINED]]

    @cached_property
    def _decisions(self) -> dict[str, list[Decision]]:
        """By the name of their node."""
        found: dict[str, list[Decision]] = {}
        for event in self._placement.events:
            found.setdefault(self._nodes[event.task], []).append(event)
        return found

    def particulars(self) -> Json:
        placement = self._placement
        return {
            "planned": {"forward": self.last},
            "placement": {
                "backends": [printable(str(backend)) for backend in placement.backends],
                "inSeconds": placement.graph is not None,
                "simulated": placement.simulated,
                "decisions": list(map(self._decision, placement.events)),
            },
        }

    def _has_ended(self) -> bool:
        return True

    def _steps(self, start: int, worded: bool) -> list[Json]:
        nodes, axes = self.numbers.nodes, self.plan.dims.names.of
        shapes = ((index, name, self.plan.info(name).shape) for name, index in self.numbers.tensors.items())
        changes: list[list[Any]] = [
            ["label", index, "", shape_label(shape, axes(self.plan.primal(name)))]
            for index, name, shape in shapes
            if shape is not None
        ]
        tasks = set(self._nodes.values())
        changes += [["state", index, "waiting", "done"] for name, index in nodes.items() if name not in tasks]
        text = "Nothing is placed yet. Tasks go in order of rank: the time that is left from their start to the end."
        steps: list[Json] = [{"phase": "forward", "words": {"text": text, "log": []}, "lines": 0, "changes": changes}]
        states: dict[int, str] = {}
        for event in self._placement.events:
            node = nodes[self._nodes[event.task]]
            before, states[node] = states.get(node, "waiting"), "failed" if event.backend is None else "done"
            steps.append({
                "phase": "forward",
                "words": {"text": self._sentence(event), "log": [printable(event.describe())]},
                "lines": 1,
                "changes": [["state", node, before, states[node]]],
                "node": node,
            })  # fmt: skip
        return steps[start:]

    def _sentence(self, event: Decision) -> str:
        time = duration if self._placement.graph else number
        task = f"{'' if self._placement.graph else 'Task '}{quoted(short_name(str(event.task), 40))}"
        if event.backend is None:
            return printable(f"No backend takes {task}: {'; '.join(map(str, event.offers))}.")
        others = listing(
            f"{offer.backend} {'refuses' if offer.finish is None else f'would finish at {time(offer.finish)}'}"
            for offer in event.offers
            if offer.backend != event.backend
        )
        finish = time(self._placement.slots[event.task].finish)
        sent = f" That takes {count(len(event.transfers), 'transfer')}." if event.transfers else ""
        return printable(f"{task} goes to {event.backend}, to finish at {finish}{others and f'; {others}'}.{sent}")

    def _decision(self, event: Decision) -> Json:
        lanes = self._lanes
        iteration = event.node and re.match(r"\[(\d+)\]", str(event.task).removeprefix(event.node))
        return {
            "task": str(event.task),
            "node": self.numbers.nodes[self._nodes[event.task]],
            "iteration": int(iteration[1]) if iteration else 0,
            "lane": lanes.get(event.backend, -1),
            "offers": [
                {"lane": lanes[offer.backend], "start": offer.start, "finish": offer.finish, "reason": offer.reason}
                | {"simulated": offer.simulated}
                for offer in event.offers
            ],
            "transfers": [
                [lanes.get(sent.source_backend, -1), sent.start, lanes.get(sent.target_backend, -1), sent.finish]
                for sent in event.transfers
            ],
        }


def _task_graph(placement: Placement, names: dict[Hashable, str]) -> Graph:
    """`wb.heft` has tasks and no model, so one is made up for the drawing."""
    parents: dict[Hashable, list[str]] = {task: [] for task in names}
    for parent, child in placement.dependencies:
        parents[child].append(names[parent])
    nodes = (Node(name, "Task", tuple(parents[task]), (name,), domain=TASK_DOMAIN) for task, name in names.items())
    return Graph(name="tasks", nodes=tuple(nodes))
