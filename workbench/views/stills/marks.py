"""A drawing as rectangles, curves and text. Every still picture is made of these, whatever its format."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias
from xml.etree.ElementTree import Element, SubElement, tostring

from workbench.text import printable
from workbench.views.drawing.boxes import Box, Edge
from workbench.views.stills.looks import INK, PAPER, Line, Looks

Point: TypeAlias = tuple[float, float]
PADDING = 12
MAKER = "Workbench picture"
_ARROW_LENGTH, _ARROW_WIDTH = 0.7, 0.3  # Of the size of the small text.


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    fill: str
    colour: str = "none"
    thickness: float = 0
    radius: float = 0


class Curve(NamedTuple):
    points: Sequence[Point]  # A start, then three per cubic curve.
    colour: str
    thickness: float


class Arrowhead(NamedTuple):
    points: Sequence[Point]
    colour: str


class Text(NamedTuple):
    x: float
    y: float  # Of its baseline.
    text: str
    size: float
    colour: str
    is_bold: bool = False


Mark: TypeAlias = Rectangle | Curve | Arrowhead | Text


class Lettering(NamedTuple):
    """The sizes of a box's title and of all other text, and the distance between two lines."""

    title: float
    small: float
    leading: float

    def box_height(self, lines: int) -> float:
        return self.title + 15 + self.leading * lines


class Camera(NamedTuple):
    """Where the origin of a drawing lands on the page, and how much it is enlarged."""

    x: float
    y: float
    scale: float = 1

    def __call__(self, x: float, y: float) -> Point:
        return self.x + x * self.scale, self.y + y * self.scale


def drawn(
    boxes: Iterable[Box], edges: Iterable[Edge], looks: Looks, step: int, lettering: Lettering, camera: Camera
) -> Iterator[Mark]:
    scale = camera.scale
    small, leading, thickness = lettering.small * scale, lettering.leading * scale, lettering.small * scale / 10
    for edge in edges:
        lines, colour, is_reversed = looks.edge(edge, step)
        points = [camera(*point) for point in edge.points]
        yield Curve(points, colour, thickness)
        yield Arrowhead(_arrowhead(points if is_reversed else points[::-1], small), colour)
        if edge.label:
            x, y = camera(*edge.label)
            yield from stacked(lines, x, y - leading * len(lines) / 2, small, leading)
    for box in boxes:
        look = looks.box(box, step)
        x, y = camera(box.x - box.width / 2, box.y - box.height / 2)
        radius = (6 if box.kind not in ("input", "output") else 14) * scale
        outline = thickness * (2.2 if look.is_active else 1)
        yield Rectangle(x, y, box.width * scale, box.height * scale, look.fill, look.colour, outline, radius)
        if look.title:
            x, y = x + PADDING * scale, y + (lettering.title + 6) * scale
            yield Text(x, y, look.title, lettering.title * scale, INK, is_bold=True)
            yield from stacked(look.lines, x, y + 4 * scale, small, leading)


def stacked(lines: Iterable[Line], x: float, top: float, size: float, leading: float) -> Iterator[Text]:
    for index, line in enumerate(lines):
        yield Text(x, top + leading * (index + 0.5) + 0.35 * size, line.text, size, line.colour)


def _arrowhead(points: Sequence[Point], size: float) -> list[Point]:
    """At the first point."""
    x, y = points[0]
    back_x, back_y = next((point for point in points if math.dist(point, points[0]) > 3), (x, y - 1))
    length = math.dist((x, y), (back_x, back_y))
    along_x, along_y = (back_x - x) / length * size, (back_y - y) / length * size
    base_x, base_y = x + along_x * _ARROW_LENGTH, y + along_y * _ARROW_LENGTH
    return [(x, y), *((base_x + s * along_y, base_y - s * along_x) for s in (_ARROW_WIDTH, -_ARROW_WIDTH))]


def as_svg(marks: Iterable[Mark], width: float, height: float, fonts: str) -> str:
    page = _add(Element(""), "svg", xmlns="http://www.w3.org/2000/svg", width=round(width), height=round(height))
    page.set("viewBox", f"0 0 {round(width)} {round(height)}")
    page.set("style", f"font-family: {fonts}; white-space: pre")
    _add(page, "desc").text = MAKER
    _add(page, "rect", fill=PAPER, width=width, height=height)
    for mark in marks:
        match mark:
            case Rectangle(x, y, wide, high, fill, colour, thickness, radius):
                outline = {"stroke": colour, "stroke_width": thickness, "rx": radius}
                _add(page, "rect", x=x, y=y, width=wide, height=high, fill=fill, **outline)
            case Curve(points, colour, thickness):
                path = f"M{_pairs(points[:1])} C{_pairs(points[1:])}"
                _add(page, "path", d=path, fill="none", stroke=colour, stroke_width=thickness)
            case Arrowhead(points, colour):
                _add(page, "path", d=f"M{_pairs(points)}z", fill=colour)
            case Text(x, y, text, size, colour, is_bold):
                weight = {"font_weight": "bold"} if is_bold else {}
                _add(page, "text", x=x, y=y, fill=colour, font_size=size, **weight).text = _for_xml(text)
    return tostring(page, encoding="unicode")


def _for_xml(text: str) -> str:
    return printable(text).replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")


def _pairs(points: Iterable[Point]) -> str:
    return " ".join(f"{x:.0f},{y:.0f}" for x, y in points)


def _add(parent: Element, tag: str, **attributes: object) -> Element:
    texts = {
        key.replace("_", "-"): f"{round(value, 1):g}" if isinstance(value, float) else str(value)
        for key, value in attributes.items()
    }
    return SubElement(parent, tag, texts)
