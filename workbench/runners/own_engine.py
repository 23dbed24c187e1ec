"""Workbench's engine as a runner, and a trace as a Run in which the nodes inside bodies are steps like any other."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph.checks import unloaded_weight
from workbench.graph.graph import Declaration, Graph
from workbench.graph.iterations import Address, Value
from workbench.graph.nesting import all_nodes, bodies_of
from workbench.graph.node import EMPTY, Node
from workbench.graph.wiring import Rows, Wiring, is_batched_scan, wirings
from workbench.limits import Limits
from workbench.ops.core import registry
from workbench.ops.core.ort import Refused
from workbench.runners.runner import Run, Runner, Step, at_top, paired_outputs
from workbench.runtime.engine import Rerun
from workbench.runtime.inputs.given import fed_inputs
from workbench.runtime.job import Job
from workbench.runtime.run import run_for_outputs, run_job
from workbench.scheduler.state import Firing
from workbench.text import names, quoted
from workbench.trace.recording import Recording
from workbench.trace.trace import Trace


class GraphRunner(Runner):
    """`subject` is the graph whose names the inputs have."""

    def __init__(self, graph: Graph, subject: Graph, limits: Limits) -> None:
        self.title, self.graph, self._subject, self._limits = quoted(graph.name), graph, subject, limits
        self.by_position = [ours for ours, theirs in paired_inputs(subject, graph).items() if ours != theirs]

    def outputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        fed = renamed_inputs(self.graph, self._subject, inputs)
        outputs, findings = run_for_outputs(Job.of(self.graph, fed, False, None, None, self._limits))
        if len(outputs) < len(self.graph.outputs):
            raise Refused(f"has a fault: {findings[0].message.rstrip('.')}")
        return outputs

    def record(self, inputs: Mapping[str, Any], subject: Trace) -> Run:
        fed = renamed_inputs(self.graph, self._subject, inputs)
        return run_beside(run_like(self.graph, subject, fed, self._limits), subject)


class TraceRunner(Runner):
    repeatable = False

    def __init__(self, trace: Trace) -> None:
        self.title, self.trace = quoted(trace.graph.name), trace

    def outputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.trace.outputs

    def record(self, inputs: Mapping[str, Any], subject: Trace) -> Run:
        return run_beside(self.trace, subject)


def paired_inputs(graph: Graph, other: Graph) -> dict[str, str]:
    """The graph's input → the other's. If as many are left on each side, they have been renamed."""
    pairs = {name: name for name in graph.inputs if name in other.inputs}
    sides = (graph, other), (other, graph)
    left = [[name for name in one.inputs if name not in pairs and name not in two.writer] for one, two in sides]
    return pairs | (dict(zip(*left, strict=True)) if len(left[0]) == len(left[1]) else {})


def renamed_inputs(graph: Graph, other: Graph, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the other's inputs and fed weights that the graph has, under its own names."""
    own = {theirs: name for name, theirs in paired_inputs(graph, other).items()}
    return {own.get(name, name): value for name, value in inputs.items() if own.get(name, name) in graph.sources}


def run_like(graph: Graph, model: Trace, inputs: Any, limits: Limits) -> Trace:
    """Runs a graph with the backward pass that another had. A graph that is a part of that takes its values."""
    other, pairs, fed = model.graph, paired_inputs(graph, model.graph), fed_inputs(graph, inputs)
    for name in (name for name in graph.inputs if name not in fed and name not in pairs):
        if name not in other.writer:
            raise WorkbenchError(
                f"The two graphs have different inputs: {names(graph.inputs)} against "
                f"{names(other.inputs) or 'none'}. Run each with wb.run, and compare the traces."
            )
        fed[name] = model.value(name)
    seeds, wrt = {}, []
    if backward := model.plan.backward:
        labels = dict(zip(other.output_tensors, other.outputs, strict=True))
        if len(labels) == len(graph.outputs) and set(graph.outputs) != set(other.outputs):
            labels = dict(zip(labels, graph.outputs, strict=True))
        seeds = {labels.get(name, name): seed for name, seed in backward.seed_values().items()}
        wrt = [*renamed_inputs(graph, other, dict.fromkeys(backward.wrt))]
        wrt += [name for name in backward.wrt if name in graph.writer]
        if any(name in other.weights and name not in graph.weights for name in backward.wrt):
            wrt += [name for name in graph.parameters if name not in wrt]
    return run_job(Job.of(graph, fed, seeds or False, wrt or None, None, limits))


