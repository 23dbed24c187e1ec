"""`wb.from_torch`: a PyTorch module as a graph, through PyTorch's own ONNX exporter."""

import importlib.util
import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from workbench.errors import WorkbenchError, WorkbenchWarning
from workbench.formats.onnx.load import load
from workbench.graph.code_lines import exported_frames
from workbench.graph.graph import Graph
from workbench.graph.order import reachable
from workbench.text import listing, printable

# The check's verdict is saved with the header, and `load` makes a finding of it again.
_KEYS = {"error": "workbench.v1.difference", "warning": "workbench.v1.unchecked"}


def from_torch(module: Any, args: Any, *, kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None) -> Graph:
    """The graph that a `torch.nn.Module` computes on example inputs. The weights are copied.

    args, kwargs: what the module is called with: a tensor, or a tuple of arguments. The graph's inputs take the names
        of the parameters of `forward`.
    dynamic_shapes: as for `torch.onnx.export`, such as ({0: "batch"},). Without it the graph takes only these shapes.

    Parameters keep their `state_dict` names; one that has two is called by the first. Buffers become constants. Each
    node keeps its module's scope and its line of your code. Call `module.eval()` first to get the graph of inference.
    Gradients stop where the module has `detach`, `no_grad`, `inference_mode` or a `padding_idx`.

    The module and the graph are then run on the example inputs, and their outputs and gradients compared. If they
    differ, every run of the graph has an error finding that says where. The module is left as it was.
    """
    if missing := [name for name in ("torch", "onnxscript") if importlib.util.find_spec(name) is None]:
        raise WorkbenchError(f"from_torch needs PyTorch's ONNX exporter: pip install {' '.join(missing)}")
    import torch

    from workbench.pytorch.example import Example
    from workbench.pytorch.exporting import export
    from workbench.pytorch.self_check import reason_of, self_check

    if not isinstance(module, torch.nn.Module):
        raise WorkbenchError(f"from_torch takes a torch.nn.Module and example inputs, not {type(module).__name__}.")

    def exported(*, with_gradients: bool) -> Any:
        with example.borrowed(copy_parameters=False), torch.set_grad_enabled(with_gradients):
            return export(module, example.arguments(), dynamic_shapes)

    with _quietly():
        try:
            example = Example(module, args, kwargs)
            try:
                model = exported(with_gradients=True)  # Else the module's own no_grad would leave no mark.
            except torch.onnx.OnnxExporterError:  # Some attention layers export only without.
                model = exported(with_gradients=False)
        except Exception as error:  # It runs the user's code.
            raise WorkbenchError(f"PyTorch could not export {type(module).__name__}: {reason_of(error)}") from error
        graph = load(model)
        del model  # It holds the weights once more.
        parameters = {name for name, p in module.named_parameters(remove_duplicate=False) if p.is_floating_point()}
        graph = replace(graph, name=type(module).__name__, constants=frozenset(graph.weights).difference(parameters))
        findings = self_check(graph, example)
    for finding in findings:
        warnings.warn(finding.message, WorkbenchWarning, stacklevel=2)
        graph.header.metadata_props.add(key=_KEYS[finding.severity], value=finding.message)
        if finding.node:
            graph.header.metadata_props.add(key=f"{_KEYS[finding.severity]}.node", value=finding.node)
    if functions := _custom_functions(graph, torch.autograd.Function):  # On other inputs their backward may matter.
        message = f"PyTorch exports the forward of {listing(functions)} without the backward."
        warnings.warn(f"{message} Gradients are those of the operators in it.", WorkbenchWarning, stacklevel=2)
    return replace(graph, findings=(*findings, *graph.findings))


def _custom_functions(graph: Graph, base: type) -> list[str]:
    """The subclasses of autograd's Function whose forward made a node. Only stack traces tell."""
    frames = {(file, int(line)) for node in graph.nodes for file, line, _ in exported_frames(node.metadata, node.doc)}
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
