"""Sequences and optionals. A sequence is a list. An optional that holds something is that thing, and else None."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core.call import Call, integers
from workbench.ops.core.definition import Family, Kernel, Operator, zero_gradient
from workbench.ops.core.registry import built_in


def define_on_any_value(op: str, family: Family, function: Callable[..., Any], **parts: Any) -> None:
    """Unlike in other kernels, a list that the function returns is one result."""

    def run(call: Call, values: Sequence[Any]) -> list[Any]:
        return [function(*values, **call.attributes)]

    kernel = Kernel("numpy", run, lambda call: None, "it takes these dtypes and attributes")
    built_in["", op] = Operator(family=family, kernels=(kernel,), **parts)


def _define(op: str, function: Callable[..., Any], **parts: Any) -> None:
    define_on_any_value(op, "data", function, foldable=False, **parts)


def _element(optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional is empty")
    return optional


_define("Optional", lambda value=None, type=None: value, gradient=lambda g: g.dy)
_define("OptionalGetElement", _element, gradient=lambda g: g.dy)
_define("OptionalHasElement", lambda optional=None: np.asarray(optional is not None), gradient=zero_gradient)


def _place(sequence: list[Array], position: Array | None, last: int) -> int:
    """Counted from the front. Left out, it is the last that is allowed."""
    at = last if position is None else int(position.item())
    if not -len(sequence) <= at <= last or last < 0:
        raise IndexError(f"a sequence of {len(sequence)} has no position {at}")
    return at + len(sequence) if at < 0 else at


def _insert(sequence: list[Array], tensor: Array, position: Array | None = None) -> list[Array]:
    if sequence and sequence[0].dtype != tensor.dtype:
        raise TypeError(f"a sequence of {sequence[0].dtype} cannot hold {tensor.dtype}")
    at = _place(sequence, position, len(sequence))
    return [*sequence[:at], tensor, *sequence[at:]]


def _erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    at = _place(sequence, position, len(sequence) - 1)
    return [*sequence[:at], *sequence[at + 1 :]]


def _split(x: Array, split: Array | None = None, axis: int = 0, keepdims: int = 1) -> list[Array]:
    size = x.shape[axis]
    if split is None:
        parts = [x.take([at], axis) for at in range(size)]
        return parts if keepdims else [part.squeeze(axis) for part in parts]
    sizes = integers(split)
    if split.ndim == 0 and sizes[0] > 0:
        sizes = tuple(min(sizes[0], size - start) for start in range(0, size, sizes[0]))
    if sum(sizes) != size or min(sizes, default=0) < 0:
        raise ValueError(f"an axis of {size} cannot be split into {list(sizes)}")
    return np.split(x, np.cumsum(sizes, dtype=np.int64), axis)[:-1]


_define("SequenceEmpty", lambda dtype=1: [])
_define("SequenceConstruct", lambda *tensors: list(tensors))
_define("SequenceInsert", _insert)
_define("SequenceErase", _erase, guard=True)
_define("SequenceAt", lambda sequence, position: sequence[_place(sequence, position, len(sequence) - 1)], guard=True)
_define("SequenceLength", lambda sequence: np.array(len(sequence), np.int64), guard=True, shape_only=(0,))
_define("SplitToSequence", _split)
_define("ConcatFromSequence", lambda parts, axis, new_axis=0: (np.stack if new_axis else np.concatenate)(parts, axis))
