"""Which of the ready nodes goes first: by a policy, by the user's function, or as another runtime did it.

An order chooses among the nodes that are ready, so it never changes a value. Workers are simulated: every firing takes
one tick, and what it makes ready can start in the next.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from workbench import events
from workbench.errors import WorkbenchError
from workbench.findings import Finding, Phase
from workbench.graph.graph import Graph, Shape
from workbench.graph.node import Node
from workbench.scheduler.machine import Scheduler
from workbench.scheduler.state import Firing, Port, Status, Task
from workbench.text import names, quoted, times

POLICIES = {
    "file": "it comes first in the file",
    "depth-first": "it became ready last",
    "breadth-first": "it has been ready the longest",
    "critical-path": "it has the longest chain of nodes behind it",
    "memory": "it is next in the order that needs the least memory",
}
_REASONS = {**POLICIES, "function": "your function chose it", "list": "it is next in the given order"}
_Objection: TypeAlias = tuple[Finding, Port | None]


@dataclass(frozen=True)
class Order:
    """policy: one of POLICIES, "function" or "list". ranks: for "critical-path" and "memory", the lowest goes first.

    listed: the node names of a "list", with "" for an entry that is passed over.
    measured: from a profile, the thread and the seconds of each node.
    """

    policy: str = "file"
    workers: int = 1
    ranks: Mapping[str, int] = field(default_factory=dict)
    function: Any = None
    listed: tuple[str, ...] = ()
    measured: Mapping[str, tuple[int, float, float]] = field(default_factory=dict)

    @property
    def is_plain(self) -> bool:
        """The scheduler's own: one node at a time, in the file's order."""
        return self.policy == "file" and self.workers == 1

    @property
    def reason(self) -> str:
        """Why the first of the ready nodes is first."""
        return _REASONS[self.policy]

    @cached_property
    def places(self) -> Mapping[str, Sequence[int]]:
        """Where each node is listed, from 1."""
        places: dict[str, list[int]] = {}
        for place, name in enumerate(self.listed, 1):
            places.setdefault(name, []).append(place)
        return places

    def rank(self, node: str, ready_at: int) -> int:
        """Of two ready nodes the lower goes first, or else the first in the file. `ready_at` is a step."""
        return {"depth-first": -ready_at, "breadth-first": ready_at}.get(self.policy, self.ranks.get(node, 0))


FILE_ORDER = Order()


class Ordered(Scheduler):
    """A scheduler whose ready queue follows an Order. `objection` is set if a listed order breaks the counter rule."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Shape | None], fed: Collection[str], order: Order) -> None:
        super().__init__(graph, shapes, fed)
        self.objection: _Objection | None = None
        self._order = order
        self._steps = 0
        self._queue: list[tuple[int, int, int]] = []  # A heap of (rank, position, which firing of that node).
        self._next_tick: list[tuple[int, int, int]] = []  # Those that became ready within this tick.
        self._free_workers = 0
        self._follower: _Follower | None = None

    def start(self, nodes: Sequence[Node]) -> None:
        super().start(nodes)
        self.objection, self._free_workers, self._queue = None, 0, []
        tasks = {node.name: self.tasks[node] for node in nodes}
        phase: Phase = "forward" if nodes[:1] == self._nodes[:1] else "backward"
        self._follower = None if tasks.keys().isdisjoint(self._order.listed) else _Follower(self._order, tasks, phase)

    def next_firing(self) -> Firing | None:
        if self._follower:
            task, self.objection = self._follower.next()
            return self.firing_of(task.node) if task else None
        self._drop_fired()
        if not self._free_workers or not self._queue:
            for entry in self._next_tick:
                heapq.heappush(self._queue, entry)
            self._next_tick, self._free_workers = [], self._order.workers
            self._drop_fired()
        if self._queue and self._order.function:
            self._queue = [entry for entry in self._queue if self._is_ready(entry)]
            return self.firing_of(_chosen(self._order.function, [self._nodes[at] for _, at, _ in sorted(self._queue)]))
        return self.firing_of(self._nodes[self._queue[0][1]]) if self._queue else None

    def fire(self, firing: Firing, shapes: Sequence[Shape | None]) -> None:
        self._steps, self._free_workers = self._steps + 1, max(self._free_workers - 1, 0)
        super().fire(firing, shapes)

    def fail(self, firing: Firing) -> None:
        self._steps += 1
        super().fail(firing)

    def _join_queue(self, task: Task) -> None:
        task.status = Status.READY
        self._next_tick.append((self._order.rank(task.node.name, self._steps), task.position, task.firings))

    def _is_ready(self, entry: tuple[int, int, int]) -> bool:
        task = self.tasks[self._nodes[entry[1]]]
        return task.status is Status.READY and task.firings == entry[2]

    def _drop_fired(self) -> None:
        while self._queue and not self._is_ready(self._queue[0]):
            heapq.heappop(self._queue)


def _chosen(function: Callable[[list[Node]], Any], ready: Sequence[Node]) -> Node:
    choice = function(list(ready))
    for node in ready:
        if node is choice or (isinstance(choice, str) and node.name == choice):
            return node
    listed = names(node.name for node in ready)
    raise WorkbenchError(f"The function given as order must return one of the ready nodes ({listed}), not {choice!r}.")


