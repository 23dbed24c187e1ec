"""Kernels of last resort: ONNX's reference evaluator, and onnxruntime for what that lacks. Each runs one node."""

import importlib.util
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx

from workbench.graph.graph import Graph
from workbench.graph.names import Namespace
from workbench.graph.node import GRADIENT_DOMAIN, OWN_DOMAIN, Node
from workbench.graph.protos import node_proto, type_proto
from workbench.ops.core.call import Call
from workbench.ops.core.definition import Kernel

_IR_VERSION = 10


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


class Fallback:
    """The fallback kernels for one graph, with the evaluators that they have built."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._local_functions = {(function.domain, function.name) for function in graph.functions}
        self._evaluators: dict[Node, Any] = {}
        self._sessions: dict[Node, Any] = {}
        self._kernels = (
            Kernel("onnx.reference", self._run_reference, self._reference_refusal, "it implements this operator"),
            Kernel("onnxruntime", self._run_onnxruntime, self._onnxruntime_refusal, "it accepts this node"),
        )

    def kernels(self, node: Node) -> tuple[Kernel, ...]:
        return () if node.domain in (OWN_DOMAIN, GRADIENT_DOMAIN) else self._kernels

    def _reference_refusal(self, call: Call) -> str | None:
        node = call.node
        if (node.domain, node.op) in self._local_functions or _reference_has(node.domain, node.op, node.opset):
            return None
        return f"it has no {node.op} for {node.domain or 'opset'} {node.opset}"

    def _run_reference(self, call: Call, values: Sequence[Any]) -> Sequence[Any]:
        from onnx.reference import ReferenceEvaluator

        if call.node not in self._evaluators:
            self._evaluators[call.node] = ReferenceEvaluator(self._model(call))
        return _by_position(call.node, self._evaluators[call.node].run(None, _feeds(call.node, values)))

    def _onnxruntime_refusal(self, call: Call) -> str | None:
        if self._reference_refusal(call) is None:
            return "it is kept for operators that the reference lacks"
        if not has_onnxruntime():
            return "it is not installed: pip install onnxruntime"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1  # A thread pool per node would pile up.
        try:
            if call.node not in self._sessions:
                model = self._model(call).SerializeToString()
                self._sessions[call.node] = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no base class.
            return str(error).splitlines()[0].rpartition(" : ")[2].rstrip(".")
        return None

    def _run_onnxruntime(self, call: Call, values: Sequence[Any]) -> Sequence[Any]:
        return _by_position(call.node, self._sessions[call.node].run(None, _feeds(call.node, values)))

    def _model(self, call: Call) -> onnx.ModelProto:
        node = call.node
        inputs = {
            name: onnx.helper.make_value_info(name, type_proto(info.dtype, None) if info.dtype else onnx.TypeProto())
            for name, info in zip(node.reads, call.inputs, strict=True)
            if info is not None
        }
        unused = Namespace(node.reads)
        written = [name and unused.fresh(name) for name in node.outputs]
        outputs = [onnx.ValueInfoProto(name=name) for name in written if name]
        graph = onnx.helper.make_graph([node_proto(node, outputs=written)], "node", list(inputs.values()), outputs)
        opsets = {"": 17, **self._graph.opsets, node.domain: node.opset}
        return onnx.helper.make_model(
            graph,
            opset_imports=[onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()],
            functions=self._graph.functions,
            ir_version=_IR_VERSION,
        )


def _feeds(node: Node, values: Sequence[Any]) -> dict[str, Any]:
    return {name: value for name, value in zip(node.reads, values, strict=True) if name}


def _by_position(node: Node, results: Sequence[Any]) -> list[Any]:
    remaining = iter(results)
    return [_plain(next(remaining)) if name else None for name in node.outputs]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, object if value.dtype.kind == "U" else None)
    return value


@cache
def _reference_has(domain: str, op: str, opset: int) -> bool:
    from onnx.reference import ReferenceEvaluator, ops
    from onnx.reference.op_run import RuntimeContextError
    from onnx.reference.ops import aionnx_preview, aionnx_preview_training, aionnxml

    loaders: dict[str, Any] = {
        "": ops.load_op,
        "ai.onnx.ml": aionnxml.load_op,
        "ai.onnx.preview": aionnx_preview.load_op,
        "ai.onnx.preview.training": aionnx_preview_training.load_op,
    }
    if domain not in loaders:
        return False
    try:
        loaders[domain](domain, op, opset, **({} if domain else {"evaluator_cls": ReferenceEvaluator}))
    except RuntimeContextError:  # It exists, as a function that depends on the input types.
        return True
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True
