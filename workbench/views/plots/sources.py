"""What the plots read: traces, their layers and their tensors."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array
from workbench.graph.graph import Graph
from workbench.graph.learning import learned_weights
from workbench.graph.node import Node
from workbench.graph.order import topological
from workbench.ops.core import registry
from workbench.runtime.debugger import Debugger
from workbench.text import quoted
from workbench.trace.trace import Trace
from workbench.training.history import History


def traces(source: Any, most: int) -> dict[int | None, Trace]:
    """Step → trace, thinned out evenly to `most`. A trace that is of no training has the step None."""
    if isinstance(source, Trace | Debugger):
        return {None: source if isinstance(source, Trace) else source.trace}
    if not isinstance(source, History):
        raise WorkbenchError(f"A plot takes the result of wb.run or wb.train, not {type(source).__name__}.")
    if not source.traces:
        raise WorkbenchError("This training kept no trace. Choose the steps to plot with wb.train(..., keep=[0, -1]).")
    steps = sorted(source.traces)
    return {steps[at]: source.traces[steps[at]] for at in evenly(len(steps), most)}


def evenly(amount: int, most: int) -> list[int]:
    """Positions from the first to the last."""
    return [round(at) for at in np.linspace(0, amount - 1, min(amount, most))]


def layers(graph: Graph, among: Any = None) -> dict[Node, list[str]]:
    """Each node that multiplies by weights or looks them up → its weights, from the inputs on.

    Biases and scales of their own would make every curve a saw. Only a model that has nothing else shows them.
    """
    stands_for = {name: name for name in (learned_weights(graph) if among is None else among)}
    found: dict[Node, list[str]] = {}
    for node in topological(graph):
        if weights := [stands_for[name] for name in dict.fromkeys(node.reads) if name in stands_for]:
            if node.op in ("Transpose", "Cast", "Reshape", "Identity") and node.outputs[0] in graph.readers:
                stands_for[node.outputs[0]] = weights[0]
            else:
                found[node] = weights
    main = {
        node: names
        for node, names in found.items()
        if registry.find(node).weighted or any(_is_matrix(graph.weights[name]) for name in names)
    }
    return main or found


def _is_matrix(weight: Array) -> bool:
    return weight.ndim > 1 and weight.size > max(weight.shape)


class FiredLayer(NamedTuple):
    label: str
    output: str
    iteration: int
    weights: Sequence[str]


def fired_layers(trace: Trace) -> Iterator[FiredLayer]:
    """A layer in a loop comes once for each iteration. With no layers, every node is one."""
    for node, weights in (layers(trace.graph) or {node: [] for node in topological(trace.graph)}).items():
        output = next(filter(None, node.outputs), "")
        iterations = trace.iterations(output) if output else 0
        for at in range(iterations):
            yield FiredLayer(node.name if iterations == 1 else f"{node.name}[{at}]", output, at, weights)


def numbers(trace: Trace, tensor: str, gradient: bool, iteration: int | None = None) -> Array:
    """A tensor or its gradient, in a float dtype that NumPy computes with."""
    value = trace.grad(tensor, iteration) if gradient else trace.value(tensor, iteration)
    if not isinstance(value, np.ndarray) or value.dtype.kind in "OUSTc":
        raise WorkbenchError(f"{quoted(trace.graph.tensor(tensor))} holds no real numbers, so it cannot be plotted.")
    return value if value.dtype.char in "fd" else value.astype(np.float64)


def axis_labels(trace: Trace, tensor: str, rank: int) -> list[str]:
    names = trace.dims.axes(tensor)
    return [name or f"axis {at}" for at, name in enumerate(names if names and len(names) == rank else [""] * rank)]


def require_backward(trace: Trace) -> None:
    if trace.plan.backward is None:
        raise WorkbenchError("There are no gradients to plot: there was no backward pass. Pass backward=True.")


def at_step(step: int | None) -> str:
    return "" if step is None else f"step {step:,}"
