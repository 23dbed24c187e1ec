"""A long row of nodes cut into sections, so that only those on screen need a layout. The user sees no section."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from workbench.graph.node import Node
from workbench.views.drawing.groups import Group, Module, Parents, nodes_of

_MOST_PARTS_UNCUT = 300
_PARTS_PER_SECTION = 60


def sectioned(parts: Sequence[Node | Group], parents: Parents) -> Sequence[Node | Group]:
    """Where there would be many sections, those are gathered in sections again."""
    most = _MOST_PARTS_UNCUT
    while len(parts) > most:
        parts, most = list(_sections(parts, parents)), _PARTS_PER_SECTION
    return parts


def thin_cuts(size: int, links: Iterable[tuple[int, int]], most: int) -> Iterator[tuple[int, int]]:
    """The start and end of each piece of a row, cut where the fewest links between its positions cross."""
    change = [0] * (size + 1)
    for first, last in links:
        change[first + 1] += 1
        change[last + 1] -= 1
    crossing, start = list(accumulate(change)), 0
    while size - start > most:
        end = min(range(start + most, start + most // 2, -1), key=crossing.__getitem__)
        yield start, end
        start = end
    if size:
        yield start, size


def _sections(parts: Sequence[Node | Group], parents: Parents) -> Iterator[Group]:
    position = {node: index for index, part in enumerate(parts) for node in nodes_of(part)}
    links = [
        (source, index)
        for node, index in position.items()
        for parent in parents[node]
        if (source := position.get(parent, index)) < index
    ]
    cuts = list(thin_cuts(len(parts), links, _PARTS_PER_SECTION))
    starts = [start for start, end in cuts for _ in range(start, end)]
    own_rows = [part.rows or 1 if isinstance(part, Group) else 1 for part in parts]
    rows = own_rows.copy()  # Of the longest path within its section that ends in a part.
    for source, index in links:
        if source >= starts[index]:
            rows[index] = max(rows[index], rows[source] + own_rows[index])
    for start, end in cuts:
        nodes = [node for part in parts[start:end] for node in nodes_of(part)]
        yield Group(Module(f"from {nodes[0].name}"), nodes, parts[start:end], max(rows[start:end]))
