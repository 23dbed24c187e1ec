"""Nodes that an exporter, an optimiser or a quantiser folds into the node before them.

The tensor that is left has either name, so its counterpart may lie a node or two further on.
"""

from collections.abc import Callable, Iterator

from workbench.graph.graph import Graph
from workbench.graph.node import Node

CLAMPS = frozenset({"Relu", "Clip"})

_FOLDED = CLAMPS | {"BatchNormalization", "LeakyRelu", "Sigmoid", "HardSigmoid", "Tanh"}
_MOST_FOLDED = 3
_CONVINCING = 6.0  # In dB, both outright and as a gain.


def only_reader(graph: Graph, name: str) -> Node | None:
    """A CastLike that takes only its type does not count."""
    readers = [node for node in graph.readers.get(name, ()) if node.op != "CastLike" or node.inputs[0] == name]
    return readers[0] if len(readers) == 1 and readers[0].inputs[:1] == (name,) and readers[0].outputs else None


def clamped(graph: Graph, name: str) -> str | None:
    """For a tensor that is only clamped, the result of that. ReLU6 may take two nodes, or three with a Where."""
    reader = only_reader(graph, name)
    if reader is None or reader.op not in (*CLAMPS, "Max"):
        return None
    after = {node.op: node for node in graph.readers.get(reader.outputs[0], ())}
    if after.keys() in ({"Min"}, {"GreaterOrEqual", "Where"}):
        reader = after.get("Min") or after["Where"]
    return reader.outputs[0]


def is_normalised(graph: Graph, name: str) -> bool:
    return getattr(only_reader(graph, name), "op", "") == "BatchNormalization"


def foldable(graph: Graph, name: str) -> Iterator[Node]:
    """The nodes after a tensor that could be folded into its writer, in order."""
    for _ in range(_MOST_FOLDED):
        if (reader := only_reader(graph, name)) is None or reader.op not in _FOLDED:
            return
        yield reader
        name = reader.outputs[0]


def has_folded(graph: Graph, name: str, unfolded: Graph, other: str) -> bool:
    """Whether in `unfolded` one name leads to the other, through a node that `graph` lacks after its tensor `name`."""
    own = [node.op for node in foldable(graph, name)][:1]
    for start, end in (name, other), (other, name):
        nodes = list(foldable(unfolded, start))
        if any(node.outputs[0] == end for node in nodes) and own != [nodes[0].op]:
            return True
    return False


def aligned(ours: Graph, theirs: Graph, name: str, other: str, sqnr: Callable[[str, str], float]) -> tuple[str, str]:
    """The two tensors, or a later one in place of either if only its graph has that node and the values show it."""
    mine, others = list(foldable(ours, name)), list(foldable(theirs, other))
    if [node.op for node in mine[:1]] == [node.op for node in others[:1]]:
        return name, other
    later = [*((node.outputs[0], other) for node in mine), *((name, node.outputs[0]) for node in others)]
    best = max(later, key=lambda pair: sqnr(*pair))
    return best if sqnr(*best) > max(sqnr(name, other), 0) + _CONVINCING else (name, other)
