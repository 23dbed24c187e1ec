"""Arrays from outside as the reference: those that a runtime has dumped, and those that a user's function returns."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph.dtypes import converted, is_float
from workbench.graph.graph import Graph
from workbench.graph.iterations import Address
from workbench.ops.core.ort import Refused
from workbench.runners.runner import Run, Runner, at_top, paired_outputs
from workbench.text import printable, quoted
from workbench.trace.trace import Trace


class DumpRunner(Runner):
    repeatable = False

    def __init__(self, arrays: Mapping[Any, Any], title: str) -> None:
        self.title, self.arrays = title, as_arrays(arrays)

    def outputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.arrays

    def record(self, inputs: Mapping[str, Any], subject: Trace) -> Run:
        run = _run_of(self.arrays, self.title, subject)
        if subject.generated and not run.inputs.keys() >= set(subject.generated):
            run.notes.append("The inputs were generated. If the reference was made on others, pass them as inputs.")
        return run


class FunctionRunner(Runner):
    """From a dict of inputs to an array, a list of them in the order of the outputs, or a dict."""

    def __init__(self, function: Callable[[dict[str, Any]], Any]) -> None:
        self.title, self._function = quoted(getattr(function, "__name__", type(function).__name__)), function

    def outputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            returned = self._function(copy.deepcopy(dict(inputs)))  # It may write over them.
        except Exception as error:  # It is the user's code.
            raise Refused(raised(error)) from error
        if returned is None:
            raise WorkbenchError(
                f"The function {self.title} returned None, and must return an array or a dict of them."
            )
        if isinstance(returned, Mapping):
            return as_arrays(returned)
        several = isinstance(returned, tuple | list) and all(hasattr(each, "shape") for each in returned)
        return as_arrays({f"result {at}": each for at, each in enumerate(returned if several else [returned])})

    def record(self, inputs: Mapping[str, Any], subject: Trace) -> Run:
        try:
            arrays = self.outputs(inputs)
        except Refused as refused:
            return Run(title=self.title, doubts=[f"The reference {refused}."])
        graph = subject.graph
        ends = {name: array for name, array in arrays.items() if name in graph.outputs or not tensor_named(graph, name)}
        ours = {name: subject.outputs.get(name) for name in graph.outputs}
        labels = paired_outputs(ours, ends, ordered="result 0" in arrays)
        run = _run_of({labels.get(name, name): array for name, array in arrays.items()}, self.title, subject)
        run.further = [name for name in ends if name not in labels]
        if "result 0" in arrays:  # A dict may hold inner tensors too.
            run.outputs |= {name: at_top(name) for name in run.further}
        return run


def raised(error: Exception) -> str:
    return printable(f"raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300].rstrip('. :')}")


def tensor_named(graph: Graph, name: str) -> str | None:
    """As `Graph.tensor`, but None for an unknown name. Looking for a similar one takes too long for a whole dump."""
    name = graph.aliases.get(name, name)
    if name in graph.writer or name in graph.sources:
        return name
    outputs = [output for output in graph.by_name[name].outputs if output] if name in graph.by_name else []
    if len(outputs) == 1:
        return outputs[0]
    return tensor_named(graph, name[:-2]) if name.endswith(":0") else None  # As TensorFlow and its kin write names.


def as_arrays(dump: Mapping[Any, Any]) -> dict[str, Any]:
    """Copies, so that a comparison stays true when the runtime uses its memory again."""

    def copied(name: str, value: Any) -> Any:
        if value is None or (isinstance(value, list) and any(isinstance(item, np.ndarray | dict) for item in value)):
            return copy.deepcopy(value)  # An empty optional, or a sequence.
        is_text = getattr(getattr(value, "dtype", None), "kind", "") in ("U", "S")
        array = converted(value, np.dtype(object) if is_text else None, f"The reference's {quoted(name)}")
        if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
            raise WorkbenchError(f"The reference's {quoted(name)} holds Python objects, and no numbers or text.")
        return array

    named = {getattr(key, "name", key): value for key, value in dump.items()}
    if odd := [key for key in named if not isinstance(key, str)]:
        raise WorkbenchError(f"The reference must map the names of tensors to arrays, and has the key {odd[0]!r}.")
    return {name: copied(name, value) for name, value in named.items()}


def same_elements(first: Any, second: Any) -> bool:
    """Whatever their shapes. NaN equals NaN."""
    first, second = np.ravel(first), np.ravel(second)
    return np.array_equal(first, second, equal_nan=is_float(first.dtype) and is_float(second.dtype))


def add_array(run: Run, subject: Trace, address: Address, name: str, array: Any) -> None:
    """Files an array that the user calls `name` under the subject's address for it."""
    is_tensor = getattr(subject.recording.values.get(address[1:]), "shape", None) is not None
    if is_tensor and array is None:
        raise WorkbenchError(f"The reference's {quoted(name)} is None. Leave out a tensor that you do not have.")
    if is_tensor and isinstance(array, list):  # The rows of a tensor, and no sequence.
        array = converted(array, None, f"The reference's {quoted(name)}")
    if address in run.tensors and not same_elements(run.tensors[address], array):
        earlier = quoted(run.label(address))
        raise WorkbenchError(f"The reference holds two different arrays for one tensor: {earlier} and {quoted(name)}.")
    run.tensors[address], run.labels[address] = array, name


def _run_of(arrays: Mapping[str, Any], title: str, subject: Trace) -> Run:
    run, graph = Run(title=title, naming="dump", absent="the reference does not hold it"), subject.graph
    for name, array in arrays.items():
        tensor = tensor_named(subject.plan.full_graph, name)
        address = at_top(tensor, max(subject.iterations(tensor) - 1, 0)) if tensor else at_top(name)
        add_array(run, subject, address, name, array)
    held = {address.name: address for address in run.tensors}
    run.inputs = {name: held[name] for name in graph.inputs if name in held}
    labelled = zip(graph.outputs, graph.output_tensors, strict=True)
    run.outputs = {label: held[name] for label, name in labelled if name in held}
    return run
