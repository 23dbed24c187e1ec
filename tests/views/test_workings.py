"""Every equation that the viewer shows is true: its sides are worked out from their text, and set against the run."""

import re

import numpy as np
import pytest
from hypothesis import given, settings

import workbench as wb
from tests.ops import layer_recipes, recipes  # noqa: F401  They fill RECIPES.
from tests.ops.cases import RECIPES, draws, versions
from tests.support import control, examples, sliced
from tests.support.equations import NoArithmetic, worked_out
from tests.support.oracles import finite_differences
from tests.support.random_graphs import wirings
from workbench.graph.dtypes import is_float
from workbench.views import labels, workings
from workbench.views.formula import gradient_formula
from workbench.views.numbers import numbers
from workbench.views.subjects import subject_of


def steps_of(trace):
    return numbers(subject_of(trace), 0)["workings"]


def lines_of(trace):
    return [line for lines in steps_of(trace).values() for line in lines]


def assert_true(trace):
    """Returns how many sides were worked out."""
    checked = 0
    for step, lines in steps_of(trace).items():
        written = [trace.value(*value) for value in trace.recording.firings[step].writes if value]
        for line in (line for line in lines if " = " in line):
            label, *sides = line.split(" = ")
            assert "but in" not in line
            if " so far " in label:
                shape, results = worked_out(label.partition(" so far")[0], trace).shape, []
                results.append(worked_out(sides[-1], trace, shape))
            elif re.search(r"\) from |set by hand", label):
                results = [each.astype(float) for each in written if isinstance(each, np.ndarray)]
            else:
                results = [worked_out(label, trace)]
            try:
                assert any(all(gives(side, trace, result) for side in sides) for result in results), line
                checked += len(sides)
            except NoArithmetic:
                assert len(sides) == 1 or any(gives(sides[-1], trace, result) for result in results), line
    return checked


def gives(side, trace, result):
    value = worked_out(side, trace, result.shape)
    scale = np.abs(result[np.isfinite(result)]).max(initial=1)
    slack = 1e-3 * scale if re.search(r"\d\.\d", side) and re.search("[a-df-z]", side) else 1e-6 * scale
    return value.shape == result.shape and np.allclose(value, result, 2e-3, slack, equal_nan=True)


def rule(graph, inputs, node):
    trace = wb.run(graph, inputs, backward=True)
    return gradient_formula(trace.plan, trace.plan.full_graph.by_name[f"{node}.grad"])


def of_a_scalar(function):
    b = wb.Builder()
    return b.build(y=function(b, b.input("x", ())))


def test_a_step_has_names_then_numbers_then_the_result():
    trace = wb.run(of_a_scalar(lambda b, x: b.Sqrt(x, name="root")), 4, backward=True)
    assert lines_of(trace) == [
        "root = sqrt(x) = sqrt(4) = 2",
        "d(root) = 1",
        "d(x) = d(root) / (2 · root) = 1 / (2 · 2) = 0.25",
    ]


def test_the_parts_of_a_sum_arrive():
    trace = wb.run(of_a_scalar(lambda b, x: b.Mul(x, x, name="square")), 3, backward=True)
    assert lines_of(trace)[2:] == [
        "d(x) from square (use 1 of 2) = d(square) · x = 1 · 3 = 3",
        "d(x) from square (use 2 of 2) = d(square) · x = 1 · 3 = 3",
        "d(x) so far (2 of 2 parts) = 3 from square + 3 from square",
        "d(x) = 3 from square + 3 from square = 6",
    ]
    trace = wb.run(of_a_scalar(lambda b, x: b.Neg(x, name="minus") + b.Exp(x, name="exp")), 0, backward=True)
    assert "d(x) so far (1 of 2 parts) = 1 from exp" in lines_of(trace)
    assert lines_of(trace)[-1] == "d(x) = 1 from exp + (−1 from minus) = 0"


@pytest.mark.parametrize(
    ("power", "expected"), [(2, "d(y) · 2 · x"), (3, "d(y) · 3 · x^2"), (-1, "d(y) · (−1) · x^(−2)")]
)
def test_constants_fold(power, expected):
    assert rule(of_a_scalar(lambda b, x: b.Pow(x, power, name="y")), 3, "y") == f"d(x) = {expected}"


