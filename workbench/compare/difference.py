"""How far one tensor is from another, in numbers, and how the two are related, in words."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from workbench.diagnosis.nonfinite.elements import index_in
from workbench.graph.dtypes import SURELY_MASKED, Array, float_limits, is_float
from workbench.graph.halves import cast
from workbench.text import listing, number

MASKED = -9e3
"""Attention masks are -1e4 or lower. They say nothing about the size of the values beside them."""

_LOWEST = np.finfo(np.float32).min  # Where one runtime masks with -Inf, another takes this.
_SAMPLE = 2048
_MOST_AXES = 5
_MOST_TURNS = 4
_SAFE_TO_SQUARE = (1e-12, 1e12)


@dataclass(frozen=True, slots=True)
class Difference:
    """The error of a tensor against the reference's.

    max_absolute: the largest |value - expected|.
    relative: the largest |value - expected| / (|expected| + scale), where scale is the reference's typical magnitude.
    cosine: the cosine similarity. sqnr: the ratio of signal to error in dB, which is Inf for equal tensors.
    index, value, expected: the element with the largest relative error. None if there is no error or the shapes differ.

    NaN equals NaN. A NaN or Inf that only one side has, and a difference of shape, are infinite errors.
    """

    max_absolute: float
    relative: float
    cosine: float
    sqnr: float
    index: tuple[int, ...] | None = None
    value: Any = None
    expected: Any = None


EQUAL = Difference(0.0, 0.0, 1.0, math.inf)


@np.errstate(all="ignore")
def measure(actual: Array, expected: Array, *, narrowed: bool = False) -> Difference:
    """With `narrowed`, a mask equals a smaller one."""
    if actual.shape != expected.shape:
        return Difference(math.inf, math.inf, 0.0, -math.inf)
    if is_equal(actual, expected):
        return EQUAL
    if "O" in (actual.dtype.kind, expected.dtype.kind) or expected.dtype.kind in "US":
        return _unbounded(actual, expected, actual != expected)
    ours, theirs = _flat(actual, expected)
    norms = _norm(ours), _norm(theirs)
    if not (_is_plain(ours, norms[0]) and _is_plain(theirs, norms[1])):
        alike = np.ravel(actual == expected) | (np.isnan(ours) & np.isnan(theirs))
        alike |= (np.minimum(ours, theirs) == -np.inf) & (np.maximum(ours, theirs) == _LOWEST)
        if narrowed:
            alike |= (np.maximum(ours, theirs) <= MASKED) & (np.minimum(ours, theirs) <= SURELY_MASKED)
        special = ~(np.isfinite(ours) & np.isfinite(theirs))
        if (special & ~alike).any():
            return _unbounded(actual, expected, special & ~alike)
        if alike.all():
            return EQUAL
        left_out = alike & (special | (theirs <= MASKED))
        ours, theirs = np.where(left_out, 0, ours), np.where(left_out, 0, theirs)
        norms = _norm(ours), _norm(theirs)
    numbers, worst = _numbers(ours, theirs, *norms)
    if not numbers[0] and not is_float(actual.dtype):  # Integers past 2**53 that are the same float.
        return _unbounded(actual, expected, actual != expected)
    return Difference(*numbers, *_element(actual, expected, worst))


def is_equal(first: Array, second: Array) -> bool:
    """For arrays of one shape. Most that differ do so in their first few elements."""
    starts_alike = first.size <= _SAMPLE or not np.count_nonzero(first.flat[:32] != second.flat[:32])
    return starts_alike and not np.count_nonzero(first != second)


def why_not_comparable(actual: Any, expected: Any) -> str:
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return "it is no tensor on one side"
    if actual.dtype == expected.dtype:
        return ""
    kinds = [array.dtype.kind in "iu" and array.itemsize == 1 for array in (actual, expected)]
    if any(kinds) and (is_float(actual.dtype) or is_float(expected.dtype)):
        return "one side holds it as 8-bit integers, whose scale is not known"
    if (actual.dtype.kind in "OUS") != (expected.dtype.kind in "OUS"):
        return "one side holds it as text"
    return ""


def as_tensor(value: Any) -> Any:
    """A sequence or a map, such as a classifier's probabilities, as one flat array. Anything else stays as it is."""
    if isinstance(value, dict):
        return np.array([value[key] for key in sorted(value)], np.float32)
    if isinstance(value, list) and all(isinstance(item, np.ndarray | dict) for item in value):
        return np.concatenate([np.ravel(as_tensor(item)) for item in value] or [np.zeros(0)])
    return value


@np.errstate(all="ignore")
def beyond(actual: Array, expected: Array, slack: Any) -> Array:
    """`actual`, with the expected value wherever it is no further from that than `slack`."""
    wide = np.complex128 if "c" in (actual.dtype.kind, expected.dtype.kind) else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    return np.where(np.abs(actual - expected) <= slack, expected, actual)


