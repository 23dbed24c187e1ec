"""Broken models that must not agree, and faults that must not be laid at the wrong node."""

import gc
import pickle
import re
import weakref

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.compare.test_matching import quantised_by_onnxruntime, renamed
from tests.support.examples import cnn, from_text, mlp
from tests.support.faults import with_node, with_weight
from tests.support.oracles import as_onnx, onnxruntime_tensors

RANDOM = np.random.default_rng(0)
X = {"x": RANDOM.normal(size=(4, 6)).astype(np.float32)}
IMAGE = {"x": RANDOM.uniform(size=(2, 3, 5, 4)).astype(np.float32)}


@pytest.fixture(autouse=True)
def _draw_alike_in_any_order_of_the_tests():
    RANDOM.bit_generator.state = np.random.default_rng(1).bit_generator.state


def parsed(text, opsets='"" : 17'):
    return wb.load(onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{opsets}]> {text}"))


def region(comparison):
    return {comparison.culprit, *comparison.suspects}


def headline(comparison):
    return repr(comparison).partition("\n")[0].partition(": ")[2]


# Inputs that would show a fault.


def test_generated_inputs_have_both_signs():
    comparison = wb.compare(*(from_text(f"[act] y = LeakyRelu<alpha = {alpha}>(x)") for alpha in (0.5, 0.01)))
    assert (comparison.status, comparison.culprit, comparison.trace.generated) == ("differs", "act", ("x",))
    assert "They differ on generated inputs of both signs" in repr(comparison)


def attention(masked=True, has_mask=True, blanked=False):
    b = wb.Builder()
    x = b.input("x", ("batch", "tokens", 5))
    scores = b.MatMul(x, b.Transpose(x, perm=[0, 2, 1]), name="scores")
    mask = b.Cast(b.input("attention_mask", ("batch", "tokens"), "int64"), to="float32") if has_mask else None
    if masked:
        scores = b.Add(scores, b.Unsqueeze((mask - 1) * 1e4, [1]), name="hide")
    y = b.MatMul(b.Softmax(scores, name="weights"), x, name="mixed")
    return b.build(b.Tanh(y * b.Unsqueeze(mask, [2]) if blanked else y, name="y"))


@pytest.mark.parametrize("has_mask", [True, False], ids=["unused", "gone"])
def test_generated_inputs_have_a_padded_mask(has_mask):
    comparison = wb.compare(attention(masked=False, has_mask=has_mask), attention())
    assert (comparison.status, comparison.culprit) == ("differs", "weights")
    assert "with a padded mask" in repr(comparison)


def test_padded_positions_do_not_count_and_what_was_tried_is_said():
    comparison = wb.compare(attention(blanked=True), attention())
    assert comparison.ok, comparison
    assert all(words in comparison.notes[-1] for words in ("both signs", "padded mask", "tokens = "))


def test_a_length_that_is_baked_in():
    def model(shape):
        b = wb.Builder()
        return b.build(b.Neg(b.Reshape(b.Sin(b.input("x", (1, "tokens", 4))), shape, name="heads"), name="y"))

    length = wb.run(model([1, -1, 2, 2])).inputs["x"].shape[1]
    comparison = wb.compare(model([1, length, 2, 2]), lambda inputs: -np.sin(inputs["x"]).reshape(1, -1, 2, 2))
    assert (comparison.status, comparison.culprit) == ("differs", "heads")
    assert "tokens = " in repr(comparison)


def test_a_row_that_changes_with_the_others_is_traced_to_the_node_that_mixes_them():
    graph = from_text(
        "a = Sin(x)  t = Transpose(a)  [mix] s = Softmax<axis = 1>(t)  u = Transpose(s)  y = Neg(u)",
        "(float[batch, 6] x) => (float[batch, 6] y)",
    )

    def row_by_row(inputs):
        return np.concatenate([wb.run(graph, row[None]).outputs["y"] for row in inputs["x"]])

    comparison = wb.compare(graph, row_by_row, X)
    assert (comparison.status, comparison.culprit, comparison.suspects) == ("differs", "mix", ())
    assert 'Softmax "mix" makes a row of the batch depend on the other rows' in repr(wb.compare(graph, graph))
    assert "other rows" not in repr(wb.compare(with_node(graph, "mix", attributes={"axis": 0}), graph, X))


