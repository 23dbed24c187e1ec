import numpy as np
import pytest

import workbench as wb
from tests.support import models
from tests.support.examples import cnn, from_text, mlp, only_finding, rnn
from tests.support.training import deep_mlp, small_cnn

NORMAL = np.random.default_rng(0).standard_normal((64, 32), np.float32)


def findings(graph, inputs=None, **options):
    return wb.run(graph, inputs, **{"backward": True, **options}).findings


def only_warning(graph, inputs=None, **options):
    finding = only_finding(wb.run(graph, inputs, **{"backward": True, **options}))
    assert (finding.kind, finding.severity, finding.phase) == ("gradient", "warning", "backward")
    return finding


def two_layers(between, w1=None, w2=None):
    random = np.random.default_rng(0)
    b = wb.Builder()
    w1, w2 = (random.standard_normal((32, 32), np.float32) / 6 if w is None else w for w in (w1, w2))
    h = between(b, b.MatMul(b.input("x", (64, 32)), b.parameter("w1", w1), name="fc1"))
    return b.build(b.MatMul(h, b.parameter("w2", w2), name="fc2"))


@pytest.mark.parametrize("gain", [1, 2**0.5], ids=["Xavier", "He"])
@pytest.mark.parametrize("width", [8, 32, 256])
def test_twelve_sigmoid_layers_vanish(width, gain):
    finding = only_warning(deep_mlp("Sigmoid", width=width, gain=gain))
    assert finding.message.startswith("Vanishing") and finding.node == "act12"
    assert 'Gemm "fc1", 12 layers earlier' in finding.message and finding.path[-1] == "fc1"


@pytest.mark.parametrize("batch", [1, 4, 64])
@pytest.mark.parametrize(("layers", "width"), [(12, 16), (12, 32), (12, 128), (30, 64)])
def test_their_relu_twin_is_healthy(layers, width, batch):
    for seed in range(4):
        assert findings(deep_mlp("Relu", layers, width, batch=batch, seed=seed)) == []


def test_the_message_gives_the_true_norms():
    trace = wb.run(deep_mlp("Sigmoid"), backward=True)
    norms = {name: np.linalg.norm(trace.grad(name)) for name in ("scores", "fc1", "act12", "fc12")}
    for value in (norms["scores"], norms["fc1"], norms["fc12"] / norms["act12"]):
        assert f"{value:.4g}" in only_finding(trace).message


@pytest.mark.parametrize(("gain", "word"), [(0.2, "Vanishing"), (6, "Exploding")])
def test_weights_of_the_wrong_scale(gain, word):
    finding = only_warning(deep_mlp("Relu", gain=gain), NORMAL)
    assert finding.message.startswith(word) and finding.node == "fc12"


def test_it_begins_where_the_healthy_layers_end():
    random = np.random.default_rng(0)
    b = wb.Builder()
    h = b.input("x", (64, 64))
    for layer in range(18):
        h = h @ b.parameter(f"w{layer}", random.standard_normal((64, 64), np.float32) / 8 * 1.3)
        h = b.op("Sigmoid" if layer < 10 else "Relu", h, name=f"act{layer}")
    assert only_warning(b.build(h)).node == "act9"


def test_the_mean_before_a_classifier_is_not_where_it_begins():
    random = np.random.default_rng(0)
    b = wb.Builder()
    h = b.input("x", (4, 100, 32))
    for layer in range(12):
        h = b.Gelu(h @ b.parameter(f"w{layer}", random.standard_normal((32, 32), np.float32) / 8), name=f"act{layer}")
    finding = only_warning(b.build(b.ReduceMean(h, [1]) @ b.parameter("head", NORMAL.T)))
    assert finding.node == "act10" and "Scale the weights up" in finding.message


@pytest.mark.parametrize(("gain", "word"), [(0.5, "Vanishing"), (2, "Exploding")])
def test_through_time(gain, word):
    b = wb.Builder()
    state = b.memorize(b.input("h", (1, 4)), steps=30)
    state.update(h := b.MatMul(state.feedback, b.parameter("u", gain * np.eye(4, dtype="float32")), name="step"))
    finding = only_warning(b.build(b.stack(h, count=30)[-1]))
    assert finding.message.startswith(word) and finding.node == "step"


def test_a_gradient_that_underflows_in_half_precision_is_one_finding():
    b = wb.Builder()
    h = b.input("x", (4, 4), "float16")
    for layer in range(20):
        h = b.Sigmoid(h @ b.parameter(f"w{layer}", np.eye(4, dtype="float16")))
    assert only_warning(b.build(h)).message.startswith("Vanishing")


def test_so_is_one_that_underflows_at_once():
    b = wb.Builder()
    h = b.Sigmoid(b.input("x", (4, 4), "float16") @ b.parameter("w", np.eye(4, dtype="float16")), name="gate")
    assert 'underflows in float16 at Sigmoid "gate"' in only_warning(b.build(h), backward={"gate": 6e-8}).message


