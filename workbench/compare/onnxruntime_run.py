"""onnxruntime as the reference, with its optimisations off and every tensor as an output."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.compare.reference import Counterpart, Reference
from workbench.errors import WorkbenchError
from workbench.events import KernelChosen
from workbench.formats.onnx.save import save
from workbench.graph.dtypes import is_ordinary
from workbench.graph.graph import Graph
from workbench.graph.node import EMPTY, OWN_DOMAIN, Node
from workbench.ops.core.custom import USER_DOMAIN
from workbench.ops.core.ort import has_onnxruntime
from workbench.runners.standalone import standalone
from workbench.text import printable
from workbench.trace.recording import Recording
from workbench.trace.trace import Trace


def of_onnxruntime(subject: Trace) -> Reference:
    if not has_onnxruntime():
        raise WorkbenchError("Comparing against onnxruntime needs it installed: pip install onnxruntime")
    graph = subject.graph
    reference = Reference("onnxruntime", "onnxruntime did not give it")
    reference.shared_weights = frozenset((name, 0) for name in graph.weights)
    reference.reasons = {
        node.name: "onnxruntime has no such operator" for node in graph.nodes if _is_ours(subject, node)
    }
    reference.reasons |= {
        node.name: "onnxruntime has no backward pass" for node in subject.plan.passes.get("backward", ())
    }
    for step, firing in enumerate(subject.recording.firings[: subject.step + 1]):
        if firing and _used_onnxruntime(subject.recording, step):
            reference.unchecked[firing.node.name] = "onnxruntime ran it on both sides"
    ran = [node for node in graph.nodes if any(name and subject.iterations(name) for name in node.outputs)]
    part = standalone(subject, [node for node in ran if node.name not in reference.reasons])
    wanted = tuple(name for name in part.writer if _can_be_returned(subject.value(name)))
    for name in part.writer.keys() - wanted:
        reference.reasons[part.writer[name].name] = f"onnxruntime cannot hand {subject.value(name).dtype} to NumPy"
    if not wanted:
        return reference
    feeds = {name: subject.value(name) for name in part.inputs}
    try:
        results = _run(replace(part, outputs=wanted, aliases=EMPTY), feeds)
    except WorkbenchError:
        raise
    except Exception as error:  # Its errors share no base class.
        reason = str(error).strip().partition("\n")[0].rpartition(" : ")[2].rpartition("failed:")[2]
        reference.problems.append(f"onnxruntime cannot run this graph: {printable(reason.strip().rstrip('.'))}.")
        return reference
    given = {**feeds, **dict(zip(wanted, results, strict=True))}
    reference.counterparts = {
        (name, 0): Counterpart.of(name, array) for name, array in given.items() if name not in part.cuts
    }
    return reference


def _run(graph: Graph, feeds: dict[str, Any]) -> list[Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    # Through a file, because a model past 2 GB cannot be passed as bytes.
    with tempfile.TemporaryDirectory(prefix="workbench-") as folder:
        save(graph, path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        results: list[Any] = session.run(list(graph.outputs), feeds)
        del session  # It may hold the file open.
    return results


def _is_ours(trace: Trace, node: Node) -> bool:
    """The other nodes are then given our results for it."""
    in_a_loop = not trace.plan.streams.isdisjoint(node.outputs)
    return in_a_loop or node.domain == OWN_DOMAIN or node.domain == USER_DOMAIN


def _used_onnxruntime(recording: Recording, step: int) -> bool:
    """Whether the node of a step, or one inside it, had no kernel but onnxruntime's."""
    chosen = (event.kernel for event in recording.events(step) if isinstance(event, KernelChosen))
    inside = recording.inside.get(step, ())
    return "onnxruntime" in chosen or any(
        _used_onnxruntime(run, at) for run in inside for at in range(len(run.firings))
    )


def _can_be_returned(value: Any) -> bool:
    """NumPy's own types are all that onnxruntime hands back."""
    return (
        not isinstance(value, np.ndarray)
        or value.dtype == object
        or (is_ordinary(value.dtype) and value.dtype.kind != "V")
    )
