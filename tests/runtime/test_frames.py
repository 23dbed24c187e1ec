"""The engine's stack: pausing inside a body, addresses, random numbers by place, and runs that keep no trace."""

from dataclasses import replace

import numpy as np
import onnx.parser
import pytest
from hypothesis import given, settings

import workbench as wb
from tests.support.examples import diamond, from_text, power
from tests.support.random_graphs import wirings_and_parts
from workbench.diagnosis import diagnose
from workbench.graph.iterations import Address
from workbench.runtime.engine import Engine
from workbench.runtime.job import Job
from workbench.runtime.run import run_for_outputs, run_job

NESTED = """n = Constant<value_int=2>()
[outer] y = Loop(n, "", x) <body = a (int64 i, bool go, float[2] old) => (bool go, float[2] new) {
    [inner] new = Loop(n, "", old) <body = b (int64 j, bool on, float[2] was) => (bool on, float[2] now) {
        [times] now = Mul(was, x) }> }>"""


def job_of(graph, inputs=None, backward=False):
    return Job.of(graph, inputs, backward, None, None, wb.Limits())


def nested():
    return from_text(NESTED, "(float[2] x) => (float[2] y)")


def test_the_engine_pauses_at_any_depth_in_both_passes():
    engine, places = Engine.of(job_of(nested(), {"x": [2, 3]}, True), diagnose), []
    while firing := engine.upcoming:
        if firing.node.name == "times.grad":
            places.append(("backward", *(at.iteration for at in engine.stack[-1].recording.scope.trail)))
        elif firing.node.name == "times" and not engine.stack[-1].supply:
            assert [at.name for at in engine.stack[-1].recording.scope.trail] == ["outer", "inner"]
            places.append(("forward", *(at.iteration for at in engine.stack[-1].recording.scope.trail)))
        engine.step_into(firing)
    order = [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert places == [*(("forward", *at) for at in order), *(("backward", *at) for at in order[::-1])]
    assert wb.Trace(engine.recording, engine.recording.head).grad("x").tolist() == [5 * 2**4, 5 * 3**4]


def test_one_address_reads_and_sets_a_value_inside_loops(tmp_path):
    at = Address(Address(Address(None, "outer", 1), "inner", 0), "now")
    job = job_of(nested(), {"x": [2, 3]})
    run_job(job).save(tmp_path / "t.wbtrace")
    opened = wb.open_trace(tmp_path / "t.wbtrace")
    assert opened.at(at).tolist() == [2**4, 3**4]
    assert opened.inside("outer", 1).inside("inner", 0).recording.scope == at.scope
    assert run_job(job.edited({at: np.float32([1, 10])})).outputs["y"].tolist() == [2, 30]


def test_an_interrupt_inside_a_body_leaves_the_debugger_before_its_node():
    due = [False, True]

    def multiply(a, b):
        if due and due.pop(0):
            raise KeyboardInterrupt
        return a * b

    wb.register("Mul", multiply)
    debugger = wb.debug(power(), {"x": [2, 3]})
    with pytest.raises(KeyboardInterrupt):
        debugger.resume()
    assert debugger.next_node == "repeat"
    debugger.resume()
    assert (debugger.trace.outputs["y"].tolist(), debugger.trace.iterations_inside("repeat")) == ([16, 81], 3)


@settings(max_examples=150)
@given(wirings_and_parts())
def test_a_run_for_outputs_gives_those_of_a_trace(graph):
    job = job_of(graph)
    (outputs, findings), trace = run_for_outputs(job), run_job(job)
    np.testing.assert_equal(outputs, dict(trace.outputs))
    assert findings == [finding for finding in trace.findings if finding.kind != "nonfinite"]


def test_a_run_for_outputs_holds_a_tensor_only_until_its_last_reader():
    held = []
    chain = from_text(" ".join(f"t{n + 1} = Mul(t{n}, t0)" for n in range(9)), "(float[9] t0) => (float[9] t9)")
    Engine.of(job_of(chain), None, lambda _, run: held.append([name for name, _ in run.values]), ["t2"]).finished()
    assert held[-1] == ["t0", "t2", "t8"]
    assert list(run_for_outputs(job_of(chain), also=["t2"])[0]) == ["t2", "t9"]
    loop = Engine.of(job_of(power(9), {"x": [1, 2]}), None).finished()
    assert (loop.load(("y", 0)).tolist(), loop.inside) == ([1, 1024], {})


@pytest.mark.parametrize("steps_back", range(6))
def test_an_edit_further_up_discards_another_wherever_the_debugger_stands(steps_back):
    debugger = wb.debug(diamond(), {"x": [1, 2]})
    debugger.run_to("add")
    debugger.set_value("b", [10, 20])
    debugger.resume()
    for _ in range(steps_back):
        debugger.step_back()
    debugger.set_value("a", [0, 0])
    debugger.resume()
    assert (debugger.trace.outputs["add"].tolist(), debugger.trace.edited) == ([-1, -1], ("a",))


def test_the_gradient_uses_a_value_that_was_set_in_place_of_a_nan():
    debugger = wb.debug(from_text("[root] y = Sqrt(x)", "(float[2] x) => (float[2] y)"), {"x": [-1, 16]}, True)
    debugger.step()
    debugger.set_value("y", [2, 100])
    debugger.resume()
    assert debugger.trace.findings == []
    assert debugger.trace.grad("x").tolist() == [1 / 4, 1 / 8]


DROP = "r = Constant<value_float=0.5>()  t = Constant<value=bool {1}>()  b = Dropout(a, r, t)"


@pytest.mark.parametrize(
    "call",
    ["f.drop(x)", f"If(yes) <then_branch = t () => (b) {{ a = Identity(x) {DROP} }}, else_branch = e () => (x) {{}}>"],
)
def test_two_bodies_that_are_alike_draw_apart_and_each_gradient_has_its_own_mask(call):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 18, "f" : 1]>
        g (float[64] x) => (float[64] y, float[64] z) <bool yes = {{1}}> {{ y = {call}  z = {call} }}
        <domain: "f", opset_import: ["" : 18]> drop (a) => (b) {{ {DROP} }}""")
    graph = wb.load(model)
    trace = wb.run(graph, {"x": np.ones(64)}, backward={"y": 1, "z": 10})
    y, z = trace.outputs.values()
    assert 16 < np.count_nonzero(y != z) < 48
    assert trace.grad("x").tolist() == (y + 10 * z).tolist()
    assert wb.run(graph, {"x": np.ones(64)}).outputs["z"].tolist() == z.tolist()


@pytest.mark.parametrize("salt", ["", "7"])
def test_a_random_node_in_a_builders_loop_draws_anew_and_so_does_its_gradient(salt):
    b = wb.Builder()
    rows = b.stack(b.Dropout(b.pop(b.input("x", (3, 64))), np.float32(0.5), np.bool_(True)), count=3)
    graph, ones = b.build(y=rows), {"x": np.ones((3, 64))}
    trace = run_job(replace(job_of(graph, ones, True), salt=salt))
    assert len({tuple(row) for row in trace.outputs["y"].tolist()}) == 3
    assert trace.grad("x").tolist() == trace.outputs["y"].tolist()
    gradients = wb.differentiate(graph)
    flat = run_job(replace(job_of(gradients.graph, ones), salt=salt))
    assert flat.value(gradients.gradient_of("x").tensor).tolist() == flat.outputs["y"].tolist()
