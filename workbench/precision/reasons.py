"""Why a layer suffers, from the float model's values and what the low model has to hold them in."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from workbench.graph.dtypes import HALF_PRECISION, SURELY_MASKED, Array, DType, float_limits, is_float
from workbench.graph.node import Node
from workbench.ops.core import registry
from workbench.precision.layers import Layers, Part, Scale
from workbench.precision.scoring import sqnr
from workbench.text import number, quoted

_HARMLESS = 36.0  # In dB. Eight bits hold bell-shaped values to about 40.
_UNLIKE = 8  # The ratio of two ranges that costs the smaller one three bits.
_LEAST_PER_CHANNEL = 4  # With fewer values in each, one channel stands out by chance.
_SUMS_TRIED = 64
_FLOAT16_MOST = 65504.0


class Reason(NamedTuple):
    kind: Literal[
        "outlier", "clipped", "wide range", "shared scale", "overflow", "near overflow", "underflow", "long sum"
    ]
    text: str


def reasons(layer: Part, cuts: Layers) -> list[Reason]:
    with np.errstate(all="ignore"):
        dtypes = cuts.low.narrow_types(layer.low)
        half = next((dtype for dtype in dtypes if dtype in HALF_PRECISION), None)
        return [*(_in_half_precision(layer, cuts, half) if half is not None else ()), *_quantised(layer, cuts)]


def _floats(cuts: Layers, name: str) -> Array | None:
    """The original's tensor, with 0 for masks, NaN and Inf."""
    if not is_float(cuts.original.dtypes.get(name)) or not (values := cuts.original.values[name]).size:
        return None
    return np.where(np.isfinite(values) & (values > SURELY_MASKED), values, 0).astype(np.float32, copy=False)


def _in_half_precision(layer: Part, cuts: Layers, dtype: DType) -> Iterator[Reason]:
    limits, found = float_limits(dtype), dict[str, Reason]()
    for name in dict.fromkeys(name for node in layer.nodes for name in (*node.outputs, *node.inputs)):
        if (values := _floats(cuts, name)) is None:
            continue
        sizes = np.abs(values)
        if sizes.max() > float(limits.max) / 2:
            kind: Any = "overflow" if sizes.max() > float(limits.max) else "near overflow"
            text = f"{quoted(name)} reaches {number(sizes.max())}, and {dtype} ends at {float(limits.max):.5g}"
            found.setdefault(kind, Reason(kind, text))
        elif (sizes := sizes[sizes > 0]).size and (typical := np.median(sizes)) < 32 * float(limits.smallest_subnormal):
            lost = np.mean(sizes.astype(dtype) == 0)
            fate = f"rounds {lost:.0%} of them to 0" if lost >= 0.01 else "keeps at most 5 of their bits"
            if sqnr(values.astype(dtype), values) < _HARMLESS:
                text = f"the values of {quoted(name)} are about {number(typical)}, and {dtype} {fate}"
                found.setdefault("underflow", Reason("underflow", text))
    yield from (each for each in found.values() if each.kind != "near overflow" or "overflow" not in found)
    if dtype == np.float16 and "overflow" not in found:
        for node in layer.nodes:
            if (peak := _largest_partial_sum(node, cuts)) > _FLOAT16_MOST:
                text = f"its result fits, but a sum on the way reaches {number(peak)}"
                yield Reason("long sum", f"{text}, which overflows on a device that adds in float16")


def _largest_partial_sum(node: Node, cuts: Layers) -> float:
    """When added in the order of the elements."""
    x, y = _floats(cuts, (*node.inputs, "")[0]), _floats(cuts, node.outputs[0])
    if x is None or y is None:
        return 0.0
    if node.op in ("ReduceMean", "GlobalAveragePool"):
        return float(np.abs(y).max()) * x.size / y.size
    if node.op == "AveragePool":
        return float(np.abs(y).max()) * math.prod(node.attributes["kernel_shape"])
    if node.op == "ReduceL2":
        return float(y.max()) ** 2
    if node.op in ("LayerNormalization", "RMSNormalization", "InstanceNormalization"):
        axis = 2 if node.op == "InstanceNormalization" else node.attributes.get("axis", -1)
        rows = x.reshape(-1, math.prod(x.shape[axis:])).astype(np.float64)
        squares = np.square(rows if node.op == "RMSNormalization" else rows - rows.mean(1, keepdims=True))
        return float(max(squares.sum(1).max(), np.abs(rows.sum(1)).max()))
    if node.op == "ReduceSum":
        given = cuts.original.values.get((*node.inputs, "")[1], node.attributes.get("axes", ()))
        axes = [int(axis) for axis in np.ravel(given)] or list(range(x.ndim))
        rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(y.size, -1)
        return float(np.abs(rows.cumsum(1, np.float64)).max())
    if node.op in ("MatMul", "Gemm") and (w := _floats(cuts, node.inputs[1])) is not None:
        x, w = (x.T if node.attributes.get("transA") else x), (w.T if node.attributes.get("transB") else w)
        return _largest_in_a_product(np.atleast_2d(x), w[:, None] if w.ndim == 1 else w)
    return 0.0


