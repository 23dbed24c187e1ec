"""What a firing asks of a backend, and what a backend supports, what that costs and how far it is from the host."""

import math
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph import dtypes as element_types
from workbench.graph.nesting import all_nodes
from workbench.graph.node import GRADIENT_DOMAIN, OWN_DOMAIN, Node
from workbench.graph.schemas import first_opsets, schema_of
from workbench.ops.core import registry
from workbench.planning.workload import Work, Workload, is_constant
from workbench.text import count, listing, quoted, shape_text

SEQUENCE, STRING = "sequence", "string"
"""Stand in for a dtype's name where NumPy has none that says it."""

NUMPY, ONNXRUNTIME = "numpy", "onnxruntime"
REAL = (NUMPY, ONNXRUNTIME)
TRAITS = ("operators", "dtypes", "broadcasts", "max_rank", "latency", "bandwidth")
"""What describes a backend apart from its name and its costs."""

_SHORTEST = 1e-9
_LARGEST = 1e100  # Sums of times then stay finite.


class CostKey(NamedTuple):
    op: str
    dtype: str
    broadcast: bool = False

    def __str__(self) -> str:
        return f"{'broadcast ' if self.broadcast else ''}{self.op} on {self.dtype}"


class Demand(NamedTuple):
    """bytes: of all operands and results. dtypes: theirs, but for indices and shapes. rank: the largest of them.

    stretched: the shapes that are broadcast against each other, if any are.
    inside: the operators in its branches, its loop body or its function.
    """

    key: CostKey
    bytes: int
    dtypes: tuple[str, ...]
    rank: int
    stretched: tuple[tuple[int, ...], ...]
    inside: tuple[str, ...]


def demands(workload: Workload) -> Iterator[tuple[Work, Demand]]:
    """For every firing but those of Constant nodes."""
    broadcast_by: dict[str | None, tuple[tuple[int, ...], ...]] = {}
    for work in workload.works:
        if is_constant(work.node):
            continue
        node, operands, operator = work.node, workload.operands(work), registry.find(work.node)
        results = [workload.load(value) for value in work.writes]
        given = [operand for operand in operands if operand is not None]
        data = [operand for at, operand in enumerate(operands) if operand is not None and not _is_index(node, at)]
        shapes = tuple(dict.fromkeys(getattr(operand, "shape", ()) for operand in given))
        stretched = shapes if operator.broadcasts and len(shapes) > 1 else ()
        if stretched:
            broadcast_by[node.name] = stretched
        elif node.domain == GRADIENT_DOMAIN:  # It has to undo what its forward node did.
            stretched = broadcast_by.get(node.origin, ())
        dtypes = [_dtype_name(value) for value in (*data, *results)] or [_dtype_name(value) for value in given]
        keyed = dtypes[-1:] if operator.chooses else dtypes[:1]  # Not that of a condition.
        key = CostKey(_operator_name(node), "".join(keyed), bool(stretched))
        rank = max((getattr(value, "ndim", 0) for value in (*given, *results)), default=0)
        inside = tuple(dict.fromkeys(_operator_name(part) for part in all_nodes([node])[1:] if not is_constant(part)))
        yield work, Demand(key, byte_count([*given, *results]), tuple(dict.fromkeys(dtypes)), rank, stretched, inside)


def byte_count(value: Any) -> int:
    return sum(map(byte_count, value)) if isinstance(value, list | tuple) else int(getattr(value, "nbytes", 0))


def _dtype_name(value: Any) -> str:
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


