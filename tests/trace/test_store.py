import gc
import resource
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support.control import parsed
from tests.support.examples import only_finding
from workbench.trace.store import Store, loaded

MIB = 2**20


def with_views():
    b = wb.Builder()
    h = b.Tanh(b.input("x", (64, 48)) @ b.parameter("w", np.random.default_rng(0).standard_normal((48, 40), "f")))
    turned = b.Transpose(h)
    backwards = b.Slice(h, [-1], [-100], [0], [-2])
    wide = b.Expand(b.Unsqueeze(b.Exp(turned), axes=[0]), [3, 40, 64])
    return b.build(b.ReduceSum(wide), b.ReduceMean(backwards), b.Cast(turned @ h, to="bfloat16"))


@pytest.mark.parametrize("budget", [0, 30_000])
def test_every_value_is_the_same_bit_for_bit_at_any_budget(budget, tmp_path):
    expected = wb.run(with_views(), backward=True)
    trace = wb.run(with_views(), backward=True, limits=wb.Limits(memory_bytes=budget))
    trace.save(tmp_path / "t")
    assert trace.events == expected.events
    for name in expected.plan.full_graph.writer:
        value = trace.value(name)
        assert value.tobytes() == expected.value(name).tobytes() == wb.open_trace(tmp_path / "t").value(name).tobytes()
        assert value.strides == expected.value(name).strides
        assert not value.flags.writeable


def test_a_buffer_counts_once_and_a_weight_not_at_all():
    weight, result = np.ones(1000), np.asfortranarray(np.arange(1000.0).reshape(10, 100)).copy("K")
    store = Store(0, [weight])
    views = [result, result.T, result[::-1, 3:], np.lib.stride_tricks.sliding_window_view(result, 2, 0), weight[1:]]
    kept = [*map(store.keep, views)]
    assert store.bytes_in_memory == 8000
    store.make_room()
    expected = [view.copy() for view in views]
    del views, result
    for each, values in zip(kept, expected, strict=True):
        np.testing.assert_array_equal(loaded(each), values)
    store.keep(loaded(kept[0])[2:])  # A view of what came back from disk is on disk already.
    assert (store.bytes_in_memory, store.bytes_on_disk) == (0, 8000)


def chain():
    b = wb.Builder()
    h = b.input("x", (MIB // 4,))
    for _ in range(40):
        h = b.Neg(h)
    return b.build(h)


def loop():
    text = f"""g (float[{MIB // 4}] x) => (float[] y) <int64 n = {{40}}> {{
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[] old) => (bool go, float[] new) {{
            new = Neg(old) }}> }}"""
    return wb.load(parsed(text))


@pytest.mark.parametrize("make", [chain, loop])
def test_a_run_stays_near_its_budget(make):
    graph, x = make(), np.ones(MIB // 4, "f")
    tracemalloc.start()
    try:
        trace = wb.run(graph, x, backward=True, limits=wb.Limits(memory_bytes=4 * MIB))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert trace.grad("x").tolist() == x.tolist()
    assert peak < 14 * MIB  # It records 80.


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="It lists open files as Linux does.")
def test_the_temporary_file_goes_with_the_trace(tmp_path, monkeypatch):
    def open_files():
        return [link for link in Path("/proc/self/fd").iterdir() if str(tmp_path) in str(link.resolve())]

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.disable()  # It must not wait for a collection.
    try:
        trace = wb.run(loop(), limits=wb.Limits(memory_bytes=30 * MIB))
        assert (len(open_files()), list(tmp_path.iterdir())) == (1, [])
        del trace
        assert open_files() == []
    finally:
        gc.enable()


def test_a_full_disk_is_a_finding_and_loses_nothing():
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(2.5 * MIB), usual[1]))
    try:
        trace = wb.run(chain(), np.ones(MIB // 4), limits=wb.Limits(memory_bytes=MIB))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert "TMPDIR" in only_finding(trace).message
    assert [trace.value(name)[0] for name in trace.order()] == [-1, 1, -1, 1]


def test_the_debugger_edits_a_run_that_is_on_disk():
    debugger = wb.debug(graph := chain(), limits=wb.Limits(memory_bytes=0))
    debugger.resume()
    debugger.set_value(graph.nodes[-3].name, np.full(MIB // 4, 7))
    debugger.resume()
    assert debugger.trace.value(graph.outputs[0])[0] == 7
    np.testing.assert_array_equal(debugger.trace.value(graph.nodes[1].name), debugger.trace.value("x"))
