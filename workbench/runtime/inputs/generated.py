"""Inputs made up from a fixed seed, such that a healthy model raises no alarm on them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.dims.dims import axis_sizes, declaration, dims_for
from workbench.dims.shapes import RAISE_THE_LIMIT, Shapes, too_large
from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array, DType, is_float, read_only
from workbench.graph.graph import Dim, Graph, Shape, parsed_shape
from workbench.graph.node import Node
from workbench.graph.order import reachable
from workbench.limits import Limits
from workbench.ops.core import registry
from workbench.runtime.inputs.sizing import Sizing, sizings
from workbench.text import names, quoted

_SEED = 0
_FLOAT_RANGE = (0.1, 0.9)  # Inside the domain of Log, Sqrt, Div and Asin.
_SAMPLE_RATE = 16_000


def generated_inputs(graph: Graph, wanted: Sequence[str], sizes: Mapping[str, Any], limits: Limits) -> dict[str, Any]:
    """`sizes` binds dynamic axes by name, or gives an input its whole shape.

    The other axes get the first sizes tried at which the shapes fit.
    """
    whole = {name: _shape(graph, name, size) for name, size in sizes.items() if isinstance(size, tuple | list)}
    bound = axis_sizes(graph, {name: size for name, size in sizes.items() if name not in whole})
    containers = {name: declaration(graph, name).container for name in wanted}
    absent = [name for name, kind in containers.items() if kind is not None and kind.HasField("optional_type")]
    first: tuple[Sizing, Shapes] | None = None
    for sizing in sizings(graph, [name for name in wanted if name not in absent], bound, whole):
        shapes = dims_for(graph, sizing.infos, limits, for_run=True)._shapes
        first = first or (sizing, shapes)
        if not (shapes.faults or shapes.inner_faults or any(too_large(i, limits) for i in sizing.infos.values())):
            break
    else:
        sizing, shapes = first or (sizing, shapes)
    for name, info in sizing.infos.items():
        if text := too_large(info, limits):
            raise WorkbenchError(f"The input {quoted(name)} would be {text}. {RAISE_THE_LIMIT}")
    random = np.random.default_rng(_SEED)
    return {name: None if name in absent else read_only(_values(shapes, name, sizing, random)) for name in wanted}


def _shape(graph: Graph, name: str, shape: Sequence[Any]) -> Shape:
    if name not in graph.inputs:
        raise WorkbenchError(f"The model has no input {quoted(str(name))}. Its inputs are {names(graph.inputs)}.")
    return parsed_shape(name, shape)


def _values(shapes: Shapes, name: str, sizing: Sizing, random: np.random.Generator) -> Array:
    shape: tuple[int, ...] = sizing.infos[name].shape  # type: ignore[assignment]
    dtype: DType = sizing.infos[name].dtype  # type: ignore[assignment]
    label = name.lower()
    if dtype.kind == "O":
        return np.full(shape, "text", object)
    if "mask" in label:  # A padding mask marks what to leave out, and any other what to keep.
        return np.full(shape, "padding" not in label, dtype)
    if is_float(dtype):
        return np.asarray(random.uniform(*_FLOAT_RANGE, shape)).astype(dtype)
    if dtype.kind not in "iu":
        return np.ones(shape, dtype)
    bound = _index_bound(shapes, name)
    if "position" in label and shape:
        positions = sizing.past + np.arange(shape[-1])
        return np.broadcast_to(positions % bound if bound else positions, shape).astype(dtype)
    if bound or dtype.itemsize == 1:
        least = 0 if bound else 1  # It may be a divisor.
        return np.asarray(random.integers(least, min(bound or 256, np.iinfo(dtype).max + 1), shape)).astype(dtype)
    if label in ("sr", "sample_rate", "sampling_rate"):
        return np.full(shape, _SAMPLE_RATE, dtype)
    return np.full(shape, sizing.tokens if label.endswith("lengths") and sizing.tokens else 1, dtype)


def _index_bound(shapes: Shapes, name: str) -> int | None:
    """The length of the shortest axis that this input's values index, less what is added to them on the way."""
    readers, offsets = shapes.graph.readers, {name: 0}

    def same_values(tensor: str) -> Iterator[str]:
        for node in readers.get(tensor, ()):
            if (added := _added(shapes, node, tensor)) is not None:
                for output in filter(None, node.outputs):
                    offsets.setdefault(output, offsets[tensor] + added)
                    yield output

    bounds = [
        max(1, size - offsets[tensor])
        for tensor in reachable([name], same_values)
        for node in readers.get(tensor, ())
        for size in _indexed_sizes(shapes, node, tensor)
        if isinstance(size, int)
    ]
    return min(bounds, default=None)


def _added(shapes: Shapes, node: Node, tensor: str) -> int | None:
    """The most that a node adds to the values of a tensor as it hands them on. None if it makes other values."""
    if node.op == "Add" and len(node.inputs) == 2:
        other = shapes.info(node.inputs[node.inputs[0] == tensor]).value
        return int(other.max(initial=0)) if other is not None and other.dtype.kind in "iu" else None
    moves = "first" if node.op == "Cast" else registry.find(node).moves
    return 0 if moves and tensor in node.inputs[: None if moves == "all" else 1] else None


def _indexed_sizes(shapes: Shapes, node: Node, tensor: str) -> Sequence[Dim]:
    """The axes that a node indexes with a tensor."""
    if node.op == "OneHot" and node.inputs[:1] == (tensor,) and len(node.inputs) > 1:
        depth = shapes.info(node.inputs[1]).value
        return [int(depth.item())] if depth is not None and depth.size == 1 and 0 < depth.item() < 2**31 else ()
    if node.inputs[1:2] != (tensor,):
        return ()
    data, indices = (shapes.info(name).shape or () for name in node.inputs[:2])
    if node.op in ("Gather", "GatherElements", "Scatter", "ScatterElements"):
        axis = node.attributes.get("axis", 0)
        return data[axis:][:1] if isinstance(axis, int) else ()
    if node.op in ("GatherND", "ScatterND") and indices and isinstance(indices[-1], int):
        skipped = node.attributes.get("batch_dims", 0)
        return data[skipped:][: indices[-1]] if isinstance(skipped, int) else ()
    return data[1:2] if node.op in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss") else ()