# Too little evidence.


def test_random_numbers_on_one_side_excuse_nothing():
    def model(training, gain):
        b = wb.Builder()
        h = b.MatMul(b.input("x", (4, 6)), b.parameter("w", np.eye(6, dtype="float32")), name="first")
        h = b.Dropout(h, np.float32(0.5), True, name="drop") if training else h
        return b.build(b.MatMul(h, b.parameter("v", gain * np.ones((6, 3), "float32")), name="y"))

    comparison = wb.compare(model(True, 50), model(False, 1), X)
    assert (comparison.status, region(comparison)) == ("differs", {"drop", "y"})
    assert "the reference draws none" in repr(comparison)
    assert wb.compare(model(False, 50), model(True, 1), X).status == "differs"


def test_a_dump_must_hold_every_output():
    arrays = onnxruntime_tensors(as_onnx(mlp()), X)
    loss = arrays.pop("loss")
    for name in ("", "cost"):
        comparison = wb.compare(mlp(), arrays | ({name: loss + 1} if name else {}), X)
        assert (comparison.status, comparison.ok, comparison.culprit) == ("inconclusive", False, None)
        assert 'The output "loss" was not compared' in comparison.problems[0]
    assert wb.compare(mlp(), arrays | {"loss:0": loss + 1}, X).culprit == "loss"
    assert wb.compare(mlp(), arrays | {"cost": loss}, X).ok


def test_a_dump_with_names_of_its_own_is_aligned_by_values():
    arrays = onnxruntime_tensors(as_onnx(mlp()), X)
    dump = {name if name == "loss" else f"layer {at}": array for at, (name, array) in enumerate(arrays.items())}
    comparison = wb.compare(with_weight(mlp(), "w2", np.negative), dump, X)
    assert (comparison.culprit, comparison.suspects) == ("fc2", ())


def test_outputs_that_onnxruntime_computed_on_both_sides_prove_nothing():
    text = "g (float[2,2] x) => (float[2,2] y) { s = Sin(x)  y = com.microsoft.TransposeMatMul(s, s) }"
    comparison = wb.compare(parsed(text, '"" : 17, "com.microsoft": 1'), "onnxruntime")
    assert comparison.status == "inconclusive"


def test_an_output_that_was_overwritten_in_place_is_wrong():
    graph = from_text("[fc] h = Sub(x, x2)  y = Relu(h)", "(float[2] x, float[2] x2) => (float[2] h, float[2] y)")
    comparison = wb.compare(graph, {"h": [1.0, 0.0], "y": [1.0, 0.0]}, {"x": [2, 1], "x2": [1, 2]})
    assert (comparison.status, comparison.first.tensor) == ("differs", "h")
    assert "overwritten in place by Relu" in repr(comparison)


def test_nan_throughout_is_no_agreement():
    assert wb.compare(from_text("y = Sqrt(x)"), from_text("y = Log(x)"), [-1, -2]).status == "inconclusive"


def test_gradients_that_the_reference_does_not_have():
    assert wb.compare(mlp(), "onnxruntime", X, backward=True).status == "inconclusive"
    comparison = wb.compare(mlp(), renamed(mlp(), lambda name: f"other/{name}"), X, backward=True)
    assert comparison.ok
    assert {"w1", "w2", "w3", "x"} <= {row.tensor for row in comparison.rows if row.phase == "backward"}


# Every part, and no bias.


def detector():
    b = wb.Builder()
    x = b.input("x", (1, 4, 50))
    return b.build(b.Concat(b.Sigmoid(x) * np.float32(640), b.Sigmoid(-x), axis=1, name="y"))


