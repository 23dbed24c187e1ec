"""Spreading axis names down and up a graph, to a fixed point.

The user's names go first and as far as they can. Operators that fix a layout then name what is left. An axis never
loses a name, so the spreading ends, and takes linear time.
"""

import heapq
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from workbench.dims.mismatches import axis_links
from workbench.dims.shapes import Shapes
from workbench.graph.graph import Declaration, Dim
from workbench.graph.node import Node
from workbench.ops.core import registry
from workbench.ops.core.links import Link, Relation, Slot

Direction = Literal["down", "up"]
Place = tuple[str, int]
"""A tensor and one of its axes."""

_GENERATED = re.compile(r"\?.*|unk(nown)?_+\d+|[su]\d+|-?\d+|None|.*_dim_\d+|.*_dynamic_axes_\d+", re.DOTALL)
_SPATIAL = {1: ("L",), 2: ("H", "W"), 3: ("D", "H", "W")}
_CARRIES_NAMES = (Relation.SAME, Relation.JOINED, Relation.NAMED)


class Name(NamedTuple):
    text: str  # Empty for a merged axis with unnamed parts, which is kept so that a split can undo it.
    authority: Literal["given", "file", "operator"]
    origin: str  # As a message says it.
    previous: Place | None = None
    parts: tuple[tuple["Name | None", Dim], ...] = ()
    label_only: bool = False  # It came up into a weight, which other nodes may read in another sense.


class Naming(NamedTuple):
    """A tensor gained names."""

    node: Node | None
    tensor: str
    axes: tuple[str | None, ...]
    direction: Direction


def layout(rank: int) -> tuple[str, ...]:
    return ("N", "C", *_SPATIAL[rank - 2]) if rank - 2 in _SPATIAL else ()


class AxisNames:
    def __init__(self, shapes: Shapes, declared: Mapping[str, Declaration]) -> None:
        """`declared` describes the sources."""
        self.shapes = shapes
        self.names: dict[Place, Name] = {}
        self.history: list[Naming] = []
        self._graph = shapes.graph
        self._nodes = list(shapes.calls)
        self._links: dict[int, list[Link]] = {}
        self._due: dict[Direction, list[int]] = {"down": [], "up": []}
        self._queued: set[tuple[Direction, Node]] = set()
        self._name_sources(declared)
        self._spread()
        for node in self._nodes:
            if registry.find(node).channels_first and node not in shapes.faults:
                self._name_layout(node)
                self._spread()

    @cached_property
    def pattern(self) -> Hashable:
        return pattern_of(self.shapes)

    @cached_property
    def _from_inputs(self) -> set[str]:
        found = set(self._graph.inputs)
        for node in self._nodes:
            if not found.isdisjoint(node.reads):
                found.update(filter(None, node.outputs))
        return found

    @cached_property
    def _position(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self._nodes)}

    def of(self, tensor: str) -> tuple[str | None, ...] | None:
        shape = self.shapes.info(tensor).shape
        if shape is None:
            return None
        found = (self.names.get((tensor, axis)) for axis in range(len(shape)))
        return tuple((name.text or None) if name else None for name in found)

    def links(self, node: Node) -> list[Link]:
        if node in self.shapes.faults:
            return []
        call = self.shapes.calls[node]
        if id(call.outputs) not in self._links:  # Alike calls share their list of outputs.
            self._links[id(call.outputs)] = axis_links(call)
        return self._links[id(call.outputs)]

    def size(self, place: Place) -> Dim:
        shape = self.shapes.info(place[0]).shape or ()
        return shape[place[1]] if place[1] < len(shape) else None

    def path_to(self, place: Place) -> list[str]:
        """The tensors that a name passed on its way here."""
        path = [place]
        while previous := self.names[path[-1]].previous:
            path.append(previous)
        return [tensor for tensor, _ in reversed(path)]

    def _name_sources(self, declarations: Mapping[str, Declaration]) -> None:
        for tensor, declared in declarations.items():
            shape = self.shapes.info(tensor).shape
            if tensor not in self._graph.sources or shape is None or len(declared.shape or ()) != len(shape):
                continue
            origin = self._graph.source_title(tensor)
            found = {}
            for axis, size in enumerate(declared.shape or ()):
                if declared.axes and (text := declared.axes[axis]):
                    found[tensor, axis] = Name(text, "file" if tensor in self._graph.cuts else "given", origin)
                elif isinstance(size, str) and not _GENERATED.fullmatch(size):
                    found[tensor, axis] = Name(size, "file", origin)
            self._assign(None, found, "down")

    def _name_layout(self, node: Node) -> None:
        ends: tuple[tuple[str, Direction], ...] = ((node.inputs[0], "up"), (node.outputs[0], "down"))
        for tensor, direction in ends:
            texts = layout(len(self.shapes.info(tensor).shape or ()))
            found = {(tensor, axis): Name(text, "operator", node.title) for axis, text in enumerate(texts)}
            self._assign(node, found, direction)
            self._spread()

    def _spread(self) -> None:
        while self._due["down"] or self._due["up"]:
            for direction, due in self._due.items():
                while due:
                    node = self._nodes[abs(heapq.heappop(due))]
                    self._queued.discard((direction, node))
                    found = {
                        place: name for link in self.links(node) for place, name in self._pass(node, link, direction)
                    }
                    self._assign(node, found, direction)

    def _pass(self, node: Node, link: Link, direction: Direction) -> Iterator[tuple[Place, Name]]:
        if link.relation is not Relation.REGROUPED and link.relation not in _CARRIES_NAMES:
            return
        inputs, outputs = places(node.reads, link.inputs), places(node.outputs, link.outputs)
        senders, receivers = (inputs, outputs) if direction == "down" else (outputs, inputs)
        offered = [self._offer(place, direction) for place in senders]
        if link.relation is Relation.REGROUPED:
            parts = list(zip(offered, map(self.size, senders), strict=True))
            received = _regrouped(parts, [self.size(place) for place in receivers])
            yield from ((place, name) for place, name in zip(receivers, received, strict=False) if name)
        elif name := max(filter(None, offered), key=_precedence, default=None):
            if link.relation is Relation.NAMED and name.parts:
                return
            # What a node says of its outputs' axes, it says of all of them: Split names the siblings.
            yield from ((place, name) for place in receivers)
            if direction == "up":
                yield from ((place, name) for place in outputs)

    def _offer(self, place: Place, direction: Direction) -> Name | None:
        name = self.names.get(place)
        if name is None or (name.label_only and direction == "down"):
            return None
        return name._replace(previous=place)

    def _assign(self, node: Node | None, found: dict[Place, Name], direction: Direction) -> None:
        changed: dict[str, None] = {}
        for place, name in found.items():
            if (old := self.names.get(place)) and name.text and not old.text:
                # The last part of a merged axis has got its name. The old path stays, since a new one could loop.
                self.names[place] = name._replace(previous=old.previous, label_only=old.label_only)
                changed[place[0]] = None
            elif old is None:
                label_only = direction == "up" and place[0] not in self._from_inputs
                self.names[place] = name._replace(label_only=True) if label_only else name
                changed[place[0]] = None
        for tensor in changed:
            if any(axes := self.of(tensor) or ()):
                self.history.append(Naming(node, tensor, axes, direction))
            for reader in self._graph.readers.get(tensor, ()):
                self._queue("down", reader)
            if writer := self._graph.writer.get(tensor):
                self._queue("up", writer)

    def _queue(self, direction: Direction, node: Node) -> None:
        if node in self._position and (direction, node) not in self._queued:
            self._queued.add((direction, node))
            heapq.heappush(self._due[direction], self._position[node] * (1 if direction == "down" else -1))


