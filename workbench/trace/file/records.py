"""What a trace file may hold. Reading one builds these classes and no others.

Files name them and their fields, so neither may be renamed, and a new field needs a default.
"""

import dataclasses
from typing import Any, NamedTuple, NoReturn

import onnx

from workbench import events
from workbench.autodiff.emitting import BackwardPass
from workbench.findings import Finding
from workbench.graph.graph import Declaration, Graph
from workbench.graph.node import Node
from workbench.limits import Limits
from workbench.ops.core.backward import NoGradient
from workbench.scheduler.orders import Order

FORMAT, VERSION = "wbtrace", 2
MANIFEST, SEQUENCES = "trace.json", "sequences.json"
MOST_JSON_BYTES = 2**30
"""In one part. A run of a million nodes takes about half of that."""
FREE_BYTES = 2**24  # A larger part may not unpack to more than this many times its size:
MOST_EXPANSION = 200  # The events of a real run unpack to about 10 times theirs.


@dataclasses.dataclass(frozen=True, repr=False)
class Unsaved:
    """Stands for an attribute that was code, such as a gradient rule. `results` are the inputs that a rule serves."""

    kind: str
    results: tuple[int, ...] = ()

    def run(self, values: object) -> NoReturn:
        raise NoGradient("a saved trace holds its results, and not its rule")

    def __repr__(self) -> str:
        return f"<{self.kind}, not saved>"


class Typed(NamedTuple):
    """What the dims phase decided about one tensor."""

    shape: tuple[int | str | None, ...] | None
    dtype: Any
    axes: tuple[str | None, ...] | None
    elements: tuple[Any, ...] | None = None  # Those of a small tensor that were known before the run.


_CLASSES = [getattr(events, name) for name in events.__all__]
_CLASSES += [BackwardPass, Declaration, Finding, Graph, Limits, Node, Order, Typed, Unsaved]
RECORDS: dict[str, Any] = {record.__name__: record for record in _CLASSES}
PROTOS: dict[str, Any] = {proto.__name__: proto for proto in (onnx.FunctionProto, onnx.ModelProto, onnx.TypeProto)}


def fields_of(record: Any) -> dict[str, Any]:
    """Name → type, in order."""
    if dataclasses.is_dataclass(record):
        return {field.name: field.type for field in dataclasses.fields(record)}
    return dict(record.__annotations__)
