"""One node on its own, and its gradient rule set against a finite difference along one random direction.

For any step s and weights u, the rule's gradient of u, dotted with s, must equal u · (f(x + s) − f(x − s)) / 2. That
tests every element of the Jacobian at once, in a few runs however large the tensors are. Where the slopes to the left
and to the right differ there is a kink, and u is 0 there.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.autodiff.request import Request
from workbench.diagnosis.nonfinite.elements import index_in, index_text
from workbench.graph.dtypes import Array, is_float, read_only
from workbench.graph.graph import Graph
from workbench.graph.node import EMPTY, Node
from workbench.graph.schemas import schema_of
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.text import number, quoted
from workbench.trace.norms import computed_gradient
from workbench.trace.trace import Trace

_FLOAT64 = np.dtype(np.float64)


class CannotProbe(Exception):
    """The text says why."""


class Point(NamedTuple):
    """Where a node is checked: its operands, and those of its outputs that have a gradient."""

    trace: Trace
    node: Node
    operands: Mapping[str, Any]
    outputs: Sequence[str]


class Probe:
    """A node as a function from one vector to another.

    x: the operands named by `tensors`, laid end to end in float64. y: likewise the outputs that have a gradient.
    With `wide`, every float operand that may be float64 is.
    """

    def __init__(self, point: Point, tensors: Sequence[str], *, wide: bool) -> None:
        trace, node, operands, outputs = point
        values = {**operands, **(_widened(node, operands) if wide else {})}
        self.node, self._limits = node, trace.plan.limits
        self.inputs = {name: values.pop(name) for name in tensors}
        weights = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        self._fed = {name: value for name, value in values.items() if name not in weights}
        self._graph = Graph(
            nodes=(node,),
            inputs=(*tensors, *self._fed),
            outputs=tuple(outputs),
            weights=MappingProxyType(weights),
            constants=frozenset(weights),
            opsets=trace.graph.opsets,
            functions=trace.graph.functions,
        )
        self.x = _end_to_end(self.inputs.values())
        self.first_run = self._run(self.x, None)
        self.outputs = self._results(self.first_run)
        self.y = _end_to_end(self.outputs.values())
        self.itemsize = min(array.itemsize for array in (*self.inputs.values(), *self.outputs.values()))

    def at(self, x: Array) -> Array:
        results = self._results(self._run(x, None))
        if any(results[name].shape != like.shape for name, like in self.outputs.items()):
            raise CannotProbe("the shape of its result depends on its input's values")
        return _end_to_end(results.values())

    def gradient(self, x: Array, dy: Array) -> Array:
        """What the rule makes of a gradient for y."""
        trace = self._run(x, Request(_taken_apart(dy, self.outputs), tuple(self.inputs)))
        gradients = [gradient for name in self.inputs if (gradient := computed_gradient(trace, name)) is not None]
        if len(gradients) < len(self.inputs):
            raise CannotProbe("its rule does not run on its own")
        return _end_to_end(gradients)

    def _run(self, x: Array, request: Request | None) -> Trace:
        return run_job(Job(self._graph, self._fed | _taken_apart(x, self.inputs), (), self._limits, request, EMPTY))

    def _results(self, trace: Trace) -> dict[str, Array]:
        results = {name: trace.value(name) for name in self._graph.outputs if trace.iterations(name)}
        if len(results) < len(self._graph.outputs) or not all(map(is_float_array, results.values())):
            raise CannotProbe("it gives no float tensor when its input is moved")
        return results


def is_float_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype)


def _end_to_end(arrays: Iterable[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays], dtype=_FLOAT64, casting="unsafe")


def _taken_apart(vector: Array, like: Mapping[str, Array]) -> dict[str, Array]:
    parts = np.split(vector, np.cumsum([array.size for array in like.values()])[:-1])
    return {
        name: read_only(part.reshape(array.shape).astype(array.dtype, copy=False))
        for (name, array), part in zip(like.items(), parts, strict=True)
    }


def _element(position: int, like: Mapping[str, Array]) -> str:
    """How a message names one element of tensors that lie end to end."""
    for name, array in like.items():
        if position < array.size:
            return quoted(name) + index_text(index_in(array, position))
        position -= array.size
    raise IndexError(position)


def _widened(node: Node, operands: Mapping[str, Any]) -> dict[str, Array]:
    schema = schema_of(node)
    formals = {name: schema and schema.input(index) for index, name in enumerate(node.inputs)}
    return {
        name: read_only(value.astype(_FLOAT64))
        for name, value in operands.items()
        if is_float_array(value) and (not (formal := formals.get(name)) or _FLOAT64 in formal.dtypes)
    }


class _Precision(NamedTuple):
    step: float  # Relative to the input.
    tolerance: float  # Relative to the slope.
    noise: float  # Relative to the result.
    faintest: float  # The least mismatch that is worth following down to one element.


_BY_ITEMSIZE = {
    8: _Precision(1e-6, 1e-4, 1e-15, 1e-5),
    4: _Precision(3e-3, 1e-2, 2e-7, 2e-2),
    2: _Precision(1e-1, 1e-1, 4e-3, 4e-1),
}
_SHORTER = 0.37  # No simple fraction, or rounding could make the shorter step agree by chance.
_SAMPLE = 10_000


class _Slope(NamedTuple):
    """One element of the Jacobian."""

    input: int
    output: int
    by_rule: float
    measured: float


class Trial:
    """verdict: "unsure" if the differences themselves cannot be trusted.

    With `shaken`, the point is first moved a little, which takes it off ties and kinks.
    """

    def __init__(self, probe: Probe, random: np.random.Generator, *, shaken: bool) -> None:
        self._probe, self._precision = probe, _BY_ITEMSIZE[max(2, probe.itemsize)]
        x, y = probe.x, probe.y
        if shaken:
            x = x + _random_step(x, max(1e-3, self._precision.step), random)
            x = _end_to_end(_taken_apart(x, probe.inputs).values())
            y = probe.at(x)
        self._x, self._step = x, _random_step(x, self._precision.step, random)
        above, below = probe.at(x + self._step), probe.at(x - self._step)
        self._change = (above - below) / 2
        self._noise = self._precision.noise * (np.abs(y) + _typical(y)) / self._precision.tolerance
        self._scale = np.abs(self._change) + _typical(self._change) / 10 + self._noise
        self._scale[self._scale == 0] = _typical(self._step) or 1
        self._smooth = np.abs(above + below - 2 * y) < self._precision.tolerance * self._scale
        weights = np.where(
            self._smooth, random.choice([-1, 1], y.size) * random.uniform(0.5, 1.5, y.size) / self._scale, 0
        )
        # Any dtype holds weights of about a third. A lone weight of 1 would not show that a rule ignores dy.
        self._unit = 3 * _typical(weights) or 1
        self._weights = weights / self._unit
        self._is_finite = bool(np.isfinite(above + below).all())
        self._terms = np.where(self._step == 0, 0, probe.gradient(x, self._weights) * self._step)
        self.verdict = self._judge()

    def _judge(self) -> Literal["right", "wrong", "unsure"]:
        usable, tolerance = int(self._smooth.sum()), self._precision.tolerance
        mismatch = abs(self._terms.sum() - self._weighed(self._change)) * self._unit
        if usable < self._smooth.size / 4 or not (np.isfinite(mismatch) or self._is_finite):
            return "unsure"
        if mismatch <= 4 * tolerance * np.sqrt(usable):
            # Rounding in all elements could add up to that much, but so could a fault in one.
            return "wrong" if mismatch > self._precision.faintest and self._is_clearly_wrong() else "right"
        # Before blaming the rule, make sure that the difference is no artefact of rounding inside the kernel.
        shorter = self._difference(self._step * _SHORTER) / _SHORTER
        steady = np.abs(shorter - self._change)[self._smooth] < 3 * tolerance * self._scale[self._smooth]
        above = self._probe.at(self._x + self._step)
        is_rounded = self._probe.itemsize == 8 and np.array_equal(above, above.astype(np.float32), equal_nan=True)
        return "wrong" if steady.mean() > 0.9 and not is_rounded else "unsure"

    def complaint(self) -> str:
        """What is wrong with the rule, as a sentence."""
        probe, slope = self._probe, self._slope
        once, reversed_ = (probe.gradient(self._x, factor * self._weights) for factor in (1, -2))
        if once.any() and np.array_equal(once, reversed_):
            return "It ignores dy: by the chain rule, the slope must be multiplied by dy."
        if np.linalg.norm(reversed_ + 2 * once) > 0.1 * np.linalg.norm(once):
            return "Its result is not proportional to dy, as the chain rule has it."
        return (
            f"The slope of {_element(slope.output, probe.outputs)} in {_element(slope.input, probe.inputs)}, which is "
            f"{number(float(self._x[slope.input]))}, is {number(slope.measured)} by finite differences, but the rule "
            f"gives {number(slope.by_rule)}."
        )

    @property
    def error(self) -> float:
        """How far off the rule is, in the slope that fits worst."""
        return abs(self._slope.by_rule - self._slope.measured)

    @cached_property
    def _slope(self) -> _Slope:
        """The one that fits worst. Halves the inputs, and then the outputs, down to one of each."""
        probe = self._probe

        def over_inputs(part: slice) -> float:
            return float(self._terms[part].sum() - self._weighed(self._difference(_only(self._step, part))))

        at = _worst(self._terms.size, over_inputs)
        column = self._column(at, 1)

        def over_outputs(part: slice) -> float:
            weights = _only(self._weights, part)
            return float(probe.gradient(self._x, weights)[at] - np.nansum(weights * column))

        row = _worst(column.size, over_outputs)
        by_rule = probe.gradient(self._x, _only(np.ones(column.size), slice(row, row + 1)))[at]
        return _Slope(at, row, float(by_rule), float(column[row]))

    def _is_clearly_wrong(self) -> bool:
        """Whether it is off by more than the tolerance, and by far more than two lengths of step disagree."""
        slope, step = self._slope, abs(self._step[self._slope.input])
        column = self._column(slope.input, _SHORTER)
        unsteadiness = abs(column[slope.output] - slope.measured)
        scale = abs(slope.measured) + _typical(column) / 10 + self._noise[slope.output] / step
        return bool(
            self._smooth[slope.output] and self.error > max(2 * self._precision.tolerance * scale, 30 * unsteadiness)
        )

    def _column(self, at: int, length: float) -> Array:
        """The slope of every output in one input."""
        step = _only(self._step * length, slice(at, at + 1))
        return np.asarray(self._difference(step) / step[at])

    def _difference(self, step: Array) -> Array:
        return np.asarray((self._probe.at(self._x + step) - self._probe.at(self._x - step)) / 2)

    def _weighed(self, change: Array) -> float:
        return float(self._weights[self._smooth] @ change[self._smooth])


def _typical(array: Array) -> float:
    """The usual size of the elements that are neither 0 nor infinite. A mask of −1e38 does not count for much."""
    sizes = np.abs(array[np.isfinite(array) & (array != 0)])
    return float(np.quantile(sizes[:: sizes.size // _SAMPLE + 1], 0.25)) if sizes.size else 0.0


def _random_step(x: Array, size: float, random: np.random.Generator) -> Array:
    step = random.uniform(-size, size, x.size)
    step += np.copysign(size / 2, step)
    step *= np.abs(x) + (_typical(x) or 1)
    step[~np.isfinite(x)] = 0
    return step


def _only(array: Array, part: slice) -> Array:
    kept = np.zeros(array.size)
    kept[part] = array[part]
    return kept


def _worst(size: int, mismatch: Callable[[slice], float]) -> int:
    """The position at which a mismatch that adds up over positions is large. NaN is the largest."""
    start, stop = 0, size
    while stop - start > 1:
        middle = (start + stop) // 2
        left, right = abs(mismatch(slice(start, middle))), abs(mismatch(slice(middle, stop)))
        start, stop = (start, middle) if np.isnan(left) or left >= right else (middle, stop)
    return start
