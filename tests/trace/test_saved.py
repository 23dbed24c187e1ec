import dataclasses
import io
import json
import resource
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.support import examples
from tests.support.control import CASES, parsed
from tests.support.examples import from_text
from workbench.trace.file.parts import Parts
from workbench.trace.file.records import RECORDS, fields_of

VERSION_1 = Path(__file__).with_name("version-1.wbtrace")


def control(name, **options):
    text, inputs = CASES[name]
    return wb.run(wb.load(parsed(text)), inputs, **options)


def paused():
    debugger = wb.debug(examples.mlp(), backward=True)
    debugger.resume()
    debugger.seek(3)
    return debugger.trace


def edited():
    debugger = wb.debug(examples.diamond(), backward=True)
    debugger.set_value("b", [np.inf, 1])
    debugger.resume()
    return debugger.trace


def odd_types():
    b = wb.Builder('"</script>模型')
    x = b.input("../x\n", (2, 600))
    narrow = [b.Cast(x, to=dtype) for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4, bool)]
    views = [b.Transpose(b.Relu(x)), b.Expand(b.ReduceMax(x), [2, 0]), b.LeakyRelu(x, alpha=float("inf"))]
    return wb.run(b.build(*narrow, *views, b.SequenceConstruct(x, x), text=b.Identity(np.array(["é", ""], object))))


def with_a_registered_operator():
    wb.register("Cube", kernel=lambda x: x**3, gradient=lambda dy, x: dy * 3 * x**2, shape=lambda shape: shape)
    b = wb.Builder()
    return wb.run(b.build(b.Cube(b.input("x", (2,), axes=("N",)), name="cube")), [1, 2], backward=True)


def sliced():
    b = wb.Builder()
    x, y = b.input("x", (3,)), b.buffer("y", (3,))
    y[0:2] = b.Log(x[1:3])
    return wb.run(b.build(y * y), backward=True)


RUNS = {
    "cnn": lambda: wb.run(examples.cnn(), backward=True),
    "rnn": lambda: wb.run(examples.rnn(), backward=True),
    "seeded": lambda: wb.run(examples.diamond(), backward={"add": [2, 3]}),
    "stall": lambda: wb.run(examples.without_its_source(), backward=True),
    "short loop": lambda: wb.run(examples.running_sum(count=5)),
    "cycle": lambda: wb.run(from_text("a = Add(x, y)  y = Relu(a)")),
    "two writers": lambda: wb.run(from_text("y = Relu(x)  y = Neg(x)")),
    "mismatch": lambda: wb.run(examples.mlp(), {"x": np.ones((4, 5))}),
    "nan": lambda: wb.run(from_text("y = Log(x)"), [-1, 1], backward=True),
    "overridden": lambda: wb.run(examples.mlp(), dict.fromkeys(examples.mlp().parameters[:1], 1)),
    "empty optional": lambda: wb.run(
        from_text("y = OptionalHasElement(x)", "(optional(float) x) => (bool y)"), {"x": None}
    ),
    "nested": lambda: control("nested", backward=True),
    "scan": lambda: control("scan", backward=True),
    "paused": paused,
    "edited": edited,
    "odd types": odd_types,
    "registered": with_a_registered_operator,
    "sliced": sliced,
}


def answer(question, *arguments):
    try:
        return plain(question(*arguments))
    except wb.WorkbenchError as error:
        return str(error)


def plain(value):
    if isinstance(value, np.ndarray):
        assert not value.flags.writeable
        return value.shape, value.dtype, value.tolist() if value.dtype == object else value.tobytes()
    return [plain(item) for item in value] if isinstance(value, list) else value


def everything(trace):
    """All that a trace can be asked."""
    program, graph = trace.plan.full_graph, trace.graph
    tensors, nodes = sorted({*program.writer, *program.sources}), [node.name for node in program.nodes]
    steps = range(trace.step + 1)
    return {
        "summary": (repr(trace), repr(graph), repr(trace.dims), trace.paused, trace.generated, trace.findings),
        "events": (trace.events, [getattr(event, "seconds", 0) for event in trace.events]),
        "nodes": [(repr(node), node.source, node.opset, list(node.attributes)) for node in program.nodes],
        "values": [answer(trace.value, name, i) for name in tensors for i in range(trace.iterations(name) or 1)],
        "gradients": [answer(trace.grad, name, i) for name in tensors for i in range(trace.iterations(name) or 1)],
        "dims": [
            answer(ask, name) for name in tensors for ask in (trace.dims.shape, trace.dims.dtype, trace.dims.axes)
        ],
        "counters": [trace.counters(name, step) for name in nodes for step in steps],
        "why": [(why := trace.why(name, step), vars(why)) for name in nodes for step in (0, trace.step)],
        "schedule": (trace.schedule(), trace.schedule("backward"), [*map(trace.kernels, nodes)]),
        "inside": [everything(trace.inside(name, i)) for name in nodes for i in range(trace.iterations_inside(name))],
    }


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_trace_answers_as_the_run_did(name, tmp_path):
    trace, path = RUNS[name](), tmp_path / "run.wbtrace"
    expected = everything(trace)
    trace.save(path)
    wb.unregister("Cube")
    opened = wb.open_trace(path)
    assert everything(opened) == expected
    opened.save(path)  # Over the file that it reads from.
    assert everything(wb.open_trace(path)) == expected


