"""Running one firing: choosing a kernel, calling it, and turning whatever goes wrong into a finding."""

import traceback
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench.autodiff.operators import Deferred
from workbench.dims.inference import Inference
from workbench.dims.mismatches import explain
from workbench.dims.shapes import check_size, contradicts
from workbench.events import Candidate
from workbench.findings import Finding, Kind, Phase
from workbench.graph.iterations import Value, loop_role
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.values import as_operand
from workbench.ops.core import registry
from workbench.ops.core.backward import NoGradient
from workbench.ops.core.call import Call, Info, Mismatch, Unknown
from workbench.ops.core.custom import USER_DOMAIN
from workbench.ops.core.definition import Kernel
from workbench.ops.core.fallback import Fallback
from workbench.ops.core.registry import runs_inside
from workbench.ops.randomness import SEED_OF_THE_FIRING, salted_seed
from workbench.scheduler.foresight import foreseen
from workbench.scheduler.state import Firing
from workbench.text import count, listing, printable, quoted, shape_text
from workbench.trace.plan import Plan
from workbench.trace.recording import Recording

_Choice: TypeAlias = tuple[Call, Kernel | None, tuple[Candidate, ...]]


class Outcome(NamedTuple):
    """`results` has one entry per output, or is None if the node failed."""

    results: Sequence[Any] | None
    seconds: float = 0.0
    candidates: tuple[Candidate, ...] | None = None  # None if it came to no choice of kernel.
    finding: Finding | None = None
    inside: Sequence[Recording] = ()  # The runs of the graph inside the node,
    remarks: Sequence[Finding] = ()  # and what else was found there.


def recorded_outcome(recording: Recording, step: int) -> Outcome | None:
    """What a step gave. None if it failed."""
    firing, seconds, inside = recording.firings[step], recording.seconds[step], recording.inside.get(step, ())
    if firing is None or seconds is None:
        return None
    results = [value and as_operand(recording.kept(value)) for value in firing.writes]
    return Outcome(results, seconds, recording.candidates[step], None, inside, recording.found_inside.get(step, ()))


def node_with_bodies(node: Node) -> Node | None:
    """The node itself if the engine runs a graph inside it, or the forward node if it is the gradient of such a one."""
    if runs_inside(node):
        return node
    rule = node.attributes.get("rule") if node.domain == GRADIENT_DOMAIN else None
    if isinstance(rule, Deferred) and runs_inside(rule.forward) and registry.find(rule.forward).gradient is None:
        return rule.forward
    return None


