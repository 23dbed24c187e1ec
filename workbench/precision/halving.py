"""`wb.with_precision`: a float32 graph in half precision, to see what that would lose."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import repeat
from types import MappingProxyType
from typing import Any

import numpy as np
import onnx

from workbench.compare.causes import module_of
from workbench.dims.dims import infer_dims
from workbench.dims.inference import Inference
from workbench.dims.shapes import Shapes
from workbench.errors import WorkbenchError, WorkbenchWarning, one_or_several
from workbench.formats.onnx.load import GraphOrPath, as_graph
from workbench.formats.onnx.lowering import means_the_same
from workbench.graph.dtypes import FLOAT32, HALF_PRECISION, INT64, DType, read_only, rounded, to_onnx
from workbench.graph.graph import Declaration, Graph
from workbench.graph.names import Namespace
from workbench.graph.nesting import bodies_of, checked_extent
from workbench.graph.node import EMPTY, OWN_DOMAIN, Node
from workbench.graph.order import reachable, topological
from workbench.graph.protos import node_proto
from workbench.graph.schemas import find_schema, schema_of
from workbench.graph.wiring import Miswired, Wiring, wirings
from workbench.limits import DEFAULT_LIMITS
from workbench.ops.core.call import UNKNOWN, Info, Mismatch
from workbench.ops.core.registry import runs_inside
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.text import listing, quoted, suggestion
from workbench.trace.trace import Trace

_CAST_TAKES_A_NUMBER = 6  # The opsets from which a Cast does.
_CAST_TAKES_BFLOAT16 = 13


def with_precision(graph: GraphOrPath, dtype: Any = "float16", *, keep: Any = (), inputs: Any = None) -> Graph:
    """A copy of a float32 graph that computes in "float16" or "bfloat16". Names stay, so the two can be compared:

        wb.compare(wb.with_precision(graph, "float16"), graph, inputs)

    keep: what stays in float32: names of nodes, operators or PyTorch modules ("encoder.layer.0"), or patterns for the
        names of nodes and modules ("*LayerNorm*", or a compiled regular expression).
    inputs: if only a run can tell some tensor's dtype, the graph runs once on these, or else on generated ones.

    The inputs stay float32. Every node rounds its result, also inside an If, a Loop, a Scan or a function, and sums
    within a node are kept in float32. An operator that has no such type computes in float32, between Casts.
    """
    graph = as_graph(graph, "with_precision")
    checked_extent(graph)
    narrow = next((each for each in HALF_PRECISION if dtype in (each.name, each.type)), None)
    if narrow is None:
        raise WorkbenchError(f'with_precision takes "float16" or "bfloat16", not {dtype!r}.')
    graphs = reachable([graph], lambda outer: (body for node in outer.nodes for body in bodies_of(node)))
    kept = _named_by(one_or_several(keep), [node for each in graphs for node in each.nodes])
    taken = (
        name for each in graphs for name in (*each.by_name, *each.writer, *each.sources, *each.readers, *each.outputs)
    )
    conversion = _Conversion(narrow, Namespace(taken), graph.opsets.get("", 1))

    def runs() -> list[Trace]:
        with suppress(WorkbenchError) if inputs is None else nullcontext():
            return [run_job(Job.of(graph, inputs, False, None, None, DEFAULT_LIMITS))]
        return []

    narrowing = _Narrowing(graph, infer_dims(graph).shapes, cache(runs), conversion, kept)
    result = narrowing.result()
    if not conversion.has_narrowed:
        raise WorkbenchError(f"No node of this graph computes in float32 and can take {narrow} instead.")
    if conversion.untyped:
        warnings.warn(
            f"with_precision left {listing(conversion.untyped, most=4)} as they were, since not all their dtypes are "
            "known. Pass inputs= on which they run.",
            WorkbenchWarning,
            stacklevel=2,
        )
    return replace(result, name=f"{graph.name} as {narrow}", functions=(*graph.functions, *conversion.functions))


def _named_by(wanted: Iterable[Any], nodes: list[Node]) -> set[str]:
    """The names of nodes and operators. A name is taken as it stands before it is taken for a pattern."""
    known = {name for node in nodes for name in (node.name, node.op)}
    members: dict[str, set[str]] = {}
    for node in nodes:
        parts = (module_of(node) or "").split(".")
        for name in (node.name, *(".".join(parts[:depth]) for depth in range(1, len(parts) + 1))):
            members.setdefault(name, set()).add(node.name)
    members.pop("", None)
    kept = set[str]()
    for entry in wanted:
        if isinstance(entry, re.Pattern):
            text, found = entry.pattern, [members[name] for name in members if entry.search(name)]
        elif (text := str(getattr(entry, "name", entry))) in known:
            found = [{text}]
        elif (module := text.strip("/").replace("/", ".")) in members:
            found = [members[module]]
        else:
            found = [members[name] for name in members if fnmatchcase(name, text)]
        if not found:
            hint = suggestion(text, [*known, *members])
            raise WorkbenchError(f"No node, operator or module of the graph matches {quoted(text)}.{hint}")
        kept.update(*found)
    return kept


@dataclass
class _Conversion:
    """What a graph and the graphs inside it share."""

    narrow: DType
    names: Namespace
    opset: int
    has_narrowed: bool = False
    untyped: list[str] = field(default_factory=list)  # The titles of the nodes whose dtypes could not be found.
    functions: list[onnx.FunctionProto] = field(default_factory=list)  # The converted ones, for saving.


class _Narrowing:
    """One graph. `runs` gives traces of it, for the dtypes that `shapes` lacks.

    A body takes and gives what it did before, except for the outer tensors that it reads, which are `narrowed`.
    """

    def __init__(
        self,
        graph: Graph,
        shapes: Shapes,
        runs: Callable[[], list[Trace]],
        conversion: _Conversion,
        kept: set[str],
        narrowed: Iterable[str] = (),
    ) -> None:
        self._graph, self._shapes, self._runs, self._conversion, self._kept = graph, shapes, runs, conversion, kept
        self._narrow, self._infer = conversion.narrow, Inference()
        self._info = cache(self._find_info)
        self._nodes: dict[Node, Node] = {}  # Those that compute in the narrow type.
        self._wants: dict[Node, list[DType | None]] = {}  # For each input that was float32, what it has to be now.
        self._between_casts: set[Node] = set()
        self._narrowed = set(narrowed)
        self._narrow_readers = Counter[str]()  # How many nodes read a tensor in the narrow type only.
        self._versions: dict[tuple[str, DType], str] = {}
        self._written: list[Node] = []
        # A vendor's operator may hold a graph too, and what that reads by name has to stay as it is.
        pinned = {name for node in graph.nodes if not runs_inside(node) for name in node.captures}
        for node in reversed(topological(graph)):  # A constant is narrowed only if all its readers are.
            is_wanted = node.reads or all(map(self._all_want_narrow, node.outputs))
            if not (self._keeps(node) or runs_inside(node)) and is_wanted and pinned.isdisjoint(node.outputs):
                self._convert(node)
        self._narrowed.update(name for name in graph.weights if self._all_want_narrow(name))
        conversion.has_narrowed |= bool(self._narrowed)

    def result(self, *, as_body: bool = False) -> Graph:
        graph, narrowed = self._graph, self._narrowed
        for node in graph.nodes:
            self._write(node)
        weights = {name: self._rounded(array) if name in narrowed else array for name, array in graph.weights.items()}
        declared = {
            name: replace(old, dtype=self._narrow) if name in narrowed else old for name, old in graph.declared.items()
        }
        outputs = list(graph.outputs)
        for at, (label, tensor) in enumerate(zip(graph.outputs, graph.output_tensors, strict=True)):
            if as_body and tensor in narrowed:
                outputs[at] = self._cast(tensor, FLOAT32)
                declared[outputs[at]] = replace(graph.declared.get(label, Declaration()), dtype=FLOAT32)
        return replace(
            graph,
            nodes=tuple(self._written),
            outputs=tuple(outputs),
            aliases={label: tensor for label, tensor in graph.aliases.items() if label in outputs},
            weights=MappingProxyType(weights),
            declared=MappingProxyType(declared),
        )

    def _keeps(self, node: Node) -> bool:
        return node.name in self._kept or node.op in self._kept

    def _all_want_narrow(self, name: str) -> bool:
        return 0 < self._narrow_readers[name] == len(self._graph.readers.get(name, ()))

    def _find_info(self, name: str) -> Info | None:
        """None if nothing tells its dtype. The Info of a sequence is empty."""
        if (info := self._shapes.info(name)).dtype is not None:
            return info
        declared = self._graph.declared.get(name, Declaration())
        if declared.dtype is not None or declared.container is not None:
            return Info(None, None if declared.container else declared.dtype)
        seen = (
            Info.of(run.value(name))._replace(shape=None, value=None) for run in self._runs() if run.iterations(name)
        )
        return next(seen, None)

    def _convert(self, node: Node) -> None:
        infos = [self._info(name) for name in (*node.reads, *node.outputs) if name]
        dtypes = [info.dtype for info in infos if info]
        if len(dtypes) < len(infos) or bodies_of(node):
            self._conversion.untyped.insert(0, node.title)
        elif FLOAT32 in dtypes:
            is_foreign = schema_of(node) is None and node.domain != OWN_DOMAIN
            if is_foreign or any(dtype is None for dtype in dtypes) or not self._narrow_node(node):
                self._between_casts.add(node)
                self._narrowed.update(filter(self._is_float32, node.outputs))
                if is_foreign:  # ONNX's own may have operands that are never narrow, such as a threshold.
                    self._wants[node] = [self._narrow if self._is_float32(name) else None for name in node.reads]
                    self._narrow_readers.update(set(filter(self._is_float32, node.reads)))

    def _is_float32(self, name: str) -> bool:
        return bool(name and (info := self._info(name)) and info.dtype is not None and info.dtype == FLOAT32)

    def _narrow_node(self, node: Node) -> bool:
        """False if no opset has a narrow form of it."""
        infos = [self._info(name) if name else None for name in node.reads]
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
                if self._is_float32(name) and result.dtype in (self._narrow, None):
                    self._narrowed.add(name)
            return True
        return False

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

    def _write(self, node: Node) -> None:
        inputs = list(node.inputs)
        for at, (name, want) in enumerate(zip(inputs, self._wants.get(node) or repeat(None), strict=False)):
            if want is not None and want == self._narrow:
                inputs[at] = name if name in self._narrowed else self._cast(name, self._narrow)
                if node in self._between_casts:
                    inputs[at] = self._cast(inputs[at], FLOAT32)
            elif name in self._narrowed:
                inputs[at] = self._cast(name, FLOAT32)
        written = replace(self._nodes.get(node, node), inputs=tuple(inputs))
        results = [name for name in node.outputs if name in self._narrowed] if node in self._between_casts else []
        wide = {name: self._conversion.names.fresh(f"{name} before rounding") for name in results}
        written = replace(written, outputs=tuple(wide.get(name, name) for name in node.outputs))
        self._written.append(self._with_narrow_bodies(node, written) if runs_inside(node) else written)
        for name in results:
            self._write_cast(
                self._conversion.names.fresh(f"{node.name} as {self._narrow}"), wide[name], name, self._narrow
            )

    def _cast(self, name: str, dtype: DType) -> str:
        if (name, dtype) not in self._versions:
            cast = self._versions[name, dtype] = self._conversion.names.fresh(f"{name} as {dtype}")
            self._write_cast(cast, name, cast, dtype)
        return self._versions[name, dtype]

    def _write_cast(self, name: str, source: str, result: str, dtype: DType) -> None:
        opset = max(
            self._conversion.opset, _CAST_TAKES_BFLOAT16 if self._narrow != np.float16 else _CAST_TAKES_A_NUMBER
        )
        beside = self._graph.writer.get(result) or next(iter(self._graph.readers.get(source, ())), None)
        metadata = beside.metadata if beside else EMPTY  # It puts the Cast in the same group of the drawing.
        self._written.append(
            Node(name, "Cast", (source,), (result,), {"to": to_onnx(dtype)}, "", opset, metadata=metadata)
        )

    def _with_narrow_bodies(self, node: Node, written: Node) -> Node:
        try:
            bodies = {wiring.body: self._narrow_body(node, wiring) for wiring in wirings(node)}
        except Miswired:  # A run says what is wrong with it.
            return written
        if not node.calls_function:
            attributes = {key: bodies[old] if isinstance(old, Graph) else old for key, old in node.attributes.items()}
            return replace(written, attributes=MappingProxyType(attributes))
        # Other calls may keep the function as it is, so this one gets its own, with the attributes filled in.
        [body], name = bodies.values(), self._conversion.names.fresh(f"{node.op}_{self._narrow}")
        opsets = {part.domain: part.opset for part in sorted(body.nodes, key=lambda part: part.opset)}
        imports = [onnx.helper.make_opsetid(*entry) for entry in {**body.opsets, **opsets}.items()]
        parts = [node_proto(part) for part in body.nodes]
        self._conversion.functions.append(
            onnx.helper.make_function(node.domain, name, body.inputs, body.outputs, parts, imports)
        )
        inputs = tuple(filter(None, written.inputs))
        return replace(written, op=name, overload="", inputs=inputs, attributes=EMPTY, body=body)

    def _narrow_body(self, node: Node, wiring: Wiring) -> Graph:
        body = wiring.body
        positions = {**wiring.fixed, **wiring.states, **{rows.tensor: rows.position for rows in wiring.sliced}}
        given = {name: Info(None, (self._info(node.reads[at]) or UNKNOWN).dtype) for name, at in positions.items()}
        given |= {wiring.counter: Info(None, INT64), wiring.condition[0]: Info(None, np.dtype(bool))}
        given |= {name: Info.of(array) for name, array in body.weights.items()}

        def runs() -> list[Trace]:
            counts = ((run, run.iterations_inside(node.name)) for run in self._runs())
            ends = (run.inside(node.name, at) for run, count in counts if count for at in {0, count - 1})
            return [inside for inside in ends if inside.graph is body]

        kept = {part.name for part in body.nodes} if self._keeps(node) else self._kept
        shapes = Shapes(body, given, DEFAULT_LIMITS)
        narrowed = self._narrowed.intersection(body.captured)
        return _Narrowing(body, shapes, cache(runs), self._conversion, kept, narrowed).result(as_body=True)
