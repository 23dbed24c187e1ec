"""The engine: a stack of frames that only goes forwards.

A node with a graph inside does not run that graph itself. It hands the engine a frame for each run of it, and waits on
the stack meanwhile. So a run can pause at any depth, and nothing recurses.
"""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any, ParamSpec, TypeVar

import numpy as np

from workbench.findings import Finding
from workbench.graph.dtypes import is_float
from workbench.graph.iterations import Value, loop_role, own_firings
from workbench.graph.node import GRADIENT_DOMAIN, OWN_DOMAIN
from workbench.graph.values import loaded
from workbench.runtime.bodies import Bodies
from workbench.runtime.executor import Executor, Outcome, node_with_bodies
from workbench.runtime.frames import Frame, Observer, Shared, Supply, operands
from workbench.runtime.job import Job
from workbench.runtime.program import program_of
from workbench.scheduler.stalls import past_the_limit
from workbench.scheduler.state import Firing
from workbench.trace.recording import Recording
from workbench.trace.store import LazyMapping, OutOfRoom, Store, as_kept
from workbench.tuning import reuse_freed_memory

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _quietly(method: Callable[_P, _T]) -> Callable[_P, _T]:
    """A NaN is a finding, and no warning of NumPy's. In a context of its own, no interrupt can leave those off."""
    silenced = np.errstate(all="ignore")(method)

    def apart(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        return copy_context().run(silenced, *arguments, **keywords)

    return apart


class Engine:
    """stack: the frames from the outside in. torn: an interrupt came in the middle of the bookkeeping."""

    def __init__(self, outermost: Frame) -> None:
        self.stack = [outermost]
        self.recording = outermost.recording
        self.torn = False
        self._waiting: list[Bodies] = []  # For each frame but the innermost, the firing that it is in.

    @staticmethod
    def of(job: Job, observer: Observer | None, supply: Supply | None = None, spared: Sequence[str] = ()) -> "Engine":
        """With no observer there is no trace to look at, so only the outputs and the `spared` tensors are kept."""
        reuse_freed_memory()
        executor, store = job.executor(), Store(job.limits, job.graph)
        sources = LazyMapping({**as_kept(job.graph.weights), **{name: store.keep(v) for name, v in job.fed.items()}})
        recording = Recording(executor.plan, sources, generated=job.generated, files=job.files, salt=job.salt)
        recording.order = job.order
        return Engine(Frame(Shared(store, observer, job.edits), executor, recording, supply, spared=spared))

    @property
    def upcoming(self) -> Firing | None:
        """The next firing of the innermost frame, or None at the end of the run."""
        return self.stack[-1].upcoming

    def firing_in(self, recording: Recording) -> Firing | None:
        """The firing that a run on the stack is in, or that it takes next."""
        waiting = (bodies.firing for bodies in self._waiting if bodies.frame.recording is recording)
        return next(waiting, self.upcoming if self.stack[-1].recording is recording else None)

    def runs_in(self, recording: Recording) -> Sequence[Recording]:
        """The runs so far inside the firing that a run on the stack is in."""
        return next((bodies.runs for bodies in self._waiting if bodies.frame.recording is recording), ())

    @_quietly
    def finished(self) -> Recording:
        stack = self.stack
        while firing := stack[-1].upcoming:
            self._fire(firing)
        return self.recording

    @_quietly
    def step_into(self, firing: Firing) -> None:
        """Fires a node that is ready. If it has a graph inside, this stops before the first firing there."""
        self._fire(firing)

    @_quietly
    def step_over(self, firing: Firing) -> None:
        """Fires a node with all that is inside it. After an interrupt, the engine stands before it again."""
        depth = len(self.stack)
        try:
            self._fire(firing)
            while len(self.stack) > depth and (inner := self.upcoming):
                self._fire(inner)
        finally:
            del self.stack[depth:], self._waiting[depth - 1 :]

    def _fire(self, firing: Firing) -> None:
        frame = self.stack[-1]
        started = _start(frame, firing)
        self.torn = True
        if firing is not frame.upcoming:
            frame.recording.choices[frame.recording.head] = firing.node.name
        if isinstance(started, Bodies):
            self._waiting.append(started)
            self._resume_bodies()
        else:
            frame.record(firing, _unless_set_by_hand(frame, firing, started))
            if frame.upcoming is None and self._waiting:
                self.stack.pop()
                self._resume_bodies()
        self.torn = False

    def _resume_bodies(self) -> None:
        """Goes on to a frame that has something to fire: the next run of a body, or else the frame around it."""
        while True:
            bodies = self._waiting[-1]
            if inner := next(bodies.frames, None):
                if inner.upcoming:
                    self.stack.append(inner)
                    return
                continue
            self._waiting.pop()
            bodies.frame.record(bodies.firing, _unless_set_by_hand(bodies.frame, bodies.firing, bodies.outcome))
            if self.upcoming or not self._waiting:
                return
            self.stack.pop()


class Rerun:
    """Fires the nodes of a finished run again, one at a time and on any operands. Nothing is recorded."""

    def __init__(self, recording: Recording) -> None:
        plan = recording.plan
        shared = Shared(Store(plan.limits, plan.graph), lambda trace, phase: ())
        scratch = Recording(plan, recording.sources, scope=recording.scope, salt=recording.salt)
        self._frame = Frame(shared, Executor(plan, program_of(plan.graph).fallback, recording.sources), scratch)

    @_quietly
    def __call__(self, firing: Firing, values: Sequence[Any]) -> Outcome:
        outcome = _to_its_end(self._frame, firing, values)
        return outcome._replace(results=outcome.results and [*map(loaded, outcome.results[: len(firing.writes)])])


def _start(frame: Frame, firing: Firing) -> Outcome | Bodies:
    if (frame.edits or firing.node.domain == OWN_DOMAIN) and (outcome := _without_a_kernel(frame, firing)):
        return outcome
    try:
        frame.shared.store.make_room()
    except OutOfRoom as error:
        node = firing.node
        message = f"{node.title} did not run: {error}"
        return Outcome(None, finding=Finding("kernel", "error", message, node.origin or node.name))
    if frame.supply and (outcome := frame.supply(firing, frame.recording)):
        return outcome
    values = operands(frame.recording, firing)
    if frame.edits and firing.node.domain == GRADIENT_DOMAIN and not node_with_bodies(firing.node):
        values = _as_if_unedited(frame, firing, values)
    outcome = frame.executor.execute(firing, values, frame.recording.salt, frame.edits)
    return outcome or Bodies(frame, firing, values, None)


def _to_its_end(frame: Frame, firing: Firing, values: Sequence[Any]) -> Outcome:
    if outcome := frame.executor.execute(firing, values, frame.recording.salt):
        return outcome
    bodies = Bodies(frame, firing, values, (), edited=False)
    for inner in bodies.frames:
        Engine(inner).finished()
    return bodies.outcome


def _without_a_kernel(frame: Frame, firing: Firing) -> Outcome | None:
    """For a loop that is too long, a Stack that is still collecting, and a node whose results are all set by hand.

    A body runs even then, as there may be edits inside it, and its gradient goes through those.
    """
    node = firing.node
    if loop_role(node):
        first = firing.reads[0] and frame.recording.values[firing.reads[0]]
        firings = own_firings(node, getattr(first, "shape", None)) or 0
        if firings > frame.plan.limits.firings:
            return Outcome(None, finding=past_the_limit(node, firings, frame.plan.limits))
    is_collecting = node.is_own("Stack") and not any(firing.writes)
    if is_collecting or (_is_set_by_hand(frame, firing) and not node_with_bodies(node)):
        return Outcome([None] * len(firing.writes))
    return None


def _is_set_by_hand(frame: Frame, firing: Firing) -> bool:
    return any(firing.writes) and all(value in frame.edits for value in firing.writes if value)


def _unless_set_by_hand(frame: Frame, firing: Firing, outcome: Outcome) -> Outcome:
    """Setting all its results gets the run past a node whose body fails."""
    if outcome.results is None and node_with_bodies(firing.node) and _is_set_by_hand(frame, firing):
        return Outcome([None] * len(firing.writes), inside=outcome.inside)
    return outcome


def _as_if_unedited(frame: Frame, firing: Firing, values: list[Any]) -> list[Any]:
    """For the gradient of a node whose result was set by hand: what that node would have given.

    Some rules are written in a node's result and some in its operands, and an edit must not tell them apart.
    """
    recording = frame.recording
    for edited in (value for value in firing.reads if value and value in frame.edits):
        forward = recording.maker(edited)
        if forward and forward.node.name == firing.node.origin:
            outcome = _to_its_end(frame, forward, operands(recording, forward))
            own: dict[Value | None, Any] = dict(zip(forward.writes, outcome.results or (), strict=False))
            pairs = zip(firing.reads, values, strict=True)
            return [_where_finite(own[at], value) if at and at in own else value for at, value in pairs]
    return values


def _where_finite(own: Any, edited: Any) -> Any:
    """An edit that replaces a NaN or Inf is meant to get the run past it, so there the edited value counts."""
    if isinstance(own, np.ndarray) and is_float(own.dtype) and own.shape == edited.shape:
        return np.where(np.isfinite(own), own, edited)
    return own
