"""onnxruntime and OpenVINO as runners.

What counts is a plain session on the model as the user has it. A second one, with every tensor as an output, only
helps to say where a difference begins: asking for a tensor keeps a runtime from fusing it away.
"""

import importlib.util
import itertools
import pickle
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from workbench.errors import WorkbenchError
from workbench.formats.onnx.load import load
from workbench.formats.onnx.save import save
from workbench.graph.dtypes import HALF_PRECISION, is_ordinary
from workbench.graph.graph import Graph
from workbench.graph.iterations import Address
from workbench.graph.nesting import all_nodes
from workbench.graph.node import EMPTY, OWN_DOMAIN, Node
from workbench.limits import Limits
from workbench.ops.core.custom import USER_DOMAIN
from workbench.ops.core.ort import Refused, open_session, refusing
from workbench.runners.child import in_child
from workbench.runners.own_engine import renamed_inputs, run_beside, run_like, run_of, scope_inside, standalone
from workbench.runners.runner import Run, Runner
from workbench.text import listing
from workbench.trace.recording import Recording
from workbench.trace.trace import Trace

RUNTIMES = {"onnxruntime": "onnxruntime", "openvino": "OpenVINO"}
"""The name to pass → the name in a sentence."""

_MOST_ITERATIONS_OPENED = 256  # Each takes a session of its own.
_MOST_INLINE_BYTES = 2**30
_COPIED_OPTIONS = ("graph_optimization_level", "execution_mode", "intra_op_num_threads", "inter_op_num_threads")


class _Setup(NamedTuple):
    """All that the child process needs to open a session."""

    runtime: str
    providers: Any = None
    options: Any = None


