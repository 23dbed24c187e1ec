"""The log of one run. It only ever grows, so a Trace can be a bookmark in it and never changes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workbench.events import Edited, Event, Found
from workbench.findings import Finding, root_cause_first
from workbench.graph.loops import Value
from workbench.graph.node import Node
from workbench.scheduler.state import Firing
from workbench.trace.plan import Plan
from workbench.trace.sequences import in_a_row
from workbench.trace.store import as_kept, loaded


class Step(NamedTuple):
    firing: Firing | None  # None for step 0, the start.
    events: list[Event]


class Recording:
    """steps: by number. found: the findings among their events. end: the last step, once the run is over.

    inside: step → the runs of the body of its If, Loop, Scan or function. For the gradient of such a node, the same
        runs with their backward passes. differentiated: the step of such a node → that of its gradient.
    """

    def __init__(
        self, plan: Plan, sources: Mapping[str, Any], generated: tuple[str, ...], files: tuple[Path, ...] = ()
    ) -> None:
        self.files = files
        self.plan = plan
        self.sources = sources  # The inputs and weights, as they were fed.
        self.generated = generated
        self.steps: list[Step] = []
        self.found: list[Found] = []
        self.edits: list[Edited] = []
        self.end: int | None = None
        self.nonfinite: set[Value] = set()  # The computed values that hold NaN or Inf.
        self.inside: dict[int, Sequence[Recording]] = {}
        self.differentiated: dict[int, int] = {}
        self._values: dict[Value, Any] = {}
        self._written_at: dict[str, list[int]] = {}

    @property
    def head(self) -> int:
        return len(self.steps) - 1

    def store(self, value: Value, content: Any, step: int) -> None:
        """`content` may be Lazy."""
        self._values[value] = content
        self._written_at.setdefault(value[0], []).append(step)

    def kept(self, value: Value) -> Any:
        """The content, or the Lazy that stands for it. Both have a shape, and nothing is read from disk."""
        return self._values[value] if value in self._values else as_kept(self.sources)[value[0]]

    def load(self, value: Value) -> Any:
        return loaded(self.kept(value))

    def numbers(self, value: Value) -> Any:
        """As `load`, with a sequence as one flat array, so that a NaN can be followed through it."""
        return in_a_row(self.load(value))

    def written_at(self, tensor: str) -> list[int]:
        """The step at which each iteration of a tensor got its value."""
        return [0] if tensor in self.sources else self._written_at.get(tensor, [])

    def add_step(self, firing: Firing | None, events: list[Event]) -> None:
        self.steps.append(Step(firing, events))
        for event in events:
            if type(event) is Found:
                self.found.append(event)
            elif type(event) is Edited:
                self.edits.append(event)

    def log(self, events: list[Event]) -> None:
        """Adds to the latest step."""
        self.steps[-1].events.extend(events)
        self.found += [event for event in events if isinstance(event, Found)]

    def findings(self, step: int) -> list[Finding]:
        """Those made up to a step, root cause first."""
        during_the_run = [event.finding for event in self.found if event.step <= step]
        return root_cause_first([*self.plan.dims.findings, *during_the_run])

    def runs_inside(self, node: Node, step: int) -> list[tuple[Sequence["Recording"], int]]:
        """Each run of a node's body up to a step, as a list and a place in it, with its backward pass if it had one."""
        found = []
        for at, runs in self.inside.items():
            if at <= step and (firing := self.steps[at].firing) and firing.node is node:
                later = self.differentiated.get(at, at)
                runs = self.inside[later] if later <= step else runs
                found += [(runs, index) for index in range(len(runs))]
        return found
