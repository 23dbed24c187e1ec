"""Random operators. A node draws from its `seed`, or else from its name, so every run gives the same numbers."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array, from_onnx
from workbench.ops.core import links
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info
from workbench.ops.core.definition import zero_gradient
from workbench.ops.core.layouts import Layout, laid_out
from workbench.ops.core.registry import define


def _seed(call: Call) -> int:
    seed = call.attributes.get("seed")
    if seed is not None and float(seed).is_integer():
        return int(seed) % 2**32
    return zlib.crc32((call.node.name if seed is None else repr(seed)).encode(errors="replace"))


def _stream(call: Call) -> np.random.RandomState:
    return np.random.RandomState(_seed(call))  # Unlike a Generator's, its numbers are the same in every NumPy.


def _uniform(stream: np.random.RandomState, shape: Any, low: float = 0.0, high: float = 1.0) -> Any:
    return stream.uniform(low, high, shape)


def _normal(stream: np.random.RandomState, shape: Any, mean: float = 0.0, scale: float = 1.0) -> Any:
    return mean + scale * stream.standard_normal(shape)


def _random(op: str, function: Callable[..., Any], **parts: Any) -> None:
    define(op, "data", function, widen=False, foldable=False, gradient=zero_gradient, **parts)


def _distribution(op: str, draw: Callable[..., Any]) -> None:
    def shaped(*, shape: Any, dtype: int = 1, seed: Any = None, call: Call, **parameters: float) -> Any:
        return np.asarray(draw(_stream(call), shape, **parameters)).astype(from_onnx(dtype))

    def like(x: Array, *, dtype: int = 0, seed: Any = None, call: Call, **parameters: float) -> Any:
        return np.asarray(draw(_stream(call), x.shape, **parameters)).astype(from_onnx(dtype) if dtype else x.dtype)

    _random(op, shaped)
    _random(f"{op}Like", like, any_dtype=True, axes=links.unchanged)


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
    infer=_dropout_info,
    axes=links.all_alike,
    gradient=_dropout_gradient,
)
