"""`wb.compare`: opening both sides, choosing the inputs, and taking the two runs through the stages."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from workbench.compare import tolerance as rules
from workbench.compare.alignment import Alignment, align
from workbench.compare.blame import conclude
from workbench.compare.comparison import Comparison
from workbench.compare.difference import as_tensor, measure, why_not_comparable
from workbench.compare.golden.entries import looks_golden, parse_golden
from workbench.compare.golden.retraining import compare_golden
from workbench.compare.measuring import measure_all
from workbench.compare.mixing import with_mixed_rows
from workbench.compare.quantisation import are_two_quantisations, dequantised
from workbench.errors import WorkbenchError
from workbench.formats.files import user_path
from workbench.formats.onnx.load import load
from workbench.formats.tensors import read_tensors
from workbench.graph.dtypes import is_float
from workbench.graph.graph import Declaration, Graph
from workbench.graph.node import Node
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.ops.core.ort import Refused
from workbench.runners.dumps import DumpRunner, FunctionRunner, as_arrays
from workbench.runners.own_engine import (
    GraphRunner,
    TraceRunner,
    renamed_inputs,
    run_like,
    run_of,
    standalone,
    why_unfinished,
)
from workbench.runners.runner import Run, Runner, at_top
from workbench.runners.runtimes import RUNTIMES, RuntimeRunner, graph_of_session, is_session
from workbench.runners.torch_module import ModuleRunner, is_module
from workbench.runtime.inputs.sets import input_sets
from workbench.runtime.job import Job
from workbench.runtime.run import run_for_outputs, run_job
from workbench.text import listing, names, quoted
from workbench.trace.file.reading import open_trace
from workbench.trace.trace import Trace
from workbench.tuning import few_collections

_ALIKE = 80.0  # In dB. Rounding in float32 stays above it.
_MOST_SWAPS = 6


def compare(
    subject: Any,
    reference: Any,
    inputs: Any = None,
    *,
    backward: Any = False,
    tolerance: float | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Comparison:
    """Find out whether a model agrees with a reference, and if not, where they part ways.

    subject, reference: a graph, a trace, or the path of either; a `torch.nn.Module`; "onnxruntime", "openvino", or your
        own `InferenceSession`; or a function from a dict of inputs to an array or a dict of arrays. The reference may
        also be a mapping from tensor names to arrays, a tensor file or a golden file. If only the reference is a graph,
        the two change places, so that the verdict can name its nodes.
    inputs: as `wb.run` takes them, or as the module is called. With None they are those of the trace or the file, or
        else several sets are generated.
    backward: True, or as in `wb.run`, to compare gradients too. They are also compared if a trace has them.
    tolerance: the relative error that a node may add to a float. By default it follows the coarser dtype.

    A difference does not raise: see `.status`, `.culprit`, `.module` and `.rows`, or print the result.
    """
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
        raise WorkbenchError(f"tolerance must be a finite number, 0 or more, not {tolerance!r}.")
    with few_collections():
        return _Request(backward, tolerance, limits).compare(
            opened_side(subject, limits), opened_side(reference, limits), inputs
        )


def assert_agrees(
    subject: Any, reference: Any, inputs: Any = None, *, backward: Any = False, tolerance: float | None = None
) -> None:
    """For a test: `wb.compare`, raising an AssertionError that holds the verdict unless they agree."""
    __tracebackhide__ = True  # pytest then points at the caller.
    comparison = compare(subject, reference, inputs, backward=backward, tolerance=tolerance)
    if not comparison.ok:
        raise AssertionError(repr(comparison))


def runner_for(reference: Any, subject: Graph, limits: Limits) -> Runner:
    if isinstance(reference, Graph):
        return GraphRunner(reference, subject, limits)
    if isinstance(reference, Trace):
        return TraceRunner(reference)
    if _is_runtime(reference):
        return RuntimeRunner(reference, subject, limits)
    if is_session(reference):
        return RuntimeRunner("onnxruntime", subject, limits, reference)
    if is_module(reference):
        return ModuleRunner(reference, limits)
    if callable(reference):
        return FunctionRunner(reference)
    title = quoted(reference.name) if isinstance(reference, Path) else "the given tensors"
    return DumpRunner(_arrays(reference, subject), title)


def compare_runs(
    subject: Trace, reference: Run, inputs: Mapping[str, Any], tolerance: float | None, is_probe: bool = False
) -> Comparison:
    """The stages. Each hands the next what it has found, and changes nothing of what it was given."""
    if reference.trace is None or reference.delivered:
        reference = reference.within(subject.plan.limits)
    gauge = rules.Gauge(run_of(subject), reference, tolerance, inputs)
    if _is_misleading(gauge):
        ends = {reference.outputs[label]: array for label, array in reference.delivered.items()}
        kept = {at: value for at, value in reference.tensors.items() if at not in reference.maker}
        note = f"Only the outputs were compared, as {reference.title} gives others when every tensor is asked for."
        reference = replace(reference, tensors=kept | ends, notes=[*reference.notes, note])
        gauge = gauge.against(reference)
    if swapped := _swapped(gauge):
        return _with_outputs_swapped(gauge, swapped)
    if are_two_quantisations(gauge):
        gauge = gauge.against(dequantised(gauge))
    alignment = align(gauge)
    comparison = conclude(alignment, measure_all(alignment), is_probe=is_probe)
    if reference.naming == "dump" and _shape_is_the_fault(alignment, comparison.culprit):
        return compare_runs(subject, replace(reference, naming="same"), inputs, tolerance)
    return comparison


@dataclass(frozen=True)
class _Request:
    backward: Any
    tolerance: float | None
    limits: Limits

    def compare(self, subject: Any, reference: Any, inputs: Any) -> Comparison:
        if isinstance(subject, Graph | Trace):
            graph = subject if isinstance(subject, Graph) else subject.graph
            with closing(runner_for(reference, graph, self.limits)) as runner:
                comparison = self._against(subject, graph, runner, inputs)
            file = [reference.absolute()] if isinstance(reference, Path) else []
            return replace(comparison, files=(*comparison.files, *file))
        if isinstance(reference, Graph | Trace):
            return self.compare(reference, subject, inputs)
        for session, other in ((subject, reference), (reference, subject)):
            if is_session(session) and (model := graph_of_session(session)):
                # Its model shows where it parts from the other side, once the session is known to follow that model.
                comparison = self.compare(model, other, inputs)
                itself = replace(self, backward=False).compare(model, session, comparison.trace.inputs)
                return itself if itself.status == "differs" and comparison.status != "differs" else comparison
        return self._without_a_graph(subject, reference, inputs)

    def _against(self, subject: Graph | Trace, graph: Graph, runner: Runner, inputs: Any) -> Comparison:
        is_golden = isinstance(runner, DumpRunner) and looks_golden(runner.arrays)
        if isinstance(subject, Trace) and (inputs is not None or self.backward or is_golden):
            why = "A golden file is checked by training" if is_golden else "A trace has its own inputs and passes"
            raise WorkbenchError(f"{why}, so pass trace.graph as the subject.")
        if isinstance(runner, ModuleRunner):
            inputs = runner.bind(graph, inputs)
        if isinstance(subject, Trace):
            return self._judged(subject, runner, subject.inputs)
        if isinstance(runner, DumpRunner) and is_golden:
            golden = parse_golden(runner.arrays, runner.title)
            return compare_golden(graph, golden, inputs, runner.title, self.tolerance, self.limits)
        if isinstance(runner, TraceRunner) and (inputs is None or runner.trace.plan.backward):
            fed = renamed_inputs(graph, runner.trace.graph, runner.trace.inputs) if inputs is None else inputs
            return self._judged(trace := run_like(graph, runner.trace, fed, self.limits), runner, trace.inputs)
        if isinstance(runner, DumpRunner) and inputs is None:
            held = {name.removesuffix(":0"): array for name, array in runner.arrays.items()}
            inputs = {name: held[name] for name in graph.inputs} if held.keys() >= set(graph.inputs) else None
        # An export that has lost an input is still to be compared with a reference that is given it.
        other = runner.graph if isinstance(runner, GraphRunner) else graph
        wider = other if set(other.inputs) > set(graph.inputs) and not graph.writer.keys() & other.inputs else graph
        if inputs is None:
            return self._on_generated(graph, wider, runner)
        is_a_call = isinstance(runner, ModuleRunner) and isinstance(inputs, dict)
        more = {name: inputs.pop(name) for name in [*inputs] if name not in graph.sources} if is_a_call else {}
        job = Job.of(wider, inputs, False, None, None, self.limits)
        return self._judged(self._run(graph, job.fed, files=job.files), runner, {**job.fed, **more})

    def _on_generated(self, graph: Graph, wider: Graph, runner: Runner) -> Comparison:
        """The first comparison that differs; else the first that is inconclusive; else the first."""
        chosen, tried, notes = None, list[str](), dict[str, str]()
        for description, fed in input_sets(wider, limits=self.limits):
            trace = self._run(graph, fed, generated=tuple(name for name in graph.inputs if name in fed))
            run = runner.record(fed, trace)
            has_failed = all(run.output(label) is None for label in run.outputs)
            if tried and has_failed and (run.doubts or why_unfinished(trace)):
                notes[description] = f"The reference does not run on {description}."
                continue
            comparison = self._judged(trace, runner, fed, run, is_probe=chosen is not None and chosen.ok)
            if comparison.status == "differs" or has_failed or not runner.repeatable:
                where = [f"They differ on {description}, though not on the first that were tried."] * bool(tried)
                return replace(comparison, notes=(*comparison.notes, *where))
            chosen = comparison if chosen is None or (chosen.ok and not comparison.ok) else chosen
            for note in comparison.notes:
                notes.setdefault(note, f"On {description}: {note}" if tried else note)
            tried.append(description.removeprefix("generated inputs "))
        assert chosen is not None
        others = f", and on others {listing(tried[1:])}" if tried[1:] else ""
        return replace(chosen, notes=(*notes.values(), *[f"Tried on generated inputs{others}."] * bool(graph.inputs)))

    def _run(self, graph: Graph, fed: Mapping[str, Any], **facts: Any) -> Trace:
        own = {name: value for name, value in fed.items() if name in graph.sources or name in graph.readers}
        job, seeds, random = Job.of(graph, own, False, None, None, self.limits), {}, np.random.default_rng(0)
        # With ones as the seed, the gradient through a softmax or a normalisation would be nothing but rounding.
        for name, output in run_for_outputs(job)[0].items() if self.backward is True else ():
            if is_float(getattr(output, "dtype", None)):
                seeds[name] = random.uniform(-1, 1, output.shape) if output.size > 1 else np.ones(())
                if (padding := rules.padding_in(graph, fed)) is not None and output.shape[:2] == padding.shape:
                    seeds[name][padding] = 0
        if self.backward:
            job = Job.of(graph, own, seeds or self.backward, None, None, self.limits)
        return run_job(replace(job, **facts))

    def _judged(
        self, trace: Trace, runner: Runner, fed: Mapping[str, Any], run: Run | None = None, is_probe: bool = False
    ) -> Comparison:
        comparison = compare_runs(trace, run or runner.record(fed, trace), fed, self.tolerance, is_probe)
        if self.backward and comparison.ok and not any(row.phase == "backward" for row in comparison.rows):
            doubt = "No gradient was compared. Give a reference that has them: a module, a graph or a trace."
            comparison = replace(comparison, status="inconclusive", problems=(*comparison.problems, doubt))
        if comparison.status == "differs" and (order := _order_that_agrees(trace, runner, fed)):
            problem = (
                f"The inputs were paired by position, and the outputs agree once {names(order)} change places. "
                "Name the inputs as the reference does, or change their order."
            )
            unblamed = Comparison(
                trace=trace, reference=runner.title, status="differs", rows=(), skipped=(), files=comparison.files
            )
            return replace(unblamed, problems=(problem,), _blame="the inputs may be swapped")
        is_worth_two_runs = comparison.status == "differs" or trace.generated
        return with_mixed_rows(comparison, runner, fed) if is_worth_two_runs else comparison

    def _without_a_graph(self, subject: Any, reference: Any, inputs: Any) -> Comparison:
        """The subject's tensors become a graph that only hands them on."""
        if not (is_session(subject) or callable(subject)) or _is_runtime(reference):
            raise WorkbenchError(
                "compare needs a model, and beside a runtime's name that is a graph, a trace or the path of one. "
                f"It was given {type(subject).__name__} and {type(reference).__name__}."
            )
        runners = [runner_for(side, Graph(outputs=("result",)), self.limits) for side in (subject, reference)]
        with closing(runners[0]) as ours, closing(runners[1]) as theirs:
            given = [each.bind(None, inputs) if isinstance(each, ModuleRunner) else inputs for each in runners]
            if self.backward or not (named := [as_arrays(each) for each in given if isinstance(each, Mapping)]):
                raise WorkbenchError("Neither side is a graph, so give the inputs as a dict, and leave out backward.")
            try:
                outputs = dict(ours.outputs(named[0]))
            except Refused as refused:
                raise WorkbenchError(f"The subject {refused}.") from refused
            seen = ours.record(named[0], None) if isinstance(ours, ModuleRunner) else Run(title="")
            tensors = {at.name: seen.value(at) for at in seen.maker if seen.shape(at) is not None} | outputs
            nodes = tuple(Node(name, "Identity", (f"{name} as given",), (name,), opset=21) for name in tensors)
            weights = {f"{name} as given": as_tensor(array) for name, array in tensors.items()}
            trace = self._run(Graph(name=ours.title.strip('"'), nodes=nodes, outputs=(*outputs,), weights=weights), {})
            return compare_runs(trace, theirs.record(named[-1], trace), named[0], self.tolerance)


