"""One operator applied to named tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.text import printable, quoted

if TYPE_CHECKING:
    from workbench.graph.graph import Graph

OWN_DOMAIN = "workbench"
"""Operators that ONNX lacks: the loop nodes, Detach, and the helpers that gradients are made of."""

GRADIENT_DOMAIN = "workbench.grad"
"""Nodes that compute the gradient of one forward node."""

EMPTY: Mapping[Any, Any] = MappingProxyType({})


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    """A node of a graph.

    name: unique in its graph.
    op, domain, opset: the ONNX operator.
    inputs, outputs: tensor names; "" stands for an optional one that is left out.
    attributes: numbers, strings, tuples of those, and arrays.
    source: the line of the user's code that made the node, if known.
    origin: for a node of the backward pass, the forward node that it belongs to.
    """

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=lambda: EMPTY)
    domain: str = ""
    opset: int = 1
    source: str | None = None
    origin: str | None = None
    # The rest is internal.
    captures: tuple[str, ...] = ()  # Outer tensors that a branch or loop body reads.
    metadata: Mapping[str, str] = field(default_factory=lambda: EMPTY)  # The exporter's, kept as it came.
    picks: Mapping[int, int] = field(default_factory=lambda: EMPTY)  # Input → the one loop iteration that it reads.
    body: "Graph | None" = None  # The small graph that this node stands for.
    calls_function: bool = False  # It calls a local function of the file, which is then its `body`.
    overload: str = ""  # Which of several local functions of one name.
    doc: str = ""

    @property
    def reads(self) -> tuple[str, ...]:
        """Every tensor that must exist before the node runs, by position."""
        return self.inputs + self.captures

    @property
    def title(self) -> str:
        """How a message names it."""
        return f"{printable(self.op)} {quoted(self.name)}"

    @property
    def made_at(self) -> str:
        """The closing sentence of a message about this node, with a leading space, or nothing."""
        return f" Made at {printable(self.source)}" if self.source else ""

    def is_own(self, op: str) -> bool:
        """Whether it is this one of the operators that ONNX lacks."""
        return self.op == op and self.domain == OWN_DOMAIN

    def __reduce__(self) -> Any:
        return as_plain_data(self)

    def __repr__(self) -> str:
        return printable(f"<{self.title}: {', '.join(self.inputs)} → {', '.join(self.outputs)}>")


def as_plain_data(record: Any) -> tuple[Any, ...]:
    """How a frozen record goes to another process: its fields alone, with read-only mappings as dicts."""
    values = {each.name: getattr(record, each.name) for each in fields(record)}
    return _from_plain_data, (type(record), {k: dict(v) if isinstance(v, Mapping) else v for k, v in values.items()})


def _from_plain_data(kind: Any, values: Mapping[str, Any]) -> Any:
    for array in (*values.get("weights", EMPTY).values(), *values.get("attributes", EMPTY).values()):
        if isinstance(array, np.ndarray):
            array.setflags(write=False)
    return kind(**{k: MappingProxyType(v) if isinstance(v, dict) else v for k, v in values.items()})
