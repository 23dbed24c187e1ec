"""What the exports take from the thing that is shown: its steps, and the words for each."""

from functools import cached_property
from typing import Any

from workbench.errors import WorkbenchError, is_whole
from workbench.runtime.debugger import Debugger
from workbench.text import count
from workbench.views.playback import wordings
from workbench.views.stills.looks import BACKWARD, ERROR, FORWARD, INK, MUTED, Line, LooksWithNumbers
from workbench.views.subjects import subject_of
from workbench.views.subjects.placement import PlacementSubject
from workbench.views.workings import Workings

MOST_NODES = 10_000


class Story:
    def __init__(self, obj: object, function: str) -> None:
        self._function, self._is_paused = function, isinstance(obj, Debugger)
        self.subject = subject = subject_of(obj.trace if isinstance(obj, Debugger) else obj)
        if (nodes := len(subject.plan.graph.nodes)) > MOST_NODES:
            raise WorkbenchError(
                f"{function} draws up to {MOST_NODES:,} nodes, and this graph has {nodes:,}. Cut out a part with "
                "graph.subgraph, or use wb.export_html."
            )
        self.has_steps = not isinstance(subject, PlacementSubject)  # Its steps are decisions, and no firings.
        self.last = subject.last if self.has_steps else subject.trace(0).step or -1
        self.level = subject.levels["plain"]
        self._workings = Workings(subject.recording)

    @cached_property
    def looks(self) -> LooksWithNumbers:
        return LooksWithNumbers(self.subject)

    @property
    def steps(self) -> range:
        """Those of the run. A graph that has not run has the waves of its shapes instead."""
        if not self.has_steps:
            return range(self.last, self.last + 1)
        return range(0 if self.last >= 0 else self.subject.first, self.last + 1)

    def chosen(self, step: Any) -> tuple[int, str | None]:
        """The step and the node to show. By default, those that the viewer opens on."""
        if step is None and self.has_steps and not self._is_paused:
            opening, node = self.subject.opening()
            return opening, node or self.node_at(opening)
        if step is None:
            return self.last, self.node_at(self.last)
        if not self.has_steps:
            raise WorkbenchError(f"{self._function} shows a placement whole. For a step of its run, pass its trace.")
        if not is_whole(step) or not self.subject.first <= step <= self.last:
            raise WorkbenchError(f"This has the steps {self.subject.first} to {self.last}, and no step {step!r}.")
        return int(step), self.node_at(int(step))

    def node_at(self, step: int) -> str | None:
        """The forward node that a step is about. For the sum of an input's parts, that of a step before."""
        fired = (node.origin or node.name for at in range(step, 0, -1) if (node := self.looks.fired(at)))
        return next((name for name in fired if name in self.subject.plan.graph.by_name), None)

    def heading(self, step: int) -> Line:
        if step < 0 or not self.has_steps:
            return Line(count(len(self.subject.plan.graph.nodes), "node"), MUTED)
        node = self.looks.fired(step)
        phase = self.subject.plan.phase_of(node) if node else "forward"
        return Line(f"Step {step:,} of {self.last:,} · {phase}", FORWARD if phase == "forward" else BACKWARD)

    def paragraphs(self, step: int) -> list[Line]:
        """The step's sentence, its arithmetic, and the first finding that is best seen there."""
        subject = self.subject
        if not self.has_steps:
            return [Line(line.strip(), INK) for line in subject.summary.splitlines()]
        sentence = Line(wordings(subject.recording, step, step)[0]["text"], INK)
        arithmetic = [Line(line, self.heading(step).colour) for line in self._workings.lines(step)]
        found = (finding for at, finding in subject.findings() if at == step)
        verdicts = [Line(each.message, ERROR if each.severity == "error" else MUTED) for each in found]
        return [sentence, *verdicts[:1], *arithmetic]
