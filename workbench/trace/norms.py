"""Reading the gradients of a trace in bulk."""

import math

import numpy as np

from workbench.graph.dtypes import Array
from workbench.trace.trace import Trace


def computed_gradient(trace: Trace, tensor: str, iteration: int = 0) -> Array | None:
    """None where `trace.grad` would raise."""
    backward = trace.plan.backward
    name = backward.gradients.get((tensor, iteration)) if backward else None
    gradient = trace.value(name) if name and trace.iterations(name) else None
    return gradient if isinstance(gradient, np.ndarray) else None


def norm(array: Array) -> float:
    """The L2 norm, also of values whose squares would overflow or underflow. NaN or Inf if one of the values is."""
    flat = np.ravel(array, "K")
    with np.errstate(all="ignore"):
        if flat.dtype.char in "fd" and 1e-24 < (squares := float(np.vdot(flat, flat))) < math.inf:
            return math.sqrt(squares)
        largest = float(np.abs(flat).max(initial=0))
        return largest * float(np.linalg.norm(flat.astype(np.float64) / largest)) if 0 < largest < math.inf else largest
