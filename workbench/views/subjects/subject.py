"""A run as the viewer sees it: a recording, and how far into it one may go."""

import copy
from collections.abc import Hashable
from functools import cached_property

from workbench.dims.dims import Dims
from workbench.findings import Finding, root_cause_first
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.limits import DEFAULT_LIMITS
from workbench.trace.plan import Plan
from workbench.trace.recording import Recording
from workbench.trace.trace import Trace
from workbench.views.drawing.draw import Level, Variant, outermost_levels
from workbench.views.numbering import Json, Numbering
from workbench.views.playback import run_steps

_MOST_GRADIENT_NODES_ASKED = 24


class Subject:
    """`last` is the latest step that can be shown. A graph that has not run has only the dims phase, so -1."""

    height = 600  # Of its viewer, in pixels.

    def __init__(self, recording: Recording, last: int, shown: object) -> None:
        self.recording = recording
        self.plan = recording.plan
        self.last = last
        self.opened: dict[Hashable, Subject] = {}  # The runs inside it that were last asked about.
        self._shown = shown

    @property
    def summary(self) -> str:
        return self._shown if isinstance(self._shown, str) else repr(self._shown)

    @property
    def first(self) -> int:
        events = self.plan.dims.events
        return events[0].step if events else -1

    @cached_property
    def numbers(self) -> Numbering:
        return Numbering(self.plan)

    @cached_property
    def levels(self) -> dict[Variant, Level]:
        return outermost_levels(self.plan)

    def up_to(self, step: int) -> "Subject":
        earlier = copy.copy(self)
        earlier.last = min(step, self.last)
        return earlier

    def trace(self, step: int) -> Trace:
        """The run as it was at a step. Inputs and weights have their values throughout the dims phase."""
        return Trace(self.recording, max(0, min(step, self.last)))

    def findings(self) -> list[tuple[int, Finding]]:
        """Root cause first, each with the step at which it is best seen."""
        findings = self.plan.dims.findings
        steps = {id(finding): self.last if finding.severity == "error" else -1 for finding in findings}
        for event in self.recording.found:
            if event.step <= self.last:
                findings.append(finding := event.finding)
                made = self.recording.written_at(finding.tensor or "") if finding.kind == "nonfinite" else []
                is_computed_once = len(made) == 1 and made[0] > 0 and finding.phase != "backward"
                steps[id(finding)] = made[0] if is_computed_once else event.step
        return [(steps[id(finding)], finding) for finding in root_cause_first(findings)]

    def opening(self) -> tuple[int, str | None]:
        """The first cursor and selection: at the first finding if there is one, else at the end."""
        step, finding = next(iter(self.findings()), (self.last, None))
        if finding is None or finding.severity == "info":
            return self.last, None
        name = finding.node or finding.tensor
        return self.last if step < 0 else step, name if name in self.numbers else None

    def particulars(self) -> Json:
        """The parts of a scene that depend on what kind of thing is shown."""
        return {"planned": {phase: len(nodes) for phase, nodes in self.plan.passes.items()} if self.last >= 0 else {}}

    def steps(self, start: int, *, worded: bool = True) -> Json:
        """The steps from `start` on, and all findings so far. Unless `worded`, sentences and logs are left out."""
        return {
            "start": start,
            "steps": self._steps(start, worded),
            "ended": self._has_ended(),
            "findings": [self.numbers.finding(*found) for found in self.findings()],
        }

    def why(self, node: Node, step: int) -> list[str]:
        """Of the node, and once that is done, of its gradient."""
        if step < 0:
            return []
        trace = self.trace(step)
        reasons = [trace.why(node.name)]
        if reasons[0].state == "done" and (gradients := self.gradient_nodes.get(node.name)):
            asked = [trace.why(other.name) for other in gradients[:_MOST_GRADIENT_NODES_ASKED]]
            reasons.append(next((why for why in asked if why.state != "done"), asked[-1]))
        return list(reasons)

    @cached_property
    def gradient_nodes(self) -> dict[str | None, list[Node]]:
        """By the name of their forward node."""
        found: dict[str | None, list[Node]] = {}
        for node in self.plan.passes.get("backward", ()):
            if node.domain == GRADIENT_DOMAIN:
                found.setdefault(node.origin, []).append(node)
        return found

    def _steps(self, start: int, worded: bool) -> list[Json]:
        return run_steps(self.recording, self.numbers, start, self.last, worded=worded)

    def _has_ended(self) -> bool:
        return self.last in (-1, self.recording.end)


def without_a_run(dims: Dims) -> Recording:
    return Recording(Plan(dims, None, DEFAULT_LIMITS), dims.graph.weights)
