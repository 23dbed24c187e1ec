"""Starting a run again without losing its work: after an edit, a new kernel, another choice, or an interrupt."""

from collections.abc import Collection, Iterator, Mapping, Set

from workbench.autodiff.unrolling import Unrolled
from workbench.diagnosis import diagnose
from workbench.graph.dtypes import Array
from workbench.graph.graph import Graph
from workbench.graph.loops import Address, Value
from workbench.graph.nesting import all_nodes, bodies_of
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.order import reachable
from workbench.ops.core import registry
from workbench.runtime.engine import Engine
from workbench.runtime.executor import Outcome, recorded_outcome
from workbench.runtime.frames import Frame
from workbench.runtime.job import Job
from workbench.runtime.places import Place, Walker
from workbench.scheduler.state import Firing
from workbench.trace.plan import Plan
from workbench.trace.recording import Recording


def replayed(
    old: Walker, place: Place, job: Job, changed: Collection[Address], redefined: Set[str] | None
) -> tuple[Walker, Place]:
    """A new engine that has taken the steps up to a place, except those that are no longer true.

    Those depend on the `changed` values, or on the `redefined` nodes, which is None if no operator was registered. In
    the outermost graph no kernel runs for a result that is kept. The old recordings are left as they are, so earlier
    traces stay true.
    """
    levels, walker = place.trail, Walker(Engine.of(job, diagnose))
    here = Place(walker.engine.recording, 0)
    for level, deeper in zip(levels, [*levels[1:], None], strict=True):
        stale: set[Value | str | None] = {*_touched(job.graph, level.recording, changed)}
        stale.update(redefined or () if level.outer is None else ())
        _take_again(walker.engine, here.recording, level, stale, retries=redefined is not None)
        here = here._replace(step=here.recording.head)
        holder = old.firing(level) if deeper else None
        if not (
            deeper and holder and stale.isdisjoint(holder.reads) and (again := _ready(walker.engine, here, holder))
        ):
            break
        walker.engine.step_into(again)
        inner = walker.into(here)
        while inner.outer is here and inner.run != deeper.run:
            inner = walker.onwards(inner)
        if inner.outer is not here:
            break
        here = inner
    return walker, here


def _take_again(engine: Engine, new: Recording, old: Place, stale: set[Value | str | None], *, retries: bool) -> None:
    recording, roots = old.recording, set(stale)
    steps = dict(_survivors(recording, old.step, stale))

    def supply(firing: Firing, _: Recording) -> Outcome | None:
        at = steps.get((firing.node.name, firing.iteration))
        earlier = None if at is None else recording.firings[at]
        # A gradient node of another plan may have the same name, and read or write something else.
        is_true = earlier and earlier[2:] == firing[2:] and roots.isdisjoint(firing.writes)
        return recorded_outcome(recording, at) if at and is_true else None

    frame = engine.stack[0]
    if old.outer is None:
        frame.supply = supply
    for key, at in list(steps.items()):
        earlier = recording.firings[at]
        assert earlier is not None
        # A failure is tried again only if nothing has changed; else the node is left ready, for the next step.
        is_left = recording.seconds[at] is None and (retries or not roots.isdisjoint(earlier.writes))
        if not is_left and (again := _ready(engine, Place(new, new.head), earlier)):
            engine.step_over(again)
            del steps[key]
    for key in list(steps):  # What could not be replayed in its place is computed afresh, if it is a gradient.
        if key[0] not in new.plan.graph.by_name or not roots:
            del steps[key]
    if old.outer is None and not steps:  # The old recording is free to go.
        frame.supply = None


def _ready(engine: Engine, place: Place, earlier: Firing) -> Firing | None:
    """The same firing in the new run, if it may be taken now."""
    frame: Frame = engine.stack[-1]
    node = frame.plan.full_graph.by_name.get(earlier.node.name)
    again = frame.firing_of(node) if node and frame.recording is place.recording else None
    return again if again and again.iteration == earlier.iteration else None


