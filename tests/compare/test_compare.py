import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.support.examples import LOOP_INPUTS, cnn, from_text, mlp, rnn, running_sum, without_its_source
from tests.support.faults import with_node, with_weight
from tests.support.oracles import as_onnx, onnxruntime_tensors
from tests.support.training import DROPOUT_INSIDE, dropout_inside

X = {"x": np.random.default_rng(1).normal(size=(4, 6)).astype(np.float32)}


def dump(graph=None, inputs=X):
    return onnxruntime_tensors(as_onnx(graph or mlp()), inputs)


def statuses(comparison):
    return {row.tensor: row.status for row in comparison.rows}


def reasons(comparison):
    return {skipped.tensor: skipped.reason for skipped in comparison.skipped}


@pytest.mark.parametrize("graph", [mlp(), cnn(), mlp("float16"), cnn("float16")], ids=["mlp", "cnn", "mlp16", "cnn16"])
def test_a_healthy_model_agrees_with_onnxruntime_at_every_node(graph):
    comparison = wb.compare(graph, "onnxruntime")
    assert (comparison.ok, comparison.culprit, comparison.skipped) == (True, None, ())
    assert [row.node for row in comparison.rows] == [node.name for node in graph.nodes]


def test_a_wrong_kernel_is_the_one_culprit():
    wb.register("Relu", kernel=lambda x: np.maximum(x, 0.01 * x))
    comparison = wb.compare(mlp(), "onnxruntime", X)
    assert (comparison.ok, comparison.culprit, comparison.suspects) == (False, "relu1", ())
    found = statuses(comparison)
    assert [found[name] for name in ("fc1", "relu1", "fc2", "relu2")] == ["agrees", "differs", "inherited", "differs"]
    inherits = next(row for row in comparison.rows if row.tensor == "fc2")
    assert inherits.isolated.relative < 1e-6 < 1e-3 < inherits.accumulated.relative
    ours, theirs = comparison.arrays(comparison.first)
    np.testing.assert_array_equal(theirs, dump()["relu1"])
    assert ours[comparison.first.isolated.index] == comparison.first.isolated.value < 0
    assert 'the culprit is Relu "relu1"' in repr(comparison)
    assert len(repr(comparison).splitlines()) <= 6


@pytest.mark.parametrize(
    ("fault", "culprit", "hint"),
    [
        (lambda g: with_node(g, "fc1", attributes={"alpha": 1.01}), "fc1", "attribute alpha is 1.01"),
        (lambda g: with_node(g, "loss", op="Identity"), "loss", 'comes from Neg "loss"'),
        (lambda g: with_weight(g, "w2", lambda w: w + 0.01 * (np.arange(64).reshape(8, 8) == 9)), "fc2", "at [1, 1]"),
        (lambda g: with_node(g, "fc2", inputs=("fc1", "w2", "b2")), "fc2", ""),
    ],
)
@pytest.mark.parametrize("form", ["graph", "trace", "onnx file", "trace file", "mapping", "tensor file"])
def test_every_kind_of_reference_finds_the_fault(fault, culprit, hint, form, tmp_path):
    trace = wb.run(mlp(), X)
    wb.save(mlp(), tmp_path / "m.onnx")
    trace.save(tmp_path / "t.wbtrace")
    np.savez(tmp_path / "d.npz", **dump(), **X)
    reference, inputs = {
        "graph": (mlp(), X),
        "trace": (trace, None),
        "onnx file": (str(tmp_path / "m.onnx"), X),
        "trace file": (tmp_path / "t.wbtrace", None),
        "mapping": (dump(), X),
        "tensor file": (tmp_path / "d.npz", None),
    }[form]
    assert wb.compare(mlp(), reference, inputs).ok
    comparison = wb.compare(fault(mlp()), reference, inputs)
    assert [row.node for row in comparison.rows if row.status == "differs"] == [culprit] == [comparison.culprit]
    assert form in ("mapping", "tensor file") or hint in repr(comparison)


def test_an_error_does_not_excuse_one_in_the_next_node():
    faulty = with_node(with_node(mlp(), "fc1", attributes={"alpha": 2.0}), "relu1", op="LeakyRelu")
    assert [row.node for row in wb.compare(faulty, mlp(), X).rows if row.status == "differs"] == ["fc1", "relu1"]


