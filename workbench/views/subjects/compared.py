"""A comparison: the run of its subject, with a row of errors per tensor."""

import math
from collections.abc import Sequence

import numpy as np

from workbench.compare.comparison import Comparison, Place, Row
from workbench.compare.difference import Difference
from workbench.compare.verdict import explanation, headline, tolerance_text
from workbench.findings import Finding, Severity
from workbench.text import count, number, shape_text
from workbench.views import looks, statistics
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
        self._first_shown = comparison.first or min(
            (row for row in comparison.rows if (error := _added(row)) and error.sqnr < math.inf),
            key=lambda row: (_added(row) or row.accumulated).sqnr,
            default=None,
        )

    def opening(self) -> tuple[int, str | None]:
        return self.last, self._culprit or (_drawn_node(self._first_shown) if self._first_shown else None)

    def findings(self) -> list[tuple[int, Finding]]:
        comparison = self.comparison
        head, first = headline(comparison), comparison.first
        skipped = f", and skipped {len(comparison.skipped):,}" if comparison.skipped else ""
        compared = f"Compared {count(len(comparison.rows), 'tensor')} with {comparison.reference}{skipped}."
        lines = [f"{head[0].upper()}{head[1:]}.", compared]
        if first is None and not comparison.ok:
            lines += explanation(comparison)[:1]
        elif (row := self._first_shown) and (error := _added(row)):
            size = (
                f"{_share(error):.3g} of its norm ({error.sqnr:.1f} dB)" if math.isfinite(error.sqnr) else "unbounded"
            )
            which = "The first to differ is" if first else "The furthest off is"
            lines.append(f"{which} {row.title}: its isolated error is {size}.")
        details = "\n".join(line.strip() for line in self.summary.splitlines()[1:])
        verdict = Finding("kernel", _SEVERITIES[comparison.status], " ".join(lines), self._culprit, details=details)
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
            (left, index), (right, _) = (looks.plane(array, wanted) for array in (ours, theirs))
            with np.errstate(all="ignore"):
                apart = np.where(left == right, 0, left.astype(np.float64) - right.astype(np.float64))
            answer |= {"index": index, "heats": list(map(looks.heat_map, (left, right, apart)))}
        return answer

    def _row(self, row: Row) -> Json:
        added = _added(row)
        return {
            "label": _label(row),
            "node": self.numbers.nodes.get(_drawn_node(row) or "", -1),
            "tensor": None if row.inside else [row.tensor, row.turn, row.phase == "backward"],
            "status": row.status,
            "note": row.note,
            "accumulated": statistics.portable(_share(row.accumulated)) if _counts(row) else None,
            "isolated": statistics.portable(_share(added)) if added else None,
            "sqnr": statistics.portable(round(added.sqnr, 1)) if added else None,
        }


def _counts(row: Row) -> bool:
    """A note excuses an error, such as that of an epsilon which float16 cannot hold."""
    return row.status == "differs" or not (row.note or row.status == "overwritten")


def _added(row: Row) -> Difference | None:
    """The one measure of the banner, the colours, the chart and the table: the error that the node itself adds.

    A node that is blamed without one, as it could not run alone, answers for all that its tensor has.
    """
    if row.status == "differs" and (row.isolated is None or row.isolated.sqnr == math.inf):
        return row.accumulated
    return row.isolated if _counts(row) else None


def _share(error: Difference) -> float:
    """The norm of the error over that of the tensor."""
    return float(f"{np.power(10.0, -error.sqnr / 20):.4g}")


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
