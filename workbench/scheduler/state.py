"""What the scheduler keeps: a Channel per tensor, a Task per node, and a Port per input of a node."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from workbench.events import Counter, Output
from workbench.graph.graph import Shape
from workbench.graph.loops import Value
from workbench.graph.node import Node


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

    def produce(self) -> Output:
        """Adds one value to P."""
        self.produced += self.size
        self.totals.append(self.produced)
        return Output(self.tensor, self.produced, len(self.totals))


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

    @property
    def satisfied(self) -> bool:
        channel = self.channel
        return self.consumed + self.required <= channel.produced and self.consumed_tokens + self.required_tokens <= len(
            channel.totals
        )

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


def can_ask(reader: Node, fed: bool, is_stream: bool, tokens: int) -> bool:
    """Whether a tensor is delivered on demand: an input, a weight, or a steady tensor that a loop needs again.

    A Stack is there to collect firings, so a node that fired once does not fill it.
    """
    return fed or (tokens > 0 and not is_stream and not reader.is_own("Stack"))