def test_scores_that_are_lost_beside_boxes(tmp_path):
    inputs = {"x": RANDOM.normal(size=(1, 4, 50)).astype(np.float32)}
    quantised = quantised_by_onnxruntime(detector(), tmp_path, "QDQ", inputs)
    assert not wb.run(quantised, inputs).outputs["y"][:, 4:].any()
    for comparison in wb.compare(quantised, detector(), inputs), wb.compare(detector(), quantised, inputs):
        assert (comparison.status, comparison.first.tensor) == ("differs", "y")
        assert "part 4:8 of axis 1" in repr(comparison)


def test_a_small_part_is_held_to_the_tolerance_in_float32_too():
    inputs = {"x": RANDOM.normal(size=(1, 4, 50)).astype(np.float32)}
    y = wb.run(detector(), inputs).outputs["y"].copy()
    y[:, 5] *= 1.004
    assert wb.compare(detector(), {"y": y}, inputs).status == "differs"


def test_an_error_that_is_no_noise(tmp_path):
    quantised = quantised_by_onnxruntime(mlp().subgraph(["fc1", "relu1", "fc2", "relu2", "fc3"]), tmp_path, "QDQ", X)
    y = wb.run(quantised, X).outputs["fc3"]
    assert wb.compare(quantised, {"fc3": y * RANDOM.normal(1, 0.05, y.shape).astype(np.float32)}, X).ok
    comparison = wb.compare(quantised, {"fc3": y * np.float32(1.09)}, X)
    assert comparison.status == "differs"
    assert "8.3% too small throughout" in repr(comparison)


def test_a_fault_within_tolerance_that_grows_out_of_it():
    def model(gain):
        b = wb.Builder()
        h = b.Mul(b.Sin(b.input("x", (4, 6))), np.float32(gain), name="scale")
        return b.build(b.Exp(b.Mul(h, np.float32(20)), name="y"))

    comparison = wb.compare(model(1.00005), model(1), X)
    assert (comparison.status, comparison.culprit) == ("differs", "scale")


# Where the fault is.


def test_the_right_output_alone_locates_nothing():
    comparison = wb.compare(with_node(mlp(), "relu1", op="Abs"), wb.run(mlp(), X).outputs["loss"], X)
    assert (comparison.status, comparison.culprit, comparison.module) == ("differs", None, None)
    assert headline(comparison) == "not ok, but the fault could not be located"
    assert "relu1" in comparison.suspects
    assert 'Dump more tensors, such as "' in repr(comparison)


def test_a_region_is_not_called_a_culprit():
    some = {name: wb.run(mlp(), X).value(name) for name in ("fc1", "relu2", "loss")}
    comparison = wb.compare(with_node(mlp(), "relu1", op="Abs"), some, X)
    assert headline(comparison) == 'not ok, the fault is in one of 3 nodes, up to Relu "relu2"'


def test_numbered_names_that_collide():
    ours = from_text("Constant_1 = Constant<value_float = 2.0>()  Mul_2 = Mul(x, Constant_1)  y = Sin(Mul_2)")
    theirs = from_text(
        "Constant_1 = Constant<value_float = 0.5>()  Mul_2 = Mul(Constant_1, Constant_1)  a = Div(x, Constant_1)"
        "  y = Sin(a)"
    )
    assert wb.compare(ours, theirs).ok
    assert wb.compare(theirs, ours).ok


@pytest.mark.parametrize(
    ("text", "opset"),
    [
        ("(float[40] x) => (float[40] y) { y, mask = Dropout(x) }", 9),
        ("(float[40] x) => (float[9] y, int64[9] at) <int64[1] k = {9}> { y, at = TopK<sorted = 0>(x, k) }", 17),
        ("(float[40] x) => (float[9] y) <int64[1] k = {9}> { top, at = TopK<sorted = 0>(x, k)  y = Exp(top) }", 17),
        ("(float[40] x) => (uint8[40] y) <float big = {1e12}> { far = Mul(x, big)  y = Cast<to = 2>(far) }", 17),
    ],
)
def test_values_that_onnx_leaves_open(text, opset):
    comparison = wb.compare(parsed(f"g {text}", f'"" : {opset}'), "onnxruntime")
    assert comparison.ok, comparison