def why_unfinished(trace: Trace) -> str:
    """The end of a sentence on why a run did not reach its end, or nothing. NaN is a value like any other here."""
    errors = [finding for finding in trace.findings if finding.severity == "error"]
    if faults := [finding for finding in errors if finding.kind not in ("nonfinite", "gradient")]:
        return f"has a fault: {faults[0].message}"
    return f"is paused at step {trace.step}. Resume its debugger first." if trace.paused else ""


def run_beside(trace: Trace, subject: Trace) -> Run:
    """A trace as the reference: its inputs and outputs go by the subject's names."""
    run, graph, ours = run_of(trace), trace.graph, subject.graph
    run.inputs = {name: at_top(own) for name, own in paired_inputs(ours, graph).items()}
    run.inputs |= {name: at_top(name) for name in ours.inputs if name not in run.inputs and name in graph.writer}

    def ends(one: Trace, other: Graph) -> dict[str, Any]:
        """A graph that was cut short ends in a tensor that the other has in its middle. Numbers tell nothing."""
        middle = {name for name in one.graph.outputs if name in other.writer and name not in other.outputs}
        is_numbered = len(one.graph.nodes) > len(other.nodes) / 2 and not other.weights.keys() & one.graph.weights
        cut = {name for name in middle if not (is_numbered and name[-1:].isdigit())}
        return {name: one.outputs.get(name) for name in one.graph.outputs if name not in cut}

    labels = paired_outputs(ends(subject, graph), ends(trace, ours), ordered=True)
    run.outputs = {labels.get(label, label): address for label, address in run.outputs.items()}
    for label, name in zip(ours.outputs, ours.output_tensors, strict=True):
        if label not in run.outputs and name in graph.writer:
            run.outputs[label] = at_top(name, max(trace.iterations(name) - 1, 0))
    if reason := why_unfinished(trace):
        for weight in (name for name in graph.unreadable if name in graph.readers and not trace.iterations(name)):
            raise WorkbenchError(unloaded_weight(graph, weight, None))
        run.doubts.append(f"The reference {reason}")
    if trace.plan.backward and not subject.plan.backward:
        run.notes.append("The reference has gradients, and the subject has none to compare. Run it backward.")
    return run


def run_of(trace: Trace) -> Run:
    graph, backward = trace.graph, trace.plan.backward
    run = Run(title=quoted(graph.name), trace=trace)
    _Flattening(run).add(trace.recording, trace.step, None, {})
    run.inputs = {name: at_top(name) for name in trace.inputs}
    for label, name in zip(graph.outputs, graph.output_tensors, strict=True):
        run.outputs[label] = at_top(name, max(trace.iterations(name) - 1, 0))
    if backward:
        run.gradients = {at_top(*value): at_top(name) for value, name in backward.gradients.items()}
    run.may_have_drawn = any(step.draws for step in run.steps)
    return run


def standalone(trace: Trace, nodes: Iterable[Node], values: Mapping[str, Any] = EMPTY) -> Graph:
    """Some nodes of a run as a graph for another runtime, with the run's weights and types, or those of `values`."""

    def value(name: str) -> Any:
        return values[name] if name in values else trace.value(name) if trace.iterations(name) else None

    part = trace.graph.subgraph(node.name for node in nodes)
    inputs = tuple(name for name in part.readers if name not in part.writer and name not in part.weights)
    declared = {name: old for name, old in part.declared.items() if old.container is not None}
    for name in (*inputs, *part.writer):
        if name not in declared and isinstance(array := value(name), np.ndarray):
            declared[name] = Declaration(array.shape if name in inputs else (None,) * array.ndim, array.dtype)
    weights = {name: value(name) for name in part.weights}
    return replace(part, inputs=inputs, weights=weights, declared=declared, listed_weights=frozenset(), captured=())


def scope_inside(scope: Address | None, node: Node, run: Recording, iteration: int) -> Address:
    """An else branch counts as iteration -1, so that its tensors are not taken for their namesakes in the other."""
    return Address(scope, node.name, -1 if run.plan.graph is node.attributes.get("else_branch") else iteration)


