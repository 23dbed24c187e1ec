"""How to draw a valid use of each operator. `d` is a cases.Draw."""

import math

import numpy as np

from tests.ops.cases import recipe

recipe(
    "Relu Tanh Sigmoid Softplus Softsign Erf HardSwish Mish Neg Abs Sign Floor Ceil Round Exp Expm1 Sin Cos Atan Sinh "
    "Cosh Asinh Identity IsNaN Size Optional OptionalGetElement",
    lambda d: d.tensor(0) * d.dtype(2),
)
recipe("Sqrt Log Log1p Reciprocal", lambda d: d.uniform(0.2, 3, *d.shape(0)))
recipe("Asin Acos Atanh Tan", lambda d: d.uniform(-0.9, 0.9, *d.shape(0)))
recipe("Acosh", lambda d: d.uniform(1.1, 3, *d.shape(0)))
recipe(
    "LeakyRelu ThresholdedRelu Elu Celu Selu HardSigmoid Swish Shrink Gelu",
    lambda d: (
        d.tensor() * 2,
        {name: d.maybe(d.uniform(0.2, 2)) for name in ("alpha", "beta", "gamma", "bias", "lambd")}
        | {"approximate": d.maybe("tanh")},
    ),
)
recipe("SwiGLU GeGLU", lambda d: (*d.normal(2, *d.shape()), {"alpha": d.maybe(1.7), "approximate": d.maybe("tanh")}))
recipe("PRelu", lambda d: (x := d.tensor(), d.normal(*d.stretched(x.shape))))
recipe(
    "IsInf",
    lambda d: (np.array([1, np.inf, -np.inf], d.dtype), {"detect_negative": d.flag(), "detect_positive": d.flag()}),
)
recipe("Cast", lambda d: (d.tensor() * 3, {"to": d.pick(1, 6, 7, 9, 10, 11) if d.dtype == np.float32 else 11}))
recipe("CastLike", lambda d: (d.tensor(), np.zeros(2, np.float64)))


def _broadcasting(d, count=2):
    shape = d.shape(0)
    return [d.stretched(shape) if d.opset >= 8 or count == 2 else shape for _ in range(count)]


recipe("Add Sub Mul Greater Less GreaterOrEqual LessOrEqual", lambda d: tuple(d.normal(*s) for s in _broadcasting(d)))
recipe("Sum Mean Max Min", lambda d: tuple(d.normal(*s) for s in _broadcasting(d, d.pick(1, 3))))
recipe("And Or Xor", lambda d: tuple(d.bools(*s) for s in _broadcasting(d)))
recipe("Equal BitwiseAnd BitwiseOr BitwiseXor", lambda d: tuple(d.integers(-3, 3, *s) for s in _broadcasting(d)))
recipe("Not", lambda d: d.bools(*d.shape()))
recipe("BitwiseNot NonZero", lambda d: d.integers(-1, 1, *d.shape()))
recipe("BitShift", lambda d: (*d.integers(0, 7, 2, 5, dtype=np.uint8), {"direction": d.pick("LEFT", "RIGHT")}))
recipe("Where", lambda d: (d.bools(*(s := _broadcasting(d, 3))[0]), d.normal(*s[1]), d.normal(*s[2])))


@recipe("Div Mod")
def _division(d):
    a, b = _broadcasting(d)
    if d.pick(0, 1) and d.rounded_to == np.float32:
        return d.integers(-9, 9, *a), d.integers(1, 4, *b) * d.pick(1, -1), {"fmod": d.flag()}
    return d.uniform(-9, 9, *a), d.uniform(0.5, 2, *b) * d.dtype(d.pick(1, -1)), {"fmod": d.pick(1, *d.since(28, 0))}


@recipe("Pow")
def _power(d):
    a, b = _broadcasting(d)
    if d.pick(0, 1):
        return d.uniform(0.3, 2, *a), d.normal(*b)
    return d.normal(*a), {"Y": d.integers(0, 4, *b, dtype=d.pick(d.dtype, *d.since(12, np.int64)))}


@recipe("Clip")
def _clip(d):
    low, high = d.maybe(d.uniform(-1, 0.2)), d.maybe(d.uniform(0, 1))
    return (d.tensor(), low, high) if d.opset >= 11 else (d.tensor(), {"min": low, "max": high})


@recipe(
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare"
)
def _reduction(d):
    x = d.uniform(0.2, 2, *d.shape()) if d.op == "ReduceLogSum" else d.tensor()
    return x, {
        "axes": d.pick(None, d.axes(x.ndim), d.axes(x.ndim)),
        "keepdims": d.flag(),
        "noop_with_empty_axes": d.flag(),
    }


