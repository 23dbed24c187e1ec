"""A scheduler that reports each of its decisions as an event.

A run does not pay for events. When somebody asks for them, this scheduler is taken through the same firings.
"""

from collections.abc import Collection, Mapping, Sequence

from workbench import events
from workbench.events import Event, Output
from workbench.findings import Phase
from workbench.graph.graph import Graph, Shape
from workbench.graph.node import Node
from workbench.scheduler.machine import Scheduler
from workbench.scheduler.state import Channel, Firing, Port, Status, Task


class Announcer(Scheduler):
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape | None], fed: Collection[str]) -> None:
        super().__init__(graph, shapes, fed)
        self._now: tuple[int, Phase] = 0, "forward"
        self._seconds = 0.0
        self._log: list[Event] = []

    def started(self, phase: Phase, nodes: Sequence[Node]) -> list[Event]:
        self._now = self._now[0], phase
        self._log = [events.Started(*self._now, len(nodes))]
        self.start(nodes)
        return self._log

    def fired(self, firing: Firing, shapes: Sequence[Shape | None] | None, seconds: float) -> list[Event]:
        """`shapes` is None for a node that failed."""
        self._now, self._seconds, self._log = (self._now[0] + 1, self._now[1]), seconds, []
        if shapes is None:
            self.fail(firing)
            return [events.Failed(*self._now, firing.node.name, firing.node.op)]
        self.fire(firing, shapes)
        return self._log

    def _count_firing(self, task: Task, firing: Firing, shapes: Sequence[Shape | None]) -> list[Channel]:
        node, before = task.node, tuple([port.counter for port in task.ports])
        written = super()._count_firing(task, firing, shapes)
        outputs, last = tuple(map(_output, written)), task.status is Status.DONE
        fired = events.Fired(*self._now, node.name, node.op, firing.iteration, before, outputs, last, self._seconds)
        self._log.append(fired)
        return written

    def _set_requirement(self, port: Port) -> None:
        before = port.required, port.required_tokens
        super()._set_requirement(port)
        if (after := (port.required, port.required_tokens)) != before:
            self._log.append(events.Required(*self._now, port.task.node.name, port.input, *after))

    def _deliver(self, port: Port) -> None:
        super()._deliver(port)
        self._log.append(events.Delivered(*self._now, port.task.node.name, _output(port.channel)))

    def _join_queue(self, task: Task) -> None:
        super()._join_queue(task)
        self._log.append(events.Ready(*self._now, task.node.name))

    def _retire(self, task: Task) -> list[Channel | None]:
        self._log.append(events.Exhausted(*self._now, task.node.name))
        return super()._retire(task)


def _output(channel: Channel) -> Output:
    return Output(channel.tensor, channel.produced, len(channel.totals))
