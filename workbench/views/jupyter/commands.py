"""What the viewer can ask a Debugger to do."""

from collections.abc import Callable
from typing import Any

from workbench.runtime.debugger import Debugger


def _advance(debugger: Debugger, steps: int | None) -> object:
    with debugger._command():
        return debugger._run(debugger.breakpoints, steps)


def _toggle_breakpoint(debugger: Debugger, **where: Any) -> None:
    before = debugger.breakpoints
    if (point := debugger.break_at(**where)) in before:
        debugger.clear_breakpoints(point)


def _remove_breakpoint(debugger: Debugger, index: int) -> None:
    for point in debugger.breakpoints[index : index + 1]:
        debugger.clear_breakpoints(point)


COMMANDS: dict[str, Callable[..., object]] = {
    "advance": _advance,
    "seek": Debugger.seek,
    "step": Debugger.step,
    "run_to": Debugger.run_to,
    "toggle_breakpoint": _toggle_breakpoint,
    "remove_breakpoint": _remove_breakpoint,
}


def status(debugger: Debugger) -> dict[str, Any]:
    """Its breakpoints, and the one that it stands at."""
    points = [
        {"text": repr(point).removeprefix("breakpoint "), "node": point.node, "phase": point.phase}
        for point in debugger.breakpoints
    ]
    stopped = debugger._stopped_at
    return {
        "breakpoints": points,
        "stopped": stopped and f"Stopped at the {stopped!r}.",
        "at": _stopped_node(debugger),
    }


def _stopped_node(debugger: Debugger) -> str | None:
    if debugger._stopped_at is None:
        return None
    place = debugger._place.trail[0]
    firing = place.recording.firings[place.step]
    if debugger.stack:
        return debugger.stack[0].node
    return firing.node.name if debugger._stopped_at.when and firing else debugger.next_node
