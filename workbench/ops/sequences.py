"""Sequences and optionals. An optional that holds something is that thing, and else None.

The gradient of a sequence is a sequence of gradients. A sequence has no shape before the run, so those rules work on
values, and write no nodes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.graph.values import SharedSequence, as_operand
from workbench.ops.core.call import Call, integers
from workbench.ops.core.definition import Family, Kernel, Operator, zero_gradient
from workbench.ops.core.registry import built_in


def kernel_on_any_value(function: Callable[..., Any]) -> Kernel:
    """From `function(*inputs, **attributes)`, which has one result and takes tensors and sequences alike."""

    def run(call: Call, values: Sequence[Any]) -> list[Any]:
        return [function(*map(as_operand, values), **call.attributes)]

    return Kernel("numpy", run, lambda call: None, "it takes these dtypes and attributes")


def define_on_any_value(op: str, family: Family, function: Callable[..., Any], **parts: Any) -> None:
    built_in["", op] = Operator(family=family, kernels=(kernel_on_any_value(function),), **parts)


def _define(op: str, function: Callable[..., Any], **parts: Any) -> None:
    define_on_any_value(op, "data", function, foldable=False, **parts)


def _element(optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional is empty")
    return optional


_define("Optional", lambda value=None, type=None: value, gradient=lambda g: g.dy)
_define("OptionalGetElement", _element, gradient=lambda g: g.dy)
_define("OptionalHasElement", lambda optional=None: np.asarray(optional is not None), gradient=zero_gradient)


def _place(sequence: SharedSequence, position: Array | None, last: int) -> int:
    """Counted from the front. Left out, it is the last that is allowed."""
    at = last if position is None else int(position.item())
    if not -len(sequence) <= at <= last or last < 0:
        raise IndexError(f"a sequence of {len(sequence)} has no position {at}")
    return at + len(sequence) if at < 0 else at


def _inserted(sequence: SharedSequence, at: int, tensor: Array) -> SharedSequence:
    if at == len(sequence):
        return sequence.appended(tensor)
    items = list(sequence)
    return SharedSequence.of([*items[:at], tensor, *items[at:]])


def _insert(sequence: SharedSequence, tensor: Array, position: Array | None = None) -> SharedSequence:
    if sequence and (dtype := _at(sequence).dtype) != tensor.dtype:
        raise TypeError(f"a sequence of {dtype} cannot hold {tensor.dtype}")
    return _inserted(sequence, _place(sequence, position, len(sequence)), tensor)


def _erased(sequence: SharedSequence, at: int) -> SharedSequence:
    if at == len(sequence) - 1:
        return sequence.without_last()
    return SharedSequence.of(item for index, item in enumerate(sequence) if index != at)


def _index(sequence: SharedSequence, position: Array | None) -> int:
    return _place(sequence, position, len(sequence) - 1)


def _at(sequence: SharedSequence, position: Array | None = None) -> Any:
    return sequence.at(_index(sequence, position))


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


def _concat(sequence: SharedSequence, axis: int, new_axis: int = 0) -> Array:
    return np.stack(list(sequence), axis) if new_axis else np.concatenate(list(sequence), axis)


_define("SequenceEmpty", lambda dtype=1: [])
_define("SequenceConstruct", lambda *tensors: list(tensors))
_define("SequenceInsert", _insert)
_define("SequenceErase", lambda sequence, position=None: _erased(sequence, _index(sequence, position)), guard=True)
_define("SequenceAt", _at, guard=True)
_define("SequenceLength", lambda sequence: np.array(len(sequence), np.int64), guard=True, shape_only=(0,))
_define("SplitToSequence", _split)
_define("ConcatFromSequence", _concat)


def _insert_gradient(dy: SharedSequence, sequence: SharedSequence, _: Array, position: Array | None = None) -> Any:
    at = _place(sequence, position, len(sequence))
    return [_erased(dy, at), dy.at(at)]


def _erase_gradient(dy: SharedSequence, sequence: SharedSequence, position: Array | None = None) -> Any:
    at = _index(sequence, position)
    return [_inserted(dy, at, sequence.zeros.at(at))]


def _concat_gradient(dy: Array, sequence: SharedSequence, *, axis: int, new_axis: int = 0) -> Any:
    shapes = [item.shape for item in sequence]
    ends = np.cumsum([1 if new_axis else shape[axis] for shape in shapes])
    return [[part.reshape(shape) for part, shape in zip(np.split(dy, ends[:-1], axis), shapes, strict=True)]]


def _split_gradient(dy: SharedSequence, x: Array, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    return [_concat(dy, axis, split is None and not keepdims) if dy else np.zeros_like(x)]


SEQUENCE_GRADIENTS: dict[str, Callable[..., Iterable[Any]]] = {
    "ConcatFromSequence": _concat_gradient,
    "Identity": lambda dy, x: [dy],
    "SequenceAt": lambda dy, sequence, position: [sequence.zeros.replaced(_index(sequence, position), dy)],
    "SequenceConstruct": lambda dy, *tensors: dy,
    "SequenceErase": _erase_gradient,
    "SequenceInsert": _insert_gradient,
    "SplitToSequence": _split_gradient,
}
"""Operator → its gradients, one per input from the first on, from (dy, *inputs, **attributes)."""
