"""Matplotlib plots of a trace, or of a training over its steps.

    wb.plot.gradient_flow(trace)
    wb.plot.heatmap(trace, "conv1", axes=("C", "W"), gradient=True)

Each takes `ax=None`, and returns the Axes that it drew on, or the Figure if it drew a panel for each kept step.
"""

from workbench.views.plots.curves import gradient_flow, loss
from workbench.views.plots.distributions import histograms
from workbench.views.plots.divergence import generation
from workbench.views.plots.importance import saliency
from workbench.views.plots.maps import heatmap

__all__ = ["generation", "gradient_flow", "heatmap", "histograms", "loss", "saliency"]
