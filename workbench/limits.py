"""The sizes past which a run refuses to go on, or moves its tensors to disk."""

from dataclasses import dataclass, fields
from numbers import Real

from workbench.errors import WorkbenchError

MOST_NODES = 1_000_000
"""In one model. The nodes of branches and loop bodies count, and those of a local function count once per call."""

MOST_NESTING = 24
"""How deep branches, loop bodies and local functions may lie in each other."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Limits:
    """Pass as `limits=` to `run`, or to another function that takes them, to move a limit.

    tensor_bytes: the largest tensor that may be allocated. A larger one is a finding.
    firings: how often one node of a loop may fire. A longer loop is a finding.
    memory_bytes: how much memory the tensors of all traces in the process may take together, while this run goes on.
        Past it the oldest go to temporary files, whichever trace they belong to.
    disk_bytes: how large those files may be together, and they never take over half of the free space. One run may
        take three quarters of that. More is a finding.
    """

    tensor_bytes: int = 4 * 2**30
    firings: int = 100_000
    memory_bytes: int = 4 * 2**30
    disk_bytes: int = 32 * 2**30

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not (isinstance(value, Real) and float(value) >= 0):
                raise WorkbenchError(f"The limit {field.name} must be a number, 0 or more, not {value!r}.")

    def __repr__(self) -> str:
        """Only what was moved, since it stands in many signatures."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return f"Limits({', '.join(f'{field.name}={value}' for field, value in values if value != field.default)})"


DEFAULT_LIMITS = Limits()
