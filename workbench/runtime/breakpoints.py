"""Where a Debugger stops."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from workbench.errors import WorkbenchError, is_whole, one_or_several
from workbench.graph.graph import Graph
from workbench.graph.iterations import differentiated_iteration, stream_tensors
from workbench.graph.nesting import bodies_of, is_onnx_loop
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.runtime.places import Place
from workbench.scheduler.state import Firing
from workbench.text import listing, printable, quoted, suggestion
from workbench.trace.changes import change_table
from workbench.trace.plan import Plan

NONFINITE = "nonfinite"
BOTH = "both"
_Path: TypeAlias = tuple[str, ...]


@dataclass(frozen=True, slots=True, repr=False)
class Breakpoint:
    """What `Debugger.break_at` was given. Every part that is not None must match.

    inside: the nodes that hold the place, from the outside in. () is the outermost graph, and None any depth.
    iteration: of the innermost of those that repeats, or in the outermost graph of a Builder's loop.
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
        phase = " in both passes" if self.phase == BOTH else f" in the {self.phase} pass" if self.phase else ""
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
        outermost, *inner = place.trail
        plan, table = outermost.recording.plan, change_table(outermost.recording)
        scope = inner[0].recording.scope if inner and not inner[0].recording.plan.backward else None
        if scope and self.inside == (scope.name,) and self.iteration is not None and self.phase in (None, "forward"):
            return self.iteration < scope.iteration
        point = Breakpoint(self.inside[0], phase=self.phase or "forward") if self.inside else self
        nodes = (node for node in plan.full_graph.nodes if point._is_about(plan, node))
        return all(table.at(node.name, "state", outermost.step) in ("done", "failed") for node in nodes)

    def _is_about_firing(self, place: Place, firing: Firing) -> bool:
        if self.inside not in (None, _path(place)) or not self._is_about(place.recording.plan, firing.node):
            return False
        return self.iteration is None or self.iteration == _iteration(place, firing)

    def _is_about(self, plan: Plan, node: Node) -> bool:
        if self.phase not in (None, BOTH, plan.phase_of(node)):
            return False
        meant = [node]
        if self.phase in ("backward", BOTH) and node.domain == GRADIENT_DOMAIN:
            meant.append(plan.graph.by_name[str(node.origin)])
        return any(self.node in (None, other.name) and self.op in (None, other.op) for other in meant)


def _path(place: Place) -> _Path:
    scope = place.recording.scope
    return tuple([link.name for link in scope.trail]) if scope else ()


def _iteration(place: Place, firing: Firing) -> int:
    """Of the innermost loop around it. An If or a function in that loop is no loop itself."""
    for level in reversed(place.trail):
        if level.outer and (scope := level.recording.scope):
            plan = level.outer.recording.plan
            if _repeats(plan.graph.by_name[scope.name], plan.streams):
                return scope.iteration
    return 0 if place.outer else firing.iteration or differentiated_iteration(firing.node)


def _repeats(node: Node, streams: Collection[str]) -> bool:
    """Whether it fires more than once, or runs its body more than once."""
    return is_onnx_loop(node) or any(name in streams for name in node.outputs)


