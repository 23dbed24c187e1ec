import numpy as np
import pytest

import workbench as wb
from tests.support.control import CASES, COUNTED, LOCAL, parsed
from tests.support.oracles import finite_differences


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    text, inputs = CASES[name]
    graph, random = wb.load(parsed(text)), np.random.default_rng(0)
    seeds = {output: random.standard_normal(value.shape) for output, value in wb.run(graph, inputs).outputs.items()}
    trace = wb.run(graph, inputs, backward=seeds)
    assert trace.ok
    for input_name, value in inputs.items():
        if value.dtype.kind == "f":
            expected = finite_differences(graph, inputs, input_name, seeds)
            np.testing.assert_allclose(trace.grad(input_name), expected, rtol=1e-5, atol=1e-8, strict=True)


def test_the_gradients_inside_each_iteration_are_kept():
    inputs = CASES["counted"][1]
    trace = wb.run(wb.load(parsed(COUNTED)), inputs, backward="h")
    np.testing.assert_array_equal(trace.inside("h", 3).grad("new"), [1, 1])
    np.testing.assert_array_equal(trace.inside("h", 2).grad("new"), trace.inside("h", 3).grad("old"))
    np.testing.assert_allclose(sum(trace.inside("h", i).grad("w") for i in range(4)), trace.grad("w"))


def test_a_state_passes_on_a_gradient_that_its_first_value_does_not_want():
    graph, inputs = wb.load(parsed(COUNTED)), CASES["counted"][1]
    expected = finite_differences(graph, inputs, "w")
    np.testing.assert_allclose(wb.run(graph, inputs, backward=True, wrt="w").grad("w"), expected, rtol=1e-5)


def test_the_forward_values_are_not_computed_again():
    calls = []
    wb.register("Tanh", kernel=lambda x: calls.append(1) or np.tanh(x))
    assert wb.run(wb.load(parsed(COUNTED)), CASES["counted"][1], backward=True).ok
    assert len(calls) == 4


def test_a_state_that_reaches_no_seed_spoils_nothing():
    text = """g (float a, float b) => (float p) <int64 n = {2}> {
        p, q = Loop(n, "", a, b) <body = step (int64 i, bool go, float u, float v) => (bool go, float u2, float v2) {
            u2 = Add(u, u)
            v2 = Sqrt(v) }> }"""
    trace = wb.run(wb.load(parsed(text)), {"a": 1, "b": 0}, backward=True)
    assert (trace.ok, trace.grad("a"), trace.grad("b")) == (True, 4, 0)


def test_a_long_half_precision_loop_keeps_its_small_terms():
    text = """g (float16 x) => (float16[?] y) <int64 n = {300}> {
        y = Loop(n) <body = step (int64 i, bool go) => (bool go, float16 row) { row = Identity(x) }> }"""
    seed = np.float16([1] * 299 + [2048])
    assert wb.run(wb.load(parsed(text)), 1, backward={"y": seed}).grad("x") == np.float16(2347)


def function_of(op):
    return wb.load(
        parsed(f"g (float[2] x) => (float[2] y) {{ y = local.F(x) }} {LOCAL} F (a) => (b) {{ b = {op}(a) }}")
    )


def test_a_missing_rule_inside_is_named():
    wb.register("Odd", kernel=np.negative, domain="local")
    (finding,) = wb.run(function_of("local.Odd"), backward=True).findings
    assert (finding.kind, finding.node, finding.phase) == ("unsupported", "y", "backward")
    assert finding.message.startswith('In the function F "y": The gradient of Odd "b" cannot be computed')


def test_an_infinite_gradient_is_blamed_on_the_inner_node():
    (finding,) = wb.run(function_of("Sqrt"), [0, 1], backward=True).findings
    assert (finding.kind, finding.phase) == ("nonfinite", "backward")
    assert finding.message.startswith('In the function F "y": The gradient of Sqrt "b" made Inf')


def test_a_registered_rule_takes_the_place_of_the_body():
    wb.register("F", gradient=lambda dy, x: 7 * dy, domain="local")
    assert wb.run(function_of("Sqrt"), backward=True).grad("x").tolist() == [7, 7]


def test_a_sequence_may_be_seeded_and_may_be_in_wrt():
    text = """g (seq(double[2]) xs, double[2] w) => (seq(double[2]) ys) <int64 first = {0}> {
        x = SequenceAt(xs, first)  product = Mul(x, w)  ys = SequenceInsert(xs, product) }"""
    trace = wb.run(wb.load(parsed(text)), {"xs": [[1, 2], [3, 4]], "w": [5, 6]}, backward=True)
    assert (np.stack(trace.grad("xs")).tolist(), trace.grad("w").tolist()) == ([[6, 7], [1, 1]], [1, 2])
