"""Inputs made up from a fixed seed, such that a healthy model raises no alarm on them."""

from collections.abc import Mapping, Sequence

import numpy as np

from workbench.dims.dims import axis_sizes, declaration, dims_for
from workbench.dims.shapes import RAISE_THE_LIMIT, Shapes, too_large
from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array, DType, is_float, read_only
from workbench.graph.graph import Dim, Graph
from workbench.graph.order import reachable
from workbench.limits import Limits
from workbench.ops import registry
from workbench.ops.call import Info
from workbench.text import quoted

_SEED = 0
_SIZES_TRIED = (8, 16, 32, 64, 224)  # An image model needs room for its strides.
_FLOAT_RANGE = (0.1, 0.9)  # Inside the domain of Log, Sqrt, Div and Asin.


def generated_inputs(graph: Graph, wanted: Sequence[str], sizes: Mapping[str, int], limits: Limits) -> dict[str, Array]:
    """`sizes` binds dynamic axes by name. The others get the smallest size tried at which the shapes fit."""
    sizes = axis_sizes(graph, sizes)
    first: tuple[dict[str, Info], Shapes] | None = None
    for size in _SIZES_TRIED:
        infos = {name: _info(graph, name, sizes, size) for name in wanted}
        attempt = infos, dims_for(graph, infos, limits, for_run=True)._shapes
        first = first or attempt
        if not attempt[1].faults:
            break
    else:
        attempt = first or attempt
    infos, shapes = attempt
    for name, info in infos.items():
        if text := too_large(info, limits):
            raise WorkbenchError(f"The input {quoted(name)} would be {text}. {RAISE_THE_LIMIT}")
    random = np.random.default_rng(_SEED)
    return {name: read_only(_values(shapes, name, info, random)) for name, info in infos.items()}


def _info(graph: Graph, name: str, sizes: Mapping[str, int], otherwise: int) -> Info:
    declared = declaration(graph, name)
    if declared.shape is None or declared.dtype is None:
        raise WorkbenchError(
            f"The input {quoted(name)} declares no shape or no dtype, so it cannot be generated. Feed it."
        )
    shape = declared.shape

    def size(axis: int, declared_size: Dim) -> int:
        if isinstance(declared_size, int):
            return declared_size
        label = (declared_size or "").lower()
        if declared_size in sizes:
            return sizes[str(declared_size)]
        if "batch" in label or label == "n" or (not label and axis == 0 and len(shape) > 1):
            return 1
        return 3 if "channel" in label else otherwise

    return Info(tuple(size(*entry) for entry in enumerate(shape)), declared.dtype)


def _values(shapes: Shapes, name: str, info: Info, random: np.random.Generator) -> Array:
    shape: tuple[int, ...] = info.shape  # type: ignore[assignment]
    dtype: DType = info.dtype  # type: ignore[assignment]
    if dtype.kind == "O":
        return np.full(shape, "text", object)
    if "mask" in name.lower():
        return np.ones(shape, dtype)
    if is_float(dtype):
        return np.asarray(random.uniform(*_FLOAT_RANGE, shape)).astype(dtype)
    if dtype.kind in "iu" and (bound := _index_bound(shapes, name) or (dtype.itemsize == 1 and 256)):
        return np.asarray(random.integers(0, min(bound, np.iinfo(dtype).max + 1), shape)).astype(dtype)
    return np.ones(shape, dtype)


def _index_bound(shapes: Shapes, name: str) -> int | None:
    """The length of the shortest axis that this input's values index."""
    readers = shapes.graph.readers

    def same_values(tensor: str) -> list[str]:
        movers = (node for node in readers.get(tensor, ()) if registry.find(node).moves or node.op == "Cast")
        return [output for node in movers if node.inputs[:1] == (tensor,) for output in node.outputs]

    bounds = []
    for tensor in reachable([name], same_values):
        for node in readers.get(tensor, ()):
            if node.op in ("Gather", "GatherElements") and node.inputs[1:] == (tensor,):
                shape, axis = shapes.info(node.inputs[0]).shape or (), node.attributes.get("axis", 0)
                bounds += [shape[axis]] if -len(shape) <= axis < len(shape) else []
    return min((bound for bound in bounds if isinstance(bound, int)), default=None)
