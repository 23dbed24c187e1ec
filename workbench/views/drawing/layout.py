"""Giving a drawing its positions, with Graphviz's dot.

dot's time explodes with long edges and with size. So it gets the graph in chunks of consecutive ranks, without the
long edges; the chunks are stacked, and the edges that it did not see are routed here. It sees sizes and numbers only,
never a name from the model. The inside of a group is laid out on its own, and the browser makes room when it opens.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from statistics import linear_regression, median
from typing import Any

import pygraphviz

from workbench.views.drawing.boxes import Box, Drawing, Edge
from workbench.views.drawing.sections import thin_cuts

_LONGEST_EDGE = 20  # In ranks.
_READERS_THAT_SHARE_A_LANE = 4
_SMALLEST_CHUNK, _LARGEST_CHUNK = 24, 300  # Boxes.
_EFFORT = 300_000  # Boxes times the size of a chunk, which is roughly what dot's time follows.
_MOST_SWAY = 60
_MOST_DRIFT, _STEEPEST_DRIFT = 250, 0.7  # Sideways from top to bottom, and for each step down.
_RANKS_CROSSED = 1500  # By all edges of a chunk: dot makes a node for each crossing.
_POINTS_PER_INCH = 72
_CHUNK_GAP = 52
_LANES, _LANE_GAP = 12, 7
_MARGIN = 16
_ROOM_FOR_A_NOTE = 60


def lay_out(drawing: Drawing) -> None:
    for box in drawing.boxes:
        box.fit_its_text()
    upright = [edge for edge in drawing.edges if edge.way != "across"]
    rank = _ranks(drawing.boxes, upright)
    chunks = list(_chunks(sorted(drawing.boxes, key=rank.__getitem__), upright))
    chunk_of = {box: index for index, chunk in enumerate(chunks) for box in chunk}
    inside: list[list[Edge]] = [[] for _ in chunks]
    entering: list[list[Edge]] = [[] for _ in chunks]
    for edge in upright:
        (inside if chunk_of[edge.source] == chunk_of[edge.target] else entering)[chunk_of[edge.target]].append(edge)

    def span(edge: Edge) -> int:
        return abs(rank[edge.target] - rank[edge.source])

    # A mask that every layer reads would fan out across the whole drawing, so it gets one lane.
    far = Counter(edge.tensor for edge in upright if span(edge) > 1)
    bused = {edge for edge in upright if span(edge) > 1 and far[edge.tensor] >= _READERS_THAT_SHARE_A_LANE}
    top = 0.0
    for boxes, edges, arrivals in zip(chunks, inside, entering, strict=True):
        short = sorted((edge for edge in edges if span(edge) <= _LONGEST_EDGE and edge not in bused), key=span)
        afforded = {
            edge for edge, total in zip(short, accumulate(map(span, short)), strict=True) if total <= _RANKS_CROSSED
        }
        given = [edge for edge in edges if edge in afforded]
        height = _place(boxes, given)
        _straighten(boxes, given, height)
        offsets = [edge.source.x - edge.target.x for edge in arrivals if span(edge) == 1]
        centred = -median(box.x for box in boxes)
        aligned = median(offsets) if offsets else centred
        # Chunks that were only aligned with each other would drift sideways.
        _move(boxes, given, min(max(centred, aligned - _MOST_SWAY), aligned + _MOST_SWAY), top)
        top += height + _CHUNK_GAP
    _route([edge for edge in drawing.edges if not edge.points], drawing)
    _frame(drawing)


def _ranks(boxes: Sequence[Box], edges: Sequence[Edge]) -> dict[Box, int]:
    """The longest path to each box, with those that have no parent moved down to their first reader."""
    children: dict[Box, list[Box]] = {box: [] for box in boxes}
    parents = dict.fromkeys(boxes, 0)
    for upper, lower in (edge.ends for edge in edges):
        children[upper].append(lower)
        parents[lower] += 1
    sources = [box for box in boxes if not parents[box]]
    rank = dict.fromkeys(boxes, 0)
    placed: set[Box] = set()
    for start in (*sources, *boxes):  # What is left after the sources lies in a loop or a cycle.
        due = [start]
        while due:
            if (box := due.pop()) in placed:
                continue
            placed.add(box)
            for child in children[box]:
                parents[child] -= 1
                if child not in placed:
                    rank[child] = max(rank[child], rank[box] + 1)
                    due += [] if parents[child] else [child]
    for box in sources:
        rank[box] = min((rank[child] - 1 for child in children[box]), default=0)
    bottom = max(rank.values(), default=0) + 1
    return rank | {box: 0 if box.kind == "entry" else bottom for box in boxes if box.is_gate}


def _chunks(boxes: Sequence[Box], edges: Sequence[Edge]) -> Iterator[Sequence[Box]]:
    """Cuts where the fewest edges cross. Smaller chunks are quicker, and have more seams."""
    position = {box: index for index, box in enumerate(boxes)}
    ends = ((position[edge.source], position[edge.target]) for edge in edges)
    most = min(max(_EFFORT // max(len(boxes), 1), _SMALLEST_CHUNK), _LARGEST_CHUNK)
    for start, end in thin_cuts(len(boxes), ((min(pair), max(pair)) for pair in ends), most):
        yield boxes[start:end]


def _place(boxes: Sequence[Box], edges: Sequence[Edge]) -> float:
    """Positions one chunk with its top at 0, and returns its height."""
    result = _dot(_source(boxes, edges))
    height = float(result["bb"].split(",")[3])

    def point(text: str) -> tuple[float, float]:
        x, y = text.split(",")
        return float(x), height - float(y)

    for placed in result["objects"]:
        if "pos" in placed:
            box = boxes[int(placed["name"])]
            box.x, box.y = point(placed["pos"])
    for routed in result.get("edges", ()):
        if "pos" in routed and routed.get("id"):
            edge = edges[int(routed["id"])]
            edge.points = [point(text) for text in routed["pos"].split(";")[0].split()][
                :: -1 if edge.way == "up" else 1
            ]
            if "lp" in routed:
                x, y = point(routed["lp"])
                edge.label = x - edge.label_width / 2 + 2, y
    return height


def _straighten(boxes: Sequence[Box], edges: Sequence[Edge], height: float) -> None:
    """dot may set each of many like blocks a little aside from the one before. That slant is taken out."""
    if len({box.y for box in boxes}) < 2:
        return
    slope = linear_regression([box.y for box in boxes], [box.x for box in boxes]).slope
    if abs(slope) * height < _MOST_DRIFT or abs(slope) > _STEEPEST_DRIFT:
        return
    for box in boxes:
        box.x -= slope * box.y
    for edge in edges:
        points = [(x - slope * y, y) for x, y in edge.points]
        if points:  # A box moves as its centre does, and the ends of its edges stay with it.
            for end, box in ((0, edge.source), (-1, edge.target)):
                points[end] = edge.points[end][0] - slope * box.y, points[end][1]
        edge.points = points
        edge.label = edge.label and (edge.label[0] - slope * edge.label[1], edge.label[1])


def _source(boxes: Sequence[Box], edges: Sequence[Edge]) -> str:
    number = {box: index for index, box in enumerate(boxes)}
    lines = [
        "nodesep=0.3 ranksep=0.22 nslimit=20 mclimit=0.5",
        'node [shape=box fixedsize=true label=""] edge [dir=none]',
        *(f"{number[b]} [width={b.width / _POINTS_PER_INCH} height={b.height / _POINTS_PER_INCH}]" for b in boxes),
    ]
    for kind, rank in (("entry", "source"), ("exit", "sink")):
        lines.append(f"{{rank={rank} {' '.join(str(number[box]) for box in boxes if box.kind == kind)}}}")
    lines += (f"{{rank=same {number[box.beside]} -> {number[box]} [style=invis]}}" for box in boxes if box.beside)
    for index, edge in enumerate(edges):
        size = f'width="{edge.label_width + 10}" height="{edge.label_height}"'
        space = f'label=<<table border="0" fixedsize="true" {size}><tr><td></td></tr></table>>'
        upper, lower = edge.ends
        lines.append(f"{number[upper]} -> {number[lower]} [id={index} {space if edge.label_width else ''}]")
    return "\n".join(["digraph {", *lines, "}"])


@lru_cache(maxsize=64)
def _dot(source: str) -> Any:
    """The layers of a model are alike, so most of them have been laid out before."""
    return json.loads(pygraphviz.AGraph(string=source).draw(format="json0", prog="dot"))


def _move(boxes: Sequence[Box], edges: Sequence[Edge], right: float, down: float) -> None:
    for box in boxes:
        box.x, box.y = box.x + right, box.y + down
    for edge in edges:
        edge.points = [(x + right, y + down) for x, y in edge.points]
        edge.label = edge.label and (edge.label[0] + right, edge.label[1] + down)


def _route(edges: Sequence[Edge], drawing: Drawing) -> None:
    """A short way is one curve. A long one goes round the drawing, in a lane that all readers of its tensor share."""
    rights = [box.x + box.width / 2 + _ROOM_FOR_A_NOTE for box in drawing.boxes]
    outside = max([*rights, *(edge.label[0] + edge.label_width + 8 for edge in drawing.edges if edge.label)], default=0)
    lanes: dict[str, float] = {}
    for edge in edges:
        source, target = edge.source, edge.target
        (x0, y0), (x1, y1) = (source.x, source.y + source.height / 2), (target.x, target.y - target.height / 2)
        if edge.way == "across":
            side = 1 if target.x > source.x else -1
            x0, x1 = x0 + side * source.width / 2, x1 - side * target.width / 2
            edge.points = [(x0, source.y), ((x0 + x1) / 2, source.y), ((x0 + x1) / 2, target.y), (x1, target.y)]
            edge.is_long = True
            continue
        if 0 < y1 - y0 < 2 * _CHUNK_GAP:
            edge.points = [(x0, y0), (x0, (y0 + y1) / 2), (x1, (y0 + y1) / 2), (x1, y1)]
            edge.label = ((x0 + x1) / 2 + 7, (y0 + y1) / 2) if edge.label_width else None
            continue
        lane = lanes.setdefault(edge.tensor, outside + len(lanes) % _LANES * _LANE_GAP)
        x0, x1 = x0 + max(source.width / 2 - 12, 0), x1 + max(target.width / 2 - 12, 0)
        corners = [(x0, y0), (x0, y0 + 4), (lane, y0 + 4), (lane, y1 - 7), (x1, y1 - 7), (x1, y1)]
        edge.points = [corners[0]]
        for corner in corners[1:]:
            edge.points += [edge.points[-1], corner, corner]
        edge.is_long = True


def _frame(drawing: Drawing) -> None:
    corners = [
        (box.x + side * box.width / 2, box.y + side * box.height / 2) for box in drawing.boxes for side in (-1, 1)
    ]
    corners += [point for edge in drawing.edges for point in edge.points]
    corners += [(edge.label[0] + edge.label_width, edge.label[1]) for edge in drawing.edges if edge.label]
    xs, ys = [x for x, _ in corners] or [0], [y for _, y in corners] or [0]
    _move(drawing.boxes, drawing.edges, _MARGIN - min(xs), _MARGIN - min(ys))
    drawing.width, drawing.height = max(xs) - min(xs) + 2 * _MARGIN, max(ys) - min(ys) + 2 * _MARGIN
