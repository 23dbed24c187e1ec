"""The onnxruntime backend: one node at a time, on one thread, with nothing fused."""

from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import onnx

from workbench.dims.shapes import contradicts
from workbench.graph.graph import Graph
from workbench.graph.names import Namespace
from workbench.graph.node import GRADIENT_DOMAIN, OWN_DOMAIN, Node
from workbench.graph.protos import node_proto, type_proto
from workbench.ops.core.call import Call, Info
from workbench.ops.core.ort import NOT_INSTALLED, Refused, has_onnxruntime, open_session, refusing
from workbench.ops.randomness import may_draw
from workbench.planning.workload import has_user_kernel, with_parts
from workbench.text import shape_text
from workbench.trace.plan import Plan

_IR_VERSION = 10


class Sessions:
    """Nodes that differ only in their names and sizes share a session."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._sessions: dict[Hashable, Any] = {}

    def run(self, node: Node, operands: Sequence[Any]) -> tuple[list[Any], float]:
        """One result per output, and the seconds that they took."""
        if reason := _obstacle(node, operands):
            raise Refused(reason)
        inputs, outputs = _tensor_names(node)
        feeds = {name: np.asarray(operand, order="C") for name, operand in zip(inputs, operands, strict=True) if name}
        types = [None if operand is None else Info(None, operand.dtype) for operand in operands]
        key = _rule(node) or (not node.captures and not node.overload and Call(node, types).signature()) or node
        with refusing():
            if key not in self._sessions:
                self._sessions[key] = open_session(self._model(node, inputs, outputs, feeds), small=True)
            started = perf_counter()
            computed = self._sessions[key].run(None, feeds)
            seconds = perf_counter() - started
        by_name = dict(zip(dict.fromkeys(filter(None, outputs)), computed, strict=True))
        results = [by_name.get(name) for name in outputs]
        for name, result in zip(node.outputs, results, strict=True):
            self._check(name, result)
        return results, seconds

    def _check(self, tensor: str, result: Any) -> None:
        shape, dtype, _ = self._plan.info(tensor)
        if isinstance(result, np.ndarray) and (contradicts(result.shape, shape) or dtype not in (None, result.dtype)):
            raise Refused(f"it gives {shape_text(result.shape)} {result.dtype} in place of {shape_text(shape)} {dtype}")

    def _model(self, node: Node, inputs: Sequence[str], outputs: Sequence[str], feeds: dict[str, Any]) -> bytes:
        whole, body = self._plan.graph, _rule(node)
        protos = [*map(node_proto, body.nodes)] if body else [node_proto(node, inputs[: len(node.inputs)], outputs)]
        graph = onnx.helper.make_graph(
            protos,
            "node",
            [onnx.helper.make_value_info(name, type_proto(array.dtype, None)) for name, array in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs) if name],
            [onnx.numpy_helper.from_array(array, name) for name, array in (body.weights if body else {}).items()],
        )
        opsets = {"": 17, **whole.opsets} | {part.domain: part.opset for part in (body.nodes if body else (node,))}
        imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
        functions = () if body else whole.functions
        model = onnx.helper.make_model(graph, opset_imports=imports, functions=functions, ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())


def _rule(node: Node) -> Graph | None:
    """The nodes that a gradient node stands for. A function of the file needs no such help: onnxruntime calls it."""
    return None if node.calls_function else node.body


def _obstacle(node: Node, operands: Sequence[Any]) -> str | None:
    if not has_onnxruntime():
        return NOT_INSTALLED
    for part in with_parts(node)[bool(_rule(node)) :]:
        if has_user_kernel(part):
            return "it does not have the kernel that was given to wb.register"
        if part.domain in (OWN_DOMAIN, GRADIENT_DOMAIN):
            return f"{part.op} is not an ONNX operator"
        if may_draw(part):
            return "it would draw other random numbers than a plain run"
    if not all(isinstance(operand, np.ndarray) for name, operand in zip(node.reads, operands, strict=True) if name):
        return "it is not handed sequences or optionals"
    return None


def _tensor_names(node: Node) -> tuple[Sequence[str], Sequence[str]]:
    """Names by position, so that a session fits other nodes too. A branch or loop body knows its captures by name."""
    if rule := _rule(node):
        return rule.inputs, rule.outputs
    unused = Namespace(node.captures)
    inputs = [name and unused.fresh(f"operand {at}") for at, name in enumerate(node.inputs)]
    return [*inputs, *node.captures], [name and unused.fresh(f"result {at}") for at, name in enumerate(node.outputs)]
