"""The places at which non-finite values begin, and the walk back to them."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.diagnosis.nonfinite.elements import Index, first_index, lines_up, nonfinite_elements, operands_of, spread
from workbench.findings import Finding
from workbench.graph.dtypes import Array, float_limits, is_float
from workbench.graph.graph import Graph, derived
from workbench.graph.iterations import Value
from workbench.graph.order import reachable
from workbench.graph.wiring import seen_from_outside
from workbench.ops.core import registry
from workbench.scheduler.state import Firing
from workbench.trace.recording import Recording


@dataclass(frozen=True, slots=True, eq=False)
class Origin:
    """Some elements of a value that were not inherited as they are. `firing` is None for a value that was given."""

    value: Value
    firing: Firing | None
    index: Index  # The first of them.
    elements: int


class Walk:
    """From non-finite results back along the non-finite operands, latest firing first, so each is visited once.

    faults: where a non-finite value was made of finite ones, or was given, and not on purpose.
    turns: where an infinity became something worse: a NaN, a positive one, or a gradient.
    """

    def __init__(self, recording: Recording, results: Iterable[Value]) -> None:
        self._recording = recording
        self._toward: dict[Value, Value | None] = {}
        self._pending: dict[Value, Array] = {}
        self._queue: list[tuple[int, Value]] = []
        self.faults: list[Origin] = []
        self.turns: list[Origin] = []
        for value in results:
            if (mask := nonfinite_elements(recording, value)) is not None:
                self._reach(value, mask, None)
        while self._queue:
            value = heapq.heappop(self._queue)[1]
            self._visit(value, self._pending.pop(value))
        self.faults.reverse()
        self.turns.reverse()

    def __contains__(self, value: Value) -> bool:
        return value in self._toward

    def path(self, value: Value) -> list[Value]:
        """From a value that was reached to a result."""
        path = [value]
        while following := self._toward[path[-1]]:
            path.append(following)
        return path

    def _reach(self, value: Value, mask: Array, reader: Value | None) -> None:
        if value not in self._toward:
            self._toward[value] = reader
            heapq.heappush(self._queue, (-step_of(self._recording, value), value))
        self._pending[value] = self._pending.get(value, False) | mask

    def _visit(self, value: Value, chosen: Array) -> None:
        recording = self._recording
        firing = maker(recording, value)
        inherited, causes = spread(recording, firing, value, chosen) if firing else (np.zeros_like(chosen), {})
        if fault := fault_among(recording, value, chosen & ~inherited):
            self.faults.append(fault)
        if firing and causes and (turned := self._turned(firing, value, inherited, causes)).any():
            self.turns.append(_origin(recording, value, turned))
        for cause, mask in causes.items():
            self._reach(cause, mask, value)

    def _turned(self, firing: Firing, value: Value, inherited: Array, causes: dict[Value, Array]) -> Array:
        recording = self._recording
        array, operands = recording.numbers(value), [recording.numbers(cause)[mask] for cause, mask in causes.items()]
        if any(np.isnan(operand).any() for operand in operands):
            return np.zeros((), bool)
        if (nans := inherited & np.isnan(array)).any():
            return np.asarray(nans)
        if firing.node.origin and all(recording.plan.primal(name) == name for name, _ in causes):
            return inherited
        return np.asarray(inherited & (array > 0) & all((operand < 0).all() for operand in operands))


def step_of(recording: Recording, value: Value) -> int:
    return recording.written_at(value[0])[value[1]]


def was_edited(recording: Recording, value: Value) -> bool:
    return any((edit.tensor, edit.iteration) == value for edit in recording.edits)


def maker(recording: Recording, value: Value) -> Firing | None:
    """None for an input, a weight, or a value that was set by hand."""
    return None if was_edited(recording, value) else recording.maker(value)


def fault_inside(recording: Recording, value: Value) -> Finding | None:
    """For a result of an If, a Loop or a function: the first NaN or Inf that left its body, as seen from outside."""
    step = step_of(recording, value)
    if (firing := recording.firings[step]) is None:
        return None
    node = recording.plan.graph.by_name.get(firing.node.origin or "", firing.node)
    runs = recording.inside.get(step, ())
    for run in reversed(runs) if firing.node.origin else runs:
        for finding in run.findings(run.head):
            if (finding.kind, finding.severity) == ("nonfinite", "error"):
                return seen_from_outside(finding, node, run.plan.graph, run.scope.iteration if run.scope else None)
    return None


def fault_among(recording: Recording, value: Value, born: Array) -> Origin | None:
    """Of the elements that became non-finite in this value, those that are no deliberate infinity."""
    if not born.any():
        return None
    wrong = born & ~(np.isinf(recording.numbers(value)) & _deliberate(recording, value, born))
    return _origin(recording, value, wrong) if wrong.any() else None


def _origin(recording: Recording, value: Value, mask: Array) -> Origin:
    return Origin(value, maker(recording, value), first_index(mask), int(np.count_nonzero(mask)))


def _deliberate(recording: Recording, value: Value, born: Array) -> Any:
    """Which infinities of a value are meant, as one flag or a mask."""
    graph, array, firing = recording.plan.graph, recording.numbers(value), maker(recording, value)
    if firing is None:
        name = value[0]
        is_stored = name in graph.weights and recording.sources[name] is graph.weights[name]
        if is_stored and (name in graph.constants or array.size == 1):
            return True
        return (array < 0) & ((is_stored and _is_used_as_a_mask(graph, name)) or not array[np.isfinite(array)].any())
    if recording.inside.get(step_of(recording, value)):  # The runs inside it have judged their own results.
        return fault_inside(recording, value) is None
    if firing.node.origin:
        return False
    if any(map(_holds_infinity, firing.node.attributes.values())):
        return True
    return (array < 0) & _overflowed_mask(recording, firing, born)


def _is_used_as_a_mask(graph: Graph, name: str) -> bool:
    """Whether it is only added or chosen from, be it after some slicing."""

    def handed_on(tensor: str) -> Iterable[str]:
        return (
            out for node in graph.readers.get(tensor, ()) if registry.find(node).may_give_view for out in node.outputs
        )

    uses = (registry.find(node) for tensor in reachable([name], handed_on) for node in graph.readers.get(tensor, ()))
    return all(use.may_give_view or use.shape_only or use.chooses or use.symbol == "+" for use in uses)


def _holds_infinity(attribute: Any) -> bool:
    if isinstance(attribute, float) or (isinstance(attribute, tuple) and attribute and type(attribute[0]) is float):
        attribute = np.asarray(attribute)
    return isinstance(attribute, np.ndarray) and is_float(attribute.dtype) and bool(np.isinf(attribute).any())


def _overflowed_mask(recording: Recording, firing: Firing, born: Array) -> Any:
    """Exporters mask with the lowest float, or a large constant. Adding to it, or narrowing it, gives -Inf."""
    operator = registry.find(firing.node)
    if not (operator.symbol or operator.hands_on) or not lines_up(recording, firing, born.shape):
        return False
    operands = [operand for operand in operands_of(recording, firing) if operand is not None]
    masked: Any = False
    for operand in operands:
        if is_float(operand.dtype):
            masked = masked | (np.abs(operand) == float_limits(operand.dtype).max)
    if operator.hands_on and is_float(operands[0].dtype):
        scalars = _scalar_magnitudes(recording.plan.graph)
        masked = masked | np.isin(np.abs(operands[0].astype(np.float64)), scalars)
    return masked


@derived
def _scalar_magnitudes(graph: Graph) -> Array:
    stored = [*graph.weights.values(), *(node.attributes.get("value") for node in graph.nodes if not node.reads)]
    scalars = (item for item in stored if isinstance(item, np.ndarray) and item.size == 1 and is_float(item.dtype))
    return np.unique([abs(float(item.item())) for item in scalars])
