"""A dump's tensors are reshaped to fit the subject's. That must not hide a node whose fault is its shape."""

from typing import Any

import numpy as np

from workbench.compare import tolerance as rules
from workbench.compare.difference import measure
from workbench.compare.reference import Counterpart, Reference
from workbench.graph.order import reachable
from workbench.runners.standalone import standalone
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.trace.trace import Trace


def restore_shapes(trace: Trace, reference: Reference, culprit: str | None) -> bool:
    """If the culprit is right on operands of the reference's own shapes, gives those back, and says so."""
    graph, reshaped = trace.graph, reference.reshaped
    node = graph.by_name.get(culprit or "")
    if node is None or not (changed := [name for name in node.reads if (name, 0) in reshaped]):
        return False

    def theirs(name: str) -> Any:
        counterpart = reference.counterparts.get((name, 0))
        return reshaped.get((name, 0), counterpart and counterpart.load())

    def reshaped_operands(name: str) -> list[str]:
        return [read for read in graph.writer[name].reads if (read, 0) in reshaped] if name in graph.writer else []

    given = {name: array for name in node.reads if (array := theirs(name)) is not None}
    if not all(name in given or trace.iterations(name) for name in node.reads if name):
        return False
    part = standalone(trace, [node], given)
    fed = {name: given[name] if name in given else trace.value(name) for name in part.inputs}
    if any(name not in fed or fed[name].dtype != trace.value(name).dtype for name in changed):
        return False
    alone, result = run_job(Job.of(part, fed, False, None, None, trace.plan.limits)), node.outputs[0]
    expected = reference.unreached.get(result, theirs(result))
    if not (alone.iterations(result) and isinstance(expected, np.ndarray) and expected.dtype.kind != "O"):
        return False
    if measure(alone.value(result), expected).relative > rules.relative_tolerance(rules.grain_of(expected)):
        return False
    for name in reachable(changed, reshaped_operands):
        reference.counterparts[name, 0] = Counterpart.of(reference.counterparts[name, 0].name, reshaped.pop((name, 0)))
    return True
