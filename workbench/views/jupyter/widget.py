"""`wb.show`: the viewer as a widget.

The browser gets the whole run once and plays it on its own, so a busy kernel does not stop it. It asks for values only
when something is selected. A Debugger sends its new steps as they are taken.

The page moves first and reports its cursor afterwards, which may be much later if the kernel is busy. So each move
from Python is counted, and a report counts only if the page had seen the latest. See the viewer's connection.ts.
"""

import os
import threading
import weakref
from typing import Any

import traitlets

from workbench.errors import WorkbenchError, is_whole
from workbench.graph.iterations import Address
from workbench.runtime.debugger import Debugger
from workbench.text import quoted, suggestion
from workbench.views.export import STATIC
from workbench.views.jupyter import commands, saved
from workbench.views.jupyter.pacing import PacedWidget
from workbench.views.numbering import Json
from workbench.views.picture import picture
from workbench.views.queries import QUERIES
from workbench.views.scene import Scene, as_text, packed
from workbench.views.subjects import subject_of
from workbench.views.subjects.inner import branches, subject_inside
from workbench.views.subjects.subject import Subject

_GONE = "The kernel let go of this run while it was not shown. Run the cell again to see its values."


def show(obj: object, *, height: int | None = None) -> "Viewer":
    """The viewer for a graph, dims, trace, debugger, comparison, placement or memory plan.

    The same appears when the object ends a cell. It is an ipywidgets widget with three traits, which can be set,
    observed and linked:

    cursor: the step that is shown. Step n is the state after n firings; the waves of the dims phase are below 0.
    selection: the name of the selected node, input or weight, or None. For a node inside a body, that of the node
        around it in the outermost graph.
    address: the selection at any depth, with `.scope`, `.name` and `.iteration`, which is -1 for the latest. To set it,
        give such an address, or a list from the outside in, as in `[("decode", 3), "attention"]`.

    height: in pixels. Its lower right corner can be dragged too.
    """
    return Viewer(obj, height)


def _address(given: Any) -> Address | None:
    """From one, or from a list of its links, each a name or a name and an iteration."""
    if given is None or isinstance(given, Address):
        return given
    address = None
    for link in given if isinstance(given, list | tuple) else [given]:
        match link:
            case str(name):
                address = Address(address, name, -1)
            case [str(name), iteration] if is_whole(iteration) and iteration >= -1:
                address = Address(address, name, int(iteration))
            case _:
                raise WorkbenchError(f"An address is a list of names, or of names with iterations. It has {link!r}.")
    return address


class _Cursor(traitlets.CInt):  # type: ignore[type-arg]
    def set(self, obj: Any, value: Any) -> None:
        """Also the step that it has already is a move, since the page may have gone on."""
        with obj.hold_sync():
            super().set(obj, value)
            obj._count_move()