def test_an_unsorted_top_k_must_still_hold_the_right_elements():
    graph = parsed("g (float[4] x) => (float[2] y) <int64[1] k = {2}> { y, at = TopK<sorted = 0>(x, k) }")
    assert [wb.compare(graph, {"y": top}, [1, 4, 3, 2]).ok for top in ([3.0, 4.0], [4.0, 3.0], [4.0, 2.0])] == [1, 1, 0]


def test_a_table_in_four_bits_answers_for_its_own_loss():
    table = RANDOM.standard_t(2, size=(16, 32)).astype(np.float32)
    scales = np.abs(table).max(1, keepdims=True) / 7
    text = """g (int64[6] ids) => (float[6,32] y) <float[32] gain = {%s}>
        { [lookup] %s  [norm] y = LayerNormalization(%s, gain) }"""
    gain, opsets = ", ".join("1" * 32), '"" : 21, "com.microsoft": 1'
    exact = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{opsets}]> {text}" % (gain, "e = Gather(table, ids)", "e")
    )
    exact.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    lookup = "e_q4 = com.microsoft.GatherBlockQuantized<block_size = 32>(table_q4, ids, scales)"
    rough = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {text}" % (gain, lookup, "e_q4"))
    rough.graph.initializer.append(onnx.numpy_helper.from_array(scales, "scales"))
    steps = np.rint(table / scales).astype(int).ravel()
    rough.graph.initializer.append(onnx.helper.make_tensor("table_q4", onnx.TensorProto.INT4, table.shape, steps))
    comparison = wb.compare(rough, exact, {"ids": range(6)})
    assert (comparison.culprit, comparison.suspects, comparison.first.tolerance) == ("lookup", (), 0.1)


BODIES = {
    "Loop": """g (float[3] x) => (float[3] y) <int64 n = {4}, bool go = {1}, float one = {1}> {
        [outer] y = Loop(n, go, x) <body = b (int64 i, bool c, float[3] h) => (bool d, float[3] o) {
            d = Identity(c)  less = Sub(h, one)  [inner] a = LeakyRelu<alpha = %s>(less)  o = Sin(a) }> }""",
    "Scan": """g (float[3] x) => (float[3] y) <float one = {1}> {
        [outer] y = Scan(x) <num_scan_inputs = 1, body = b (float row) => (float o) {
            less = Sub(row, one)  [inner] a = LeakyRelu<alpha = %s>(less)  o = Sin(a) }> }""",
    "If": """g (float[3] x) => (float[3] y) <bool yes = {1}> { [outer] y = If(yes) <
        then_branch = t () => (float[3] o) { n = Neg(x)  [inner] a = LeakyRelu<alpha = %s>(n)  o = Sin(a) },
        else_branch = e () => (float[3] p) { p = Abs(x) }> }""",
    "function": """g (float[3] x) => (float[3] y) { [outer] y = local.F(x) }
        <domain: "local", opset_import: ["" : 17]> F (v) => (o)
        { n = Neg(v)  [inner] a = LeakyRelu<alpha = %s>(n)  o = Sin(a) }""",
}


def with_body(kind, alpha):
    return parsed(BODIES[kind] % alpha, '"" : 17, "local": 1')