def _is_runtime(side: Any) -> bool:
    return isinstance(side, str) and side in RUNTIMES


def opened_side(side: Any, limits: Limits) -> Any:
    """A graph or a trace for what holds one. Anything else stays as it is."""
    if isinstance(side, onnx.ModelProto | bytes):
        return load(side)
    if not isinstance(side, str | os.PathLike) or _is_runtime(side):
        return side
    path = user_path(side, "compare")
    if not path.suffix and not path.exists():
        raise WorkbenchError(f"There is no file {quoted(str(side))}. The runtimes to name are {names(RUNTIMES)}.")
    suffix = path.suffix.lower()
    return load(path) if suffix == ".onnx" else open_trace(path, limits=limits) if suffix == ".wbtrace" else path


def _arrays(reference: Any, graph: Graph) -> Mapping[Any, Any]:
    if isinstance(reference, Path):
        reference = dict(_data_set(reference, graph)) if reference.is_dir() else read_tensors(reference)
    if isinstance(reference, Mapping):
        return reference
    if not hasattr(reference, "__array__"):
        raise WorkbenchError(
            f"The reference is a graph, a trace, a PyTorch module, one of {names(RUNTIMES)}, a session, a function, "
            f"a mapping from names to arrays, or the path of a file, not {type(reference).__name__}."
        )
    if len(graph.outputs) != 1:
        raise WorkbenchError(f"The reference is one array with no name, and the outputs are {names(graph.outputs)}.")
    return {graph.outputs[0]: reference}


