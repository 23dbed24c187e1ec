"""What one firing asks of a backend, in the terms in which backends are described and costs are keyed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench.graph.node import GRADIENT_DOMAIN, OWN_DOMAIN, Node
from workbench.graph.schemas import schema_of
from workbench.planning.traits import can_broadcast, is_constant
from workbench.planning.workload import Work, Workload

SEQUENCE, STRING = "sequence", "string"
"""Stand in for a dtype's name where NumPy has none that says it."""


class CostKey(NamedTuple):
    op: str
    dtype: str
    broadcast: bool = False

    def __str__(self) -> str:
        return f"{'broadcast ' if self.broadcast else ''}{self.op} on {self.dtype}"


class Demand(NamedTuple):
    """bytes: of all operands and results. dtypes: theirs, but for indices and shapes. rank: the largest of them.

    stretched: the shapes that are broadcast against each other, if any are.
    """

    key: CostKey
    bytes: int
    dtypes: tuple[str, ...]
    rank: int
    stretched: tuple[tuple[int, ...], ...]


def demands(workload: Workload) -> Iterator[tuple[Work, Demand]]:
    """For every firing but those of Constant nodes, which are weights in all but name."""
    broadcast_by: dict[str | None, tuple[tuple[int, ...], ...]] = {}
    for work in workload.works:
        if is_constant(work.node):
            continue
        node, operands = work.node, workload.operands(work)
        results = [workload.load(value) for value in work.writes]
        given = [operand for operand in operands if operand is not None]
        data = [operand for at, operand in enumerate(operands) if operand is not None and not _is_index(node, at)]
        shapes = tuple(dict.fromkeys(getattr(operand, "shape", ()) for operand in given))
        stretched = shapes if can_broadcast(node) and len(shapes) > 1 else ()
        if stretched:
            broadcast_by[node.name] = stretched
        elif node.domain == GRADIENT_DOMAIN:  # It has to undo what its forward node did.
            stretched = broadcast_by.get(node.origin, ())
        dtypes = [dtype_name(value) for value in (*data, *results)] or [dtype_name(value) for value in given]
        keyed = dtypes[-1:] if node.op == "Where" else dtypes[:1]  # A Where's first operand is its condition.
        key = CostKey(_operator_name(node), "".join(keyed), bool(stretched))
        rank = max((getattr(value, "ndim", 0) for value in (*given, *results)), default=0)
        yield work, Demand(key, byte_count([*given, *results]), tuple(dict.fromkeys(dtypes)), rank, stretched)


def byte_count(value: Any) -> int:
    return sum(map(byte_count, value)) if isinstance(value, list | tuple) else int(getattr(value, "nbytes", 0))


def dtype_name(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return SEQUENCE
    return STRING if value.dtype == object else value.dtype.name


def _operator_name(node: Node) -> str:
    return node.op if node.domain in ("", OWN_DOMAIN, GRADIENT_DOMAIN) else f"{node.domain}.{node.op}"


def _is_index(node: Node, position: int) -> bool:
    """Shapes, axes and indices are integers whatever the data is, so a float-only backend can still reshape."""
    schema = schema_of(node)
    formal = schema.input(position) if schema else None
    return bool(formal and formal.dtypes and all(dtype in (np.int32, np.int64) for dtype in formal.dtypes))
