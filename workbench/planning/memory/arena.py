"""`wb.plan_memory`: every tensor of a run at an offset in one buffer, the arena."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from workbench.display import Displayable
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.formats.onnx.load import GraphOrPath, as_graph
from workbench.graph.graph import Graph
from workbench.graph.iterations import Value
from workbench.graph.nesting import bodies_of
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.planning.memory.blocks import Block, Reader, blocks_of, misfits
from workbench.planning.memory.checking import MemoryCheck, check
from workbench.planning.memory.offsets import Precedence, offsets_in_sequence
from workbench.planning.placement.placing import Placement, warn_unless_ok
from workbench.planning.workload import Workload
from workbench.runtime.job import Job
from workbench.scheduler.orders import Order
from workbench.text import byte_size, count, listing, quoted
from workbench.trace.trace import Trace
from workbench.tuning import few_collections


@dataclass(frozen=True, eq=False, repr=False)
class MemoryPlan(Displayable):
    """Where each tensor lies in one shared buffer. Steps are those of `trace`: the inputs arrive at step 0.

    blocks: each with `.offset`, `.size`, the steps `.first` and `.last`, and the `.members` that live in it.
    placement: the one that it was planned under, or None.
    ok: the graph could be planned. If not, `findings` say why, there are no blocks, and a size raises.

    To try other offsets, pass changed blocks to `dataclasses.replace(plan, blocks=...)` and call `check`.
    """

    blocks: tuple[Block, ...]
    placement: Placement | None
    _workload: Workload
    _faults: tuple[Finding, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the graph could be planned."""
        return not self._faults

    @property
    def graph(self) -> Graph:
        """The graph that was planned."""
        return self._workload.plan.graph

    @property
    def trace(self) -> Trace:
        """The plain run that gave the order and the sizes."""
        return self._workload.trace

    @cached_property
    def arena_bytes(self) -> int:
        """The size of the buffer. Weights are not in it."""
        self._require_ok()
        return max((block.offset + block.size for block in self.blocks), default=0)

    @cached_property
    def live_bytes(self) -> tuple[int, ...]:
        """The sum of the live blocks at each step."""
        self._require_ok()
        changes = [0] * (self.trace.step + 2)
        for block in self.blocks:
            changes[block.first] += block.size
            changes[block.last + 1] -= block.size
        return tuple(accumulate(changes[:-1]))

    @cached_property
    def lower_bound(self) -> int:
        """The largest of `live_bytes`. No choice of offsets needs less."""
        return max(self.live_bytes)

    @cached_property
    def peak_step(self) -> int:
        """The first step at which the live blocks reach `lower_bound`."""
        return self.live_bytes.index(self.lower_bound)

    @cached_property
    def findings(self) -> list[Finding]:
        """Why there is no plan; or warnings about sizes that depend on the data and memory that it cannot see."""
        if self._faults:
            return list(self._faults)
        findings = self._workload.caveats()
        if hiding := [node for node in self.graph.nodes if bodies_of(node)]:
            message = f"The tensors inside {listing(node.title for node in hiding)} are not counted in the arena."
            findings.append(Finding("unsupported", "warning", message, hiding[0].name, phase="forward"))
        return findings

    def alive(self, step: int | None = None) -> list[Block]:
        """The blocks that are live at a step, largest first. By default, at the peak."""
        at = self._step(step)
        return sorted((b for b in self.blocks if b.first <= at <= b.last), key=lambda block: -block.size)

    def block_of(self, tensor: str, iteration: int | None = None) -> Block | None:
        """A tensor's block. None for a weight, a view of one, or an empty tensor. In a loop, that of its last value."""
        return self._homes.get(self._value(tensor, iteration))

    def needed_by(self, tensor: str, step: int | None = None, *, iteration: int | None = None) -> tuple[Reader, ...]:
        """Who is yet to read a tensor, or a view of it, once a step is done. By default, after the peak."""
        at = self._step(step)
        same = {value := self._value(tensor, iteration)}
        for member in self._homes[value].members if value in self._homes else ():
            if member.role == "view" and member.base in same:
                same.add((member.tensor, member.iteration))
        later = (work for work in self._workload.works if work.step > at)
        return tuple(Reader(work.node.name, work.step) for work in later if not same.isdisjoint(work.reads))

    def check(self) -> MemoryCheck:
        """Really run the graph inside one buffer laid out by this plan. The result has `.ok` and `.outputs`."""
        self._require_ok()
        order = None
        if self.placement:
            starts = {slot.step: slot.start for slot in self.placement.slots.values()}
            order = sorted(self._workload.works, key=lambda work: starts.get(work.step, 0.0))
        result = check(self._workload, self.blocks, order)
        warn_unless_ok("memory plan", result.ok, result.findings)
        return result

    @cached_property
    def _homes(self) -> Mapping[Value, Block]:
        return {(member.tensor, member.iteration): block for block in self.blocks for member in block.members}

    def _require_ok(self) -> None:
        if self._faults:
            raise WorkbenchError(f"The memory could not be planned. {self._faults[0].message}")

    def _step(self, step: int | None) -> int:
        self._require_ok()
        return self.peak_step if step is None else self.trace._checked(step)

    def _value(self, tensor: str, iteration: int | None) -> Value:
        self._require_ok()
        name = self._workload.plan.full_graph.tensor(tensor)
        return name, self.trace._iteration(name, iteration)

    def __repr__(self) -> str:
        sizes = "not planned"
        if self.ok:
            peak = next((w.node.title for w in self._workload.works if w.step == self.peak_step), "the inputs")
            sizes = (
                f"arena {byte_size(self.arena_bytes)} in {count(len(self.blocks), 'block')}; "
                f"lower bound {byte_size(self.lower_bound)}, at step {self.peak_step} ({peak})"
            )
        return "\n  ".join([f"<MemoryPlan of {quoted(self.graph.name)}: {sizes}>", *map(str, self.findings[:3])])


