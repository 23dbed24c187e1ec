import gc
import resource
import shutil
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support.control import parsed
from tests.support.examples import only_finding
from workbench.graph.values import loaded
from workbench.trace.store import Store

MIB = 2**20


@pytest.fixture(autouse=True)
def no_earlier_traces_in_memory():
    gc.collect()
    Store(wb.Limits(memory_bytes=0)).make_room()


def memory_held_by(make):
    tracemalloc.start()
    try:
        return make(), tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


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
    weight = (graph := with_views()).weights["w"]
    result = np.asfortranarray(np.arange(1000.0).reshape(10, 100)).copy("K")
    store = Store(wb.Limits(memory_bytes=0), graph)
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
    assert [trace.value(name)[0] for name in trace.order()] == [-1, 1, -1]


def test_the_debugger_edits_a_run_that_is_on_disk():
    debugger = wb.debug(graph := chain(), limits=wb.Limits(memory_bytes=0))
    debugger.resume()
    debugger.set_value(graph.nodes[-3].name, np.full(MIB // 4, 7))
    debugger.resume()
    assert debugger.trace.value(graph.outputs[0])[0] == 7
    np.testing.assert_array_equal(debugger.trace.value(graph.nodes[1].name), debugger.trace.value("x"))


def test_one_budget_covers_all_traces_and_their_inputs():
    b = wb.Builder()
    graph, limits = b.build(b.Neg(b.input("x", (MIB // 4,)))), wb.Limits(memory_bytes=6 * MIB)
    traces, held = memory_held_by(lambda: [wb.run(graph, np.full(MIB // 4, n, "f"), limits=limits) for n in range(30)])
    assert held < 8 * MIB  # They record 60.
    assert [(t.value("x")[0], t.value(graph.outputs[0])[-1]) for t in traces] == [(n, -n) for n in range(30)]


def test_threads_share_the_budget_and_read_their_own_values():
    graph, limits = chain(), wb.Limits(memory_bytes=4 * MIB)

    def run(n):
        trace = wb.run(graph, np.full(MIB // 4, n, "f"), limits=limits)
        assert [trace.value(name)[-1] for name in trace.order()] == [-n, n] * 20
        return trace

    with ThreadPoolExecutor(4) as pool:
        _, held = memory_held_by(lambda: [*pool.map(run, range(1, 5))])
    assert held < 10 * MIB  # They record 160.


def test_the_items_of_a_sequence_move_to_disk(tmp_path):
    text = """g (float[65536] x) => (float[] y) <int64 n = {12}> {
        empty = SequenceEmpty()
        all = Loop(n, "", empty) <body = b (int64 i, bool go, seq(float[]) old) => (bool go, seq(float[]) new) {
            scale = Cast<to = 1>(i)
            item = Mul(x, scale)
            new = SequenceInsert(old, item) }>
        joined = ConcatFromSequence<axis = 0>(all)
        y = ReduceSum(joined) }"""
    graph, x = wb.load(parsed(text)), np.ones(65536, "f")
    trace, held = memory_held_by(lambda: wb.run(graph, x, backward=True, limits=wb.Limits(memory_bytes=0)))
    assert held < 2 * MIB  # The sequence alone is 3, and so is its gradient.
    trace.save(tmp_path / "t")
    for each in (trace, wb.open_trace(tmp_path / "t")):
        assert [item[0] for item in each.value("all")] == [*range(12)]
        assert each.grad("x")[0] == sum(range(12))


@pytest.mark.parametrize("strides", [(8,), (16,)], ids=["whole", "with gaps"])
def test_another_librarys_memory_moves_to_disk(strides):
    store = Store(wb.Limits(memory_bytes=0))
    array = np.ndarray((1000,), float, np.arange(2000.0).tobytes(), strides=strides)
    expected, kept = array[::-1].tolist(), store.keep(array[::-1])
    del array
    store.make_room()
    assert store.bytes_on_disk == 8000
    assert loaded(kept).tolist() == expected


@pytest.mark.parametrize("bound", ["the limit", "half of the free space"])
def test_a_loop_that_never_ends_stops_at_the_limit_on_disk(bound, monkeypatch):
    text = f"""g (float[{MIB // 4}] x) => (float[] y) <bool yes = {{1}}> {{
        y = Loop("", yes, x) <body = b (int64 i, bool go, float[] old) => (bool go, float[] new) {{
            new = Neg(old) }}> }}"""
    limits = wb.Limits(memory_bytes=4 * MIB, disk_bytes=(20 if bound == "the limit" else 1000) * MIB)
    if bound != "the limit":
        usage = shutil.disk_usage(".")._replace(free=20 * MIB)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    trace = wb.run(graph := wb.load(parsed(text)), limits=limits)
    assert bound in only_finding(trace).message
    assert trace.iterations_inside(graph.nodes[0].name) <= 25
    assert wb.run(with_views(), limits=limits).ok  # There is room left for another run.
