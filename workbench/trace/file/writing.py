"""Writing a recording as a zip of JSON and .npy parts, one array in memory at a time."""

import json
import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.formats.archives import Archive
from workbench.formats.files import TRACE, replacing, writable
from workbench.graph.dtypes import Array
from workbench.graph.graph import Declaration, Graph
from workbench.graph.values import Lazy, SharedSequence, loaded
from workbench.ops.core.call import Info, worth_folding
from workbench.text import byte_size
from workbench.trace.file.records import (
    FORMAT,
    FREE_BYTES,
    MANIFEST,
    MOST_EXPANSION,
    MOST_JSON_BYTES,
    PROTOS,
    RECORDS,
    SEQUENCES,
    VERSION,
    Typed,
    Unsaved,
    fields_of,
)
from workbench.trace.plan import Plan
from workbench.trace.recording import Recording
from workbench.trace.store import as_kept
from workbench.tuning import few_collections

_FIELDS = {record: list(fields_of(record)) for record in RECORDS.values()}
_READERS = {record: attrgetter(*names) for record, names in _FIELDS.items()}
_AS_IS = frozenset({str, int, bool, type(None)})


def write_trace(recording: Recording, step: int, path: Any) -> None:
    target = writable(path, TRACE)
    with few_collections(), replacing(target) as file, Archive(file, "w") as archive:
        fields = {record.__name__: names for record, names in _FIELDS.items()}
        archive.writestr(
            zipfile.ZipInfo(MANIFEST), json.dumps({"format": FORMAT, "version": VERSION, "records": fields})
        )
        _Writer(archive).trace(recording, step)


