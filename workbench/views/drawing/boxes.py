"""The parts of a drawing."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from workbench.graph.node import Node
from workbench.views.labels import text_width

if TYPE_CHECKING:
    from workbench.views.drawing.draw import Level

_GATE = 7


@dataclass(slots=True, eq=False)
class Box:
    """A group or section has a drawing of its own, which tensors enter and leave through an entry or an exit each."""

    kind: Literal["node", "input", "output", "group", "section", "entry", "exit"]
    name: str  # Of the node or the tensor.
    title: str = ""
    lines: list[str] = field(default_factory=list)
    family: str = "other"
    members: list[Node] = field(default_factory=list)  # Its node first, then those folded into it.
    weights: list[str] = field(default_factory=list)  # The tensors folded into it.
    numbered: list[tuple[int, str, str]] = field(default_factory=list)  # A tiny weight: its line, tensor and name.
    level: "Level | None" = None
    beside: "Box | None" = None  # For a gradient: the forward node whose row it shares.
    x: float = 0  # The centre.
    y: float = 0
    width: float = _GATE
    height: float = _GATE
    least_width: float = 0

    @property
    def inside(self) -> "Drawing | None":
        """It is laid out now, if it has not been. `level.group.nodes` costs nothing."""
        return self.level.drawing() if self.level else None

    @property
    def is_gate(self) -> bool:
        return self.kind in ("entry", "exit")

    def fit_its_text(self) -> None:
        if not self.is_gate:
            title = text_width(self.title, 16) + 18 + 10 * bool(self.level)
            widest = max([title, self.least_width, *(text_width(line, 10.5) for line in self.lines)])
            self.width = round(max(widest + 24, {"node": 104, "group": 168}.get(self.kind, 56)))
            self.height = 28 + 14 * len(self.lines) + 2 * bool(self.lines) + 6 * bool(self.level)


@dataclass(slots=True, eq=False)
class Edge:
    """way: gradients go "up", and a value that a gradient needs goes "across"."""

    source: Box
    target: Box
    tensor: str
    label_width: float = 0
    label_height: float = 28
    way: Literal["down", "up", "across"] = "down"
    ports: list[tuple[Node, int]] = field(default_factory=list)  # The inputs that it leads to; none for an output.
    points: list[tuple[float, float]] = field(default_factory=list)  # A start, then three per cubic curve.
    label: tuple[float, float] | None = None  # The middle of its left side.
    is_long: bool = False

    @property
    def ends(self) -> tuple[Box, Box]:
        """The upper, then the lower."""
        return (self.target, self.source) if self.way == "up" else (self.source, self.target)


@dataclass(slots=True, eq=False)
class Drawing:
    boxes: list[Box] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    width: float = 0
    height: float = 0

    def all_boxes(self) -> Iterator[Box]:
        for box in self.boxes:
            yield box
            if box.inside:
                yield from box.inside.all_boxes()
