"""The log of one run. It only ever grows, so a Trace can be a bookmark in it and never changes.

It is kept in columns with one entry per step, which is all that a run pays for. The scheduler's events follow from
those, and are built when somebody asks.
"""

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from workbench.events import Candidate, Edited, Event, Failed, Finished, Fired, Found, KernelChosen, NonFinite, Stalled
from workbench.findings import Finding, Phase, root_cause_first
from workbench.graph.graph import Shape
from workbench.graph.iterations import Address, Value
from workbench.graph.node import Node
from workbench.graph.values import SharedSequence, in_a_row, loaded
from workbench.scheduler.announcing import Announcer
from workbench.scheduler.machine import Scheduler
from workbench.scheduler.orders import FILE_ORDER, Ordered
from workbench.scheduler.state import Firing
from workbench.trace.plan import Plan
from workbench.trace.store import as_kept

CATCHING_UP = threading.RLock()  # A viewer's questions may come on another thread than the cell's.


class Recording:
    """Step 0 is the start, and step n the n-th firing. `end` is the last step, once the run is over.

    sources: the inputs and weights, as they were fed. values: those and every result, some of them Lazy.
    scope: which run of which body it is, or None for the outermost. salt: what sets its random numbers apart.
    inside: step → the runs of the body of its If, Loop, Scan or function. For the gradient of such a node, the same
        runs with their backward passes. differentiated: the step of such a node → that of its gradient.
    """

    order = FILE_ORDER
    changes: Any = None  # The change table, once `change_table` has made it.
    _events: "_Events | None" = None
    _saved_events: Sequence[Sequence[Event]] = ()
    _written_at: "dict[str, list[int]] | None" = None
    _steps_indexed = 0

    def __init__(
        self,
        plan: Plan,
        sources: Mapping[str, Any],
        scope: Address | None = None,
        salt: str = "",
        generated: tuple[str, ...] = (),
        files: tuple[Path, ...] = (),
    ) -> None:
        self.plan = plan
        self.sources = sources
        self.scope = scope
        self.salt = salt
        self.generated = generated
        self.files = files
        self.values: dict[Value, Any] = {(name, 0): kept for name, kept in as_kept(sources).items()}
        self.end: int | None = None
        # The columns.
        self.firings: list[Firing | None] = [None]
        self.seconds: list[float | None] = [None]  # None where the node failed.
        self.candidates: list[tuple[Candidate, ...] | None] = [None]  # None where no kernel was chosen.
        # What few steps have.
        self.remarks: dict[int, list[Event]] = {}
        self.found: list[Found] = []
        self.edits: list[Edited] = []
        self.nonfinite: set[Value] = set()  # The computed values that hold NaN or Inf.
        self.inside: dict[int, Sequence[Recording]] = {}
        self.found_inside: dict[int, Sequence[Finding]] = {}
        self.differentiated: dict[int, int] = {}

    @property
    def head(self) -> int:
        return len(self.firings) - 1

    @cached_property
    def choices(self) -> dict[int, str]:
        """Step → the node that fires after it, where a policy alone does not tell: the user's choice, say."""
        return {}

    # Writing.

    def add_step(self, firing: Firing, seconds: float | None, candidates: tuple[Candidate, ...] | None) -> None:
        self.seconds.append(seconds)
        self.candidates.append(candidates)
        self.firings.append(firing)  # Last, so that an interrupt leaves no step half there.

    def add_runs_inside(self, runs: Sequence["Recording"], findings: Sequence[Finding]) -> None:
        """To the latest step."""
        self.inside[self.head], self.found_inside[self.head] = runs, findings
        if (firing := self.firings[-1]) and (forward := self.step_differentiated_by(firing)) is not None:
            self.differentiated[forward] = self.head

    def remark(self, event: Event) -> None:
        """An event that does not follow from the columns: a finding, an edit, a NaN, or the end of a pass."""
        self.remarks.setdefault(event.step, []).append(event)
        if type(event) is Found:
            self.found.append(event)
        elif type(event) is Edited:
            self.edits.append(event)
        elif type(event) is NonFinite:
            self.nonfinite.add((event.tensor, event.iteration))

    def restore(self, steps: Sequence[tuple[Firing | None, Sequence[Event]]]) -> None:
        """From the events in a file. Those stay as they are, whatever today's scheduler would say."""
        chosen: dict[str, tuple[Candidate, ...]] = {}
        for firing, log in steps:
            for event in log:
                if isinstance(event, KernelChosen):
                    chosen[event.node] = event.candidates
                elif isinstance(event, Fired | Failed) and firing:
                    self.add_step(firing, getattr(event, "seconds", None), chosen.get(event.node))
                elif isinstance(event, Found | Edited | NonFinite | Finished | Stalled):
                    self.remark(event)
        if self.firings != [firing for firing, _ in steps]:
            raise ValueError("its steps and its events do not fit")
        self._saved_events = [log for _, log in steps]

    # Values.

    def kept(self, value: Value) -> Any:
        """The content, or the Lazy that stands for it. Both have a shape, and nothing is read from disk."""
        return self.values[value]

    def load(self, value: Value) -> Any:
        return loaded(self.values[value])

    def numbers(self, value: Value) -> Any:
        """As `load`, with a sequence as one flat array, so that a NaN can be followed through it.

        In a body a few items stand for it, or a loop would read all of it on every iteration.
        """
        kept = self.kept(value)
        return in_a_row(kept.telling_items() if self.scope and isinstance(kept, SharedSequence) else loaded(kept))

    def written_at(self, tensor: str) -> list[int]:
        """The step at which each iteration of a tensor got its value."""
        if tensor in self.sources:
            return [0]
        if self._written_at is None or self._steps_indexed < self.head:
            return self._index().get(tensor, [])
        return self._written_at.get(tensor, [])

    def _index(self) -> dict[str, list[int]]:
        with CATCHING_UP:
            # It is taken away meanwhile, so that after an interrupt it is made anew.
            index, self._written_at, head = self._written_at or {}, None, self.head
            for step in range(self._steps_indexed + 1 if index else 1, head + 1):
                if (firing := self.firings[step]) and self.seconds[step] is not None:
                    for value in filter(None, firing.writes):
                        index.setdefault(value[0], []).append(step)
            self._steps_indexed, self._written_at = head, index
        return index

    def maker(self, value: Value) -> Firing | None:
        """None for an input or a weight."""
        return self.firings[self.written_at(value[0])[value[1]]]

    # Steps.

    def findings(self, step: int) -> list[Finding]:
        """Those made up to a step, root cause first."""
        during_the_run = [event.finding for event in self.found if event.step <= step]
        return root_cause_first([*self.plan.dims.findings, *during_the_run])

    def events(self, step: int) -> Sequence[Event]:
        if self._saved_events:
            return self._saved_events[step]
        with CATCHING_UP:
            built, self._events = self._events or _Events(self), None  # As above.
            events = built.at(self, step)
            self._events = built
        return events

    def result_shapes(self, step: int) -> list[Shape | None] | None:
        """None if the node failed."""
        if (firing := self.firings[step]) is None or self.seconds[step] is None:
            return None
        return [value and getattr(self.values.get(value), "shape", None) for value in firing.writes]

    def tell(self, scheduler: Scheduler, step: int) -> None:
        firing, shapes = self.firings[step], self.result_shapes(step)
        assert firing is not None
        if shapes is None:
            scheduler.fail(firing)
        else:
            scheduler.fire(firing, shapes)

    def replayed_scheduler(self, phase: Phase) -> Scheduler:
        """One that has been through every step so far, and stands in the pass of that name."""
        plan = self.plan
        parts = plan.full_graph, plan.inferred_shapes, self.sources
        scheduler = Scheduler(*parts) if self.order.is_plain else Ordered(*parts, self.order)
        for name, nodes in plan.passes.items():
            scheduler.start(nodes)
            for step, firing in enumerate(self.firings):
                if firing and plan.phase_of(firing.node) == name:
                    self.tell(scheduler, step)
            if name == phase:
                break
        return scheduler

    # Bodies.

    def runs_inside(self, node: Node, step: int) -> list[tuple[Sequence["Recording"], int]]:
        """Each run of a node's body up to a step, as a list and a place in it, with its backward pass if it had one."""
        found = []
        for at, runs in self.inside.items():
            if at <= step and (firing := self.firings[at]) and firing.node is node:
                later = self.differentiated.get(at, at)
                runs = self.inside[later] if later <= step else runs
                found += [(runs, index) for index in range(len(runs))]
        return found

    def runs_so_far(self, node: Node) -> int:
        """How often a node's body has run."""
        for step, runs in reversed(self.inside.items()):
            if (firing := self.firings[step]) and firing.node is node and (scope := runs[-1].scope):
                return scope.iteration + 1
        return 0

    def step_differentiated_by(self, firing: Firing) -> int | None:
        """For the gradient of a node with a graph inside, the step at which that node ran it."""
        if forward := self.plan.graph.by_name.get(firing.node.origin or ""):
            for value in filter(None, firing.reads[-len(forward.outputs) :]):
                if (step := self.written_at(value[0])[value[1]]) in self.inside:
                    return step
        return None


