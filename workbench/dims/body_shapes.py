"""The shapes that an If, a Loop, a Scan or a local function gives, from those inside it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from workbench.dims.validity import Malformed
from workbench.graph.dtypes import INT64
from workbench.graph.graph import Dim, Graph
from workbench.graph.wiring import Miswired, Rows, Wiring, is_batched_scan, wirings
from workbench.ops.core.call import UNKNOWN, Call, Info, Mismatch, differ
from workbench.text import shape_text

Propagate: TypeAlias = Callable[[Graph, Mapping[str, Info]], Callable[[str], Info]]
"""Takes a body and its inputs, and gives what is known about each of its tensors."""


def outputs_from_inside(call: Call, propagate: Propagate) -> list[Info]:
    """Raises Mismatch for what is wrong with the node itself. What is wrong inside it is left for the run to show."""
    node = call.node
    try:
        options = wirings(node)
    except Miswired as error:
        raise Malformed(str(error)) from error
    if node.calls_function:
        outputs = _once(call, options[0], propagate)
    elif node.op == "If":
        outputs = _either(call, options, propagate)
    elif is_batched_scan(node):
        outputs = [UNKNOWN] * len(node.outputs)
    else:
        outputs = _repeated(call, options[0], propagate)
    return outputs[: len(node.outputs)]


def loop_scalar(body: Graph, name: str) -> tuple[int, ...]:
    """The shape of a Loop's counter or condition: a scalar, unless the body declares one axis, as TensorFlow's do."""
    return (1,) if name in body.declared and len(body.declared[name].shape or ()) == 1 else ()


def scan_length(call: Call, wiring: Wiring) -> Dim:
    """Raises Mismatch if the scanned operands do not agree."""
    length: Dim = None
    for rows in wiring.sliced:
        if (shape := call.info(rows.position).shape) is not None:
            size = shape[call.axes([rows.axis], len(shape))[0]]
            if differ(length, size):
                raise Mismatch(
                    f"it scans {length} rows of one input and {size} of another", call.suspect(rows.position, rows.axis)
                )
            length = length if isinstance(length, int) else size
    return length


def check_single(call: Call, position: int, role: str, kinds: str) -> None:
    info = call.info(position)
    if info.elements not in (None, 1) or (info.dtype is not None and info.dtype.kind not in kinds):
        wanted = "boolean" if kinds == "b" else "integer"
        raise Mismatch(f"its {role} must be one {wanted}, and is {shape_text(info.shape)} {info.dtype}")


def check_loop_bounds(call: Call) -> None:
    for position, bound in enumerate([("trip count", "iu"), ("condition", "b")][: len(call.node.inputs)]):
        check_single(call, position, *bound)


def _once(call: Call, wiring: Wiring, propagate: Propagate) -> list[Info]:
    info = propagate(wiring.body, {name: call.info(position) for name, position in wiring.fixed.items()})
    return [*map(info, wiring.results)]


def _either(call: Call, branches: Sequence[Wiring], propagate: Propagate) -> list[Info]:
    check_single(call, 0, "condition", "b")
    if (condition := call.info(0).value) is not None and condition.dtype == bool:
        return _once(call, branches[0 if condition.item() else 1], propagate)
    return [*map(_common, *(_once(call, branch, propagate) for branch in branches))]


def _common(first: Info, second: Info) -> Info:
    dtypes = {info.dtype for info in (first, second) if info.dtype is not None}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return Info(None, dtype)
    return Info(tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)), dtype)


def _repeated(call: Call, wiring: Wiring, propagate: Propagate) -> list[Info]:
    """The first iteration speaks for all if it leaves every state's shape as it was. Else only dtypes are known."""
    body, length = wiring.body, scan_length(call, wiring)
    first = {name: call.info(position)._replace(value=None) for name, position in wiring.states.items()}
    given = {name: call.info(position) for name, position in wiring.fixed.items()} | first
    given |= {rows.tensor: _row(call.info(rows.position), rows) for rows in wiring.sliced}
    if wiring.counter:
        check_loop_bounds(call)
        given[wiring.counter] = Info(loop_scalar(body, wiring.counter), INT64)
        given[wiring.condition[0]] = Info(loop_scalar(body, wiring.condition[0]), np.dtype(bool))
        trips, condition = (*call.node.inputs, "", "")[:2]
        if trips and not condition and (value := call.info(0).value) is not None and value.dtype != object:
            length = max(0, int(value.item()))
    info = propagate(body, given)
    pairs = list(zip(first.values(), map(info, wiring.results), strict=True))
    states = [before if after.dtype is None or before.dtype == after.dtype else UNKNOWN for before, after in pairs]
    outputs = [*states, *(_stack(info(rows.tensor), rows, length) for rows in wiring.stacked)]
    if all(before.shape in (None, after.shape) for before, after in pairs):
        return outputs
    return [Info(None, output.dtype) for output in outputs]


def _row(whole: Info, rows: Rows) -> Info:
    shape = whole.shape
    return Info(shape and tuple(size for axis, size in enumerate(shape) if axis != rows.axis % len(shape)), whole.dtype)


def _stack(row: Info, rows: Rows, length: Dim) -> Info:
    if row.shape is None:
        return Info(None, row.dtype)
    rank = len(row.shape) + 1
    if not -rank <= rows.axis < rank:
        raise Mismatch(f"it stacks its output {rows.position} along axis {rows.axis}, and there are {rank}")
    return Info((*row.shape[: rows.axis % rank], length, *row.shape[rows.axis % rank :]), row.dtype)