class RuntimeRunner(Runner):
    """Runs `graph`, which is the subject's unless the user's own `session` was opened on another model."""

    def __init__(self, runtime: str, subject: Graph, limits: Limits, session: Any = None) -> None:
        self.title, self._subject, self._limits, self._session = RUNTIMES[runtime], subject, limits, session
        if importlib.util.find_spec(runtime) is None:
            raise WorkbenchError(f"Comparing against {self.title} needs it installed: pip install {runtime}")
        self.graph, self._setup = subject, _Setup(runtime)
        if session:
            own, options = graph_of_session(session), session.get_session_options()
            self.graph = subject if own is None or _is_same_model(own, subject) else own
            providers = [(name, session.get_provider_options().get(name, {})) for name in session.get_providers()]
            self._setup = _Setup(runtime, providers, {key: getattr(options, key) for key in _COPIED_OPTIONS})
            self.title = "the onnxruntime session"
        self._folder = tempfile.TemporaryDirectory(prefix="workbench-")
        self._numbers = itertools.count()
        self._path: Path | None = None
        self._copies: dict[tuple[str, ...], Path] = {}  # The last one, by the outputs that it has more.

    def outputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        fed = renamed_inputs(self.graph, self._subject, inputs)
        if self._session:
            with refusing():
                return _run_onnxruntime(self._session, fed)
        if weights := {name: fed.pop(name) for name in [*fed] if name in self.graph.weights}:
            return self._run_once(replace(self.graph, weights={**self.graph.weights, **weights}), fed, plain=True)
        return in_child(_run_kept, self._setup.runtime, self._file(), fed)  # type: ignore[no-any-return]

    def record(self, inputs: Mapping[str, Any], subject: Trace) -> Run:
        is_same = self.graph is self._subject
        fed = renamed_inputs(self.graph, self._subject, inputs)
        trace = subject if is_same else run_like(self.graph, subject, fed, self._limits)
        own = run_of(trace) if is_same else run_beside(trace, subject)
        run = replace(own, title=self.title, naming="same" if is_same else "own", gradients={}, doubts=[], notes=[])
        run.tensors = {address: own.tensors[address] for address in own.tensors if address not in own.maker}
        run.absent = f"{self.title} did not give it"
        backward = trace.plan.passes.get("backward", ())
        run.reasons = {node.name: f"{self.title} has no backward pass" for node in backward}
        if is_same:
            run.retry = partial(self._retry, trace)
        if is_same and self._setup.runtime == "onnxruntime":
            run.unchecked = dict.fromkeys(_run_by_onnxruntime(trace.recording), "onnxruntime ran it on both sides")
        with suppress(Refused, WorkbenchError):  # If the model itself is the trouble, the plain session says so.
            self._expose(run, trace, None)
        self._deliver(run, trace, inputs)
        return run

    def close(self) -> None:
        if self._path:
            with suppress(Refused):
                in_child(_forget_sessions)
        self._folder.cleanup()

    def _deliver(self, run: Run, trace: Trace, inputs: Mapping[str, Any]) -> None:
        graph = trace.graph
        obstacles = [f"has no {node.op}" for node in all_nodes(graph.nodes) if node.domain == USER_DOMAIN]
        obstacles += [f"cannot hand {a.dtype} to NumPy" for a in trace.outputs.values() if not _can_be_returned(a)]
        if obstacles and not self._session:
            run.doubts.append(f"{self.title} {listing(dict.fromkeys(obstacles))}, so it did not run the whole model.")
            return
        fed = {name: trace.value(name) for name in graph.weights if name in inputs or name in trace.edited}
        try:
            delivered = self.outputs({**inputs, **fed})
        except Refused as refused:
            has_run = any(map(run.maker.get, run.tensors))
            what = "runs this graph only with optimisations off" if has_run else "cannot run this graph"
            if "up to opset" in str(refused) or "IR version" in str(refused):  # That is no fault of the model.
                run.doubts.append(f"{self.title} {what}: {refused}. Upgrade it, or export for an older version.")
            else:
                run.failure = f"{self.title} {what}: {refused}."
            return
        except WorkbenchError as error:
            run.doubts.append(f"{self.title} did not run the whole model. {error}")
            return
        results = {name: delivered.get(label) for label, name in zip(graph.outputs, graph.output_tensors, strict=True)}
        for label, address in run.outputs.items():
            if results.get(address.name) is not None:
                run.delivered = {**run.delivered, label: results[address.name]}
                run.tensors.setdefault(address, results[address.name])
        if self._setup.runtime == "openvino":
            precision = in_child(_openvino_precision)
            run.precision = next((dtype for dtype in HALF_PRECISION if dtype.name == precision), None)
            run.notes += [f"OpenVINO computes in {precision} on this processor."] * bool(run.precision)

    def _expose(self, run: Run, trace: Trace, scope: Address | None) -> bool:
        """Adds the runtime's tensors. Says whether they are all much like ours."""
        graph, streams = trace.graph, trace.plan.streams
        nodes = [node for node in graph.nodes if any(name and trace.iterations(name) for name in node.outputs)]
        lacking = {n for n in nodes if n.domain in (OWN_DOMAIN, USER_DOMAIN) or not streams.isdisjoint(n.outputs)}
        run.reasons |= {node.name: f"{self.title} has no such operator" for node in lacking}  # It is given our results.
        part = standalone(trace, [node for node in nodes if node not in lacking])
        wanted = [name for name in reversed([*part.writer]) if _can_be_returned(trace.value(name))]
        for name in part.writer.keys() - wanted:
            run.reasons[part.writer[name].name] = f"{self.title} cannot hand {trace.value(name).dtype} to NumPy"
        if self._setup.runtime == "openvino":  # It narrows int64, and a Slice's open end then has another number.
            wanted = [name for name in wanted if part.writer[name].reads]
        if not wanted:
            return True
        fed = {name: trace.value(name) for name in part.inputs}
        if graph is self.graph and self._is_its_file(trace, part):  # Writing the weights again would take longest.
            more = tuple(name for name in wanted if name not in graph.outputs)
            results = in_child(_run_exposed, self._setup, self._file_with_outputs(more), trace.inputs)
        else:
            results = self._run_once(replace(part, outputs=tuple(wanted), aliases=EMPTY), fed, plain=False)
        run.tensors.update((Address(scope, name, 0), value) for name, value in results.items() if name in part.writer)

        def is_like_ours(names: Sequence[str]) -> bool:
            return all(_roughly_equal(trace.value(name), results[name]) for name in names if name in results)

        for step, bodies in trace.recording.inside.items():
            node = trace.recording.firings[step].node  # type: ignore[union-attr]
            if node.name in graph.by_name and not is_like_ours(node.outputs):
                for iteration, body in enumerate(bodies[:_MOST_ITERATIONS_OPENED]):
                    if not self._expose(run, Trace(body, body.head), scope_inside(scope, node, body, iteration)):
                        break
        return scope is None or is_like_ours(graph.output_tensors)

    def _is_its_file(self, trace: Trace, part: Graph) -> bool:
        """Whether the run was of the whole model with its own weights, and one file holds those."""
        graph = trace.graph
        is_whole = len(part.nodes) == len(graph.nodes) and all(map(_can_be_returned, trace.outputs.values()))
        is_as_stored = all(trace.value(name) is array for name, array in graph.weights.items())
        is_inline = len(graph.files) <= 1 and sum(each.nbytes for each in graph.weights.values()) < _MOST_INLINE_BYTES
        return self._setup.runtime == "onnxruntime" and is_whole and is_as_stored and is_inline

    def _file(self) -> Path:
        self._path = self._path or _own_file(self.graph) or self._saved(self.graph)
        return self._path

    def _file_with_outputs(self, tensors: tuple[str, ...]) -> Path:
        """Protobuf merges two messages that follow each other, so the model need not be parsed to get more outputs."""
        if tensors not in self._copies:
            more = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in tensors])
            with (path := shutil.copyfile(self._file(), self._new_path())).open("ab") as copy:
                copy.write(onnx.ModelProto(graph=more).SerializeToString())
            for earlier in self._copies.values():
                earlier.unlink()
            self._copies = {tensors: path}
        return self._copies[tensors]

    def _retry(self, trace: Trace, nodes: Sequence[Node]) -> Mapping[str, Any]:
        part = standalone(trace, nodes)
        part = replace(part, outputs=part.output_tensors, aliases=EMPTY)
        return self._run_once(part, {name: trace.value(name) for name in part.inputs}, plain=True)

    def _run_once(self, graph: Graph, fed: Mapping[str, Any], *, plain: bool) -> Mapping[str, Any]:
        # A body has no opsets or functions of its own.
        path = self._saved(replace(graph, opsets=self.graph.opsets, functions=self.graph.functions))
        try:
            return in_child(_run_file, self._setup, path, fed, plain)  # type: ignore[no-any-return]
        finally:
            for file in path.parent.glob(f"{path.name}*"):
                file.unlink()

    def _saved(self, graph: Graph) -> Path:
        save(graph, path := self._new_path())
        return path

    def _new_path(self) -> Path:
        return Path(self._folder.name, f"{next(self._numbers)}.onnx")


