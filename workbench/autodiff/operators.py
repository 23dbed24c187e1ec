"""The operators of the backward pass: seeds, zero fills, sums of sequences, and a rule that waits for the run."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from workbench.autodiff.expansion import expand
from workbench.dims.inference import Inference
from workbench.dims.shapes import Shapes
from workbench.graph.dtypes import Array, is_float
from workbench.graph.node import OWN_DOMAIN, Node
from workbench.graph.values import SharedSequence, as_operand
from workbench.graph.wiring import CONTROL_OPS
from workbench.ops.core import registry
from workbench.ops.core.backward import NoGradient
from workbench.ops.core.broadcasting import like_first
from workbench.ops.core.call import Call, Info, Unknown
from workbench.ops.core.definition import Operator, zero_gradient
from workbench.ops.sequences import SEQUENCE_GRADIENTS, kernel_on_any_value
from workbench.text import shape_text

SEED, ZERO_FILL, SUM_SEQUENCES = "Seed", "ZeroFill", "SumSequences"
_SEQUENCE_WRITERS = CONTROL_OPS | SEQUENCE_GRADIENTS.keys() - {"ConcatFromSequence", "SequenceAt"}


def may_be_a_sequence(shapes: Shapes, tensor: str) -> bool:
    """Before the run, a sequence looks like a tensor of which nothing is known."""
    node = shapes.graph.writer.get(tensor)
    return shapes.info(tensor).dtype is None and (node is None or node.op in _SEQUENCE_WRITERS or node.calls_function)


def zeros_like(value: Any) -> Any:
    if isinstance(value, SharedSequence) and (not value or isinstance(value.at(0), np.ndarray)):
        return value.zeros
    if not isinstance(value, np.ndarray):
        raise NoGradient("gradients do not pass through optionals or maps")
    return np.zeros(value.shape, value.dtype)


def added(first: Any, second: Any) -> Any:
    return first + second if isinstance(first, SharedSequence) else np.asarray(first + second)


def _seed(output: Any, value: Array | None = None) -> Any:
    if isinstance(output, SharedSequence) and all(isinstance(item, np.ndarray) for item in output):
        return [_seed(item, value) for item in output]
    if not isinstance(output, np.ndarray):
        raise NoGradient("gradients do not start from optionals or maps")
    if value is not None and value.ndim and value.shape != output.shape:
        raise ValueError(f"the seed is {shape_text(value.shape)}, but the tensor is {shape_text(output.shape)}")
    return np.full(output.shape, 1 if value is None else value, output.dtype)


def _filling(op: str, function: Callable[..., Any], usual: float) -> None:
    registry.built_in[OWN_DOMAIN, op] = Operator(
        family="gradient",
        kernels=(kernel_on_any_value(function),),
        infer=like_first,
        shape_only=(0,),
        gradient=zero_gradient,
        spelling=lambda g, like, value=usual: g.filled(like, value),
    )


_filling(SEED, _seed, 1.0)
_filling(ZERO_FILL, zeros_like, 0.0)
registry.built_in[OWN_DOMAIN, SUM_SEQUENCES] = Operator(
    family="gradient",
    kernels=(kernel_on_any_value(lambda *parts: reduce(added, parts)),),
    gradient=lambda g: [g.dy] * len(g.inputs),
    foldable=False,
)


class Deferred(NamedTuple):
    """A gradient whose rule is expanded when it fires, because only then are the shapes known.

    Its node reads (*gradients of the outputs, *inputs, *outputs) of the forward node, and writes the wanted gradients.
    """

    forward: Node
    wanted: tuple[bool, ...]
    obstacle: str | None

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        written = (len(operands) - len(self.wanted)) // 2
        return operands[:written], operands[written:-written], operands[-written:]

    def run(self, values: Sequence[Any]) -> list[Any]:
        values = [*map(as_operand, values)]
        dys, inputs, outputs = self.split(values)
        arriving = [dy is not None and _may_carry_gradient(y) for dy, y in zip(dys, outputs, strict=True)]
        wanted = [want and _may_carry_gradient(x) for want, x in zip(self.wanted, inputs, strict=True)]
        gradients = {}
        rule = None if self.forward.domain or self.obstacle else SEQUENCE_GRADIENTS.get(self.forward.op)
        if any(arriving) and any(wanted) and rule and any(isinstance(value, SharedSequence) for value in values):
            gradients = dict(enumerate(rule(dys[0], *inputs, **self.forward.attributes)))
        elif any(arriving) and any(wanted):
            call = Call(self.forward, [None if x is None else Info.of(x) for x in inputs], [*map(Info.of, outputs)])
            if self.obstacle or not all(value is None or isinstance(value, np.ndarray) for value in values):
                raise NoGradient(self.obstacle or "it has no rule for sequences or optionals")
            try:
                expansion = expand(call, arriving, wanted, Inference(built_in=True))
            except Unknown as error:
                raise NoGradient("its rule cannot work out the shape of a gradient") from error
            gradients = dict(
                zip(expansion.results, expansion.run([values[at] for at in expansion.operands]), strict=True)
            )
        return [
            gradients[index] if index in gradients else zeros_like(inputs[index])
            for index, want in enumerate(self.wanted)
            if want
        ]


def _may_carry_gradient(value: Any) -> bool:
    return not isinstance(value, np.ndarray) or is_float(value.dtype)
