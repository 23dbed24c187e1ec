import math
from itertools import pairwise

import numpy as np
import onnx
import pytest
from hypothesis import given, settings

import workbench as wb
from tests.support.examples import cnn, from_text, mlp, only_finding, relu_sqrt_relu, rnn, without_its_source
from tests.support.oracles import as_onnx, onnxruntime_tensors
from tests.support.random_graphs import wirings
from workbench.planning.placement import profiling


def flat(name, seconds, ops, dtype="float32", **traits):
    """A backend on which each of these operators takes the same time, broadcast or not."""
    costs = {(op, dtype, broadcast): {1: seconds} for op in ops.split() for broadcast in (False, True)}
    return wb.Backend(name, costs=costs, **traits)


def preferring_onnxruntime(graph, inputs=None, backward=False):
    measured = wb.CostTable.measure(graph, inputs, backward, backends=["numpy"])["numpy"]
    backends = [
        wb.Backend(name, costs={key: {1: seconds} for key in measured.costs})
        for name, seconds in (("numpy", 1000), ("onnxruntime", 1))
    ]
    return wb.place(graph, backends, inputs, backward=backward)


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul"])
@pytest.mark.parametrize("other", [(3,), (), (2, 1)])
def test_a_backend_without_broadcasting_never_gets_a_broadcast(op, other):
    b = wb.Builder()
    x = b.input("x", (2, 3))
    graph = b.build(b.op(op, b.op(op, x, x, name="plain"), b.input("y", other), name="stretched"))
    placement = wb.place(graph, [flat("cpu", 100, op), flat("npu", 1, op, broadcasts=False)])
    assert {task: slot.backend for task, slot in placement.slots.items()} == {"plain": "npu", "stretched": "cpu"}
    assert placement.why("stretched").offers[1].reason.startswith("it does not broadcast, and the operands are 2×3 and")


def test_the_gradient_of_a_broadcast_counts_as_one():
    b = wb.Builder()
    graph = b.build(b.Add(b.input("x", (2, 3)), b.input("y", (3,)), name="add"))
    backends = [flat("cpu", 100, "Add AddGrad Seed"), flat("npu", 1, "Add AddGrad", broadcasts=False)]
    assert wb.place(graph, backends, backward=True).slots["add.grad"].backend == "cpu"


def test_a_timing_for_plain_add_is_none_for_a_broadcast():
    b = wb.Builder()
    graph = b.build(b.Add(b.input("x", (2, 3)), 1.0, name="add"))
    placement = wb.place(graph, [wb.Backend("npu", costs={("Add", "float32"): {64: 1}})])
    assert "npu refuses (it has no timing for broadcast Add on float32)" in only_finding(placement).message


def test_a_node_that_no_backend_supports_is_a_finding_with_every_reason():
    b = wb.Builder()
    graph = b.build(b.Relu(b.Exp(b.input("x", (1, 2, 3)), name="exp"), name="relu"))
    backends = [
        flat("a", 1, "Exp Relu", operators=["Relu"]),
        flat("b", 1, "Exp Relu", dtypes=["int8"]),
        flat("c", 1, "Exp Relu", max_rank=2),
        flat("d", 1, "Relu"),
    ]
    with pytest.warns(wb.WorkbenchWarning, match="No backend takes"):
        placement = wb.place(graph, backends)
    finding = only_finding(placement)
    assert (finding.kind, finding.severity, finding.node, finding.waiting) == ("unsupported", "error", "exp", ("relu",))
    assert (
        "a refuses (it has no Exp); b refuses (it does not take float32); "
        "c refuses (it takes ranks up to 2, and a tensor has rank 3); d refuses (it has no timing for Exp on float32)"
    ) in finding.message
    assert not placement.ok and placement.makespan == math.inf and "not complete" in repr(placement)
    with pytest.raises(wb.WorkbenchError, match="cannot be run"):
        placement.run()


def test_an_operator_without_a_kernel_is_one_finding():
    graph = from_text("h = Relu(x) y = Frobnicate(h)")
    finding = wb.place(graph).findings[0]
    assert finding.kind == "unsupported" and "Frobnicate" in finding.message


def test_a_fault_in_the_model_is_a_finding():
    b = wb.Builder()
    broken = b.build(b.MatMul(b.Relu(b.input("x", (2, 3))), np.ones((4, 5), "f"), name="fc"))
    for graph, kind in ((broken, "shape"), (without_its_source(), "stall")):
        placement = wb.place(graph)
        assert not placement.ok and placement.makespan == math.inf and placement.findings[0].kind == kind


def test_shapes_and_indices_do_not_count_as_dtypes():
    b = wb.Builder()
    graph = b.build(b.Gather(b.Reshape(b.input("x", (2, 3)), [6]), [0, 1]))
    assert wb.place(graph, [flat("npu", 1, "Reshape Gather", dtypes=["float32"])]).makespan == 2