@pytest.mark.parametrize(("kind", "turn"), [("Loop", 1), ("Scan", 2), ("If", 0), ("function", 0)])
def test_the_node_inside_a_body_and_its_iteration(kind, turn, tmp_path):
    inputs = {"x": [2, 1.5, 0.5] if kind == "Scan" else [2, 1.5, 3]}
    assert wb.compare(with_body(kind, 0.1), with_body(kind, 0.1), inputs).ok
    assert wb.compare(with_body(kind, 0.1), "onnxruntime", inputs).ok
    comparisons = [wb.compare(with_body(kind, 0.2), with_body(kind, 0.1), inputs)]
    assert "attribute alpha is 0.2" in repr(comparisons[0])
    assert wb.save_reproduction(comparisons[0], tmp_path / "bug")
    wb.register("LeakyRelu", kernel=lambda x, alpha: np.maximum(x, 0))
    for comparison in (*comparisons, wb.compare(with_body(kind, 0.1), "onnxruntime", inputs)):
        assert (comparison.culprit, comparison.suspects) == ("inner", ())
        assert comparison.first.address == ((None, "outer", turn), "a", 0)


def test_a_function_against_the_same_nodes_written_out():
    plain = from_text("a = Neg(x)  b = LeakyRelu<alpha = 0.1>(a)  y = Sin(b)", "(float[3] x) => (float[3] y)")
    assert wb.compare(with_body("function", 0.1), plain).ok
    assert wb.compare(with_body("function", 0.2), plain).culprit == "inner"


def test_a_channels_last_dump_that_forgets_to_transpose_back():
    b = wb.Builder()
    h = b.Conv(b.input("x", (2, 3, 5, 4)), RANDOM.normal(size=(6, 3, 1, 1)).astype(np.float32), name="conv")
    graph = b.build(b.Neg(b.Reshape(b.Relu(h, name="act"), [2, -1], name="flat"), name="y"))
    dump = {name: wb.run(graph, IMAGE).value(name).transpose(0, 2, 3, 1) for name in ("x", "conv", "act")}
    dump |= {"flat": dump["act"].reshape(2, -1), "y": -dump["act"].reshape(2, -1)}
    comparison = wb.compare(graph, dump, IMAGE)
    assert [row.node for row in comparison.rows if row.status == "differs"] == ["flat"]
    assert "put in another order" in repr(comparison)
    assert "Transposed 3 tensors of the reference" in repr(comparison)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x * 255, "multiplied by 255"),
        (lambda x: x - 0.5, "shifted by -0.5"),
        (lambda x: 2 * x - 1, "multiplied by 2 and shifted by -1"),
        (lambda x: x[:, ::-1], "channels reversed, as BGR is to RGB"),
        (lambda x: 255 * x[:, ::-1], "BGR is to RGB and multiplied by 255"),
        (lambda x: (x - 0.4) / np.float32([0.2, 0.3, 0.4])[:, None, None], "at each place along axis 1"),
        (lambda x: np.roll(x, 1, 2), "moved by one place along axis 2"),
    ],
)
def test_how_two_inputs_are_related(change, words):
    graph = from_text("y = Sin(x)", "(float[2,3,5,4] x) => (float[2,3,5,4] y)")
    comparison = wb.compare(wb.run(graph, change(IMAGE["x"])), wb.run(graph, IMAGE))
    assert (comparison.status, comparison.culprit, comparison.first.kind) == ("differs", None, "input")
    assert words in repr(comparison)


def test_an_output_that_is_equal_once_transposed_still_differs():
    graph = from_text("[sin] y = Sin(x)", "(float[4,6] x) => (float[4,6] y)")
    comparison = wb.compare(graph, lambda inputs: np.sin(inputs["x"]).T, X)
    assert comparison.culprit == "sin"
    assert "once that is transposed" in repr(comparison)


def test_rounding_that_a_later_node_amplifies():
    signature = "(float[6] x, float[6] other) => (float[6] y)"
    graph = from_text("[wave] s = Sin(x)  a = Abs(other)  [ratio] r = Div(a, s)  y = Atan(r)", signature)
    inputs = {"x": [0, 1, 2, 3, 4, 5], "other": [7e-7, 1, 1, 1, 1, 1]}
    s = np.sin(np.float32(inputs["x"])) + np.float32([7e-7, 0, 0, 0, 0, 0])
    ratio = np.float32(inputs["other"]) / s
    comparison = wb.compare(graph, {"s": s, "r": ratio, "y": np.arctan(ratio)}, inputs)
    assert headline(comparison) == 'not ok, the model amplifies rounding at Div "ratio"'