class _Events:
    """Builds the events of a recording, step after step. It does not hold the recording, which would be a cycle."""

    def __init__(self, recording: Recording) -> None:
        plan = recording.plan
        self._announcer = Announcer(plan.full_graph, plan.inferred_shapes, recording.sources)
        self._steps = [self._announcer.started("forward", plan.graph.nodes)]
        self._backward_start: list[Event] = []
        self._candidates: dict[Node, tuple[Candidate, ...]] = {}

    def at(self, recording: Recording, step: int) -> list[Event]:
        while len(self._steps) <= step:
            self._add_step(recording, len(self._steps))
        remarks = recording.remarks.get(step, ())
        edits = [event for event in remarks if step == 0 and type(event) is Edited]  # Those of inputs come first.
        log = [*edits, *self._steps[step]]
        for event in remarks[len(edits) :]:
            log.append(event)
            if isinstance(event, Finished | Stalled) and event.phase == "forward":
                log += self._start_backward(recording.plan)
        return log

    def _add_step(self, recording: Recording, step: int) -> None:
        firing, candidates = recording.firings[step], recording.candidates[step]
        assert firing is not None
        if (phase := recording.plan.phase_of(firing.node)) == "backward":
            self._start_backward(recording.plan)
        log = self._announcer.fired(firing, recording.result_shapes(step), recording.seconds[step] or 0.0)
        if candidates is not None and candidates != self._candidates.get(firing.node):
            self._candidates[firing.node] = candidates
            kernel = next((candidate.kernel for candidate in candidates if candidate.matches), None)
            log.insert(0, KernelChosen(step, phase, firing.node.name, kernel, candidates))
        self._steps.append(log)

    def _start_backward(self, plan: Plan) -> list[Event]:
        if plan.backward and not self._backward_start:
            self._backward_start = self._announcer.started("backward", plan.backward.nodes)
        return self._backward_start
