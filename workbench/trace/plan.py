"""All that is settled before the first firing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from workbench.autodiff.emitting import BackwardPass
from workbench.dims.dims import Dims
from workbench.dims.shapes import Shapes
from workbench.findings import Phase
from workbench.graph.graph import Graph, Shape
from workbench.graph.iterations import stream_tensors
from workbench.graph.node import Node
from workbench.limits import Limits
from workbench.ops.core.call import Info


@dataclass(frozen=True, eq=False)
class Plan:
    """Runs on inputs of the same shapes share one. `backward` is None when no backward pass was asked for."""

    dims: Dims
    backward: BackwardPass | None
    limits: Limits

    @property
    def graph(self) -> Graph:
        return self.dims.graph

    @property
    def shapes(self) -> Shapes:
        return self.dims.shapes

    @cached_property
    def passes(self) -> Mapping[Phase, tuple[Node, ...]]:
        return {"forward": self.graph.nodes, **({} if self.backward is None else {"backward": self.backward.nodes})}

    @cached_property
    def full_graph(self) -> Graph:
        """The user's graph with the nodes of the backward pass after its own."""
        return (
            self.graph if self.backward is None else replace(self.graph, nodes=self.graph.nodes + self.backward.nodes)
        )

    @cached_property
    def streams(self) -> set[str]:
        return stream_tensors(self.graph)

    @cached_property
    def infos(self) -> Mapping[str, Info]:
        """`info` of every source, and of every tensor that a node of either pass writes."""
        known, names = self.shapes.infos, (*self.full_graph.writer, *self.full_graph.sources)
        return {name: known.get(name) or self.info(name) for name in names}

    @cached_property
    def inferred_shapes(self) -> Mapping[str, Shape | None]:
        return {name: info.shape for name, info in self.infos.items()}

    def phase_of(self, node: Node) -> Phase:
        return "forward" if node.name in self.graph.by_name else "backward"

    def primal(self, tensor: str) -> str:
        """For a gradient or a part of one, the tensor that it belongs to. Any other tensor is its own."""
        return self.backward.primals[tensor][0] if self.backward and tensor in self.backward.primals else tensor

    def info(self, tensor: str) -> Info:
        """What was inferred about a tensor of either pass."""
        info = self.shapes.info(primal := self.primal(tensor))
        return info if primal == tensor else Info(info.shape, info.dtype)
