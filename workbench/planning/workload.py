"""What both planners start from: the firings of one plain run.

Only a run knows how often a loop goes round and how large a data-dependent result is. In its record every value is
written once and has a size, so the planners see a plain acyclic graph.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from workbench.findings import Finding, Phase
from workbench.graph.iterations import Value
from workbench.graph.nesting import bodies_of
from workbench.graph.node import Node
from workbench.graph.order import reachable
from workbench.ops.core import registry
from workbench.runtime.engine import Engine, Rerun
from workbench.runtime.executor import Executor, Outcome, recorded_outcome
from workbench.runtime.frames import Frame, Shared, Supply
from workbench.runtime.job import Job
from workbench.runtime.program import program_of
from workbench.runtime.run import run_job
from workbench.scheduler.orders import Order
from workbench.scheduler.state import Firing
from workbench.text import count, quoted
from workbench.trace.file.records import Unsaved
from workbench.trace.recording import Recording
from workbench.trace.store import Store
from workbench.trace.summary import passes
from workbench.trace.trace import Trace
from workbench.tuning import few_collections


@dataclass(frozen=True, slots=True, eq=False)
class Work:
    """One firing, under its step number in the trace. `reads` and `writes` list each value once."""

    step: int
    phase: Phase
    firing: Firing
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    failed: bool

    @property
    def node(self) -> Node:
        return self.firing.node


class Workload:
    """works: in firing order. writer: value → the work that made it. finished: no node failed or was left waiting."""

    @few_collections()
    def __init__(self, run: Job | Trace) -> None:
        self.job = run if isinstance(run, Job) else None
        self.trace = run_job(run) if isinstance(run, Job) else run
        self._recording = self.trace.recording
        self.plan = self._recording.plan
        self.load = self._recording.load
        self._rerun = Rerun(self._recording)
        self.finished = all(progress == "finished" for progress, _, _ in passes(self.trace).values())
        self.works = list(self._works())
        self.writer = {value: work for work in self.works for value in work.writes}

    def _works(self) -> Iterator[Work]:
        for number, firing in enumerate(self._recording.firings):
            failed = self._recording.seconds[number] is None
            # A Stack only counts until its last firing, which reads all that it has collected.
            if firing and (any(firing.writes) or not firing.node.is_own("Stack")):
                writes = () if failed else _each_once(firing.writes)
                phase = self.plan.phase_of(firing.node)
                yield Work(number, phase, firing, _each_once(firing.reads), writes, failed)

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        """What is fed on every run. A weight is not, even one that was overridden."""
        graph, fed = self.plan.graph, self._recording.sources
        return tuple((name, 0) for name in fed if name not in graph.weights and name not in graph.unreadable)

    @cached_property
    def results(self) -> dict[str, Value]:
        """What the caller takes away: the outputs and the gradients of wrt, by name."""
        graph, backward = self.plan.graph, self.plan.backward
        tensors = dict(zip(graph.outputs, graph.output_tensors, strict=True))
        if backward is not None:
            wrt = set(backward.wrt)
            tensors |= {name: name for (primal, _), name in backward.gradients.items() if primal in wrt}
        written = {label: len(self._recording.written_at(name)) for label, name in tensors.items()}
        return {label: (name, written[label] - 1) for label, name in tensors.items() if written[label]}

    @property
    def awaited(self) -> set[Value]:
        """In a run that is paused or has stalled, the values that a node which never fired is to read."""
        fired = {work.node for work in self.works}
        left = () if self.finished else (node for node in self.plan.full_graph.nodes if node not in fired)
        return {(name, 0) for node in left for name in node.reads}

    def in_order(self, order: Order) -> "Workload":
        """The same run in another order. That changes no value, so no kernel runs."""
        old, plan = self._recording, self.plan
        steps = {(firing.node, firing.iteration): step for step, firing in enumerate(old.firings) if firing}
        new = Recording(plan, old.sources, old.scope, old.salt, old.generated, old.files)
        new.order = order
        self._recorded(new, lambda firing, _: recorded_outcome(old, steps[firing[:2]]))
        return Workload(Trace(new, new.head))

    @property
    def faults(self) -> list[Finding]:
        """Why the run did not finish. A NaN changes no size and no order, so it is no obstacle to a plan."""
        if self.finished:
            return []
        findings = [finding for finding in self.trace.findings if finding.kind not in ("nonfinite", "gradient", "axes")]
        return [finding for finding in findings if finding.severity == "error"] or self.trace.findings

    def caveats(self) -> list[Finding]:
        """A warning if some sizes came from the values of the inputs, and not from their shapes alone."""
        values = [value for value in self.writer if not self.plan.info(value[0]).concrete]
        if not values or not self.finished:
            return []
        work, tensors = self.writer[values[0]], {name for name, _ in values}
        others = f", like that of {count(len(tensors) - 1, 'other tensor')}" if len(tensors) > 1 else ""
        message = (
            f"The size of {quoted(values[0][0])} from {work.node.title} was known only once it ran{others}. "
            "The plan holds for these inputs; plan with those that give the largest sizes."
        )
        return [Finding("shape", "warning", message, work.node.name, values[0][0], work.phase)]

    def operands(self, work: Work) -> list[Any]:
        """The recorded values that a firing read, by position."""
        return [value and self.load(value) for value in work.firing.reads]

    def execute(self, work: Work, operands: Sequence[Any]) -> Outcome:
        """Runs a firing again as a plain run does, on these operands."""
        if (body := work.node.body) is None or not isinstance(work.node.attributes.get("rule"), Unsaved):
            return self._rerun(work.firing, operands)
        # A saved trace has no gradient rules, but it has the small graph that each one wrote.
        sources = {**body.weights, **dict(zip(body.inputs, operands, strict=True))}
        run = self._recorded(Recording(program_of(body).executor(sources, self.plan.limits).plan, sources))
        return Outcome([run.load((name, 0)) if (name, 0) in run.values else None for name in body.output_tensors])

    def _recorded(self, recording: Recording, supply: Supply | None = None) -> Recording:
        plan = recording.plan
        shared = Shared(Store(plan.limits, plan.graph), lambda trace, phase: ())
        executor = Executor(plan, program_of(plan.graph).fallback, recording.sources)
        return Engine(Frame(shared, executor, recording, supply)).finished()


def _each_once(values: Sequence[Value | None]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(filter(None, values)))


def is_constant(node: Node) -> bool:
    """A Constant node is a weight in all but name, so it is neither placed nor in the arena."""
    return (node.domain, node.op) == ("", "Constant") and not has_user_kernel(node)


def has_user_kernel(node: Node) -> bool:
    """Whether `wb.register` gave it a kernel."""
    return node.origin is None and registry.find(node).kernels != registry.find_built_in(node).kernels


def with_parts(node: Node) -> list[Node]:
    """The node, and those of its body, branches or function, at any depth."""

    def parts(outer: Node) -> list[Node]:
        return [part for body in ([outer.body] if outer.body else bodies_of(outer)) for part in body.nodes]

    return reachable([node], parts)
