import gc
import signal
import tracemalloc
import weakref
from functools import partial

import numpy as np
import pytest

import workbench as wb
from tests.support.examples import from_text, rnn
from tests.support.oracles import onnxruntime_tensors
from tests.support.training import DROPOUT_INSIDE, deep_mlp, dropout_inside, regression, small_cnn


def least_squares_gradient(data, w):
    return 2 * data["x"].T @ (data["x"] @ w - data["y"]) / len(data["y"])


def test_sgd_with_momentum_follows_its_formula():
    graph, data = regression("float64")
    history = wb.train(graph, data, 10, wb.SGD(0.05, momentum=0.9))
    w, velocity = np.zeros(3), 0
    for loss, size in zip(history.losses, history.gradient_norms["w"], strict=True):
        gradient = least_squares_gradient(data, w)
        np.testing.assert_allclose([loss, size], [np.mean((data["x"] @ w - data["y"]) ** 2), np.linalg.norm(gradient)])
        velocity = 0.9 * velocity + gradient
        w = w - 0.05 * velocity
    np.testing.assert_allclose(history.graph.weights["w"], w)
    assert history.ok and not graph.weights["w"].any()


def test_adam_follows_its_formula():
    graph, data = regression("float64")
    w, mean, square = np.zeros(3), 0, 0
    for step in range(1, 11):
        gradient = least_squares_gradient(data, w)
        mean, square = 0.8 * mean + 0.2 * gradient, 0.99 * square + 0.01 * gradient**2
        w = w - 0.1 * mean / (1 - 0.8**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-3)
    np.testing.assert_allclose(wb.train(graph, data, 10, wb.Adam(0.1, (0.8, 0.99), 1e-3)).graph.weights["w"], w)


