"""Loops within a Builder's loops.

The scheduler knows one level of streams. So each inner loop becomes one node with a graph inside, which fires once for
each iteration of the loop around it. In that graph the streams of the outer loop are steady tensors.

The *depth* of a tensor is the number of loops that it lies in. A Pop or a Memorize is one deeper than what it starts
from, a Stack gives a tensor that is one less deep, and any other node is as deep as its deepest input.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from workbench.errors import WorkbenchError
from workbench.graph.dtypes import is_float
from workbench.graph.graph import Graph
from workbench.graph.iterations import INNER_LOOP, loop_role
from workbench.graph.names import Namespace
from workbench.graph.node import OWN_DOMAIN, Node
from workbench.graph.order import children, prerequisites, reachable, topological
from workbench.limits import MOST_NESTING
from workbench.text import quoted


def with_inner_loops(graph: Graph, stated: Mapping[str, int], names: Namespace) -> Graph:
    """`stated` has the depth of each Pop and Memorize for which the user gave one."""
    if not any(map(loop_role, graph.nodes)):
        return graph
    depths = _depths(graph, stated)
    _check_that_none_is_ambiguous(graph, depths, stated)
    return _wrapped(graph, depths, 1, names)


def _starts_a_loop(node: Node) -> bool:
    return loop_role(node) in ("Pop", "Memorize")


def _result_depth(node: Node | None, depths: Mapping[Node, int]) -> int:
    return 0 if node is None else max(0, depths.get(node, 0) - node.is_own("Stack"))


def _depths(graph: Graph, stated: Mapping[str, int]) -> dict[Node, int]:
    """The depth at which each node fires. An update may take its state deeper, so this goes round until none does."""
    depths: dict[Node, int] = {}
    while True:
        before = dict(depths)
        for node in graph.nodes:
            read = [_result_depth(graph.writer.get(name), depths) for name in node.reads]
            least = max([read[0] + 1, *read]) if _starts_a_loop(node) else max(read, default=0)
            depths[node] = stated.get(node.name, least)
            if depths[node] < least:
                raise WorkbenchError(
                    f"{node.title} has depth={depths[node]}, but what it reads puts it at depth {least}. Leave the "
                    f"depth out, or end the inner loop with stack first.{node.made_at}"
                )
            if depths[node] > MOST_NESTING:
                raise WorkbenchError(
                    f"{node.title} lies more than {MOST_NESTING} loops deep, which is the limit. If a state is updated "
                    "from a loop that starts from that state, end that loop first: "
                    f"state.update(b.stack(tensor, count)[-1]).{node.made_at}"
                )
        if depths == before:
            return depths


def _groups(nodes: Iterable[Node], edges: Iterable[tuple[Node, Node]]) -> dict[Node, list[Node]]:
    """Node → all that the edges join it to, as one list that they share."""
    beside: dict[Node, list[Node]] = {node: [] for node in nodes}
    for one, other in edges:
        beside[one].append(other)
        beside[other].append(one)
    seen: set[Node] = set()
    groups = [reachable([start], beside.__getitem__, seen) for start in beside]
    return {node: group for group in groups for node in group}


def _check_that_none_is_ambiguous(graph: Graph, depths: Mapping[Node, int], stated: Mapping[str, int]) -> None:
    """In `b.pop(b.pop(x)) * b.pop(w)`, either loop might go through `w`.

    A stream that an inner loop reads is the outer loop's if it is joined to that loop in some other way too.
    """
    joining, held = list[tuple[Node, Node]](), list[tuple[Node, Node]]()
    for reader in graph.nodes:
        for position, name in enumerate(reader.reads):
            if (writer := graph.writer.get(name)) and (depth := _result_depth(writer, depths)):
                is_start = position == 0 and _starts_a_loop(reader)
                (joining if depths[reader] == depth + is_start else held).append((writer, reader))
    groups = _groups(graph.nodes, joining)
    starts: dict[tuple[int, int], list[Node]] = {}
    for node in filter(_starts_a_loop, graph.nodes):
        starts.setdefault((id(groups[node]), depths[node]), []).append(node)
    for writer, reader in held:
        depth = _result_depth(writer, depths)
        own, other = (starts.get((id(groups[node]), depth)) for node in (writer, reader))
        if own and other and own is not other and not any(node.name in stated for node in own):
            raise WorkbenchError(
                f"{reader.title} lies in an inner loop and reads from {own[0].title}, which could belong to either "
                f"loop. Give {quoted(own[0].name)} depth={depth} to take a step with {other[0].title}, or "
                f"depth={depths[reader]} to take one with the inner loop.{own[0].made_at}"
            )


def _wrapped(graph: Graph, depths: Mapping[Node, int], depth: int, names: Namespace) -> Graph:
    """`graph` runs the loops of this depth itself. Those below become nodes."""
    loops = _inner_loops(graph, depths, depth)
    if not loops:
        return graph
    holders, moved = dict[Node, Node](), set[str]()
    for members in loops:
        first = next(node for node in members if depths[node] > depth)
        name = names.fresh(f"{first.name}.loop")
        body = _body(graph, name, members, depths, depth)
        moved |= body.constants
        body = _wrapped(body, depths, depth + 1, names)
        holder = Node(name, INNER_LOOP, body.inputs, body.outputs, domain=OWN_DOMAIN, source=first.source)
        holders |= dict.fromkeys(members, replace(holder, body=body, calls_function=True))
    nodes = tuple(dict.fromkeys(holders.get(node, node) for node in graph.nodes))
    return replace(
        graph,
        nodes=tuple(topological(Graph(nodes=nodes))),
        weights=MappingProxyType({name: array for name, array in graph.weights.items() if name not in moved}),
        constants=graph.constants - moved,
    )


def _inner_loops(graph: Graph, depths: Mapping[Node, int], depth: int) -> list[list[Node]]:
    """The nodes of each. A loop that reads its own result, as in `e - mean(stack(e))`, holds the way there too."""
    inner = [node for node in graph.nodes if depths[node] > depth]
    streams = (node for node in inner if _result_depth(node, depths) > depth)
    groups = _groups(inner, ((node, reader) for node in streams for reader in children(graph, node)))

    awaited: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    for node in graph.nodes:
        awaited[node] += [graph.writer[name] for name in prerequisites(node) if name in graph.writer]
        if node in groups:  # A loop fires as one node, so each part of it waits for what any other does.
            awaited[node].append(groups[node][0])
            awaited[groups[node][0]].append(node)
    circle_of, loops = _circles(awaited), dict[Node, list[Node]]()
    for node in graph.nodes:
        loops.setdefault(circle_of[node], []).append(node)
    starts = {circle_of[node]: node for node in reversed(inner)}
    for node in graph.nodes:
        if (start := starts.get(circle_of[node])) and _result_depth(node, depths) < depth:
            raise WorkbenchError(
                f"The inner loop of {start.title} needs {node.title}, which ends the loop around it and needs the "
                f"inner loop itself. For a second pass, pop the tensor again.{node.made_at}"
            )
    return [loop for circle, loop in loops.items() if circle in starts]


def _circles(awaited: Mapping[Node, Sequence[Node]]) -> dict[Node, Node]:
    """Node → one that stands for all those which wait for each other. This is Kosaraju's method."""
    finished, seen, pending = list[Node](), set[Node](), [(node, False) for node in awaited]
    waiting: dict[Node, list[Node]] = {node: [] for node in awaited}
    while pending:
        node, is_finished = pending.pop()
        if is_finished:
            finished.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            for other in awaited[node]:
                waiting[other].append(node)
                pending.append((other, False))
    seen.clear()
    return {node: first for first in reversed(finished) for node in reachable([first], waiting.__getitem__, seen)}


def _body(graph: Graph, name: str, nodes: Sequence[Node], depths: Mapping[Node, int], depth: int) -> Graph:
    """Shapes and indices that only this loop reads go into it, where their values must be known before the run."""
    members, wanted = set(nodes), set(graph.output_tensors)
    read = dict.fromkeys(
        name for node in nodes for name in node.reads if name and graph.writer.get(name) not in members
    )
    own = {
        name: graph.weights[name]
        for name in read
        if name in graph.constants and name not in wanted
        if not is_float(graph.weights[name].dtype) and members.issuperset(graph.readers[name])
    }
    outputs = (
        name for node in nodes for name in node.outputs if name in wanted or _result_depth(node, depths) <= depth
    )
    return Graph(
        name=name,
        nodes=tuple(nodes),
        inputs=tuple(name for name in read if name not in own),
        outputs=tuple(filter(None, outputs)),
        weights=MappingProxyType(own),
        constants=frozenset(own),
        opsets=graph.opsets,
    )
