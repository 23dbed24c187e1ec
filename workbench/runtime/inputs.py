"""What the user feeds, as read-only copies in the dtypes that the model declares."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.dims.dims import declaration, source_name
from workbench.errors import WorkbenchError
from workbench.formats.tensor_files import read_tensors
from workbench.graph.dtypes import converted
from workbench.graph.graph import Graph
from workbench.text import count, names, quoted


def fed_inputs(graph: Graph, inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, str | os.PathLike):
        inputs = read_tensors(inputs)
    if not isinstance(inputs, Mapping):
        if len(graph.inputs) != 1:
            raise WorkbenchError(
                f"The model has {count(len(graph.inputs), 'input')}, so pass a dict from names to arrays. "
                f"Its inputs are {names(graph.inputs, most=30) or 'none'}."
            )
        inputs = {graph.inputs[0]: inputs}
    named = {source_name(graph, name): value for name, value in inputs.items()}
    return {name: _as_declared(graph, name, value) for name, value in named.items()}


def _as_declared(graph: Graph, name: str, value: Any) -> Any:
    declared, what = declaration(graph, name), f"The input {quoted(name)}"
    if declared.container is not None:
        if isinstance(value, list | tuple):
            return [converted(item, None, what) for item in value]
        return converted(value, None, what) if isinstance(value, np.ndarray | np.generic) else value
    if value is None:
        raise WorkbenchError(f"{what} is None. Give it an array, or leave it out.")
    return converted(value, declared.dtype, what)
