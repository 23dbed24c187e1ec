"""Why one element is not finite, in words, with the operand values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.autodiff.expansion import Expansion
from workbench.autodiff.operators import SEED
from workbench.diagnosis.nonfinite.elements import Index, first_index, is_elementwise, lines_up
from workbench.diagnosis.nonfinite.origins import Origin
from workbench.graph.dtypes import Array, float_limits, is_float
from workbench.graph.node import Node
from workbench.ops.core import registry
from workbench.text import listing, number, printable, quoted
from workbench.trace.recording import Recording

_SIGNS = {"Add": "+", "Sum": "+", "Sub": "-", "Mul": "×", "Div": "/", "Pow": "^", "Mod": "mod"}


class Reason(NamedTuple):
    text: str
    overflow: bool = False


def reason_for(recording: Recording, origin: Origin) -> Reason:
    firing, result = origin.firing, recording.numbers(origin.value)
    assert firing is not None
    node, operands = firing.node, [read and recording.numbers(read) for read in firing.reads]
    if node.is_own(SEED):
        return Reason("the seed that was given holds it")
    aligned = lines_up(recording, firing, result.shape)
    reason = _explain(node, operands, result, origin.index if aligned else None, origin.index)
    if isinstance(rule := node.attributes.get("rule"), Expansion):
        reason = _within_rule(rule, operands, result, origin.index if aligned else None) or reason
    described = [
        f"{quoted(read[0])} {_described(operand, result, origin.index if aligned else None)}"
        for read, operand in dict(zip(firing.reads, operands, strict=True)).items()
        if read and isinstance(operand, np.ndarray) and operand.size and operand.dtype.kind not in "OUSc"
    ]
    return reason._replace(text=f"{reason.text}, where {listing(described)}") if described else reason


def _within_rule(rule: Expansion, operands: Sequence[Any], result: Array, index: Index | None) -> Reason | None:
    """Runs a gradient rule again, for the first of its steps that made a value worse than its operands."""
    values = rule.every_value(operands)
    for call, _ in rule.steps:
        inputs, output = [values[name] for name in call.node.inputs], values[call.node.outputs[0]]
        if not is_float(output.dtype) or np.isfinite(output).all():
            continue
        at = index if index is not None and output.shape == result.shape else None
        at = first_index(~np.isfinite(output)) if at is None else at
        aligned = is_elementwise(call.node)
        seen = [_at(item, output, at) if aligned else item for item in inputs if item is not None]
        if _badness(output[at]) > max(map(_badness, seen), default=0):
            reason = _explain(call.node, inputs, output, at if aligned else None, at)
            return reason._replace(text=f"in its rule, {reason.text}")
    return None


def _badness(values: Any) -> int:
    return 2 if np.isnan(values).any() else int(np.isinf(values).any())


def _at(operand: Array, result: Array, index: Index) -> float:
    return float(np.broadcast_to(operand, result.shape)[index])


def _described(operand: Array, result: Array, index: Index | None) -> str:
    if index is not None:
        return f"is {number(_at(operand, result, index))}"
    low, high = float(operand.min()), float(operand.max())
    return f"is {number(low)}" if low == high or np.isnan(low) else f"runs from {number(low)} to {number(high)}"


def _explain(node: Node, operands: Sequence[Any], result: Array, aligned: Index | None, index: Index) -> Reason:
    op, made = node.op, float(result[index])
    arrays = [operand for operand in operands if isinstance(operand, np.ndarray) and operand.dtype.kind not in "OUSc"]
    too_large = f"overflows {result.dtype}, whose largest value is {float(float_limits(result.dtype).max):g}"
    if aligned is not None and arrays and node.body is None:
        values = [_at(array, result, aligned) for array in arrays]
        terms = list(map(number, values))
        formula = f" {_SIGNS[op]} ".join(terms) if op in _SIGNS else f"{printable(op)}({', '.join(terms)})"
        if known := _outside_the_domain(op, values):
            return Reason(f"{formula} is {known}")
        if np.isfinite(values).all() and (np.isinf(made) or op == "Cast"):
            return Reason(f"{formula} {too_large}", overflow=True)
        return Reason(f"{formula} is {'undefined' if np.isnan(made) else number(made)}")
    if any(map(_badness, arrays)):
        if op in ("Softmax", "LogSoftmax") and not np.isposinf(arrays[0]).any():
            return Reason("every element of that row is -Inf, so the mask leaves nothing to choose from")
        return Reason("it computes with an infinity")
    if op == "BatchNormalization" and (arrays[4] <= 0).any():
        return Reason(f"a variance is {number(float(arrays[4].min()))}, and it divides by the square root of that")
    if op == "ReduceLogSum":
        return Reason("it takes the logarithm of a sum that is not positive")
    if any(not array.size for array in arrays[:1]):
        return Reason("its operand is empty")
    if not node.reads:
        return Reason("the constant holds it")
    # Of a foreign operator's -Inf nothing is known: it may well be a mask.
    if made == np.inf or (made == -np.inf and registry.find_built_in(node).kernels):
        return Reason(f"the result {too_large}", overflow=True)
    return Reason("all its operands are finite")


def _outside_the_domain(op: str, values: Sequence[float]) -> str | None:
    first, last = values[0], values[-1]
    if op == "Log" and first <= 0:
        return "the logarithm of zero" if first == 0 else "the logarithm of a negative number"
    if op == "Sqrt" and first < 0:
        return "the square root of a negative number"
    if op in ("Div", "Reciprocal", "Mod") and last == 0:
        return "zero divided by zero" if len(values) == 2 and first == 0 else "a division by zero"
    if op == "Pow" and first == 0 and last < 0:
        return "a negative power of zero"
    if op == "Pow" and first < 0 and not last.is_integer():
        return "a fractional power of a negative number"
    if (op in ("Asin", "Acos") and abs(first) > 1) or (op == "Atanh" and abs(first) >= 1):
        return "undefined, as the operand must lie between -1 and 1"
    if op == "Acosh" and first < 1:
        return "undefined, as the operand must be at least 1"
    return None
