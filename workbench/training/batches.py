"""The `data` of a training, as the inputs of one step after another."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import count as counting
from itertools import islice, repeat
from numbers import Number
from typing import Any

from workbench.errors import WorkbenchError, is_whole
from workbench.graph.graph import Graph
from workbench.runtime.inputs.given import fed_inputs
from workbench.text import count, names

_USUAL_STEPS = 100
_MOST_AXES = 64


def step_count(graph: Graph, data: Any, steps: Any) -> int | None:
    """None for one pass over batches whose number is not known."""
    if steps is None:
        return _length(data) if _is_batches(graph, data) else _USUAL_STEPS
    if not is_whole(steps) or steps < 1:
        raise WorkbenchError(f"steps must be a whole number, 1 or more, not {steps!r}.")
    return int(steps)


def batches(graph: Graph, data: Any, steps: int | None) -> Iterator[Any]:
    """Batches that can be gone through again are, until there have been `steps`. An iterator may end sooner."""
    if data is None:
        return islice(repeat(None), steps)
    if _is_batches(graph, data):
        given = iter(data) if steps is None else _epochs(data)
    elif callable(data):
        given = map(data, counting())
    else:
        given = repeat(fed_inputs(graph, _by_name(graph, data)))
    return (_by_name(graph, batch) for batch in islice(given, steps))


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except TypeError:  # A PyTorch loader has `__len__` even if its data set has none.
        return None


def _is_batches(graph: Graph, data: Any) -> bool:
    is_one = isinstance(data, Mapping | str | os.PathLike) or hasattr(data, "__array__")
    if len(graph.inputs) == 1:
        shape = getattr(graph.declared.get(graph.inputs[0]), "shape", None)
        is_one = is_one or (shape is not None and _depth_of_numbers(data) == len(shape))
    else:
        is_one = is_one or _is_arrays(data)
    return isinstance(data, Iterable) and not is_one


def _depth_of_numbers(data: Any) -> int | None:
    """For an array that is written as nested lists."""
    depth = 0
    while isinstance(data, tuple | list) and data and depth < _MOST_AXES:
        data, depth = data[0], depth + 1
    return depth if isinstance(data, Number) else None


def _is_arrays(data: Any) -> bool:
    return isinstance(data, tuple | list) and bool(data) and all(getattr(item, "ndim", 0) for item in data)


def _epochs(data: Iterable[Any]) -> Iterator[Any]:
    """Unlike itertools.cycle, it keeps no batch, and lets a loader shuffle again."""
    is_empty = False
    while not is_empty:
        is_empty = True
        for batch in data:
            is_empty = False
            yield batch


def _by_name(graph: Graph, batch: Any) -> Any:
    """A loader gives a tuple or list of arrays, in the order of the inputs."""
    if batch is None:  # A run would generate inputs for it, and the model would learn noise.
        raise WorkbenchError("A batch is None. If data is a function, it must return the batch.")
    if not _is_arrays(batch):
        return batch
    if len(batch) != len(graph.inputs):
        raise WorkbenchError(
            f"A batch holds {count(len(batch), 'array')}, but the model has {count(len(graph.inputs), 'input')}: "
            f"{names(graph.inputs, most=30)}."
        )
    return dict(zip(graph.inputs, batch, strict=True))
