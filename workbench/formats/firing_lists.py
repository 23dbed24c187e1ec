"""The order in which another runtime fired a model's nodes: a list of names, a text file, or onnxruntime's profile."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from workbench.errors import WorkbenchError
from workbench.formats.files import reading, user_path
from workbench.graph.graph import Graph
from workbench.graph.nesting import all_nodes, bodies_of
from workbench.graph.node import Node
from workbench.text import byte_size, count, listing, quoted, suggestion

Measured = dict[str, tuple[int, float, float]]
"""Node → its thread, from 0, and when it started and finished, in seconds."""

_MOST_BYTES = 2**30
_MOST_UNKNOWN_SHOWN = 3
_CELL = re.compile(r""""([^"]*)"|'([^']*)'|([^\s,;]+)""")


class _Names:
    """What other runtimes call the nodes of a graph. A name that stands for no firing gives the empty string."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        inner = [node.name for node in all_nodes(graph.nodes)[len(graph.nodes) :]]
        nodes = {**dict.fromkeys([*graph.sources, *inner], ""), **{name: name for name in graph.by_name}}
        tensors = {tensor: node.name for tensor, node in graph.writer.items()}  # Some call a node by its output.
        self._exact = tensors | nodes
        self._loose = _by_loose_name(tensors) | _by_loose_name(nodes)

    def get(self, name: str) -> str | None:
        return self._exact[name] if name in self._exact else self._loose.get(_loosely(name))

    def resolved(self, given: Sequence[str], what: str, advice: str = "") -> list[str]:
        meant = [self.get(name) for name in given]
        if unknown := list(dict.fromkeys(name for name, found in zip(given, meant, strict=True) if found is None)):
            shown = unknown[:_MOST_UNKNOWN_SHOWN]
            each = " ".join(f"There is no node {quoted(n)}.{suggestion(n, self._graph.by_name)}" for n in shown)
            raise WorkbenchError(f"{what} has {count(len(unknown), 'name')} that the graph lacks. {each}{advice}")
        if not any(meant):
            raise WorkbenchError(f"{what} names no node of the graph.")
        return [name or "" for name in meant]


def listed_order(graph: Graph, given: Iterable[Any]) -> list[str]:
    """`graph` has the nodes of both passes."""
    items = [item.name if isinstance(item, Node) else item for item in given]
    if wrong := [item for item in items if not isinstance(item, str)]:
        raise WorkbenchError(f"An order is a list of node names, and this one holds {wrong[0]!r}.")
    return list(filter(None, _Names(graph).resolved(items, "The order")))


def read_order(graph: Graph, source: object) -> tuple[list[str], Measured]:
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
        return _from_profile(graph, known, text, what)
    return list(filter(None, known.resolved(_names_in(text, known, what), what))), {}


def _names_in(text: str, known: _Names, what: str) -> list[str]:
    """One name a line, which may stand among other columns, or several names and nothing else."""
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):  # As JSON and Python print a list.
        text = text.strip()[1:-1]
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip(" \t,;")]
    rows = [(number, line) for number, line in lines if known.get(line) is not None or not line.startswith("#")]
    found: list[str] = []
    for number, line in rows:
        cells = [line] if known.get(line) is not None else [cell for m in _CELL.findall(line) if (cell := "".join(m))]
        named = [cell for cell in cells if known.get(cell) is not None]
        if len(rows) > 1 and not all(map(str.isdigit, named)):  # A line's number may be a tensor's name too.
            named = [cell for cell in named if not cell.isdigit()]
        if len(named) == len(cells) or len(rows) == 1:
            found += cells
        elif len(named) > 1:
            raise WorkbenchError(f"Line {number} of {what} could mean {listing(map(quoted, named))}. Keep one column.")
        elif named or number != rows[0][0] or not any(map(_is_a_heading, cells)):
            found += named or [max(cells, key=lambda cell: (not cell[0].isdigit(), len(cell)))]
    return found


def _is_a_heading(cell: str) -> bool:
    return _loosely(cell.lower()) in ("name", "node", "nodes", "node_name", "order", "schedule")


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
    try:
        events = json.loads(text)
        runs = [event["ts"] for event in events if event["name"] == "model_run"]
        kernels = [e for e in events if e["name"].endswith("_kernel_time") and e["ts"] >= max(runs, default=0)]
        kernels = _outermost(graph, sorted(kernels, key=lambda event: event["ts"]))
        given = [_named(graph, event, counted) for counted in [_counted(graph)] for event in kernels]
        threads = {thread: number for number, thread in enumerate(dict.fromkeys(event["tid"] for event in kernels))}
        starts = [(event["ts"] - kernels[0]["ts"]) / 1e6 for event in kernels]
        spans = [(threads[e["tid"]], at, at + e["dur"] / 1e6) for e, at in zip(kernels, starts, strict=True)]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise WorkbenchError(
            f"{what} is JSON, and no whole profile of onnxruntime. That is complete after session.end_profiling()."
        ) from error
    advice = (
        " If onnxruntime made those by fusing nodes, profile with graph_optimization_level = ORT_DISABLE_ALL, or save"
        " its graph with optimized_model_filepath and open that."
    )
    meant = known.resolved(given, what, advice)
    return list(filter(None, meant)), {name: span for name, span in zip(meant, spans, strict=True) if name}


def _outermost(graph: Graph, kernels: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """What fires inside an If, a Loop or a Scan lies within the time of that node, on its thread."""
    holders = {node.op for node in graph.nodes if bodies_of(node)}
    busy_until: dict[Any, float] = {}
    found = []
    for event in sorted(kernels, key=lambda event: (event["ts"], -event["dur"])) if holders else kernels:
        if event["ts"] + event["dur"] > busy_until.get(event["tid"], -1) or not holders:
            found.append(event)
            if event["args"]["op_name"] in holders:
                busy_until[event["tid"]] = event["ts"] + event["dur"]
    return found


def _counted(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op != "Constant"]


def _named(graph: Graph, event: Mapping[str, Any], counted: Sequence[Node]) -> str:
    """onnxruntime calls a node that has no name by its operator and its place among those that are no Constant."""
    name, op, at = (
        event["name"].removesuffix("_kernel_time"),
        event["args"]["op_name"],
        int(event["args"]["node_index"]),
    )
    return counted[at].name if name == f"{op}_{at}" and at < len(counted) and counted[at].op == op else str(name)
