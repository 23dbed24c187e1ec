"""Some nodes of a run as a graph that another runtime can take."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.graph.graph import Declaration, Graph
from workbench.graph.node import EMPTY, Node
from workbench.trace.trace import Trace


def standalone(trace: Trace, nodes: Iterable[Node], values: Mapping[str, Any] = EMPTY) -> Graph:
    """It has the weights that the run had, and declares the types that its tensors had. `values` stand in for some."""

    def value(name: str) -> Any:
        return values[name] if name in values else trace.value(name) if trace.iterations(name) else None

    part = trace.graph.subgraph(node.name for node in nodes)
    inputs = tuple(name for name in part.readers if name not in part.writer and name not in part.weights)
    declared = {name: old for name, old in part.declared.items() if old.container is not None}
    for name in (*inputs, *part.writer):
        if name not in declared and isinstance(array := value(name), np.ndarray):
            declared[name] = Declaration(array.shape if name in inputs else (None,) * array.ndim, array.dtype)
    weights = {name: value(name) for name in part.weights}
    return replace(part, inputs=inputs, weights=weights, declared=declared, listed_weights=frozenset())
