"""Nodes gathered by the modules that they were exported from."""

import heapq
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile, zip_longest
from typing import NamedTuple

from workbench.graph.node import Node

_SCOPES, _CLASSES = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"
_DEEPEST = 12
_QUOTED = re.compile(r"'([^']*)'")


class Module(NamedTuple):
    name: str
    kind: str = ""  # Its class, where the file says it.


Scope = tuple[Module, ...]
Parents = Mapping[Node, Sequence[Node]]


@dataclass(eq=False)
class Group:
    """`rows` is 0 for a module. For a section it tells how much room to leave until that is laid out."""

    module: Module
    nodes: Sequence[Node]
    parts: "Sequence[Node | Group]"
    rows: int = 0


def nodes_of(part: Node | Group) -> Sequence[Node]:
    return part.nodes if isinstance(part, Group) else (part,)


def grouped(nodes: Sequence[Node], parents: Parents) -> Sequence[Node | Group]:
    """`nodes` have writers before readers, and `parents` lists only nodes that come earlier."""
    scopes = {node: _scope_of(node) for node in nodes}
    if not any(scopes.values()):
        return list(nodes)
    _adopt_the_unscoped(nodes, parents, scopes)
    parts = _parts(nodes, parents, scopes, 0)
    return parts[0].parts if len(parts) == 1 and isinstance(parts[0], Group) else parts


def _scope_of(node: Node) -> Scope:
    if listed := node.metadata.get(_SCOPES):
        names = _QUOTED.findall(listed)[:-1][:_DEEPEST]
        kinds = _QUOTED.findall(node.metadata.get(_CLASSES, ""))[: len(names)]
        return tuple(
            Module(name.removeprefix(f"{outer}."), kind.rpartition(".")[2])
            for (name, kind), outer in zip(zip_longest(names, kinds, fillvalue=""), ["", *names], strict=False)
            if name
        )
    *path, _ = node.name.split("/")
    return tuple(map(Module, filter(None, path)))[:_DEEPEST] if path else ()


def _adopt_the_unscoped(nodes: Sequence[Node], parents: Parents, scopes: dict[Node, Scope]) -> None:
    """An optimiser adds nodes without a scope. Left outside, each would cut the module around it in two."""
    above: dict[Node, Scope] = {}
    for node in nodes:
        above[node] = scopes[node] or next((above[parent] for parent in parents[node] if above[parent]), ())
    below = dict(scopes)
    for node in reversed(nodes):
        for parent in parents[node]:
            below[parent] = scopes[parent] or below[node] or below[parent]
        if not scopes[node] and not node.name.startswith("/") and _SCOPES not in node.metadata:
            pairs = zip(above[node] if parents[node] else below[node], below[node], strict=False)
            scopes[node] = tuple(module for module, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _parts(nodes: Sequence[Node], parents: Parents, scopes: Mapping[Node, Scope], depth: int) -> Sequence[Node | Group]:
    parts: list[Node | Group] = []
    modules = {node: scopes[node][depth] if depth < len(scopes[node]) else node for node in nodes}
    for piece in _pieces(nodes, parents, modules):
        if len(piece) == 1:
            parts.append(piece[0])
            continue
        module, inner = scopes[piece[0]][depth], _parts(piece, parents, scopes, depth + 1)
        if len(inner) == 1 and isinstance(only := inner[0], Group):
            module, inner = Module(f"{module.name}.{only.module.name}", module.kind), only.parts
        parts.append(Group(module, piece, inner))
    return parts


def _pieces(nodes: Sequence[Node], parents: Parents, modules: Mapping[Node, object]) -> Iterator[list[Node]]:
    """Each module whole, once all that it reads is out. One that data leaves and comes back to is cut there."""
    left: dict[object, deque[Node]] = {}
    awaited = dict.fromkeys(modules.values(), 0)
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        left.setdefault(modules[node], deque()).append(node)
        for parent in parents[node]:
            if parent in modules and modules[parent] != modules[node]:
                awaited[modules[node]] += 1
                readers[parent].append(node)
    position = {node: index for index, node in enumerate(nodes)}
    missing = dict.fromkeys(nodes, 0)
    for reader in (reader for listed in readers.values() for reader in listed):
        missing[reader] += 1
    whole = [position[queue[0]] for module, queue in left.items() if not awaited[module]]
    earliest = iter(nodes)
    while left:
        if whole:
            module = modules[nodes[heapq.heappop(whole)]]
        else:
            module = next(modules[n] for n in earliest if modules[n] in left and left[modules[n]][0] is n)
        queue, piece = left[module], []
        while queue and not missing[queue[0]]:
            piece.append(queue.popleft())
        if not queue:
            del left[module]
        for reader in (reader for node in piece for reader in readers[node]):
            missing[reader] -= 1
            awaited[modules[reader]] -= 1
            if not awaited[modules[reader]]:
                heapq.heappush(whole, position[reader])
        yield piece
