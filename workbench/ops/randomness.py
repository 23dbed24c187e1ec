"""Random operators. A node draws from its `seed`, or else from its name, so every run gives the same numbers.

Where a node must draw again, as in a loop, a second call of a function or a training, that key is salted.
"""

import zlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, from_onnx
from workbench.graph.nesting import all_nodes
from workbench.graph.node import Node
from workbench.ops.core import links
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info
from workbench.ops.core.definition import zero_gradient
from workbench.ops.core.layouts import Layout, laid_out
from workbench.ops.core.registry import define, find

SEED_OF_THE_FIRING: ContextVar[int | None] = ContextVar("seed", default=None)
"""Set for a firing that is salted. It reaches the Dropout inside a gradient too, which must draw the same mask."""


def may_draw(node: Node) -> bool:
    """Whether it, or a node inside it, can use random numbers."""
    return any(find(each).may_draw(each) for each in all_nodes([node]))


def salted_seed(node: Node, iteration: int | None = None, salt: str = "") -> int:
    key = node.attributes.get("seed", node.name)
    if iteration:
        key = _hashed(f"{salted_seed(node)} {iteration}") % 2**24
    if salt:  # Golden files hold the results of trainings, so this must keep giving the same.
        key = _hashed(f"{key!r} {salt}") % 2**24
    return int(key) % 2**32 if isinstance(key, int | float) and float(key).is_integer() else _hashed(str(key))


def _hashed(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def with_seed(node: Node, iteration: int | None = None) -> Node:
    """A Dropout with its seed as an attribute, like the one in its gradient. Any other node is given back as it is."""
    if (node.domain, node.op) != ("", "Dropout") or not may_draw(node):
        return node
    return replace(node, attributes=MappingProxyType({**node.attributes, "seed": salted_seed(node, iteration)}))


def _seed(call: Call) -> int:
    seed = SEED_OF_THE_FIRING.get()
    return salted_seed(call.node) if seed is None else seed


def _stream(call: Call) -> np.random.RandomState:
    return np.random.RandomState(_seed(call))  # Unlike a Generator's, its numbers are the same in every NumPy.


def _uniform(stream: np.random.RandomState, shape: Any, low: float = 0.0, high: float = 1.0) -> Any:
    return stream.uniform(low, high, shape)


def _normal(stream: np.random.RandomState, shape: Any, mean: float = 0.0, scale: float = 1.0) -> Any:
    return mean + scale * stream.standard_normal(shape)


def _random(op: str, function: Callable[..., Any], **parts: Any) -> None:
    define(op, "data", function, widen=False, foldable=False, random=True, gradient=zero_gradient, **parts)


def _distribution(op: str, draw: Callable[..., Any]) -> None:
    def shaped(*, shape: Any, dtype: int = 1, seed: Any = None, call: Call, **parameters: float) -> Any:
        return np.asarray(draw(_stream(call), shape, **parameters)).astype(from_onnx(dtype))

    def like(x: Array, *, dtype: int = 0, seed: Any = None, call: Call, **parameters: float) -> Any:
        return np.asarray(draw(_stream(call), x.shape, **parameters)).astype(from_onnx(dtype) if dtype else x.dtype)

    _random(op, shaped)
    _random(f"{op}Like", like, any_dtype=True, shape_only=(0,), axes=links.unchanged)


_distribution("RandomUniform", _uniform)
_distribution("RandomNormal", _normal)


def _bernoulli(x: Array, dtype: int = 0, seed: Any = None, *, call: Call) -> Any:
    return (_uniform(_stream(call), x.shape) < x.astype(np.float64)).astype(from_onnx(dtype) if dtype else x.dtype)


def _multinomial(logits: Array, dtype: int = 6, sample_size: int = 1, seed: Any = None, *, call: Call) -> Array:
    wide = logits.astype(np.float64)
    bounds = np.cumsum(np.exp(wide - wide.max(1, keepdims=True)), 1)
    if not np.isfinite(bounds).all():
        raise ValueError("a row of its log-probabilities holds NaN or +Inf, or only -Inf")
    draws = _uniform(_stream(call), (len(logits), sample_size)) * bounds[:, -1:]
    classes = [np.searchsorted(row, drawn, "right") for row, drawn in zip(bounds, draws, strict=True)]
    return np.array(classes, from_onnx(dtype)).reshape(draws.shape)


_random("Bernoulli", _bernoulli, axes=links.unchanged)
_random("Multinomial", _multinomial, **laid_out(lambda call: Layout({0: ("batch", "classes")}, [("batch", None)])))


def _dropout(x: Array, ratio: Any = None, training_mode: Any = None, seed: int = 0, *, call: Call) -> Any:
    if training_mode is None or not training_mode.item():
        return x, np.broadcast_to(np.ones((), bool if call.node.opset >= 10 else x.dtype), x.shape)
    dropped = 0.5 if ratio is None else float(ratio.item())
    if not 0 <= dropped < 1:
        raise ValueError(f"its ratio is {dropped:g}, and must be at least 0 and below 1")
    kept = _uniform(_stream(call), x.shape) >= dropped
    wide: Array = x.astype(np.float64 if x.dtype == np.float64 else np.float32, copy=False)
    return np.where(kept, wide / (1 - dropped), 0).astype(x.dtype, copy=False), kept


def _dropout_gradient(g: Backward) -> Any:
    return g.Dropout(g.dy, *g.inputs[1:], seed=_seed(g.call)) if g.call.has(2) else g.dy


def _dropout_info(call: Call) -> list[Info]:
    """ONNX's own inference refuses a ratio shaped [1], which runtimes take."""
    mask = np.dtype(bool) if call.node.opset >= 10 else call.dtype()
    return [Info(call.shape(), call.dtype()), Info(call.shape(), mask)]


define(
    "Dropout",
    "activation",
    _dropout,
    any_dtype=True,
    foldable=False,
    random=True,
    switch=2,
    elementwise=True,
    hands_on=True,
    infer=_dropout_info,
    axes=links.all_alike,
    gradient=_dropout_gradient,
)
