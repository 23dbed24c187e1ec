"""The order in which another runtime fired a model's nodes: a list of names, a text file, or onnxruntime's profile."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from workbench.errors import WorkbenchError
from workbench.formats.files import reading, user_path
from workbench.graph.graph import Graph
from workbench.graph.nesting import all_nodes
from workbench.graph.node import Node
from workbench.graph.order import children, topological
from workbench.text import byte_size, count, listing, quoted, suggestion

Measured = dict[str, tuple[int, float, float]]
"""Node → its thread, from 0, and when it started and finished, in seconds."""

_MOST_BYTES = 2**30
_MOST_UNKNOWN_SHOWN = 3
_CELL = re.compile(r""""([^"]*)"|'([^']*)'|`([^`]*)`|->|((?:(?!->)[^\s,;|])+)""")
_HOLDERS = ("If", "Loop", "Scan")
_IF_FUSED = (
    " If onnxruntime fused nodes, profile with graph_optimization_level = ORT_DISABLE_ALL. Or save its graph with"
    " optimized_model_filepath, and then profile and open that file."
)


class _Names:
    """What other runtimes call the nodes of a graph. A name that stands for no firing gives the empty string."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        inner = [node.name for node in all_nodes(graph.nodes)[len(graph.nodes) :]]
        nodes = {**dict.fromkeys(["", *graph.sources, *inner], ""), **{name: name for name in graph.by_name}}
        tensors = {tensor: node.name for tensor, node in graph.writer.items()}  # Some call a node by its output.
        self._exact = tensors | nodes
        self._loose = _by_loose_name(tensors) | _by_loose_name(nodes) | {"": None}

    def get(self, name: str) -> str | None:
        return self._exact[name] if name in self._exact else self._loose.get(_loosely(name))

    def resolved(self, given: Sequence[str], what: str, advice: str = "") -> list[str]:
        meant = [self.get(name) for name in given]
        if unknown := list(dict.fromkeys(name for name, found in zip(given, meant, strict=True) if found is None)):
            shown = unknown[:_MOST_UNKNOWN_SHOWN]
            each = " ".join(f"There is no node {quoted(n)}.{suggestion(n, self._graph.by_name)}" for n in shown)
            raise WorkbenchError(f"{what} has {count(len(unknown), 'name')} that the graph lacks. {each}{advice}")
        if not any(meant):
            raise WorkbenchError(f"{what} names no node of the graph.{advice}")
        return [name or "" for name in meant]


def listed_order(graph: Graph, given: Iterable[Any]) -> list[str]:
    """`graph` has the nodes of both passes."""
    items = [item.name if isinstance(item, Node) else item for item in given]
    if wrong := [item for item in items if not isinstance(item, str)]:
        raise WorkbenchError(f"An order is a list of node names, and this one holds {wrong[0]!r}.")
    return _Names(graph).resolved(items, "The order")


def read_order(graph: Graph, forward: Graph, source: object) -> tuple[list[str], Measured]:
    """`graph` has the nodes of both passes. A profile is of the `forward` one."""
    path = user_path(source, "order")
    with reading(path):
        if (size := path.stat().st_size) > _MOST_BYTES:
            raise WorkbenchError(f"{quoted(str(path))} is {byte_size(size)}, and an order may be 1 GiB at the most.")
        content = path.read_bytes()
    what, known = quoted(str(path)), _Names(graph)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise WorkbenchError(f"{what} is no list of node names: it is not UTF-8 or UTF-16 text.") from error
    if re.match(r'\s*(\[\s*\{|\{\s*")', text):
        return _from_profile(forward, known, text, what)
    return known.resolved(_names_in(text, known, what), what), {}


def _names_in(text: str, known: _Names, what: str) -> list[str]:
    """One name a line, which may stand among other columns, or several names and nothing else."""
    if re.fullmatch(r"""\[.*\]|\(["'].*\)""", text.strip(), re.DOTALL):  # As JSON and Python print a list.
        text = text.strip()[1:-1]
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip(" \t,;")]
    rows = {at: _cells(line, known) for at, line in lines if known.get(line) is not None or not line.startswith("#")}
    rows = {number: cells for number, cells in rows.items() if cells}
    named = {number: _names_among(cells, known) for number, cells in rows.items()}
    if len(rows) == 1 or any(len(named[number]) == len(cells) > 1 for number, cells in rows.items()):
        return [cell for cells in rows.values() for cell in cells]
    found: list[str] = []
    for number, cells in rows.items():
        if len(named[number]) > 1:
            choices = listing(map(quoted, named[number]))
            raise WorkbenchError(f"Line {number} of {what} could mean {choices}. Keep one column.")
        if named[number] or found or not any(map(_is_a_heading, cells)):
            found += named[number] or [max(cells, key=lambda cell: (not cell[0].isdigit(), len(cell)))]
    return found


def _cells(line: str, known: _Names) -> list[str]:
    """Without the arrows, dashes and colons between them."""
    if known.get(line) is not None:
        return [line]
    cells = ("".join(quotes) or bare.removesuffix(":") for *quotes, bare in _CELL.findall(line.partition(" # ")[0]))
    return [cell for cell in cells if re.search(r"\w", cell) or known.get(cell)]