def test_a_layer_is_written_in_its_own_names_with_the_sum_over_the_batch():
    b = wb.Builder()
    x, w, bias = b.input("x", (8, 3)), b.parameter("w", np.ones((3, 4), "f")), b.parameter("b", np.ones(4, "f"))
    assert rule(b.build(b.Gemm(x, w, bias, name="fc")), None, "fc") == (
        "d(x) = d(fc) @ wᵀ; d(w) = xᵀ @ d(fc); d(b) = sum(d(fc), axis=0)"
    )


@pytest.mark.parametrize(
    ("x", "w", "expected"),
    [
        ((3,), (3,), "d(x) = d(y) · w; d(w) = x · d(y)"),
        ((3,), (3, 2), "d(x) = d(y) @ wᵀ; d(w) = outer(x, d(y))"),
        ((2, 3), (3,), "d(x) = outer(d(y), w); d(w) = xᵀ @ d(y)"),
    ],
)
def test_vectors_stay_vectors(x, w, expected):
    b = wb.Builder()
    assert rule(b.build(b.MatMul(b.input("x", x), b.input("w", w), name="y")), None, "y") == expected


def test_a_large_tensor_has_names_only():
    b = wb.Builder()
    x = b.input("x", (7,))
    assert lines_of(wb.run(b.build(b.Add(b.Exp(x, name="e"), x, name="y")), backward=True)) == [
        "e = exp(x)",
        "y = e + x",
        "d(e) = d(y)",
        "d(x) from y = d(y)",
        "d(x) from e = d(e) · e",
        "d(x) = d(x) from y + d(x) from e",
    ]


def test_a_difference_of_near_numbers_gets_the_digits_that_it_needs():
    trace = wb.run(of_a_scalar(lambda b, x: b.Tanh(x, name="t")), 5, backward=True)
    assert "0.9999092" in lines_of(trace)[-1]
    assert assert_true(trace)


def test_what_the_run_has_is_not_passed_off_as_the_arithmetic():
    half = wb.with_precision(of_a_scalar(lambda b, x: b.Mul(x, x, name="square")), "float16")
    assert any(
        line.endswith("= 300 · 300 = 90000, but in float16 the run has Inf") for line in lines_of(wb.run(half, 300))
    )
    wb.register("Exp", lambda x: x + 1)
    try:
        (line,) = lines_of(wb.run(of_a_scalar(lambda b, x: b.Exp(x)), 1))
    finally:
        wb.unregister("Exp")
    assert line == "y = exp(x) = exp(1) = 2.718, but in float32 the run has 2"


@pytest.mark.parametrize("x", [0, -0.0, -1, np.inf, np.nan, 1e-30, 3e30])
def test_zeros_infinities_and_nans(x):
    graph = of_a_scalar(lambda b, x: b.Relu(b.Sqrt(x)) + b.Reciprocal(x) + b.Log(x))
    lines = lines_of(trace := wb.run(graph, x, backward=True))
    assert any("but in float32" in line for line in lines) if x in (1e-30, 3e30) else assert_true(trace)


def test_names_that_look_like_arithmetic_are_quoted_and_stay_distinct():
    b = wb.Builder()
    tail = "/attention/output/dense/MatMul"
    left, right = b.input(f"/0{tail}", ()), b.input(f"/1{tail}", ())
    trace = wb.run(b.build(b.Mul(b.Sub(left, right, name="{a} - b"), b.input("7", ()), name="NaN")), backward=True)
    assert lines_of(trace)[0].startswith(f'"{{a}} - b" = "/0{tail}" − "/1{tail}" = ')
    assert lines_of(trace)[1].startswith('"NaN" = "{a} - b" · "7" = ')


@pytest.mark.parametrize("op", sorted(RECIPES))
def test_every_operator(op, monkeypatch):
    monkeypatch.setattr(labels, "_MOST_ELEMENTS_WRITTEN_OUT", 24)
    monkeypatch.setattr(workings, "_LONGEST_ARITHMETIC", 10_000)
    for opset in {versions(op)[0], versions(op)[-1]}:
        for wide, narrow in zip(draws(op, opset, np.float64), draws(op, opset), strict=True):
            case = wide if wide.valid else narrow
            trace = wb.run(graph := wb.load(case.model), case.inputs)
            floats = {name: y for name, y in trace.outputs.items() if is_float(getattr(y, "dtype", None))}
            if floats and any(is_float(x.dtype) for x in case.inputs.values()):
                seeds = {name: np.random.default_rng(0).normal(size=y.shape) for name, y in floats.items()}
                trace = wb.run(graph, case.inputs, backward=seeds)
            assert_true(trace)


