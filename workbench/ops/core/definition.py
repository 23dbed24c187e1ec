"""What defines an operator: its kernels, its rules for shapes, axes and gradients, and facts about it."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from workbench.graph.dtypes import HALF_PRECISION, DType, is_ordinary
from workbench.graph.graph import Dim
from workbench.graph.halves import cast
from workbench.graph.node import Node
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info
from workbench.ops.core.links import Link
from workbench.text import quoted

Family: TypeAlias = Literal[
    "layer", "activation", "arithmetic", "normalisation", "reduction", "shape", "data", "loop", "gradient", "other"
]
Supports: TypeAlias = Callable[[Call], str | None]
"""Gives the reason why a kernel cannot run a call, or None if it can."""
GradientRule: TypeAlias = Callable[[Backward], Any]


def zero_gradient(_: Backward) -> None:
    """The rule of an operator whose output does not move when its input moves a little."""


@dataclass(frozen=True, slots=True, eq=False)
class Kernel:
    """One way to run an operator. `run` takes the call and the input values, and gives one value per output."""

    name: str
    run: Callable[[Call, Sequence[Any]], Sequence[Any]]
    refusal: Supports
    merit: str  # Why it matches, when it does not refuse.


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Operator:
    """How to run an operator, and the facts that the rest of the package asks about it. Every default is safe."""

    family: Family = "other"
    kernels: tuple[Kernel, ...] = ()
    check: Callable[[Call], None] | None = None  # Raises Mismatch. ONNX's shape inference does not validate.
    infer: Callable[[Call], Sequence[Info]] | None = None  # Only where ONNX's inference is absent or falls short.
    axes: Callable[[Call], Iterable[Link]] | None = None
    gradient: GradientRule | None = None
    spelling: Callable[..., Any] | None = None  # For one that ONNX lacks: writes it in ONNX's operators, for saving.
    symbol: str | None = None  # What stands between its operands in a formula.

    # Where the elements of its result come from.
    elementwise: bool = False  # Each from the same place in the operands.
    broadcasts: bool = False  # Its operands may differ in shape, and are stretched to fit each other.
    chooses: bool = False  # Each from the second input where the first is true, and else from the third.
    moves: Literal["first", "all"] | None = None  # It only rearranges these inputs, whatever their dtype.
    mixes: Callable[[Call], Iterable[int]] | None = None  # Along these axes of the first input, from other places too.
    shape_only: tuple[int, ...] = ()  # Of these inputs it reads the shape or dtype, and no element.
    indices: Callable[[Call], tuple[int, Sequence[Dim]]] | None = None  # The input that indexes, and the sizes indexed.
    channels_first: bool = False  # The first input and output are laid out as N, C and then the spatial axes.
    weighted: bool = False  # A matrix product or a convolution: it makes a layer when an operand is a weight.
    random: bool = False
    switch: int | None = None  # It is random only if this input is given, and true.

    # How its values behave.
    stepwise: bool = False  # A rounding error in an operand can move the result by a whole step.
    saturating: bool = False  # It is flat at both ends, so large operands get no gradient.
    rectifies: bool = False  # It is 0, with no slope, wherever its operand is not above 0.
    sums_to_one: bool = False  # Its results along an axis always add up to 1.
    rounds_against_one: bool = False  # Runtimes compute it to within a rounding error of 1, however small the result.
    guard: bool = False  # Models use it to drop, or to test for, a NaN or an infinity on purpose.
    domain_error: Callable[..., str | None] | None = None  # One number per operand → "the logarithm of zero", or None.
    nonfinite_cause: Callable[..., str | None] | None = None  # Likewise from whole operands, if it is not elementwise.

    # What may be assumed of its kernel.
    foldable: bool = True  # It may run during dims propagation: it is ours, and has no randomness.
    in_place: bool = False  # It would work as well if its result were written over an operand.
    hands_on: bool = False  # It may return its first operand itself, as a Cast to the same dtype does.

    @property
    def may_give_view(self) -> bool:
        """Whether a result can share the memory of the first operand. Only a trial tells whether it does."""
        return self.hands_on or self.moves == "first"

    def may_draw(self, node: Node) -> bool:
        return self.random and (self.switch is None or any(node.inputs[self.switch :]))


def numpy_kernel(
    function: Callable[..., Any],
    *,
    name: str = "numpy",
    supports: Supports | None = None,
    any_dtype: bool = False,
    widen: bool = False,
) -> Kernel:
    """A kernel from `function(*inputs, **attributes)`. A keyword-only parameter `call` receives the Call.

    With `widen`, half-precision inputs are computed in float32 and the results rounded back.
    """
    keywords, open_ended, takes_call = _keywords(function)

    def refusal(call: Call) -> str | None:
        if not open_ended and (unknown := [key for key in call.attributes if key not in keywords]):
            return f"it does not take the attribute {quoted(unknown[0])}"
        for info in call.inputs:
            if info is not None and (info.dtype is None or not (any_dtype or is_ordinary(info.dtype))):
                return f"it does not take {info.dtype or 'sequences or optionals'}"
        return supports(call) if supports else None

    def run(call: Call, values: Sequence[Any]) -> Sequence[Any]:
        half = None
        if widen:
            for value in values:
                if value is not None and value.itemsize == 2 and value.dtype in HALF_PRECISION:
                    half = value.dtype
        if half is not None:
            values = [cast(v, np.float32) if v is not None and v.dtype in HALF_PRECISION else v for v in values]
        if takes_call:
            result = function(*values, **{**call.attributes, "call": call})
        else:  # Unpacking even an empty mapping takes as long as a small kernel.
            result = function(*values, **call.attributes) if call.attributes else function(*values)
        arrays = [*map(np.asarray, result)] if isinstance(result, (tuple, list)) else [np.asarray(result)]
        return arrays if half is None else _rounded(arrays, call, half)

    return Kernel(name, run, refusal, "it takes these dtypes and attributes")


def _rounded(arrays: Sequence[Any], call: Call, half: DType) -> list[Any]:
    dtypes = [info.dtype for info in call.outputs] or [None] * len(arrays)
    return [
        cast(array, dtype or half) if array.dtype == np.float32 else array
        for array, dtype in zip(arrays, dtypes, strict=False)
    ]


def _keywords(function: Callable[..., Any]) -> tuple[frozenset[str], bool, bool]:
    """The attributes that a function takes, whether it takes any others, and whether it wants the Call."""
    if isinstance(function, np.ufunc):
        return frozenset(), False, False
    parameters = inspect.signature(function).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    takes_call = "call" in parameters and parameters["call"].kind is inspect.Parameter.KEYWORD_ONLY
    return frozenset(parameters), open_ended, takes_call
