"""The result of `wb.compare`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from workbench.arguments import is_whole
from workbench.compare.rows import Row, Skipped
from workbench.compare.verdict import verdict
from workbench.display import Displayable
from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array
from workbench.trace.trace import Trace


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Displayable):
    """Where a run and its reference part ways. Printing it gives the verdict in a few lines.

    ok: whether something was compared, both sides ran to the end, and no error is out of tolerance.
    culprit: the name of the first node that introduces an error, or None.
    first: the first row that differs, with its iteration and phase, or None.
    suspects: the nodes just before the culprit that could not be checked, so that the error may be theirs.
    rows: one for each tensor that was compared, in the order in which they were computed.
    skipped: one for each tensor that was not, with the reason.
    problems: sentences on what else keeps it from being ok. notes: sentences that help to read the result.
    trace: the subject's run. Against a golden file, it is that of the first iteration that differs, or the last.
    reference: a few words that name the reference.
    """

    trace: Trace
    reference: str
    rows: tuple[Row, ...]
    skipped: tuple[Skipped, ...]
    suspects: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    _caveat: str = ""  # What the verdict adds to a bare "ok".
    _operands: Mapping[str, Any] = field(default_factory=dict)  # What the culprit and the suspects were run on.

    @property
    def ok(self) -> bool:
        """Whether something was compared, both sides ran to the end, and no error is out of tolerance."""
        return self.first is None and not self.problems

    @property
    def first(self) -> Row | None:
        """The first row that differs, with its `.iteration`, `.phase` and `.node`, or None."""
        return next((row for row in self.rows if row.status == "differs"), None)

    @property
    def culprit(self) -> str | None:
        """The name of the first node that introduces an error, or else of the one at which the subject stopped."""
        if first := self.first:
            return first.node
        errors = (finding for finding in self.trace.findings if finding.severity == "error")
        return next((finding.node for finding in errors if finding.kind != "nonfinite"), None)

    def worst(self, count: int = 10) -> list[Row]:
        """The rows whose nodes lose the most by themselves: the lowest isolated SQNR first."""
        if not is_whole(count) or count < 0:
            raise WorkbenchError(f"worst takes how many rows to give, not {count!r}.")
        counted = (row for row in self.rows if row.status == "differs" or not row.note)  # A note excuses the error.
        lossy = [row for row in counted if row.isolated and row.isolated.relative]
        return sorted(lossy, key=lambda row: row.isolated.sqnr if row.isolated else math.inf)[:count]

    def arrays(self, row: Row | str) -> tuple[Array, Array]:
        """The subject's array and the reference's, for a row, or for the first row of the tensor of that name."""
        if not isinstance(row, Row):
            tensor = self.trace.graph.tensor(row)
            listed: list[Row | Skipped] = [*self.rows, *self.skipped]
            found = next((each for each in listed if each.tensor == tensor), None)
            if not isinstance(found, Row):
                raise WorkbenchError(f"{found or 'Only what nodes compute is compared'}.")
            row = found
        arrays: tuple[Array, Array] = row._arrays()
        return arrays

    def to_dict(self) -> dict[str, Any]:
        """Everything but the arrays, ready for JSON. Numbers that JSON lacks are "Infinity", "-Infinity" and "NaN"."""
        keys = ("ok", "culprit", "first", "suspects", "reference", "problems", "notes", "rows", "skipped")
        return {"verdict": repr(self), **{key: _plain(getattr(self, key)) for key in keys}}

    def __repr__(self) -> str:
        return verdict(self)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        keys = [each.name for each in fields(value) if not each.name.startswith("_")]
        return {key: _plain(getattr(value, key)) for key in (*keys, "phase") if hasattr(value, key)}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value if isinstance(value, int | float | str | None) else str(value)
