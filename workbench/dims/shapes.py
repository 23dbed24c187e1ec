"""Carrying shapes and dtypes from the inputs to every tensor."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from workbench.dims.body_shapes import outputs_from_inside
from workbench.dims.inference import Inference
from workbench.dims.mismatches import explain
from workbench.findings import Finding
from workbench.graph.checks import second_writers
from workbench.graph.graph import Graph, Shape, derived
from workbench.graph.node import Node
from workbench.graph.order import behind, topological
from workbench.graph.wiring import seen_from_outside
from workbench.limits import Limits
from workbench.ops.core.call import UNKNOWN, Call, Info, Mismatch, Suspect, differ
from workbench.ops.core.registry import runs_inside
from workbench.text import UNNAMED, byte_size, quoted, shape_text


class Precedents:
    """The calls that have been worked out. A model repeats a few kinds of node on a few shapes, so most are found here.

    Equal Infos are one object, which lets a lookup compare operands by identity.
    """

    def __init__(self) -> None:
        self.infer = Inference()
        self.outputs: dict[Hashable, list[Info]] = {}  # By the kind of node, and the id of each operand's Info.
        self.named_axes: Any = None  # The latest, with their conflicts.
        self._infos: dict[Hashable, Info] = {UNKNOWN: UNKNOWN}

    def __len__(self) -> int:
        return len(self.outputs) + len(self._infos)

    def shared(self, info: Info) -> Info:
        value = info.value
        content = value if value is None else tuple(value.flat) if value.dtype == object else value.tobytes()
        return self._infos.setdefault((info.shape, info.dtype, content), info)


class Shapes:
    """The result of one pass over a graph.

    infos: tensor → what is known about it.
    calls: node → its operands, writers before readers. A node in or behind a cycle has none.
    faults: node → why it cannot run. Nothing is known about its outputs, so nothing behind it is blamed.
    inner_faults: those in the functions that its nodes call. A run goes into the function, and reports them there.
    """

    def __init__(
        self,
        graph: Graph,
        given: Mapping[str, Info],
        limits: Limits,
        precedents: Precedents | None = None,
        unnamed: Iterator[int] | None = None,
    ) -> None:
        """`given` describes the sources, and any tensor whose value the user has set. `unnamed` numbers stand-ins."""
        self.graph = graph
        self.infos: dict[str, Info] = {}
        self.calls: dict[Node, Call] = {}
        self.faults: dict[Node, Finding] = {graph.by_name[str(fault.node)]: fault for fault in second_writers(graph)}
        self._given = given
        self._kinds = _kinds(graph)
        edited = (graph.writer[name] for name in given if name in graph.writer)
        self._unlike_others = {*self.faults, *edited}
        self._limits = limits
        self.inner_faults: list[Finding] = []
        self._precedents = Precedents() if precedents is None else precedents
        self._unnamed = unnamed or itertools.count(1)
        for name, info in given.items():
            if name not in graph.writer:
                self.infos[name] = self._precedents.shared(self._with_stand_ins(info))
        for node in topological(graph):
            self._visit(node)
        for node in [node for node in self.calls if node.domain and node.is_own("Memorize")]:
            self._visit(node)  # Only now is its update known.
        seen = set(self.faults)
        self.faults = {node: replace(fault, waiting=behind(graph, node, seen)) for node, fault in self.faults.items()}

    def info(self, tensor: str) -> Info:
        return self.infos.get(tensor, UNKNOWN)

    def stale_outputs(self) -> Iterator[Finding]:
        for name in self.graph.output_tensors:
            declared, info, writer = self.graph.declared.get(name), self.info(name), self.graph.writer.get(name)
            if declared is None or writer is None:
                continue
            other_dtype = declared.dtype is not None and info.dtype is not None and declared.dtype != info.dtype
            if other_dtype or contradicts(declared.shape, info.shape):
                message = (
                    f"Output {quoted(name)} is declared as {shape_text(declared.shape)} {declared.dtype}, but "
                    f"{writer.title} gives {shape_text(info.shape)} {info.dtype}. The declaration is stale."
                )
                yield Finding("shape", "warning", message, writer.name, name)

    def _visit(self, node: Node) -> None:
        infos, writer = self.infos, self.graph.writer
        inputs = [infos.get(name, UNKNOWN) if name else None for name in node.reads]
        key = None if node in self._unlike_others else (self._kinds[node], self._limits.tensor_bytes, *map(id, inputs))
        outputs = self._precedents.outputs.get(key) or self._work_out(node, inputs, key)
        self.calls[node] = Call(node, inputs, outputs)
        for name, info in zip(node.outputs, outputs, strict=True):
            if writer.get(name) is node:
                infos[name] = info

    def _work_out(self, node: Node, inputs: Sequence[Info | None], key: Hashable) -> list[Info]:
        precedents, has_body = self._precedents, runs_inside(node)
        try:
            call = self._from_inside(node, inputs) if has_body else precedents.infer(node, inputs)
            check_size(call, self._limits)
        except Mismatch as mismatch:
            call, key = Call(node, inputs, [UNKNOWN] * len(node.outputs)), None
            self.faults.setdefault(node, explain(self.graph, self.calls, call, mismatch))
        named = zip(node.outputs, call.outputs, strict=True)
        outputs = [precedents.shared(self._given.get(name) or self._with_stand_ins(info)) for name, info in named]
        if key and not has_body and not any(None in (info.shape or ()) for info in call.outputs):  # No stand-ins.
            precedents.outputs[key] = outputs
        return outputs

    def _from_inside(self, node: Node, inputs: Sequence[Info | None]) -> Call:
        def propagate(body: Graph, given: Mapping[str, Info]) -> Callable[[str], Info]:
            weights = {name: Info.of(array) for name, array in body.weights.items()}
            inner = Shapes(body, {**weights, **given}, self._limits, self._precedents, self._unnamed)
            for fault in (*inner.faults.values(), *inner.inner_faults) if node.calls_function else ():
                self.inner_faults.append(seen_from_outside(fault, node, body, 0))
            return inner.info

        return Call(node, inputs, outputs_from_inside(Call(node, inputs), propagate))

    def _with_stand_ins(self, info: Info) -> Info:
        """Names each unknown size, so that it is recognised when it comes back through Shape and Reshape."""
        if info.shape is None or None not in info.shape:
            return info
        number = next(self._unnamed)
        sizes = (f"{UNNAMED}{number}.{axis}" if size is None else size for axis, size in enumerate(info.shape))
        return info._replace(shape=tuple(sizes))


@derived
def _kinds(graph: Graph) -> dict[Node, Node]:
    """Node → the first node that has the same operator and attributes, and leaves out the same outputs."""
    first: dict[Hashable, Node] = {}
    kinds = {}
    for node in graph.nodes:
        outputs = tuple(map(bool, node.outputs)) if "" in node.outputs else len(node.outputs)
        try:
            key = node.op, node.domain, node.opset, node.body, outputs, *node.attributes.items()
            kinds[node] = first.setdefault(key, node)
        except TypeError:  # An attribute is a tensor.
            kinds[node] = node
    return kinds


def contradicts(first: Shape | None, second: Shape | None) -> bool:
    if first is None or second is None:
        return False
    return len(first) != len(second) or any(map(differ, first, second))


def too_large(info: Info, limits: Limits) -> str | None:
    """The end of a sentence about a tensor that may not be allocated, or None if it may."""
    size = (info.elements or 0) * (info.dtype.itemsize if info.dtype else 0)
    if size <= limits.tensor_bytes:
        return None
    return (
        f"{shape_text(info.shape)} {info.dtype}, which is {byte_size(size)} and past the limit of "
        f"{byte_size(limits.tensor_bytes)} for one tensor"
    )


RAISE_THE_LIMIT = "If that size is meant, pass limits=wb.Limits(tensor_bytes=...)."


def check_size(call: Call, limits: Limits) -> None:
    for index, info in enumerate(call.outputs):
        if text := too_large(info, limits):
            shape: Sequence[object] = info.shape or ()
            suspect = Suspect("That shape", len(call.inputs) + index, tuple(range(len(shape))))
            raise Mismatch(f"it would make {text}", suspect, remedy=RAISE_THE_LIMIT, outputs=call.outputs)
