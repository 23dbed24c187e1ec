"""A scan in a notebook: its causes, and the error of each sample. A click on a sample opens the viewer below."""

import weakref
from pathlib import Path
from typing import Any

import anywidget
import numpy as np
import traitlets

from workbench.errors import WorkbenchError
from workbench.scanning.tally import Scan
from workbench.views.jupyter.visibility import WidgetThatLetsGo
from workbench.views.jupyter.widget import show

_MOST_DOTS = 1500  # Of those that pass, and of the others.
_MOST_GROUPS = 8
_MOST_BUTTONS = 8
_BARS = 24


class Spread(WidgetThatLetsGo):
    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    _css = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")

    _content = traitlets.Dict().tag(sync=True)
    _viewer = anywidget.WidgetTrait().tag(sync=True)

    def __init__(self, scan: Scan) -> None:
        self._scan: Scan | None = scan
        self._shown, self._text = weakref.ref(scan), repr(scan)
        super().__init__(_content=_content(scan))

    def __repr__(self) -> str:
        return self._text

    def _let_go(self) -> None:
        self._scan = None
        self._show(None)

    def _take_back(self) -> None:
        self._scan = self._shown()

    def _show(self, viewer: Any) -> None:
        earlier, self._viewer = self._viewer, viewer
        if earlier is not None:
            earlier.close()

    def _answer(self, message: dict[str, Any]) -> None:
        position, viewer = message["position"], None
        try:
            if (scan := self._scan) is None:
                raise WorkbenchError("The kernel has let go of this scan. Run the cell again to open its samples.")
            viewer, text = show(scan.explain(position)), scan._title(position, "Sample")
        except KeyboardInterrupt:
            text = "Interrupted."
        except Exception as error:  # The page is the only place where anyone would see it.
            text = str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"
        self._show(viewer)
        self.send({"position": position, "text": text})


def _content(scan: Scan) -> dict[str, Any]:
    """A dot is [position, error, group]. Its error is a number, "Inf", or None. Group -1 passes."""
    errors, groups = scan.errors, [*scan._groups()]
    if len(groups) > _MOST_GROUPS:  # The rarest causes become one group.
        causes, room = len(scan.causes), _MOST_GROUPS - 3
        rare = sorted(position for _, positions in groups[room:causes] for position in positions)
        groups[room:causes] = [(f"at {causes - room:,} other nodes", rare)]
    group_of = np.full(errors.size, -1)
    for number, (_, positions) in enumerate(groups):
        group_of[list(positions)] = number
    shown = {*scan.worst(100), *_thinned(np.flatnonzero(group_of < 0), _MOST_DOTS)}
    shown.update(position for _, each in groups for position in _thinned(each, _MOST_DOTS // len(groups)))
    powers = np.log10(errors[np.isfinite(errors) & (errors > 0)])
    low, high = (int(np.floor(powers.min())), int(np.floor(powers.max())) + 1) if powers.size else (0, 0)

    def plain(error: float) -> Any:
        return None if np.isnan(error) else "Inf" if np.isinf(error) else float(error)

    return {
        "headline": scan._headline(),
        "status": scan.status,
        "remarks": scan._remarks(),
        "total": errors.size,
        "compared": scan.reference is not None,
        "groups": [
            {
                "words": words,
                "count": len(positions),
                "message": scan._outcomes[positions[0]].message,
                "positions": positions[:_MOST_BUTTONS],
            }
            for words, positions in groups
        ],
        "worst": scan.worst(_MOST_BUTTONS) if scan.reference else [],
        "dots": [[at, plain(errors[at]), int(group_of[at])] for at in sorted(shown, key=lambda at: group_of[at] >= 0)],
        "powers": [low, high],
        "bars": np.histogram(powers, _BARS, (low, high))[0].tolist() if powers.size else [],
        "equal": int((errors == 0).sum()),
        "unbounded": int(np.isinf(errors).sum()),
        "unknown": int(np.isnan(errors).sum()),
    }


def _thinned(positions: Any, most: int) -> list[int]:
    return [int(position) for position in positions[:: len(positions) // most + 1]]
