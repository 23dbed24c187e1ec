"""The outcome of one sample: a cheap screen, and the whole diagnosis for a sample that the screen does not clear.

The screen may only say "passes". Every other outcome is that of `wb.run` or `wb.compare`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from workbench.compare import tolerance as rules
from workbench.compare.compare import compare, compare_runs, runner_for
from workbench.compare.comparison import Comparison
from workbench.compare.difference import as_tensor, measure, why_not_comparable
from workbench.compare.mixing import with_mixed_rows
from workbench.compare.verdict import explanation, headline
from workbench.errors import WorkbenchError
from workbench.findings import no_errors
from workbench.graph.graph import Graph
from workbench.graph.values import count_nonfinite, in_a_row
from workbench.limits import Limits
from workbench.ops.core.ort import Refused
from workbench.runners.dumps import DumpRunner, raised
from workbench.runners.own_engine import run_of
from workbench.runners.runner import Run, Runner, paired_outputs
from workbench.runners.torch_module import ModuleRunner
from workbench.runtime.job import Job
from workbench.runtime.run import run_for_outputs, run_job
from workbench.scanning.samples import Reader, Sample
from workbench.scanning.screen import Screen
from workbench.text import names
from workbench.trace.trace import Trace
from workbench.tuning import few_collections

Status = Literal["passes", "fails", "inconclusive", "unreadable"]

STORED_TITLE = "the stored outputs"
_MARGIN = 0.5  # The share of the tolerance up to which the screen clears a tensor.


@dataclass(frozen=True, slots=True)
class Outcome:
    """All that comes back from a worker. `error` is NaN if it is not known. `name` and `unused` are the sample's."""

    status: Status
    error: float = math.nan
    node: str | None = None
    message: str = ""
    name: str = ""
    unused: tuple[str, ...] = ()


