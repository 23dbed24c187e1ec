"""Several sets of generated inputs, for checks that try harder than one run does."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workbench.findings import Finding
from workbench.graph.dtypes import Array, is_float
from workbench.graph.graph import Graph
from workbench.graph.order import sources_of
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.runtime.inputs.generated import filled, sizes_for
from workbench.runtime.inputs.sizing import Axis, Sizing, is_batch
from workbench.runtime.job import Job
from workbench.runtime.run import run_job


class InputSet(NamedTuple):
    description: str  # It can end a sentence such as "They differ on ...".
    inputs: dict[str, Any]


def input_sets(
    graph: Graph, dims: Mapping[str, Any] | None = None, limits: Limits = DEFAULT_LIMITS
) -> Iterator[InputSet]:
    """What `wb.run` generates; then both signs, negatives, a padded mask and other sizes, where the graph takes them.

    Each is tried in a run of its own, so that one is left out if it makes a NaN or a failure that the first does not.
    Only the last sets may fail: each doubles a named axis that could not be given a second size otherwise.
    """
    job = Job.of(graph, None, False, None, dims, limits)
    yield InputSet("generated inputs", dict(job.fed))
    sizing = sizes_for(graph, job.generated, dims or {}, limits)
    known: set[str | None] | None = None

    def new_faults(inputs: Mapping[str, Any]) -> list[Finding]:
        nonlocal known
        if not (faults := _faults(replace(job, fed={**job.fed, **inputs}))):
            return []
        known = {fault.node for fault in _faults(job)} if known is None else known
        return [fault for fault in faults if fault.node not in known]

    signed = set(sizing.infos)  # Inputs leave this set until no operator is taken out of its domain.
    while _differ(inputs := filled(sizing, signed=signed), job.fed):
        if not (faults := new_faults(inputs)):
            yield InputSet("generated inputs of both signs", {**job.fed, **inputs})
            break
        culprit = graph.by_name.get(faults[0].node or "")
        suspects = signed & sources_of(graph, culprit.reads) if culprit else signed
        harmful = {name for name in suspects if len(suspects) > 1 and new_faults(filled(sizing, signed={name}))}
        signed = signed - (harmful or suspects or signed)

    # A branch on a sum or a mean may go the same way for both sets so far, and their flags are all true.
    random, first = np.random.default_rng(0), filled(sizing)
    inputs = {name: _opposite(name, array, random) if name in signed else array for name, array in first.items()}
    if _differ(inputs, first) and not new_faults(inputs):
        has_flags = any(array.dtype == bool and array is not first[name] for name, array in inputs.items())
        yield InputSet(f"generated inputs {'with mixed flags' if has_flags else 'below zero'}", {**job.fed, **inputs})

    batched = sizing.changed({axis: 2 for axis in sizing.chosen if is_batch(axis) and sizing.chosen[axis] == 1})
    for each in dict.fromkeys([batched, sizing]):
        if each.fits and _differ(inputs := filled(each, padded=True), filled(each)) and not new_faults(inputs):
            yield InputSet("generated inputs with a padded mask", {**job.fed, **inputs})
            break

    resized = _resized(sizing)
    if resized is not sizing and new_faults(filled(resized)):
        resized = sizing
    # An axis that the model names has to be dynamic. If it takes no other size, that is worth showing.
    stuck = [axis for axis, size in sizing.chosen.items() if isinstance(axis, str) and resized.chosen[axis] == size]
    for each in [resized, *(sizing.changed({axis: 2 * sizing.chosen[axis]}) for axis in stuck)]:
        changed = [axis for axis in each.chosen if each.chosen[axis] != sizing.chosen[axis]]
        if changed and not each.too_large:
            yield InputSet(f"generated inputs with {each.described(changed)}", {**job.fed, **filled(each)})


def _opposite(name: str, array: Array, random: np.random.Generator) -> Array:
    if "mask" in name.lower():
        return array
    if array.dtype == bool and array.size > 1:
        return random.random(array.shape) < 0.5
    return np.asarray(-array) if is_float(array.dtype) else array


def _resized(sizing: Sizing) -> Sizing:
    """Another size for as many axes as can have one. Best are odd sizes that differ, which show a swap of two axes."""
    axes = [axis for axis, size in sizing.chosen.items() if not (is_batch(axis) and size > 1)]
    first = dict(sizing.chosen)

    def proposals(group: list[Axis]) -> Iterator[dict[Axis, int]]:
        yield {axis: 2 if is_batch(axis) else first[axis] + 3 + 2 * axes.index(axis) for axis in group}
        yield {axis: 2 * first[axis] for axis in group}

    kinds = [[axis for axis in axes if is_batch(axis) == batch] for batch in (True, False)]
    alone: list[list[Axis]] = [[axis] for axis in axes if isinstance(axis, str)]
    for group in [axes, *kinds, *alone]:
        if group and all(sizing.chosen[axis] == first[axis] for axis in group):
            sizing = next((each for each in map(sizing.changed, proposals(group)) if each.fits), sizing)
    return sizing


def _faults(job: Job) -> list[Finding]:
    return [each for each in run_job(job).findings if each.severity == "error" or each.kind == "nonfinite"]


def _differ(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return not all(np.array_equal(first[name], second[name]) for name in first)
