"""The counter scheduler, as a state machine: sizes go in, decisions and events come out.

Every input of a node has C, what it has consumed, and R, what one firing requires. Every tensor has P, what has been
produced. Each counts elements and tokens (delivered tensors), so an empty tensor is still waited for. A node is ready
when C + R ≤ P on every input. Firing adds R to each C, and size:1 to the P of each output.

Nothing is ever searched for. A waiting node counts its starved inputs, and each of those stands in the waiting list of
its tensor. A delivery empties that list, and a node whose count reaches zero joins the ready queue, where ties go to
the file's order. So a run takes time in proportion to its firings and their edges.

    events = scheduler.start("forward", nodes)
    while firing := scheduler.next_firing():
        events += scheduler.fire(firing, shapes_of_the_results)
    events += scheduler.end()
"""

import heapq
from collections.abc import Collection, Mapping, Sequence

from workbench import events
from workbench.events import Counter, Event
from workbench.findings import Finding, Phase
from workbench.graph.graph import Graph, Shape
from workbench.graph.loops import loop_role, stream_tensors
from workbench.graph.node import Node
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.ops.core.call import element_count
from workbench.scheduler import rules
from workbench.scheduler.stalls import Stall, past_the_limit
from workbench.scheduler.state import Channel, Firing, Port, Status, Task


