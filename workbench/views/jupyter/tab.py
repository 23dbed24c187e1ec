"""The kernel's side of the JupyterLab extension. See extensions/jupyterlab/src/protocol.ts.

A tab has a kernel to itself, and all that it shows is kept here, so that a reloaded page carries on where it was.
"""

import gc
import itertools
import json
import os
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from IPython.display import publish_display_data

from workbench.compare.compare import compare
from workbench.compare.comparison import Comparison
from workbench.dims.dims import declaration
from workbench.errors import WorkbenchError
from workbench.formats.onnx.load import load
from workbench.graph.graph import Graph
from workbench.limits import DEFAULT_LIMITS
from workbench.runners.runtimes import RUNTIMES
from workbench.runtime.debugger import Debugger
from workbench.runtime.inputs.sets import input_sets
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.text import printable
from workbench.trace.file.reading import open_trace
from workbench.views.jupyter.advice import reworded, without_python
from workbench.views.jupyter.lab import copy_notebooks
from workbench.views.jupyter.widget import Viewer
from workbench.views.scene import packed

MIME_TYPE = "application/vnd.workbench.tab+json"
_SECONDS_BETWEEN_REPORTS = 0.25


@dataclass(frozen=True)
class Options:
    """What the form says. `inputs` and `reference` are files, relative to the model's folder, or empty."""

    sizes: dict[str, int] = field(default_factory=dict)
    inputs: str = ""
    backward: bool = False
    paused: bool = False
    reference: str = ""  # It may also name a runtime.


class _TabViewer(Viewer):
    def __init__(self, obj: object) -> None:
        super().__init__(obj, None)
        self._is_sized = True  # By the tab.

    def _as_sent(self, content: bytes) -> bytes:
        return packed(reworded(json.loads(zlib.decompress(content)))) if self._subject.findings() else content

    def send(self, content: Any, buffers: Any = None) -> None:
        super().send(reworded(content), buffers)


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
        gc.collect()  # The run before may be large.

    def _run_model(self, graph: Graph, folder: Path, options: Options, version: tuple[int, int] | None) -> None:
        self._options, self._axes = options, _axis_sizes(graph, {})
        if not self._has_run:  # A run may take long, or fail.
            self._show(graph, version)
        self._report(f"Comparing with {printable(options.reference)}" if options.reference else "Running")
        inputs = folder / Path(options.inputs).expanduser() if options.inputs else None
        dims = _dims(graph, options.sizes)
        if options.reference:
            other = (
                options.reference if options.reference in RUNTIMES else folder / Path(options.reference).expanduser()
            )
            comparison = _compared(graph, other, inputs, dims, options.backward)
            self._axes = _axis_sizes(graph, comparison.trace.inputs)
            self._show(comparison, version)
        else:
            job = Job.of(graph, inputs, options.backward, None, dims, DEFAULT_LIMITS)
            self._axes = _axis_sizes(graph, job.fed)
            self._show(Debugger(job) if options.paused else run_job(job, self._step_counter()), version)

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
        """What was shown stays until this is ready, so that Stop loses nothing."""
        self._report("Drawing")
        before, self.viewer = self.viewer, _TabViewer(obj)
        self._shown_file, self._has_run = version, not isinstance(obj, Graph)
        if before:
            before.close()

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


def _compared(graph: Graph, other: str | Path, inputs: Path | None, dims: dict[str, Any], backward: bool) -> Comparison:
    if not dims:
        return compare(graph, other, inputs, backward=backward)
    # One set of generated inputs can hide a fault, so with the form's sizes it tries as many as it would without.
    tried = (compare(graph, other, fed, backward=backward) for _, fed in input_sets(graph, dims))
    first = next(tried)
    return next((each for each in itertools.chain([first], tried) if not each.ok), first)


def _fields(graph: Graph, name: str) -> list[str | None]:
    """For each axis of an input, the label of its field in the form, if its size is not fixed."""
    return [
        f"{name} axis {axis}" if size is None else size if isinstance(size, str) else None
        for axis, size in enumerate(declaration(graph, name).shape or ())
    ]


def _dims(graph: Graph, sizes: Mapping[str, int]) -> dict[str, Any]:
    """As `wb.run` takes them: an axis that has no name gets its size as part of its input's shape."""
    dims: dict[str, Any] = {}
    for name in graph.inputs:
        axes = list(zip(declaration(graph, name).shape or (), _fields(graph, name), strict=True))
        dims |= {size: sizes[size] for size, _ in axes if isinstance(size, str) and size in sizes}
        if any(size is None and label in sizes for size, label in axes):
            dims[name] = [sizes.get(label or "", size) for size, label in axes]
    return dims


def _axis_sizes(graph: Graph, fed: Mapping[str, Any]) -> dict[str, int | None]:
    """Each field of the form, with the size that its axis has in `fed`."""
    sizes: dict[str, int | None] = {}
    for name in graph.inputs:
        labels, actual = _fields(graph, name), getattr(fed.get(name), "shape", ())
        for axis, label in enumerate(labels):
            if label is not None and sizes.get(label) is None:
                sizes[label] = actual[axis] if len(actual) == len(labels) else None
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
    return without_python(str(error)) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"


def _publish(content: dict[str, Any]) -> None:
    publish_display_data({MIME_TYPE: content})  # type: ignore[no-untyped-call]


_TAB = Tab(_publish)
