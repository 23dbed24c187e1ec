"""The node at which a NaN or Inf began, and why, in words.

One that reaches an output or a wanted gradient is an error. One that is absorbed on the way is a warning if it changed
the result without a trace, and nothing if it is a mask or was discarded.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from workbench.autodiff.expansion import Expansion
from workbench.autodiff.operators import SEED
from workbench.diagnosis.nonfinite.elements import (
    Index,
    first_index,
    index_text,
    lines_up,
    nonfinite_elements,
    operands_of,
    spread,
)
from workbench.diagnosis.nonfinite.origins import Origin, Walk, fault_among, fault_inside, maker, step_of, was_edited
from workbench.findings import Finding, Phase, Severity
from workbench.graph.dtypes import Array, float_limits, is_float
from workbench.graph.graph import Graph, derived
from workbench.graph.iterations import Value
from workbench.graph.nesting import bodies_of
from workbench.graph.node import Node
from workbench.graph.order import sources_of
from workbench.graph.values import SharedSequence
from workbench.ops.core import registry
from workbench.ops.core.definition import zero_gradient
from workbench.scheduler.state import Firing
from workbench.text import count, listing, names, number, printable, quoted
from workbench.trace.recording import Recording
from workbench.trace.trace import Trace

_MOST_WARNINGS = 5


def blame_nonfinite(trace: Trace, phase: Phase) -> list[Finding]:
    recording = trace.recording
    unseen = [(name, 0) for name in _may_go_unseen(trace.graph) if name in recording.sources]
    if not recording.nonfinite and all(nonfinite_elements(recording, value) is None for value in unseen):
        return []
    if any(event.finding.kind == "nonfinite" and event.finding.severity == "error" for event in recording.found):
        return []  # The gradients of a spoiled forward pass say nothing new.
    with np.errstate(all="ignore"):
        blame = _Blame(trace, phase)
        return [*blame.error(), *blame.warnings()]


def could_not_generate(condition: str, inputs: Sequence[str]) -> str:
    return f"Could not generate inputs on which {condition}, so the model may be right. Feed {names(inputs)}."


@derived
def _may_go_unseen(graph: Graph) -> list[str]:
    """The engine checks only what nodes compute. It misses an output that is a source, and what a decision swallows."""
    operators = {node: registry.find_built_in(node) for node in graph.nodes}
    deciding = (node for node, each in operators.items() if each.kernels and each.gradient in (None, zero_gradient))
    compared = (name for node in deciding if not operators[node].shape_only for name in node.inputs)
    return [name for name in dict.fromkeys([*graph.output_tensors, *graph.inputs, *compared]) if name in graph.sources]


class _Blame:
    def __init__(self, trace: Trace, phase: Phase) -> None:
        self._recording, self._plan, self._phase = trace.recording, trace.plan, phase
        results = trace.graph.output_tensors
        if phase == "backward" and (backward := self._plan.backward):
            wrt = set(backward.wrt)
            results = tuple(name for value, name in backward.gradients.items() if value[0] in wrt)
        self._results = [(name, at) for name in results for at in range(len(self._recording.written_at(name)))]
        self._walk = Walk(self._recording, self._results)
        # Whether it is an overflow → the values after which no node absorbs such a fault unnoticed.
        self._harmless = {True: set[Value](), False: set[Value]()}

    def error(self) -> Iterator[Finding]:
        walk = self._walk
        origins = walk.faults or self._harmful(walk.turns)
        if not origins:
            return
        origin = origins[0]
        path = walk.path(origin.value)
        text = self._what_happened(origin)
        if not walk.faults and not fault_inside(self._recording, origin.value):
            text += " The infinity itself is deliberate."
        if self._phase == "backward":
            text += self._branch_not_taken(origin)
        if len(path) > 1:
            text += f" It reaches {self._title(path[-1])}."
        first = self._node(origin)
        others = dict.fromkeys(node.title for node in map(self._node, walk.faults) if node and node is not first)
        if others:
            text += f" More comes from {listing(others, most=4)}."
        yield self._finding("error", origin, text, path)

    def warnings(self) -> list[Finding]:
        recording, found, seen = self._recording, list[Finding](), set[Node | Value]()
        for value in sorted(self._spoiled, key=lambda value: (step_of(recording, value), value)):
            firing = maker(recording, value)
            if value in self._walk or (self._plan.phase_of(firing.node) if firing else "forward") != self._phase:
                continue
            born = nonfinite_elements(recording, value)
            assert born is not None
            if firing:
                born = born & ~spread(recording, firing, value, born).inherited
            origin = fault_among(recording, value, born)
            if origin and (culprit := self._node(origin) or value) not in seen and (finding := self._absorbed(origin)):
                seen.add(culprit)
                found.append(finding)
                if len(found) == _MOST_WARNINGS:
                    break
        return found

    def _harmful(self, turns: Sequence[Origin]) -> Sequence[Origin]:
        """Only deliberate infinities reach the results. An output may hold those, as masked logits do."""
        if nans := [turn for turn in turns if np.isnan(self._recording.numbers(turn.value)[turn.index])]:
            return nans
        if self._phase == "backward":
            return [turn for turn in turns if turn.firing and turn.firing.node.origin]
        positive = (np.isposinf(self._recording.numbers(value)).any() for value in self._results if value in self._walk)
        return turns if any(positive) else ()

    def _absorbed(self, origin: Origin) -> Finding | None:
        overflow = origin.firing is not None and _reason_for(self._recording, origin).overflow
        made = self._recording.numbers(origin.value)[origin.index]
        # The logarithm of 0 and 1 is a common way to build a mask. Gradients of Relu and Where discard by design.
        if not overflow and (made == -np.inf or self._phase == "backward"):
            return None
        for path, absorber in self._absorbers(origin.value, self._harmless[overflow]):
            operator, has_branches = registry.find(absorber), len(bodies_of(absorber)) > 1
            if overflow or not (operator.guard or operator.moves or has_branches):
                absorber = self._plan.graph.by_name.get(absorber.origin or "", absorber)
                text = f"{self._what_happened(origin)} {absorber.title} absorbs it, so the results may be wrong"
                return self._finding("warning", origin, f"{text} though they are finite.", path)
        return None

    def _absorbers(self, start: Value, searched: set[Value]) -> Iterator[tuple[list[Value], Node]]:
        """The nodes at which a non-finite value ends, nearest first, each with the way there.

        A search that runs to its end adds its values to `searched`, so that the next need not pass them again.
        """
        before: dict[Value, Value | None] = {start: None}
        queue = [start]
        for value in queue:
            for firing in self._readers.get(value, ()):
                writes = [write for write in firing.writes if write]
                spoiled = [write for write in writes if write in self._recording.nonfinite]
                if writes and not spoiled:
                    path = [writes[0], value]
                    while earlier := before[path[-1]]:
                        path.append(earlier)
                    yield path[::-1], firing.node
                fresh = [write for write in spoiled if write not in before and write not in searched]
                before |= dict.fromkeys(fresh, value)
                queue += fresh
        searched.update(queue)

    @cached_property
    def _spoiled(self) -> set[Value]:
        """The computed values that hold a NaN or Inf, and the sources whose own may have had an effect."""
        recording = self._recording
        makers = (maker(recording, value) for value in recording.nonfinite)
        read = {read[0] for firing in makers if firing for read in firing.reads if read}
        sources = [(name, 0) for name in {*read, *_may_go_unseen(self._plan.graph)} if name in recording.sources]
        return recording.nonfinite | {value for value in sources if nonfinite_elements(recording, value) is not None}

    @cached_property
    def _readers(self) -> dict[Value, list[Firing]]:
        readers: dict[Value, list[Firing]] = {}
        for firing in self._recording.firings:
            for read in firing.reads if firing else ():
                if firing and read and read in self._spoiled:
                    readers.setdefault(read, []).append(firing)
        return readers

    def _what_happened(self, origin: Origin) -> str:
        recording, (name, iteration) = self._recording, origin.value
        array = recording.numbers(origin.value)
        made = number(float(array[origin.index]))
        place = f" at {index_text(origin.index)}" if origin.index else ""
        if name in self._plan.streams:
            place += f" in iteration {iteration}"
        if origin.elements > 1:
            place += f" (the first of {count(origin.elements, 'such element')} among {array.size:,})"
        if isinstance(recording.kept(origin.value), SharedSequence):
            place = " in one of its items"
        if was_edited(recording, origin.value):
            return f"{quoted(name)} was set by hand, and holds {made}{place}."
        if origin.firing is None:
            readers = listing((node.title for node in self._plan.graph.readers.get(name, ())), most=3)
            read = f" It is read by {readers}." if readers and name in self._plan.graph.weights else ""
            return f"The {self._plan.graph.source_title(name)} holds {made}{place}.{read}"
        if inside := fault_inside(recording, origin.value):
            return inside.message + "." * (not inside.message.endswith("."))
        node = self._node(origin)
        subject = (node or origin.firing.node).title
        if self._plan.phase_of(origin.firing.node) == "backward":
            subject = f"The gradient of {node.title if node else quoted(self._plan.primal(name))}"
        return f"{subject} made {made}{place}: {_reason_for(recording, origin).text}."

    def _branch_not_taken(self, origin: Origin) -> str:
        """For a forward value that was absorbed, and that a gradient rule reads all the same."""
        if origin.firing is None or self._plan.phase_of(origin.firing.node) == "backward":
            return ""
        for _, absorber in self._absorbers(origin.value, set()):
            if registry.find(absorber).chooses:
                return (
                    f" That is in the branch not taken by {absorber.title}, so the output is fine, but the backward "
                    "pass still computes with it. Make the operand safe before this node too."
                )
        return " The outputs do not show it, but the backward pass computes with it."

    def _title(self, result: Value) -> str:
        if self._phase == "backward":
            return f"the gradient of {quoted(self._plan.primal(result[0]))}"
        graph = self._plan.graph
        return f"the output {quoted(graph.outputs[graph.output_tensors.index(result[0])])}"

    def _node(self, origin: Origin) -> Node | None:
        """The forward node that answers for an origin."""
        node = origin.firing.node if origin.firing else self._plan.full_graph.writer.get(origin.value[0])
        return node and self._plan.graph.by_name.get(node.origin or node.name)

    def _finding(self, severity: Severity, origin: Origin, text: str, path: Sequence[Value]) -> Finding:
        node, generated = self._node(origin), self._recording.generated
        if node and generated and (guesses := sorted(sources_of(self._plan.graph, node.reads).intersection(generated))):
            if severity == "error" and origin.firing and _reason_for(self._recording, origin).outside_domain:
                text = f"{could_not_generate(f'{node.title} is defined', guesses)} {text}"
            else:
                text += " The inputs were generated, so real ones may not cause this."
        tensors = tuple(dict.fromkeys(name for name, _ in path))
        made_at = node.made_at if node and origin.firing else ""
        name = node.name if node else None
        (tensor, iteration), message = origin.value, text + made_at
        is_sequence = isinstance(self._recording.kept(origin.value), SharedSequence)
        element = None if is_sequence else tuple(map(int, origin.index))
        inner = fault_inside(self._recording, origin.value) if node and origin.firing else None
        return Finding(
            "nonfinite",
            severity,
            message,
            name,
            tensor,
            self._phase,
            tensors,
            element=element,
            iteration=iteration,
            inside=inner.inside if inner else (),
        )


class _Reason(NamedTuple):
    text: str
    overflow: bool = False
    outside_domain: bool = False


def _reason_for(recording: Recording, origin: Origin) -> _Reason:
    firing, result = origin.firing, recording.numbers(origin.value)
    assert firing is not None
    node, operands = firing.node, operands_of(recording, firing)
    if node.is_own(SEED):
        return _Reason("the seed that was given holds it")
    aligned = lines_up(recording, firing, result.shape)
    reason = _explain(node, operands, result, origin.index if aligned else None, origin.index)
    if isinstance(rule := node.attributes.get("rule"), Expansion):
        reason = _within_rule(rule, operands, result, origin.index if aligned else None) or reason
    described = [
        f"{quoted(read[0])} {_described(operand, result, origin.index if aligned else None)}"
        for read, operand in dict(zip(firing.reads, operands, strict=True)).items()
        if read and _holds_numbers(operand) and operand.size
    ]
    return reason._replace(text=f"{reason.text}, where {listing(described)}") if described else reason


def _within_rule(rule: Expansion, operands: Sequence[Any], result: Array, index: Index | None) -> _Reason | None:
    """Runs a gradient rule again, for the first of its steps that made a value worse than its operands."""
    values = rule.every_value(operands)
    for call, _ in rule.steps:
        inputs, output = [values[name] for name in call.node.inputs], values[call.node.outputs[0]]
        if not is_float(output.dtype) or np.isfinite(output).all():
            continue
        at = index if index is not None and output.shape == result.shape else None
        at = first_index(~np.isfinite(output)) if at is None else at
        aligned = registry.find(call.node).elementwise
        seen = [_at(item, output, at) if aligned else item for item in inputs if item is not None]
        if _badness(output[at]) > max(map(_badness, seen), default=0):
            reason = _explain(call.node, inputs, output, at if aligned else None, at)
            return reason._replace(text=f"in its rule, {reason.text}")
    return None


def _holds_numbers(operand: object) -> TypeGuard[Array]:
    return isinstance(operand, np.ndarray) and operand.dtype.kind not in "OUSc"


def _badness(values: Any) -> int:
    return 2 if np.isnan(values).any() else int(np.isinf(values).any())


def _at(operand: Array, result: Array, index: Index) -> float:
    return float(np.broadcast_to(operand, result.shape)[index])


def _described(operand: Array, result: Array, index: Index | None) -> str:
    if index is not None:
        return f"is {number(_at(operand, result, index))}"
    low, high = float(operand.min()), float(operand.max())
    return f"is {number(low)}" if low == high or np.isnan(low) else f"runs from {number(low)} to {number(high)}"


def _explain(node: Node, operands: Sequence[Any], result: Array, aligned: Index | None, index: Index) -> _Reason:
    operator, made = registry.find(node), float(result[index])
    arrays = [operand for operand in operands if _holds_numbers(operand)]
    too_large = f"overflows {result.dtype}, whose largest value is {float(float_limits(result.dtype).max):g}"
    if aligned is not None and arrays and node.body is None:
        values = [_at(array, result, aligned) for array in arrays]
        terms = list(map(number, values))
        formula = f" {operator.symbol} ".join(terms) if operator.symbol else f"{printable(node.op)}({', '.join(terms)})"
        if known := operator.domain_error and operator.domain_error(*values):
            return _Reason(f"{formula} is {known}", outside_domain=True)
        if np.isfinite(values).all() and (np.isinf(made) or operator.hands_on):  # Some 8-bit floats overflow to NaN.
            return _Reason(f"{formula} {too_large}", overflow=True)
        return _Reason(f"{formula} is {'undefined' if np.isnan(made) else number(made)}")
    if known := operator.nonfinite_cause and operator.nonfinite_cause(*arrays):
        return _Reason(known)
    if any(map(_badness, arrays)):
        return _Reason("it computes with an infinity")
    if any(not array.size for array in arrays[:1]):
        return _Reason("its operand is empty")
    if not node.reads:
        return _Reason("the constant holds it")
    # Of a foreign operator's -Inf nothing is known: it may well be a mask.
    if made == np.inf or (made == -np.inf and registry.find_built_in(node).kernels):
        return _Reason(f"the result {too_large}", overflow=True)
    return _Reason("all its operands are finite")