@pytest.mark.parametrize("name", ["cnn", "rnn", "stall", "nested", "sliced"])
def test_the_viewer_is_sent_the_same_scene(name, tmp_path):
    (trace := RUNS[name]()).save(tmp_path / "t")
    assert wb.show(wb.open_trace(tmp_path / "t"))._scene == wb.show(trace)._scene


def test_it_opens_in_a_new_process(tmp_path):
    with_a_registered_operator().save(tmp_path / "t")
    code = "import sys, workbench as wb; t = wb.open_trace(sys.argv[1]); print(t.grad('x'), t.dims.shape('cube'))"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "t"], text=True) == "[ 3. 12.] (2,)\n"


def test_its_graph_can_be_run_and_saved_again(tmp_path):
    control("nested").save(tmp_path / "t")
    opened = wb.open_trace(tmp_path / "t")
    wb.save(opened.graph, tmp_path / "m.onnx")
    for graph in opened.graph, wb.load(tmp_path / "m.onnx"):
        np.testing.assert_array_equal(wb.run(graph, opened.inputs).value("y"), opened.value("y"))


def test_arrays_are_read_only_when_asked_for(tmp_path, monkeypatch):
    RUNS["cnn"]().save(tmp_path / "t")
    read, array = [], Parts.array
    monkeypatch.setattr(Parts, "array", lambda self, name, *rest: read.append(name) or array(self, name, *rest))
    trace = wb.open_trace(tmp_path / "t")
    read.clear()  # The attributes of gradient rules.
    assert trace.ok
    assert trace.why(trace.graph.nodes[0].name).state == "done"
    assert read == []
    trace.grad(trace.graph.inputs[0])
    assert len(read) == 1


def test_a_subgraph_does_not_bring_the_weights_of_the_whole(tmp_path):
    b = wb.Builder()
    whole = b.build(b.Relu(b.input("x", (1, 500)) @ b.parameter("w", np.ones((500, 500), "f")), name="relu"))
    wb.run(whole.subgraph(["relu"])).save(tmp_path / "t")
    assert (tmp_path / "t").stat().st_size < 10_000
    assert wb.infer_dims(wb.open_trace(tmp_path / "t").graph).shape("relu") == (1, 500)


def test_the_parts_are_standard(tmp_path):
    odd_types().save(tmp_path / "t")
    with zipfile.ZipFile(tmp_path / "t") as archive:
        for name in archive.namelist():
            content = archive.read(name)
            if name.endswith(".npy"):
                assert np.load(io.BytesIO(content), allow_pickle=False).dtype.kind in "fiub"
            else:
                assert json.loads(content, parse_constant=pytest.fail)


def test_version_1_opens():
    """Written once and never again. s = s0 + Σ log x[i] in a Loop, with x = [1, 2, 4], beside a node that starves."""
    trace = wb.open_trace(VERSION_1)
    assert trace.value("s") == pytest.approx(np.log(8))
    assert trace.grad("x").tolist() == [1, 0.5, 0.25]
    assert trace.inside("s", 1).value("log") == pytest.approx(np.log(2))
    assert trace.inside("s", 2).grad("pick") == 0.25
    assert trace.value("half").dtype == ml_dtypes.bfloat16
    assert [(finding.kind, finding.node) for finding in trace.findings] == [("stall", "starved")]
    assert str(trace.counters("starved")[1]) == "C 0:0 + R 0:1 > P 0:0"
    assert "no node writes it" in trace.why("starved")
    assert trace.dims.axes("x") == ("time",)
    assert everything(trace)["inside"]
    assert wb.show(trace).selection == "starved"


