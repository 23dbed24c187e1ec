"""Starting a run again without losing its work: after an edit, a new kernel, another choice, or an interrupt."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from functools import cache
from typing import TypeAlias

from workbench.autodiff.unrolling import Unrolled
from workbench.diagnosis import diagnose
from workbench.graph.dtypes import Array
from workbench.graph.graph import Graph
from workbench.graph.iterations import Address, Value, differentiated_iteration
from workbench.graph.nesting import all_nodes, bodies_of, is_onnx_loop
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.order import reachable
from workbench.graph.wiring import wirings
from workbench.ops.core import registry
from workbench.runtime.engine import Engine
from workbench.runtime.executor import Outcome, recorded_outcome
from workbench.runtime.frames import Frame
from workbench.runtime.job import Job
from workbench.runtime.places import Place, Walker
from workbench.scheduler.state import Firing
from workbench.trace.plan import Plan
from workbench.trace.recording import Recording

_Spot: TypeAlias = Value | tuple[Node, int] | str
"""In one run: a value, one firing of a node, or by its name all the firings of a node."""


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
        plan, scope = level.recording.plan, level.recording.scope
        stale: set[_Spot | None] = {spot for address in changed for spot in _spots(job.graph, plan, scope, address)}
        stale.update(redefined or () if scope is None else ())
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


def _take_again(engine: Engine, new: Recording, old: Place, stale: set[_Spot | None], *, retries: bool) -> None:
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


def _survivors(recording: Recording, step: int, stale: set[_Spot | None]) -> Iterator[tuple[Value, int]]:
    """The firings that read nothing stale, each with its step. What the others wrote becomes stale."""
    for number, firing in enumerate(recording.firings[1 : step + 1], 1):
        assert firing is not None
        if not stale.isdisjoint([firing.node.name, (firing.node, firing.iteration), *firing.reads]):
            stale.update([*filter(None, firing.writes), *([firing.node.name] if firing.node.is_own("Stack") else [])])
        else:
            yield (firing.node.name, firing.iteration), number


def _spots(graph: Graph, plan: Plan, scope: Address | None, address: Address) -> list[_Spot]:
    """An address as one run sees it: a value of its own, the firings that it lies inside, or nothing."""
    link = next((link for link in address.trail if link.scope == scope), None)
    if link is None or link is address:
        return [address.value] if link else []
    holder = plan.graph.by_name.get(link.name)
    if holder is None:  # It is in the other branch of an If.
        return []
    turns: Sequence[int] = [link.iteration]
    if is_onnx_loop(holder):  # Any other node runs its body once in each firing.
        instances = Unrolled(plan.shapes, plan.limits).instances if plan.streams else ()
        turns = [each.iteration or 0 for each in instances if each.node is holder] or [0]
    if _is_forward(graph, address):
        return [(holder, turn) for turn in turns]
    gradients = (node for node in plan.passes.get("backward", ()) if node.domain == GRADIENT_DOMAIN)
    return [(node, 0) for node in gradients if node.origin == holder.name and differentiated_iteration(node) in turns]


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
    plans = {level.recording.scope: level.recording.plan for level in place.trail}
    graph = plans[None].graph

    @cache
    def following(scope: Address | None) -> set[_Spot]:
        return _dependents(plans[scope], _spots(graph, plans[scope], scope, changed) if changed else redefined)

    def follows(edit: Address) -> bool:
        """The two are compared in the innermost run that holds both."""
        if changed is None:
            return not following(None).isdisjoint(_spots(graph, plans[None], None, edit))
        pairs = zip(changed.trail, edit.trail, strict=False)
        ours, theirs = next((a, b) for a, b in pairs if a != b or a is changed or b is edit)
        is_forward = _is_forward(graph, changed)
        in_one_node = ours is not changed and theirs is not edit and ours.name == theirs.name
        if is_forward != _is_forward(graph, edit) and (ours.scope or in_one_node):
            return is_forward  # Nearly every gradient in a body follows from each of its values.
        if in_one_node and is_forward and theirs.iteration > ours.iteration:
            outer, body = plans[ours.scope], plans[ours]
            holder = outer.graph.by_name[ours.name]
            if outer.streams or not is_onnx_loop(holder):  # A Builder's loop may feed any of its results back.
                return True
            return _is_carried(holder, body, following(ours), _spots(graph, body, theirs, edit))
        if in_one_node:
            return not is_forward and theirs.iteration < ours.iteration
        return not following(ours.scope).isdisjoint(_spots(graph, plans[ours.scope], ours.scope, edit))

    return {edit: array for edit, array in edits.items() if edit == changed or not follows(edit)}


def _is_carried(loop: Node, body: Plan, changed: Set[_Spot], later: Iterable[_Spot]) -> bool:
    """Whether a change in one iteration may reach these spots of a later one: by a state, or by ending the loop."""
    wiring = wirings(loop)[0]
    if (wiring.condition[1], 0) in changed:
        return True
    in_a_state = any((name, 0) in changed for name in wiring.results)
    return in_a_state and not _dependents(body, [(name, 0) for name in wiring.states]).isdisjoint(later)


def _is_forward(graph: Graph, address: Address) -> bool:
    graphs = [graph]
    for link in address.trail[:-1]:
        graphs = [
            body for outer in graphs if link.name in outer.by_name for body in bodies_of(outer.by_name[link.name])
        ]
    return any(address.name in names for each in graphs for names in (each.writer, each.readers, each.sources))


def _dependents(plan: Plan, spots: Iterable[_Spot]) -> set[_Spot]:
    """These, and all that follows from them. The graph tells, as the run may not have come to it yet."""
    instances = Unrolled(plan.shapes, plan.limits).instances
    firings = [(each.node, each.iteration or 0, each.reads, each.writes) for each in instances]
    for node in plan.passes.get("backward", ()):
        reads = [(name, node.picks.get(at, 0)) for at, name in enumerate(node.reads)]
        firings.append((node, 0, reads, [(name, 0) for name in node.outputs]))
    after: dict[_Spot, list[_Spot]] = {}
    for node, iteration, read, written in firings:
        after[node, iteration] = [*filter(None, written)]
        causes: list[_Spot] = [node.name, *filter(None, read)]
        for cause in causes:
            after.setdefault(cause, []).append((node, iteration))
    return set(reachable(spots, lambda spot: after.get(spot, ())))
