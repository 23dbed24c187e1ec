import numpy as np
import pytest
from hypothesis import assume, given, settings

import workbench as wb
from tests.support.examples import LOOP_INPUTS, cnn, diamond, from_text, mlp, only_finding, rnn, running_sum
from tests.support.oracles import finite_differences
from tests.support.random_graphs import wirings


def assert_gradients_match(graph, inputs=None):
    trace = wb.run(graph, inputs, backward=True)
    assert trace.ok, trace
    for name in (*graph.inputs, *graph.parameters):
        expected = finite_differences(graph, trace.inputs, name)
        np.testing.assert_allclose(trace.grad(name), expected, rtol=1e-5, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("graph", [mlp("float64"), cnn("float64"), rnn()], ids=["mlp", "cnn", "rnn"])
def test_gradients_agree_with_finite_differences(graph):
    assert_gradients_match(graph)


@settings(max_examples=120)
@given(wirings())
def test_so_do_those_of_random_graphs_with_loops(graph):
    assume(wb.run(graph).ok)
    assert_gradients_match(graph)


def test_the_running_sum():
    trace = wb.run(running_sum(), LOOP_INPUTS, backward=True)
    assert trace.findings == []
    assert trace.outputs["stack"].tolist() == [[0, 0], [1, 2], [4, 6], [9, 12]]
    assert trace.grad("x").tolist() == [[3, 3], [2, 2], [1, 1]]
    assert trace.grad("z").tolist() == [4, 4]
    assert [trace.value("add", index).tolist() for index in range(trace.iterations("add"))] == [[1, 2], [4, 6], [9, 12]]
    assert [trace.grad("add", index)[0] for index in range(3)] == [3, 2, 1]


def test_a_tensor_with_two_readers_gets_a_sum_node():
    order = wb.run(diamond(), backward=True).order("backward")
    assert order == ["add.seed", "add.grad", "d.grad", "c.grad", "b.grad", "a.sum", "a.grad"]


def test_a_wrt_with_no_path_gets_a_zero_fill():
    b = wb.Builder()
    x, unused = b.input("x", (2,)), b.input("unused", (3,))
    trace = wb.run(b.build(b.Floor(x) * 2), backward=True)
    assert trace.grad(unused).tolist() == [0, 0, 0]
    assert trace.grad(x).tolist() == [0, 0]
    assert {"x.zeros", "unused.zeros"} <= set(trace.order("backward"))


def test_seeds_by_name_and_by_array():
    b = wb.Builder()
    h = b.Mul(b.input("x", (2,)), 3, name="h")
    graph = b.build(h, y=h * h)
    inputs = {"x": [1, 2]}
    assert wb.run(graph, inputs, backward=True).grad("x").tolist() == [21, 39]
    assert wb.run(graph, inputs, backward="y").grad("x").tolist() == [18, 36]
    assert wb.run(graph, inputs, backward={"y": [1, 0], "h": 2}).grad("x").tolist() == [24, 6]
    only_h = wb.run(graph, inputs, backward="y", wrt=["h"])
    assert only_h.grad("h").tolist() == [6, 12]
    with pytest.raises(wb.WorkbenchError, match="no path from wrt"):
        only_h.grad("x")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backward": "nope"}, "no tensor"),
        ({"backward": {"add": [1, 2, 3]}}, "is 3, but the tensor is 2"),
        ({"backward": 1.5}, "names of one or more tensors"),
        ({"backward": True, "wrt": []}, "names of one or more tensors"),
        ({"wrt": "x"}, "backward=True"),
    ],
)
def test_a_wrong_request_raises(arguments, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.run(diamond(), **arguments)


def test_a_missing_rule_is_a_finding_and_never_a_zero():
    wb.register("Mystery", kernel=np.sinh)
    b = wb.Builder()
    trace = wb.run(b.build(b.Relu(b.Mystery(b.input("x", (2,)), name="m"))), backward=True)
    finding = only_finding(trace)
    assert (finding.kind, finding.node, finding.phase) == ("unsupported", "m", "backward")
    assert trace.grad("m").tolist() == [1, 1]
    with pytest.raises(wb.WorkbenchError, match="no gradient rule for Mystery"):
        trace.grad("x")


def test_gradients_pass_through_shapes_that_depend_on_data():
    graph = from_text("r = Reshape(x, s) m = Mul(r, r) y = Transpose(m)", "(double[6] x, int64[2] s) => (double[] y)")
    trace = wb.run(graph, {"x": range(6), "s": [2, 3]}, backward=True)
    assert trace.dims.shape("y") == (None, None)
    assert trace.grad("x").tolist() == [0, 2, 4, 6, 8, 10]


def test_half_precision_gradients_keep_their_dtype():
    b = wb.Builder()
    trace = wb.run(b.build(b.Gelu(b.input("x", (2,), "float16"))), {"x": [300, 0]}, backward=True)
    assert (trace.grad("x").dtype, trace.grad("x").tolist()) == (np.float16, [1, 0.5])


def test_a_lone_exponent_in_a_file_is_no_parameter():
    graph = from_text("y = Pow(x, p)", "(float[2] x) => (float[2] y) <float p = {2}>")
    trace = wb.run(graph, {"x": [-1, 3]}, backward=True)
    assert (trace.findings, trace.grad("x").tolist()) == ([], [-2, 6])
