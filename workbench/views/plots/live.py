"""The plot that follows a training in a notebook. It is a picture, so a saved notebook keeps its last state."""

import gc
import io
import time
from typing import Any

from IPython.display import DisplayHandle
from matplotlib.figure import Figure

from workbench.training.history import History
from workbench.views.plots.curves import gradient_flow, loss

_SIZE, _DPI = (10.0, 3.4), 80
_LEAST_PAUSE_SECONDS = 0.5
_TRAINING_PER_DRAWING = 5  # In time, so that drawing takes a sixth of it at most.


class LivePlot:
    def __init__(self, history: History) -> None:
        self._history = history
        self._output: Any = None
        self._due = time.monotonic() + _LEAST_PAUSE_SECONDS

    def finish(self) -> None:
        self._due = 0.0
        self.update()
        gc.collect()  # Later, the finalisers of these figures could swallow an interrupt of other work.

    def update(self) -> None:
        started = time.monotonic()
        if started < self._due or not len(self._history.losses):
            return
        figure = Figure(_SIZE, layout="constrained")
        left, right = figure.subplots(1, 2, width_ratios=(2, 3))
        loss(self._history, left)
        gradient_flow(self._history, right)
        figure.savefig(png := io.BytesIO(), format="png", dpi=2 * _DPI)
        bundle = {"image/png": png.getvalue(), "text/plain": "The loss and the gradient flow of a training"}
        options = {"raw": True, "metadata": {"image/png": {"width": round(_SIZE[0] * _DPI)}}}
        if self._output is None:
            self._output = DisplayHandle()  # type: ignore[no-untyped-call]
            self._output.display(bundle, **options)
        else:
            self._output.update(bundle, **options)
        ended = time.monotonic()
        self._due = ended + max(_LEAST_PAUSE_SECONDS, _TRAINING_PER_DRAWING * (ended - started))
