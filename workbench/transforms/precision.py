"""`wb.with_precision`: a float32 graph in half precision, to see what that would lose."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np
import onnx

from workbench.arguments import one_or_several
from workbench.dims.dims import infer_dims
from workbench.dims.inference import Inference
from workbench.errors import WorkbenchError
from workbench.formats.onnx.save import means_the_same
from workbench.graph.dtypes import FLOAT32, HALF_PRECISION, DType, read_only, rounded, to_onnx
from workbench.graph.graph import Graph, require_graph
from workbench.graph.names import Namespace
from workbench.graph.nesting import bodies_of
from workbench.graph.node import OWN_DOMAIN, Node
from workbench.graph.order import topological
from workbench.graph.schemas import find_schema, schema_of
from workbench.ops.core.call import Info, Mismatch

_CAST_TAKES_BFLOAT16 = 13


def with_precision(graph: Graph, dtype: Any = "float16", *, keep: Iterable[str] = ()) -> Graph:
    """A copy of a float32 graph that computes in "float16" or "bfloat16". Names stay, so the two can be compared:

        wb.compare(wb.with_precision(graph, "float16"), graph, inputs)

    keep: names of nodes or operators that stay in float32, as do those for which ONNX has no such type.

    The inputs stay float32. Every node rounds its result, and sums within a node are kept in float32.
    """
    require_graph(graph, "with_precision")
    narrow = next((each for each in HALF_PRECISION if dtype in (each.name, each.type)), None)
    if narrow is None:
        raise WorkbenchError(f'with_precision takes "float16" or "bfloat16", not {dtype!r}.')
    operators = {node.op for node in graph.nodes}
    listed = one_or_several(keep)
    kept = {name if isinstance(name, str) and name in operators else graph.node(name).name for name in listed}
    return _Narrowing(graph, narrow, kept).result()


class _Narrowing:
    def __init__(self, graph: Graph, narrow: DType, kept: set[str]) -> None:
        self._graph, self._narrow = graph, narrow
        self._info, self._infer = infer_dims(graph)._shapes.info, Inference()
        self._names = Namespace([*graph.by_name, *graph.writer, *graph.sources, *graph.readers, *graph.outputs])
        self._versions: dict[tuple[str, DType], str] = {}
        self._nodes: dict[Node, Node] = {}  # Those that compute in the narrow type.
        self._wants: dict[Node, list[DType | None]] = {}  # For each input that was float32, what it has to be now.
        self._narrowed: set[str] = set()
        self._narrow_readers = Counter[str]()  # How many nodes read a tensor in the narrow type only.
        captured = {name for node in graph.nodes for name in node.captures}  # A body reads these by name.
        for node in reversed(topological(graph)):  # A constant is narrowed only if all its readers are.
            if {node.name, node.op} & kept or not captured.isdisjoint(node.outputs):
                continue
            if node.reads or all(map(self._all_want_narrow, node.outputs)):
                self._narrow_node(node)
        self._narrowed.update(name for name in graph.weights if self._all_want_narrow(name))

    def result(self) -> Graph:
        graph, narrowed = self._graph, self._narrowed
        if not narrowed:
            raise WorkbenchError(f"No node of this graph computes in float32 and can take {self._narrow} instead.")
        weights = {name: self._rounded(array) if name in narrowed else array for name, array in graph.weights.items()}
        declared = {
            name: replace(old, dtype=self._narrow) if name in narrowed else old for name, old in graph.declared.items()
        }
        return replace(
            graph,
            name=f"{graph.name} as {self._narrow}",
            nodes=tuple(each for node in graph.nodes for each in self._with_casts(node)),
            weights=MappingProxyType(weights),
            declared=MappingProxyType(declared),
        )

    def _all_want_narrow(self, name: str) -> bool:
        return 0 < self._narrow_readers[name] == len(self._graph.readers.get(name, ()))

    def _narrow_node(self, node: Node) -> None:
        infos = [self._info(name) if name else None for name in node.reads]
        outputs = [self._info(name) for name in node.outputs if name]
        dtypes = [info.dtype for info in (*infos, *outputs) if info]
        if bodies_of(node) or any(dtype is None for dtype in dtypes) or FLOAT32 not in dtypes:
            return
        if schema_of(node) is None and node.domain != OWN_DOMAIN:
            return
        attributes = self._attributes(node)
        newer = range(node.opset, onnx.defs.onnx_opset_version() + 1) if not node.domain else [node.opset]
        for opset in (opset for opset in newer if opset == node.opset or means_the_same(node, opset)):
            if (wants := self._wanted(node, opset, infos)) is None:
                continue
            changed = replace(node, opset=opset, attributes=attributes)
            given = [
                info and (Info(info.shape, want) if want == self._narrow else info)
                for info, want in zip(infos, wants, strict=True)
            ]
            try:
                results = self._infer(changed, given).outputs
            except Mismatch:
                continue
            self._nodes[node], self._wants[node] = changed, wants
            wide = {name for name, want in zip(node.reads, wants, strict=True) if want != self._narrow}
            self._narrow_readers.update(set(node.reads) - wide)
            for name, result in zip(node.outputs, results, strict=True):
                # A loop's state is typed by its first value, and inference leaves some outputs open.
                if name and self._info(name).dtype == FLOAT32 and result.dtype in (self._narrow, None):
                    self._narrowed.add(name)
            return

    def _wanted(self, node: Node, opset: int, infos: list[Info | None]) -> list[DType | None] | None:
        """None if this opset has no narrow form. An input of a fixed type, such as a Resize's scales, stays."""
        schema, wants = find_schema(node.op, opset, node.domain), list[DType | None]()
        for at, info in enumerate(infos):
            formal = schema and schema.input(at)
            takes = not (formal and formal.dtypes) or self._narrow in formal.dtypes
            wants.append(None if info is None or info.dtype != FLOAT32 else self._narrow if takes else FLOAT32)
        refuses = next((want for want in wants if want is not None), None) == FLOAT32
        makes = not schema or any(self._narrow in formal.dtypes for formal in schema.outputs) or self._narrow in wants
        return wants if makes and not refuses else None

    def _attributes(self, node: Node) -> Mapping[str, Any]:
        attributes = dict(node.attributes)
        if node.op == "ConstantOfShape":
            attributes.setdefault("value", np.zeros(1, FLOAT32))
        if node.op == "Constant" and (key := next(iter(attributes), "")) in ("value_float", "value_floats"):
            attributes = {"value": np.array(attributes[key], FLOAT32)}
        if getattr(attributes.get("value"), "dtype", None) == FLOAT32:
            attributes["value"] = self._rounded(attributes["value"])
        for key in ("to", "dtype"):
            if attributes.get(key) == to_onnx(FLOAT32):
                attributes[key] = to_onnx(self._narrow)
        return MappingProxyType(attributes)

    def _rounded(self, array: Any) -> Any:
        return read_only(rounded(array, self._narrow))

    def _with_casts(self, node: Node) -> Iterator[Node]:
        wants = self._wants.get(node) or [FLOAT32 if name in self._narrowed else None for name in node.reads]
        reads = list(node.reads)
        for at, (name, want) in enumerate(zip(node.reads, wants, strict=True)):
            if want is None or (want == self._narrow) == (name in self._narrowed):
                continue
            if (name, want) not in self._versions:
                cast = self._versions[name, want] = self._names.fresh(f"{name} as {want}")
                opset = max(self._graph.opsets.get("", node.opset), _CAST_TAKES_BFLOAT16 * (self._narrow != np.float16))
                yield Node(cast, "Cast", (name,), (cast,), {"to": to_onnx(want)}, "", opset, metadata=node.metadata)
            reads[at] = self._versions[name, want]
        yield replace(self._nodes.get(node, node), inputs=tuple(reads[: len(node.inputs)]))
