"""The one check that runs on every tensor."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench.graph.dtypes import is_float
from workbench.trace.sequences import FiniteSequence, in_a_row


def count_nonfinite(value: Any) -> tuple[int, int] | None:
    """How many NaN and Inf a value holds, or None if it holds neither."""
    if type(value) is list:
        value = in_a_row(value)
    if not isinstance(value, np.ndarray) or not is_float(value.dtype):
        return None
    # A dot product is the fastest way to read every element. It can overflow, so only a finite one is proof.
    if value.dtype.char in "fd" and value.flags.c_contiguous and math.isfinite(np.vdot(value, value)):
        return None
    finite = int(np.count_nonzero(np.isfinite(value)))
    if finite == value.size:
        return None
    nans = int(np.count_nonzero(np.isnan(value)))
    return nans, value.size - finite - nans


def checked_sequence(result: list[Any], operands: Iterable[Any]) -> list[Any]:
    """A FiniteSequence if it is one, and else a plain list. Its tensors become read-only."""
    if type(result) is FiniteSequence:
        return result
    finite = {id(item) for operand in operands if type(operand) is FiniteSequence for item in operand}
    new = [item for item in result if id(item) not in finite and isinstance(item, np.ndarray)]
    for item in new:
        item.setflags(write=False)
    return list(result) if any(map(count_nonfinite, new)) else FiniteSequence(result)
