"""Backpropagation: the walk from the outputs of a graph back to its inputs.

The walk computes no numbers. It writes the backward pass as more nodes, which then run like any others. For
y = exp(x) + x it writes these, where d(t) is the gradient of t:

    y.seed      d(y) = 1
    add.grad    d(exp) = d(y), and a part of d(x) = d(y)
    exp.grad    a part of d(x) = d(exp) · exp(x)
    x.sum       d(x) = the sum of its two parts

A tensor gets one *part* of its gradient from each node that reads it. So its gradient is *complete* only when all of
its readers have been visited, and a node can be visited only when the gradients of its outputs are complete. Two
counters keep track of that, and are all there is to the walk. What each node's gradient is, the walk does not know: the
rule stands beside the operator, in `ops/`.

Loops are written out first, so the walk sees an *instance* for each iteration of a node, and a *value* for each
iteration of a tensor. In a graph with no loop, read "node" and "tensor".
"""

import heapq
from collections import Counter

from workbench.autodiff.emitting import BackwardPass, Emitter
from workbench.autodiff.request import Request
from workbench.autodiff.unrolling import Unrolled
from workbench.dims.shapes import Shapes
from workbench.graph.loops import Value
from workbench.limits import Limits


def backward_pass(shapes: Shapes, request: Request, limits: Limits) -> BackwardPass:
    """The nodes that give the gradient of the seeded tensors with respect to those in `request.wrt`."""
    unrolled = Unrolled(shapes, limits)
    seeds = {unrolled.last(name): seed for name, seed in request.seeds.items()}
    wrt = [value for name in request.wrt for value in unrolled.every(name)]
    # Only what lies on a path from wrt to a seed needs a gradient.
    instances, on_path = unrolled.between(wrt, seeds)
    emit = Emitter(shapes, unrolled, on_path, wrt)

    position_of_writer = {value: at for at, each in enumerate(instances) for value in each.writes if value in on_path}
    unvisited_readers = Counter(value for each in instances for value in each.reads if value in on_path)
    incomplete_outputs = Counter(position_of_writer.values())
    ready: list[int] = []  # A heap of negated positions, so that the last instance in the file comes first.

    def complete(value: Value) -> None:
        """Every part of this value's gradient is there. That may be the last thing that its writer waited for."""
        emit.sum_of_parts(value)
        if (writer := position_of_writer.get(value)) is not None:  # An input or a weight has none.
            incomplete_outputs[writer] -= 1
            if incomplete_outputs[writer] == 0:
                heapq.heappush(ready, -writer)

    # The walk starts at the seeds. A seed is one more part, since other nodes may read an output too.
    for value, seed in seeds.items():
        emit.seed(value, seed)
        if unvisited_readers[value] == 0:
            complete(value)

    while ready:
        instance = instances[-heapq.heappop(ready)]
        emit.gradient_of(instance)  # The chain rule: from the gradients of its outputs, a part for each input.
        for read in instance.reads:
            if read and read in on_path:
                unvisited_readers[read] -= 1
                if unvisited_readers[read] == 0:
                    complete(read)

    # The seeds do not depend on the rest of wrt. Each of those has no parts, and a sum of nothing is zeros.
    for value in wrt:
        if value not in on_path and value not in seeds:
            emit.sum_of_parts(value)
    return emit.finished(request)
