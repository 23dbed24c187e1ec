"""Working out the small tensors that shapes are computed from, as in Shape → Gather → Concat → Reshape.

While a dynamic axis is unbound, its name stands in for its size in an object array, and None for an unknown element.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core.call import Call, Info, Unknown, worth_folding
from workbench.ops.core.definition import Operator


def folded(call: Call, operator: Operator) -> Sequence[Info]:
    """The call's outputs, with their values where those are small and follow from known ones."""
    outputs = call.outputs
    if not (operator.foldable and operator.kernels and call.inputs and all(map(_wants_value, outputs))):
        return outputs
    if all(info is None or info.value is None for info in call.inputs):
        return outputs
    try:
        with np.errstate(all="ignore"):
            values = _values(call, operator)
    except (Unknown, ArithmeticError, LookupError, TypeError, ValueError):  # The run reports what a kernel raises.
        return outputs
    return [_with_value(info, value) for info, value in zip(outputs, values, strict=False)]


def _wants_value(info: Info) -> bool:
    elements = info.elements
    return (
        info.value is None and info.dtype is not None and elements is not None and worth_folding(elements, info.dtype)
    )


def _values(call: Call, operator: Operator) -> Sequence[Array]:
    kernel = operator.kernels[0]
    if kernel.refusal(call):
        raise Unknown
    values = [None if info is None else _value(info) for info in call.inputs]
    symbolic = [index for index, value in enumerate(values) if value is not None and value.dtype == object]
    if not symbolic or operator.moves == "all" or (operator.moves and symbolic == [0]):
        return kernel.run(call, values)
    return [_symbolic(call, values, symbolic)]


def _symbolic(call: Call, values: Sequence[Any], symbolic: list[int]) -> Array:
    """The few operators that exporters apply to a shape before they use it."""
    op = call.node.op
    if op == "Cast" and (dtype := call.outputs[0].dtype) is not None and dtype.kind == "i" and dtype.itemsize >= 4:
        return np.asarray(values[0])
    if op == "Where" and 0 not in symbolic:
        return np.asarray(np.where(values[0], values[1], values[2]))
    if op == "Equal" and symbolic == [0] and None not in values[0] and (values[1] < 0).all():  # No size is negative.
        return np.asarray(values[0] == values[1], bool)
    raise Unknown


def _value(info: Info) -> Array:
    if info.value is not None:
        return info.value
    if info.dtype is None or info.dtype.kind != "i" or not _wants_value(info):
        raise Unknown
    return np.full(info.shape, None)  # type: ignore[arg-type]


def _with_value(info: Info, value: Array) -> Info:
    if value.shape != info.shape:
        return info
    if value.dtype == object and any(item is None or isinstance(item, str) for item in value.flat):
        return info._replace(value=value)
    return info._replace(value=value.astype(info.dtype, copy=False))