class Scheduler:
    def __init__(
        self, graph: Graph, shapes: Mapping[str, Shape | None], fed: Collection[str], limits: Limits = DEFAULT_LIMITS
    ) -> None:
        """`graph` has both passes, `shapes` are the inferred ones, and `fed` are the sources with values."""
        self.step = 0
        self.phase: Phase = "forward"
        self._graph = graph
        self._limits = limits
        streams = stream_tensors(graph)
        self.channels = {
            name: Channel(name, shape := shapes.get(name), element_count(shape) or 0, name in streams, fed=name in fed)
            for name in dict.fromkeys((*graph.writer, *graph.readers, *graph.output_tensors))
        }
        self.tasks = {node: self._task(node, position) for position, node in enumerate(graph.nodes)}
        self._current: list[Task] = []
        self._ready: list[int] = []
        self._events: list[Event] = []
        self._first_step = 0
        self._has_stalled = False

    def start(self, phase: Phase, nodes: Sequence[Node]) -> list[Event]:
        self.phase, self._first_step = phase, self.step
        self._current = [self.tasks[node] for node in nodes]
        self._events = [events.Started(self.step, phase, len(nodes))]
        for task in self._current:
            self._prepare(task)
        return self._events

    def next_firing(self) -> Firing | None:
        """The ready node that comes first in the file, or None when the pass can go no further."""
        while self._ready:
            task = self.tasks[self._graph.nodes[self._ready[0]]]
            if task.status is Status.READY:
                return rules.instruction(task)
            heapq.heappop(self._ready)
        return None

    def firing_of(self, node: Node) -> Firing | None:
        """The next firing of this node, if it is ready. It may be fired ahead of its turn."""
        task = self.tasks[node]
        return rules.instruction(task) if task.status is Status.READY else None

    def refusal(self, firing: Firing) -> Finding | None:
        """A finding if this node would fire more often than the limit allows."""
        task = self.tasks[firing.node]
        if task.role and (firings := rules.planned_firings(task) or 0) > self._limits.firings:
            return past_the_limit(task.node, firings, self._limits)
        return None

    def fire(self, firing: Firing, shapes: Sequence[Shape | None], seconds: float = 0.0) -> list[Event]:
        """Record that a node ran and wrote results of these shapes."""
        self.step += 1
        task, node = self.tasks[firing.node], firing.node
        counters = []
        for port in task.ports:
            counters.append(port.counter)
            port.consumed += port.required
            port.consumed_tokens += port.required_tokens
        task.firings += 1
        task.status = Status.WAITING
        written, outputs = [], []
        for index, channel in enumerate(task.outputs):
            if channel is not None and firing.writes[index] is not None:
                if (shape := shapes[index]) != channel.shape:
                    channel.shape, channel.size = shape, element_count(shape) or 0
                outputs.append(channel.produce())
                written.append(channel)
        last = rules.is_done(task)
        self._events = [
            events.Fired(
                self.step, self.phase, node.name, node.op, firing.iteration, (*counters,), (*outputs,), last, seconds
            )
        ]
        for channel in written:
            self._wake_readers(channel)
        if last:
            task.status = Status.DONE
            self._close(task.outputs)
        else:
            if task.role == "Memorize" and task.firings == node.attributes["steps"]:
                self._close(task.outputs[1:])
            self._prepare(task)
        return self._events

    def fail(self, firing: Firing) -> list[Event]:
        """Record that a node could not run. Whatever needs it will go on waiting."""
        self.step += 1
        self.tasks[firing.node].status = Status.FAILED
        return [events.Failed(self.step, self.phase, firing.node.name, firing.node.op)]

    def end(self) -> list[Event]:
        """Finished if no work is left. Otherwise Stalled, after a finding for each cause not reported before."""
        stall = Stall(self._graph, self._current, self.channels, self.phase, follows_a_stall=self._has_stalled)
        if not stall.work_is_left:
            return [events.Finished(self.step, self.phase, self.step - self._first_step)]
        self._has_stalled = True
        found = [events.Found(self.step, self.phase, finding) for finding in stall.findings]
        return [*found, events.Stalled(self.step, self.phase, tuple(stall.roots), stall.waiting)]

    def counters(self, node: Node) -> list[Counter]:
        return [port.counter for port in self.tasks[node].ports]

    def release(self) -> None:
        """Unties the state of a run that is over, so that it is freed without a search for cycles."""
        for task in self.tasks.values():
            task.ports.clear()
            task.outputs.clear()
        self.tasks, self.channels, self._current = {}, {}, []

    def _task(self, node: Node, position: int) -> Task:
        task = Task(node, position, loop_role(node))
        for index, name in enumerate(node.reads):
            if name:
                channel = self.channels[name]
                task.ports.append(Port(task, index, channel, channel.size))
                task.repeats |= channel.is_stream and task.role is None and index not in node.picks
        for name in node.outputs:
            task.outputs.append(self.channels[name] if self._graph.writer.get(name) is node else None)
            if output := task.outputs[-1]:
                output.writer = task
        return task

    def _prepare(self, task: Task) -> None:
        """Set R for the next firing, and wait for whatever is missing."""
        task.starved_ports = 0
        for port in task.ports:
            self._require(port)
            if port.starved:
                port.channel.waiting.append(port)
                task.starved_ports += 1
        if not task.starved_ports:
            self._make_ready(task)
        elif task.repeats and any(port.drained for port in task.ports):
            self._close(self._exhaust(task))

    def _require(self, port: Port) -> None:
        required = rules.requirement(port)
        if required != (port.required, port.required_tokens):
            port.required, port.required_tokens = required
            self._events.append(events.Required(self.step, self.phase, port.task.node.name, port.input, *required))

    def _wake_readers(self, channel: Channel) -> None:
        waiting, channel.waiting = channel.waiting, []
        for port in waiting:
            if port.task.status is Status.WAITING:
                self._require(port)
                port.task.starved_ports -= 1
                if not port.task.starved_ports:
                    self._make_ready(port.task)

    def _make_ready(self, task: Task) -> None:
        for port in task.ports:
            if not port.satisfied:
                self._events.append(events.Delivered(self.step, self.phase, task.node.name, port.channel.produce()))
                self._wake_readers(port.channel)
        if task.role == "Pop" and rules.is_done(task):  # It has no rows.
            self._close(self._exhaust(task))
            return
        task.status = Status.READY
        heapq.heappush(self._ready, task.position)
        self._events.append(events.Ready(self.step, self.phase, task.node.name))

    def _close(self, outputs: Sequence[Channel | None]) -> None:
        """These tensors get no more values, so a node that waits for the next one of a stream is done too."""
        closing = list(outputs)
        for channel in closing:
            if channel is None or channel.closed:
                continue
            channel.closed = True
            for port in channel.waiting:
                if port.task.repeats and port.drained and port.task.status is Status.WAITING:
                    closing += self._exhaust(port.task)

    def _exhaust(self, task: Task) -> list[Channel | None]:
        task.status = Status.DONE
        self._events.append(events.Exhausted(self.step, self.phase, task.node.name))
        return task.outputs
