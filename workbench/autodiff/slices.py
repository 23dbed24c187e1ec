"""The gradient of a tensor that is read in slices.

A node that only reads a region hands its gradient on unchanged, with the region beside it. Padding each to the whole
tensor and adding them up would give the same numbers, with a zero fill and a sum for every slice.
"""

from collections.abc import Sequence
from typing import NamedTuple

from workbench.autodiff.expansion import Expansion
from workbench.graph.graph import Graph
from workbench.graph.regions import VIEW, Canvas, region_text
from workbench.ops.core import registry
from workbench.ops.core.call import Call, Unknown
from workbench.ops.indexing import python_slices

HANDED_ON = Expansion(Graph(inputs=("dy",), outputs=("dy",)), operands=(0,), results=(0,), steps=())


def region_read(call: Call) -> str | None:
    """The region of its first input that a node gives out, if that is all it does and is known before the run."""
    node = call.node
    is_slice = (node.domain, node.op) == ("", "Slice")
    if (
        not (is_slice or node.is_own(VIEW))
        or not call.concrete
        or registry.find(node) is not registry.find_built_in(node)
    ):
        return None
    if not is_slice:
        return str(node.attributes["region"])
    try:
        return region_text(python_slices(call.sizes(), *map(call.integers, ("starts", "ends", "axes", "steps"))))
    except Unknown:
        return None


class Tiling(NamedTuple):
    overlaps: bool  # The parts must be added.
    has_gaps: bool  # The gradient must start as zeros.


def tiling(shape: Sequence[int], regions: Sequence[str]) -> Tiling:
    canvas = Canvas(shape, regions)
    covered_up = [canvas.paint(region) for region in regions]
    return Tiling(any(mark is not None for mark in covered_up), not canvas.is_painted())
