"""Following a NaN or Inf into the If, Loop, Scan or function that it came out of."""

from dataclasses import replace

from workbench.findings import Finding
from workbench.graph.control import place_inside, seen_from_outside
from workbench.trace.recording import Recording


def traced_inside(recording: Recording, finding: Finding) -> Finding:
    """If a NaN or Inf is blamed on a node with a graph inside, the same finding with the inner node that made it."""
    node = recording.plan.graph.by_name.get(finding.node or "")
    if finding.kind != "nonfinite" or node is None:
        return finding
    for step in recording.written_at(finding.tensor or ""):
        runs = list(enumerate(recording.inside.get(step, ())))
        for iteration, run in reversed(runs) if step in recording.differentiated.values() else runs:
            for inner in run.findings(run.head):
                made_there = inner.node is not None or inner.tensor in run.plan.graph.weights
                if inner.kind == "nonfinite" and inner.severity == "error" and made_there:
                    message = seen_from_outside(inner, node, place_inside(node, run.plan.graph, iteration)).message
                    if finding.severity != "error":
                        message += " A node outside absorbs it, so the results may be wrong though they are finite."
                    return replace(finding, message=message)
    return finding


def is_meant_inside(recording: Recording, step: int) -> bool:
    """Whether a step ran bodies, none of which found fault with the infinities that left it."""
    found = (event.finding for run in recording.inside.get(step, ()) for event in run.found)
    return step in recording.inside and not any(f.kind == "nonfinite" and f.severity == "error" for f in found)
