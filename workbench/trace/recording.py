"""The log of one run. It only ever grows, so a Trace can be a bookmark in it and never changes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.events import Event, Found
from workbench.graph.loops import Value
from workbench.scheduler.state import Firing
from workbench.trace.plan import Plan


class Step(NamedTuple):
    firing: Firing | None  # None for step 0, the start.
    events: list[Event]


class Recording:
    """steps: by number. found: the findings among their events. end: the last step, once the run is over."""

    def __init__(self, plan: Plan, sources: Mapping[str, Any], generated: tuple[str, ...]) -> None:
        self.plan = plan
        self.sources = sources  # The inputs and weights, as they were fed.
        self.generated = generated
        self.steps: list[Step] = []
        self.found: list[Found] = []
        self.end: int | None = None
        self.nonfinite: set[Value] = set()  # The computed values that hold NaN or Inf.
        self._values: dict[Value, Any] = {}
        self._written_at: dict[str, list[int]] = {}

    @property
    def head(self) -> int:
        return len(self.steps) - 1

    def store(self, value: Value, content: Any, step: int) -> None:
        self._values[value] = content
        self._written_at.setdefault(value[0], []).append(step)

    def load(self, value: Value) -> Any:
        return self._values[value] if value in self._values else self.sources[value[0]]

    def written_at(self, tensor: str) -> list[int]:
        """The step at which each iteration of a tensor got its value."""
        return [0] if tensor in self.sources else self._written_at.get(tensor, [])

    def log(self, events: list[Event]) -> None:
        """Adds to the latest step."""
        self.steps[-1].events.extend(events)
        self.found += [event for event in events if isinstance(event, Found)]
