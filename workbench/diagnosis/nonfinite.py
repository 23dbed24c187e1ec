"""The node at which a NaN or Inf began.

One that reaches an output or a wanted gradient is an error. One that is absorbed on the way is a warning if it changed
the result without a trace, and nothing if it is a mask or was discarded.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from workbench.diagnosis.elements import nonfinite_elements, spread
from workbench.diagnosis.origins import Origin, Walk, fault_among, maker, step_of, was_edited
from workbench.diagnosis.reasons import index_text, reason_for
from workbench.findings import Finding, Phase, Severity
from workbench.graph.loops import Value
from workbench.graph.node import Node
from workbench.ops import registry
from workbench.scheduler.state import Firing
from workbench.text import count, listing, number, quoted
from workbench.trace.trace import Trace

_MOST_WARNINGS = 5
_GUARDS = frozenset({"Where", "IsNaN", "IsInf", "Equal", "Shape", "Size", "Pop", "Clip", "Min", "Max", "If"})
"""Operators with which a model drops or tests for a non-finite value on purpose."""


def blame_nonfinite(trace: Trace, phase: Phase) -> list[Finding]:
    recording = trace._recording
    if not recording.nonfinite and not any(name in recording.sources for name in trace.graph.output_tensors):
        return []
    if any(event.finding.kind == "nonfinite" and event.finding.severity == "error" for event in recording.found):
        return []  # The gradients of a spoiled forward pass say nothing new.
    with np.errstate(all="ignore"):
        blame = _Blame(trace, phase)
        return [*blame.error(), *blame.warnings()]


class _Blame:
    def __init__(self, trace: Trace, phase: Phase) -> None:
        self._recording, self._plan, self._phase = trace._recording, trace._plan, phase
        results = trace.graph.output_tensors
        if phase == "backward" and (backward := self._plan.backward):
            wrt = set(backward.wrt)
            results = tuple(name for value, name in backward.gradients.items() if value[0] in wrt)
        values = [(name, at) for name in results for at in range(len(self._recording.written_at(name)))]
        self._results = values
        self._walk = Walk(self._recording, values)

    def error(self) -> Iterator[Finding]:
        walk = self._walk
        origins = walk.faults or self._harmful(walk.turns)
        if not origins:
            return
        origin = origins[0]
        path = walk.path(origin.value)
        text = self._what_happened(origin)
        if not walk.faults:
            text += " The infinity itself is deliberate."
        if self._phase == "backward":
            text += self._branch_not_taken(origin)
        if len(path) > 1:
            text += f" It reaches {self._title(path[-1])}."
        first = self._node(origin)
        others = dict.fromkeys(node.title for other in walk.faults if (node := self._node(other)) not in (None, first))  # type: ignore[union-attr]
        if others:
            text += f" More comes from {listing(others, most=4)}."
        yield self._finding("error", origin, text, path)

    def warnings(self) -> list[Finding]:
        recording, found, seen = self._recording, list[Finding](), set[Node | None]()
        for value in sorted(recording.nonfinite, key=lambda value: (step_of(recording, value), value)):
            firing = maker(recording, value)
            if value in self._walk or firing is None or self._plan.phase_of(firing.node) != self._phase:
                continue
            mask = nonfinite_elements(recording, value)
            assert mask is not None
            origin = fault_among(recording, value, mask & ~spread(recording, firing, value, mask).inherited)
            if origin and self._node(origin) not in seen and (finding := self._absorbed(origin)):
                seen.add(self._node(origin))
                found.append(finding)
                if len(found) == _MOST_WARNINGS:
                    break
        return found

    def _harmful(self, turns: Sequence[Origin]) -> Sequence[Origin]:
        """Only deliberate infinities reach the results. An output may hold those, as masked logits do."""
        if nans := [turn for turn in turns if np.isnan(self._recording.load(turn.value)[turn.index])]:
            return nans
        if self._phase == "backward":
            return [turn for turn in turns if turn.firing and turn.firing.node.origin]
        positive = (np.isposinf(self._recording.load(value)).any() for value in self._results if value in self._walk)
        return turns if any(positive) else ()

    def _absorbed(self, origin: Origin) -> Finding | None:
        assert origin.firing is not None
        overflow = reason_for(self._recording, origin).overflow
        made = self._recording.load(origin.value)[origin.index]
        # The logarithm of 0 and 1 is a common way to build a mask. Gradients of Relu and Where discard by design.
        if not overflow and (made == -np.inf or self._phase == "backward"):
            return None
        for path, absorber in self._absorbers(origin.value):
            if overflow or not (absorber.op in _GUARDS or registry.find(absorber).moves):
                absorber = self._plan.graph.by_name.get(absorber.origin or "", absorber)
                text = f"{self._what_happened(origin)} {absorber.title} absorbs it, so the results may be wrong"
                return self._finding("warning", origin, f"{text} though they are finite.", path)
        return None

    def _absorbers(self, start: Value) -> Iterator[tuple[list[Value], Node]]:
        """The nodes at which a non-finite value ends, nearest first, each with the way there."""
        before: dict[Value, Value | None] = {start: None}
        queue = [start]
        for value in queue:
            for firing in self._readers.get(value, ()):
                writes = [write for write in firing.writes if write]
                spoiled = [write for write in writes if write in self._recording.nonfinite]
                if writes and not spoiled:
                    path = [writes[0], value]
                    while earlier := before[path[-1]]:
                        path.append(earlier)
                    yield path[::-1], firing.node
                fresh = [write for write in spoiled if write not in before]
                before |= dict.fromkeys(fresh, value)
                queue += fresh

    @cached_property
    def _readers(self) -> dict[Value, list[Firing]]:
        readers: dict[Value, list[Firing]] = {}
        for firing, _ in self._recording.steps:
            for read in firing.reads if firing else ():
                if firing and read and read in self._recording.nonfinite:
                    readers.setdefault(read, []).append(firing)
        return readers

    def _what_happened(self, origin: Origin) -> str:
        recording, (name, iteration) = self._recording, origin.value
        array = recording.load(origin.value)
        made = number(float(array[origin.index]))
        place = f" at {index_text(origin.index)}" if origin.index else ""
        if name in self._plan.streams:
            place += f" in iteration {iteration}"
        if origin.elements > 1:
            place += f" (the first of {count(origin.elements, 'such element')} among {array.size:,})"
        if was_edited(recording, origin.value):
            return f"{quoted(name)} was set by hand, and holds {made}{place}."
        if origin.firing is None:
            return f"The {self._plan.graph.source_title(name)} holds {made}{place}."
        node = self._node(origin)
        subject = (node or origin.firing.node).title
        if self._plan.phase_of(origin.firing.node) == "backward":
            subject = f"The gradient of {node.title if node else quoted(self._plan.primal(name))}"
        return f"{subject} made {made}{place}: {reason_for(recording, origin).text}."

    def _branch_not_taken(self, origin: Origin) -> str:
        """For a forward value that was absorbed, and that a gradient rule reads all the same."""
        if origin.firing is None or self._plan.phase_of(origin.firing.node) == "backward":
            return ""
        for _, absorber in self._absorbers(origin.value):
            if absorber.op == "Where":
                return (
                    f" That is in the branch not taken by {absorber.title}, so the output is fine, but the backward "
                    "pass still computes with it. Make the operand safe before this node too."
                )
        return " The outputs do not show it, but the backward pass computes with it."

    def _title(self, result: Value) -> str:
        if self._phase == "backward":
            return f"the gradient of {quoted(self._plan.primal(result[0]))}"
        graph = self._plan.graph
        return f"the output {quoted(graph.outputs[graph.output_tensors.index(result[0])])}"

    def _node(self, origin: Origin) -> Node | None:
        """The forward node that answers for an origin."""
        node = origin.firing.node if origin.firing else self._plan.program.writer.get(origin.value[0])
        return node and self._plan.graph.by_name.get(node.origin or node.name)

    def _finding(self, severity: Severity, origin: Origin, text: str, path: Sequence[Value]) -> Finding:
        node = self._node(origin)
        tensors = tuple(dict.fromkeys(name for name, _ in path))
        made_at = node.made_at if node and origin.firing else ""
        return Finding("nonfinite", severity, text + made_at, node and node.name, origin.value[0], self._phase, tensors)
