"""Opsets that onnxruntime does not run, the edges of the specification, and saving a node in a newer opset."""

import dataclasses

import ml_dtypes
import numpy as np
import onnx
import pytest

import workbench as wb
from tests.ops import layer_recipes, recipes  # noqa: F401  They fill RECIPES.
from tests.ops.cases import OLDEST, RECIPES, draws, one_node, versions
from tests.ops.test_gradients import assert_matches_finite_differences
from tests.ops.test_kernels import result, run
from tests.support.examples import only_finding
from tests.support.oracles import onnxruntime_tensors
from workbench.formats.onnx.save import to_model
from workbench.graph.schemas import find_schema, first_opsets

X = np.arange(-4, 4, dtype=np.float32).reshape(1, 2, 2, 2)
PER_CHANNEL = np.float32([10, 20])
INF, LARGEST = np.float32("inf"), np.finfo(np.float32).max
NEWEST = onnx.defs.onnx_opset_version()


def text(*words):
    return np.array(words, object)


@pytest.mark.parametrize("op", [op for op in RECIPES if first_opsets()[op] < OLDEST])
def test_the_first_opsets_give_what_opset_7_gives(op):
    """Where an operator is written alike in both. The others have worked examples."""
    for case in draws(op, OLDEST) if op not in ("Cast", "Dropout", "PRelu", "Selu", "Tile", "Upsample") else ():
        node = case.model.graph.node[0]
        for opset in {find_schema(op, old).onnx.since_version for old in range(first_opsets()[op], OLDEST)}:
            schema, model = find_schema(op, opset), onnx.ModelProto.FromString(case.model.SerializeToString())
            model.opset_import[0].version = opset
            if "consumed_inputs" in schema.onnx.attributes:
                model.graph.node[0].attribute.append(onnx.helper.make_attribute("consumed_inputs", [0]))
            fits = all(attribute.name in schema.onnx.attributes for attribute in node.attribute)
            fits &= all(x.dtype in schema.input(0).dtypes for x in [*case.inputs.values()][:1])
            broadcasts = "broadcast" in schema.onnx.attributes and len({x.shape for x in case.inputs.values()}) > 1
            if fits and len(node.input) <= schema.onnx.max_input and not (broadcasts and op != "Gemm"):
                old, new = (wb.run(wb.load(each), case.inputs) for each in (model, case.model))
                assert old.ok, (opset, case.label, old.findings)
                np.testing.assert_equal(dict(old.outputs), dict(new.outputs), f"{opset}: {case.label}")


