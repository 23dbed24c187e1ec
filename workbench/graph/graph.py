"""The Graph: nodes, the tensors between them, and the weights."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

from workbench.display import Displayable
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.graph.dtypes import Array, DType
from workbench.graph.node import EMPTY, Node, as_plain_data
from workbench.text import byte_size, count, names, quoted, suggestion

T = TypeVar("T")

Dim: TypeAlias = int | str | None
"""A size, the name of a dynamic axis, or unknown."""
Shape: TypeAlias = tuple[Dim, ...]


@dataclass(frozen=True, slots=True)
class Declaration:
    """What the file or the Builder says about a tensor. Any part may be unknown."""

    shape: Shape | None = None
    dtype: DType | None = None
    axes: tuple[str | None, ...] | None = None
    container: Any = None  # The onnx.TypeProto of a sequence, optional or map.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Graph(Displayable):
    """An immutable model, made by `wb.load` or a `wb.Builder`. It may be wrong; running it says how.

    name: the file's or the Builder's name.
    nodes: in the file's order, each with `.name`, `.op`, `.inputs`, `.outputs` and `.attributes`.
    inputs, outputs: their names.
    weights: name → read-only array, for parameters and constants.
    parameters: the names of the weights that get gradients.
    """

    name: str = "graph"
    nodes: tuple[Node, ...] = ()
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    weights: Mapping[str, Array] = field(default_factory=lambda: EMPTY)
    # The rest is internal.
    constants: frozenset[str] = frozenset()  # Weights that are not parameters.
    declared: Mapping[str, Declaration] = field(default_factory=lambda: EMPTY)
    aliases: Mapping[str, str] = field(default_factory=lambda: EMPTY)  # Output name → its tensor, where they differ.
    unreadable: Mapping[str, str] = field(default_factory=lambda: EMPTY)  # Weight → why it could not be loaded.
    cuts: Mapping[str, "Graph"] = field(default_factory=lambda: EMPTY)  # Input → the graph that it was cut from.
    opsets: Mapping[str, int] = field(default_factory=lambda: EMPTY)
    functions: tuple[Any, ...] = ()  # The file's local functions, as onnx.FunctionProto.
    header: Any = None  # The file's onnx.ModelProto with only its versions, descriptions, metadata and value_info.
    listed_weights: frozenset[str] = frozenset()  # Weights that the file also lists as inputs.
    files: tuple[Path, ...] = ()  # Those that it was loaded from, which nothing made from it may replace.
    findings: tuple[Finding, ...] = ()  # What was found as it was made. Every run of it reports them.
    captured: tuple[str, ...] = ()  # In a branch or loop body: the last inputs, which are outer tensors.
    nested: bool = False  # It is a body in a file. Its declared shapes bind nothing: a loop's state may grow.

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(name for name in self.weights if name not in self.constants)

    @cached_property
    def by_name(self) -> Mapping[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def sources(self) -> Mapping[str, None]:
        """The tensors that come from outside the nodes, as an ordered set."""
        return dict.fromkeys((*self.inputs, *self.weights, *self.unreadable))

    @cached_property
    def writer(self) -> Mapping[str, Node]:
        """Tensor → the node that writes it. Of two writers the first counts; the second is a finding."""
        writers = {name: node for node in reversed(self.nodes) for name in node.outputs}
        for name in ("", *self.sources):
            writers.pop(name, None)
        return writers

    @cached_property
    def readers(self) -> Mapping[str, list[Node]]:
        readers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                readers.setdefault(name, []).append(node)
        readers.pop("", None)
        return readers

    @cached_property
    def output_tensors(self) -> tuple[str, ...]:
        return tuple(self.aliases.get(name, name) for name in self.outputs)

    def node(self, name: str) -> Node:
        """The node of that name."""
        name = getattr(name, "name", name)
        if not isinstance(name, str) or name not in self.by_name:
            raise WorkbenchError(f"The graph has no node {quoted(str(name))}.{self._hint(str(name), self.by_name)}")
        return self.by_name[name]

    def tensor(self, name: str) -> str:
        """The tensor that a user means by a name: a tensor's, an output's, or that of a node with one output."""
        name = str(getattr(name, "name", name))
        name = self.aliases.get(name, name)
        if name in self.writer or name in self.sources or name in self.readers or name in self.outputs:
            return name
        if node := self.by_name.get(name):
            outputs = [output for output in node.outputs if output]
            if len(outputs) == 1:
                return outputs[0]
            raise WorkbenchError(f"{node.title} is a node. Name one of its outputs: {names(outputs)}.")
        known = [*self.writer, *self.sources, *self.aliases]
        raise WorkbenchError(f"The graph has no tensor {quoted(name)}.{self._hint(name, known)}")

    def _hint(self, name: str, known: Iterable[str]) -> str:
        """For a name that the graph lacks: the node that it lies in, or else the closest name."""
        around = self._nodes_around(name)
        calls = "".join(f".inside({quoted(node.name)})" for node in around)
        return f" It is inside {around[0].title}: see trace{calls}." if around else suggestion(name, known)

    def _nodes_around(self, name: str) -> list[Node]:
        """From the outside in."""
        for node in self.nodes:
            for body in [node.body] if node.calls_function else node.attributes.values():
                if isinstance(body, Graph) and (name in body.writer or name in body.sources or name in body.by_name):
                    return [node]
                if isinstance(body, Graph) and (deeper := body._nodes_around(name)):
                    return [node, *deeper]
        return []

    def source_title(self, tensor: str) -> str:
        """How a message names a tensor that no node writes."""
        role = "input" if tensor in self.inputs else "constant" if tensor in self.constants else "weight"
        return f"{role} {quoted(tensor)}"

    def subgraph(self, node_names: Iterable[str]) -> "Graph":
        """The graph of these nodes alone, with their weights.

        An edge that is cut becomes an input that is never generated: feed it by its tensor's name.
        """
        several = isinstance(node_names, Iterable) and not isinstance(node_names, str)
        chosen = {self.node(name) for name in (node_names if several else [node_names])}  # type: ignore[arg-type]
        nodes = tuple(node for node in self.nodes if node in chosen)
        read = dict.fromkeys(name for node in nodes for name in node.reads)
        cuts = {name: self for name in read if name in self.writer and self.writer[name] not in chosen}
        cuts |= {name: whole for name, whole in self.cuts.items() if name in read}
        labels = dict(zip(self.output_tensors, self.outputs, strict=True))
        outputs = [
            labels.get(name, name)
            for node in nodes
            for name in filter(None, node.outputs)
            if name in labels or name not in read or not chosen.issuperset(self.readers[name])
        ]
        return replace(
            self,
            nodes=nodes,
            inputs=tuple(dict.fromkeys([*(name for name in self.inputs if name in read), *cuts])),
            outputs=tuple(outputs),
            weights=MappingProxyType({name: array for name, array in self.weights.items() if name in read}),
            aliases={label: self.aliases[label] for label in outputs if label in self.aliases},
            unreadable={name: reason for name, reason in self.unreadable.items() if name in read},
            cuts=cuts,
            findings=tuple(f for f in self.findings if f.node is None or self.by_name.get(f.node) in chosen),
        )

    def __deepcopy__(self, memo: object) -> "Graph":
        return self  # It never changes.

    def __copy__(self) -> "Graph":
        return self

    def __reduce__(self) -> Any:
        return as_plain_data(self)

    def __repr__(self) -> str:
        size = sum(getattr(weight, "nbytes", 0) for weight in self.weights.values())
        return (
            f"<Graph {quoted(self.name)}: {count(len(self.nodes), 'node')}, {byte_size(size)} of weights; "
            f"inputs {names(self.inputs) or 'none'}; outputs {names(self.outputs) or 'none'}>"
        )


def derived(compute: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """As `cached_property`, for a function of a graph that is written elsewhere.

    The result is hung on the graph, as a table beside it would keep alive a graph that its result points to. It is no
    field, so it is left out when the graph is changed, saved or sent.
    """
    key = f"{compute.__module__}.{compute.__name__}"

    @wraps(compute)
    def once(graph: Graph) -> T:
        known: dict[str, T] = vars(graph)
        return known[key] if key in known else known.setdefault(key, compute(graph))

    return once


def require_graph(graph: object, function: str) -> None:
    if not isinstance(graph, Graph):
        raise WorkbenchError(
            f"{function} takes a graph, not {type(graph).__name__}. Make one with wb.load or a Builder's build()."
        )


def parsed_shape(name: str, shape: Any) -> Shape:
    """The shape that a user gave for the tensor of that name."""
    try:
        if isinstance(shape, str):  # ("batch") lacks its comma.
            raise TypeError
        sizes = tuple(size if size is None or isinstance(size, str) else operator.index(size) for size in shape)
    except TypeError as error:
        raise WorkbenchError(f"The shape of {quoted(name)} must be a tuple of sizes, not {shape!r}.") from error
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise WorkbenchError(f"The shape of {quoted(name)} has a negative size. Name a dynamic axis, or use None.")
    return sizes
