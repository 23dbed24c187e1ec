"""What all plots share: where they draw, their colours, headings and marks."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from workbench.errors import WorkbenchError
from workbench.views.plots.lettering import as_text, column_labels, legible

FORWARD, BACKWARD, ERROR, MUTED, NONFINITE = "#2f7df6", "#e8710a", "#e0202b", "#6b7280", "#e600c8"
"""The viewer's."""

WIDE = (7.2, 4.0)
ACROSS_THE_LAYERS = "layer, from the input to the output"
MASKED = 1e30
"""Beyond it lie masks. On a scale that reached them, all else would look like 0."""

FARTHEST = 1e150
"""Anything larger is drawn there. Matplotlib overflows near the ends of float64."""


class _OwnFigure(Figure):
    def _repr_mimebundle_(self, **_: Any) -> None:
        """A notebook shows the figure that ends a cell, and then every open one. Closing it prevents the second."""
        if "inline" in plt.get_backend():
            plt.close(self)


def one_axes(ax: Axes | None, size: tuple[float, float] = WIDE) -> Axes:
    if not isinstance(ax, Axes | None):
        raise WorkbenchError(f"ax takes one Matplotlib Axes, not {type(ax).__name__}.")
    return plt.figure(figsize=size, layout="compressed", FigureClass=_OwnFigure).add_subplot() if ax is None else ax


def panels(ax: Axes | None, amount: int, alone: tuple[float, float], each: tuple[float, float]) -> list[Axes]:
    """Several panels take the place of `ax`, in rows that are about as wide as a notebook."""
    if amount == 1:
        return [one_axes(ax, alone)]
    rows = math.ceil(amount / (10 // each[0]))
    columns = math.ceil(amount / rows)
    ax = one_axes(ax, (each[0] * columns + 0.8, each[1] * rows + 0.6))
    place, figure = ax.get_subplotspec(), ax.figure
    if place is None:
        raise WorkbenchError("This plot has a panel for each step, so its ax must be a subplot.")
    ax.remove()
    grid = place.subgridspec(rows, columns)
    return [figure.add_subplot(grid[index]) for index in range(amount)]


def finish(axes: Sequence[Axes], heading: str, subtitles: Iterable[str]) -> Axes | Figure:
    """Writes the titles, and leaves the axis labels only on the outer panels."""
    figure, texts = axes[0].figure.figure, list(subtitles)
    if len(axes) > 1 and isinstance(figure, _OwnFigure):
        figure.suptitle(legible(heading), x=0.01, **as_text(ha="left"))
    else:  # The user's figure may hold other plots.
        texts[0] = "\n".join(filter(None, [heading, texts[0]]))
    for ax, text in zip(axes, texts, strict=True):
        title(ax, text, "large" if len(axes) == 1 else "medium")
        if len(axes) > 1 and (place := ax.get_subplotspec()):
            ax.yaxis.label.set_visible(place.is_first_col())
            ax.xaxis.label.set_visible(place.num1 + place.get_geometry()[1] >= len(axes))
    return axes[0] if len(axes) == 1 else figure


def title(ax: Axes, text: str, size: str = "large") -> None:
    ax.set_title(legible(text), **as_text(fontsize=size, loc="left"))


def nothing(ax: Axes, why: str) -> None:
    ax.text(0.5, 0.5, why, transform=ax.transAxes, ha="center", va="center", color=MUTED)
    ax.set(xticks=[], yticks=[])


def are_comparable(peaks: Iterable[float]) -> bool:
    """Whether panels with these largest values can share a scale, and none would look blank."""
    positive = [peak for peak in peaks if peak > 0]
    return not positive or max(positive) / 10 <= min(positive)


def log_axis(ax: Axes, low: float, high: float) -> None:
    """From 10^low to 10^high, with room for the marks, and wide enough for two powers of ten to label."""
    low, high = np.clip([low, high], -math.log10(FARTHEST), math.log10(FARTHEST))
    margin = max(0.09 * (high - low), (2.1 - (high - low)) / 2)
    ax.set_ylim(10 ** (low - margin), 10 ** (high + margin))
    ax.set_yscale("log")
    ax.yaxis.set_major_locator(LogLocator(numticks=8))
    ax.yaxis.set_minor_formatter(NullFormatter())


def within_reach(values: Any) -> Any:
    """For positive values."""
    return np.clip(values, 1 / FARTHEST, FARTHEST)


def mark_low(ax: Axes, where: Any, label: str, marker: str = "v") -> None:
    _mark(ax, where, 0.03, marker=marker, color=MUTED, label=label)


def mark_nonfinite(ax: Axes, where: Any) -> None:
    _mark(ax, where, 0.97, marker="X", color=NONFINITE, label="NaN or Inf")


def _mark(ax: Axes, where: Any, height: float, **style: Any) -> None:
    """On an edge of the plot, since the scale has no place for these."""
    if (places := np.flatnonzero(where)).size:
        on_the_edge = ax.get_xaxis_transform()
        ax.plot(places, [height] * places.size, linestyle="", markersize=7, transform=on_the_edge, **style)


def tidy(ax: Axes) -> None:
    if ax.get_legend_handles_labels()[1]:
        compact = {"handlelength": 1.3, "handletextpad": 0.4, "columnspacing": 1, "borderaxespad": 0}
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, **compact)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", alpha=0.25)
    ax.set_axisbelow(True)


def name_the_columns(ax: Axes, names: Sequence[str]) -> None:
    """Labels every nth, as there is room, and always the first and the last."""
    inches, last = ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi, len(names) - 1
    every = math.ceil(len(names) / max(2, inches * 3.6))
    shown = sorted({0, *range(0, last - every + 1, every), last})
    every_label = column_labels(names)
    labels = [every_label[at] for at in shown]
    crowded = any((len(left) + len(right)) / 2 * len(labels) > inches * 12 for left, right in pairwise(labels))
    size = "small" if max(map(len, labels)) > 12 else "medium"
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor", "fontsize": size} if crowded else {}
    ax.set_xticks(shown, labels, **as_text(**slant))
    room = max(0.6, last / 80)
    ax.set_xlim(-room, last + room)