recipe("Softmax LogSoftmax Hardmax Flatten", lambda d: (x := d.tensor(2), {"axis": d.maybe(d.axis(x.ndim))}))
recipe("LpNormalization", lambda d: (x := d.tensor(), {"axis": d.maybe(d.axis(x.ndim)), "p": d.pick(None, 1, 2)}))
recipe(
    "ArgMax ArgMin",
    lambda d: (x := d.tensor().round(), {"axis": d.axis(x.ndim), "keepdims": d.flag(), "select_last_index": d.flag()}),
)
recipe(
    "CumSum CumProd",
    lambda d: (x := d.tensor(), {"axis": np.int64(d.axis(x.ndim)), "exclusive": d.flag(), "reverse": d.flag()}),
)


@recipe("TopK")
def _top_k(d):
    x = d.tensor()
    axis = d.axis(x.ndim)
    k = d.int(1, x.shape[axis])
    return x, {"k": k, "K": [k], "axis": axis, "largest": d.flag(), "outputs": 2}


@recipe("MatMul")
def _matmul(d):
    (m, k, n), batch = d.ints(3, 1, 4), d.shape(0, 2)
    a, b = [*d.stretched(batch), m, k], [*d.stretched(batch), k, n]
    return d.normal(*d.pick(a, a, [k])), d.normal(*d.pick(b, b, [k]))


@recipe("Gemm")
def _gemm(d):
    rows, (k, n), flip_a, flip_b = d.shape(0, 2) if d.opset >= 29 else [3], d.ints(2, 1, 4), d.flag(), d.flag()
    a, b, c = d.normal(*rows, k), d.normal(k, n), d.normal(*d.stretched([*rows, n]))
    factors = {"alpha": d.maybe(0.5), "beta": d.pick(None, 0.0, 2.0), "transA": flip_a, "transB": flip_b}
    return a.mT if flip_a and rows else a, b.T if flip_b else b, d.pick(c, *d.since(11, None)), factors


@recipe("Einsum")
def _einsum(d):
    equation = d.pick("ij,jk", "bij, bkj -> bik", "...ii->...i", "ij->", "i,j,jk->ki", "...ij,...j->...i", "iij,k->j")
    sizes = {letter: [d.int(2, 3)] for letter in "bijk"} | {"*": d.shape(0, 2), " ": []}
    terms = equation.partition("->")[0].replace("...", "*").split(",")
    return *(d.normal(*(size for letter in term for size in sizes[letter])) for term in terms), {"equation": equation}


recipe("Shape", lambda d: (d.tensor(0), {"start": d.maybe(d.int(-5, 5)), "end": d.maybe(d.int(-5, 5))}))
recipe("Constant", lambda d: {"value": d.tensor(0)})
recipe("ConstantOfShape", lambda d: {"input": d.shape(), "value": d.maybe(d.normal(1))})
recipe("Range", lambda d: (d.normal(), d.uniform(3, 6), d.uniform(0.3, 1)))
recipe("EyeLike", lambda d: (d.tensor(2, 2), {"k": d.maybe(d.int(-2, 2)), "dtype": d.maybe(11)}))
recipe("Reshape", lambda d: (d.normal(2, 3, 4), {"shape": d.pick([-1], [0, -1], [4, 0, 2], [2, -1, 1, 2])}))
recipe("Squeeze", lambda d: (d.normal(1, 3, 1, 2), {"axes": d.pick(None, [0], [2, 0], *d.since(11, [-2]))}))
recipe("Unsqueeze", lambda d: (d.normal(2, 3), {"axes": d.pick([0], [3, 1], *d.since(11, [-1, 0]))}))
recipe("Transpose", lambda d: (x := d.tensor(), {"perm": d.maybe(d.random.permutation(x.ndim))}))
recipe("Expand", lambda d: (d.normal(*d.stretched(s := d.shape())), {"shape": np.int64(d.stretched(s))}))
recipe("Tile", lambda d: (x := d.tensor(), {"repeats": d.ints(x.ndim, 1, 2)}))
recipe("Trilu", lambda d: (d.tensor(2), {"k": d.maybe(np.int64(d.int(-3, 3))), "upper": d.flag()}))
recipe("DepthToSpace SpaceToDepth", lambda d: (d.normal(2, 8, 2, 4), {"blocksize": 2, "mode": d.maybe("CRD")}))
recipe("Compress", lambda d: (d.normal(3, 4), np.append(d.bools(d.int(1, 2)), True), {"axis": d.maybe(d.axis(2))}))
recipe(
    "OneHot",
    lambda d: (d.integers(-4 * (d.opset >= 11), 3, 2, 3), np.int64(4), d.normal(2), {"axis": d.maybe(d.axis(3))}),
)
recipe(
    "ReverseSequence",
    lambda d: (d.normal(3, 3, 2), d.integers(1, 3, 3), {"batch_axis": (axis := d.int(0, 1)), "time_axis": 1 - axis}),
)
recipe(
    "Dropout",
    lambda d: (d.tensor(), {"ratio": d.dtype(0.3), "training_mode": np.bool(d.dtype == np.float64 and d.flag())}),
)


