import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import workbench as wb
from tests.support.examples import from_text
from workbench.cli import main
from workbench.views.jupyter.lab import copy_notebooks


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dynamic = "(float[n] x) => (float[n] y)"
    wb.save(from_text("a = Abs(x) y = Tanh(a)", dynamic), "good.onnx")
    wb.save(from_text("a = Abs(x) y = Sigmoid(a)", dynamic), "other.onnx")
    wb.save(from_text("a = Neg(x) y = Sqrt(a)", dynamic), "nan.onnx")
    np.savez("inputs.npz", x=[1.0, 4.0])
    np.savez("mistyped.npz", z=[1.0, 4.0])
    Path("cut.onnx").write_bytes(Path("good.onnx").read_bytes()[:30])


def call(line):
    return CliRunner().invoke(main, line, catch_exceptions=False)


def test_a_clean_run_is_summed_up_in_a_few_lines():
    result = call("run good.onnx --backward")
    assert result.exit_code == 0
    assert "generated" in result.output
    assert len(result.output.splitlines()) <= 6


def test_a_fault_exits_with_1_and_is_named_once():
    result = call("run nan.onnx --inputs inputs.npz")
    assert result.exit_code == 1
    assert result.output.count("[nonfinite]") == 1


def test_json_has_the_findings_and_the_sizes():
    assert json.loads(call("run good.onnx --dim n=5 --json").stdout)["outputs"] == {
        "y": {"shape": [5], "dtype": "float32"}
    }
    report = json.loads(call("run nan.onnx --inputs inputs.npz --json").stdout)
    assert (report["ok"], report["findings"][0]["kind"], report["findings"][0]["tensor"]) == (False, "nonfinite", "y")


def test_a_faulty_run_is_saved_and_exported_too():
    assert call("run nan.onnx --inputs inputs.npz --save run.wbtrace --html run.html").exit_code == 1
    assert wb.open_trace("run.wbtrace").value("a").tolist() == [-1, -4]
    assert "renderPage" in Path("run.html").read_text("utf-8")


def test_two_runs_that_agree_on_a_nan_are_not_clean():
    result = call("compare nan.onnx --inputs inputs.npz")
    assert (result.exit_code, "they agree, but both have a fault" in result.output) == (1, True)


def test_compare_gives_its_verdict():
    assert call("compare good.onnx --dim n=3").exit_code == 0
    result = call("compare good.onnx other.onnx --inputs inputs.npz --html diff.html")
    assert (result.exit_code, "Tanh" in result.output, Path("diff.html").exists()) == (1, True, True)
    assert len(result.output.splitlines()) <= 8
    report = json.loads(call("compare good.onnx other.onnx --json").stdout, parse_constant=pytest.fail)
    assert (report["ok"], report["culprit"]) == (False, wb.load("good.onnx").nodes[1].name)


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("run missing.onnx", "missing.onnx"),
        ("run cut.onnx", "cut.onnx"),
        ("run inputs.npz", "inputs.npz"),
        ("run .", "folder"),
        ("run good.onnx --inputs mistyped.npz", 'Its inputs are "x"'),
        ("run good.onnx --dim n", "NAME=N"),
        ("run good.onnx --dim m=2", '"m"'),
        ("run good.onnx --html good.onnx", "written over"),
        ("run good.onnx --save nowhere/run.wbtrace", "folder that exists"),
        ("compare good.onnx missing.npz", "missing.npz"),
        ("lab missing.ipynb", "missing.ipynb"),
    ],
)
def test_an_unusable_call_exits_with_2_and_says_why(line, says):
    result = call(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert says in result.stderr


def test_copying_the_notebooks_keeps_edits_and_restores_what_was_deleted(tmp_path):
    tour = copy_notebooks(tmp_path)
    original = tour.read_bytes()
    tour.write_text("edited")
    assert copy_notebooks(tmp_path).read_text() == "edited"
    tour.unlink()
    assert copy_notebooks(tmp_path).read_bytes() == original
