"""The records of a placement: where each task went, what was weighed, and what had to be sent."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from workbench.events import Event
from workbench.text import duration, number, quoted


class Slot(NamedTuple):
    """Where and when a task runs. `simulated` says that its duration was described, not measured.

    node, iteration, step: for a graph, the firing that the task stands for, and its step in `placement.trace`.
    """

    backend: Hashable
    start: float
    finish: float
    simulated: bool = True
    node: str | None = None
    iteration: int = 0
    step: int | None = None


class Offer(NamedTuple):
    """One backend's answer for a task: when it could start and finish, or else the `reason` why it refuses."""

    backend: Hashable
    start: float | None = None
    finish: float | None = None
    reason: str | None = None
    simulated: bool = True

    def __str__(self) -> str:
        return self._text(number)

    def _text(self, time: Callable[[float], str]) -> str:
        if self.finish is None:
            return f"{self.backend} refuses ({self.reason})"
        return f"{self.backend} would finish at {time(self.finish)}{' (simulated)' if self.simulated else ''}"


class Transfer(NamedTuple):
    """Data on its way from the task `source` to the task `target` on another backend. Its time is simulated.

    None in place of a task and its backend is the host, which holds a graph's inputs and takes its results. A tensor
    goes to a backend once, so `target` is the first of its readers that was placed there.
    """

    source: Hashable | None
    target: Hashable | None
    source_backend: Hashable | None
    target_backend: Hashable | None
    start: float
    finish: float
    tensor: str | None = None
    bytes: int | None = None


@dataclass(frozen=True, slots=True)
class Decision(Event):
    """A task was given to the backend that finishes it first. Steps count the decisions, from 1.

    backend: None if every backend refused. offers: one per backend. transfers: those that this choice made necessary.
    """

    task: Hashable
    node: str | None
    rank: float
    backend: Hashable | None
    offers: tuple[Offer, ...]
    transfers: tuple[Transfer, ...]

    def describe(self) -> str:
        """The decision and every offer, in one line."""
        time = number if self.node is None else duration  # Only a graph's times have a unit.
        verdict = "has no backend" if self.backend is None else f"goes to {self.backend}"
        offers = "; ".join(offer._text(time) for offer in self.offers)
        return f"{quoted(str(self.task))} (rank {time(self.rank)}) {verdict}: {offers}"
