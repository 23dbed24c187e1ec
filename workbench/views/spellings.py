"""How the operators are written as arithmetic."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from workbench.graph.dtypes import is_float
from workbench.graph.node import OWN_DOMAIN
from workbench.graph.regions import ASSEMBLE, VIEW, Canvas
from workbench.ops.core.call import Call, Unknown
from workbench.ops.softmax import softmax
from workbench.ops.special import erf, sigmoid, softplus
from workbench.text import shape_text
from workbench.views.terms import (
    ATOM,
    COMPARISON,
    POWER,
    PRODUCT,
    SUM,
    Sizes,
    Term,
    as_template,
    before_reshaping,
    called,
    compound,
    infix,
    literal,
    placed,
    reshaped,
)

_INFIX: dict[str, tuple[str, Callable[..., Any], int]] = {
    "Add": ("+", np.add, SUM),
    "Sum": ("+", np.add, SUM),
    "Sub": ("−", np.subtract, SUM),
    "Mul": ("·", np.multiply, PRODUCT),
    "Div": ("/", np.divide, PRODUCT),
    "Equal": ("==", np.equal, COMPARISON),
    "Greater": (">", np.greater, COMPARISON),
    "GreaterOrEqual": ("≥", np.greater_equal, COMPARISON),
    "Less": ("<", np.less, COMPARISON),
    "LessOrEqual": ("≤", np.less_equal, COMPARISON),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op.lower()) for op in ("Abs", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Log", "Where")},
    **{op: getattr(np, op.lower()) for op in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Expm1", "Log1p")},
    **{op: getattr(np, op.lower()) for op in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    "Erf": erf,
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Max": lambda *values: reduce(np.maximum, values),
    "Min": lambda *values: reduce(np.minimum, values),
}
_REDUCTIONS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceProd": "prod", "ReduceMax": "max", "ReduceMin": "min"}
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def spelled(call: Call, parts: Sequence[Any]) -> Term | None:
    """The call's first result, from a term for each input. None if it is no arithmetic, or a term is missing."""
    node = call.node
    if node.domain not in ("", OWN_DOMAIN) or "align" in call.attributes or not parts or parts[0] is None:
        return None
    try:
        shape: Any = call.output_shape()
        if term := _of_the_first(call, parts[0], shape):
            return term
        given = [parts[index] for index in call.given]
        return None if None in given else _of_all(call, given, shape)
    except Unknown:
        return None


def indexed(term: Term, region: str, shape: Sizes) -> Term:
    return compound(shape, f"{{}}[{as_template(region)}]", [term], None, ATOM, [ATOM])


def added(terms: Sequence[Term]) -> Term:
    return infix(*_INFIX["Add"], terms)


def _of_the_first(call: Call, x: Term, shape: Sizes) -> Term | None:
    """For operators whose other inputs, if they have any, only say how."""
    op = call.node.op
    if op in ("Identity", "Detach") or (op in ("Cast", "CastLike") and is_float(call.outputs[0].dtype)):
        return x
    if op in _RESHAPES:
        return reshaped(x, shape)
    if op in _REDUCTIONS and is_float(call.dtype()) and 0 not in x.shape:
        every = () if call.argument("noop_with_empty_axes") else range(len(x.shape))
        return reshaped(_reduced(_REDUCTIONS[op], x, call.axes(call.integers("axes") or every)), shape)
    match op:
        case "Neg":
            return compound(shape, "−{}", [x], np.negative, PRODUCT, [PRODUCT])
        case "Relu":
            return called("max", np.maximum, shape, [x, literal(0)])
        case "LeakyRelu":
            sloped = infix(*_INFIX["Mul"], [literal(call.argument("alpha", 0.01)), x])
            return called("where", np.where, shape, [infix(*_INFIX["Less"], [x, literal(0)]), sloped, x])
        case "Softmax" if call.axis(-1) == len(shape) - 1 and 0 not in shape:
            return called("softmax", softmax, shape, [x])
        case "Reciprocal":
            return infix(*_INFIX["Div"], [literal(1), x])
        case "Expand":
            return _broadcast(x, shape)
        case "Transpose":
            rank = len(shape)
            perm = tuple(call.attributes.get("perm", range(rank)[::-1]))
            return _transposed(x) if rank > 1 and perm == (*range(rank - 2), rank - 1, rank - 2) else None
        case "Gather" if call.axis(0) == 0 and call.shape(1) == ():
            return indexed(x, str(int(call.argument("indices"))), shape)
    return indexed(x, call.attributes["region"], shape) if call.node.is_own(VIEW) else None


