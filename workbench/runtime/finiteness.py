"""The one check that runs on every tensor."""

import math
from typing import Any

import numpy as np

from workbench.graph.dtypes import is_float


def count_nonfinite(value: Any) -> tuple[int, int] | None:
    """How many NaN and Inf a value holds, or None if it holds neither."""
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
