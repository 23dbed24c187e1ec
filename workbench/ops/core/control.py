"""If, Loop, Scan and local functions have no kernel: the engine runs the graph inside them."""

from workbench.graph.node import Node
from workbench.graph.wiring import CONTROL_OPS
from workbench.ops.core import registry


def runs_inside(node: Node) -> bool:
    """A kernel that the user has registered for it goes first."""
    return (node.calls_function or (node.op in CONTROL_OPS and not node.domain)) and not registry.find(node).kernels
