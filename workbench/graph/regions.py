"""Regions of a tensor. A node stores one as the text between NumPy's brackets, such as "0, 2:4"."""

import operator
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph.graph import Dim, Shape
from workbench.text import count, shape_text

VIEW, ASSEMBLE, SUM_SLICES = "View", "Assemble", "SumSlices"
WHOLE = "..."

Item: TypeAlias = int | slice | EllipsisType | None


def region_text(key: Any) -> str:
    """The text of what a user wrote between brackets."""
    items = key if isinstance(key, tuple) else (key,)
    if sum(item is ... for item in items) > 1:
        raise WorkbenchError("An index can hold only one ellipsis.")
    return ", ".join(map(_item_text, items)) or WHOLE


def _item_text(item: Any) -> str:
    if item is None or item is ...:
        return "None" if item is None else WHOLE
    if not isinstance(item, slice):
        return _whole_number(item)
    start, stop, step = ("" if part is None else _whole_number(part) for part in (item.start, item.stop, item.step))
    if step == "0":
        raise WorkbenchError("The step of a slice cannot be 0.")
    return f"{start}:{stop}" if step in ("", "1") else f"{start}:{stop}:{step}"


def _whole_number(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise WorkbenchError(
            f"An index holds whole numbers, slices of them, None and ..., not {type(value).__name__}. "
            "To pick by a list, a mask or another tensor, use Gather, Compress or Slice."
        )
    return str(operator.index(value))


@lru_cache(maxsize=4096)
def region_key(region: str) -> tuple[Item, ...]:
    """The index for NumPy. It always has an ellipsis, so that a single element is an array too."""
    items = tuple(_item(text.strip()) for text in region.split(","))
    return items if ... in items else (*items, ...)


def _item(text: str) -> Item:
    if text in ("None", WHOLE):
        return None if text == "None" else ...
    return slice(*(int(part) if part else None for part in text.split(":"))) if ":" in text else int(text)


def region_axes(region: str, rank: int) -> list[tuple[int | None, int | slice]]:
    """Each item with the axis that it indexes, the ellipsis written out. A new axis has None and a full slice."""
    key = region_key(region)
    skipped = rank - sum(item is not None and item is not ... for item in key)
    if skipped < 0:
        raise IndexError(f"[{region}] has {rank - skipped} indices, but the tensor has {count(rank, 'dimension')}")
    axes = iter(range(rank))
    pairs: list[tuple[int | None, int | slice]] = []
    for item in key:
        if item is ...:
            pairs += [(next(axes), slice(None)) for _ in range(skipped)]
        else:
            pairs.append((None, slice(None)) if item is None else (next(axes), item))
    return pairs


def region_shape(region: str, shape: Shape) -> Shape:
    """Raises IndexError, with the numbers, if the region does not lie in the shape."""
    sizes: list[Dim] = []
    for axis, item in region_axes(region, len(shape)):
        size = 1 if axis is None else shape[axis]
        if isinstance(item, slice):
            whole = item.start in (None, 0) and item.stop is None and item.step is None
            sizes.append(len(range(size)[item]) if isinstance(size, int) else size if whole else None)
        elif isinstance(size, int) and not -size <= item < size:
            raise IndexError(f"[{region}] lies outside {shape_text(shape)}: axis {axis} has no index {item}")
    return tuple(sizes)


class Canvas:
    """Tells where regions overlap and what they leave out.

    It has a cell for each block between the regions' edges, and not for each element, so a large tensor costs no more
    than a small one. `regions` must therefore list all that will be asked about.
    """

    def __init__(self, shape: Sequence[int], regions: Iterable[str]) -> None:
        boxes = {region: _box(region, shape) for region in (WHOLE, *regions)}
        edges = [_edges([box[axis] for box in boxes.values()], size) for axis, size in enumerate(shape)]
        self._cells: dict[str, Any] = {region: (*map(_cells, box, edges), ...) for region, box in boxes.items()}
        self._marks = np.full([len(axis) - 1 for axis in edges], -1, np.int32)

    def paint(self, region: str, mark: int = 0) -> int | None:
        """Marks a region, and returns the highest mark that this covers up, if any."""
        cells = self._marks[self._cells[region]]
        covered = int(cells.max(initial=-1))
        cells[...] = mark
        return None if covered < 0 else covered

    def is_painted(self, region: str = WHOLE) -> bool:
        return bool((self._marks[self._cells[region]] >= 0).all())


def _box(region: str, shape: Sequence[int]) -> list[range]:
    """The ascending positions that a region takes on each axis."""
    box = []
    for axis, item in region_axes(region, len(shape)):
        if axis is not None:
            taken = range(shape[axis])[item if isinstance(item, slice) else slice(item, item + 1 or None)]
            box.append(range(0) if not taken else taken if taken.step > 0 else taken[::-1])
    return box


def _edges(ranges: Sequence[range], size: int) -> Sequence[int]:
    if any(taken.step != 1 for taken in ranges):
        return range(size + 1)
    return sorted({edge for taken in ranges for edge in (taken.start, taken.stop)})


def _cells(taken: range, edges: Sequence[int]) -> slice:
    return slice(bisect_left(edges, taken.start), bisect_left(edges, taken.stop), taken.step)
