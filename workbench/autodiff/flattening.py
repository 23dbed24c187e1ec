"""A graph and its backward pass as one ordinary graph, with each gradient node replaced by the nodes of its rule."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from workbench.autodiff.emitting import BackwardPass
from workbench.autodiff.expansion import Expansion
from workbench.autodiff.unrolling import Unrolled
from workbench.dims.shapes import Shapes
from workbench.graph.emitter import DEFAULT_OPSET, Tensor
from workbench.graph.graph import Declaration, Graph
from workbench.graph.iterations import Value
from workbench.graph.node import EMPTY, OWN_DOMAIN, Node
from workbench.graph.rewriting import Rewriter, inline
from workbench.limits import Limits
from workbench.ops.core.call import Info
from workbench.ops.randomness import with_seed


def flattened(shapes: Shapes, backward: BackwardPass, limits: Limits) -> Graph:
    """Its outputs are the graph's. A rule that waits for the run stays one node."""
    return _Flattener(shapes, backward, limits).result


class _Flattener:
    def __init__(self, shapes: Shapes, backward: BackwardPass, limits: Limits) -> None:
        graph = shapes.graph
        opset = max(DEFAULT_OPSET, graph.opsets.get("", 1))
        self._out = Rewriter(replace(graph, nodes=graph.nodes + backward.nodes), opset)
        self._lengths = Unrolled(shapes, limits).lengths
        self._stacks: dict[str, Tensor] = {}
        self._rows: dict[Value, str] = {}
        self._infos: dict[str, Info] = {}
        for node in graph.nodes:
            self._out.keep(with_seed(node))
        for node in map(self._without_picks, backward.nodes):
            if isinstance(rule := node.attributes.get("rule"), Expansion):
                self._out.substitute(node, partial(self._inlined, node.name, rule))
            else:
                self._out.keep(node if rule else replace(node, origin=None))
        # Saving spells our helper operators in ONNX's, and needs the shapes of their operands for that.
        declared = {
            name: replace(graph.declared.get(name, Declaration()), shape=info.shape, dtype=info.dtype)
            for name, info in self._infos.items()
        }
        self.result = self._out.graph(declared={**graph.declared, **declared}, opsets={**graph.opsets, "": opset})

    def _inlined(self, scope: str, rule: Expansion, *operands: Tensor) -> tuple[Tensor, ...]:
        bound = {name: operand.name for name, operand in zip(rule.body.inputs, operands, strict=True)}
        renamed: Mapping[str, str] = inline(self._out, rule.body, bound, scope)
        for call, _ in rule.steps:
            if call.node.domain == OWN_DOMAIN:
                given = zip(call.node.inputs, call.inputs, strict=True)
                self._infos |= {renamed[name]: info for name, info in given if info and name not in rule.body.outputs}
        return tuple(self._out.tensor(renamed[name]) for name in rule.body.outputs)

    def _without_picks(self, node: Node) -> Node:
        """Only a backward pass may look back at one iteration of a loop. A graph stacks them all, and takes a row."""
        inputs = (
            self._row((name, node.picks[at])) if at in node.picks else name for at, name in enumerate(node.inputs)
        )
        return replace(node, inputs=tuple(inputs), picks=EMPTY)

    def _row(self, value: Value) -> str:
        stream, iteration = value
        out = self._out
        if stream not in self._stacks:
            self._stacks[stream] = out.op("Stack", out.tensor(stream), domain=OWN_DOMAIN, count=self._lengths[stream])
        if value not in self._rows:
            self._rows[value] = self._stacks[stream][iteration].name
        return self._rows[value]
