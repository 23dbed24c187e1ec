"""The calls that PyTorch's exporter gets wrong, written in ONNX's operators so that they match PyTorch.

The exporter runs each function on symbolic tensors, and hands it arguments by PyTorch's names. It notes a dtype and a
shape on those, but not on what the function makes from them.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any

import torch

from workbench.graph.protos import DETACH

aten = torch.ops.aten
ir, op = import_module("onnxscript").ir, import_module("onnxscript").opset18
core, linalg, nn = (  # The exporter's own translations.
    import_module(f"onnxscript.function_libs.torch_lib.ops.{name}") for name in ("core", "linalg", "nn")
)
_HALVES = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_NO_REDUCTION, _MEAN = 0, 1  # PyTorch's codes for the reduction of a loss.

TRANSLATIONS: dict[Any, Callable[..., Any]] = {}


def _translates(*calls: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        TRANSLATIONS.update(dict.fromkeys(calls, function))
        return function

    return register


def _number(value: float, like: Any) -> Any:
    return op.Constant(value=ir.tensor(value, dtype=like.dtype))


def _widened(tensor: Any) -> Any:
    """In float32 at least, as PyTorch keeps what lies inside one call."""
    if tensor.dtype not in _HALVES:
        return tensor
    wide = op.Cast(tensor, to=ir.DataType.FLOAT)
    wide.shape, wide.dtype = tensor.shape, ir.DataType.FLOAT
    return wide


def _narrowed(result: Any, like: Any) -> Any:
    return op.Cast(result, to=like.dtype) if like.dtype in _HALVES else result


def _except_at_zero(function: Callable[[Any], Any], x: Any, at_zero: Any, like: Any) -> Any:
    """The function never sees the zero, so its slope there cannot make a NaN."""
    is_zero = op.Equal(x, _number(0, like))
    return op.Where(is_zero, at_zero, function(op.Where(is_zero, _number(1, like), x)))


# Where gradients stop


@_translates(aten.detach.default)
def _detach(self: Any) -> Any:
    result = op.Identity(self)
    result.producer().metadata_props[DETACH] = "1"
    return result


@_translates(aten.embedding.default)
def _embedding(
    weight: Any, indices: Any, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    rows = op.Gather(weight, indices)
    if padding_idx < 0:
        return rows
    return op.Where(op.Unsqueeze(op.Equal(indices, _number(padding_idx, indices)), [-1]), _detach(rows), rows)


# Kinks and ties


@_translates(aten.hardtanh.default)
def _hardtanh(self: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    """Slope 0 at the bounds, where Clip has 1."""
    if min_val == 0:
        raised = op.Relu(self)
    else:
        low = _number(min_val, self)
        raised = op.Where(op.LessOrEqual(self, low), low, self)
    high = _number(max_val, self)
    return op.Where(op.GreaterOrEqual(raised, high), high, raised)


@_translates(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def _clamp(self: Any, min: Any = None, max: Any = None) -> Any:
    """Slope 1 at the bounds, where Max and Min have a half. Without a bound, Clip would make an infinity finite."""
    if self.dtype.is_floating_point():
        min, max = -math.inf if min is None else min, math.inf if max is None else max
    low, high = (
        bound if bound is None else op.CastLike(bound, self) if isinstance(bound, ir.Value) else _number(bound, self)
        for bound in (min, max)
    )
    if not any(len(getattr(bound, "shape", ())) for bound in (min, max)):
        return op.Clip(self, low, high)
    for bound, within, outside in (low, op.GreaterOrEqual, op.Max), (high, op.LessOrEqual, op.Min):
        if bound is not None:
            self = op.Where(within(self, bound), self, outside(self, bound))
    return self


def _first_extreme(find: Any, self: Any, dim: int, keepdim: bool) -> Any:
    """The element whose index is returned gets the whole gradient. ReduceMax would share it among ties."""
    if not len(self.shape):
        return op.Identity(self), op.Constant(value_int=0)
    indices = find(op.Cast(self, to=ir.DataType.UINT8) if self.dtype == ir.DataType.BOOL else self, axis=dim)
    results = op.GatherElements(self, indices, axis=dim), indices
    return results if keepdim else tuple(op.Squeeze(result, [dim]) for result in results)


TRANSLATIONS |= {
    aten.relu6.default: lambda self: _hardtanh(self, 0, 6),
    aten.clamp_max.default: lambda self, max: _clamp(self, max=max),
    aten.clamp_max.Tensor: lambda self, max: _clamp(self, max=max),
    aten.max.dim: lambda self, dim, keepdim=False: _first_extreme(op.ArgMax, self, dim, keepdim),
    aten.min.dim: lambda self, dim, keepdim=False: _first_extreme(op.ArgMin, self, dim, keepdim),
}


# Zeros, and very small or large numbers

TRANSLATIONS |= {
    aten.log_sigmoid.default: lambda self: op.Neg(op.Softplus(op.Neg(self))),
    aten.log2.default: lambda self: op.Div(op.Log(self), _number(math.log(2), self)),
    aten.log10.default: lambda self: op.Div(op.Log(self), _number(math.log(10), self)),
}


@_translates(aten.arange.start_step)
def _arange(start: Any, end: Any, step: Any = 1, dtype: int = -1, **placement: Any) -> Any:
    """PyTorch counts in float64. In float32, `arange(0, 0.6, 0.1)` has one element more."""
    numbers = start, end, step
    if any(isinstance(each, ir.Value) for each in numbers) or all(isinstance(each, int) for each in numbers):
        return core.aten_arange_start_step(*numbers, dtype)
    exact = op.Range(*(op.Constant(value=ir.tensor(each, dtype=ir.DataType.DOUBLE)) for each in numbers))
    return op.Cast(exact, to=ir.DataType.FLOAT if dtype == -1 else dtype)


@_translates(aten.log1p.default)
def _log1p(self: Any) -> Any:
    """Adds back what is lost when 1 + x is rounded."""
    one = _number(1, self)
    small = _detach(op.Where(op.Less(op.Abs(self), _number(0.5, self)), self, _number(0, self)))
    rounded = op.Add(one, small)
    return op.Add(op.Log(op.Add(one, self)), op.Div(op.Sub(small, op.Sub(rounded, one)), rounded))


@_translates(aten.expm1.default, aten.special_expm1.default)
def _expm1(self: Any) -> Any:
    """Near 0 it is 2t / (1 - t) for t = tanh(x / 2), in which nothing cancels."""
    one, half = _number(1, self), _number(0.5, self)
    is_small = op.Less(op.Abs(self), half)
    t = op.Tanh(op.Mul(op.Where(is_small, self, _number(0, self)), half))
    return op.Where(is_small, op.Div(op.Add(t, t), op.Sub(one, t)), op.Sub(op.Exp(self), one))


@_translates(aten.atan2.default)
def _atan2(self: Any, other: Any) -> Any:
    """Divides the smaller by the larger, so never by zero."""
    y, x, number = self, other, partial(_number, like=self)
    zero = number(0)

    def is_negative(value: Any) -> Any:
        """Only its reciprocal tells -0 from 0. The Clip shows that the infinity is meant."""
        signed = op.Reciprocal(op.Where(op.Equal(value, zero), value, op.Sign(value)))
        return op.Less(op.Clip(signed, number(-1), number(1)), zero)

    steep = op.Less(op.Abs(x), op.Abs(y))
    small, large = op.Where(steep, x, y), op.Where(steep, y, x)
    origin = op.And(op.Equal(x, zero), op.Equal(y, zero))
    angle = op.Atan(op.Div(op.Where(origin, zero, small), op.Where(origin, number(1), large)))
    quarter = op.Where(is_negative(y), number(-math.pi / 2), number(math.pi / 2))
    axis = op.Where(is_negative(x), op.Add(quarter, quarter), zero)
    return op.Where(steep, op.Sub(quarter, angle), op.Add(axis, angle))


@_translates(aten.logaddexp.default)
def _logaddexp(self: Any, other: Any) -> Any:
    pair = op.Expand(self, op.Shape(other)), op.Expand(other, op.Shape(self))
    return op.ReduceLogSumExp(op.Concat(*(op.Unsqueeze(each, [0]) for each in pair), axis=0), [0], keepdims=0)


@_translates(aten.logaddexp2.default)
def _logaddexp2(self: Any, other: Any) -> Any:
    log_2 = _number(math.log(2), self)
    return op.Div(_logaddexp(op.Mul(self, log_2), op.Mul(other, log_2)), log_2)


@_translates(aten.sinc.default, aten.special_sinc.default)
def _sinc(self: Any) -> Any:
    angle = op.Mul(self, _number(math.pi, self))
    return _except_at_zero(lambda x: op.Div(op.Sin(x), x), angle, _number(1, self), self)


@_translates(aten.xlogy.Tensor)
def _xlogy(self: Any, other: Any) -> Any:
    """0 where x is. Its slope there is still the logarithm, if that is finite."""
    zero = _number(0, other)
    no_logarithm = op.Or(op.LessOrEqual(other, zero), op.Equal(other, _number(math.inf, other)))
    return op.Mul(self, op.Log(op.Where(op.And(op.Equal(self, zero), no_logarithm), _number(1, other), other)))


@_translates(aten.linalg_vector_norm.default)
def _norm(self: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: int = -1) -> Any:
    """Slope 0 at 0."""
    axes = list(range(len(self.shape))) if dim is None else dim
    if ord in (0, 1, 2, math.inf, -math.inf) or ord < 0:
        return linalg.aten_linalg_vector_norm(self, ord, axes or None, keepdim, dtype)
    x = _widened(self)
    zero = _number(0, x)
    powers = _except_at_zero(lambda size: op.Pow(size, _number(ord, x)), op.Abs(x), zero, x)
    total = op.ReduceSum(powers, axes or None, keepdims=keepdim)
    norm = _except_at_zero(lambda total: op.Pow(total, _number(1 / ord, x)), total, zero, x)
    return _narrowed(norm, self) if dtype == -1 else op.Cast(norm, to=dtype)


@_translates(aten.std.correction)
def _std(self: Any, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Any:
    """Slope 0 where all values are equal. Taking one of them off first makes their spread exactly 0."""
    x, axes = _widened(self), dim or None
    shifted = op.Sub(x, _detach(op.ReduceMax(x, axes)))
    squares = op.ReduceSumSquare(op.Sub(shifted, op.ReduceMean(shifted, axes)), axes, keepdims=keepdim)
    count = op.ReduceProd(op.Gather(op.Shape(x), axes), keepdims=0) if axes else op.Size(x)
    variance = op.Div(squares, op.Sub(op.CastLike(count, x), _number(1 if correction is None else correction, x)))
    return _narrowed(_except_at_zero(op.Sqrt, variance, _number(0, x), x), self)


@_translates(aten.std_mean.correction)
def _std_mean(self: Any, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Any:
    return _std(self, dim, correction, keepdim), op.ReduceMean(self, dim or None, keepdims=keepdim)


# Losses


def _reduced(losses: Any, reduction: int) -> Any:
    if reduction == _NO_REDUCTION:
        return losses
    return (op.ReduceMean if reduction == _MEAN else op.ReduceSum)(losses, keepdims=0)


@_translates(aten.binary_cross_entropy.default)
def _binary_cross_entropy(self: Any, target: Any, weight: Any = None, reduction: int = _MEAN) -> Any:
    """PyTorch bounds the logarithms and the slope apart, so the slope is not that of the value."""
    p = _widened(self)
    fixed, target, one, floor = _detach(p), op.CastLike(target, p), _number(1, p), _number(-100, p)
    rest = op.Sub(one, fixed)
    log_p, log_rest = (op.Max(_except_at_zero(op.Log, each, floor, p), floor) for each in (fixed, rest))
    rounding = op.Div(op.Sub(op.Sub(one, rest), fixed), op.Max(rest, _number(0.5, p)))  # As in log1p.
    value = op.Sub(op.Mul(op.Sub(target, one), op.Add(log_rest, rounding)), op.Mul(target, log_p))
    slope = _detach(op.Div(op.Sub(fixed, target), op.Max(op.Mul(fixed, rest), _number(1e-12, p))))
    losses = op.Add(value, op.Mul(op.Sub(p, fixed), slope))
    return _narrowed(_reduced(losses if weight is None else op.Mul(losses, op.CastLike(weight, p)), reduction), self)


@_translates(aten.cross_entropy_loss.default)
def _cross_entropy(
    self: Any,
    target: Any,
    weight: Any = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    """The exporter drops the smoothing, and takes neither probabilities as the target nor a single sample."""
    if len(self.shape) == 1:
        batch, targets = op.Unsqueeze(self, [0]), op.Unsqueeze(target, [0])
        batch.shape, batch.dtype, targets.dtype = ir.Shape([1, *self.shape]), self.dtype, target.dtype
        return op.Squeeze(_cross_entropy(batch, targets, weight, reduction, ignore_index, label_smoothing))
    are_labels = not target.dtype.is_floating_point()
    if are_labels and not label_smoothing:
        return nn.aten_cross_entropy_loss(self, target, weight, reduction, ignore_index)
    logs = op.LogSoftmax(self, axis=1)
    costs = op.Neg(logs if weight is None else op.Mul(logs, op.Reshape(weight, [-1] + [1] * (len(self.shape) - 2))))
    if are_labels:
        losses = op.NegativeLogLikelihoodLoss(logs, target, weight, reduction="none", ignore_index=ignore_index)
    else:
        losses = op.ReduceSum(op.Mul(costs, op.CastLike(target, self)), [1], keepdims=0)
    if label_smoothing:
        even = op.Mul(op.ReduceMean(costs, [1], keepdims=0), _number(label_smoothing, self))
        losses = op.Add(op.Mul(losses, _number(1 - label_smoothing, self)), even)
    if not are_labels:
        return _reduced(losses, reduction)
    ignored, zero = op.Equal(target, _number(ignore_index, target)), _number(0, self)
    losses = op.Where(ignored, zero, losses)
    if reduction != _MEAN:
        return _reduced(losses, reduction)
    shares = _number(1, self) if weight is None else op.Gather(weight, op.Where(ignored, _number(0, target), target))
    return op.Div(op.ReduceMean(losses, keepdims=0), op.ReduceMean(op.Where(ignored, zero, shares), keepdims=0))


# Options and shapes that the exporter overlooks


def _average_pool(rank: int, usual: Callable[..., Any]) -> Callable[..., Any]:
    def pool(
        self: Any,
        kernel_size: Any,
        stride: Any = (),
        padding: Any = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        kernel, stride, before = (list(x) * (rank // len(x)) for x in (kernel_size, stride or kernel_size, padding))
        if divisor_override is None:
            return usual(self, kernel, stride, before, ceil_mode, count_include_pad)
        # With all padding written out, every window is whole, and its mean gives its sum.
        after = [min(p + s, k) - 1 if ceil_mode else p for k, s, p in zip(kernel, stride, before, strict=True)]
        means = usual(_padded(self, before, after), kernel, stride, [0] * rank)
        return op.Mul(means, _number(math.prod(kernel) / divisor_override, self))

    return pool


def _padded(self: Any, before: list[int], after: list[int]) -> Any:
    padded = op.Pad(self, before + after, None, list(range(-len(before), 0)))
    padded.shape = ir.Shape([None] * len(self.shape))
    return padded


TRANSLATIONS |= {
    aten.avg_pool2d.default: _average_pool(2, nn.aten_avg_pool2d),
    aten.avg_pool3d.default: _average_pool(3, nn.aten_avg_pool3d),
}


def _cropped(src: Any, index: Any) -> Any:
    """PyTorch scatters only as much of the source as there are indices. ONNX wants the two of one shape."""
    if src.shape == index.shape or not len(index.shape):
        return src
    part = op.Slice(src, [0] * len(index.shape), op.Shape(index))
    part.shape, part.dtype = index.shape, src.dtype
    return part


TRANSLATIONS |= {
    aten.scatter.src: lambda self, dim, index, src: core.aten_scatter_src(self, dim, index, _cropped(src, index)),
    aten.scatter_add.default: lambda self, dim, index, src: _scatter_reduce(self, dim, index, src, "sum"),
}


@_translates(aten.scatter_reduce.two)
def _scatter_reduce(self: Any, dim: int, index: Any, src: Any, reduce: str, include_self: bool = True) -> Any:
    src = _cropped(src, index)
    if reduce != "mean":
        return core.aten_scatter_reduce(self, dim, index, src, reduce, include_self)
    total, one = core.aten_scatter_reduce(self, dim, index, src, "sum", include_self), _number(1, self)
    start = op.Expand(_number(int(include_self), self), op.Shape(self))
    counts = op.Max(op.ScatterElements(start, index, op.Expand(one, op.Shape(index)), axis=dim, reduction="add"), one)
    return op.Div(total if self.dtype.is_floating_point() else op.Sub(total, op.Mod(total, counts)), counts)


@_translates(aten.scaled_dot_product_attention.default)
def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query that may see no key gives 0. Masks go on as floats: with a boolean one, the exporter hides every NaN."""
    wide = _widened(query)
    attend = partial(nn.aten_scaled_dot_product_attention, wide, _widened(key), _widened(value))
    if attn_mask is None:
        return _narrowed(attend(None, dropout_p, is_causal, scale, enable_gqa), query)
    zero, hidden = _number(0, wide), _number(-math.inf, wide)
    bias = op.Where(attn_mask, zero, hidden) if attn_mask.dtype == ir.DataType.BOOL else op.CastLike(attn_mask, wide)
    blind = op.Equal(op.ReduceMax(bias, [-1], keepdims=1), hidden)
    result = attend(op.Where(blind, zero, bias), dropout_p, is_causal, scale, enable_gqa)
    return _narrowed(op.Where(blind, zero, result), query)


# Splits, as slices. The exporter would make a sequence, behind which no shape is known before the run.


@_translates(aten.split_with_sizes.default)
def _split_with_sizes(self: Any, split_sizes: Sequence[Any], dim: int = 0) -> Any:
    """A size is a number, or a tensor if it is dynamic."""

    def vector(size: Any) -> Any:
        return [size] if isinstance(size, int) else op.Reshape(size, [1])

    def plus(start: Any, size: Any) -> Any:
        return start + size if isinstance(start, int) and isinstance(size, int) else op.Add(vector(start), vector(size))

    bounds = map(vector, accumulate(split_sizes, plus, initial=0))
    return [op.Slice(self, start, end, [dim]) for start, end in pairwise(bounds)]


@_translates(aten.split.Tensor)
def _split(self: Any, split_size: Any, dim: int = 0) -> Any:
    if not isinstance(split_size, int) or not isinstance(whole := self.shape[dim], int) or not whole:
        return op.SplitToSequence(self, split_size, axis=dim)  # How many parts there are is not known.
    return _split_with_sizes(self, [split_size] * -(-whole // split_size), dim)
