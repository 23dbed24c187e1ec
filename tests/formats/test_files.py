"""No writer loses a file, and no reader takes a damaged one for whole."""

import gc
import io
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.support.examples import from_text, mlp
from workbench.formats.files import replacing
from workbench.formats.tensors import read_tensors

TESTS = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def root():
    return from_text("y = Sqrt(x)")


def failed_run():
    return wb.run(root(), [-1, 1])


WRITERS = {
    "model.onnx": lambda path: wb.save(root(), path),
    "run.wbtrace": lambda path: failed_run().save(path),
    "page.html": lambda path: wb.export_html(root(), path),
    "golden.npz": lambda path: wb.save_golden(mlp(), path, steps=1),
    "costs.json": lambda path: wb.CostTable([]).save(path),
    "bug.onnx": lambda path: wb.save_reproduction(failed_run(), path),
}


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for name, write in WRITERS.items():
        write(folder / name)
    np.savez(folder / "inputs.npz", x=[1])
    others = {
        "tensor.pb": b"\x08\x02\x10\x01J\x08" + bytes(8),
        "weights.data": bytes(64),
        "index.html": b"<!doctype html><title>Mine</title>",
        "config.json": b'{"format": "other"}',
    }
    return {path.name: path.read_bytes() for path in folder.iterdir()} | others


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("name", WRITERS)
def test_a_writer_replaces_only_its_own_kind(name, link, samples):
    own = {name, "bug.onnx"} if name == "model.onnx" else {name}
    Path("real" if link else name).touch()
    if link:
        link("real", name)
    for sample, content in samples.items():
        if sample not in own and (name, sample) != ("bug.onnx", "bug.npz"):
            Path(name).write_bytes(content)
            before = contents()
            with pytest.raises(wb.WorkbenchError, match="replaces only"):
                WRITERS[name](name)
            assert contents() == before
    for content in b"", samples[name]:
        Path(name).write_bytes(content)
        WRITERS[name](name)
        assert len(Path(name).read_bytes()) > len(samples[name]) / 2


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("run.wbtrace", "trace/version-1.wbtrace"),
        ("golden.npz", "compare/golden-version-1.npz"),
        ("costs.json", "planning/costs-version-1.json"),
    ],
)
def test_a_file_of_an_earlier_release_is_of_the_same_kind(name, stored):
    Path(name).write_bytes(earlier := (TESTS / stored).read_bytes())
    WRITERS[name](name)
    assert Path(name).read_bytes() != earlier


@pytest.mark.parametrize("mine", ["model.onnx", "model.npz"])
def test_a_reproduction_replaces_no_model_or_inputs_and_writes_nothing_then(mine):
    wb.save(root(), mine) if mine == "model.onnx" else np.savez(mine, x=[-1, 1])
    before = contents()
    with pytest.raises(wb.WorkbenchError, match=mine):
        wb.save_reproduction(failed_run(), "model")
    assert contents() == before


def test_no_writer_replaces_what_its_subject_came_from(monkeypatch):
    wb.save_reproduction(failed_run(), "bug")
    graph, before, folder = wb.load("bug.onnx"), contents(), Path.cwd()
    traces = wb.run(graph, [-1, 1]), wb.run(root(), "bug.npz"), wb.run(root(), {"x": Path("bug.npz")})
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Path("link.onnx").symlink_to(folder / "bug.onnx")
    for derived in (
        graph,
        wb.with_precision(graph, "float16"),
        wb.differentiate(graph).graph,
        graph.subgraph(graph.nodes),
    ):
        for path in "../bug.onnx", "link.onnx":
            with pytest.raises(wb.WorkbenchError, match="came from that file"):
                wb.save(derived, path)
    for trace in traces:
        with pytest.raises(wb.WorkbenchError, match="came from that file"):
            wb.save_reproduction(trace, "../bug")
    assert {name: (folder / name).read_bytes() for name in before} == before


def test_weights_replace_only_those_of_the_model_that_is_replaced(monkeypatch):
    monkeypatch.setattr("workbench.formats.onnx.save._MOST_INLINE_BYTES", 1000)
    b = wb.Builder()
    graph = b.build(b.Neg(b.parameter("w", np.ones(1000, "float32"))))
    wb.save(graph, "a.onnx")
    wb.save(graph, "a.onnx")
    Path("a.onnx").rename("kept.onnx")  # It still reads a.onnx.data.
    before = contents()
    for each, words in (graph, "replaces only"), (wb.load("kept.onnx"), "came from that file"):
        with pytest.raises(wb.WorkbenchError, match=f"a.onnx.data.*{words}"):
            wb.save(each, "a.onnx")
    assert contents() == before


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_next_save_removes_what_a_killed_one_left(ending):
    wb.save(root(), "model.onnx")
    before = contents()
    code = f"import os, workbench as wb; os.fsync = lambda _: os.kill(os.getpid(), {int(ending)}); "
    code += "wb.save(wb.load(open('model.onnx', 'rb').read()), 'model.onnx')"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -ending
    assert len(contents()) == 2
    failed_run().save("run.wbtrace")
    assert contents() == before | {"run.wbtrace": Path("run.wbtrace").read_bytes()}


def test_a_save_leaves_one_alone_that_is_under_way():
    with replacing(Path("slow")) as file:
        wb.save(root(), "model.onnx")
        file.write(b"whole")
    assert Path("slow").read_bytes() == b"whole"


