"""The dims phase as events. A wave is what happens at one depth of the graph, on the way down or up."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby
from typing import Any

from workbench.dims.axes import AxisNames
from workbench.dims.shapes import Shapes
from workbench.events import AxesNamed, DimsInferred, Event, Found
from workbench.findings import Finding
from workbench.graph.graph import Shape
from workbench.graph.node import Node
from workbench.graph.order import prerequisites
from workbench.text import UNNAMED

Wave = list[tuple[Any, ...]]
"""Events without their step and phase: the class, then the other fields."""

_dtype_name = cache(str)  # NumPy works it out in Python each time.


def without_stand_ins(shape: Shape | None) -> Shape | None:
    if shape is None or str not in map(type, shape):
        return shape
    return tuple(None if isinstance(size, str) and size.startswith(UNNAMED) else size for size in shape)


def dims_events(shapes: Shapes, names: AxisNames, findings: Sequence[Finding]) -> list[Event]:
    """Shapes travel down, then names down and up. The last wave has step -1."""
    depth = _depths(shapes)
    waves: list[Wave] = [[] for _ in range(max(depth.values(), default=0) + 1)]
    for tensor, info in shapes.infos.items():
        node = shapes.graph.writer.get(tensor)
        dtype = None if info.dtype is None else _dtype_name(info.dtype)
        waves[depth[node]].append((DimsInferred, node and node.name, tensor, without_stand_ins(info.shape), dtype))
    for node, fault in shapes.faults.items():
        waves[depth.get(node, 0)].append((Found, fault))
    for direction, sweep in groupby(names.history, lambda naming: naming.direction):
        waves += _by_depth(
            (depth[n.node] * (1 if direction == "down" else -1), (AxesNamed, n.node and n.node.name, *n[1:]))
            for n in sweep
        )
    faults = set(map(id, shapes.faults.values()))
    waves[-1] += [(Found, finding) for finding in findings if id(finding) not in faults]
    waves = [wave for wave in waves if wave]
    return [kind(step, "dims", *fields) for step, wave in enumerate(waves, -len(waves)) for kind, *fields in wave]


def _depths(shapes: Shapes) -> dict[Node | None, int]:
    depth: dict[Node | None, int] = {None: 0}
    for node in shapes.calls:
        parents = (depth[shapes.graph.writer.get(name)] + 1 for name in prerequisites(node))
        depth[node] = max(parents, default=0)
    return depth


def _by_depth(entries: Iterable[tuple[int, tuple[Any, ...]]]) -> list[Wave]:
    waves: dict[int, Wave] = {}
    latest: dict[str, int] = {}
    for depth, entry in entries:
        # Two readers may name one tensor, and the later event holds the names of both.
        depth = latest[entry[2]] = max(depth, latest.get(entry[2], depth))
        waves.setdefault(depth, []).append(entry)
    return [waves[depth] for depth in sorted(waves)]
