"""`wb.from_torch`: a PyTorch module as a graph, through PyTorch's own ONNX exporter."""

import importlib.util
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from workbench.errors import WorkbenchError
from workbench.formats.onnx_in import load
from workbench.graph.graph import Graph
from workbench.text import printable

_TRAINING = re.compile(r"aten\._native_batch_norm_legit(_functional)?\.default\]\(args = \(([^,]+, ){5}True")


def from_torch(module: Any, args: Any, *, kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None) -> Graph:
    """The graph that a `torch.nn.Module` computes on example inputs. The weights are copied.

    args, kwargs: what the module is called with: a tensor, or a tuple of arguments. The graph's inputs take the names
        of the parameters of `forward`.
    dynamic_shapes: as for `torch.onnx.export`, such as ({0: "batch"},). Without it the graph takes only these shapes.

    Parameters keep their `state_dict` names; one that has two is called by the first. Buffers become constants. Each
    node keeps its module's scope and its line of your code. Call `module.eval()` first to get the graph of inference.
    """
    if missing := [name for name in ("torch", "onnxscript") if importlib.util.find_spec(name) is None]:
        raise WorkbenchError(f"from_torch needs PyTorch's ONNX exporter: pip install {' '.join(missing)}")
    import torch

    if not isinstance(module, torch.nn.Module):
        raise WorkbenchError(f"from_torch takes a torch.nn.Module and example inputs, not {type(module).__name__}.")

    def tensor(value: Any) -> Any:
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    try:
        with _quietly():
            program: Any = torch.onnx.export(
                module,
                tuple(map(tensor, args if isinstance(args, tuple) else (args,))),
                kwargs={name: tensor(value) for name, value in (kwargs or {}).items()},
                dynamic_shapes=dynamic_shapes,
                dynamo=True,
                optimize=False,  # The optimiser would fold parameters into each other, and rename them.
                verbose=False,
            )
    except Exception as error:  # It runs the user's code.
        raise WorkbenchError(f"PyTorch could not export {type(module).__name__}: {_reason(error)}") from error
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    weights = program.model.graph.initializers
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name in weights and first_names[id(parameter)] not in weights:
            weights[name].name = first_names[id(parameter)]
    graph = load(_with_batch_statistics(program.model_proto))
    parameters = {name for name, p in module.named_parameters(remove_duplicate=False) if p.is_floating_point()}
    return replace(graph, name=type(module).__name__, constants=frozenset(graph.weights).difference(parameters))


def _with_batch_statistics(model: onnx.ModelProto) -> onnx.ModelProto:
    """The exporter writes a BatchNorm in training mode as one in inference mode, which gives other values."""
    bodies = [model.graph]
    for body in bodies:
        for node in body.node:
            bodies += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            if node.op_type == "BatchNormalization" and any(_TRAINING.search(e.value) for e in node.metadata_props):
                for attribute in node.attribute:
                    if attribute.name == "training_mode" and not attribute.i:
                        attribute.i = 1
                        node.output[1:] = [f"{node.output[0]}.running_{part}" for part in ("mean", "var")]
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs each torchvision operator that it lacks, and warns of its own deprecations."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", "Exporting a model while it is in training mode")
            yield
    finally:
        logger.setLevel(level)


def _reason(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return printable(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
