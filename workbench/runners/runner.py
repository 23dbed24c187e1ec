"""The Runner interface, and the Run that every runner gives: tensors, and as much as is known of how they were made."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.graph.dtypes import DType
from workbench.graph.iterations import Address
from workbench.graph.node import Node
from workbench.graph.values import loaded
from workbench.limits import Limits
from workbench.trace.store import LazyMapping, Store
from workbench.trace.trace import Trace


class Caller(NamedTuple):
    """A PyTorch module that is running, and the line of the user's code at which it stands."""

    module: str
    source: str | None


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """One operation of a run: a node's firing, or one of PyTorch's operators."""

    op: str
    reads: tuple[Address, ...]
    writes: tuple[Address, ...]
    moves: bool = False  # It only hands elements on, in this order or another.
    draws: bool = False  # It drew random numbers.
    node: Node | None = None
    scope: Address | None = None  # The run of a body that the node lies in.
    rerun: Callable[[Sequence[Any]], Sequence[Any] | None] | None = None  # On other operands. None if it fails.
    callers: tuple[Caller, ...] = ()  # From the outside in.


@dataclass(eq=False, kw_only=True)
class Run:
    """naming: "same" if an address means what it does in the subject; "dump" if it does, but memory may have been
        laid out otherwise or written over; "own" if it is a hint at most.
    inputs, outputs: by the subject's names for them, where it has one.
    further: what a module or a function returns beyond the subject's outputs.
    delivered: the outputs of a plain run, where looking at the tensors may have changed them.
    gradients: a tensor → its gradient.
    failure: why the model does not work there, which is a difference.
    doubts: why it gives too little evidence, which is none.
    retry: runs some of the subject's nodes alone in the plain way, and gives their results or raises Refused.
    """

    title: str
    naming: Literal["same", "dump", "own"] = "own"
    tensors: dict[Address, Any] = field(default_factory=dict)  # In the order of computation. Some may be on disk.
    labels: dict[Address, str] = field(default_factory=dict)  # Where its name for a tensor is not the address's.
    steps: list[Step] = field(default_factory=list)
    weights: set[Address] = field(default_factory=set)
    inputs: dict[str, Address] = field(default_factory=dict)
    outputs: dict[str, Address] = field(default_factory=dict)
    further: list[str] = field(default_factory=list)
    delivered: Mapping[str, Any] = field(default_factory=dict)
    gradients: dict[Address, Address] = field(default_factory=dict)
    precision: DType | None = None  # What it computes in, if that is coarser than its tensors show.
    may_have_drawn: bool = True
    absent: str = "no tensor of the reference was matched to it"
    reasons: dict[str, str] = field(default_factory=dict)  # Node → why its results are absent, if not for that.
    unchecked: dict[str, str] = field(default_factory=dict)  # Node → why its agreement would prove nothing.
    failure: str = ""
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    retry: Callable[[Sequence[Node]], Mapping[str, Any]] | None = None
    trace: Trace | None = None

    def value(self, address: Address) -> Any:
        return loaded(self.tensors[address])

    def shape(self, address: Address) -> tuple[int, ...] | None:
        """None for what is no tensor. Nothing is read from disk."""
        return getattr(self.tensors.get(address), "shape", None)

    def label(self, address: Address) -> str:
        return self.labels.get(address, address.name)

    def output(self, label: str) -> Any:
        """As a user would get it. None if it was not computed."""
        if label in self.delivered:
            return self.delivered[label]
        return self.value(self.outputs[label]) if self.outputs.get(label) in self.tensors else None

    def within(self, limits: Limits) -> "Run":
        """With its arrays in the budget that traces share, and on disk past that."""
        store = Store(limits)
        tensors = {at: value if at in self.weights else store.keep(value) for at, value in self.tensors.items()}
        delivered = LazyMapping({label: store.keep(value) for label, value in self.delivered.items()})
        store.make_room()
        return replace(self, tensors=tensors, delivered=delivered)

    def varying(self, steps: Iterable[Step]) -> list[Step]:
        """Those that depend on an input."""
        return [step for step in steps if not self.stored.issuperset(step.writes)]

    @cached_property
    def maker(self) -> Mapping[Address, Step]:
        return {address: step for step in self.steps for address in step.writes}

    @cached_property
    def readers(self) -> Mapping[Address, list[Step]]:
        readers: dict[Address, list[Step]] = {}
        for step in self.steps:
            for address in dict.fromkeys(step.reads):
                readers.setdefault(address, []).append(step)
        return readers

    @cached_property
    def order(self) -> Mapping[Step, int]:
        return {step: position for position, step in enumerate(self.steps)}

    @cached_property
    def stored(self) -> set[Address]:
        """The weights, and what is computed from them alone."""
        stored = set(self.weights)
        for step in self.steps:
            if not step.draws and stored.issuperset(step.reads):
                stored.update(step.writes)
        return stored


class Runner(ABC):
    """Inputs go by the subject's names. `repeatable` is false for what was run once, on inputs of its own."""

    title: str
    repeatable = True
    by_position: Sequence[str] = ()  # The inputs that only their order has paired with the reference's.

    @abstractmethod
    def outputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """What a user would get, by its own names, at the least cost. Raises Refused if it cannot run."""

    @abstractmethod
    def record(self, inputs: Mapping[str, Any], subject: Trace) -> Run:
        """A run with all that can be seen of it, and with the subject's backward pass if it can do one."""

    def close(self) -> None:  # noqa: B027 (Most hold nothing.)
        """Frees files and sessions."""


def at_top(name: str, turn: int = 0) -> Address:
    return Address(None, name, turn)


def paired_outputs(ours: Mapping[str, Any], theirs: Mapping[str, Any], *, ordered: bool) -> dict[str, str]:
    """Their name for an output → ours. Names decide; then the order, if it means something; then the values."""
    pairs = {name: name for name in theirs if name in ours}
    mine, others = ([name for name in side if name not in pairs] for side in (ours, theirs))
    if len(mine) == len(others) and (ordered or len(mine) == 1):
        return pairs | dict(zip(others, mine, strict=True))
    for name in mine:
        alike = [other for other in others if other not in pairs and _shape(theirs[other]) == _shape(ours[name])]
        distances = {other: _distance(ours[name], theirs[other]) for other in alike}
        if alike and (len(alike) == 1 or min(distances.values()) < 0.5):
            pairs[min(alike, key=distances.__getitem__)] = name
    return pairs


def _shape(value: Any) -> Any:
    return getattr(value, "shape", type(value))


@np.errstate(all="ignore")
def _distance(ours: Any, theirs: Any) -> float:
    if not all(isinstance(each, np.ndarray) and each.dtype.kind not in "Oc" for each in (ours, theirs)):
        return np.inf
    ours, theirs = np.nan_to_num(ours.astype(float)), np.nan_to_num(theirs.astype(float))
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1))
