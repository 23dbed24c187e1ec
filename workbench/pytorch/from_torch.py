"""`wb.from_torch`: a PyTorch module as a graph, through PyTorch's own ONNX exporter."""

import importlib.util
import inspect
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, WorkbenchWarning
from workbench.formats.onnx.load import load
from workbench.graph.graph import Graph
from workbench.graph.names import Namespace
from workbench.graph.order import reachable
from workbench.pytorch.edges import edge_translations
from workbench.pytorch.repairs import repair
from workbench.pytorch.source_lines import keeping_helpers
from workbench.pytorch.splits import split_translations
from workbench.text import listing, names, printable

_FRAME = re.compile(r'File "(.*)", line (\d+), in forward')
_ONLY_WITHOUT_GRADIENTS = (
    "PyTorch exports this module only with gradients off. Gradients will pass through any no_grad block in its forward."
)


def from_torch(module: Any, args: Any, *, kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None) -> Graph:
    """The graph that a `torch.nn.Module` computes on example inputs. The weights are copied.

    args, kwargs: what the module is called with: a tensor, or a tuple of arguments. The graph's inputs take the names
        of the parameters of `forward`.
    dynamic_shapes: as for `torch.onnx.export`, such as ({0: "batch"},). Without it the graph takes only these shapes.

    Parameters keep their `state_dict` names; one that has two is called by the first. Buffers become constants. Each
    node keeps its module's scope and its line of your code. Call `module.eval()` first to get the graph of inference.
    Gradients stop where the module has `detach`, `no_grad` or a `padding_idx`. The `backward` of a custom
    `torch.autograd.Function` is lost, with a warning.
    """
    if missing := [name for name in ("torch", "onnxscript") if importlib.util.find_spec(name) is None]:
        raise WorkbenchError(f"from_torch needs PyTorch's ONNX exporter: pip install {' '.join(missing)}")
    import torch

    if not isinstance(module, torch.nn.Module):
        raise WorkbenchError(f"from_torch takes a torch.nn.Module and example inputs, not {type(module).__name__}.")

    floats = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.get_default_dtype())

    def example(value: Any) -> Any:
        """A copy, since the exporter takes a tensor that is passed twice for one input."""
        if isinstance(value, np.ndarray):
            return torch.tensor(value, dtype=floats if value.dtype == np.float64 else None)
        if type(value) in (tuple, list):
            return type(value)(map(example, value))
        if isinstance(value, Mapping) and (type(value) is dict or value is kwargs):
            return {name: example(item) for name, item in value.items()}
        return value.detach().clone() if isinstance(value, torch.Tensor) else value

    def export(*, with_gradients: bool) -> Any:
        with _quietly(), keeping_helpers(torch), torch.set_grad_enabled(with_gradients):
            return torch.onnx.export(
                module,
                example(tuple(args) if isinstance(args, tuple) else (args,)),
                kwargs=example(kwargs or {}),
                dynamic_shapes=dynamic_shapes,
                dynamo=True,
                custom_translation_table=split_translations(torch.ops.aten) | edge_translations(torch.ops.aten),
                optimize=False,  # The optimiser would fold parameters into each other, and rename them.
                verbose=False,
            )

    losses = []
    try:
        try:
            program = export(with_gradients=True)  # Else the module's own no_grad would leave no mark.
        except torch.onnx.OnnxExporterError:  # Some attention layers export only without.
            program = export(with_gradients=False)
            losses.append(_ONLY_WITHOUT_GRADIENTS)
        _name_weights(program.model.graph, module)
        model = program.model_proto
    except Exception as error:  # It runs the user's code.
        raise WorkbenchError(f"PyTorch could not export {type(module).__name__}: {_reason(error)}") from error
    repair(model, {call.name: call.meta for call in program.exported_program.graph.nodes})
    for loss in (*losses, *_losses(program.exported_program, torch.autograd.Function)):
        warnings.warn(loss, WorkbenchWarning, stacklevel=2)
    graph = load(model)
    parameters = {name for name, p in module.named_parameters(remove_duplicate=False) if p.is_floating_point()}
    return replace(graph, name=type(module).__name__, constants=frozenset(graph.weights).difference(parameters))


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


def _losses(exported: Any, function_base: type) -> Iterator[str]:
    """The reasons why gradients will not be PyTorch's."""
    if functions := _custom_functions(exported.graph.nodes, function_base):
        yield (
            f"PyTorch exports the forward of {listing(functions)} without the backward. Gradients through it are "
            "those of the operators in its forward, and may differ from PyTorch's."
        )
    if changed := exported.graph_signature.parameters_to_mutate:
        yield (
            f"The forward changes {names(changed.values())} in place. No gradient passes through that change, though "
            "PyTorch gives one to the new value. Make the change outside forward."
        )


def _custom_functions(calls: Iterable[Any], base: type) -> list[str]:
    """The subclasses of autograd's Function whose forward made one of these calls. Only stack traces tell."""
    frames = {(file, int(line)) for call in calls for file, line in _FRAME.findall(call.meta.get("stack_trace") or "")}
    found = []
    subclasses: list[Any] = base.__subclasses__()
    for function in reachable(subclasses, lambda parent: parent.__subclasses__()):
        code = getattr(inspect.unwrap(function.forward), "__code__", None)
        if code and not frames.isdisjoint((code.co_filename, line) for *_, line in code.co_lines()):
            found.append(printable(function.__name__))
    return sorted(set(found))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs each torchvision operator that it lacks, and pages of tracebacks when it fails."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def _reason(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    first, _, rest = str(error).strip().partition("\n")
    more = " " + " ".join(rest.split())[:300] if first.rstrip().endswith(":") else ""
    return printable(f"{type(error).__name__}: {first}{more}")