def _of_all(call: Call, parts: Sequence[Term], shape: Sizes) -> Term | None:
    op = call.node.op
    if op == "Div" and not is_float(call.dtype()):
        return called("trunc", np.trunc, shape, [infix(*_INFIX[op], parts)])
    if op in _INFIX:
        return infix(*_INFIX[op], parts)
    if op in ("Max", "Min") and len(parts) == 1:  # max(x) is the largest element.
        return parts[0]
    if op in _FUNCTIONS:
        return called(op.lower(), _FUNCTIONS[op], shape, parts)
    match op:
        case "Pow" if is_float(call.dtype()):
            return compound(shape, "{}^{}", parts, np.power, POWER, [ATOM, ATOM])
        case "Mean":
            return infix(*_INFIX["Div"], [added(parts), literal(len(parts))])
        case "MatMul":
            return _product(*parts)
        case "Gemm" if len(parts[0].shape) == 2:
            return _gemm(call, parts)
        case "WherePositive":  # Not a product with (gate > 0), which would differ for Inf and NaN.
            closed = infix(*_INFIX["LessOrEqual"], [parts[1], literal(0)])
            return called("where", np.where, shape, [closed, literal(0), parts[0]])
    return _assembled(call.attributes["regions"], parts, shape) if call.node.is_own(ASSEMBLE) else None


def _assembled(regions: Sequence[str], parts: Sequence[Term], shape: Sizes) -> Term | None:
    canvas = Canvas(shape, regions)
    if any(canvas.paint(region) is not None for region in regions):  # The last one wins, which is no sum.
        return None
    return _broadcast(added([placed(*each, shape) for each in zip(parts, regions, strict=True)]), shape)


def _broadcast(x: Term, shape: Sizes) -> Term:
    if x.shape == shape:
        return x
    return called("broadcast", lambda value: np.broadcast_to(value, shape), shape, [x], shape_text(shape))


def _reduced(name: str, x: Term, axes: Sequence[int]) -> Term:
    """Without the reduced axes."""
    axes = tuple(sorted(set(axes)))
    if not axes:
        return x
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    named = [f"axis={axes[0] if len(axes) == 1 else axes}"] if shape else []
    return called(name, lambda value: getattr(np, name)(value, axes), shape, [x], *named)


def _vector_in(x: Term) -> Term | None:
    """The vector or number that a matrix of one row or one column was made from."""
    inner = before_reshaping(x)
    return inner if len(x.shape) == 2 and 1 in x.shape and len(inner.shape) < 2 else None


def _transposed(x: Term) -> Term:
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
    if _vector_in(x):
        return reshaped(x, shape)
    return compound(shape, "{}ᵀ", [x], np.matrix_transpose, ATOM, [ATOM])


def _product(a: Term, b: Term) -> Term:
    """A rule turns vectors into matrices to multiply them. A textbook does not, and so this turns them back."""
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
    left, right = _vector_in(a), _vector_in(b)
    if left and right and a.shape[1] == 1:
        if left.shape and right.shape:
            return called("outer", np.outer, shape, [left, right])
        return reshaped(infix(*_INFIX["Mul"], [left, right]), shape)
    if left and left.shape == a.shape[1:] and a.shape[0] == 1 and len(b.shape) == 2:
        return reshaped(_product(left, b), shape)
    if right and right.shape == b.shape[:1] and b.shape[1] == 1 and len(a.shape) <= 2:
        return reshaped(_product(a, right), shape)
    return compound(shape, "{} @ {}", [a, b], np.matmul, PRODUCT, [POWER, POWER])


def _gemm(call: Call, parts: Sequence[Term]) -> Term:
    def scaled(term: Term, factor: str) -> Term:
        value = call.argument(factor, 1)
        return term if value == 1 else infix(*_INFIX["Mul"], [literal(value), term])

    a, b = (_transposed(x) if call.argument(f"trans{which}") else x for x, which in zip(parts, "AB", strict=False))
    return added([scaled(_product(a, b), "alpha"), *(scaled(c, "beta") for c in parts[2:])])
