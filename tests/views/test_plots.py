import subprocess
import sys

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

import workbench as wb
from tests.support import models
from tests.support.examples import rnn
from tests.support.training import deep_mlp, regression, small_cnn

mpl.use("agg")
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::workbench.WorkbenchWarning")


@pytest.fixture(autouse=True)
def _close_the_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def history():
    return wb.train(*small_cnn(), 6, wb.Adam(0.01), keep=[0, 2, -1])


def drawn(plot):
    """Matplotlib finds fault with a text or a scale only when it draws."""
    plot.figure.draw_without_rendering()
    return plot


def labels(ax):
    return [label.get_text() for label in ax.get_xticklabels()]


def line(ax, label):
    return next(line for line in ax.lines if line.get_label() == label)


def panels(figure):
    return [ax for ax in figure.axes if ax.get_label() != "<colorbar>"]


def outline(ax, column):
    """The heights at which a histogram has a width, and those widths."""
    across, up = ax.collections[column].get_paths()[0].vertices.T
    return up[across > column], across[across > column] - column


def scaled(x, name="x", axes=None):
    """The trace of x · w with w = x, so that the gradients of both are x too."""
    b = wb.Builder()
    y = b.Mul(b.input(name, x.shape, x.dtype, axes=axes), b.parameter("w", x), name=f"{name}'")
    return wb.run(b.build(y), {name: x}, backward=True)


def test_matplotlib_is_loaded_only_when_a_plot_is_asked_for():
    script = "import sys, workbench as wb; assert 'matplotlib' not in sys.modules; wb.plot.loss"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_flow_is_the_norm_at_each_layer():
    trace = wb.run(deep_mlp("Sigmoid", 3), backward=True)
    ax = wb.plot.gradient_flow(trace)
    layers = {"fc1": ["w1", "b1"], "fc2": ["w2", "b2"], "fc3": ["w3", "b3"], "scores": ["head"]}
    weights = [np.concatenate([trace.grad(name).ravel() for name in names]) for names in layers.values()]
    assert (labels(ax), ax.get_yscale()) == (list(layers), "log")
    np.testing.assert_allclose(line(ax, "weights").get_ydata(), [*map(np.linalg.norm, weights)], 1e-5)
    np.testing.assert_allclose(line(ax, "output").get_ydata(), [np.linalg.norm(trace.grad(n)) for n in layers], 1e-5)


def test_a_layer_with_one_unit_is_a_layer():
    b = wb.Builder()
    h = b.MatMul(b.input("x", (2, 3)), b.parameter("w1", np.ones((3, 3), "float32")), name="hidden")
    graph = b.build(b.MatMul(h + b.parameter("b", [1.0]), b.parameter("w2", np.ones((3, 1), "float32")), name="head"))
    assert labels(wb.plot.gradient_flow(wb.run(graph, backward=True))) == ["hidden", "head"]


def test_a_loop_has_a_column_for_each_iteration():
    trace = wb.run(rnn(), backward=True)
    layer = next(node.name for node in trace.graph.nodes if node.op == "MatMul")
    ax, steps = wb.plot.gradient_flow(trace), range(trace.iterations(layer))
    assert labels(ax)[:-1] == labels(wb.plot.histograms(trace))[:-1] == [f"{layer}[{at}]" for at in steps]
    expected = [np.linalg.norm(trace.grad(layer, at)) for at in steps]
    np.testing.assert_allclose(line(ax, "output").get_ydata()[:-1], expected, 1e-5)


def test_the_flow_and_the_loss_of_a_training(history):
    ax = drawn(wb.plot.gradient_flow(history))
    assert labels(ax) == ["conv1", "conv2", "scores"]
    np.testing.assert_allclose([curve.get_ydata()[0] for curve in ax.lines], history.gradient_norms["w1"])
    np.testing.assert_array_equal(wb.plot.loss(history).lines[0].get_ydata(), history.losses)


def test_a_training_that_diverges():
    history = wb.train(*regression(), 100, wb.SGD(1000), keep=0)
    ax = drawn(wb.plot.loss(history))
    assert (ax.get_yscale(), list(line(ax, "NaN or Inf").get_xdata())) == ("log", [len(history.losses) - 1])
    before, after = drawn(wb.plot.histograms(history, ["y", "fit"])).axes
    assert before.get_ylim()[1] < 10 < 1e10 < after.get_ylim()[1]


