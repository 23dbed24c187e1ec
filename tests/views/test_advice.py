"""The tab has no Python, so its messages give no advice that needs it."""

import json
import re
import zlib

import numpy as np
import pytest

import workbench as wb
from tests.support.examples import from_text
from workbench.views.jupyter.advice import without_python
from workbench.views.jupyter.tab import Options, Tab

TWO_INPUTS = ("y = Add(a, b)", "(float[2] a, float[2] b) => (float[2] y)")


@pytest.mark.parametrize(
    ("model", "options", "advice"),
    [
        (("y = Neg(x)", "(float[] x) => (y)"), {}, "declares no shape. Choose an inputs file."),
        (("y = Neg(x)", "(float[n, n] x) => (y)"), {"sizes": {"n": 10**6}}, 'The input "x" would be'),
        (("y = Frobnicate(x)", "(float[2] x) => (y)"), {}, "A notebook can add one."),
        (TWO_INPUTS, {"inputs": "a.npy"}, "choose a file that has them by name"),
        (TWO_INPUTS, {"inputs": "a.npz"}, "Add it to the inputs file"),
    ],
)
def test_errors_and_findings_speak_of_the_form(tmp_path, model, options, advice):
    wb.save(from_text(*model), tmp_path / "model.onnx")
    np.save(tmp_path / "a.npy", np.ones(2, np.float32))
    np.savez(tmp_path / "a.npz", a=np.ones(2, np.float32))
    states = []
    tab = Tab(states.append)
    tab.run(tmp_path / "model.onnx", Options(**options))
    text = f"{states[-1]['error']} {json.loads(zlib.decompress(tab.viewer._scene))}"
    assert advice in text
    assert not re.search(r"wb\.|\b(dims|inputs|limits|backward)=", text)


def test_names_and_numbers_stay_as_they_are():
    message = 'Add "wb.run. dims=3" reads 0.5, and C=3. See m.py:3.\nIt waits... Then it fires.'
    assert without_python(message) == message
