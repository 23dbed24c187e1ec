"""Training, one step at a time: run forward and backward, then move each weight against its gradient."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workbench.autodiff.request import may_be_float
from workbench.dims.shapes import Shapes
from workbench.errors import WorkbenchError, one_or_several
from workbench.findings import Finding, no_errors
from workbench.graph.dtypes import FLOAT32, Array, read_only
from workbench.graph.graph import Graph
from workbench.graph.learning import learned_weights, running_statistics, updated_statistics, weights_inside
from workbench.graph.order import reachable
from workbench.graph.values import count_nonfinite
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.ops.randomness import may_draw
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.text import names, number, quoted, shape_text
from workbench.trace.norms import computed_gradient
from workbench.trace.trace import Trace
from workbench.training.optimizers import SGD, Adam, Optimizer


class TrainingStep(NamedTuple):
    """trace: the forward and backward pass, with the weights as they were before the update.

    loss: NaN if it was never computed.
    gradients: of the weights that are trained, as far as they were computed.
    weights: those that change, after the update. A step that is not ok leaves them as they were, and is the last.
    findings: the trace's, and the update's.
    """

    trace: Trace
    loss: float
    trained: tuple[str, ...]
    gradients: Mapping[str, Array]
    weights: Mapping[str, Array]
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return no_errors(self.findings)


def training_steps(
    graph: Graph,
    batches: Iterable[Any],
    optimizer: Optimizer,
    loss: Any = None,
    wrt: Any = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Iterator[TrainingStep]:
    """One step for each batch, which is anything that `wb.run` takes as inputs. No step is held on to."""
    trainer = _Trainer(graph, optimizer, loss, wrt, limits)
    return map(trainer.step, _until_it_fails(batches, trainer))


def _until_it_fails(batches: Iterable[Any], trainer: "_Trainer") -> Iterator[Any]:
    for batch in batches:
        yield batch
        if trainer.has_failed:
            return


class _Trainer:
    def __init__(self, graph: Graph, optimizer: Optimizer, loss: Any, wrt: Any, limits: Limits) -> None:
        if not isinstance(optimizer, SGD | Adam):
            raise WorkbenchError(f"optimizer takes wb.SGD(...) or wb.Adam(...), not {optimizer!r}.")
        self._graph, self._limits = graph, limits
        self._loss = None if loss is None else graph.tensor(loss)
        self._trained = _trained(graph, wrt)
        self._statistics = {name: name for name in running_statistics(graph) if name not in self._trained}
        self._weights = {name: graph.weights[name] for name in (*self._trained, *self._statistics)}
        # An update is often smaller than the last digit of a half-precision weight, so the sum is kept wider.
        self._precise = {name: _widened(graph.weights[name]) for name in self._trained}
        self._descents = {name: optimizer._descent() for name in self._trained}
        self._draws = any(map(may_draw, graph.nodes))
        self._steps = 0
        self.has_failed = False

    def step(self, batch: Any) -> TrainingStep:
        if self._loss is None:
            self._loss = _only_loss(Job.of(self._graph, batch, False, None, None, self._limits).plan().shapes)
        job = Job.of(self._graph, batch, self._loss, self._trained, None, self._limits)
        if fed := [name for name in job.fed if name in self._weights]:
            raise WorkbenchError(f"The data holds {names(fed)}, which training changes. Leave that out of one of them.")
        salt = str(self._steps) if self._draws and self._steps else ""  # Dropout must drop other units at every step.
        trace = run_job(replace(job, fed={**job.fed, **self._weights}, salt=salt))
        loss, findings = _loss_value(trace, self._loss), trace.findings
        gradients = {name: array for name in self._trained if (array := computed_gradient(trace, name)) is not None}
        if trace.ok:
            if not self._steps:
                _require_dependence(self._graph, self._loss, self._trained)
            findings = [*self._update(trace, gradients), *findings]
        self._steps += 1
        step = TrainingStep(trace, loss, self._trained, gradients, self._weights, findings)
        self.has_failed = not step.ok
        return step

    def _update(self, trace: Trace, gradients: Mapping[str, Array]) -> list[Finding]:
        weights: dict[str, Array] = {}
        with np.errstate(all="ignore"):
            for name, momentum, old, new in _normalisations(trace, self._statistics):
                if name in weights:  # As in PyTorch, each call of a layer goes on from where the last left off.
                    new = read_only((new + momentum * (weights[name] - old)).astype(new.dtype))
                weights[name] = new
            for name, gradient in gradients.items():
                self._precise[name] = np.asarray(self._precise[name] - self._descents[name](_widened(gradient)))
                weights[name] = read_only(self._precise[name].astype(gradient.dtype, copy=False))
        for name, weight in weights.items():
            if count_nonfinite(weight) and not count_nonfinite(self._weights[name]):
                why = "a running statistic. Scale down what it measures"
                if name in gradients:
                    largest = number(float(np.abs(gradients[name]).max()))
                    why = f"whose gradient reaches {largest}. Lower the learning rate"
                message = f"The update leaves NaN or Inf in the weight {quoted(name)}, {why}."
                return [Finding("nonfinite", "error", message, tensor=name, phase="backward")]
        self._weights = self._weights | weights
        return []


def _normalisations(trace: Trace, weights: Mapping[str, str]) -> Iterator[tuple[str, float, Array, Array]]:
    """Each update of a running statistic, in order: the weight, the momentum, and the value read and written."""
    for name in dict.fromkeys(trace.order()) if weights else ():
        node = trace.graph.node(name)
        for old, new in updated_statistics(node).items():
            for iteration in range(trace.iterations(new)) if old in weights else ():
                yield weights[old], node.attributes.get("momentum", 0.9), trace.value(old), trace.value(new, iteration)
        if inside := weights_inside(node, weights):
            for iteration in range(trace.iterations_inside(name)):
                yield from _normalisations(trace.inside(name, iteration), inside)


def _widened(array: Array) -> Array:
    return array if array.itemsize >= FLOAT32.itemsize else array.astype(FLOAT32)


def _trained(graph: Graph, wrt: Any) -> tuple[str, ...]:
    if wrt is None:
        if not (learned := learned_weights(graph)):
            raise WorkbenchError("This graph has no parameter to train. Add one with b.parameter, or name one in wrt.")
        return learned
    chosen = tuple(dict.fromkeys(map(graph.tensor, one_or_several(wrt))))
    if others := [name for name in chosen if name not in graph.weights]:
        raise WorkbenchError(f"Only weights can be trained, and wrt also names {names(others)}.")
    return chosen


def _require_dependence(graph: Graph, loss: str, trained: tuple[str, ...]) -> None:
    upstream = reachable([loss], lambda name: graph.writer[name].reads if name in graph.writer else ())
    if set(upstream).isdisjoint(trained):
        raise WorkbenchError(f"The loss {quoted(loss)} depends on no weight that is trained: {names(trained)}.")


def _only_loss(shapes: Shapes) -> str:
    outputs = shapes.graph.output_tensors
    single = [name for name in outputs if may_be_float(shapes, name) and shapes.info(name).elements in (1, None)]
    if len(single) != 1:
        raise WorkbenchError(
            f"The loss must be a single float, and {len(single) or 'none'} of the outputs "
            f'({names(shapes.graph.outputs)}) could be it. Add one, or name it with loss="name".'
        )
    return single[0]


def _loss_value(trace: Trace, loss: str) -> float:
    if not trace.iterations(loss):
        return float("nan")
    value = trace.value(loss)
    if value.size != 1:
        raise WorkbenchError(
            f"The loss must be a single number, and {quoted(loss)} is {shape_text(value.shape)}. Reduce it, as with "
            "ReduceMean."
        )
    return float(value.item())
