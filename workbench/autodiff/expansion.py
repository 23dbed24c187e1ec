"""Turning one gradient rule into a small graph for one call.

A rule says only the calculus. Here its result is fitted to each input (un-broadcast, reshaped, cast), and whatever no
wanted gradient needs is dropped.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from workbench.dims.inference import Inference
from workbench.graph.dtypes import FLOAT32, HALF_PRECISION, to_onnx
from workbench.graph.emitter import DEFAULT_OPSET, Tensor
from workbench.graph.graph import Declaration, Graph
from workbench.graph.node import Node
from workbench.graph.order import needed_for
from workbench.ops.core import registry
from workbench.ops.core.backward import Backward, NoGradient
from workbench.ops.core.call import Call, Info, Unknown
from workbench.ops.core.definition import Kernel


@dataclass(frozen=True, slots=True, eq=False)
class Expansion:
    """body: the gradient as a graph of ordinary operators.

    operands: where each input of the body is, in (*gradients of the outputs, *inputs, *outputs) of the forward node.
    results: for each output of the body, the forward input that it is the gradient of.
    """

    body: Graph
    operands: tuple[int, ...]
    results: tuple[int, ...]
    steps: tuple[tuple[Call, Kernel], ...]

    def run(self, operands: Sequence[Any]) -> list[Any]:
        values = self.every_value(operands)
        return [values[name] for name in self.body.outputs]

    def every_value(self, operands: Sequence[Any]) -> dict[str, Any]:
        values = {"": None, **self.body.weights, **dict(zip(self.body.inputs, operands, strict=True))}
        for call, kernel in self.steps:
            results = kernel.run(call, [values[name] for name in call.node.inputs])
            values.update((name, result) for name, result in zip(call.node.outputs, results, strict=False) if name)
        return values


def expand(call: Call, arriving: Sequence[bool], wanted: Sequence[bool], infer: Inference) -> Expansion:
    """`arriving` marks the outputs that have a gradient, and `wanted` the inputs that need one.

    Raises NoGradient if there is no rule, and Unknown if the rule needs a value that only the run can tell.
    """
    rule = registry.find(call.node).gradient
    if rule is None:
        raise NoGradient(f"there is no gradient rule for {call.node.op}")
    g = Backward(
        Call(call.node, [info and _widened(info) for info in call.inputs], [*map(_widened, call.outputs)]), arriving
    )
    placeholders = [*g.dys, *g.inputs, *g.outputs]
    infos = [*(info._replace(value=None) for info in call.outputs), *call.inputs, *call.outputs]
    body = _Body(g, infer)
    entries = {
        body.enter(placeholder, info): position
        for position, (placeholder, info) in enumerate(zip(placeholders, infos, strict=True))
        if placeholder is not None and info is not None
    }
    returned = rule(g)
    gradients = returned if isinstance(returned, tuple | list) else [returned]
    fitted = {
        index: body.fit(gradient, call.info(index))
        for index, (gradient, is_wanted) in enumerate(zip(gradients, wanted, strict=False))
        if is_wanted and gradient is not None
    }
    graph, steps = body.finish(list(entries), list(fitted.values()))
    return Expansion(graph, tuple(entries[name] for name in graph.inputs), tuple(fitted), steps)


def _widened(info: Info) -> Info:
    """Half precision is differentiated in float32 and rounded once, so a rule's own x·x cannot overflow."""
    if info.dtype not in HALF_PRECISION:
        return info
    return Info(info.shape, FLOAT32, None if info.value is None else info.value.astype(FLOAT32))


class _Body:
    """The nodes that a rule writes, with their shapes worked out as they are needed."""

    def __init__(self, g: Backward, infer: Inference) -> None:
        self._g = g
        self._infer = infer
        self._infos: dict[str, Info] = {}
        self._calls: dict[Node, Call] = {}

    def enter(self, placeholder: Tensor, info: Info) -> str:
        """The name of the input of the body that stands behind a rule's placeholder."""
        name = placeholder.name
        if info.dtype in HALF_PRECISION:
            name = self._g._names.fresh(f"{name}16")
            to_float32 = {"to": to_onnx(FLOAT32)}
            self._g._nodes.append(
                Node(placeholder.name, "Cast", (name,), (placeholder.name,), to_float32, "", DEFAULT_OPSET)
            )
        self._infos[name] = info
        return name

    def fit(self, gradient: Any, target: Info) -> str:
        g, want = self._g, target.shape or ()
        have = self._info(gradient).shape or ()
        padded = (1,) * (len(have) - len(want)) + want
        stretched = [axis - len(have) for axis, size in enumerate(have) if padded[axis - len(have)] == 1 and size != 1]
        gradient = g.sum(gradient, stretched)
        if len(have) > len(want):
            gradient = g.reshape(gradient, (self._info(gradient).shape or ())[len(have) - len(want) :])
        if self._info(gradient).shape != want:
            gradient = g.expand(gradient, want)
        if self._info(gradient).dtype != target.dtype:
            gradient = g.Cast(gradient, to=target.dtype)
        if self._info(gradient).shape != want:
            raise Unknown
        return str(gradient.name)

    def finish(self, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[Graph, tuple[tuple[Call, Kernel], ...]]:
        needed = needed_for(Graph(nodes=tuple(self._g._nodes)), outputs)
        nodes = tuple(node for node in self._g._nodes if node in needed)
        read = {*outputs, *(name for node in nodes for name in node.inputs)}
        constants = {name: array for name, array in self._g._constants.items() if name in read}
        graph = Graph(
            nodes=nodes,
            inputs=tuple(name for name in inputs if name in read),
            outputs=tuple(outputs),
            weights=MappingProxyType(constants),
            constants=frozenset(constants),
        )
        declared = {name: Declaration(*self._infos[name][:2]) for name in graph.inputs}
        steps = tuple((self._calls[node], _kernel(self._calls[node])) for node in nodes)
        return replace(graph, declared=declared), steps

    def _info(self, tensor: Tensor) -> Info:
        def known(name: str) -> Info:
            return self._infos[name] if name in self._infos else Info.of(self._g._constants[name])

        for node in self._g._nodes[len(self._calls) :]:
            call = self._calls[node] = self._infer(node, [known(name) if name else None for name in node.inputs])
            self._infos |= zip(node.outputs, call.outputs, strict=True)
        return known(tensor.name)


def _kernel(call: Call) -> Kernel:
    kernel, candidates = registry.choose(call, registry.find_built_in(call.node).kernels)
    if kernel is None:
        reason = candidates[0].reason if candidates else "there is no kernel for it"
        raise NoGradient(f"its rule needs {call.node.op}, and {reason}")
    return kernel
