"""Events folded into a table of changes, so that the state at any step is a lookup and needs no scheduling rule.

| entity        | field              | value                                                        |
|---------------|--------------------|--------------------------------------------------------------|
| node          | state              | waiting, ready, done, failed, stalled (a root), or blocked   |
| node          | fired              | how often                                                    |
| (node, input) | consumed, required | (elements, tokens)                                           |
| (node, input) | stuck              | whether it is the root of a stall                            |
| tensor        | produced           | (elements, tokens)                                           |
| tensor        | shape, axes        | tuples, or None while unknown                                |
| phase         | progress           | pending, running, finished or stalled                        |
"""

from bisect import bisect_right
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias
from weakref import proxy

from workbench import events
from workbench.events import Counter, Event
from workbench.graph.node import Node
from workbench.trace.recording import CATCHING_UP, Recording

Entity: TypeAlias = str | tuple[str, int]

_STEP = attrgetter("step")

INITIAL: dict[str, Any] = {
    "state": "waiting",
    "fired": 0,
    "consumed": (0, 0),
    "stuck": False,
    "produced": (0, 0),
    "shape": None,
    "axes": None,
    "progress": "pending",
}


class Change(NamedTuple):
    step: int
    entity: Entity
    field: str
    old: Any
    new: Any


class ChangeTable:
    def __init__(self, recording: Recording) -> None:
        self.rows: list[Change] = []
        self._recording = recording
        self._history: dict[tuple[Entity, str], list[Change]] = {}
        self._steps_folded = 0
        for event in recording.plan.dims.events:
            self._fold(event)

    def catch_up(self) -> None:
        for step in range(self._steps_folded, self._recording.head + 1):
            for event in self._recording.events(step):
                self._fold(event)
            self._steps_folded += 1

    def at(self, entity: Entity, field: str, step: int) -> Any:
        history = self._history.get((entity, field), ())
        if known := bisect_right(history, step, key=_STEP):
            return history[known - 1].new
        return self._initial(entity, field)

    def _initial(self, entity: Entity, field: str) -> Any:
        if field == "required" and isinstance(entity, tuple):
            plan = self._recording.plan
            return plan.info(plan.full_graph.by_name[entity[0]].reads[entity[1]]).elements or 0, 1
        return INITIAL[field]

    def changes(self, entity: Entity, field: str, step: int) -> list[Change]:
        return [change for change in self._history.get((entity, field), ()) if change.step <= step]

    def counters(self, node: Node, step: int) -> list[Counter]:
        def counter(index: int, tensor: str) -> Counter:
            port = node.name, index
            pairs = self.at(port, "consumed", step), self.at(port, "required", step), self.at(tensor, "produced", step)
            return Counter(tensor, index, *(pair[0] for pair in pairs), *(pair[1] for pair in pairs))

        return [counter(index, tensor) for index, tensor in enumerate(node.reads) if tensor]

    def _fold(self, event: Event) -> None:
        for entity, field, new in self._effects(event):
            history = self._history.setdefault((entity, field), [])
            old = history[-1].new if history else self._initial(entity, field)
            if new != old:
                history.append(change := Change(event.step, entity, field, old, new))
                self.rows.append(change)

    def _effects(self, event: Event) -> Iterator[tuple[Entity, str, Any]]:
        match event:
            case events.DimsInferred():
                yield event.tensor, "shape", event.shape
            case events.AxesNamed():
                yield event.tensor, "axes", event.axes
            case events.Fired():
                yield event.node, "state", "done" if event.last else "waiting"
                yield event.node, "fired", event.iteration + 1
                for c in event.counters:
                    yield (
                        (event.node, c.input),
                        "consumed",
                        (c.consumed + c.required, c.consumed_tokens + c.required_tokens),
                    )
                for output in event.outputs:
                    yield output.tensor, "produced", output[1:]
                    if output.tensor in self._recording.plan.graph.writer:
                        yield output.tensor, "shape", self._actual_shape(output.tensor, event.step)
            case events.Ready():
                yield event.node, "state", "ready"
            case events.Delivered():
                yield event.output.tensor, "produced", event.output[1:]
            case events.Required():
                yield (event.node, event.input), "required", (event.required, event.required_tokens)
            case events.Exhausted():
                yield event.node, "state", "done"
            case events.Failed():
                yield event.node, "state", "failed"
            case events.Started():
                yield event.phase, "progress", "running"
            case events.Finished():
                yield event.phase, "progress", "finished"
            case events.Stalled():
                yield event.phase, "progress", "stalled"
                yield from ((name, "state", "blocked") for name in event.waiting)
                for name, counter in event.roots:
                    yield name, "state", "stalled"
                    yield (name, counter.input), "stuck", True

    def _actual_shape(self, tensor: str, step: int) -> tuple[int, ...] | None:
        iteration = bisect_right(self._recording.written_at(tensor), step) - 1
        return getattr(self._recording.kept((tensor, iteration)), "shape", None)


def change_table(recording: Recording) -> ChangeTable:
    """Built on first use, since a script that only wants the outputs should not pay for it."""
    with CATCHING_UP:
        table, recording.changes = recording.changes or ChangeTable(proxy(recording)), None  # An interrupt drops it.
        table.catch_up()
        recording.changes = table
    return table
