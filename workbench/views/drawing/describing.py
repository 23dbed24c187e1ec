"""A drawing as the browser is sent it. See the viewer's scene.ts."""

from workbench.views.drawing.boxes import Box, Edge
from workbench.views.drawing.draw import Level
from workbench.views.numbering import Json, Numbering


def described(level: Level, numbers: Numbering, *, whole: bool) -> Json:
    """Unless `whole`, a level that has not been laid out has only the groups in it, and how many boxes it `lacks`."""
    if not (whole or level.laid_out):
        groups = [_contents(inner, numbers, whole) for inner in level.inner]
        return {"width": 0, "height": 0, "boxes": groups, "edges": [], "lacks": len(level.parts) - len(groups)}
    drawing = level.drawing()
    places = {box: index for index, box in enumerate(drawing.boxes)}
    return {
        "width": drawing.width,
        "height": drawing.height,
        "boxes": [_box(box, numbers, whole) for box in drawing.boxes],
        "edges": [_edge(edge, places, numbers) for edge in drawing.edges],
    }


def _contents(level: Level, numbers: Numbering, whole: bool) -> Json:
    """The browser adds the members and tensors of the groups inside."""
    return {
        "kind": "section" if level.group.rows else "group",
        "name": level.group.module.name,
        "members": [numbers.nodes[node.name] for node in level.own_nodes()],
        "tensors": [numbers.tensors[name] for name in level.own_weights()],
        "rows": level.group.rows,
        "inside": described(level, numbers, whole=whole),
    }


def _box(box: Box, numbers: Numbering, whole: bool) -> Json:
    frame = [round(box.x - box.width / 2), round(box.y - box.height / 2), box.width, box.height]
    looks = {"title": box.title, "lines": box.lines, "family": box.family, "frame": frame}
    if box.level:
        return looks | _contents(box.level, numbers, whole)
    if box.numbered:
        looks["numbered"] = [[line, numbers.tensors[tensor], name] for line, tensor, name in box.numbered]
    return looks | {
        "kind": box.kind,
        "name": box.name,
        "members": [numbers.nodes[node.name] for node in box.members],
        "tensors": [numbers.tensors[name] for name in (box.weights if box.members else [box.name])],
    }


def _edge(edge: Edge, places: dict[Box, int], numbers: Numbering) -> Json:
    return {
        "source": places[edge.source],
        "target": places[edge.target],
        "tensor": numbers.tensors[edge.tensor],
        "ports": [numbers.ports[node.name, index] for node, index in edge.ports],
        "points": [round(value) for point in edge.points for value in point],
        "label": edge.label and [round(edge.label[0]), round(edge.label[1]), edge.label_width, edge.label_height],
        "long": edge.is_long,
    }
