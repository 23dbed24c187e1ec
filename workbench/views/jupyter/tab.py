"""The kernel's side of the JupyterLab extension. See extensions/jupyterlab/src/protocol.ts.

A tab has a kernel to itself, and all that it shows is kept here, so that a reloaded page carries on where it was.
"""

import gc
import itertools
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from IPython.display import publish_display_data

from workbench.dims.dims import declaration
from workbench.errors import WorkbenchError
from workbench.formats.onnx.load import load
from workbench.graph.graph import Graph
from workbench.limits import DEFAULT_LIMITS
from workbench.runtime.debugger import Debugger
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.text import printable
from workbench.trace.file.reading import open_trace
from workbench.views.jupyter.lab import copy_notebooks
from workbench.views.jupyter.widget import Viewer, show

MIME_TYPE = "application/vnd.workbench.tab+json"
_SECONDS_BETWEEN_REPORTS = 0.25


@dataclass(frozen=True)
class Options:
    """What the form says. `inputs` is a tensor file, relative to the model's folder, or empty."""

    sizes: dict[str, int] = field(default_factory=dict)
    inputs: str = ""
    backward: bool = False
    paused: bool = False


class Tab:
    def __init__(self, publish: Callable[[dict[str, Any]], None]) -> None:
        self.viewer: Viewer | None = None
        self._publish = publish
        self._options: Options | None = None
        self._axes: dict[str, int | None] = {}
        self._error: str | None = None
        self._shown_file: tuple[int, int] | None = None
        self._has_run = False

    def open(self, path: Path) -> None:
        """Shows again what it has, unless the file has changed since."""
        if self.viewer and self._shown_file == _version(path):
            self._report()
        else:
            self.run(path, self._options)

    def run(self, path: Path, options: Options | None) -> None:
        """Reads the file anew, as it may have been exported again."""
        self._options, self._error = options, None
        try:
            self._report(f"Reading {printable(path.name)}")
            version = _version(path)
            if path.suffix.lower() == ".wbtrace":
                self._show(open_trace(path), version)
            else:
                self._run_model(load(path), path.parent, options or Options(), version)
        except (Exception, KeyboardInterrupt) as error:  # The tab is the only place where anyone would see it.
            earlier = " The viewer still shows the run before." if self._has_run else ""
            self._error = _explanation(error).replace(printable(f"{path.parent}{os.sep}"), "") + earlier
        self._report()

    def _run_model(self, graph: Graph, folder: Path, options: Options, version: tuple[int, int] | None) -> None:
        self._options, self._axes = options, _axis_sizes(graph, {})
        try:
            inputs = folder / Path(options.inputs).expanduser() if options.inputs else None
            sizes = {name: size for name, size in options.sizes.items() if name in self._axes}
            job = Job.of(graph, inputs, options.backward, None, sizes, DEFAULT_LIMITS)
            self._axes = _axis_sizes(graph, job.fed)
            self._clear()  # Two runs may not fit in memory together.
            self._report("Running")
            self._show(Debugger(job) if options.paused else run_job(job, self._step_counter()), version)
        except (WorkbenchError, MemoryError, KeyboardInterrupt):
            if not self._has_run:  # A model that cannot run can still be looked at.
                self._show(graph, version)
            raise

    def _step_counter(self) -> Callable[[], None]:
        steps, reported = itertools.count(1), time.monotonic()

        def count_one() -> None:
            nonlocal reported
            step, now = next(steps), time.monotonic()
            if now - reported >= _SECONDS_BETWEEN_REPORTS:
                reported = now
                self._report(f"Running, at step {step:,}")

        return count_one

    def _show(self, obj: object, version: tuple[int, int] | None) -> None:
        self._clear()
        self._report("Drawing")
        self.viewer, self._shown_file, self._has_run = show(obj), version, not isinstance(obj, Graph)

    def _clear(self) -> None:
        if self.viewer:
            self.viewer.close()
            self.viewer, self._has_run = None, False
            gc.collect()

    def _report(self, progress: str | None = None) -> None:
        self._publish({
            "options": self._options and asdict(self._options),
            "axes": list(self._axes.items()),
            "viewer": self.viewer and self.viewer.model_id,
            "progress": progress,
            "error": self._error,
        })  # fmt: skip


def answer(request: Mapping[str, Any]) -> None:
    root = Path(request["root"]).expanduser()
    path = root / request["path"]
    if request["kind"] == "open":
        _TAB.open(path)
    elif request["kind"] == "run":
        _TAB.run(path, Options(**request["options"]))
    else:
        try:
            _publish({"path": copy_notebooks(path).relative_to(root).as_posix()})
        except WorkbenchError as error:
            _publish({"error": str(error)})


def _axis_sizes(graph: Graph, fed: Mapping[str, Any]) -> dict[str, int | None]:
    """Each named dynamic axis of the inputs, with the size that it has in `fed`."""
    sizes: dict[str, int | None] = {}
    for name in graph.inputs:
        declared, actual = declaration(graph, name).shape or (), getattr(fed.get(name), "shape", ())
        for axis, label in enumerate(declared):
            if isinstance(label, str) and sizes.get(label) is None:
                sizes[label] = actual[axis] if len(actual) == len(declared) else None
    return sizes


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None  # Reading it will say why.
    return status.st_mtime_ns, status.st_size


def _explanation(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "The run was stopped."
    return str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"


def _publish(content: dict[str, Any]) -> None:
    publish_display_data({MIME_TYPE: content})  # type: ignore[no-untyped-call]


_TAB = Tab(_publish)
