"""Two graphs that compute the same thing under other names and in other types."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import workbench as wb
from tests.support.examples import cnn, from_text, mlp
from tests.support.faults import with_node, with_weight
from tests.support.oracles import as_onnx


def renamed(graph, rename):
    """Every tensor has another name. The nodes keep theirs."""
    nodes = [
        replace(n, inputs=tuple(map(rename, n.inputs)), outputs=tuple(map(rename, n.outputs))) for n in graph.nodes
    ]
    return replace(
        graph,
        nodes=tuple(nodes),
        inputs=tuple(map(rename, graph.inputs)),
        outputs=tuple(map(rename, graph.outputs)),
        weights={rename(name): array for name, array in graph.weights.items()},
        constants=frozenset(map(rename, graph.constants)),
        declared={rename(name): declared for name, declared in graph.declared.items()},
    )


def differing(comparison):
    return [row.node for row in comparison.rows if row.status == "differs"]


@pytest.mark.parametrize("graph", [mlp(), cnn()], ids=["mlp", "cnn"])
def test_a_new_export_with_no_name_in_common(graph):
    comparison = wb.compare(graph, renamed(graph, lambda name: f"other/{name}"))
    assert (comparison.ok, comparison.skipped) == (True, ())
    assert {(row.tensor, row.counterpart, row.matched_by) for row in comparison.rows} == {
        (name, f"other/{name}", "structure" if name in graph.outputs else "values") for name in graph.writer
    }


FAULTS = {
    "fc1": lambda g: with_node(g, "fc1", attributes={"alpha": 1.5}),
    "relu1": lambda g: with_node(g, "relu1", op="Abs"),
    "relu2": lambda g: with_node(g, "relu2", op="Identity"),
    "fc3": lambda g: with_weight(g, "b3", lambda b: b * [1, 2, 3]),
    "loss": lambda g: with_node(g, "loss", op="Identity"),
}


@pytest.mark.parametrize("node", ["fc1", "relu1", "fc3", "loss"])
def test_a_fault_in_a_new_export_is_found_by_structure(node):
    comparison = wb.compare(FAULTS[node](mlp()), renamed(mlp(), lambda name: f"other/{name}"))
    assert differing(comparison) == [node]


def test_a_node_that_a_new_export_lacks_is_named():
    shorter = with_node(mlp(), "fc3", inputs=("fc2", "w3", "b3"))
    shorter = replace(shorter, nodes=tuple(node for node in shorter.nodes if node.name != "relu2"))
    comparison = wb.compare(shorter, renamed(mlp(), lambda name: f"other/{name}"))
    assert differing(comparison) == ["fc3"]
    assert 'it comes after Relu "relu2", which has no counterpart' in repr(comparison)


@pytest.mark.parametrize("node", FAULTS)
def test_a_fault_among_names_that_an_exporter_numbered(node):
    def numbered(graph):
        return renamed(graph, lambda name: f"{name}_output_0")

    faulty, healthy = numbered(FAULTS[node](mlp())), numbered(mlp())
    assert differing(wb.compare(faulty, healthy)) == differing(wb.compare(healthy, faulty)) == [node]


@pytest.mark.parametrize("more", ["val_2 = Identity(val_1)", "val_2 = Cast<to = 1>(val_1)"])
@pytest.mark.parametrize("tail", ["y = Exp(val_{0})", "val_{1} = Tanh(val_{0})  y = Exp(val_{1})"])
def test_numbers_that_one_node_more_has_shifted_mean_nothing(more, tail):
    old = from_text(f"val_1 = Sin(x)  val_2 = Neg(val_1)  {tail.format(2, 3)}")
    new = from_text(f"val_1 = Sin(x)  {more}  val_3 = Neg(val_2)  {tail.format(3, 4)}")
    for subject, reference, pair in ((new, old, ("val_3", "val_2")), (old, new, ("val_2", "val_3"))):
        comparison = wb.compare(subject, reference)
        assert comparison.ok, comparison
        assert pair in [(row.tensor, row.counterpart) for row in comparison.rows]


def test_a_fused_node_is_checked_and_its_inner_tensors_are_not_guessed():
    signature = "(float[2,2] x) => (float[2,2] y)"
    parts = from_text("p = MatMul(x, x)  [add] s = Add(p, x)  y = Tanh(s)", signature)
    comparison = wb.compare(parts, from_text("g = Gemm(x, x, x)  y = Tanh(g)", signature))
    assert comparison.ok
    assert {row.tensor: row.counterpart for row in comparison.rows} == {"s": "g", "y": "y"}
    assert [skipped.tensor for skipped in comparison.skipped] == ["p"]
    wrong = wb.compare(parts, from_text("g = Gemm<beta = 2.0>(x, x, x)  y = Tanh(g)", signature))
    assert "add" in (wrong.culprit, *wrong.suspects)


def test_a_part_against_the_whole():
    comparison = wb.compare(mlp().subgraph(["relu1", "fc2"]), wb.run(mlp()))
    assert (comparison.ok, [row.tensor for row in comparison.rows]) == (True, ["relu1", "fc2"])


def test_an_output_that_one_side_lacks_is_said():
    short = from_text("y = Relu(x)")
    long = from_text("y = Relu(x)  z = Softmax(y)", "(float[2] x) => (float[2] z)")
    for comparison, status in (wb.compare(short, long), "agrees"), (wb.compare(long, short), "inconclusive"):
        assert comparison.status == status
        assert [skipped.tensor for skipped in comparison.skipped] == ["z"]
        assert '"z"' in (*comparison.problems, *comparison.notes)[0]


def residual_cnn(prefix="", spelled=False, folded=1.0):
    """With `spelled`, attributes are written out at their defaults, and the pooling is another operator."""
    random, b = np.random.default_rng(0), wb.Builder()
    defaults = {"dilations": [1, 1], "group": 1, "auto_pad": "NOTSET", "kernel_shape": [3, 3]} if spelled else {}
    h = b.input("x", (2, 4, 8, 8))
    for n in range(3):
        w = b.parameter(f"{prefix}w{n}", (random.normal(0, 0.2, (4, 4, 3, 3)) * folded).astype(np.float32))
        conv = b.Conv(h, w, pads=[1] * 4, name=f"{prefix}conv_{n}", **defaults)
        conv = conv if folded == 1 else b.Div(conv, folded, name=f"{prefix}unfold{n}")
        h = b.Relu(b.Add(conv, h, name=f"{prefix}add{n}"), name=f"{prefix}relu_{n}")
    return b.build(b.Tanh(b.ReduceMean(h, [2, 3]) if spelled else b.GlobalAveragePool(h), name="last"))


def test_attributes_at_their_defaults_equal_those_left_out():
    comparison = wb.compare(residual_cnn(), residual_cnn("other/", spelled=True))
    assert (comparison.ok, comparison.skipped) == (True, ())


def test_a_changed_weight_is_found_where_the_exports_end_differently():
    faulty = with_weight(with_node(residual_cnn(), "last", op="Sin"), "w1", lambda w: w * 1.1)
    comparison = wb.compare(faulty, residual_cnn("other/", spelled=True))
    assert (comparison.culprit, comparison.suspects) == ("conv_1", ())
    assert "attribute" not in repr(comparison)


def test_weights_that_differ_by_a_folded_node_are_no_fault():
    comparison = wb.compare(with_node(residual_cnn(), "last", op="Sin"), residual_cnn("other/", folded=2.0))
    assert differing(comparison) == ["last"]


def test_outputs_with_other_names_are_paired_by_position():
    ours = from_text("a = Sin(x)  b = Cos(x)", "(float[2] x) => (float[2] a, float[2] b)")
    assert wb.compare(ours, from_text("c = Sin(x)  d = Cos(x)", "(float[2] x) => (float[2] c, float[2] d)")).ok
    swapped = wb.compare(ours, from_text("c = Cos(x)  d = Sin(x)", "(float[2] x) => (float[2] c, float[2] d)"))
    assert (swapped.status, swapped.culprit, "outputs are swapped" in repr(swapped)) == ("differs", None, True)


def test_outputs_that_cannot_be_told_apart_are_not_ok():
    ours = from_text("a = Sin(x)  b = Cos(x)", "(float[2] x) => (float[2] a, float[2] b)")
    theirs = from_text("c = Neg(x)  d = Log(x)  e = Neg(d)", "(float[2] x) => (float[2] c, float[2] d, float[1] e)")
    assert not wb.compare(ours, theirs).ok


def test_through_casts():
    casts = "h = Cast<to = 10>(x)  [first] a = {}(h)  b = Tanh(a)  y = Cast<to = 1>(b)"
    reference = from_text("s = Sin(x)  y = Tanh(s)")
    comparison = wb.compare(from_text(casts.format("Sin")), reference)
    assert comparison.ok
    assert {row.tensor: row.counterpart for row in comparison.rows} == {"h": "x", "a": "s", "b": "y", "y": "y"}
    assert wb.compare(from_text(casts.format("Cos")), reference).culprit == "first"


def quantised_by_onnxruntime(graph, folder, form, inputs):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([inputs])

        def get_next(self):
            return next(self.batches, None)

    model = as_onnx(graph)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(graph.outputs[0], onnx.TensorProto.FLOAT, None))
    onnx.save(model, folder / "float.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic(folder / "float.onnx", folder / "int8.onnx")
    else:
        form = quantization.QuantFormat[form]
        quantization.quantize_static(folder / "float.onnx", folder / "int8.onnx", Reader(), quant_format=form)
    return wb.load(folder / "int8.onnx")


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_model_that_onnxruntime_has_quantised(form, tmp_path):
    graph = mlp().subgraph(["fc1", "relu1", "fc2", "relu2", "fc3"])
    inputs = {"x": np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)}
    quantised = quantised_by_onnxruntime(graph, tmp_path, form, inputs)
    for subject, reference in ((quantised, graph), (graph, quantised)):
        comparison = wb.compare(subject, reference, inputs)
        assert comparison.ok, comparison
        assert 25 < comparison.worst(1)[0].isolated.sqnr < 60
    spoiled = with_weight(quantised, "w2_quantized", lambda w: w[::-1])
    comparison = wb.compare(graph, spoiled, inputs)
    assert "fc2" in (comparison.culprit, *comparison.suspects), comparison
    assert not {"fc1", "fc3"} & {comparison.culprit, *comparison.suspects}


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_relu_that_the_quantiser_drops_after_an_add(form, tmp_path):
    graph, inputs = residual_cnn(), {"x": np.random.default_rng(0).normal(size=(2, 4, 8, 8)).astype(np.float32)}
    quantised = quantised_by_onnxruntime(graph, tmp_path, form, inputs)
    assert "Relu" not in {node.op for node in quantised.nodes}
    for comparison in wb.compare(quantised, graph, inputs), wb.compare(graph, quantised, inputs):
        assert comparison.ok, comparison
        compared = {name for row in comparison.rows for name in (row.tensor, row.counterpart)}
        assert {"conv_0", "relu_0", "conv_2", "relu_2"} <= compared
    comparison = wb.compare(with_weight(quantised, "w1_quantized", lambda w: w[::-1]), graph, inputs)
    assert comparison.first.counterpart == "conv_1"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_siblings_that_are_renamed_and_reordered_are_told_apart_by_their_weights(dtype):
    weights = np.random.default_rng(0).normal(size=(20, 4, 4)).astype("float32")

    def experts(prefix, order):
        b = wb.Builder()
        x = b.input("x", (2, 4))
        made = {n: b.MatMul(x, b.parameter(f"{prefix}{n}w", weights[n]), name=f"{prefix}{n}y") for n in order}
        return b.build(b.Concat(*(made[n] for n in range(20)), axis=0, name="all"))

    subject = experts("a", range(20))
    subject = subject if dtype == "float32" else wb.with_precision(subject, dtype)
    counterparts = {row.tensor: row.counterpart for row in wb.compare(subject, experts("b", range(19, -1, -1))).rows}
    assert [counterparts[f"a{n}y"] for n in range(20)] == [f"b{n}y" for n in range(20)]


def with_batch_norm(folded, prefix="", slope=0.1):
    """Folded, the Conv has a bias, and keeps its name."""
    random, b = np.random.default_rng(0), wb.Builder()
    w = random.normal(0, 0.3, (4, 3, 3, 3)).astype(np.float32)
    gain, shift, mean, variance = random.uniform(0.5, 2, (4, 4)).astype(np.float32)
    x, factor = b.input("x", (2, 3, 6, 6)), gain / np.sqrt(variance + np.float32(1e-5))
    if folded:
        weights = b.parameter("w'", w * factor[:, None, None, None]), b.parameter("b'", shift - mean * factor)
        h = b.Conv(x, *weights, name=f"{prefix}Conv_output_0")
    else:
        h = b.Conv(x, b.parameter("w", w), name=f"{prefix}Conv_output_0")
        h = b.BatchNormalization(h, gain, shift, mean, variance, name="norm")
    return b.build(b.Mul(b.LeakyRelu(h, alpha=slope, name=f"{prefix}act"), 2.0, name="y"))


@pytest.mark.parametrize("prefix", ["", "other/"])
@pytest.mark.parametrize("folded", [False, True])
def test_a_batch_norm_that_one_side_has_folded(folded, prefix):
    reference = with_batch_norm(not folded, prefix)
    comparison = wb.compare(with_batch_norm(folded), reference)
    assert comparison.ok
    assert "norm" in {name for row in comparison.rows for name in (row.tensor, row.counterpart)}
    assert differing(wb.compare(with_batch_norm(folded, slope=0.5), reference)) == ["act"]


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_model_that_was_folded_and_then_quantised(form, tmp_path):
    inputs = {"x": np.random.default_rng(0).normal(size=(2, 3, 6, 6)).astype(np.float32)}
    quantised = quantised_by_onnxruntime(with_batch_norm(True), tmp_path, form, inputs)
    assert wb.compare(quantised, with_batch_norm(False), inputs).ok
    assert wb.compare(with_batch_norm(False), quantised, inputs).ok


def test_a_batch_norm_that_is_dropped_and_not_folded_is_a_difference():
    whole = with_batch_norm(False)
    dropped = with_node(whole, "act", inputs=("Conv_output_0",))
    dropped = replace(dropped, nodes=tuple(node for node in dropped.nodes if node.name != "norm"))
    assert wb.compare(dropped, whole).culprit == "act"


def test_a_number_that_names_a_constant_on_one_side_is_a_coincidence():
    ours = from_text("val_1 = Constant<value_float = 2.0>()  val_2 = Mul(x, val_1)  y = Sin(val_2)")
    theirs = from_text("val_1 = Add(x, x)  val_2 = Neg(val_1)  val_3 = Sin(val_2)  y = Neg(val_3)")
    assert wb.compare(ours, theirs).ok
    assert wb.compare(theirs, ours).ok


@pytest.mark.parametrize(
    "relu6",
    [
        lambda b, h: b.Min(b.Max(h, 0.0), 6.0),
        lambda b, h: b.Clip(h, b.CastLike(0.0, h), b.CastLike(6.0, h)),
        lambda b, h: b.Where(b.GreaterOrEqual(r := b.Relu(h), 6.0), 6.0, r),
    ],
)
def test_a_dropped_clip_that_the_other_side_spells_out(relu6, tmp_path):
    def model(activation, prefix):
        b = wb.Builder()
        w = b.parameter("w", np.random.default_rng(0).normal(0, 3, (8, 8)).astype(np.float32))
        return b.build(b.MatMul(activation(b, b.MatMul(b.input("x", (4, 8)), w, name=f"{prefix}fc")), w, name="y"))

    inputs = {"x": np.random.default_rng(1).normal(size=(4, 8)).astype(np.float32)}
    clip = model(lambda b, h: b.Clip(h, 0.0, 6.0, name="clip"), "")
    quantised = quantised_by_onnxruntime(clip, tmp_path, "QDQ", inputs)
    assert "Clip" not in {node.op for node in quantised.nodes}
    assert wb.compare(quantised, model(relu6, "other/"), inputs).ok


def test_constants_that_only_share_a_number_are_not_paired_in_half_precision():
    def model(first, second):
        constants = f"{first} = Constant <value = float {{3.0}}> ()\n{second} = Constant <value = float {{0.5}}> ()"
        tail = "y = Add (m, c1)" if first == "c0" else "a = Add (m, c0)\ny = Identity (a)"
        return from_text(f"{constants}\nm = Mul (x, {first})\n{tail}")

    halved = wb.with_precision(model("c0", "c1"), "float16")
    assert wb.compare(halved, model("c1", "c0"), {"x": [1, 2]}).ok
