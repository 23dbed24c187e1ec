"""Kernels of last resort: ONNX's reference evaluator where it is known to be right, and else onnxruntime.

Each runs a model of one node.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from workbench.graph.dtypes import FLOAT32, Array, from_onnx, is_float
from workbench.graph.graph import Graph
from workbench.graph.names import Namespace
from workbench.graph.nesting import bodies_of
from workbench.graph.node import EMPTY, GRADIENT_DOMAIN, OWN_DOMAIN, Node
from workbench.graph.protos import node_proto, type_proto
from workbench.graph.schemas import schema_of
from workbench.graph.values import loaded
from workbench.ops.core import registry
from workbench.ops.core.call import UNKNOWN, Call, Info
from workbench.ops.core.definition import Kernel, Operator
from workbench.ops.core.ort import NOT_INSTALLED, Refused, has_onnxruntime, open_session, refusing
from workbench.text import quoted

_IR_VERSION = 10


def _on_float_matrices(call: Call) -> bool:
    """It takes a vector for a column where a row is meant, and rounds coefficients to the dtype of an integer input."""
    return all(call.rank(at) == 2 and is_float(call.dtype(at)) for at in call.given)


def _is_linear_with(call: Call, intercepts: int, *transforms: str) -> bool:
    has_intercepts = len(call.argument("intercepts", ())) >= intercepts
    return _on_float_matrices(call) and has_intercepts and call.argument("post_transform", "NONE") in transforms


_ALWAYS_RIGHT = """
    BitCast BlackmanWindow CausalConvWithState CenterCropPad Col2Im DeformConv DequantizePacked Det GroupedMatMul
    HammingWindow HannWindow ImageDecoder LinearAttention LogCumSumExp MaxUnpool MelWeightMatrix Pack
    StringConcat TensorScatter Unique Unpack ArrayFeatureExtractor Binarizer FlexAttention Adagrad Adam Momentum
"""
RIGHT_IN_THE_REFERENCE: dict[str, Callable[[Call], bool]] = dict.fromkeys(_ALWAYS_RIGHT.split(), lambda _: True) | {
    **dict.fromkeys(("FeatureVectorizer", "Imputer", "SVMRegressor"), _on_float_matrices),
    "LabelEncoder": lambda call: call.node.opset >= 2 and not is_float(call.dtype()),
    "LinearClassifier": lambda call: _is_linear_with(call, 2, "NONE", "SOFTMAX", "LOGISTIC"),
    "LinearRegressor": lambda call: _is_linear_with(call, 1, "NONE"),
    "Normalizer": lambda call: _on_float_matrices(call) and call.argument("norm", "MAX") != "MAX",
    "OneHotEncoder": lambda call: call.rank() in (1, 2) and not is_float(call.dtype()),
    "Scaler": lambda call: is_float(call.dtype()),
}
"""Operator → the calls that the reference may run. It gets many others wrong, so each of these has a test."""

registry.built_in["ai.onnx.ml", "Imputer"] = Operator(guard=True)  # A NaN is how its input marks a missing value.


class Fallback:
    """The fallback kernels for one graph, with the evaluators that they have built."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._evaluators: dict[Node, Any] = {}
        self._sessions: dict[Node, tuple[dict[str, Array], Any]] = {}  # With the constants that are built into it.
        self._kernels = (
            Kernel("onnx.reference", self._run_reference, _reference_refusal, "it implements this operator"),
            Kernel("onnxruntime", self._run_onnxruntime, self._onnxruntime_refusal, "it accepts this node"),
        )

    def kernels(self, node: Node) -> tuple[Kernel, ...]:
        return () if node.domain in (OWN_DOMAIN, GRADIENT_DOMAIN) else self._kernels

    def _run_reference(self, call: Call, values: Sequence[Any]) -> Sequence[Any]:
        from onnx.reference import ReferenceEvaluator

        node = call.node
        if node not in self._evaluators:
            self._evaluators[node] = ReferenceEvaluator(_model(call, {}, self._graph))
        results = _by_position(node, self._evaluators[node].run(None, _feeds(node, values)))
        # It often keeps the dtype of an input where the specification names another.
        return [
            result.astype(info.dtype, copy=False) if isinstance(result, np.ndarray) and info.dtype else result
            for result, info in zip(results, call.outputs, strict=True)
        ]

    def _onnxruntime_refusal(self, call: Call) -> str | None:
        if _has_own_kernel(call) or _reference_refusal(call) is None:
            return "it is kept for operators that the reference lacks"
        if any(info and info.dtype is None for info in call.inputs):  # The type of a sequence shows only in the run.
            return None if has_onnxruntime() else NOT_INSTALLED
        weights = self._graph.weights
        try:
            if call.node not in self._sessions:
                self._session(call, {name: weights[name] for name in call.node.reads if name in weights})
        except Refused as refusal:
            return str(refusal)
        return None

    def _run_onnxruntime(self, call: Call, values: Sequence[Any]) -> Sequence[Any]:
        feeds = _feeds(call.node, values)
        constants = {name: value for name, value in feeds.items() if self._is_constant(call.node, name, value)}
        session = self._session(call, constants, feeds)
        with refusing():
            results = session.run(None, {name: value for name, value in feeds.items() if name not in constants})
        return _by_position(call.node, results)

    def _is_constant(self, node: Node, name: str, value: Any) -> bool:
        """onnxruntime computes otherwise with weights that it can prepare, and cannot be fed the narrow dtypes.

        Inside a branch or a loop, a weight is one of the tensors that come from outside.
        """
        if not isinstance(value, np.ndarray):
            return False
        writer, from_outside = self._graph.writer.get(name), name in self._graph.captured and name != node.reads[0]
        is_stored = name in self._graph.weights or from_outside or (writer is not None and not writer.reads)
        return is_stored or value.dtype.type.__module__ != "numpy"

    def _container_type(self, name: str, value: Any) -> Any:
        if (declared := self._graph.declared.get(name)) and declared.container is not None:
            return declared.container
        if not isinstance(value, list) or not all(isinstance(item, np.ndarray) for item in value):
            raise Refused(f"the type of {quoted(name)} is not declared")
        return onnx.helper.make_sequence_type_proto(type_proto(value[0].dtype if value else FLOAT32, None))

    def _session(self, call: Call, constants: dict[str, Array], feeds: Mapping[str, Any] = EMPTY) -> Any:
        built, session = self._sessions.get(call.node, ({}, None))
        if session is None or built.keys() != constants.keys() or any(built[k] is not constants[k] for k in built):
            with refusing():
                model = _model(call, constants, self._graph)
                for operand in model.graph.input:
                    if not operand.type.WhichOneof("value"):
                        operand.type.CopyFrom(self._container_type(operand.name, feeds[operand.name]))
                session = open_session(model.SerializeToString(), small=True)
            self._sessions[call.node] = constants, session
        return session