def _is_plain(array: Array, norm: float) -> bool:
    """Whether it holds no mask, NaN or Inf. Mostly its norm is too small for that."""
    return norm < -MASKED or bool(array.real.min() > MASKED and array.real.max() < np.inf)


def _flat(actual: Array, expected: Array) -> tuple[Array, Array]:
    dtypes = actual.dtype, expected.dtype
    fits = all(is_float(dtype) and dtype.itemsize <= 4 for dtype in dtypes)
    wide = np.complex128 if any(dtype.kind == "c" for dtype in dtypes) else np.float32 if fits else np.float64
    return cast(actual, wide).ravel(), cast(expected, wide).ravel()


def _numbers(ours: Array, theirs: Array, own_norm: float, norm: float) -> tuple[tuple[float, float, float, float], int]:
    sizes, unit = np.abs(theirs), 1.0
    unmasked = None if norm < -MASKED else theirs > MASKED
    if not all(_SAFE_TO_SQUARE[0] < each < _SAFE_TO_SQUARE[1] for each in (own_norm, norm)):
        unit = float(max(sizes.max(), np.abs(ours).max())) or 1.0
        ours, theirs, sizes = (array / np.float64(unit) for array in (ours, theirs, sizes))
        own_norm, norm = _norm(ours), _norm(theirs)
    errors = ours - theirs
    errors = np.abs(errors) if errors.dtype.kind == "c" else np.abs(errors, out=errors)
    largest, noise = float(errors.max()) * unit, _norm(errors)
    scale = typical(sizes, norm) if unmasked is None else typical(sizes[unmasked]) or typical(sizes)
    sizes += scale or typical(np.abs(ours)) or 1.0
    errors /= sizes
    worst = int(errors.argmax())
    # By the law of cosines, which keeps its digits where a dot product would round to 1.
    cosine = 1 - (noise**2 - (own_norm - norm) ** 2) / (2 * own_norm * norm) if own_norm * norm else 0.0
    sqnr = float(20 * np.log10(np.float64(norm) / noise)) if noise else math.inf
    return (largest, float(errors[worst]), min(1.0, max(-1.0, cosine)), sqnr), worst


