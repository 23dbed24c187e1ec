"""What the checks of gradient health share: the backward pass, read as a flow from the seeds to the inputs."""

import math
from functools import cached_property

from workbench.autodiff.emitting import BackwardPass
from workbench.findings import Finding
from workbench.graph.dtypes import Array
from workbench.graph.graph import Graph
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.ops.core import registry
from workbench.trace.gradients import norm
from workbench.trace.trace import Trace


class Flow:
    """The backward pass of a trace, as a graph of gradient tensors. A norm is computed when it is first needed."""

    def __init__(self, trace: Trace, backward: BackwardPass) -> None:
        self.trace, self.graph, self.backward = trace, trace.graph, backward
        self.writer = trace.plan.full_graph.writer
        self._norms: dict[str, float] = {}

    @cached_property
    def layers(self) -> dict[Node, Node]:
        """The gradient node of each matrix product or convolution with weights → that layer."""
        origins = ((node, self.origin(node)) for node in self.backward.nodes if node.domain == GRADIENT_DOMAIN)
        return {node: origin for node, origin in origins if _is_weighted_layer(self.graph, origin)}

    def origin(self, node: Node) -> Node:
        return self.graph.by_name[str(node.origin)]

    def array(self, tensor: str, iteration: int = 0) -> Array | None:
        recording = self.trace.recording
        value = recording.load((tensor, iteration)) if len(recording.written_at(tensor)) > iteration else None
        return value if hasattr(value, "dtype") else None

    def norm(self, gradient: str | None) -> float:
        """NaN if it was never computed."""
        if gradient is not None and gradient not in self._norms:
            array = self.array(gradient)
            self._norms[gradient] = math.nan if array is None else norm(array)
        return math.nan if gradient is None else self._norms[gradient]

    def arriving(self, node: Node) -> str | None:
        """The largest of the gradients that a backward node reads."""
        gradients = [name for name in node.inputs if name in self.backward.primals]
        return max(gradients, key=self.norm) if len(gradients) > 1 else next(iter(gradients), None)

    def before(self, node: Node) -> Node | None:
        """The backward node that gives this one most of its gradient."""
        return self.writer.get(self.arriving(node) or "")


def _is_weighted_layer(graph: Graph, node: Node) -> bool:
    def stored(name: str) -> str:
        """A weight may be transposed, cast or scaled on its way to the layer."""
        writer = graph.writer.get(name)
        return writer.inputs[0] if writer and writer.inputs else name

    return registry.find(node).weighted and any(stored(name) in graph.weights for name in node.inputs)


def is_pointwise_activation(node: Node) -> bool:
    """A Softmax may rightly pass nothing on, as over a sequence of one token."""
    operator = registry.find(node)
    return operator.family == "activation" and operator.elementwise and not operator.random


def warning(message: str, node: Node | None, tensor: str | None = None, path: tuple[str, ...] = ()) -> Finding:
    made_at = node.made_at if node else ""
    return Finding("gradient", "warning", message + made_at, node.name if node else None, tensor, "backward", path)
