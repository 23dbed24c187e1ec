"""Finding the node at which a row of a batch begins to depend on the other rows.

One more run changes the first row, and another changes the rest. An element that moves in both depends on both, so
this needs no knowledge of where a tensor has its batch axis.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.compare.causes import module_of, short_title
from workbench.compare.comparison import Comparison
from workbench.graph.node import Node
from workbench.graph.order import needed_for
from workbench.ops.core.ort import Refused
from workbench.runners.runner import Runner
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.trace.trace import Trace


def with_mixed_rows(comparison: Comparison, runner: Runner, fed: Mapping[str, Any]) -> Comparison:
    """Names that node. It is the culprit if it is among the suspects, and the reference keeps its rows apart."""
    trace = comparison.trace
    variants = _variants(trace, fed)
    if not variants or (node := _mixing_node(trace, fed, variants)) is None:
        return comparison
    note = f"{node.title} makes a row of the batch depend on the other rows."
    is_suspect = node.name in (*comparison.suspects, comparison.culprit)
    if is_suspect and runner.repeatable and _keeps_rows_apart(runner, fed, variants):
        is_live = comparison.module is not None and comparison.culprit is not None
        return replace(
            comparison,
            culprit=node.name,
            suspects=(),
            module=comparison.module if is_live else module_of(node),
            source=comparison.source if is_live else node.source,
            _blame=f"the culprit is {short_title(node)}",
            _causes=(f"{note[:-1]}, and in the reference it does not.", *comparison._causes[: is_live or None][:-1]),
        )
    return replace(comparison, notes=(*comparison.notes, note)) if is_suspect or comparison.ok else comparison


def _variants(trace: Trace, fed: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The inputs with the first row changed, and with the others changed. None if there is no batch to speak of."""
    graph = trace.graph
    first = trace.inputs.get(graph.inputs[0]) if graph.inputs else None
    if not isinstance(first, np.ndarray) or first.ndim < 2 or (size := len(first)) < 2:
        return []
    is_declared = not isinstance((getattr(graph.declared.get(graph.inputs[0]), "shape", None) or (None,))[0], int)
    if trace.generated and not is_declared:
        return []
    batched = {
        name: each for name, each in fed.items() if name in graph.inputs and getattr(each, "shape", ())[:1] == (size,)
    }
    return [
        {**fed, **{name: each[rows] for name, each in batched.items()}} for rows in ([1, *range(1, size)], [0] * size)
    ]


def _mixing_node(trace: Trace, fed: Mapping[str, Any], variants: list[dict[str, Any]]) -> Node | None:
    graph, size = trace.graph, len(trace.inputs[trace.graph.inputs[0]])
    own = ({name: each for name, each in inputs.items() if name in graph.sources} for inputs in variants)
    runs = [trace, *(run_job(Job.of(graph, inputs, False, None, None, trace.plan.limits)) for inputs in own)]

    def is_mixed(name: str) -> bool:
        return all(name and run.iterations(name) for run in runs) and _is_mixed(*(run.value(name) for run in runs))

    computed = (name for name in graph.output_tensors if trace.iterations(name))
    by_row = [name for name in computed if np.shape(trace.value(name))[:1] == (size,)]
    before = needed_for(graph, [name for name in by_row if is_mixed(name)])
    fired = (firing.node for firing in trace.recording.firings if firing and firing.node in before)
    return next((node for node in fired if any(map(is_mixed, node.outputs))), None)


def _keeps_rows_apart(runner: Runner, fed: Mapping[str, Any], variants: list[dict[str, Any]]) -> bool:
    with suppress(Refused):
        results = [runner.outputs(inputs) for inputs in (fed, *variants)]
        return not any(_is_mixed(*(each.get(name) for each in results)) for name in results[0])
    return False


@np.errstate(all="ignore")
def _is_mixed(own: Any, *others: Any) -> bool:
    if not all(
        isinstance(each, np.ndarray) and each.shape == own.shape and each.dtype.kind in "fiubV"
        for each in (own, *others)
    ):
        return False
    own = own.astype(np.float64)
    rounding = 1e-4 * (np.abs(own) + np.median(np.abs(own))) if own.size else 0
    return bool(np.logical_and(*(np.abs(each.astype(np.float64) - own) > rounding for each in others)).any())