def is_session(thing: object) -> bool:
    return "onnxruntime" in sys.modules and isinstance(thing, sys.modules["onnxruntime"].InferenceSession)


def graph_of_session(session: Any) -> Graph | None:
    """None if its file is gone, or is in onnxruntime's own format."""
    with suppress(WorkbenchError):
        return load(session._model_path or session._model_bytes)
    return None


def _own_file(graph: Graph) -> Path | None:
    """The file that the graph was loaded from, if neither has changed since, and its name is valid text."""
    with suppress(WorkbenchError):
        if graph.files and str(graph.files[0]).isprintable() and _is_same_model(load(graph.files[0]), graph):
            return graph.files[0]
    return None


def _is_same_model(one: Graph, other: Graph) -> bool:
    def facts(graph: Graph) -> list[Any]:
        wiring = repr([(n.op, n.domain, n.opset, n.inputs, n.outputs) for n in graph.nodes])
        attributes = [dict(node.attributes) for node in graph.nodes]
        return [graph.inputs, graph.outputs, wiring, attributes, dict(graph.weights), graph.functions]

    def is_same(ours: Any, theirs: Any) -> bool:
        if type(ours) is not type(theirs):
            return False
        if isinstance(ours, Graph):
            return is_same(facts(ours), facts(theirs))
        if isinstance(ours, dict):
            return ours.keys() == theirs.keys() and all(is_same(ours[key], theirs[key]) for key in ours)
        if isinstance(ours, list | tuple):
            return len(ours) == len(theirs) and all(map(is_same, ours, theirs))
        if isinstance(ours, np.ndarray):
            return ours.dtype == theirs.dtype and np.array_equal(ours, theirs)
        return bool(ours == theirs)

    return is_same(one, other)


