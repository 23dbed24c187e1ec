"""Graphs that read and write slices."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import workbench as wb

UPPER_ROWS = [np.s_[:, :64, :50], np.s_[:, 64:, :50]]
LOWER_ROWS = [np.s_[:, :64, 50:], np.s_[:, 64:, 50:]]
SHIFTED = [np.s_[:, :64, :50], np.s_[:, 32:96, :50]]


def shifted_pair():
    b = wb.Builder()
    x = b.input("x", (2,))
    y = b.Add(x, [1, 1.5], name="y")
    return b.build(v=x[0] + y[0] + y[0] ** 2 + b.Exp(y[1]))


def logarithm_and_square(both=True):
    b = wb.Builder()
    x, y = b.input("x", (2,)), b.buffer("y", (2,))
    y[0] = b.Log(x[0])
    if both:
        y[1] = x[1] ** 2
    return b.build(v=y[0] ** 2 + (y[0] * y[1] if both else y[0]))


def quarters(boxes, pooled=True, identity=False):
    """Relus read boxes of a convolution's result, and write the same boxes of a buffer."""
    b = wb.Builder()
    w = b.parameter("w", np.random.default_rng(0).standard_normal((128, 3, 1, 1), np.float32))
    features, c = b.Conv(b.input("a", (1, 3, 100, 100)), w, name="b"), b.buffer("c", (1, 128, 100, 100))
    for box in boxes:
        c[box] = b.Relu(features[box])
    return b.build(b.AveragePool(c, kernel_shape=[100, 100]) if pooled else b.Identity(c) if identity else c)


def critic():
    random = np.random.default_rng(0)
    b = wb.Builder()
    both = b.buffer("both", (64, 5))
    both[:, :4], both[:, 4:] = b.input("obs", (64, 4)), b.input("act", (64, 1))
    return b.build(*(both @ b.parameter(name, random.random((5, 3), np.float32)) for name in ("w1", "w2")))


@st.composite
def random_writes(draw):
    """A graph, its input, what NumPy makes of it, whether its writes overlap, and whether it reads a gap."""
    shape = (3, 4)
    b, x = wb.Builder(), np.random.default_rng(0).normal(size=shape)
    source, c = b.input("x", shape, "float64"), b.buffer("c", shape, "float64")
    expected, writes, has_gaps = np.zeros(shape), np.zeros(shape), False
    for factor, key in enumerate(draw(st.lists(basic_indices(shape, allow_newaxis=True), min_size=1, max_size=4)), 1):
        if draw(st.booleans()):
            has_gaps |= not writes[key].all()
            c[key], expected[key] = b.Sin(c[key]) + source[key], np.sin(expected[key]) + x[key]
        else:
            c[key], expected[key] = source[key] * factor, x[key] * factor
        writes[key] += 1
    return b.build(c * c), x, expected, writes.max() > 1, has_gaps or not writes.all()