def test_two_hundred_layers_have_labels_that_do_not_touch():
    trace = wb.run(deep_mlp("Sigmoid", 200, width=4, batch=4), backward=True)
    flow = drawn(wb.plot.gradient_flow(trace))
    assert list(line(flow, "exactly 0").get_xdata()) == [n for n in range(200) if not trace.grad(f"fc{n + 1}").any()]
    for ax in (flow, drawn(wb.plot.histograms(trace, gradient=True))):
        assert (labels(ax)[0], labels(ax)[-1]) == ("fc1", "scores")
        points = ax.get_xaxis_transform().transform([(x, 0) for x in ax.get_xticks()])[:, 0] / ax.figure.dpi * 72
        assert np.diff(points).min() * np.sin(np.pi / 4) > ax.get_xticklabels()[0].get_fontsize()


def test_a_histogram_is_widest_where_most_values_are():
    x = np.array([-4.0] + [1.0] * 30 + [4.0] * 10)
    heights, widths = outline(wb.plot.histograms(scaled(x), "x"), 0)
    assert (heights.min(), heights.max()) == (-4, 4)
    assert np.abs(heights[widths == widths.max()] - 1).max() <= 8 / 64
    np.testing.assert_allclose(widths[heights == 4] / widths.max(), 1 / 3)


def test_gradients_are_on_a_log_scale():
    ax = wb.plot.histograms(scaled(np.array([-1e-9, 0, 1e-2])), "x", gradient=True)
    heights, _ = outline(ax, 0)
    assert ax.get_yscale() == "log" and (heights.min(), heights.max()) == pytest.approx((1e-9, 1e-2), 1e-6, 0)


@pytest.mark.parametrize("factor", [1e3, 1e25])
def test_layers_of_unlike_scales_all_show_and_keep_one_hump(factor):
    b = wb.Builder()
    graph = b.build(b.Mul(b.input("x", (20_000,), "float64"), factor, name="large"))
    x = np.random.default_rng(0).normal(size=20_000)
    ax = drawn(wb.plot.histograms(wb.run(graph, x), ["x", "large"]))
    (small, _), (heights, widths) = outline(ax, 0), outline(ax, 1)
    assert ax.get_yscale() == "asinh" and small.max() < 50 and heights.max() > 3 * factor
    assert widths[np.abs(heights) < factor / 5].min() > 0.8 * widths.max()


def test_what_a_histogram_leaves_out_is_marked():
    trace = scaled(np.array([1, 2, np.nan, -3e38], "float32"))
    ax = wb.plot.histograms(trace, "x")
    assert {curve.get_label() for curve in ax.lines} == {"NaN or Inf", "beyond ±1e30"} and ax.get_ylim()[0] > 0
    assert line(wb.plot.histograms(scaled(np.eye(20)), "x", gradient=True), "90% or more are 0")


def test_histograms_of_a_training(history):
    assert labels(drawn(wb.plot.histograms(history, "w1"))) == ["0", "2", "5"]
    figure = drawn(wb.plot.histograms(history, gradient=True))
    assert [ax.get_title("left") for ax in figure.axes] == ["step 0", "step 2", "step 5"]
    assert len({ax.get_ylim() for ax in figure.axes}) == 1


def test_a_heat_map_along_named_axes():
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
    trace = scaled(x, axes=("N", "C", "H", "W"))
    ax = wb.plot.heatmap(trace, "x", ("W", "C"), at={"N": 1, "H": -1}, gradient=True)
    np.testing.assert_array_equal(ax.images[0].get_array(), x[1, :, -1].T)
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("W", "C")
    assert [float(text.get_text().replace("−", "-")) for text in ax.texts] == pytest.approx(x[1, :, -1].T.ravel(), 6e-3)
    ax, flat = wb.plot.heatmap(trace, "x"), x.reshape(6, 4, 5)
    np.testing.assert_array_equal(ax.images[0].get_array(), np.take_along_axis(flat, abs(flat).argmax(0)[None], 0)[0])
    assert "largest magnitude along N and C" in ax.get_title("left")


