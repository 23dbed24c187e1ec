"""Running a placement. The engine is the usual one; it is handed the outcomes that onnxruntime has computed."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from workbench.errors import WorkbenchError
from workbench.events import Candidate
from workbench.findings import Finding
from workbench.ops.core.ort import Refused
from workbench.planning.placement.backend import ONNXRUNTIME
from workbench.planning.placement.sessions import Sessions
from workbench.runtime.executor import Outcome
from workbench.runtime.inputs.given import fed_inputs
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.scheduler.state import Firing
from workbench.text import printable, quoted, shape_text
from workbench.trace.recording import Recording
from workbench.trace.trace import Trace

_CHOICE = (Candidate(ONNXRUNTIME, True, "the placement put the node there"),)


def with_inputs(job: Job, inputs: Any) -> Job:
    """Other values in the same shapes. Other shapes could need a broadcast or a rank that a backend lacks."""
    fed, planned = fed_inputs(job.graph, inputs), job.sources
    for name, value in fed.items():
        shape, expected = getattr(value, "shape", None), getattr(planned.get(name), "shape", None)
        if shape != expected:
            raise WorkbenchError(
                f"The placement was made for {quoted(name)} as {shape_text(expected)}, not {shape_text(shape)}. "
                "Call wb.place with these inputs."
            )
    overridden = {name: value for name, value in job.fed.items() if name not in job.graph.inputs}
    return replace(job, fed=overridden | fed, generated=())


def run_placed(job: Job, on_onnxruntime: Collection[tuple[str, int]]) -> Trace:
    """`on_onnxruntime` holds (node, iteration). Every other firing runs as in a plain run."""
    sessions = Sessions(job.plan())

    def supply(firing: Firing, recording: Recording) -> Outcome | None:
        is_placed = (firing.node.name, firing.iteration) in on_onnxruntime
        return (
            _outcome(sessions, firing, [read and recording.load(read) for read in firing.reads]) if is_placed else None
        )

    return run_job(job, supply=supply)


def _outcome(sessions: Sessions, firing: Firing, values: list[Any]) -> Outcome:
    node = firing.node
    try:
        return Outcome(*sessions.run(node, values), _CHOICE)
    except Refused as refused:
        message = f"{node.title} failed on onnxruntime: {printable(str(refused))}.{node.made_at}"
        return Outcome(None, 0.0, _CHOICE, Finding("kernel", "error", message, node.origin or node.name))
