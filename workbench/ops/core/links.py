"""Axis rules: which axes of a node's inputs become which axes of its outputs.

One rule serves two purposes. Axis names spread along its links, and a wrong size is traced back along them.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from workbench.graph.graph import Dim, Shape
from workbench.ops.core.call import Call, element_count

Slot = tuple[int, int]
"""The position of an input or output, and one of its axes."""


class Relation(Enum):
    SAME = auto()  # One axis, perhaps resized. Inputs that name it differently are in conflict.
    JOINED = auto()  # The inputs lie end to end, so their names may differ.
    NAMED = auto()  # The name carries over and the size does not.
    REGROUPED = auto()  # The same elements, merged or split into other axes.
    SIZED = auto()  # The size comes from these input axes and the name does not.
    GIVEN = auto()  # The size is an element of an input: the slots hold that element in place of an axis.
    LEFT_OVER = auto()  # The size is what such elements leave of the whole, as for a -1 in a shape.


class Link(NamedTuple):
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    relation: Relation = Relation.SAME


def link(source: int, target: int, relation: Relation = Relation.SAME, *, input: int = 0) -> Link:
    """An axis of one input becomes an axis of the first output."""
    return Link(((input, source),), ((0, target),), relation)


def unchanged(call: Call) -> Iterator[Link]:
    """The first output has the axes of the first input."""
    return (link(axis, axis) for axis in range(call.rank()))


def all_alike(call: Call) -> Iterator[Link]:
    """Every output has the axes of the first input."""
    for axis in range(call.rank()):
        yield Link(((0, axis),), tuple((index, axis) for index in range(len(call.outputs))))


def broadcast(call: Call) -> Iterator[Link]:
    shapes = {index: shape for index in call.given if (shape := call.info(index).shape) is not None}
    return aligned_right(shapes, call.output_shape())


def aligned_right(shapes: dict[int, Shape], result: Shape) -> Iterator[Link]:
    """Broadcasting. The longest operand comes first, so its names win. An axis that is stretched is not linked."""
    longest_first = sorted(shapes.items(), key=lambda item: -len(item[1]))
    for back in range(1, len(result) + 1):
        slots = tuple(
            (index, len(shape) - back)
            for index, shape in longest_first
            if back <= len(shape) and (shape[-back] != 1 or result[-back] == 1)
        )
        yield Link(slots, ((0, len(result) - back),))


def surviving(axes: Iterable[int], targets: Iterable[int]) -> Iterator[Link]:
    return (link(axis, target) for axis, target in zip(axes, targets, strict=True))


def regrouped(sources: Sequence[int], targets: Sequence[int]) -> Link:
    relation = Relation.SAME if len(sources) == len(targets) == 1 else Relation.REGROUPED
    return Link(tuple((0, axis) for axis in sources), tuple((0, axis) for axis in targets), relation)


def reshaped(before: Shape, after: Shape) -> list[Link]:
    """Pairs runs of axes that hold the same elements, from the front and, if a dynamic size stops that, the back."""
    sources, targets = list(enumerate(before)), list(enumerate(after))
    groups = _take_groups(sources, targets)
    sources.reverse()
    targets.reverse()
    groups += _take_groups(sources, targets)
    if sources and targets:
        groups.append(([axis for axis, _ in sources], [axis for axis, _ in targets]))
    return [regrouped(sorted(left), sorted(right)) for left, right in groups]


def _take_groups(sources: list[tuple[int, Dim]], targets: list[tuple[int, Dim]]) -> list[tuple[list[int], list[int]]]:
    groups: list[tuple[list[int], list[int]]] = []
    while sources and targets:
        if (sources[0][1] == 1) != (targets[0][1] == 1):
            del (sources if sources[0][1] == 1 else targets)[0]
            continue
        taken, given = 1, 1
        while taken + given > 2 or sources[0][1] != targets[0][1]:
            left = element_count([size for _, size in sources[:taken]])
            right = element_count([size for _, size in targets[:given]])
            if left is None or right is None or taken > len(sources) or given > len(targets):
                return groups
            if left == right:
                break
            taken, given = (taken + 1, given) if left < right else (taken, given + 1)
        groups.append(([axis for axis, _ in sources[:taken]], [axis for axis, _ in targets[:given]]))
        del sources[:taken], targets[:given]
    return groups
