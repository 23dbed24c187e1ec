"""What a box or an edge says at a step, and in which colours."""

import math
from bisect import bisect_right
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from workbench.autodiff.operators import SEED, added
from workbench.graph.iterations import Value
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.regions import VIEW
from workbench.text import number
from workbench.trace.changes import change_table
from workbench.views.drawing.boxes import Box, Edge
from workbench.views.labels import is_tiny, shape_label, short_name
from workbench.views.statistics import is_numeric, norm
from workbench.views.subjects.subject import Subject
from workbench.views.terms import numbers_text

INK, MUTED, PAPER, SHADE = "#1f2328", "#57606a", "#ffffff", "#f6f8fa"
FORWARD, BACKWARD, GOOD, ERROR = "#0b62d6", "#bc4c00", "#1a7f37", "#cf222e"
_TINTS = {FORWARD: "#ddebff", BACKWARD: "#ffe8d1", ERROR: "#ffe3e3"}
_MARKS = {"done": ("✓", GOOD), "ready": ("▶", FORWARD), "stalled": ("‖", ERROR), "failed": ("✖", ERROR)}


class Line(NamedTuple):
    text: str
    colour: str = MUTED


class BoxLook(NamedTuple):
    title: str
    lines: list[Line]
    colour: str
    fill: str
    is_active: bool


class EdgeLook(NamedTuple):
    lines: list[Line]
    colour: str
    is_reversed: bool = False  # A gradient has come back along it.


class Looks:
    """The graph and its shapes, which costs nothing however long the run is."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._recording, self._plan = subject, subject.recording, subject.plan

    def box(self, box: Box, step: int) -> BoxLook:
        mark, colour = self._state(box, step) if box.kind == "node" else ("", MUTED)
        return BoxLook(f"{box.title} {mark}".rstrip(), [Line(text) for text in box.lines if text], colour, SHADE, False)

    def edge(self, edge: Edge, step: int) -> EdgeLook:
        return EdgeLook([Line(self._shape(edge.tensor, step))], MUTED)

    def _state(self, box: Box, step: int) -> tuple[str, str]:
        return "", MUTED

    def _shape(self, tensor: str, step: int) -> str:
        return shape_label(self._plan.info(tensor).shape, self._plan.dims.names.of(tensor))


class LooksWithStates(Looks):
    """Also the state of each node. That is all that a saved notebook may hold."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._table = change_table(subject.recording)

    def _state(self, box: Box, step: int) -> tuple[str, str]:
        return _MARKS.get(self._table.at(box.name, "state", step), ("", MUTED))

    def _shape(self, tensor: str, step: int) -> str:
        return shape_label(self._table.at(tensor, "shape", step), self._table.at(tensor, "axes", step))