def typical(sizes: Array, norm: float | None = None) -> float:
    """The median magnitude, zeros aside. Outliers lift it only as far as their own rounding reaches."""
    sample = sizes[:: sizes.size // _SAMPLE | 1]
    sample = sample[sample > 0]
    spread = (norm or _norm(sizes)) / math.sqrt(sizes.size or 1)
    if not sample.size:
        return spread
    sample.partition(middle := sample.size // 2)
    below = sample[middle] if sample.size % 2 else sample[:middle].max()
    return max(float(below) / 2 + float(sample[middle]) / 2, spread / 100)


def _norm(array: Array) -> float:
    return math.sqrt(abs(np.vdot(array, array)))


def _unbounded(actual: Array, expected: Array, wrong: Array) -> Difference:
    return Difference(math.inf, math.inf, 0.0, -math.inf, *_element(actual, expected, int(wrong.argmax())))


def _element(actual: Array, expected: Array, position: int) -> tuple[tuple[int, ...], Any, Any]:
    index = index_in(actual, position)
    return index, actual.item(index), expected.item(index)


class Layout(NamedTuple):
    """How to lay the reference's array out like the subject's: see it as `before`, transpose it, see it as `after`."""

    before: tuple[int, ...]
    axes: tuple[int, ...] | None
    after: tuple[int, ...]

    def transposed(self, array: Array) -> Array:
        return array if self.axes is None else array.reshape(self.before).transpose(self.axes)

    def __call__(self, array: Array) -> Array:
        return self.transposed(array).reshape(self.after)

    @property
    def is_channels_last(self) -> bool:
        return len(self.after) > 2 and self.axes == _from_channels_last(len(self.before), self.after[0] == 1)


@lru_cache(1024)
def layouts(theirs: tuple[int, ...], ours: tuple[int, ...]) -> Sequence[Layout]:
    """Every way to give an array the other shape: in the same order first, and then with its axes in another."""
    if math.prod(theirs) != math.prod(ours):
        return []
    found = [Layout(theirs, None, ours)]
    before, after = (tuple(size for size in shape if size != 1) for shape in (theirs, ours))
    if len(before) == 1 and len(after) > 1 and len(ours) > 2 and ours[1] > 1:  # Flat, so only one order is likely.
        axes = _from_channels_last(len(after), ours[0] == 1)
        found.append(Layout(tuple(after[at] for at in np.argsort(axes)), axes, ours))
    elif len(before) <= _MOST_AXES and sorted(before) == sorted(after):
        orders = itertools.islice(itertools.permutations(range(len(before))), 1, None)
        found += [Layout(before, axes, ours) for axes in orders if tuple(before[at] for at in axes) == after]
    return found


def _from_channels_last(axes: int, without_batch: bool) -> tuple[int, ...]:
    return (axes - 1, *range(axes - 1)) if without_batch else (0, axes - 1, *range(1, axes - 1))


@np.errstate(all="ignore")
def relation(ours: Array, theirs: Array, tolerance: float) -> str:
    """What makes ours of theirs, as in "transposed and multiplied by 255". Nothing if no simple thing does."""
    if ours.size != theirs.size or ours.size < 2 or any(each.dtype.kind in "OUScb" for each in (ours, theirs)):
        return ""
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    if not (np.isfinite(ours).all() and ours.any()):  # Anything times 0 or Inf would fit.
        return ""
    least = max(measure(ours, theirs).sqnr, 10) + 20

    def fits(candidate: Array) -> bool:
        error = measure(ours, candidate)
        return error.relative <= tolerance and error.sqnr > least

    arranged = []
    for layout in layouts(theirs.shape, ours.shape):
        how = ["transposed"] if layout.axes else ["reshaped"] * (theirs.shape != ours.shape)
        arranged.append((how, array := layout(theirs)))
        for axis in (axis for axis, size in enumerate(ours.shape) if size > 1 and (not layout.axes or size == 3)):
            what = "its channels reversed, as BGR is to RGB" if ours.shape[axis] == 3 else f"axis {axis} reversed"
            arranged.append(([*how, f"given {what}"], np.flip(array, axis)))
    for how, array in arranged:
        if fits(array):
            return listing(how)
    for how, array in arranged if ours.size > 3 else ():
        for words, _, fitted in _linear_fits(ours, array):
            if fits(fitted):
                return listing([*how, words])
    for axis, step in itertools.product(range(ours.ndim), (1, -1)) if ours.shape == theirs.shape else ():
        moved, unmoved = np.roll(theirs, step, axis), theirs.copy()
        edge: Any = (*[slice(None)] * axis, min(step, 0))
        moved[edge] = unmoved[edge] = ours[edge]
        if ours.shape[axis] > 3 and fits(moved) and not fits(unmoved):
            return f"moved by one place along axis {axis}"
    reordered = np.sort(theirs, None)[ours.argsort(None).argsort()].reshape(ours.shape)
    return "put in another order" if fits(reordered) else ""


@np.errstate(all="ignore")
def factors(ours: Any, theirs: Any) -> Array | None:
    """If ours is theirs times a factor and plus a term, which may differ from channel to channel: those factors."""
    if why_not_comparable(ours, theirs) or ours.shape != theirs.shape or not is_float(ours.dtype):
        return None
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    return next((gains for _, gains, fitted in _linear_fits(ours, theirs) if measure(ours, fitted).sqnr > 100), None)


def is_reordered(ours: Any, theirs: Any) -> bool:
    """Whether the two have the same elements, in whatever order."""
    return not why_not_comparable(ours, theirs) and measure(np.sort(ours, None), np.sort(theirs, None)).sqnr > 100


def is_function_of(result: Any, operand: Any) -> bool:
    """Whether each element follows from the same one of the operand. In the operand's order, it then turns seldom."""
    if why_not_comparable(result, operand) or result.size != operand.size or not is_float(result.dtype):
        return False
    curve = result.astype(np.float64).ravel()[operand.argsort(None)]
    rises = np.diff(curve)
    rises = rises[np.abs(rises) > max(1e-5, 4 * float_limits(result.dtype).eps) * np.abs(curve).max(initial=0)]
    return bool(curve.size > 16 and np.count_nonzero(np.diff(rises > 0)) <= _MOST_TURNS)


def _linear_fits(ours: Array, theirs: Array) -> Iterator[tuple[str, Any, Array]]:
    """Each in words, its factors, and what it makes of theirs."""
    gain, shift = np.vdot(ours, theirs) / np.vdot(theirs, theirs), np.mean(ours - theirs)
    yield f"multiplied by {number(gain)}", gain, gain * theirs
    yield f"shifted by {number(shift)}", 1.0, theirs + shift
    for channels in (None, *(axis for axis, size in enumerate(ours.shape) if 1 < size <= ours.size // 4)):
        rest = tuple(axis for axis in range(ours.ndim) if axis != channels)
        centred, mean = theirs - theirs.mean(rest, keepdims=True), ours.mean(rest, keepdims=True)
        gains = np.nan_to_num((ours * centred).sum(rest, keepdims=True) / (centred**2).sum(rest, keepdims=True))
        fitted = gains * centred + mean
        if channels is None:
            how = f"multiplied by {number(gains.item())} and shifted by {number(np.mean(fitted - gains * theirs))}"
        else:
            verb = "shifted" if np.allclose(gains, 1, 1e-3) else "scaled and shifted"
            how = f"{verb} by other numbers at each place along axis {channels}"
        yield how, gains, fitted