class Backend:
    """Something that runs nodes, described by what it supports and by its costs. Times are in seconds.

        npu = wb.Backend("npu", broadcasts=False, latency=1e-5, costs={("Conv", "float32"): {4096: 2e-6, 65536: 2e-5}})

    name: "numpy" and "onnxruntime" really run their nodes. Any other is simulated.
    costs: {(operator, dtype): {bytes: seconds}}, where bytes counts all of a node's operands and results. The timings
        of an operator that broadcasts are apart, under (operator, dtype, True).
    operators, dtypes: the names that it supports; by default, any.
    broadcasts: whether it takes an elementwise node whose operands differ in shape.
    max_rank: the most axes that a tensor may have.
    latency, bandwidth: a tensor takes latency + bytes / bandwidth to reach or leave it; by default, no time.
    measured: whether the costs were measured. If not, its times are labelled as simulated.
    """

    def __init__(
        self,
        name: str,
        *,
        costs: Mapping[Any, Mapping[int, float]] | None = None,
        operators: Iterable[str] | None = None,
        dtypes: Iterable[Any] | None = None,
        broadcasts: bool = True,
        max_rank: int | None = None,
        latency: float = 0.0,
        bandwidth: float | None = None,
        measured: bool = False,
    ) -> None:
        self.name = _name(name, "A backend's name")
        of = f"of the backend {quoted(name)}"
        self.operators = None
        if operators is not None:
            self.operators = frozenset(_operator(op, of) for op in _several(operators, f"operators {of}"))
        self.dtypes = None
        if dtypes is not None:
            self.dtypes = frozenset(_dtype(dtype, of) for dtype in _several(dtypes, f"dtypes {of}"))
        self.broadcasts = _flag(broadcasts, f"broadcasts {of}")
        self.measured = _flag(measured, f"measured {of}")
        self.max_rank = None if max_rank is None else _whole(max_rank, f"max_rank {of}")
        self.latency = amount(latency, f"latency {of}")
        self.bandwidth = None if bandwidth is None else amount(bandwidth, f"bandwidth {of}")
        if self.bandwidth is not None and self.bandwidth < 1:
            raise WorkbenchError(f"bandwidth {of} is in bytes a second, and must be 1 or more, not {bandwidth!r}.")
        self.costs: Mapping[CostKey, Mapping[int, float]] = _checked_costs({} if costs is None else costs, of)
        self._sizes = {key: list(records) for key, records in self.costs.items()}

    def cost(self, op: str, dtype: Any, size: int, *, broadcast: bool = False) -> float | None:
        """The seconds for a node of `size` bytes, or None if there is no timing for its kind.

        An exact size wins and a lone record serves all sizes. Otherwise it is read from the line through the nearest
        record on each side, or beyond the ends through the two nearest.
        """
        return self._cost(CostKey(op, _dtype(dtype, "asked for"), broadcast), _whole(size, "size"))

    def _cost(self, key: CostKey, size: int) -> float | None:
        if key not in self.costs:
            return None
        records, sizes = self.costs[key], self._sizes[key]
        if size in records or len(sizes) == 1:
            return records.get(size, records[sizes[0]])
        above = min(max(bisect_left(sizes, size), 1), len(sizes) - 1)
        small, large = sizes[above - 1 : above + 1]
        seconds = records[small] + (records[large] - records[small]) * (size - small) / (large - small)
        if seconds <= 0:  # The line has run through zero, so only the nearest record is left to go by.
            seconds = records[small] * size / small if size < small else records[large]
        return seconds or _SHORTEST

    def _refusal(self, demand: Demand) -> str | None:
        """Asked before any cost is: a timing does not prove that a node can run."""
        if self.operators is not None and demand.key.op not in self.operators:
            return f"it has no {demand.key.op}"
        if self.operators is not None and (missing := [op for op in demand.inside if op not in self.operators]):
            return f"it has no {listing(missing)}, which the node has inside it"
        if self.dtypes is not None and (others := [dtype for dtype in demand.dtypes if dtype not in self.dtypes]):
            return f"it does not take {listing(others)}"
        if demand.stretched and not self.broadcasts:
            return f"it does not broadcast, and the operands are {listing(map(shape_text, demand.stretched))}"
        if self.max_rank is not None and demand.rank > self.max_rank:
            return f"it takes ranks up to {self.max_rank}, and a tensor has rank {demand.rank}"
        return None

    def _crossing(self, size: int) -> float:
        """The time between the host's memory and its own, either way."""
        return self.latency + (size / self.bandwidth if self.bandwidth else 0.0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        timings = count(sum(map(len, self.costs.values())), "timing")
        return f"<Backend {quoted(self.name)}: {timings}, {'measured' if self.measured else 'simulated'}>"


def amount(value: Any, what: str) -> float:
    """A time or a rate that a user gave."""
    if isinstance(value, bool) or not isinstance(value, Real) or value < 0 or not _is_modest(value):
        raise WorkbenchError(f"{what} must be a finite number, 0 or more, not {value!r}.")
    return float(value)


def _is_modest(value: Any) -> bool:
    # A float32 cannot be compared with the limit, and a huge int cannot be made a float.
    return bool((value if isinstance(value, int) else float(value)) <= _LARGEST)


def add_timing(costs: dict[CostKey, dict[int, float]], key: Any, size: Any, seconds: Any, of: str) -> None:
    """Checks one timing that a user gave. `of` says where it stands."""
    if not isinstance(key, tuple) or len(key) not in (2, 3):
        raise WorkbenchError(f"A key in the costs {of} is (operator, dtype) or (operator, dtype, True), not {key!r}.")
    broadcast = len(key) == 3 and _flag(key[2], f"broadcast {of}")
    kind = CostKey(_operator(key[0], of), _dtype(key[1], of), broadcast)
    size, seconds = _whole(size, f"The bytes for {kind} {of}"), amount(seconds, f"The seconds for {kind} {of}")
    if costs.setdefault(kind, {}).setdefault(size, seconds) != seconds:
        raise WorkbenchError(f"There is a second, different time for {kind} at {size:,} bytes {of}. Keep one.")


def _checked_costs(costs: Any, of: str) -> Mapping[CostKey, Mapping[int, float]]:
    if not isinstance(costs, Mapping) or not all(isinstance(records, Mapping) for records in costs.values()):
        raise WorkbenchError(f"The costs {of} must look like {{('Conv', 'float32'): {{bytes: seconds}}}}.")
    checked: dict[CostKey, dict[int, float]] = {}
    for given, records in costs.items():
        for size, seconds in records.items():
            add_timing(checked, given, size, seconds, of)
    return MappingProxyType({key: MappingProxyType(dict(sorted(records.items()))) for key, records in checked.items()})


def _several(items: Any, what: str) -> Collection[Any]:
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise WorkbenchError(f"{what} must be a list of names, not {items!r}.")
    return list(items)


def _name(value: Any, what: str) -> str:
    if not isinstance(value, str) or not value or value != value.strip():
        raise WorkbenchError(f"{what} must be text with no space at either end, not {value!r}.")
    return value


def _operator(value: Any, of: str) -> str:
    """A timing for "ReLU" would never be used, and its nodes would go elsewhere without a word."""
    name = _name(value, f"An operator {of}")
    spelt = _standard_spellings().get(re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).lower(), name)
    if spelt != name:
        raise WorkbenchError(f"The operator {quoted(name)} {of} is spelt {quoted(spelt)} in ONNX. Write it that way.")
    return name


@cache
def _standard_spellings() -> dict[str, str]:
    return {op.lower(): op for op in first_opsets()}


def _flag(value: Any, what: str) -> bool:
    if not isinstance(value, bool):
        raise WorkbenchError(f"{what} must be true or false, not {value!r}.")
    return value


def _whole(value: Any, what: str) -> int:
    checked = amount(value, what)
    if checked != math.floor(checked):
        raise WorkbenchError(f"{what} must be a whole number, not {value!r}.")
    return int(value if isinstance(value, Integral) else checked)


def _dtype(value: Any, of: str) -> str:
    if isinstance(value, str) and value in (SEQUENCE, STRING):
        return value
    try:
        name = element_types.parse(value).name if value is not None else None
    except (WorkbenchError, SyntaxError):
        name = None
    # "float" is 32 bits to ONNX and 64 to NumPy, so only the full name will do.
    if name is None or (isinstance(value, str) and value != name):
        raise WorkbenchError(f'The dtype {value!r} {of} is not known. Write it in full, as in "float32" or "int8".')
    return STRING if name == "object" else name
