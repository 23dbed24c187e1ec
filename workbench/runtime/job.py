"""What the user asked to run, and the plan that follows from it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from workbench.autodiff.driver import backward_pass
from workbench.autodiff.request import Request, parse_request
from workbench.dims.dims import dims_for
from workbench.errors import WorkbenchError
from workbench.formats.onnx.weights import check_unchanged
from workbench.graph.dtypes import Array
from workbench.graph.graph import Graph, require_graph
from workbench.graph.loops import Value
from workbench.graph.nesting import checked_extent
from workbench.graph.node import EMPTY
from workbench.limits import Limits
from workbench.ops.core.call import Info
from workbench.runtime.inputs.generated import generated_inputs
from workbench.runtime.inputs.given import fed_inputs
from workbench.trace.plan import Plan


@dataclass(frozen=True, eq=False)
class Job:
    graph: Graph
    fed: Mapping[str, Any]
    generated: tuple[str, ...]
    limits: Limits
    request: Request | None
    edits: Mapping[Value, Array]
    files: tuple[Path, ...] = ()  # Those that the inputs were read from.

    @staticmethod
    def of(graph: Graph, inputs: Any, backward: Any, wrt: Any, dims: Mapping[str, Any] | None, limits: Limits) -> "Job":
        """Checks and copies the arguments of `run` or `debug`."""
        require_graph(graph, "A run")
        checked_extent(graph)
        check_unchanged(graph)
        if not isinstance(limits, Limits):
            raise WorkbenchError(f"limits takes a wb.Limits, not {limits!r}.")
        if not isinstance(dims, Mapping | None):
            raise WorkbenchError(
                f"dims maps the names of dynamic axes to sizes, as in {{'batch': 2}}. It is not {dims!r}."
            )
        if inputs is not None and dims:
            raise WorkbenchError(
                "Sizes for dynamic axes are for generated inputs. Inputs that you give have their own."
            )
        generated = tuple(name for name in graph.inputs if name not in graph.cuts and inputs is None)
        fed = generated_inputs(graph, generated, dims or {}, limits) if inputs is None else fed_inputs(graph, inputs)
        job = Job(graph, fed, generated, limits, None, EMPTY, _files_among(inputs))
        return replace(job, request=parse_request(job.plan().shapes, backward, wrt))

    def edited(self, value: Value, array: Array, plan: Plan) -> "Job":
        job = replace(self, edits={**self.edits, value: array})
        if value[0] in plan.full_graph.writer:
            return job
        generated = tuple(name for name in self.generated if name != value[0])
        return replace(job, fed={**self.fed, value[0]: array}, generated=generated)

    @property
    def sources(self) -> dict[str, Any]:
        return {**self.graph.weights, **self.fed}

    def plan(self) -> Plan:
        graph, request, limits = self.graph, self.request, self.limits
        given = {**self.fed, **{name: array for (name, _), array in self.edits.items() if name in graph.writer}}
        # Without their values, so that nothing is folded from them and the plan serves any inputs of these shapes.
        infos = {name: Info.of(value)._replace(value=None) for name, value in given.items()}
        dims = dims_for(graph, infos, limits, for_run=True)

        def make() -> Plan:
            return Plan(dims, request and backward_pass(dims._shapes, request, limits), limits)

        if request and any(seed is not None for seed in request.seeds.values()):
            return make()
        return graph.remember(("plan", dims, request and (tuple(request.seeds), request.wrt)), make)


def _files_among(inputs: Any) -> tuple[Path, ...]:
    given = inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, list | tuple) else [inputs]
    paths = (os.path.expanduser(item) for item in given if isinstance(item, str | os.PathLike))  # noqa: PTH111
    return tuple(Path(path).absolute() for path in paths if os.path.exists(path))  # noqa: PTH110 (It may be any text.)
