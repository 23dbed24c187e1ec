"""Everything the engine decides, as frozen records that hold names and numbers, never arrays.

Each event has a `step` and a `phase`, and `str(event)` is one log line. Step n is the n-th firing of the run and step 0
is its start. The waves of the dims phase come before that, so their steps are negative.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.findings import Finding, Phase
from workbench.text import axes_text, count, listing, names, printable, quoted, shape_text

__all__ = [
    "AxesNamed",
    "Candidate",
    "Counter",
    "Delivered",
    "DimsInferred",
    "Edited",
    "Event",
    "Exhausted",
    "Failed",
    "Finished",
    "Fired",
    "Found",
    "KernelChosen",
    "NonFinite",
    "Output",
    "Ready",
    "Required",
    "Rewound",
    "Stalled",
    "Started",
]


class Counter(NamedTuple):
    """C, R and P of one input of a node, in elements and in tokens (delivered tensors)."""

    tensor: str
    input: int
    consumed: int
    required: int
    produced: int
    consumed_tokens: int
    required_tokens: int
    produced_tokens: int

    @property
    def satisfied(self) -> bool:
        """Whether C + R ≤ P, for both numbers."""
        return (
            self.consumed + self.required <= self.produced
            and self.consumed_tokens + self.required_tokens <= self.produced_tokens
        )

    def __str__(self) -> str:
        return (
            f"C {self.consumed}:{self.consumed_tokens} + R {self.required}:{self.required_tokens} "
            f"{'≤' if self.satisfied else '>'} P {self.produced}:{self.produced_tokens}"
        )


class Output(NamedTuple):
    """A tensor that was just delivered, with its P after the delivery."""

    tensor: str
    produced: int
    produced_tokens: int

    def __str__(self) -> str:
        return f"{quoted(self.tensor)} P {self.produced}:{self.produced_tokens}"


class Candidate(NamedTuple):
    """One kernel that was considered for a node, and why it matched or not."""

    kernel: str
    matches: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.kernel} {'matches' if self.matches else 'refuses'} ({self.reason})"


@dataclass(frozen=True, slots=True)
class Event:
    """The base of all events."""

    step: int
    phase: Phase

    def describe(self) -> str:
        """The log line without its step and phase."""
        return type(self).__name__

    def __str__(self) -> str:
        return printable(f"{self.step:>4} {self.phase:<8} {self.describe()}")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


@dataclass(frozen=True, slots=True)
class DimsInferred(Event):
    """A tensor's shape and dtype were worked out. `node` is None for an input or a weight."""

    node: str | None
    tensor: str
    shape: tuple[int | str | None, ...] | None
    dtype: str | None

    def describe(self) -> str:
        if self.shape is None:
            return f"the shape of {quoted(self.tensor)} is not known before the run"
        return f"{quoted(self.tensor)} is {shape_text(self.shape)} {self.dtype or ''}".rstrip()


@dataclass(frozen=True, slots=True)
class AxesNamed(Event):
    """Axis names reached a tensor through `node`, travelling "down" from the inputs or "up" from the outputs."""

    node: str | None
    tensor: str
    axes: tuple[str | None, ...]
    direction: str

    def describe(self) -> str:
        way = f", passed {self.direction} by {quoted(self.node)}" if self.node else ""
        return f"{quoted(self.tensor)} has axes {axes_text(self.axes)}{way}"


@dataclass(frozen=True, slots=True)
class Started(Event):
    """The forward or backward pass begins."""

    nodes: int

    def describe(self) -> str:
        return f"starts with {count(self.nodes, 'node')} to run"


@dataclass(frozen=True, slots=True)
class Delivered(Event):
    """An input, a weight, or a tensor from outside a loop was delivered because `node` asked for it."""

    node: str
    output: Output

    def describe(self) -> str:
        return f"{self.output}, delivered on demand of {quoted(self.node)}"