def _has_own_kernel(call: Call) -> bool:
    return any(kernel.refusal(call) is None for kernel in registry.find_built_in(call.node).kernels)


def _reference_refusal(call: Call) -> str | None:
    node = call.node
    if _has_own_kernel(call):
        return None
    if schema_of(node) is None:
        return f"it has no {node.op} for {node.domain or 'opset'} {node.opset}"
    is_right = RIGHT_IN_THE_REFERENCE.get(node.op)
    return None if is_right and is_right(call) else f"it is not known to get such a {node.op} right"


def vendor_outputs(call: Call) -> list[Info]:
    """What onnxruntime infers for an operator that ONNX lacks. Empty if it does not know the node."""
    constants = {
        name: info.value
        for name, info in zip(call.node.reads, call.inputs, strict=True)
        if info and info.value is not None and info.value.dtype != object
    }
    try:
        with refusing():
            written = open_session(_model(call, constants).SerializeToString(), small=True).get_outputs()
    except Refused:
        return []
    named = {size for info in call.inputs if info for size in info.shape or ()}
    infos: list[Info] = []
    for output in written:
        shape = tuple(size if isinstance(size, int) or size in named else None for size in output.shape) or None
        # Of further outputs, such as a cache of keys, it assumes sizes that a run need not keep to.
        shape = shape if not infos or shape == infos[0].shape else None
        is_tensor = output.type.startswith("tensor(")
        infos.append(
            Info(shape, from_onnx(onnx.TensorProto.DataType.Value(output.type[7:-1].upper()))) if is_tensor else UNKNOWN
        )
    return [info or UNKNOWN for info in _by_position(call.node, infos)]


def _model(call: Call, constants: Mapping[str, Array], within: Graph | None = None) -> onnx.ModelProto:
    """To run `within` a graph it takes any shapes. Without one, it declares those of the call."""
    node = call.node
    inputs = {
        name: onnx.helper.make_value_info(
            name, type_proto(info.dtype, None if within else info.shape) if info.dtype else onnx.TypeProto()
        )
        for name, info in zip(node.reads, call.inputs, strict=True)
        if info is not None and name not in constants
    }
    unused = Namespace(node.reads)
    written = [name and unused.fresh(name) for name in node.outputs]
    outputs = [onnx.ValueInfoProto(name=name) for name in written if name]
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = onnx.helper.make_graph([node_proto(node, outputs=written)], "node", list(inputs.values()), outputs, weights)
    # The oldest opset that says the same is the likeliest to be known. onnxruntime's own operators all fit 16.
    schema = schema_of(node)
    opsets = {"": 17, node.domain: schema.onnx.since_version if schema else min(node.opset, 16)}
    functions: Sequence[onnx.FunctionProto] = ()
    if within and bodies_of(node):
        opsets, functions = {"": 17, **within.opsets, node.domain: node.opset}, within.functions
    imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
    return onnx.helper.make_model(graph, opset_imports=imports, functions=functions, ir_version=_IR_VERSION)


def _feeds(node: Node, values: Sequence[Any]) -> dict[str, Any]:
    return {name: loaded(value) for name, value in zip(node.reads, values, strict=True) if name}


def _by_position(node: Node, results: Sequence[Any]) -> list[Any]:
    remaining = iter(results)
    return [_plain(next(remaining)) if name else None for name in node.outputs]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, object if value.dtype.kind == "U" else None)
    return value
