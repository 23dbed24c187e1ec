"""The parts that Concats have joined a tensor from. They may be of very different sizes, as boxes and scores are."""

import math

import numpy as np

from workbench.graph.dtypes import Array
from workbench.graph.iterations import Address
from workbench.runners.runner import Run, Step

_DEEPEST = 3  # Concats within Concats.


def parts_of(run: Run, address: Address, depth: int = _DEEPEST) -> Array | None:
    """For each element the number of its part, or None if the tensor is of one piece."""
    way = way_from_a_concat(run, address) if depth else []
    if not (way and (node := way[-1].node)):
        return None
    *later, first = way
    numbered, count = [], 0
    for read in first.reads:
        inner = parts_of(run, read, depth - 1)
        if (shape := run.shape(read)) and len(shape) == len(run.shape(first.writes[0]) or ()):  # Not a scale.
            numbered.append(count + (np.zeros(shape, np.int64) if inner is None else inner))
            count = int(numbered[-1].max(initial=count)) + 1
    try:
        parts = np.concatenate(numbered, node.attributes.get("axis", 0))
        for step in reversed(later):
            if step.node and step.op == "Transpose":
                parts = parts.transpose(step.node.attributes.get("perm"))
            parts = parts.reshape(run.shape(step.writes[0]) or ())
    except ValueError:  # A tensor on the way was set by hand, or is no longer kept.
        return None
    return parts


def way_from_a_concat(run: Run, address: Address) -> list[Step]:
    """Back to a Concat, through steps that keep the shape or only rearrange. Empty if there is none."""
    way = list[Step]()
    while (step := run.maker.get(address)) and (shape := run.shape(address)) and step.writes[0] == address:
        way.append(step)
        if step.op in ("Concat", "QLinearConcat"):
            return way
        if step.moves:
            sources = [read for read in step.reads[:1] if math.prod(run.shape(read) or ()) == math.prod(shape)]
        else:
            sources = [read for read in step.reads if run.shape(read) == shape]
        if not sources:
            break
        address = sources[0]
    return []


def extent(part: Array) -> str:
    """Where the true elements lie, along the axis on which they take the least room."""
    spans = [(int(places.min()), int(places.max()) + 1) for places in np.nonzero(part)]
    axis = min(range(part.ndim), key=lambda axis: (spans[axis][1] - spans[axis][0]) / part.shape[axis])
    return f"{spans[axis][0]}:{spans[axis][1]} of axis {axis}"
