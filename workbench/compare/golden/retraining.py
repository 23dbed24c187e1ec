"""Checking a training against a golden file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.compare.comparison import Comparison
from workbench.compare.concluding import conclude
from workbench.compare.difference import same_elements
from workbench.compare.dumps import add_counterpart, add_unknown, shaped_like, tensor_named
from workbench.compare.golden.entries import Golden, Iteration
from workbench.compare.golden.saving import loss_of, with_gradients_of
from workbench.compare.golden.updates import Updates
from workbench.compare.judging import Judge
from workbench.compare.reference import Reference
from workbench.compare.rows import Row, RowKind, Skipped
from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array, converted
from workbench.graph.graph import Graph
from workbench.limits import Limits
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
    rows, skipped, problems = list[Row](), list[Skipped](), list[str]()
    theirs: Mapping[str, Array] = {}  # The file's weights before this iteration.
    chosen: Judge | None = None
    has_differed = False
    for number, (step, iteration) in enumerate(zip(steps, golden.iterations, strict=False)):
        wanted = (tensor_named(graph, name) for name in iteration.parts["gradient"])
        trace = with_gradients_of(step.trace, [name for name in wanted if name])
        reference = _reference(trace, iteration, title)
        if changed:
            reference.notes.append(f"Training started from the file's {names(changed, most=3)}, and not the graph's.")
        judge = Judge(trace, reference, tolerance, number, theirs, loss_of(trace))
        theirs = _weights(graph, iteration.parts["weight"], f"{number}/weight")
        updated, not_updated = updates.check(judge, step, theirs, number)
        rows += [*judge.rows, *updated]
        skipped += [*judge.skipped, *not_updated]
        problems += judge.problems
        if not step.ok:
            problems.append(f"Training stopped in iteration {number}: {step.findings[0].message}")
        chosen = chosen if has_differed else judge
        has_differed |= any(row.status == "differs" for row in (*judge.rows, *updated))
    assert chosen is not None
    return conclude(chosen, rows, skipped, problems)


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
        weights[name] = converted(shaped_like(array, own), own.dtype, key)
        if weights[name].shape != own.shape:
            raise WorkbenchError(f"{key} is {shape_text(array.shape)}, and the graph's is {shape_text(own.shape)}.")
    return weights


def _reference(trace: Trace, iteration: Iteration, title: str) -> Reference:
    graph, backward = trace.graph, trace.plan.backward
    assert backward is not None
    reference = Reference(title, "the golden file does not hold it", in_place=True)
    kinds: dict[str, RowKind] = {"output": "output", "gradient": "input gradient"}
    for part, kind in kinds.items():
        for name, array in iteration.parts[part].items():
            if (tensor := tensor_named(graph, name)) is None:
                add_unknown(reference, graph, name, kind)
                continue
            value = tensor, trace.iterations(tensor) - 1
            if part == "gradient" and value[1] >= 0:
                if value not in backward.gradients:
                    reason = "it has no gradient in the graph"
                    reference.unused.append(Skipped(node=None, tensor=name, kind=kind, reason=reason))
                    continue
                value = backward.gradients[value], trace.iterations(backward.gradients[value]) - 1
            if value[1] >= 0:
                add_counterpart(reference, trace, value, f"{part}/{name}", array)
    loss = loss_of(trace), trace.iterations(loss_of(trace)) - 1
    if iteration.loss is not None and loss[1] >= 0:
        # If the file has the loss twice, the copy that differs is the one to show.
        own, earlier = trace.recording.load(loss), reference.counterparts.pop(loss, None)
        copies = [("loss", iteration.loss), *([(earlier.name, earlier.load())] if earlier else [])]
        worst = max(copies, key=lambda copy: np.nan_to_num(np.abs(copy[1] - own), nan=np.inf).max(initial=0))
        add_counterpart(reference, trace, loss, *worst)
    return reference
