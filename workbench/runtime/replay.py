"""Starting a run again without losing its work: after an edit, a new kernel, or an interrupt."""

from collections.abc import Iterator, Set
from dataclasses import replace

from workbench.autodiff.unrolling import Unrolled
from workbench.diagnosis import diagnose
from workbench.graph.loops import Address, Value
from workbench.graph.nesting import all_nodes
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.order import reachable
from workbench.ops.core import registry
from workbench.runtime.engine import Engine
from workbench.runtime.executor import Outcome, recorded_outcome
from workbench.runtime.job import Job
from workbench.scheduler.state import Firing
from workbench.trace.plan import Plan
from workbench.trace.recording import Recording


def replayed(
    old: Recording, revision: registry.Revision, job: Job, step: int, changed: Address | None = None
) -> tuple[Job, Engine]:
    """A new engine that has taken the first `step` steps of a recording, except those that are no longer true.

    Those depend on `changed`, or on a kernel or gradient rule that has been replaced since `revision`. So do the edits
    that are left out of the job. No kernel runs for a result that is kept. The old recording is left as it is, so
    earlier traces stay true.
    """
    redefined, edited = set(_redefined_nodes(old.plan, revision)), {changed.value} if changed else set()
    outdated = _dependents(old.plan, edited, redefined) - edited
    job = replace(job, edits={at: array for at, array in job.edits.items() if at.value not in outdated})
    steps = dict(_survivors(old, step, {*redefined, *edited}))

    def supply(firing: Firing, _: Recording) -> Outcome | None:
        at = steps.get((firing.node.name, firing.iteration))
        earlier = None if at is None else old.firings[at]
        # A gradient node of another plan may have the same name, and read or write something else.
        return recorded_outcome(old, at) if at and earlier and earlier[2:] == firing[2:] else None

    engine = Engine.of(job, diagnose, supply)
    frame = engine.stack[0]
    for (name, iteration), at in list(steps.items()):
        node = frame.plan.full_graph.by_name.get(name)
        # A failure is tried again only if nothing has changed; else the node is left ready, for the next step.
        if old.seconds[at] is None and (revision != registry.revision() or not edited.isdisjoint(_writes(old, at))):
            continue
        if node and (again := frame.scheduler.firing_of(node)) and again.iteration == iteration:
            engine.step_over(again)
            del steps[name, iteration]
    for key in list(steps):  # What could not be replayed in its place is computed afresh, if it is a gradient.
        if key[0] not in frame.plan.graph.by_name or changed is None:
            del steps[key]
    if not steps:  # The old recording is free to go.
        frame.supply = None
    return job, engine


def _writes(recording: Recording, step: int) -> tuple[Value | None, ...]:
    firing = recording.firings[step]
    return firing.writes if firing else ()


def _redefined_nodes(plan: Plan, revision: registry.Revision) -> Iterator[str]:
    def uses(node: Node, operators: Set[tuple[str, str]]) -> bool:
        return any((each.domain, each.op) in operators for each in all_nodes([node]))

    graph = plan.graph
    if kernels := registry.redefined_since(revision, "kernels"):
        yield from (node.name for node in graph.nodes if uses(node, kernels))
    if rules := registry.redefined_since(revision, "gradient"):
        gradients = (node for node in plan.full_graph.nodes if node.domain == GRADIENT_DOMAIN)
        yield from (node.name for node in gradients if uses(graph.by_name[str(node.origin)], rules))


def _dependents(plan: Plan, values: Set[Value], nodes: Set[str]) -> set[Value]:
    """The values that follow from these values and nodes. The graph tells, as the run may not have come to them yet."""
    firings = [(each.node, each.reads, each.writes) for each in Unrolled(plan.shapes, plan.limits).instances]
    for node in plan.passes.get("backward", ()):
        reads = [(name, node.picks.get(at, 0)) for at, name in enumerate(node.reads)]
        firings.append((node, reads, [(name, 0) for name in node.outputs]))
    following: dict[Value | None, list[Value]] = {}
    for node, read, written in firings:
        for value in [None] if node.name in nodes else filter(None, read):
            following.setdefault(value, []).extend(filter(None, written))
    return set(reachable([*values, *following.get(None, ())], lambda value: following.get(value, ())))


def _survivors(recording: Recording, step: int, stale: set[Value | str | None]) -> Iterator[tuple[Value, int]]:
    """The firings that read nothing stale, each with its step. What the others wrote becomes stale."""
    for number, firing in enumerate(recording.firings[1 : step + 1], 1):
        assert firing is not None
        if firing.node.name in stale or not stale.isdisjoint(firing.reads):
            stale.update([*filter(None, firing.writes), *([firing.node.name] if firing.node.is_own("Stack") else [])])
        else:
            yield (firing.node.name, firing.iteration), number
