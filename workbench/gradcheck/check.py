"""`wb.check_gradients`: every gradient rule on the path, set against finite differences of its own node.

A difference over the whole model would say only that something is wrong, and would cross the kinks of every Relu.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from workbench.findings import Finding
from workbench.formats.onnx.load import GraphOrPath, as_graph
from workbench.gradcheck.differences import CannotProbe, Point, Probe, Trial, is_float_array
from workbench.graph.dtypes import FLOAT32, read_only
from workbench.graph.graph import Graph
from workbench.graph.iterations import loop_role
from workbench.graph.nesting import all_nodes
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.ops.core import registry
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.scheduler.state import Firing
from workbench.text import count, names, quoted
from workbench.trace.trace import Trace

_MOST_LISTED = 10
_FURTHER_OUT = 2.5, -2.5, 7.5, -7.5  # A clip, a Huber loss or a relu6 changes its formula beyond the generated inputs.
_FLAT = 1e-3  # Out there a kernel may round a slope below this away, as 1 + tanh(x) does.
_MOST_GROUPS = 8  # A node with more operands has them checked several at a time, as each run reads them all.


class GradientCheck:
    """The result of `wb.check_gradients`.

    findings: a `gradient` error for each operator whose rule is wrong, and then the errors of the run itself.
    checked: the names of the nodes whose rule agrees with finite differences.
    skipped: node name → why it could not be judged.
    """

    def __init__(self, graph: Graph, findings: Sequence[Finding], checked: Sequence[str], skipped: Mapping[str, str]):
        self._name = graph.name
        self.findings, self.checked, self.skipped = list(findings), list(checked), dict(skipped)
        self._missed_a_users_rule = any(_is_the_users(graph.by_name[name]) for name in skipped)

    @property
    def ok(self) -> bool:
        """Whether no rule is wrong or missing. To have checked no node, or skipped a user's rule, is not ok."""
        return bool(self.checked) and not self.findings and not self._missed_a_users_rule

    @property
    def culprit(self) -> str | None:
        """The node at which the backward pass first goes wrong, or None."""
        return self.findings[0].node if self.findings else None

    def __repr__(self) -> str:
        verdict = "ok" if self.ok else "not ok"
        lines = [f"Gradients of {quoted(self._name)}: {verdict}; right at {count(len(self.checked), 'node')}"]
        lines += map(str, self.findings[:_MOST_LISTED])
        if not (self.checked or self.skipped or self.findings):
            lines.append("No gradient passes through a node, so there was nothing to check.")
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            by_reason.setdefault(reason, []).append(name)
        return "\n".join([*lines, *(f"skipped {names(nodes)}: {reason}" for reason, nodes in by_reason.items())])


