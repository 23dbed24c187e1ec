"""A still picture with a summary, for pages where widgets do not run."""

import textwrap
from xml.etree.ElementTree import Element, SubElement, tostring

from workbench.text import count, printable
from workbench.trace.changes import change_table
from workbench.views.drawing.boxes import Box, Drawing
from workbench.views.labels import shape_label
from workbench.views.subjects.subject import Subject

_MOST_HEIGHT, _MOST_WIDTH, _LEAST_WIDTH = 900, 1000, 720
_LINE, _COLUMNS = 16, 96
_MARKS = {"done": ("✓", "#1a7f37"), "ready": ("▶", "#0b62d6"), "stalled": ("‖", "#cf222e"), "failed": ("✖", "#cf222e")}


def picture(subject: Subject, drawing: Drawing, step: int, focus: str | None) -> str:
    """SVG. Of a large drawing it shows the part around `focus`, so that a notebook stays small."""
    nodes = _size(drawing)
    while inside := _most_telling_group(drawing, focus):
        drawing = inside
    step = subject.trace(step).step if step >= 0 else step
    centre = next((box for box in drawing.boxes if box.name == focus), drawing.boxes[0] if drawing.boxes else None)
    width, height = min(drawing.width, _MOST_WIDTH), min(drawing.height, _MOST_HEIGHT)
    left = min(max((centre.x if centre else 0) - width / 2, 0), drawing.width - width)
    top = min(max((centre.y if centre else 0) - height / 2, 0), drawing.height - height)
    shown = {box: None for box in drawing.boxes if left <= box.x <= left + width and top <= box.y <= top + height}
    lines = [part for line in subject.summary.splitlines() for part in textwrap.wrap(line, _COLUMNS)]
    if left_out := nodes - _size(Drawing(list(shown))):
        lines.append(f"The picture leaves out {count(left_out, 'node')}.")
    caption = _LINE * (len(lines) + 1)
    size = {"width": max(width, _LEAST_WIDTH), "height": height + caption}
    page = Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", **{key: f"{value:.0f}" for key, value in size.items()}}
    )
    _add(page, "rect", fill="white", width=size["width"], height=size["height"])
    for index, line in enumerate(lines, start=1):
        _add(page, "text", line, x=8, y=index * _LINE, style="font: 12px monospace; white-space: pre")
    graph = _add(page, "svg", y=caption, width=width, height=height, viewBox=f"{left} {top} {width} {height}")
    table = change_table(subject.recording)
    for edge in drawing.edges:
        if edge.source in shown or edge.target in shown:
            start, *rest = (f"{x:.0f},{y:.0f}" for x, y in edge.points)
            _add(graph, "path", d=f"M{start} C{' '.join(rest)}", fill="none", stroke="#6e7781")
            if edge.label:
                label = shape_label(table.at(edge.tensor, "shape", step), table.at(edge.tensor, "axes", step))
                _add(
                    graph,
                    "text",
                    label,
                    x=edge.label[0],
                    y=edge.label[1] + 3,
                    fill="#57606a",
                    style="font: 10px sans-serif",
                )
    for box in shown:
        _box(graph, box, table.at(box.name, "state", step) if box.kind == "node" else "")
    return tostring(page, encoding="unicode")


def _size(drawing: Drawing) -> int:
    return sum(len(box.members) for box in drawing.all_boxes())


def _most_telling_group(drawing: Drawing, focus: str | None) -> Drawing | None:
    """The one that holds the focus, or with no focus, one that is nearly all of the drawing."""
    groups = [box.inside for box in drawing.boxes if box.inside]
    if focus is None:
        most = 0.75 * _size(drawing)
        return next((group for group in groups if _size(group) > most), None)
    return next(
        (group for group in groups if any(box.members and box.name == focus for box in group.all_boxes())), None
    )


def _box(parent: Element, box: Box, state: str) -> None:
    mark, colour = _MARKS.get(state, ("", "#6e7781"))
    x, y, radius = box.x - box.width / 2, box.y - box.height / 2, 6 if box.kind in ("node", "group") else 14
    _add(parent, "rect", x=x, y=y, width=box.width, height=box.height, rx=radius, fill="#f6f8fa", stroke=colour)
    _add(parent, "text", f"{box.title} {mark}".rstrip(), x=x + 12, y=y + 19, style="font: bold 13px sans-serif")
    for index, line in enumerate(box.lines):
        _add(parent, "text", line, x=x + 12, y=y + 34 + 14 * index, fill="#57606a", style="font: 10px sans-serif")


def _add(parent: Element, tag: str, text: str | None = None, **attributes: float | str) -> Element:
    values = {key: value if isinstance(value, str) else f"{value:.0f}" for key, value in attributes.items()}
    element = SubElement(parent, tag, values)
    element.text = text and printable(text)
    return element
