"""The Debugger: a place in a run that can move both ways, and into the bodies of nodes.

Stepping back only moves the place. The steps after it stay recorded, and stepping on shows them again without running
a kernel, until an edit or a newly registered kernel makes them untrue.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

from workbench.diagnosis import diagnose
from workbench.dims.shapes import contradicts
from workbench.display import Displayable
from workbench.errors import WorkbenchError, is_whole
from workbench.events import Counter, Event, Failed, Fired, Rewound, Started
from workbench.findings import Phase
from workbench.formats.onnx.load import GraphOrPath, as_graph
from workbench.graph.dtypes import Array, converted
from workbench.graph.iterations import Address
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.ops.core import registry
from workbench.runtime.breakpoints import Breakpoint, checked_breakpoint
from workbench.runtime.engine import Engine
from workbench.runtime.executor import node_with_bodies
from workbench.runtime.job import Job
from workbench.runtime.places import Place, Walker
from workbench.runtime.replay import edits_that_stand, redefined_nodes, replayed
from workbench.text import quoted, shape_text
from workbench.trace.trace import Trace
from workbench.trace.why import Why


class StackFrame(NamedTuple):
    """One run of a body that a debugger stands in: the node that holds it, which run it is, and its trace so far."""

    node: str
    iteration: int
    trace: Trace

    def __repr__(self) -> str:
        return f"<{quoted(self.node)}, iteration {self.iteration}>"


class Debugger(Displayable):
    """A run that you move through. Made by `wb.debug`; a viewer of it follows every move."""

    def __init__(self, job: Job) -> None:
        self._job = job  # With no edits.
        self._revision = registry.revision()
        self._walker = Walker(Engine.of(job, diagnose))
        self._place = Place(self._walker.engine.recording, 0)
        self._history: list[Mapping[Address, Array]] = [{}]  # The edits, as they were after each change to them.
        self._undone: list[Mapping[Address, Array]] = []
        self._breakpoints: list[Breakpoint] = []
        self._stopped_at: Breakpoint | None = None
        self._subscribers: list[Callable[[Event], object]] = []
        self._watchers: list[Callable[[], None]] = []  # Viewers: told once per command, and not per event.

    # Looking.

    @property
    def trace(self) -> Trace:
        """The outermost run as far as it has come. Later steps and edits do not change a trace that you hold."""
        return _trace(self._place.trail[0])

    @property
    def stack(self) -> list[StackFrame]:
        """The runs of bodies that it stands in, from the outside in. Each has `.node`, `.iteration` and `.trace`."""
        scopes = ((place.recording.scope, place) for place in self._place.trail)
        return [StackFrame(scope.name, scope.iteration, _trace(place)) for scope, place in scopes if scope]

    @property
    def next_node(self) -> str | None:
        """The name of the node that fires next, or None at the end."""
        firing = self._walker.firing(self._settled(self._place))
        return firing.node.name if firing else None

    @property
    def ready(self) -> list[str]:
        """The ready queue of the current frame: the node that fires next, and then those behind it."""
        return _trace(self._place).ready()

    @property
    def breakpoints(self) -> list[Breakpoint]:
        """Those that `break_at` has set."""
        return list(self._breakpoints)

    @property
    def edits(self) -> list[Address]:
        """Where `set_value` has set a value that still stands. Each has `.name`, `.iteration` and `.scope`."""
        return list(self._history[-1])

    def value(self, name: str, iteration: int | None = None) -> Any:
        """The array of a tensor of the current frame, or else of the nearest frame around it that has one so named."""
        place = self._frame_with(name)
        return _trace(place).value(name, _own_iteration(place, name, iteration))

    def why(self, node: str) -> Why:
        """Why a node has or has not fired: when it did, what it is ready behind, or what it waits for."""
        return _trace(self._frame_with(node)).why(node)

    def counters(self, node: str) -> list[Counter]:
        """C, R and P of each input of a node."""
        return _trace(self._frame_with(node)).counters(node)

    # Moving.

    def step(self, node: str | None = None) -> Event | None:
        """Fire the next node, or this other ready one, with all that is inside it.

        Returns its Fired or Failed event, or None if the run is over. From the end of a body it goes on to the next
        iteration, or out.
        """
        with self._command():
            if node is not None:
                self._choose(node)
            return self._step(enter=False)

    def step_into(self) -> Event | None:
        """As `step`, but it stops at the start of the body of an If, a Loop, a Scan or a function, in either pass.

        Then nothing has fired, and it returns the Started event of that graph.
        """
        with self._command():
            return self._step(enter=True)

    def step_out(self) -> Event | None:
        """Run the node that it stands in to its end, and return that node's event. Breakpoints are passed."""
        with self._command():
            if self._place.outer is None:
                raise WorkbenchError("The debugger is inside no node, so there is none to step out of. Use resume().")
            self._move(self._walker.over(self._place.outer))
            return _event_at(self._place)

    def step_back(self) -> bool:
        """Undo the latest firing, or leave a body at its start. Returns False if there is nothing to go back to."""
        with self._command():
            before = self._place
            self._move(self._walker.back(before))
        return self._place != before

    def seek(self, step: int) -> None:
        """Go to the state after `step` firings of the outermost graph, or as far as it goes. Breakpoints are passed."""
        if not is_whole(step) or step < 0:
            raise WorkbenchError(f"A step is a whole number, 0 or more, not {step!r}.")
        with self._command():
            self._go_to((), int(step))

    def resume(self) -> Breakpoint | None:
        """Run on to the next breakpoint and return it, or to the end and return None."""
        with self._command():
            return self._run(self._breakpoints)

    def run_to(
        self, node: str, phase: str | None = None, *, inside: Any = None, iteration: int | None = None
    ) -> Breakpoint | None:
        """As `resume`, with one more breakpoint before this node. With phase="backward", before its gradient."""
        target = checked_breakpoint(self._place, node, None, phase, None, inside, iteration)
        with self._command():
            if target.is_passed(self._place):
                raise WorkbenchError(f"The run is past the {target!r}. To get there, step back or seek.")
            return self._run([target, *self._breakpoints])

    def break_at(
        self,
        node: str | None = None,
        op: str | None = None,
        phase: str | None = None,
        when: Callable[[Any], Any] | str | None = None,
        *,
        inside: Any = None,
        iteration: int | None = None,
    ) -> Breakpoint:
        """Make `resume` stop before a node fires, or with `when`, after it. All that you give must match.

        node, op: a node's name, or an operator. With phase="backward" they stand for their gradients.
        phase: "forward" or "backward". On its own it stops where that pass begins. "both" stops before a node and
            before its gradient.
        when: "nonfinite" for an output that holds NaN or Inf, or a function that is given each output array
            that is not empty.
        inside: the node whose body it is in, or several from the outside in; () for the outermost graph. On its own it
            stops at the start of that body. Without it, `op` and `when` match at any depth.
        iteration: of that body, or of a Builder's loop. It looks past an If, to the innermost body that repeats.
        """
        point = checked_breakpoint(self._place, node, op, phase, when, inside, iteration)
        with self._command():
            self._breakpoints += [] if point in self._breakpoints else [point]
        return point

    def clear_breakpoints(self, *breakpoints: Breakpoint) -> None:
        """Remove these breakpoints, or all of them if none is given."""
        if unknown := [point for point in breakpoints if not isinstance(point, Breakpoint)]:
            raise WorkbenchError(f"clear_breakpoints takes what break_at returned, not {unknown[0]!r}.")
        with self._command():
            self._breakpoints = [point for point in self._breakpoints if breakpoints and point not in breakpoints]

    # Editing.

    def set_value(self, tensor: str, array: Any, iteration: int | None = None) -> None:
        """Give a tensor another value, and undo the firings that depended on the old one. The array is copied.

        It may be an input, a weight, a gradient, or a tensor that is yet to be computed. It is looked up as by `value`,
        and inside a body the edit is for this run of it. In a Builder's loop the latest value is set, unless
        `iteration` picks another. A computed tensor keeps its shape. Its gradient passes back through its node as if
        the difference had been added after it.
        """
        with self._command():
            place = self._frame_with(tensor)
            self._set_value(place, tensor, array, _own_iteration(place, tensor, iteration))

    def clear_edits(self, *edits: Address | str) -> None:
        """Take back these items of `edits`, or those of the tensors so named, or all of them if none is given."""
        now = self._history[-1]
        if unknown := [edit for edit in edits if not any(edit in (at, at.name, str(at)) for at in now)]:
            raise WorkbenchError(f"There is no edit of {unknown[0]!r}. See debugger.edits.")
        with self._command():
            left = {at: now[at] for at in now if edits and {at, at.name, str(at)}.isdisjoint(edits)}
            if len(left) < len(now):
                self._change_edits(left)

    def undo(self) -> bool:
        """Take back the latest change to the edits. What depends on it waits again. Returns False if there is none."""
        with self._command():
            if can := len(self._history) > 1:
                self._restart(self._history[-2])
                self._undone.append(self._history.pop())
        return can

    def redo(self) -> bool:
        """Make the change again that `undo` took back. Returns False if there is none."""
        with self._command():
            if can := bool(self._undone):
                self._restart(self._undone[-1])
                self._history.append(self._undone.pop())
        return can

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call `callback(event)` for every event of the outermost graph, so far and later. Returns what unsubscribes.

        After a step back or an edit it gets a `Rewound` event, which says what to forget.
        """
        if not callable(callback):
            raise WorkbenchError(f"subscribe takes a function of one event, not {callback!r}.")
        for event in self.trace.events:
            callback(event)
        self._subscribers.append(callback)
        return lambda: self._subscribers.remove(callback) if callback in self._subscribers else None

    def __repr__(self) -> str:
        scope, following = self._place.recording.scope, self._walker.firing(self._place)
        inside = f"\nInside: {' › '.join(map(repr, self.stack))}" if scope else ""
        inside += "".join(f"\n{finding}" for frame in self.stack for finding in frame.trace.findings)
        return repr(self.trace) + inside + (f"\nNext: {following.node.title}" if following else "")

    @contextmanager
    def _command(self) -> Iterator[None]:
        try:
            if self._revision != registry.revision():
                redefined = redefined_nodes(self.trace.plan, self._revision)
                edits = edits_that_stand(self._history[-1], self._place.trail[0], redefined=redefined)
                self._restart(edits, redefined)
                self._history[-1], self._revision = edits, registry.revision()
            elif self._walker.engine.torn:
                self._restart(self._history[-1])
            yield
        finally:  # Also after an interrupt, so that a viewer shows where the run stopped.
            for watcher in list(self._watchers):
                watcher()

    def _frame_with(self, name: str) -> Place:
        """The innermost frame that has a node or tensor so named, or else the current one, which will say so."""
        for place in reversed(self._place.trail):
            graph = place.recording.plan.full_graph
            known = graph.writer, graph.sources, graph.aliases, graph.by_name
            if any(str(getattr(name, "name", name)) in names for names in known):
                return place
        return self._place

    def _settled(self, place: Place) -> Place:
        """The end of a body's run is a place to look at, from which the next firing is in another."""
        while place.outer and self._walker.firing(place) is None:
            place = self._walker.onwards(place)
        return place

    def _go_to(self, runs: Sequence[tuple[int, int]], step: int) -> None:
        """To a step of a run at any depth, or as near as it gets. `runs` are each a firing's step and a run of it."""
        walker, trail = self._walker, self._place.trail
        here = trail[0]
        for depth, (holder, run) in enumerate(runs, 1):
            known = trail[depth] if depth < len(trail) and trail[depth].outer == here else None
            if known is None or here.step != holder - 1 or known.run != run:
                outer = self._walk_to(here, holder - 1)
                known = walker.into(outer) if walker.firing(outer) else outer
                while known.outer is outer and known.run != run:
                    known = walker.onwards(known)
                if known.outer is not outer:
                    self._move(known)
                    return
            here = known
        self._walk_to(here, step)

    def _walk_to(self, place: Place, step: int) -> Place:
        self._move(place._replace(step=min(step, place.step)))
        while self._place.step < step and self._walker.firing(self._place):
            self._move(self._walker.over(self._place))
        return self._place

    def _set_value(self, place: Place, tensor: str, array: Any, iteration: int | None) -> None:
        trace = _trace(place)
        name = trace.plan.full_graph.tensor(tensor)
        info, have = trace.plan.info(name), trace.iterations(name)
        dtype = getattr(trace.value(name), "dtype", None) if have else info.dtype
        content = converted(array, dtype, f"The new value of {quoted(name)}")
        if contradicts(content.shape, info.shape) and not _may_change_shape(trace, name):
            raise WorkbenchError(
                f"{quoted(name)} is {shape_text(info.shape)}, and the new value is {shape_text(content.shape)}. "
                "A computed tensor must keep its shape, except to get a forward run past a shape finding."
            )
        at = Address(place.recording.scope, name, trace._iteration(name, iteration) if have or iteration else 0)
        self._change_edits({**edits_that_stand(self._history[-1], place, at), at: content})

    def _step(self, *, enter: bool) -> Event | None:
        walker, place = self._walker, self._place
        while place.outer and walker.firing(place) is None:
            depth, place = len(place.trail), walker.onwards(place)
            if len(place.trail) < depth:  # That was the last run, so the node that held it has now fired.
                self._move(place)
                return _event_at(place)
        if walker.firing(place) is None:
            return None
        self._move(after := walker.into(place) if enter else walker.over(place))
        if after.outer is not place:
            return _event_at(after)
        return next(event for event in reversed(after.recording.events(after.step)) if isinstance(event, Started))

    def _choose(self, name: str) -> None:
        """Makes this node the one that fires next."""
        place = self._settled(self._place)
        trace, due, home = _trace(place), self._walker.firing(place), self._frame_with(name)
        if len(home.trail) < len(place.trail) and name not in trace.plan.full_graph.by_name:
            raise WorkbenchError(
                f"{_trace(home).plan.full_graph.node(name).title} is outside this body. Step out first."
            )
        node = trace.plan.full_graph.node(name)
        if node.name not in trace.ready():
            raise WorkbenchError(f"{node.title} cannot fire now. {trace.why(node.name)}")
        self._move(place)
        if due and due.node is node:
            return
        engine = self._walker.engine
        if self._place.step < self._place.recording.head or engine.stack[-1].recording is not self._place.recording:
            self._restart(self._history[-1])  # The steps that lie ahead took another turn.
        frame = self._walker.engine.stack[-1]
        firing = frame.firing_of(frame.plan.full_graph.node(name))
        if firing is None:
            raise WorkbenchError(f"{node.title} cannot fire now, as its pass has ended.")
        self._walker.engine.step_into(firing)

    def _run(self, points: list[Breakpoint], most_steps: int | None = None) -> Breakpoint | None:
        walker, steps, depth = self._walker, 0, len(self._place.trail)
        leaving = self._stopped_at is not None and self._stopped_at.when is None  # It has stopped here once.
        while steps != most_steps and ((firing := walker.firing(place := self._place)) or place.outer):
            hit = next((p for p in points if firing and not leaving and p.stops_before(place, firing)), None)
            if hit is None:
                if firing is None:
                    self._move(walker.onwards(place))
                elif node_with_bodies(firing.node) and any(point.reaches_inside(place, firing) for point in points):
                    self._move(walker.into(place))
                else:
                    self._move(walker.over(place))
                if not (self._place.outer and self._place.is_at_the_start):
                    steps += len(self._place.trail) <= depth
                    hit = next((point for point in points if point.stops_after(self._place)), None)
            if hit:
                self._stopped_at = hit
                return hit
            leaving = False
        return None

    def _move(self, place: Place) -> None:
        before = self._place
        self._place, self._stopped_at = place, self._stopped_at if place == before else None
        if self._subscribers:
            recording, old, new = place.trail[0].recording, before.trail[0].step, place.trail[0].step
            later = (event for step in range(old + 1, new + 1) for event in recording.events(step))
            self._publish([Rewound(new, self._phase(new))] if new < old else later)

    def _change_edits(self, edits: Mapping[Address, Array]) -> None:
        self._restart(edits)
        self._history.append(edits)
        self._undone.clear()

    def _restart(self, edits: Mapping[Address, Array], redefined: set[str] | None = None) -> None:
        before, old, now = self.trace, self._place, self._history[-1]
        changed = [at for at in {**now, **edits} if now.get(at) is not edits.get(at)]
        self._walker, self._place = replayed(self._walker, old, self._job.edited(edits), changed, redefined)
        if [(at.step, at.run) for at in old.trail] != [(at.step, at.run) for at in self._place.trail]:
            self._stopped_at = None
        if self._subscribers:
            after = self.trace.events
            for earlier, later in zip_longest(before.events, after):
                if earlier != later:
                    common = min(event.step for event in (earlier, later) if event) - 1
                    self._publish([Rewound(common, self._phase(common)), *(e for e in after if e.step > common)])
                    break

    def _phase(self, step: int) -> Phase:
        return self.trace.recording.events(step)[-1].phase if step >= 0 else "dims"

    def _publish(self, events: Iterable[Event]) -> None:
        for event in events:
            for callback in list(self._subscribers):
                callback(event)


