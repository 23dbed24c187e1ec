"""`wb.check_gradients`: every gradient rule on the path, set against finite differences of its own node.

A difference over the whole model would say only that something is wrong, and would cross the kinks of every Relu.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.diagnosis.nonfinite.elements import index_text
from workbench.findings import Finding
from workbench.gradcheck.probe import CannotProbe, Probe
from workbench.gradcheck.trial import Trial
from workbench.graph.dtypes import FLOAT32
from workbench.graph.graph import Graph
from workbench.graph.loops import loop_role
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.ops.core import registry
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.scheduler.state import Firing
from workbench.text import count, names, number, quoted
from workbench.trace.trace import Trace

_MOST_LISTED = 10


class GradientCheck:
    """The result of `wb.check_gradients`.

    findings: a `gradient` error for each operator whose rule is wrong, and then the errors of the run itself.
    checked: the names of the nodes whose rule agrees with finite differences.
    skipped: node name → why it could not be judged.
    """

    def __init__(self, graph: Graph, findings: Sequence[Finding], checked: Sequence[str], skipped: Mapping[str, str]):
        self._name = graph.name
        self.findings, self.checked, self.skipped = list(findings), list(checked), dict(skipped)

    @property
    def ok(self) -> bool:
        """Whether no rule is wrong or missing. A check that had to skip every node is not ok."""
        return not self.findings and bool(self.checked or not self.skipped)

    @property
    def culprit(self) -> str | None:
        """The node at which the backward pass first goes wrong, or None."""
        return self.findings[0].node if self.findings else None

    def __repr__(self) -> str:
        verdict = "ok" if self.ok else "not ok"
        lines = [f"Gradients of {quoted(self._name)}: {verdict}; right at {count(len(self.checked), 'node')}"]
        lines += map(str, self.findings[:_MOST_LISTED])
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            by_reason.setdefault(reason, []).append(name)
        return "\n".join([*lines, *(f"skipped {names(nodes)}: {reason}" for reason, nodes in by_reason.items())])


def check_gradients(
    graph: Graph,
    inputs: Any = None,
    backward: Any = True,
    wrt: Any = None,
    *,
    dims: Mapping[str, int] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> GradientCheck:
    """Find the node whose gradient rule is wrong. The arguments are those of `wb.run`.

    Each node between `wrt` and the outputs is run alone on the values that it had, in float64 if its kernel allows,
    and its rule is set against finite differences. Elements at a kink, such as a Relu at 0, are left out.
    """
    trace = run_job(
        Job.of(graph, inputs, True if backward is None or backward is False else backward, wrt, dims, limits)
    )
    checked, skipped, wrong = [], {}, dict[tuple[str, str], list[Node]]()
    messages: dict[Node, str] = {}
    with np.errstate(all="ignore"):
        for node, firings in _on_the_path(trace).items():
            try:
                failure = _first_failure(trace, firings)
                if failure and (node.domain, node.op) not in wrong:
                    messages[node] = _message(*failure)
            except CannotProbe as reason:
                skipped[node.name] = str(reason)
                continue
            if failure:
                wrong.setdefault((node.domain, node.op), []).append(node)
            else:
                checked.append(node.name)
    findings = [_finding(messages[nodes[0]], nodes) for nodes in wrong.values()]
    errors = [finding for finding in trace.findings if finding.severity == "error"]
    return GradientCheck(graph, [*findings, *errors], checked, skipped)


def _on_the_path(trace: Trace) -> dict[Node, list[Firing]]:
    """The nodes that pass a gradient on, in the order of the backward pass, with the firings that succeeded."""
    recording, backward = trace.recording, trace.plan.backward
    assert backward is not None
    origins = (trace.graph.by_name[str(node.origin)] for node in backward.nodes if node.domain == GRADIENT_DOMAIN)
    firings: dict[Node, list[Firing]] = {node: [] for node in origins if loop_role(node) is None}
    for firing, _ in recording.steps:
        if firing and firing.node in firings:
            writes = [value for value in firing.writes if value and value in backward.gradients]
            if writes and all(len(recording.written_at(name)) > iteration for name, iteration in writes):
                firings[firing.node].append(firing)
    return {node: list(dict.fromkeys([*every[-1:], *every[:1]])) for node, every in firings.items() if every}


def _first_failure(trace: Trace, firings: Sequence[Firing]) -> tuple[Probe, Trial] | None:
    """Raises CannotProbe if the rule is not found wrong, but some input could not be judged."""
    backward, doubt = trace.plan.backward, None
    assert backward is not None
    for firing in firings:
        operands = {read[0]: trace.recording.load(read) for read in firing.reads if read}
        outputs = [value[0] for value in firing.writes if value and value in backward.gradients]
        for read in dict.fromkeys(firing.reads):
            if read and read in backward.gradients and getattr(operands[read[0]], "size", None) != 0:
                try:
                    if failure := _judged(_probes(trace, firing.node, operands, read[0], outputs)):
                        return failure
                except CannotProbe as reason:
                    doubt = reason
    if doubt:
        raise doubt
    return None


def _probes(
    trace: Trace, node: Node, operands: Mapping[str, Any], tensor: str, outputs: Sequence[str]
) -> Iterator[Probe]:
    """In float64 if the kernel that ran takes it, and then with the coarse steps that float32 allows."""
    if not isinstance(operands[tensor], np.ndarray):
        raise CannotProbe("it reads a sequence or an optional")

    def probe(operands: Mapping[str, Any], wide: bool) -> Probe:
        return Probe(trace.graph, node, operands, tensor, outputs, trace.plan.limits, wide=wide)

    def kernel(run: Trace) -> str | None:
        return next((candidate.kernel for candidate in run.kernels(node.name) if candidate.matches), None)

    try:
        wide = probe(operands, wide=True)
        if registry.find(node) is registry.find_built_in(node) or kernel(wide.first_run) == kernel(trace):
            yield wide
    except CannotProbe:
        pass
    as_it_ran = probe(operands, wide=False)
    as_it_ran.coarsest = min(as_it_ran.coarsest, FLOAT32, key=lambda dtype: dtype.itemsize)
    yield as_it_ran


def _judged(probes: Iterator[Probe]) -> tuple[Probe, Trial] | None:
    """A rule is wrong only if it is also wrong beside the point: at a tie, any of several slopes may be given."""
    random = np.random.default_rng(0)
    for probe in probes:
        if (at_the_point := Trial(probe, random, shaken=False)).verdict == "right":
            return None
        if (beside_it := Trial(probe, random, shaken=True)).verdict == "right":
            return None
        if beside_it.verdict == "wrong":
            return probe, at_the_point if at_the_point.verdict == "wrong" else beside_it
    raise CannotProbe("it is not smooth and finite at enough of its values")


def _message(probe: Probe, trial: Trial) -> str:
    slope = trial.wrong_slope()
    return (
        f"The gradient rule of {probe.node.title} is wrong. The slope of {quoted(slope.output)}"
        f"{index_text(slope.position)} in {quoted(probe.tensor)}{index_text(slope.input)} is {number(slope.measured)} "
        f"by finite differences, but the rule gives {number(slope.by_rule)}."
    )


def _finding(message: str, nodes: Sequence[Node]) -> Finding:
    first, *others = nodes
    also = f" It is also wrong at {names(node.name for node in others)}." if others else ""
    remedy = " Replace it with wb.register(op, gradient=...)."
    return Finding("gradient", "error", message + also + remedy + first.made_at, first.name, phase="backward")
