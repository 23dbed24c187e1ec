"""The things that the viewer shows, all seen as a recording and how far into it one may go."""

from dataclasses import dataclass

from workbench.dims.dims import Dims, infer_dims
from workbench.errors import WorkbenchError
from workbench.events import Event
from workbench.graph.graph import Graph
from workbench.limits import DEFAULT_LIMITS
from workbench.runtime.debugger import Debugger
from workbench.trace.plan import Plan
from workbench.trace.recording import Recording
from workbench.trace.trace import Trace


@dataclass(frozen=True, eq=False)
class Subject:
    """`last` is the latest step that can be shown. A graph that has not run has only the dims phase, so -1."""

    recording: Recording
    last: int
    summary: str

    @staticmethod
    def of(obj: object) -> "Subject":
        if isinstance(obj, Debugger):
            return Subject(obj._engine.recording, obj._engine.recording.head, repr(obj))
        if isinstance(obj, Trace):
            return Subject(obj._recording, obj.step, repr(obj))
        if isinstance(obj, Graph | Dims):
            dims = infer_dims(obj) if isinstance(obj, Graph) else obj
            summary = repr(dims) if obj is dims else "\n".join([repr(obj), *map(str, dims.findings)])
            return Subject(Recording(Plan(dims, None, DEFAULT_LIMITS), dims.graph.weights, ()), -1, summary)
        raise WorkbenchError(f"The viewer shows a graph, dims, a trace or a debugger, not {type(obj).__name__}.")

    @property
    def plan(self) -> Plan:
        return self.recording.plan

    @property
    def first(self) -> int:
        events = self.plan.dims.events
        return events[0].step if events else -1

    def trace(self, step: int) -> Trace:
        """The run as it was at a step. Inputs and weights have their values throughout the dims phase."""
        return Trace(self.recording, max(0, min(step, self.last)))

    def events_by_step(self, start: int) -> list[list[Event]]:
        """For each step from `start` to the last."""
        waves: list[list[Event]] = [[] for _ in range(start, 0)]
        for event in self.plan.dims.events if waves else ():
            if event.step >= start:
                waves[event.step - start].append(event)
        return waves + [step.events for step in self.recording.steps[max(start, 0) : self.last + 1]]
