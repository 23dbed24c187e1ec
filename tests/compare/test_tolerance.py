"""The numbers of a difference, and where the line between rounding and a fault lies."""

import numpy as np
import pytest

import workbench as wb
from tests.support.examples import from_text

INF, NAN, LOWEST = np.inf, np.nan, np.finfo(np.float32).min


def row(ours, theirs, dtype="float32", their_dtype=None, **options):
    b = wb.Builder()
    graph = b.build(b.Identity(b.input("x", np.shape(ours), dtype), name="y"))
    (found,) = wb.compare(graph, {"y": np.asarray(theirs, their_dtype or dtype)}, {"x": ours}, **options).rows
    return found


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_numbers_are_those_of_their_formulas_at_any_scale(scale):
    random = np.random.default_rng(0)
    theirs = (random.uniform(1, 2, (5, 7)) * scale).astype(np.float32).astype(float)
    ours = (theirs + random.normal(size=(5, 7)) * scale / 10).astype(np.float32).astype(float)
    error, apart = row(ours, theirs).accumulated, np.abs(ours - theirs)
    relative = apart / (theirs + np.median(theirs))
    cosine = np.sum(ours * theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs)
    sqnr = 10 * np.log10(np.sum(theirs**2) / np.sum(apart**2))
    expected = (apart.max(), relative.max(), cosine, sqnr)
    assert (error.max_absolute, error.relative, error.cosine, error.sqnr) == pytest.approx(expected, rel=1e-5, abs=0)
    assert error.index == np.unravel_index(relative.argmax(), relative.shape)
    assert (error.value, error.expected) == (ours[error.index], theirs[error.index])


@pytest.mark.parametrize(
    ("ours", "theirs", "agrees"),
    [
        ([1, 1e-9, 2], [1, -1e-9, 2], True),
        ([1e-9, 2e-9], [1e-9, 2.1e-9], False),
        ([0, 0], [0, 1e-20], False),
        ([1, 2, LOWEST], [1, 2.01, LOWEST], False),
        ([1, 2, -1e4, -1e4, -1e4], [1, 2.01, -1e4, -1e4, -1e4], False),
        ([1, 2, 3, 1e3], [1, 2, 3.01, 1e3], False),
        ([1, -INF], [1, LOWEST], True),
        ([1, -INF], [1, -5], False),
        ([1, NAN, INF], [1, NAN, INF], True),
        ([1, INF], [1, -INF], False),
        ([1, NAN], [2, NAN], False),
        ([], [], True),
    ],
)
def test_masks_outliers_and_small_values_hide_nothing(ours, theirs, agrees):
    assert (row(ours, theirs).status == "agrees") == agrees


def test_the_tolerance_follows_the_coarser_type_unless_it_is_given():
    ours, theirs = [1, 2], [1, 2.004]
    assert [row(ours, theirs, *types).status for types in (("f4", "f4"), ("f2", "f4"), ("f4", "f2"))] == [
        "differs",
        "agrees",
        "agrees",
    ]
    assert (row(ours, theirs, tolerance=0.01).status, row(ours, [1, 2.00002], "f8").status) == ("agrees", "differs")


def test_integers_must_be_equal():
    assert row([2**60], [2**60 + 1], "int64", tolerance=0.5).status == "differs"
    assert row([True, False], [True, False], "bool").status == "agrees"


def test_a_sum_that_cancels_is_no_fault_and_hides_none():
    graph = from_text("[sum] s = ReduceSum(x)  y = Add(s, x)", "(float[1000] x) => (float[1000] y)")
    x = np.random.default_rng(0).normal(size=1000)
    x = (x - x.mean()).astype(np.float32)
    assert wb.compare(graph, {"s": np.cumsum(x)[-1:], "y": x + np.cumsum(x)[-1]}, x).ok
    assert wb.compare(graph, {"s": np.float32([0.01])}, x).culprit == "sum"


def test_a_tie_excuses_only_its_own_element():
    graph = from_text(
        '[pick] y = GridSample<mode = "nearest">(x, grid)', "(float[1,1,1,5] x, float[1,1,3,2] grid) => (float y)"
    )
    inputs = {"x": [[[[1, 2, 3, 4, 5]]]], "grid": [[[[-0.6, 0], [-0.8, 0], [0.8, 0]]]]}
    assert wb.compare(graph, {"y": np.float32([1, 1, 5])}, inputs).ok
    assert wb.compare(graph, {"y": np.float32([2, 1, 5])}, inputs).ok
    assert wb.compare(graph, {"y": np.float32([1, 1.1, 5])}, inputs).culprit == "pick"


def test_a_quantised_input_is_the_same_on_both_sides():
    graph = from_text("s = Constant<value = float {1}>()  y = DequantizeLinear(x, s)", "(int8[2] x) => (float[2] y)")
    assert not wb.compare(graph, {"y": [10.0, 101.0]}, [10, 100]).ok


def test_a_loss_too_small_for_the_other_runtime():
    b = wb.Builder()
    graph = b.build(b.SoftmaxCrossEntropyLoss(b.input("x", (1, 2)), np.int64([0]), name="loss"))
    assert wb.compare(graph, "onnxruntime", [[17, 0]]).ok


def test_random_draws_are_not_taken_for_rounding():
    graph = from_text("b = Bernoulli(x)  y = Neg(b)", "(float[64] x) => (float[64] y)")
    comparison = wb.compare(graph, "onnxruntime", np.full(64, 0.3))
    assert (comparison.status, [skipped.tensor for skipped in comparison.skipped]) == ("inconclusive", ["b"])


def test_small_errors_that_add_up_are_not_ok():
    def chain(factor):
        b = wb.Builder()
        h = b.input("x", (4,))
        for _ in range(300):
            h = h * np.float32(factor)
        return b.build(h)

    comparison = wb.compare(chain(1.00009), chain(1))
    assert (comparison.ok, comparison.culprit) == (False, None)
    assert "their errors add up" in comparison.problems[0]
