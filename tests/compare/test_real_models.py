from functools import cache
from itertools import islice

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.support import models
from tests.support.faults import faults_at, with_node
from tests.support.oracles import onnxruntime_tensors, relative_error

pytestmark = pytest.mark.models

PLACES = 50
MODELS = {
    "MiniLM": (models.minilm_path, models.minilm_inputs(2, 12, padding=4)),
    "ResNet-50": (models.resnet_path, models.resnet_inputs()),
}


@cache
def loaded(name):
    return wb.load(MODELS[name][0]())


def alters_the_result(faulty, node, healthy):
    """Whether the node alone, on onnxruntime's operands, is off by a thousandth of its largest value."""
    part = faulty.subgraph([node.name])
    alone = wb.run(part, {name: healthy[name] for name in part.inputs})
    if not alone.iterations(node.outputs[0]):
        return False
    result, expected = alone.value(node.outputs[0]), healthy[node.outputs[0]]
    return result.shape != expected.shape or not relative_error(result, expected) < 1e-3


def planted(graph, healthy, seed=0):
    """The first node, the last, and then the others at random, each with a fault that alters its result."""
    random = np.random.default_rng(seed)
    first, *between, last = graph.nodes
    for node in (first, last, *(between[at] for at in random.permutation(len(between)))):
        for what, faulty in faults_at(graph, node, random):
            if alters_the_result(faulty, node, healthy):
                yield node, what, faulty
                break


@pytest.mark.parametrize("name", MODELS)
def test_the_culprit_is_the_planted_fault_every_time(name):
    graph, (path, inputs) = loaded(name), MODELS[name]
    healthy = {**inputs, **onnxruntime_tensors(path(), inputs)}
    references = [healthy, wb.run(graph, inputs)]  # One is matched by name alone, and one also by structure.
    found, kinds = {}, set()
    for node, what, faulty in islice(planted(graph, healthy), PLACES):
        trace = wb.run(faulty, inputs)
        comparisons = [wb.compare(trace, each) for each in references]
        if trace.ok and comparisons[0].ok:  # A dump is forgiven an axis of size 1 that changes nothing, and told so.
            assert np.squeeze(healthy[node.outputs[0]]).shape == np.squeeze(trace.value(node.outputs[0])).shape
            assert comparisons.pop(0).notes[0].startswith("Reshaped")
        found[node.name] = {row.node for each in comparisons for row in each.rows if row.status == "differs"}
        assert {each.culprit for each in comparisons} == {node.name}, (what, comparisons)
        kinds.add(what)
    assert found == {node: {node} for node in found}
    assert len(found) == PLACES
    assert {graph.nodes[0].name, graph.nodes[-1].name} <= found.keys()
    assert {"operator", "attribute", "weight"} <= kinds


@pytest.mark.parametrize(
    ("path", "inputs"),
    [
        (models.minilm_path, None),
        (models.minilm_path, models.minilm_inputs(1, 128)),
        (models.minilm_path, models.minilm_inputs(3, 40, padding=9)),
        (models.minilm_path, models.minilm_inputs(2, 16, padding=16)),
        (lambda: models.minilm_path("model_quantized.onnx"), models.minilm_inputs(3, 40, padding=9)),
        (models.resnet_path, None),
        (models.resnet_path, models.resnet_inputs(2)),
        (models.gpt2_path, models.gpt2_inputs()),
        (models.gpt2_path, {**models.gpt2_inputs(), "attention_mask": [[1] * 11 + [0] * 5]}),
        (models.gpt2_path, {**models.gpt2_inputs(), "attention_mask": [[0] * 5 + [1] * 11]}),
    ],
)
def test_a_healthy_model_has_no_finding_and_agrees_with_onnxruntime(path, inputs):
    comparison = wb.compare(graph := wb.load(path()), "onnxruntime", inputs)
    assert (comparison.ok, comparison.trace.findings) == (True, []), comparison
    tensors = [name for name in graph.writer if isinstance(comparison.trace.value(name), np.ndarray)]
    assert {row.tensor for row in comparison.rows} == set(tensors)


def test_the_layers_that_lose_most_in_int8():
    """The oracle is each quantised layer in plain NumPy, on onnxruntime's float operand."""
    graph, inputs = loaded("MiniLM"), models.minilm_inputs(tokens=128)
    quantised = wb.load(models.minilm_path("model_quantized.onnx"))
    comparison, floats = wb.compare(quantised, graph, inputs), onnxruntime_tensors(models.minilm_path(), inputs)
    expected = {}
    for node in (node for node in graph.nodes if node.op == "MatMul" and node.inputs[1] in graph.weights):
        (x, weight), (y,) = node.inputs, node.outputs
        step = (max(floats[x].max(), 0) - min(floats[x].min(), 0)) / 255
        zero = np.rint(-min(floats[x].min(), 0) / step)
        rounded = (np.clip(np.rint(floats[x] / step) + zero, 0, 255) - zero) * step
        stored, scale, offset = (quantised.weights[f"{weight}_{part}"] for part in ("quantized", "scale", "zero_point"))
        noise = rounded @ ((stored.astype(np.float64) - offset) * scale) - floats[y]
        expected[y] = 20 * np.log10(np.linalg.norm(floats[y]) / np.linalg.norm(noise))
    ranked = {row.tensor: row.isolated.sqnr for row in comparison.worst(100) if row.tensor in expected}
    assert ranked == pytest.approx(expected, abs=0.01)
    assert list(ranked)[:5] == sorted(expected, key=expected.get)[:5]
    assert len(expected) == 36
    assert len(repr(comparison).splitlines()) <= 8


def test_minilm_as_onnxruntime_converts_it_to_float16():
    from onnxruntime.transformers.float16 import convert_float_to_float16

    half = wb.load(convert_float_to_float16(onnx.load(models.minilm_path()), keep_io_types=True))
    for reference in (loaded("MiniLM"), "onnxruntime"):
        comparison = wb.compare(half, reference, MODELS["MiniLM"][1])
        assert (comparison.ok, comparison.trace.findings) == (True, []), comparison
        assert len(comparison.rows) >= len(loaded("MiniLM").writer)


def test_a_nan_deep_in_minilm():
    name = "/encoder/layer.3/attention/output/LayerNorm/Pow"
    trace = wb.run(with_node(loaded("MiniLM"), name, op="Sub"), MODELS["MiniLM"][1], backward=True)
    assert [(finding.node, finding.path[-1]) for finding in trace.findings] == [
        (name.replace("Pow", "Sqrt"), "last_hidden_state")
    ]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_half_precision_raises_no_false_alarm(name, dtype):
    comparison = wb.compare(wb.with_precision(loaded(name), dtype), loaded(name), MODELS[name][1])
    assert (comparison.ok, comparison.trace.findings) == (True, []), comparison
    assert comparison.trace.value(loaded(name).outputs[0]).dtype.name == dtype