def _data_set(folder: Path, graph: Graph) -> Iterator[tuple[str, Any]]:
    """ONNX's test data: output_0.pb and so on, and the inputs that gave them."""
    for role, labels in (("input", graph.inputs), ("output", graph.outputs)):
        if role == "output" or any(folder.glob("input_*.pb")):
            declared = {name: graph.declared.get(name, Declaration()) for name in labels}
            yield from dict(read_tensors(folder, declared, role)).items()


def _output_agrees(gauge: rules.Gauge, label: str, theirs: Any) -> bool:
    ours, theirs = as_tensor(gauge.subject.output(label)), as_tensor(theirs)
    grain = rules.grain_of(ours) and gauge.coarsest
    return not why_not_comparable(ours, theirs) and not gauge.flaw(gauge.subject.outputs[label], ours, theirs, grain)


def _is_misleading(gauge: rules.Gauge) -> bool:
    """Whether we agree with what the reference delivers, and not with what it gives when it is looked into."""
    reference = gauge.reference
    labels = [label for label in reference.delivered if label in gauge.subject.outputs]
    is_off = not all(_output_agrees(gauge, label, reference.value(reference.outputs[label])) for label in labels)
    return is_off and all(_output_agrees(gauge, label, reference.delivered[label]) for label in labels)


