"""What the wiring alone says about a schedule: the order of a run in which all goes well, and each firing's slack."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from workbench.graph.graph import Graph, derived
from workbench.graph.iterations import Value, loop_role
from workbench.graph.node import OWN_DOMAIN, Node
from workbench.graph.order import topological
from workbench.scheduler.orders import Order
from workbench.scheduler.state import Firing


def foreseen(graph: Graph, fed: Collection[str]) -> Sequence[Firing] | None:
    """The scheduler's order, for as long as no node fails. None if the graph has a loop, or will stall.

    Where each node fires once, C + R ≤ P says only that its operands exist. The scheduler then takes writers before
    readers and ties in the file's order, whatever the sizes are, so a run need not count to know what is next.
    """
    firings, needed = _once_each(graph)
    return firings if all(name in fed for name in needed) else None


@derived
def _once_each(graph: Graph) -> tuple[Sequence[Firing] | None, Collection[str]]:
    """The firings, and the tensors that they need from outside."""
    order, writer = topological(graph), graph.writer
    if len(order) < len(graph.nodes) or any(node.domain == OWN_DOMAIN and loop_role(node) for node in order):
        return None, ()
    firings, needed = [], {name for name in graph.output_tensors if name not in writer}
    for node in order:
        reads = tuple([(name, 0) if name else None for name in node.reads])
        writes = tuple([(name, 0) if writer.get(name) is node else None for name in node.outputs])
        firings.append(Firing(node, 0, reads, writes))
    return firings, needed.union(name for name in graph.readers if name not in writer)


@dataclass(frozen=True, slots=True)
class Slot:
    """One firing in a schedule.

    early: 1 + the latest early step of its parents. What the pass starts from has step 0.
    late: the last step at which it could fire without making the pass longer.
    step: the step at which it did fire. seconds: how long its kernel took.
    worker, start, finish: where and when it ran, in ticks from the start of its pass; each firing takes one. For an
        order from a profile they are the measured thread and seconds.
    """

    node: str
    iteration: int
    early: int
    late: int
    step: int
    seconds: float
    worker: int
    start: float
    finish: float

    @property
    def slack(self) -> int:
        """0 on the critical path."""
        return self.late - self.early


def parents_of(firings: Sequence[Firing]) -> list[list[int]]:
    """For firings in the order of a run: those that each had to wait for, its node's previous one included."""
    made_by: dict[Value | Node | None, int] = {}
    parents = []
    for index, firing in enumerate(firings):
        parents.append([made_by[cause] for cause in (*firing.reads, firing.node) if cause in made_by])
        made_by |= dict.fromkeys([*filter(None, firing.writes), firing.node], index)
    return parents


def spans(firings: Sequence[Firing], order: Order) -> list[tuple[int, float, float]]:
    """The worker, start and finish of each. They start in their order, as soon as parents and workers allow."""
    found: list[tuple[int, float, float]] = []
    if order.measured and any(firing.node.name in order.measured for firing in firings):
        worker, now = 0, max(finish for _, _, finish in order.measured.values())
        for firing in reversed(firings):  # What was not measured, such as a Constant, takes no time.
            found.append(order.measured.get(firing.node.name, (worker, now, now)))
            worker, now, _ = found[-1]
        return found[::-1]
    for parents in parents_of(firings):
        worker, tick, _ = found[-1] if found else (-1, 0, 0)
        is_free = worker + 1 < order.workers and all(found[parent][2] <= tick for parent in parents)
        found.append((worker + 1, tick, tick + 1) if is_free else (0, tick + 1, tick + 2))
    return found


def early_and_late(firings: Sequence[Firing]) -> tuple[list[int], list[int]]:
    parents, early = parents_of(firings), list[int]()
    for before in parents:
        early.append(1 + max((early[parent] for parent in before), default=0))
    late = [max(early, default=0)] * len(firings)
    for index in reversed(range(len(firings))):
        for parent in parents[index]:
            late[parent] = min(late[parent], late[index] - 1)
    return early, late
