"""Handing out names that are not in use."""

from collections.abc import Iterable


class Namespace:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._last_suffix: dict[str, int] = {}

    def numbered(self, stem: str) -> str:
        """stem_1, stem_2 and so on."""
        while True:
            suffix = self._last_suffix[stem] = self._last_suffix.get(stem, 0) + 1
            if (name := f"{stem}_{suffix}") not in self.taken:
                self.taken.add(name)
                return name

    def fresh(self, wanted: str) -> str:
        """The wanted name if it is free, else a numbered one."""
        if wanted in self.taken:
            return self.numbered(wanted)
        self.taken.add(wanted)
        return wanted
