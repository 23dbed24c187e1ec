"""What the scheduler keeps: a Channel per tensor, a Task per node, and a Port per input of a node."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from workbench.events import Counter
from workbench.graph.graph import Graph, Shape
from workbench.graph.iterations import Value, loop_role, stream_tensors
from workbench.graph.node import Node
from workbench.ops.core.call import element_count


class Status(Enum):
    WAITING = auto()
    READY = auto()
    DONE = auto()
    FAILED = auto()


class Firing(NamedTuple):
    """The scheduler's instruction: run this node on these values, and keep its results under those."""

    node: Node
    iteration: int
    reads: tuple[Value | None, ...]
    writes: tuple[Value | None, ...]


@dataclass(slots=True, eq=False)
class Channel:
    """The producer's side of a tensor. Reading never lowers P, so any number of ports can share it."""

    tensor: str
    shape: Shape | None  # As inferred at first, then that of the latest value.
    size: int  # The elements of that shape, or 0 while they are unknown.
    is_stream: bool
    writer: "Task | None" = None
    fed: bool = False  # An input or a weight that has a value.
    produced: int = 0
    totals: list[int] = field(default_factory=list)  # P in elements after each token.
    closed: bool = False  # Its writer will deliver nothing more.
    waiting: "list[Port]" = field(default_factory=list)

    def produce(self, shape: Shape | None) -> None:
        """Adds one value to P."""
        if shape != self.shape:
            self.shape, self.size = shape, element_count(shape) or 0
        self.produced += self.size
        self.totals.append(self.produced)


@dataclass(slots=True, eq=False)
class Port:
    """The consumer's side: C and R of one input."""

    task: "Task"
    input: int
    channel: Channel
    required: int
    required_tokens: int = 1
    consumed: int = 0
    consumed_tokens: int = 0

    def consume(self) -> None:
        """Adds R to C."""
        self.consumed += self.required
        self.consumed_tokens += self.required_tokens

    @property
    def satisfied(self) -> bool:
        """Whether C + R ≤ P, in elements and in tokens."""
        elements, tokens = self.channel.produced, len(self.channel.totals)
        return self.consumed + self.required <= elements and self.consumed_tokens + self.required_tokens <= tokens

    @property
    def starved(self) -> bool:
        """Not satisfied, and asking would not help."""
        channel = self.channel
        return not (self.satisfied or can_ask(self.task.node, channel.fed, channel.is_stream, len(channel.totals)))

    @property
    def drained(self) -> bool:
        """It has read all of a stream that has ended."""
        return self.channel.is_stream and self.channel.closed and self.consumed_tokens >= len(self.channel.totals)

    @property
    def counter(self) -> Counter:
        channel = self.channel
        return Counter(
            channel.tensor,
            self.input,
            self.consumed,
            self.required,
            channel.produced,
            self.consumed_tokens,
            self.required_tokens,
            len(channel.totals),
        )


@dataclass(slots=True, eq=False)
class Task:
    node: Node
    position: int
    role: str | None  # Pop, Memorize or Stack.
    ports: list[Port] = field(default_factory=list)
    outputs: list[Channel | None] = field(default_factory=list)
    repeats: bool = False  # An ordinary node that reads a stream, and so fires once per value of it.
    status: Status = Status.WAITING
    firings: int = 0
    starved_ports: int = 0

    @property
    def has_read_its_whole_stream(self) -> bool:
        """It fires once per value of a stream, and has read all of one that has ended."""
        return self.repeats and any(port.drained for port in self.ports)


def wired(
    graph: Graph, shapes: Mapping[str, Shape | None], fed: Collection[str]
) -> tuple[dict[str, Channel], dict[Node, Task]]:
    """The state before anything has fired."""
    streams = stream_tensors(graph)
    channels = {
        name: Channel(name, shape := shapes.get(name), element_count(shape) or 0, name in streams, fed=name in fed)
        for name in dict.fromkeys((*graph.writer, *graph.readers, *graph.output_tensors))
    }
    tasks = {node: Task(node, position, loop_role(node)) for position, node in enumerate(graph.nodes)}
    for node, task in tasks.items():
        for index, name in enumerate(node.reads):
            if name:
                task.ports.append(Port(task, index, channels[name], channels[name].size))
                task.repeats |= name in streams and task.role is None and index not in node.picks
        for name in node.outputs:
            task.outputs.append(channels[name] if graph.writer.get(name) is node else None)
            if output := task.outputs[-1]:
                output.writer = task
    return channels, tasks


def can_ask(reader: Node, fed: bool, is_stream: bool, tokens: int) -> bool:
    """Whether a tensor is delivered on demand: an input, a weight, or a steady tensor that a loop needs again.

    A Stack is there to collect firings, so a node that fired once does not fill it.
    """
    return fed or (tokens > 0 and not is_stream and not reader.is_own("Stack"))
