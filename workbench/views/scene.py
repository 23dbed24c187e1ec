"""What the browser is sent: the graph by numbers, its drawings, and the steps. See the viewer's scene.ts."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from workbench import events
from workbench.findings import Finding, root_cause_first
from workbench.graph.graph import Graph
from workbench.text import printable
from workbench.trace.changes import Change, ChangeTable, change_table
from workbench.views.drawing import Box, Drawing, Edge, draw
from workbench.views.labels import shape_label
from workbench.views.layout import lay_out
from workbench.views.narration import narrate
from workbench.views.statistics import norm, portable
from workbench.views.subject import Subject

Json = dict[str, Any]

_MOST_NODES_DRAWN_WITH_THEIR_GRADIENTS = 90


class Scene:
    """Numbers the nodes, ports and tensors of one recording, and describes it in those numbers."""

    def __init__(self, subject: Subject) -> None:
        self._plan = plan = subject.plan
        program = plan.program
        self.nodes = {node.name: index for index, node in enumerate(program.nodes)}
        names = dict.fromkeys((*program.sources, *program.writer, *program.readers, *program.output_tensors))
        self.tensors = {name: index for index, name in enumerate(names)}
        ports = ((node.name, index) for node in program.nodes for index, name in enumerate(node.reads) if name)
        self.ports = {port: index for index, port in enumerate(ports)}
        self.drawing = lay_out(draw(plan, plan.graph))

    def describe(self, subject: Subject) -> Json:
        plan, program = self._plan, self._plan.program
        drawings = [self.drawing]
        if plan.backward and len(program.nodes) <= _MOST_NODES_DRAWN_WITH_THEIR_GRADIENTS:
            drawings.append(lay_out(draw(plan, program)))
        return {
            "title": program.name,
            "first": subject.first,
            "planned": {phase: len(nodes) for phase, nodes in plan.passes.items()} if subject.last >= 0 else {},
            "nodes": [self._node(program, name) for name in self.nodes],
            "ports": [self._port(program, *port) for port in self.ports],
            "tensors": [self._tensor(subject, name) for name in self.tensors],
            "drawings": list(map(self._drawing, drawings)),
            "run": self.steps(subject, subject.first),
        }

    def steps(self, subject: Subject, start: int) -> Json:
        """The steps from `start` on, and all findings so far."""
        table = change_table(subject.recording)
        logs = subject.events_by_step(start)
        changes: list[list[Any]] = [[] for _ in logs]
        for change in table.rows[bisect_left(table.rows, start, key=lambda row: row.step) :]:
            if change.step <= subject.last:
                changes[change.step - start].append(self._change(table, change))
        return {
            "start": start,
            "steps": [self._step(subject, log, rows) for log, rows in zip(logs, changes, strict=True)],
            "ended": subject.last in (-1, subject.recording.end),
            "findings": [self._finding(step, finding) for step, finding in findings_with_steps(subject)],
        }

    def _node(self, program: Graph, name: str) -> Json:
        node = program.by_name[name]
        return {
            "name": name,
            "op": node.op,
            "backward": self._plan.phase_of(node) == "backward",
            "origin": self.nodes.get(node.origin or "", -1),
            "outputs": [self.tensors[output] for output in node.outputs if output in self.tensors],
        }

    def _port(self, program: Graph, node: str, index: int) -> list[int]:
        tensor = program.by_name[node].reads[index]
        return [self.nodes[node], index, self.tensors[tensor], self._plan.info(tensor).elements or 0]

    def _tensor(self, subject: Subject, name: str) -> Json:
        plan, primal = self._plan, self._plan.primal(name)
        described: Json = {"name": name}
        if primal != name and plan.backward:
            is_whole = plan.backward.gradients.get(plan.backward.primals[name]) == name
            described |= {
                "primal": self.tensors[primal],
                "whole": is_whole,
                "iteration": plan.backward.primals[name][1],
            }
        if name in subject.recording.sources:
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
        tensors = box.weights if box.members else [box.name]
        return {
            "kind": box.kind,
            "name": box.name,
            "title": box.title,
            "lines": box.lines,
            "family": box.family,
            "members": [self.nodes[node.name] for node in box.members],
            "tensors": [self.tensors[name] for name in tensors],
            "frame": [round(box.x - box.width / 2), round(box.y - box.height / 2), box.width, box.height],
        }

    def _edge(self, edge: Edge, boxes: dict[Box, int]) -> Json:
        return {
            "source": boxes[edge.source],
            "target": boxes[edge.target],
            "tensor": self.tensors[edge.tensor],
            "port": self.ports[edge.port[0].name, edge.port[1]] if edge.port else -1,
            "points": [round(value) for point in edge.points for value in point],
            "label": edge.label and [round(edge.label[0]), round(edge.label[1]), edge.label_width],
            "long": edge.is_long,
        }

    def _step(self, subject: Subject, log: Sequence[events.Event], changes: list[Any]) -> Json:
        step: Json = {
            "phase": log[0].phase if log else "dims",
            "text": narrate(self._plan, log),
            "log": [printable(event.describe()) for event in log],
            "changes": changes,
        }
        for event in log:
            if isinstance(event, events.AxesNamed):
                step["up"] = event.direction == "up"
            elif isinstance(event, events.Fired | events.Failed):
                step["node"] = self.nodes[event.node]
            if isinstance(event, events.Fired):
                step["seconds"] = round(event.seconds, 7)
                if event.phase == "backward":
                    values = ((output.tensor, subject.recording.load((output.tensor, 0))) for output in event.outputs)
                    changes += [["norm", self.tensors[name], None, portable(norm(value))] for name, value in values]
        return step

    def _change(self, table: ChangeTable, change: Change) -> list[Any]:
        step, entity, field, old, new = change
        if isinstance(entity, tuple):
            return [field, self.ports[entity], old, new]
        if field in ("state", "fired"):
            return [field, self.nodes[entity], old, new]
        if field == "progress":
            return [field, int(entity == "backward"), old, new]
        if field in ("shape", "axes"):
            old, new = (_label(table, entity, at) for at in (step - 1, step))
            return ["label", self.tensors[entity], old, new]
        return [field, self.tensors[entity], old, new]

    def _finding(self, step: int, finding: Finding) -> Json:
        return {
            "step": step,
            "kind": finding.kind,
            "severity": finding.severity,
            "message": finding.message,
            "details": finding.details,
            "phase": finding.phase,
            "node": self.nodes.get(finding.node or "", -1),
            "tensor": self.tensors.get(finding.tensor or "", -1),
            "path": [self.tensors[name] for name in finding.path if name in self.tensors],
            "waiting": [self.nodes[name] for name in finding.waiting if name in self.nodes],
        }


def findings_with_steps(subject: Subject) -> list[tuple[int, Finding]]:
    """Root cause first, each with the step at which it is best seen."""
    steps = {id(finding): subject.last if finding.severity == "error" else -1 for finding in subject.plan.dims.findings}
    findings = subject.plan.dims.findings
    for event in subject.recording.found:
        if event.step <= subject.last:
            findings.append(event.finding)
            made = subject.recording.written_at(event.finding.tensor or "") if event.finding.kind == "nonfinite" else []
            steps[id(event.finding)] = made[0] if len(made) == 1 else event.step
    return [(steps[id(finding)], finding) for finding in root_cause_first(findings)]


def _label(table: ChangeTable, tensor: str, step: int) -> str:
    shape = table.at(tensor, "shape", step)
    return "" if shape is None else shape_label(shape, table.at(tensor, "axes", step))
