"""Runs PyTorch's ONNX exporter, and puts back what it leaves out of the model."""

import os
import site
import sysconfig
from collections.abc import Callable, Mapping
from traceback import StackSummary
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
from torch.onnx._internal.exporter import _fx_passes

from workbench.graph.names import Namespace
from workbench.graph.protos import DETACH
from workbench.pytorch.example import tensors_in
from workbench.pytorch.translations import TRANSLATIONS, aten, ir

CALL = "pkg.torch.onnx.fx_node"
"""In a node's metadata: the PyTorch call that it was made for. One call may take several nodes."""

PYTORCH = torch.__path__[0] + os.sep
LIBRARIES = "<string>", "<frozen", sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
_promote_types = _fx_passes.insert_type_promotion_nodes
_BATCH_NORMS = aten._native_batch_norm_legit.default, aten._native_batch_norm_legit_functional.default


def export(module: Any, arguments: tuple[Any, Any], dynamic_shapes: Any) -> onnx.ModelProto:
    args, kwargs = arguments
    has_bfloat16 = any(each.dtype == torch.bfloat16 for each in (*module.parameters(), *tensors_in(arguments)))
    tracer, frames = torch.fx.proxy.TracerBase, "_filter_traceback_frames"
    with (
        patch.object(tracer, frames, _keeping_helpers(getattr(tracer, frames, None)), create=True),
        patch.multiple(torch.inference_mode, __enter__=_stop_gradients, __exit__=_resume_gradients),
        patch.object(_fx_passes, "insert_type_promotion_nodes", _with_alike_bounds),
    ):
        program = torch.onnx.export(
            module,
            args,
            kwargs=kwargs,
            dynamic_shapes=dynamic_shapes,
            dynamo=True,
            custom_translation_table=TRANSLATIONS,
            opset_version=22 if has_bfloat16 else 20,  # Conv and many others take bfloat16 only from 22 on.
            optimize=False,  # The optimiser would fold parameters into each other, and rename them.
            verbose=False,
        )
    graph, captured = program.model.graph, program.exported_program
    calls = {call.format_node(): call for part in captured.graph_module.modules() for call in part.graph.nodes}
    made_for = {node: call for node in graph.all_nodes() if (call := calls.get(node.metadata_props.get(CALL)))}
    for node, call in made_for.items():
        _restore_training(node, call)
        _restore_digits(node, call)
    _detach_no_grad(graph, made_for, captured.graph_signature.parameters_to_mutate)
    _name_weights(graph, module)
    model: onnx.ModelProto = program.model_proto
    return model


def _keeping_helpers(usual: Any) -> Callable[[Any, StackSummary], StackSummary]:
    """PyTorch keeps only the frames named `forward` in a call's stack trace, and has no setting for that."""

    def frames_to_keep(tracer: Any, stack: StackSummary) -> StackSummary:
        kept = usual(tracer, stack)
        forwards = [index for index, frame in enumerate(stack) if frame.name == "forward"]
        if not forwards:
            return StackSummary.from_list(kept)
        # The call of a library such as einops says more than its insides, unless the model is that library's own.
        models = {stack[index].filename for index in forwards if not stack[index].filename.startswith(PYTORCH)}
        return StackSummary.from_list(
            [
                frame
                for frame in stack[forwards[0] :]
                if frame in kept or frame.filename in models or not frame.filename.startswith((PYTORCH, *LIBRARIES))
            ]
        )

    return frames_to_keep


def _stop_gradients(block: Any) -> None:
    """An `inference_mode` block leaves no mark in an export, so it acts as `no_grad`, which does."""
    block.had_gradients = torch.is_grad_enabled()
    torch.set_grad_enabled(block.had_gradients and not block.mode)


def _resume_gradients(block: Any, *exception: object) -> None:
    torch.set_grad_enabled(block.had_gradients)


def _with_alike_bounds(captured: Any) -> None:
    """The exporter's type promotion fails on a clamp with an int and a float, as in `clamp(0, 0.5)`."""
    for part in captured.modules():
        for call in part.graph.find_nodes(op="call_function", target=aten.clamp.default):
            if call.meta["val"].is_floating_point():
                call.args = tuple(float(arg) if isinstance(arg, int) else arg for arg in call.args)
    _promote_types(captured)


