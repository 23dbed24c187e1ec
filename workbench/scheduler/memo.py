"""The scheduler sees only sizes, so a run that tells it the same as the last one gets the same answers.

Those answers are kept. At the first new question, such as a failure or another shape, a real scheduler is brought up
to that point and takes over.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from workbench.events import Event, Fired
from workbench.findings import Finding, Phase
from workbench.graph.graph import Shape
from workbench.graph.node import Node
from workbench.scheduler.machine import Scheduler
from workbench.scheduler.state import Firing

Exchange: TypeAlias = tuple[str, tuple[Any, ...], Any]
"""A method of the scheduler, its arguments and its answer."""

_MOST_EXCHANGES = 100_000  # They outlive the trace, so those of a very long run are not kept.


class Memoised:
    """Stands in for the scheduler that `make` gives. `memo` is shared by runs that would make the same one."""

    def __init__(self, make: Callable[[], Scheduler], memo: list[Exchange]) -> None:
        self.step = 0
        self.phase: Phase = "forward"
        self._make = make
        self._memo = memo
        self._expected = iter(memo.copy())
        self._exchanges: list[Exchange] = []
        self._live: Scheduler | None = None

    def start(self, phase: Phase, nodes: Sequence[Node]) -> list[Event]:
        self.phase = phase
        return list(self._ask("start", phase, nodes))

    def next_firing(self) -> Firing | None:
        firing: Firing | None = self._ask("next_firing")
        return firing

    def firing_of(self, node: Node) -> Firing | None:
        firing: Firing | None = self._ask("firing_of", node)
        return firing

    def refusal(self, firing: Firing) -> Finding | None:
        finding: Finding | None = self._ask("refusal", firing)
        return finding

    def fire(self, firing: Firing, shapes: Sequence[Shape | None], seconds: float = 0.0) -> list[Event]:
        self.step += 1
        old, *rest = self._ask("fire", firing, shapes)
        fired = Fired(
            old.step, old.phase, old.node, old.op, old.iteration, old.counters, old.outputs, old.last, seconds
        )
        return [fired, *rest]

    def fail(self, firing: Firing) -> list[Event]:
        self.step += 1
        return list(self._ask("fail", firing))

    def end(self) -> list[Event]:
        return list(self._ask("end"))

    def release(self) -> None:
        if self._live is not None:
            self._live.release()
            if len(self._exchanges) < _MOST_EXCHANGES:
                self._memo[:] = self._exchanges

    def _ask(self, method: str, *arguments: Any) -> Any:
        if self._live is None:
            expected = next(self._expected, None)
            if expected and expected[0] == method and expected[1] == arguments:
                self._exchanges.append(expected)
                return expected[2]
            self._live = self._make()
            for earlier, earlier_arguments, _ in self._exchanges:
                getattr(self._live, earlier)(*earlier_arguments)
        answer = getattr(self._live, method)(*arguments)
        if len(self._exchanges) < _MOST_EXCHANGES:
            self._exchanges.append((method, arguments, answer))
        return answer