class LooksWithNumbers(LooksWithStates):
    """Also the node that has just fired, counters, tiny values and gradients.

    scalars_only: there is room for no other tensor's elements.
    """

    def __init__(self, subject: Subject, *, scalars_only: bool = False) -> None:
        super().__init__(subject)
        self._scalars_only = scalars_only
        self._texts: dict[tuple[Value, ...], str] = {}
        self._blamed = [(at, found.node) for at, found in subject.findings() if found.severity == "error"]

    def box(self, box: Box, step: int) -> BoxLook:
        look = super().box(box, step)
        if box.kind != "node":
            return look._replace(lines=[*look.lines, *self._sum(box.name, step)]) if box.kind == "input" else look
        lines = list(look.lines)
        for index, tensor in reversed(list(enumerate(box.weights[: len(lines) - 1], start=1))):
            is_listed = index < len(lines) - 1 or len(box.weights) == index  # The last line may count the rest.
            if is_listed and tensor in self._plan.graph.weights and tensor not in self._plan.graph.constants:
                name = short_name(tensor, 14)
                if self._is_written_out((tensor, 0)) and (text := self._numbers((tensor, 0))):
                    lines[index] = Line(f"{name} = {text}", FORWARD)
                lines[index + 1 : index + 1] = self._whole_gradient((tensor, 0), box.members[0], step)
        lines += [line for result in box.members[0].outputs for line in self._sum(result, step)]
        colour = ERROR if any(at <= step and node == box.name for at, node in self._blamed) else look.colour
        if (firing := self.fired(step)) is None or self.host(firing) != box.name:
            return look._replace(lines=lines, colour=colour, fill=_TINTS[ERROR] if colour == ERROR else SHADE)
        colour = colour if colour == ERROR else FORWARD if self._plan.phase_of(firing) == "forward" else BACKWARD
        return BoxLook(look.title, lines, colour, _TINTS[colour], True)

    def edge(self, edge: Edge, step: int) -> EdgeLook:
        tensor = edge.tensor
        lines = [Line(self._shape(tensor, step))]
        if step < 0:
            return EdgeLook(lines, MUTED)
        gradient, colour = [], MUTED
        if value := self._carried(edge, step):
            colour = FORWARD
            if self._is_written_out(value) and (text := self._numbers(value)):
                lines = [Line(text, FORWARD)]
            if tensor in self._plan.streams:
                lines = [lines[0]._replace(text=f"iter. {value[1]}: {lines[0].text}")]
            gradient = self._handed_back(value, edge, step)
        counter = self._counter(edge, step)
        colour = ERROR if counter.colour == ERROR else BACKWARD if gradient else colour
        return EdgeLook([*lines, *gradient, counter], colour, bool(gradient))

    def fired(self, step: int) -> Node | None:
        firing = self._recording.firings[step] if step > 0 else None
        return firing.node if firing else None

    def host(self, node: Node) -> str | None:
        """The forward node that a firing is shown on. A sum of parts is shown on its edges alone."""
        if self._plan.phase_of(node) == "forward":
            return node.name
        return node.origin if node.domain == GRADIENT_DOMAIN else None

    def _state(self, box: Box, step: int) -> tuple[str, str]:
        """Once the backward pass has come to a node, the state of its gradient."""
        states = {self._table.at(node.name, "state", step) for node in self._subject.gradient_nodes.get(box.name, ())}
        state = next((state for state in ("failed", "stalled", "ready") if state in states), None)
        if state in ("failed", "stalled"):
            return _MARKS[state]
        return ("◀", BACKWARD) if state else ("✓", BACKWARD) if states == {"done"} else super()._state(box, step)

    def _counter(self, edge: Edge, step: int) -> Line:
        if not edge.ports:
            return Line(f"P {self._table.at(edge.tensor, 'produced', step)[0]}")
        node, index = edge.ports[0]
        counter = next(each for each in self._table.counters(node, step) if each.input == index)
        colour = ERROR if self._table.at((node.name, index), "stuck", step) else MUTED
        if self._table.at(node.name, "state", step) == "done":
            return Line(f"consumed {counter.consumed} of {counter.produced}", colour)
        if not counter.required:  # With no elements to wait for, only the tokens tell.
            return Line(str(counter), colour)
        sign = "≤" if counter.satisfied else ">"
        return Line(f"C {counter.consumed} + R {counter.required} {sign} P {counter.produced}", colour)

    def _carried(self, edge: Edge, step: int) -> Value | None:
        """In a loop: the iteration whose gradient came last, or that has just been written, or that was read last."""
        tensor = edge.tensor
        if tensor in self._plan.streams and (known := bisect_right(self._returns.get(tensor, ()), (step, math.inf))):
            value = tensor, self._returns[tensor][known - 1][1]
            return value if value in self._recording.values else None
        steps = self._recording.written_at(tensor)
        values = bisect_right(steps, step)
        if values > 1 and edge.ports and steps[values - 1] < step:
            node, index = edge.ports[0]
            values = min(self._table.at((node.name, index), "consumed", step)[1], values) or values
        return (tensor, values - 1) if values else None

    def _whole_gradient(self, value: Value, reader: Node, step: int) -> list[Line]:
        """Until that is there, what this reader has handed back."""
        whole = self._plan.backward and self._plan.backward.gradients.get(value)
        if whole and self._is_there(whole, step):
            return self._worded("grad", [whole])
        return self._worded("part", [name for name in self._parts(value, reader) if self._is_there(name, step)])

    def _sum(self, tensor: str, step: int) -> list[Line]:
        """The gradient of a tensor whose edges each have only a part of it."""
        whole = self._plan.backward and self._plan.backward.gradients.get((tensor, 0))
        if not whole or tensor in self._plan.streams or not self._is_there(whole, step):
            return []
        graph = self._plan.graph
        ways = len(set(graph.readers.get(tensor, ()))) + (tensor in graph.output_tensors)
        return self._worded("grad", [whole]) if ways > 1 else []

    def _handed_back(self, value: Value, edge: Edge, step: int) -> list[Line]:
        """What comes back along one edge. It is the gradient only if no other edge adds to it."""
        backward = self._plan.backward
        if backward is None or (whole := backward.gradients.get(value)) is None:
            return []
        if edge.ports:
            parts = self._parts(value, edge.ports[0][0])
        else:  # An output has its seed. Where the picture is cut, one edge stands for all that it leaves out.
            seeds = (node.outputs[0] for node in backward.nodes if node.op == SEED)
            parts = [name for name in seeds if backward.primals[name] == value] or [whole]
        there = [name for name in parts if self._is_there(name, step)]
        is_sum = (writer := self._plan.full_graph.writer[whole]).op == "Sum"
        is_all = there == [whole] or (is_sum and set(there) == set(writer.reads))
        return self._worded("grad" if is_all else "part", there)

    def _parts(self, value: Value, reader: Node) -> list[str]:
        """The reader of a slice hands back a gradient that has the slice's shape."""
        givers, backward = self._subject.gradient_nodes.get(reader.name, ()), self._plan.backward
        parts = [name for node in givers for name in node.outputs]
        is_a_slice = reader.is_own(VIEW) and value[0] not in self._plan.streams
        return [name for name in parts if backward and (is_a_slice or backward.primals[name] == value)]

    def _worded(self, word: str, tensors: list[str]) -> list[Line]:
        if not tensors or not (text := self._numbers(*((name, 0) for name in tensors))):
            return []
        return [Line(f"{word} {text}" if self._is_written_out((tensors[0], 0)) else f"|{word}| {text}", BACKWARD)]

    def _is_written_out(self, value: Value) -> bool:
        shape: Any = getattr(self._recording.values.get(value), "shape", None)
        return is_tiny(shape) and not (self._scalars_only and math.prod(shape) > 1)

    def _is_there(self, tensor: str, step: int) -> bool:
        return any(at <= step for at in self._recording.written_at(tensor))

    def _numbers(self, *values: Value) -> str:
        """Of their sum: its elements, or its norm unless it is tiny. Nothing for what is no array of numbers."""
        if values not in self._texts:
            arrays: list[Any] = list(map(self._recording.load, values))
            with np.errstate(all="ignore"):
                total: Any = reduce(added, arrays) if all(map(is_numeric, arrays)) else None
            is_whole = self._is_written_out(values[0])
            self._texts[values] = "" if total is None else numbers_text(total) if is_whole else number(norm(total))
        return self._texts[values]

    @cached_property
    def _returns(self) -> dict[str, list[tuple[int, int]]]:
        """For each tensor of a loop: the step and the iteration of each of its gradients, in order."""
        found: dict[str, list[tuple[int, int]]] = {}
        for (tensor, iteration), gradient in self._plan.backward.gradients.items() if self._plan.backward else ():
            if tensor in self._plan.streams:
                found.setdefault(tensor, []).extend((at, iteration) for at in self._recording.written_at(gradient))
        return {tensor: sorted(steps) for tensor, steps in found.items()}


class FlatLooks(LooksWithNumbers):
    """The same in fewer and longer lines, for a drawing that is too high."""

    def box(self, box: Box, step: int) -> BoxLook:
        look = super().box(box, step)
        if not look.lines:
            return look
        lines: list[Line] = []
        for line in look.lines[1:]:
            is_a_norm = lines and line.text.startswith("|") and line.colour == BACKWARD
            lines.append(Line(f"{lines.pop().text}   {line.text}", BACKWARD) if is_a_norm else line)
        return look._replace(title=f"{look.title}  {look.lines[0].text}", lines=lines)

    def edge(self, edge: Edge, step: int) -> EdgeLook:
        look = super().edge(edge, step)
        if len(look.lines) < 2:
            return look
        value, *gradient, counter = look.lines
        joined = Line(f"{value.text}   {counter.text}", ERROR if counter.colour == ERROR else value.colour)
        return look._replace(lines=[joined, *gradient])
