"""`wb.compare`, and the assertion that makes a test of it."""

import math
import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import onnx

from workbench.compare.comparison import Comparison
from workbench.compare.concluding import conclude
from workbench.compare.dumps import as_arrays, of_dump
from workbench.compare.golden.entries import looks_golden, parse_golden
from workbench.compare.golden.retraining import compare_golden
from workbench.compare.judging import Judge
from workbench.compare.onnxruntime_run import of_onnxruntime
from workbench.compare.other_runs import inputs_for, of_trace, run_like
from workbench.compare.reference import Reference
from workbench.compare.reshaped import restore_shapes
from workbench.errors import WorkbenchError
from workbench.formats.files import user_path
from workbench.formats.onnx.load import load
from workbench.formats.tensors import read_tensors
from workbench.graph.collector import few_collections
from workbench.graph.graph import Declaration, Graph
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.runtime.inputs.given import fed_inputs
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.text import names, quoted
from workbench.trace.file.reading import open_trace
from workbench.trace.trace import Trace


def compare(
    subject: Graph | Trace,
    reference: Any,
    inputs: Any = None,
    *,
    tolerance: float | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Comparison:
    """Find the first node at which a model and a reference part ways.

    subject: a graph, or a trace of one. Gradients are compared if one of the two is a trace with a backward pass.
    reference: "onnxruntime"; another graph or a trace; a mapping from tensor names to arrays, which may cover only some
        nodes; or the path of a model, a saved trace, a tensor file or a golden file.
    inputs: as `wb.run` takes them. With None they are those of the trace or the file, or else generated.
    tolerance: the relative error that a node may add to a float. By default it follows the coarser dtype.

    A difference does not raise: see `.ok`, `.culprit`, `.rows` and `.skipped`, or print the result.
    """
    if not isinstance(subject, Graph | Trace):
        raise WorkbenchError(
            f"compare takes a graph or a trace first, not {type(subject).__name__}. Open a file with wb.load."
        )
    if isinstance(subject, Trace) and inputs is not None:
        raise WorkbenchError("A trace has its own inputs. Leave out inputs, or pass trace.graph as the subject.")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
        raise WorkbenchError(f"tolerance must be a finite number, 0 or more, not {tolerance!r}.")
    title = quoted(Path(reference).name) if isinstance(reference, str | os.PathLike) else "the given tensors"
    with few_collections():
        graph = subject if isinstance(subject, Graph) else subject.graph
        opened = _opened(reference, graph, limits)
        if isinstance(opened, dict) and looks_golden(opened):
            if isinstance(subject, Trace):
                raise WorkbenchError("A golden file is checked by training, so pass trace.graph as the subject.")
            return compare_golden(graph, parse_golden(opened, title), inputs, title, tolerance, limits)
        trace, other = _both_sides(subject, opened, inputs, title, limits)
        comparison = _judged(trace, other, tolerance)
        return _judged(trace, other, tolerance) if restore_shapes(trace, other, comparison.culprit) else comparison


def assert_agrees(
    subject: Graph | Trace, reference: Any, inputs: Any = None, *, tolerance: float | None = None
) -> None:
    """For a test: `wb.compare`, raising an AssertionError that holds the verdict unless it is ok."""
    __tracebackhide__ = True  # pytest then points at the caller.
    comparison = compare(subject, reference, inputs, tolerance=tolerance)
    if not comparison.ok:
        raise AssertionError(repr(comparison))


def _judged(trace: Trace, reference: Reference, tolerance: float | None) -> Comparison:
    judge = Judge(trace, reference, tolerance)
    return conclude(judge, judge.rows, judge.skipped, judge.problems)


def _opened(reference: Any, graph: Graph, limits: Limits) -> Any:
    """A Graph, a Trace, a dict of arrays, or "onnxruntime"."""
    if isinstance(reference, Graph | Trace) or (isinstance(reference, str) and reference == "onnxruntime"):
        return reference
    if isinstance(reference, Mapping):
        return as_arrays(reference)
    if isinstance(reference, onnx.ModelProto | bytes):
        return load(reference)
    if isinstance(reference, str | os.PathLike):
        path = user_path(reference, "compare")
        if not path.suffix and not path.exists():
            raise WorkbenchError(
                f'There is no file {quoted(str(reference))}. The one runtime to name is "onnxruntime".'
            )
        if path.suffix.lower() == ".onnx":
            return load(path)
        if path.suffix.lower() == ".wbtrace":
            return open_trace(path, limits=limits)
        reference = _data_set(path, graph) if path.is_dir() else read_tensors(path)
    elif not hasattr(reference, "__array__"):
        raise WorkbenchError(
            'The reference is "onnxruntime", a graph, a trace, a mapping from names to arrays, or the path of a file, '
            f"not {type(reference).__name__}."
        )
    if isinstance(reference, Mapping):
        return as_arrays(reference)
    if len(graph.outputs) != 1:
        raise WorkbenchError(f"The reference is one array with no name, and the outputs are {names(graph.outputs)}.")
    return as_arrays({graph.outputs[0]: reference})


def _data_set(folder: Path, graph: Graph) -> dict[str, Any]:
    """ONNX's test data: output_0.pb and so on, and the inputs that gave them."""
    found: dict[str, Any] = {}
    for role, labels in (("input", graph.inputs), ("output", graph.outputs)):
        if role == "output" or any(folder.glob("input_*.pb")):
            found.update(read_tensors(folder, {name: graph.declared.get(name, Declaration()) for name in labels}, role))
    return found


def _both_sides(subject: Graph | Trace, other: Any, inputs: Any, title: str, limits: Limits) -> tuple[Trace, Reference]:
    if isinstance(subject, Trace):
        trace = subject
    elif isinstance(other, Trace):
        trace = run_like(subject, other, inputs_for(subject, other) if inputs is None else inputs, limits)
    else:
        if inputs is None and isinstance(other, dict) and other.keys() >= set(subject.inputs):
            inputs = {name: other[name] for name in subject.inputs}
        trace = run_job(Job.of(subject, inputs, False, None, None, limits))
    if isinstance(other, Graph):
        given = {} if inputs is None else fed_inputs(trace.graph, inputs)
        weights = {name: array for name, array in given.items() if name in other.weights}
        other = run_like(other, trace, inputs_for(other, trace) | weights, limits)
    if isinstance(other, Trace):
        return trace, of_trace(trace, other)
    if not isinstance(other, dict):
        return trace, of_onnxruntime(trace)
    reference = of_dump(trace, other, title)
    if trace.generated and not other.keys() >= set(trace.generated):
        reference.notes.append("The inputs were generated. If the reference was made on others, pass them as inputs.")
    return trace, reference
