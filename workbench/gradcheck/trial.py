"""Setting a gradient rule against a finite difference along one random direction.

For any step s and weights u, the rule's gradient of u, dotted with s, must equal u · (f(x + s) − f(x − s)) / 2. That
tests every element of the Jacobian at once, in a few runs however large the tensors are. Where the slopes to the left
and to the right differ there is a kink, and u is 0 there.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from workbench.diagnosis.nonfinite.elements import index_in
from workbench.gradcheck.probe import Probe
from workbench.graph.dtypes import Array


class _Precision(NamedTuple):
    step: float  # Relative to the input.
    tolerance: float  # Relative to the slope.
    noise: float  # Relative to the result.


_BY_ITEMSIZE = {
    8: _Precision(1e-6, 1e-4, 1e-15),
    4: _Precision(3e-3, 1e-2, 2e-7),
    2: _Precision(1e-1, 1e-1, 4e-3),
}
_SHORTER = 0.37  # No simple fraction, or rounding could make the shorter step agree by chance.
_SAMPLE = 10_000


class WrongSlope(NamedTuple):
    """One element of the Jacobian."""

    input: tuple[int, ...]
    output: str
    position: tuple[int, ...]
    by_rule: float
    measured: float


class Trial:
    """verdict: "unsure" if the differences themselves cannot be trusted.

    With `shaken`, the point is first moved a little, which takes it off ties and kinks.
    """

    def __init__(self, probe: Probe, random: np.random.Generator, *, shaken: bool) -> None:
        self._probe, self._precision = probe, _BY_ITEMSIZE[max(2, probe.coarsest.itemsize)]
        x, y = probe.x, probe.y
        if shaken:
            x = (x + _random_step(x, max(1e-3, self._precision.step), random)).astype(x.dtype)
            y = probe.at(x)
        self._x, self._step = x, _random_step(x, self._precision.step, random)
        above, below = probe.at(x + self._step), probe.at(x - self._step)
        self._change = (above - below) / 2
        noise = self._precision.noise * (np.abs(y) + _typical(y)) / self._precision.tolerance
        self._scale = np.abs(self._change) + _typical(self._change) / 10 + noise
        self._scale[self._scale == 0] = _typical(self._step) or 1
        self._smooth = np.abs(above + below - 2 * y) < self._precision.tolerance * self._scale
        weights = np.where(
            self._smooth, random.choice([-1, 1], y.size) * random.uniform(0.5, 1.5, y.size) / self._scale, 0
        )
        self._unit = _typical(weights) or 1  # The rule gets weights of about 1, which any dtype holds.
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
            return "right"
        # Before blaming the rule, make sure that the difference is no artefact of rounding inside the kernel.
        shorter = self._difference(self._step * _SHORTER) / _SHORTER
        steady = np.abs(shorter - self._change)[self._smooth] < 3 * tolerance * self._scale[self._smooth]
        above = self._probe.at(self._x + self._step)
        is_rounded = self._probe.coarsest.itemsize == 8 and np.array_equal(
            above, above.astype(np.float32), equal_nan=True
        )
        return "wrong" if steady.mean() > 0.9 and not is_rounded else "unsure"

    def wrong_slope(self) -> WrongSlope:
        """Halves the inputs, and then the outputs, down to one of each."""
        probe, terms = self._probe, self._terms.ravel()

        def over_inputs(part: slice) -> float:
            return float(terms[part].sum() - self._weighed(self._difference(_only(self._step, part))))

        at = _worst(terms.size, over_inputs)
        step = _only(self._step, slice(at, at + 1))
        column = self._difference(step) / step.flat[at]

        def over_outputs(part: slice) -> float:
            weights = _only(self._weights, part)
            return float(probe.gradient(self._x, weights).flat[at] - np.nansum(weights * column))

        row = _worst(column.size, over_outputs)
        by_rule = probe.gradient(self._x, _only(np.ones(column.size), slice(row, row + 1))).flat[at]
        return WrongSlope(index_in(self._x, at), *probe.element_of_y(row), float(by_rule), float(column[row]))

    def _difference(self, step: Array) -> Array:
        return np.asarray((self._probe.at(self._x + step) - self._probe.at(self._x - step)) / 2)

    def _weighed(self, change: Array) -> float:
        return float(self._weights[self._smooth] @ change[self._smooth])


def _typical(array: Array) -> float:
    """The usual size of the elements that are neither 0 nor infinite. A mask of −1e38 does not count for much."""
    sizes = np.abs(array[np.isfinite(array) & (array != 0)])
    return float(np.quantile(sizes[:: sizes.size // _SAMPLE + 1].astype(np.float64), 0.25)) if sizes.size else 0.0


def _random_step(x: Array, size: float, random: np.random.Generator) -> Array:
    step = np.asarray(random.uniform(-size, size, x.shape))
    step += np.copysign(size / 2, step)
    step *= np.abs(x, dtype=np.float64) + (_typical(x) or 1)
    step[~np.isfinite(x)] = 0
    return step


def _only(array: Array, part: slice) -> Array:
    kept = np.zeros(array.size)
    kept[part] = array.ravel()[part]
    return kept.reshape(array.shape)


def _worst(size: int, mismatch: Callable[[slice], float]) -> int:
    """The position at which a mismatch that adds up over positions is large. NaN is the largest."""
    start, stop = 0, size
    while stop - start > 1:
        middle = (start + stop) // 2
        left, right = abs(mismatch(slice(start, middle))), abs(mismatch(slice(middle, stop)))
        start, stop = (start, middle) if np.isnan(left) or left >= right else (middle, stop)
    return start