def _swapped(gauge: rules.Gauge) -> dict[str, str]:
    """Output → the one in whose place the reference has it. They need only be alike, as more may be wrong besides."""
    theirs = gauge.reference.output
    labels = [label for label in gauge.subject.outputs if label in gauge.reference.outputs]
    off = [label for label in labels if len(labels) > 1 and not _output_agrees(gauge, label, theirs(label))]
    places = {}
    for label in off:
        likeness = {each: _sqnr(gauge.subject.output(label), theirs(each)) for each in off}
        best = max(off, key=likeness.__getitem__)
        if likeness[best] > max(likeness[label], 0) + rules.LEAST_SQNR:
            places[label] = best
    return places if sorted(places.values()) == sorted(places) else {}


def _order_that_agrees(trace: Trace, runner: Runner, fed: Mapping[str, Any]) -> dict[str, str]:
    """Input → the one to give the reference in its place, if that makes outputs agree that do not as they are."""

    def agrees(order: Mapping[str, str]) -> bool:
        try:
            theirs = runner.outputs({name: fed[order.get(name, name)] for name in fed}).values()
        except (Refused, WorkbenchError):
            return False
        return all(any(_sqnr(ours, each) > _ALIKE for each in theirs) for ours in trace.outputs.values())

    kinds = {name: (fed[name].shape, fed[name].dtype) for name in runner.by_position if hasattr(fed.get(name), "dtype")}
    alike = (pair for pair in itertools.combinations(kinds, 2) if kinds[pair[0]] == kinds[pair[1]])
    orders = ({one: other, other: one} for one, other in itertools.islice(alike, _MOST_SWAPS) if trace.outputs)
    found = next(filter(agrees, orders), {})
    return found if found and not agrees({}) else {}


