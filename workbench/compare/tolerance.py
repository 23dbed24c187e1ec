"""How much error is no fault. It follows a value's *grain*: the coarsest type that it came through on either side."""

import math
import re
from collections.abc import Container, Iterable, Mapping
from functools import cache, cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.compare.difference import MASKED, Difference, Layout, as_tensor, measure
from workbench.compare.parts import extent, parts_of
from workbench.graph.dtypes import Array, DType, float_limits, is_float
from workbench.graph.graph import Graph
from workbench.graph.iterations import Address
from workbench.graph.order import reachable
from workbench.runners.runner import Run, Step
from workbench.runtime.inputs.padding import padding_by

QUANTISED: DType = np.dtype(np.int8)
"""Stands for every quantised type."""

LEAST_SQNR = 20.0
"""Quantisation leaves large errors in single small elements, so it is judged by the whole tensor, in dB."""

OUT_OF_TOLERANCE = "it is out of tolerance"

Match = Literal["name", "values", "structure"]

_RELATIVE = {"float64": 1e-6, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_OF_TWO_SEQUENCES = "encoder|decoder|memory|cross|context|tgt|target"
_NOISE = 10 ** (-LEAST_SQNR / 20)
_BIAS = 0.3  # The share of the tolerance that an error may take if it is the same throughout.
_SIGNIFICANT = 6  # Standard errors.
_NEGLIGIBLE = 1e-4  # Beside what it was computed with. A channel as small as this may be all rounding.
_AGAINST_ONE = 4 * float(np.finfo(np.float32).eps)  # What a Sigmoid, for one, may be off by, however small its result.
_LEAST_CHANNEL = 16  # With fewer elements, a channel's SQNR is a matter of luck.
_FEW_CHANNELS = 256


def coarsest(dtypes: Iterable[DType | None]) -> DType | None:
    """None if there is no float among them."""
    return max(dtypes, key=epsilon, default=None)


@cache
def epsilon(dtype: DType | None) -> float:
    return 0.0 if dtype is None else 1.0 if dtype == QUANTISED else float(float_limits(dtype).eps)


def grain_of(array: Any) -> DType | None:
    """The float type that limits the precision of an array. Floats of 8 bits or fewer count as quantised."""
    return _grain(getattr(array, "dtype", None))


@cache  # A dtype works out its name each time.
def _grain(dtype: DType | None) -> DType | None:
    if dtype is not None and dtype.kind == "c":
        return np.finfo(dtype).dtype
    if dtype is None or not is_float(dtype):
        return None
    return dtype if dtype.name in _RELATIVE else QUANTISED


def is_narrow(grain: DType | None) -> bool:
    return grain is not None and grain.itemsize < 4


def is_quantised(grain: DType | None) -> bool:
    return grain is not None and grain == QUANTISED


@cache
def relative_tolerance(grain: DType | None) -> float:
    """Integers, booleans and text must be equal."""
    return 0.0 if grain is None else _RELATIVE.get(grain.name, _NOISE)


def quantises(op: str) -> bool:
    """Whether it rounds to the steps of a quantised type. Most of these are vendors' and have no definition here."""
    return op in ("QuantizeLinear", "DynamicQuantizeLinear") or op.startswith(("QLinear", "QGemm"))


@cache
def reads_quantised(op: str) -> bool:
    starts = ("Dequantize", "QLinear", "QGemm", "QAttention", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
    return op.startswith(starts) or any(part in op for part in ("Integer", "NBits", "BlockQuantized", "Bnb4"))


class Scale(NamedTuple):
    """Of a tensor that stays 8-bit integers from node to node, as in onnxruntime's QOperator format."""

    step: Array
    zero: Array

    @np.errstate(all="ignore")
    def as_floats(self, integers: Array) -> Array:
        return np.asarray((integers.astype(np.float32) - self.zero) * self.step)

    @np.errstate(all="ignore")
    def as_integers(self, floats: Array) -> Array:
        bounds = np.iinfo(self.zero.dtype)
        steps = np.nan_to_num(np.rint(floats / self.step) + self.zero)
        return np.asarray(np.clip(steps, bounds.min, bounds.max), self.zero.dtype)


class Precision:
    """The grains and the scales of one run's tensors."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._own = cache(lambda address: grain_of(run.value(address)) if address in run.tensors else None)
        self._has_quantised = any(reads_quantised(step.op) for step in run.steps)

    @cached_property
    def coarsest(self) -> DType | None:
        grains = {self._run.precision, *map(self._own, self._run.tensors)}
        return QUANTISED if self._has_quantised else coarsest(grains)

    def since(self, address: Address, exact: Container[Address] = ()) -> DType | None:
        """The coarsest type on the way to a tensor from those that are known to be the same on both sides."""
        maker, found = self._run.maker, [self._own(address), self._run.precision]
        if found[0] is self.coarsest:
            return found[0]

        def operands(each: Address) -> list[Address]:
            reads = maker[each].reads
            found.extend(map(self._own, reads))
            if reads_quantised(maker[each].op) and any(not self._own(r) and r not in exact for r in reads[:2]):
                found.append(QUANTISED)
            return [read for read in reads if read in maker and read not in exact]

        reachable([address] * (address in maker), operands)
        return coarsest(found)

    @cached_property
    def scales(self) -> Mapping[Address, Scale]:
        """An operator that reads such a tensor takes its scale and its zero point as the next two operands."""
        run, scales = self._run, dict[Address, Scale]()
        for step in reversed(run.steps) if self._has_quantised else ():
            if reads_quantised(step.op):
                for read, *pair in zip(step.reads, step.reads[1:], step.reads[2:], strict=False):
                    size, zero = (run.value(each) if each in run.weights else np.zeros(0) for each in pair)
                    if size.size == zero.size == 1 and is_float(size.dtype) and zero.dtype.char in "bB":
                        scales[read] = Scale(size.reshape(()), zero.reshape(()))
            elif (step.moves or step.op == "MaxPool") and step.reads and step.writes[0] in scales:
                scales[step.reads[0]] = scales[step.writes[0]]
        # One that comes of floats, or that only becomes floats again, is compared as those.
        ends = {at for at in scales if all("Dequantize" in step.op for step in run.readers[at])}
        return {at: scales[at] for at in scales.keys() - ends if at in run.maker and "Quantize" not in run.maker[at].op}

    @cached_property
    def unscaled(self) -> set[Address]:
        """Integers, scales and sums of integers on their way to a float. Another quantisation has no such tensors."""
        run, found = self._run, set[Address]()
        for step in run.steps:
            varying = [read for read in step.reads if read not in run.stored]
            is_on_the_way = len(varying) == 1 and varying[0] in found and not reads_quantised(step.op)
            if is_on_the_way or quantises(step.op) or step.op.endswith("Integer"):
                found.update(at for at in step.writes if at not in self.scales and at not in run.outputs.values())
        return found

    def as_floats(self, address: Address, value: Any) -> Any:
        scale = self.scales.get(address)
        return (
            scale.as_floats(value) if scale and getattr(value, "dtype", None) == scale.zero.dtype else as_tensor(value)
        )


class Pair(NamedTuple):
    """The counterpart of one of the subject's tensors. It `is_sure` if it must agree, whatever the outputs say."""

    address: Address
    matched_by: Match = "name"
    layout: Layout | None = None
    grain: DType | None = None
    error: Difference | None = None  # The isolated one, if finding the pair took it.
    is_sure: bool = False
    overwritten_by: Step | None = None
    is_flawed: bool = False  # As an output would be, though the whole may be within tolerance.

    @property
    def sqnr(self) -> float:
        return self.error.sqnr if self.error else -math.inf

    @property
    def is_transposed(self) -> bool:
        return bool(self.layout and self.layout.axes)


class Gauge:
    """Sets arrays of two runs against each other. `tolerance` is the user's, and `inputs` may hold a padding mask."""

    def __init__(self, subject: Run, reference: Run, tolerance: float | None, inputs: Mapping[str, Any]) -> None:
        assert subject.trace is not None
        self.subject, self.trace, self.reference, self.tolerance = subject, subject.trace, reference, tolerance
        self.ours, self.theirs = Precision(subject), Precision(reference)
        self.inputs, self.padding = inputs, padding_in(subject.trace.graph, inputs)

    def against(self, reference: Run) -> "Gauge":
        return Gauge(self.subject, reference, self.tolerance, self.inputs)

    @cached_property
    def coarsest(self) -> DType | None:
        return coarsest([self.ours.coarsest, self.theirs.coarsest])

    def comparable(self, address: Address, ours: Any, pair: Pair) -> tuple[Any, Any]:
        """A value of one of our tensors and its counterpart, in one layout. Integers become floats to meet floats."""
        ours, theirs = as_tensor(ours), as_tensor(self.reference.value(pair.address))
        if pair.address in self.theirs.scales and grain_of(ours) is not None:
            theirs = self.theirs.as_floats(pair.address, theirs)
        elif address in self.ours.scales and grain_of(theirs) is not None:
            ours = self.ours.as_floats(address, ours)
        return ours, pair.layout(theirs) if pair.layout else theirs

    def allowed(self, grain: DType | None) -> float:
        return relative_tolerance(grain) if self.tolerance is None or grain is None else self.tolerance

    def within(self, error: Difference, grain: DType | None) -> bool:
        size = 10 ** (-error.sqnr / 20) if is_quantised(grain) else error.relative
        return bool(size <= self.allowed(grain))

    def error(self, ours: Array, theirs: Array, grain: DType | None, *, is_output: bool = False) -> Difference:
        """Padded positions are left out where they alone would put it out of tolerance."""
        error = measure(ours, theirs, narrowed=is_narrow(grain))
        if not self.within(error, grain) and (real := self.unpadded(ours, theirs, is_output)) is not ours:
            return measure(real, theirs, narrowed=is_narrow(grain))
        return error

    @cached_property
    def _by_token(self) -> set[tuple[int, ...] | None]:
        """The shapes of the outputs that have an entry per token. There may be as many classes as tokens by chance."""
        graph, found = self.trace.graph, set[tuple[int, ...] | None]()
        declared = {name: each.shape or () for name, each in graph.declared.items()}
        masks = (declared.get(name, ()) for name in graph.inputs if "mask" in name.lower())
        tokens = {shape[1] for shape in masks if len(shape) == 2 and isinstance(shape[1], str)}
        for label, address in self.subject.outputs.items():
            shape, sizes = self.subject.shape(address), declared.get(label, ())[1:]
            is_fixed = tokens and sizes and all(isinstance(size, int) for size in sizes)
            if not tokens.isdisjoint(sizes) or (len(shape or ()) > 2 and not is_fixed):
                found.add(shape)
        return found

    def unpadded(self, ours: Array, theirs: Array, is_output: bool) -> Array:
        """Ours, with their values at the padded positions. A mask keeps its own, as those are what it is for."""
        padding = self.padding
        if padding is None or ours.shape != theirs.shape or ours.shape[:1] != padding.shape[:1]:
            return ours
        if padding.shape[1] not in ours.shape[1:] or (ours.size == padding.size and not is_output):
            return ours
        if is_output and ours.shape not in self._by_token:
            return ours
        axis = ours.shape.index(padding.shape[1], 1)
        shape = [size if at in (0, axis) else 1 for at, size in enumerate(ours.shape)]
        if not is_output and ours.ndim > 2 and axis == ours.ndim - 1 and axis != 2:  # The keys of a padding mask.
            return ours
        with np.errstate(all="ignore"):
            return np.where(padding.reshape(shape), theirs.astype(ours.dtype), ours)

    def flaw(self, address: Address, ours: Array, theirs: Array, grain: DType | None) -> str:
        """What is wrong with an output from end to end, as a clause, or nothing.

        The rounding of a narrow type adds up over a model, so it is held to the SQNR of a quantised one.
        """
        error = self.error(ours, theirs, grain, is_output=True)
        allowed = max(self.allowed(grain), 0 if is_quantised(grain) else _NOISE)
        if not (10 ** (-error.sqnr / 20) <= allowed if is_narrow(grain) else self.within(error, grain)):
            return OUT_OF_TOLERANCE
        if grain is None or not error.relative or "c" in (ours.dtype.kind, theirs.dtype.kind):
            return ""
        ours, theirs = _plain(self.unpadded(ours, theirs, True), theirs)
        if not is_narrow(grain):  # Each element was checked, but beside the size of the whole, which a part may lack.
            return self._bad_part(address, ours, theirs, 10 * self.allowed(grain))
        return bias(ours, theirs, self.allowed(grain)) or self._bad_part(address, ours, theirs, allowed)

    @np.errstate(all="ignore")
    def _bad_part(self, address: Address, ours: Array, theirs: Array, allowed: float) -> str:
        noise, signal = (ours - theirs) ** 2, np.maximum(ours**2, theirs**2)
        floor = _NEGLIGIBLE**2 * signal.mean()
        if (parts := parts_of(self.subject, address)) is None or parts.shape != ours.shape:
            signal += floor
        else:  # The rounding of a large part does not reach a small one.
            total = partial(np.bincount, parts.ravel())
            own = _NEGLIGIBLE**2 * total(signal.ravel()) / total()
            signal += np.minimum(floor, own + np.square(np.divide(_AGAINST_ONE, allowed)))[parts]
            ratios = np.nan_to_num(total(noise.ravel()) / total(signal.ravel()))
            if ratios.max() > allowed**2:
                where = extent(parts == ratios.argmax())
                return f"its part {where} has an SQNR of {-10 * np.log10(ratios.max()):.1f} dB"
        for axis in (axis for axis, size in enumerate(ours.shape) if size > 1 and ours.size >= _LEAST_CHANNEL * size):
            rest = tuple(at for at in range(ours.ndim) if at != axis)
            # The few live elements of a channel that a Relu has nearly silenced are all close to its edge.
            ratios = np.where(((ours != 0) | (theirs != 0)).mean(rest) > 0.5, noise.sum(rest) / signal.sum(rest), 0)
            if ratios.max() > (2 * allowed) ** 2:
                return (
                    f"index {ratios.argmax()} of its axis {axis} has an SQNR of {-10 * np.log10(ratios.max()):.1f} dB"
                )
        return ""


@np.errstate(all="ignore")
def bias(ours: Array, theirs: Array, allowed: float) -> str:
    """Rounding is noise. This is a clause on an error that is no noise, however small, or nothing."""
    if ours.shape != theirs.shape or ours.size < 8:
        return ""
    ours, theirs = (each.ravel() for each in _plain(ours, theirs))
    error, size = ours - theirs, np.linalg.norm(theirs)
    for pattern in (theirs, np.ones_like(theirs)):
        amount = error @ pattern / (pattern @ pattern)
        explained, rest = abs(amount) * np.linalg.norm(pattern), np.linalg.norm(error - amount * pattern)
        if explained > _BIAS * allowed * size and explained > rest * max(_SIGNIFICANT / math.sqrt(error.size), 0.5):
            if pattern is theirs:
                return f"its values are {abs(amount):.1%} too {'large' if amount > 0 else 'small'} throughout"
            return f"its values are {abs(amount):.3g} too {'high' if amount > 0 else 'low'} throughout"
    return ""


@np.errstate(all="ignore")
def wrong_channel(ours: Array, theirs: Array, allowed: float, noise: Any = 0.0) -> tuple[int, Array] | None:
    """An axis, and the elements that are off by their own size in a channel where most are.

    Both values and their difference must stand above the `noise`, so an exact 0 is no evidence.
    """
    ours, theirs = _plain(ours, theirs)
    error, size = np.abs(ours - theirs), np.minimum(np.abs(ours), np.abs(theirs))
    wrong = (error > np.maximum(allowed * size, _AGAINST_ONE)) & (np.minimum(error, size) > noise)
    for axis, length in enumerate(ours.shape) if wrong.any() else ():
        shares = wrong.mean(tuple(at for at in range(ours.ndim) if at != axis), keepdims=True)
        # Among many single values, some are near 0 by chance.
        if 1 < length <= max(_FEW_CHANNELS, ours.size // _LEAST_CHANNEL) and shares.max() > 0.5:
            return axis, wrong & (shares == shares.max())
    return None


def _plain(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """In float64, with 0 for each mask, NaN and Inf."""
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    counts = np.isfinite(ours) & np.isfinite(theirs) & (theirs > MASKED)
    return (ours, theirs) if counts.all() else (np.where(counts, ours, 0), np.where(counts, theirs, 0))


def padding_in(graph: Graph, inputs: Mapping[str, Any]) -> Array | None:
    """True at the padded positions, by the first mask that surely tells them."""
    hidden = next((found for name, mask in inputs.items() if (found := padding_by(name, mask)) is not None), None)
    return None if hidden is None or _has_a_second_sequence(graph, inputs, hidden.shape) else hidden


def _has_a_second_sequence(graph: Graph, inputs: Mapping[str, Any], shape: tuple[int, ...]) -> bool:
    """One as long as the mask's, as a decoder's may be. An output could belong to either, so nothing is left out."""
    alike = [name for name, value in inputs.items() if getattr(value, "shape", ())[:2] == shape]
    lengths = {(graph.declared[name].shape or ())[1:2] for name in alike if name in graph.declared}
    return len(lengths - {(), (None,)}) > 1 or any(re.search(_OF_TWO_SEQUENCES, name.lower()) for name in alike)
