"""ONNX sequences as a run records them."""

from typing import Any

import numpy as np

from workbench.graph.dtypes import is_float


class FiniteSequence(list[Any]):
    """A sequence that is known to hold no NaN or Inf, so that a loop that appends to it checks only what is new."""


def in_a_row(value: Any) -> Any:
    """The floats of a sequence as one flat array. Anything else is given back as it is."""
    if not isinstance(value, list):
        return value
    floats = [item for item in value if isinstance(item, np.ndarray) and is_float(item.dtype)]
    return np.concatenate(floats, axis=None) if floats else np.zeros(0, np.float32)