def check_gradients(
    graph: GraphOrPath,
    inputs: Any = None,
    backward: Any = True,
    wrt: Any = None,
    *,
    dims: Mapping[str, int] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> GradientCheck:
    """Find the node whose gradient rule is wrong. The arguments are those of `wb.run`.

    Each node between `wrt` and the outputs is run alone on the values that it had, in float64 if its kernel allows,
    and its rule is set against finite differences. Elements at a kink, such as a Relu at 0, are left out. With no
    inputs given, a node is also tried with its operands negated and enlarged, where it is defined.
    """
    graph = as_graph(graph, "check_gradients")
    trace = run_job(
        Job.of(graph, inputs, True if backward is None or backward is False else backward, wrt, dims, limits)
    )
    checked, skipped, wrong = [], {}, dict[tuple[str, str], tuple[str, list[Node]]]()
    seen: set[tuple[str, str]] = set()  # A built-in rule is tried elsewhere once.
    with np.errstate(all="ignore"):
        for node, firings in _on_the_path(trace).items():
            key = node.domain, node.op
            elsewhere_too = inputs is None and (key not in seen or _is_the_users(node))
            seen.add(key)
            try:
                if (complaint := _complaint(trace, firings, elsewhere_too=elsewhere_too)) is None:
                    checked.append(node.name)
                elif key in wrong:
                    wrong[key][1].append(node)
                else:
                    wrong[key] = complaint(), [node]
            except CannotProbe as reason:
                skipped[node.name] = str(reason)
    errors = [finding for finding in trace.findings if finding.severity == "error"]
    findings = [*(_finding(*each) for each in wrong.values()), *errors]
    return GradientCheck(graph, findings, checked, skipped)


def _on_the_path(trace: Trace) -> dict[Node, list[Firing]]:
    """The nodes that pass a gradient on, in the order of the backward pass, with the firings that succeeded."""
    recording, backward = trace.recording, trace.plan.backward
    assert backward is not None
    origins = (trace.graph.by_name[str(node.origin)] for node in backward.nodes if node.domain == GRADIENT_DOMAIN)
    firings: dict[Node, list[Firing]] = {node: [] for node in origins if loop_role(node) is None}
    for firing in recording.firings:
        if firing and firing.node in firings:
            writes = [value for value in firing.writes if value and value in backward.gradients]
            if writes and all(len(recording.written_at(name)) > iteration for name, iteration in writes):
                firings[firing.node].append(firing)
    return {node: list(dict.fromkeys([*every[-1:], *every[:1]])) for node, every in firings.items() if every}


def _complaint(trace: Trace, firings: Sequence[Firing], *, elsewhere_too: bool) -> Callable[[], str] | None:
    """What to say if a node's rule is wrong. Raises CannotProbe if it is not, but some input could not be judged."""
    backward, doubt, judged = trace.plan.backward, None, False
    assert backward is not None
    for firing in firings:
        operands = {read[0]: trace.recording.load(read) for read in firing.reads if read}
        outputs = [value[0] for value in firing.writes if value and value in backward.gradients]
        point = Point(trace, firing.node, operands, outputs)
        reads = (read[0] for read in dict.fromkeys(firing.reads) if read and read in backward.gradients)
        tensors = [name for name in reads if getattr(operands[name], "size", None) != 0]
        for group in (tensors[start::_MOST_GROUPS] for start in range(min(len(tensors), _MOST_GROUPS))):
            try:
                wrong, judged = _wrong_trial(point, group), True
            except CannotProbe as reason:
                wrong, doubt = None, reason
            if elsewhere_too and not wrong:
                wrong = _wrong_elsewhere(point, group, tensors)
            if wrong:
                return wrong.complaint
    if elsewhere_too and (inner := _complaint_inside(trace, firings[0].node)):
        return inner
    if doubt or not judged:
        raise doubt or CannotProbe("its operands are empty")
    return None


def _wrong_elsewhere(point: Point, group: Sequence[str], tensors: Sequence[str]) -> Trial | None:
    """With the operands that are being checked negated, then the others, then all; and then with the first enlarged."""

    def wrong_at(chosen: Sequence[str], peak: float | None = None) -> Trial | None:
        arrays = {name: point.operands[name] for name in chosen}
        if all(map(is_float_array, arrays.values())):
            for name, x in arrays.items():
                arrays[name] = read_only(np.asarray(-x if peak is None else x / (np.abs(x).max() or 1) * peak, x.dtype))
            with suppress(CannotProbe):  # It is not defined there.
                return _wrong_trial(point._replace(operands={**point.operands, **arrays}), group)
        return None

    others = [name for name in tensors if name not in group]
    negated = map(wrong_at, [group, others, tensors] if others else [group])
    enlarged = (trial for peak in _FURTHER_OUT if (trial := wrong_at(group, peak)) and trial.error > _FLAT)
    return next(filter(None, negated), None) or next(enlarged, None)


def _complaint_inside(trace: Trace, node: Node) -> Callable[[], str] | None:
    """Other values at the input of a body need not reach its nodes, so each of those is tried too."""
    runs = trace.iterations_inside(node.name)
    for inside in (trace.inside(node.name, at) for at in {0, runs - 1} if runs):
        for part, firings in _on_the_path(inside).items() if inside.plan.backward else ():
            with suppress(CannotProbe):
                if complaint := _complaint(inside, firings, elsewhere_too=True):
                    text = f"So is that of {part.title} inside it. {complaint()}"
                    return partial(str, text)
    return None


def _wrong_trial(point: Point, tensors: Sequence[str]) -> Trial | None:
    """A rule is wrong only if it is also wrong beside the point: at a tie, any of several slopes may be given."""
    if not all(is_float_array(point.operands[name]) for name in tensors):
        raise CannotProbe("it reads a sequence or an optional")
    random = np.random.default_rng(1)  # Not the seed of generated inputs, which the steps would then follow.
    for probe in _probes(point, tensors):
        if (at_the_point := Trial(probe, random, shaken=False)).verdict == "right":
            return None
        if (beside_it := Trial(probe, random, shaken=True)).verdict == "right":
            return None
        if beside_it.verdict == "wrong":
            return at_the_point if at_the_point.verdict == "wrong" else beside_it
    raise CannotProbe("it is not smooth and finite at enough of its values")


def _probes(point: Point, tensors: Sequence[str]) -> Iterator[Probe]:
    """In float64 if the kernel that ran takes it, and then with the coarse steps that float32 allows."""

    def kernel(run: Trace) -> str | None:
        return next((candidate.kernel for candidate in run.kernels(point.node.name) if candidate.matches), None)

    with suppress(CannotProbe):
        wide = Probe(point, tensors, wide=True)
        if not _is_the_users(point.node) or kernel(wide.first_run) == kernel(point.trace):
            yield wide
    as_it_ran = Probe(point, tensors, wide=False)
    as_it_ran.itemsize = min(as_it_ran.itemsize, FLOAT32.itemsize)
    yield as_it_ran


def _is_the_users(node: Node) -> bool:
    """Whether `wb.register` has changed its operator, or one inside it."""
    return any(registry.find(part) is not registry.find_built_in(part) for part in all_nodes([node]))


def _finding(complaint: str, nodes: Sequence[Node]) -> Finding:
    first, *others = nodes
    also = f" It is also wrong at {names(node.name for node in others)}." if others else ""
    remedy = " Replace it with wb.register(op, gradient=...)."
    message = f"The gradient rule of {first.title} is wrong. {complaint}{also}{remedy}{first.made_at}"
    return Finding("gradient", "error", message, first.name, phase="backward")
