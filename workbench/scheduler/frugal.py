"""The order of a pass that needs the least memory at its peak.

Memory is counted as `wb.plan_memory` does: a block lives from its writer to its last reader, a view keeps its base
alive, and an elementwise node writes over an operand that it is the last to read. Finding the best order is NP-hard. So
a short pass is searched, and a long one gets the best of the file's order and two quick ones.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.graph.order import topological
from workbench.ops.core import registry
from workbench.ops.core.call import Info

_ALIGNMENT = 64
_MOST_NODES_SEARCHED = 40
_MOST_STATES = 20_000


def frugal_order(graph: Graph, nodes: Collection[Node], infos: Mapping[str, Info], kept: Collection[str]) -> list[Node]:
    """Of one pass of the graph. `kept` are the tensors that outlive it."""
    steps = _Pass(graph, nodes, infos, kept)
    best = min([list(range(len(steps.nodes))), steps.on_demand(), steps.greedy()], key=steps.peak)
    if len(steps.nodes) <= _MOST_NODES_SEARCHED:
        best = steps.searched(steps.peak(best)) or best
    return [steps.nodes[at] for at in best]


class _Pass:
    """Nodes go by their number in the file's order. A block goes by the name of the tensor that owns it."""

    def __init__(self, graph: Graph, nodes: Collection[Node], infos: Mapping[str, Info], kept: Collection[str]) -> None:
        base: dict[str, str] = {}
        self._size = {name: _bytes(infos[name]) for name in graph.inputs}
        for node in topological(graph):
            for name in filter(None, node.outputs):
                if node.reads and _is_view(node, infos.get(node.reads[0]), infos[name]):
                    base[name] = base.get(node.reads[0], node.reads[0])
                elif node.op != "Constant":
                    self._size[name] = _bytes(infos[name])
        self.nodes = [node for node in topological(graph) if node in nodes]
        number = {node: at for at, node in enumerate(self.nodes)}
        ours = [[graph.writer.get(name) for name in node.reads] for node in self.nodes]
        self._parents = [list(dict.fromkeys(number[each] for each in found if each in number)) for found in ours]
        staying = {base.get(name, name) for name in kept}
        blocks = ({base.get(name, name): None for name in node.reads} for node in self.nodes)
        self._frees = [[name for name in read if name in self._size and name not in staying] for read in blocks]
        self._readers = Counter(name for read in self._frees for name in read)
        owned = [[name for name in node.outputs if name in self._size] for node in self.nodes]
        self._adds = [sum(self._size[name] for name in written) for written in owned]
        unread = ([name for name in written if name not in staying and not self._readers[name]] for written in owned)
        self._wasted = [sum(self._size[name] for name in written) for written in unread]
        self._in_place = [_writes_in_place(graph, node) for node in self.nodes]

    def _cost(self, at: int, is_last_reader: Callable[[str], bool]) -> tuple[int, int]:
        """By how much the live bytes rise while a node fires, and by how much once it has fired."""
        freed, added = [self._size[name] for name in self._frees[at] if is_last_reader(name)], self._adds[at]
        return 0 if self._in_place[at] and added in freed else added, added - sum(freed) - self._wasted[at]

    def peak(self, order: Sequence[int]) -> int:
        """Above what is alive at the start."""
        left, live, peak = self._readers.copy(), 0, 0
        for at in order:
            during, after = self._cost(at, lambda name: left[name] == 1)
            peak, live = max(peak, live + during), live + after
            left.subtract(self._frees[at])
        return peak

    def on_demand(self) -> list[int]:
        """Each node just before its first reader, so that one branch is finished before the next begins."""
        done: dict[int, None] = {}
        wanted = {parent for parents in self._parents for parent in parents}
        stack = [(at, iter(self._parents[at])) for at in reversed(range(len(self.nodes))) if at not in wanted]
        while stack:
            if (parent := next((each for each in stack[-1][1] if each not in done), None)) is None:
                done[stack.pop()[0]] = None
            else:
                stack.append((parent, iter(self._parents[parent])))
        return list(done)

    def greedy(self) -> list[int]:
        """Always the ready node that leaves the least alive."""
        children: dict[int, list[int]] = {}
        readers: dict[str, list[int]] = {}
        for at, parents in enumerate(self._parents):
            for parent in parents:
                children.setdefault(parent, []).append(at)
            for name in self._frees[at]:
                readers.setdefault(name, []).append(at)
        left, missing, done = self._readers.copy(), list(map(len, self._parents)), dict[int, None]()

        def offers(candidates: Sequence[int]) -> Iterator[tuple[int, int]]:
            ready = (at for at in candidates if not missing[at] and at not in done)
            return ((self._cost(at, lambda name: left[name] == 1)[1], at) for at in ready)

        queue = sorted(offers(range(len(self.nodes))))
        while queue:
            if (at := heapq.heappop(queue)[1]) not in done:
                done[at] = None
                left.subtract(self._frees[at])
                for child in children.get(at, ()):
                    missing[child] -= 1
                now_last = [reader for name in self._frees[at] if left[name] == 1 for reader in readers[name]]
                for offer in offers([*children.get(at, ()), *now_last]):
                    heapq.heappush(queue, offer)
        return list(done)

    def searched(self, bound: int) -> list[int] | None:
        """The best order, if its peak is under `bound` and it is found soon. A state is the set of nodes that fired."""
        needs = [sum(1 << parent for parent in parents) for parents in self._parents]
        readers = {name: sum(1 << at for at, read in enumerate(self._frees) if name in read) for name in self._readers}
        queue: list[tuple[int, int, int, int, tuple[int, ...]]] = [
            (0, 0, 0, 0, ())
        ]  # The lowest peak, then the deepest.
        seen: set[int] = set()
        while queue and len(seen) < _MOST_STATES:
            peak, _, fired, live, order = heapq.heappop(queue)
            if len(order) == len(needs):
                return list(order)
            if fired not in seen:
                seen.add(fired)
                for at, needed in enumerate(needs):
                    if not needed & ~fired and (then := fired | 1 << at) not in seen:
                        during, after = self._cost(at, lambda name: not readers[name] & ~then)
                        if (higher := max(peak, live + during)) < bound:
                            heapq.heappush(queue, (higher, -len(order) - 1, then, live + after, (*order, at)))
        return None


def _bytes(info: Info) -> int:
    size = (info.elements or 0) * (info.dtype.itemsize if info.dtype else 0)
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _is_view(node: Node, operand: Info | None, result: Info) -> bool:
    """Only a trial could tell for sure. A node that picks by index, pads or repeats has to copy."""
    operator = registry.find(node)
    is_a_part = operand is not None and operand.dtype == result.dtype and _bytes(result) <= _bytes(operand)
    return is_a_part and operator.may_give_view and operator.indices is None


def _writes_in_place(graph: Graph, node: Node) -> bool:
    rule = node.body.nodes if node.body and not node.calls_function else [node]
    return len(node.outputs) == 1 and all(registry.find(each).in_place for each in rule)