@pytest.mark.parametrize(("change", "culprit"), [(np.float32(2**-23), None), (np.float32(0.01), "scale")])
def test_rounding_is_no_fault_on_a_further_generated_input(change, culprit):
    b, factors = wb.Builder(), np.full(8, 1e9, np.float32)
    logits = b.Mul(b.Relu(b.Neg(b.input("x", (1,)))), factors, name="scale")
    graph = b.build(y=b.Softmax(logits))

    def reference(inputs):
        logits = np.maximum(-inputs["x"], 0) * factors
        logits[3] *= 1 + change
        powers = np.exp(logits - logits.max())
        return {"scale": logits, "y": powers / powers.sum()}

    comparison = wb.compare(graph, reference)
    assert (comparison.ok, comparison.culprit) == (culprit is None, culprit)
    assert culprit or re.search("On generated inputs .*within what this model makes of rounding", repr(comparison))
    assert wb.compare(graph, reference, {"x": [-0.5]}).status == "differs"


def test_rounding_that_crosses_a_threshold():
    tree = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
        nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.5, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
        nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0], target_nodeids = [1, 2], target_ids = [0, 0],
        target_weights = [10.0, 20.0], n_targets = 1"""
    text = f"""g (float[1,1] x) => (float[1,1] y) {{ s = ai.onnx.ml.Scaler<offset = [0.0], scale = [0.5]>(x)
        [tree] y = ai.onnx.ml.TreeEnsembleRegressor<{tree}>(s) }}"""
    dump = {"s": np.nextafter(np.float32([[0.5]]), 1), "y": [[20.0]]}
    comparison = wb.compare(parsed(text, '"" : 17, "ai.onnx.ml": 3'), dump, [[1.0]])
    assert headline(comparison) == 'not ok, a rounding error flips a decision at TreeEnsembleRegressor "tree"'


def test_rows_are_plain_data():
    comparison = wb.compare(with_node(cnn(), "norm", attributes={"epsilon": 0.1}), cnn())
    rows, skipped = pickle.loads(pickle.dumps((comparison.rows, comparison.skipped)))
    assert ([*map(str, rows)], skipped) == ([*map(str, comparison.rows)], comparison.skipped)


def test_a_dump_of_the_quantised_model_itself_is_held_to_float32():
    b = wb.Builder()
    h = b.input("x", (4, 6))
    for name in ("fc", "y"):
        h = b.MatMul(h, b.DequantizeLinear(RANDOM.integers(-99, 99, (6, 6), np.int8), np.float32(0.01)), name=name)
    trace = wb.run(graph := b.build(h), X)
    noisy = trace.value("y") * RANDOM.normal(1, 0.02, (4, 6)).astype(np.float32)
    assert wb.compare(graph, {"fc": trace.value("fc"), "y": noisy}, X).culprit == "y"


def test_a_tie_in_half_precision_may_send_the_gradient_either_way():
    b = wb.Builder()
    graph = b.build(b.MaxPool(b.Neg(b.input("x", (1, 1, 64))), kernel_shape=[2], strides=[2], name="y"))
    x = -(np.arange(64) // 2 + 1 + np.arange(64) % 2 * 1e-5).reshape(1, 1, 64)
    comparison = wb.compare(wb.with_precision(graph), graph, x, backward=True)
    assert comparison.ok, comparison


@pytest.mark.parametrize("reference", ["onnxruntime", renamed(mlp("float16"), str.upper)], ids=["runtime", "graph"])
def test_a_dropped_comparison_frees_its_tensors_at_once(reference):
    gc.collect()
    gc.disable()
    try:
        recording = weakref.ref(wb.compare(with_node(mlp(), "relu1", op="Abs"), reference, X).trace.recording)
        assert recording() is None
    finally:
        gc.enable()


def test_as_many_classes_as_tokens_are_not_taken_for_padding():
    graph = from_text("y = Sin(x)", "(float[1,4] x, int64[1,tokens] attention_mask) => (float[1,4] y)")
    inputs = {"x": np.ones((1, 4), np.float32), "attention_mask": [[1, 1, 1, 0]]}
    assert not wb.compare(graph, np.sin(inputs["x"]) + np.float32([0, 0, 0, 5]), inputs).ok


def test_an_output_that_no_node_computes_is_compared_too():
    text = "g (float[2] x) => (float[2] y, float[2] k) <float[2] k = {%s, 1}> { y = Neg(x) }"
    assert wb.compare(parsed(text % 1), parsed(text % 1)).ok
    assert wb.compare(parsed(text % 1), parsed(text % 2)).status == "differs"
    assert wb.compare(parsed(text % 1), {"x": [1.0, 2.0], "y": [-1.0, -2.0]}).status == "inconclusive"


CHAIN = """[a] a = Sin(x)  [turn] t = Transpose(a)  [s] s = Sigmoid(t)  [m] m = Mul(t, s)
    [sum] r = ReduceSum<keepdims = 0>(m, k)  [y] y = Add(r, w)"""


@pytest.mark.parametrize(
    ("dropped", "before"),
    [("s", "turn"), ("m", "turn"), ("sum", "m")],
    ids=["read twice", "plain", "another shape"],
)
def test_the_reader_of_a_dropped_node_is_not_called_the_culprit(dropped, before):
    whole = parsed(f"g (float[4,6] x) => (float[6] y) <int64[1] k = {{1}}, float[1] w = {{2}}> {{ {CHAIN} }}")
    (result,), graph = whole.node(dropped).outputs, whole
    for reader in whole.readers[result]:
        inputs = (whole.node(dropped).inputs[0] if name == result else name for name in reader.inputs)
        graph = with_node(graph, reader.name, inputs=tuple(inputs))
    graph = graph.subgraph(node.name for node in graph.nodes if node.name != dropped)
    comparison = wb.compare(graph, whole, X)
    assert headline(comparison).startswith("not ok, a step is missing before"), comparison
    assert before in comparison.suspects and f"comes after {whole.node(dropped).title}" in repr(comparison)


def test_a_transposition_that_is_missing_is_found_where_the_layouts_part():
    signature = "(float[4,6] x) => (float[n,m] y)"
    whole = from_text("[a] a = Sin(x)  [turn] t = Transpose(a)  b = Exp(t)  c = Cos(b)  [y] y = Abs(c)", signature)
    comparison = wb.compare(from_text("[a] p = Sin(x)  q = Exp(p)  r = Cos(q)  [y] y = Abs(r)", signature), whole, X)
    assert (headline(comparison), comparison.suspects) == ('not ok, a step is missing before Abs "y"', ("a",))


def test_a_subject_that_fails_has_no_sure_culprit():
    text = "g (float[4,6] x) => (float[2,12] y) <int64[2] k = {2, %d}> { [y] y = Reshape(x, k) }"
    assert headline(wb.compare(parsed(text % 11), parsed(text % 12), X)) == 'not ok, the subject stops at Reshape "y"'


def test_swapped_outputs_are_told_though_something_else_is_off_too():
    graph = from_text(
        "a = Sin(x)  b = Cos(x)  c = Exp(x)", "(float[4,6] x) => (float[4,6] a, float[4,6] b, float[4,6] c)"
    )
    x = X["x"]
    for a, b, c in ((np.cos(x), np.sin(x), np.exp(x) + 1), (1.001 * np.cos(x), np.sin(x), np.exp(x))):
        comparison = wb.compare(graph, {"a": a, "b": b, "c": c}, X)
        assert headline(comparison) == "not ok, outputs are swapped"
        assert comparison.first.tensor == ("c" if c[0, 0] != np.exp(x)[0, 0] else "b")
    assert "swapped" not in repr(wb.compare(graph, {"a": 1.001 * np.sin(x), "b": np.sin(x), "c": np.exp(x)}, X))


def test_the_scale_of_few_elements_is_their_true_median():
    graph, x = from_text("y = Neg(x)", "(float[4] x) => (float[4] y)"), np.float32([0.1, 1, 9, 10])
    comparison = wb.compare(graph, np.float32([0.0007, 0, 0, 0]) - x, x)
    assert comparison.status == "differs"
    assert comparison.rows[0].accumulated.relative == pytest.approx(0.0007 / (0.0993 + np.median(x)), 1e-3)


@pytest.mark.parametrize(("name", "mask"), [("pad_mask", [0, 0, 1]), ("padding_mask", [1, 1, 0])])
def test_real_tokens_count_whatever_the_mask_is_called(name, mask):
    graph = from_text("y = Sin(x)", f"(float[1,tokens,2] x, int64[1,tokens] {name}) => (float[1,tokens,2] y)")
    inputs = {"x": np.ones((1, 3, 2), np.float32), name: [mask]}
    assert not wb.compare(graph, np.sin(inputs["x"]) + np.float32([[5], [0], [0]]), inputs).ok


def test_empty_outputs_are_no_evidence():
    text = "g (float[4] x) => (float[n] y) <float least = {50}> { found = Greater(x, least) y = Compress(x, found) }"
    assert wb.compare(parsed(text), parsed(text.replace("50", "60"))).status == "inconclusive"


def test_generated_flags_are_not_all_true():
    text = "g (bool[8] a, bool[8] b) => (bool[8] y) { [gate] y = %s(a, b) }"
    assert wb.compare(parsed(text % "And"), parsed(text % "Or")).culprit == "gate"


@pytest.mark.parametrize(("mask", "source", "target"), [("encoder_attention_mask", 4, 4), ("mask", "s", "t")])
def test_a_mask_excuses_nothing_beside_another_sequence_of_its_length(mask, source, target):
    def decoder(last):
        b = wb.Builder()
        b.input(mask, (2, source), "int64")
        return b.build(y=b.input("d", (2, target, 3)) * b.parameter("k", np.float32([[1], [1], [1], [last]])))

    inputs = {"d": np.arange(1, 25).reshape(2, 4, 3), mask: [[1, 1, 1, 0], [1, 1, 0, 0]]}
    assert wb.compare(decoder(1), decoder(2), inputs).status == "differs"


def test_a_wrong_transposition_is_a_suspect_though_a_later_one_shows_it():
    def model(perm):
        text = f"a = Sin(x)  [turn] t = Transpose<perm = {perm}>(a)  b = Softmax(t)  c = Exp(b)"
        text += "  u = Transpose<perm = [2, 0, 1]>(c)  y = CumSum(u, axis)"
        return from_text("axis = Constant<value = int64 {1}>()  " + text, "(float[3,4,4] x) => (float[3,4,4] y)")

    x = RANDOM.normal(size=(3, 4, 4))
    assert "turn" in region(wb.compare(model([2, 1, 0]), renamed(model([1, 2, 0]), "other {}".format), x))


def test_a_transposition_that_does_nothing_is_a_suspect():
    signature = "(float[3,3,3] x) => (float[3,3,3] y)"
    theirs = from_text("a = Sin(x)  y = Transpose<perm = [1, 2, 0]>(a)", signature)
    ours = "s = Sin(x)  [turn] t = Transpose<perm = [%s, 2]>(s)  y = Transpose<perm = [0, 2, 1]>(t)"
    x = RANDOM.normal(size=(3, 3, 3))
    assert wb.compare(from_text(ours % "1, 0", signature), theirs, x).ok
    assert "turn" in region(wb.compare(from_text(ours % "0, 1", signature), theirs, x))
