import json
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support.examples import mlp, rnn
from tests.support.faults import with_node, with_weight
from tests.support.training import deep_mlp, regression, small_cnn

VERSION_1 = Path(__file__).with_name("golden-version-1.npz")
OPTIMIZERS = [wb.SGD(0.1), wb.SGD(0.05, momentum=0.9), wb.Adam(0.01)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "golden.npz"


@pytest.fixture
def arrays(path):
    """Three iterations of the MLP, as a mapping that a test may spoil."""
    wb.save_golden(mlp(), path, lambda step: np.random.default_rng(step).normal(size=(4, 6)), 3, wb.SGD(0.1))
    return dict(np.load(path))


def where(comparison):
    first = comparison.first
    return first and (first.iteration, first.phase, first.node, first.tensor)


def with_settings(arrays, **changes):
    return {**arrays, "workbench_golden": json.dumps(json.loads(arrays["workbench_golden"].item()) | changes)}


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_a_training_agrees_with_its_own_file_everywhere(optimizer, path):
    graph, batches = small_cnn()
    wb.save_golden(graph, path, batches, 4, optimizer)
    comparison = wb.compare(graph, path)
    assert (comparison.ok, comparison.skipped) == (True, ()), comparison
    stored = {key for key in np.load(path) if key.split("/")[1:2] in (["output"], ["gradient"], ["weight"])}
    parts = {"forward": "output", "backward": "gradient", "update": "weight"}
    assert {f"{row.iteration}/{parts[row.phase]}/{row.tensor}" for row in comparison.rows} == stored
    assert {"0/gradient/x", "3/gradient/w1", "3/weight/variance", "3/output/loss"} <= stored
    trained = wb.train(graph, batches, 4, optimizer).graph
    np.testing.assert_array_equal(np.load(path)["3/weight/w1"], trained.weights["w1"])


def test_the_file_holds_what_the_formulas_give(path):
    graph, data = regression("float64")
    wb.save_golden(graph, path, data, 2, wb.SGD(0.1))
    file, w = np.load(path), np.zeros(3)
    for step in range(2):
        error = data["x"] @ w - data["y"]
        gradient = 2 * data["x"].T @ error / len(error)
        w = w - 0.1 * gradient
        for key, expected in {"loss": np.mean(error**2), "gradient/w": gradient, "weight/w": w}.items():
            np.testing.assert_allclose(file[f"{step}/{key}"], expected)


def test_a_file_of_version_1_stays_readable():
    graph, _ = regression()
    comparison = wb.compare(graph, VERSION_1)
    assert (comparison.ok, comparison.skipped, comparison.rows[-1].iteration) == (True, (), 1)
    assert wb.compare(with_node(graph, "loss", op="ReduceMax", attributes={"keepdims": 0}), VERSION_1).culprit == "loss"


@pytest.mark.parametrize("iteration", [0, 2])
@pytest.mark.parametrize(
    ("key", "phase", "node"),
    [
        ("output/fc1", "forward", "fc1"),
        ("output/loss", "forward", "loss"),
        ("loss", "forward", "loss"),
        ("gradient/ReduceMean_1", "backward", "loss"),
        ("gradient/w3", "backward", "fc3"),
        ("gradient/relu2", "backward", "fc3"),
        ("gradient/w1", "backward", "fc1"),
        ("gradient/b1", "backward", "fc1"),
        ("gradient/x", "backward", "fc1"),
        ("weight/w1", "update", "fc1"),
        ("weight/b3", "update", "fc3"),
    ],
)
def test_a_fault_in_the_first_or_last_layer_of_the_file(arrays, iteration, key, phase, node):
    arrays[f"{iteration}/{key}"] = arrays[f"{iteration}/{key}"] * np.float32(1.002)
    assert where(wb.compare(mlp(), arrays)) == (iteration, phase, node, key.rpartition("/")[2])


def test_a_wrong_gradient_rule_is_the_only_culprit_through_all_iterations(arrays):
    wb.register("LogSoftmax", gradient=lambda dy, x, axis=-1: dy)
    comparison = wb.compare(mlp(), arrays)
    assert where(comparison) == (0, "backward", "scores", "fc3")
    assert {row.node for row in comparison.rows if row.status == "differs"} == {"scores"}
    assert "in iteration 0, backward phase" in repr(comparison)


@pytest.mark.parametrize(
    ("optimizer", "iteration"), [({"name": "sgd", "lr": 0.101}, 0), ({"name": "sgd", "lr": 0.1, "momentum": 0.5}, 1)]
)
def test_another_optimizer_shows_in_the_update(arrays, optimizer, iteration):
    comparison = wb.compare(mlp(), with_settings(arrays, optimizer=optimizer))
    assert where(comparison)[:2] == (iteration, "update")
    assert {row.phase for row in comparison.rows if row.status == "differs"} == {"update"}
    assert "check the optimiser" in repr(comparison)


def test_an_update_far_smaller_than_its_weight_is_checked(path):
    wb.save_golden(mlp(), path, None, 1, wb.SGD(1e-4))
    assert wb.compare(mlp(), path).ok
    doubled = with_settings(dict(np.load(path)), optimizer={"name": "sgd", "lr": 2e-4})
    assert where(wb.compare(mlp(), doubled))[:2] == (0, "update")


@pytest.mark.parametrize(("stale", "kept"), [("relu1", "fc1"), ("fc1", "relu1")], ids=["one buffer", "one object"])
def test_the_gradients_of_a_layer_that_works_in_place(arrays, stale, kept):
    shared = {"0/output/fc1": arrays["0/output/relu1"], f"0/gradient/{stale}": arrays[f"0/gradient/{kept}"]}
    comparison = wb.compare(mlp(), arrays | shared)
    assert comparison.ok
    assert [row.tensor for row in comparison.rows if row.status == "overwritten"] == ["fc1", stale]
    first_layer = arrays["0/output/fc1"]
    wb.register("Relu", gradient=lambda dy, x: dy * (x > 0) * (1.1 if np.allclose(x, first_layer, atol=1e-3) else 1))
    comparison = wb.compare(mlp(), arrays | shared)
    assert "relu1" in (comparison.culprit, *comparison.suspects)


def test_training_starts_from_the_weights_of_the_file(arrays):
    other = with_weight(mlp(), "w2", np.negative)
    comparison = wb.compare(other, arrays)
    assert comparison.ok
    assert 'started from the file\'s "w2"' in repr(comparison)
    assert wb.compare(other, {k: v for k, v in arrays.items() if not k.startswith("initial/")}).culprit == "fc2"


@pytest.mark.parametrize("parts", [("loss",), ("weight",), ("gradient",), ("output", "weight")])
def test_a_file_may_hold_only_some_parts(arrays, parts):
    some = {k: v for k, v in arrays.items() if not k[0].isdigit() or k.split("/")[1] in ("input", *parts)}
    comparison = wb.compare(mlp(), some)
    assert comparison.ok
    assert {skipped.reason for skipped in comparison.skipped} == {"the golden file does not hold it"}
    assert not wb.compare(with_node(mlp(), "relu1", op="Abs"), some).ok


def test_a_file_with_only_inputs_is_not_ok(arrays):
    comparison = wb.compare(mlp(), {k: v for k, v in arrays.items() if not k[0].isdigit() or "/input/" in k})
    assert "Nothing was compared" in comparison.problems[0]


def test_an_input_that_is_left_out_stays_or_is_given(path):
    graph, data = regression()
    wb.save_golden(graph, path, data)
    arrays = {k: v for k, v in np.load(path).items() if "/input/" not in k or k == "0/input/x"}
    assert wb.compare(graph, arrays, {"y": data["y"]}).ok
    with pytest.raises(wb.WorkbenchError, match='no key "0/input/y"'):
        wb.compare(graph, arrays)


def test_only_some_weights_and_a_named_loss(path):
    wb.save_golden(mlp(), path, steps=2, loss="ReduceMean_1", wrt="w3")
    assert [key for key in np.load(path) if "weight/" in key] == ["0/weight/w3", "1/weight/w3"]
    assert wb.compare(mlp(), path).ok


def dropping():
    b = wb.Builder()
    h = b.MatMul(b.input("x", (8, 4)), b.parameter("w", np.eye(4, dtype="float32")), name="fc")
    return b.build(b.ReduceMean(b.Dropout(h * h, np.float32(0.5), True), keepdims=0, name="loss"))


def looping():
    b = wb.Builder()
    state, w = b.memorize(np.ones(2, "float32"), steps=3), b.parameter("w", np.float32([0.5, -1]))
    state.update(b.Tanh(state.feedback * w + b.pop(b.input("x", (3, 2)))))
    return b.build(b.ReduceSum(b.stack(state.value, count=4), keepdims=0, name="loss"))


@pytest.mark.parametrize("optimizer", OPTIMIZERS[1:], ids=repr)
@pytest.mark.parametrize(
    "graph",
    [dropping(), looping(), mlp("float16"), wb.with_precision(mlp(), "bfloat16"), deep_mlp("Sigmoid", 6, 8)],
    ids=["dropout", "loop", "float16", "bfloat16", "deep"],
)
def test_no_false_alarm(graph, optimizer, path):
    wb.save_golden(graph, path, None, 4, optimizer)
    wb.assert_agrees(graph, path)


def test_a_training_that_fails_writes_nothing_and_is_not_ok(arrays, path):
    before, broken = path.read_bytes(), with_node(mlp(), "relu1", op="Log")
    with pytest.raises(wb.WorkbenchError, match=r'No golden file was written: in iteration 0.*Log "relu1"'):
        wb.save_golden(broken, path)
    with pytest.raises(wb.WorkbenchError, match="ran out after 1 of 3"):
        wb.save_golden(mlp(), path, iter([np.ones((4, 6))]))
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
    with pytest.raises(AssertionError, match='the culprit is Log "relu1"'):
        wb.assert_agrees(broken, path)
    assert wb.compare(with_node(mlp(), "relu2", op="Unheard"), path).culprit == "relu2"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: with_settings(a, version=2), "Upgrade Workbench"),
        (lambda a: with_settings(a, version="1"), "whole number"),
        (lambda a: with_settings(a, decay=0.1), "no such thing"),
        (lambda a: with_settings(a, optimizer={"name": "lion"}), '"sgd" or "adam"'),
        (lambda a: with_settings(a, optimizer={"name": "sgd", "lr": 1, "nesterov": True}), "nesterov"),
        (lambda a: with_settings(a, optimizer={"name": "sgd", "lr": "fast"}), "lr must be"),
        (lambda a: with_settings(a, loss="cost"), 'no tensor "cost"'),
        (lambda a: with_settings(a, trained="w1"), "a list of names"),
        (lambda a: {**a, "workbench_golden": "{"}, "must hold JSON"),
        (lambda a: {**a, "workbench_golden": np.zeros(3)}, "must hold JSON"),
        (lambda a: {k: v for k, v in a.items() if k != "workbench_golden"}, "has no key"),
        (lambda a: {k: v for k, v in a.items() if not k.startswith("1/")}, "nothing for iteration 1"),
        (lambda a: {**a, "0/grad/w1": a["0/gradient/w1"]}, "Keys are"),
        (lambda a: {**a, "0/weight/w9": a["0/weight/w1"]}, "no weight of the graph"),
        (lambda a: {**a, "initial/w1": a["initial/w1"].T}, "is 8×6, and the graph's is 6×8"),
        (lambda a: {**a, "0/loss": "low"}, "0/loss"),
        (lambda a: {**a, "0/loss": np.zeros(0)}, "0/loss"),
        (lambda a: {**a, "0/weight/w1": None}, "0/weight/w1"),
    ],
)
def test_a_wrong_file(arrays, spoil, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.compare(mlp(), spoil(arrays))


def test_a_wrong_call(arrays, path):
    with pytest.raises(wb.WorkbenchError, match=r"trace\.graph"):
        wb.compare(wb.run(mlp()), path)
    with pytest.raises(wb.WorkbenchError, match="single float"):
        wb.save_golden(rnn(), path)
    with pytest.raises(wb.WorkbenchError, match=r"\.npz"):
        wb.save_golden(mlp(), path.with_suffix(".onnx"))


def test_settings_as_bytes(arrays):
    """A writer in C++ has no easy way to store NumPy's text."""
    text = arrays["workbench_golden"].item().encode()
    for stored in (np.frombuffer(text, np.uint8), np.array(text)):
        assert wb.compare(mlp(), {**arrays, "workbench_golden": stored}).ok


def test_a_file_with_other_random_numbers_is_inconclusive(path):
    wb.save_golden(dropping(), path, None, 1)
    arrays = dict(np.load(path))
    other = {key: np.roll(array, 1) for key, array in arrays.items() if "Dropout" in key and "output" in key}
    kept = {key: array for key, array in arrays.items() if "/input/" in key or not key[0].isdigit()}
    assert wb.compare(dropping(), kept | other | {"0/output/fc": arrays["0/output/fc"]}).status == "inconclusive"


def test_a_running_variance_may_be_the_unbiased_one(path):
    graph, batches = small_cnn()
    wb.save_golden(graph, path, batches, 1)
    arrays = dict(np.load(path))
    x, before = arrays["0/output/conv1"], 0.9 * graph.weights["variance"]
    for ddof, ok in ((0, True), (1, True), (9, False)):
        variance = before + 0.1 * x.var((0, 2, 3), ddof=ddof)
        assert wb.compare(graph, arrays | {"0/weight/variance": variance}).ok == ok