def test_a_constant_node_is_a_weight():
    placement = wb.place(relu_sqrt_relu(), [flat("npu", 1, "Relu Sqrt")])
    assert list(placement.slots) == ["relu0", "sqrt0", "relu1"] and placement.makespan == 3
    assert wb.plan_memory(placement.graph, placement=placement).check().ok
    with pytest.raises(wb.WorkbenchError, match="like a weight"):
        placement.why("source")


def test_transfers_take_latency_and_bandwidth_and_a_tensor_is_sent_once():
    b = wb.Builder()
    h = b.Exp(b.input("x", (25,)), name="exp")
    graph = b.build(b.Add(b.Relu(h, name="relu"), h, name="add"))
    placement = wb.place(graph, [flat("cpu", 1, "Exp"), flat("npu", 2, "Relu Add", latency=3, bandwidth=10)])
    assert [slot[:3] for slot in placement.slots.values()] == [("cpu", 0, 1), ("npu", 14, 16), ("npu", 16, 18)]
    assert placement.transfers == (
        ("exp", "relu", "cpu", "npu", 1, 14, "exp", 100),
        ("add", None, "npu", None, 18, 31, "add", 100),
    )
    assert placement.makespan == 31


def test_a_faster_backend_loses_when_it_is_too_far_away():
    b = wb.Builder()
    graph = b.build(b.Relu(b.input("x", (4,)), name="relu"))
    for latency, winner in ((1, "npu"), (20, "cpu")):
        placement = wb.place(graph, [flat("cpu", 10, "Relu"), flat("npu", 1, "Relu", latency=latency)])
        assert placement.slots["relu"].backend == winner


def test_simulated_times_are_labelled():
    measured = wb.place(mlp())
    assert not measured.simulated and "simulated" not in f"{measured!r} {measured.events[0]}"
    mixed = wb.place(mlp(), ["numpy", flat("npu", 1e-9, "Gemm")])
    assert mixed.simulated and "(simulated)" in repr(mixed)
    assert mixed.slots["fc1"].simulated and not mixed.slots["relu1"].simulated
    assert [str(offer).endswith("(simulated)") for offer in mixed.why("fc1").offers] == [False, True]


def test_the_times_of_a_graph_are_written_with_their_unit():
    b = wb.Builder("one")
    graph = b.build(b.Relu(b.input("x", (2,)), name="relu"))
    placement = wb.place(graph, wb.Backend("npu", costs={("Relu", "float32"): {16: 2e-5}}))
    assert "makespan 20 µs (simulated)" in repr(placement)
    assert "(rank 20 µs) goes to npu: npu would finish at 20 µs (simulated)" in str(placement.why("relu"))


def test_a_saved_table_gives_the_same_placement(tmp_path):
    graph = cnn()
    first = wb.place(graph)
    first.costs.save(tmp_path / "costs.txt")
    assert wb.place(graph, str(tmp_path / "costs.txt")).slots == first.slots


