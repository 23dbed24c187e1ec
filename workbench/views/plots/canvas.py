"""What all plots share: where they draw, their colours, and how they write a user's names."""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.errors import WorkbenchError
from workbench.views.labels import short_name

FORWARD, BACKWARD, ERROR, MUTED, LIT = "#2f7df6", "#e8710a", "#e0202b", "#6b7280", "#22c55e"
"""The first four are the viewer's. LIT marks NaN and Inf in a heat map, whose own colours have no green."""

WIDE = (8.0, 4.2)
_PANELS_IN_A_ROW = 4
_OTHER_SCRIPTS = ("Noto Sans CJK SC", "PingFang SC", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS")


def as_text(**style: Any) -> dict[str, Any]:
    """Text properties for anything that holds a user's name: no $…$ formulas, and fonts for other scripts."""
    return {"parse_math": False, "usetex": False, "fontfamily": [*mpl.rcParams["font.family"], *_fonts()], **style}


@cache
def _fonts() -> list[str]:
    """Matplotlib complains about a font that it does not have. Of a collection it knows only the first."""
    installed = sorted(font_manager.get_font_names())
    return [name for name in installed if name in _OTHER_SCRIPTS or name.startswith("Noto Sans CJK")]


def one_axes(ax: Axes | None, size: tuple[float, float] = WIDE) -> Axes:
    if not isinstance(ax, Axes | None):
        raise WorkbenchError(f"ax takes one Matplotlib Axes, not {type(ax).__name__}.")
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def panels(ax: Axes | None, amount: int, size: tuple[float, float], in_a_row: int = _PANELS_IN_A_ROW) -> list[Axes]:
    """Several panels take the place of `ax`. `size` is that of one."""
    if amount == 1:
        return [one_axes(ax, (max(size[0], 5.5), max(size[1], WIDE[1])))]
    rows = math.ceil(amount / in_a_row)
    columns = math.ceil(amount / rows)
    ax = one_axes(ax, (size[0] * columns + 1, size[1] * rows + 0.5))
    place, figure = ax.get_subplotspec(), ax.figure
    if place is None:
        raise WorkbenchError("This plot has a panel for each step, so its ax must be a subplot.")
    ax.remove()
    grid = place.subgridspec(rows, columns)
    return [figure.add_subplot(grid[index]) for index in range(amount)]


def drawn(axes: Sequence[Axes]) -> Axes | Figure:
    figure = axes[0].figure.figure
    return axes[0] if len(axes) == 1 else figure


def title(ax: Axes, text: str) -> None:
    ax.set_title(text, **as_text(fontsize="medium", loc="left"))


def head(axes: Sequence[Axes], text: str) -> None:
    """A heading for all panels. It goes over the first, because the figure may hold the user's other plots."""
    title(axes[0], "\n".join(filter(None, [text, axes[0].get_title("left")])))


def nothing(ax: Axes, why: str) -> None:
    ax.text(0.5, 0.5, why, transform=ax.transAxes, **as_text(ha="center", va="center", color=MUTED))
    ax.set(xticks=[], yticks=[])


def mark_zeros(ax: Axes, where: Any, label: str) -> None:
    _mark(ax, where, 0.03, marker="v", color=MUTED, label=label)


def mark_nonfinite(ax: Axes, where: Any, label: str = "NaN or Inf") -> None:
    _mark(ax, where, 0.97, marker="X", color=ERROR, label=label)


def _mark(ax: Axes, where: Any, height: float, **style: Any) -> None:
    """On an edge of the plot, since no scale has a place for these."""
    if (places := np.flatnonzero(where)).size:
        ax.plot(places, [height] * places.size, linestyle="", transform=ax.get_xaxis_transform(), **style)


def tidy(ax: Axes) -> None:
    if ax.get_legend_handles_labels()[1]:
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False, fontsize="small", borderaxespad=0)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", alpha=0.25)
    ax.set_axisbelow(True)


def name_the_columns(ax: Axes, names: Sequence[str]) -> None:
    """Labels as many as there is room for, always with the first and the last."""
    inches = ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi
    shown = np.unique(np.linspace(0, len(names) - 1, min(len(names), max(2, int(inches * 4.5)))).round().astype(int))
    labels = [short_name(name, 28) for name in _distinct_parts(names)]
    crowded = sum(len(labels[at]) + 2 for at in shown) > inches * 12
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    ax.set_xticks(shown, [labels[at] for at in shown], **as_text(fontsize="small", **slant))
    ax.set_xlim(-0.6, len(names) - 0.4)


def _distinct_parts(names: Sequence[str]) -> list[str]:
    """An exporter's long names differ in the middle, so those are cut there and not at the front."""
    trimmed = [re.sub(r"(/[A-Z]\w*?(_output_\d+)?|\.weight)$", "", name).lstrip("/") or name for name in names]
    trimmed = trimmed if len(set(trimmed)) == len(set(names)) else list(names)
    return [name if len(name) <= 28 else _around_its_number(name) for name in trimmed]


def _around_its_number(name: str) -> str:
    numbered = re.search(r"[^\W\d_]*[._]?\d+", name)
    start = numbered.start() if numbered else 0
    rest = name[start:]
    return rest if len(rest) <= 28 else f"{rest[:12]}…{rest[-15:]}"
