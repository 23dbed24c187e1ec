"""Every kernel in every version, with random attributes, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_tensor_value_info
from onnx.reference import ReferenceEvaluator

import workbench as wb
from tests.ops import layer_recipes, recipes  # noqa: F401  They fill RECIPES.
from tests.ops.cases import RECIPES, draws, versions
from tests.support.oracles import onnxruntime_tensors
from workbench.graph.dtypes import HALF_PRECISION, to_onnx
from workbench.ops.core import registry

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
TESTED_APART = {op for domain, op in registry.built_in if "Sequence" in op and not domain} - {"ReverseSequence"} | {
    "OptionalHasElement",
    "SimplifiedLayerNormalization",
    "StringNormalizer",
}
ON_INTEGERS = (
    "Abs Add CumSum Einsum Gemm MatMul Max Min Mul Neg Pad ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum "
    "ReduceSumSquare Relu ScatterElements ScatterND Sign Sub TopK"
)


def ours(case):
    trace = wb.run(wb.load(case.model), case.inputs)
    assert [str(finding) for finding in trace.findings if finding.kind != "nonfinite"] == [], case.label
    assert next(choice.kernel for choice in trace.kernels("node") if choice.matches) == "numpy"
    return trace.outputs


def theirs(case):
    """onnxruntime lacks the newest opsets and a few attributes. There the reference evaluator stands in."""
    try:
        return onnxruntime_tensors(case.model, case.inputs)
    except Exception:  # Its errors share no base class.
        evaluator = ReferenceEvaluator(case.model)
        return dict(zip(evaluator.output_names, evaluator.run(None, case.inputs), strict=False))


def assert_agrees(case):
    actual, expected = ours(case), theirs(case)
    if case.label.startswith("BatchNormalization"):
        expected.pop("y4", None)  # The saved variance, in whose place onnxruntime puts 1 / deviation.
    for name, array in expected.items():
        if case.label.startswith("Attention"):  # Where a score is masked, onnxruntime shows the lowest finite number.
            array = np.where(array == np.finfo(np.float32).min, -np.inf, array)
        elif isinstance(array, list):  # The reference wraps an optional.
            (array,) = array
        np.testing.assert_allclose(actual[name], array, 1e-4, 1e-4, err_msg=f"{name} of {case.label}", strict=True)


def test_every_operator_has_a_recipe():
    with_kernel = {op for (domain, op), operator in registry.built_in.items() if not domain and operator.kernels}
    assert with_kernel - RANDOM - TESTED_APART == set(RECIPES)


@pytest.mark.parametrize("op", RECIPES)
def test_a_kernel_agrees_with_onnxruntime(op):
    for opset in versions(op):
        for case in draws(op, opset):
            assert_agrees(case)


@pytest.mark.parametrize("op", ON_INTEGERS.split())
def test_a_kernel_agrees_on_integers(op):
    for case in draws(op, versions(op)[-1], np.int32):
        assert_agrees(case)


def as_vectors(case):
    """The case again for each scalar operand, with that one shaped [1], as some exporters write it."""
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in case.model.graph.initializer}
    operands, model = case.inputs | constants, onnx.ModelProto.FromString(case.model.SerializeToString())
    del model.graph.initializer[:], model.graph.input[:]
    model.graph.input.extend(make_tensor_value_info(name, to_onnx(x.dtype), None) for name, x in operands.items())
    for name, x in operands.items():
        if not x.ndim:
            yield case._replace(label=f"{case.label}, {name} as [1]", model=model, inputs=operands | {name: x[None]})


def test_a_vector_of_one_stands_for_a_scalar_wherever_onnxruntime_allows_it():
    accepted = 0
    for op in RECIPES:
        known = [opset for opset in versions(op) if opset <= 25]  # To onnxruntime.
        for case in as_vectors(next(draws(op, known[-1]))) if known else ():
            try:
                onnxruntime_tensors(case.model, case.inputs)
            except Exception:  # Its errors share no base class.
                continue
            assert_agrees(case)
            accepted += 1
    assert accepted >= 20


@pytest.mark.parametrize("half", sorted(HALF_PRECISION, key=str), ids=str)
def test_half_precision_is_the_float32_result_rounded_once(half):
    for op in sorted(set(RECIPES) - {"Cast", "QuantizeLinear"}):  # These two are asked for a precision.
        opset = versions(op)[-1]
        narrow, wide = (next(draws(op, opset, dtype=dtype, rounded_to=half)) for dtype in (half.type, np.float32))
        if narrow.valid and any(x.dtype == half for x in narrow.inputs.values()):
            wide = wide._replace(inputs=narrow.inputs)
            for actual, expected in zip(ours(narrow).values(), ours(wide).values(), strict=True):
                np.testing.assert_array_equal(actual, expected.astype(actual.dtype), narrow.label)
