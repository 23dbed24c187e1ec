"""Following one element from a node's result into its operands. See the viewer's panels/following.ts."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from workbench.diagnosis.nonfinite.elements import moved_places, operands_of
from workbench.graph.values import loaded
from workbench.ops.core import links, registry
from workbench.ops.core.call import Call, Info, Mismatch, Unknown
from workbench.ops.core.definition import Operator
from workbench.ops.core.links import Relation
from workbench.scheduler.state import Firing
from workbench.trace.recording import Recording
from workbench.views.numbering import Json
from workbench.views.statistics import index_of
from workbench.views.subjects.subject import Subject

Tie = tuple[list[int], list[int]]
"""Axes of an operand and axes of the first result, which count through the same places in the same order."""

_MOST_READ = 256  # Elements. Larger operands hold no axes or sizes.


def ties(recording: Recording, firing: Firing) -> dict[int, list[Tie]]:
    """By the position of the operand. They come from the rule that spreads the names of axes."""
    node, operator = firing.node, registry.find(firing.node)
    result = _shape(recording, firing.writes[0]) if firing.writes else None
    if result is None or math.prod(result) < 2 or not firing.reads:
        return {}
    shapes = {at: shape for at, read in enumerate(firing.reads) if (shape := _shape(recording, read)) is not None}
    try:
        if operator.axes:
            inputs = [read and _info(recording.kept(read)) for read in firing.reads]
            call = Call(node, inputs, [Info(_shape(recording, each)) for each in firing.writes])
            mixed = {(0, axis) for axis in _mixed(operator, call)}
            found = [link for link in operator.axes(call) if mixed.isdisjoint(link.inputs)]
        else:
            found = list(links.aligned_right(dict(shapes), result)) if operator.elementwise else []
    except (Unknown, Mismatch):
        return {}
    tied: dict[int, list[Tie]] = {}
    for link in found:
        targets = [axis for output, axis in link.outputs if output == 0]
        if link.relation in (Relation.SAME, Relation.REGROUPED, Relation.SIZED, Relation.JOINED) and targets:
            for at in shapes.keys() & {at for at, _ in link.inputs}:
                axes = [axis for other, axis in link.inputs if other == at]
                if math.prod(shapes[at][axis] for axis in axes) == math.prod(result[axis] for axis in targets):
                    tied.setdefault(at, []).append((axes, targets))
    return tied


def _mixed(operator: Operator, call: Call) -> Iterable[int]:
    """That an operator keeps an axis does not say that its elements stay in their places."""
    if operator.mixes:
        return operator.mixes(call)
    if operator.channels_first:
        return range(2, call.rank())
    return (
        range(call.rank()) if operator.axes in (links.unchanged, links.all_alike) and not operator.elementwise else ()
    )


def source(subject: Subject, name: str, step: int, iteration: int | None, at: Sequence[int]) -> Json:
    """For a node that only moves data: the operand and the element of it that an element of a result is a copy of."""
    recording, iterations = subject.recording, subject.trace(step).iterations(name)
    value = (name, iterations - 1 if iteration is None else min(iteration, iterations - 1))
    firing = recording.maker(value) if iterations else None
    moved = firing and moved_places(firing, operands_of(recording, firing), value)
    if firing and moved and len(at) == moved[0].ndim and np.all(np.less(at, moved[0].shape)):
        number = int(moved[0][tuple(at)])
        for position, start in reversed(moved[1].items()):
            if number >= start and (read := firing.reads[position]) and (shape := _shape(recording, read)) is not None:
                return {"tensor": read[0], "iteration": read[1], "element": index_of(number - start, shape)}
    return {}


def _shape(recording: Recording, value: Any) -> tuple[int, ...] | None:
    return getattr(recording.values.get(value), "shape", None)


def _info(kept: Any) -> Info:
    shape = getattr(kept, "shape", None)
    return Info.of(loaded(kept)) if shape is not None and math.prod(shape) <= _MOST_READ else Info(shape)
