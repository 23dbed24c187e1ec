"""Backpropagation: the walk from the outputs of a graph back to its inputs.

The walk computes no numbers. It writes the backward pass as more nodes, which then run like any others. For
y = exp(x) + x it writes these, where d(t) is the gradient of t:

    y.seed      d(y) = 1
    add.grad    d(exp) = d(y), and a part of d(x) = d(y)
    exp.grad    a part of d(x) = d(exp) · exp(x)
    x.sum       d(x) = the sum of its two parts

It starts at the *seeds*: the tensors to differentiate, each with a gradient to start from, which is ones unless the
user gives another. It ends at `wrt`, the tensors that the gradients are taken "with respect to".

A tensor gets one *part* of its gradient each time it is read, so x · x gives x two parts. Its gradient is *complete*
when all of its reads have been visited, and a node can be visited when the gradients of its outputs are complete.
`unvisited_reads` and `incomplete_outputs` count those down, and are all there is to the walk. What the gradient of one
node is, the walk does not know: that rule stands beside the operator, in `ops/`.

Loops are unrolled first. So the walk sees an *instance* for each iteration of a node, and a *value*, which is a name
and an iteration, for each iteration of a tensor. In a graph with no loop, read "node" and "tensor".
"""

import heapq
from collections import Counter

from workbench.autodiff.emitting import BackwardPass, Emitter
from workbench.autodiff.request import Request
from workbench.autodiff.unrolling import Unrolled
from workbench.dims.shapes import Shapes
from workbench.graph.iterations import Value
from workbench.limits import Limits


def backward_pass(shapes: Shapes, request: Request, limits: Limits) -> BackwardPass:
    """The nodes that give the gradient of the seeded tensors with respect to those in `request.wrt`."""
    unrolled = Unrolled(shapes, limits)
    # A tensor of a loop counts as its last value where it is a result, and as all of them where it is a variable.
    seeds = {unrolled.last(name): seed for name, seed in request.seeds.items()}
    wrt = [value for name in request.wrt for value in unrolled.every(name)]
    # Only what lies on a path from wrt to a seed needs a gradient.
    instances, on_path = unrolled.between(wrt, seeds)
    emit = Emitter(shapes, unrolled, on_path, wrt)

    position_of_writer = {value: at for at, each in enumerate(instances) for value in each.writes if value in on_path}
    unvisited_reads = Counter(value for each in instances for value in each.reads if value in on_path)
    incomplete_outputs = Counter(position_of_writer.values())
    ready: list[int] = []  # A heap of negated positions, so that the model's last node comes out first.

    def complete(value: Value) -> None:
        """Every part of this value's gradient is there. That may be the last thing that its writer waited for."""
        emit.sum_of_parts(value)  # A single part needs no node: it is the gradient.
        if (writer := position_of_writer.get(value)) is not None:  # An input or a weight has none.
            incomplete_outputs[writer] -= 1
            if incomplete_outputs[writer] == 0:
                heapq.heappush(ready, -writer)

    # The gradient that a seed starts with is just one of its parts, since nodes may read that tensor too.
    for value, seed in seeds.items():
        emit.seed(value, seed)
        if unvisited_reads[value] == 0:
            complete(value)

    while ready:
        instance = instances[-heapq.heappop(ready)]
        emit.gradient_of(instance)  # The chain rule: from the gradients of its outputs, a part for each input.
        for read in instance.reads:
            if read is not None and read in on_path:  # None is an optional input that is left out.
                unvisited_reads[read] -= 1
                if unvisited_reads[read] == 0:
                    complete(read)

    # Some of wrt may affect no seed, so the walk never came to them. They have no parts, and their gradient is zero.
    for value in wrt:
        if value not in on_path and value not in seeds:
            emit.sum_of_parts(value)
    return emit.finished(request)
