"""Which elements of its operands an element of a result depends on.

It is exact for elementwise nodes and for those that only move data. For any other node, every element is taken to
depend on all of every operand, which can add a suspect and never loses one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.graph.dtypes import Array, is_float
from workbench.graph.iterations import Value, loop_role
from workbench.graph.node import Node
from workbench.graph.values import as_operand, count_nonfinite
from workbench.ops.core import registry
from workbench.ops.core.broadcasting import lined_up
from workbench.ops.core.call import Call, Info
from workbench.ops.core.legacy import modern_attributes
from workbench.scheduler.state import Firing
from workbench.trace.recording import Recording

Index = tuple[int, ...]


class Spread(NamedTuple):
    """inherited: the elements of a result that have a non-finite operand. causes: those elements of the operands."""

    inherited: Array
    causes: dict[Value, Array]


def index_in(array: Array, position: int) -> Index:
    """From a position in the flattened array."""
    return tuple(map(int, np.unravel_index(position, array.shape)))


def first_index(mask: Array) -> Index:
    return index_in(mask, int(np.argmax(mask)))


def index_text(index: Sequence[int]) -> str:
    return f"[{', '.join(map(str, index))}]"


def nonfinite_elements(recording: Recording, value: Value) -> Array | None:
    """A mask, or None if the value is finite. The engine has checked all but the inputs and weights."""
    is_unchecked = value[0] in recording.sources and count_nonfinite(as_operand(recording.kept(value)))
    if value not in recording.nonfinite and not is_unchecked:
        return None
    array = recording.numbers(value)
    if not isinstance(array, np.ndarray) or not is_float(array.dtype):
        return None
    mask = np.asarray(~np.isfinite(array))
    return mask if mask.any() else None


def operands_of(recording: Recording, firing: Firing) -> list[Any]:
    """Shaped to broadcast from the right, as the second operand of an operator from before opset 7 need not be."""
    node, operands = firing.node, list[Any](read and recording.numbers(read) for read in firing.reads)
    if (align := modern_attributes(node).get("align")) is not None and registry.find_built_in(node).broadcasts:
        operands[1] = operands[1].reshape(lined_up(operands[1].shape, operands[0].ndim, align))
    return operands


def lines_up(recording: Recording, firing: Firing, shape: tuple[int, ...]) -> bool:
    """Whether each element of a result of this shape comes from the same place in the broadcast operands."""
    node = firing.node
    if node.domain and node.origin:
        node = recording.plan.graph.by_name[node.origin]
        if "align" in modern_attributes(node):  # Its gradient reads the operands in another order.
            return False
    shapes = [getattr(each, "shape", None) for each in operands_of(recording, firing) if each is not None]
    if not registry.find(node).elementwise or None in shapes:
        return False
    try:
        return np.broadcast_shapes(shape, *shapes) == shape  # type: ignore[arg-type]
    except ValueError:
        return False


def spread(recording: Recording, firing: Firing, result: Value, chosen: Array) -> Spread:
    """Follows the `chosen` elements of a result back by one node."""
    node, unread = firing.node, registry.find(firing.node).shape_only
    masks = {
        at: nonfinite_elements(recording, read) for at, read in enumerate(firing.reads) if read and at not in unread
    }
    spoiled = {at: mask for at, mask in masks.items() if mask is not None}
    if not spoiled:
        return Spread(np.zeros_like(chosen), {})
    operands = operands_of(recording, firing)
    if lines_up(recording, firing, chosen.shape):
        inherited, reached = _through_broadcast(node, operands, spoiled, chosen)
    elif (places := moved_places(firing, operands, result)) is not None and places[0].shape == chosen.shape:
        inherited, reached = _through_moves(*places, spoiled, chosen)
    else:
        inherited, reached = chosen, spoiled
    causes: dict[Value, Array] = {}
    for at, mask in reached.items():
        if (read := firing.reads[at]) and mask.any():
            causes[read] = causes.get(read, False) | mask
    return Spread(inherited, causes)


def _through_broadcast(
    node: Node, operands: list[Any], spoiled: dict[int, Array], chosen: Array
) -> tuple[Array, dict[int, Array]]:
    inherited, reached = np.zeros_like(chosen), {}
    for at, mask in spoiled.items():
        shape = operands[at].shape
        hit = chosen & mask.reshape(shape)
        if registry.find(node).chooses:
            hit = hit & (operands[0] if at == 1 else ~operands[0])
        inherited |= hit
        padded = (1,) * (chosen.ndim - len(shape)) + shape
        stretched = tuple(axis for axis, size in enumerate(padded) if size == 1)
        reached[at] = np.asarray(np.any(hit, axis=stretched)).reshape(mask.shape)
    return inherited, reached


def moved_places(firing: Firing, operands: list[Any], result: Value) -> tuple[Array, dict[int, int]] | None:
    """Numbers the elements of the moved operands from 1, and lets the kernel move the numbers.

    Gives the moved numbers, and the first number of each operand.
    """
    node, role = firing.node, loop_role(firing.node)
    operator = registry.find(node)
    if not (operator.moves or role):
        return None
    numbered, starts, start = list(operands), {}, 1
    for at, operand in enumerate(operands if operator.moves == "all" or role else operands[:1]):
        if isinstance(operand, np.ndarray) and is_float(operand.dtype):
            numbered[at], starts[at] = np.arange(start, start + operand.size).reshape(operand.shape), start
            start += operand.size
    if any(at not in starts and is_float(getattr(operand, "dtype", None)) for at, operand in enumerate(operands)):
        return None  # It has a fill value, which cannot be told from a number.
    infos = [None if operand is None else Info.of(operand) for operand in numbered]
    call = Call(node, infos, [Info() for _ in node.outputs])
    try:
        moved = operator.kernels[0].run(call, [*numbered, firing.iteration] if role == "Pop" else numbered)
    except Exception:  # Another kernel ran this node. The coarse answer serves.
        return None
    return moved[firing.writes.index(result)], starts


def _through_moves(
    places: Array, starts: dict[int, int], spoiled: dict[int, Array], chosen: Array
) -> tuple[Array, dict[int, Array]]:
    taken, reached = places[chosen], {}
    for at, mask in spoiled.items():
        own = taken[(taken >= starts[at]) & (taken < starts[at] + mask.size)]
        hit = np.zeros(mask.size, bool)
        hit[own - starts[at]] = True
        reached[at] = hit.reshape(mask.shape) & mask
    return chosen, reached
