"""The notebook display hook. It imports the views only when something is shown."""

import sys
from typing import Any


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def live_plot(history: Any) -> Any:
    """The plot that follows a training in a notebook."""
    from workbench.views.plots.live import LivePlot

    return LivePlot(history)


def scan_view(scan: Any) -> Any:
    """The widget that shows a scan in a notebook."""
    from workbench.views.jupyter.spread import Spread

    return Spread(scan)


def generation_plot(result: Any) -> Any:
    """The verdict on a generation with its plot, as a notebook shows them."""
    from workbench.views.plots.divergence import with_verdict

    return with_verdict(result)


class Displayable:
    """Appears as the viewer when it ends a notebook cell."""

    def _repr_mimebundle_(self, **options: Any) -> Any:
        if not in_notebook():
            return None
        from workbench.views.jupyter.widget import show

        return show(self)._repr_mimebundle_(**options)
