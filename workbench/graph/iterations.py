"""Iterations: which tensors have more than one, how many, and how one is addressed.

A *stream* gets a new value on every iteration. Every other tensor is *steady*: it has one value, however often it is
read.
"""

import re
from typing import NamedTuple, TypeAlias

from workbench.graph.graph import Graph, Shape
from workbench.graph.node import OWN_DOMAIN, Node
from workbench.graph.order import reachable
from workbench.text import printable

Value: TypeAlias = tuple[str, int]
"""A tensor and an iteration. The iteration of a steady tensor is 0."""

INNER_LOOP = "InnerLoop"
"""The operator of the node that holds a Builder's loop within another. It runs as a call of a function does."""


class Address(NamedTuple):
    """A place in a run, at any depth: a tensor's value, a node's firing, or one run of a node's body.

    scope: the run of a body that it lies in, or None in the outermost graph.
    iteration: which value, firing or run, from 0. It counts alike in a Builder's loop and in ONNX's Loop and Scan.
    """

    scope: "Address | None"
    name: str
    iteration: int = 0

    def __str__(self) -> str:
        return " › ".join(printable(link.name) + f"[{link.iteration}]" * (link.iteration > 0) for link in self.trail)

    @property
    def value(self) -> Value:
        """Within its scope."""
        return self.name, self.iteration

    @property
    def trail(self) -> "list[Address]":
        """The runs that it lies in, from the outside in, and then itself."""
        return [*self.scope.trail, self] if self.scope else [self]


def differentiated_iteration(gradient: Node) -> int:
    """Which firing of its forward node a gradient belongs to. In a loop its name says so, as in "add.grad[2]"."""
    mark = re.search(r"\.grad\[(\d+)\]\w*$", gradient.name)
    return int(mark[1]) if mark else 0


def stream_tensors(graph: Graph) -> set[str]:
    def passed_on(tensor: str) -> list[str]:
        return [name for node in graph.readers.get(tensor, ()) if _repeats(node, tensor) for name in node.outputs]

    starts = [name for node in graph.nodes if loop_role(node) in ("Pop", "Memorize") for name in node.outputs]
    return set(reachable(starts, passed_on)) - {""}


def loop_role(node: Node) -> str | None:
    """Pop, Memorize or Stack, for the nodes that decide for themselves how often they fire."""
    return node.op if node.domain == OWN_DOMAIN and node.op in ("Pop", "Memorize", "Stack") else None


def own_firings(node: Node, first_input: Shape | None) -> int | None:
    """How often a Pop, Memorize or Stack fires. None for a Pop whose rows are not known."""
    if node.op == "Pop":
        return first_input[0] if first_input and isinstance(first_input[0], int) else None
    return int(node.attributes["steps"] + 1 if node.op == "Memorize" else node.attributes["count"])


def _repeats(node: Node, stream: str) -> bool:
    if node.picks:
        return any(name == stream and index not in node.picks for index, name in enumerate(node.reads))
    return not node.is_own("Stack")
