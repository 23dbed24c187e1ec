import numpy as np
import pytest

import workbench as wb
from tests.support.examples import only_finding

X = np.random.default_rng(0).uniform(-1, 1, (3, 3, 2))


def start(shape=X.shape):
    b = wb.Builder()
    return b, b.input("x", shape, "float64")


def running_sums(steps=3, count=4):
    """The inner loop sums a row, starting from the outer state, which keeps half of that."""
    b, x = start()
    outer = b.memorize(np.zeros(2), steps=3, name="outer")
    e = b.pop(b.pop(x, name="row"), name="e")
    inner = b.memorize(outer.feedback, steps=steps, name="inner")
    inner.update(b.Add(inner.feedback, e, name="add"))
    sums = b.stack(inner.value, count=count, name="sums")
    outer.update(sums[-1] / 2)
    return b.build(y=b.stack(sums, count=3))


def expected_sums(x):
    state, rows = np.zeros(2), []
    for row in x:
        rows.append(np.cumsum([state, *row], 0))
        state = rows[-1][-1] / 2
    return np.array(rows)


def slope(function, x, direction):
    return (function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) / 2e-6


def test_an_inner_state_starts_from_the_outer_one(tmp_path):
    run = wb.run(running_sums(), {"x": X}, backward=True)
    run.save(tmp_path / "nested.wbtrace")
    for trace in (run, wb.open_trace(tmp_path / "nested.wbtrace")):
        assert not trace.findings
        np.testing.assert_allclose(trace.outputs["y"], expected_sums(X))
        np.testing.assert_allclose(trace.value("sums", 1), expected_sums(X)[1])
        np.testing.assert_allclose(trace.inside("e.loop", 1).value("add", 0), expected_sums(X)[1, 1])
        np.testing.assert_allclose(trace.inside("e.loop", 1).grad("e", 2), trace.grad("x")[1, 2])
        np.testing.assert_allclose(np.vdot(trace.grad("x"), X), slope(lambda x: expected_sums(x).sum(), X, X))
    with pytest.raises(wb.WorkbenchError, match=r'trace\.inside\("e\.loop"\)'):
        run.value("add")
    with pytest.raises(wb.WorkbenchError, match='Memorize "outer"'):
        wb.save(run.graph, tmp_path / "nested.onnx")
    assert wb.check_gradients(run.graph).ok


@pytest.mark.parametrize("seed", range(30))
def test_random_nests_agree_with_python_loops(seed):
    random = np.random.default_rng(seed)
    sizes = [int(size) for size in random.integers(1, 4, random.integers(2, 5))]
    # For each level: a state of its own or the outer one's, a second tensor to go through, and a second pass.
    choices = random.random((len(sizes), 3)) < 0.5
    x, w, scales = (random.uniform(-1, 1, shape) for shape in ((*sizes, 2), 2, (len(sizes), 3)))

    def plain(x, w, h, level=0):
        if level == len(sizes):
            return np.sin(x * w + h)
        inherits, scaled, centred = choices[level]
        h, rows = h if inherits else w, []
        for row, scale in zip(x, scales[level], strict=False):
            rows.append(h := np.tanh(plain(row, w, h, level + 1) + h * (scale if scaled else 1)))
        return np.sum(np.square(rows - centred * np.mean(rows, 0)), 0)

    def built(x, w, h, level=0):
        if level == len(sizes):
            return b.Sin(x * w + h)
        (inherits, scaled, centred), size = choices[level], sizes[level]
        state = b.memorize(h if inherits else w, steps=size)
        scale = b.pop(scales[level, :size], depth=level + 1) if scaled else 1
        state.update(new := b.Tanh(built(b.pop(x), w, state.feedback, level + 1) + state.feedback * scale))
        new = new - b.ReduceMean(b.stack(new, size), axes=[0], keepdims=0) if centred else new
        return b.ReduceSum(b.stack(new * new, size), axes=[0], keepdims=0)

    b, given = start(x.shape)
    weight = b.parameter("w", w)
    trace = wb.run(b.build(y=built(given, weight, weight)), {"x": x}, backward=True)
    assert trace.ok, trace.findings
    np.testing.assert_allclose(trace.outputs["y"], plain(x, w, w), atol=1e-12)
    dx, dw = random.normal(size=x.shape), random.normal(size=2)
    assert np.vdot(trace.grad("x"), dx) == pytest.approx(slope(lambda x: plain(x, w, w).sum(), x, dx), abs=1e-6)
    assert np.vdot(trace.grad("w"), dw) == pytest.approx(slope(lambda w: plain(x, w, w).sum(), w, dw), abs=1e-6)


