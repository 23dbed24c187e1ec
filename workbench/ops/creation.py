"""Operators that make a tensor from constants or from a shape."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.graph.dtypes import FLOAT32, INT64, Array, from_onnx
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info, Mismatch, Suspect, element_count, integers
from workbench.ops.core.definition import zero_gradient
from workbench.ops.core.links import Link, Relation, link, unchanged
from workbench.ops.core.registry import define
from workbench.text import shape_text

_LITERAL_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


def _constant(**attributes: Any) -> Array:
    ((name, value),) = attributes.items()
    if isinstance(value, np.ndarray):
        return value
    return np.array(value, _LITERAL_DTYPES[name.removeprefix("value_").removesuffix("s")])


def _check_constant(call: Call) -> None:
    if len(call.attributes) != 1:
        raise Mismatch(f"it needs one value attribute, and has {len(call.attributes)}")


define("Constant", "data", _constant, check=_check_constant, infer=lambda call: [Info.of(_constant(**call.attributes))])


def given_shape(call: Call, name: str, index: int) -> tuple[Any, ...]:
    """A shape that arrives as the value of an input. It may hold the names of dynamic axes."""
    shape = integers(call.argument(name, symbolic=True))
    for element, size in enumerate(shape):
        if isinstance(size, int) and size < 0:
            suspect = Suspect(f"The {size}", index, elements=(element,))
            raise Mismatch(f"the shape {shape_text(shape)} has a negative size", suspect)
    return shape


def _filled(shape: Array, value: Array | None = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), integers(shape))


def _filled_info(call: Call) -> list[Info]:
    value = call.attributes.get("value")
    return [Info(given_shape(call, "input", 0), FLOAT32 if value is None else value.dtype)]


def _filled_axes(call: Call) -> Iterator[Link]:
    return (link(axis, axis, Relation.GIVEN) for axis in range(len(call.output_shape())))


define("ConstantOfShape", "data", _filled, infer=_filled_info, axes=_filled_axes)


def _shape_info(call: Call) -> list[Info]:
    sizes = call.shape()[call.argument("start", 0) : call.argument("end")]
    return [Info((len(sizes),), INT64, np.array(sizes, object if element_count(sizes) is None else INT64))]


define(
    "Shape",
    "shape",
    lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    any_dtype=True,
    infer=_shape_info,
    gradient=zero_gradient,
    shape_only=(0,),
    guard=True,
)
define(
    "Size",
    "shape",
    lambda x: np.int64(x.size),
    any_dtype=True,
    infer=lambda call: [Info.of(np.array(math.prod(call.sizes()), np.int64))],
    gradient=zero_gradient,
    shape_only=(0,),
    guard=True,
)


def _range_length(start: Array, limit: Array, delta: Array) -> int:
    if delta.dtype.kind in "iu":
        return len(range(start.item(), limit.item(), delta.item()))
    return max(0, math.ceil((limit.item() - start.item()) / delta.item()))


def _range(start: Array, limit: Array, delta: Array, stash_type: int = 1) -> Any:
    return start.reshape(()) + np.arange(_range_length(start, limit, delta), dtype=start.dtype) * delta.reshape(())


def _range_info(call: Call) -> list[Info]:
    limit = call.argument("limit", symbolic=True)
    start, delta = call.argument("start"), call.argument("delta")
    if delta.item() == 0:
        raise Mismatch("its step is 0, so it would never end", Suspect("The 0", 2, elements=(0,)))
    if limit.dtype == object:
        return [Info((limit.item() if (start.item(), delta.item()) == (0, 1) else None,), call.dtype())]
    return [Info((_range_length(start, limit, delta),), call.dtype())]


def _range_gradient(g: Backward) -> Any:
    steps = g.Cast(g.Range(0, g.call.output_shape()[0], 1), to=g.x.dtype)
    return g.sum(g.dy, [0], keepdims=0), None, g.sum(g.dy * steps, [0], keepdims=0)


define(
    "Range",
    "data",
    _range,
    infer=_range_info,
    axes=lambda call: [link(0, 0, Relation.GIVEN, input=1)],
    gradient=_range_gradient,
)
define(
    "EyeLike",
    "data",
    lambda x, dtype=0, k=0: np.eye(x.shape[0], x.shape[1], k, from_onnx(dtype) if dtype else x.dtype),
    any_dtype=True,
    axes=unchanged,
    gradient=zero_gradient,
    shape_only=(0,),
)
