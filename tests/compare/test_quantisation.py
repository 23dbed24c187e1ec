"""Comparisons of models from onnxruntime's quantisers."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.precision.test_keeping import mlp, sets_for
from tests.support import quantisers
from workbench.formats.onnx.save import to_model


@pytest.mark.parametrize("quantise", [quantisers.dynamic, quantisers.qdq, quantisers.qoperator, quantisers.four_bits])
def test_a_noisy_layer_is_no_culprit(quantise):
    model = mlp()
    low = wb.load(quantise(model, sets := sets_for(model)))
    for comparison in wb.compare(low, wb.load(model), sets[0]), wb.compare(wb.load(model), low, sets[0]):
        assert (comparison.status, comparison.culprit) == ("differs", None)
        assert "wb.keep_in_float" in repr(comparison)


def spoiled(graph, weight):
    return replace(graph, weights={**graph.weights, weight: graph.weights[weight][::-1]})


def test_a_wrong_weight_behind_a_noisy_layer_is_still_found():
    model = mlp()
    low = spoiled(wb.load(quantisers.dynamic(model)), "w5_quantized")
    assert "fc5" in wb.compare(low, wb.load(model), sets_for(model)[0]).culprit


def test_two_quantisations_of_one_model():
    model = mlp(faulty=(), depth=3)
    sets, others = sets_for(model), sets_for(model, 5, 4)
    quantised = [
        wb.load(quantise(model, data, per_channel=data is others))
        for quantise in (quantisers.dynamic, quantisers.qdq, quantisers.qoperator)
        for data in (sets, others)
    ]
    for one, other in itertools.permutations(quantised, 2):
        assert wb.compare(one, other, sets[0]).ok
    for one, other in zip(quantised[::2], quantised[1::2], strict=True):
        assert "1" in wb.compare(spoiled(one, "w1_quantized"), other, sets[0]).culprit


def test_ties_that_quantising_makes_are_not_the_fault_of_an_argmax():
    def classifier(pick):
        b = wb.Builder(opset=17)
        weights = np.random.default_rng(0).normal(size=(2, 8, 8)).astype(np.float32)
        logits = b.MatMul(b.MatMul(b.input("x", (512, 8)), weights[0]), weights[1])
        return b.build(logits, getattr(b, pick)(logits, axis=1, name="pick"))

    model = to_model(graph := classifier("ArgMax"))
    sets = sets_for(model)
    comparison = wb.compare(quantisers.qoperator(model, sets), graph, sets[0])
    assert (comparison.status, comparison.culprit) == ("differs", None)
    assert wb.compare(quantisers.qoperator(model, sets), classifier("ArgMin"), sets[0]).culprit == "pick"