def test_one_nan_in_a_large_map_is_ringed_and_a_mask_does_not_set_the_scale():
    x = np.ones((700, 900), "float32")
    x[301, 77], x[0] = np.nan, -3e38
    ax = drawn(wb.plot.heatmap(scaled(x), "x"))
    assert ax.images[0].get_array().mask.sum() == 1 and ax.lines[0].get_xydata().tolist() == [[77, 301]]
    assert ax.images[0].get_clim() == (-1, 1) and "1 NaN or Inf (magenta)\n900 off the scale" in ax.get_title("left")


def test_heat_maps_of_a_training_share_their_colours(history):
    maps = [ax.images[0] for ax in panels(drawn(wb.plot.heatmap(history, "w3")))]
    assert len({image.get_clim() for image in maps}) == 1
    for image, trace in zip(maps, history.traces.values(), strict=True):
        np.testing.assert_array_equal(image.get_array(), trace.value("w3"))


@pytest.mark.parametrize(("axes", "channels"), [(("N", "C", "H", "W"), 0), (("N", "H", "W", "C"), 2), (None, 2)])
def test_the_saliency_of_a_picture(axes, channels):
    x = np.random.default_rng(0).normal(size=(2, 6, 5, 3))
    ax = wb.plot.saliency(scaled(x, axes=axes), sample=1)
    np.testing.assert_array_equal(ax.images[0].get_array(), np.abs(x[1]).max(channels))


def test_the_saliency_of_tokens_is_that_of_their_embeddings():
    b = wb.Builder()
    rows = b.Gather(b.parameter("table", np.array([[3.0, 4], [0, 1]])), b.input("ids", (1, 3), "int64"))
    ax = wb.plot.saliency(wb.run(b.build(rows * rows), [[0, 1, 0]], backward=True))
    assert [bar.get_height() for bar in ax.patches] == [10, 2, 10]


def test_saliency_over_a_training_uses_the_weights_of_each_step(history, tmp_path):
    graph, batches = small_cnn()
    x, classes = batches[2]
    expected = wb.run(wb.train(graph, batches, 2, wb.Adam(0.01)).graph, {"x": x, "labels": classes}, True).grad("x")
    history.traces[2].save(tmp_path / "step.wbtrace")
    for ax in (panels(wb.plot.saliency(history))[1], wb.plot.saliency(wb.open_trace(tmp_path / "step.wbtrace"))):
        np.testing.assert_allclose(ax.images[0].get_array(), np.abs(expected[0, 0]), 1e-5)


def test_saliency_does_not_run_an_edited_trace_again_as_if_it_were_not():
    debugger = wb.debug(*regression(), backward=True, wrt="w")
    debugger.resume()
    debugger.set_value("fit", np.ones(16))
    debugger.resume()
    with pytest.raises(wb.WorkbenchError, match="Add it to wrt"):
        wb.plot.saliency(debugger)


PLOTS = {
    "flow": wb.plot.gradient_flow,
    "values": lambda trace, **ax: wb.plot.histograms(trace, [trace.graph.inputs[0], "w"], **ax),
    "gradients": lambda trace, **ax: wb.plot.histograms(trace, gradient=True, **ax),
    "map": lambda trace, **ax: wb.plot.heatmap(trace, trace.graph.inputs[0], **ax),
    "saliency": wb.plot.saliency,
}
AWKWARD = {
    "empty": np.zeros((0, 3)),
    "scalar": np.array(2.0),
    "zeros": np.zeros((1, 1, 3, 3), "float16"),
    "constant": np.full((2, 2), 7, "float32"),
    "NaN": np.full((1, 1, 2, 2), np.nan),
    "extremes": np.array([[1.7e308, -1.7e308, 5e-324, np.inf]]),
    "tiny": np.array([[0, 5e-324, 1e-323]]),
}


@pytest.mark.parametrize("values", AWKWARD)
def test_awkward_tensors_leave_a_finite_scale_and_no_warning(values):
    trace = scaled(AWKWARD[values])
    axes = Figure(layout="none").subplots(1, len(PLOTS))
    for plot, ax in zip(PLOTS.values(), axes, strict=True):
        assert plot(trace, ax=ax) is ax
    drawn(axes[0])
    for ax in axes:
        assert np.isfinite(ax.get_ylim()).all() and np.ptp(ax.get_ylim()) and (ax.has_data() or ax.texts)
    assert not plt.get_fignums()


