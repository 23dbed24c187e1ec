"""Workbench: a visual debugger for neural-network graphs.

import workbench as wb

trace = wb.run(wb.load("model.onnx"), backward=True)
wb.show(trace)
"""

import importlib
from typing import TYPE_CHECKING, Any

from workbench import events
from workbench.autodiff.gradients import Gradients, differentiate
from workbench.dims.dims import Dims, infer_dims
from workbench.errors import WorkbenchError, WorkbenchWarning
from workbench.findings import Finding
from workbench.formats.onnx_in import load
from workbench.formats.onnx_out import save
from workbench.formats.torch_in import from_torch
from workbench.graph.builder import Builder
from workbench.graph.collector import few_collections as _few_collections
from workbench.graph.emitter import Tensor
from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.limits import Limits
from workbench.ops.custom import register, unregister
from workbench.planning import Backend, CostTable, MemoryPlan, Placement, heft, place, plan_memory
from workbench.runtime.debugger import Debugger, debug
from workbench.runtime.history import History
from workbench.runtime.optimizers import SGD, Adam
from workbench.runtime.run import run
from workbench.runtime.train import train
from workbench.trace.file.reading import open_trace
from workbench.trace.trace import Trace
from workbench.verify.compare import assert_agrees, compare
from workbench.verify.comparison import Comparison
from workbench.verify.golden_recording import save_golden
from workbench.verify.gradient_check import GradientCheck, check_gradients
from workbench.verify.precision import with_precision
from workbench.verify.reproduction import save_reproduction

if TYPE_CHECKING:
    from workbench.views import plots as plot
    from workbench.views.export import export_html
    from workbench.views.widget import show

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
    "GradientCheck",
    "Gradients",
    "Graph",
    "History",
    "Limits",
    "MemoryPlan",
    "Node",
    "Placement",
    "Tensor",
    "Trace",
    "WorkbenchError",
    "WorkbenchWarning",
    "assert_agrees",
    "check_gradients",
    "compare",
    "debug",
    "differentiate",
    "events",
    "export_html",
    "from_torch",
    "heft",
    "infer_dims",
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
    "show",
    "train",
    "unregister",
    "with_precision",
]

# The widgets and matplotlib take long to import, and a script may need neither.
_LAZY = {"export_html": "workbench.views.export", "show": "workbench.views.widget"}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("workbench.views.plots")
    if name not in _LAZY:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    with _few_collections():  # A full collection would walk through every trace in memory.
        return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
