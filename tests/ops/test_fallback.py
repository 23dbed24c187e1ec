"""Every operator that onnx.reference may run, against onnxruntime; and what onnxruntime runs for us."""

import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import workbench as wb
from tests.ops.cases import EFFORT, Draw, one_node
from tests.support.examples import from_text, only_finding
from tests.support.oracles import onnxruntime_tensors
from workbench.graph.dtypes import to_onnx
from workbench.ops.core import fallback
from workbench.ops.core.fallback import RIGHT_IN_THE_REFERENCE
from workbench.ops.core.ort import open_session

ML, NEWEST = "ai.onnx.ml", onnx.defs.onnx_opset_version()
CASES = {}
ONLY_IN_THE_REFERENCE = {
    *("Adagrad", "Adam", "CausalConvWithState", "DequantizePacked", "FlexAttention", "GroupedMatMul", "ImageDecoder"),
    *("LinearAttention", "LogCumSumExp", "Momentum", "Pack", "Unpack"),
}
"""onnxruntime has no kernel for these. ONNX's node suite is their only test."""


def case(ops, *opsets):
    def register(function):
        CASES.update(dict.fromkeys(ops.split(), (opsets, function)))

    return register


def words(d, *shape):
    choices = ["a", "The", "the", "the cat", "café", "", " b  c ", "a,b,,c", "É1", "ß"]
    return np.array(choices, object)[d.integers(0, len(choices) - 1, *shape)]


def table(d, columns=3, dtypes=(np.float32, np.float64, np.int64)):
    return (d.normal(d.int(1, 5), columns) * 2).astype(d.pick(np.float32, *dtypes))


def transform(d):
    return d.pick(None, "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")


def labels(d, count, ints):
    return d.pick({ints: list(range(count))}, {ints: [3, 5, 9][:count]}, {"classlabels_strings": list("xyz")[:count]})


case("BitCast", 26)(lambda d: (d.tensor(0), {"to": d.pick(6, 12)}))
case("BlackmanWindow HammingWindow HannWindow", 17)(
    lambda d: (np.int64(d.int(2, 9)), {"periodic": d.flag(), "output_datatype": d.maybe(11)})
)
case("CenterCropPad", 18)(lambda d: (d.normal(4, 5, 3), d.integers(1, 8, 2), {"axes": d.pick([0, 1], [-1, 0])}))
case("Det", 11, 22)(lambda d: (d.normal(*d.shape(0, 2), 3, 3), {}))
case("MelWeightMatrix", 17)(
    lambda d: (*np.int64([d.int(2, 9), d.pick(16, 33, 400), 16000]), *np.float32([d.pick(0, 90), 7000]), {})
)
case("RegexFullMatch", 20)(lambda d: (words(d, 2, 4), {"pattern": d.pick("a.*", r"\w+", "(?i)the", "[[:alpha:]]+")}))
case("StringConcat", 20)(lambda d: (words(d, 2, 3), words(d, *d.stretched([2, 3])), {}))
case("StringSplit", 20)(
    lambda d: (words(d, *d.shape(1, 2)), {"delimiter": d.pick(None, ",", " "), "maxsplit": d.maybe(1), "outputs": 2})
)
case("StringNormalizer", 10)(
    lambda d: (
        words(d, *d.pick([1], [5], [1, 5])),
        {"stopwords": d.pick(None, ["the"], ["a", "CAFÉ"]), "is_case_sensitive": d.flag(), "locale": "C.UTF-8"}
        | {"case_change_action": d.pick(None, "LOWER", "UPPER")},
    )
)
case("TensorScatter", 24)(
    lambda d: (d.normal(2, 2, 5, 3), d.normal(2, 2, 2, 3), d.maybe(d.integers(0, 3, 2)), {"mode": d.maybe("circular")})
)
case("Unique", 11)(
    lambda d: (d.normal(4, 2, 2).round(), {"axis": d.maybe(d.axis(3)), "sorted": d.flag(), "outputs": d.int(1, 4)})
)


