"""Making a run on the whole sequence stand for one step, by cutting its tensors down to the newest tokens."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.compare.difference import measure, why_not_comparable
from workbench.compare.isolation import facts
from workbench.compare.tolerance import grain_of, relative_tolerance
from workbench.graph.dtypes import Array
from workbench.graph.iterations import Address
from workbench.runners.runner import Run, Step, at_top


def newest(whole: Array, shape: tuple[int, ...], new: int, total: int) -> Array | None:
    """The end of each axis that is longer than in `shape` as `total` is than `new`. None if that does not give it."""
    if whole.ndim != len(shape):
        return None
    sizes = [*zip(whole.shape, shape, strict=True)]
    if not all(long == short or (long, short) == (total, new) for long, short in sizes):
        return None
    return np.asarray(whole[tuple(slice(long - short, None) for long, short in sizes)])


def newest_result(whole: Array, shape: tuple[int, ...], new: int, total: int) -> Array | None:
    """A result may have fewer frames than the input, as behind a stride, or more."""
    sizes = ((short, long) for long, short in zip(whole.shape, shape, strict=False) if long * new == short * total > 0)
    return newest(whole, shape, *next(sizes, (new, total)))


def has_same_steps(one: Run, other: Run) -> bool:
    return [step.writes for step in one.steps] == [step.writes for step in other.steps]


def carried_by(run: Run, inputs: Collection[str]) -> set[Address]:
    """The tensors that depend on the values of these inputs, and not only on their shapes."""
    carried = set(map(at_top, inputs))
    for step in run.steps:
        if any(read in carried for at, read in enumerate(step.reads) if at not in facts(step).shape_only):
            carried.update(step.writes)
    return carried


def is_reshaping(run: Run, step: Step) -> bool:
    return facts(step).moves == "first" and np.size(run.value(step.reads[0])) == np.size(run.value(step.writes[0]))


def as_one_step(whole: Run, step: Run, carriers: list[str], new: int, total: int) -> Run:
    """`carriers` are the step's inputs that hold the tokens and the cache."""
    if has_same_steps(whole, step):
        return _by_name(whole, step, carriers, new, total)
    # Values will have to tell which tensor stands for which, so each is offered in the shapes that the step has.
    shapes, tensors = set(map(step.shape, step.tensors)), dict(whole.tensors)
    for address in [at for at in tensors if at not in whole.stored]:
        shape = whole.shape(address) or ()
        cuts = ((*shape[:at], new, *shape[at + 1 :]) for at, size in enumerate(shape) if size == total)
        if cut := next((cut for cut in cuts if cut in shapes), None):
            tensors[address] = newest(whole.value(address), cut, new, total)
            if shape in shapes:
                tensors[address._replace(name=f"{address.name}, whole")] = whole.tensors[address]
    ends = {
        at: whole.tensors[at]
        for label, at in whole.outputs.items()
        if whole.shape(at) == step.shape(step.outputs[label])
    }
    return replace(whole, tensors=tensors | ends)


def _by_name(whole: Run, step: Run, carriers: list[str], new: int, total: int) -> Run:
    """The same nodes ran on both sides. What follows from the tokens must agree.

    Sizes, positions and masks may rightly differ on their way, as 0 + past does from 0, 1, ... past. One of them that
    differs is held against the step only if a result that must agree takes its error from nowhere else.
    """
    tensors: dict[Address, Any] = {}
    for address in whole.tensors.keys() - whole.weights:
        if (shape := step.shape(address)) is not None and isinstance(array := whole.value(address), np.ndarray):
            tensors[address] = newest(array, shape, new, total)
    tensors = {address: array for address, array in tensors.items() if array is not None}
    carried = carried_by(step, carriers)

    def agrees(address: Address) -> bool:
        if address not in tensors or why_not_comparable(ours := step.value(address), tensors[address]):
            return address in step.stored
        return address in step.stored or measure(ours, tensors[address]).relative <= relative_tolerance(grain_of(ours))

    held, agreeing = set(carried), set(filter(agrees, step.tensors.keys() - carried))
    for each in (each for each in reversed(step.steps) if not held.isdisjoint(each.writes)):
        reads = each.reads[: 1 if is_reshaping(step, each) else None]
        off = [read for read in reads if read not in agreeing and read not in carried]
        per_token = [read for read in off if read in tensors and whole.shape(read) != step.shape(read)]
        if per_token == off or each.writes[0] in carried:
            held.update(per_token)
    kept = {
        address: tensors[address]
        for address in whole.tensors
        if address in tensors and (address in held or address in agreeing)
    }
    absent = "it differs, or has another shape, without a cache"
    return replace(whole, naming="same", tensors={at: whole.tensors[at] for at in whole.weights} | kept, absent=absent)
