"""A trace in a few lines of text."""

from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.events import Finished, Stalled
from workbench.findings import Phase
from workbench.text import count, listing, names, quoted, shape_text

if TYPE_CHECKING:
    from workbench.trace.trace import Trace

_MOST_FINDINGS_SHOWN = 10


def summary(trace: "Trace") -> str:
    findings = trace.findings
    verdict = "not ok" if not trace.ok else f"paused at step {trace.step}" if trace.paused else "ok"
    lines = [f"Run of {quoted(trace.graph.name)}: {verdict}"]
    for phase, (progress, firings, seconds) in passes(trace).items():
        lines.append(f"  {phase}: {progress} after {count(firings, 'firing')}, {seconds * 1000:,.1f} ms in kernels")
    if trace.generated:
        lines.append(f"  generated inputs: {listing(_described(name, trace.value(name)) for name in trace.generated)}")
    if trace.edited:
        lines.append(f"  set by hand: {names(trace.edited)}")
    if outputs := trace.outputs:
        lines.append(f"  outputs: {listing(_described(*output) for output in outputs.items())}")
    lines += map(str, findings[:_MOST_FINDINGS_SHOWN])
    if len(findings) > _MOST_FINDINGS_SHOWN:
        lines.append(f"and {count(len(findings) - _MOST_FINDINGS_SHOWN, 'more finding')}")
    return "\n".join(lines)


def passes(trace: "Trace") -> dict[Phase, tuple[str, int, float]]:
    """For each pass that started: "finished", "stalled" or "paused", its firings, and its seconds in kernels."""
    result: dict[Phase, tuple[str, int, float]] = {}
    remarks = (event for step, events in trace.recording.remarks.items() if step <= trace.step for event in events)
    endings = {event.phase: type(event).__name__.lower() for event in remarks if isinstance(event, Finished | Stalled)}
    for phase in list(trace.plan.passes)[: len(endings) + 1]:
        seconds = [trace.recording.seconds[step] or 0.0 for step, _ in trace._fired(phase)]
        result[phase] = endings.get(phase, "paused"), len(seconds), sum(seconds)
    return result


def _described(name: str, value: Any) -> str:
    what = f"{shape_text(value.shape)} {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    return f"{quoted(name)} {what}"
