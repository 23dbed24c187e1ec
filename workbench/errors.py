"""What Workbench raises and warns with, and two kinds of argument that several public functions check."""

import operator
from collections.abc import Iterable
from typing import Any, TypeGuard


class WorkbenchError(Exception):
    """A wrong call, an unreadable file, or a request for a value that was never computed.

    A fault in the model is never raised: it becomes a finding on the trace.
    """


class WorkbenchWarning(UserWarning):
    """Issued outside a notebook when a run is not ok, so that a script cannot miss it."""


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
