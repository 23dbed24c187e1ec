"""What the user asked to run, and the plan that follows from it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from workbench.autodiff.request import Request, parse_request
from workbench.errors import WorkbenchError, is_whole
from workbench.graph.dtypes import Array
from workbench.graph.graph import Graph, require_graph
from workbench.graph.iterations import Address
from workbench.graph.nesting import checked_extent
from workbench.graph.node import EMPTY, as_plain_data
from workbench.limits import Limits
from workbench.runtime.executor import Executor
from workbench.runtime.inputs.generated import generated_inputs
from workbench.runtime.inputs.given import fed_inputs
from workbench.runtime.policies import order_for
from workbench.runtime.program import program_of
from workbench.scheduler.orders import FILE_ORDER, Order
from workbench.trace.plan import Plan


@dataclass(frozen=True, eq=False)
class Job:
    graph: Graph
    fed: Mapping[str, Any]
    generated: tuple[str, ...]
    limits: Limits
    request: Request | None
    edits: Mapping[Address, Array]
    files: tuple[Path, ...] = ()  # Those that the inputs were read from.
    salt: str = ""  # Random nodes draw other numbers for each.
    order: Order = FILE_ORDER

    @staticmethod
    def of(graph: Graph, inputs: Any, backward: Any, wrt: Any, dims: Mapping[str, Any] | None, limits: Limits) -> "Job":
        """Checks and copies the arguments of `run` or `debug`."""
        require_graph(graph, "A run")
        checked_extent(graph)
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

    def edited(self, edits: Mapping[Address, Array]) -> "Job":
        computed = self.plan().full_graph.writer
        fed = {at.name: array for at, array in edits.items() if not at.scope and at.name not in computed}
        generated = tuple(name for name in self.generated if name not in fed)
        return replace(self, edits=edits, fed={**self.fed, **fed}, generated=generated)

    def ordered(self, order: Any, workers: Any = 1) -> "Job":
        """Checks the `order` and `workers` of a run."""
        if not is_whole(workers) or workers < 1:
            raise WorkbenchError(f"workers is a whole number, 1 or more, not {workers!r}.")
        return replace(self, order=replace(order_for(self.plan(), order), workers=int(workers)))

    def __reduce__(self) -> Any:
        return as_plain_data(self)

    @property
    def sources(self) -> dict[str, Any]:
        return {**self.graph.weights, **self.fed}

    def executor(self) -> Executor:
        edited = {at.name: array for at, array in self.edits.items() if not at.scope and at.name in self.graph.writer}
        return program_of(self.graph).executor({**self.fed, **edited}, self.limits, self.request)

    def plan(self) -> Plan:
        return self.executor().plan


def _files_among(inputs: Any) -> tuple[Path, ...]:
    given = inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, list | tuple) else [inputs]
    paths = (os.path.expanduser(item) for item in given if isinstance(item, str | os.PathLike))  # noqa: PTH111
    return tuple(Path(path).absolute() for path in paths if os.path.exists(path))  # noqa: PTH110 (It may be any text.)
