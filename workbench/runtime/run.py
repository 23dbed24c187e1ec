"""`wb.run`: a whole run in one call."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.diagnosis import diagnose
from workbench.display import in_notebook
from workbench.errors import WorkbenchWarning
from workbench.findings import Finding
from workbench.formats.onnx.load import GraphOrPath, as_graph
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.runtime.engine import Engine
from workbench.runtime.frames import Supply
from workbench.runtime.job import Job
from workbench.trace.trace import Trace
from workbench.tuning import few_collections


def run(
    graph: GraphOrPath,
    inputs: Any = None,
    backward: Any = False,
    wrt: Any = None,
    *,
    dims: Mapping[str, Any] | None = None,
    limits: Limits = DEFAULT_LIMITS,
    order: Any = "file",
    workers: int = 1,
) -> Trace:
    """Run a graph, and keep every event and tensor.

    inputs: name → anything array-like; one array per input, in order; or the path of a tensor file. Weights may be
        overridden by name. With None, the declared inputs are generated from a fixed seed.
    backward: True (ones into every float output), a tensor's name, or {name: seed array}.
    wrt: the names to differentiate with respect to; by default every float input and parameter. The gradients of the
        tensors in between are kept too.
    dims: sizes for the dynamic axes of generated inputs, as in {"batch_size": 2}. An input's name takes its whole
        shape, as in {"image": (1, 3, 64, 64)}.
    limits: a `wb.Limits`, for the size of a tensor, the length of a loop and the memory that the trace takes.
    order: which ready node goes first. "file", "depth-first", "breadth-first", "critical-path" or "memory"; a function
        from the list of ready nodes to one of them; or another runtime's order, as a list of node names or the path of
        such a list or of an onnxruntime profile. An order that breaks the counter rule is a `stall` finding.
    workers: how many nodes may run at once, in simulation. Neither this nor the order changes any value.

    A fault in the model does not raise. It becomes one of `trace.findings`, and the trace holds all that ran.
    """
    graph = as_graph(graph, "run")
    with few_collections():
        trace = run_job(Job.of(graph, inputs, backward, wrt, dims, limits).ordered(order, workers))
    if not trace.ok and not in_notebook():
        warnings.warn(f"The run is not ok: {trace.findings[0]}", WorkbenchWarning, stacklevel=2)
    return trace


def run_job(job: Job, on_step: Callable[[], object] | None = None, supply: Supply | None = None) -> Trace:
    with few_collections():
        engine = Engine.of(job, diagnose, supply)
        while on_step and (firing := engine.upcoming):
            engine.step_into(firing)
            on_step()
        recording = engine.finished()
    return Trace(recording, recording.head)


def run_for_outputs(job: Job, also: Sequence[str] = ()) -> tuple[dict[str, Any], list[Finding]]:
    """A run that leaves no trace, for searches: each tensor goes after its last reader, and none is checked for NaN.

    Gives the outputs and the tensors in `also`, as far as they were computed, and why the others were not.
    """
    graph = job.graph
    with few_collections():
        recording = Engine.of(job, None, spared=also).finished()
    tensors = {**{name: name for name in also}, **dict(zip(graph.outputs, graph.output_tensors, strict=True))}
    last = {label: (name, len(recording.written_at(name)) - 1) for label, name in tensors.items()}
    outputs = {label: recording.load(value) for label, value in last.items() if value in recording.values}
    return outputs, recording.findings(recording.head)
