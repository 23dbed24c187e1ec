"""Several backends with their costs, and the JSON file that holds them."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.formats.files import Kind, head_of, reading, replacing, user_path, writable
from workbench.formats.onnx.load import GraphOrPath, as_graph
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.planning.placement.backend import TRAITS, Backend, CostKey, add_timing, demands
from workbench.planning.placement.profiling import Profiler, available, require_real
from workbench.planning.workload import Workload
from workbench.runtime.job import Job
from workbench.text import byte_size, names, quoted, suggestion

FORMAT, VERSION = "workbench-costs", 1
_LARGEST_FILE = 64 * 2**20
_OPTIONAL_FIELDS = ("measured", *TRAITS)


class CostTable(Mapping[str, Backend]):
    """Name → Backend, made from a list of them, by `CostTable.measure` or by `CostTable.load`."""

    def __init__(self, backends: Iterable[Backend]) -> None:
        given = backends.values() if isinstance(backends, Mapping) else backends
        self._backends: dict[str, Backend] = {}
        for backend in given if isinstance(given, Iterable) else [given]:
            if not isinstance(backend, Backend):
                raise WorkbenchError(f"A cost table is made from a list of wb.Backend, and {backend!r} is none.")
            if backend.name in self._backends:
                raise WorkbenchError(f"Two backends are called {quoted(backend.name)}. Give each a name of its own.")
            self._backends[backend.name] = backend

    @staticmethod
    def measure(
        graph: GraphOrPath,
        inputs: Any = None,
        backward: Any = False,
        *,
        backends: Sequence[str] | None = None,
        wrt: Any = None,
        dims: Mapping[str, int] | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> "CostTable":
        """Time every node of a graph on "numpy" and, if it is installed, "onnxruntime"; or on the `backends` named.

        The other arguments are those of `wb.run`.
        """
        wanted = [backends] if isinstance(backends, str) else backends
        chosen = available() if wanted is None else [*map(require_real, wanted)]
        workload = Workload(Job.of(as_graph(graph, "CostTable.measure"), inputs, backward, wrt, dims, limits))
        if not workload.finished:
            raise WorkbenchError(f"The graph cannot be timed: its run does not finish. {workload.faults[0].message}")
        return CostTable(map(Profiler(workload, dict(demands(workload))).measure, map(Backend, chosen)))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "CostTable":
        """Read a JSON file that `save` or a person wrote."""
        file = user_path(path, "CostTable.load")
        with reading(file):
            content = head_of(file, _LARGEST_FILE + 1)
        try:
            return _parsed(_decoded(content))
        except WorkbenchError as error:
            raise WorkbenchError(f"The cost table {quoted(str(file))} cannot be used. {error}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, with one timing to a line. It replaces no file but an earlier cost table."""
        backends = ",\n".join(map(_backend_text, self.values()))
        text = f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n  "backends": [\n{backends}\n  ]\n}}\n'
        with replacing(writable(path, Kind("CostTable.save", "a cost table", _is_cost_table))) as file:
            file.write(text.encode(errors="backslashreplace"))

    def __getitem__(self, name: str) -> Backend:
        return self._backends[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._backends)

    def __len__(self) -> int:
        return len(self._backends)

    def __repr__(self) -> str:
        return f"<CostTable: {', '.join(repr(backend)[1:-1] for backend in self.values()) or 'empty'}>"


def _is_cost_table(path: Path) -> bool:
    try:
        document = _decoded(head_of(path, _LARGEST_FILE + 1))
    except WorkbenchError:
        return False
    return isinstance(document, dict) and document.get("format") == FORMAT


def _backend_text(backend: Backend) -> str:
    def text(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, default=sorted)

    traits = {trait: getattr(backend, trait) for trait in ("name", *_OPTIONAL_FIELDS)}
    lines = "".join(f'      "{trait}": {text(value)},\n' for trait, value in traits.items() if value is not None)
    rows = ",".join(
        f"\n        {text({**key._asdict(), 'bytes': size, 'seconds': seconds})}"
        for key, records in sorted(backend.costs.items())
        for size, seconds in records.items()
    )
    return f'    {{\n{lines}      "costs": [{rows}\n      ]\n    }}'


def _decoded(content: bytes) -> Any:
    if len(content) > _LARGEST_FILE:
        raise WorkbenchError(f"It is larger than the limit of {byte_size(_LARGEST_FILE)}.")
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise WorkbenchError("It is empty.") from error
        found = error.doc[error.pos : error.pos + 30].partition("\n")[0].strip()
        raise WorkbenchError(
            f"It is not JSON at line {error.lineno}, column {error.colno}, at {quoted(found) if found else 'the end'}: "
            f"{error.msg}. JSON takes no comments, and no comma before a closing bracket."
        ) from error
    except UnicodeDecodeError as error:
        raise WorkbenchError("It is not UTF-8 text. Save it as UTF-8.") from error
    except (RecursionError, ValueError) as error:
        raise WorkbenchError("It is nested too deeply, or has a number that is too long.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise WorkbenchError(f"One of its objects has {quoted(repeated)} twice. Keep one.")
    return fields


def _parsed(document: Any) -> CostTable:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise WorkbenchError(f'It must be a JSON object with "format": "{FORMAT}".')
    version = document.get("version")
    if isinstance(version, bool) or version != VERSION:
        found = "no version" if version is None else f"version {version!r}"
        raise WorkbenchError(f'It has {found}, and this Workbench reads "version": {VERSION}.')
    _check_fields(document, "The file", ("format", "version", "backends"), ())
    return CostTable([_parsed_backend(entry, at) for at, entry in _numbered(document["backends"], '"backends"')])


def _parsed_backend(entry: Any, position: int) -> Backend:
    _check_fields(entry, f"Backend {position}", ("name", "costs"), _OPTIONAL_FIELDS)
    of = f"of the backend {quoted(str(entry['name']))}"
    costs: dict[CostKey, dict[int, float]] = {}
    for at, row in _numbered(entry["costs"], f'"costs" {of}'):
        _check_fields(row, f"Cost {at} {of}", ("op", "dtype", "bytes", "seconds"), ("broadcast",))
        given = row["op"], row["dtype"], row.get("broadcast", False)
        add_timing(costs, given, row["bytes"], row["seconds"], f"in cost {at} {of}")
    return Backend(entry["name"], costs=costs, **{trait: entry[trait] for trait in _OPTIONAL_FIELDS if trait in entry})


def _numbered(items: Any, what: str) -> Iterator[tuple[int, Any]]:
    if not isinstance(items, list):
        raise WorkbenchError(f"{what} must be a list, in square brackets.")
    return enumerate(items, start=1)


def _check_fields(entry: Any, what: str, required: Sequence[str], optional: Sequence[str]) -> None:
    """A mistyped field is refused: to pass over "broadcast": false would send nodes where they cannot run."""
    if not isinstance(entry, dict):
        raise WorkbenchError(f"{what} must be an object with {names(required)}.")
    known = (*required, *optional, "note")
    for field in entry:
        if field not in known:
            hint = suggestion(field.lower(), known) or f" It may have {names(known, most=12)}."
            raise WorkbenchError(f"{what} has the unknown field {quoted(field)}.{hint}")
    if missing := [field for field in required if field not in entry]:
        raise WorkbenchError(f"{what} lacks {names(missing)}.")