@pytest.mark.models
@pytest.mark.parametrize("kind", ["Adam", "SGD"])
def test_twenty_steps_on_a_cnn_follow_pytorch(kind):
    import torch
    import torch.nn.functional as f

    graph, batches = small_cnn()
    settings = {"lr": 0.01} if kind == "Adam" else {"lr": 0.05, "momentum": 0.9}
    history = wb.train(graph, batches, 20, getattr(wb, kind)(**settings))
    p = {name: torch.tensor(graph.weights[name], requires_grad=True) for name in history.gradient_norms}
    mean, variance = torch.zeros(4), torch.ones(4)
    optimizer, losses = getattr(torch.optim, kind)(p.values(), **settings), []
    for x, labels in batches * 5:
        h = f.batch_norm(f.conv2d(torch.tensor(x), p["w1"], padding=1), mean, variance, p["scale"], p["shift"], True)
        h = f.conv2d(f.max_pool2d(h.relu(), 2), p["w2"], p["b2"]).relu()
        loss = f.cross_entropy(f.linear(h.flatten(1), p["w3"], p["b3"]), torch.tensor(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(history.losses, losses, rtol=1e-5)
    for name, expected in {**p, "mean": mean}.items():
        np.testing.assert_allclose(history.graph.weights[name], expected.detach(), atol=1e-5, err_msg=name)


def test_the_trained_graph_saves_as_onnx(tmp_path):
    graph, data = regression()
    history = wb.train(graph, data, 200, wb.SGD(0.1))
    wb.save(history.graph, tmp_path / "trained.onnx")
    inputs = {name: array.astype("float32") for name, array in data.items()}
    np.testing.assert_allclose(onnxruntime_tensors(tmp_path / "trained.onnx", inputs)["fit"], data["y"], atol=1e-4)


def test_running_statistics_follow_the_batches_and_not_the_gradient():
    graph, batches = small_cnn()
    history = wb.train(graph, batches, 1, keep=0)
    assert "mean" not in history.gradient_norms
    batch_mean = history.traces[0].value("conv1").mean((0, 2, 3))
    np.testing.assert_allclose(history.graph.weights["mean"], 0.1 * batch_mean, atol=1e-7)


def test_a_scalar_in_an_exported_file_is_trained_only_on_request():
    signature = "(float[2] x) => (float y) <float[2] w = {1, 2}, float half = {0.5}>"
    graph = from_text("a = Mul(x, w) b = Mul(a, half) y = ReduceSum<keepdims=0>(b)", signature)
    assert list(wb.train(graph, np.ones(2), 1).gradient_norms) == ["w"]
    trained = wb.train(graph, np.ones(2), 1, wb.SGD(0.1), wrt="half").graph.weights
    assert (trained["w"].tolist(), trained["half"].item()) == ([1, 2], pytest.approx(0.2))


def test_every_form_of_data():
    graph, data = regression()
    halves = [{name: array[rows] for name, array in data.items()} for rows in (slice(5), slice(5, None))]
    expected = wb.train(graph, halves * 2).losses
    assert len(expected) == 4
    for form in (halves, [tuple(half.values()) for half in halves], lambda step: halves[step % 2], iter(halves * 9)):
        np.testing.assert_array_equal(wb.train(graph, form, 4).losses, expected)
    np.testing.assert_array_equal(wb.train(graph, iter(halves * 2)).losses, expected)
    with pytest.warns(wb.WorkbenchWarning, match="ran out after 2 of 4"):
        wb.train(graph, iter(halves), 4)
    assert len(wb.train(graph).losses) == 100


def test_one_batch_is_not_taken_for_a_list_of_batches():
    graph, data = regression()
    np.testing.assert_array_equal(wb.train(graph, tuple(data.values()), 3).losses, wb.train(graph, data, 3).losses)
    b = wb.Builder()
    graph = b.build(b.ReduceSum(b.input("x", ("N", 2)) * b.parameter("w", [1.0, 1.0])))
    assert wb.train(graph, [[1, 2], [3, 4]], 1).losses.tolist() == [10]
    assert wb.train(graph, [[[1, 2]], [[3, 4]]], optimizer=wb.SGD(0)).losses.tolist() == [3, 7]


@pytest.mark.parametrize("data", [lambda step: None, [None]])
def test_a_batch_of_none_is_not_replaced_by_generated_inputs(data):
    with pytest.raises(wb.WorkbenchError, match="A batch is None"):
        wb.train(regression()[0], data, 2)


def test_a_bad_batch_does_not_lose_the_steps_before_it():
    graph, data = regression()
    with pytest.raises(wb.WorkbenchError, match="at step 2") as raised:
        wb.train(graph, [data, data, {"z": 1}])
    np.testing.assert_array_equal(raised.value.history.graph.weights["w"], wb.train(graph, data, 2).graph.weights["w"])


def test_chosen_steps_are_kept_with_their_own_weights():
    graph, data = regression()
    history = wb.train(graph, data, 6, keep=[0, 3, -1])
    assert list(history.traces) == [0, 3, 5]
    np.testing.assert_array_equal(history.traces[3].value("w"), wb.train(graph, data, 3).graph.weights["w"])
    assert history.traces[5].outputs["loss"] == history.losses[5]
    assert "steps 0, 3 and 5" in repr(history)


def test_the_first_step_that_goes_non_finite_is_kept_and_ends_the_training():
    graph, data = regression()
    with pytest.warns(wb.WorkbenchWarning, match="Training stopped at step"):
        history = wb.train(graph, data, 100, wb.SGD(1000))
    ((step, trace),) = history.traces.items()
    assert not history.ok and step == len(history.losses) - 1 and np.isfinite(history.losses[:-1]).all()
    assert history.findings[0].kind == "nonfinite" and not trace.ok
    np.testing.assert_array_equal(history.graph.weights["w"], trace.value("w"))


def test_an_update_that_overflows_is_not_made():
    graph, data = regression("float16")
    history = wb.train(graph, data, 1, wb.SGD(1e6))
    assert (history.ok, history.findings[0].tensor, list(history.traces)) == (False, "w", [0])
    assert not history.graph.weights["w"].any()


def test_a_running_statistic_that_overflows_is_not_stored():
    graph, batches = small_cnn()
    huge = [array * 1e22 if array.dtype.kind == "f" else array for array in batches[0]]
    history = wb.train(graph, huge, 1)
    assert not history.ok
    assert "a running statistic" in history.findings[0].message
    assert all(np.isfinite(weight).all() for weight in history.graph.weights.values())


def test_a_loss_that_no_trained_weight_reaches_is_refused():
    b = wb.Builder()
    x = b.input("x", (2,))
    graph = b.build(b.ReduceSum(x, keepdims=0), x * b.parameter("w", [1.0, 2.0]))
    with pytest.raises(wb.WorkbenchError, match="depends on no weight"):
        wb.train(graph)


def test_a_broken_model_is_a_finding():
    graph, data = regression()
    history = wb.train(graph, {**data, "y": np.ones(5)}, 3)
    assert history.findings[0].kind == "shape" and np.isnan([*history.losses, *history.gradient_norms["w"]]).all()


def test_updates_below_the_precision_of_a_half_weight_add_up():
    b = wb.Builder()
    graph = b.build(b.parameter("w", np.float16(1)) * 1)
    assert wb.train(graph, steps=100, optimizer=wb.SGD(1e-4)).graph.weights["w"] == np.float16(0.99)


def test_dropout_drops_other_units_at_every_step():
    b = wb.Builder()
    dropped = b.Dropout(b.parameter("w", np.ones(64, "float32")), 0.5, True, name="dropped")
    traces = wb.train(b.build(b.ReduceSum(dropped)), steps=3, keep=range(3)).traces.values()
    assert len({(trace.value("dropped") == 0).tobytes() for trace in traces}) == 3
    for trace in traces:
        np.testing.assert_array_equal(trace.grad("w") == 0, trace.value("dropped") == 0)


def test_memory_does_not_grow_with_steps_that_are_not_kept():
    graph = deep_mlp("Tanh", layers=2, batch=2000)

    def peak(steps):
        tracemalloc.start()
        wb.train(graph, steps=steps)
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    peak(1)
    gc.disable()  # A trace must go as soon as it is let go, and not when the collector next comes by.
    try:
        assert peak(30)[0] < 1.2 * peak(1)[0]
    finally:
        gc.enable()


@pytest.mark.parametrize("where", ["in the step", "in a finaliser", "turned into another error", "between steps"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_stops_the_training_and_loses_nothing(where, monkeypatch):
    graph, data = regression()
    interrupt = partial(signal.raise_signal, signal.SIGINT)

    def batch(step):
        if step == 3 and where == "in the step":
            interrupt()
        elif step == 3 and where == "in a finaliser":
            weakref.finalize(set(), interrupt)
        elif step == 3:
            try:
                interrupt()
            except KeyboardInterrupt:
                raise TypeError from None
        return data

    def add(history, step, add=wb.History._add):
        if len(history.losses) == 2 and where == "between steps":
            interrupt()
        add(history, step)

    monkeypatch.setattr(wb.History, "_add", add)
    with pytest.raises(KeyboardInterrupt) as caught:
        wb.train(graph, batch, keep=-1)
    monkeypatch.undo()
    history = caught.value.history
    assert (len(history.losses), list(history.traces)) == (3, [2]) and "interrupted" in repr(history)
    np.testing.assert_array_equal(history.graph.weights["w"], wb.train(graph, data, 3).graph.weights["w"])
    assert wb.History.unfinished is history and "wb.History.unfinished" in caught.value.__notes__[0]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"steps": 0}, "steps must be"),
        ({"optimizer": "adam"}, "wb.Adam"),
        ({"loss": "fit", "data": regression()[1]}, "single number"),
        ({"loss": "los"}, "Did you mean"),
        ({"wrt": ["x"]}, "Only weights"),
        ({"keep": [100]}, "from 0 to 99"),
        ({"data": []}, "no batch"),
        ({"data": [(np.ones(2),)]}, "holds 1 array, but"),
        ({"data": {**regression()[1], "w": np.ones(3)}}, "which training changes"),
        ({"graph": rnn()}, "none of the outputs"),
    ],
)
def test_wrong_calls(arguments, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.train(**{"graph": regression()[0], **arguments})


@pytest.mark.parametrize(
    "make", [lambda: wb.SGD(-1), lambda: wb.SGD(momentum=1), lambda: wb.Adam(betas=0.9), lambda: wb.Adam(eps=0)]
)
def test_wrong_settings(make):
    with pytest.raises(wb.WorkbenchError):
        make()


@pytest.mark.parametrize("name", DROPOUT_INSIDE)
def test_dropout_inside_a_body_drops_other_units_at_every_step(name):
    traces = wb.train(dropout_inside(name), steps=3, keep=range(3)).traces.values()
    assert len({(trace.value("y") == 0).tobytes() for trace in traces}) == 3
    for trace in traces:
        np.testing.assert_array_equal(trace.grad("w") == 0, trace.value("y") == 0)


def test_a_loader_that_cannot_tell_its_length_is_gone_through_once():
    graph, data = regression()

    class Loader:  # As PyTorch's DataLoader over an IterableDataset.
        def __iter__(self):
            return iter([data] * 3)

        def __len__(self):
            raise TypeError("object of type 'Stream' has no len()")

    assert len(wb.train(graph, Loader()).losses) == 3


@pytest.mark.parametrize("wrong", [True, np.array(2.5), np.array([1, 2.5])], ids=repr)
@pytest.mark.parametrize("argument", ["steps", "keep"])
def test_steps_are_whole_numbers(argument, wrong):
    with pytest.raises(wb.WorkbenchError, match=argument):
        wb.train(*regression(), **{argument: wrong})


def test_steps_may_be_numpy_integers():
    history = wb.train(*regression(), np.int64(3), keep=np.array(1))
    assert (len(history.losses), list(history.traces)) == (3, [1])
