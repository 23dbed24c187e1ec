"""Inputs made up from a fixed seed, such that a healthy model raises no alarm on them."""

from collections.abc import Mapping, Sequence

import numpy as np

from workbench.dims.dims import axis_sizes, dims_for
from workbench.dims.shapes import RAISE_THE_LIMIT, Shapes, too_large
from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array, DType, is_float, read_only
from workbench.graph.graph import Dim, Graph
from workbench.graph.node import Node
from workbench.graph.order import reachable
from workbench.limits import Limits
from workbench.ops import registry
from workbench.runtime.sizing import Sizing, sizings
from workbench.text import quoted

_SEED = 0
_FLOAT_RANGE = (0.1, 0.9)  # Inside the domain of Log, Sqrt, Div and Asin.
_SAMPLE_RATE = 16_000


def generated_inputs(graph: Graph, wanted: Sequence[str], sizes: Mapping[str, int], limits: Limits) -> dict[str, Array]:
    """`sizes` binds dynamic axes by name. The others get the first sizes tried at which the shapes fit."""
    first: tuple[Sizing, Shapes] | None = None
    for sizing in sizings(graph, wanted, axis_sizes(graph, sizes)):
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
    return {name: read_only(_values(shapes, name, sizing, random)) for name in sizing.infos}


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
        return np.asarray(random.integers(0, min(bound or 256, np.iinfo(dtype).max + 1), shape)).astype(dtype)
    if label in ("sr", "sample_rate", "sampling_rate"):
        return np.full(shape, _SAMPLE_RATE, dtype)
    return np.full(shape, sizing.tokens if label.endswith("lengths") and sizing.tokens else 1, dtype)


def _index_bound(shapes: Shapes, name: str) -> int | None:
    """The length of the shortest axis that this input's values index."""
    readers = shapes.graph.readers

    def same_values(tensor: str) -> list[str]:
        movers = (node for node in readers.get(tensor, ()) if registry.find(node).moves or node.op == "Cast")
        return [output for node in movers if node.inputs[:1] == (tensor,) for output in node.outputs]

    bounds = [
        size
        for tensor in reachable([name], same_values)
        for node in readers.get(tensor, ())
        if node.inputs[1:2] == (tensor,)
        for size in _indexed_sizes(shapes, node)
    ]
    return min((bound for bound in bounds if isinstance(bound, int)), default=None)


def _indexed_sizes(shapes: Shapes, node: Node) -> Sequence[Dim]:
    """The axes of a node's first input that its second input indexes."""
    data, indices = (shapes.info(name).shape or () for name in node.inputs[:2])
    if node.op in ("Gather", "GatherElements", "Scatter", "ScatterElements"):
        axis = node.attributes.get("axis", 0)
        return data[axis:][:1] if isinstance(axis, int) else ()
    if node.op in ("GatherND", "ScatterND") and indices and isinstance(indices[-1], int):
        skipped = node.attributes.get("batch_dims", 0)
        return data[skipped:][: indices[-1]] if isinstance(skipped, int) else ()
    return data[1:2] if node.op in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss") else ()
