"""What a rule that writes nodes works with: a gradient rule, or the spelling of a helper in ONNX's operators."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from workbench.graph.dtypes import DType
from workbench.graph.emitter import Emitter, Tensor
from workbench.graph.node import OWN_DOMAIN
from workbench.graph.rewriting import Rewriter
from workbench.ops.core.call import Call


class NoGradient(Exception):
    """A rule cannot differentiate this use of its operator. The text says why."""


class Backward(Emitter):
    """A gradient rule writes nodes here, and returns one tensor per input of the forward node (None for no gradient).

    It sees `x` and `inputs`, `y` and `outputs`, `dy` and `dys` (None where no gradient arrives), and `call`, whose
    shapes are all concrete. It need not ask which gradients are wanted, undo a broadcast, or cast: the driver drops
    what is unused and fits the rest to each input.
    """

    def __init__(self, call: Call, arriving: Sequence[bool]) -> None:
        super().__init__()
        self.call = call
        given = call.given
        letters = {index: "x" if len(given) == 1 else _letter(index) for index in given}
        self.inputs: list[Any] = [
            self._placeholder(letters[index], info.dtype) if info else None for index, info in enumerate(call.inputs)
        ]
        marks = [str(index) if index or sum(arriving[1:]) else "" for index in range(len(call.outputs))]
        self.outputs = [
            self._placeholder(f"y{mark}", info.dtype) for mark, info in zip(marks, call.outputs, strict=True)
        ]
        self.dys: list[Any] = [
            self._placeholder(f"d{output.name}", output.dtype) if arrives else None
            for output, arrives in zip(self.outputs, arriving, strict=True)
        ]
        self.x: Tensor = self.inputs[0]
        self.y: Tensor = self.outputs[0]
        self.dy: Tensor = self.dys[0]

    def own(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        """Add one of the helper operators that ONNX lacks."""
        return self.op(op, *inputs, domain=OWN_DOMAIN, **attributes)

    def attributes_except(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.call.attributes.items() if name not in names}

    def reshape(self, tensor: Tensor, shape: Sequence[Any]) -> Any:
        return self.Reshape(tensor, _shape_constant(shape), allowzero=1)

    def expand(self, tensor: Tensor, shape: Sequence[Any]) -> Any:
        return self.Expand(tensor, _shape_constant(shape))

    def zeros(self, shape: Sequence[Any], dtype: DType) -> Any:
        return self.ConstantOfShape(_shape_constant(shape), value=np.zeros(1, dtype))

    def sum(self, tensor: Tensor, axes: Sequence[int], keepdims: int = 1) -> Any:
        return self.ReduceSum(tensor, axes=list(axes), keepdims=keepdims) if axes else tensor

    def total(self, *terms: Tensor | None) -> Any:
        """The sum of the terms that are there, or None."""
        given = [term for term in terms if term is not None]
        return self.Sum(*given) if len(given) > 1 else next(iter(given), None)

    def transposed(self, tensor: Tensor, rank: int) -> Any:
        """With its last two axes swapped."""
        return self.Transpose(tensor, perm=[*range(rank - 2), rank - 1, rank - 2])

    def _placeholder(self, name: str, dtype: DType | None) -> Tensor:
        return Tensor(self, self._names.fresh(name), dtype)


class Spelling(Rewriter):
    """A spelling takes this, the inputs and the attributes, and returns the output."""

    def sizes(self, tensor: Tensor) -> Any:
        """`wb.differentiate` has declared them for the operands of its helpers."""
        return self._old.declared[tensor.name].shape

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Any:
        return self.Reshape(tensor, np.array(shape, np.int64), **({"allowzero": 1} if 0 in shape else {}))

    def filled(self, like: Tensor, value: Any) -> Any:
        return self.Expand(self.CastLike(self.constant(value), like), self.Shape(like))

    def positions(self, shape: Sequence[int]) -> Any:
        return self.reshape(self.Range(0, math.prod(shape), 1), shape)

    def scattered(self, shape: Sequence[int], parts: Iterable[tuple[Tensor, Tensor]], **options: str) -> Any:
        """Zeros, with each part put at its positions."""
        whole: Any = None
        for part, positions in parts:
            values = self.reshape(self.Expand(part, self.Shape(positions)), [-1])
            if whole is None:  # Padding nothing gives zeros of a dtype that is not known here.
                whole = self.Pad(self.Slice(values, starts=[0], ends=[0]), pads=[0, math.prod(shape)])
            whole = self.ScatterElements(whole, self.reshape(positions, [-1]), values, **options)
        return self.reshape(whole, shape)


def _letter(index: int) -> str:
    return "abcefgh"[index] if index < 7 else f"x{index}"


def _shape_constant(shape: Sequence[Any]) -> Any:
    return np.array(shape, np.int64)
