"""`wb.to_graphviz`: one step as DOT source, for the user to restyle."""

import re
import textwrap
from collections.abc import Iterable
from typing import Any

import graphviz

from workbench.graph.names import Namespace
from workbench.text import printable
from workbench.views.drawing.draw import Level
from workbench.views.labels import short_name
from workbench.views.stills.flat import among, boxes_of
from workbench.views.stills.looks import INK
from workbench.views.stills.story import Story

_COLUMNS = 70


def to_graphviz(obj: object, step: int | None = None) -> graphviz.Digraph:
    """One step of anything that `wb.show` takes, with its counters, tiny values, gradients and sentence.

    step: the state after so many firings. By default it is the one that the viewer opens on.

    A node has its name in the graph, so `dot.node("relu", color="red")` restyles it, and a module is a cluster. The
    graph may have 10,000 nodes. Only rendering it needs Graphviz's programs.
    """
    story = Story(obj, "to_graphviz")
    step, _ = story.chosen(step)
    graph, words = story.subject.plan.graph, [story.heading(step), *story.paragraphs(step)]
    caption = [part for line in words for part in textwrap.wrap(line.text, _COLUMNS, break_on_hyphens=False)]
    font = {"fontname": "Helvetica", "fontsize": "16"}
    dot = graphviz.Digraph(
        _identifier(graph.name),
        graph_attr={**font, "label": _label(caption), "labelloc": "t", "labeljust": "l", "fontcolor": INK},
        node_attr={**font, "shape": "box", "style": "rounded,filled"},
        edge_attr=font,
    )
    flat, unused = among(graph, boxes_of(story.level, story.level.group.nodes)), Namespace()
    nodes_first = sorted(flat.boxes, key=lambda box: box.kind != "node")
    names = {box: unused.fresh(_identifier(box.name if box.members else box.title)) for box in nodes_first}
    for box in flat.boxes:
        look = story.looks.box(box, step)
        style = {"color": look.colour, "fillcolor": look.fill, "penwidth": "3" if look.is_active else None}
        label = _label([look.title, *(line.text for line in look.lines)])
        dot.node(names[box], label, shape=None if box.members else "ellipse", **style)
    for edge in flat.edges:
        lines, colour, is_reversed = story.looks.edge(edge, step)
        label = _label(f" {line.text}" for line in lines)
        way = "back" if is_reversed else None
        dot.edge(names[edge.source], names[edge.target], label, color=colour, fontcolor=colour, dir=way)
    _add_clusters(dot, story.level, {box.name: name for box, name in names.items() if box.members}, unused)
    return dot


def _add_clusters(dot: Any, level: Level, names: dict[str, str], unused: Namespace) -> None:
    for inner in level.inner:
        if inner.group.rows:  # A section is no module.
            _add_clusters(dot, inner, names, unused)
            continue
        with dot.subgraph(name=unused.numbered("cluster")) as cluster:
            cluster.attr(label=_label([short_name(inner.group.module[0])]), style="rounded", color="grey")
            for node in inner.group.nodes:
                cluster.node(names[node.name])
            _add_clusters(cluster, inner, names, unused)


def _identifier(name: str) -> str:
    """In DOT a colon begins a port, a backslash an escape, and a per cent sign a name of Graphviz's own."""
    return (re.sub(r'[:\\"<&]|^%', "_", printable(name))) or "_"


def _label(lines: Iterable[str]) -> Any:
    """Left-aligned. Graphviz would read backslashes, entities and <…> in a name."""
    escaped = (printable(line).replace("\\", "\\\\").replace("&", "&amp;") for line in lines)
    return graphviz.nohtml("".join(f"{line}\\l" for line in escaped))
