"""Gradients through ONNX sequences, in which exporters collect the results of a loop.

The gradient of a sequence is a list with one gradient per tensor. A sequence has no shape before the run, so these
rules work on values, and write no nodes.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from workbench.dims.shapes import Shapes
from workbench.graph.dtypes import Array, DType, read_only
from workbench.graph.node import OWN_DOMAIN
from workbench.graph.wiring import CONTROL_OPS
from workbench.ops.core import registry
from workbench.ops.core.backward import NoGradient
from workbench.ops.core.call import Call
from workbench.ops.core.definition import Kernel, Operator

SUM_SEQUENCES = "SumSequences"
_NOTHING = read_only(np.zeros(16, np.uint8))  # Every element of a shared zero lies here.
_WRITERS = CONTROL_OPS | {"Identity", "SequenceConstruct", "SequenceErase", "SequenceInsert", "SplitToSequence"}


def zeros_like(value: Any) -> Any:
    """Those of a sequence take no memory, since most of its tensors get no gradient from any one reader."""
    if isinstance(value, list):
        return [_zeros(item.shape, item.dtype) for item in value]
    if not isinstance(value, np.ndarray):
        raise NoGradient("gradients do not pass through optionals or maps")
    return np.zeros(value.shape, value.dtype)


def added(first: Any, second: Any) -> Any:
    if isinstance(first, list):
        pairs = zip(first, second, strict=True)
        return [a if b.base is _NOTHING else b if a.base is _NOTHING else added(a, b) for a, b in pairs]
    return np.asarray(first + second)


@lru_cache(maxsize=256)
def _zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    return np.ndarray(shape, dtype, _NOTHING, strides=(0,) * len(shape))


def may_be_a_sequence(shapes: Shapes, tensor: str) -> bool:
    """Before the run, a sequence looks like a tensor of which nothing is known."""
    node = shapes.graph.writer.get(tensor)
    return shapes.info(tensor).dtype is None and (node is None or node.op in _WRITERS or node.calls_function)


def _position(position: Array | None, length: int, usual: int) -> int:
    index = usual if position is None else int(position.item())
    return index + length if index < 0 else index


def _at(dy: Array, sequence: list[Array], position: Array) -> list[Any]:
    gradient = zeros_like(sequence)
    gradient[position.item()] = dy
    return [gradient]


def _insert(dy: list[Array], sequence: list[Array], tensor: Array, position: Array | None = None) -> list[Any]:
    at = _position(position, len(sequence), len(sequence))
    return [[*dy[:at], *dy[at + 1 :]], dy[at]]


def _erase(dy: list[Array], sequence: list[Array], position: Array | None = None) -> list[Any]:
    at = _position(position, len(sequence), -1)
    return [[*dy[:at], zeros_like(sequence[at]), *dy[at:]]]


def _concat(dy: Array, sequence: list[Array], *, axis: int, new_axis: int = 0) -> list[Any]:
    ends = np.cumsum([1 if new_axis else item.shape[axis] for item in sequence])
    return [[part.reshape(item.shape) for part, item in zip(np.split(dy, ends[:-1], axis), sequence, strict=True)]]


def _split(dy: list[Array], x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    join = np.stack if split is None and not keepdims else np.concatenate
    return [join(dy, axis) if dy else zeros_like(x)]


RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "ConcatFromSequence": _concat,
    "Identity": lambda dy, x: [dy],
    "SequenceAt": _at,
    "SequenceConstruct": lambda dy, *tensors: dy,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SplitToSequence": _split,
}
"""Operator → its gradients, one per input from the first on, from (dy, *inputs, **attributes)."""


def kernel(function: Callable[..., Any]) -> Kernel:
    """From `function(*inputs, **attributes)`, which takes tensors and sequences alike."""

    def run(call: Call, values: Sequence[Any]) -> list[Any]:
        return [function(*values, **call.attributes)]

    return Kernel("numpy", run, lambda call: None, "it takes any tensor or sequence")


registry.built_in[OWN_DOMAIN, SUM_SEQUENCES] = Operator(
    family="gradient",
    kernels=(kernel(lambda *parts: reduce(added, parts)),),
    gradient=lambda g: [g.dy] * len(g.inputs),
    foldable=False,
)
