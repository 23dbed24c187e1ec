"""A frame: one run of one graph. The scheduler says what is next, and the recording keeps what came of it."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench import events
from workbench.findings import Finding, Phase
from workbench.graph.dtypes import Array
from workbench.graph.graph import Graph, derived
from workbench.graph.iterations import Address, Value
from workbench.graph.node import EMPTY, Node
from workbench.graph.order import behind
from workbench.graph.values import as_operand, count_nonfinite
from workbench.runtime.executor import Executor, Outcome
from workbench.runtime.inputs.generated import doubted
from workbench.scheduler.machine import Scheduler
from workbench.scheduler.stalls import Stall
from workbench.scheduler.state import Firing
from workbench.trace.recording import Recording
from workbench.trace.store import Store
from workbench.trace.trace import Trace

Observer: TypeAlias = Callable[[Trace, Phase], Sequence[Finding]]
"""Is shown each pass that has ended, and says what it finds."""
Supply: TypeAlias = Callable[[Firing, Recording], Outcome | None]
"""Is asked before each firing. If it has an outcome, no kernel runs."""


class Shared(NamedTuple):
    """What all the frames of one run have in common. With no observer, values are dropped after their last reader."""

    store: Store
    observer: Observer | None
    edits: Mapping[Address, Array] = EMPTY


class Frame:
    """upcoming: the next firing, or None at the end. finite: no source and no result so far holds a NaN or Inf."""

    def __init__(
        self,
        shared: Shared,
        executor: Executor,
        recording: Recording,
        supply: Supply | None = None,
        *,
        finite: bool = False,
        spared: Sequence[str] = (),
        iterations: Counter[Hashable] | None = None,
    ) -> None:
        """`spared` are kept with the outputs if values are dropped. `iterations` counts for the loops around it."""
        self.shared = shared
        self.executor = executor
        self.plan = executor.plan
        self.recording = recording
        self.supply = supply
        self.finite = finite
        self.iterations = iterations
        self.edits: Mapping[Value, Array] = EMPTY
        if shared.edits:
            self.edits = {at.value: array for at, array in shared.edits.items() if at.scope == recording.scope}
            for value in self.edits:
                if value[0] in recording.sources:
                    recording.remark(events.Edited(0, "forward", *value))
        self._readers_left = None if shared.observer else self._readers_of_what_may_go(spared)
        self._scheduler: Scheduler | None = None
        self._blamed: set[Node] = set()
        self._has_stalled = False
        self._start("forward")
        self.upcoming: Firing | None = self._look_ahead()

    @property
    def scheduler(self) -> Scheduler:
        """Made when the order can no longer be foreseen, and then taken through the firings so far."""
        if self._scheduler is None:
            self._scheduler = self.recording.replayed_scheduler(self._phase)
        return self._scheduler

    def record(self, firing: Firing, outcome: Outcome) -> None:
        """Takes one step. `firing` is `upcoming`, or another that is ready."""
        recording, results = self.recording, outcome.results
        scheduler = self.scheduler if results is None or firing is not self.upcoming else self._scheduler
        step = len(recording.firings)
        if results is None and outcome.finding:
            graph = self.plan.graph if self._phase == "forward" else self.plan.full_graph
            finding = doubted(outcome.finding, self.plan.graph, recording.generated)
            self._report(step, replace(finding, waiting=behind(graph, firing.node, self._blamed)))
        for finding in outcome.remarks:
            self._report(step, finding)
        if results is not None:
            self._keep(firing, results, step)
        recording.add_step(firing, None if results is None else outcome.seconds, outcome.candidates)
        if outcome.inside and self.shared.edits:
            self._remark_on_edits_inside(outcome.inside, step)
        if outcome.inside:
            recording.add_runs_inside(outcome.inside, outcome.remarks)
        if scheduler:
            recording.tell(scheduler, step)
        if self._readers_left is not None:
            self._drop_what_is_read(firing, self._readers_left)
        self.upcoming = self._look_ahead()

    def firing_of(self, node: Node) -> Firing | None:
        """The next firing of this node, if it is ready and the pass has not ended."""
        if self.upcoming is None or self.upcoming.node is node:
            return self.upcoming
        return self.scheduler.firing_of(node) if self.plan.phase_of(node) == self._phase else None

    def _remark_on_edits_inside(self, runs: Sequence[Recording], step: int) -> None:
        """So that a trace says that it was edited, however deep that was."""
        said = {edit.tensor for edit in self.recording.edits}
        for run in runs:
            for edit in run.edits:
                assert run.scope is not None
                if (place := f"{run.scope.name}[{run.scope.iteration}] › {edit.tensor}") not in said:
                    self.recording.remark(events.Edited(step, self._phase, place, edit.iteration))

    def _report(self, step: int, finding: Finding) -> None:
        self.recording.remark(events.Found(step, self._phase, replace(finding, phase=self._phase)))

    def _keep(self, firing: Firing, results: Sequence[Any], step: int) -> None:
        """Records the results, or the edits that take their place."""
        recording, keep = self.recording, self.shared.store.keep
        is_checked = self.shared.observer is not None and not self._only_moves_finite_values(firing)
        for value, result in zip(firing.writes, results, strict=False):  # A kernel may give outputs that are left out.
            if value is None:
                continue
            if is_edited := self.edits and value in self.edits:
                result = self.edits[value]
                recording.remark(events.Edited(step, self._phase, *value))
            if isinstance(result, np.ndarray):
                result.setflags(write=False)
            elif isinstance(result, list):
                result = as_operand(result)
            recording.values[value] = keep(result)
            if (is_checked or is_edited) and (counts := count_nonfinite(result)):
                self.finite = False
                recording.remark(events.NonFinite(step, self._phase, firing.node.name, *value, *counts))

    def _only_moves_finite_values(self, firing: Firing) -> bool:
        moved = self.executor.moved.get(firing.node)
        if moved is None or self.finite:
            return moved is not None
        recording, graph = self.recording, self.plan.graph
        for value in filter(None, firing.reads[moved]):
            if value in recording.nonfinite:
                return False
            # What is fed is not checked, so what is moved straight out of it is.
            if value[0] in recording.sources and recording.values[value] is not _finite_weight(graph, value[0]):
                return False
        return True

    def _start(self, phase: Phase) -> None:
        self._phase, self._first_step = phase, self.recording.head
        if self._scheduler is None and self.recording.order.is_plain and (foreseen := self.executor.foreseen):
            self._foreseen: Iterator[Firing] = iter(foreseen[phase])
        elif self._scheduler is None:
            self._scheduler = self.recording.replayed_scheduler(phase)
        else:
            self._scheduler.start(self.plan.passes[phase])

    def _look_ahead(self) -> Firing | None:
        """The next firing. A pass that has none is ended, and the next pass begun, within the current step."""
        while (firing := self._scheduler.next_firing() if self._scheduler else next(self._foreseen, None)) is None:
            self._end_pass()
            if self._phase == "backward" or self.plan.backward is None:
                self.recording.end = self.recording.head
                break
            self._start("backward")
        order = self.recording.order
        if firing and (order.policy in ("function", "list") or order.workers > 1):
            self.recording.choices[self.recording.head] = firing.node.name
        return firing

    def _end_pass(self) -> None:
        recording, phase, step = self.recording, self._phase, self.recording.head
        ending: events.Event = events.Finished(step, phase, step - self._first_step)
        if objection := getattr(self._scheduler, "objection", None):
            finding, port = objection
            recording.remark(events.Found(step, phase, finding))
            roots = ((finding.node, port.counter),) if port else ()
            ending, self._has_stalled = events.Stalled(step, phase, roots, finding.waiting), True
        elif self._scheduler:
            stall = Stall(self._scheduler, self.plan.full_graph, self.plan.passes[phase], phase, self._has_stalled)
            for finding in stall.findings:
                recording.remark(events.Found(step, phase, finding))
            if stall.work_is_left:
                ending, self._has_stalled = events.Stalled(step, phase, tuple(stall.roots), stall.waiting), True
        if self.shared.observer and not self.finite:
            for finding in self.shared.observer(Trace(recording, step), phase):
                recording.remark(events.Found(step, phase, finding))
        recording.remark(ending)

    def _readers_of_what_may_go(self, spared: Sequence[str]) -> dict[str, int] | None:
        if self.plan.streams:  # A Builder's loop reads its operands again, and a Stack those of every iteration.
            return None
        graph = self.plan.full_graph
        staying = {*spared, *graph.output_tensors}
        return {name: len(graph.readers.get(name, ())) for name in graph.writer if name not in staying}

    def _drop_what_is_read(self, firing: Firing, readers_left: dict[str, int]) -> None:
        read = [name for name in dict.fromkeys(firing.node.reads) if name in readers_left]
        for name in read:
            readers_left[name] -= 1
        for name in (*read, *firing.node.outputs):
            if readers_left.get(name) == 0:
                self.recording.values.pop((name, 0), None)


def _finite_weight(graph: Graph, name: str) -> Array | None:
    """The graph's own weight, if it is finite. Tied embeddings are transposed in every run, and checked only once."""
    known, weight = _weights_checked(graph), graph.weights.get(name)
    if name not in known:
        known[name] = weight is not None and not count_nonfinite(weight)
    return weight if known[name] else None


@derived
def _weights_checked(graph: Graph) -> dict[str, bool]:
    return {}


def operands(recording: Recording, firing: Firing) -> list[Any]:
    values = recording.values
    return [value and as_operand(values[value]) for value in firing.reads]
