"""What an output holds so that it can be shown once its kernel is gone: scenes, which have no tensors, and no code.

The JupyterLab extension and the template in extensions/nbconvert play it with the installed viewer: see its saved.ts.
Other front ends pass over a type that they do not know.
"""

from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

import ipywidgets

from workbench.views.numbering import Json

MIME_TYPE = "application/vnd.workbench.saved+json"
MOST_BYTES = 2**20  # Of one scene, as it stands in the file.

_VERSION = 1  # Raise it, here and in saved.ts, when the viewer can no longer play older scenes. They show as pictures.
_PICTURE = "image/svg+xml"


def record(runs: Sequence[Json | None], *, is_summarised: bool = True) -> Json:
    """An output plays only if all of its viewers do. With no picture either, it shows its text, if a summary."""
    return {MIME_TYPE: {"version": _VERSION, "runs": list(runs) if all(runs) else [], "isSummarised": is_summarised}}


def save_boxes_too(shell: Any, kind: type[Any]) -> None:
    """A VBox or the like is one output, so it has to carry what its widgets of this kind would."""

    def bundle(box: ipywidgets.Box) -> Json:
        data: Json = box._repr_mimebundle_()
        inner = [each._repr_mimebundle_()[0] for each in _within(box) if isinstance(each, kind) and each.comm]
        if pictures := [each[_PICTURE] for each in inner if _PICTURE in each]:
            data[_PICTURE] = _stacked(pictures)
        if inner or isinstance(box, ipywidgets.interactive):  # What that shows comes and goes with its controls.
            data |= record([run for each in inner for run in each[MIME_TYPE]["runs"] or [None]], is_summarised=False)
        return data

    shell.display_formatter.mimebundle_formatter.for_type(ipywidgets.Box, bundle)


def _within(box: Any) -> Iterator[Any]:
    for child in box.children:
        yield from _within(child) if isinstance(child, ipywidgets.Box) else [child]


def _stacked(pictures: Sequence[str]) -> str:
    parts, width, height = [], 0.0, 0.0
    for picture in pictures:
        size = ElementTree.fromstring(picture).attrib
        parts.append(f'<g transform="translate(0 {height})">{picture}</g>')
        width, height = max(width, float(size["width"])), height + float(size["height"])
    return f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">{"".join(parts)}</svg>'