def plan_memory(
    graph: GraphOrPath,
    inputs: Any = None,
    backward: Any = False,
    *,
    wrt: Any = None,
    dims: Mapping[str, int] | None = None,
    limits: Limits = DEFAULT_LIMITS,
    placement: Placement | None = None,
    order: Any = "file",
) -> MemoryPlan:
    """Fit the inputs and every computed tensor into one buffer, reusing the bytes of those that are no longer needed.

    The arguments are those of `wb.run`: the graph runs once, to learn its order and sizes.
    placement: from `wb.place`, whose inputs and passes are then used. Since its backends work side by side, two blocks
        share bytes only if dependencies put one wholly before the other.

    The result has `.arena_bytes`, `.lower_bound` and `.blocks`. If the run does not finish, it has `.findings` instead.
    """
    graph = as_graph(graph, "plan_memory")
    if placement is None:
        job = Job.of(graph, inputs, backward, wrt, dims, limits)
        workload = Workload(job.ordered(order))
    elif not isinstance(placement, Placement) or placement._workload is None or placement.graph is not graph:
        raise WorkbenchError("placement takes the result of wb.place for this same graph, which is its .graph.")
    elif any(given is not None for given in (inputs, wrt, dims)) or backward is not False or limits != DEFAULT_LIMITS:
        raise WorkbenchError("A placement has its own inputs, backward, wrt, dims and limits. Give them to wb.place.")
    elif not (isinstance(order, str) and order == "file"):
        raise WorkbenchError("A placement has its own order, so plan_memory takes none with it.")
    else:
        workload = placement._workload
    faults = placement.findings if placement and not placement.ok else workload.faults or misfits(workload)
    warn_unless_ok("memory plan", not faults, faults)
    return MemoryPlan((), placement, workload, tuple(faults)) if faults else _planned(workload, placement)


def live_bytes_of(trace: Trace) -> tuple[int, ...]:
    """Those of a plan for the order of this run. If the run is not finished, they hold as far as it came."""
    workload = _plannable(trace)
    if not workload.finished and trace.plan.streams:
        raise WorkbenchError("How long the values of a loop are needed is known once the run has finished.")
    return MemoryPlan(tuple(blocks_of(workload, operator.lt)), None, workload).live_bytes


def plan_in_order(trace: Trace, order: Order) -> MemoryPlan:
    """What `plan_memory` gives for this run in another order."""
    if not (workload := _plannable(trace)).finished:
        raise WorkbenchError("Another order can be set beside this one once the run has finished.")
    return _planned(workload.in_order(order), None)


def _plannable(trace: Trace) -> Workload:
    if faults := misfits(workload := Workload(trace)):
        raise WorkbenchError(faults[0].message.partition(" Plan the rest")[0])
    return workload


def _planned(workload: Workload, placement: Placement | None) -> MemoryPlan:
    plan, order = MemoryPlan(_laid_out(workload, placement), placement, workload), workload.trace.recording.order
    if order.policy != "memory":
        return plan
    # The search can only guess which results are views, and knows nothing of the gaps between blocks.
    by_file = _planned(workload.in_order(Order(workers=order.workers)), None)
    return by_file if by_file.arena_bytes < plan.arena_bytes or by_file.lower_bound < plan.lower_bound else plan


@few_collections()
def _laid_out(workload: Workload, placement: Placement | None) -> tuple[Block, ...]:
    if placement is None:
        blocks = blocks_of(workload, operator.lt)
        offsets = offsets_in_sequence(blocks, workload.trace.step)
    else:
        precedence = Precedence(workload)
        blocks = blocks_of(workload, precedence.precedes)
        offsets = precedence.offsets(blocks)
    return tuple(replace(block, offset=offset) for block, offset in zip(blocks, offsets, strict=True))
