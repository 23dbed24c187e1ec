"""Two ways to get a gradient rule without writing its calculus as nodes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from workbench.graph.node import OWN_DOMAIN
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info, filled_up
from workbench.ops.core.definition import GradientRule
from workbench.ops.core.registry import define


def positions(g: Backward, index: int = 0, start: int = 0) -> Any:
    """A tensor shaped like an input, whose elements count up from `start`."""
    shape = g.call.sizes(index)
    return g.reshape(g.Range(start, start + math.prod(shape), 1), shape)


def sent_back(g: Backward, origins: Any, *shapes: Sequence[int]) -> list[Any]:
    """Adds each element of dy to the element that `origins` numbers, among tensors of these shapes laid end to end."""
    sizes = [math.prod(shape) for shape in shapes]
    flat = g.own("Ungather", g.dy, origins, axis=0, shape=(sum(sizes),))
    parts = g.Split(flat, sizes) if len(sizes) > 1 else [flat]
    return [g.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]


def by_tracing(g: Backward) -> Any:
    """For an operator that only copies elements of its first input: run on their positions, it tells which it took."""
    origins = g.op(g.call.node.op, positions(g), *g.inputs[1:], **g.call.attributes)
    # How many Compress takes depends on values, so the shape that it had is stated.
    return sent_back(g, g.reshape(origins, g.call.output_shape()), g.call.sizes())


def by_kernel(op: str, function: Callable[..., Sequence[Any]], *differentiable: int) -> GradientRule:
    """A rule that is one helper node, and so has no derivative of its own.

    `function(dys, *inputs, **attributes)` gives a gradient for each input whose position is in `differentiable`.
    """

    def present(operands: Sequence[Any], inputs: int) -> list[int]:
        return [index for index in differentiable if index < inputs and operands[index] is not None]

    def kernel(*operands: Any, forward_inputs: int, **attributes: Any) -> list[Any]:
        results = function(operands[forward_inputs:], *operands[:forward_inputs], **attributes)
        gradients = dict(zip(differentiable, results, strict=True))
        return [gradients[at].astype(operands[at].dtype, copy=False) for at in present(operands, forward_inputs)]

    def infer(call: Call) -> list[Info]:
        return [call.info(at)._replace(value=None) for at in present(call.inputs, call.attributes["forward_inputs"])]

    def rule(g: Backward) -> Any:
        inputs = len(g.inputs)
        given = present(g.inputs, inputs)
        dys = filled_up(g.dys, 4)  # No operator here has more outputs.
        results = g.own(
            f"{op}Gradient", *g.inputs, *dys, outputs=len(given), forward_inputs=inputs, **g.call.attributes
        )
        gradients = dict(zip(given, results if len(given) > 1 else [results], strict=True))
        return [gradients.get(index) for index in range(inputs)]

    define(f"{op}Gradient", "gradient", kernel, domain=OWN_DOMAIN, infer=infer, foldable=False)
    return rule
