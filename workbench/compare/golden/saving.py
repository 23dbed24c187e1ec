"""`wb.save_golden`: recording a few iterations of training."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.compare.golden.entries import SETTINGS, settings_array
from workbench.errors import WorkbenchError
from workbench.formats.archives import directory_of
from workbench.formats.files import Kind, writable
from workbench.formats.onnx.load import GraphOrPath, as_graph
from workbench.formats.tensors import write_npz
from workbench.graph.dtypes import Array, is_float
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.text import quoted
from workbench.trace.norms import computed_gradient
from workbench.trace.trace import Trace
from workbench.training.batches import batches, step_count
from workbench.training.optimizers import PLAIN_SGD, Optimizer
from workbench.training.steps import TrainingStep, training_steps

_GOLDEN = Kind("save_golden", "a golden file", lambda path: f"{SETTINGS}.npy" in directory_of(path)[0], ())


def save_golden(
    graph: GraphOrPath,
    path: str | os.PathLike[str],
    data: Any = None,
    steps: int = 3,
    optimizer: Optimizer = PLAIN_SGD,
    *,
    loss: Any = None,
    wrt: Any = None,
) -> None:
    """Train for a few steps, and write every output, gradient, updated weight and loss to a .npz golden file.

    data, steps, optimizer, loss and wrt are as in `wb.train`. `wb.compare(graph, path)` checks against the file.
    A training that is not ok raises WorkbenchError, and an earlier golden file stays as it was. No other
    kind of file is replaced.
    """
    graph = as_graph(graph, "save_golden")
    target, total = writable(path, _GOLDEN, graph.files), step_count(graph, data, steps)
    if target.suffix.lower() != ".npz":
        raise WorkbenchError(f"The name of a golden file ends in .npz, and {quoted(target.name)} does not.")

    def entries() -> Iterator[tuple[str, Array]]:
        done = 0
        for done, step in enumerate(training_steps(graph, batches(graph, data, total), optimizer, loss, wrt), 1):
            if not step.ok:
                raise WorkbenchError(f"No golden file was written: in iteration {done - 1}, {step.findings[0]}")
            if done == 1:
                settings = settings_array(optimizer, loss_of(step.trace), step.trained)
                yield from ((f"initial/{name}", graph.weights[name]) for name in step.weights)
            yield from ((f"{done - 1}/{key}", array) for key, array in _recorded(step))
        if done < (total or 1):
            raise WorkbenchError(
                f"No golden file was written: the data ran out after {done:,} of {total or 1:,} steps."
            )
        yield SETTINGS, settings  # Last, so that a file that has lost its end is refused.

    write_npz(target, entries())


def _recorded(step: TrainingStep) -> Iterator[tuple[str, Array]]:
    trace, graph = step.trace, step.trace.graph
    if (fuller := with_gradients_of(trace, graph.inputs)).ok:  # A label or a mask need not have one.
        trace = fuller
    computed = [name for name in graph.writer if trace.iterations(name) and isinstance(trace.value(name), np.ndarray)]
    yield from ((f"input/{name}", array) for name, array in trace.inputs.items())
    yield from ((f"output/{name}", trace.value(name)) for name in computed)
    yield "loss", trace.value(loss_of(trace))
    for name in (*graph.inputs, *computed, *step.trained):
        if (gradient := computed_gradient(trace, name, trace.iterations(name) - 1)) is not None:
            yield f"gradient/{name}", gradient
    yield from ((f"weight/{name}", array) for name, array in step.weights.items())


def loss_of(trace: Trace) -> str:
    assert trace.plan.backward is not None
    return trace.plan.backward.seeds[0]


def with_gradients_of(trace: Trace, tensors: Iterable[str]) -> Trace:
    """Training needs only the weights' gradients, and so leaves out the first layer's input gradient."""
    backward, limits = trace.plan.backward, trace.plan.limits
    assert backward is not None
    floats = [name for name in tensors if trace.iterations(name) and is_float(trace.plan.info(name).dtype)]
    if not (missing := [name for name in floats if (name, 0) not in backward.gradients]):
        return trace
    job = Job.of(trace.graph, trace.inputs, loss_of(trace), [*backward.wrt, *missing], None, limits)
    return run_job(replace(job, fed={**trace.recording.sources}, salt=trace.recording.salt))
