"""The kinds of thing that the viewer shows."""

import os

from workbench.compare.comparison import Comparison
from workbench.dims.dims import Dims, infer_dims
from workbench.errors import WorkbenchError
from workbench.formats.onnx.load import load
from workbench.graph.graph import Graph
from workbench.planning.memory.arena import MemoryPlan
from workbench.planning.placement.placing import Placement
from workbench.precision.mending import Mending
from workbench.runtime.debugger import Debugger
from workbench.trace.trace import Trace
from workbench.views.subjects.compared import ComparisonSubject
from workbench.views.subjects.gains import MendingSubject
from workbench.views.subjects.memory import MemorySubject
from workbench.views.subjects.placement import PlacementSubject
from workbench.views.subjects.subject import Subject, without_a_run


def subject_of(obj: object) -> Subject:
    match obj:
        case str() | os.PathLike():
            return subject_of(load(obj))
        case Debugger():
            return Subject(obj.trace.recording, obj.trace.recording.head, obj)
        case Trace():
            return Subject(obj.recording, obj.step, obj)
        case Dims():
            return Subject(without_a_run(obj), -1, obj)
        case Graph():
            dims = infer_dims(obj)
            return Subject(without_a_run(dims), -1, "\n".join([repr(obj), *map(str, dims.findings)]))
        case Placement():
            return PlacementSubject(obj)
        case MemoryPlan():
            return MemorySubject(obj)
        case Comparison():
            return ComparisonSubject(obj)
        case Mending():
            return MendingSubject(obj)
    kinds = "a graph, dims, a trace, a debugger, a comparison, a mending, a placement or a memory plan"
    raise WorkbenchError(f"The viewer shows {kinds}, not {type(obj).__name__}.")
