"""How good a model's outputs are on the user's data, as one number."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from workbench.dims.dims import declaration
from workbench.errors import WorkbenchError
from workbench.graph.dtypes import HALF_PRECISION, SURELY_MASKED, Array
from workbench.graph.graph import Graph
from workbench.runtime.inputs.padding import padding_by
from workbench.text import quoted

Tensors = Mapping[str, Any]

_MASKED = -9e3  # What a converter puts for a mask that half precision cannot hold is -1e4 or lower.


class Score(NamedTuple):
    """Higher is better. A metric such as accuracy moves in steps, so the SQNR settles its ties."""

    value: float
    sqnr: float


WORST = Score(-math.inf, -math.inf)


class Sample(NamedTuple):
    """One set of inputs, as each model takes it, and the original's outputs by the low model's names for them.

    `counted` has the real positions of each output that is padded.
    """

    fed: Tensors
    given: Tensors
    expected: Tensors
    counted: Mapping[str, Array]


class Scorer:
    def __init__(self, samples: Sequence[Sample], metric: Callable[..., Any] | None) -> None:
        self.samples, self.metric = samples, metric
        self._takes_inputs = metric is not None and _takes_inputs(metric)

    @property
    def has_padding(self) -> bool:
        return any(sample.counted for sample in self.samples)

    def __call__(self, results: Iterable[Tensors | None]) -> Score:
        """From the outputs for each sample, or None where the model failed. Errors are pooled over the samples."""
        powers: dict[str, Array] = {}
        values = []
        for sample, outputs in zip(self.samples, results, strict=True):
            if outputs is None:
                return WORST
            for label, expected in sample.expected.items():
                powers[label] = powers.get(label, 0) + _powers(outputs[label], expected, sample.counted.get(label))
            if self.metric:
                values.append(self._measured(self.metric, outputs, sample))
        if any(math.isnan(noise) for _, noise in powers.values()):
            return WORST  # A metric may not notice: a row of NaN has a likeliest class too.
        worst = min(_decibels(*pair) for pair in powers.values())
        mean = fmean(values) if values and -math.inf not in values else -math.inf
        return Score(mean if self.metric else worst, worst)

    def _measured(self, metric: Callable[..., Any], outputs: Tensors, sample: Sample) -> float:
        ours, theirs = ({label: _for_a_metric(each[label]) for label in outputs} for each in (outputs, sample.expected))
        with np.errstate(all="ignore"):
            value = metric(ours, theirs, **({"inputs": dict(sample.given)} if self._takes_inputs else {}))
        try:
            value = float(value)
        except (TypeError, ValueError) as error:
            raise WorkbenchError(f"metric must return one number, not {type(value).__name__}.") from error
        return -math.inf if math.isnan(value) else value


def sqnr(ours: Any, theirs: Any) -> float:
    """The ratio of signal to error, in dB."""
    return _decibels(*_powers(ours, theirs, None))


def has_labels(value: Any) -> bool:
    """Class 8 is no nearer to class 7 than any other is. Narrow integers are amounts, such as pixels."""
    dtype = _flat(value).dtype
    return dtype.kind in "bOU" or (dtype.kind in "iu" and dtype.itemsize >= 4)


def real_positions(graph: Graph, inputs: Tensors, outputs: Tensors) -> dict[str, Array]:
    """Where each output of batch × tokens × ... is not padding, if a mask among the inputs says that some is."""

    def is_fixed(name: str) -> bool:
        return any(isinstance(size, int) for size in (declaration(graph, name).shape or ())[1:2])

    masks = sorted((name for name in inputs if "mask" in name.lower()), key=lambda name: "decoder" not in name)
    found = {}
    for label, value in outputs.items():
        mask = next((name for name in masks if np.shape(inputs[name]) == getattr(value, "shape", ())[:2]), None)
        # There may be as many classes as tokens, by chance.
        if mask and is_fixed(label) <= is_fixed(mask) and (padding := padding_by(mask, inputs[mask])) is not None:
            found[label] = ~padding
    return found


def require_finite(sample: Sample, where: str) -> None:
    for label, value in sample.expected.items():
        numbers = _flat(value)[sample.counted.get(label, ...)]
        if numbers.dtype.kind == "f" and np.isnan(numbers).any():
            raise WorkbenchError(
                f"The float model itself gives NaN in {quoted(label)} on {where}, so there is nothing to reach. "
                "wb.run says where that starts."
            )


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * (math.log10(signal) - math.log10(noise)) if signal and math.isfinite(noise) else -math.inf


@np.errstate(all="ignore")
def _powers(ours: Any, theirs: Any, counted: Array | None) -> Array:
    """Of the signal and of the error, which is NaN if only `ours` has a NaN or an Inf.

    Masks and infinities that both sides have count for neither. For labels they are how many there are, and differ.
    """
    ours, theirs = _flat(ours), _flat(theirs)
    if ours.shape != theirs.shape:
        return np.array([1, math.inf])
    if counted is not None:
        ours, theirs = ours[counted], theirs[counted]
    if has_labels(theirs):
        return np.array([theirs.size, np.count_nonzero(ours != theirs)], float)
    ours, theirs = ours.astype(np.float64).ravel(), theirs.astype(np.float64).ravel()
    if theirs.size and not SURELY_MASKED < theirs.min() <= theirs.max() < math.inf:
        alike = ((theirs <= SURELY_MASKED) & (ours <= _MASKED)) | (np.isinf(theirs) & (ours == theirs))
        ours, theirs = ours[~alike], theirs[~alike]
    error = ours - theirs
    return np.array([theirs @ theirs, error @ error if np.isfinite(ours).all() else math.nan])


def _flat(value: Any) -> Array:
    """A sequence or a map, such as a classifier's probabilities, as one array."""
    if isinstance(value, dict):
        return np.array([value[key] for key in sorted(value)])
    if isinstance(value, list):
        return np.concatenate([_flat(item).ravel() for item in value] or [np.zeros(0)])
    return np.zeros(0) if value is None else np.asarray(value)


def _for_a_metric(value: Any) -> Any:
    """A copy, since results are used again. Arithmetic in half precision would add errors of its own."""
    if not isinstance(value, np.ndarray):
        return value
    return value.astype(np.float32 if value.dtype in HALF_PRECISION else value.dtype)


def _takes_inputs(metric: Callable[..., Any]) -> bool:
    try:
        return "inputs" in list(inspect.signature(metric).parameters)[2:]
    except ValueError:  # A function written in C.
        return False
