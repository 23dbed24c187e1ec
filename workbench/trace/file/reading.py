"""`wb.open_trace`: a saved trace as a recording again. Arrays, and the runs inside nodes, are read when asked for."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.events import Event
from workbench.formats.files import user_path
from workbench.graph.dtypes import read_only
from workbench.graph.graph import Graph
from workbench.graph.iterations import Address
from workbench.graph.node import Node
from workbench.graph.values import Lazy, SharedSequence, loaded
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.scheduler.orders import FILE_ORDER
from workbench.scheduler.state import Firing
from workbench.trace.file.parts import Parts, SavedArray
from workbench.trace.file.records import PROTOS, RECORDS, SEQUENCES, fields_of
from workbench.trace.file.saved_plan import saved_plan
from workbench.trace.recording import Recording
from workbench.trace.store import LazyMapping, as_kept
from workbench.trace.trace import Trace
from workbench.tuning import few_collections


def open_trace(path: str | os.PathLike[str], *, limits: Limits = DEFAULT_LIMITS) -> Trace:
    """Open a trace that `trace.save` wrote. It needs neither the model file nor any registered operator.

    Arrays are read from a private copy when they are asked for, so the file may change or go afterwards. No code in a
    file is ever run. A file that is damaged, or from a newer format, raises WorkbenchError.
    """
    if not isinstance(limits, Limits):
        raise WorkbenchError(f"limits takes a wb.Limits, not {limits!r}.")
    with few_collections():
        recording = _Reader(Parts(user_path(path, "open_trace"), limits)).run(0)
    return Trace(recording, recording.head)


class _Reader:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._shared: dict[object, Any] = {}
        self._layouts: dict[str, list[tuple[int, str, Any]]] = {}

    def run(self, number: int, scope: Address | None = None) -> Recording:
        with self._parts.checked(name := f"runs/{number}.json"):
            content = self._json(name)
            plan = self._once(f"plans/{content['plan']}.json", saved_plan)
            sources = LazyMapping({**as_kept(plan.graph.weights), **{k: _lazy(v) for k, v in content["fed"].items()}})
            recording = Recording(plan, sources, scope, generated=content["generated"])
            steps = []
            for at, (fired, log) in enumerate(content["steps"]):
                if not all(isinstance(event, Event) and event.step == at for event in log) or (at > 0) != bool(fired):
                    raise ValueError(f"step {at} is out of place")
                steps.append((Firing(plan.full_graph.by_name[fired[0]], *fired[1:]) if fired else None, log))
            recording.restore(steps)
            for tensor, iteration, step, value in content["values"]:
                if recording.written_at(tensor)[iteration] != step:
                    raise ValueError("a value is out of place")
                recording.values[tensor, iteration] = _lazy(value)
            if len(recording.values) != len(sources) + sum(
                len(recording.written_at(n)) for n in plan.full_graph.writer
            ):
                raise ValueError("a value is missing")
            recording.salt, recording.order = content.get("salt", ""), content.get("order", FILE_ORDER)
            recording.choices.update(content.get("choices", ()))
            recording.end = recording.head if content["ended"] else None
            counts: Counter[str] = Counter()
            for at, numbers in content["inside"].items():
                node = steps[at][0].node
                first = Address(scope, node.origin or node.name, counts[node.name])
                recording.inside[at], counts[node.name] = _Runs(self, numbers, first), first.iteration + len(numbers)
            recording.differentiated = content["differentiated"]
        return recording

    def _once(self, name: str, build: Callable[[Any], Any]) -> Any:
        if name not in self._shared:
            with self._parts.checked(name):
                self._shared[name] = build(self._json(name))
        return self._shared[name]

    def _json(self, name: str) -> dict[str, Any]:
        return {key: _tuples(value) for key, value in self._parts.json(name, self._decoded).items()}

    def _decoded(self, tagged: dict[str, Any]) -> Any:
        """Called for each JSON object, innermost first. Only a whole part has more than one key."""
        if len(tagged) != 1:
            return tagged
        ((kind, content),) = tagged.items()
        if kind in RECORDS:
            return self._record(kind, content)
        content = _tuples(content)
        match kind:
            case "map":
                return dict(content)
            case "array":
                if (key := (kind, *content)) not in self._shared:
                    self._shared[key] = SavedArray(self._parts, *content)
                return self._shared[key]
            case "graph":
                return self._once(f"graphs/{content}.json", _graph)
            case "sequence":
                return self._once(SEQUENCES, _pieces)[content]
            case "proto":
                return PROTOS[content[1]].FromString(self._parts.content(f"protos/{content[0]}.pb"))
            case "text":
                return read_only(np.fromiter(content[1], object).reshape(content[0]))
        return _PLAIN[kind](content)

    def _record(self, kind: str, values: list[Any]) -> Any:
        if kind not in self._layouts:  # A field that a later release has added is passed over.
            known = fields_of(RECORDS[kind])
            self._layouts[kind] = [
                (at, name, known[name] if known[name] in (int, str) and kind != "Limits" else object)
                for at, name in enumerate(self._parts.fields[kind])
                if name in known
            ]
        fields = {}
        for at, name, wanted in self._layouts[kind]:
            value = values[at]
            if not isinstance(value, wanted):
                raise TypeError(f"the {name} of a {kind} is no {wanted.__name__}")
            fields[name] = _tuples(value) if type(value) is list else value
        if RECORDS[kind] is Node:
            fields["attributes"] = MappingProxyType(_whole(fields["attributes"]))
        return RECORDS[kind](**fields)


class _Sequence(list[Any]):
    """An ONNX sequence, as opposed to a JSON array that is yet to become a tuple."""


_PLAIN: dict[str, Callable[[Any], Any]] = {
    "bytes": bytes.fromhex,
    "dtype": np.dtype,
    "float": float,
    "list": _Sequence,
    "set": frozenset,
}


class _Runs(Sequence[Recording]):
    def __init__(self, reader: _Reader, numbers: Sequence[int], first: Address) -> None:
        self._first = first
        self._reader = reader
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        number, first = self._numbers[index], self._first
        return self._reader.run(number, first._replace(iteration=first.iteration + index % len(self)))


class _Container(Lazy):
    """A sequence or a map, with arrays in it that are not read yet."""

    shape = None

    def __init__(self, content: Any) -> None:
        self._content = content

    def load(self) -> Any:
        return _whole(self._content)


def _graph(content: Mapping[str, Any]) -> Graph:
    fields = {name: content[name] for name in fields_of(Graph) if name in content}
    fields["weights"] = LazyMapping(fields["weights"])
    return Graph(**fields)


def _pieces(content: Mapping[str, Any]) -> list[SharedSequence]:
    pieces: list[SharedSequence] = []
    for entry in content["pieces"]:
        if len(entry) == 1:
            pieces.append(SharedSequence(item=_lazy(entry[0])))
            continue
        front, back = (pieces[number] for number in entry)
        length = len(front) + len(back)
        # Each item has a piece of its own, so a small file cannot stand for a vast sequence.
        if length > len(pieces) or len(back) != min(length & -length, length // 2):
            raise ValueError("the parts of a sequence do not fit")
        pieces.append(SharedSequence(front, back))
    return pieces


def _tuples(value: Any) -> Any:
    return tuple([_tuples(item) if type(item) is list else item for item in value]) if type(value) is list else value


def _lazy(value: Any) -> Any:
    return _Container(value) if isinstance(value, list | dict) else value


def _whole(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_whole, value)]
    return tuple(map(_whole, value)) if type(value) is tuple else loaded(value)
