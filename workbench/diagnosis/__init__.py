"""Findings that come from reading the values of a trace."""

from workbench.diagnosis.health.checkup import gradient_health
from workbench.diagnosis.nonfinite.report import blame_nonfinite
from workbench.findings import Finding, Phase
from workbench.trace.trace import Trace


def diagnose(trace: Trace, phase: Phase) -> list[Finding]:
    """Called when a pass has ended, whether it finished or stalled."""
    is_whole = phase == "backward" and trace.recording.scope is None  # One run of a body has a part of each gradient.
    return [*blame_nonfinite(trace, phase), *(gradient_health(trace) if is_whole else ())]
