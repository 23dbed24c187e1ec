"""Which of the ready nodes goes first: by a policy, by the user's function, or as another runtime did it.

An order chooses among the nodes that are ready, so it never changes a value. Workers are simulated: every firing takes
one tick, and what it makes ready can start in the next.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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


@dataclass(frozen=True)
class Order:
    """policy: one of POLICIES, "function" or "list". ranks: for "critical-path" and "memory", the lowest goes first.

    listed: the node names of a "list". measured: from a profile, the thread and the seconds of each of those.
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

    def rank(self, node: str, ready_at: int) -> int:
        """Of two ready nodes the lower goes first, or else the first in the file. `ready_at` is a step."""
        return {"depth-first": -ready_at, "breadth-first": ready_at}.get(self.policy, self.ranks.get(node, 0))


FILE_ORDER = Order()


class Ordered(Scheduler):
    """A scheduler whose ready queue follows an Order. `objection` is set if a listed order breaks the counter rule."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Shape | None], fed: Collection[str], order: Order) -> None:
        super().__init__(graph, shapes, fed)
        self.objection: tuple[Finding, Port | None] | None = None
        self._graph, self._order = graph, order
        self._steps = 0
        self._queue: list[tuple[int, int, int]] = []  # A heap of (rank, position, which firing of that node).
        self._next_tick: list[tuple[int, int, int]] = []  # Those that became ready within this tick.
        self._free_workers = 0
        self._follower: _Follower | None = None

    def start(self, nodes: Sequence[Node]) -> None:
        super().start(nodes)
        self.objection, self._free_workers, self._queue = None, 0, []
        tasks = {node.name: self.tasks[node] for node in nodes}
        listed = [tasks[name] for name in self._order.listed if name in tasks]
        phase: Phase = "forward" if nodes[:1] == self._nodes[:1] else "backward"
        self._follower = _Follower(listed, list(tasks.values()), phase) if listed else None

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

    def __init__(self, listed: Sequence[Task], tasks: Sequence[Task], phase: Phase) -> None:
        self._tasks, self._phase, self._named = tasks, phase, set(listed)
        self._entries: list[tuple[Task, int, int]] = []  # A task, which firing of it, and its place in the list.
        self._at = 0
        self._stuck: set[Task] = set()  # Those that no order could fire.
        turns: Counter[Task] = Counter()
        for place, task in enumerate(listed, 1):
            writers = dict.fromkeys(port.channel.writer for port in task.ports)
            for each in [*(w for w in writers if w and self._is_implied(w) and not turns[w]), task]:
                self._entries.append((each, turns[each], place))
                turns[each] += 1
        self._entries += [(task, 0, len(listed)) for task in tasks if self._is_implied(task) and not turns[task]]

    def _is_implied(self, task: Task) -> bool:
        """Runtimes hold a Constant as they hold a weight, and do not list it."""
        return task.node.op == "Constant" and not task.ports and task not in self._named

    def next(self) -> tuple[Task | None, tuple[Finding, Port | None] | None]:
        while self._at < len(self._entries):
            task, turn, place = self._entries[self._at]
            if task.firings <= turn:
                if task.status is Status.READY:
                    return task, None
                if task.status is Status.DONE:
                    return None, self._too_often(task, place)
                if task.status is Status.WAITING and not self._is_stuck(task):
                    return None, self._too_early(task, place)
            self._at += 1
        left = next((task for task in self._tasks if task.status is Status.READY), None)
        return None, self._never(left) if left else None

    def _is_stuck(self, task: Task) -> bool:
        """Whether it waits behind a failure, a missing input or a cycle, which is no fault of the order."""
        chain: dict[Task | None, None] = {}
        link: Task | None = task
        while link and link.status is Status.WAITING and link not in chain and link not in self._stuck:
            chain[link] = None
            link = next(port for port in link.ports if port.starved).channel.writer
        if link and link.status is Status.READY:
            return False
        self._stuck.update(filter(None, chain))
        return True

    def _too_early(self, task: Task, place: int) -> tuple[Finding, Port | None]:
        port = next(port for port in task.ports if port.starved)
        writer, tensor = port.channel.writer, quoted(port.channel.tensor)
        assert writer is not None
        later = (at for each, turn, at in self._entries[self._at :] if each is writer and turn == writer.firings)
        if (due := next(later, None)) is None:
            harm = f" So {task.node.title}, at place {place:,}, reads {tensor} before it exists: {port.counter}."
            return self._never(writer, harm)
        return self._objection(
            task,
            port,
            f"fires before its input exists, at place {place:,} of the order: input {port.input}, {tensor}, has "
            f"{port.counter}. Its writer, {writer.node.title}, comes only at place {due:,}.",
        )

    def _too_often(self, task: Task, place: int) -> tuple[Finding, Port | None]:
        port = next(iter(task.ports), None)
        spent = f": input {port.input}, {quoted(port.channel.tensor)}, has {port.counter}" if port else ""
        text = f"fires {times(task.firings + 1)}, at place {place:,} of the order, and has nothing left to do{spent}."
        return self._objection(task, port, text)

    def _never(self, task: Task, harm: str = "") -> tuple[Finding, Port | None]:
        port = next(iter(task.ports), None)
        state = f" Its input {port.input}, {quoted(port.channel.tensor)}, has {port.counter}." if port else ""
        lack = (
            f"again: the order has it only {times(task.firings)}" if task.firings else "in this order, which lacks it"
        )
        return self._objection(task, port, f"never fires {lack}.{state}{harm}")

    def _objection(self, task: Task, port: Port | None, text: str) -> tuple[Finding, Port | None]:
        node, tensor = task.node, port.channel.tensor if port else None
        waiting = tuple(each.node.name for each in self._tasks if each.status is Status.WAITING and each is not task)
        message = f"{node.title} {text}{node.made_at}"
        return Finding("stall", "error", message, node.name, tensor, self._phase, waiting=waiting), port