def _largest_in_a_product(x: Array, w: Array) -> float:
    """Only the sums whose terms are largest are followed."""
    bounds = np.abs(x) @ np.abs(w)
    if bounds.max() <= _FLOAT16_MOST:
        return 0.0
    *batch, row, column = np.unravel_index(np.argsort(bounds, None)[-_SUMS_TRIED:], bounds.shape)
    x, w = (np.broadcast_to(each, (*bounds.shape[:-2], *each.shape[-2:])) for each in (x, w.swapaxes(-1, -2)))
    return float(np.abs((x[*batch, row] * w[*batch, column]).cumsum(1, np.float64)).max())


def _quantised(layer: Part, cuts: Layers) -> Iterator[Reason]:
    is_dynamic = any(node.op.startswith("DynamicQuantize") for node in layer.low)
    facts = registry.find(layer.nodes[0])
    for cut in (*layer.reads, *layer.writes):
        scale = cut.scale if cut in layer.converted or cut in layer.writes else None
        if (scale or (is_dynamic and cut in layer.reads)) and (values := _floats(cuts, cut.original)) is not None:
            axis = 1 if facts.channels_first or (values.ndim == 4 and not facts.weighted) else -1
            yield from _about(cut.original, values, scale, axis, cuts)
    read = (cuts.low.values.get(name) for node in layer.low for name in node.inputs if name not in cuts.low.varying)
    integers = [each for each in read if isinstance(each, np.ndarray) and each.dtype in (np.int8, np.uint8)]
    for name in layer.nodes[0].inputs:
        if name not in cuts.original.varying and (values := _floats(cuts, name)) is not None and values.ndim > 1:
            axis = 0 if facts.channels_first or layer.nodes[0].attributes.get("transB") or facts.moves else -1
            if any(each.size == values.size and _has_one_scale(each, values) for each in integers):
                yield from _about(name, values, None, axis, cuts)


def _has_one_scale(integers: Array, values: Array) -> bool:
    """Only then can a weight lose its range to a few values. With finer scales, its integers are further apart."""
    step = (max(values.max(), 0) - min(values.min(), 0)) / 255
    ours, theirs = (np.subtract(*np.percentile(each.astype(np.float32), (75, 25))) for each in (integers, values))
    return bool(ours * step <= 2 * (theirs + step))


def _about(name: str, values: Array, scale: Scale | None, axis: int, cuts: Layers) -> Iterator[Reason]:
    """With no `scale`, 255 steps span the values, whatever they are."""
    low, high = min(float(values.min()), 0), max(float(values.max()), 0)
    step = (high - low) / 255
    if scale and not is_float(scale.dtype):
        ends, step = ml_dtypes.iinfo(scale.dtype), scale.step  # type: ignore[no-untyped-call]
        low, high = ((end - scale.zero) * step for end in (ends.min, ends.max))
    elif scale or not step:
        return
    rounded = np.rint(np.clip(values, low, high) / step) * step
    clipped = np.clip(values, low - step / 2, high + step / 2)  # Nearer to the range than this, it is rounding.
    whole, span = sqnr(rounded, values), max(float(values.max()), 0) - min(float(values.min()), 0)
    spans = f"{quoted(name)} runs from {number(values.min())} to {number(values.max())}"
    spans += f", and calibration allows {number(low)} to {number(high)}"
    if whole < _HARMLESS and sqnr(clipped, values) < whole + 3:
        yield Reason("clipped", f"{spans}, which clips {np.mean(clipped != values) * 100:.2g}% of it")
    elif whole < _HARMLESS and high - low > _UNLIKE * span and span < 32 * step:
        is_masked = np.any(cuts.original.values[name] <= SURELY_MASKED)
        fate = f"only {span / step:.2g} steps" if span > step else "less than one step"
        yield Reason("wide range", f"{spans}{' for its mask' * bool(is_masked)}, so it has {fate}")
    elif shared := _unlike_parts(name, step, cuts):
        yield shared
    elif values.ndim > 1 and values.shape[axis] > 2:
        channels = np.abs(np.moveaxis(values, axis, 0)).reshape(values.shape[axis], -1)
        peaks = channels.max(1)
        usual = float(np.median(peaks[peaks > 0])) if peaks.any() else math.inf
        if peaks.max() > _UNLIKE * usual and usual < 32 * step and channels.shape[1] >= _LEAST_PER_CHANNEL:
            yield Reason(
                "outlier",
                f"channel {peaks.argmax()} of {quoted(name)} reaches {number(peaks.max())} and takes the range, so "
                f"a typical one, which reaches {number(usual)}, has {usual / step:.2g} steps",
            )


def _unlike_parts(name: str, step: float, cuts: Layers) -> Reason | None:
    """Of a tensor that was joined from parts, or is about to be split."""
    graph = cuts.original.graph
    writer = graph.writer.get(name)
    while writer and registry.find(writer).moves == "first":
        writer = graph.writer.get(writer.inputs[0])
    splits = (node.outputs for node in graph.readers.get(name, ()) if node.op == "Split")
    parts = writer.inputs if writer and writer.op == "Concat" else next(splits, ())
    sizes = {part: float(np.abs(values).max()) for part in parts if (values := _floats(cuts, part)) is not None}
    ranked = sorted((part for part in sizes if sizes[part]), key=sizes.__getitem__)
    if not ranked or sizes[ranked[-1]] < _UNLIKE * sizes[ranked[0]]:
        return None
    small, large = ranked[0], ranked[-1]
    return Reason(
        "shared scale",
        f"{quoted(name)} has one scale for {quoted(large)}, which reaches {number(sizes[large])}, and for "
        f"{quoted(small)}, which reaches {number(sizes[small])} and so has {sizes[small] / step:.2g} steps",
    )
