"""From the rows of one or more runs to a Comparison."""

from collections.abc import Sequence
from typing import Any

from workbench.compare.comparison import Comparison
from workbench.compare.judging import Judge
from workbench.compare.other_runs import what_changed
from workbench.compare.reference import unfinished
from workbench.compare.rows import Row, Skipped
from workbench.graph.node import GRADIENT_DOMAIN
from workbench.text import count, names, quoted, shape_text


def conclude(judge: Judge, rows: Sequence[Row], skipped: Sequence[Skipped], problems: Sequence[str]) -> Comparison:
    """`judge` is that of the run with the first difference, or of the last run."""
    trace, reference = judge.trace, judge.reference
    first = next((row for row in rows if row.status == "differs"), None)
    problems = [*unfinished(trace, "subject"), *reference.problems, *problems]
    if not problems and not any(row.kind != "input" and row.status != "overwritten" for row in rows):
        problems.append("Nothing was compared, so nothing is known.")
    region = judge.region(first) if first else []
    # Sums and seeds are ours. A fault in a gradient is that of the forward node whose rule made it.
    answering = [each.node.origin if each.node.domain == GRADIENT_DOMAIN else each.node.name for each in region]
    suspects = tuple(
        name
        for name in dict.fromkeys(answering)
        if name and first and name != first.node and name in trace.graph.by_name
    )
    operands: dict[str, Any] = {
        read[0]: value
        for firing in region
        for read in firing.reads
        if read and (value := judge.isolation.value(read)) is not None
    }
    coverage = _coverage(judge, rows)
    return Comparison(
        trace=trace,
        reference=reference.title,
        rows=tuple(rows),
        skipped=tuple(skipped),
        suspects=suspects,
        problems=tuple(problems),
        notes=(
            *(_hints(judge, first, rows) if first else ()),
            *reference.notes,
            *([f"In the subject, {names(trace.edited)} was set by hand."] if trace.edited else ()),
            *_reshaping(judge),
            *coverage,
        ),
        _caveat=_caveat(judge, coverage),
        _operands=operands,
    )


def _hints(judge: Judge, first: Row, rows: Sequence[Row]) -> list[str]:
    trace, other, hints = judge.trace, judge.reference.trace, list[str]()
    if other and first.node and first.phase == "forward":
        hints += what_changed(trace, other, first.node, first.counterpart, {row.counterpart for row in rows})
    output_tensors = set(trace.graph.output_tensors)
    outputs = [row for row in rows if row.kind == "output" and row.tensor in output_tensors]
    if first.kind == "output" and outputs and all(row.status == "agrees" for row in outputs):
        hints.append("The outputs agree all the same: the error is absorbed, or the two sides mean different tensors.")
    if first.phase == "update" and first.tensor in trace.graph.parameters:
        hints.append("Nothing before the update differs, so check the optimiser and its settings.")
    return hints


def _reshaping(judge: Judge) -> list[str]:
    reference = judge.reference
    if not reference.reshaped:
        return []
    value, array = next(iter(reference.reshaped.items()))
    counterpart = reference.counterparts[value]
    example = f"{quoted(counterpart.name)} from {shape_text(array.shape)} to {shape_text(counterpart.load().shape)}"
    return [f"Reshaped {count(len(reference.reshaped), 'tensor')} of the reference to fit, such as {example}."]


def _coverage(judge: Judge, rows: Sequence[Row]) -> list[str]:
    graph, compared = judge.trace.graph, {row.tensor for row in rows if row.phase == "forward"}
    missed = [label for label, name in zip(graph.outputs, graph.output_tensors, strict=True) if name not in compared]
    notes = [f"Of the outputs, {names(missed)} could not be compared."] if missed and rows else []
    if more := judge.reference.more_outputs:
        notes.append(f"The reference also gives {names(more)}, which the subject does not compute.")
    return notes


def _caveat(judge: Judge, coverage: Sequence[str]) -> str:
    if judge.drew:
        return " node by node, but the two sides drew different random numbers"
    return " in the part that was compared" if coverage else ""
