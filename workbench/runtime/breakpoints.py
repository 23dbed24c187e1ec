"""Where a Debugger stops."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.arguments import is_whole, one_or_several
from workbench.errors import WorkbenchError
from workbench.graph.graph import Graph
from workbench.graph.loops import stream_tensors
from workbench.graph.nesting import bodies_of
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.runtime.places import Place
from workbench.scheduler.state import Firing
from workbench.text import listing, printable, quoted, suggestion
from workbench.trace.changes import change_table
from workbench.trace.plan import Plan

NONFINITE = "nonfinite"


@dataclass(frozen=True, slots=True, repr=False)
class Breakpoint:
    """What `Debugger.break_at` was given. Every part that is not None must match.

    inside: the nodes that hold the place, from the outside in. () is the outermost graph, and None any depth.
    iteration: of the innermost of those, or in the outermost graph of a Builder's loop.
    """

    node: str | None = None
    op: str | None = None
    phase: str | None = None
    when: Callable[[Any], Any] | str | None = None
    inside: tuple[str, ...] | None = ()
    iteration: int | None = None

    def __repr__(self) -> str:
        place = f" inside {' › '.join(map(quoted, self.inside))}" if self.inside else ""
        place += "" if self.iteration is None else f" in iteration {self.iteration}"
        phase = f" in the {self.phase} pass" if self.phase else ""
        if self.node is None and self.op is None and self.when is None:
            return (
                f"breakpoint at the start{place}{phase}"
                if place
                else f"breakpoint at the start of the {self.phase} pass"
            )
        subject = quoted(self.node) if self.node else f"any {printable(self.op or 'node')}"
        condition = " gives NaN or Inf" if self.when == NONFINITE else " meets a condition" if self.when else ""
        return f"breakpoint {'after' if self.when else 'before'} {subject}{condition}{place}{phase}"

    def reaches_inside(self, place: Place, firing: Firing) -> bool:
        """Whether it could stop the run somewhere inside this firing."""
        path = (*_path(place), firing.node.origin or firing.node.name)
        return self.inside is None or self.inside[: len(path)] == path

    def stops_before(self, place: Place, firing: Firing) -> bool:
        if self.when is not None or not self._is_about_firing(place, firing):
            return False
        if self.node is None and self.op is None:  # A phase or a body alone stops where that begins.
            previous, plan = place.recording.firings[place.step], place.recording.plan
            return previous is None or plan.phase_of(previous.node) != plan.phase_of(firing.node)
        return True

    def stops_after(self, place: Place) -> bool:
        recording = place.recording
        firing = recording.firings[place.step]
        if self.when is None or firing is None or recording.seconds[place.step] is None:
            return False
        if not self._is_about_firing(place, firing):
            return False
        if isinstance(self.when, str):
            return not recording.nonfinite.isdisjoint(firing.writes)
        results = (result for result in map(recording.load, filter(None, firing.writes)) if getattr(result, "size", 1))
        try:
            return any(np.any(self.when(result)) for result in results)
        except Exception as error:  # It is the user's function.
            raise WorkbenchError(
                f"The condition of a breakpoint raised {type(error).__name__} on the result of {firing.node.title}: "
                f"{error}"
            ) from error

    def is_passed(self, place: Place) -> bool:
        """Whether all the nodes that it is about, or that hold them, have fired for the last time."""
        outermost = place.trail[0]
        plan, table = outermost.recording.plan, change_table(outermost.recording)
        point = Breakpoint(self.inside[0], phase=self.phase or "forward") if self.inside else self
        nodes = (node for node in plan.full_graph.nodes if point._is_about(plan, node))
        return all(table.at(node.name, "state", outermost.step) in ("done", "failed") for node in nodes)

    def _is_about_firing(self, place: Place, firing: Firing) -> bool:
        scope = place.recording.scope
        if self.inside not in (None, _path(place)) or not self._is_about(place.recording.plan, firing.node):
            return False
        if self.iteration is None or scope:
            return self.iteration in (None, scope and scope.iteration)
        is_gradient = firing.node.domain == GRADIENT_DOMAIN
        return firing.node.name.endswith(f"[{self.iteration}]") if is_gradient else firing.iteration == self.iteration

    def _is_about(self, plan: Plan, node: Node) -> bool:
        if self.phase not in (None, plan.phase_of(node)):
            return False
        meant = [node]
        if self.phase == "backward" and node.domain == GRADIENT_DOMAIN:
            meant.append(plan.graph.by_name[str(node.origin)])
        return any(self.node in (None, other.name) and self.op in (None, other.op) for other in meant)


def _path(place: Place) -> tuple[str, ...]:
    scope = place.recording.scope
    return tuple([link.name for link in scope.trail]) if scope else ()


def checked_breakpoint(
    place: Place, node: Any, op: Any, phase: Any, when: Any, inside: Any, iteration: Any
) -> Breakpoint:
    """One that could never stop the run is an error, since it would look like a node that never fires."""
    plan = place.trail[0].recording.plan
    if node is None and op is None and phase is None and when is None and not inside:
        raise WorkbenchError("Say where to stop: break_at takes a node, an op, a phase or a condition, `when`.")
    if phase not in (None, *plan.passes):
        if phase == "backward":
            raise WorkbenchError("There is no backward pass to stop in. Pass backward=True.")
        raise WorkbenchError(f'The phase of a breakpoint is "forward" or "backward", not {phase!r}.')
    if not (when is None or callable(when) or (isinstance(when, str) and when.replace("-", "") == NONFINITE)):
        raise WorkbenchError(f'`when` is "{NONFINITE}" or a function of an output array, not {when!r}.')
    if not (iteration is None or (is_whole(iteration) and iteration >= 0)):
        raise WorkbenchError(f"An iteration is a whole number, 0 or more, not {iteration!r}.")
    graphs = [*_graphs(plan.full_graph), *((_path(level), level.recording.plan.full_graph) for level in place.trail)]
    name = None if node is None else str(getattr(node, "name", node))
    path = None if inside is None else _checked_path(plan.graph, inside)
    if path is None and name is not None:
        path = _path_to(name, graphs, place)
    elif path is None and op is None and when is None:
        path = ()
    graphs = [(at, graph) for at, graph in graphs if path in (None, at)]
    ops = {other.op for _, graph in graphs for other in graph.nodes}
    if op is not None and (not isinstance(op, str) or op not in ops):
        raise WorkbenchError(f"The graph has no operator {quoted(str(op))}.{suggestion(op, ops)}")
    if name is not None:
        found = next((graph for _, graph in graphs if name in graph.by_name), graphs[0][1]).node(name)
        if iteration is not None and path == () and stream_tensors(plan.graph).isdisjoint(found.outputs):
            if bodies_of(found) and when is None:
                return Breakpoint(None, None, phase or "forward", None, (name,), int(iteration))
            if iteration:
                raise WorkbenchError(f"{found.title} is in no loop, so it has no iteration {iteration}.")
    point = Breakpoint(
        name, op, phase, NONFINITE if isinstance(when, str) else when, path, iteration and int(iteration)
    )
    within = (each for at, graph in graphs if at for each in graph.nodes)
    if not any(point._is_about(plan, each) for each in plan.full_graph.nodes if not path) and not any(
        name in (None, each.name) and op in (None, each.op) for each in within
    ):
        raise WorkbenchError(f"No node of this run matches the {point!r}.")
    return point


def _graphs(graph: Graph, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Graph]]:
    yield path, graph
    for node in graph.nodes:
        for body in bodies_of(node):
            yield from _graphs(body, (*path, node.name))


def _checked_path(graph: Graph, inside: Any) -> tuple[str, ...]:
    path, graphs = tuple(str(getattr(name, "name", name)) for name in one_or_several(inside)), [graph]
    for name in path:
        holders = [each.by_name[name] for each in graphs if name in each.by_name] or [graphs[0].node(name)]
        if not (graphs := [body for holder in holders for body in bodies_of(holder)]):
            raise WorkbenchError(f"{holders[0].title} has no graph inside.")
    return path


def _path_to(node: str, graphs: list[tuple[tuple[str, ...], Graph]], place: Place) -> tuple[str, ...]:
    """Where a node so named is: in the nearest of the graphs that the debugger stands in, or else in the only one."""
    paths = list(dict.fromkeys(path for path, graph in graphs if node in graph.by_name))
    nearest = next((path for level in reversed(place.trail) if (path := _path(level)) in paths), None)
    if nearest is None and len(paths) > 1:
        choices = listing(f"inside={list(path)!r}" for path in paths)
        raise WorkbenchError(f"Several bodies have a node {quoted(node)}. Choose among {printable(choices)}.")
    return nearest if nearest is not None else next(iter(paths), ())