@pytest.mark.parametrize(
    ("op", "opset", "operands", "keywords", "expected"),
    [
        ("Add", 6, (X, PER_CHANNEL), {"broadcast": 1, "axis": 1}, X + PER_CHANNEL[:, None, None]),
        ("Div", 1, (X, PER_CHANNEL), {"broadcast": 1, "axis": 2}, X / PER_CHANNEL[:, None]),
        ("Sub", 6, (X, PER_CHANNEL), {"broadcast": 1}, X - PER_CHANNEL),
        ("Less", 1, (X, np.float32([-3, 2])), {"broadcast": 1, "axis": 1}, np.less(X, [[[-3]], [[2]]])),
        ("PRelu", 6, (-abs(X), PER_CHANNEL), {}, -abs(X) * PER_CHANNEL[:, None, None]),
        ("Dropout", 6, (X,), {"is_test": 1}, X),
        ("Gemm", 6, (X[0, 0], X[0, 1], PER_CHANNEL), {"broadcast": 1}, X[0, 0] @ X[0, 1] + PER_CHANNEL),
        (
            "BatchNormalization",
            6,
            (X, *np.float32([[2, 2], [0, 0], [0, 0], [1, 1]])),
            {"is_test": 1, "epsilon": 0.0},
            2 * X,
        ),
        ("Cast", 1, (X,), {"to": "DOUBLE"}, X.astype(np.float64)),
        ("Concat", 1, (X, X), {}, np.concatenate((X, X), 1)),
        ("Reshape", 1, (X,), {"shape": [0, -1]}, X.reshape(1, 8)),
        ("Pad", 1, (PER_CHANNEL,), {"paddings": [1, 0], "value": 5.0}, np.float32([5, 10, 20])),
        ("Upsample", 1, (X,), {"height_scale": 2.0, "width_scale": 1.0}, X.repeat(2, 2)),
        ("Selu", 1, (np.float32(1),), {}, np.float32(1.0507)),
        ("OneHot", 9, (np.full(300, -1), np.int64(2), np.float32([0, 1])), {}, np.zeros((300, 2), "f")),
        ("Clip", 13, (INF, np.float32(0)), {}, LARGEST),
        ("Clip", 13, (np.float16([np.inf, -np.inf]),), {}, np.float16([65504, -65504])),
        ("Clip", 6, (np.float64(np.inf),), {"min": 0.0}, np.float64(LARGEST)),
        ("PRelu", 16, (np.float32([1, 2]), np.float32([np.inf, np.nan])), {}, np.float32([1, 2])),
        ("ReduceMean", 18, (np.int64([2**62] * 4),), {}, np.int64([2**62])),
        ("ReduceL2", 18, (np.int32([2**31 - 1] * 2),), {}, np.int32([2**31 - 1])),
        ("ReduceL2", 18, (np.int32([60000, 60000]),), {}, np.int32([84852])),
        (
            "GridSample",
            20,
            (np.full((1, 1, 2, 2), INF), np.full((1, 1, 1, 2), 9, "f")),
            {},
            np.zeros((1, 1, 1, 1), "f"),
        ),
        ("StringNormalizer", 10, (text("the cat", "café", "The"),), {"stopwords": ["the"]}, text("the cat", "café")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_worked_examples(op, opset, operands, keywords, expected):
    trace = run(op, opset, *operands, **keywords)
    assert trace.ok
    np.testing.assert_array_equal(trace.value("y0"), expected, strict=True)


@pytest.mark.parametrize(("op", "keywords"), [("Mul", {"broadcast": 1, "axis": 1}), ("PRelu", {})])
def test_the_gradient_of_an_operand_that_is_aligned_to_an_axis(op, keywords):
    case = one_node(op, 6, X.astype(np.float64) + 0.5, np.float64([2, 3]), **keywords)
    assert_matches_finite_differences(wb.load(case.model), case.inputs, op)


def test_what_an_old_opset_means_and_no_kernel_does_is_refused_by_name():
    for trace, words in (run("Dropout", 6, X), "is_test=0"), (run("Tile", 1, X, *np.float32([2, 0])), "before opset 6"):
        assert only_finding(trace).kind == "unsupported" and words in only_finding(trace).message


def test_an_infinity_saturates_to_a_type_without_one_from_opset_24():
    old, new = (run("Cast", opset, INF, to=onnx.TensorProto.FLOAT8E4M3FNUZ).value("y0") for opset in (23, 24))
    assert np.isnan(old) and new == ml_dtypes.finfo(new.dtype).max


IMAGE = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
BOXES = np.float32([[0, 0, 3, 3], [1, 1, 1, 1], [-40, -9, 90, 30], [8, 8, 9, 9]]), np.zeros(4, np.int64)
GRID = {"output_height": 2, "output_width": 2}


@pytest.mark.parametrize(
    ("op", "opset", "operands", "keywords"),
    [
        ("RoiAlign", 10, (IMAGE, *BOXES), GRID | {"mode": "max", "sampling_ratio": 1}),
        ("RoiAlign", 16, (IMAGE - 20, *BOXES), GRID | {"mode": "max"}),
        ("RoiAlign", 16, (IMAGE, *BOXES), GRID),
        ("RoiAlign", 16, (np.where(IMAGE == 15, np.nan, IMAGE), BOXES[0][:1], BOXES[1][:1]), GRID),
        *[("Cast", 21, (text("0", "1", "-7", "300"),), {"to": to}) for to in (1, 2, 3, 6, 7, 9, 10, 11)],
        ("Cast", 21, (text("9007199254740993", "100.5"),), {"to": 7}),
        ("Cast", 21, (text("+INF", "-inf", "NaN", "1E8", " 2.5"),), {"to": 1}),
        *[("Cast", 21, (np.array([0, 1, 100], dtype),), {"to": 8}) for dtype in ("?", "i1", "u8", "f2")],
        *[("Cast", 21, (np.array([0.1, 1e20, -np.inf, np.nan, 1 / 3], dtype),), {"to": 8}) for dtype in "fd"],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_edges_agree_with_onnxruntime(op, opset, operands, keywords):
    case = one_node(op, opset, *operands, **keywords)
    ours, theirs = (
        wb.run(wb.load(case.model), case.inputs).value("y0"),
        onnxruntime_tensors(case.model, case.inputs)["y0"],
    )
    if theirs.dtype.kind == "f":
        np.testing.assert_allclose(ours, theirs, 1e-5, strict=True)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_an_attention_mask_of_one_column_is_broadcast_in_opset_23_and_padded_later():
    q, k = np.random.default_rng(0).normal(size=(2, 1, 1, 3, 4))
    q, mask = q[:, :, :2], np.zeros((2, 1))
    np.testing.assert_allclose(result("Attention", 23, q, k, k, mask), result("Attention", 23, q, k, k))
    np.testing.assert_allclose(result("Attention", 24, q, k, k, mask), k[:, :, [0, 0]])
    assert only_finding(run("Attention", 23, q, k, k, np.zeros((2, 2)))).kind == "shape"
    case = one_node("Attention", 23, q, k, k, mask)
    assert_matches_finite_differences(wb.load(case.model), case.inputs, "Attention")


NO_NEWER_SPELLING = {"BatchNormalization", "OneHot", "Resize"}


@pytest.mark.parametrize("op", [op for op in RECIPES if len(versions(op)) > 1 or op in ("Scatter", "Upsample")])
def test_a_node_saved_in_a_newer_opset_gives_the_same_values(op):
    for opset in versions(op):
        for case in [*draws(op, opset)][:3]:
            graph = wb.load(case.model)
            before = wb.run(graph, case.inputs)
            try:
                model = to_model(dataclasses.replace(graph, opsets={"": NEWEST}))
            except wb.WorkbenchError as error:
                assert op in NO_NEWER_SPELLING and f"opset {opset}" in str(error), case.label
                continue
            for node in model.graph.node:
                onnx.checker.check_node(node)
            after = wb.run(wb.load(model), case.inputs)
            assert model.opset_import[0].version == NEWEST and after.ok == before.ok, (case.label, after.findings)
            for name in graph.outputs:
                np.testing.assert_allclose(
                    after.value(name), before.value(name), 1e-5, 1e-6, err_msg=case.label, strict=True
                )


def test_a_builder_that_mixes_opsets_saves_what_it_ran(tmp_path):
    b = wb.Builder(opset=17)
    graph = b.build(y=b.Gelu(b.ReduceMean(b.DFT(b.input("x", (2, 3, 4, 1))), axes=[0])))
    trace = wb.run(graph)
    wb.save(graph, tmp_path / "m.onnx")
    np.testing.assert_array_equal(wb.run(wb.load(tmp_path / "m.onnx"), trace.inputs).outputs["y"], trace.outputs["y"])
    np.testing.assert_allclose(
        onnxruntime_tensors(tmp_path / "m.onnx", trace.inputs)["y"], trace.outputs["y"], atol=1e-5
    )