def test_a_saved_trace_as_the_subject(tmp_path):
    wb.run(with_node(mlp(), "relu1", op="Abs"), X).save(tmp_path / "t.wbtrace")
    comparison = wb.compare(wb.open_trace(tmp_path / "t.wbtrace"), mlp())
    assert [row.node for row in comparison.rows if row.status == "differs"] == ["relu1"]


def test_a_partial_dump_names_the_unchecked_nodes_too():
    some = {name: array for name, array in dump().items() if name in ("fc1", "relu2", "loss")}
    comparison = wb.compare(with_node(mlp(), "relu1", op="Abs"), some, X)
    assert (comparison.culprit, comparison.suspects) == ("relu2", ("relu1", "fc2"))
    assert statuses(comparison) == {"fc1": "agrees", "relu2": "differs", "loss": "inherited"}
    assert reasons(comparison)["relu1"] == "the reference does not hold it"
    assert len(comparison.rows) + len(comparison.skipped) == len(mlp().nodes)
    with pytest.raises(wb.WorkbenchError, match="does not hold it"):
        comparison.arrays("relu1")


@pytest.mark.parametrize("reference", [{}, {"fc_1": np.zeros(3)}, X, {"w1": mlp().weights["w1"]}])
def test_comparing_nothing_is_not_ok(reference):
    comparison = wb.compare(mlp(), reference, X)
    assert (comparison.ok, comparison.culprit) == (False, None)
    assert "Nothing was compared" in repr(comparison)
    assert "fc_1" not in reference or 'Did you mean "fc1"' in repr(comparison)