def _sqnr(ours: Any, theirs: Any) -> float:
    ours, theirs = as_tensor(ours), as_tensor(theirs)
    return -math.inf if why_not_comparable(ours, theirs) else measure(ours, theirs).sqnr


def _with_outputs_swapped(gauge: rules.Gauge, places: Mapping[str, str]) -> Comparison:
    reference = gauge.reference
    outputs = {label: reference.outputs[places.get(label, label)] for label in reference.outputs}
    unswapped = replace(reference, outputs=outputs, delivered={}, naming="own")
    comparison = compare_runs(gauge.trace, unswapped, gauge.inputs, gauge.tolerance)
    label, place = next(iter(places.items()))
    problem = f"The output {quoted(label)} is what the reference gives in the place of {quoted(place)}."
    return replace(comparison, status="differs", problems=(problem, *comparison.problems), _blame="outputs are swapped")


def _shape_is_the_fault(alignment: Alignment, culprit: str | None) -> bool:
    """A dump's arrays are reshaped to fit. Whether the culprit is right on operands of the dump's own shapes."""
    trace, dump = alignment.gauge.trace, alignment.gauge.reference
    node = trace.graph.by_name.get(culprit or "")
    if node is None or not all(trace.iterations(name) for name in node.reads if name):
        return False
    result, own = node.outputs[0], {name: trace.value(name) for name in node.reads if name}
    pairs = {name: alignment.pairs[at_top(name)] for name in own if at_top(name) in alignment.isolation.pinned}
    given = {name: dump.value(pair.address) for name, pair in pairs.items() if not pair.is_transposed}
    if at_top(result) not in dump.tensors or all(array.shape == own[name].shape for name, array in given.items()):
        return False
    own |= {name: array.astype(own[name].dtype) for name, array in given.items()}
    part, expected = standalone(trace, [node], own), dump.value(at_top(result))
    job = Job.of(part, {name: own[name] for name in part.inputs}, False, None, None, trace.plan.limits)
    alone: Any = run_for_outputs(job, [result])[0].get(result)
    allowed = rules.relative_tolerance(rules.grain_of(expected))
    return not why_not_comparable(alone, expected) and measure(alone, expected).relative <= allowed
