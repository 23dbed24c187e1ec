"""HEFT: heterogeneous earliest finish time (Topcuoglu, Hariri and Wu, 2002).

A task's *rank* is its mean cost over the backends that can run it, plus the largest (transfer + rank) among its
children: roughly, the time from its start to the end of everything. Tasks are taken in descending rank, which puts
parents first. Each goes to the backend on which it would finish first, in an idle gap if one is long enough.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.events import Event
from workbench.findings import Finding, Phase
from workbench.graph.node import Node
from workbench.graph.order import reachable
from workbench.planning.placement.lane import Lane
from workbench.planning.workload import Work
from workbench.text import duration, number, printable, quoted
from workbench.tuning import few_collections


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


@dataclass(frozen=True, slots=True, eq=False)
class Cargo:
    """Something that tasks need. `maker` is None for the host. `typical` is the transfer time that ranks count."""

    maker: "Task | None"
    typical: float
    tensor: str | None = None
    bytes: int | None = None


@dataclass(slots=True, eq=False)
class Task:
    """costs: backend → the time, or its reason for refusing. returns: what must get to the host afterwards."""

    key: Hashable
    costs: Mapping[Hashable, float | str]
    needs: list[Cargo] = field(default_factory=list)
    returns: list[Cargo] = field(default_factory=list)
    work: Work | None = None


Delay = Callable[[Cargo, Hashable | None, Hashable | None], float]
"""The time that a cargo takes from one backend to a different one. None is the host."""


class Schedule(NamedTuple):
    slots: dict[Hashable, Slot]
    decisions: list[Decision]
    findings: list[Finding]


@few_collections()
def schedule(tasks: Sequence[Task], simulated: Mapping[Hashable, bool], delay: Delay) -> Schedule:
    """`tasks` has parents before children. `simulated` has every backend; of two that tie, the first wins."""
    ranks = _ranks(tasks)
    board = _Board(tasks, simulated, delay)
    # Rounded, so that ranks which differ only by the order of a sum are a tie, and keep the given order.
    for task in sorted(tasks, key=lambda task: -float(f"{ranks[task]:.12g}")):
        board.decide(task, ranks[task])
    return board.result


def _ranks(tasks: Sequence[Task]) -> dict[Task, float]:
    ranks = {task: max((cargo.typical for cargo in task.returns), default=0.0) for task in tasks}
    for task in reversed(tasks):
        times = [cost for cost in task.costs.values() if not isinstance(cost, str)]
        ranks[task] += sum(times) / len(times) if times else 0
        for cargo in task.needs:
            if cargo.maker:
                ranks[cargo.maker] = max(ranks[cargo.maker], cargo.typical + ranks[task])
    return ranks


class _Board:
    def __init__(self, tasks: Sequence[Task], simulated: Mapping[Hashable, bool], delay: Delay) -> None:
        self.result = Schedule({}, [], [])
        self._simulated = simulated
        self._delay = delay
        self._lanes = {backend: Lane() for backend in simulated}
        self._sent: set[tuple[Cargo, Hashable]] = set()
        self._stranded: set[Task] = set()  # Behind a task that has no backend.
        self._reported: set[Node] = set()
        self._children: dict[Task | None, list[Task]] = {}
        for task in tasks:
            for cargo in task.needs:
                self._children.setdefault(cargo.maker, []).append(task)

    def decide(self, task: Task, rank: float) -> None:
        if task in self._stranded and not all(isinstance(cost, str) for cost in task.costs.values()):
            return
        offers = tuple(self._offer(task, backend) for backend in self._lanes)
        willing = [(offer.finish, offer.start or 0.0, offer) for offer in offers if offer.finish is not None]
        work, decisions = task.work, self.result.decisions
        node = work.node.name if work else None
        phase: Phase = work.phase if work else "forward"
        backend, transfers = None, []
        if willing:
            finish, start, best = min(willing, key=lambda entry: entry[0])
            backend = best.backend
            self._lanes[backend].book(start, finish)
            firing = (node, work.firing.iteration, work.step) if work else ()
            self.result.slots[task.key] = Slot(backend, start, finish, best.simulated, *firing)
            transfers = self._send(task, backend)
        else:
            self._strand(task, offers, phase)
        decisions.append(Decision(len(decisions) + 1, phase, task.key, node, rank, backend, offers, tuple(transfers)))

    def _offer(self, task: Task, backend: Hashable) -> Offer:
        cost = task.costs[backend]
        if isinstance(cost, str):
            return Offer(backend, reason=cost, simulated=self._simulated[backend])
        ready = max([self._journey(cargo, backend)[2] for cargo in task.needs], default=0.0)
        start = self._lanes[backend].earliest(ready, cost)
        return Offer(backend, start, start + cost, None, self._simulated[backend])

    def _journey(self, cargo: Cargo, target: Hashable | None) -> tuple[Hashable | None, float, float]:
        """Where a cargo comes from, when it can leave, and when it is at the target."""
        source, made = None, 0.0
        if cargo.maker:
            slot = self.result.slots[cargo.maker.key]
            source, made = slot.backend, slot.finish
        return source, made, made if source == target else made + self._delay(cargo, source, target)

    def _send(self, task: Task, backend: Hashable) -> list[Transfer]:
        transfers = []
        for cargoes, reader, target in ((task.needs, task.key, backend), (task.returns, None, None)):
            for cargo in cargoes:
                source, start, finish = self._journey(cargo, target)
                shares_host_memory = None in (source, target) and start == finish
                if source != target and not shares_host_memory and (cargo, target) not in self._sent:
                    self._sent.add((cargo, target))
                    maker = cargo.maker.key if cargo.maker else None
                    transfers.append(Transfer(maker, reader, source, target, start, finish, cargo.tensor, cargo.bytes))
        return transfers

    def _strand(self, task: Task, offers: Sequence[Offer], phase: Phase) -> None:
        behind = reachable(self._children.get(task, ()), lambda other: self._children.get(other, ()), self._stranded)
        waiting = tuple(dict.fromkeys(other.work.node.name if other.work else str(other.key) for other in behind))
        reasons = printable("; ".join(map(str, offers))) or "there is none"
        name, title, made_at = str(task.key), f"the task {quoted(str(task.key))}", ""
        if task.work:
            node = task.work.node
            name, title, made_at = node.origin or node.name, node.title, node.made_at
            if node in self._reported:  # Once for a node of a loop.
                return
            self._reported.add(node)
        message = (
            f"No backend takes {title}: {reasons}. Add a backend that supports it and has a timing for it.{made_at}"
        )
        self.result.findings.append(Finding("unsupported", "error", message, name, phase=phase, waiting=waiting))
