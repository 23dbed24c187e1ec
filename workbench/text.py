"""How messages write names, shapes and numbers."""

import difflib
import re
from collections.abc import Iterable, Sequence

UNNAMED = "?"
"""Starts the stand-in name of a dynamic size that has none."""

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot break a line or drive a terminal.

    The bytes of a file's name that are not UTF-8 are spelled out too, since they cannot be printed or saved.
    """
    if text.isprintable():
        return text
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode().replace(r"\udc", r"\x"), text)


def quoted(name: str) -> str:
    return f'"{printable(name)}"'


def listing(items: Iterable[str], most: int = 6) -> str:
    """a, b and c; past `most` items, the rest are counted."""
    words = list(items)
    if len(words) == 1:
        return words[0]
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def names(items: Iterable[str], most: int = 6) -> str:
    return listing(map(quoted, items), most)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def times(amount: int) -> str:
    return {1: "once", 2: "twice"}.get(amount, f"{amount:,} times")


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "?"
    sizes = ("?" if size is None or str(size).startswith(UNNAMED) else printable(str(size)) for size in shape)
    return "×".join(sizes) or "scalar"


def axes_text(axes: Sequence[str | None]) -> str:
    return "(" + ", ".join(printable(name or "_") for name in axes) + ")"


def number(value: float) -> str:
    return f"{value:.4g}".replace("nan", "NaN").replace("inf", "Inf")


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{number(seconds * scale)} {unit}"


def byte_size(amount: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if amount < 1024:
            return f"{amount:.4g} {unit}"
        amount /= 1024
    return f"{amount:.4g} TiB"


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, with a leading space, or nothing."""
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), spellings, n=1)
    return f" Did you mean {quoted(spellings[close[0]])}?" if close else ""
