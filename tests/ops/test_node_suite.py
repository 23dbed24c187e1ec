"""ONNX's own node tests, through wb.load and wb.run."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import workbench as wb
from workbench.graph.dtypes import is_float
from workbench.ops.core.fallback import Fallback

_OTHER_DRAWS = "it expects the numbers that one generator happened to draw"
FAILURES = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts what hangs over the stated padding, which onnxruntime and the other cases do not"
    ),
    "test_bernoulli": _OTHER_DRAWS,
    "test_bernoulli_double": _OTHER_DRAWS,
    "test_bernoulli_seed": _OTHER_DRAWS,
}


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in load_model_tests(kind="node") if "_expanded" not in case.name]


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None else np.asarray(value)


def assert_same(actual, expected, case):
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, case)
    elif not isinstance(actual, np.ndarray):
        raise AssertionError(f"a {type(actual).__name__} stands for a tensor")
    elif expected.dtype.kind in "OU":
        assert actual.tolist() == expected.tolist()
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if is_float(expected.dtype):
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol  # As ONNX's runner does.
            with np.errstate(invalid="ignore"):
                np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def failure(case):
    """Why a case fails, or None."""
    try:
        graph = wb.load(case.model)
        for inputs, outputs in case.data_sets:
            trace = wb.run(graph, dict(zip(graph.inputs, plain(list(inputs)), strict=True)))
            # Some cases give NaN or Inf on purpose.
            assert not (wrong := [str(finding) for finding in trace.findings if finding.kind != "nonfinite"]), wrong
            for name, expected in zip(graph.outputs, plain(list(outputs)), strict=True):
                assert_same(trace.value(name), expected, case)
    except (AssertionError, wb.WorkbenchError) as error:
        return " ".join(str(error).split())[:300] or "an output differs"
    return None


@functools.cache
def failures():
    return {case.name: reason for case in cases() if (reason := failure(case))}


def test_only_the_listed_cases_fail():
    assert {name: reason for name, reason in failures().items() if name not in FAILURES} == {}
    assert [name for name in FAILURES if name not in failures()] == []
    assert len(failures()) <= 0.02 * len(cases())


def test_most_cases_pass_on_our_own_kernels(monkeypatch):
    monkeypatch.setattr(Fallback, "kernels", lambda self, node: ())
    failed = {case.name: reason for case in cases() if (reason := failure(case))}
    assert {name: why for name, why in failed.items() if name not in FAILURES and "has no kernel" not in why} == {}
    print(f"{len(cases()) - len(failed)} of {len(cases())} pass with no fallback")
    assert len(cases()) - len(failed) >= 1050


def contradictions(case, inputs_as_weights):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs, outputs = (plain(list(values)) for values in case.data_sets[0])
    for declared, value in zip(model.graph.input, inputs, strict=True):
        if inputs_as_weights and declared.type.HasField("tensor_type") and value.size <= 16:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, declared.name))
    dims = wb.infer_dims(wb.load(model))
    yield from map(str, dims.findings)
    for declared, expected in zip(model.graph.output, outputs, strict=True):
        if isinstance(expected, np.ndarray):
            shape, dtype = dims.shape(declared.name), dims.dtype(declared.name)
            sizes = zip(shape or (), expected.shape, strict=False)
            if shape is not None and (len(shape) != expected.ndim or any(type(a) is int and a != b for a, b in sizes)):
                yield f"{shape} for {expected.shape}"
            if dtype is not None and dtype != (object if expected.dtype.kind == "U" else expected.dtype):
                yield f"{dtype} for {expected.dtype}"


@pytest.mark.parametrize("inputs_as_weights", [False, True])
def test_inferred_dims_agree_with_the_outputs_and_raise_no_alarm(inputs_as_weights):
    assert {case.name: found for case in cases() if (found := list(contradictions(case, inputs_as_weights)))} == {}
