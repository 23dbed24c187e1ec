"""Gradient health: the `gradient` warnings that follow a backward pass.

Each says where the trouble begins. A cause hides its consequences: behind a layer of dead units, no parameter is
reported for having no gradient.
"""

from itertools import islice

import numpy as np

from workbench.diagnosis.health.drift import drifts
from workbench.diagnosis.health.flow import Flow
from workbench.diagnosis.health.parameters import constant_sum, starved_parameters
from workbench.diagnosis.health.units import dead_units
from workbench.findings import Finding
from workbench.trace.trace import Trace

_MOST_OF_A_KIND = 3


def gradient_health(trace: Trace) -> list[Finding]:
    backward = trace.plan.backward
    spoiled = any(finding.severity == "error" and finding.phase != "backward" for finding in trace.findings)
    if backward is None or spoiled or trace.graph.nested:  # One run of a body shows only a part of a gradient.
        return []
    flow = Flow(trace, backward)
    with np.errstate(all="ignore"):
        if finding := constant_sum(flow):
            return [finding]
        causes = [*drifts(flow), *islice(dead_units(flow), _MOST_OF_A_KIND)]
        return [*causes, *islice(starved_parameters(flow, is_explained=bool(causes)), _MOST_OF_A_KIND)]
