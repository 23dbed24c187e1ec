"""How far two models are apart at each step of a generation."""

import base64
import html
import io

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from workbench.errors import WorkbenchError
from workbench.generation.divergence import GenerationComparison
from workbench.views.plots import canvas

_MOST_MARKERS = 80


def generation(result: GenerationComparison, ax: Axes | None = None) -> Axes:
    """The KL divergence at each step, on a log scale, with a mark wherever the likeliest tokens differ.

    For a model that takes floats it shows the relative error.
    """
    if not isinstance(result, GenerationComparison):
        raise WorkbenchError(f"plot.generation takes the result of wb.compare_generation, not {type(result).__name__}.")
    ax, has_tokens = canvas.one_axes(ax), not np.isnan(result.agreement).all()
    values, measure = (result.divergence, "KL divergence") if has_tokens else (result.errors, "relative error")
    same = f"top-1 agrees in {(result.agreement == 1).sum()} of {len(values)}"
    canvas.title(ax, f"Generation: {same}" if has_tokens else "Generation")
    if not values.size:
        canvas.nothing(ax, "No step was completed")
        return ax
    drawable = np.ma.masked_where(~(np.isfinite(values) & (values > 0)), canvas.within_reach(values))
    canvas.log_axis(ax, *(np.log10([drawable.min(), drawable.max()]) if drawable.count() else (-12, 0)))
    ax.plot(
        drawable, color=canvas.FORWARD, marker="o" if len(values) <= _MOST_MARKERS else "", markersize=4, linewidth=2
    )
    if (other := np.flatnonzero(result.agreement < 1)).size:
        ax.plot(other, drawable[other], "D", color=canvas.BACKWARD, markersize=6, label="another top-1")
    if result.step is not None:
        ax.axvline(
            result.step, color=canvas.ERROR, linestyle="--", linewidth=1, label=f"differs from step {result.step}"
        )
    canvas.mark_low(ax, values == 0, "exactly 0")
    canvas.mark_nonfinite(ax, ~np.isfinite(values))
    ax.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    ax.set(xlabel="step", ylabel=measure)
    canvas.tidy(ax)
    return ax


def with_verdict(result: GenerationComparison) -> dict[str, str]:
    """What a notebook shows."""
    figure, png = generation(result).figure.figure, io.BytesIO()
    figure.savefig(png, format="png", dpi=200)
    plt.close(figure)
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    picture = f'<img alt="The divergence at each step" width="720" src="{source}">'
    return {"text/html": f'<pre style="white-space: pre-wrap">{html.escape(repr(result))}</pre>{picture}'}
