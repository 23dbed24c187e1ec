"""The sentences under a verdict: how its scores were taken, and what they do not show."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from workbench.dims.dims import declaration
from workbench.graph.graph import Graph
from workbench.precision.layers import Part, Side
from workbench.precision.mending import score_text
from workbench.precision.mixture import GUARD, Mixture
from workbench.precision.reasons import Reason
from workbench.precision.scoring import Sample, Scorer, Tensors, has_labels, sqnr
from workbench.precision.trials import Verdict
from workbench.text import count, listing, names, quoted

_LOST = 3.0  # In dB.
_LEAST_PER_CHANNEL = 16


def out_of_reach(mixture: Mixture) -> Iterator[str]:
    low = mixture.low
    ends = [
        name
        for name in (*low.inputs, *low.outputs)
        if (dtype := declaration(low, name).dtype) is not None and dtype in mixture.narrow_types
    ]
    cause = f"{names(ends)} must stay in the low model's type" if ends else "the models differ in more than precision"
    yield f"Even with every layer in float it falls short: either the target is too high, or {cause}."


def quantised_reference(original: Graph) -> Iterator[str]:
    if any("Quantize" in node.op or node.op == "MatMulNBits" for node in original.nodes):
        yield f"{quoted(original.name)} is quantised too. A kept layer is as it is there, which may not be in float."


def without_saturation(low: Side) -> Tensors:
    """The low model's outputs on our engine, if it has what can saturate: uint8 values, and int8 weights of 8 bits."""
    is_at_risk = any(low.dtypes.get(name) == np.uint8 for name in low.varying) and any(
        weight.dtype == np.int8 and weight.size > 1 and weight.max() > 64 for weight in low.graph.weights.values()
    )
    return {label: low.values[label] for label in low.graph.outputs} if is_at_risk else {}


def saturation(sample: Sample, before: Verdict, exact: Tensors) -> Iterator[str]:
    if exact and before.outputs:
        ours, theirs = (Scorer([sample], None)([outputs]).sqnr for outputs in (exact, before.outputs))
        if ours > theirs + _LOST:
            yield (
                f"On the first set, exact integer sums give the low model {ours:.1f} dB, and onnxruntime gives "
                f"{theirs:.1f} dB here. It saturates uint8 × int8 on an x86 CPU without VNNI: try reduce_range=True."
            )


def lowered_again(mixture: Mixture, kept: Collection[Part], mended: Graph) -> Iterator[str]:
    """Where passing `nodes` to a tool of onnxruntime does not give the mended model."""
    floats = mixture.in_float(kept)
    if np.dtype(np.float16) in mixture.narrow_types and any(cut.part in floats for part in kept for cut in part.reads):
        yield (
            "If you give these nodes to onnxruntime's float16 converter, call remove_cascaded_cast_nodes() after it, "
            "since it rounds between blocked nodes. The mended model is safe."
        )
    if guarded := [node.name.removesuffix(GUARD) for node in mended.nodes if node.name.endswith(GUARD)]:
        yield (
            f"If you quantise again without these nodes, onnxruntime will quantise {names(guarded, most=3)} as it "
            'loads the model, unless it gets disabled_optimizers=["WeightBiasQuantization"]. The mended model is safe.'
        )


def unseen_faults(scorer: Scorer, after: Verdict, left: Mapping[Part, tuple[Reason, ...]]) -> Iterator[str]:
    """What a good score can hide."""
    if sums := [layer.name for layer, why in left.items() if any(reason.kind == "long sum" for reason in why)]:
        yield f"On a device that adds in float16, keep {names(sums, most=4)} too: a sum inside passes 65504."
    if near := [layer.name for layer, why in left.items() if any(reason.kind == "near overflow" for reason in why)]:
        yield f"Other inputs may overflow in {names(near, most=4)}, whose values are over half of what float16 holds."
    if after.outputs and not scorer.metric:
        for label, expected in scorer.samples[0].expected.items():
            if lost := _lost_channels(after.outputs[label], expected, scorer.samples[0].counted.get(label)):
                yield f"The score hides that {quoted(label)} is lost at {lost}. Give a metric that looks there."


def _lost_channels(ours: Any, theirs: Any, counted: Any) -> str:
    if (
        not isinstance(theirs, np.ndarray)
        or theirs.ndim < 2
        or counted is not None
        or has_labels(theirs)
        or not sqnr(ours, theirs) > _LOST * 5
    ):
        return ""
    for axis in dict.fromkeys([theirs.ndim - 1, 1]):
        if theirs.size >= _LEAST_PER_CHANNEL * theirs.shape[axis]:
            pairs = zip(np.moveaxis(ours, axis, 0), np.moveaxis(theirs, axis, 0), strict=True)
            if lost := [
                str(at) for at, pair in enumerate(pairs) if np.abs(pair[1]).max() > 1e-3 and sqnr(*pair) < _LOST
            ]:
                return f"{listing(lost, most=4)} along axis {axis}"
    return ""


def how_scored(scorer: Scorer, before: Verdict, after: Verdict, unit: str) -> Iterator[str]:
    inputs = f"the inputs that the search used ({count(len(scorer.samples), 'set')})"
    what = "the mean of your metric" if scorer.metric else "the SQNR of the worst output"
    what += " without padded positions" * (scorer.has_padding and not scorer.metric)
    labels = [label for label, value in scorer.samples[0].expected.items() if has_labels(value)]
    if labels and not scorer.metric:
        yield f"The labels in {names(labels)} count as right or wrong: 20 dB is one wrong in 100."
    if after.on_the_file is None or before.on_the_file is None:
        yield f"The score is {what}, on {inputs}, taken layer by layer."
        yield f"onnxruntime could not check the file here: {after.refusal or before.refusal}."
        return
    yield f"The score is {what}, from onnxruntime on the written file, on {inputs}."
    lenient, strict = (
        " and ".join(dict.fromkeys(score_text(each.value, unit) for each in pair))
        for pair in ((before.on_the_file, after.on_the_file), (before.score, after.score))
    )
    if lenient != strict:
        yield (
            f"It is lowered to what a device gives that rounds each result to half precision. On a CPU, onnxruntime "
            f"does not, and gives {lenient}."
        )
