import numpy as np
import pytest
from hypothesis import assume, given, settings

import workbench as wb
from tests.support import sliced
from tests.support.examples import LOOP_INPUTS, cnn, diamond, from_text, mlp, only_finding, rnn, running_sum
from tests.support.oracles import finite_differences
from tests.support.random_graphs import wirings


def assert_same_as_a_backward_pass(graph, inputs=None):
    grads, trace = wb.differentiate(graph), wb.run(graph, inputs, backward=True)
    again = wb.run(grads.graph, trace.inputs)
    assert again.ok and len(again.findings) <= len(trace.findings), again
    for name in (*graph.inputs, *graph.parameters):
        np.testing.assert_allclose(again.outputs[grads.gradient_of(name).tensor], trace.grad(name), 1e-12, strict=True)


def assert_second_derivatives_match(graph, name, inputs=None):
    inputs = wb.run(graph, inputs).inputs
    first = wb.differentiate(graph, wrt=name)
    gradient = first.gradient_of(name).tensor
    seeds = {gradient: np.random.default_rng(1).normal(size=wb.run(graph, inputs).value(name).shape)}
    second = wb.differentiate(first.graph, seeds, name)
    trace = wb.run(second.graph, inputs)
    assert trace.ok, trace
    expected = finite_differences(first.graph, inputs, name, seeds)
    assert np.abs(expected).max() > 1e-6
    np.testing.assert_allclose(trace.value(second.gradient_of(name).tensor), expected, rtol=1e-5, atol=1e-8)


def dynamic():
    b = wb.Builder()
    h = b.Tanh(b.input("x", ("N", 3), "float64") @ b.parameter("w", np.arange(6.0).reshape(3, 2) / 9))
    return b.build(b.Softmax(h * h)[:, :1] + b.Relu(h)[1:][0])


@pytest.mark.parametrize(
    "graph", [mlp(), mlp("float16"), cnn(), rnn(), diamond(), sliced.logarithm_and_square(False), sliced.critic()]
)
def test_the_graph_gives_what_a_backward_pass_gives(graph):
    assert_same_as_a_backward_pass(graph, {"x": [0.2, 3]} if "y" in graph.writer and not graph.parameters else None)


@settings(max_examples=40)
@given(wirings())
def test_so_do_random_graphs_with_loops(graph):
    assume(wb.run(graph).ok)
    assert_same_as_a_backward_pass(graph)


def test_dynamic_axes_stay_dynamic():
    for rows in (2, 5):
        assert_same_as_a_backward_pass(dynamic(), np.ones((rows, 3)))


def test_saving_with_a_dynamic_axis_says_how_to_fix_it(tmp_path):
    b = wb.Builder()
    graph = b.build(b.ReduceMean(b.input("x", ("N",))))
    with pytest.raises(wb.WorkbenchError, match="shapes="):
        wb.save(wb.differentiate(graph).graph, tmp_path / "gradient.onnx")
    wb.save(wb.differentiate(graph, shapes={"N": 4}).graph, tmp_path / "gradient.onnx")
    assert wb.run(wb.load(tmp_path / "gradient.onnx")).value("d(x)").tolist() == [0.25] * 4


def test_the_graph_holds_plain_operators_and_leaves_the_original_alone():
    graph = mlp()
    grads = wb.differentiate(graph, "loss", ["w1", "x"])
    assert grads.graph.outputs == ("loss", "d(w1)", "d(x)") and graph.outputs == ("loss",)
    assert grads.graph.parameters == graph.parameters and grads.findings == []
    assert not any(node.op.endswith("Grad") for node in grads.graph.nodes)
    assert '"d(w1)" and "d(x)"' in repr(grads)


def test_the_derivatives_of_a_sine_go_round():
    b = wb.Builder()
    graph, of = b.build(b.Sin(b.input("x", (), "float64"), name="y")), "y"
    for expected in (np.cos(0.3), -np.sin(0.3), -np.cos(0.3), np.sin(0.3)):
        grads = wb.differentiate(graph, of, "x")
        graph, of = grads.graph, grads.gradient_of("x").tensor
        assert wb.run(graph, 0.3).outputs[of] == pytest.approx(expected)


@pytest.mark.parametrize(("graph", "name"), [(mlp("float64"), "w2"), (cnn("float64"), "w2"), (rnn(), "u")])
def test_second_derivatives(graph, name):
    assert_second_derivatives_match(graph, name)


def test_second_derivatives_with_a_dynamic_axis():
    assert_second_derivatives_match(dynamic(), "x", np.random.default_rng(0).normal(size=(3, 3)))


