"""A plan as it was decided when the trace was made. No rule runs again: it may have changed, or be the user's own."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from workbench.dims.axes import AxisNames
from workbench.dims.dims import Dims
from workbench.dims.shapes import Shapes
from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.graph.order import topological
from workbench.ops.core.call import Call, Info
from workbench.trace.file.records import Typed
from workbench.trace.plan import Plan


def saved_plan(content: Mapping[str, Any]) -> Plan:
    plan = Plan(_SavedDims(content), content["backward"], content["limits"])
    vars(plan)["streams"] = set(content["streams"])
    return plan


def _info(typed: Typed) -> Info:
    value = None if typed.elements is None else np.array(typed.elements, typed.dtype).reshape(typed.shape)  # type: ignore[arg-type]
    return Info(typed.shape, typed.dtype, value)


class _SavedDims(Dims):
    def __init__(self, content: Mapping[str, Any]) -> None:
        self.graph = content["graph"]
        self.shapes = _SavedShapes(self.graph, content["tensors"], content["faults"])
        self.names = _SavedNames(content["tensors"])
        self._findings = list(content["findings"])
        vars(self)["events"] = content["events"]


class _SavedShapes(Shapes):
    def __init__(self, graph: Graph, tensors: Mapping[str, Typed], faults: Mapping[str, Any]) -> None:
        self.graph = graph
        self.infos = {name: _info(typed) for name, typed in tensors.items()}
        self.faults = {graph.by_name[name]: fault for name, fault in faults.items()}

    @cached_property
    def calls(self) -> dict[Node, Call]:  # type: ignore[override]
        return {
            node: Call(
                node, [self.info(name) if name else None for name in node.reads], [*map(self.info, node.outputs)]
            )
            for node in topological(self.graph)
        }


class _SavedNames(AxisNames):
    def __init__(self, tensors: Mapping[str, Typed]) -> None:
        self._axes = {name: typed.axes for name, typed in tensors.items()}

    def of(self, tensor: str) -> tuple[str | None, ...] | None:
        return self._axes.get(tensor)
