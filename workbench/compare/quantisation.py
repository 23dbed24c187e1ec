"""Comparisons of quantised models, in which rounding is no fault of any one node, and integers mean nothing alone."""

from dataclasses import replace
from typing import Any

import numpy as np

from workbench.compare import tolerance as rules
from workbench.compare.alignment import Alignment
from workbench.compare.comparison import Row
from workbench.compare.isolation import region
from workbench.graph.iterations import Address
from workbench.runners.runner import Run, Step

POINTER = "wb.keep_in_float(low, float_model, inputs) measures which layers matter at the output, and mends the model."

_MOST_OUT_OF_ORDER = 0.2  # Of neighbouring values. In unrelated weights, half are.
_WRONG = 3.0  # In dB. A wrong weight or operand leaves no more than this.


def has_lost_precision(gauge: rules.Gauge) -> bool:
    """Whether the sides are two models, of which only one is narrow, or which are quantised in two ways."""
    is_a_model = gauge.reference.naming == "own" and gauge.reference.trace is not None
    is_one_narrow = rules.is_narrow(gauge.ours.coarsest) != rules.is_narrow(gauge.theirs.coarsest)
    return is_a_model and (is_one_narrow or rules.is_quantised(gauge.reference.precision))


def is_noise(alignment: Alignment, address: Address, row: Row) -> bool:
    """Whether rounding to a quantised type can account for a row's error. A note would tell of a bias."""
    pair, ours, theirs = alignment.pairs[address], alignment.gauge.subject, alignment.gauge.reference
    if pair.grain is None:
        return _is_right_on_floats(alignment, address)
    if row.isolated is None or row.isolated.sqnr <= _WRONG or row.note or not rules.is_quantised(pair.grain):
        return False
    if sum(rules.is_quantised(each.grain) for each in alignment.pairs.values()) == 1:
        return False  # The only quantised layer does answer for the loss.
    taken = {each.address for each in alignment.pairs.values()}
    regions = (
        (ours, theirs, region(ours, address, alignment.pairs)),
        (theirs, ours, region(theirs, pair.address, taken)),
    )
    return all(
        _is_rounded(run.value(read), other)
        for run, other, steps in regions
        for read in {read for step in steps for read in step.reads} & run.weights
    )


def _is_right_on_floats(alignment: Alignment, address: Address) -> bool:
    """An ArgMax, for one, may read 8-bit integers, which have ties where the reference's floats have none."""
    gauge, pairs, step = alignment.gauge, alignment.pairs, alignment.gauge.subject.maker.get(address)
    if not (step and step.rerun and (scaled := gauge.ours.scales.keys() & pairs.keys() & {*step.reads})):
        return False
    operands = [alignment.isolated(at)[1] if at in scaled else alignment.isolation.operand(at) for at in step.reads]
    results = step.rerun(operands)
    return results is not None and np.array_equal(results[step.writes.index(address)], alignment.isolated(address)[1])


def _is_rounded(weight: Any, other: Run) -> bool:
    """False for an 8-bit weight unlike all of its shape in the other model. Rounding keeps the order of values."""
    if getattr(weight, "ndim", 0) < 2 or weight.dtype.char not in "bB":
        return True

    def follows(original: Any, axis: int) -> bool:
        ours, theirs = (np.diff(each.astype(np.float32), axis=axis) for each in (weight, original))
        return bool(np.count_nonzero(ours * theirs < 0) <= _MOST_OUT_OF_ORDER * np.count_nonzero(ours))

    alike = [other.value(at) for at in other.weights if other.shape(at) == weight.shape]
    return not alike or any(follows(each, axis) for each in alike for axis in (0, 1) if weight.shape[axis] > 1)


def are_two_quantisations(gauge: rules.Gauge) -> bool:
    """With one scale changed they are one quantisation with a fault, which is best found by comparing the integers."""
    ours, theirs = gauge.subject, gauge.reference
    if (
        theirs.naming != "own"
        or theirs.trace is None
        or not (rules.is_quantised(gauge.ours.coarsest) and rules.is_quantised(gauge.theirs.coarsest))
    ):
        return False
    if _integer_operators(ours) != _integer_operators(theirs):
        return True
    scales = (at for at in _changed_weights(ours, theirs) if rules.grain_of(ours.value(at)) is not None)
    changed = [at for at in scales if any(_takes_a_scale(ours, step) for step in ours.readers.get(at, ()))]
    return len(changed) > 1 or any(ours.shape(at) != theirs.shape(at) for at in changed)


def dequantised(gauge: rules.Gauge) -> Run:
    """The reference with floats for the integers that it hands from node to node."""
    run = gauge.reference
    tensors = {
        at: gauge.theirs.as_floats(at, run.value(at)) if at in gauge.theirs.scales else value
        for at, value in run.tensors.items()
    }
    note = "The two are quantised differently, so only the values that their integers stand for were compared."
    return replace(run, tensors=tensors, precision=rules.QUANTISED, notes=[*run.notes, note])


def _integer_operators(run: Run) -> set[str]:
    return {step.op for step in run.steps if rules.reads_quantised(step.op)}


def _changed_weights(ours: Run, theirs: Run) -> list[Address]:
    return [at for at in ours.weights & theirs.weights if not np.array_equal(ours.value(at), theirs.value(at))]


def _takes_a_scale(run: Run, step: Step) -> bool:
    """In a dynamic quantisation, a Mul joins a weight's scale with the one that is computed."""
    makers = (run.maker[read].op for read in step.reads if read in run.maker and step.op == "Mul")
    return rules.quantises(step.op) or rules.reads_quantised(step.op) or "DynamicQuantizeLinear" in makers
