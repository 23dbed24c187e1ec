"""A step on a page of 1280×720: as many nodes around it as can be read, and its words beside or above them.

Room is left for the longest text of any step, so the pictures of one run can be flipped through.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pygraphviz

from workbench.views.drawing.boxes import Box, Drawing
from workbench.views.stills.flat import among, boxes_of
from workbench.views.stills.looks import MUTED, FlatLooks, Line, Looks, LooksWithNumbers
from workbench.views.stills.marks import PADDING, Camera, Lettering, Mark, Text, drawn, stacked
from workbench.views.stills.painting import text_width
from workbench.views.stills.story import Story

WIDTH, HEIGHT = 1280, 720
MOST_STEPS_IN_ONE_LAYOUT = 200
_LETTERING = Lettering(title=18, small=16, leading=19)
_SMALLEST_TEXT, _SMALLEST_TEXT_FOR_A_WHOLE_GRAPH = 14, 12
_MOST_SCALE = 1.5
_BOXES_ON_A_PAGE = (24, 16, 12, 10, 8, 7, 6, 5, 4, 3, 2, 1)
_MARGIN, _HEADING, _WORDS, _LEADING, _GAP = 24, 24, 20, 26, 9
_POINTS_PER_INCH = 72


class _Area(NamedTuple):
    x: float
    y: float
    width: float
    height: float


_BESIDE = _Area(_MARGIN, 8, 760, HEIGHT - 16), _Area(800, _MARGIN, 456, HEIGHT - 2 * _MARGIN)
_ABOVE = _Area(_MARGIN, 284, 1232, 428), _Area(_MARGIN, 16, 1232, 264)
"""The areas of the graph and of the words."""


class _Page(NamedTuple):
    drawing: Drawing
    looks: Looks
    camera: Camera
    words: _Area

    @property
    def text_size(self) -> float:
        return self.camera.scale * _LETTERING.small


class Slides:
    def __init__(self, story: Story) -> None:
        self._story = story
        self._nodes, guests = story.level.group.nodes, story.level.outline.guests
        self._places = {each.name: at for at, node in enumerate(self._nodes) for each in (node, *guests.get(node, ()))}
        self._flat_looks = FlatLooks(story.subject)
        self._bare_looks = [kind(story.subject, scalars_only=True) for kind in (LooksWithNumbers, FlatLooks)]
        self._pages: dict[range, _Page] = {}

    def marks(self, step: int, focus: str | None) -> list[Mark]:
        story = self._story
        is_short = step in story.steps and len(story.steps) <= MOST_STEPS_IN_ONE_LAYOUT + 1
        span, page = self._page_around(self._places.get(focus or "", 0), story.steps if is_short else [step])
        heading = story.heading(step)
        paragraphs = story.paragraphs(step)
        if len(span) < len(self._nodes):
            paragraphs.insert(0, Line(f"The picture has {len(span):,} of {len(self._nodes):,} boxes.", MUTED))
        return [
            *drawn(page.drawing.boxes, page.drawing.edges, page.looks, step, _LETTERING, page.camera),
            Text(page.words.x, page.words.y + _HEADING, heading.text, _HEADING, heading.colour, is_bold=True),
            *_set(paragraphs, page.words),
        ]

    def _page_around(self, place: int, steps: Sequence[int]) -> tuple[range, _Page]:
        """The largest that can be read."""
        total = len(self._nodes)
        for size in (min(size, total) for size in _BOXES_ON_A_PAGE):
            start = min(place - place % (size or 1), total - size)
            if (span := range(start, start + size)) not in self._pages:
                self._pages[span] = self._best_page(span, steps)
            if self._pages[span].text_size >= (_SMALLEST_TEXT if size < total else _SMALLEST_TEXT_FOR_A_WHOLE_GRAPH):
                break
        return span, self._pages[span]

    def _best_page(self, span: range, steps: Sequence[int]) -> _Page:
        roomy = self._story.looks
        pages = [self._page(span, steps, roomy, "TB", *_BESIDE), self._page(span, steps, roomy, "LR", *_ABOVE)]
        if max(page.camera.scale for page in pages) < 1:
            pages.append(self._page(span, steps, self._flat_looks, "TB", *_BESIDE))
        if len(span) == len(self._nodes) and max(page.text_size for page in pages) < _SMALLEST_TEXT_FOR_A_WHOLE_GRAPH:
            # Better the whole graph without its vectors. The step's arithmetic still has those that matter.
            pages += (self._page(span, steps, looks, "TB", *_BESIDE) for looks in self._bare_looks)
        return max(pages, key=lambda page: page.camera.scale)

    def _page(
        self, span: range, steps: Sequence[int], looks: Looks, direction: str, area: _Area, words: _Area
    ) -> _Page:
        drawing = among(
            self._story.subject.plan.graph, boxes_of(self._story.level, self._nodes[span.start : span.stop])
        )
        steps = self._that_change(drawing, steps)
        for box in drawing.boxes:
            seen = [looks.box(box, step) for step in steps]
            width, lines = _room([look.lines for look in seen])
            title = max(text_width(text, _LETTERING.title, is_bold=True) for text in {look.title for look in seen})
            box.width, box.height = max(width, title) + 2 * PADDING, _LETTERING.box_height(lines)
        labels = [_room([looks.edge(edge, step).lines for step in steps]) for edge in drawing.edges]
        _lay_out(drawing, labels, direction)
        scale = min(area.width / max(drawing.width, 1), area.height / max(drawing.height, 1), _MOST_SCALE)
        left, top = (area.width - drawing.width * scale) / 2, (area.height - drawing.height * scale) / 2
        return _Page(drawing, looks, Camera(area.x + left, area.y + top, scale), words)

    def _that_change(self, drawing: Drawing, steps: Sequence[int]) -> list[int]:
        """The first, the last, and those at or after a firing that has to do with a tensor of this drawing."""
        plan, looks = self._story.subject.plan, self._story.looks
        tensors = {name for box in drawing.boxes for node in box.members for name in (*node.reads, *node.outputs)}

        def touches(step: int) -> bool:
            node = looks.fired(step)
            return node is None or not tensors.isdisjoint(map(plan.primal, (*node.reads, *node.outputs)))

        return [step for step in steps if step in (steps[0], steps[-1]) or touches(step) or touches(step - 1)]


def _room(texts: Sequence[Sequence[Line]]) -> tuple[float, int]:
    """The width and the number of lines that hold any of them."""
    widths = (text_width(text, _LETTERING.small) for text in {line.text for lines in texts for line in lines})
    return max(widths, default=0), max(map(len, texts))


def _lay_out(drawing: Drawing, labels: Sequence[tuple[float, int]], direction: str) -> None:
    """A page is small, so dot gets it whole. As for the viewer, it sees only sizes."""
    graph = pygraphviz.AGraph(directed=True, strict=False, rankdir=direction, nodesep=0.25, ranksep=0.06)
    numbers: dict[Box, int] = {box: index for index, box in enumerate(drawing.boxes)}
    for box, number in numbers.items():
        size = {"width": box.width / _POINTS_PER_INCH, "height": box.height / _POINTS_PER_INCH}
        graph.add_node(number, shape="box", fixedsize=True, label="", **size)
    for index, (edge, (width, lines)) in enumerate(zip(drawing.edges, labels, strict=True)):
        room = f'width="{width + 2 * _GAP:.0f}" height="{lines * _LETTERING.leading + 4:.0f}"'
        label = f'<<table border="0" fixedsize="true" {room}><tr><td></td></tr></table>>'
        graph.add_edge(numbers[edge.source], numbers[edge.target], key=index, id=index, dir="none", label=label)
    placed: Any = json.loads(graph.draw(format="json0", prog="dot"))
    _, _, drawing.width, drawing.height = map(float, placed["bb"].split(","))

    def point(text: str) -> tuple[float, float]:
        x, y = map(float, text.split(","))
        return x, drawing.height - y

    for item in placed.get("objects", ()):
        box = drawing.boxes[int(item["name"])]
        box.x, box.y = point(item["pos"])
    for item in placed.get("edges", ()):
        edge, (x, y) = drawing.edges[int(item["id"])], point(item["lp"])
        edge.points = list(map(point, item["pos"].split(";")[0].split()))
        edge.label = x - labels[int(item["id"])][0] / 2, y


def _set(paragraphs: Sequence[Line], area: _Area) -> Iterator[Text]:
    """Under the heading. A paragraph that does not fit is left out whole, since half an equation is a wrong one."""
    top, bottom = area.y + _HEADING + 2 * _GAP, area.y + area.height
    for paragraph in paragraphs:
        lines = _wrapped(paragraph.text, area.width)
        room = int((bottom - top) // _LEADING)
        if len(lines) > room and " = " not in paragraph.text and room > 0:
            lines = [*lines[: room - 1], f"{lines[room - 1].rpartition(' ')[0]} …"]
        if len(lines) <= room:
            yield from stacked([Line(line, paragraph.colour) for line in lines], area.x, top, _WORDS, _LEADING)
            top += _LEADING * len(lines) + _GAP


def _wrapped(text: str, width: float) -> list[str]:
    """It breaks before an equals sign if it can, else at a space, else anywhere."""
    lines = []
    while text_width(text, _WORDS) > width:
        fits = next(end for end in range(len(text)) if text_width(text[: end + 1], _WORDS) > width)
        end = next((at for gap in (" = ", " ") if (at := text.rfind(gap, 0, fits + len(gap))) > fits // 5), fits)
        lines.append(text[:end])
        text = text[end:].lstrip()
    return [*lines, text]
