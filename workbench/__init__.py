"""Workbench: a visual debugger for neural-network graphs.

import workbench as wb

trace = wb.run(wb.load("model.onnx"), backward=True)
wb.show(trace)
"""

import importlib
from typing import TYPE_CHECKING, Any

from workbench import events
from workbench.autodiff.gradients import Gradients, differentiate
from workbench.compare.compare import assert_agrees, compare
from workbench.compare.comparison import Comparison
from workbench.compare.golden.saving import save_golden
from workbench.dims.dims import Dims, infer_dims
from workbench.errors import WorkbenchError, WorkbenchWarning
from workbench.findings import Finding
from workbench.formats.onnx.load import load
from workbench.formats.onnx.save import save
from workbench.generation.divergence import GenerationComparison
from workbench.generation.lockstep import compare_generation
from workbench.gradcheck.check import GradientCheck, check_gradients
from workbench.graph.builder import Builder
from workbench.graph.emitter import Tensor
from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.limits import Limits
from workbench.ops.core.custom import register, unregister
from workbench.planning.memory.arena import MemoryPlan, plan_memory
from workbench.planning.placement.backend import Backend
from workbench.planning.placement.cost_table import CostTable
from workbench.planning.placement.placing import Placement, heft, place
from workbench.precision.halving import with_precision
from workbench.precision.keeping import keep_in_float
from workbench.precision.mending import Mending
from workbench.pytorch.from_torch import from_torch
from workbench.runtime.debugger import Debugger, debug
from workbench.runtime.run import run
from workbench.scanning.scan import scan
from workbench.scanning.tally import Scan
from workbench.trace.file.reading import open_trace
from workbench.trace.trace import Trace
from workbench.training.history import History
from workbench.training.optimizers import SGD, Adam
from workbench.training.train import train
from workbench.transforms.reproduction import save_reproduction
from workbench.tuning import few_collections as _few_collections

if TYPE_CHECKING:
    from workbench.views import plots as plot
    from workbench.views.export import export_html
    from workbench.views.jupyter.widget import show
    from workbench.views.stills.dot import to_graphviz
    from workbench.views.stills.export import export_picture

__all__ = [
    "SGD",
    "Adam",
    "Backend",
    "Builder",
    "Comparison",
    "CostTable",
    "Debugger",
    "Dims",
    "Finding",
    "GenerationComparison",
    "GradientCheck",
    "Gradients",
    "Graph",
    "History",
    "Limits",
    "MemoryPlan",
    "Mending",
    "Node",
    "Placement",
    "Scan",
    "Tensor",
    "Trace",
    "WorkbenchError",
    "WorkbenchWarning",
    "assert_agrees",
    "check_gradients",
    "compare",
    "compare_generation",
    "debug",
    "differentiate",
    "events",
    "export_html",
    "export_picture",
    "from_torch",
    "heft",
    "infer_dims",
    "keep_in_float",
    "load",
    "open_trace",
    "place",
    "plan_memory",
    "plot",
    "register",
    "run",
    "save",
    "save_golden",
    "save_reproduction",
    "scan",
    "show",
    "to_graphviz",
    "train",
    "unregister",
    "with_precision",
]

# The widgets and matplotlib take long to import, and a script may need neither.
_LAZY = {
    "export_html": "workbench.views.export",
    "export_picture": "workbench.views.stills.export",
    "show": "workbench.views.jupyter.widget",
    "to_graphviz": "workbench.views.stills.dot",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("workbench.views.plots")
    if name not in _LAZY:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    with _few_collections():  # A full collection would walk through every trace in memory.
        return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
