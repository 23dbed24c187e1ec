"""The steps of a run as the browser plays them: a sentence, the log lines, and what to assign."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from workbench import events
from workbench.autodiff.operators import added
from workbench.scheduler.state import Firing
from workbench.text import printable
from workbench.trace.changes import Change, ChangeTable, change_table
from workbench.trace.recording import Recording
from workbench.trace.trace import Trace
from workbench.views.labels import shape_label
from workbench.views.narration import narrate, now_ready
from workbench.views.numbering import Json, Numbering
from workbench.views.statistics import is_numeric, norm, portable

_STEP = attrgetter("step")


def run_steps(recording: Recording, numbers: Numbering, start: int, last: int, *, worded: bool) -> list[Json]:
    if start > last:
        return []
    table, logs = change_table(recording), _logs(recording, start, last)
    changes: list[list[Any]] = [[] for _ in logs]
    for change in table.rows[bisect_left(table.rows, start, key=_STEP) : bisect_right(table.rows, last, key=_STEP)]:
        changes[change.step - start].append(_change(table, numbers, change))
    steps = [_step(recording, numbers, log, rows) for log, rows in zip(logs, changes, strict=True)]
    for number, facts in chain(_runs_inside(recording), _turns(recording, numbers, start, last)):
        if start <= number <= last:
            steps[number - start] |= facts
    if worded:
        for step, log in zip(steps, logs, strict=True):
            step["words"] = _words(recording, log)
    return steps


def branch_taken(recording: Recording, firing: Firing) -> int:
    """1 if this is an If, or the gradient of one, whose else branch ran. Otherwise 0."""
    node = recording.plan.graph.by_name[firing.node.origin or firing.node.name]
    if "else_branch" not in node.attributes:
        return 0
    forward = firing if firing.node is node else recording.firings[recording.step_differentiated_by(firing) or 0]
    return int(not recording.load((forward and forward.reads[0]) or (node.reads[0], 0)).item())


def _runs_inside(recording: Recording) -> Iterator[tuple[int, Json]]:
    """Which iterations of its body each firing ran. The runs themselves may be in a file, and are not touched."""
    counts, firsts = Counter[str](), dict[int | None, int]()
    for step, runs in list(recording.inside.items()):
        if firing := recording.firings[step]:
            if firing.node.name in recording.plan.graph.by_name:
                first = firsts[step] = counts[firing.node.name]
                counts[firing.node.name] += len(runs)
            else:
                first = firsts.get(recording.step_differentiated_by(firing), 0)
            branch = branch_taken(recording, firing)
            yield step, {"inside": {"step": step, "first": first, "count": len(runs), "branch": branch}}


def _turns(recording: Recording, numbers: Numbering, start: int, last: int) -> Iterator[tuple[int, Json]]:
    """Unless the order is the file's: the rank of each node that joins the queue, and where each firing ran."""
    order, plan, table = recording.order, recording.plan, change_table(recording)
    if order.is_plain or last < 0:
        return
    places: dict[str, list[int]] = {}
    for place, name in enumerate(order.listed):
        places.setdefault(name, []).append(place)

    def rank(name: str, step: int) -> int:
        due = places.get(name, ())[table.at(name, "fired", step) :]
        return due[0] if due else len(order.listed) or order.rank(name, step)

    for step in range(max(start, 0), last + 1):
        joined = (event.node for event in recording.events(step) if isinstance(event, events.Ready))
        yield step, {"ranks": [[numbers.nodes[name], rank(name, step)] for name in joined]}
        if step in recording.choices:
            yield step, {"choice": numbers.nodes[recording.choices[step]]}
    for phase in plan.passes if order.workers > 1 or order.measured else ():
        yield from ((s.step, {"span": [s.worker, s.start, s.finish]}) for s in Trace(recording, last).schedule(phase))


def wordings(recording: Recording, start: int, last: int) -> list[Json]:
    return [_words(recording, log) for log in _logs(recording, start, last)]


def _words(recording: Recording, log: Sequence[events.Event]) -> Json:
    text = narrate(recording.plan, log, is_body=recording.scope is not None, is_given=bool(recording.order.listed))
    return {"text": text, "ready": now_ready(log), "log": [printable(event.describe()) for event in log]}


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
                changes += _norms(recording, numbers, event)
    for event in log:
        if isinstance(event, events.Edited):  # One inside a body counts for the node around it.
            tensor = numbers.tensors.get(event.tensor)
            step.setdefault("edited", []).append(-1 if tensor is None else tensor)
    return step


def _norms(recording: Recording, numbers: Numbering, event: events.Fired) -> Iterator[list[Any]]:
    """Of each gradient that is a tensor, and with the last of the parts on one edge, of their sum."""
    edges = {}
    for name in (output.tensor for output in event.outputs):
        if not is_numeric(value := recording.load((name, 0))):
            continue
        yield ["norm", numbers.tensors[name], None, portable(norm(value))]
        parts = numbers.parts_on_edge.get(name)
        if parts and all(steps and steps[0] <= event.step for steps in map(recording.written_at, reversed(parts))):
            edges[parts[0]] = parts
    for parts in edges.values():
        with np.errstate(all="ignore"):
            total = portable(norm(reduce(added, (recording.load((part, 0)) for part in parts))))
        yield from (["normOfSum", numbers.tensors[part], None, total] for part in parts)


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
