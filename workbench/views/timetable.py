"""What the Schedule tab shows: when and where each firing ran, and the memory that its order takes."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.errors import WorkbenchError
from workbench.planning.memory.arena import live_bytes_of, plan_in_order
from workbench.runtime.policies import order_for
from workbench.scheduler.foresight import Slot, spans
from workbench.scheduler.orders import Order
from workbench.scheduler.state import Firing
from workbench.trace.trace import Trace
from workbench.views.numbering import Json
from workbench.views.subjects.subject import Subject


def schedule(subject: Subject, phase: str) -> Json:
    """Each firing with the last of its parents to finish. Of a paused run, `next` is the same for the next node."""
    trace, nodes = subject.trace(subject.last), subject.numbers.nodes
    slots = trace.schedule(phase) if subject.last >= 0 else []
    made: dict[str, Slot] = {}

    def awaited(name: str) -> list[int] | None:
        reads = (tensor for tensor in subject.plan.full_graph.by_name[name].reads if tensor in made)
        tensor = max(reads, key=lambda each: made[each].finish, default=None)
        return None if tensor is None else [made[tensor].step, subject.numbers.tensors[tensor]]

    rows = []
    for slot in slots:
        rows.append([slot.step, slot.early, slot.late, slot.worker, slot.start, slot.finish, awaited(slot.node)])
        made |= dict.fromkeys(filter(None, subject.plan.full_graph.by_name[slot.node].outputs), slot)
    queue = trace.ready() if slots and trace.paused else []
    following = [name for name in queue[:1] if subject.plan.phase_of(subject.plan.full_graph.by_name[name]) == phase]
    return {"slots": rows, "next": next(([nodes[name], awaited(name)] for name in following), None)}


def live_bytes(subject: Subject, policy: str | None, workers: int) -> Json:
    """By step, as `wb.plan_memory` counts them, and the length in ticks: of this run, or of it in another order."""
    trace = Trace(subject.recording, subject.recording.head)
    try:
        if subject.last < 0:
            raise WorkbenchError("It has not run.")
        if policy is None:
            live = live_bytes_of(trace)
        else:
            plan = plan_in_order(trace, replace(order_for(trace.plan, policy), workers=workers))
            trace, live = plan.trace, plan.live_bytes
    except WorkbenchError as error:
        return {"absent": str(error)}
    last = subject.last if policy is None else trace.step
    fired: Sequence[Firing | None] = trace.recording.firings[: last + 1]
    passes = ([each for each in fired if each and trace.plan.phase_of(each.node) == name] for name in trace.plan.passes)
    ticks = sum(spans(firings, Order(workers=workers))[-1][2] for firings in passes if firings)
    return {"live": live[: last + 1], "ticks": ticks}