@pytest.mark.parametrize("name", ["run.wbtrace", "golden.npz"])
def test_an_interrupt_that_leaves_an_archive_unable_to_close_stays_an_interrupt(name, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    WRITERS[name](name)
    before = contents()
    monkeypatch.setattr(zipfile, "_get_compressor", interrupted)  # By then the entry counts as open.
    monkeypatch.setattr(zipfile.ZipFile, "__del__", lambda _: None)
    with pytest.raises(KeyboardInterrupt):
        WRITERS[name](name)
    gc.collect()
    assert contents() == before


def test_a_save_that_fails_after_an_interrupt_says_why():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(wb.WorkbenchError, match="a folder that exists"):
            failed_run().save("nowhere/run.wbtrace")


def test_dropping_an_opened_trace_runs_no_python_code_that_could_swallow_an_interrupt():
    failed_run().save("run.wbtrace")
    trace, calls = wb.open_trace("run.wbtrace"), []
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_qualname))
    del trace
    gc.collect()
    sys.setprofile(None)
    timing = {callback.__qualname__ for callback in gc.callbacks}  # Hypothesis times every collection.
    assert set(calls) <= timing


def test_opening_a_trace_does_not_fill_the_disk(monkeypatch):
    failed_run().save(path := Path("run.wbtrace"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=path.stat().st_size + 1))
    with pytest.raises(wb.WorkbenchError, match="half of the free space"):
        wb.open_trace(path)


def with_a_damaged_directory(content):
    """With each byte of the directory of a zip archive changed, in two ways."""
    for at in range(content.index(b"PK\x01\x02"), len(content)):
        for flip in 0x01, 0x40:
            yield content[:at] + bytes([content[at] ^ flip]) + content[at + 1 :]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_directory_hides_no_array(save):
    save("whole.npz", **(arrays := {"b": [1], "c": [2], "d": [3]}))
    for content in with_a_damaged_directory(Path("whole.npz").read_bytes()):
        Path("damaged.npz").write_bytes(content)
        try:
            read = read_tensors("damaged.npz")
        except wb.WorkbenchError:
            continue
        assert {name: array.tolist() for name, array in read.items()} == arrays


@pytest.mark.parametrize("stored", ["compare/golden-version-1.npz", "trace/version-1.wbtrace"])
def test_stored_files_whose_later_entries_vanish_are_refused(stored):
    content, path = bytearray((TESTS / stored).read_bytes()), Path(Path(stored).name)
    content[content.rindex(b"PK\x01\x02", 0, -200) + 33] = 0x40  # The length of one entry's comment.
    path.write_bytes(content)
    assert 1 < len(zipfile.ZipFile(path).namelist()) < len(zipfile.ZipFile(TESTS / stored).namelist())
    with pytest.raises(wb.WorkbenchError, match="damaged"):
        wb.compare(mlp(), path)


def test_a_golden_file_that_was_rebuilt_without_its_end_is_refused():
    wb.save_golden(mlp(), "golden.npz", steps=2)
    entries = list(np.load("golden.npz").items())
    for end in range(1, len(entries), 7):
        np.savez("short.npz", **dict(entries[:end]))
        with pytest.raises(wb.WorkbenchError, match="Its end may be lost"):
            wb.compare(mlp(), "short.npz")


def test_an_archive_that_was_streamed_or_zipped_by_hand_is_read():
    np.save("x.npy", [4.0, 9.0])
    stream = SimpleNamespace(write=(content := io.BytesIO()).write, flush=content.flush)  # It cannot seek.
    with zipfile.ZipFile(stream, "w") as archive:
        archive.write("x.npy")
        archive.writestr("__MACOSX/", b"")
        archive.writestr("__MACOSX/._x.npy", b"\0\5")
    Path("x.npz").write_bytes(content.getvalue())
    assert wb.run(root(), "x.npz").value("y").tolist() == [2, 3]


def test_an_array_whose_shape_was_damaged_is_refused():
    np.savez("x.npz", x=np.ones(9000, "float32"))
    Path("x.npz").write_bytes(Path("x.npz").read_bytes().replace(b"(9000,)", b"(1000,)"))
    with pytest.raises(wb.WorkbenchError, match="damaged"):
        read_tensors("x.npz")


@pytest.mark.parametrize("dtype", [bytes, object])
def test_text_that_is_held_as_bytes_is_read_as_text(dtype):
    b = wb.Builder(opset=19)
    graph = b.build(b.Equal(b.input("x", (2,), object), np.array(["a", "café"]), name="y"))
    assert wb.run(graph, {"x": np.array([b"a", "café".encode()], dtype)}).outputs["y"].all()
    with pytest.raises(wb.WorkbenchError, match="utf-8"):
        wb.run(graph, {"x": np.array([b"a", b"\xe9"], dtype)})


def test_big_endian_numbers_are_read():
    x, y = np.array([4, 9], ">f4"), np.array([2, 3], ">f4")
    np.savez("dump.npz", x=x, y=y)
    np.save("x.npy", x)
    assert wb.run(root(), "x.npy").value("y").tolist() == [2, 3]
    assert wb.compare(root(), "dump.npz").ok
    assert wb.compare(root(), {"y": y}, x).ok
    assert not wb.compare(root(), {"y": y[::-1]}, x).ok


@pytest.mark.parametrize(("dtype", "words"), [([("a", "f4")], "structured"), (ml_dtypes.bfloat16, "bfloat16")])
def test_an_array_that_holds_no_plain_numbers_is_named(dtype, words):
    np.save("x.npy", np.zeros(2, dtype))
    for given in "x.npy", np.load("x.npy"):
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.run(root(), given)