def test_second_derivatives_through_slices():
    b = wb.Builder()
    x, c = b.input("x", (4,), "float64"), b.buffer("c", (5,))
    c[:3], c[2:4] = b.Exp(x[1:]), x[:2] * x[::2]
    assert_second_derivatives_match(b.build(c * c), "x")


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (sliced.shifted_pair(), {"x": (False, True), "y": (False, True)}),
        (sliced.logarithm_and_square(), {"x": (False, False), "y": (False, True)}),
        (sliced.logarithm_and_square(False), {"x": (True, False), "y": (True, True)}),
        (sliced.quarters(sliced.UPPER_ROWS + sliced.LOWER_ROWS), {"b": (False, False), "c": (False, False)}),
        (sliced.quarters(sliced.UPPER_ROWS), {"b": (True, False), "c": (False, False)}),
        (sliced.quarters(sliced.SHIFTED, pooled=False), {"b": (True, True)}),
        (sliced.quarters(sliced.SHIFTED, pooled=False, identity=True), {"b": (True, True)}),
        (sliced.critic(), {"both": (False, True), "obs": (False, False), "act": (False, False)}),
    ],
    ids=range(1, 9),
)
def test_zero_init_and_summed(graph, expected):
    grads = wb.differentiate(graph)
    assert {name: grads.gradient_of(name)[1:] for name in expected} == expected


def test_a_gradient_that_nothing_reaches_is_zero_initialised():
    b = wb.Builder()
    x = b.input("x", (2,))
    assert wb.differentiate(b.build(b.Floor(x))).gradient_of(x) == ("d(x)", True, False)


def test_the_iterations_of_a_loop():
    grads = wb.differentiate(running_sum())
    trace = wb.run(grads.graph, LOOP_INPUTS)
    assert trace.findings == []
    assert [trace.value(grads.gradient_of("add", index).tensor)[0] for index in (0, 1, None)] == [3, 2, 1]


def test_through_a_branch_there_is_a_first_derivative_and_no_silent_second():
    body = """
        total = ReduceSum<keepdims=0>(x) zero = Constant<value_float=0.0>() positive = Greater(total, zero)
        y = If(positive) <then_branch=t () => (float[2] a) { a = Mul(x, x) },
                          else_branch=e () => (float[2] b) { b = Neg(x) }>
    """
    first = wb.differentiate(from_text(body))
    assert first.findings == []
    assert [wb.run(first.graph, x).value("d(x)").tolist() for x in ([1, 2], [1, -2])] == [[2, 4], [-1, -1]]
    assert only_finding(wb.run(first.graph, [1, 2], backward="d(x)")).kind == "unsupported"


def test_a_missing_rule_names_the_node_before_and_in_the_run():
    wb.register("Cube", kernel=lambda x: x**3)
    b = wb.Builder()
    grads = wb.differentiate(b.build(b.Tanh(b.Cube(b.input("x", (2,)), name="cube"))))
    trace = wb.run(grads.graph)
    for finding in (only_finding(grads), only_finding(trace)):
        assert (finding.kind, finding.node) == ("unsupported", "cube")
    with pytest.raises(wb.WorkbenchError, match="never computed"):
        trace.value("d(x)")


def test_a_users_rule_has_no_second_derivative_and_says_so():
    wb.register("Cube", kernel=lambda x: x**3, gradient=lambda dy, x: dy * 3 * x**2, shape=lambda x: x)
    b = wb.Builder()
    first = wb.differentiate(b.build(b.Cube(b.input("x", (2,)), name="cube")))
    assert wb.run(first.graph, [1, 2]).value("d(x)").tolist() == [3, 12]
    assert only_finding(wb.differentiate(first.graph, "d(x)")).node == "cube.grad"


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda: wb.differentiate(wb.Builder()), "takes a graph"),
        (lambda: wb.differentiate(mlp(), "los"), "Did you mean"),
        (lambda: wb.differentiate(mlp(), False), "of takes"),
        (lambda: wb.differentiate(mlp(), 3), "of takes"),
        (lambda: wb.differentiate(mlp(), "loss", "w3").gradient_of("fc1"), "on a path"),
        (lambda: wb.differentiate(mlp()).gradient_of("fc1", 1), "iteration 1"),
    ],
)
def test_wrong_calls(wrong, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wrong()


def test_an_array_is_no_iteration():
    with pytest.raises(wb.WorkbenchError, match="no gradient in iteration"):
        wb.differentiate(rnn()).gradient_of("u", np.array([0, 1]))
