"""Early and late steps: when each firing could happen if any number of nodes ran at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.graph.loops import Value
from workbench.graph.node import Node
from workbench.scheduler.state import Firing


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