def checked_breakpoint(
    place: Place, node: Any, op: Any, phase: Any, when: Any, inside: Any, iteration: Any
) -> Breakpoint:
    """One that could never stop the run is an error, since it would look like a node that never fires."""
    plan = place.trail[0].recording.plan
    if node is None and op is None and phase is None and when is None and not inside:
        raise WorkbenchError("Say where to stop: break_at takes a node, an op, a phase or a condition, `when`.")
    if phase == BOTH and node is None and op is None:
        raise WorkbenchError(f'A breakpoint in "{BOTH}" passes needs a node or an op.')
    if phase not in (None, BOTH, *plan.passes):
        if phase == "backward":
            raise WorkbenchError("There is no backward pass to stop in. Pass backward=True.")
        raise WorkbenchError(f'The phase of a breakpoint is "forward", "backward" or "both", not {phase!r}.')
    if not (when is None or callable(when) or (isinstance(when, str) and when.replace("-", "") == NONFINITE)):
        raise WorkbenchError(f'`when` is "{NONFINITE}" or a function of an output array, not {when!r}.')
    if not (iteration is None or (is_whole(iteration) and iteration >= 0)):
        raise WorkbenchError(f"An iteration is a whole number, 0 or more, not {iteration!r}.")
    nest, name = _Nest(place), None if node is None else _name(node)
    is_anywhere = inside is None and name is None and (op is not None or when is not None)
    path = None if is_anywhere else nest.path_to(name, inside)
    ops = {other.op for other in nest.nodes(path)}
    if op is not None and (not isinstance(op, str) or op not in ops):
        where = f"The graph inside {quoted(path[-1])}" if path else "The graph"
        raise WorkbenchError(f"{where} has no operator {quoted(str(op))}.{suggestion(op, ops)}")
    when, iteration = NONFINITE if isinstance(when, str) else when, iteration and int(iteration)
    point = Breakpoint(name, op, phase, when, path, iteration)
    if path == ():
        can_stop = any(point._is_about(plan, each) for each in nest.nodes(path))
    else:  # The backward pass of a body is not known before it runs.
        can_stop = any(name in (None, each.name) and op in (None, each.op) for each in nest.nodes(path))
    if not can_stop:
        raise WorkbenchError(f"No node of this run matches the {point!r}.")
    if iteration is None or path is None or nest.is_in_a_loop(path):
        return point
    if name is not None and when is None and any(map(is_onnx_loop, nest.nodes(path, name))):
        return Breakpoint(phase=phase or "forward", inside=(*path, name), iteration=iteration)
    if iteration and (path or plan.streams.isdisjoint(t for each in nest.nodes(path, name) for t in each.outputs)):
        raise WorkbenchError(
            f"The {replace(point, iteration=None)!r} is in no loop, so it has no iteration {iteration}."
        )
    return point


def _name(node: Any) -> str:
    return str(getattr(node, "name", node))


class _Nest:
    """The graphs of a run, by the names of the nodes that hold them. The two branches of an If have one path."""

    def __init__(self, place: Place) -> None:
        self._graphs: dict[_Path, list[Graph]] = {}
        for level in place.trail:  # These have their backward passes.
            self._graphs[_path(level)] = [level.recording.plan.full_graph]
        self._around = list(reversed(self._graphs))
        self._add_bodies((), place.trail[0].recording.plan.graph)

    def _add_bodies(self, path: _Path, graph: Graph) -> None:
        for node in graph.nodes:
            for body in bodies_of(node):
                self._graphs.setdefault((*path, node.name), []).append(body)
                self._add_bodies((*path, node.name), body)

    def nodes(self, path: _Path | None, name: str | None = None) -> list[Node]:
        graphs = chain(*self._graphs.values()) if path is None else self._graphs[path]
        return [node for graph in graphs for node in graph.nodes if name in (None, node.name)]

    def is_in_a_loop(self, path: _Path) -> bool:
        steps = ((graph, name) for depth, name in enumerate(path) for graph in self._graphs[path[:depth]])
        return any(
            name in graph.by_name and _repeats(graph.by_name[name], stream_tensors(graph)) for graph, name in steps
        )

    def path_to(self, node: str | None, inside: Any) -> _Path:
        """`inside` may leave out the outer holders, or be None. Then it means the nearest graph, or the only one."""
        given = () if inside is None else tuple(map(_name, one_or_several(inside)))
        having = [path for path in self._graphs if node is None or self.nodes(path, node)]
        if inside is None and node is not None:
            paths = having
        elif given in self._graphs:
            paths = [given] if given in having else []
        elif ending := [path for path in self._graphs if path[-len(given) :] == given]:
            paths = [path for path in ending if path in having]
        else:
            raise self._no_body(given)
        if node is not None and not having:
            raise self._no_node(node)
        paths = [path for path in self._around if path in paths][:1] or paths
        if len(paths) == 1:
            return paths[0]
        choices = printable(listing(f"inside={list(path)!r}" for path in paths or having))
        if paths:
            raise WorkbenchError(f"Several bodies have a node {quoted(node or given[-1])}. Choose among {choices}.")
        raise WorkbenchError(f"The node {quoted(str(node))} is not there, but at {choices}.")

    def _no_body(self, given: _Path) -> WorkbenchError:
        for name in given:
            if not (nodes := self.nodes(None, name)):
                return self._no_node(name)
            if not any(map(bodies_of, nodes)):
                return WorkbenchError(f"{nodes[0].title} has no graph inside.")
        return WorkbenchError(f"There is no body {' › '.join(map(quoted, given))}. Name the nodes from the outside in.")

    def _no_node(self, name: str) -> WorkbenchError:
        known = {node.name for node in self.nodes(None)}
        return WorkbenchError(f"The graph has no node {quoted(name)}.{suggestion(name, known)}")
