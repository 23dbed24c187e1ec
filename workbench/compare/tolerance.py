"""How much error is no fault. It follows the coarsest dtype that a value has passed through on either side."""

from collections.abc import Container, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from workbench.compare.difference import Difference
from workbench.graph.dtypes import DType, float_limits, is_float
from workbench.graph.loops import Value
from workbench.graph.node import Node
from workbench.scheduler.state import Firing
from workbench.trace.trace import Trace

QUANTISED: DType = np.dtype(np.int8)
"""Stands for every quantised type."""

LEAST_SQNR = 20.0
"""Quantisation leaves large errors in single small elements, so it is judged by the whole tensor, in dB."""

_RELATIVE = {"float64": 1e-6, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


def coarsest(dtypes: Iterable[DType | None]) -> DType | None:
    """None if there is no float among them."""
    return max((dtype for dtype in dtypes if dtype is not None), key=epsilon, default=None)


@cache
def epsilon(dtype: DType) -> float:
    return 1.0 if dtype == QUANTISED else float(float_limits(dtype).eps)


def grain_of(array: Any) -> DType | None:
    """The float type that limits the precision of an array. Floats of 8 bits or fewer count as quantised."""
    return _grain(getattr(array, "dtype", None))


@cache  # A dtype works out its name each time.
def _grain(dtype: DType | None) -> DType | None:
    if dtype is not None and dtype.kind == "c":
        return np.finfo(dtype).dtype
    if dtype is None or not is_float(dtype):
        return None
    return dtype if dtype.name in _RELATIVE else QUANTISED


def is_narrow(grain: DType | None) -> bool:
    return grain is not None and grain.itemsize < 4


@cache
def relative_tolerance(grain: DType | None) -> float:
    """Integers, booleans and text must be equal."""
    return 0.0 if grain is None else _RELATIVE.get(grain.name, 10 ** (-LEAST_SQNR / 20))


def within(difference: Difference, grain: DType | None, tolerance: float) -> bool:
    if grain is not None and grain == QUANTISED:
        return bool(10 ** (-difference.sqnr / 20) <= tolerance)
    return difference.relative <= tolerance


def quantises(node: Node) -> bool:
    """Whether it rounds to the steps of a quantised type."""
    return node.op in ("QuantizeLinear", "DynamicQuantizeLinear") or node.op.startswith(("QLinear", "QGemm"))


def reads_quantised(node: Node) -> bool:
    return node.op != "QuantizeLinear" and (
        node.op.startswith(("Dequantize", "QLinear", "QGemm", "QAttention", "DynamicQuantizeMatMul"))
        or any(part in node.op for part in ("Integer", "NBits"))
    )


def firings(trace: Trace) -> Iterator[Firing]:
    """Those that gave their results, in order."""
    recording = trace.recording
    for step, firing in enumerate(recording.firings[: trace.step + 1]):
        if firing and (first := next(filter(None, firing.writes), None)):
            name, turn = first
            if recording.written_at(name)[turn : turn + 1] == [step]:
                yield firing


def grains(trace: Trace, matched: Container[Value]) -> dict[Value, DType | None]:
    """For each computed value, the coarsest type on the way to it from the matched values before it."""
    load, found = trace.recording.load, dict[Value, DType | None]()
    own: dict[Value, DType | None] = {}
    for firing in firings(trace):
        reads, writes = [*filter(None, firing.reads)], [*filter(None, firing.writes)]
        own.update((value, grain_of(load(value))) for value in (*reads, *writes) if value not in own)
        before = [*(own[value] for value in reads), *(found.get(value) for value in reads if value not in matched)]
        if reads_quantised(firing.node) and any(own[value] is None and value not in matched for value in reads[:2]):
            before.append(QUANTISED)
        found.update((value, coarsest([*before, own[value]])) for value in writes)
    return found
