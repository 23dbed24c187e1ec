"""Making a new graph from an old one, node by node."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from workbench.graph.emitter import Emitter, Tensor
from workbench.graph.graph import Graph
from workbench.graph.names import Namespace
from workbench.graph.node import Node


def names_in(graph: Graph) -> Namespace:
    return Namespace([*graph.by_name, *graph.writer, *graph.sources, *graph.readers, *graph.outputs])


def inline(emitter: Emitter, body: Graph, operands: Mapping[str, str], scope: str) -> dict[str, str]:
    """Copies a sorted graph into an emitter, with `operands` for its inputs. Gives each tensor's name there."""
    renamed = {"": "", **operands}
    for name, array in body.weights.items():
        renamed[name] = emitter._names.fresh(f"{scope}/{name}")
        emitter._constants[renamed[name]] = array
    for node in body.nodes:
        name = emitter._names.fresh(f"{scope}/{node.name}")
        for output in filter(None, node.outputs):
            renamed[output] = name if output == node.name else emitter._names.fresh(f"{scope}/{output}")
        inputs, outputs = (tuple(map(renamed.__getitem__, names)) for names in (node.inputs, node.outputs))
        emitter._nodes.append(replace(node, name=name, inputs=inputs, outputs=outputs, source=emitter._source()))
    return renamed


class Rewriter(Emitter):
    """Collects the nodes of the new graph: each old one is kept, or substituted by others that write its outputs."""

    def __init__(self, graph: Graph, opset: int) -> None:
        super().__init__(opset)
        self._old = graph
        self._names = names_in(graph)
        self._substituted: Node | None = None

    def keep(self, node: Node) -> None:
        self._nodes.append(node)

    def tensor(self, name: str) -> Tensor:
        declared = self._old.declared.get(name)
        return Tensor(self, name, declared.dtype if declared else None)

    def substitute(self, node: Node, write: Callable[..., Any]) -> None:
        """`write` takes the node's inputs, and returns its output or a tuple of them."""
        start, self._substituted = len(self._nodes), node
        returned = write(*(self.tensor(name) if name else None for name in node.inputs))
        results = returned if isinstance(returned, tuple) else (returned,)
        written = {name for new in self._nodes[start:] for name in new.outputs}
        renamed: dict[str, str] = {}
        for result, output in zip(results, node.outputs, strict=True):
            is_free = result.name in written and result.name not in renamed
            if output:
                renamed[result.name if is_free else self.Identity(result).name] = output
        self._nodes[start:] = [
            replace(
                new,
                name=node.name if new is self._nodes[-1] else new.name,
                inputs=tuple(renamed.get(name, name) for name in new.inputs),
                outputs=tuple(renamed.get(name, name) for name in new.outputs),
            )
            for new in self._nodes[start:]
        ]

    def graph(self, **changes: Any) -> Graph:
        return replace(
            self._old,
            nodes=tuple(self._nodes),
            weights=MappingProxyType({**self._old.weights, **self._constants}),
            constants=self._old.constants.union(self._constants),
            **changes,
        )

    def _claim(self, name: str | None, stem: str) -> str:
        return super()._claim(name, f"{self._substituted.name}/{stem}" if self._substituted else stem)

    def _source(self) -> str | None:
        return self._substituted.source if self._substituted else None
