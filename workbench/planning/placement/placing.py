"""`wb.heft` and `wb.place`: from a table of costs, or a graph and its backends, to tasks and their Placement."""

import heapq
import math
import os
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from numbers import Real
from statistics import fmean
from types import MappingProxyType
from typing import Any

from workbench.display import Displayable, in_notebook
from workbench.errors import WorkbenchError, WorkbenchWarning
from workbench.findings import Finding, root_cause_first
from workbench.formats.onnx.load import GraphOrPath, as_graph
from workbench.graph.graph import Graph
from workbench.graph.iterations import Value
from workbench.graph.names import Namespace
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.planning.placement.backend import ONNXRUNTIME, REAL, Backend, Demand, amount, byte_count, demands
from workbench.planning.placement.cost_table import CostTable
from workbench.planning.placement.execution import run_placed, with_inputs
from workbench.planning.placement.heft import Cargo, Decision, Schedule, Slot, Task, Transfer, schedule
from workbench.planning.placement.profiling import Profiler, available, require_real
from workbench.planning.workload import Work, Workload, is_constant
from workbench.runtime.job import Job
from workbench.text import count, duration, listing, number, printable, quoted, suggestion
from workbench.trace.trace import Trace
from workbench.tuning import few_collections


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
        if self._workload is None or self._workload.job is None:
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


def heft(costs: Mapping[Any, Mapping[Any, float | None]], transfers: Mapping[tuple[Any, Any], float]) -> Placement:
    """Schedule tasks on backends, each where it finishes first.

    costs: {task: {backend: time}}. A backend that is left out, or has None or infinity, cannot run the task.
    transfers: {(parent, child): time}. These are the dependencies too. The time is not paid within one backend.

    The result has `.makespan`, and `.slots[task]` has `.backend`, `.start` and `.finish`.
    """
    if not isinstance(costs, Mapping) or not all(isinstance(times, Mapping) for times in costs.values()):
        raise WorkbenchError("costs must look like {task: {backend: time}}. For a graph, use wb.place.")
    if not isinstance(transfers, Mapping):
        raise WorkbenchError("transfers must look like {(parent, child): time}. Pass {} if there are none.")
    backends = {backend: True for times in costs.values() for backend in times}
    if None in backends or None in costs:
        raise WorkbenchError("A task or a backend cannot be called None.")
    tasks = {key: Task(key, {on: _given_cost(key, on, times) for on in backends}) for key, times in costs.items()}
    for pair, time in transfers.items():
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise WorkbenchError(f"A key of transfers is a pair (parent, child), not {pair!r}.")
        for key in pair:
            if key not in tasks:
                raise WorkbenchError(f"The transfer {pair!r} names the task {key!r}, which is not in costs.")
        tasks[pair[1]].needs.append(Cargo(tasks[pair[0]], amount(time, f"The time of the transfer {pair!r}")))
    result = schedule(_parents_first(list(tasks.values())), backends, lambda cargo, source, target: cargo.typical)
    placement = Placement(result, backends, transfers)
    warn_unless_ok("placement", placement.ok, placement.findings)
    return placement


def _given_cost(task: Hashable, backend: Hashable, times: Mapping[Any, float | None]) -> float | str:
    time = times.get(backend)
    if time is None or (isinstance(time, Real) and time == math.inf):
        return "it has no cost for this task"
    return amount(time, f"The cost of the task {task!r} on {backend!r}")


def _parents_first(tasks: Sequence[Task]) -> list[Task]:
    """Ties keep the given order."""
    position = {task: at for at, task in enumerate(tasks)}
    sorter = TopologicalSorter({position[task]: [position[c.maker] for c in task.needs if c.maker] for task in tasks})
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = listing((repr(tasks[at].key) for at in error.args[1][:-1]), most=12)
        raise WorkbenchError(f"The transfers form a cycle through {cycle}, so none of those could start.") from None
    ready, order = list[int](), []
    while sorter.is_active():
        for at in sorter.get_ready():
            heapq.heappush(ready, at)
        sorter.done(first := heapq.heappop(ready))
        order.append(tasks[first])
    return order


