import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import workbench as wb
from tests.support.examples import from_text, mlp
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
    np.savez("zero.npz", x=[0.0])
    np.save("table.npy", np.zeros(2, [("a", "f4"), ("b", "i4")]))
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
        ("run good.onnx --html good.onnx", "does not write .onnx"),
        ("run good.onnx --html inputs.npz", "--html replaces only"),
        ("run good.onnx --save inputs.npz", "--save replaces only"),
        ("run good.onnx --save a --html ./a", "named twice"),
        ("run good.onnx --save a --save b", "2 files for 1 run"),
        ("run good.onnx --inputs inputs.npz --inputs zero.npz --html a", "1 file for 2 runs"),
        ("run good.onnx --dim n=1 --dim n=2", "two sizes"),
        ("run good.onnx --inputs table.npy --json", 'structured array, with the fields "a" and "b"'),
        ("compare good.onnx table.npy", "structured array"),
        ("compare good.onnx --html a --html b", "2 files for 1 run"),
        ("compare good.onnx --tolerance 0 --tolerance 1", "more than once"),
        ("run caf\udce9.onnx", r"caf\xe9.onnx"),
        ("run good.onnx --save nowhere/run.wbtrace", "folder that exists"),
        ("compare good.onnx missing.npz", "missing.npz"),
        ("lab missing.ipynb", "missing.ipynb"),
    ],
)
def test_an_unusable_call_exits_with_2_and_says_why(line, says):
    result = call(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert says in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("command", ["run", "compare"])
def test_every_file_of_inputs_is_run_and_the_worst_status_counts(command):
    for first, second, status in [("inputs", "zero", 1), ("zero", "inputs", 1), ("zero", "zero", 0)]:
        result = call(f"{command} nan.onnx --inputs {first}.npz --inputs {second}.npz")
        assert (result.exit_code, result.stdout.count('With "')) == (status, 2)
    result = call(f"{command} good.onnx --inputs mistyped.npz --inputs zero.npz --json")
    reports = [(report["inputs_file"], report["ok"]) for report in json.loads(result.stdout)]
    assert (result.exit_code, reports) == (2, [("mistyped.npz", False), ("zero.npz", True)])


def test_each_run_is_saved_in_its_own_file():
    call("run nan.onnx --inputs inputs.npz --save a.wbtrace --inputs zero.npz --save b.wbtrace")
    assert [wb.open_trace(name).ok for name in ("a.wbtrace", "b.wbtrace")] == [False, True]


@pytest.mark.parametrize("command", ["run", "compare"])
def test_a_missing_weights_file_is_no_fault_of_the_model(command):
    wb.save(mlp(), "mlp.onnx")
    onnx.save(onnx.load("mlp.onnx"), "mlp.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    Path("w.bin").unlink()
    result = call(f"{command} mlp.onnx")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert '"w.bin" cannot be read' in result.stderr


def test_a_failure_of_our_own_is_no_fault_of_the_model(monkeypatch):
    monkeypatch.setattr(wb, "load", lambda path: 1 / 0)
    result = call("run good.onnx")
    assert (result.exit_code, "ZeroDivisionError" in result.stderr) == (2, True)


def test_a_terminal_that_lacks_a_letter_gets_it_spelled_out():
    Path("good.onnx").rename("层.onnx")
    result = CliRunner(charset="latin-1").invoke(main, "run 层.onnx")
    assert (result.exit_code, r"\u5c42.onnx" in result.stdout) == (0, True)


def test_files_may_have_names_in_latin_1():
    name = os.fsdecode("café".encode("latin-1"))
    Path("good.onnx").rename(f"{name}.onnx")
    Path("inputs.npz").rename(f"{name}.npz")
    result = call(f"run {name}.onnx --inputs {name}.npz --save {name}.wbtrace --html {name}.html")
    assert (result.exit_code, r"caf\xe9.onnx" in result.stdout) == (0, True)
    np.save(f"{name}.npy", np.tanh(np.float32([1, 4])))
    for reference in "onnxruntime", f"{name}.onnx", f"{name}.wbtrace", f"{name}.npy":
        assert call(f"compare {name}.onnx {reference} --inputs {name}.npz --html {name}.html").exit_code == 0
    wb.save(wb.load(f"{name}.onnx"), f"{name}2.onnx")


def test_copying_the_notebooks_keeps_edits_and_restores_what_was_deleted(tmp_path):
    tour = copy_notebooks(tmp_path)
    original = tour.read_bytes()
    tour.write_text("edited")
    assert copy_notebooks(tmp_path).read_text() == "edited"
    tour.unlink()
    assert copy_notebooks(tmp_path).read_bytes() == original


def test_an_order_is_a_policy_or_a_file():
    Path("wrong.txt").write_text("y\na\n")
    assert call("run good.onnx --order depth-first").exit_code == 0
    assert call("run good.onnx --order missing.txt").exit_code == 2
    assert call("run good.onnx --order wrong.txt --order file").exit_code == 2
    result = call("run good.onnx --order wrong.txt")
    assert (result.exit_code, "fires before its input exists" in result.output) == (1, True)


def test_a_closed_output_is_no_fault_of_the_model_and_loses_no_file():
    reading, writing = os.pipe()
    os.close(reading)
    command = [
        sys.executable,
        "-c",
        "from workbench.cli import main; main()",
        "run",
        "good.onnx",
        "--save",
        "t.wbtrace",
    ]
    assert subprocess.run(command, stdout=writing).returncode == 141
    os.close(writing)
    assert wb.open_trace("t.wbtrace").ok
