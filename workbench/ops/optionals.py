"""Optionals. One that holds something is that thing, and an empty one is None.

The reference evaluator wraps them in lists when it makes them and not when it is fed them, so it cannot serve here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.ops.core.definition import Kernel, Operator, zero_gradient
from workbench.ops.core.registry import built_in


def _element(optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional is empty")
    return optional


def _define(op: str, function: Callable[[Any], Any], **parts: Any) -> None:
    kernel = Kernel(
        "numpy", lambda call, values: [function(values[0] if values else None)], lambda call: None, "it takes any value"
    )
    built_in["", op] = Operator(family="data", kernels=(kernel,), foldable=False, **parts)


_define("Optional", lambda value: value, gradient=lambda g: g.dy)
_define("OptionalGetElement", _element, gradient=lambda g: g.dy)
_define("OptionalHasElement", lambda optional: np.asarray(optional is not None), gradient=zero_gradient)
