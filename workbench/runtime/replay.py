"""Starting a run again without losing its work: after an edit, a new kernel, or an interrupt."""

from collections.abc import Iterator, Set
from dataclasses import replace

from workbench.events import Fired, Found, KernelChosen
from workbench.graph.loops import Value
from workbench.graph.nesting import bodies_of
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.order import reachable
from workbench.ops.core import registry
from workbench.runtime.engine import Engine
from workbench.runtime.executor import Outcome
from workbench.runtime.job import Job
from workbench.scheduler.state import Firing
from workbench.trace.recording import Recording


def replayed(old: Engine, job: Job, step: int, changed: Value | None = None) -> Engine:
    """A new engine that has taken the old one's first `step` steps, except those that are no longer true.

    Those depend on `changed`, or on a kernel or gradient rule that has since been replaced. No kernel runs for a result
    that is kept. An earlier edit goes with the firing that it was made to. The old recording is left as it is, so
    earlier traces stay true.
    """
    stale: set[Value | str | None] = {*_redefined_nodes(old), *filter(None, [changed])}
    survivors = list(_survivors(old.recording, step, stale))
    job = replace(
        job, edits={value: array for value, array in job.edits.items() if value == changed or value not in stale}
    )
    kept = {(firing.node.name, firing.iteration): outcome for firing, outcome in survivors if outcome}
    engine = Engine(job, kept)
    for firing, outcome in survivors:
        node = engine.plan.full_graph.by_name.get(firing.node.name)
        # A failure is tried again only if nothing has changed; else the node is left ready, for the next step.
        if outcome is None and (engine.revision != old.revision or changed in firing.writes):
            continue
        if node and (again := engine.scheduler.firing_of(node)) and again.iteration == firing.iteration:
            if again.reads != firing.reads or again.writes != firing.writes:  # A gradient node of another plan.
                kept.pop((node.name, firing.iteration), None)
            engine.advance(again)
    for key in list(kept):  # What could not be replayed in its place is computed afresh, if it is a gradient.
        if key[0] not in engine.plan.graph.by_name or changed is None:
            del kept[key]
    return engine


def _redefined_nodes(old: Engine) -> Iterator[str]:
    def uses(node: Node, operators: Set[tuple[str, str]]) -> bool:
        inner = reachable([node], lambda outer: [each for body in bodies_of(outer) for each in body.nodes])
        return any((each.domain, each.op) in operators for each in inner)

    graph = old.plan.graph
    if kernels := registry.redefined_since(old.revision, "kernels"):
        yield from (node.name for node in graph.nodes if uses(node, kernels))
    if rules := registry.redefined_since(old.revision, "gradient"):
        gradients = (node for node in old.plan.full_graph.nodes if node.domain == GRADIENT_DOMAIN)
        yield from (node.name for node in gradients if uses(graph.by_name[str(node.origin)], rules))


def _survivors(
    recording: Recording, step: int, stale: set[Value | str | None]
) -> Iterator[tuple[Firing, Outcome | None]]:
    """The firings that read nothing stale, with None for a failure. What the others wrote becomes stale."""
    for number, (firing, _) in enumerate(recording.steps[1 : step + 1], 1):
        assert firing is not None
        if firing.node.name in stale or not stale.isdisjoint(firing.reads):
            stale.update([*filter(None, firing.writes), *([firing.node.name] if firing.node.is_own("Stack") else [])])
            continue
        yield firing, recorded_outcome(recording, number)


def recorded_outcome(recording: Recording, step: int) -> Outcome | None:
    """What a step gave, with its results as they are kept. None if it failed."""
    firing, log = recording.steps[step]
    candidates, remarks = None, []
    for event in log:
        if isinstance(event, KernelChosen):
            candidates = event.candidates
        elif isinstance(event, Found):
            remarks.append(event.finding)
        elif firing and isinstance(event, Fired):
            results = [value and recording.kept(value) for value in firing.writes]
            return Outcome(results, event.seconds, candidates, None, recording.inside.get(step, ()), remarks)
    return None
