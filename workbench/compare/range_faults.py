"""Values that leave the range of their type. The node at fault is within tolerance, and a later one shows the harm.

Each function gives that node's row, and the row to put in its place.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.compare.rows import Row
from workbench.diagnosis.nonfinite.elements import first_index
from workbench.graph.dtypes import Array, is_float
from workbench.graph.order import reachable
from workbench.trace.trace import Trace


def hidden_overflow(trace: Trace, rows: Sequence[Row]) -> tuple[Row, Row] | None:
    """onnxruntime hands out a float16 Inf, and computes on from the float32 number behind it."""
    first = next((row for row in rows if row.status == "differs"), None)
    if first is None or first.kind != "output" or first.node is None:
        return None
    reads, forward = trace.graph.by_name[first.node].reads, _forward(rows)
    for finding in trace.findings:
        row = forward.get(finding.tensor or "")
        if finding.kind == "nonfinite" and row and row.status == "agrees" and row.tensor in reads:
            ours = row._arrays()[0]
            reader_ours, reader_theirs = first._arrays()
            finite = reader_ours.shape == reader_theirs.shape and is_float(reader_theirs.dtype)
            if ours.dtype == np.float16 and np.isinf(ours).any() and finite and np.isfinite(reader_theirs).all():
                note = "it overflows float16, and the reference's next node is right, as if it had kept a wider value"
                return row, _blamed(row, np.isinf(ours), note)
    return None


def underflow(trace: Trace, rows: Sequence[Row]) -> tuple[Row, Row] | None:
    """The earliest of the values that became 0 on the way into the node that made a NaN or Inf."""
    errors = (finding for finding in trace.findings if finding.kind == "nonfinite" and finding.severity == "error")
    origin, forward = next((finding.tensor for finding in errors if finding.phase == "forward"), None), _forward(rows)

    def flushed(name: str) -> Array:
        ours, theirs = forward[name]._arrays()
        return np.asarray(is_float(ours.dtype) and ours.shape == theirs.shape and (ours == 0) & (theirs != 0))

    def operands(name: str) -> list[str]:
        return [read for read in trace.graph.writer[name].reads if read in forward and flushed(read).any()]

    way = set(reachable(operands(origin), operands)) if origin and origin in trace.graph.writer else set()
    row = next((row for name, row in forward.items() if name in way), None)
    note = "it underflows to 0, of which a later node makes NaN or Inf"
    return (row, _blamed(row, flushed(row.tensor), note)) if row else None


def _forward(rows: Sequence[Row]) -> dict[str, Row]:
    return {row.tensor: row for row in rows if row.kind == "output"}


def _blamed(row: Row, elements: Array, note: str) -> Row:
    ours, theirs = row._arrays()
    index = first_index(elements)
    error = replace(row.isolated or row.accumulated, index=index, value=ours.item(index), expected=theirs.item(index))
    return replace(row, status="differs", isolated=error, note=note)
