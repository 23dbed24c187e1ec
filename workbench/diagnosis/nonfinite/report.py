"""The node at which a NaN or Inf began.

One that reaches an output or a wanted gradient is an error. One that is absorbed on the way is a warning if it changed
the result without a trace, and nothing if it is a mask or was discarded.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from workbench.diagnosis.nonfinite.elements import index_text, nonfinite_elements, spread
from workbench.diagnosis.nonfinite.origins import Origin, Walk, fault_among, fault_inside, maker, step_of, was_edited
from workbench.diagnosis.nonfinite.reasons import reason_for
from workbench.findings import Finding, Phase, Severity
from workbench.graph.loops import Value
from workbench.graph.node import Node
from workbench.ops.core import registry
from workbench.scheduler.state import Firing
from workbench.text import count, listing, number, quoted
from workbench.trace.trace import Trace

_MOST_WARNINGS = 5
_GUARDS = frozenset(
    {"Where", "IsNaN", "IsInf", "Equal", "Shape", "Size", "Pop", "Clip", "Min", "Max", "If"}
    | {"SequenceAt", "SequenceErase", "SequenceLength"}
)
"""Operators with which a model drops or tests for a non-finite value on purpose."""


def blame_nonfinite(trace: Trace, phase: Phase) -> list[Finding]:
    recording = trace.recording
    # The engine checks only what nodes compute. An output that is a source, and what a decision swallows, it misses.
    unseen = [(name, 0) for name in (*trace.graph.output_tensors, *trace.graph.inputs) if name in recording.sources]
    if not recording.nonfinite and all(nonfinite_elements(recording, value) is None for value in unseen):
        return []
    if any(event.finding.kind == "nonfinite" and event.finding.severity == "error" for event in recording.found):
        return []  # The gradients of a spoiled forward pass say nothing new.
    with np.errstate(all="ignore"):
        blame = _Blame(trace, phase)
        return [*blame.error(), *blame.warnings()]


class _Blame:
    def __init__(self, trace: Trace, phase: Phase) -> None:
        self._recording, self._plan, self._phase = trace.recording, trace.plan, phase
        results = trace.graph.output_tensors
        if phase == "backward" and (backward := self._plan.backward):
            wrt = set(backward.wrt)
            results = tuple(name for value, name in backward.gradients.items() if value[0] in wrt)
        self._results = [(name, at) for name in results for at in range(len(self._recording.written_at(name)))]
        self._walk = Walk(self._recording, self._results)
        # Whether it is an overflow → the values after which no node absorbs such a fault unnoticed.
        self._harmless = {True: set[Value](), False: set[Value]()}

    def error(self) -> Iterator[Finding]:
        walk = self._walk
        origins = walk.faults or self._harmful(walk.turns)
        if not origins:
            return
        origin = origins[0]
        path = walk.path(origin.value)
        text = self._what_happened(origin)
        if not walk.faults and not fault_inside(self._recording, origin.value):
            text += " The infinity itself is deliberate."
        if self._phase == "backward":
            text += self._branch_not_taken(origin)
        if len(path) > 1:
            text += f" It reaches {self._title(path[-1])}."
        first = self._node(origin)
        others = dict.fromkeys(node.title for node in map(self._node, walk.faults) if node and node is not first)
        if others:
            text += f" More comes from {listing(others, most=4)}."
        yield self._finding("error", origin, text, path)

    def warnings(self) -> list[Finding]:
        recording, found, seen = self._recording, list[Finding](), set[Node | Value]()
        for value in sorted(self._spoiled, key=lambda value: (step_of(recording, value), value)):
            firing = maker(recording, value)
            if value in self._walk or (self._plan.phase_of(firing.node) if firing else "forward") != self._phase:
                continue
            born = nonfinite_elements(recording, value)
            assert born is not None
            if firing:
                born = born & ~spread(recording, firing, value, born).inherited
            origin = fault_among(recording, value, born)
            if origin and (culprit := self._node(origin) or value) not in seen and (finding := self._absorbed(origin)):
                seen.add(culprit)
                found.append(finding)
                if len(found) == _MOST_WARNINGS:
                    break
        return found

    def _harmful(self, turns: Sequence[Origin]) -> Sequence[Origin]:
        """Only deliberate infinities reach the results. An output may hold those, as masked logits do."""
        if nans := [turn for turn in turns if np.isnan(self._recording.numbers(turn.value)[turn.index])]:
            return nans
        if self._phase == "backward":
            return [turn for turn in turns if turn.firing and turn.firing.node.origin]
        positive = (np.isposinf(self._recording.numbers(value)).any() for value in self._results if value in self._walk)
        return turns if any(positive) else ()

    def _absorbed(self, origin: Origin) -> Finding | None:
        overflow = origin.firing is not None and reason_for(self._recording, origin).overflow
        made = self._recording.numbers(origin.value)[origin.index]
        # The logarithm of 0 and 1 is a common way to build a mask. Gradients of Relu and Where discard by design.
        if not overflow and (made == -np.inf or self._phase == "backward"):
            return None
        for path, absorber in self._absorbers(origin.value, self._harmless[overflow]):
            if overflow or not (absorber.op in _GUARDS or registry.find(absorber).moves):
                absorber = self._plan.graph.by_name.get(absorber.origin or "", absorber)
                text = f"{self._what_happened(origin)} {absorber.title} absorbs it, so the results may be wrong"
                return self._finding("warning", origin, f"{text} though they are finite.", path)
        return None

    def _absorbers(self, start: Value, searched: set[Value]) -> Iterator[tuple[list[Value], Node]]:
        """The nodes at which a non-finite value ends, nearest first, each with the way there.

        A search that runs to its end adds its values to `searched`, so that the next need not pass them again.
        """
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
                fresh = [write for write in spoiled if write not in before and write not in searched]
                before |= dict.fromkeys(fresh, value)
                queue += fresh
        searched.update(queue)

    @cached_property
    def _spoiled(self) -> set[Value]:
        """The computed values and inputs that hold a NaN or Inf, and the weights that passed one on."""
        recording = self._recording
        makers = (maker(recording, value) for value in recording.nonfinite)
        read = {read[0] for firing in makers if firing for read in firing.reads if read}
        sources = [(name, 0) for name in {*read, *self._plan.graph.inputs} if name in recording.sources]
        return recording.nonfinite | {value for value in sources if nonfinite_elements(recording, value) is not None}

    @cached_property
    def _readers(self) -> dict[Value, list[Firing]]:
        readers: dict[Value, list[Firing]] = {}
        for firing in self._recording.firings:
            for read in firing.reads if firing else ():
                if firing and read and read in self._spoiled:
                    readers.setdefault(read, []).append(firing)
        return readers

    def _what_happened(self, origin: Origin) -> str:
        recording, (name, iteration) = self._recording, origin.value
        array = recording.numbers(origin.value)
        made = number(float(array[origin.index]))
        place = f" at {index_text(origin.index)}" if origin.index else ""
        if name in self._plan.streams:
            place += f" in iteration {iteration}"
        if origin.elements > 1:
            place += f" (the first of {count(origin.elements, 'such element')} among {array.size:,})"
        if was_edited(recording, origin.value):
            return f"{quoted(name)} was set by hand, and holds {made}{place}."
        if origin.firing is None:
            readers = listing((node.title for node in self._plan.graph.readers.get(name, ())), most=3)
            read = f" It is read by {readers}." if readers and name in self._plan.graph.weights else ""
            return f"The {self._plan.graph.source_title(name)} holds {made}{place}.{read}"
        if inside := fault_inside(recording, origin.value):
            return inside.message + "." * (not inside.message.endswith("."))
        node = self._node(origin)
        subject = (node or origin.firing.node).title
        if self._plan.phase_of(origin.firing.node) == "backward":
            subject = f"The gradient of {node.title if node else quoted(self._plan.primal(name))}"
        return f"{subject} made {made}{place}: {reason_for(recording, origin).text}."

    def _branch_not_taken(self, origin: Origin) -> str:
        """For a forward value that was absorbed, and that a gradient rule reads all the same."""
        if origin.firing is None or self._plan.phase_of(origin.firing.node) == "backward":
            return ""
        for _, absorber in self._absorbers(origin.value, set()):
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
        node = origin.firing.node if origin.firing else self._plan.full_graph.writer.get(origin.value[0])
        return node and self._plan.graph.by_name.get(node.origin or node.name)

    def _finding(self, severity: Severity, origin: Origin, text: str, path: Sequence[Value]) -> Finding:
        node = self._node(origin)
        tensors = tuple(dict.fromkeys(name for name, _ in path))
        made_at = node.made_at if node and origin.firing else ""
        name = node.name if node else None
        return Finding("nonfinite", severity, text + made_at, name, origin.value[0], self._phase, tensors)
