"""Models with a loss, and data for them."""

import numpy as np

import workbench as wb
from tests.support.control import parsed

DROPOUT_INSIDE = {
    "function": """{ y = local.Drop(w, mode)  loss = ReduceSum(y) }
        <domain: "local", opset_import: ["" : 18]> Drop (a, m) => (b) { b = Dropout(a, , m) }""",
    "branch": """{ y = If(yes) <then_branch = t () => (float[16] a) { a = Dropout(w, , mode) },
        else_branch = e () => (float[16] b) { b = Neg(w) }>  loss = ReduceSum(y) }""",
}


def dropout_inside(name, training=True):
    """The parameter "w" of ones, its Dropout "y", and the sum of that."""
    weights = f"<float[16] w = {{{', '.join('1' * 16)}}}, bool mode = {{{training:d}}}, bool yes = {{1}}>"
    return wb.load(parsed(f"g () => (float[16] y, float[1] loss) {weights} {DROPOUT_INSIDE[name]}"))


def regression(dtype="float32"):
    """Least squares, and the data for it."""
    random = np.random.default_rng(0)
    x = random.normal(size=(16, 3))
    b = wb.Builder("regression")
    w = b.parameter("w", np.zeros(3, dtype))
    error = b.MatMul(b.input("x", ("N", 3), dtype), w, name="fit") - b.input("y", ("N",), dtype)
    return b.build(b.ReduceMean(error * error, keepdims=0, name="loss")), {"x": x, "y": x @ [1, -2, 0.5]}


def deep_mlp(activation, layers=12, width=32, gain=None, bias=0.0, batch=64, seed=0):
    """He initialisation for Relu and Xavier's for the others, unless `gain` is given."""
    random = np.random.default_rng(seed)
    gain = (2**0.5 if activation == "Relu" else 1) if gain is None else gain
    b = wb.Builder(f"{activation} MLP")
    h = b.input("x", (batch, width), axes=("N", "F"))
    for layer in range(1, layers + 1):
        w = b.parameter(f"w{layer}", (random.normal(size=(width, width)) * gain / width**0.5).astype("float32"))
        h = b.Gemm(h, w, b.parameter(f"b{layer}", np.full(width, bias, "float32")), name=f"fc{layer}")
        h = b.op(activation, h, name=f"act{layer}")
    scores = b.MatMul(
        h, b.parameter("head", (random.normal(size=(width, 4)) / width**0.5).astype("float32")), name="scores"
    )
    return b.build(b.SoftmaxCrossEntropyLoss(scores, random.integers(0, 4, batch), name="loss"))


def small_cnn():
    """A classifier of 8×8 pictures with a batch normalisation in training mode, and four batches."""
    random = np.random.default_rng(0)

    def weight(name, *shape):
        return b.parameter(name, random.uniform(-0.3, 0.3, shape).astype("float32"))

    b = wb.Builder("small CNN")
    x, labels = b.input("x", ("N", 1, 8, 8)), b.input("labels", ("N",), "int64")
    h = b.Conv(x, weight("w1", 4, 1, 3, 3), pads=[1] * 4, name="conv1")
    statistics = b.parameter("mean", np.zeros(4, "float32")), b.parameter("variance", np.ones(4, "float32"))
    h, _, _ = b.BatchNormalization(h, weight("scale", 4), weight("shift", 4), *statistics, training_mode=1, outputs=3)
    h = b.MaxPool(b.Relu(h, name="relu1"), kernel_shape=[2, 2], strides=[2, 2])
    h = b.Relu(b.Conv(h, weight("w2", 6, 4, 3, 3), weight("b2", 6), name="conv2"), name="relu2")
    scores = b.Gemm(b.Flatten(h), weight("w3", 3, 24), weight("b3", 3), transB=1, name="scores")
    batches = [(random.standard_normal((8, 1, 8, 8), np.float32), random.integers(0, 3, 8)) for _ in range(4)]
    return b.build(b.SoftmaxCrossEntropyLoss(scores, labels, name="loss")), batches
