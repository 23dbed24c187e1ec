"""One run, going forwards only: the scheduler decides, the executor computes, and the recording keeps both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench import events
from workbench.diagnosis import diagnose
from workbench.diagnosis.nonfinite.report import blame_nonfinite
from workbench.dims.inference import Inference
from workbench.events import Candidate, Event
from workbench.findings import Finding
from workbench.graph.graph import Shape
from workbench.graph.loops import Value
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.order import behind
from workbench.ops.core import registry
from workbench.runtime.allocator import reuse_freed_memory
from workbench.runtime.executor import Executor, Outcome, Shared, node_with_bodies
from workbench.runtime.finiteness import checked_sequence, count_nonfinite
from workbench.runtime.job import Job
from workbench.scheduler.machine import Scheduler
from workbench.scheduler.memo import Memoised
from workbench.scheduler.state import Firing
from workbench.trace.recording import Recording
from workbench.trace.store import LazyMapping, OutOfRoom, Store, as_kept, loaded
from workbench.trace.trace import Trace

Kept = Mapping[tuple[str, int], Outcome]
"""(node, iteration) → an outcome from an earlier run that is still true."""


class Engine:
    def __init__(
        self, job: Job, kept: Kept | None = None, outer: Shared | None = None, *, straight: bool = False
    ) -> None:
        """A run inside a node has an `outer`. A `straight` run goes to its end, and may reuse an earlier schedule."""
        reuse_freed_memory()
        self.job = job
        self.kept = kept or {}
        self.revision = registry.revision()
        self.torn = False  # An interrupt came in the middle of the bookkeeping.
        self.plan = job.plan()
        shared = outer or Shared(Store(job.limits, job.graph), Inference())
        fed = {name: shared.store.keep(value) for name, value in job.fed.items()}
        sources = LazyMapping({**as_kept(job.graph.weights), **fed})
        self.store = shared.store
        self.recording = Recording(self.plan, sources, job.generated, job.files)
        self._diagnose = blame_nonfinite if outer else diagnose  # How healthy gradients are is asked of the whole.
        scheduler = partial(Scheduler, self.plan.full_graph, self.plan.inferred_shapes, sources, job.limits)
        repeats = straight and next(self.plan.runs) > 0  # Most plans run once, and keeping answers would slow that.
        self.scheduler = Memoised(scheduler, self.plan.exchanges) if repeats else scheduler()
        self._executor = Executor(self.plan, shared)
        self._passes = iter(self.plan.passes.items())
        self._candidates: dict[Node, tuple[Candidate, ...]] = {}
        self._blamed: set[Node] = set()
        edited = [events.Edited(0, "forward", *value) for value in job.edits if value[0] in job.fed]
        self.recording.add_step(None, [*edited, *self.scheduler.start(*next(self._passes))])
        self.upcoming: Firing | None = self._look_ahead()

    def finished(self) -> Recording:
        """Takes all steps that are left. The engine is of no more use then."""
        while self.upcoming:
            self.advance(self.upcoming)
        self.scheduler.release()
        return self.recording

    def advance(self, firing: Firing) -> None:
        """Takes one step. `firing` is `upcoming`, or another that is ready."""
        forward_step = self._step_differentiated_by(firing) if self.recording.inside else None
        outcome = self._outcome(firing, forward_step)
        self.torn = True
        scheduler, node = self.scheduler, firing.node
        step, phase = scheduler.step + 1, scheduler.phase
        log: list[Event] = []
        if outcome.candidates is not None and outcome.candidates != self._candidates.get(node):
            self._candidates[node] = outcome.candidates
            kernel = next((candidate.kernel for candidate in outcome.candidates if candidate.matches), None)
            log.append(events.KernelChosen(step, phase, node.name, kernel, outcome.candidates))
        if outcome.results is None:
            log += scheduler.fail(firing)
            if outcome.finding:
                waiting = behind(self.plan.graph if phase == "forward" else self.plan.full_graph, node, self._blamed)
                log.append(events.Found(step, phase, replace(outcome.finding, phase=phase, waiting=waiting)))
        for remark in outcome.remarks:
            log.append(events.Found(step, phase, replace(remark, phase=phase)))
        if outcome.results is not None:
            shapes, remarks = self._store(firing, outcome.results, step)
            log += scheduler.fire(firing, shapes, outcome.seconds)
            log += remarks
        if outcome.inside:
            self.recording.inside[step] = outcome.inside
            if forward_step is not None:
                self.recording.differentiated[forward_step] = step
        self.recording.add_step(firing, log)
        self.upcoming = self._look_ahead()
        self.torn = False

    def _step_differentiated_by(self, firing: Firing) -> int | None:
        """For the gradient of a node with a graph inside, the step at which that node ran it."""
        forward = node_with_bodies(firing.node)
        if forward is not None and forward is not firing.node:
            for value in firing.reads[-len(forward.outputs) :]:
                if value and (step := self.recording.written_at(value[0])[value[1]]) in self.recording.inside:
                    return step
        return None

    def _outcome(self, firing: Firing, forward_step: int | None) -> Outcome:
        edits = self.job.edits
        if refusal := self.scheduler.refusal(firing):
            return Outcome(None, finding=refusal)
        writes = any(firing.writes)
        all_edited = edits and writes and all(value in edits for value in firing.writes if value)
        if all_edited or (not writes and firing.node.is_own("Stack")):
            return Outcome([None] * len(firing.writes))
        try:
            self.store.make_room()
        except OutOfRoom as error:
            message = f"{firing.node.title} did not run: {error}"
            return Outcome(None, finding=Finding("kernel", "error", message, firing.node.origin or firing.node.name))
        if self.kept and (kept := self.kept.get((firing.node.name, firing.iteration))):
            return kept._replace(results=kept.results and [*map(loaded, kept.results)])
        recording = self.recording
        values = [value and recording.load(value) for value in firing.reads]
        runs = () if forward_step is None else recording.inside[forward_step]
        if edits and (unedited := self._unedited_origin(firing)):
            results, runs = unedited
            values = [results.get(value, content) for value, content in zip(firing.reads, values, strict=True)]
        return self._executor.execute(firing, values, edits, runs)

    def _unedited_origin(self, firing: Firing) -> tuple[dict[Value | None, Any], Sequence[Recording]] | None:
        """For the gradient of a node whose result was set by hand: what that node would have given, and run inside.

        Some rules are written in a node's result and some in its operands, and an edit must not tell them apart.
        """
        recording, node = self.recording, firing.node
        for value in firing.reads if node.domain == GRADIENT_DOMAIN else ():
            if value is not None and value in self.job.edits:
                forward = recording.steps[recording.written_at(value[0])[value[1]]].firing
                if forward and forward.node.name == node.origin:
                    outcome = self._executor.execute(forward, [r and recording.load(r) for r in forward.reads], ())
                    if outcome.results is not None:
                        pairs = zip(forward.writes, outcome.results, strict=True)
                        return {written: result for written, result in pairs if written}, outcome.inside
        return None

    def _store(self, firing: Firing, results: Sequence[Any], step: int) -> tuple[list[Shape | None], list[Event]]:
        """Records the results, or the edits that take their place. Gives their shapes, and what is to be logged."""
        recording, edits, phase = self.recording, self.job.edits, self.scheduler.phase
        shapes: list[Shape | None] = []
        remarks: list[Event] = []
        inherits_finiteness = self._only_moves_finite_values(firing)
        for index, value in enumerate(firing.writes):
            result = results[index]
            if value is not None:
                if edited := edits and value in edits:
                    result = edits[value]
                    remarks.append(events.Edited(step, phase, *value))
                if isinstance(result, np.ndarray):
                    result.setflags(write=False)
                elif isinstance(result, list):
                    result = checked_sequence(result, [recording.load(read) for read in firing.reads if read])
                recording.store(value, self.store.keep(result), step)
                if (edited or not inherits_finiteness) and (counts := count_nonfinite(result)):
                    recording.nonfinite.add(value)
                    remarks.append(events.NonFinite(step, phase, firing.node.name, *value, *counts))
            shapes.append(getattr(result, "shape", None))
        return shapes, remarks

    def _only_moves_finite_values(self, firing: Firing) -> bool:
        """Inputs and weights are not checked, so what is moved straight out of them is."""
        operator, recording = registry.find(firing.node), self.recording
        if not (operator.moves and operator.foldable):
            return False
        moved = firing.reads if operator.moves == "all" else firing.reads[:1]
        return not any(value and (value in recording.nonfinite or value[0] in recording.sources) for value in moved)

    def _look_ahead(self) -> Firing | None:
        """The next firing. A pass that has none is ended, and the next pass begun, within the current step."""
        scheduler, recording = self.scheduler, self.recording
        while (firing := scheduler.next_firing()) is None:
            *findings, ending = scheduler.end()
            recording.log(findings)
            diagnosed = self._diagnose(Trace(recording, scheduler.step), scheduler.phase)
            recording.log([*(events.Found(scheduler.step, scheduler.phase, finding) for finding in diagnosed), ending])
            following = next(self._passes, None)
            if following is None:
                recording.end = scheduler.step
                break
            recording.log(scheduler.start(*following))
        return firing
