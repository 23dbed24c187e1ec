"""What the scene of a large run leaves out, a piece at a time."""

from collections.abc import Sequence

from workbench.tuning import few_collections
from workbench.views.drawing.describing import described
from workbench.views.drawing.draw import Variant
from workbench.views.numbering import Json
from workbench.views.scene import as_text, packed
from workbench.views.subjects.subject import Subject

_STEPS_PER_PAGE = 5000


def page(subject: Subject, start: int) -> Json:
    """The steps from `start` on, without their sentences. `last` is the last step that there is to ask for."""
    with few_collections():
        steps = subject.up_to(start + _STEPS_PER_PAGE - 1).steps(start, worded=False)
        return {"steps": as_text(packed(steps)), "last": subject.last}


def inside(subject: Subject, variant: Variant, path: Sequence[int]) -> Json:
    """The layout of a group. `path` counts the groups of each level, from the outside in."""
    level = subject.levels[variant]
    for index in path:
        level = level.inner[index]
    level.drawing()
    return described(level, subject.numbers, whole=False)
