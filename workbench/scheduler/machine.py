"""The counter scheduler. It decides which node fires next, from sizes alone: it never sees a tensor.

Every tensor has P, what has been produced. Every input of a node has C, what it has consumed, and R, what one firing
requires. The whole rule is this:

    A node is ready when C + R ≤ P on every input.
    Firing adds R to the C of each input, and one value to the P of each output.

C, R and P each count both elements and tokens. A token is one delivered tensor, so an empty tensor is waited for too.

Nothing is ever searched for. An input that lacks something stands in the waiting list of its tensor, and its node
counts how many such inputs it has. Each new value empties that list. A node whose count reaches zero joins the ready
queue, where the first in the file goes first. So a run takes time in proportion to its firings and their edges.

    scheduler.start(nodes)
    while firing := scheduler.next_firing():
        scheduler.fire(firing, shapes_of_the_results)

`state` has the three things that are counted on: a Channel per tensor, a Task per node, and a Port per input. Most
nodes fire once. Only the loops of a Builder fire more often, and `rules` says how. On a first reading, skip the last
section of the class, which is about them.
"""

import heapq
from collections.abc import Collection, Mapping, Sequence

from workbench.graph.graph import Graph, Shape
from workbench.graph.node import Node
from workbench.scheduler import rules
from workbench.scheduler.state import Channel, Firing, Port, Status, Task, wired


class Scheduler:
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape | None], fed: Collection[str]) -> None:
        """`shapes` are those expected of the tensors. `fed` are the inputs and weights that have values."""
        self.channels, self.tasks = wired(graph, shapes, fed)
        self._nodes = graph.nodes
        self._ready: list[int] = []  # A heap of positions in the file.

    # What the engine calls.

    def start(self, nodes: Sequence[Node]) -> None:
        """Begins a pass over these nodes: first the forward ones, and later the backward ones."""
        for node in nodes:
            self._wait_for_inputs(self.tasks[node])

    def next_firing(self) -> Firing | None:
        """The ready node that comes first in the file, or None when the pass can go no further."""
        while self._ready:
            if firing := self.firing_of(self._nodes[self._ready[0]]):
                return firing
            heapq.heappop(self._ready)  # It has fired since it joined the queue.
        return None

    def firing_of(self, node: Node) -> Firing | None:
        """The next firing of this node, if it is ready. Any ready node may be fired, also ahead of its turn."""
        task = self.tasks[node]
        return rules.instruction(task) if task.status is Status.READY else None

    def fire(self, firing: Firing, shapes: Sequence[Shape | None]) -> None:
        """Takes note that a node ran, and that its results have these shapes."""
        task = self.tasks[firing.node]
        for channel in self._count_firing(task, firing, shapes):
            self._wake_readers(channel)
        if task.status is Status.DONE:
            self._close(task.outputs)
        else:
            self._go_round_again(task)

    def fail(self, firing: Firing) -> None:
        """Takes note that a node could not run. It produces nothing, so whatever needs it goes on waiting."""
        self.tasks[firing.node].status = Status.FAILED

    # The life of a node: it waits, is woken, becomes ready, and fires.

    def _wait_for_inputs(self, task: Task) -> None:
        task.starved_ports = 0
        for port in task.ports:
            self._set_requirement(port)
            if port.starved:
                port.channel.waiting.append(port)
                task.starved_ports += 1
        if task.starved_ports == 0:
            self._make_ready(task)
        elif task.has_run_dry:
            self._close(self._retire(task))

    def _set_requirement(self, port: Port) -> None:
        port.required, port.required_tokens = rules.requirement(port)

    def _wake_readers(self, channel: Channel) -> None:
        """A tensor has a new value, which is the one thing that each port in its waiting list lacked."""
        waiting, channel.waiting = channel.waiting, []
        for port in waiting:
            if port.task.status is Status.WAITING:
                self._set_requirement(port)  # R was the expected size, and now the real one is known.
                port.task.starved_ports -= 1
                if port.task.starved_ports == 0:
                    self._make_ready(port.task)

    def _make_ready(self, task: Task) -> None:
        for port in task.ports:
            if not port.satisfied:  # It is not starved either, so its tensor is one that is delivered on demand.
                self._deliver(port)
                self._wake_readers(port.channel)
        if rules.planned_firings(task) == 0:  # A loop over no rows.
            self._close(self._retire(task))
        else:
            self._join_queue(task)

    def _deliver(self, port: Port) -> None:
        """No node writes an input or a weight, so its P rises when a reader asks for it."""
        port.channel.produce(port.channel.shape)

    def _join_queue(self, task: Task) -> None:
        task.status = Status.READY
        heapq.heappush(self._ready, task.position)

    def _count_firing(self, task: Task, firing: Firing, shapes: Sequence[Shape | None]) -> list[Channel]:
        """Raises each C and each P. Gives the tensors that got a value."""
        for port in task.ports:
            port.consume()
        written = []
        for channel, value, shape in zip(task.outputs, firing.writes, shapes, strict=True):
            if channel and value:
                channel.produce(shape)
                written.append(channel)
        task.firings += 1
        task.status = Status.DONE if rules.is_done(task) else Status.WAITING
        return written

    # How a loop goes on, and how it ends. A tensor that gets a value in every iteration is a stream. A node that reads
    # one does not know how long it is: it fires once per value, until it has read all of a stream that is closed.

    def _go_round_again(self, task: Task) -> None:
        self._close(rules.outputs_ended_early(task))
        self._wait_for_inputs(task)

    def _close(self, channels: Sequence[Channel | None]) -> None:
        """These tensors get no more values. A node that waits for another is done, and its outputs close in turn."""
        closing = list(channels)
        for channel in closing:  # The list grows as the end of the loop spreads.
            if channel and not channel.closed:
                channel.closed = True
                for port in channel.waiting:
                    if port.task.status is Status.WAITING and port.task.has_run_dry:
                        closing += self._retire(port.task)

    def _retire(self, task: Task) -> list[Channel | None]:
        """A node that waited for another iteration will get none. Gives its outputs, which are to be closed."""
        task.status = Status.DONE
        return task.outputs