class Viewer(PacedWidget):
    _esm = (STATIC / "viewer.js").read_text(encoding="utf-8")
    _css = (STATIC / "viewer.css").read_text(encoding="utf-8")

    cursor = _Cursor(0).tag(sync=True)
    selection = traitlets.Unicode(None, allow_none=True)
    address = traitlets.Any(None).tag(
        sync=True, to_json=lambda at, _: at and commands.links_of(at), from_json=lambda links, _: _address(links)
    )
    _height = traitlets.CInt().tag(sync=True)
    _is_sized = traitlets.Bool().tag(sync=True)  # By the user. Otherwise it is no higher than the window allows.
    _scene = traitlets.Bytes().tag(sync=True)
    _edition = traitlets.Int().tag(sync=True)  # Of the scene, which an edit inside a body may leave as it was.
    _latest = traitlets.Any(()).tag(sync=True)  # The steps that a Debugger took last, packed for each command.
    _moves = traitlets.Int().tag(sync=True)
    _status = traitlets.Dict(None, allow_none=True).tag(sync=True)

    def __init__(self, obj: object, height: int | None) -> None:
        subject = subject_of(obj)
        self._kept: Subject | None = subject
        self._shown = weakref.ref(subject.plan.graph if isinstance(obj, str | os.PathLike) else obj)
        self._debugger = obj if isinstance(obj, Debugger) else None
        scene = Scene(subject)
        self._drawing: Any = scene.drawing
        self._is_whole = scene.is_whole
        self._following = True
        self._answering: int | None = None  # The thread that is doing what the page has asked for.
        cursor, selection = subject.opening()
        super().__init__(
            cursor=self._debugger.trace.step if self._debugger else cursor,
            address=selection,
            _height=height or subject.height,
            _is_sized=bool(height),
            _scene=self._as_sent(scene.content),
            _status=self._debugger and commands.status(self._debugger),
        )
        self._following = False
        self._watcher = self._callback("_follow")
        if self._debugger:
            self._debugger._watchers.append(self._watcher)

    @property
    def _subject(self) -> Subject:
        if (subject := self._kept) is None:
            raise WorkbenchError(_GONE)
        return subject

    def _as_sent(self, content: bytes) -> bytes:
        """A packed scene or steps. The tab words their advice differently."""
        return content

    def _let_go(self) -> None:
        if self._debugger:
            self._debugger._watchers.remove(self._watcher)
        self._debugger = self._drawing = self._kept = None

    def _take_back(self) -> None:
        """It still can if something else has kept the run."""
        if self._kept is None and (obj := self._shown()) is not None:
            self._kept = subject_of(obj)
            if isinstance(obj, Debugger):
                self._debugger = obj
                obj._watchers.append(self._watcher)
                self._follow(anew=True)

    def __repr__(self) -> str:
        return self._kept.summary if self._kept else "<A viewer that has let go of its run>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**options)
        still = picture(self._subject, self._drawing, self.cursor, self.selection)
        return data | {"image/svg+xml": still, "text/plain": repr(self)}, metadata

    def _saved_run(self) -> Json | None:
        content, plays = self._scene, self._is_whole
        if plays and self._latest:  # A Debugger has gone on since.
            content, plays = (scene := Scene(self._subject)).content, scene.is_whole
        if not plays or len(text := as_text(content)) > saved.MOST_BYTES:
            return None
        size = {"height": self._height, "isSized": self._is_sized}
        return {"scene": text, "cursor": self.cursor, "selection": self.selection, **size}

    def _count_move(self) -> None:
        if self._answering != threading.get_ident():
            self._moves += 1

    @traitlets.validate("cursor")
    def _within_the_run(self, proposal: Any) -> int:
        if self._kept is None:  # The page plays on without the run.
            return int(proposal.value)
        step = max(int(proposal.value), self._subject.first)
        if self._debugger is None or self._following:
            return min(step, self._subject.last)
        self._following = True  # The cursor is being set, so the Debugger's move must not set it again.
        try:
            self._debugger.seek(max(step, 0))
        finally:
            self._following = False
        return min(step, self._debugger.trace.step)

    @traitlets.validate("selection")
    def _in_the_graph(self, proposal: Any) -> str | None:
        name = proposal.value
        if name and self._kept and name not in (numbers := self._subject.numbers):
            raise WorkbenchError(f"There is no node {quoted(name)} to select.{suggestion(name, numbers.nodes)}")
        return name or None

    @traitlets.validate("address")
    def _in_a_body(self, proposal: Any) -> Address | None:
        address = _address(proposal.value)
        if address and self._kept:
            graphs = [self._subject.plan.full_graph]
            for link in address.trail[:-1]:
                holders = [graph.by_name[link.name] for graph in graphs if link.name in graph.by_name]
                if not (graphs := [body for holder in holders for body in branches(holder)]):
                    raise WorkbenchError(f"There is no node {quoted(link.name)} with a graph inside.")
            known = [names for graph in graphs for names in (graph.by_name, graph.writer, graph.sources, graph.readers)]
            is_gradient = address.scope and self._subject.plan.backward  # Each run of a body has its own such nodes.
            if not is_gradient and not any(address.name in names for names in known):
                hint = suggestion(address.name, graphs[0].by_name)
                raise WorkbenchError(f"There is no node {quoted(address.name)} to select.{hint}")
        return address

    @traitlets.observe("selection", "address")
    def _keep_both_alike(self, change: Any) -> None:
        outermost = self.address.trail[0].name if self.address else None
        if change.name == "address":
            self.selection = outermost
        elif self.selection != outermost:
            self.address = self.selection

    def _follow(self, *, anew: bool = False) -> None:
        assert self._debugger is not None
        subject, recording = self._subject, self._debugger.trace.recording
        with self.hold_sync():
            if anew or subject.recording is not recording:
                self._kept = subject_of(self._debugger)
                scene = Scene(self._subject)
                self._drawing, self._scene, self._latest = scene.drawing, self._as_sent(scene.content), ()
                self._is_whole = scene.is_whole
                self._edition += 1
            elif subject.last < recording.head:
                start, subject.last = subject.last + 1, recording.head
                unsent = self._latest if "_latest" in self._unsent else ()
                self._latest = (*unsent, self._as_sent(packed(subject.steps(start))))
            self._status = commands.status(self._debugger)
            self._count_move()
            if not self._following and max(self.cursor, 0) != self._debugger.trace.step:
                self._following = True
                try:
                    self.cursor = self._debugger.trace.step
                finally:
                    self._following = False

    def _answer(self, message: dict[str, Any]) -> None:
        kind, arguments = message["kind"], message["arguments"]
        reply: dict[str, Any]
        self._answering = threading.get_ident()
        try:
            if kind == "cursor":
                self._take_report(**arguments)
                reply = {}
            elif kind in QUERIES:
                subject = subject_inside(self._subject, arguments.pop("scope", ()), self._debugger)
                reply = {"answer": QUERIES[kind](subject, **arguments)}
            elif self._debugger is None:
                raise WorkbenchError(_GONE)
            else:
                reply = {"answer": {"stopped": bool(commands.COMMANDS[kind](self._debugger, **arguments))}}
        except KeyboardInterrupt:
            reply = {"error": "Interrupted."}
        except Exception as error:  # The page is the only place where anyone would see it.
            reply = {"error": str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"}
        self._answering = None
        self.send({"id": message["id"], **reply})

    def _take_report(self, step: int, moves: int) -> None:
        with self.hold_sync():
            if moves == self._moves:
                self.cursor = step
