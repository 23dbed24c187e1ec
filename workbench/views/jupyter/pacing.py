"""A widget that a loop in Python can change thousands of times a second. Jupyter drops so many messages."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from workbench.views.jupyter.visibility import WidgetThatLetsGo

_SECONDS_BETWEEN_UPDATES = 0.05


class PacedWidget(WidgetThatLetsGo):
    """Changes that come too soon after others go out together, a moment later, even if the cell is still running."""

    def __init__(self, **traits: Any) -> None:
        self._changing = threading.RLock()  # So that the timer sends no half of a change.
        self._unsent: set[str] = set()
        self._sent_at = 0.0
        super().__init__(**traits)

    @contextmanager
    def hold_sync(self) -> Iterator[None]:
        with self._changing, super().hold_sync():
            yield

    def send_state(self, key: str | Iterable[str] | None = None) -> None:
        if key is None or self.comm is None:
            super().send_state(key)
            return
        with self._changing:
            is_waiting = bool(self._unsent)
            self._unsent.update([key] if isinstance(key, str) else key)
            wait = self._sent_at + _SECONDS_BETWEEN_UPDATES - time.monotonic()
            if wait <= 0:
                self._send_changes()
            elif self._unsent and not is_waiting:
                threading.Timer(wait, self._callback("_send_changes")).start()

    def send(self, content: Any, buffers: Any = None) -> None:
        """An answer comes after the changes that its question made."""
        self._send_changes()
        super().send(content, buffers)

    def _send_changes(self) -> None:
        with self._changing:
            if self._unsent:
                super().send_state(self._unsent)
                self._unsent, self._sent_at = set(), time.monotonic()