@pytest.mark.parametrize("name", ['$a^$ "b" <i>', r"\frac{$}$%_#", "層 слой \U000f0000\n"])
def test_names_stay_text(name):
    trace = scaled(np.ones((2, 3)), name, axes=("N", name))
    for plot in PLOTS.values():
        ax = drawn(plot(trace))
        written = [*labels(ax), ax.get_xlabel()]
        assert any(name[2:6] in text for text in written) and not any("\n" in text for text in written)


def test_the_long_names_of_an_exporter_keep_their_layer():
    b = wb.Builder()
    h = b.input("x", (2, 2))
    for layer in range(3):
        w = b.parameter(f"w{layer}", np.eye(2, dtype="float32"))
        h = b.MatMul(h, w, name=f"/encoder/layer.{layer}/attention/self/query/MatMul")
    assert labels(wb.plot.histograms(wb.run(b.build(h)))) == [f"layer.{n}…ion/self/query" for n in range(3)]


def test_a_run_that_stopped_shows_what_it_has():
    debugger = wb.debug(deep_mlp("Relu", 3), backward=True)
    debugger.break_at("fc3")
    debugger.resume()
    assert labels(wb.plot.histograms(debugger)) == ["fc1", "fc2"]
    assert wb.plot.gradient_flow(debugger).texts[0].get_text() == "No gradient was computed"


def test_panels_take_the_place_of_the_axes_that_was_given(history):
    figure, (mine, given) = plt.subplots(1, 2)
    assert wb.plot.heatmap(history, "w3", ax=given) is figure
    assert panels(figure)[0] is mine and len(panels(figure)) == 4 and not figure.get_suptitle()
    assert all(ax.get_position().x0 > mine.get_position().x1 for ax in panels(figure)[1:])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda trace: wb.plot.gradient_flow(trace.graph), "result of wb.run"),
        (lambda trace: wb.plot.gradient_flow(wb.run(trace.graph)), "backward=True"),
        (lambda trace: wb.plot.gradient_flow(trace, ax=[1]), "one Matplotlib Axes"),
        (lambda trace: wb.plot.loss(trace), "result of wb.train"),
        (lambda trace: wb.plot.histograms(wb.train(trace.graph, steps=1)), "keep="),
        (lambda trace: wb.plot.histograms(trace, "conv"), "Did you mean"),
        (lambda trace: wb.plot.histograms(trace, 3), "3"),
        (lambda trace: wb.plot.heatmap(trace, "conv1", ("H", "T")), "N, C, H, W"),
        (lambda trace: wb.plot.heatmap(trace, "conv1", ("H", "H")), "different axes"),
        (lambda trace: wb.plot.heatmap(trace, "conv1", at={"C": 4}), "no position 4"),
        (lambda trace: wb.plot.saliency(trace, sample=8), "8 samples"),
        (lambda trace: wb.plot.saliency(trace, "labels"), "no embedding"),
    ],
)
def test_a_wrong_call_says_why_and_leaves_no_figure(history, call, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        call(history.traces[0])
    assert not plt.get_fignums()


@pytest.mark.models
def test_minilm():
    trace = wb.run(wb.load(models.minilm_path()), models.minilm_inputs(2, padding=5), backward=True)
    assert len(line(drawn(wb.plot.gradient_flow(trace)), "weights").get_ydata()) == 3 + 6 * 6
    assert len(drawn(wb.plot.histograms(trace)).collections) == 3 + 6 * 6
    assert len(drawn(wb.plot.saliency(trace)).patches) == 16


@pytest.mark.parametrize("position", [True, np.array(0.5), np.array([0, 1])], ids=repr)
def test_a_position_is_a_whole_number(history, position):
    trace = history.traces[0]
    with pytest.raises(wb.WorkbenchError, match="no position"):
        wb.plot.heatmap(trace, trace.graph.inputs[0], at={0: position})
    with pytest.raises(wb.WorkbenchError, match="no sample"):
        wb.plot.saliency(trace, sample=position)