@recipe("Concat")
def _concat(d):
    shape = d.shape()
    axis = d.axis(len(shape))
    return *(np.take(d.normal(*shape), [0] * size, axis) for size in d.ints(d.int(1, 3), 0, 3)), {"axis": axis}


@recipe("Split")
def _split(d):
    axis, parts = d.axis(2), d.int(1, 3)
    if d.pick(0, 1):
        return d.normal(6, 6), {"split": [[6], [0, 6], [1, 3, 2]][parts - 1], "axis": axis, "outputs": parts}
    return d.normal(*[d.pick(6, *d.since(18, 5))] * 2), {"num_outputs": parts, "axis": axis, "outputs": parts}


@recipe("Slice")
def _slice(d):
    x = d.normal(*d.ints(d.int(1, 3), 3, 6))
    axes = d.axes(x.ndim)
    steps = [d.pick(1, *d.since(10, 2, -1, -2)) for _ in axes]
    bounds = [[d.pick(0, 1, -3, -99), d.pick(-1, 3, 99)][:: 1 if step > 0 else -1] for step in steps]
    starts, ends = zip(*bounds, strict=True)
    return x, {"starts": starts, "ends": ends, "axes": d.maybe(axes), "steps": steps}


@recipe("Pad")
def _pad(d):
    x, mode = d.normal(*d.ints(d.int(1, 3), 4, 5)), d.pick(None, "reflect", "edge", *d.since(19, "wrap"))
    axes = d.pick(None, *d.since(18, d.axes(x.ndim)))
    keywords = {"pads": d.ints(2 * len(axes or x.shape), d.pick(0, -1), 1 if mode else 2), "axes": axes, "mode": mode}
    return x, None, d.pick(None, *d.since(11, d.normal())), keywords | {"value": d.maybe(1.5)}


@recipe("Gather")
def _gather(d):
    x = d.tensor()
    axis = d.axis(x.ndim)
    return x, d.integers(-x.shape[axis] * (d.opset >= 11), x.shape[axis] - 1, *d.shape(0, 2)), {"axis": axis}


def _scatter_mode(d):
    return d.pick(None, *d.since(16, "add", "mul"), *d.since(18, "max", "min"), *d.since(29, "mean"))


@recipe("GatherElements Scatter ScatterElements")
def _elements(d):
    x, mode = d.tensor(), _scatter_mode(d)
    axis = d.axis(x.ndim)
    indices = np.argsort(d.normal(*x.shape), axis)[tuple(slice(d.int(1, size)) for size in x.shape)]
    indices = indices // (2 if mode else 1) - d.pick(0, *d.since(11, x.shape[axis]))
    updates = None if d.op == "GatherElements" else d.normal(*indices.shape)
    return x, indices, updates, {"axis": axis, "reduction": mode}


@recipe("GatherND")
def _gather_slices(d):
    batch = d.pick(0, *d.since(12, 1))
    return d.normal(2, 3, 3, 2), d.integers(-2, 1, 2, *d.shape(0, 2), d.int(1, 3)), {"batch_dims": batch}


@recipe("ScatterND")
def _scatter_slices(d):
    x, depth, mode = d.normal(3, 4, 2), d.int(1, 3), _scatter_mode(d)
    places = d.random.choice(math.prod(x.shape[:depth]), 3, replace=bool(mode))
    indices = np.stack(np.unravel_index(places, x.shape[:depth]), -1)
    return x, indices, d.normal(3, *x.shape[depth:]), {"reduction": mode}


@recipe("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _loss(d):
    rest = d.shape(0, 2)
    labels = d.integers(0, 3, 3, *rest)
    labels[0] = 0
    keywords = {"reduction": d.pick(None, "sum", "none"), "ignore_index": d.maybe(2), "outputs": d.int(1, 2)}
    return d.normal(3, 4, *rest), labels, d.maybe(d.uniform(0.5, 2, 4)), keywords
