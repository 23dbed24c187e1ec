"""One node on its own, as a function of one of its inputs, and what its gradient rule says about that function."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from workbench.autodiff.request import Request
from workbench.diagnosis.nonfinite.elements import index_in
from workbench.graph.dtypes import Array, is_float, read_only
from workbench.graph.graph import Graph
from workbench.graph.node import EMPTY, Node
from workbench.graph.schemas import schema_of
from workbench.limits import Limits
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.trace.gradients import computed_gradient
from workbench.trace.trace import Trace

_FLOAT64 = np.dtype(np.float64)


class CannotProbe(Exception):
    """The text says why."""


class Probe:
    """x: the input's value. y: the outputs that have a gradient, laid end to end in float64.

    With `wide`, every float operand that may be float64 is.
    """

    def __init__(
        self,
        graph: Graph,
        node: Node,
        operands: Mapping[str, Any],
        tensor: str,
        outputs: Sequence[str],
        limits: Limits,
        *,
        wide: bool,
    ) -> None:
        values = {**operands, **(_widened(node, operands) if wide else {})}
        self.node, self.tensor, self.x = node, tensor, values.pop(tensor)
        self._outputs, self._limits = tuple(outputs), limits
        weights = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        self._fed = {name: value for name, value in values.items() if name not in weights}
        self._graph = replace(
            graph,
            nodes=(node,),
            inputs=(tensor, *self._fed),
            outputs=self._outputs,
            weights=MappingProxyType(weights),
            constants=frozenset(weights),
            declared=EMPTY,
            aliases=EMPTY,
            unreadable=EMPTY,
            cuts=EMPTY,
        )
        self.first_run = self._run(self.x, None)
        self._like = self._results(self.first_run)
        self.y = _end_to_end(self._like)
        self.coarsest = min((self.x, *self._like), key=lambda array: array.itemsize).dtype

    def at(self, x: Array) -> Array:
        results = self._results(self._run(x, None))
        if [result.shape for result in results] != [like.shape for like in self._like]:
            raise CannotProbe("the shape of its result depends on its input's values")
        return _end_to_end(results)

    def gradient(self, x: Array, dy: Array) -> Array:
        """What the rule makes of a gradient for y."""
        parts = np.split(dy, np.cumsum([like.size for like in self._like[:-1]], dtype=int))
        seeds = [part.reshape(like.shape).astype(like.dtype) for part, like in zip(parts, self._like, strict=True)]
        trace = self._run(x, Request(dict(zip(self._outputs, seeds, strict=True)), (self.tensor,)))
        gradient = computed_gradient(trace, self.tensor)
        if gradient is None:
            raise CannotProbe("its rule does not run on its own")
        return gradient

    def element_of_y(self, position: int) -> tuple[str, tuple[int, ...]]:
        ends = np.cumsum([like.size for like in self._like])
        at = int(np.searchsorted(ends, position, "right"))
        return self._outputs[at], index_in(self._like[at], position - int(ends[at]) + self._like[at].size)

    def _run(self, x: Array, request: Request | None) -> Trace:
        fed = {**self._fed, self.tensor: read_only(np.asarray(x, self.x.dtype).view())}
        return run_job(Job(self._graph, fed, (), self._limits, request, EMPTY))

    def _results(self, trace: Trace) -> list[Array]:
        results = [trace.value(name) if trace.iterations(name) else None for name in self._outputs]
        if not all(isinstance(result, np.ndarray) and is_float(result.dtype) for result in results):
            raise CannotProbe("it gives no float tensor when its input is moved")
        return results  # type: ignore[return-value]


def _end_to_end(arrays: Sequence[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays], dtype=_FLOAT64, casting="unsafe")


def _widened(node: Node, operands: Mapping[str, Any]) -> dict[str, Array]:
    schema = schema_of(node)
    formals = {name: schema and schema.input(index) for index, name in enumerate(node.inputs)}
    return {
        name: read_only(value.astype(_FLOAT64))
        for name, value in operands.items()
        if is_float(getattr(value, "dtype", None)) and (not (formal := formals.get(name)) or _FLOAT64 in formal.dtypes)
    }
