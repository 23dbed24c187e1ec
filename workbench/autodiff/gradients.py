"""`wb.differentiate`: the backward pass as a graph of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.autodiff.driver import backward_pass
from workbench.autodiff.emitting import BackwardPass
from workbench.autodiff.flattening import flattened
from workbench.autodiff.operators import ZERO_FILL, Deferred
from workbench.autodiff.request import parse_request
from workbench.dims.dims import Dims, infer_dims
from workbench.errors import WorkbenchError, is_whole
from workbench.findings import Finding, root_cause_first
from workbench.formats.onnx.load import GraphOrPath, as_graph
from workbench.graph.graph import Dim, Graph
from workbench.graph.node import Node
from workbench.graph.regions import SUM_SLICES
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.ops.core import registry
from workbench.ops.core.registry import runs_inside
from workbench.text import count, names, quoted


class Gradient(NamedTuple):
    """How one gradient is made.

    tensor: its name in the graph of the gradients.
    zero_init: whether it starts as zeros, because its readers leave some of the tensor out.
    summed: whether it is a sum, because several read the same elements.
    """

    tensor: str
    zero_init: bool
    summed: bool


class Gradients:
    """The result of `wb.differentiate`.

    graph: an ordinary graph. It has the inputs and outputs of the original, and one more output for each of `wrt`.
    findings: what will stop it from running, such as an operator with no gradient rule.
    """

    def __init__(self, dims: Dims, backward: BackwardPass, limits: Limits) -> None:
        self._forward, self._backward = dims.graph, backward
        self._writers = {name: node for node in backward.nodes for name in node.outputs}
        self._iterations: dict[str, dict[int, str]] = {}
        for (tensor, iteration), gradient in backward.gradients.items():
            self._iterations.setdefault(tensor, {})[iteration] = gradient
        self._results = [self.gradient_of(name).tensor for name in backward.wrt if name in self._iterations]
        graph = flattened(dims.shapes, backward, limits)
        self.graph: Graph = replace(graph, outputs=(*graph.outputs, *self._results))
        self.findings: list[Finding] = root_cause_first([*dims.findings, *_missing_rules(backward.nodes)])

    def gradient_of(self, tensor: Any, iteration: int | None = None) -> Gradient:
        """For one of `wrt`, or any tensor between them and `of`. In a loop, the last unless `iteration` is given."""
        name = self._forward.tensor(tensor)
        if name not in self._iterations:
            raise WorkbenchError(
                f"{quoted(name)} has no gradient: it is no float on a path from wrt to {names(self._backward.seeds)}."
            )
        gradients = self._iterations[name]
        chosen = max(gradients) if iteration is None else iteration
        if not is_whole(chosen) or chosen not in gradients:
            raise WorkbenchError(f"{quoted(name)} has no gradient in iteration {iteration!r}.")
        gradient = gradients[int(chosen)]
        writer = self._writers[gradient]
        start = self._writers.get(writer.inputs[0], writer) if "regions" in writer.attributes else writer
        return Gradient(gradient, start.is_own(ZERO_FILL), writer.op in ("Sum", SUM_SLICES))

    def __repr__(self) -> str:
        added = count(len(self.graph.nodes) - len(self._forward.nodes), "more node")
        head = f"Gradients of {names(self._backward.seeds)}: {added}, with the outputs {names(self._results)}"
        return "\n".join([head, *map(str, self.findings)])


def differentiate(
    graph: GraphOrPath,
    of: Any = None,
    wrt: Any = None,
    *,
    shapes: Mapping[str, Sequence[Dim] | int] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Gradients:
    """Write the backward pass as a graph, which can be run, shown, saved and differentiated again.

        grads = wb.differentiate(graph, "loss", "x")
        wb.run(grads.graph, inputs).value(grads.gradient_of("x").tensor)

    of: a tensor's name, several, or {name: seed array}; by default every float output. Without a seed it is the
        gradient of the sum of their elements.
    wrt: the names to differentiate with respect to; by default every float input and parameter.
    shapes: fixes dynamic axes, as in `wb.infer_dims`. The graph runs without that, but saves only with it.
    """
    graph = as_graph(graph, "differentiate")
    dims = infer_dims(graph, shapes, limits=limits)
    if shapes:
        fixed = {
            name: replace(graph.declared[name], shape=dims.shape(name))
            for name in graph.inputs
            if name in graph.declared
        }
        dims = infer_dims(replace(graph, declared={**graph.declared, **fixed}), limits=limits)
    request = of is not False and parse_request(dims.shapes, True if of is None else of, wrt, "of")
    if not request:
        raise WorkbenchError(f"of takes the names of one or more tensors, not {of!r}.")
    return Gradients(dims, backward_pass(dims.shapes, request, limits), limits)


def _missing_rules(nodes: Sequence[Node]) -> Iterator[Finding]:
    rules = (node.attributes.get("rule") for node in nodes)
    for node in dict.fromkeys(rule.forward for rule in rules if isinstance(rule, Deferred)):
        if registry.find(node).gradient is None and not runs_inside(node):
            message = (
                f"The gradient of {node.title} cannot be computed: there is no gradient rule for {node.op}. Add one "
                f"with wb.register(op, gradient=...), or choose a wrt that lies after it.{node.made_at}"
            )
            yield Finding("unsupported", "error", message, node.name, phase="backward")
