"""Tensors from outside as the reference: a mapping of arrays, which may cover only some nodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.compare.difference import same_elements
from workbench.compare.reference import Counterpart, Reference
from workbench.compare.rows import RowKind, Skipped
from workbench.errors import WorkbenchError
from workbench.graph.dtypes import converted
from workbench.graph.graph import Graph
from workbench.graph.loops import Value
from workbench.text import quoted, suggestion
from workbench.trace.trace import Trace

_MOST_SUGGESTIONS = 3


def tensor_named(graph: Graph, name: str) -> str | None:
    """As `Graph.tensor`, but None for an unknown name. Looking for a similar one takes too long for a whole dump."""
    name = graph.aliases.get(name, name)
    if name in graph.writer or name in graph.sources:
        return name
    outputs = [output for output in graph.by_name[name].outputs if output] if name in graph.by_name else []
    return outputs[0] if len(outputs) == 1 else None


def as_arrays(dump: Mapping[Any, Any]) -> dict[str, Any]:
    """Copies, so that a comparison stays true when the runtime uses its memory again."""

    def copied(name: str, value: Any) -> Any:
        if value is None or (isinstance(value, list) and any(isinstance(item, np.ndarray | dict) for item in value)):
            return value  # An empty optional, or a sequence.
        is_text = getattr(getattr(value, "dtype", None), "kind", "") in ("U", "S")
        array = converted(value, np.dtype(object) if is_text else None, f"The reference's {quoted(name)}")
        if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
            raise WorkbenchError(f"The reference's {quoted(name)} holds Python objects, and no numbers or text.")
        return array

    named = {getattr(key, "name", key): value for key, value in dump.items()}
    if odd := [key for key in named if not isinstance(key, str)]:
        raise WorkbenchError(f"The reference must map the names of tensors to arrays, and has the key {odd[0]!r}.")
    return {name: copied(name, value) for name, value in named.items()}


def of_dump(subject: Trace, dump: Mapping[str, Any], title: str) -> Reference:
    reference = Reference(title, "the reference does not hold it", in_place=True)
    for name, array in dump.items():
        tensor = tensor_named(subject.plan.full_graph, name)
        if tensor is None:
            add_unknown(reference, subject.graph, name)
        elif tensor in subject.graph.weights:
            reason = "it is a weight, which is checked through the nodes that read it"
            reference.unused.append(Skipped(node=None, tensor=name, reason=reason))
        elif turns := subject.iterations(tensor):
            add_counterpart(reference, subject, (tensor, turns - 1), name, array)
        else:
            reference.unreached[tensor] = array
    return reference


def add_counterpart(reference: Reference, subject: Trace, value: Value, name: str, array: Any) -> None:
    ours = subject.recording.load(value)
    if isinstance(ours, np.ndarray) and array is None:
        raise WorkbenchError(f"The reference's {quoted(name)} is None. Leave out a tensor that you do not have.")
    if isinstance(ours, np.ndarray) and isinstance(array, list):  # The rows of a tensor, and no sequence.
        array = converted(array, None, f"The reference's {quoted(name)}")
    if (earlier := reference.counterparts.get(value)) and not same_elements(earlier.load(), array):
        raise WorkbenchError(
            f"The reference holds two different arrays for one tensor: {quoted(earlier.name)} and {quoted(name)}."
        )
    reference.counterparts[value] = Counterpart.of(name, fitted := shaped_like(array, ours))
    if fitted is not array:
        reference.reshaped[value] = array


def add_unknown(reference: Reference, graph: Graph, name: str, kind: RowKind = "output") -> None:
    is_among_the_first = max(len(reference.notes), len(reference.unused)) < _MOST_SUGGESTIONS
    if is_among_the_first and (hint := suggestion(name, graph.writer)):
        reference.notes.append(f"The graph has no tensor {quoted(name)}.{hint}")
    reference.unused.append(Skipped(node=None, tensor=name, kind=kind, reason="the graph has no tensor of that name"))


def shaped_like(array: Any, ours: Any) -> Any:
    """A dump may be flat, or may differ by axes of size 1. Neither changes the order of the elements."""
    if not (isinstance(array, np.ndarray) and isinstance(ours, np.ndarray) and array.size == ours.size):
        return array
    fits = array.ndim == 1 or array.squeeze().shape == ours.squeeze().shape
    return array.reshape(ours.shape) if fits and array.shape != ours.shape else array