class Executor:
    """A plan with the kernels that have been chosen for it. It is kept for later runs on the same shapes."""

    def __init__(self, plan: Plan, fallback: Fallback, fed: Collection[str]) -> None:
        self._fed = fed
        self.plan = plan
        self._fallback = fallback
        self._infer = Inference()
        self._choices: dict[Node, _Choice] = {}  # Those that need only the planned shapes.
        self._alike: dict[int, _Choice] = {}
        self.moved: dict[Node, slice] = {}  # For a node that only rearranges some of its operands: which.

    @cached_property
    def foreseen(self) -> Mapping[Phase, Sequence[Firing]] | None:
        """The firings of each pass, if the scheduler is not needed to tell."""
        firings, forward = foreseen(self.plan.full_graph, self._fed), len(self.plan.graph.nodes)
        return None if firings is None else {"forward": firings[:forward], "backward": firings[forward:]}

    def execute(
        self, firing: Firing, values: Sequence[Any], salt: str, edited: Collection[Value] = ()
    ) -> Outcome | None:
        """`values` are those that the firing reads. The results for `edited` will be replaced, so are not checked.

        None if the node has a graph inside, which is for the engine to run.
        """
        node, candidates = firing.node, None
        try:
            if (choice := self._choices.get(node)) is None:
                choice = self._as_for_an_alike_call(node)
            if choice is None:
                if node in self.plan.shapes.faults:  # The dims phase has reported it.
                    return Outcome(None)
                if node_with_bodies(node):
                    return None
                choice = self._choose(node, values)
            call, kernel, candidates = choice
            if kernel is None:
                return Outcome(None, 0.0, candidates, self._no_kernel(node, candidates))
            started = perf_counter()
            if salt or firing.iteration or node.domain:
                results = self._run_in_its_place(kernel, call, firing, values, salt)
            else:
                results = kernel.run(call, values)
            seconds = perf_counter() - started
        except Exception as error:  # Any error of a kernel is a fault to show, and the run stays open to inspection.
            return Outcome(None, 0.0, candidates, self.explained(node, values, error))
        if wrong := self.disagreement(firing, results, edited):
            text = f"went wrong: kernel {printable(kernel.name)} gave {wrong}."
            return Outcome(None, seconds, candidates, self.finding("kernel", node, text))
        return Outcome(results, seconds, candidates)

    def explained(self, node: Node, values: Sequence[Any], error: Exception) -> Finding:
        if isinstance(error, Mismatch):
            actual = Call(node, self._actual_infos(node, values), self._planned_outputs(node))
            return explain(self.plan.full_graph, self.plan.shapes.calls, actual, error)
        if isinstance(error, NoGradient):
            remedy = "Add one with wb.register(op, gradient=...), or choose a wrt that lies after it."
            return self.finding("unsupported", node, f"cannot be computed: {error}. {remedy}")
        operands = listing(_operand(value) for value in values if isinstance(value, np.ndarray))
        reason = printable(str(error).strip().partition("\n")[0].rstrip("."))
        text = f"raised {type(error).__name__}{f' on {operands}' if operands else ''}{f': {reason}' if reason else ''}."
        return self.finding("kernel", node, text, "".join(traceback.format_exception(error)))

    def _run_in_its_place(
        self, kernel: Kernel, call: Call, firing: Firing, values: Sequence[Any], salt: str
    ) -> Sequence[Any]:
        """Two kinds of node give something else each time: a Pop, and one that draws random numbers."""
        node = firing.node
        if node.is_own("Pop"):
            return kernel.run(call, [*values, firing.iteration])
        if (drawing := self._drawing.get(node)) is None:
            return kernel.run(call, values)
        token = SEED_OF_THE_FIRING.set(salted_seed(drawing, forward_iteration(firing), salt))
        try:
            return kernel.run(call, values)
        finally:
            SEED_OF_THE_FIRING.reset(token)

    @cached_property
    def _drawing(self) -> dict[Node, Node]:
        """A node that draws, or its gradient → the node whose seed it uses."""
        by_name = self.plan.graph.by_name
        pairs = ((node, by_name.get(node.origin or "", node)) for node in self.plan.full_graph.nodes)
        return {node: forward for node, forward in pairs if registry.find(forward).may_draw(forward)}

    def _as_for_an_alike_call(self, node: Node) -> _Choice | None:
        planned = self.plan.shapes.calls.get(node)
        if planned is None or (alike := self._alike.get(id(planned.outputs))) is None:  # They share that list.
            return None
        first, kernel, candidates = alike
        if first.node in self.moved:
            self.moved[node] = self.moved[first.node]
        choice = self._choices[node] = planned, kernel, candidates
        return choice

    def _choose(self, node: Node, values: Sequence[Any]) -> _Choice:
        planned, operator = self.plan.shapes.calls.get(node), registry.find(node)
        if operator.moves and operator.foldable:
            self.moved[node] = slice(None if operator.moves == "all" else 1)
        if node.domain == GRADIENT_DOMAIN and planned is None:  # Its one kernel takes whatever comes.
            call = Call(node, ())
            self._choices[node] = call, *registry.choose(call, operator.kernels)
            return self._choices[node]
        is_forward, built_in = node.name in self.plan.graph.by_name, registry.find_built_in(node)
        kernels = (operator if is_forward else built_in).kernels + self._fallback.kernels(node)
        if planned is not None and planned.concrete:
            with suppress(Unknown):  # Then the choice depends on a value.
                kernel, candidates = registry.choose(planned, kernels)
                if kernel is not None:
                    self._choices[node] = planned, kernel, candidates
                    # The user's kernels and the fallbacks may tell alike nodes apart, so they are asked for each.
                    if kernels[0] is kernel and kernel in built_in.kernels:
                        self._alike[id(planned.outputs)] = self._choices[node]
                return planned, kernel, candidates
        if is_forward and loop_role(node) is None:
            call = self._infer(node, self._actual_infos(node, values))
            check_size(call, self.plan.limits)
        else:
            call = Call(node, self._actual_infos(node, values), self._planned_outputs(node))
        return call, *registry.choose(call, kernels)

    def _actual_infos(self, node: Node, values: Sequence[Any]) -> Sequence[Info | None]:
        if loop_role(node):
            return [Info.of(value) for value in values if value is not None][:1]
        return [Info.of(value) if name else None for name, value in zip(node.reads, values, strict=True)]

    def _planned_outputs(self, node: Node) -> list[Info]:
        return [self.plan.info(name) for name in node.outputs]

    def disagreement(self, firing: Firing, results: Sequence[Any], edited: Collection[Value]) -> str | None:
        """Later nodes were planned for the inferred shapes, so a result of another shape must not pass."""
        # One of ONNX's operators may have optional outputs that a node leaves out.
        if len(results) < len(firing.writes) or (
            len(results) > len(firing.writes) and firing.node.domain == USER_DOMAIN
        ):
            return f"{count(len(results), 'result')} for {count(len(firing.writes), 'output')}"
        for index, value in enumerate(firing.writes):
            if value is not None and isinstance(result := results[index], np.ndarray) and value not in edited:
                shape, dtype, _ = self.plan.infos[value[0]]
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
        return self.finding("unsupported", node, f"has no kernel for {operator}: {tried}. {remedy}")

    def finding(self, kind: Kind, node: Node, predicate: str, details: str = "") -> Finding:
        origin = self.plan.graph.by_name.get(node.origin or "")
        subject = f"The gradient of {origin.title}" if origin else node.title
        return Finding(kind, "error", f"{subject} {predicate}{node.made_at}", (origin or node).name, details=details)


def forward_iteration(firing: Firing) -> int:
    """Which firing of its node it is, or for a gradient, which firing of the forward node it belongs to."""
    node = firing.node
    return int(node.attributes.get("iteration", 0)) if node.domain == GRADIENT_DOMAIN else firing.iteration


def _operand(array: Any) -> str:
    return f"{shape_text(array.shape)} {array.dtype}"
