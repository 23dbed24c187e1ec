"""Running the graph inside an If, a Loop, a Scan or a local function. Each run of it is a run like any other."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np

from workbench.autodiff.bodies import gradients_through
from workbench.autodiff.operators import SEED, ZERO_FILL, Deferred
from workbench.autodiff.request import Request
from workbench.dims.body_shapes import check_loop_bounds, check_single, loop_scalar, scan_length
from workbench.dims.shapes import Shapes, check_size
from workbench.events import Candidate
from workbench.findings import Finding, Kind, Phase, Severity
from workbench.graph.dtypes import FLOAT32, Array, read_only
from workbench.graph.graph import Declaration, Graph
from workbench.graph.node import EMPTY, Node
from workbench.graph.wiring import Rows, Wiring, is_batched_scan, place_inside, seen_from_outside, wirings
from workbench.limits import Limits
from workbench.ops.core.call import Call, Info, Mismatch
from workbench.runtime.engine import Engine
from workbench.runtime.executor import Outcome, Shared
from workbench.runtime.job import Job
from workbench.runtime.replay import recorded_outcome
from workbench.runtime.seeds import may_draw, reseeded
from workbench.text import quoted, shape_text
from workbench.trace.recording import Recording
from workbench.trace.store import loaded

_CHOICE = (Candidate("graph", True, "the graph inside it runs node by node"),)


class _Stop(Exception):
    """A finding says why."""


class Bodies:
    """One firing of a node with a graph inside, or of its gradient."""

    def __init__(self, node: Node, shared: Shared, limits: Limits) -> None:
        self._node = node
        self._limits = limits
        # The limit is on all iterations of a Loop, so that loops within loops cannot multiply it.
        self._iterations: Counter[Hashable] = Counter() if shared.iterations is None else shared.iterations
        self._shared = shared._replace(iterations=self._iterations)
        self._runs: list[Recording] = []
        self._findings: dict[object, Finding] = {}  # A fault that comes up on every iteration is reported once.

    @cached_property
    def _draws(self) -> bool:
        return may_draw(self._node)

    def forward(self, values: Sequence[Any]) -> Outcome:
        started = perf_counter()
        results = self._attempt(values)
        return self._outcome(results and results[: len(self._node.outputs)], started)

    def backward(self, rule: Deferred, values: Sequence[Any], runs: Sequence[Recording]) -> Outcome:
        """`values` are those that a Deferred reads. Without the `runs` of the forward pass, it makes them again."""
        started, written = perf_counter(), len(self._node.outputs)
        dys, inputs = values[:written], values[written : written + len(self._node.reads)]
        self._runs = list(runs)
        if not runs and self._attempt(inputs) is None:
            return self._outcome(None, started)
        self._findings.clear()
        try:
            with np.errstate(all="ignore"):
                results = gradients_through(
                    self._node, self._wiring(inputs), len(self._runs), inputs, dys, rule.wanted, self._differentiate
                )
        except _Stop:
            results = None
        return self._outcome(results, started)

    def _outcome(self, results: Sequence[Any] | None, started: float) -> Outcome:
        remarks = list(self._findings.values())
        cause = next(finding for finding in remarks if finding.severity == "error") if results is None else None
        others = [finding for finding in remarks if finding is not cause]
        return Outcome(results, perf_counter() - started, _CHOICE, cause, self._runs, others)

    def _attempt(self, values: Sequence[Any]) -> list[Any] | None:
        try:
            wiring = self._wiring(values)
            if self._node.calls_function or self._node.op == "If":
                return [*map(loaded, self._run(wiring, _fixed(wiring, values), wiring.results))]
            if is_batched_scan(self._node):
                return self._batch(wiring, values)
            return self._repeat(wiring, values)
        except Mismatch as mismatch:
            self._report("shape", "error", f"{self._node.title}: {mismatch}. {mismatch.remedy}".rstrip())
        except _Stop:
            pass
        return None

    def _wiring(self, values: Sequence[Any]) -> Wiring:
        options = wirings(self._node)
        if len(options) == 1:
            return options[0]
        check_single(self._call(values), 0, "condition", "b")
        return options[0 if values[0].item() else 1]

    def _call(self, values: Sequence[Any]) -> Call:
        return Call(
            self._node, [Info.of(v) if name else None for name, v in zip(self._node.reads, values, strict=True)]
        )

    def _repeat(self, wiring: Wiring, values: Sequence[Any]) -> list[Any]:
        trips, condition = self._bounds(wiring, values)
        obeys, going = condition is not None, condition is not False
        fed, states = _fixed(wiring, values), [values[position] for position in wiring.states.values()]
        asked = [*wiring.results, *(rows.tensor for rows in wiring.stacked), *filter(None, wiring.condition[1:])]
        collected: list[Sequence[Any]] = []
        for iteration in itertools.count() if trips is None else range(trips):
            if obeys and not going:
                break
            if not going:
                self._report_ignored_condition(iteration - 1)
            self._count_iteration(None if obeys else trips, iteration)
            fed |= zip(wiring.states, states, strict=True)
            for rows in wiring.sliced:
                whole = np.moveaxis(values[rows.position], rows.axis, 0)
                fed[rows.tensor] = whole[-1 - iteration if rows.backwards else iteration, ...]
            if wiring.counter:
                for name, value in ((wiring.counter, np.int64(iteration)), (wiring.condition[0], going)):
                    fed[name] = read_only(np.full(loop_scalar(wiring.body, name), value))
            results = self._run(wiring, dict(fed), asked)
            states = [*map(loaded, results[: len(states)])]
            collected.append(results[len(states) :])
            if wiring.counter:
                check_single(Call(self._node, [Info.of(going := loaded(results[-1]))]), 0, "body's condition", "b")
                going = bool(going)
        if not collected:
            return [*states, *self._no_rows(wiring, values)]
        columns = zip(wiring.stacked, zip(*collected, strict=True), strict=False)
        return [*states, *(self._stacked(rows, column) for rows, column in columns)]

    def _bounds(self, wiring: Wiring, values: Sequence[Any]) -> tuple[int | None, bool | None]:
        """The most iterations, and the condition at the start. Either may be left out."""
        call = self._call(values)
        if not wiring.counter:
            return int(scan_length(call, wiring) or 0), None
        trips, condition = (*values[: len(self._node.inputs)], None, None)[:2]
        check_loop_bounds(call)
        # Without either, ONNX's loop never ends. onnxruntime lets the body end it, which is all that can be meant.
        if trips is None:
            return None, condition is None or bool(condition)
        return max(0, int(trips.item())), None if condition is None else bool(condition)

    def _count_iteration(self, certain: int | None, iteration: int) -> None:
        loop, limit = (self._node.name, self._node.outputs), self._limits.firings  # A reseeded copy is the same loop.
        self._iterations[loop] = spent = self._iterations[loop] + 1
        if max(spent, certain or 0) > limit:
            what = f"would run {certain:,} times" if certain and certain > limit else f"has run {int(limit):,} times"
            what += " in all" if spent > iteration + 1 else ""
            self._report(
                "stall",
                "error",
                f"{self._node.title} {what} and does not end within the limit of {limit:,} firings for one node. "
                "Check its trip count and its condition, or pass limits=wb.Limits(firings=...).",
            )
            raise _Stop

    def _report_ignored_condition(self, iteration: int) -> None:
        self._report(
            "graph",
            "warning",
            f"{self._node.title} has no condition input, so by ONNX's rules it goes on though its body said to stop "
            f"in iteration {iteration}. onnxruntime stops there. Give it a true condition if it should stop.",
        )

    def _stacked(self, rows: Rows, column: Sequence[Any]) -> Array:
        shapes = [getattr(row, "shape", None) for row in column]
        for iteration, shape in enumerate(shapes):
            if shape is None or shape != shapes[0]:
                raise Mismatch(
                    f"it stacks {quoted(rows.tensor)}, which is {shape_text(shapes[0])} in iteration 0 and "
                    f"{shape_text(shape)} in iteration {iteration}",
                    remedy="Only tensors of one shape can be stacked.",
                )
        first = loaded(column[0])
        axis = Call(self._node, ()).axes([rows.axis], first.ndim + 1)[0]
        shape = (*first.shape[:axis], len(column), *first.shape[axis:])
        check_size(Call(self._node, (), [Info(shape, first.dtype)]), self._limits)
        result = np.empty(shape, first.dtype)
        by_iteration = np.moveaxis(result, axis, 0)[:: -1 if rows.backwards else 1]
        for iteration, row in enumerate(column):
            by_iteration[iteration, ...] = loaded(row)
        return result

    def _no_rows(self, wiring: Wiring, values: Sequence[Any]) -> Iterable[Array]:
        """With no iteration to go by, the shape of a row is the inferred one, or else the declared one."""
        given = {name: Info.of(value) for name, value in zip(self._node.reads, values, strict=True) if name}
        alone = replace(self._node, outputs=("",) * (len(wiring.results) + len(wiring.stacked)))
        inferred = Shapes(Graph(nodes=(alone,)), given, self._limits).calls[alone].outputs
        for rows in wiring.stacked:
            info, declared = inferred[rows.position], wiring.body.declared.get(rows.tensor, Declaration())
            shape = list(info.shape or (0, *(declared.shape or ())))
            if info.shape:
                shape[rows.axis] = 0
            dtype = next((dtype for dtype in (info.dtype, declared.dtype) if dtype is not None), FLOAT32)
            yield np.zeros([size if isinstance(size, int) else 0 for size in shape], dtype)

    def _batch(self, wiring: Wiring, values: Sequence[Any]) -> list[Any]:
        """A scan for each item of the batch, with the shorter results padded by zeros."""
        batched = [*wiring.states.values(), *(rows.position for rows in wiring.sliced)]
        longest = values[batched[-1]].shape[1]
        items = []
        for index in range(len(values[batched[-1]])):
            item = [value[index, ...] if position in batched else value for position, value in enumerate(values)]
            for rows in wiring.sliced if values[0] is not None else ():
                item[rows.position] = item[rows.position][: values[0][index]]
            items.append(results := self._repeat(wiring, item))
            for rows in wiring.stacked:
                short = results[rows.position]
                results[rows.position] = np.pad(short, [(0, longest - len(short))] + [(0, 0)] * (short.ndim - 1))
        return [np.stack(column) for column in zip(*items, strict=True)]

    def _run(self, wiring: Wiring, fed: Mapping[str, Any], asked: Sequence[str]) -> list[Any]:
        """One run of the body. Gives the tensors that were asked for, as they are kept."""
        body = reseeded(wiring.body, f"iteration {len(self._runs)}") if self._runs and self._draws else wiring.body
        job = Job(body, fed, (), self._limits, None, EMPTY)
        run = Engine(job, None, self._shared, straight=True).finished()
        self._runs.append(run)
        self._pass_on(run, len(self._runs) - 1, "forward")
        written = [len(run.written_at(name)) for name in asked]
        if not all(written):
            raise _Stop
        return [run.kept((name, times - 1)) for name, times in zip(asked, written, strict=True)]

    def _differentiate(self, iteration: int, seeds: Mapping[str, Array], wrt: tuple[str, ...]) -> dict[str, Array]:
        """Adds a backward pass to one run, without computing its forward values again."""
        earlier = self._runs[iteration]
        body = earlier.plan.graph
        fed = {name: earlier.sources[name] for name in body.inputs}
        # With ones for seeds, all iterations share one plan. The true seeds stand in as results of the Seed nodes.
        job = Job(body, fed, (), self._limits, Request(dict.fromkeys(seeds), wrt), EMPTY)
        kept = {
            (step.firing.node.name, step.firing.iteration): outcome
            for number, step in enumerate(earlier.steps)
            if step.firing and step.firing.node.name in body.by_name and (outcome := recorded_outcome(earlier, number))
        }
        engine = Engine(job, kept, self._shared, straight=True)
        backward = engine.plan.backward
        assert backward is not None
        kept |= {(node.name, 0): Outcome([seeds[node.inputs[0]]]) for node in backward.nodes if node.is_own(SEED)}
        engine.kept = kept
        run = self._runs[iteration] = engine.finished()
        self._pass_on(run, iteration, "backward")
        gradients = {name: backward.gradients.get((name, 0), "") for name in wrt}
        if not all(map(run.written_at, gradients.values())):
            raise _Stop
        writer = run.plan.full_graph.writer
        return {name: run.load((g, 0)) for name, g in gradients.items() if not writer[g].is_own(ZERO_FILL)}

    def _pass_on(self, run: Recording, iteration: int, phase: Phase) -> None:
        """Whether a NaN or Inf that leaves the body matters is for the run around it to say."""
        for finding in run.findings(run.head):
            leaves = finding.kind == "nonfinite" and finding.severity == "error"
            if not leaves and (finding.phase == "backward") == (phase == "backward"):
                place = place_inside(self._node, run.plan.graph, iteration)
                key = finding.kind, finding.severity, finding.node, finding.tensor
                self._findings.setdefault(key, seen_from_outside(finding, self._node, place))

    def _report(self, kind: Kind, severity: Severity, message: str) -> None:
        node = self._node
        self._findings.setdefault((kind, severity), Finding(kind, severity, message + node.made_at, node.name))


def _fixed(wiring: Wiring, values: Sequence[Any]) -> dict[str, Any]:
    return {name: values[position] for name, position in wiring.fixed.items()}