class _Flattening:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._reruns: dict[object, Rerun] = {}

    def add(
        self, recording: Recording, last: int, scope: Address | None, bound: Mapping[str, Address]
    ) -> Callable[[Value], Address]:
        """`bound` are the inputs of a body that stand for tensors outside. Gives the addresses of its values."""
        run, graph = self._run, recording.plan.graph

        @cache
        def address(value: Value) -> Address:
            return bound.get(value[0]) or Address(scope, *value)

        for name in (name for name in recording.sources if name not in bound):
            run.tensors[address((name, 0))] = recording.kept((name, 0))
            if name in graph.weights:
                run.weights.add(address((name, 0)))
        for number, firing in enumerate(recording.firings[: last + 1]):
            if firing is None or recording.seconds[number] is None or not any(firing.writes):
                continue
            node, operator = firing.node, registry.find(firing.node)
            reads = [value and address(value) for value in firing.reads]
            writes = [value and address(value) for value in firing.writes]
            rerun: Any = partial(_rerun, self._reruns, recording, firing)
            bodies = recording.inside.get(number) if node.name in graph.by_name else None
            if bodies and not is_batched_scan(node):
                reads, rerun = self._enter(node, bodies, scope, reads, rerun)
                moves, draws = False, False
            else:
                moves, draws = bool(operator.moves or node.op == "Identity"), _draws(recording, firing)
            if None in reads or None in writes:
                rerun = partial(_with_gaps, rerun, reads, writes)
            read, written = tuple(filter(None, reads)), tuple(filter(None, writes))
            run.steps.append(Step(node.op, read, written, moves, draws, node, scope, rerun))
            for value in filter(None, firing.writes):
                run.tensors[address(value)] = recording.kept(value)
        return address

    def _enter(
        self, node: Node, bodies: Sequence[Recording], scope: Address | None, reads: Any, whole: Any
    ) -> tuple[Any, Any]:
        """Adds the runs of a body. Gives what the node then reads, and how it makes its results of that."""
        wiring = next(each for each in wirings(node) if each.body is bodies[0].plan.graph or node.op != "If")
        results, rows = [reads[position] for position in wiring.states.values()], list[Address]()
        for iteration, body in enumerate(bodies):
            inner = scope_inside(scope, node, body, iteration)
            bound = {name: reads[position] for name, position in wiring.fixed.items()}
            bound |= zip(wiring.states, results, strict=False)
            for each in wiring.sliced:
                row, cut = Address(inner, each.tensor, 0), partial(_row, each, iteration)
                self._run.steps.append(Step(node.op, (reads[each.position],), (row,), True, False, node, scope, cut))
            address = self.add(body, body.head, inner, bound)
            results = [address((name, len(body.written_at(name)) - 1)) for name in wiring.results]
            rows += [address((each.tensor, 0)) for each in wiring.stacked]
        controls = [read and self._run.value(read) for read in reads[: {"If": 1, "Loop": 2}.get(node.op, 0)]]
        return (*reads, *results, *rows), partial(_results, node, wiring, controls, whole)


def _rerun(reruns: dict[object, Rerun], recording: Recording, firing: Firing, operands: Sequence[Any]) -> Any:
    """The iterations of a loop share one Rerun, except for the nodes that draw other numbers in each."""
    key = recording.plan, recording.salt if registry.find(firing.node).random else ""
    if key not in reruns:
        reruns[key] = Rerun(recording)
    return reruns[key](firing, operands).results


def _with_gaps(rerun: Any, reads: Sequence[Any], writes: Sequence[Any], operands: Sequence[Any]) -> Any:
    """A step lists only the operands and results that are there, and a node also those that are left out."""
    given = iter(operands)
    results = rerun([read and next(given) for read in reads])
    return results and [result for result, written in zip(results, writes, strict=True) if written]


def _row(rows: Rows, iteration: int, operands: Sequence[Any]) -> list[Any]:
    return [np.moveaxis(operands[0], rows.axis, 0)[-1 - iteration if rows.backwards else iteration, ...]]


def _results(node: Node, wiring: Wiring, controls: Sequence[Any], whole: Any, operands: Sequence[Any]) -> Any:
    """From those of the body, unless another condition or trip count means that it would not run in the same way."""
    outer, inner = operands[: len(node.reads)], operands[len(node.reads) :]
    if not all(map(np.array_equal, controls, outer)):
        return whole(outer)
    results, rows = list(inner[: len(wiring.results)]), inner[len(wiring.results) :]
    for at, each in enumerate(wiring.stacked):
        results.append(np.stack(rows[at :: len(wiring.stacked)][:: -1 if each.backwards else 1], each.axis))
    return results[: len(node.outputs)]


def _draws(recording: Recording, firing: Firing) -> bool:
    """Whether it did in this run: a Dropout may be switched off. A gradient draws as its node does."""
    node = recording.plan.graph.by_name.get(firing.node.origin or "", firing.node)
    operator = registry.find(node)
    if not operator.may_draw(node):
        return any(registry.find(each).may_draw(each) for body in bodies_of(node) for each in all_nodes(body.nodes))
    if operator.switch is None:
        return True
    switch = node.inputs[operator.switch]
    return bool(recording.load((switch, len(recording.written_at(switch)) - 1)).any())
