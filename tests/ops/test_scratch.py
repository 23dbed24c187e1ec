"""A kernel's scratch space stays near the size of its operands, and working in pieces changes no value."""

import tracemalloc

import numpy as np
import pytest

import workbench as wb
from tests.ops import layer_recipes, recipes  # noqa: F401  They fill RECIPES.
from tests.ops.cases import draws, one_node, versions
from tests.ops.test_gradients import assert_matches_finite_differences
from workbench.ops import convolution, matrix, special


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("op", "operands", "keywords"),
    [
        ("Attention", [ones(1, 1, 4096, 8)] * 3, {"is_causal": 1}),
        ("Conv", [ones(1, 1, 1, 60_000), ones(1, 1, 1, 400)], {}),
        ("ConvTranspose", [ones(1, 2, 1, 60_000), ones(2, 1, 1, 400)], {}),
        ("MatMul", [ones(400, 1, 256), ones(1, 256, 256)], {}),
        ("MatMul", [ones(256, 256), ones(400, 256, 1)], {}),
        ("Resize", [ones(1, 1, 5000, 2)], {"sizes": [1, 1, 2, 5000], "mode": "linear"}),
        ("RoiAlign", [ones(1, 1, 8, 8), np.float32([[0, 0, 1e9, 1e9]]), np.int64([0])], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_forward_and_backward_need_little_scratch_space(op, operands, keywords):
    case = one_node(op, 23, *operands, **keywords)
    graph = wb.load(case.model)
    tracemalloc.start()
    try:
        trace = wb.run(graph, case.inputs, backward=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert trace.ok and peak < 14 * 4 * special.SCRATCH_ELEMENTS


@pytest.mark.parametrize("op", ["Attention", "Conv", "ConvTranspose", "MatMul"])
def test_the_smallest_pieces_give_the_same_values_and_right_gradients(op, monkeypatch):
    cases = [*draws(op, versions(op)[-1], np.float64)]
    if "Conv" in op:
        x, w = np.random.default_rng(0).normal(size=(2, 2, 2, 2, 12))
        cases.append(one_node(op, 22, x, w[..., :3], pads=[0, 1, 1, 2], strides=[1, 2], dilations=[1, 2]))
    whole = [wb.run(wb.load(case.model), case.inputs).outputs for case in cases]
    for module in (special, convolution, matrix):
        monkeypatch.setattr(module, "SCRATCH_ELEMENTS", 1)
    for case, expected in zip(cases, whole, strict=True):
        for name, value in wb.run(wb.load(case.model), case.inputs).outputs.items():
            np.testing.assert_allclose(value, expected[name], atol=1e-12, err_msg=case.label)
        assert_matches_finite_differences(wb.load(case.model), case.inputs, case.label)
