"""A comparison: the run of its subject, with a row of errors per tensor."""

import math
from collections.abc import Sequence

import numpy as np

from workbench.compare.comparison import Comparison, Place, Row
from workbench.compare.difference import Difference
from workbench.compare.verdict import explanation, headline, tolerance_text
from workbench.findings import Finding, Severity
from workbench.text import number, shape_text
from workbench.views import statistics
from workbench.views.numbering import Json
from workbench.views.subjects.subject import Subject

_MOST_SKIPPED_LISTED = 2000
_SEVERITIES: dict[str, Severity] = {"agrees": "info", "inconclusive": "warning", "differs": "error"}


class ComparisonSubject(Subject):
    height = 700

    def __init__(self, comparison: Comparison) -> None:
        super().__init__(comparison.trace.recording, comparison.trace.step, comparison)
        self.comparison = comparison
        self._culprit = comparison.culprit and _drawn_culprit(comparison)
        self._first_shown = comparison.first or next(iter(comparison.worst(1)), None)

    def opening(self) -> tuple[int, str | None]:
        return self.last, self._culprit or (_drawn_node(self._first_shown) if self._first_shown else None)

    def findings(self) -> list[tuple[int, Finding]]:
        comparison = self.comparison
        head, totals = headline(comparison), [line.strip() for line in self.summary.splitlines()[1:]]
        lines = totals if comparison.ok else explanation(comparison)
        text = " ".join([f"{head[0].upper()}{head[1:]}.", f"Compared with {comparison.reference}.", *lines])
        verdict = Finding("kernel", _SEVERITIES[comparison.status], text, self._culprit)
        return [(self.last, verdict), *super().findings()]

    def steps(self, start: int, *, worded: bool = True) -> Json:
        steps = super().steps(start, worded=worded)
        steps["findings"][0]["kind"] = "verdict"
        return steps

    def particulars(self) -> Json:
        comparison, opening = self.comparison, self._first_shown
        return super().particulars() | {
            "comparison": {
                "rows": list(map(self._row, comparison.rows)),
                "opening": comparison.rows.index(opening) if opening else 0,
                "skipped": [[_label(each), each.reason] for each in comparison.skipped[:_MOST_SKIPPED_LISTED]],
            }
        }

    def difference(self, row: int, at: Sequence[int] | None) -> Json:
        """One slice of both sides and of their difference. By default it is that of the worst element."""
        compared = self.comparison.rows[row]
        ours, theirs = self.comparison.arrays(compared)
        error = compared.accumulated
        answer: Json = {"shape": ours.shape, "text": _described(compared), "index": []}
        if ours.shape != theirs.shape:
            return answer | {
                "text": f"It is {shape_text(ours.shape)}, and the reference's is {shape_text(theirs.shape)}."
            }
        if ours.size and statistics.is_numeric(ours) and statistics.is_numeric(theirs):
            wanted = (error.index or ())[:-2] if at is None else at
            (left, index), (right, _) = (statistics.plane(array, wanted) for array in (ours, theirs))
            with np.errstate(all="ignore"):
                apart = np.where(left == right, 0, left.astype(np.float64) - right.astype(np.float64))
            answer |= {"index": index, "heats": list(map(statistics.heat_map, (left, right, apart)))}
        return answer

    def _row(self, row: Row) -> Json:
        """Colours, chart and table rank as the verdict does: by the norm of the error over that of the tensor."""

        def share(error: Difference | None) -> float | str | None:
            return statistics.portable(float(f"{np.power(10.0, -error.sqnr / 20):.4g}")) if error else None

        is_excused = bool(row.note) and row.status != "differs"
        return {
            "label": _label(row),
            "node": self.numbers.nodes.get(_drawn_node(row) or "", -1),
            "status": row.status,
            "accumulated": share(row.accumulated),
            "isolated": None if is_excused else share(row.isolated),
            "sqnr": statistics.portable(math.inf if is_excused else round((row.isolated or row.accumulated).sqnr, 1)),
        }


def _drawn_node(place: Place) -> str | None:
    return place.inside[0] if place.inside else place.node


def _drawn_culprit(comparison: Comparison) -> str | None:
    first = comparison.first
    return _drawn_node(first) if first and first.node == comparison.culprit else comparison.culprit


def _label(place: Place) -> str:
    name = {"forward": place.tensor, "backward": f"d({place.tensor})", "update": f"{place.tensor} updated"}[place.phase]
    name = " › ".join([*place.inside, name])
    return name + (f"[{place.turn}]" if place.turn else "") + (f" #{place.iteration}" if place.iteration else "")


def _described(row: Row) -> str:
    error = row.accumulated
    note = f" {row.note[0].upper()}{row.note[1:]}." if row.note else ""
    if error.index is None:
        return f"Both sides are equal.{note}"
    value, expected = (f"{item:.7g}" if isinstance(item, float) else item for item in (error.value, error.expected))
    return (
        f"Worst at {list(error.index)}: {value} against {expected}. Largest difference {number(error.max_absolute)}, "
        f"cosine {error.cosine:.6g}, tolerance {tolerance_text(row)}.{note}"
    )