def _names_among(cells: Sequence[str], known: _Names) -> list[str]:
    """A line's number may be a tensor's name too."""
    named = [cell for cell in cells if known.get(cell) is not None]
    return [cell for cell in named if not cell.isdigit()] or named


def _is_a_heading(cell: str) -> bool:
    return _loosely(cell.lower()) in ("name", "node", "nodes", "node_name", "layer", "order", "schedule")


def _loosely(name: str) -> str:
    """Code generators write _ for whatever is no letter or digit."""
    return re.sub(r"\W", "_", name).lstrip("_")


def _by_loose_name(meanings: Mapping[str, str]) -> dict[str, str | None]:
    """None where two names become one."""
    found: dict[str, str | None] = {}
    for name, meant in meanings.items():
        key = _loosely(name)
        found[key] = meant if found.get(key, meant) == meant else None
    return found


def _from_profile(graph: Graph, known: _Names, text: str, what: str) -> tuple[list[str], Measured]:
    """Of the last run in it, which is the one that is warm."""
    counted = [node for node in graph.nodes if node.op != "Constant"]
    try:
        events = json.loads(text)
        runs = [event["ts"] for event in events if event["name"] == "model_run"]
        kernels = [e for e in events if e["name"].endswith("_kernel_time") and e["ts"] >= max(runs, default=0)]
        kernels = _outermost(kernels)
        given = [_named(event, counted, known) for event in kernels]
        threads = {thread: number for number, thread in enumerate(dict.fromkeys(event["tid"] for event in kernels))}
        starts = [(event["ts"] - kernels[0]["ts"]) / 1e6 for event in kernels]
        spans = [(threads[e["tid"]], at, at + e["dur"] / 1e6) for e, at in zip(kernels, starts, strict=True)]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise WorkbenchError(
            f"{what} is JSON, and no whole profile of onnxruntime. That is complete after session.end_profiling()."
        ) from error
    meant = known.resolved(given, what, _IF_FUSED) if any(given) or not given else given
    measured = {name: span for name, span in zip(meant, spans, strict=True) if name}
    lacking = [node for node in counted if node.name not in measured]
    if all(given):  # Even with optimisation off, Casts go that change nothing, or that float16 makes needless.
        return _filled_in(graph, meant, [node for node in lacking if node.op in ("Cast", "CastLike")]), measured
    if fused := [node.title for node in lacking if node.op != "Cast" and not _may_be_inlined(node)]:
        raise WorkbenchError(f"{what} has nodes that the graph lacks, in place of {listing(fused)}.{_IF_FUSED}")
    return _filled_in(graph, meant, lacking), measured


def _outermost(kernels: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """In order. What fires inside an If, a Loop or a Scan lies within the time of that node, on its thread."""
    busy_until: dict[Any, float] = {}
    found = []
    for event in sorted(kernels, key=lambda event: (event["ts"], event["args"]["op_name"] not in _HOLDERS)):
        if event["ts"] + event["dur"] > busy_until.get(event["tid"], -1):
            found.append(event)
            if event["args"]["op_name"] in _HOLDERS:
                busy_until[event["tid"]] = event["ts"] + event["dur"]
    return found


def _named(event: Mapping[str, Any], counted: Sequence[Node], known: _Names) -> str:
    """Empty for a node of onnxruntime's own making. It numbers those after the file's, not counting Constants.

    A node that has no name is called by its operator and its number.
    """
    name, op = str(event["name"].removesuffix("_kernel_time")), event["args"]["op_name"]
    number = int(event["args"]["node_index"])
    if number >= len(counted):
        return "" if name == f"{op}_{number}" or not known.get(name) else name
    return counted[number].name if name == f"{op}_{number}" and counted[number].op == op else name


def _may_be_inlined(node: Node) -> bool:
    """Even with optimisation off, onnxruntime inlines a function, and an operator that ONNX defines by one."""
    schema: Any = onnx.defs.get_schema(node.op, node.domain) if onnx.defs.has(node.op, node.domain) else None
    return node.calls_function or bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _filled_in(graph: Graph, listed: Sequence[str], lacking: Sequence[Node]) -> list[str]:
    """With each of the lacking nodes just before its first reader.

    The parts of an inlined node need not wait for all of its inputs. Here it is one firing, so their writers move up.
    """
    places = {name: place for place, name in reversed(list(enumerate(listed)))}
    entries, moved, before = [*listed, ""], set(lacking), dict[int, list[str]]()
    for node in reversed(topological(graph)):
        readers = (each for each in children(graph, node) if node in moved or each in moved)
        due = min((places.get(each.name, len(listed)) for each in readers), default=len(listed))
        if places.get(node.name, -1) >= due:
            entries[places[node.name]] = ""
            moved.add(node)
        if node in moved:
            places[node.name] = due
            before.setdefault(due, []).append(node.name)
    return [name for place, entry in enumerate(entries) for name in (*before.get(place, [])[::-1], entry)]
