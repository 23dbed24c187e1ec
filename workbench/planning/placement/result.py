"""The result of `wb.heft` and `wb.place`."""

import math
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from workbench.display import Displayable, in_notebook
from workbench.errors import WorkbenchError, WorkbenchWarning
from workbench.findings import Finding, root_cause_first
from workbench.graph.graph import Graph
from workbench.planning.placement.backend import ONNXRUNTIME
from workbench.planning.placement.cost_table import CostTable
from workbench.planning.placement.decisions import Decision, Slot, Transfer
from workbench.planning.placement.execution import run_placed, with_inputs
from workbench.planning.placement.heft import Schedule
from workbench.planning.traits import is_constant
from workbench.planning.workload import Workload
from workbench.text import count, duration, listing, number, printable, quoted, suggestion
from workbench.trace.trace import Trace


class Placement(Displayable):
    """Which backend runs each task, and when. For a graph, times are in seconds.

    makespan: when the last task is done and the results are back. It is infinite unless `ok`.
    slots: task → its `.backend`, `.start` and `.finish`. A node's task has its name, and in a loop "name[iteration]".
    events: the decisions in order, each with every backend's finish time or reason.
    transfers: what is sent between backends. dependencies: the (parent, child) pairs of tasks.
    backends: their names. simulated: whether any time in it was described, not measured.
    ok: every task has a backend. findings: why not, and what else to know.
    graph, trace, costs: for `wb.place`, the graph, the plain run that gave the sizes, and the CostTable that was used.
    """

    def __init__(
        self,
        schedule: Schedule,
        backends: Iterable[Hashable],
        dependencies: Iterable[tuple[Hashable, Hashable]],
        workload: Workload | None = None,
        costs: CostTable | None = None,
    ) -> None:
        self._workload = workload
        self.graph: Graph | None = workload.plan.graph if workload else None
        self.trace: Trace | None = workload.trace if workload else None
        self.costs = costs
        self.backends = tuple(backends)
        self.dependencies = tuple(dict.fromkeys(dependencies))
        self.slots: Mapping[Any, Slot] = MappingProxyType(schedule.slots)
        self.events: tuple[Decision, ...] = tuple(schedule.decisions)
        self.transfers: tuple[Transfer, ...] = tuple(transfer for event in self.events for transfer in event.transfers)
        findings = schedule.findings
        if workload:
            # Where a node has no kernel, the finding with every backend's reason says more than the run's.
            refused = {(finding.kind, finding.node) for finding in findings}
            faults = [fault for fault in workload.faults if (fault.kind, fault.node) not in refused]
            findings = [*faults, *findings, *workload.caveats()]
        self.findings: list[Finding] = root_cause_first(findings)
        self.ok = not schedule.findings and (workload is None or workload.finished)
        ends = [*(slot.finish for slot in self.slots.values()), *(transfer.finish for transfer in self.transfers)]
        self.makespan = max(ends, default=0.0) if self.ok else math.inf
        self.simulated = any(slot.simulated for slot in self.slots.values()) or any(
            transfer.finish > transfer.start for transfer in self.transfers
        )

    def why(self, task: Any) -> Decision:
        """The decision about a task or node: every backend's finish time, or its reason for refusing."""
        task = getattr(task, "name", task) if self.graph else task
        by_task = [event for event in self.events if event.task == task]
        by_node = [event for event in self.events if event.node is not None and event.node == task]
        if decisions := by_task or by_node:
            return decisions[0]
        for finding in self.findings:
            if str(task) in (finding.node, *finding.waiting) and finding.severity == "error":
                raise WorkbenchError(f"Nothing was decided about {quoted(str(task))}. {finding.message}")
        if self.graph and task in self.graph.by_name and is_constant(self.graph.by_name[task]):
            raise WorkbenchError(f"{self.graph.by_name[task].title} is not placed: like a weight, it is everywhere.")
        known = [str(event.task) for event in self.events]
        raise WorkbenchError(f"The placement has no task {task!r}.{suggestion(task, known)}")

    def run(self, inputs: Any = None) -> Trace:
        """Run each node on its backend where that is real, and with the usual kernels where it is simulated.

        inputs: by default those that it was made for. Others must have the same shapes.
        """
        if self._workload is None:
            raise WorkbenchError("A placement from wb.heft has no graph, so it cannot be run. Use wb.place.")
        if not self.ok:
            raise WorkbenchError(f"The placement is not complete, so it cannot be run. {self.findings[0].message}")
        job = self._workload.job
        placed = {(str(slot.node), slot.iteration) for slot in self.slots.values() if slot.backend == ONNXRUNTIME}
        trace = run_placed(job if inputs is None else with_inputs(job, inputs), placed)
        warn_unless_ok("run", trace.ok, trace.findings)
        return trace

    def __repr__(self) -> str:
        load = Counter(slot.backend for slot in self.slots.values())
        shares = listing(f"{load[backend]:,} on {backend}" for backend in self.backends)
        of, unit = (f" of {quoted(self.graph.name)}", duration) if self.graph else ("", number)
        time = f"makespan {unit(self.makespan)} ({'simulated' if self.simulated else 'from measured costs'})"
        parts = [time if self.ok else "not complete", shares or "no tasks", count(len(self.transfers), "transfer")]
        more = [f"and {count(len(self.findings) - 3, 'more finding')}"] if len(self.findings) > 3 else []
        return "\n  ".join([printable(f"<Placement{of}: {'; '.join(parts)}>"), *map(str, self.findings[:3]), *more])


def warn_unless_ok(what: str, ok: bool, findings: list[Finding]) -> None:
    """As `wb.run` does, so that a script cannot miss it."""
    if not ok and not in_notebook():
        warnings.warn(f"The {what} is not ok: {findings[0]}", WorkbenchWarning, stacklevel=3)