def assert_ends_on_finite_differences(trace, name):
    (line,) = (line for line in lines_of(trace) if line.startswith(f"d({name}) = "))
    expected = finite_differences(trace.graph, trace.inputs, name)
    np.testing.assert_allclose(worked_out(line.rpartition(" = ")[2]), expected, 1e-3, 1e-6)


@given(wirings())
@settings(max_examples=60, deadline=None, derandomize=True)
def test_forks_and_loops(graph):
    trace = wb.run(graph, {"x": [0.5, -1.25]}, backward=True)
    if trace.ok:
        assert assert_true(trace)
        assert_ends_on_finite_differences(trace, "x")


def test_a_long_sum_counts_its_earlier_parts():
    b = wb.Builder()
    rows = b.pop(b.constant(np.arange(1.0, 9.0), "float64"), name="row")
    trace = wb.run(b.build(b.stack(b.Mul(rows, b.input("k", (), "float64"), name="m"), count=8)), 2, backward=True)
    assert lines_of(trace)[-1] == "d(k) = 30 from 5 earlier parts + 3 from m[2] + 2 from m[1] + 1 from m[0] = 36"
    assert "d(k) from m[7] = d(m[7]) · row[7] = 1 · 8 = 8" in lines_of(trace)
    assert assert_true(trace)


@pytest.mark.parametrize("cuts", [((0, 3), (3, 6)), ((0, 4), (2, 6)), ((0, 2), (4, 6)), ((0, 3), (2, 5))])
def test_slices(cuts):
    b = wb.Builder()
    x = b.input("x", (6,), "float64")
    trace = wb.run(b.build(x[slice(*cuts[0])] * 3, x[slice(*cuts[1])] * 10), backward=True)
    assert "at [{}:{}] from View".format(*cuts[1]) in lines_of(trace)[-1]
    assert assert_true(trace)
    assert_ends_on_finite_differences(trace, "x")


@given(sliced.random_writes())
@settings(max_examples=25, deadline=None, derandomize=True)
def test_buffers(drawn):
    assert_true(wb.run(drawn[0], backward=True))


@pytest.mark.parametrize("name", control.CASES)
def test_bodies(name):
    text, inputs = control.CASES[name][:2]
    traces, checked = [wb.run(wb.load(control.parsed(text)), inputs, backward=True)], 0
    for trace in traces:
        checked += assert_true(trace)
        for node in trace.graph.nodes:
            traces += [trace.inside(node.name, at) for at in range(trace.iterations_inside(node.name))]
    assert checked
    assert len(traces) > 1 or name in ("no iterations", "sequences")


def edited(name, value):
    debugger = wb.debug(
        of_a_scalar(lambda b, x: b.Pow(b.Sqrt(x, name="root"), b.constant(2, "f", "k"))), 4, backward=True
    )
    debugger.resume()
    debugger.set_value(name, value)
    debugger.resume()
    assert assert_true(debugger.trace)
    return debugger.trace


def test_edits():
    lines = lines_of(edited("root", 10))
    assert lines[:2] == ["root, set by hand = 10", "y = root^2 = 10^2 = 100"]
    assert lines[-2:] == ["d(x) = 5", "The rule uses what the node itself gave for root, wherever that is finite."]
    assert lines_of(edited("d(root)", 8))[-2:] == [
        "d(root), set by hand = 8",
        "d(x) = d(root) / (2 · root) = 8 / (2 · 2) = 2",
    ]
    trace = edited("k", 3)
    assert "d(root) = d(y) · 3 · root^2 = 1 · 3 · 2^2 = 12" in lines_of(trace)
    assert gradient_formula(trace.plan, trace.plan.backward.nodes[1], trace.recording).endswith("3 · root^2")


def test_a_placement_has_none():
    assert steps_of(wb.heft({"a": {"cpu": 1}, "b": {"cpu": 2}}, {("a", "b"): 1})) == {}


def test_a_saved_trace_has_the_same_workings(tmp_path):
    trace = wb.run(examples.rnn(), backward=True)
    trace.save(tmp_path / "run.wbtrace")
    assert steps_of(wb.open_trace(tmp_path / "run.wbtrace")) == steps_of(trace) != {}