def _run_by_onnxruntime(recording: Recording) -> list[str]:
    """The nodes that had no kernel but onnxruntime's, or that hold such a one."""
    found = []
    for step, (firing, candidates) in enumerate(zip(recording.firings, recording.candidates, strict=True)):
        chosen = next((candidate.kernel for candidate in candidates or () if candidate.matches), None)
        if firing and (chosen == "onnxruntime" or any(map(_run_by_onnxruntime, recording.inside.get(step, ())))):
            found.append(firing.node.name)
    return found


def _can_be_returned(value: Any) -> bool:
    """NumPy's own types are all that a runtime hands back."""
    dtype = getattr(value, "dtype", None)
    return dtype is None or dtype.kind == "O" or (is_ordinary(dtype) and dtype.kind != "V")


def _roughly_equal(ours: Any, theirs: Any) -> bool:
    if not all(isinstance(each, np.ndarray) and each.dtype.kind != "O" for each in (ours, theirs)):
        return True
    return bool(ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-4, 1e-6, equal_nan=True))


# The rest runs in the child process.


def _run_file(setup: _Setup, path: Path, fed: Mapping[str, Any], plain: bool) -> Mapping[str, Any]:
    return _opened(setup, path, plain)(fed)  # type: ignore[no-any-return]


def _run_exposed(setup: _Setup, path: Path, fed: Mapping[str, Any]) -> Mapping[str, Any]:
    return _exposed_session(pickle.dumps(setup), path)(fed)  # type: ignore[no-any-return]


@lru_cache(1)
def _exposed_session(setup: bytes, path: Path) -> Any:
    runtime, providers, options = pickle.loads(setup)
    # No tensor's memory can be used again, so an arena would only take fresh pages from the system.
    return _opened(_Setup(runtime, providers, {**(options or {}), "enable_cpu_mem_arena": False}), path, False)


def _run_kept(runtime: str, path: Path, fed: Mapping[str, Any]) -> Mapping[str, Any]:
    return _kept_session(_Setup(runtime), path, True)(fed)  # type: ignore[no-any-return]


def _forget_sessions() -> None:
    _kept_session.cache_clear()
    _exposed_session.cache_clear()


def _opened(setup: _Setup, path: Path, plain: bool) -> Any:
    if setup.runtime == "openvino":
        return partial(_run_openvino, _openvino().Core().compile_model(path, "CPU"))
    return partial(
        _run_onnxruntime, open_session(path, optimised=plain, providers=setup.providers, options=setup.options)
    )


_kept_session = lru_cache(2)(_opened)


def _run_onnxruntime(session: Any, fed: Mapping[str, Any]) -> dict[str, Any]:
    fed = {name: np.asarray(each, order="C") if isinstance(each, np.ndarray) else each for name, each in fed.items()}
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, fed), strict=True))


def _run_openvino(model: Any, fed: Mapping[str, Any]) -> dict[str, Any]:
    """It drops inputs that nothing reads, and gives one tensor several names."""
    read = {name for port in model.inputs for name in port.get_names()}
    results = model({name: np.array(value) for name, value in fed.items() if name in read})
    return {name: np.array(results[port]) for port in model.outputs for name in port.get_names()}


def _openvino_precision() -> str:
    hint = _openvino().Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    return {"bf16": "bfloat16", "f16": "float16"}.get(hint, "float32")


def _openvino() -> Any:
    """Importing its converter reports to Intel. We need only the runtime, which does without both of these."""
    sys.modules.update(dict.fromkeys(["openvino_telemetry", "openvino.tools.ovc"]))  # type: ignore[arg-type]
    return importlib.import_module("openvino")
