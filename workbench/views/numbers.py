"""The numbers of a small run, for a student to follow: the values of tiny tensors, and the arithmetic of each step.

They are asked for, and are no part of the scene, since a saved notebook holds the scene and must hold no tensor.
"""

from collections.abc import Iterator
from typing import Any

from workbench.graph.dtypes import is_float
from workbench.graph.iterations import Value
from workbench.graph.values import loaded
from workbench.trace.recording import Recording
from workbench.views.labels import is_tiny
from workbench.views.numbering import Json
from workbench.views.statistics import is_numeric, portable
from workbench.views.subjects.placement import PlacementSubject
from workbench.views.subjects.subject import Subject
from workbench.views.workings import Workings

MOST_STEPS_WITH_NUMBERS = 2000


def numbers(subject: Subject, start: int) -> Json:
    """Up to "last". "values" has [tensor, step, shape, elements, kind], and "workings" lines for some steps."""
    recording, last = subject.recording, min(subject.last, MOST_STEPS_WITH_NUMBERS)
    if isinstance(subject, PlacementSubject):  # Its steps are decisions, and compute nothing.
        return {"last": last, "values": [], "workings": {}}
    values = [
        [subject.numbers.tensors[name], step, array.shape, [portable(float(item)) for item in array.flat], _kind(array)]
        for step in range(start, last + 1)
        for name, array in _tiny_values(recording, step)
        if name in subject.numbers.tensors
    ]
    workings = Workings(recording)
    lines = {step: workings.lines(step) for step in range(max(start, 1), last + 1)}
    return {"last": last, "values": values, "workings": {step: each for step, each in lines.items() if each}}


def _kind(array: Any) -> str:
    return "bool" if array.dtype == bool else "float" if is_float(array.dtype) else "integer"


def _tiny_values(recording: Recording, step: int) -> Iterator[tuple[str, Any]]:
    firing = recording.firings[step]
    written: list[Value] = list(filter(None, firing.writes)) if firing else [(name, 0) for name in recording.sources]
    for value in written:
        kept = recording.values.get(value)
        if is_tiny(getattr(kept, "shape", None)) and is_numeric(array := loaded(kept)):
            yield value[0], array
