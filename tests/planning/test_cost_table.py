import json
from pathlib import Path

import pytest

import workbench as wb
from tests.support.examples import mlp, without_its_source

VERSION_1 = Path(__file__).with_name("costs-version-1.json")
TEXT = VERSION_1.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("records", "size", "seconds"),
    [
        ({100: 10, 200: 30}, 100, 10),
        ({100: 10, 200: 30}, 150, 20),
        ({100: 10, 200: 30}, 300, 50),
        ({100: 10, 200: 30}, 75, 5),
        ({100: 10, 200: 30}, 20, 2),  # The line is below zero there.
        ({100: 30, 200: 10}, 900, 10),
        ({100: 10}, 5000, 10),
        ({400: 31, 100: 10, 200: 30}, 300, 30.5),
        ({100: 10, 110: 20, 1110: 30}, 210, 21),  # Not the steep line through the two that are nearest.
    ],
)
def test_costs_are_interpolated_and_stay_positive(records, size, seconds):
    backend = wb.Backend("npu", costs={("Add", "float32"): records})
    assert backend.cost("Add", "float32", size) == pytest.approx(seconds)


def test_a_timing_serves_only_its_own_kind():
    backend = wb.Backend("npu", costs={("Add", "float32"): {64: 1}})
    assert backend.cost("Add", "float32", 64, broadcast=True) is None
    assert backend.cost("Add", "int8", 64) is None and backend.cost("Mul", "float32", 64) is None


def test_version_1_opens():
    npu = wb.Backend(
        "npu",
        operators=["Add", "Gemm", "Relu"],
        dtypes=["float32", "int8"],
        broadcasts=False,
        max_rank=4,
        latency=1e-5,
        bandwidth=2e9,
        costs={("Add", "float32"): {1024: 1e-6}, ("Gemm", "float32"): {100: 1e-5, 200: 3e-5}},
    )
    core = wb.Backend("cœur", measured=True, costs={("Add", "float32", True): {1024: 0.00025}})
    table = wb.CostTable.load(VERSION_1)
    assert table == wb.CostTable([npu, core])
    assert repr(table) == '<CostTable: Backend "npu": 3 timings, simulated, Backend "cœur": 1 timing, measured>'


def test_a_table_survives_saving(tmp_path):
    table = wb.CostTable([*wb.CostTable.measure(mlp(), backward=True).values(), *wb.CostTable.load(VERSION_1).values()])
    table.save(tmp_path / "costs.json")
    assert wb.CostTable.load(tmp_path / "costs.json") == table
    assert json.loads((tmp_path / "costs.json").read_bytes())["version"] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["costs.json"]


def test_both_real_backends_are_measured():
    table = wb.CostTable.measure(mlp())
    assert list(table) == ["numpy", "onnxruntime"]
    for backend in table.values():
        assert backend.measured and min(backend.costs["Gemm", "float32", False].values()) > 0
        assert list(backend.costs["Relu", "float32", False]) == [2 * 4 * 8 * 4]


def test_a_graph_that_does_not_finish_cannot_be_timed():
    with pytest.raises(wb.WorkbenchError, match=r"cannot be timed.*relu0"):
        wb.CostTable.measure(without_its_source())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "costs.json").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert wb.CostTable.load(tmp_path / "costs.json") == wb.CostTable.load(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "It has version 2"),
        ('"version": 1,', "", "It has no version"),
        ("workbench-costs", "other", 'with "format": "workbench-costs"'),
        ('"broadcasts"', '"broadcast"', 'unknown field "broadcast". Did you mean "broadcasts"'),
        ('"broadcasts": false', '"broadcasts": "false"', "must be true or false"),
        ('"max_rank": 4,', '"max_rank": 4, "max_rank": 5,', '"max_rank" twice'),
        ('"max_rank": 4,', '"max_rank": 4', "not JSON at line 12"),
        ('"Relu"', '"ReLU"', 'is spelt "Relu"'),
        ('"Relu"', '"leaky_relu"', 'is spelt "LeakyRelu"'),
        ('"op": "Gemm"', '"op": "Ｇｅｍｍ"', 'is spelt "Gemm"'),
        ('"max_rank": 4,', '"max_rank": 4, // NCHW', 'at "// NCHW".*takes no comments'),
        pytest.param(TEXT, "", "It is empty", id="empty"),
        ('"int8"', '"float"', "Write it in full"),
        (
            '"bytes": 200',
            '"bytes": 100',
            'different time for Gemm on float32 at 100 bytes in cost 3 of the backend "npu"',
        ),
        ('"bytes": 200', '"bytes": 1.024', "must be a whole number"),
        ('"bytes": 200, ', "", 'Cost 3 of the backend "npu" lacks "bytes"'),
        ("3e-05", '"30 us"', "seconds for Gemm on float32 in cost 3"),
        ("3e-05", "NaN", "must be a finite number"),
        ("2e9", "0", "bytes a second"),
        ("cœur", "npu", 'Two backends are called "npu"'),
        ('["Add", "Gemm", "Relu"]', '"Add, Gemm"', "must be a list of names"),
        pytest.param("3e-05", "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, old, new, message):
    (tmp_path / "costs.json").write_text(TEXT.replace(old, new), encoding="utf-8")
    with pytest.raises(wb.WorkbenchError, match=f"costs.json.*{message}"):
        wb.CostTable.load(tmp_path / "costs.json")


def test_files_that_cannot_be_read_or_written(tmp_path):
    (tmp_path / "legacy.json").write_bytes(TEXT.encode("cp1252"))
    with pytest.raises(wb.WorkbenchError, match="Save it as UTF-8"):
        wb.CostTable.load(tmp_path / "legacy.json")
    with pytest.raises(wb.WorkbenchError, match="No such file"):
        wb.CostTable.load(tmp_path / "absent.json")
    with pytest.raises(wb.WorkbenchError, match="Cannot write"):
        wb.CostTable([]).save(tmp_path / "absent" / "costs.json")
