"""The fast conversions of float16 give what NumPy's own give, bit for bit."""

import numpy as np
import pytest

from workbench.graph.halves import cast

EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)


def assert_as_numpy(array, dtype):
    with np.errstate(all="ignore"):
        ours, theirs = cast(array, dtype), array.astype(dtype)
    assert (ours.dtype, ours.strides, ours.tobytes()) == (theirs.dtype, theirs.strides, theirs.tobytes())


def test_every_half_is_widened():
    assert_as_numpy(EVERY_HALF, np.float32)


def test_every_half_every_tie_and_their_neighbours_are_rounded():
    exact = EVERY_HALF[:0x7C00].astype(np.float32)
    points = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, np.float32([1e-45, 1e-30, 65519])])
    for floats in (points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)):
        assert_as_numpy(np.concatenate([floats, -floats]), np.float16)


@pytest.mark.parametrize("odd", [65520, -1e30, np.inf, np.nan])
def test_what_does_not_fit(odd):
    floats = np.random.default_rng(0).normal(size=300_000).astype(np.float32)
    floats[270_000] = odd
    assert_as_numpy(floats, np.float16)


@pytest.mark.parametrize(("given", "wanted"), [(np.float16, np.float32), (np.float32, np.float16)])
def test_the_layout_is_kept(given, wanted):
    array = np.random.default_rng(0).normal(size=(40, 1, 50, 60)).astype(given)
    for view in (array.T, array.transpose(2, 1, 0, 3), array[::-1, :, ::2], np.broadcast_to(array, (40, 2, 50, 60))):
        assert_as_numpy(view, wanted)
