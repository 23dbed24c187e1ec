"""What PyTorch's exporter leaves out of a model, put back so that values and gradients are those of the module.

Each ONNX node quotes the PyTorch call that it was made for, as in
`%embedding : [num_users=1] = call_function[target=torch.ops.aten.embedding.default](args = (%weight, %ids, 0), ...`.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import onnx
from onnx.helper import make_node, make_tensor

from workbench.graph.protos import DETACH

_CALL = "pkg.torch.onnx.fx_node"
_NO_GRAD = "wrap_with_set_grad_enabled"
_TRAINING = re.compile(r"aten\._native_batch_norm_legit(_functional)?\.default\]\(args = \(([^,]+, ){5}True")
_PADDING = re.compile(r"aten\.embedding\.default\]\(args = \([^,]+, [^,]+, (\d+)")


def repair(model: onnx.ModelProto, calls: Mapping[str, Mapping[str, Any]]) -> None:
    """In place. `calls` has what PyTorch has noted about each call of the main graph, by its name."""
    bodies: list[Any] = [model.graph, *model.functions]
    for body in bodies:
        _replace_nodes(body, [repaired for node in body.node for repaired in _repaired(node)])
        bodies += [attribute.g for node in body.node for attribute in node.attribute if attribute.HasField("g")]
    _detach_regions(model.graph, {name for name, notes in calls.items() if _NO_GRAD in notes.get("torch_fn", ())})


def _repaired(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    call = _call(node)
    if node.op_type == "Identity" and "aten.detach.default]" in call:
        node.metadata_props.add(key=DETACH, value="1")
    elif node.op_type == "BatchNormalization" and _TRAINING.search(call):
        for attribute in node.attribute:  # It is written as one in inference mode, which gives other values.
            if attribute.name == "training_mode" and not attribute.i:
                attribute.i = 1
                node.output[1:] = [f"{node.output[0]}.running_{part}" for part in ("mean", "var")]
    elif node.op_type == "Dropout" and "aten.scaled_dot_product_attention." in call and len(node.input) == 2:
        node.input.append(f"{node.output[0]}.training")  # Without this input it drops nothing.
        yield _beside(node, "Constant", [], node.input[2], value=make_tensor("", onnx.TensorProto.BOOL, [], [True]))
    yield node
    if node.op_type == "Gather" and (padding := _PADDING.search(call)):
        yield from _sparing_the_padding(node, int(padding[1]))


def _sparing_the_padding(gather: onnx.NodeProto, padding: int) -> Iterator[onnx.NodeProto]:
    """The row of an embedding's `padding_idx` gets no gradient."""
    result, indices = gather.output[0], gather.input[1]
    rows = gather.output[0] = f"{result}.rows"
    for op, inputs, output, attributes in [
        ("Constant", [], "number", {"value_int": padding}),
        ("Constant", [], "last_axis", {"value_ints": [-1]}),
        ("CastLike", [f"{result}.number", indices], "padding_idx", {}),
        ("Equal", [indices, f"{result}.padding_idx"], "is_padding", {}),
        ("Unsqueeze", [f"{result}.is_padding", f"{result}.last_axis"], "padding_rows", {}),
    ]:
        yield _beside(gather, op, inputs, f"{result}.{output}", **attributes)  # type: ignore[arg-type]
    yield _beside(gather, "Identity", [rows], f"{result}.detached")
    yield _beside(gather, "Where", [f"{result}.padding_rows", f"{result}.detached", rows], result)


def _detach_regions(graph: onnx.GraphProto, calls: Collection[str]) -> None:
    """Whatever leaves a `no_grad` block is detached."""
    if not calls:
        return
    inside = [_name(node) in calls for node in graph.node]
    leaving = {output.name for output in graph.output}
    leaving.update(name for node, within in zip(graph.node, inside, strict=True) if not within for name in _reads(node))
    nodes = []
    for node, within in zip(graph.node, inside, strict=True):
        nodes.append(node)
        for index, name in enumerate(node.output if within else ()):
            if name and name in leaving:
                node.output[index] = f"{name}.no_grad"
                nodes.append(_beside(node, "Identity", [node.output[index]], name))
    _replace_nodes(graph, nodes)


def _beside(node: onnx.NodeProto, op: str, inputs: list[str], output: str, **attributes: Any) -> onnx.NodeProto:
    """A node with the scope and source line of another. An Identity is marked as detaching."""
    added = make_node(op, inputs, [output], f"{output}.{'detach' if op == 'Identity' else op.lower()}", **attributes)
    added.metadata_props.extend(entry for entry in node.metadata_props if entry.key != DETACH)
    if op == "Identity":
        added.metadata_props.add(key=DETACH, value="1")
    return added


def _replace_nodes(body: Any, nodes: list[onnx.NodeProto]) -> None:
    if (before := len(body.node)) != len(nodes):
        body.node.extend(nodes)
        del body.node[:before]


def _reads(node: onnx.NodeProto) -> list[str]:
    inner = (inner for attribute in node.attribute for inner in attribute.g.node)
    return [*node.input, *(name for each in inner for name in _reads(each))]


def _call(node: onnx.NodeProto) -> str:
    return next((entry.value for entry in node.metadata_props if entry.key == _CALL), "")


def _name(node: onnx.NodeProto) -> str:
    return _call(node).partition(" ")[0].removeprefix("%")