def _restore_training(node: Any, call: Any) -> None:
    """The exporter writes these two as they are in inference."""
    if node.op_type == "BatchNormalization" and call.target in _BATCH_NORMS and call.args[5]:
        node.attributes["training_mode"] = ir.AttrInt64("training_mode", 1)
        node.resize_outputs(3)
        for output, part in zip(node.outputs[1:], ("mean", "var"), strict=True):
            output.name = f"{node.outputs[0].name}.running_{part}"
    elif node.op_type == "Dropout" and call.target is aten.scaled_dot_product_attention.default:
        node.resize_inputs(3)
        node.replace_input_with(2, _constant_before(node, "training", np.array(True)))


def _restore_digits(node: Any, call: Any) -> None:
    """The exporter rounds a call's Python numbers to float32 before it casts them, even to float64."""
    if node.op_type not in ("Cast", "CastLike") or getattr(call.meta.get("val"), "dtype", None) != torch.float64:
        return
    rounded = ir.convenience.get_const_tensor(node.inputs[0])
    if rounded is not None and rounded.dtype == ir.DataType.FLOAT and rounded.size == 1:
        for number in *call.args, *call.kwargs.values():
            if isinstance(number, float) and torch.tensor(number, dtype=torch.float32).item() == rounded.numpy().item():
                node.replace_input_with(0, _constant_before(node, "number", np.full(rounded.shape.numpy(), number)))
                return


def _detach_no_grad(graph: Any, made_for: Mapping[Any, Any], changed_parameters: Mapping[str, str]) -> None:
    """Whatever leaves a `no_grad` block is detached. A parameter that is changed there goes on getting its gradient."""
    inside = {node for node, call in made_for.items() if "wrap_with_set_grad_enabled" in call.meta.get("torch_fn", ())}
    for node in [node for node in graph if node in inside]:
        for value in node.outputs:
            uses = [use for use in value.uses() if use.node not in inside]
            if not uses and not value.is_graph_output():
                continue
            name, value.name = value.name, f"{value.name}.no_grad"
            result = _add_after(node, "Identity", [value], name)
            if name in changed_parameters:
                parameter, result.name = graph.initializers[changed_parameters[name]], f"{name}.new"
                old = _add_after(result.producer(), "Identity", [parameter], f"{name}.old")
                zero = _add_after(old.producer(), "Sub", [parameter, old], f"{name}.zero")
                result = _add_after(zero.producer(), "Add", [result, zero], name)
            result.type, result.shape = value.type, value.shape
            for user, position in uses:
                user.replace_input_with(position, result)
            for position in [position for position, output in enumerate(graph.outputs) if output is value]:
                graph.outputs[position] = result


def _add_after(node: Any, op: str, inputs: list[Any], name: str) -> Any:
    """The result of a new node with the scope and source line of another. An Identity is marked as detaching."""
    notes = {key: note for key, note in node.metadata_props.items() if key != DETACH}
    notes |= {DETACH: "1"} if op == "Identity" else {}
    added = ir.node(op, inputs, name=f"{name}.{'detach' if op == 'Identity' else op.lower()}", metadata_props=notes)
    added.outputs[0].name = name
    node.append(added)
    return added.outputs[0]


def _constant_before(node: Any, role: str, array: Any) -> Any:
    name = f"{node.outputs[0].name}.{role}"
    added = ir.node("Constant", [], {"value": ir.tensor(array)}, name=name, metadata_props=dict(node.metadata_props))
    added.outputs[0].name = name
    node.prepend(added)
    return added.outputs[0]


def _name_weights(graph: Any, module: Any) -> None:
    """The exporter may give an input or a result the name of a weight, and in a file they would be one tensor."""
    weights = graph.initializers
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name in weights and first_names[id(parameter)] not in weights:
            weights[name].name = first_names[id(parameter)]
    others = [*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)]
    unused = Namespace([*weights, *(value.name for value in others)])
    for value in others:
        if value.name in weights and value is not weights[value.name]:
            value.name = unused.numbered(value.name)
