"""The lines of a comparison: one for each tensor that was compared, and one for each that was not."""

from dataclasses import dataclass, field
from typing import Any, Literal

from workbench.compare.difference import Difference
from workbench.text import number, quoted

RowKind = Literal["input", "output", "loss", "input gradient", "weight gradient", "updated weight"]
RowPhase = Literal["forward", "backward", "update"]
Status = Literal["agrees", "inherited", "differs", "overwritten"]
Match = Literal["name", "conversion", "structure"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Place:
    """Which tensor is meant, and when."""

    node: str | None
    tensor: str
    kind: RowKind = "output"
    iteration: int = 0
    turn: int = 0

    @property
    def phase(self) -> RowPhase:
        """One of "forward", "backward" and "update"."""
        return "update" if self.kind == "updated weight" else "backward" if "gradient" in self.kind else "forward"

    @property
    def title(self) -> str:
        """How a sentence names it, as in: the gradient of "fc1"."""
        words = {"output": "", "input gradient": "the gradient of ", "weight gradient": "the gradient of "}
        turn = f" in turn {self.turn} of its loop" if self.turn else ""
        return f"{words.get(self.kind, f'the {self.kind} ')}{quoted(self.tensor)}{turn}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Row(Place):
    """One tensor against its counterpart in the reference.

    node: the node that computed it; for a gradient or an update, the forward node that answers for it.
    tensor: its name; for a gradient, the name of the forward tensor.
    kind: output (of a node), loss, input gradient, weight gradient, updated weight, or input (only if it differs).
    phase: forward, backward or update. iteration: of training, from 0. turn: of a loop in the graph, from 0.
    status: agrees; inherited (it differs only because its operands do); differs (the node adds an error); or
        overwritten (an in-place runtime wrote a later result over it).
    accumulated: the error with each side on its own values.
    isolated: the error of this node on the reference's operands, or None if it could not run on those.
    tolerance: the relative error that is allowed.
    counterpart, matched_by: the reference's name for it, and whether name, conversion or structure led there.
    note: what else there is to say about the status.
    """

    status: Status
    accumulated: Difference
    isolated: Difference | None
    tolerance: float
    counterpart: str
    matched_by: Match = "name"
    note: str = ""
    _arrays: Any = field(default=None, repr=False)  # A function that gives both.

    def __str__(self) -> str:
        isolated = "unknown" if self.isolated is None else number(self.isolated.relative)
        errors = f"isolated error {isolated}, accumulated {number(self.accumulated.relative)}"
        return f"{self.status}: {self.title}, {errors}{f' ({self.note})' if self.note else ''}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Skipped(Place):
    """A tensor that was not compared, and the `reason`. `node` is None for a name that only the reference has."""

    reason: str

    def __str__(self) -> str:
        return f"{self.title} was skipped: {self.reason}"
