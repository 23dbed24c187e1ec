"""A graph with its loops written out, so that the driver sees every value written exactly once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from workbench.autodiff.request import may_be_float
from workbench.dims.shapes import Shapes
from workbench.graph.iterations import Value, loop_role, own_firings, stream_tensors
from workbench.graph.node import Node
from workbench.graph.order import reachable
from workbench.limits import Limits
from workbench.ops.core import registry
from workbench.ops.core.definition import zero_gradient


@dataclass(frozen=True, slots=True, eq=False)
class Instance:
    """One application of a node. A Pop is one instance with an output per row, and a Stack has an input per firing."""

    node: Node
    iteration: int | None  # None for a node that has only this instance.
    reads: Sequence[Value | None]
    writes: Sequence[Value | None]
    obstacle: str | None = None  # Why it cannot be differentiated.


_Stop: TypeAlias = Value | Instance


class Unrolled:
    """instances: in the file's order. lengths: how many values each stream has."""

    def __init__(self, shapes: Shapes, limits: Limits) -> None:
        self._shapes = shapes
        self._limits = limits
        self.lengths = dict.fromkeys(stream_tensors(shapes.graph), 1)
        self._firings: dict[Node, int] = {}
        for node in shapes.calls if self.lengths else ():
            self._count(node)
        self.instances = [instance for node in shapes.graph.nodes for instance in self._instances(node)]

    def last(self, tensor: str) -> Value:
        return tensor, max(self.lengths.get(tensor, 1) - 1, 0)

    def every(self, tensor: str) -> list[Value]:
        return [(tensor, iteration) for iteration in range(self.lengths.get(tensor, 1))]

    def between(self, wrt: Iterable[Value], seeds: Iterable[Value]) -> tuple[list[Instance], set[Value]]:
        """The instances, in the file's order, and the float values that lie on a path from `wrt` to a seed."""
        carrying = [each for each in self.instances if registry.find(each.node).gradient is not zero_gradient]
        # Values and instances are both stops on the way, which keeps it linear for a Pop with many outputs.
        down: dict[_Stop, list[_Stop]] = {}
        up: dict[_Stop, list[_Stop]] = {}
        for instance in carrying:
            for before, after in self._edges(instance):
                down.setdefault(before, []).append(after)
                up.setdefault(after, []).append(before)
        below_wrt: list[_Stop] = reachable(wrt, lambda stop: down.get(stop, ()))
        above_seeds: list[_Stop] = reachable(seeds, lambda stop: up.get(stop, ()))
        stops = set(below_wrt).intersection(above_seeds)
        return [each for each in carrying if each in stops], {stop for stop in stops if isinstance(stop, tuple)}

    def _edges(self, instance: Instance) -> Iterator[tuple[_Stop, _Stop]]:
        shapes = self._shapes
        yield from ((value, instance) for value in instance.reads if value and may_be_float(shapes, value[0]))
        yield from ((instance, value) for value in instance.writes if value and may_be_float(shapes, value[0]))

    def _own_firings(self, node: Node) -> int | None:
        firings = own_firings(node, self._shapes.info(node.inputs[0]).shape)
        return firings if firings is not None and firings <= self._limits.firings else None

    def _count(self, node: Node) -> None:
        role = loop_role(node)
        if role in ("Pop", "Memorize"):
            firings = self._own_firings(node)
            firings = 2 if firings is None else firings  # Enough to keep every path through the loop.
        elif role is None and (lengths := [self.lengths[name] for name in node.reads if name in self.lengths]):
            firings = min(lengths)
        else:
            return
        self._firings[node] = firings
        self.lengths |= dict.fromkeys(filter(None, node.outputs), firings)
        if role == "Memorize":
            self.lengths[node.outputs[1]] -= 1

    def _value(self, tensor: str, iteration: int) -> Value | None:
        return (tensor, iteration if tensor in self.lengths else 0) if tensor else None

    def _instances(self, node: Node) -> list[Instance]:
        def values(tensors: Sequence[str], iteration: int) -> list[Value | None]:
            return [self._value(name, iteration) for name in tensors]

        role, firings = loop_role(node), self._firings.get(node)
        if role == "Stack":
            collected = [self._value(node.inputs[0], index) for index in range(self._own_firings(node) or 1)]
            return [Instance(node, None, collected, values(node.outputs, 0))]
        if firings is None:
            return [Instance(node, None, values(node.reads, 0), values(node.outputs, 0))]
        if role == "Pop":
            obstacle = "its number of rows is not known before the run" if self._own_firings(node) is None else None
            return [Instance(node, None, values(node.inputs, 0), self.every(node.outputs[0]), obstacle)]
        if role == "Memorize":
            (init, update), (value, feedback) = node.inputs, node.outputs
            return [
                Instance(
                    node,
                    index,
                    [self._value(update, index - 1) if index else (init, 0)],
                    [(value, index), (feedback, index) if index < firings - 1 else None],
                )
                for index in range(firings)
            ]
        return [
            Instance(node, index, values(node.reads, index), values(node.outputs, index)) for index in range(firings)
        ]
