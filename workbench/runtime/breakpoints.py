"""Where a Debugger stops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.scheduler.state import Firing
from workbench.text import printable, quoted, suggestion
from workbench.trace.changes import change_table
from workbench.trace.plan import Plan
from workbench.trace.recording import Recording
from workbench.trace.trace import Trace

NONFINITE = "nonfinite"


@dataclass(frozen=True, slots=True, repr=False)
class Breakpoint:
    """What `Debugger.break_at` was given. Every part that is not None must match."""

    node: str | None = None
    op: str | None = None
    phase: str | None = None
    when: Callable[[Any], Any] | str | None = None

    def __repr__(self) -> str:
        if self.node is None and self.op is None and self.when is None:
            return f"breakpoint at the start of the {self.phase} pass"
        subject = quoted(self.node) if self.node else f"any {printable(self.op or 'node')}"
        condition = " gives NaN or Inf" if self.when == NONFINITE else " meets a condition" if self.when else ""
        phase = f" in the {self.phase} pass" if self.phase else ""
        return f"breakpoint {'after' if self.when else 'before'} {subject}{condition}{phase}"


def checked_breakpoint(plan: Plan, node: Any, op: Any, phase: Any, when: Any) -> Breakpoint:
    """One that could never stop the run is an error, since it would look like a node that never fires."""
    if node is None and op is None and phase is None and when is None:
        raise WorkbenchError("Say where to stop: break_at takes a node, an op, a phase or a condition, `when`.")
    if phase not in (None, *plan.passes):
        if phase == "backward":
            raise WorkbenchError("There is no backward pass to stop in. Pass backward=True.")
        raise WorkbenchError(f'The phase of a breakpoint is "forward" or "backward", not {phase!r}.')
    if not (when is None or callable(when) or (isinstance(when, str) and when.replace("-", "") == NONFINITE)):
        raise WorkbenchError(f'`when` is "{NONFINITE}" or a function of an output array, not {when!r}.')
    ops = {other.op for other in plan.full_graph.nodes}
    if op is not None and (not isinstance(op, str) or op not in ops):
        raise WorkbenchError(f"The graph has no operator {quoted(str(op))}.{suggestion(op, ops)}")
    name = None if node is None else plan.full_graph.node(node).name
    point = Breakpoint(name, op, phase, NONFINITE if isinstance(when, str) else when)
    if not any(_is_about(point, plan, other) for other in plan.full_graph.nodes):
        raise WorkbenchError(f"No node of this run matches the {point!r}.")
    return point


def stops_before(point: Breakpoint, recording: Recording, firing: Firing, step: int) -> bool:
    """Whether it stops the run at `step`, where `firing` comes next."""
    plan = recording.plan
    if point.when is not None or not _is_about(point, plan, firing.node):
        return False
    if point.node is None and point.op is None:  # A phase alone stops where that phase begins.
        previous = recording.firings[step]
        return previous is None or plan.phase_of(previous.node) != point.phase
    return True


def stops_after(point: Breakpoint, recording: Recording, step: int) -> bool:
    firing = recording.firings[step]
    if point.when is None or firing is None or not _is_about(point, recording.plan, firing.node):
        return False
    written = [value for value in firing.writes if value and value[1] < len(recording.written_at(value[0]))]
    if isinstance(point.when, str):
        return not recording.nonfinite.isdisjoint(written)
    results = (result for result in map(recording.load, written) if getattr(result, "size", 1))
    try:
        return any(np.any(point.when(result)) for result in results)
    except Exception as error:  # It is the user's function.
        raise WorkbenchError(
            f"The condition of a breakpoint raised {type(error).__name__} on the result of {firing.node.title}: {error}"
        ) from error


def is_passed(point: Breakpoint, trace: Trace) -> bool:
    """Whether all the nodes that it is about have fired for the last time."""
    nodes = (node for node in trace.plan.full_graph.nodes if _is_about(point, trace.plan, node))
    table = change_table(trace.recording)
    return all(table.at(node.name, "state", trace.step) in ("done", "failed") for node in nodes)


def _is_about(point: Breakpoint, plan: Plan, node: Node) -> bool:
    if point.phase not in (None, plan.phase_of(node)):
        return False
    meant = [node]
    if point.phase == "backward" and node.domain == GRADIENT_DOMAIN:
        meant.append(plan.graph.by_name[str(node.origin)])
    return any(point.node in (None, other.name) and point.op in (None, other.op) for other in meant)
