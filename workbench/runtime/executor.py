"""Running one firing: choosing a kernel, calling it, and turning whatever goes wrong into a finding."""

import traceback
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from workbench.autodiff.operators import Deferred
from workbench.dims.inference import Inference
from workbench.dims.mismatches import explain
from workbench.dims.shapes import check_size, contradicts
from workbench.events import Candidate
from workbench.findings import Finding, Kind
from workbench.graph.loops import Value, loop_role
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.ops.core import registry
from workbench.ops.core.backward import NoGradient
from workbench.ops.core.call import Call, Info, Mismatch, Unknown
from workbench.ops.core.control import runs_inside
from workbench.ops.core.custom import USER_DOMAIN
from workbench.ops.core.definition import Kernel
from workbench.ops.core.fallback import Fallback
from workbench.scheduler.state import Firing
from workbench.text import count, listing, printable, quoted, shape_text
from workbench.trace.plan import Plan
from workbench.trace.recording import Recording
from workbench.trace.store import Store


class Outcome(NamedTuple):
    """`results` has one entry per output, or is None if the node failed."""

    results: Sequence[Any] | None
    seconds: float = 0.0
    candidates: tuple[Candidate, ...] | None = None  # None if it came to no choice of kernel.
    finding: Finding | None = None
    inside: Sequence[Recording] = ()  # The runs of the graph inside the node,
    remarks: Sequence[Finding] = ()  # and what else was found there.


class Shared(NamedTuple):
    """What a run has in common with the runs inside its nodes."""

    store: Store
    infer: Inference
    iterations: Counter[Hashable] | None = None  # How often each loop has gone round. None in the outermost run.


def node_with_bodies(node: Node) -> Node | None:
    """The node itself if the engine runs a graph inside it, or the forward node if it is the gradient of such a one."""
    if runs_inside(node):
        return node
    rule = node.attributes.get("rule") if node.domain == GRADIENT_DOMAIN else None
    if isinstance(rule, Deferred) and runs_inside(rule.forward) and registry.find(rule.forward).gradient is None:
        return rule.forward
    return None


