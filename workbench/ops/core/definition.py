"""What defines an operator: its kernels, and optionally its checks, shapes, axis rule and gradient rule."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from workbench.graph.dtypes import HALF_PRECISION, DType, is_ordinary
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
    family: Family = "other"
    kernels: tuple[Kernel, ...] = ()
    check: Callable[[Call], None] | None = None  # Raises Mismatch. ONNX's shape inference does not validate.
    infer: Callable[[Call], Sequence[Info]] | None = None  # Only where ONNX's inference is absent or falls short.
    axes: Callable[[Call], Iterable[Link]] | None = None
    gradient: GradientRule | None = None
    moves: Literal["first", "all"] | None = None  # The kernel only rearranges these inputs, whatever their dtype.
    channels_first: bool = False  # The first input and output are laid out as N, C and then the spatial axes.
    foldable: bool = True  # May run during dims propagation: it is ours, and has no randomness.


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
            values = [v.astype(np.float32) if v is not None and v.dtype in HALF_PRECISION else v for v in values]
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
        array.astype(dtype or half) if array.dtype == np.float32 else array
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
