"""Which values need a gradient: the floats that lie on a path from `wrt` to a seed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from workbench.autodiff.request import may_be_float
from workbench.autodiff.unrolling import Instance
from workbench.dims.shapes import Shapes
from workbench.graph.loops import Value
from workbench.graph.order import reachable
from workbench.ops.core import registry
from workbench.ops.core.definition import zero_gradient

_Stop: TypeAlias = Value | Instance


class Activity:
    """values: those that need a gradient. instances: those that pass one on, in the file's order."""

    def __init__(
        self, shapes: Shapes, instances: Sequence[Instance], wrt: Iterable[Value], seeds: Iterable[Value]
    ) -> None:
        self._shapes = shapes
        carrying = [instance for instance in instances if registry.find(instance.node).gradient is not zero_gradient]
        # Values and instances are both stops on the walk, which keeps it linear for a Pop with many outputs.
        down: dict[_Stop, list[_Stop]] = {}
        up: dict[_Stop, list[_Stop]] = {}
        for instance in carrying:
            for before, after in self._edges(instance):
                down.setdefault(before, []).append(after)
                up.setdefault(after, []).append(before)
        below_wrt: list[_Stop] = reachable(wrt, lambda stop: down.get(stop, ()))
        above_seeds: list[_Stop] = reachable(seeds, lambda stop: up.get(stop, ()))
        between = set(below_wrt).intersection(above_seeds)
        self.values = {stop for stop in between if not isinstance(stop, Instance)}
        self.instances = [instance for instance in carrying if instance in between]

    def _edges(self, instance: Instance) -> Iterator[tuple[_Stop, _Stop]]:
        shapes = self._shapes
        yield from ((value, instance) for value in instance.reads if value and may_be_float(shapes, value[0]))
        yield from ((instance, value) for value in instance.writes if value and may_be_float(shapes, value[0]))
