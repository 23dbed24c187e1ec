"""The counter scheduler. It decides which node fires next. It sees the sizes of tensors, and never their numbers.

Every tensor has P, what has been produced. Every input of a node has C, what it has consumed, and R, what one firing
requires. The rule is this:

    A node is ready when C + R ≤ P on every input.
    Firing adds R to the C of each input, and raises the P of each output that it writes.
    A tensor that needs no firing to exist, such as a weight, is delivered on demand: its P rises when a node asks.

C, R and P each count elements, as a runtime with buffers does, and also tokens. A token is one delivery of a tensor,
and is counted so that an empty tensor is waited for too.

An input is *satisfied* if C + R ≤ P. It is *starved* if it is not, and asking would not help, because another node has
to fire first. A starved input stands in the waiting list of its tensor, and its node counts how many of those it has.
When that count reaches zero, the node joins the ready queue, where the one that the model lists first goes first.
Nothing is ever searched for, so a run takes time in proportion to its firings and their edges.

    scheduler.start(nodes)
    while firing := scheduler.next_firing():
        scheduler.fire(firing, shapes_of_the_results)

`state` has what is counted on: a Channel per tensor, a Task per node, and a Port per input of a node. Most nodes fire
once, and their R is one whole tensor. Only loops written with `pop`, `memorize` and `stack` differ, as `rules` says. On
a first reading, pass over the last section of the class and the calls of it: it does nothing in a graph with no loop.
"""

import heapq
from collections.abc import Collection, Mapping, Sequence

from workbench.graph.graph import Graph, Shape
from workbench.graph.node import Node
from workbench.scheduler import rules
from workbench.scheduler.state import Channel, Firing, Port, Status, Task, wired


class Scheduler:
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape | None], fed: Collection[str]) -> None:
        """`shapes` are those expected of the tensors. `fed` are the model's inputs and weights that were given."""
        self.channels, self.tasks = wired(graph, shapes, fed)
        self._nodes = graph.nodes
        self._ready: list[int] = []  # The ready queue: a heap of positions in the model's list of nodes.

    # What the engine calls.

    def start(self, nodes: Sequence[Node]) -> None:
        """Begins a pass over these nodes: first the forward ones, and later the backward ones."""
        for node in nodes:
            self._wait_for_inputs(self.tasks[node])

    def next_firing(self) -> Firing | None:
        """The ready node that the model lists first, or None when the pass can go no further."""
        while self._ready:
            if firing := self.firing_of(self._nodes[self._ready[0]]):
                return firing
            heapq.heappop(self._ready)  # It has fired since it joined the queue.
        return None

    def firing_of(self, node: Node) -> Firing | None:
        """The next firing of this node, if it is ready. Any ready node may be fired, also ahead of its turn."""
        task = self.tasks[node]
        return rules.next_firing(task) if task.status is Status.READY else None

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
        elif task.has_read_its_whole_stream:
            self._close(self._retire(task))

    def _set_requirement(self, port: Port) -> None:
        port.required, port.required_tokens = rules.requirement(port)

    def _wake_readers(self, channel: Channel) -> None:
        """A tensor has a new token. A node only ever waits for the next one, so nobody in its list starves any more."""
        waiting, channel.waiting = channel.waiting, []
        for port in waiting:
            if port.task.status is Status.WAITING:
                self._set_requirement(port)  # R was the expected size, and now the real one is known.
                port.task.starved_ports -= 1
                if port.task.starved_ports == 0:
                    self._make_ready(port.task)

    def _make_ready(self, task: Task) -> None:
        for port in task.ports:
            if not port.satisfied:  # No input is starved by now, so asking for this one helps.
                self._deliver(port)
                self._wake_readers(port.channel)
        if rules.planned_firings(task) == 0:  # A loop over no rows.
            self._close(self._retire(task))
        else:
            self._join_queue(task)

    def _deliver(self, port: Port) -> None:
        """For an input of the model, a weight, or a tensor from outside a loop that each iteration reads again."""
        port.channel.produce(port.channel.shape)

    def _join_queue(self, task: Task) -> None:
        task.status = Status.READY
        heapq.heappush(self._ready, task.position)

    def _count_firing(self, task: Task, firing: Firing, shapes: Sequence[Shape | None]) -> list[Channel]:
        """Raises each C and each P. Gives the tensors that got a token."""
        for port in task.ports:
            port.consume()
        written = []
        for channel, is_written, shape in zip(task.outputs, firing.writes, shapes, strict=True):
            if channel and is_written:  # An optional output may be left out, and a loop node may skip one.
                channel.produce(shape)
                written.append(channel)
        task.firings += 1
        task.status = Status.DONE if rules.is_done(task) else Status.WAITING
        return written

    # How a loop goes on, and how it ends. A tensor that gets a token in every iteration is a stream. A node that reads
    # one does not know how long it is: it fires once per token, until it has read all of a stream that is closed.

    def _go_round_again(self, task: Task) -> None:
        self._close(rules.outputs_ended_early(task))
        self._wait_for_inputs(task)

    def _close(self, channels: Sequence[Channel | None]) -> None:
        """These tensors get no more tokens. A node that waits for another is done, and its outputs close in turn."""
        closing = list(channels)
        for channel in closing:  # The list grows as the end of the loop spreads.
            if channel and not channel.closed:
                channel.closed = True
                for port in channel.waiting:
                    if port.task.status is Status.WAITING and port.task.has_read_its_whole_stream:
                        closing += self._retire(port.task)

    def _retire(self, task: Task) -> list[Channel | None]:
        """A node that waited for another iteration will get none. Gives its outputs, which are to be closed."""
        task.status = Status.DONE
        return task.outputs
