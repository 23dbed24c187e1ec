"""The other side of a comparison, whatever it came from, laid out along the subject's values."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.compare.rows import Match, Skipped
from workbench.compare.scales import Scale
from workbench.graph.dtypes import DType
from workbench.graph.loops import Value
from workbench.trace.trace import Trace


class Counterpart(NamedTuple):
    """`load` gives the array, which a trace may keep on disk. `grain` is the coarsest type that it came through."""

    name: str
    load: Callable[[], Any]
    matched_by: Match = "name"
    grain: DType | None = None

    @staticmethod
    def of(name: str, array: Any) -> "Counterpart":
        return Counterpart(name, lambda: array)


@dataclass(eq=False)
class Reference:
    """counterparts: by the subject's values, of either pass.

    absent: why a value has no counterpart. reasons: the same, for the nodes with a reason of their own.
    unchecked: node → why its agreement with its counterpart would prove nothing.
    unused: what the reference holds and the subject does not.
    more_outputs: those of its outputs that the subject does not have.
    shared_weights: the subject's weights that it has too.
    reshaped: the arrays of a dump that were reshaped to fit, as they came.
    unreached: those for tensors that the subject never computed.
    scales: for the subject's integer tensors that are compared as floats.
    in_place: whether it was dumped from memory that later nodes may have written over.
    """

    title: str
    absent: str
    counterparts: dict[Value, Counterpart] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)
    unused: list[Skipped] = field(default_factory=list)
    more_outputs: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shared_weights: frozenset[Value] = frozenset()
    reshaped: dict[Value, Any] = field(default_factory=dict)
    unreached: dict[str, Any] = field(default_factory=dict)
    scales: dict[Value, Scale] = field(default_factory=dict)
    in_place: bool = False
    trace: Trace | None = None

    def as_compared(self, value: Value, array: Any) -> Any:
        """One of the subject's arrays, as floats if it has a scale."""
        scale = self.scales.get(value)
        return scale.as_floats(array) if scale and array is not None else array


def unfinished(trace: Trace, side: str) -> list[str]:
    """A sentence on why a run did not reach its end, or none. NaN is a value like any other here."""
    errors = [finding for finding in trace.findings if finding.severity == "error"]
    if faults := [finding for finding in errors if finding.kind not in ("nonfinite", "gradient")]:
        return [f"The {side} has a fault: {faults[0].message}"]
    return [f"The {side} is paused at step {trace.step}. Resume its debugger first."] if trace.paused else []
