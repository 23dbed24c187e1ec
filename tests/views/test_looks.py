"""What the Node tab is told about a tensor, against NumPy, and where an element comes from, against a changed run."""

import base64
import math

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from workbench.views import looks, queries, statistics
from workbench.views.operands import source
from workbench.views.subjects import subject_of

RANDOM = np.random.default_rng(0)
LOWEST = np.finfo(np.float32).min


def decoded(cells):
    return np.frombuffer(base64.b64decode(cells["data"]), cells["type"]).reshape(cells["shape"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int8, bool])
@pytest.mark.parametrize("shape", [(2,), (5, 1), (3, 200, 170), (2, 800, 700)])
def test_statistics_are_numpy_s_in_any_layout(dtype, shape):
    array = np.asarray(RANDOM.normal(size=shape) * 30).astype(dtype).T
    if array.size > 5 and np.dtype(dtype).kind in "fV":
        array.flat[[0, 7, 40_000]] = -np.inf, np.nan, np.nan
    wide = array.astype(np.float64)
    finite, found = wide[np.isfinite(wide)], statistics.statistics(array)
    assert [found[key] for key in ("nans", "infinities", "zeros")] == [
        mask.sum() for mask in (np.isnan(wide), np.isinf(wide), wide == 0)
    ]
    assert (wide[tuple(found["smallest"])], wide[tuple(found["largest"])]) == (finite.min(), finite.max())
    moments = [finite.min(), finite.max(), finite.mean(), finite.std(), np.linalg.norm(wide.ravel())]
    np.testing.assert_allclose([float(found[key]) for key in ("min", "max", "mean", "std", "norm")], moments, 1e-9)
    assert found["histogram"] == np.histogram(finite, 32)[0].tolist()


def test_the_widest_range_has_a_histogram():
    histogram = statistics.statistics(np.array([-1.7e308, 0, 1.7e308]))["histogram"]
    assert (histogram[0], histogram[16], histogram[31]) == (1, 1, 1)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.float32([LOWEST, 2, -3]), 3),
        (np.float32([-1e9, 2]), 2),
        (np.float16([-65504, 2]), 2),
        (np.int64([2**63 - 1, -4]), 4),
        (np.float32(LOWEST), 0),
        (np.float16([65504, 2]), 65504),
        (np.float32([LOWEST, -1e20]), pytest.approx(1e20)),
        (np.int8([-128, 5]), 128),
        (np.float32([-np.inf, 1]), math.inf),
    ],
)
def test_a_mask_is_no_part_of_a_value_range_and_a_blow_up_is(array, expected):
    assert statistics.magnitude(np.asarray(array)) == expected


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int64, np.uint64, bool, ml_dtypes.int4])
def test_the_values_around_an_element_are_exact(dtype):
    array = (RANDOM.random((2, 25, 19)) * (2**62 if np.dtype(dtype).itemsize == 8 else 7)).astype(dtype)
    for at in ([0, 0, 0], [1, 24, 18], [1, 10, 7]):
        values = looks.look_at(array, at)["values"]
        assert decoded(values["cells"])[at[1] - values["row"], at[2] - values["column"]] == array.item(*at)


def test_a_heat_map_loses_no_spike_or_nan():
    matrix = np.zeros((300, 1000), np.float32)
    matrix[299, 999], matrix[150, 3], matrix[151, 4] = np.nan, -5, 4
    heat = decoded(looks.heat_map(matrix))
    assert (np.isnan(heat[-1, -1]), heat[32, 0], np.count_nonzero(heat)) == (True, -5, 2)


@pytest.mark.parametrize(
    ("shape", "drawn"),
    [((2, 3, 500, 400), (167, 134, 3)), ((32, 24, 3), (32, 24, 3)), ((4, 1, 28, 28), (28, 28, 1))]
    + [(shape, None) for shape in [(1, 16, 384), (1, 12, 16, 16), (64, 3, 3, 3), (3, 8, 512)]],
)
def test_only_what_is_shaped_like_a_picture_is_one(shape, drawn):
    image = looks.image(RANDOM.random(shape), [0] * len(shape))
    assert (image and image["pixels"]["shape"]) == drawn


NODES = {
    "broadcast": (lambda b, x, y: x * y, (2, 3, 4), (3, 1)),
    "product": (lambda b, x, y: x @ y, (2, 3, 3), (3, 3)),
    "transposed product": (lambda b, x, y: b.Gemm(x, y, transA=1, transB=1), (3, 3), (3, 3)),
    "convolution": (lambda b, x, y: b.Conv(x, y, pads=(1, 1, 1, 1)), (2, 3, 3, 3), (3, 3, 3, 3)),
    "reduction": (lambda b, x: b.ReduceMean(x, axes=[1], keepdims=0), (3, 3, 3)),
    "softmax": (lambda b, x: b.Softmax(x), (3, 3)),
    "transpose": (lambda b, x: b.Transpose(x, perm=(2, 0, 1)), (3, 3, 3)),
    "reshape": (lambda b, x: b.Reshape(x, [3, 2, 2, 2]), (6, 4)),
    "expand": (lambda b, x: b.Expand(x, [2, 3, 3]), (3, 1)),
    "concat": (lambda b, x, y: b.Concat(x, y, axis=1), (3, 2), (3, 1)),
    "gather": (lambda b, x: b.Gather(x, [2, 0, 1], axis=1), (3, 3)),
    "reverse": (lambda b, x: b.Slice(x, [-1], [-9], [0], [-1]), (3, 3)),
}


@pytest.mark.parametrize("case", NODES)
def test_an_element_is_followed_to_places_that_it_depends_on(case):
    make, *shapes = NODES[case]
    b = wb.Builder()
    inputs = {name: RANDOM.uniform(1, 2, shape) for name, shape in zip("xy", shapes, strict=False)}
    graph = b.build(make(b, *(b.input(name, array.shape, "float64") for name, array in inputs.items())))
    trace, last = wb.run(graph, inputs), graph.nodes[-1]
    subject, result = subject_of(trace), trace.value(last.outputs[0])
    details = queries.inspect(subject, last.name, trace.step)
    tied = [each for each in details["tensors"] if each["name"] in inputs and each["ties"]]
    assert len(tied) == (0 if case == "reverse" else len(inputs))
    for at in np.transpose([RANDOM.integers(size, size=6) for size in result.shape]).tolist():
        for listed in tied:
            changed, place = inputs[listed["name"]].copy(), [slice(None)] * len(listed["shape"])
            for own, theirs in listed["ties"]:
                position = np.ravel_multi_index(np.take(at, theirs), np.take(result.shape, theirs))
                for axis, index in zip(own, np.unravel_index(position, np.take(changed.shape, own)), strict=True):
                    place[axis] = index
            changed[tuple(place)] += RANDOM.uniform(1, 2, changed[tuple(place)].shape)
            moved = wb.run(graph, inputs | {listed["name"]: changed}).value(last.outputs[0])[tuple(at)]
            assert moved != result[tuple(at)] or case == "concat"  # That takes it from only one of the two.
        if details["moves"]:
            found = source(subject, last.outputs[0], trace.step, None, at)
            assert inputs[found["tensor"]][tuple(found["element"])] == result[tuple(at)]