class _Follower:
    """Takes one pass through another runtime's firings, under the counter rule."""

    def __init__(self, order: Order, tasks: Mapping[str, Task], phase: Phase) -> None:
        self._tasks, self._phase, self._is_a_profile = tasks, phase, bool(order.measured)
        self._places = order.places
        self._entries: list[tuple[Task, int, int]] = []  # A task, which firing of it, and its place in the list.
        self._at = 0
        self._stuck: set[Task] = set()  # Those that no order could fire.
        turns: Counter[Task] = Counter()
        for place, task in ((place, tasks[name]) for place, name in enumerate(order.listed, 1) if name in tasks):
            writers = dict.fromkeys(port.channel.writer for port in task.ports)
            for each in [*(w for w in writers if w and self._is_implied(w) and not turns[w]), task]:
                self._entries.append((each, turns[each], place))
                turns[each] += 1
        unread = (task for task in tasks.values() if self._is_implied(task) and not turns[task])
        self._entries += [(task, 0, len(order.listed)) for task in unread]

    def _is_implied(self, task: Task) -> bool:
        """Runtimes hold a Constant as they hold a weight, and do not list it."""
        node = task.node
        return node.op == "Constant" and node.name in self._tasks and node.name not in self._places

    def next(self) -> tuple[Task | None, _Objection | None]:
        while self._at < len(self._entries):
            task, turn, place = self._entries[self._at]
            if task.firings <= turn:
                if task.status is Status.READY:
                    objection = self._ahead_of_the_forward_pass(task, place) if self._phase == "backward" else None
                    return None if objection else task, objection
                if task.status is Status.DONE:
                    return None, self._too_often(task, place)
                if task.status is Status.WAITING and not self._is_stuck(task):
                    return None, self._starved(task, place)
            self._at += 1
        left = next((task for task in self._tasks.values() if task.status is Status.READY), None)
        return None, self._never(left) if left else None

    def _is_stuck(self, task: Task) -> bool:
        """Whether it waits behind a failure, a missing input, a cycle or the other pass: no fault of this entry."""
        chain: dict[Task | None, None] = {}
        link: Task | None = task
        while link and link.status is Status.WAITING and link not in chain and link not in self._stuck:
            chain[link] = None
            link = next(port for port in link.ports if port.starved).channel.writer
        if link and link.status is Status.READY and link.node.name in self._tasks:
            return False
        self._stuck.update(filter(None, chain))
        return True

    def _ahead_of_the_forward_pass(self, task: Task, place: int) -> _Objection | None:
        """Here that pass has ended, but the other runtime may have mixed the two."""
        for port in task.ports:
            writer = port.channel.writer
            if writer is None or writer.node.name in self._tasks:
                continue
            if (due := max(self._places.get(writer.node.name, ())[: writer.firings], default=0)) > place:
                counter = port.counter._replace(produced=0, produced_tokens=0)
                return self._too_early(port, counter, place, writer, due)
        return None

    def _starved(self, task: Task, place: int) -> _Objection:
        port = next(port for port in task.ports if port.starved)
        writer, tensor = port.channel.writer, quoted(port.channel.tensor)
        assert writer is not None
        later = iter(self._places.get(writer.node.name, ())[writer.firings :])
        if due := next(later, None):
            return self._too_early(port, port.counter, place, writer, due)
        harm = f" So {task.node.title}, at place {place:,}, reads {tensor} before it exists: {port.counter}."
        return self._never(writer, harm)

    def _too_early(self, port: Port, counter: events.Counter, place: int, writer: Task, due: int) -> _Objection:
        return self._objection(
            port.task,
            port,
            f"fires before its input exists, at place {place:,} of the order: input {port.input}, "
            f"{quoted(port.channel.tensor)}, has {counter}. Its writer, {writer.node.title}, comes only at place "
            f"{due:,}.",
        )

    def _too_often(self, task: Task, place: int) -> _Objection:
        port = next(iter(task.ports), None)
        spent = f": input {port.input}, {quoted(port.channel.tensor)}, has {port.counter}" if port else ""
        text = f"fires {times(task.firings + 1)}, at place {place:,} of the order, and has nothing left to do{spent}."
        return self._objection(task, port, text)

    def _never(self, task: Task, harm: str = "") -> _Objection:
        port = next(iter(task.ports), None)
        state = f" Its input {port.input}, {quoted(port.channel.tensor)}, has {port.counter}." if port else ""
        lack = (
            f"again: the order has it only {times(task.firings)}" if task.firings else "in this order, which lacks it"
        )
        doubt = " Without ORT_DISABLE_ALL, onnxruntime may have optimised it away." if self._is_a_profile else ""
        return self._objection(task, port, f"never fires {lack}.{state}{harm}{doubt}")

    def _objection(self, task: Task, port: Port | None, text: str) -> _Objection:
        node, tensor = task.node, port.channel.tensor if port else None
        others = (each for each in self._tasks.values() if each is not task)
        waiting = tuple(each.node.name for each in others if each.status is Status.WAITING)
        message = f"{node.title} {text}{node.made_at}"
        return Finding("stall", "error", message, node.name, tensor, self._phase, waiting=waiting), port
