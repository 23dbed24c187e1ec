"""Marks as pixels or as a PDF, by Matplotlib, and how wide their text is."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cache
from typing import BinaryIO

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Affine2D
from PIL import Image

from workbench.views.plots.lettering import as_text, legible
from workbench.views.stills.looks import PAPER
from workbench.views.stills.marks import MAKER, Arrowhead, Curve, Mark, Rectangle, Text

FONT = "DejaVu Sans"  # It comes with Matplotlib.
_POINTS_PER_INCH = 72  # So that a point is a pixel.
_SLACK = 1.03  # Hinting moves letters to whole pixels.


def text_width(text: str, size: float, *, is_bold: bool = False) -> float:
    return size * _SLACK * sum(_letter_width(letter, is_bold) for letter in text)


@cache
def _letter_width(letter: str, is_bold: bool) -> float:
    font = font_manager.FontProperties(family=[FONT], weight="bold" if is_bold else "normal", size=100)
    if not font_manager.get_font(font_manager.findfont(font)).get_char_index(ord(letter)):
        with _own_style():
            escape = legible(letter)
        return 1.1 if escape == letter else sum(_letter_width(each, is_bold) for each in escape)
    between, bars = (text_to_path.get_text_width_height_descent(t, font, False)[0] for t in (f"|{letter}|", "||"))
    return float(between - bars) / 100


def as_image(marks: Iterable[Mark], width: int, height: int) -> Image.Image:
    with _own_style():
        canvas = FigureCanvasAgg(figure_of(marks, width, height))
        canvas.draw()  # type: ignore[no-untyped-call]
    return Image.frombytes("RGBA", (width, height), bytes(canvas.buffer_rgba())).convert("RGB")  # type: ignore[no-untyped-call]


def write_pdf(marks: Iterable[Mark], width: int, height: int, file: BinaryIO) -> None:
    with _own_style():
        figure_of(marks, width, height).savefig(file, format="pdf", metadata={"Creator": MAKER, "CreationDate": None})


def _own_style() -> AbstractContextManager[None]:
    """Whatever style the user's plots have."""
    usual = {key: value for key, value in mpl.rcParamsDefault.items() if not key.startswith(("backend", "interactive"))}
    return mpl.rc_context({**usual, "font.family": [FONT], "pdf.fonttype": 42})


def figure_of(marks: Iterable[Mark], width: int, height: int) -> Figure:
    figure = Figure((width / _POINTS_PER_INCH, height / _POINTS_PER_INCH), _POINTS_PER_INCH, facecolor=PAPER)
    downwards = Affine2D().scale(1 / width, -1 / height).translate(0, 1) + figure.transFigure
    for mark in marks:
        match mark:
            case Rectangle(x, y, wide, high, fill, colour, thickness, radius):
                corners = f"round,pad=0,rounding_size={radius}"
                patch = FancyBboxPatch((x, y), wide, high, corners, fc=fill, ec=colour, lw=thickness)
                figure.add_artist(patch).set_transform(downwards)
            case Curve(points, colour, thickness):
                path = Path(points, [Path.MOVETO, *[Path.CURVE4] * (len(points) - 1)])
                figure.add_artist(PathPatch(path, fc="none", ec=colour, lw=thickness, transform=downwards))
            case Arrowhead(points, colour):
                figure.add_artist(Polygon(points, fc=colour, ec="none", transform=downwards))
            case Text(x, y, text, size, colour, is_bold):
                style = as_text(size=size, color=colour, weight="bold" if is_bold else "normal")
                figure.text(x, y, legible(text), transform=downwards, **style)
    return figure
