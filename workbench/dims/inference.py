"""The outputs of one node, from what is known about its inputs."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress

import onnx

from workbench.dims.shape_values import folded
from workbench.dims.validity import Malformed, check_dtypes, check_form
from workbench.graph.dtypes import from_onnx
from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.graph.protos import node_proto, shape_from_proto, type_proto
from workbench.graph.schemas import Schema, schema_of
from workbench.ops.core import registry
from workbench.ops.core.call import UNKNOWN, Call, Info, Mismatch, Unknown
from workbench.ops.core.definition import Operator
from workbench.ops.core.fallback import vendor_outputs
from workbench.text import listing, shape_text

# Our rules assume sane attributes. When one trips over a node, ONNX's inference has the last word on it.
_RULE_GAVE_UP = (Unknown, ArithmeticError, LookupError, TypeError, ValueError)
_ONNX_PREFIX = re.compile(r"^(\s*(\[\w+\]|\(op_type:[^)]*\):?))+\s*")
# onnxruntime keeps a few operators of its own, such as SimplifiedLayerNormalization, in the standard domain.
_VENDOR_DOMAINS = ("", "com.microsoft", "com.microsoft.nchwc")
_MEMO_ENTRIES = 10_000


class Inference:
    """Infers node after node. Alike nodes are worked out once, since ONNX takes about 0.3 ms for each."""

    def __init__(self, *, built_in: bool = False) -> None:
        self._find = registry.find_built_in if built_in else registry.find
        self._memo: dict[Hashable, Sequence[Info]] = {}

    def __call__(self, node: Node, inputs: Sequence[Info | None]) -> Call:
        """The call with its outputs filled in. Raises Mismatch if the inputs do not fit."""
        call = Call(node, inputs)
        key = call.signature()
        outputs = self._memo.get(key)
        if outputs is None:
            outputs = _outputs(call, self._find(node))
            if key is not None and len(self._memo) < _MEMO_ENTRIES:
                self._memo[key] = outputs
        call.outputs = outputs
        return call


def _outputs(call: Call, operator: Operator) -> Sequence[Info]:
    node, schema = call.node, schema_of(call.node)
    extended = operator is not registry.find_built_in(node)
    if schema:
        check_form(node, schema)
        check_dtypes(call, schema, any_dtype=extended)
    outputs = _by_our_rules(call, operator)
    if outputs is None and schema and not _is_beyond(call, schema):
        outputs = _by_onnx(call, schema)
    elif outputs is None and not schema and node.domain in _VENDOR_DOMAINS and not extended and _is_known(call):
        outputs = vendor_outputs(call)
    call.outputs = [*(outputs or ()), *[UNKNOWN] * len(node.outputs)][: len(node.outputs)]
    for info in call.outputs:
        if any(isinstance(size, int) and size < 0 for size in info.shape or ()):
            raise Mismatch(
                f"{_operands(call)} would give {shape_text(info.shape)}, with a negative size", call.whole(0)
            )
    return folded(call, operator)


def _by_our_rules(call: Call, operator: Operator) -> Sequence[Info] | None:
    with suppress(*_RULE_GAVE_UP):
        if operator.check:
            operator.check(call)
    with suppress(*_RULE_GAVE_UP):
        return operator.infer(call) if operator.infer else None
    return None


def _is_known(call: Call) -> bool:
    return all(info is None or (info.dtype is not None and info.shape is not None) for info in call.inputs)


def _is_beyond(call: Call, schema: Schema) -> bool:
    """Whether ONNX cannot say anything: about a branch or loop body, or an input whose dtype it does not have."""
    if any(isinstance(value, Graph) for value in call.node.attributes.values()):
        return True
    return any(
        info.dtype is None or not ((formal := schema.input(index)) and info.dtype in formal.dtypes)
        for index, info in enumerate(call.inputs)
        if info is not None
    )


def _by_onnx(call: Call, schema: Schema) -> list[Info]:
    node = call.node
    inputs = [name and f"in{index}" for index, name in enumerate(node.inputs)]
    outputs = [name and f"out{index}" for index, name in enumerate(node.outputs)]
    types, data = {}, {}
    for name, info in zip(inputs, call.inputs, strict=True):
        if info is not None and info.dtype is not None:
            types[name] = type_proto(info.dtype, info.shape)
            if info.value is not None and info.value.dtype != object:
                data[name] = onnx.numpy_helper.from_array(info.value)
    opsets = [onnx.helper.make_opsetid(node.domain, node.opset)]
    try:
        proto = node_proto(node, inputs, outputs)
        results = onnx.shape_inference.infer_node_outputs(schema.onnx, proto, types, data, None, opsets)
    except (onnx.checker.ValidationError, TypeError) as error:
        raise Malformed(_reason(error)) from error
    except (onnx.shape_inference.InferenceError, RuntimeError, ValueError, IndexError) as error:
        if not all(info is None or info.shape is not None for info in call.inputs):
            return []
        suspects = [call.whole(0)] if call.has(0) else []
        raise Mismatch(f"it cannot take {_operands(call)} ({_reason(error)})", *suspects) from error
    return [_info(results.get(name)) for name in outputs]


def _info(proto: onnx.TypeProto | None) -> Info:
    if proto is None or not proto.tensor_type.elem_type:
        return UNKNOWN
    return Info(shape_from_proto(proto.tensor_type), from_onnx(proto.tensor_type.elem_type))


def _operands(call: Call) -> str:
    return listing(shape_text(info.shape) for info in call.inputs if info is not None) or "these attributes"


def _reason(error: Exception) -> str:
    return _ONNX_PREFIX.sub("", str(error).strip().partition("\n")[0]).rstrip(". ")
