"""A still picture with a summary, for pages where widgets do not run."""

import textwrap

from workbench.graph.node import Node
from workbench.text import count
from workbench.views.drawing.boxes import Box, Drawing
from workbench.views.stills.looks import INK, PAPER, Line, Looks, LooksWithStates
from workbench.views.stills.marks import Camera, Lettering, Rectangle, as_svg, drawn, stacked
from workbench.views.subjects.subject import Subject

_MOST_HEIGHT, _MOST_WIDTH, _LEAST_WIDTH = 900, 1000, 720
_MOST_NODES_WITH_STATES, _MOST_STEPS_WITH_STATES = 2000, 4000  # It is drawn at every display, so it must be quick.
_LINE, _COLUMNS = 16, 96
_LETTERING = Lettering(title=13, small=10, leading=14)  # What the viewer's layout leaves room for.


def picture(subject: Subject, drawing: Drawing, step: int, focus: str | None) -> str:
    """SVG. Of a large drawing it shows the part around `focus`, so that a notebook stays small."""
    nodes = sum(map(_size, drawing.boxes))
    while inside := _most_telling_group(drawing, subject.plan.graph.by_name.get(focus or "")):
        drawing = inside
    step = subject.trace(step).step if step >= 0 else step
    centre = next((box for box in drawing.boxes if box.name == focus), drawing.boxes[0] if drawing.boxes else None)
    width, height = min(drawing.width, _MOST_WIDTH), min(drawing.height, _MOST_HEIGHT)
    left = min(max((centre.x if centre else 0) - width / 2, 0), drawing.width - width)
    top = min(max((centre.y if centre else 0) - height / 2, 0), drawing.height - height)
    shown = {box: None for box in drawing.boxes if left <= box.x <= left + width and top <= box.y <= top + height}
    lines = [part for line in subject.summary.splitlines() for part in textwrap.wrap(line, _COLUMNS)]
    if left_out := nodes - sum(map(_size, shown)):
        lines.append(f"The picture leaves out {count(left_out, 'node')}.")
    caption = _LINE * (len(lines) + 1)
    edges = [edge for edge in drawing.edges if edge.source in shown or edge.target in shown]
    is_small = len(subject.plan.graph.nodes) <= _MOST_NODES_WITH_STATES and subject.last <= _MOST_STEPS_WITH_STATES
    looks = LooksWithStates(subject) if is_small else Looks(subject)
    page = max(width, _LEAST_WIDTH)
    marks = [
        *drawn(shown, edges, looks, step, _LETTERING, Camera(-left, caption - top)),
        Rectangle(0, 0, page, caption, PAPER),
        *stacked([Line(line, INK) for line in lines], 8, 4, 12, _LINE),
    ]
    return as_svg(marks, page, height + caption, "sans-serif")


def _size(box: Box) -> int:
    return len(box.level.group.nodes) if box.level else int(box.kind == "node")


def _most_telling_group(drawing: Drawing, focus: Node | None) -> Drawing | None:
    """The one that holds the focus. With no focus, one that is nearly all of the drawing, or the first section."""
    most = 0.75 * sum(map(_size, drawing.boxes))
    holders = (box for box in drawing.boxes if box.level and focus in box.level.group.nodes)
    large = (box for box in drawing.boxes if box.kind == "section" or (box.level and not focus and _size(box) > most))
    chosen = next(holders, None) or next(large, None)
    return chosen.inside if chosen else None
