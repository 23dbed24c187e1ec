"""What the viewer can ask a Debugger to do, and what it is told about one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array, converted, is_float
from workbench.graph.iterations import Address
from workbench.runtime.debugger import Debugger
from workbench.runtime.places import Place
from workbench.scheduler.foresight import spans
from workbench.text import quoted
from workbench.trace.trace import Trace
from workbench.views.numbering import Json
from workbench.views.playback import branch_taken
from workbench.views.subjects.inner import Link, subject_inside
from workbench.views.subjects.subject import Subject


def _advance(debugger: Debugger, steps: int | None) -> object:
    """Workers take their nodes together, so it goes on to the end of their tick."""
    with debugger._command():
        stopped = debugger._run(debugger.breakpoints, steps)
        while steps and not stopped and _joins_the_tick(debugger):
            stopped = debugger._run(debugger.breakpoints, 1)
        return stopped


def _joins_the_tick(debugger: Debugger) -> bool:
    recording, step, *_ = debugger._place
    if recording.order.workers == 1 or (due := debugger._walker.firing(debugger._place)) is None:
        return False
    phase_of = recording.plan.phase_of
    fired = [each for each in recording.firings[: step + 1] if each and phase_of(each.node) == phase_of(due.node)]
    return spans([*fired, due], recording.order)[-1][0] > 0


def _go(debugger: Debugger, scope: Sequence[Sequence[Any]], step: int) -> None:
    with debugger._command():
        debugger._go_to([(link.step, link.run) for link in map(Link._make, scope)], step)


def _toggle_breakpoint(debugger: Debugger, **where: Any) -> None:
    before = debugger.breakpoints
    if (point := debugger.break_at(**where)) in before:
        debugger.clear_breakpoints(point)


def _remove_breakpoint(debugger: Debugger, index: int) -> None:
    for point in debugger.breakpoints[index : index + 1]:
        debugger.clear_breakpoints(point)


def _remove_edit(debugger: Debugger, index: int) -> None:
    for edit in debugger.edits[index : index + 1]:
        debugger.clear_edits(edit)


def _edit(
    debugger: Debugger,
    scope: Sequence[Sequence[Any]],
    name: str,
    gradient: bool,
    iteration: int,
    element: Sequence[int] | None,
    text: str,
) -> None:
    """Sets one element, or all if that is None. A run of a body that the debugger is not in, it first goes into."""
    with debugger._command():
        recording = subject_inside(Subject(debugger.trace.recording, 0, ""), scope, debugger).recording
        place = next((level for level in debugger._place.trail if level.recording is recording), None)
        trace = Trace(recording, place.step if place else recording.head)
        array = np.array((trace.grad if gradient else trace.value)(name, iteration))
        array[... if element is None else tuple(element)] = _typed(text, array)
        if gradient and recording.plan.backward:
            name, iteration = recording.plan.backward.gradients[name, iteration], 0
        if place is None:
            debugger._go_to([(link.step, link.run) for link in map(Link._make, scope)], recording.head)
        debugger._set_value(place or debugger._place, name, array, iteration)


def _typed(text: str, array: Array) -> Any:
    word = text.strip().replace("−", "-").lower()
    if array.dtype.kind in "OUS":
        return text
    try:
        number = float(word) if is_float(array.dtype) else int({"true": "1", "false": "0"}.get(word, word))
    except ValueError:
        kind = "a number" if is_float(array.dtype) else "True or False" if array.dtype == bool else "a whole number"
        raise WorkbenchError(f"{quoted(text)} is not {kind}, so nothing was changed.") from None
    return converted(number, array.dtype, "The element")


COMMANDS: dict[str, Callable[..., object]] = {
    "advance": _advance,
    "go": _go,
    "over": Debugger.step,
    "into": Debugger.step_into,
    "out": Debugger.step_out,
    "back": Debugger.step_back,
    "run_to": Debugger.run_to,
    "toggle_breakpoint": _toggle_breakpoint,
    "remove_breakpoint": _remove_breakpoint,
    "edit": _edit,
    "remove_edit": _remove_edit,
    "undo": Debugger.undo,
    "redo": Debugger.redo,
}


def status(debugger: Debugger) -> Json:
    """Where it stands and why, its breakpoints and its edits."""
    stopped, place = debugger._stopped_at, debugger._place
    latest = place.recording.firings[place.step]
    return {
        "stack": [_frame(debugger, level) for level in place.trail[1:]],
        "stopped": stopped and f"Stopped at the {stopped!r}.",
        "at": stopped and (latest.node.name if stopped.when and latest else debugger.next_node),
        "breakpoints": [
            {"text": repr(point).removeprefix("breakpoint "), "node": point.node, "phase": point.phase}
            | {"inside": point.inside, "iteration": point.iteration}
            for point in debugger.breakpoints
        ],
        "edits": list(map(links_of, debugger.edits)),
        "canUndo": len(debugger._history) > 1,
        "canRedo": bool(debugger._undone),
    }


def links_of(address: Address) -> list[list[Any]]:
    return [[link.name, link.iteration] for link in address.trail]


def _frame(debugger: Debugger, place: Place) -> Json:
    outer, scope = place.outer, place.recording.scope
    assert outer is not None and scope is not None
    holder = debugger._walker.firing(outer)
    assert holder is not None
    return {
        "firing": {
            "step": outer.step + 1,
            "first": scope.iteration - place.run,
            "count": len(debugger._walker._runs(outer)),
            "branch": branch_taken(outer.recording, holder),
        },
        "node": holder.node.name,
        "run": place.run,
        "cursor": place.step,
        "last": place.recording.head,
    }