def pattern_of(shapes: Shapes) -> Hashable:
    """All that names and conflicts depend on: how each node links its axes, and which sizes are equal, or are 1."""
    numbers: dict[Dim, int] = {1: 0}
    infos = {id(info): info for info in shapes.infos.values()}
    sizes = {
        key: info.shape and tuple(numbers.setdefault(size, len(numbers)) for size in info.shape)
        for key, info in infos.items()
    }
    alike = {id(call.outputs): call for call in shapes.calls.values()}
    links = {key: tuple(axis_links(call)) for key, call in alike.items()}
    return (
        tuple(shapes.faults),
        tuple([sizes[id(info)] for info in shapes.infos.values()]),
        tuple([links[id(call.outputs)] for call in shapes.calls.values()]),
    )


def places(tensors: Sequence[str], slots: Sequence[Slot]) -> list[Place]:
    return [(tensors[index], axis) for index, axis in slots if index < len(tensors) and tensors[index]]


def _precedence(name: Name) -> tuple[bool, bool]:
    return bool(name.text), name.authority != "operator"


def _regrouped(parts: list[tuple[Name | None, Dim]], sizes: list[Dim]) -> list[Name | None]:
    """The names of axes with these sizes, which hold the same elements as `parts`."""
    parts = [inner for name, size in parts for inner in _parts(name, size)]
    named = [name for name, _ in parts if name]
    if not named:
        return []
    if len(sizes) == 1:
        whole = all(name or size == 1 for name, size in parts)
        return [named[0]._replace(text="·".join(name.text for name in named) if whole else "", parts=tuple(parts))]
    for candidates in (parts, [part for part in parts if part[1] != 1]):
        if [size for _, size in candidates] == sizes:
            return [name for name, _ in candidates]
    return []


def _parts(name: Name | None, size: Dim) -> Sequence[tuple[Name | None, Dim]]:
    if name is None or not name.parts:
        return [(name, size)]
    return [(part and part._replace(previous=name.previous), length) for part, length in name.parts]
