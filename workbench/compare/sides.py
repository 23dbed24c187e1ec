"""One of two graphs that are being matched, seen through its conversions."""

import math
from typing import Any

from workbench.compare import tolerance as rules
from workbench.compare.difference import MASKED
from workbench.compare.folding import CLAMPS
from workbench.graph.dtypes import is_float
from workbench.graph.node import Node
from workbench.graph.order import topological
from workbench.trace.trace import Trace


class Side:
    """stored: the tensors that depend on no input. A tensor's root is what it was before it was converted."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.graph = trace, trace.graph
        self.nodes = topological(self.graph)
        self.stored = set(self.graph.weights)
        self._roots: dict[str, str] = {}
        self._floats: dict[str, bool] = {}
        self._glances: dict[str, tuple[float, float]] = {}
        for node in self.nodes:
            if self.stored.issuperset(filter(None, node.reads[:1] if node.op == "CastLike" else node.reads)):
                self.stored.update(node.outputs)
            if source := self._converted(node):
                self._roots[node.outputs[0]] = self.root(source)

    def root(self, name: str) -> str:
        return self._roots.get(name, name)

    def value(self, name: str) -> Any:
        return self.trace.value(name) if name and self.trace.iterations(name) else None

    def is_float(self, name: str) -> bool:
        if name not in self._floats:
            self._floats[name] = is_float(getattr(self.value(name), "dtype", None))
        return self._floats[name]

    def glance(self, name: str) -> tuple[float, float]:
        """A tensor's first element, and how far it may be from that of a close one. NaN where that cannot be told."""
        if name not in self._glances:
            array, self._glances[name] = self.value(name), (math.nan, math.nan)
            if self.is_float(name) and array.size and (peak := max(float(array.max()), -float(array.min()))) < -MASKED:
                self._glances[name] = float(array.flat[0]), 2 * peak * rules.relative_tolerance(rules.grain_of(array))
        return self._glances[name]

    def maker(self, name: str) -> Node | None:
        return self.graph.writer.get(self.root(name))

    def varying(self, node: Node) -> list[str]:
        """The roots of its operands, with "" for one that is stored."""
        return ["" if name in self.stored else self.root(name) for name in node.reads]

    def outline(self, node: Node) -> tuple[list[Any], list[str]]:
        """The shapes of what it reads and writes, and the operators that read its results."""
        readers = (reader.op for name in node.outputs for reader in self.graph.readers.get(name, ()))
        return [getattr(self.value(name), "shape", None) for name in (*node.reads, *node.outputs)], sorted(readers)

    def restored(self, name: str) -> str | None:
        """For a tensor that is only quantised and dequantised again, the result of that."""
        readers = self.graph.readers.get(name, ())
        if not readers or any(node.op != "QuantizeLinear" for node in readers):
            return None
        after = self.graph.readers.get(readers[0].outputs[0], ())
        return next((node.outputs[0] for node in after if node.op == "DequantizeLinear"), None)

    def is_clamped(self, name: str) -> bool:
        node = self.maker(name)
        return node is not None and node.attributes.get("activation", node.op) in CLAMPS  # As FusedConv has.

    def _converted(self, node: Node) -> str | None:
        if not (node.inputs and node.outputs):
            return None
        if node.op == "DequantizeLinear":
            before = self.graph.writer.get(node.inputs[0])
            return before.inputs[0] if before and before.op == "QuantizeLinear" else None
        floats = node.op in ("Cast", "CastLike") and self.is_float(node.inputs[0]) and self.is_float(node.outputs[0])
        return node.inputs[0] if floats or node.op == "Identity" else None
