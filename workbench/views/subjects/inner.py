"""The runs of bodies. Each is a subject of its own, which the browser asks for when it opens one."""

from collections.abc import Sequence
from typing import NamedTuple

from workbench.dims.dims import infer_dims
from workbench.graph.graph import Graph
from workbench.graph.nesting import bodies_of
from workbench.graph.node import Node
from workbench.runtime.debugger import Debugger
from workbench.trace.recording import Recording
from workbench.views.subjects.subject import Subject, without_a_run

_MOST_KEPT = 16


class Link(NamedTuple):
    """From a run to one inside it: the `run`-th of the firing at `step`. With a step of -1, a body that has not run."""

    node: str
    branch: int
    step: int
    run: int


def branches(node: Node) -> list[Graph]:
    """Its bodies. Those of an If are then and else."""
    named = [node.attributes.get(name) for name in ("then_branch", "else_branch")]
    return [body for body in named if isinstance(body, Graph)] or bodies_of(node)[:1]


def subject_inside(outer: Subject, scope: Sequence[Sequence[object]], debugger: Debugger | None = None) -> Subject:
    """`scope` has the links from the outside in. Only a debugger knows the runs of a firing that is not over."""
    for link in map(Link._make, scope):
        inner = outer.opened.pop(link, None) or Subject(_recording(outer.recording, link, debugger), -1, "")
        inner.last = inner.recording.head if link.step >= 0 else -1
        outer.opened = dict([*outer.opened.items(), (link, inner)][-_MOST_KEPT:])
        outer = inner
    return outer


def _recording(outer: Recording, link: Link, debugger: Debugger | None) -> Recording:
    if link.step < 0:
        return without_a_run(infer_dims(branches(outer.plan.graph.by_name[link.node])[link.branch]))
    runs = debugger._walker.engine.runs_in(outer) if debugger and link.step > outer.head else outer.inside[link.step]
    return runs[link.run]
