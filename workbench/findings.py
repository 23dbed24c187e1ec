"""A finding: one thing that is wrong with a model, said in a sentence."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["graph", "shape", "axes", "stall", "unsupported", "kernel", "nonfinite", "gradient"]
Severity = Literal["error", "warning", "info"]
Phase = Literal["dims", "forward", "backward"]

_SEVERITIES = ("error", "warning", "info")


@dataclass(frozen=True, slots=True)
class Finding:
    """Something wrong or suspicious, with where it is and what to do.

    kind: graph, shape, axes, stall, unsupported, kernel, nonfinite or gradient.
    severity: "error" (the run is not ok), "warning" or "info".
    node, tensor: where the cause is. A fault in a gradient names the forward node, with phase "backward".
    phase: "dims" if it was found before anything ran, else "forward" or "backward".
    path: the tensors that lead from the origin of the fault to where it shows.
    waiting: the nodes that could not run because of it.
    details: a traceback, or other text too long for the message.
    element, iteration: the index in `tensor` of the NaN or Inf that is blamed, and the iteration of a Builder's loop.
    inside: for a fault in a body, the way to it as (node, iteration) pairs, from `node` to the inner node.
    """

    kind: Kind
    severity: Severity
    message: str
    node: str | None = None
    tensor: str | None = None
    phase: Phase = "dims"
    path: tuple[str, ...] = ()
    waiting: tuple[str, ...] = ()
    details: str = ""
    element: tuple[int, ...] | None = None
    iteration: int = 0
    inside: tuple[tuple[str, int], ...] = ()

    def __str__(self) -> str:
        return f"{self.severity} [{self.kind}] {self.message}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def root_cause_first(findings: Iterable[Finding]) -> list[Finding]:
    """Errors before warnings; among equals, the order in which they were found."""
    return sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity))


def no_errors(findings: Iterable[Finding]) -> bool:
    return all(finding.severity != "error" for finding in findings)