class _Writer:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._parts: Counter[str] = Counter()
        self._written: dict[Hashable, tuple[Any, object]] = {}
        self._pieces: list[tuple[Any, ...]] = []

    def trace(self, recording: Recording, step: int) -> None:
        self._run(recording, step)
        if self._pieces:
            self._json(SEQUENCES, {"count": len(self._pieces), "pieces": tuple(self._pieces)})

    def _run(self, recording: Recording, step: int) -> int:
        number, plan = self._next("runs"), recording.plan
        weights, steps = as_kept(plan.graph.weights), recording.firings[: step + 1]
        values = [
            (*value, at, recording.kept(value))
            for at, firing in enumerate(steps)
            if firing and recording.seconds[at] is not None
            for value in filter(None, firing.writes)
        ]
        sources = as_kept(recording.sources).items()
        content = {
            "plan": self._once(plan, self._plan),
            "fed": {name: kept for name, kept in sources if name not in weights or kept is not weights[name]},
            "generated": recording.generated,
            "salt": recording.salt,
            "ended": recording.end == step,
            "steps": tuple((f and (f.node.name, *f[1:]), tuple(recording.events(at))) for at, f in enumerate(steps)),
            "values": tuple(values),
            "inside": {
                at: tuple(self._run(inner, inner.head) for inner in runs)
                for at, runs in recording.inside.items()
                if at <= step
            },
            "differentiated": {at: later for at, later in recording.differentiated.items() if later <= step},
        }
        if recording.choices or not recording.order.is_plain:
            choices = {at: name for at, name in recording.choices.items() if at <= step}
            content |= {"order": replace(recording.order, function=None), "choices": choices}
        self._json(f"runs/{number}.json", content)
        return number

    def _plan(self, plan: Plan) -> int:
        dims = plan.dims
        tensors = {
            name: Typed(*info[:2], dims.names.of(name), _elements(info)) for name, info in plan.shapes.infos.items()
        }
        content = {
            "graph": plan.graph,
            "tensors": tensors,
            "events": tuple(dims.events),
            "findings": tuple(dims.findings),
            "faults": {node.name: fault for node, fault in plan.shapes.faults.items()},
            "streams": frozenset(plan.streams),
            "backward": plan.backward,
            "limits": plan.limits,
        }
        self._json(f"plans/{(number := self._next('plans'))}.json", content)
        return number

    def _graph(self, graph: Graph) -> int:
        outlines = {whole: _outline(whole) for whole in set(graph.cuts.values())}
        cuts = {name: outlines[whole] for name, whole in graph.cuts.items()}
        graph = replace(graph, cuts=cuts, files=())
        self._json(
            f"graphs/{(number := self._next('graphs'))}.json", {name: getattr(graph, name) for name in _FIELDS[Graph]}
        )
        return number

    def _encoded(self, value: Any) -> Any:
        """JSON's own values stand for themselves, and its arrays for tuples. All else is {kind: content}."""
        kind = type(value)
        if kind in _AS_IS:
            return value
        if kind is Graph:
            return {"graph": self._once(value, self._graph)}
        if kind is SharedSequence:
            return {"sequence": self._once(value, self._piece)} if value else {"list": []}
        if kind in _FIELDS:
            return {kind.__name__: self._items(_READERS[kind](value))}
        if isinstance(value, tuple):
            return self._items(value)
        if isinstance(value, np.generic):
            return self._encoded(value.item())
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, np.ndarray | Lazy):
            return self._once(value, self._tensor)
        if isinstance(value, Mapping):
            return {"map": [*map(self._encoded, as_kept(value).items())]}
        if isinstance(value, list):
            return {"list": self._items(value)}
        if isinstance(value, frozenset):
            return {"set": sorted(value)}
        if isinstance(value, np.dtype):
            return {"dtype": value.name if _is_foreign(value) else value.str}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if kind in PROTOS.values():
            return {"proto": [self._once(value, self._proto), kind.__name__]}
        if isinstance(value, str | int):
            return value
        return self._encoded(Unsaved(kind.__name__, tuple(getattr(value, "results", ()))))

    def _items(self, items: Iterable[Any]) -> list[Any]:
        return [item if type(item) in _AS_IS else self._encoded(item) for item in items]

    def _piece(self, sequence: SharedSequence) -> int:
        """One item, or the numbers of two earlier pieces."""
        item = loaded(sequence.item) if isinstance(sequence.item, SharedSequence) else sequence.item
        self._pieces.append(tuple(self._once(part, self._piece) for part in sequence.parts) or (item,))
        return len(self._pieces) - 1

    def _tensor(self, kept: Any) -> Any:
        array = loaded(kept)
        if not isinstance(array, np.ndarray):
            return self._encoded(array)
        if array.dtype == object:
            return {"text": [array.shape, [*map(self._encoded, array.flat)]]}
        number = self._next("arrays")
        with self._archive.open(zipfile.ZipInfo(f"arrays/{number}.npy"), "w", force_zip64=array.nbytes > 2**30) as part:
            np.lib.format.write_array(part, _in_a_standard_dtype(array), allow_pickle=False)
        return {"array": [number, array.shape, self._encoded(array.dtype)]}

    def _proto(self, message: Any) -> int:
        number = self._next("protos")
        self._archive.writestr(zipfile.ZipInfo(f"protos/{number}.pb"), message.SerializeToString())
        return number

    def _json(self, name: str, content: Mapping[str, Any]) -> None:
        text = json.dumps({key: self._encoded(value) for key, value in content.items()}, separators=(",", ":"))
        if len(text) > MOST_JSON_BYTES:
            raise WorkbenchError(
                f"The trace is too long to save: its events take {byte_size(len(text))}, past the limit of "
                f"{byte_size(MOST_JSON_BYTES)}. Run a part of the graph, or a shorter loop."
            )
        # A reader refuses a part that unpacks too well, so such a part is stored as it is.
        packs_too_well = (
            len(text) > FREE_BYTES and len(text) > len(zlib.compress(text.encode(), 1)) * MOST_EXPANSION / 2
        )
        method = zipfile.ZIP_STORED if packs_too_well else zipfile.ZIP_DEFLATED
        self._archive.writestr(zipfile.ZipInfo(name), text, method, 1)

    def _once(self, item: Any, write: Callable[[Any], Any]) -> Any:
        key = item if isinstance(item, Lazy) else id(item)
        if key not in self._written:
            self._written[key] = write(item), item  # While the item lives, nothing else gets its id.
        return self._written[key][0]

    def _next(self, folder: str) -> int:
        self._parts[folder] += 1
        return self._parts[folder] - 1


def _elements(info: Info) -> tuple[Any, ...] | None:
    return None if info.value is None or info.value.dtype == object else tuple(info.value.flat)


def _is_foreign(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ != "numpy"


def _in_a_standard_dtype(array: Array) -> Array:
    """The .npy format has no bfloat16 or 8-bit float, so their bits are written as unsigned integers."""
    return array.view(f"u{array.itemsize}") if _is_foreign(array.dtype) else array


def _outline(whole: Graph) -> Graph:
    """The graph that a subgraph was cut from explains the cut edges. Its large weights are not needed for that."""
    large = {
        name: replace(whole.declared.get(name, Declaration()), shape=array.shape, dtype=array.dtype)
        for name, array in whole.weights.items()
        if not worth_folding(array.size, array.dtype)
    }
    return replace(
        whole,
        files=(),
        weights={name: whole.weights[name] for name in whole.weights if name not in large},
        declared={**whole.declared, **large},
        unreadable={**whole.unreadable, **dict.fromkeys(large, "it was not saved with the trace.")},
    )
