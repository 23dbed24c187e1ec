"""A comparison in a few lines of text."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from workbench.compare.difference import Difference
from workbench.compare.tolerance import LEAST_SQNR
from workbench.diagnosis.nonfinite.elements import index_text
from workbench.graph.nesting import all_nodes
from workbench.text import count, listing, number, printable, quoted, shape_text

if TYPE_CHECKING:
    from workbench.compare.comparison import Comparison, Row

_MOST_SHOWN = 3
_WORTH_RANKING = 80.0  # In dB. Rounding in float32 stays above it.


def headline(comparison: "Comparison") -> str:
    """The outcome in a few words, for the first line and the viewer's banner."""
    if comparison.ok:
        return "ok" if comparison.trace.ok else "they agree, but both have a fault"
    if comparison.status == "inconclusive":
        return "inconclusive"
    return ", ".join(filter(None, ["not ok", comparison._blame]))


def explanation(comparison: "Comparison") -> list[str]:
    """What differs, and what is known about why."""
    first, nodes = comparison.first, _nodes(comparison)
    lines = [*([_first(comparison, first)] if first else ()), *comparison._causes, *comparison.problems]
    if comparison.culprit is not None and comparison.suspects:
        titles = [nodes.get(name, quoted(name)) for name in (*comparison.suspects, comparison.culprit)]
        start = next(title for title in titles if not title.startswith("Constant ") or title is titles[-1])
        which = f"{len(titles)} nodes from {start} to {titles[-1]}" if len(titles) > 3 else f"nodes {listing(titles)}"
        lines.append(f"The {which} answer for it together.")
    elif comparison.culprit is not None and nodes.get(comparison.culprit, "") not in comparison._blame:
        lines.append(f"In the graph, that is at {nodes[comparison.culprit]}.")
    if comparison.source and not any(comparison.source in line for line in lines):
        return [*lines, *comparison.notes, f"Made at {printable(comparison.source)}"]
    return [*lines, *comparison.notes]


def verdict(comparison: "Comparison") -> str:
    rows, first, lines = comparison.rows, comparison.first, explanation(comparison)
    overflows = [row for row in rows if row.status == "differs" and _overflows(row)]
    if overflows and overflows != [first]:
        lines.append(f"Inf where the reference is finite: {listing(_name(row) for row in overflows)}.")
    lossy = [(row, row.isolated.sqnr) for row in comparison.worst(len(rows)) if row.isolated]
    lossy = [(row, sqnr) for row, sqnr in lossy if -math.inf < sqnr < _WORTH_RANKING]
    lowest: dict[str, float] = {}  # A tensor has a row for each iteration.
    for row, sqnr in lossy:
        lowest.setdefault(_name(row), sqnr)
    if lowest.keys() - {first and _name(first)}:
        ranked = [f"{name} ({sqnr:.1f} dB)" for name, sqnr in lowest.items()]
        lines.append(f"Losing most: {listing(ranked[:_MOST_SHOWN])}.")
    lines += _totals(comparison)
    shown = (finding for finding in comparison.trace.findings if finding.kind == "nonfinite")
    lines += [f"In the subject: {finding}" for finding in shown][:1]
    head = f"{quoted(comparison.trace.graph.name)} against {comparison.reference}: {headline(comparison)}"
    return "\n".join([head, *(f"  {line}" for line in lines)])


def _first(comparison: "Comparison", row: "Row") -> str:
    when = "" if row.phase == "forward" else f" in the {row.phase} phase"
    if any(other.iteration or other.kind in ("loss", "updated weight") for other in comparison.rows):
        when = f" in iteration {row.iteration}, {row.phase} phase"
    error = row.isolated or row.accumulated
    if error.index is None and error.relative <= row.tolerance < row.accumulated.relative:
        error = row.accumulated
    if error.index is None:
        ours, theirs = comparison.arrays(row)
        what = f"is {shape_text(ours.shape)}, and the reference's is {shape_text(theirs.shape)}"
    else:
        place = f" at {index_text(error.index)}" if error.index else ""
        what = f"is {_value(error.value)}{place}"
        if error.value != error.expected:  # Else the note says what is wrong with it.
            what += f", and the reference has {_value(error.expected)}"
            if row.tolerance and math.isfinite(error.relative):
                what += f" ({_size(error)}; the tolerance is {tolerance_text(row)})"
    note = f" {row.note[0].upper()}{row.note[1:]}." if row.note else ""
    return f"First difference{when}: {row.title} {what}.{note}"


def _totals(comparison: "Comparison") -> Iterator[str]:
    graph, rows = comparison.trace.graph, [row for row in comparison.rows if row.status != "overwritten"]
    labels = dict(zip(graph.output_tensors, graph.outputs, strict=True))
    if outputs := [row for row in rows if row.phase == "forward" and row.tensor in labels and not row.inside]:
        row = max(outputs, key=lambda row: row.accumulated.relative)
        which = f"The {'worst ' if len(labels) > 1 else ''}output {quoted(labels[row.tensor])}"
        error, excuse = row.accumulated, f", and {row.note}" if row.note and row.status != "differs" else ""
        unbounded = (
            "has another shape" if error.index is None else f"has {_value(error.value)} for {_value(error.expected)}"
        )
        size = f"has {_size(error)}" if math.isfinite(error.relative) else unbounded
        yield f"{which} {size if error.relative else 'is equal'}{excuse}."
    statuses = Counter[str](row.status for row in rows)
    words = {"agrees": "within tolerance", "differs": "adding an error", "inherited": "inheriting one"}
    if rows:
        parts = listing(f"{statuses[status]:,} {word}" for status, word in words.items() if statuses[status])
        yield f"Compared {count(len(rows), 'tensor')}: {parts}."
    if comparison.skipped:
        reasons = Counter(skipped.reason for skipped in comparison.skipped).most_common()
        parts = "; ".join(f"{amount:,} as {reason}" for reason, amount in reasons[:_MOST_SHOWN])
        yield f"Skipped {parts}{'; and more, listed in .skipped' if len(reasons) > _MOST_SHOWN else ''}."


def _overflows(row: "Row") -> bool:
    error = row.isolated
    return bool(error and error.value in (math.inf, -math.inf) and error.value != error.expected)


def _size(error: Difference) -> str:
    return f"relative error {error.relative:.2g}, SQNR {error.sqnr:.1f} dB".replace("inf", "Inf")


def tolerance_text(row: "Row") -> str:
    return f"{LEAST_SQNR:g} dB" if row.tolerance == 10 ** (-LEAST_SQNR / 20) else f"{row.tolerance:g}"


def _value(value: Any) -> str:
    if not isinstance(value, float):
        return printable(repr(value))
    return f"{value:.7g}" if math.isfinite(value) else number(value)


def _nodes(comparison: "Comparison") -> dict[str, str]:
    """Name → title. The graph's own nodes come last, so that they win over namesakes in bodies."""
    graph = comparison.trace.graph
    return {node.name: node.title for node in (*all_nodes(graph.nodes), *graph.nodes)}


def _name(row: "Row") -> str:
    """Where several nodes stand for one layer, the tensor keeps the layer's name and the last node does not."""
    return row.title if row.node is None or row.phase != "forward" else quoted(row.tensor)