class Examiner:
    """It can be pickled, and opens the reference anew where it arrives."""

    def __init__(self, graph: Graph, reference: Any, tolerance: float | None, limits: Limits) -> None:
        self.graph, self.reference, self._tolerance, self._limits = graph, reference, tolerance, limits
        self.read = Reader(graph, reference)

    def __reduce__(self) -> Any:
        return Examiner, (self.graph, self.reference, self._tolerance, self._limits)

    @cached_property
    def runner(self) -> Runner:
        return runner_for(self.reference, self.graph, self._limits)

    @cached_property
    def _screen(self) -> Screen:
        return Screen(self.graph)

    def close(self) -> None:
        vars(self).pop("_screen", None)
        if runner := vars(self).pop("runner", None):
            runner.close()

    def __call__(self, sample: Sample) -> Outcome:
        if sample.problem:
            return Outcome("unreadable", message=sample.problem, name=sample.name)
        try:
            with few_collections():
                outcome = self._alone(sample) if self.reference is None else self._beside_the_reference(sample)
        except WorkbenchError as error:
            outcome = Outcome("inconclusive", message=str(error))
        except Exception as error:  # One sample must not cost the hours that the others took.
            outcome = Outcome("inconclusive", message=f"Workbench {raised(error)}.")
        return replace(outcome, name=sample.name, unused=sample.unused)

    def explain(self, sample: Sample) -> Trace | Comparison:
        if self.reference is None:
            return run_job(self._job(sample.inputs))
        reference = self.reference if sample.stored is None else sample.stored
        return compare(self.graph, reference, sample.inputs, tolerance=self._tolerance, limits=self._limits)

    def _job(self, inputs: Any) -> Job:
        return Job.of(self.graph, inputs, False, None, None, self._limits)

    def _alone(self, sample: Sample) -> Outcome:
        if self._screen.clears(sample.inputs):
            return Outcome("passes", 0.0)
        job = self._job(sample.inputs)
        # This run sees the last value of an output, and one in a Builder's loop has had others.
        if job.plan().streams.isdisjoint(self.graph.output_tensors):
            outputs, findings = run_for_outputs(job)
            is_finite = not any(count_nonfinite(in_a_row(value)) for value in outputs.values())
            if is_finite and no_errors(findings) and outputs.keys() == set(self.graph.outputs):
                self._screen.passed(job)
                return Outcome("passes", 0.0)
        return _fault_in(run_job(job)) or Outcome("passes", 0.0)

    def _beside_the_reference(self, sample: Sample) -> Outcome:
        runner = self.runner if sample.stored is None else DumpRunner(sample.stored, STORED_TITLE)
        inputs = runner.bind(self.graph, sample.inputs) if isinstance(runner, ModuleRunner) else sample.inputs
        if lack := self.read.lack(inputs):
            return Outcome("unreadable", message=lack)
        more = {key: value for key, value in inputs.items() if key not in self.graph.sources}
        job = self._job({key: value for key, value in inputs.items() if key not in more})
        trace, fed = run_job(job), {**job.fed, **more}
        # A module has no names in common with the graph, and watching its operators takes several times as long.
        run = _outputs_of(runner, fed, trace) if isinstance(runner, ModuleRunner) else runner.record(fed, trace)
        if trace.ok and (error := self._cleared(rules.Gauge(run_of(trace), run, self._tolerance, fed))) is not None:
            return Outcome("passes", error)
        run = runner.record(fed, trace) if isinstance(runner, ModuleRunner) else run
        comparison = compare_runs(trace, run, fed, self._tolerance)
        if comparison.status == "differs":
            comparison = with_mixed_rows(comparison, runner, fed)
            if comparison.culprit is None and (fault := _fault_in(trace)):  # The run alone knows where a NaN began.
                return fault
            blame = headline(comparison).removeprefix("not ok, ").removeprefix("but ")
            message = " ".join([f"{blame}.", *explanation(comparison)[:2]])
            if more:  # An input that the export has lost looks just like a label that went to an optional argument.
                message += f" Only the reference was given {names(more)}. If that is a label, take it off the samples."
            return Outcome("fails", _error_of(comparison), comparison.culprit, message[0].upper() + message[1:])
        if comparison.ok:
            return _fault_in(trace) or Outcome("passes", _error_of(comparison))
        return _fault_in(trace) or Outcome("inconclusive", message=" ".join(comparison.problems))

    def _cleared(self, gauge: rules.Gauge) -> float | None:
        """The error of the worst output, if a comparison is sure to agree. Otherwise None.

        Outputs alone do not settle that, as a node's error may be absorbed on the way to them. So the tensors that
        have one name on both sides must be close too. In a narrow type, close tensors prove nothing about their nodes.
        """
        ours, theirs = gauge.subject, gauge.reference
        if theirs.failure or theirs.doubts or theirs.unchecked or ours.may_have_drawn or not ours.outputs:
            return None
        if rules.is_narrow(rules.coarsest([gauge.ours.coarsest, gauge.theirs.coarsest])):
            return None
        errors = []
        for label, address in ours.outputs.items():
            value, expected = as_tensor(ours.output(label)), as_tensor(theirs.output(label))
            grain = rules.grain_of(value)
            if address not in ours.maker or not _is_close(gauge, value, expected):
                return None
            if gauge.flaw(address, value, expected, grain):
                return None
            errors.append(measure(value, expected).relative)
        shared = (address for address in (*ours.inputs.values(), *ours.maker) if address in theirs.tensors)
        return max(errors) if all(_is_close(gauge, ours.value(at), theirs.value(at)) for at in shared) else None


def _is_close(gauge: rules.Gauge, ours: Any, theirs: Any) -> bool:
    ours, theirs = as_tensor(ours), as_tensor(theirs)
    if why_not_comparable(ours, theirs) or ours.shape != theirs.shape:
        return False
    if np.array_equal(ours, theirs):
        return True
    return measure(ours, theirs).relative <= _MARGIN * gauge.allowed(rules.grain_of(ours))


def _outputs_of(runner: Runner, fed: Mapping[str, Any], trace: Trace) -> Run:
    try:
        outputs = runner.outputs(fed)
    except Refused as refused:
        return Run(title=runner.title, doubts=[str(refused)])
    labels = paired_outputs({name: trace.outputs.get(name) for name in trace.graph.outputs}, outputs, ordered=True)
    return Run(title=runner.title, delivered={label: outputs[name] for name, label in labels.items()})


def _fault_in(trace: Trace) -> Outcome | None:
    """A fault that begins in an input or a weight goes by its name."""
    if trace.ok:
        return None
    finding = trace.findings[0]
    return Outcome("fails", math.inf, finding.node or finding.tensor, finding.message)


def _error_of(comparison: Comparison) -> float:
    outputs = comparison.trace.graph.output_tensors
    rows = (row for row in comparison.rows if row.tensor in outputs and not row.inside)
    return max((row.accumulated.relative for row in rows), default=math.inf) if comparison.trace.ok else math.inf
