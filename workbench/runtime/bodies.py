"""Running the graph inside an If, a Loop, a Scan, a function or an inner loop. Each run of it is like any other."""

import itertools
from collections import Counter
from collections.abc import Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from workbench.autodiff.operators import SEED, ZERO_FILL, Deferred
from workbench.autodiff.request import Request
from workbench.autodiff.through_bodies import gradients_through
from workbench.dims.body_shapes import check_loop_bounds, check_single, loop_scalar, scan_length
from workbench.dims.shapes import Shapes, check_size
from workbench.events import Candidate
from workbench.findings import Finding, Kind, Phase, Severity
from workbench.graph.dtypes import FLOAT32, Array, read_only
from workbench.graph.graph import Declaration, Graph
from workbench.graph.iterations import INNER_LOOP, Address
from workbench.graph.nesting import bodies_of
from workbench.graph.node import EMPTY
from workbench.graph.values import as_operand, count_nonfinite, loaded
from workbench.graph.wiring import Rows, Wiring, is_batched_scan, seen_from_outside, wirings
from workbench.ops.core.backward import NoGradient
from workbench.ops.core.call import Call, Info, Mismatch
from workbench.ops.randomness import may_draw
from workbench.runtime.executor import Executor, Outcome, forward_iteration, node_with_bodies, recorded_outcome
from workbench.runtime.frames import Frame, Supply
from workbench.runtime.program import Program, program_of
from workbench.scheduler.state import Firing
from workbench.text import quoted, shape_text
from workbench.trace.recording import Recording
from workbench.trace.store import LazyMapping, as_kept

_T = TypeVar("_T")
_Running: TypeAlias = Generator[Frame, None, _T]
"""Work that needs the engine to run some frames, and then has a result."""

_BOOL = np.dtype(bool)
_CHOICE = (Candidate("graph", True, "the graph inside it runs node by node"),)


class _Stop(Exception):
    """Its argument, or else the first error among the findings, says why."""