@case("Col2Im", 18)
def _(d):
    image, block, strides, dilations, pads = (
        np.array(d.ints(n, *span)) for n, span in ((2, (5, 7)), (2, (1, 3)), (2, (1, 2)), (2, (1, 2)), (4, (0, 2)))
    )
    count = np.prod((image + pads[:2] + pads[2:] - dilations * (block - 1) - 1) // strides + 1)
    return (
        d.normal(2, 2 * block.prod(), count),
        image,
        block,
        {"strides": strides, "dilations": dilations, "pads": pads},
    )


@case("DeformConv", 19, 22)
def _(d):
    group, offsets, stride, dilation, pads = *d.ints(4, 1, 2), d.ints(4, 0, 1)
    sizes = [(5 + pads[axis] + pads[axis + 2] - dilation - 1) // stride + 1 for axis in range(2)]
    operands = d.normal(2, 4, 5, 5), d.normal(2, 4 // group, 2, 2), d.normal(2, offsets * 8, *sizes)
    keywords = {"group": group, "offset_group": offsets, "strides": [stride] * 2, "dilations": [dilation] * 2}
    return *operands, d.maybe(d.normal(2)), d.maybe(d.normal(2, offsets * 4, *sizes)), keywords | {"pads": pads}


@case("MaxUnpool", 9, 11, 22)
def _(d):
    shape = d.maybe(np.int64([1, 2, 5, 5]))
    places = d.random.permutation(32 if shape is None else 50)[:8].reshape(1, 2, 2, 2) // d.pick(1, 2)
    return d.normal(1, 2, 2, 2), places, shape, {"kernel_shape": [2, 2], "strides": [2, 2]}


@case("TfIdfVectorizer", 9)
def _(d):
    pool, x, least = np.array([0, 1, 2, 0, 1, 2, 2]), d.integers(0, 3, *d.pick([9], [1, 9], [3, 9])), d.int(1, 2)
    keywords = {"mode": d.pick("TF", "IDF", "TFIDF"), "ngram_counts": [0, 3], "max_skip_count": d.int(0, 2)}
    keywords |= {"ngram_indexes": d.pick([0, 1, 2, 3, 4], [4, 0, 2, 1, 3]), "weights": d.maybe(d.uniform(0.5, 2, 5))}
    keywords |= {"min_gram_length": least, "max_gram_length": d.int(least, 2)}
    if d.pick(0, 1):
        return x.astype(str).astype(object), keywords | {"pool_strings": pool.astype(str)}
    return x, keywords | {"pool_int64s": pool}


case("ArrayFeatureExtractor", 1)(lambda d: (d.tensor(1, 3).repeat(3, -1), d.integers(0, 2, *d.shape(1, 2)), {}))
case("Binarizer", 1)(lambda d: (d.tensor(), {"threshold": d.maybe(0.5)}))
case("FeatureVectorizer", 1)(lambda d: (x := table(d), x[:, :2], {"inputdimensions": d.pick([3, 2], [2, 4])}))
case("Normalizer", 1)(lambda d: (table(d)[d.pick(0, ..., ...)], {"norm": d.pick("MAX", "L1", "L2")}))
case("Scaler", 1)(lambda d: (table(d), {"offset": d.normal(count := d.pick(1, 3)), "scale": d.normal(count)}))


@case("Imputer", 1)
def _(d):
    x, count = d.integers(0, 2, 4, 3), d.pick(1, 3)
    if d.pick(0, 1):
        return x, {"imputed_value_int64s": d.ints(count, 5, 9), "replaced_value_int64": d.maybe(1)}
    keywords = {"imputed_value_floats": d.normal(count), "replaced_value_float": d.pick(None, np.nan, 2.0)}
    return np.float32([0, np.nan, 2])[x], keywords


@case("LabelEncoder", 1, 2, 4)
def _(d):
    kinds = {"int64": np.arange(3), "string": np.array(list("abc"), object), "float": np.float32([0.5, np.nan, 2])}
    source, target = d.random.permutation(list(kinds)[: 2 if d.opset == 1 else 3])[:2]
    keywords = {f"keys_{source}s": kinds[source][:2], f"values_{target}s": kinds[target][::2]}
    keywords |= {"classes_strings": ["b", "a"], f"default_{target}": d.maybe(kinds[target][0])}
    return kinds[source][d.integers(0, 2, 2, 3)], keywords


@case("OneHotEncoder", 1)
def _(d):
    shape = d.shape(1, 2)
    if d.pick(0, 1):
        return words(d, *shape), {"cats_strings": ["the", "a", ""]}
    return d.integers(0, 4, *shape).astype(d.pick(np.int64, np.float32)), {"cats_int64s": [3, 0, 1]}


@case("LinearRegressor", 1)
def _(d):
    count = d.int(1, 3)
    keywords = {"coefficients": d.normal(count * 3), "intercepts": d.maybe(d.normal(count)), "targets": count}
    return table(d, dtypes=()), keywords | {"post_transform": d.maybe(transform(d))}


@case("LinearClassifier", 1)
def _(d):
    rows = d.int(1, 3)
    keywords = {"coefficients": d.normal(rows * 3), "intercepts": d.normal(rows), "post_transform": transform(d)}
    return table(d), keywords | labels(d, max(2, rows), "classlabels_ints") | {"outputs": 2}


def _support_vectors(d, count):
    kernel = {"kernel_type": d.pick("LINEAR", "POLY", "RBF", "SIGMOID"), "kernel_params": [0.3, 0.5, 2.0]}
    return kernel | {"support_vectors": d.normal(count * 3)}


@case("SVMRegressor", 1)
def _(d):
    keywords = {"coefficients": d.normal(4), "n_supports": 4, "rho": d.normal(1), "one_class": d.flag()}
    return table(d, dtypes=()), keywords | _support_vectors(d, 4)


@case("SVMClassifier", 1)
def _(d):
    count = d.int(2, 3)
    pairs = count * (count - 1) // 2
    keywords = {"coefficients": d.normal((count - 1) * 2 * count), "vectors_per_class": [2] * count}
    keywords |= {"rho": d.normal(pairs), "outputs": 2, "post_transform": d.maybe(transform(d))}
    keywords |= d.pick({}, {"prob_a": -d.uniform(0.5, 2, pairs), "prob_b": d.normal(pairs)})
    return table(d), keywords | _support_vectors(d, 2 * count) | labels(d, count, "classlabels_ints")


def _with_ties_and_gaps(d):
    x = d.normal(8, 3).round()
    return np.where(d.integers(0, 5, 8, 3), x, np.nan).astype(d.pick(np.float32, np.float32, np.float64))


@case("TreeEnsembleRegressor TreeEnsembleClassifier", 1, 3)
def _(d):
    """Two trees of two branches and three leaves each."""
    kind, count = "target" if "Regressor" in d.op else "class", d.int(1, 3)
    modes = [f"BRANCH_{d.pick('LEQ', 'LT', 'GTE', 'GT', 'EQ', 'NEQ')}" for _ in range(2)]
    nodes = {"treeids": [0] * 5 + [1] * 5, "nodeids": [*range(5)] * 2, "featureids": d.ints(10, 0, 2)}
    nodes |= {"modes": [*modes, "LEAF", "LEAF", "LEAF"] * 2, "values": d.normal(10).round()}
    nodes |= {"truenodeids": [1, 3, 0, 0, 0] * 2, "falsenodeids": [2, 4, 0, 0, 0] * 2}
    nodes |= {"missing_value_tracks_true": d.maybe(d.ints(10, 0, 1))}
    trees, leaves, ids = np.indices((2, 3, count)).reshape(3, -1)
    ends = {"treeids": trees, "nodeids": leaves + 2, "ids": ids, "weights": d.uniform(d.pick(0, -1), 0.5, len(ids))}
    keywords = {f"nodes_{key}": value for key, value in nodes.items()} | {f"{kind}_{k}": v for k, v in ends.items()}
    keywords |= {"base_values": d.maybe(d.normal(count)), "post_transform": d.maybe(transform(d)), "outputs": 2}
    keywords |= {"n_targets": count, "aggregate_function": d.pick(None, "AVERAGE", "MIN", "MAX")}
    return _with_ties_and_gaps(d), keywords | labels(d, max(2, count), "classlabels_int64s")


@case("TreeEnsemble", 5)
def _(d):
    x, count = _with_ties_and_gaps(d), d.int(1, 2)
    nodes = {"featureids": d.ints(4, 0, 2), "modes": d.integers(0, 5, 4, dtype=np.uint8)}
    nodes |= {"splits": d.normal(4).round().astype(x.dtype), "missing_value_tracks_true": d.maybe(d.ints(4, 0, 1))}
    nodes |= {
        "truenodeids": [1, 0, 3, 3],
        "trueleafs": [0, 1, 0, 1],
        "falsenodeids": [1, 2, 4, 5],
        "falseleafs": [1] * 4,
    }
    keywords = {"tree_roots": [0, 2], "leaf_targetids": d.ints(6, 0, count - 1), "n_targets": count}
    keywords |= {"leaf_weights": d.normal(6).astype(x.dtype), "aggregate_function": d.maybe(d.int(0, 3))}
    return x, {f"nodes_{key}": value for key, value in nodes.items()} | keywords | {
        "post_transform": d.maybe(d.int(0, 3))
    }


def drawn(op):
    opsets, recipe = CASES[op]
    domain = "" if onnx.defs.has(op) else ML
    for opset in opsets:
        for seed in range(EFFORT * 24 // len(opsets)):
            *operands, keywords = recipe(Draw(op, opset, seed, np.float32, np.float32))
            yield one_node(op, opset, *operands, domain=domain, **keywords)


def test_every_operator_of_the_reference_has_a_case():
    assert set(RIGHT_IN_THE_REFERENCE) - ONLY_IN_THE_REFERENCE <= set(CASES)


def test_onnxruntime_lacks_the_operators_that_have_no_case():
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    standard = {kernel.op_name for kernel in get_all_opkernel_def() if not kernel.domain.startswith("com.")}
    assert standard & ONLY_IN_THE_REFERENCE == set()


def assert_gives(trace, outputs, label):
    assert [str(finding) for finding in trace.findings if finding.kind != "nonfinite"] == [], label
    for name, array in outputs.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(trace.value(name), array, 1e-4, 1e-5, err_msg=label, strict=True)
        else:
            np.testing.assert_array_equal(trace.value(name), array, label, strict=True)


@pytest.mark.parametrize("op", CASES)
def test_the_value_is_onnxruntimes_or_without_that_the_node_is_refused_by_name(op, monkeypatch):
    compared = 0
    for each in drawn(op):
        try:
            outputs = onnxruntime_tensors(each.model, each.inputs)
        except Exception:  # It lacks some dtypes. Its errors share no base class.
            continue
        compared += 1
        trace = wb.run(wb.load(each.model), each.inputs)
        assert_gives(trace, outputs, each.label)
        if next(choice.kernel for choice in trace.kernels("node") if choice.matches) == "onnxruntime":
            with monkeypatch.context() as patch:
                patch.setitem(sys.modules, "onnxruntime", None)
                finding = wb.run(wb.load(each.model), each.inputs).findings[0]
            assert finding.kind == "unsupported" and op in finding.message and "pip install" in finding.message
    assert compared >= 10


@pytest.mark.parametrize(
    "body",
    [
        "t = SequenceInsert(s, x, two)",
        "t = SequenceInsert(s, x, back)",
        "t = SequenceInsert(s, x)",
        "e = SequenceEmpty() t = SequenceInsert(e, x, zero)",
        "t = SequenceErase(s, back)",
        "t = SequenceErase(s)",
        "a = SequenceAt(s, back) t = SequenceConstruct(a, x)",
        "n = SequenceLength(s) t = SequenceInsert(s, x, n)",
        "t = SplitToSequence<axis=-1>(x, two)",
        "t = SplitToSequence<axis=1, keepdims=0>(x)",
        "parts = Constant<value_ints=[1, 0, 2]>() t = SplitToSequence<axis=1>(x, parts)",
        "a = ConcatFromSequence<axis=-1, new_axis=1>(s) b = ConcatFromSequence<axis=-1>(s) t = SequenceConstruct(a, b)",
        "t = Identity(s)",
        "t = SequenceMap<body=g (float[] a, float[] b) => (float[] c) { c = Mul(a, b) }>(s, x)",
    ],
)
def test_sequences(body):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g (float[2,3] x) => (seq(float[]) t) <int64 zero = {{0}}, int64 two = {{2}}, int64 back = {{-2}}>
        {{ s = SplitToSequence(x) {body} }}""")
    inputs = {"x": np.arange(6, dtype=np.float32).reshape(2, 3)}
    ours, theirs = wb.run(wb.load(model), inputs).value("t"), onnxruntime_tensors(model, inputs)["t"]
    assert [part.tolist() for part in ours] == [part.tolist() for part in theirs]


def test_a_map_becomes_a_vector():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        g (map(string, float) x) => (float[1,3] y)
        { y = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b", "c"]>(x) }""")
    inputs = {"x": {"c": 2.0, "a": 0.5, "z": 9.0}}
    assert_gives(wb.run(wb.load(model), inputs), onnxruntime_tensors(model, inputs), "DictVectorizer")


def vendor_model(op, x, weights, opset=17, inside=False, **attributes):
    node = onnx.helper.make_node(
        op, attributes.pop("order", ["x", *weights]), ["y"], "node", None, "com.microsoft", **attributes
    )
    y = onnx.helper.make_tensor_value_info("y", 1, None)
    if inside:
        node.output[0], weights = "z", weights | {"yes": np.array(True)}
        branch = onnx.helper.make_graph([node], "branch", [], [onnx.helper.make_tensor_value_info("z", 1, None)])
        node = onnx.helper.make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch)
    declared = onnx.helper.make_tensor_value_info("x", to_onnx(x.dtype), ["N", *x.shape[1:]])
    stored = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(
        onnx.helper.make_graph([node], op, [declared], [y], stored), opset_imports=opsets, ir_version=10
    )


@pytest.mark.parametrize("inside", [False, True], ids=["plain", "in a branch"])
def test_weights_reach_onnxruntime_as_weights(inside):
    d = Draw("MatMulNBits", 1, 0, np.float32, np.float32)
    x, weights = d.normal(3, 64), {"w": d.integers(0, 255, 16, 2, 16, dtype=np.uint8), "scales": d.uniform(0.1, 1, 32)}
    model = vendor_model("MatMulNBits", x, weights, inside=inside, K=64, N=16, block_size=32, accuracy_level=4)
    assert_gives(wb.run(wb.load(model), x), onnxruntime_tensors(model, {"x": x}), "MatMulNBits")


def test_a_table_of_int4_is_read():
    d = Draw("GatherBlockQuantized", 1, 0, np.float32, np.float32)
    x, weights = np.int64([4, 0]), {"w": d.integers(-8, 7, 5, 32).astype(ml_dtypes.int4), "s": d.uniform(0.1, 1, 5, 2)}
    model = vendor_model("GatherBlockQuantized", x, weights, order=["w", "x", "s"], block_size=16)
    assert_gives(wb.run(wb.load(model), x), onnxruntime_tensors(model, {"x": x}), "GatherBlockQuantized")


def test_a_session_is_kept_until_its_weights_change(monkeypatch):
    x = np.ones((2, 3), np.float32)
    graph, opened = wb.load(vendor_model("TransposeMatMul", x, {"w": x.T})), []
    wb.run(graph, x)
    monkeypatch.setattr(fallback, "open_session", lambda *a, **k: opened.append(a) or open_session(*a, **k))
    assert wb.run(graph, x).value("y").tolist() == [[3, 3]] * 2 and not opened
    assert wb.run(graph, {"x": x, "w": 2 * x.T}).value("y").tolist() == [[6, 6]] * 2


def test_a_vendor_operator_has_a_shape_and_runs_whatever_the_opset_of_the_model():
    x = np.ones((2, 3), np.float32)
    graph = wb.load(vendor_model("TransposeMatMul", x, {"w": np.ones((4, 3), np.float32)}, NEWEST, transB=1))
    assert wb.infer_dims(graph).shape("y") == ("N", 4)
    assert wb.run(graph, x).value("y").tolist() == [[3] * 4] * 2


def test_so_has_one_that_onnxruntime_keeps_in_the_standard_domain():
    graph = from_text("y = SimplifiedLayerNormalization(x, x)", opset=NEWEST)
    assert wb.infer_dims(graph).shape("y") == (2,)
    np.testing.assert_allclose(wb.run(graph, [3, 3]).value("y"), [3, 3], 1e-5)


def test_what_onnxruntime_refuses_is_one_sentence():
    x = np.ones((2, 3), np.int8)
    message = only_finding(wb.run(wb.load(vendor_model("TransposeMatMul", x, {"w": x.T})), x)).message
    assert "TransposeMatMul" in message and "::" not in message and len(message) < 500


LINEAR = "coefficients=[0.1, 0.02, 0.03, 0.05, 0.05, 0.05], intercepts=[0.0, 0.5]"


@pytest.mark.parametrize(
    ("node", "x"),
    [
        ("y = {}FeatureVectorizer<inputdimensions=[2]>", np.float32([1, -5, 2])),
        ("y = {}Imputer<imputed_value_floats=[7.0], replaced_value_float=2.0>", np.float32([1, -5, 2])),
        ("y = {}SVMRegressor<coefficients=[1.0, 2.0, 3.0], rho=[0.5], kernel_params=[0.1, 0.0, 3.0]>", np.ones(3, "f")),
        ("y = {}LinearRegressor<{}, targets=2>", np.float32([1, -5, 2])),
        ('c, y = {}LinearClassifier<{}, classlabels_ints=[7, 9], post_transform="PROBIT">', np.zeros((1, 3), "f")),
        ('y = {}Normalizer<norm="L2">', np.int64([[1, -5, 2]])),
        ("y = {}OneHotEncoder<cats_int64s=[2, 1]>", np.float32([[1, 2.5]])),
    ],
)
def test_vectors_integers_and_fractions_that_the_reference_gets_wrong(node, x):
    signature = f"({'float' if x.dtype == np.float32 else 'int64'}{list(x.shape)} x) => (y)"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 19, "{ML}": 3]> g {signature} {{ {node.format(f"{ML}.", LINEAR)}(x) }}'
    )
    (expected,) = open_session(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(wb.run(wb.load(model), x).outputs["y"], expected, 1e-6, strict=True)


def test_coefficients_are_never_rounded_to_integers():
    b = wb.Builder()
    y = b.op("LinearRegressor", b.input("x", (1, 2), "int64"), domain=ML, coefficients=[0.5, 0.5], intercepts=[0.0])
    trace = wb.run(b.build(y=y), [[1, 2]])
    assert trace.outputs["y"] == 1.5 if trace.ok else only_finding(trace).kind == "unsupported"
