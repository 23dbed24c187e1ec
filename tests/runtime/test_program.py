"""What runs of one graph share, and what goes to another process."""

import gc
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.support.examples import from_text, power, running_sum
from workbench import events
from workbench.runtime.job import Job
from workbench.runtime.program import program_of
from workbench.runtime.run import run_for_outputs
from workbench.tuning import few_collections


def stepped(graph, inputs, backward):
    debugger = wb.debug(graph, inputs, backward)
    assert debugger._walker.engine.stack[0].scheduler  # From here on it decides, and no order is foreseen.
    debugger.resume()
    return debugger.trace


def log(trace):
    return [str(event) for event in trace.events]


@pytest.mark.parametrize("backward", [False, True])
def test_a_run_that_takes_another_turn_is_scheduled_anew(backward):
    graph = from_text(
        "r = Relu(x)  found = NonZero(r)  picked = Gather(x, i)  more = Gather(x, found)"
        "  s = ReduceSum<keepdims=0>(more)  y = Add(picked, s)",
        "(float[3] x, int64 i) => (float y)",
    )
    turns = [([1, 2, 3], 0), ([3, 2, 1], 1), ([1, 0, 0], 0), ([1, 0, 0], 7), ([1, 0, 0], 7), ([1, 2, np.nan], 0)]
    for x, i in [*turns, *turns[::-1]]:
        assert log(wb.run(graph, {"x": x, "i": i}, backward)) == log(stepped(graph, {"x": x, "i": i}, backward))


def test_a_run_builds_no_event_of_the_scheduler_until_it_is_asked(monkeypatch):
    with monkeypatch.context() as patched:
        patched.delattr(events, "Fired")
        trace = wb.run(running_sum(), backward=True)
        assert trace.ok and len(trace.order()) == len(trace.schedule()) == 14 and "finished" in repr(trace)
    fired = [event for event in trace.events if isinstance(event, events.Fired)]
    assert [event.seconds for event in fired[:14]] == [slot.seconds for slot in trace.schedule()]


def test_only_an_operator_that_the_graph_uses_makes_a_new_program():
    graph = from_text("y = Relu(x)", "(float[2] x) => (float[2] y)")
    first = program_of(graph)
    wb.register("Tanh", np.cos)
    assert program_of(graph) is first
    wb.register("Relu", np.negative)
    assert list(program_of(graph).registered) == [("", "Relu")]
    assert wb.run(graph, {"x": [1, 2]}).outputs["y"].tolist() == [-1, -2]


def test_each_size_gets_its_own_checks_after_others_have_run():
    graph = from_text("s = Constant<value_ints=[-1, 2]>()  y = Reshape(x, s)", "(float[n] x) => (float[m, 2] y)")
    for size in [*range(1, 30), *range(30, 0, -1)]:
        trace = wb.run(graph, {"x": np.ones(size)})
        assert (trace.ok, trace.dims.shape("y")) == ((False, None) if size % 2 else (True, (size // 2, 2)))


@pytest.mark.parametrize("make", [running_sum, power, lambda: wb.differentiate(power()).graph])
def test_a_graph_that_has_run_goes_to_another_process_as_its_fields_alone(make):
    graph = make()
    untouched = pickle.dumps(graph)
    before = wb.run(graph)
    assert len(pickle.dumps(graph)) == len(untouched)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        outputs, findings = pool.submit(run_for_outputs, Job.of(graph, None, False, None, None, wb.Limits())).result()
    np.testing.assert_equal(outputs, dict(before.outputs))
    assert findings == before.findings


def test_a_graph_is_as_read_only_after_the_journey():
    b = wb.Builder()
    graph = pickle.loads(pickle.dumps(b.build(b.LeakyRelu(b.parameter("w", np.ones(2)), alpha=0.5))))
    assert not graph.weights["w"].flags.writeable
    with pytest.raises(TypeError):
        graph.nodes[0].attributes["alpha"] = 1


def test_axis_names_and_their_conflicts_do_not_depend_on_the_sizes_that_ran_before():
    def make():
        b = wb.Builder()
        x, y = b.input("x", ("n", "t"), axes=("N", "T")), b.input("y", ("u", "v"), axes=("T", "N"))
        return b.build(b.Reshape(b.Add(x, y), [-1, 2], name="pairs"), b.Flatten(x, axis=0, name="flat"))

    def seen(graph, shape):
        trace = wb.run(graph, {"x": np.ones(shape), "y": np.ones(shape)})
        return trace.findings, [trace.dims.axes(name) for name in graph.writer], trace.dims.events

    graph, shapes = make(), [(rows, columns) for rows in range(5) for columns in range(7)]
    assert [seen(graph, shape) for shape in shapes] == [seen(make(), shape) for shape in shapes]


def test_a_weight_that_was_found_finite_is_checked_again_when_another_is_fed():
    b = wb.Builder()
    graph = b.build(b.Transpose(b.parameter("w", np.ones((2, 2)))))
    assert wb.run(graph).ok and wb.run(graph).ok
    assert wb.run(graph, {"w": [[1, np.nan], [1, 1]]}).findings[0].tensor == "w"


@pytest.mark.parametrize("rows", [2, 96])
def test_a_product_with_a_large_transposed_weight(rows):
    random, b = np.random.default_rng(0), wb.Builder()
    x, w = random.normal(size=(1, rows, 64)), random.normal(size=(2500, 64))
    graph = b.build(y=b.input("x", x.shape, "float64") @ b.Transpose(b.parameter("w", w)))
    np.testing.assert_allclose(wb.run(graph, x).outputs["y"], np.einsum("brk,ck->brc", x, w), atol=1e-12)


def test_the_collector_comes_back_after_an_interrupt_kept_a_block_from_ending():
    usual, block = gc.get_threshold(), few_collections()
    block.__enter__()
    wb.run(power())
    assert gc.get_threshold() == usual