@dataclass(frozen=True, slots=True)
class Required(Event):
    """R of one input is not simply the inferred size of its tensor: in a loop, or when the size depends on data."""

    node: str
    input: int
    required: int
    required_tokens: int

    def describe(self) -> str:
        return f"{quoted(self.node)} next needs R {self.required}:{self.required_tokens} on input {self.input}"


@dataclass(frozen=True, slots=True)
class Ready(Event):
    """Every input of a node has C + R ≤ P."""

    node: str

    def describe(self) -> str:
        return f"{quoted(self.node)} is ready"


@dataclass(frozen=True, slots=True)
class KernelChosen(Event):
    """The kernels that were considered for a node, best first. `kernel` is None when none matched."""

    node: str
    kernel: str | None
    candidates: tuple[Candidate, ...]

    def describe(self) -> str:
        choice = f"uses kernel {self.kernel}" if self.kernel else "has no kernel"
        return f"{quoted(self.node)} {choice}: " + "; ".join(map(str, self.candidates))


@dataclass(frozen=True, slots=True)
class Fired(Event):
    """A node ran. `counters` are those that allowed it; `last` is false if it is due to fire again."""

    node: str
    op: str
    iteration: int
    counters: tuple[Counter, ...]
    outputs: tuple[Output, ...]
    last: bool
    seconds: float = field(compare=False)

    def describe(self) -> str:
        again = f" (iteration {self.iteration})" if self.iteration or not self.last else ""
        reads = listing(f"{quoted(counter.tensor)} {counter}" for counter in self.counters)
        writes = listing(map(str, self.outputs))
        return f"{self.op} {quoted(self.node)} fired{again}: {reads or 'no inputs'} → {writes or 'no output yet'}"


@dataclass(frozen=True, slots=True)
class Exhausted(Event):
    """A node in a loop is done, because its inputs will deliver nothing more."""

    node: str

    def describe(self) -> str:
        return f"{quoted(self.node)} has nothing more to read"


@dataclass(frozen=True, slots=True)
class NonFinite(Event):
    """A node wrote a tensor that holds NaN or Inf."""

    node: str
    tensor: str
    iteration: int
    nans: int
    infinities: int

    def describe(self) -> str:
        return f"{quoted(self.tensor)} holds {self.nans:,} NaN and {self.infinities:,} Inf"


@dataclass(frozen=True, slots=True)
class Failed(Event):
    """It was a node's turn and it could not run. A finding says why."""

    node: str
    op: str

    def describe(self) -> str:
        return f"{self.op} {quoted(self.node)} failed"


@dataclass(frozen=True, slots=True)
class Edited(Event):
    """From here on the tensor holds a value that the user set."""

    tensor: str
    iteration: int

    def describe(self) -> str:
        return f"{quoted(self.tensor)} was set by hand"


@dataclass(frozen=True, slots=True)
class Found(Event):
    """A finding was made."""

    finding: Finding

    def describe(self) -> str:
        return str(self.finding)


@dataclass(frozen=True, slots=True)
class Finished(Event):
    """A pass ended with no work left."""

    firings: int

    def describe(self) -> str:
        return f"finished after {count(self.firings, 'firing')}"


@dataclass(frozen=True, slots=True)
class Stalled(Event):
    """A pass ended with work left. `roots` pairs each root node with its stuck input; `waiting` are behind them."""

    roots: tuple[tuple[str, Counter], ...]
    waiting: tuple[str, ...]

    def describe(self) -> str:
        where = listing(f"{quoted(node)} input {counter.input} ({counter})" for node, counter in self.roots)
        behind = f"; left waiting: {names(self.waiting)}" if self.waiting else ""
        return f"stalled {f'at {where}' if where else 'after a fault'}{behind}"


@dataclass(frozen=True, slots=True)
class Rewound(Event):
    """Sent to subscribers only, never logged: forget every event whose step is later than this one's."""

    def describe(self) -> str:
        return f"went back to step {self.step}"