def test_every_field_of_version_1_keeps_its_name():

    for name, fields in json.loads(zipfile.ZipFile(VERSION_1).read("trace.json"))["records"].items():
        record = RECORDS[name]
        assert set(fields) - {"mapped_files"} <= set(fields_of(record))  # That one was always written empty.
        for added in set(fields_of(record)) - set(fields):
            if dataclasses.is_dataclass(record):
                field = record.__dataclass_fields__[added]
                assert (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
            else:
                assert added in record._field_defaults


def rewritten(tmp_path, change):
    """The version-1 file with each part passed through `change(name, content)`."""
    with zipfile.ZipFile(VERSION_1) as old, zipfile.ZipFile(tmp_path / "t", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            if (content := change(name, old.read(name))) is not None:
                new.writestr(name, content)
    return tmp_path / "t"


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("trace.json", lambda c: c.replace(b'"version": 1', b'"version": 3'), "version 3.*Upgrade Workbench"),
        ("trace.json", lambda c: None, "no saved trace"),
        ("trace.json", lambda c: b"[]", "damaged"),
        ("runs/0.json", lambda c: c[:-9], "damaged in its part runs/0.json"),
        ("runs/0.json", lambda c: c.replace(b'"Fired"', b'"eval"'), "damaged"),
        ("runs/0.json", lambda c: c.replace(b'{"Ready":[0,', b'{"Ready":["0",'), "damaged"),
        ("runs/0.json", lambda c: b"[" * 100_000, "damaged"),
        ("runs/0.json", lambda c: b" " * 2**25 + c, "too large"),
        ("plans/0.json", lambda c: None, "damaged in its part plans/0.json"),
        ("arrays/0.npy", lambda c: None, "damaged"),
        ("arrays/0.npy", lambda c: c[:-1], "damaged in its part arrays/0.npy"),
        ("arrays/0.npy", lambda c: npy(np.zeros(99)), "does not hold the array"),
        ("arrays/0.npy", lambda c: npy(np.array({"pickled": 1})), "does not hold the array"),
    ],
    ids=range(13),
)
def test_a_wrong_part_is_named(part, change, words, tmp_path):
    path = rewritten(tmp_path, lambda name, content: change(content) if name == part else content)
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.open_trace(path).save(tmp_path / "copy")


def test_a_file_that_was_zipped_again_opens(tmp_path):
    assert wb.open_trace(rewritten(tmp_path, lambda name, content: content)).grad("x").tolist() == [1, 0.5, 0.25]


def test_an_array_past_the_limit_is_refused():
    with pytest.raises(wb.WorkbenchError, match=r"too large.*tensor_bytes"):
        wb.open_trace(VERSION_1, limits=wb.Limits(tensor_bytes=8)).value("x")


def test_a_cut_or_a_flipped_byte_is_an_error_or_changes_nothing(tmp_path):
    def copied(path):
        wb.open_trace(path).save(tmp_path / "copy")
        return (tmp_path / "copy").read_bytes()

    wb.run(from_text("y = Relu(x)")).save(tmp_path / "whole")
    content, expected, refused = (tmp_path / "whole").read_bytes(), copied(tmp_path / "whole"), 0
    for at in range(0, len(content), 13):
        (tmp_path / "t").write_bytes(content[:at])
        with pytest.raises(wb.WorkbenchError, match=r"cut short|empty"):
            wb.open_trace(tmp_path / "t")
        (tmp_path / "t").write_bytes(content[:at] + bytes([content[at] ^ 0x11]) + content[at + 1 :])
        try:
            assert copied(tmp_path / "t") == expected
        except wb.WorkbenchError:
            refused += 1
    assert refused > len(content) / 13 / 2


def test_other_files_are_told_apart(tmp_path):
    wb.save(examples.mlp(), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=[1])
    for name, words in {"m.onnx": "wb.load", "x.npz": "NumPy", "none": "No such file", ".": "a folder"}.items():
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.open_trace(tmp_path / name)
    with pytest.raises(wb.WorkbenchError, match=r"wb\.open_trace"):
        wb.load(VERSION_1)


@pytest.mark.parametrize("save", [wb.Trace.save, lambda trace, path: wb.save(trace.graph, path)], ids=["trace", "onnx"])
def test_a_full_disk_leaves_the_earlier_file_whole(save, tmp_path):
    trace, usual = RUNS["cnn"](), resource.getrlimit(resource.RLIMIT_FSIZE)
    save(RUNS["nan"](), tmp_path / "t")
    earlier = (tmp_path / "t").read_bytes()
    assert signal.getsignal(signal.SIGXFSZ) is signal.SIG_IGN  # So a write past the limit fails, as on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, usual[1]))
    try:
        with pytest.raises(wb.WorkbenchError, match="Cannot write"):
            save(trace, tmp_path / "t")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("t", earlier)]


def test_a_part_that_packs_very_well_still_opens(tmp_path):
    b = wb.Builder()
    wb.run(b.build(b.input("x", (1,), object)), np.array(["a" * 2**25], object)).save(tmp_path / "t.wbtrace")
    assert len(wb.open_trace(tmp_path / "t.wbtrace").value("x")[0]) == 2**25