def place(
    graph: GraphOrPath,
    backends: Any = None,
    inputs: Any = None,
    *,
    backward: Any = False,
    wrt: Any = None,
    dims: Mapping[str, int] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Placement:
    """Give each node of a graph to the backend on which it finishes first.

    backends: a CostTable or the path of one; or a list of Backends, CostTables and the names "numpy" and
        "onnxruntime", which are measured on this graph. By default, the real backends that are installed.

    The other arguments are those of `wb.run`: the graph runs once, to learn its sizes. A node that no backend supports
    becomes one of the result's `.findings`, with each backend's reason.
    """
    graph = as_graph(graph, "place")
    given = list(_each_backend(available() if backends is None else backends))
    if not given:
        raise WorkbenchError('There is no backend to place nodes on. Pass at least one, such as ["numpy"].')
    # Finds a repeated name before the long part.
    CostTable(given)
    unmeasured = {require_real(backend.name) for backend in given if backend.name in REAL and not backend.costs}
    workload = Workload(Job.of(graph, inputs, backward, wrt, dims, limits))
    # A node with a wrong shape or a kernel that raises is the model's fault, and no question for a backend.
    unsupported = {fault.node for fault in workload.faults if fault.kind == "unsupported"}
    asked = {work: demand for work, demand in demands(workload) if not work.failed or work.node.name in unsupported}
    profiler = Profiler(workload, {work: demand for work, demand in asked.items() if not work.failed})
    table = CostTable(profiler.measure(backend) if backend.name in unmeasured else backend for backend in given)
    tasks = _tasks(workload, asked, table, profiler)

    def delay(cargo: Cargo, source: Hashable | None, target: Hashable | None) -> float:
        return sum(table[str(end)]._crossing(cargo.bytes or 0) for end in (source, target) if end is not None)

    result = schedule(tasks, {name: not backend.measured for name, backend in table.items()}, delay)
    dependencies = [(cargo.maker.key, task.key) for task in tasks for cargo in task.needs if cargo.maker]
    placement = Placement(result, table, dependencies, workload, table)
    warn_unless_ok("placement", placement.ok, placement.findings)
    return placement


def _each_backend(backends: Any) -> Iterator[Backend]:
    is_list = isinstance(backends, Iterable) and not isinstance(backends, str | Mapping)
    for item in backends if is_list else [backends]:
        if isinstance(item, os.PathLike) or (isinstance(item, str) and "." in item):
            item = CostTable.load(item)
        if isinstance(item, CostTable):
            yield from item.values()
        elif isinstance(item, Backend | str):
            yield item if isinstance(item, Backend) else Backend(require_real(item))
        else:
            raise WorkbenchError(
                f'A backend is a wb.Backend, a wb.CostTable, "numpy" or "onnxruntime", not {type(item).__name__}. '
                "The inputs come third: wb.place(graph, backends, inputs)."
            )


@few_collections()
def _tasks(workload: Workload, asked: Mapping[Work, Demand], table: CostTable, profiler: Profiler) -> list[Task]:
    def cargo(maker: Task | None, value: Value) -> Cargo:
        size = byte_count(workload.load(value))
        # Over all pairs of different backends, each is left as often as it is reached.
        typical = 2 * fmean([backend._crossing(size) for backend in table.values()]) if len(table) > 1 else 0.0
        return Cargo(maker, typical, value[0], size)

    cargoes = {value: cargo(None, value) for value in workload.inputs}  # Weights are wherever they are needed.
    results = set(workload.results.values())
    unused = Namespace(workload.plan.full_graph.by_name)
    tasks = []
    for work, demand in asked.items():
        repeats = not workload.plan.streams.isdisjoint(work.node.outputs)
        key = unused.fresh(f"{work.node.name}[{work.firing.iteration}]") if repeats else work.node.name
        task = Task(key, {name: _cost(backend, work, demand, profiler) for name, backend in table.items()}, work=work)
        task.needs += [cargoes[value] for value in work.reads if value in cargoes]
        cargoes |= {value: cargo(task, value) for value in work.writes}
        task.returns += [cargoes[value] for value in work.writes if value in results]
        tasks.append(task)
    return tasks


def _cost(backend: Backend, work: Work, demand: Demand, profiler: Profiler) -> float | str:
    """Support first, and only then the cost."""
    if refusal := backend._refusal(demand) or (backend.name in REAL and profiler.refusal(backend.name, work)):
        return refusal
    seconds = backend._cost(demand.key, demand.bytes)
    if seconds is None:
        return f"it has no timing for {demand.key}"
    if work.failed:
        return "the node must run here once to show its sizes: give it a kernel with wb.register"
    return seconds