def _trace(place: Place) -> Trace:
    return Trace(place.recording, place.step)


def _event_at(place: Place) -> Event:
    return next(event for event in place.recording.events(place.step) if isinstance(event, Fired | Failed))


def _own_iteration(place: Place, name: str, iteration: int | None) -> int | None:
    """In a body, a tensor has one value for each run, and only that of the current run is at hand."""
    scope, plan = place.recording.scope, place.recording.plan
    if scope is None or iteration is None or plan.full_graph.tensor(name) in plan.streams:
        return iteration
    if iteration not in (scope.iteration, -1):
        raise WorkbenchError(
            f"The debugger stands in iteration {scope.iteration} of {quoted(scope.name)}, and not in {iteration!r}. "
            "Step there, or read it afterwards with trace.inside(node, iteration)."
        )
    return None


def _may_change_shape(trace: Trace, name: str) -> bool:
    plan = trace.plan
    if trace.recording.scope or name in plan.streams or plan.primal(name) != name:
        return False
    blamed = (tensor for finding in trace.findings if finding.kind == "shape" for tensor in finding.path)
    return name not in plan.graph.writer or (name in blamed and not plan.backward)


def debug(
    graph: GraphOrPath,
    inputs: Any = None,
    backward: Any = False,
    wrt: Any = None,
    *,
    dims: Mapping[str, Any] | None = None,
    limits: Limits = DEFAULT_LIMITS,
    order: Any = "file",
    workers: int = 1,
) -> Debugger:
    """Prepare a run and pause it before the first firing. The arguments are those of `wb.run`."""
    return Debugger(Job.of(as_graph(graph, "debug"), inputs, backward, wrt, dims, limits).ordered(order, workers))