def test_dumps_as_runtimes_write_them(tmp_path):
    arrays = dump()
    odd = {"fc1": arrays["fc1"].ravel(), "fc2": arrays["fc2"].astype(np.float64), "fc3": list(arrays["fc3"])}
    comparison = wb.compare(mlp(), {**odd, "loss": arrays["loss"].reshape(1, 1), "relu1": np.zeros((4, 8), np.int8)}, X)
    assert (comparison.ok, len(comparison.rows)) == (True, 4)
    assert "scale is not known" in reasons(comparison)["relu1"]
    assert wb.compare(mlp(), arrays["loss"], X).ok
    transposed = wb.compare(mlp(), {**arrays, "fc1": arrays["fc1"].T}, X)
    assert transposed.ok
    assert 'Transposed 1 tensor of the reference to fit, such as "fc1" from 8×4 to 4×8' in repr(transposed)
    assert "is 4×8, and the reference's is 8×4" in repr(wb.compare(mlp(), {"fc1": -arrays["fc1"].T}, X))
    onnx.save_tensor(onnx.numpy_helper.from_array(X["x"]), tmp_path / "input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(arrays["loss"]), tmp_path / "output_0.pb")
    assert wb.compare(mlp(), tmp_path).ok


@pytest.mark.parametrize("columns", [3, 4], ids=["broadcasts the wrong way", "cannot broadcast"])
def test_a_dump_does_not_forgive_an_axis_of_size_one_that_matters(columns):
    b = wb.Builder()
    x = b.input("x", (3, columns))
    graph = b.build(b.Sub(x, b.Abs(b.ReduceMean(x, [1], name="mean"), name="size"), name="y"))
    inputs = {"x": X["x"][:3, :columns]}
    arrays, faulty = dump(graph, inputs), with_node(graph, "mean", attributes={"keepdims": 0})
    comparison = wb.compare(faulty, arrays, inputs)
    assert [row.node for row in comparison.rows if row.status == "differs"] == ["mean"]
    flat = wb.compare(with_node(graph, "y", op="Add"), {name: array.ravel() for name, array in arrays.items()}, inputs)
    assert flat.culprit == "y"
    assert 'Reshaped 3 tensors of the reference to fit, such as "mean" from 3 to 3×1' in repr(flat)


def test_the_result_does_not_change_with_the_users_arrays():
    arrays = dump()
    comparison = wb.compare(mlp(), arrays, X)
    arrays["fc1"][:] = 0
    assert comparison.arrays("fc1")[1].any()


@pytest.mark.parametrize("dropped", [(), ("relu1",)])
def test_a_tensor_overwritten_in_place_is_not_wrong(dropped):
    arrays = dump()
    arrays["fc1"] = arrays["relu1"]
    arrays = {name: array for name, array in arrays.items() if name not in dropped}
    comparison = wb.compare(mlp(), arrays, X)
    assert comparison.ok
    assert statuses(comparison)["fc1"] == "overwritten"
    assert 'by Relu "relu1"' in reasons(comparison)["fc1"]
    faulty = wb.compare(with_node(mlp(), "fc1", attributes={"alpha": 2.0}), arrays, X)
    assert "fc1" in (faulty.culprit, *faulty.suspects)


def test_overwriting_through_a_chain_and_a_view():
    b = wb.Builder()
    graph = b.build(
        b.Relu(b.Flatten(b.Neg(b.Sin(b.input("x", (2, 1, 2)), name="sin"), name="neg"), name="f"), name="y")
    )
    inputs = {"x": np.float32([1, -1, 2, -2]).reshape(2, 1, 2)}
    arrays = dump(graph, inputs)
    comparison = wb.compare(graph, {name: arrays["y"].reshape(array.shape) for name, array in arrays.items()}, inputs)
    assert statuses(comparison) == {"sin": "overwritten", "neg": "overwritten", "f": "overwritten", "y": "agrees"}


def test_a_skipped_node_or_a_view_is_no_overwriting():
    arrays = dump()
    assert wb.compare(mlp(), {**arrays, "relu1": arrays["fc1"]}, X).culprit == "relu1"
    graph = from_text("[sin] s = Sin(x)  y = Identity(s)")
    assert wb.compare(graph, {"s": [5.0, 5.0], "y": [5.0, 5.0]}, {"x": [1, 2]}).culprit == "sin"
    graph = from_text("[sin] s = Sin(x)  eps = Constant<value = float {1e-12}>()  y = Add(s, eps)")
    assert wb.compare(graph, {"s": [5.0, 5.0], "y": [5.0, 5.0]}, {"x": [1, 2]}).culprit == "sin"


def fused(after=""):
    text = f"""<ir_version: 8, opset_import: ["" : 17, "com.microsoft": 1]> g (float[2,2] x) => (float[2,2] y)
        {{ [fused] {"f" if after else "y"} = com.microsoft.TransposeMatMul(x, x) {after} }}"""
    return wb.load(onnx.parser.parse_model(text))


def test_onnxruntime_does_not_check_itself():
    comparison = wb.compare(fused("y = Relu(f)"), "onnxruntime")
    assert (comparison.ok, list(statuses(comparison))) == (True, ["y"])
    assert reasons(comparison) == {"f": "onnxruntime ran it on both sides"}
    assert not wb.compare(fused(), "onnxruntime").ok


def test_operators_that_onnxruntime_lacks_are_left_out():
    wb.register("Twice", kernel=lambda x: 2 * x)
    b = wb.Builder()
    graph = b.build(b.Exp(b.Twice(b.Sin(b.input("x", (4,)), name="sin")[1:3], name="twice"), name="exp"))
    comparison = wb.compare(graph, "onnxruntime")
    assert (comparison.status, statuses(comparison)) == ("inconclusive", {"sin": "agrees", "exp": "agrees"})
    assert comparison.problems == ("onnxruntime has no Twice, so it did not run the whole model.",)
    assert reasons(comparison)["twice"] == "onnxruntime has no such operator"


def test_a_graph_that_onnxruntime_refuses_is_not_ok():
    comparison = wb.compare(from_text("y = Tan(x)", "(double[2] x) => (double[2] y)"), "onnxruntime")
    assert not comparison.ok
    assert "onnxruntime cannot run this graph" in repr(comparison)
    comparison = wb.compare(wb.with_precision(cnn(), "bfloat16"), "onnxruntime")
    assert not comparison.ok
    assert "onnxruntime cannot hand bfloat16 to NumPy" in repr(comparison)


def test_a_weight_that_is_fed_goes_to_both_sides():
    inputs = {**X, "w1": np.ones((6, 8))}
    assert wb.compare(mlp(), "onnxruntime", inputs).ok
    assert wb.compare(mlp(), mlp(), inputs).ok
    assert wb.compare(wb.run(mlp(), inputs), mlp()).culprit == "fc1"


def test_different_inputs_blame_no_node():
    comparison = wb.compare(wb.run(mlp(), X), wb.run(mlp()))
    assert (comparison.ok, comparison.culprit, comparison.first.kind) == (False, None, "input")
    assert [row.tensor for row in comparison.rows if row.status == "differs"] == ["x"]
    assert "inputs were generated" in repr(wb.compare(mlp(), dump()))


def test_a_side_that_does_not_finish_is_not_ok():
    broken = with_node(mlp(), "relu2", op="Unheard")
    comparison = wb.compare(broken, mlp(), X)
    assert (comparison.ok, comparison.culprit) == (False, "relu2")
    assert reasons(comparison)["fc3"] == "the subject never computed it"
    assert "The reference has a fault" in repr(wb.compare(mlp(), broken, X))
    assert wb.compare(without_its_source(), "onnxruntime").culprit == "relu0"
    debugger = wb.debug(mlp(), X)
    debugger.step()
    assert "paused" in repr(wb.compare(debugger.trace, mlp()))


def test_a_changed_shape_is_blamed_before_the_failure_that_follows():
    comparison = wb.compare(with_node(cnn(), "conv1", attributes={"pads": (0, 0, 0, 0), "strides": (3, 3)}), cnn())
    assert [row.node for row in comparison.rows if row.status == "differs"] == ["conv1"]


def test_an_edited_value_is_the_difference():
    debugger = wb.debug(mlp(), X)
    debugger.step()
    debugger.step()
    debugger.set_value("relu1", np.ones((4, 8)))
    debugger.resume()
    assert wb.compare(debugger.trace, "onnxruntime").culprit == "relu1"


def test_nan_on_both_sides_agrees_and_is_shown():
    graph = from_text("[root] y = Sqrt(x)")
    comparison = wb.compare(graph, "onnxruntime", {"x": [-1, 4]})
    assert comparison.ok
    assert 'Sqrt "root" made NaN' in repr(comparison)
    assert wb.compare(graph, {"y": [0.0, 2.0]}, {"x": [-1, 4]}).culprit == "root"
    assert wb.compare(graph, {"y": [np.nan, 2.0]}, {"x": [1, 4]}).culprit == "root"


def test_random_numbers_are_skipped_and_what_follows_is_checked():
    graph = from_text("r = RandomNormalLike(x)  [add] y = Add(x, r)")
    comparison = wb.compare(graph, "onnxruntime")
    assert (comparison.status, reasons(comparison)) == ("inconclusive", {"r": "it depends on random numbers"})
    assert wb.compare(with_node(graph, "add", op="Sub"), {"r": [1.0, 1.0], "y": [2.0, 2.0]}, [1, 1]).culprit == "add"


@pytest.mark.parametrize("name", DROPOUT_INSIDE)
def test_random_numbers_inside_a_body_are_skipped_only_if_they_were_drawn(name):
    reference = {"y": np.tile(np.float32([0, 2]), 8), "loss": np.float32([16])}
    comparison = wb.compare(dropout_inside(name), reference)
    assert (comparison.status, reasons(comparison)) == ("inconclusive", {"y": "it depends on random numbers"})
    comparison = wb.compare(dropout_inside(name, training=False), reference)
    assert (comparison.status, comparison.first.tensor) == ("differs", "y")


def test_an_operator_is_not_excused_for_having_random_in_its_name():
    wb.register("RandomForest", kernel=lambda x: x)
    b = wb.Builder()
    graph = b.build(b.Neg(b.RandomForest(b.input("x", (2,)), name="forest"), name="y"))
    assert wb.compare(graph, {"forest": [5.0, 5.0], "y": [-5.0, -5.0]}, [1, 1]).culprit == "forest"


def test_a_dump_may_hold_one_tensor_with_a_nan_under_two_names():
    graph, root = from_text("[root] y = Sqrt(x)"), np.float32([np.nan, 2])
    assert wb.compare(graph, {"root": root, "y": root}, [-1, 4]).ok


def test_each_turn_of_a_loop():
    assert wb.compare(running_sum(), running_sum(), LOOP_INPUTS).ok
    comparison = wb.compare(with_weight(rnn(), "u", lambda u: u * 2), rnn())
    assert comparison.culprit == rnn().readers["u"][0].name
    first = wb.compare(with_node(running_sum(), "add", op="Max"), running_sum(), LOOP_INPUTS).first
    assert (first.node, first.turn) == ("add", 1)


def test_gradients_are_compared_when_a_trace_has_them():
    reference = wb.run(mlp(), X, backward={"loss": 3.0})
    healthy = wb.compare(mlp(), reference)
    assert healthy.ok
    assert {row.tensor for row in healthy.rows if row.kind == "weight gradient"} == set(mlp().parameters)
    wb.register("Relu", gradient=lambda dy, x: dy)
    first = wb.compare(mlp(), reference).first
    assert (first.node, first.tensor, first.phase, first.kind) == ("relu2", "fc2", "backward", "input gradient")


def test_the_reader_whose_part_of_a_summed_gradient_is_wrong():
    graph = from_text("[sin] s = Sin(x)  [tanh] t = Tanh(x)  y = Add(s, t)")
    reference = wb.run(graph, backward=True)
    for op in ("Sin", "Tanh"):
        wb.register(op, gradient=lambda dy, x: dy)
        assert wb.compare(graph, reference).first.node == op.lower()
        wb.unregister(op)


def test_the_same_verdict_when_tensors_go_to_disk():
    faulty, inputs = with_node(cnn(), "norm", attributes={"epsilon": 0.1}), None
    expected = wb.compare(faulty, cnn(), inputs).to_dict()
    assert wb.compare(faulty, cnn(), inputs, limits=wb.Limits(memory_bytes=0)).to_dict() == expected


def test_json_and_the_assertion():
    faulty = with_node(mlp(), "relu1", op="Log")
    plain = json.loads(json.dumps(wb.compare(faulty, mlp(), X).to_dict(), allow_nan=False))
    assert (plain["ok"], plain["culprit"], plain["first"]["isolated"]["value"]) == (False, "relu1", "NaN")
    assert plain["rows"][0]["phase"] == "forward"
    wb.assert_agrees(mlp(), "onnxruntime")
    with pytest.raises(AssertionError, match='the culprit is Log "relu1"'):
        wb.assert_agrees(faulty, mlp(), X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.compare("model.onnx", "onnxruntime"), "model.onnx"),
        (lambda: wb.compare("openvino", "onnxruntime"), "needs a model"),
        (lambda: wb.compare(mlp(), lambda inputs: None), "returned None"),
        (lambda: wb.compare(mlp(), "tensorrt"), "The runtimes to name"),
        (lambda: wb.compare(mlp(), "absent.npz"), "Cannot read"),
        (lambda: wb.compare(mlp(), None), "not NoneType"),
        (lambda: wb.compare(mlp(), {3: [1.0]}), "the key 3"),
        (lambda: wb.compare(mlp(), {"fc1": None}), "fc1"),
        (lambda: wb.compare(mlp(), {"fc1": {"values": [1.0]}}), "Python objects"),
        (lambda: wb.compare(wb.run(mlp()), mlp(), X), "its own inputs"),
        (lambda: wb.compare(mlp(), mlp()).worst(-1), "how many rows"),
        (lambda: wb.compare(mlp(), mlp(), tolerance=-1), "tolerance must be"),
        (lambda: wb.compare(mlp(), replace(mlp(), inputs=("a", "b"))), "different inputs"),
    ],
)
def test_a_wrong_call(call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call()


def test_an_infinite_tolerance_is_refused_since_it_would_pass_any_shape():
    with pytest.raises(wb.WorkbenchError, match="finite"):
        wb.compare(mlp(), mlp(), tolerance=np.inf)


def test_the_verdict_says_that_the_sides_drew_other_numbers():
    comparison = wb.compare(from_text("n = RandomNormalLike(x)  y = Add(x, n)"), "onnxruntime")
    assert comparison.status == "inconclusive"
    assert 'No node differs, but "y" comes of other random numbers on each side' in repr(comparison)
