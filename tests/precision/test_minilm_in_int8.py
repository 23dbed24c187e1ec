import pytest

import workbench as wb
from tests.support import quantisers
from workbench.formats.onnx.save import to_model

pytestmark = pytest.mark.models


def test_it_takes_no_more_layers_than_a_greedy_search():
    from benchmarks.precision import minilm  # It needs the tokenizers package, which comes with transformers.

    low, original, seen, _, target = minilm()
    result = wb.keep_in_float(low, original, seen, target=target)
    expected = quantisers.outputs(to_model(original), [seen])
    assert quantisers.sqnr(to_model(result.graph), expected, [seen]) == pytest.approx(result.after, abs=0.01)
    assert (result.ok, len(result.ranking)) == (True, 36)
    assert len(result.nodes) <= 7
    assert result.ranking[0].node == "/encoder/layer.0/output/dense/MatMul"
