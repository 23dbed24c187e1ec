"""Spelling our own operators in ONNX's when a graph is saved: slices, and the helpers that gradients are made of."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.graph.emitter import DEFAULT_OPSET, Tensor
from workbench.graph.graph import Graph
from workbench.graph.node import OWN_DOMAIN, Node
from workbench.graph.regions import ASSEMBLE, SUM_SLICES, VIEW, region_key, region_shape, region_text
from workbench.graph.rewriting import Rewriter
from workbench.graph.schemas import find_schema
from workbench.ops.core.legacy import modern_attributes
from workbench.ops.indexing import python_slices
from workbench.ops.pooling import divisors
from workbench.ops.window import Window

_END = 2**63 - 1


def lowered(graph: Graph) -> Graph:
    """The same tensors under the same names. A node that has no spelling is left as it is."""
    opset = graph.opsets.get("", DEFAULT_OPSET)
    spellings = {node: spelling for node in graph.nodes if (spelling := _spelling(node, opset))}
    if not spellings:
        return graph
    g = _Lowering(graph, opset)
    for node in graph.nodes:
        if node in spellings:
            g.substitute(node, partial(spellings[node], g))
        else:
            g.keep(node)
    return g.graph()


class _Lowering(Rewriter):
    def sizes(self, tensor: Tensor) -> Any:
        """`wb.differentiate` has declared them for the operands of its helpers."""
        return self._old.declared[tensor.name].shape

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Any:
        return self.Reshape(tensor, np.array(shape, np.int64), **({"allowzero": 1} if 0 in shape else {}))

    def positions(self, shape: Sequence[int]) -> Any:
        return self.reshape(self.Range(0, math.prod(shape), 1), shape)

    def scattered(self, shape: Sequence[int], parts: Iterable[tuple[Tensor, Tensor]], **options: str) -> Any:
        """Zeros, with each part put at its positions."""
        whole: Any = None
        for part, positions in parts:
            values = self.reshape(self.Expand(part, self.Shape(positions)), [-1])
            if whole is None:  # Padding nothing gives zeros of a dtype that is not known here.
                whole = self.Pad(self.Slice(values, starts=[0], ends=[0]), pads=[0, math.prod(shape)])
            whole = self.ScatterElements(whole, self.reshape(positions, [-1]), values, **options)
        return self.reshape(whole, shape)


def _view(g: _Lowering, x: Tensor, region: str) -> Any:
    """Axes after the ellipsis are counted from the back, so the rank need not be known."""
    key = region_key(region)

    def numbered(items: Sequence[Any]) -> list[tuple[int, Any]]:
        middle = items.index(...)
        return [(at if at < middle else at - len(items), item) for at, item in enumerate(items) if at != middle]

    indexed = numbered([item for item in key if item is not None])
    slices = [(axis, slice(item, item + 1 or None) if isinstance(item, int) else item) for axis, item in indexed]
    forwards = [(axis, *_ascending(item)) for axis, item in slices if item != slice(None)]
    backwards = [(axis, -1, -_END, item.step) for axis, item in slices if (item.step or 1) < 0]
    for cuts in filter(None, (forwards, backwards)):
        axes, starts, ends, steps = map(list, zip(*cuts, strict=True))
        x = g.Slice(x, starts=starts, ends=ends, axes=axes, **({"steps": steps} if set(steps) != {1} else {}))
    if dropped := [axis for axis, item in indexed if isinstance(item, int)]:
        x = g.Squeeze(x, axes=dropped)
    added = [axis for axis, item in numbered([item for item in key if not isinstance(item, int)]) if item is None]
    return g.Unsqueeze(x, axes=added) if added else x


def _ascending(item: slice) -> tuple[int, int, int]:
    """Going backwards, ONNX and NumPy clamp a start differently. So such a slice is cut forwards, and then reversed."""
    if (item.step or 1) > 0:
        return item.start or 0, _END if item.stop is None else item.stop, item.step or 1
    start = 0 if item.stop is None else item.stop + 1 or _END
    return start, _END if item.start is None else item.start + 1 or _END, 1


def _assemble(
    g: _Lowering,
    *parts: Tensor,
    shape: tuple[int, ...],
    regions: Sequence[str],
    adds: bool = False,
    **rest: Any,
) -> Any:
    filled = [
        (part, region) for part, region in zip(parts, regions, strict=True) if 0 not in region_shape(region, shape)
    ]
    if not filled:
        zeros = g.ConstantOfShape(np.array(shape, np.int64))
        return g.CastLike(zeros, parts[0]) if parts else g.Cast(zeros, to=rest["dtype"])
    positions = g.positions(shape)
    options = {"reduction": "add"} if adds else {}
    return g.scattered(shape, [(part, _view(g, positions, region)) for part, region in filled], **options)


def _unslice(g: _Lowering, part: Tensor, shape: tuple[int, ...], **bounds: Any) -> Any:
    key = python_slices(shape, *map(bounds.get, ("starts", "ends", "axes", "steps")))
    return _assemble(g, part, shape=shape, regions=[region_text(key)])


def _ungather(g: _Lowering, picked: Tensor, indices: Tensor, axis: int, shape: tuple[int, ...]) -> Any:
    return g.scattered(shape, [(picked, g.Gather(g.positions(shape), indices, axis=axis))], reduction="add")


def _filled(g: _Lowering, like: Tensor, value: Any) -> Any:
    return g.Expand(g.CastLike(g.constant(value), like), g.Shape(like))


def _max_pool_gradient(g: _Lowering, x: Tensor, y: Tensor, dy: Tensor, storage_order: int = 0, **geometry: Any) -> Any:
    return g.scattered(g.sizes(x), [(dy, g.MaxPool(x, outputs=2, **geometry)[1])], reduction="add")


def _spread(g: _Lowering, dy: Tensor, w: Tensor, window: Window, group: int) -> Any:
    """The unpadded transposed convolution, with the padding then cut off and what no window reached added."""
    reach = [(n - 1) * step + span for n, step, span in zip(window.output, window.strides, window.spans, strict=True)]
    before = [-pad for pad, _ in window.pads]
    after = [size - start - end for size, start, end in zip(window.sizes, before, reach, strict=True)]
    full = g.ConvTranspose(dy, w, strides=window.strides, dilations=window.dilations, group=group)
    return g.Pad(full, pads=[0, 0, *before, 0, 0, *after])


def _conv_input_gradient(g: _Lowering, dy: Tensor, w: Tensor, shape: Any, group: int = 1, **geometry: Any) -> Any:
    return _spread(g, dy, w, Window(shape[2:], g.sizes(w)[2:], geometry), group)


def _average_pool_gradient(
    g: _Lowering, dy: Tensor, shape: Any, kernel_shape: Any, count_include_pad: int = 0, **geometry: Any
) -> Any:
    window = Window(shape[2:], kernel_shape, geometry)
    ones = g.constant(np.ones((shape[1], 1, *kernel_shape), dy.dtype))
    return _spread(g, dy / divisors(window, count_include_pad, dy.dtype), ones, window, shape[1])


def _conv_weight_gradient(g: _Lowering, dy: Tensor, x: Tensor, shape: Any, group: int = 1, **geometry: Any) -> Any:
    """A convolution of x with dy, in which batch and channels change places, and so do strides and dilations."""
    batch, _, *sizes = g.sizes(x)
    window, spatial = Window(sizes, shape[2:], geometry), range(2, len(shape))
    grouped = g.Transpose(g.reshape(x, [batch, group, shape[1], math.prod(sizes)]), perm=[2, 1, 0, 3])
    swapped = g.Conv(
        g.reshape(grouped, [shape[1], group * batch, *sizes]),
        g.Transpose(dy, perm=[1, 0, *spatial]),
        group=group,
        strides=window.dilations,
        dilations=window.strides,
        pads=[pads[side] for side in (0, 1) for pads in window.pads],
    )
    return g.Transpose(_view(g, swapped, region_text((..., *map(slice, shape[2:])))), perm=[1, 0, *spatial])


_SPELLINGS: dict[str, Callable[..., Any]] = {
    VIEW: _view,
    ASSEMBLE: _assemble,
    SUM_SLICES: partial(_assemble, adds=True),
    "Seed": lambda g, like, value=1.0: _filled(g, like, value),
    "ZeroFill": lambda g, like: _filled(g, like, 0.0),
    "WherePositive": lambda g, values, gate: g.Where(gate <= 0, 0, values),
    "Unslice": _unslice,
    "Ungather": _ungather,
    "MaxPoolGradient": _max_pool_gradient,
    "AveragePoolGradient": _average_pool_gradient,
    "ConvInputGradient": _conv_input_gradient,
    "ConvWeightGradient": _conv_weight_gradient,
}


def _spelling(node: Node, opset: int) -> Callable[..., Any] | None:
    if node.domain == OWN_DOMAIN and node.op in _SPELLINGS:
        return partial(_SPELLINGS[node.op], **node.attributes)
    return _in_newer_opset(node, opset) if not node.domain and node.opset < opset else None


def _in_newer_opset(node: Node, opset: int) -> Callable[..., Any] | None:
    """A file has one opset, and the gradients of an old model are written in a new one."""
    attributes, schema = modern_attributes(node), find_schema(node.op, opset)
    if "trailing" in attributes:
        return lambda g, x: g.Reshape(g.op(node.op, g.Flatten(x, axis=attributes["axis"]), axis=1), g.Shape(x))
    if schema is None or attributes is not node.attributes:
        return None
    if node.op == "Split" and node.opset < 18 and "split" not in attributes and not any(node.inputs[1:]):
        return lambda g, x, _=None: g.Split(x, num_outputs=len(node.outputs), **attributes)
    now_inputs = [name for name in attributes if name not in schema.onnx.attributes]
    if now_inputs and all(schema.position(name) is not None for name in now_inputs):
        return lambda g, *inputs: g.op(node.op, *inputs, outputs=len(node.outputs), **attributes)
    return None