class Executor:
    def __init__(self, plan: Plan, shared: Shared | None = None) -> None:
        self._plan = plan
        self._shared = shared or Shared(Store(plan.limits, plan.graph), Inference())
        self._fallback = plan.graph.remember("fallback", lambda: Fallback(plan.graph))
        self._infer = self._shared.infer
        self._alike: dict[Hashable, tuple[Kernel, tuple[Candidate, ...]]] = {}

    def execute(
        self, firing: Firing, values: Sequence[Any], edited: Collection[Value], runs: Sequence[Recording] = ()
    ) -> Outcome:
        """`values` are those that the firing reads. The results for `edited` will be replaced, so are not checked.

        For the gradient of a node with a graph inside, `runs` are those of the forward pass.
        """
        node = firing.node
        if node in self._plan.shapes.faults:  # The dims phase has reported it.
            return Outcome(None)
        candidates = None
        try:
            choice = self._plan.choices.get(node)
            if choice is None and (forward := node_with_bodies(node)):
                return self._inside(firing, forward, values, edited, runs)
            call, kernel, candidates = choice or self._choose(node, values)
            if kernel is None:
                return Outcome(None, 0.0, candidates, self._no_kernel(node, candidates))
            started = perf_counter()
            results = _quietly(kernel, call, [*values, firing.iteration] if node.is_own("Pop") else values)
            seconds = perf_counter() - started
        except Mismatch as mismatch:
            actual = Call(node, self._actual_infos(node, values), self._planned_outputs(node))
            finding = explain(self._plan.full_graph, self._plan.shapes.calls, actual, mismatch)
            return Outcome(None, 0.0, candidates, finding)
        except NoGradient as error:
            remedy = "Add one with wb.register(op, gradient=...), or choose a wrt that lies after it."
            return Outcome(
                None, 0.0, candidates, self._finding("unsupported", node, f"cannot be computed: {error}. {remedy}")
            )
        except Exception as error:  # Any error of a kernel is a fault to show, and the run stays open to inspection.
            return Outcome(None, 0.0, candidates, self._raised(node, values, error))
        if wrong := self._disagreement(firing, results, edited):
            text = f"went wrong: kernel {printable(kernel.name)} gave {wrong}."
            return Outcome(None, seconds, candidates, self._finding("kernel", node, text))
        return Outcome(results[: len(node.outputs)], seconds, candidates)

    def _inside(
        self, firing: Firing, forward: Node, values: Sequence[Any], edited: Collection[Value], runs: Sequence[Recording]
    ) -> Outcome:
        from workbench.runtime.frames import Bodies  # It starts engines, which need this module.

        node, bodies = firing.node, Bodies(forward, self._shared, self._plan.limits)
        outcome = bodies.forward(values) if forward is node else bodies.backward(node.attributes["rule"], values, runs)
        if outcome.results is not None and (wrong := self._disagreement(firing, outcome.results, edited)):
            return outcome._replace(results=None, finding=self._finding("shape", node, f"gave {wrong}."))
        return outcome

    def _choose(self, node: Node, values: Sequence[Any]) -> tuple[Call, Kernel | None, tuple[Candidate, ...]]:
        planned = self._plan.shapes.calls.get(node)
        key = planned and (signature := planned.signature()) and (signature, *[info.shape for info in planned.outputs])
        if planned and (alike := self._alike.get(key)):
            choice = self._plan.choices[node] = planned, *alike
            return choice
        is_forward, built_in = node.name in self._plan.graph.by_name, registry.find_built_in(node)
        kernels = (registry.find(node) if is_forward else built_in).kernels + self._fallback.kernels(node)
        if planned is not None and planned.concrete:
            try:
                kernel, candidates = registry.choose(planned, kernels)
                if kernel is not None:
                    self._plan.choices[node] = planned, kernel, candidates
                # The user's kernels and the fallbacks may tell alike nodes apart, so they are asked for each.
                if key and kernel is not None and kernels[0] is kernel and kernel in built_in.kernels:
                    self._alike[key] = kernel, candidates
                return planned, kernel, candidates
            except Unknown:  # The choice depends on a value.
                pass
        if is_forward and loop_role(node) is None:
            call = self._infer(node, self._actual_infos(node, values))
            check_size(call, self._plan.limits)
        else:
            call = Call(node, self._actual_infos(node, values), self._planned_outputs(node))
        return call, *registry.choose(call, kernels)

    def _actual_infos(self, node: Node, values: Sequence[Any]) -> Sequence[Info | None]:
        if loop_role(node):
            return [Info.of(value) for value in values if value is not None][:1]
        return [Info.of(value) if name else None for name, value in zip(node.reads, values, strict=True)]

    def _planned_outputs(self, node: Node) -> list[Info]:
        return [self._plan.info(name) for name in node.outputs]

    def _disagreement(self, firing: Firing, results: Sequence[Any], edited: Collection[Value]) -> str | None:
        """Later nodes were planned for the inferred shapes, so a result of another shape must not pass."""
        # One of ONNX's operators may have optional outputs that a node leaves out.
        if len(results) < len(firing.writes) or (
            len(results) > len(firing.writes) and firing.node.domain == USER_DOMAIN
        ):
            return f"{count(len(results), 'result')} for {count(len(firing.writes), 'output')}"
        for index, value in enumerate(firing.writes):
            if value is not None and isinstance(result := results[index], np.ndarray) and value not in edited:
                shape, dtype, _ = self._plan.infos[value[0]]
                if (dtype is not None and result.dtype != dtype) or (
                    result.shape != shape and contradicts(result.shape, shape)
                ):
                    return f"{_operand(result)} for {quoted(value[0])}, which must be {shape_text(shape)} {dtype}"
        return None

    def _no_kernel(self, node: Node, candidates: Sequence[Candidate]) -> Finding:
        operator = printable(f"{node.domain}.{node.op}" if node.domain else node.op)
        tried = "; ".join(printable(str(candidate)) for candidate in candidates) or "none is registered"
        domain = f", domain={quoted(node.domain)}" if node.domain else ""
        remedy = f"Add one with wb.register({quoted(node.op)}, kernel=...{domain})."
        return self._finding("unsupported", node, f"has no kernel for {operator}: {tried}. {remedy}")

    def _raised(self, node: Node, values: Sequence[Any], error: Exception) -> Finding:
        operands = listing(_operand(value) for value in values if isinstance(value, np.ndarray))
        reason = printable(str(error).strip().partition("\n")[0].rstrip("."))
        text = f"raised {type(error).__name__}{f' on {operands}' if operands else ''}{f': {reason}' if reason else ''}."
        return self._finding("kernel", node, text, "".join(traceback.format_exception(error)))

    def _finding(self, kind: Kind, node: Node, predicate: str, details: str = "") -> Finding:
        origin = self._plan.graph.by_name.get(node.origin or "")
        subject = f"The gradient of {origin.title}" if origin else node.title
        return Finding(kind, "error", f"{subject} {predicate}{node.made_at}", (origin or node).name, details=details)


@np.errstate(all="ignore")
def _quietly(kernel: Kernel, call: Call, values: Sequence[Any]) -> Sequence[Any]:
    return kernel.run(call, values)


def _operand(array: Any) -> str:
    return f"{shape_text(array.shape)} {array.dtype}"
