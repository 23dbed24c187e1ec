"""Comparisons of models from onnxruntime's quantisers."""

import itertools
from dataclasses import replace

import pytest

import workbench as wb
from tests.precision.test_keeping import mlp, sets_for
from tests.support import quantisers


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
