"""The result of `wb.compare`, and its lines: one for each tensor that was compared, and one for each that was not."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal

from workbench.compare.difference import Difference
from workbench.compare.tolerance import Match
from workbench.compare.verdict import verdict
from workbench.display import Displayable
from workbench.errors import WorkbenchError, is_whole
from workbench.graph.dtypes import Array
from workbench.graph.iterations import Address
from workbench.text import number, quoted
from workbench.trace.trace import Trace

RowKind = Literal["input", "output", "loss", "input gradient", "weight gradient", "updated weight"]
RowStatus = Literal["agrees", "inherited", "differs", "overwritten"]
Status = Literal["agrees", "differs", "inconclusive"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Place:
    """Which tensor is meant, and when."""

    node: str | None
    address: Address
    kind: RowKind = "output"
    iteration: int = 0

    @property
    def tensor(self) -> str:
        """Its name; for a gradient, the name of the forward tensor."""
        return self.address.name

    @property
    def inside(self) -> tuple[str, ...]:
        """The If, Loop, Scan and function nodes around it, from the outside in."""
        return tuple(each.name for each in self.address.trail[:-1])

    @property
    def turn(self) -> int:
        """The iteration of the innermost loop around it that is past its first, or 0."""
        return next((each.iteration for each in reversed(self.address.trail) if each.iteration), 0)

    @property
    def phase(self) -> Literal["forward", "backward", "update"]:
        """One of "forward", "backward" and "update"."""
        return "update" if self.kind == "updated weight" else "backward" if "gradient" in self.kind else "forward"

    @property
    def title(self) -> str:
        """How a sentence names it, as in: the gradient of "fc1"."""
        words = {"output": "", "input gradient": "the gradient of ", "weight gradient": "the gradient of "}
        inside = f" inside {quoted(self.inside[-1])}" if self.inside else ""
        turn = f" in iteration {self.turn} of its loop" if self.turn else ""
        return f"{words.get(self.kind, f'the {self.kind} ')}{quoted(self.tensor)}{inside}{turn}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Row(Place):
    """One tensor against its counterpart in the reference. It is plain data, and can be pickled.

    node: the node that computed it; for a gradient or an update, the forward node that answers for it.
    tensor: its name; for a gradient, the name of the forward tensor.
    address: that name, with its `.iteration` in a loop, and the run of a body that it lies in as its `.scope`.
    kind: output (of a node), loss, input gradient, weight gradient, updated weight, or input (only if it differs).
    phase: forward, backward or update. iteration: the step of training, from 0.
    status: agrees; inherited (it differs only because its operands do); differs (the node adds an error); or
        overwritten (an in-place runtime wrote a later result over it).
    accumulated: the error with each side on its own values.
    isolated: the error of this node on the reference's operands, or None if it could not run on those.
    tolerance: the relative error that is allowed.
    counterpart, matched_by: the reference's name for it, and whether name, values or structure led there.
    note: what else there is to say about the status.
    """

    status: RowStatus
    accumulated: Difference
    isolated: Difference | None
    tolerance: float
    counterpart: str
    matched_by: Match = "name"
    note: str = ""

    def __str__(self) -> str:
        isolated = "unknown" if self.isolated is None else number(self.isolated.relative)
        errors = f"isolated error {isolated}, accumulated {number(self.accumulated.relative)}"
        return f"{self.status}: {self.title}, {errors}{f' ({self.note})' if self.note else ''}"

    # A gradient and a part of it may have one place. Were they equal, the one that agrees could hide the other.
    __eq__ = object.__eq__
    __hash__ = object.__hash__


@dataclass(frozen=True, slots=True, kw_only=True)
class Skipped(Place):
    """A tensor that was not compared, and the `reason`. `node` is None for a name that only the reference has."""

    reason: str

    def __str__(self) -> str:
        return f"{self.title} was skipped: {self.reason}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Displayable):
    """Where a run and its reference part ways. Printing it gives the verdict in a few lines.

    status: "agrees", "differs", or "inconclusive" where there is too little evidence. ok: whether it agrees.
    culprit, suspects: together, the nodes that hold the fault. The culprit is the last of them, where the error shows.
        It is None if nothing narrows the fault down.
    module, source: the PyTorch module at fault, as `named_modules()` calls it, and its line of your code; or None.
    first: the first row that differs, with its iteration and phase, or None.
    rows: one for each tensor that was compared, in the order in which they were computed.
    skipped: one for each tensor that was not, with the reason.
    problems: sentences on what else keeps it from being ok. notes: sentences that help to read the result.
    trace: the subject's run. Against a golden file, it is that of the first iteration that differs, or the last.
    reference: a few words that name the reference.
    """

    trace: Trace
    reference: str
    status: Status
    rows: tuple[Row, ...]
    skipped: tuple[Skipped, ...]
    culprit: str | None = None
    suspects: tuple[str, ...] = ()
    module: str | None = None
    source: str | None = None
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()  # Those that either side came from.
    _blame: str = ""  # What the verdict's first line adds to "not ok".
    _causes: tuple[str, ...] = ()  # Sentences on the first difference.
    _outermost: tuple[str, ...] = ()  # The suspects and the culprit, or the graph's own nodes that hold them.
    _operands: Mapping[str, Any] = field(default_factory=dict)  # What those were run on.
    _arrays: Mapping[Row, Callable[[], tuple[Array, Array]]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether every output was compared from end to end, and nothing is out of tolerance."""
        return self.status == "agrees"

    @property
    def first(self) -> Row | None:
        """The first row that differs, with its `.iteration`, `.phase` and `.node`, or None."""
        return next((row for row in self.rows if row.status == "differs"), None)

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
            listed: list[Row | Skipped] = [*self.rows, *self.skipped]
            tensor = row if any(each.tensor == row for each in self.rows) else self.trace.graph.tensor(row)
            found = next((each for each in listed if each.tensor == tensor), None)
            if not isinstance(found, Row):
                raise WorkbenchError(f"{found or 'Only what nodes compute is compared'}.")
            row = found
        if row not in self._arrays:
            raise WorkbenchError("That row is not one of this comparison's. Pass the name of its tensor.")
        return self._arrays[row]()

    def to_dict(self) -> dict[str, Any]:
        """Everything but the arrays, ready for JSON. Numbers that JSON lacks are "Infinity", "-Infinity" and "NaN"."""
        keys = ("ok", "status", "culprit", "first", "suspects", "module", "source", "reference", "problems", "notes")
        return {"verdict": repr(self), **{key: _plain(getattr(self, key)) for key in (*keys, "rows", "skipped")}}

    def __repr__(self) -> str:
        return verdict(self)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        keys = [each.name for each in fields(value)]
        return {key: _plain(getattr(value, key)) for key in (*keys, "tensor", "turn", "phase") if hasattr(value, key)}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value if isinstance(value, int | float | str | None) else str(value)
