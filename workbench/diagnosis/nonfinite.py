"""The node at which a NaN or Inf in a result began."""

from workbench.findings import Finding, Phase
from workbench.graph.loops import Value
from workbench.graph.order import reachable
from workbench.text import quoted
from workbench.trace.trace import Trace


def blame_nonfinite(trace: Trace, phase: Phase) -> list[Finding]:
    recording, plan = trace._recording, trace._plan
    results = set(plan.graph.output_tensors)
    if phase == "backward" and plan.backward:
        results = {name for value, name in plan.backward.gradients.items() if value[0] in plan.backward.wrt}
    spoiled = sorted(value for value in recording.nonfinite if value[0] in results)
    if not spoiled or not trace.ok:
        return []

    def step(value: Value) -> int:
        return recording.written_at(value[0])[value[1]]

    def causes(value: Value) -> list[Value]:
        firing = recording.steps[step(value)].firing
        return [read for read in (firing.reads if firing else ()) if read and read in recording.nonfinite]

    tensor, _ = min(reachable(spoiled, causes), key=step)
    node = plan.program.writer[tensor]
    message = f"{quoted(spoiled[0][0])} holds NaN or Inf, which starts at {node.title}.{node.made_at}"
    return [Finding("nonfinite", "error", message, node.origin or node.name, tensor, phase)]