@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_one_change_of_scale_is_no_alarm(factor):
    assert findings(two_layers(lambda b, h: h * factor), NORMAL) == []


def test_one_saturated_activation_is():
    finding = only_warning(two_layers(lambda b, h: b.Sigmoid(h - 25, name="gate")), NORMAL)
    assert finding.message.startswith("Vanishing") and finding.node == "gate"


@pytest.mark.parametrize("dead", [32, 30, 16, 8])
def test_dead_units(dead):
    bias = np.where(np.arange(32) < dead, -50, 0).astype("float32")
    finding = only_warning(two_layers(lambda b, h: b.Relu(h + bias, name="relu")), NORMAL)
    assert finding.node == "relu" and f"Dead units: {dead} of the 32 units" in finding.message


def test_a_sparse_layer_is_not_dead():
    b = wb.Builder()
    random = np.random.default_rng(0)
    w = b.parameter("w", random.normal(size=(4, 512)).astype("float32") / 20)
    h = b.Relu(b.input("x", (1, 8, 4)) @ w + random.normal(-2, 1, 512).astype("float32"))
    assert findings(b.build(h), None) == []


def test_only_the_first_dead_layer_is_named():
    assert only_warning(deep_mlp("Relu", bias=-10)).node == "act1"


def test_the_units_of_a_convolution_are_its_channels():
    graph, batches = small_cnn()
    finding = only_warning(graph, {"x": batches[0][0], "labels": batches[0][1], "b2": np.full(6, -50)})
    assert finding.node == "relu2" and "6 of the 6" in finding.message


@pytest.mark.parametrize(
    ("between", "words"),
    [
        (lambda b, h: b.Round(h, name="culprit"), "no slope"),
        (lambda b, h: b.Cast(b.Greater(h, 0, name="culprit"), to="float32"), "no slope"),
        (lambda b, h: b.Tanh(h + 100, name="culprit"), "flat at all"),
        (lambda b, h: b.Mul(h, b.constant(0.0, name="gate"), name="culprit") + 1, 'operand "gate" is all zeros'),
    ],
)
def test_a_parameter_with_no_gradient(between, words):
    finding = only_warning(two_layers(between), NORMAL)
    assert (finding.node, finding.tensor) == ("culprit", "w1") and words in finding.message


def test_weights_that_start_as_zeros():
    finding = only_warning(two_layers(lambda b, h: b.Tanh(h), w2=np.zeros((32, 32), "float32")))
    assert (finding.node, finding.tensor) == ("fc2", "w1") and '"w2" is all zeros' in finding.message


def test_parameters_that_no_output_needs():
    b = wb.Builder()
    x = b.input("x", (2,))
    b.parameter("unread", [1.0])
    b.Mul(x, b.parameter("forgotten", [1.0]), name="branch")
    assert [(f.tensor, f.node) for f in findings(b.build(b.Exp(x)))] == [("unread", None), ("forgotten", "branch")]


def test_a_softmax_that_is_seeded_with_ones():
    b = wb.Builder()
    graph = b.build(b.Softmax(b.input("x", (64, 32)) @ b.parameter("w", NORMAL.T), name="probabilities"))
    assert only_warning(graph).node == "probabilities"
    assert findings(graph, backward={"probabilities": np.eye(64)}) == []


def test_what_the_user_chose_is_no_alarm():
    assert findings(mlp(), backward="fc1") == []
    assert findings(mlp(), backward={"loss": 0}) == []
    assert findings(two_layers(lambda b, h: b.Round(h)), NORMAL, wrt="w2") == []


def test_a_threshold_in_a_file_is_no_parameter():
    body = "above = Greater(x, limit) y = Where(above, x, limit2)"
    signature = "(float[2] x) => (float[2] y) <float[2] limit = {0, 0}, float[2] limit2 = {1, 1}>"
    assert findings(from_text(body, signature)) == []


@pytest.mark.parametrize("graph", [mlp(), cnn(), rnn(), small_cnn()[0], deep_mlp("Tanh"), deep_mlp("Sigmoid", 3)])
def test_healthy_small_models(graph):
    assert findings(graph) == []


@pytest.mark.models
@pytest.mark.parametrize(
    ("path", "inputs"),
    [
        (models.minilm_path, models.minilm_inputs(2, padding=5)),
        (models.minilm_path, models.minilm_inputs(tokens=1)),
        (models.resnet_path, models.resnet_inputs()),
        (models.gpt2_path, models.gpt2_inputs()),
    ],
    ids=["MiniLM", "one token", "ResNet-50", "DistilGPT-2"],
)
def test_healthy_real_models(path, inputs):
    graph = wb.load(path())
    assert findings(graph, inputs) == []
    assert findings(graph) == []