class Bodies:
    """One firing of a node with a graph inside, or of its gradient.

    `frames` yields a frame for each run of the body, and goes on once the engine has run that to its end. When it has
    no more, `outcome` is set. `values` are those that the firing reads. `runs` stand in for the recorded ones.
    """

    outcome: Outcome

    def __init__(
        self, frame: Frame, firing: Firing, values: Sequence[Any], runs: Sequence[Recording] | None, edited: bool = True
    ) -> None:
        self.firing, values = firing, [*map(as_operand, values)]
        self._node = node = node_with_bodies(firing.node) or firing.node
        self.frame = frame
        self._shared = frame.shared if edited else frame.shared._replace(edits=EMPTY)
        if node is not firing.node and not frame.shared.observer:  # A gradient needs the values inside.
            self._shared = self._shared._replace(observer=lambda trace, phase: ())
        self._limits = frame.plan.limits
        # The limit is on all iterations of a Loop, so that loops within loops cannot multiply it.
        self._iterations: Counter[Hashable] = Counter() if frame.iterations is None else frame.iterations
        if node.is_own(INNER_LOOP):  # The loop around it runs in this frame.
            frame.iterations = self._iterations
        self.runs: list[Recording] = []
        self._first = frame.recording.runs_so_far(node) if firing.iteration else 0
        self._count = 0
        self._seconds = 0.0
        self._findings: dict[object, Finding] = {}  # A fault that comes up on every iteration is reported once.
        self._salt = f"{frame.recording.salt} {node.name} {forward_iteration(firing)}" if may_draw(node) else ""
        stored = (array for body in bodies_of(node) for array in body.weights.values())
        unchecked = [*stored, *(() if frame.finite else values)]
        self._finite = not self._shared.edits and not any(map(count_nonfinite, unchecked))
        self.frames = self._fire(values, runs)

    def _fire(self, values: Sequence[Any], runs: Sequence[Recording] | None) -> _Running[None]:
        firing, executor, results = self.firing, self.frame.executor, None
        try:
            if firing.node is self._node:
                results = (yield from self._forward(values))[: len(self._node.outputs)]
            else:
                results = yield from self._backward(firing.node.attributes["rule"], values, runs)
            if wrong := executor.disagreement(firing, results, self.frame.edits):
                raise _Stop(executor.finding("shape", firing.node, f"gave {wrong}."))
            cause = None
        except _Stop as stop:
            errors = (finding for finding in self._findings.values() if finding.severity == "error")
            results, cause = None, stop.args[0] if stop.args else next(errors)
        except (NoGradient, ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
            results, cause = None, executor.explained(firing.node, values, error)
        # A node of a Builder's loop fires again, and would say the same each time.
        told = {_gist(event.finding) for event in self.frame.recording.found} if firing.iteration else ()
        remarks = [found for found in self._findings.values() if found is not cause and _gist(found) not in told]
        self.outcome = Outcome(results, self._seconds, _CHOICE, cause, self.runs, remarks)

    def _forward(self, values: Sequence[Any]) -> _Running[list[Any]]:
        try:
            wiring = self._wiring(values)
            if self._node.calls_function or self._node.op == "If":
                results = yield from self._run(program_of(wiring.body), _fixed(wiring, values), wiring.results)
                return [*map(as_operand, results)]
            return (yield from (self._batch if is_batched_scan(self._node) else self._repeat)(wiring, values))
        except Mismatch as mismatch:
            self._report("shape", "error", f"{self._node.title}: {mismatch}. {mismatch.remedy}".rstrip())
            raise _Stop from mismatch

    def _backward(self, rule: Deferred, values: Sequence[Any], runs: Sequence[Recording] | None) -> _Running[list[Any]]:
        """`values` are those that a Deferred reads. If the runs of the forward pass are gone, it makes them again."""
        dys, inputs, _ = rule.split(values)
        recording = self.frame.recording
        if runs is None and (step := recording.step_differentiated_by(self.firing)) is not None:
            runs = recording.inside[step]
        self.runs = list(runs or ())
        if not runs:
            yield from self._forward(inputs)
            self._findings.clear()
        wiring, iterations = self._wiring(inputs), len(self.runs)
        return (
            yield from gradients_through(self._node, wiring, iterations, inputs, dys, rule.wanted, self._differentiate)
        )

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

    def _repeat(self, wiring: Wiring, values: Sequence[Any]) -> _Running[list[Any]]:
        program = program_of(wiring.body)
        trips, condition = self._bounds(wiring, values)
        obeys, going = condition is not None, condition is not False
        fed, states = _fixed(wiring, values), [values[position] for position in wiring.states.values()]
        asked = [*wiring.outputs, *filter(None, wiring.condition[1:])]
        counter_rank, flag_rank = (
            len(loop_scalar(wiring.body, name)) for name in (wiring.counter, wiring.condition[0])
        )
        flags = [read_only(np.array(flag, ndmin=flag_rank)) for flag in (False, True)]
        collected: list[Sequence[Any]] = []
        for iteration in itertools.count() if trips is None else range(trips):
            if obeys and not going:
                break
            if not going:
                self._report_ignored_condition(iteration - 1)
            self._count_iterations(1, None if obeys else trips, iteration + 1)
            fed |= zip(wiring.states, states, strict=True)
            for rows in wiring.sliced:
                whole = np.moveaxis(values[rows.position], rows.axis, 0)
                fed[rows.tensor] = whole[-1 - iteration if rows.backwards else iteration, ...]
            if wiring.counter:
                fed[wiring.counter] = read_only(np.array(iteration, np.int64, ndmin=counter_rank))
                fed[wiring.condition[0]] = flags[going]
            results = yield from self._run(program, fed, asked)
            states = [*map(as_operand, results[: len(states)])]
            collected.append(results[len(states) :])
            if wiring.counter:
                going = self._goes_on(loaded(results[-1]))
        if not collected:
            return [*states, *self._no_rows(wiring, values)]
        columns = zip(wiring.stacked, zip(*collected, strict=True), strict=False)
        return [*states, *(self._stacked(rows, column) for rows, column in columns)]

    def _goes_on(self, condition: Any) -> bool:
        if getattr(condition, "size", 1) != 1 or getattr(condition, "dtype", _BOOL) != _BOOL:
            check_single(Call(self._node, [Info.of(condition)]), 0, "body's condition", "b")
        return bool(condition)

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

    def _count_iterations(self, more: int, certain: int | None, in_this_firing: int) -> None:
        loop, limit = self._node, self._limits.firings
        self._iterations[loop] = spent = self._iterations[loop] + more
        if max(spent, certain or 0) > limit:
            what = f"would run {certain:,} times" if certain and certain > limit else f"has run {spent - more:,} times"
            what += " in all" if spent > in_this_firing else ""
            remedy = "Shorten the loops" if loop.calls_function else "Check its trip count and its condition"
            self._report(
                "stall",
                "error",
                f"{loop.title} {what} and does not end within the limit of {limit:,} firings for one node. "
                f"{remedy}, or pass limits=wb.Limits(firings=...).",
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
        alone = replace(self._node, outputs=("",) * len(wiring.outputs))
        inferred = Shapes(Graph(nodes=(alone,)), given, self._limits).calls[alone].outputs
        for rows in wiring.stacked:
            info, declared = inferred[rows.position], wiring.body.declared.get(rows.tensor, Declaration())
            shape = list(info.shape or (0, *(declared.shape or ())))
            if info.shape:
                shape[rows.axis] = 0
            dtype = next((dtype for dtype in (info.dtype, declared.dtype) if dtype is not None), FLOAT32)
            yield np.zeros([size if isinstance(size, int) else 0 for size in shape], dtype)

    def _batch(self, wiring: Wiring, values: Sequence[Any]) -> _Running[list[Any]]:
        """A scan for each item of the batch, with the shorter results padded by zeros."""
        batched = [*wiring.states.values(), *(rows.position for rows in wiring.sliced)]
        longest = values[batched[-1]].shape[1]
        items = []
        for index in range(len(values[batched[-1]])):
            item = [value[index, ...] if position in batched else value for position, value in enumerate(values)]
            for rows in wiring.sliced if values[0] is not None else ():
                item[rows.position] = item[rows.position][: values[0][index]]
            items.append(results := (yield from self._repeat(wiring, item)))
            for rows in wiring.stacked:
                short = results[rows.position]
                results[rows.position] = np.pad(short, [(0, longest - len(short))] + [(0, 0)] * (short.ndim - 1))
        return [np.stack(column) for column in zip(*items, strict=True)]

    def _run(self, program: Program, fed: Mapping[str, Any], asked: Sequence[str]) -> _Running[list[Any]]:
        """One run of the body. Gives the tensors that were asked for, as they are kept."""
        shared, number = self._shared, self._count
        scope = Address(self.frame.recording.scope, self._node.name, self._first + number)
        executor, given = self._executor(program, fed, scope)
        # What it is fed are tensors of the run around it, and must stay free to go to disk.
        sources = {
            **as_kept(program.graph.weights),
            **{name: shared.store.keep(value) for name, value in given.items()},
        }
        run = Recording(executor.plan, LazyMapping(sources), scope, self._salt and f"{self._salt} {number}")
        self._count += 1
        if shared.observer:
            self.runs.append(run)
        yield from self._to_its_end(executor, run, None, "forward")
        if self._node.is_own(INNER_LOOP):
            longest = max((firing.iteration + 1 for firing in run.firings if firing), default=0)
            self._count_iterations(longest, None, longest)
        last = [(name, len(run.written_at(name)) - 1 if executor.plan.streams else 0) for name in asked]
        try:
            return [run.values[value] for value in last]
        except KeyError:
            raise _Stop from None

    def _differentiate(
        self, iteration: int, seeds: Mapping[str, Array], wrt: tuple[str, ...]
    ) -> _Running[dict[str, Array]]:
        """Adds a backward pass to one run, without computing its forward values again."""
        earlier = self.runs[iteration]
        body, fed = (
            earlier.plan.graph,
            {name: as_operand(earlier.kept((name, 0))) for name in earlier.plan.graph.inputs},
        )
        # With ones for seeds, all iterations share one plan. The true seeds stand in as results of the Seed nodes.
        executor, _ = self._executor(program_of(body), fed, earlier.scope, Request(dict.fromkeys(seeds), wrt))
        steps = {(firing.node, firing.iteration): step for step, firing in enumerate(earlier.firings) if firing}

        def supply(firing: Firing, _: Recording) -> Outcome | None:
            if firing.node.is_own(SEED) and firing.node.name not in body.by_name:
                return Outcome([seeds[firing.node.inputs[0]]])
            step = steps.get((firing.node, firing.iteration)) if firing.node.name in body.by_name else None
            return None if step is None else recorded_outcome(earlier, step)

        run = self.runs[iteration] = Recording(executor.plan, earlier.sources, earlier.scope, earlier.salt)
        yield from self._to_its_end(executor, run, supply, "backward")
        assert run.plan.backward is not None
        gradients = {name: (run.plan.backward.gradients.get((name, 0), ""), 0) for name in wrt}
        if not all(gradient in run.values for gradient in gradients.values()):
            raise _Stop
        writer = run.plan.full_graph.writer
        return {name: as_operand(run.kept(g)) for name, g in gradients.items() if not writer[g[0]].is_own(ZERO_FILL)}

    def _executor(
        self, program: Program, fed: Mapping[str, Any], scope: Address | None, request: Request | None = None
    ) -> tuple[Executor, Mapping[str, Any]]:
        """For one run with its edits, and what that run is fed."""
        if not self._shared.edits:
            return program.executor(fed, self._limits, request), fed
        edits, body = {at.name: array for at, array in self._shared.edits.items() if at.scope == scope}, program.graph
        fed = {**fed, **{name: array for name, array in edits.items() if name in body.sources}}
        computed = {name: array for name, array in edits.items() if name in body.writer}
        return program.executor({**fed, **computed}, self._limits, request), fed

    def _to_its_end(self, executor: Executor, run: Recording, supply: Supply | None, phase: Phase) -> _Running[None]:
        """Has the engine do one run, and passes on what was found there."""
        yield (frame := Frame(self._shared, executor, run, supply, finite=self._finite, iterations=self._iterations))
        self._finite = frame.finite
        self._seconds += sum(filter(None, run.seconds))
        iteration = run.scope.iteration if run.scope else None
        for finding in run.findings(run.head) if run.found or run.plan.dims.findings else ():
            # Whether a NaN or Inf that leaves the body matters is for the run around it to say.
            leaves = finding.kind == "nonfinite" and finding.severity == "error"
            if not leaves and (finding.phase == "backward") == (phase == "backward"):
                key = finding.kind, finding.severity, finding.node, finding.tensor
                self._findings.setdefault(key, seen_from_outside(finding, self._node, run.plan.graph, iteration))

    def _report(self, kind: Kind, severity: Severity, message: str) -> None:
        node = self._node
        self._findings.setdefault((kind, severity), Finding(kind, severity, message + node.made_at, node.name))


def _gist(finding: Finding) -> Hashable:
    return finding.kind, finding.severity, finding.node


def _fixed(wiring: Wiring, values: Sequence[Any]) -> dict[str, Any]:
    return {name: values[position] for name, position in wiring.fixed.items()}
