"""Old opsets, mapped onto each kernel's single signature. The user's graph is never rewritten.

An attribute that later became an input of the same name (`axes`, `starts`, `split`, `min`) needs nothing here: the
kernel's parameter takes either.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx

from workbench.graph.node import Node
from workbench.graph.schemas import input_name

Attributes = dict[str, Any]
Mapper = Callable[[Attributes], Attributes]


def _defaults(**values: Any) -> Mapper:
    return lambda attributes: values | attributes


def _without(name: str) -> Mapper:
    return lambda attributes: {key: value for key, value in attributes.items() if key != name}


def _renaming(**names: str) -> Mapper:
    return lambda attributes: {names.get(name, name): value for name, value in attributes.items()}


def _broadcast_from_axis(attributes: Attributes) -> Attributes:
    # The second operand's axes begin at `axis` of the first. Later opsets always align the two from the right.
    broadcasts, axis = attributes.pop("broadcast", 0), attributes.pop("axis", None)
    return attributes | {"align": axis} if broadcasts and axis is not None else attributes


def _dropout(attributes: Attributes) -> Attributes:
    # It trains unless told otherwise. No kernel takes that, so such a node is refused with these words.
    return attributes if attributes.pop("is_test", 0) else attributes | {"is_test=0": 1}


def _batch_norm(attributes: Attributes) -> Attributes:
    return attributes | {"training_mode": 0} if attributes.pop("is_test", 0) else attributes


def _named_dtype(attributes: Attributes) -> Attributes:
    return attributes | {"to": dict(onnx.TensorProto.DataType.items()).get(str(attributes.get("to")), 0)}


def _two_scales(attributes: Attributes) -> Attributes:
    scales = 1.0, 1.0, attributes.pop("height_scale", 0), attributes.pop("width_scale", 0)
    return attributes | {"scales": scales}


def _first_resize(attributes: Attributes) -> Attributes:
    # The specification was silent. This is what onnxruntime does: it rounds down to enlarge, and up to shrink.
    return _one_word_mode(attributes) | {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "by_scale"}


def _one_word_mode(attributes: Attributes) -> Attributes:
    return {name: str(value).removeprefix("bi") if name == "mode" else value for name, value in attributes.items()}


_CHANGES: list[tuple[str, int, Mapper]] = [  # The operators, the opset that changed them, and what they meant before.
    ("Pad", 2, _renaming(paddings="pads")),
    ("Concat", 4, _defaults(axis=1)),
    ("Cast", 6, _named_dtype),
    ("Selu", 6, _defaults(alpha=1.6732, gamma=1.0507)),
    ("Add Sub Mul Div Pow And Or Xor Equal Greater Less", 7, _broadcast_from_axis),
    ("PRelu", 7, _defaults(align=1)),  # One slope per channel.
    ("Gemm", 7, _without("broadcast")),
    ("RNN GRU LSTM", 7, _without("output_sequence")),
    ("Dropout", 7, _dropout),
    ("BatchNormalization", 7, _batch_norm),
    ("Upsample", 7, _two_scales),
    ("OneHot", 11, _defaults(wraps=0)),  # A negative index chose no class.
    ("Pad", 11, _renaming(value="constant_value")),
    ("Resize Upsample", 11, _first_resize),
    ("Softmax LogSoftmax Hardmax", 13, _defaults(axis=1, trailing=1)),  # All axes from `axis` on counted as one.
    ("RoiAlign", 16, _defaults(coordinate_transformation_mode="output_half_pixel")),
    ("DFT", 20, _defaults(axis=1)),
    ("GridSample", 20, _one_word_mode),
    ("GroupNormalization", 21, _defaults(per_group=1)),  # A scale for each group, not each channel.
    ("Attention", 24, _defaults(pads_mask=0)),  # A short mask was broadcast.
]
_BY_OPERATOR: dict[str, list[tuple[int, Mapper]]] = {}
for _ops, _opset, _mapper in _CHANGES:
    for _op in _ops.split():
        _BY_OPERATOR.setdefault(_op, []).append((_opset, _mapper))


def modern_attributes(node: Node) -> Mapping[str, Any]:
    """The attributes that its kernel and rules see. Equal attributes mean the same in every opset."""
    attributes = node.attributes
    if node.domain:
        return attributes
    if node.opset < 6:
        attributes = _without("consumed_inputs")(dict(attributes))  # A hint for Caffe2's memory planner.
    for opset, mapper in _BY_OPERATOR.get(node.op, ()):
        if node.opset < opset:
            attributes = mapper(dict(attributes))
    return attributes


def named_inputs(node: Node, values: Sequence[Any]) -> dict[str, Any]:
    """For an operator whose inputs have changed places: each by the name that the node's own opset gives it."""
    return {input_name(node, index): value for index, value in enumerate(values)}
