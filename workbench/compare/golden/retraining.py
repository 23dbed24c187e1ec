"""Checking a training against a golden file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.compare.alignment import align
from workbench.compare.blame import conclude
from workbench.compare.comparison import Comparison, RowKind, Skipped
from workbench.compare.golden.entries import Golden, Iteration
from workbench.compare.golden.saving import loss_of, with_gradients_of
from workbench.compare.golden.updates import Updates
from workbench.compare.measuring import measure_all
from workbench.compare.tolerance import Gauge
from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array, converted
from workbench.graph.graph import Graph
from workbench.limits import Limits
from workbench.runners.dumps import add_array, same_elements, tensor_named
from workbench.runners.own_engine import run_of
from workbench.runners.runner import Run, at_top
from workbench.runtime.inputs.given import fed_inputs
from workbench.text import names, quoted, shape_text
from workbench.trace.trace import Trace
from workbench.training.steps import training_steps


def compare_golden(
    graph: Graph, golden: Golden, inputs: Any, title: str, tolerance: float | None, limits: Limits
) -> Comparison:
    start = _weights(graph, golden.initial, "initial")
    changed = [name for name, array in start.items() if not same_elements(array, graph.weights[name])]
    graph = replace(graph, weights={**graph.weights, **start})
    steps = training_steps(graph, _inputs(graph, golden, inputs), golden.optimizer, golden.loss, golden.trained, limits)
    updates = Updates(graph, golden.optimizer, tolerance)
    theirs: Mapping[str, Array] = {}  # The file's weights before this iteration.
    parts: list[Comparison] = []
    for number, (step, iteration) in enumerate(zip(steps, golden.iterations, strict=False)):
        wanted = (tensor_named(graph, name) for name in iteration.parts["gradient"])
        trace = with_gradients_of(step.trace, [name for name in wanted if name])
        reference, no_gradient = _reference(trace, iteration, number, title)
        if changed:
            reference.notes.append(f"Training started from the file's {names(changed, most=3)}, and not the graph's.")
        if not step.ok:
            reference.failure = f"Training stopped in iteration {number}: {step.findings[0].message}"
        gauge = Gauge(run_of(trace), reference, tolerance, {})
        alignment = align(gauge, {at_top(name): array for name, array in theirs.items()})
        theirs = _weights(graph, iteration.parts["weight"], f"{number}/weight")
        measured = updates.added_to(measure_all(alignment, number, loss_of(trace)), alignment, step, theirs, number)
        part = conclude(alignment, measured, needs_outputs=False, may_drift=number > 0)
        if part.ok and measured.drawn:
            doubt = "The file was made with other random numbers, so not all could be compared. Switch Dropout off."
            part = replace(part, status="inconclusive", problems=(doubt,))
        parts.append(replace(part, skipped=(*part.skipped, *no_gradient)))
    return _joined(parts)


def _joined(parts: Sequence[Comparison]) -> Comparison:
    """The first iteration that differs speaks for all, or else the last."""
    chosen = next(
        (part for status in ("differs", "inconclusive") for part in parts if part.status == status), parts[-1]
    )
    rows = tuple(row for part in parts for row in part.rows)
    if chosen.ok and not any(row.status != "overwritten" for row in rows):
        chosen = replace(chosen, status="inconclusive", problems=("Nothing was compared, so nothing is known.",))
    return replace(
        chosen,
        rows=rows,
        skipped=tuple(each for part in parts for each in part.skipped),
        problems=tuple(dict.fromkeys(each for part in (chosen, *parts) for each in part.problems)),
        _arrays={row: arrays for part in parts for row, arrays in part._arrays.items()},
    )


def _inputs(graph: Graph, golden: Golden, given: Any) -> Sequence[Mapping[str, Any]]:
    """An input that an iteration leaves out stays as it was."""
    fed, each = {} if given is None else fed_inputs(graph, given), []
    for number, iteration in enumerate(golden.iterations):
        each.append(fed := fed | fed_inputs(graph, iteration.parts["input"]))
        if missing := [name for name in graph.inputs if name not in fed]:
            raise WorkbenchError(
                f"The golden file has no key {quoted(f'{number}/input/{missing[0]}')}. Add it, or pass it in inputs."
            )
    return each


def _weights(graph: Graph, arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    """Training cannot go on from a weight that fits nowhere, so that is a wrong file and no difference."""
    weights = {}
    for name, array in arrays.items():
        key = f"The golden file's {quoted(f'{prefix}/{name}')}"
        if name not in graph.weights:
            raise WorkbenchError(f"{key} is no weight of the graph. Its weights are {names(graph.weights)}.")
        own = graph.weights[name]
        fits = array.size == own.size and (array.ndim == 1 or array.squeeze().shape == own.squeeze().shape)
        weights[name] = converted(array.reshape(own.shape) if fits else array, own.dtype, key)
        if weights[name].shape != own.shape:
            raise WorkbenchError(f"{key} is {shape_text(array.shape)}, and the graph's is {shape_text(own.shape)}.")
    return weights


def _reference(trace: Trace, iteration: Iteration, number: int, title: str) -> tuple[Run, list[Skipped]]:
    """The iteration as a dump, and the gradients in it that the graph does not have."""
    graph, backward, skipped = trace.graph, trace.plan.backward, []
    assert backward is not None
    reference = Run(title=title, naming="dump", absent="the golden file does not hold it")
    kinds: dict[str, RowKind] = {"output": "output", "gradient": "input gradient"}
    for part, kind in kinds.items():
        for name, array in iteration.parts[part].items():
            tensor = tensor_named(graph, name) or name
            value = tensor, (trace.iterations(tensor) if tensor_named(graph, name) else 1) - 1
            if part == "gradient" and value[1] >= 0:
                if value not in backward.gradients:
                    reason = (
                        "it has no gradient in the graph"
                        if tensor_named(graph, name)
                        else "the graph has no tensor of that name"
                    )
                    skipped.append(Skipped(node=None, address=at_top(name), kind=kind, iteration=number, reason=reason))
                    continue
                value = backward.gradients[value], trace.iterations(backward.gradients[value]) - 1
            if value[1] >= 0:
                add_array(reference, trace, at_top(*value), f"{part}/{name}", array)
    loss = at_top(loss_of(trace), trace.iterations(loss_of(trace)) - 1)
    if iteration.loss is not None and loss.iteration >= 0:
        # If the file has the loss twice, the copy that differs is the one to show.
        copies = [("loss", iteration.loss)]
        copies += [(reference.label(loss), reference.tensors.pop(loss))] if loss in reference.tensors else []
        own = trace.value(loss.name)
        worst = max(copies, key=lambda copy: np.nan_to_num(np.abs(copy[1] - own), nan=np.inf).max(initial=0))
        add_array(reference, trace, loss, *worst)
    return reference, skipped