@pytest.mark.parametrize(("depth", "axes"), [(1, (3, 1, 1)), (2, (1, 3, 1)), (None, None)])
def test_a_tensor_that_either_loop_could_go_through(depth, axes):
    b, x = start()
    w = np.array([1.0, 2, 3])
    y = b.stack(b.stack(b.pop(b.pop(x)) * b.pop(w, name="w", depth=depth), 3), 3)
    if depth is None:
        with pytest.raises(wb.WorkbenchError, match=r'Pop "w", which could belong to either.*depth=1.*depth=2'):
            b.build(y)
    else:
        np.testing.assert_array_equal(wb.run(b.build(y=y), {"x": X}).outputs["y"], X * w.reshape(axes))


def test_inner_loops_one_after_the_other_and_the_last_value_of_one():
    b, x = start()
    row = b.pop(x)
    e = b.pop(b.stack(b.Exp(b.pop(row)), 3))
    trace = wb.run(b.build(y=b.stack(b.stack(e * b.pop(row), 3), 3), last=e), {"x": X}, backward="last")
    np.testing.assert_allclose(trace.outputs["y"], np.exp(X) * X)
    np.testing.assert_allclose(trace.outputs["last"], np.exp(X[-1, -1]))
    np.testing.assert_allclose(trace.grad("x").ravel(), [*[0] * 16, *np.exp(X[-1, -1])])


@pytest.mark.parametrize(("steps", "count", "words"), [(3, 5, "C 8:4 + R 2:1 > P 8:4"), (3, 3, "C 6:3 of P 8:4")])
def test_a_wrong_count_inside_is_one_stall(steps, count, words):
    finding = only_finding(wb.run(running_sums(steps, count), {"x": X}))
    assert (finding.kind, finding.severity, finding.node) == ("stall", "error", "e.loop")
    assert finding.message.startswith('In the inner loop "e.loop" (outer iteration 0): Stack "sums"')
    assert words in finding.message


def test_the_firing_limit_is_on_all_iterations():
    finding = only_finding(wb.run(running_sums(), {"x": X}, limits=wb.Limits(firings=10)))
    assert finding.kind == "stall"
    assert "in all" in finding.message


def test_each_iteration_draws_its_own_numbers():
    b, x = start()
    y = b.stack(b.stack(b.RandomNormalLike(b.pop(b.pop(x))), 3), 3)
    assert len(np.unique(wb.run(b.build(y=y)).outputs["y"])) == X.size


def test_an_edit_inside_is_for_one_iteration_of_each_loop():
    debugger, edited = wb.debug(running_sums(), {"x": X}), X.copy()
    debugger.break_at("sums", inside="e.loop")
    debugger.resume()
    debugger.set_value("e", [5, 7], iteration=1)
    while debugger.trace.paused:
        debugger.resume()
    edited[0, 1] = 5, 7
    np.testing.assert_allclose(debugger.trace.outputs["y"], expected_sums(edited))


def test_inner_loops_take_another_precision():
    b = wb.Builder()
    graph = b.build(y=b.stack(b.stack(b.Exp(b.pop(b.pop(b.input("x", X.shape)), name="e"), name="exp"), 3), 3))
    trace = wb.run(wb.with_precision(graph, "float16"), {"x": X})
    assert trace.inside("e.loop").value("exp").dtype == np.float16
    np.testing.assert_allclose(trace.outputs["y"], np.exp(X), rtol=2e-3)


def test_a_nan_is_traced_to_both_iterations():
    b, x = start()
    graph = b.build(b.stack(b.stack(b.Log(b.pop(b.pop(x), name="e"), name="log"), 3), 3))
    inputs = np.abs(X)
    inputs[2, 1, 0] = -1
    message = only_finding(wb.run(graph, {"x": inputs})).message
    assert all(words in message for words in ("outer iteration 2", 'Log "log"', "iteration 1"))


def test_what_cannot_be_nested_is_refused():
    b, x = start()
    outer = b.memorize(np.zeros(2), steps=3)
    inner = b.memorize(outer.feedback, steps=3)
    inner.update(inner.feedback + b.pop(b.pop(x)))
    outer.update(inner.value)
    with pytest.raises(wb.WorkbenchError, match="end that loop first"):
        b.build(outer.value)
    b, x = start()
    e = b.pop(b.pop(x))
    with pytest.raises(wb.WorkbenchError, match="pop the tensor again"):
        b.build(e - b.ReduceMean(b.stack(b.stack(e, 3), 3)))
    b, x = start()
    with pytest.raises(wb.WorkbenchError, match="has depth=1, but what it reads puts it at depth 2"):
        b.build(b.pop(b.pop(x), depth=1))
