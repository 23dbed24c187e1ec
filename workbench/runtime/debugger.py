"""The Debugger: a position in a run that can move both ways.

Stepping back only moves the position. The steps after it stay recorded, and stepping on shows them again without
running a kernel, until an edit or a newly registered kernel makes them untrue.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

from workbench.arguments import is_whole
from workbench.diagnosis import diagnose
from workbench.dims.shapes import contradicts
from workbench.display import Displayable
from workbench.errors import WorkbenchError
from workbench.events import Event, Failed, Fired, Rewound
from workbench.findings import Phase
from workbench.graph.dtypes import converted
from workbench.graph.graph import Graph
from workbench.graph.loops import Address
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.ops.core import registry
from workbench.runtime.breakpoints import Breakpoint, checked_breakpoint, is_passed, stops_after, stops_before
from workbench.runtime.engine import Engine
from workbench.runtime.job import Job
from workbench.runtime.replay import replayed
from workbench.scheduler.state import Firing
from workbench.text import quoted, shape_text
from workbench.trace.trace import Trace
from workbench.trace.why import Why


class Debugger(Displayable):
    """A run that you move through. Made by `wb.debug`; a viewer of it follows every move."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._revision = registry.revision()
        self._engine = Engine.of(job, diagnose)
        self._step = 0
        self._breakpoints: list[Breakpoint] = []
        self._stopped_at: tuple[int, Breakpoint] | None = None
        self._subscribers: list[Callable[[Event], object]] = []
        self._watchers: list[Callable[[], None]] = []  # Viewers: told once per command, and not per event.

    @property
    def trace(self) -> Trace:
        """The run as far as it has come. Later steps and edits do not change a trace that you hold."""
        return Trace(self._engine.recording, self._step)

    @property
    def next_node(self) -> str | None:
        """The name of the node that fires next, or None at the end."""
        firing = self._next_firing()
        return firing.node.name if firing else None

    @property
    def breakpoints(self) -> list[Breakpoint]:
        """Those that `break_at` has set."""
        return list(self._breakpoints)

    def step(self) -> Event | None:
        """Fire the next node. Returns its Fired or Failed event, or None if the run is over."""
        with self._command():
            if not self._forward():
                return None
            return next(e for e in self._engine.recording.events(self._step) if isinstance(e, Fired | Failed))

    def step_back(self) -> bool:
        """Undo the latest firing. Returns False if there is none."""
        with self._command():
            moves = self._step > 0
            self.seek(self._step - moves)
        return moves

    def seek(self, step: int) -> None:
        """Go back or on to the state after `step` firings, or as far as the run goes. Breakpoints are passed."""
        if not is_whole(step) or step < 0:
            raise WorkbenchError(f"A step is a whole number, 0 or more, not {step!r}.")
        with self._command():
            if step < self._step:
                self._step, self._stopped_at = int(step), None
                if self._subscribers:
                    self._publish([Rewound(self._step, self._phase(self._step))])
            while self._step < step and self._forward():
                pass

    def resume(self) -> Breakpoint | None:
        """Run on to the next breakpoint and return it, or to the end and return None."""
        with self._command():
            return self._run(self._breakpoints)

    def run_to(self, node: str, phase: str | None = None) -> Breakpoint | None:
        """As `resume`, with one more breakpoint before this node. With phase="backward", before its gradient."""
        target = checked_breakpoint(self._engine.recording.plan, node, None, phase, None)
        with self._command():
            if is_passed(target, self.trace):
                raise WorkbenchError(f"The run is past the {target!r}. To get there, step back or seek.")
            return self._run([target, *self._breakpoints])

    def break_at(
        self,
        node: str | None = None,
        op: str | None = None,
        phase: str | None = None,
        when: Callable[[Any], Any] | str | None = None,
    ) -> Breakpoint:
        """Make `resume` stop before a node fires, or with `when`, after it. All that you give must match.

        node, op: a node's name, or an operator. With phase="backward" they stand for their gradients.
        phase: "forward" or "backward". On its own it stops where that pass begins.
        when: "nonfinite" for an output that holds NaN or Inf, or a function that is given each output array
            that is not empty.
        """
        point = checked_breakpoint(self._engine.recording.plan, node, op, phase, when)
        with self._command():
            self._breakpoints += [] if point in self._breakpoints else [point]
        return point

    def clear_breakpoints(self, *breakpoints: Breakpoint) -> None:
        """Remove these breakpoints, or all of them if none is given."""
        if unknown := [point for point in breakpoints if not isinstance(point, Breakpoint)]:
            raise WorkbenchError(f"clear_breakpoints takes what break_at returned, not {unknown[0]!r}.")
        with self._command():
            self._breakpoints = [point for point in self._breakpoints if breakpoints and point not in breakpoints]

    def set_value(self, tensor: str, array: Any, iteration: int | None = None) -> None:
        """Give a tensor another value, and undo the firings that depended on the old one. The array is copied.

        It may be an input, a weight, a gradient, or a tensor that is yet to be computed. In a loop the latest value is
        set, unless `iteration` picks another. A computed tensor keeps its shape. Its gradient passes back through
        its node as if the difference had been added after it.
        """
        with self._command():
            plan, trace = self._engine.recording.plan, self.trace
            name = plan.full_graph.tensor(tensor)
            info, have = plan.info(name), trace.iterations(name)
            dtype = getattr(trace.value(name), "dtype", None) if have else info.dtype
            content = converted(array, dtype, f"The new value of {quoted(name)}")
            if contradicts(content.shape, info.shape) and not self._may_change_shape(name):
                raise WorkbenchError(
                    f"{quoted(name)} is {shape_text(info.shape)}, and the new value is {shape_text(content.shape)}. "
                    "A computed tensor must keep its shape, except to get a forward run past a shape finding."
                )
            at = Address(None, name, trace._iteration(name, iteration) if have or iteration else 0)
            self._restart(self._job.edited(at, content), at)

    def why(self, node: str) -> Why:
        """Why a node has or has not fired: when it did, what it is ready behind, or what it waits for."""
        return self.trace.why(node)

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call `callback(event)` for every event so far, and every later one. Returns a function that unsubscribes.

        After a step back or an edit it gets a `Rewound` event, which says what to forget.
        """
        if not callable(callback):
            raise WorkbenchError(f"subscribe takes a function of one event, not {callback!r}.")
        for event in self.trace.events:
            callback(event)
        self._subscribers.append(callback)
        return lambda: self._subscribers.remove(callback) if callback in self._subscribers else None

    def __repr__(self) -> str:
        following = self._next_firing()
        return repr(self.trace) + (f"\nNext: {following.node.title}" if following else "")

    @contextmanager
    def _command(self) -> Iterator[None]:
        try:
            if self._engine.torn or self._revision != registry.revision():
                self._restart(self._job)
            yield
        finally:  # Also after an interrupt, so that a viewer shows where the run stopped.
            for watcher in list(self._watchers):
                watcher()

    def _may_change_shape(self, name: str) -> bool:
        plan = self._engine.recording.plan
        if name in plan.streams or plan.primal(name) != name:
            return False
        blamed = (tensor for finding in self.trace.findings if finding.kind == "shape" for tensor in finding.path)
        return name not in plan.graph.writer or (name in blamed and not plan.backward)

    def _next_firing(self) -> Firing | None:
        recording = self._engine.recording
        return recording.firings[self._step + 1] if self._step < recording.head else self._engine.upcoming

    def _forward(self) -> bool:
        firing = self._next_firing()
        if firing is None:
            return False
        if self._step == self._engine.recording.head:
            self._engine.step_over(firing)
        self._step += 1
        self._stopped_at = None
        if self._subscribers:
            self._publish(self._engine.recording.events(self._step))
        return True

    def _run(self, points: list[Breakpoint], most_steps: int | None = None) -> Breakpoint | None:
        recording = self._engine.recording
        limit = None if most_steps is None else self._step + most_steps
        # Having stopped before this node once, it goes on.
        leaving = self._stopped_at is not None and self._stopped_at[1].when is None
        while self._step != limit and (firing := self._next_firing()):
            hit = next(
                (point for point in points if not leaving and stops_before(point, recording, firing, self._step)), None
            )
            if hit is None:
                self._forward()
                hit = next((point for point in points if stops_after(point, recording, self._step)), None)
            if hit:
                self._stopped_at = self._step, hit
                return hit
            leaving = False
        return None

    def _restart(self, job: Job, changed: Address | None = None) -> None:
        before = self.trace
        job, engine = replayed(self._engine.recording, self._revision, job, self._step, changed)
        if engine.recording.head != self._step:
            self._stopped_at = None
        self._job, self._engine, self._step, self._revision = job, engine, engine.recording.head, registry.revision()
        if self._subscribers:
            after = self.trace.events
            for old, new in zip_longest(before.events, after):
                if old != new:
                    common = min(event.step for event in (old, new) if event) - 1
                    self._publish([Rewound(common, self._phase(common)), *(e for e in after if e.step > common)])
                    break

    def _phase(self, step: int) -> Phase:
        return self._engine.recording.events(step)[-1].phase if step >= 0 else "dims"

    def _publish(self, events: Iterable[Event]) -> None:
        for event in events if self._subscribers else ():
            for callback in list(self._subscribers):
                callback(event)


def debug(
    graph: Graph,
    inputs: Any = None,
    backward: Any = False,
    wrt: Any = None,
    *,
    dims: Mapping[str, Any] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Debugger:
    """Prepare a run and pause it before the first firing. The arguments are those of `wb.run`."""
    return Debugger(Job.of(graph, inputs, backward, wrt, dims, limits))
