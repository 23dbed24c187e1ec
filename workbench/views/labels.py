"""Short texts for the drawing, and how wide they will be."""

import math
import re
import unicodedata
from functools import lru_cache

from workbench.dims.waves import without_stand_ins
from workbench.graph.graph import Shape
from workbench.text import printable

_LONGEST_NAME = 26
_LONGEST_AXIS = 8
_MOST_ELEMENTS_WRITTEN_OUT = 6


def is_tiny(shape: Shape | None) -> bool:
    """Whether a tensor's elements are written out, on its edges and in the arithmetic of a step."""
    sizes = [size for size in shape or () if isinstance(size, int)]
    return shape is not None and len(sizes) == len(shape) and 0 < math.prod(sizes) <= _MOST_ELEMENTS_WRITTEN_OUT


def short_name(name: str, longest: int = _LONGEST_NAME) -> str:
    """Exporters put the scope first, so the end of a name says the most."""
    name = printable(name)
    return name if len(name) <= longest else "…" + name[1 - longest :]


@lru_cache(maxsize=1024)
def _short_axis(name: str) -> str:
    def shortened(part: str) -> str:
        word = re.split(r"[_\s]", part)[0] or part
        return part if len(part) <= _LONGEST_AXIS else word if len(word) <= _LONGEST_AXIS else word[:5] + "…"

    return "·".join(map(shortened, printable(name).split("·")))


@lru_cache(maxsize=1024)
def shape_label(shape: Shape | None, axes: tuple[str | None, ...] | None) -> str:
    """N=2 × C=1 × 5 × 5. Long axis names are shortened, where they stay distinct."""
    shape = without_stand_ins(shape)
    if shape is None:
        return "?"
    names = list(axes) if axes and len(axes) == len(shape) else [None] * len(shape)
    short = [name and _short_axis(name) for name in names]
    shown = short if len(set(short)) == len(set(names)) else [name and printable(name) for name in names]
    parts = []
    for size, name in zip(shape, shown, strict=True):
        text = "?" if size is None else printable(str(size))
        parts.append(f"{name}={text}" if name and not isinstance(size, str) else text)
    return (" × " if any(shown) else "×").join(parts) or "scalar"


def text_width(text: str, font_size: float) -> float:
    """An estimate, since the layout is made where the browser's fonts are not."""
    wide = 0 if text.isascii() else sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return (len(text) * 0.58 + wide * 0.5) * font_size
