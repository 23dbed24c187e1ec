"""How a plot writes a user's names: as text and never as a formula, in a font that has the letters, and short."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import matplotlib as mpl
from matplotlib import font_manager

from workbench.text import printable

_LONGEST = 22
_OTHER_SCRIPTS = ("PingFang SC", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS")


def as_text(**style: Any) -> dict[str, Any]:
    """Text properties for anything that holds a user's name."""
    return {"parse_math": False, "usetex": False, "fontfamily": _families(), **style}


def legible(text: str) -> str:
    """A letter that no font has is spelled as its escape. Matplotlib would draw a box, and warn."""
    if text.isascii():
        return text
    paths = [font_manager.findfont(font_manager.FontProperties(family=[family])) for family in _families()]
    fonts = [font_manager.get_font(path) for path in paths]
    return "".join(
        letter if letter.isascii() or any(font.get_char_index(ord(letter)) for font in fonts) else ascii(letter)[1:-1]
        for letter in text
    )


def _families() -> list[str]:
    return [*mpl.rcParams["font.family"], *_for_other_scripts()]


@cache
def _for_other_scripts() -> list[str]:
    """Only those that are installed, or Matplotlib complains."""
    installed = sorted(font_manager.get_font_names())
    noto = [name for name in installed if name.startswith("Noto Sans CJK")]
    return [*noto[:1], *(name for name in installed if name in _OTHER_SCRIPTS)]


def column_labels(names: Sequence[str]) -> list[str]:
    """An exporter's long names differ in the middle, so they lose their operator first, and then their front."""
    trimmed = [re.sub(r"^node_|(/[A-Z]\w*?(_output_\d+)?|\.weight)$", "", name).lstrip("/") or name for name in names]
    distinct = trimmed if len(set(trimmed)) == len(set(names)) else names
    return [_shortened(legible(printable(name))) for name in distinct]


def _shortened(name: str) -> str:
    """The first number in a name is that of its layer, so it stays."""
    if len(name) <= _LONGEST:
        return name
    numbered = re.search(r"[^\W\d_]{0,6}[._]?\d{1,4}", name[: 1 - _LONGEST // 2])
    layer = numbered.group() if numbered else ""
    return f"{layer}…{name[len(layer) + 1 - _LONGEST :]}"