def _survivors(recording: Recording, step: int, stale: set[Value | str | None]) -> Iterator[tuple[Value, int]]:
    """The firings that read nothing stale, each with its step. What the others wrote becomes stale."""
    for number, firing in enumerate(recording.firings[1 : step + 1], 1):
        assert firing is not None
        if firing.node.name in stale or not stale.isdisjoint(firing.reads):
            stale.update([*filter(None, firing.writes), *([firing.node.name] if firing.node.is_own("Stack") else [])])
        else:
            yield (firing.node.name, firing.iteration), number


def _touched(graph: Graph, recording: Recording, changed: Collection[Address]) -> Iterator[Value | str]:
    """As one run sees them: the changed values that are its own, and the nodes that the others lie inside."""
    for address in changed:
        for link in address.trail:
            if link.scope == recording.scope:
                if link is address:
                    yield address.value
                elif _is_forward(graph, address):
                    yield link.name
                else:
                    yield from (node.name for node in _gradients_of(recording.plan, link.name))


def redefined_nodes(plan: Plan, revision: registry.Revision) -> set[str]:
    """Those whose kernel or gradient rule has been replaced since then."""
    kernels, rules = (registry.redefined_since(revision, part) for part in ("kernels", "gradient"))

    def is_redefined(node: Node) -> bool:
        is_gradient = node.name not in plan.graph.by_name and node.domain == GRADIENT_DOMAIN
        forward, operators = (plan.graph.by_name[str(node.origin)], rules) if is_gradient else (node, kernels)
        is_ours = is_gradient or node.name in plan.graph.by_name
        return is_ours and any((each.domain, each.op) in operators for each in all_nodes([forward]))

    return {node.name for node in plan.full_graph.nodes if is_redefined(node)} if kernels or rules else set()


def edits_that_stand(
    edits: Mapping[Address, Array], place: Place, changed: Address | None = None, redefined: Set[str] = frozenset()
) -> dict[Address, Array]:
    """An edit goes when something further up changes. `changed` lies in one of the runs that `place` is in."""
    graph, outdated = place.trail[0].recording.plan.graph, set[Address]()
    is_forward = changed is None or _is_forward(graph, changed)
    for recording in (level.recording for level in place.trail) if edits else ():
        touched = set(_touched(graph, recording, [changed] if changed else []))
        nodes = {*(each for each in touched if isinstance(each, str)), *(() if recording.scope else redefined)}
        following = _dependents(recording.plan, {each for each in touched if not isinstance(each, str)}, nodes)
        ours = next((link for link in changed.trail if link.scope == recording.scope), None) if changed else None
        for address in edits if touched or nodes else ():
            link = next((link for link in address.trail if link.scope == recording.scope), None)
            if link is None or address == changed:
                continue
            forward = _is_forward(graph, address)
            if is_forward and not forward and changed:  # Nearly every gradient follows from a forward value.
                is_behind = link is not address or link.value in following or recording.plan.backward is None
            elif link is address:
                is_behind = link.value in following
            elif ours and ours is not changed and ours.name == link.name:  # In the same loop.
                is_behind = forward == is_forward and (link.iteration - ours.iteration) * (1 if forward else -1) > 0
            else:
                holders = (
                    [recording.plan.graph.node(link.name)] if forward else _gradients_of(recording.plan, link.name)
                )
                is_behind = any((name, 0) in following for node in holders for name in node.outputs)
            outdated.update([address] if is_behind else [])
    return {address: array for address, array in edits.items() if address not in outdated}


def _gradients_of(plan: Plan, node: str) -> list[Node]:
    return [each for each in plan.passes.get("backward", ()) if each.origin == node and each.domain == GRADIENT_DOMAIN]


def _is_forward(graph: Graph, address: Address) -> bool:
    graphs = [graph]
    for link in address.trail[:-1]:
        graphs = [
            body for outer in graphs if link.name in outer.by_name for body in bodies_of(outer.by_name[link.name])
        ]
    return any(address.name in each.writer or address.name in each.readers for each in graphs)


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
