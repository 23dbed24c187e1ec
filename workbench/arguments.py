"""Two kinds of argument that several public functions take."""

import operator
from collections.abc import Iterable
from typing import Any, TypeGuard


def is_whole(value: Any) -> TypeGuard[int]:
    """Having `__index__` is not enough: every NumPy array has it, and NumPy takes a True for a mask."""
    try:
        operator.index(value)
    except TypeError:
        return False
    return not isinstance(value, bool)


def one_or_several(given: Any) -> Iterable[Any]:
    """A name or a number stands for a list of one."""
    is_one = isinstance(given, str) or getattr(given, "ndim", None) == 0
    return given if isinstance(given, Iterable) and not is_one else [given]