@pytest.mark.parametrize("make", [mlp, cnn, rnn])
def test_a_placement_runs_on_its_backends_with_the_same_results(make):
    graph = make()
    placement = preferring_onnxruntime(graph, backward=True)
    trace, plain = placement.run(), wb.run(graph, backward=True)
    assert trace.ok and {slot.backend for slot in placement.slots.values()} == {"numpy", "onnxruntime"}
    for slot in placement.slots.values():
        assert (trace.kernels(slot.node)[0].kernel == "onnxruntime") == (slot.backend == "onnxruntime")
    for name in graph.outputs:
        np.testing.assert_allclose(trace.outputs[name], plain.outputs[name], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(trace.grad("x"), plain.grad("x"), rtol=1e-4, atol=1e-6)


def test_a_placement_runs_on_other_inputs_of_the_same_shapes():
    b = wb.Builder()
    graph = b.build(b.Softmax(b.Tanh(b.input("x", ("N", 3))), name="y"))
    placement, x = preferring_onnxruntime(graph, np.zeros((2, 3))), np.arange(6, dtype="f").reshape(2, 3)
    assert np.array_equal(placement.run(x).outputs["y"], onnxruntime_tensors(as_onnx(graph), {"x": x})["y"])
    with pytest.raises(wb.WorkbenchError, match='made for "x" as 2×3, not 5×3'):
        placement.run(np.zeros((5, 3)))
    assert placement.run({}).findings[0].kind == "stall"


def test_onnxruntime_refuses_what_would_change_the_results():
    wb.register("Relu", kernel=lambda x: x + 1)
    b = wb.Builder()
    x = b.Relu(b.input("x", (50,)), name="mine")
    dropped = b.Dropout(x, np.float32(0.5), np.bool_(True), name="dropout")
    graph = b.build(y=dropped + b.RandomNormalLike(x, name="noise"))
    placement = preferring_onnxruntime(graph)
    assert "wb.register" in placement.why("mine").offers[1].reason
    assert all("random numbers" in placement.why(node).offers[1].reason for node in ("dropout", "noise"))
    assert np.array_equal(placement.run().outputs["y"], wb.run(graph).outputs["y"])


def test_branches_and_functions_run_on_onnxruntime():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        g (float[2] x, bool c) => (float[2] y) {
            h = local.Twice(x)
            y = If(c) <then_branch = a () => (float[2] t) { t = Neg(h) },
                       else_branch = b () => (float[2] e) { e = Abs(x) }>
        }
        <domain: "local", opset_import: ["" : 17]> Twice (p) => (q) { q = Add(p, p) }
    """)
    placement = preferring_onnxruntime(wb.load(model), {"x": [1, -2], "c": True})
    assert [slot.backend for slot in placement.slots.values()] == ["onnxruntime"] * 2
    assert placement.run().outputs["y"].tolist() == [-2, 4]
    assert placement.run({"x": [1, -2], "c": False}).outputs["y"].tolist() == [1, 2]
    both = preferring_onnxruntime(placement.graph, {"x": [1, -2], "c": True}, backward=True)
    assert both.run().grad("x").tolist() == [-2, -2]
    assert wb.plan_memory(both.graph, placement=both).check().outputs["d(x)"].tolist() == [-2, -2]


def test_a_failure_on_onnxruntime_is_a_finding():
    b = wb.Builder()
    graph = b.build(b.Gather(b.input("x", (3,)), b.input("i", (1,), "int64"), name="pick"))
    finding = preferring_onnxruntime(graph, {"x": [1, 2, 3], "i": [0]}).run({"x": [1, 2, 3], "i": [7]}).findings[0]
    assert (finding.kind, finding.node) == ("kernel", "pick") and "failed on onnxruntime" in finding.message


def test_without_onnxruntime_there_is_one_real_backend(monkeypatch):
    monkeypatch.setattr(profiling, "has_onnxruntime", lambda: False)
    assert wb.place(mlp()).backends == ("numpy",)
    with pytest.raises(wb.WorkbenchError, match="pip install onnxruntime"):
        wb.place(mlp(), ["onnxruntime"])


@pytest.mark.parametrize(
    ("backends", "message"),
    [
        ([], "no backend to place"),
        (["gpu"], "the real backends are"),
        (["numpy", "numpy"], "Two backends"),
        ({"x": np.ones((4, 6))}, "The inputs come third"),
        ("absent.json", "No such file"),
    ],
)
def test_wrong_backends_are_refused(backends, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.place(mlp(), backends)


@settings(max_examples=60)
@given(wirings())
def test_placements_of_random_graphs_are_valid(graph):
    ops = "Tanh Add Mul Pop Memorize Stack ReduceSum"
    backends = [flat("cpu", 3, ops, "float64"), flat("npu", 1, "Add Mul Tanh", "float64", latency=0.5)]
    placement, plain = wb.place(graph, backends), wb.run(graph)
    assert placement.ok == (not any(isinstance(event, wb.events.Stalled) for event in plain.events))
    slots = placement.slots
    for backend in placement.backends:
        lane = sorted((slot.start, slot.finish) for slot in slots.values() if slot.backend == backend)
        assert all(a[1] <= b[0] for a, b in pairwise(lane))
    for parent, child in placement.dependencies:
        assert slots[child].start >= slots[parent].finish + 0.5 * (slots[parent].backend != slots[child].backend)
    if placement.ok:
        assert {slot.node for slot in slots.values()} == set(plain.order("forward"))
        assert all(np.array_equal(value, plain.outputs[name]) for name, value in placement.run().outputs.items())


def test_a_real_backend_without_costs_is_measured_and_keeps_its_limits():
    b = wb.Builder()
    graph = b.build(b.Add(b.Relu(b.input("x", (2, 3)), name="relu"), 1, name="add"))
    placement = wb.place(graph, [wb.Backend("numpy", broadcasts=False), wb.Backend("onnxruntime", operators=["Add"])])
    assert {name: slot.backend for name, slot in placement.slots.items()} == {"relu": "numpy", "add": "onnxruntime"}
    assert not placement.simulated


def test_a_backend_needs_the_operators_inside_a_branch():
    branches = "then_branch = t () => (a) { a = Sin(x) }, else_branch = e () => (b) { b = Neg(x) }"
    graph = from_text(f"[pick] y = If(c) <{branches}>", "(bool c, float[2] x) => (float[2] y)")
    costs = {("If", "bool"): {1: 1e-9}}
    lacking, able = (
        wb.Backend(name, costs=costs, operators=["If", *ops]) for name, ops in [("a", ["Sin"]), ("b", ["Sin", "Neg"])]
    )
    decision = wb.place(graph, [lacking, able]).why("pick")
    assert decision.backend == "b" and "it has no Neg" in decision.describe()
