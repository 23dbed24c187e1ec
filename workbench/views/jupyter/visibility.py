"""A widget that lets go of what it shows, once nobody can see it and no variable holds it.

ipywidgets keeps every widget until it is closed, and a closed one leaves an error where it stood. So this one stays
open, but is registered only weakly while the user's code holds it: `__del__` then says when that ends.

Whether it can be seen is known in two ways.

- A page says when it draws a view, and when it removes its last one. The kernel then calls the roll, as another page
  may still have one, and a moved cell is drawn again in a moment. See the viewer's index.ts.
- A page that is closed says nothing, nor does one that has not scrolled to the output, and nbclient has no page. But
  an output is gone when its cell runs again or is deleted, which the kernel can tell from the request to run a cell.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import anywidget
from IPython import get_ipython
from ipywidgets.widgets.widget import _instances

from workbench.views.jupyter import saved
from workbench.views.numbering import Json

_MOST_CELLS_WITHOUT_ID = 8  # Such a cell cannot be told from itself after an edit, so only the latest count.
_MOST_LEFT_OPEN = 100  # Of the widgets that have let go. Undoing the deletion of a cell brings its output back.

_shown_by_cell: dict[tuple[bool, str], set[str]] = {}  # (It has an id, that or its code) → model ids. Oldest first.
_left_open: deque[str] = deque()


class WidgetThatLetsGo(anywidget.AnyWidget):
    _is_held = True  # By the user's code.
    _may_be_seen = False
    _was_drawn = False
    _missed_roll_call = False
    _has_output = False

    def __init__(self, **traits: Any) -> None:
        super().__init__(**traits)
        _instances[self.model_id] = weakref.proxy(self)
        self.comm.on_msg(self._callback("_handle_msg"))
        if hasattr(shell := get_ipython(), "kernel"):
            saved.save_boxes_too(shell, WidgetThatLetsGo)

    def _callback(self, method: str) -> Callable[..., None]:
        """Calls a method of the widget while that is open, and does not hold it."""
        model_id = self.model_id

        def call(*arguments: object) -> None:
            if (widget := _instances.get(model_id)) is not None:
                getattr(widget, method)(*arguments)

        return call

    def _saved_run(self) -> Json | None:
        """What a saved notebook plays. With None it shows the picture."""
        return None

    def _let_go(self) -> None:
        raise NotImplementedError

    def _take_back(self) -> None:
        """A page shows it, which may be after it has let go."""
        raise NotImplementedError

    def _answer(self, message: dict[str, Any]) -> None:
        raise NotImplementedError

    def __del__(self) -> None:
        if self.comm is not None and self._has_output:
            _instances[self.model_id], self._is_held = self, False
            if not self._may_be_seen:
                self._hide()
        else:
            self.close()

    def close(self) -> None:
        if self.comm is not None:
            super().close()
            self._let_go()

    def _repr_mimebundle_(self, **options: Any) -> Any:
        shell: Any = get_ipython()
        if hasattr(shell, "kernel"):
            self._may_be_seen = self._has_output = True
            if _before_a_cell not in shell.events.callbacks["pre_run_cell"]:
                shell.events.register("pre_run_cell", _before_a_cell)
            _shown_by_cell.setdefault(_cell(shell.kernel.get_parent()), set()).add(self.model_id)
            for cell in [cell for cell in list(_shown_by_cell) if not cell[0]][:-_MOST_CELLS_WITHOUT_ID]:
                _forget(cell, is_gone=False)
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        return data | saved.record([self._saved_run()]), metadata

    def _handle_custom_msg(self, content: dict[str, Any], buffers: object) -> None:
        match content["kind"]:
            case "drawn":
                self._may_be_seen = self._has_output = self._was_drawn = True
                self._missed_roll_call = False
                self._take_back()
            case "removed":
                self._call_the_roll()
            case "absent":
                if self._missed_roll_call:
                    self._hide()
            case _:
                self._answer(content)

    def _call_the_roll(self) -> None:
        self._missed_roll_call = True  # Until a page answers.
        self.send({"rollCall": True})

    def _hide(self) -> None:
        self._may_be_seen = False
        if not self._is_held:
            if self.model_id not in _left_open:
                _left_open.append(self.model_id)
            if len(_left_open) > _MOST_LEFT_OPEN:
                oldest = _instances.get(_left_open.popleft())
                if oldest is not None and not oldest._may_be_seen:
                    oldest.close()
            self._let_go()


def _cell(request: dict[str, Any]) -> tuple[bool, str]:
    """A widget's callback has neither an id nor code, and counts as a new cell each time."""
    if cell_id := request.get("metadata", {}).get("cellId"):
        return True, cell_id
    return False, request.get("content", {}).get("code") or request.get("msg_id", "")


def _before_a_cell(_: object) -> None:
    shell: Any = get_ipython()
    request = shell.kernel.get_parent()
    deleted = request.get("metadata", {}).get("deletedCells", ())
    for cell in (_cell(request), *((True, cell_id) for cell_id in deleted)):
        _forget(cell, is_gone=True)


def _forget(cell: tuple[bool, str], *, is_gone: bool) -> None:
    for model_id in _shown_by_cell.pop(cell, ()):
        widget = _instances.get(model_id)
        if widget is None or not widget._may_be_seen or any(model_id in ids for ids in list(_shown_by_cell.values())):
            continue
        if not widget._was_drawn or (is_gone and widget._missed_roll_call):
            widget._hide()
        elif is_gone:  # A copy of the output may still show it. If no page answers, the cell's next run settles it.
            _shown_by_cell.setdefault(cell, set()).add(model_id)
            widget._call_the_roll()
