"""What the wiring alone says about a schedule: the order of a run in which all goes well, and each firing's slack."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from workbench.graph.graph import Graph, derived
from workbench.graph.loops import Value, loop_role
from workbench.graph.node import OWN_DOMAIN, Node
from workbench.graph.order import topological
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
    """

    node: str
    iteration: int
    early: int
    late: int
    step: int
    seconds: float

    @property
    def slack(self) -> int:
        """0 on the critical path."""
        return self.late - self.early


def early_and_late(firings: Sequence[Firing]) -> tuple[list[int], list[int]]:
    """For firings in the order in which they happened. A node's previous firing counts as a parent."""
    made_by: dict[Value | Node | None, int] = {}
    parents: list[list[int]] = []
    early: list[int] = []
    for index, firing in enumerate(firings):
        parents.append([made_by[cause] for cause in (*firing.reads, firing.node) if cause in made_by])
        early.append(1 + max((early[parent] for parent in parents[-1]), default=0))
        made_by |= dict.fromkeys([*filter(None, firing.writes), firing.node], index)
    late = [max(early, default=0)] * len(firings)
    for index in reversed(range(len(firings))):
        for parent in parents[index]:
            late[parent] = min(late[parent], late[index] - 1)
    return early, late
