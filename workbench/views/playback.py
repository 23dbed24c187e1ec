"""The steps of a run as the browser plays them: a sentence, the log lines, and what to assign."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from workbench import events
from workbench.text import printable
from workbench.trace.changes import Change, ChangeTable, change_table
from workbench.trace.recording import Recording
from workbench.views.labels import shape_label
from workbench.views.narration import narrate
from workbench.views.numbering import Json, Numbering
from workbench.views.statistics import norm, portable

_STEP = attrgetter("step")


def run_steps(recording: Recording, numbers: Numbering, start: int, last: int, *, worded: bool) -> list[Json]:
    table, logs = change_table(recording), _logs(recording, start, last)
    changes: list[list[Any]] = [[] for _ in logs]
    for change in table.rows[bisect_left(table.rows, start, key=_STEP) :]:
        if change.step <= last:
            changes[change.step - start].append(_change(table, numbers, change))
    steps = [_step(recording, numbers, log, rows) for log, rows in zip(logs, changes, strict=True)]
    if worded:
        for step, log in zip(steps, logs, strict=True):
            step["words"] = _words(recording, log)
    return steps


def wordings(recording: Recording, start: int, last: int) -> list[Json]:
    return [_words(recording, log) for log in _logs(recording, start, last)]


def _words(recording: Recording, log: Sequence[events.Event]) -> Json:
    return {"text": narrate(recording.plan, log), "log": [printable(event.describe()) for event in log]}


def _logs(recording: Recording, start: int, last: int) -> list[Sequence[events.Event]]:
    logs: list[list[events.Event]] = [[] for _ in range(start, min(last + 1, 0))]
    if logs:
        dims = recording.plan.dims.events
        for event in dims[bisect_left(dims, start, key=_STEP) : bisect_right(dims, last, key=_STEP)]:
            logs[event.step - start].append(event)
    return [*logs, *map(recording.events, range(max(start, 0), last + 1))]


def _step(recording: Recording, numbers: Numbering, log: Sequence[events.Event], changes: list[Any]) -> Json:
    step: Json = {"phase": log[0].phase if log else "dims", "lines": len(log), "changes": changes}
    for event in log:
        if isinstance(event, events.AxesNamed):
            step["up"] = event.direction == "up"
        elif isinstance(event, (events.Fired, events.Failed)):
            step["node"] = numbers.nodes[event.node]
        if isinstance(event, events.Fired):
            step["seconds"] = round(event.seconds, 7)
            if event.phase == "backward":
                values = ((output.tensor, recording.load((output.tensor, 0))) for output in event.outputs)
                changes += [["norm", numbers.tensors[name], None, portable(norm(value))] for name, value in values]
    return step


def _change(table: ChangeTable, numbers: Numbering, change: Change) -> list[Any]:
    step, entity, field, old, new = change
    if isinstance(entity, tuple):
        return [field, numbers.ports[entity], old, new]
    if field in ("state", "fired"):
        return [field, numbers.nodes[entity], old, new]
    if field == "progress":
        return [field, int(entity == "backward"), old, new]
    if field in ("shape", "axes"):
        return ["label", numbers.tensors[entity], _label(table, entity, step - 1), _label(table, entity, step)]
    return [field, numbers.tensors[entity], old, new]


def _label(table: ChangeTable, tensor: str, step: int) -> str:
    shape = table.at(tensor, "shape", step)
    return "" if shape is None else shape_label(shape, table.at(tensor, "axes", step))
