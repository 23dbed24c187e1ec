import numpy as np
import onnx
import onnxruntime
import pytest

import workbench as wb
from tests.support.examples import cnn, from_text, mlp, only_finding, without_its_source
from tests.support.faults import with_node, with_weight


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_onnxruntime():
    onnx.checker.check_model("bug.onnx")
    return onnxruntime.InferenceSession("bug.onnx").run(None, dict(np.load("bug.npz")))


def again(**options):
    return wb.run(wb.load("bug.onnx"), "bug.npz", **options)


def test_the_node_that_made_a_nan():
    trace = wb.run(with_node(mlp(), "relu2", op="Sqrt"), wb.run(mlp()).inputs)
    assert [path.name for path in wb.save_reproduction(trace, "bug")] == ["bug.onnx", "bug.npz"]
    np.testing.assert_allclose(in_onnxruntime()[0], trace.value("relu2"), rtol=1e-6)
    assert ([node.name for node in again().graph.nodes], again().graph.weights) == (["relu2"], {})
    assert only_finding(again()).message == trace.findings[0].message.replace(' It reaches the output "loss".', "")


def test_the_culprit_gets_the_operands_of_the_reference():
    faulty = with_weight(with_weight(cnn(), "w2", np.negative), "w1", lambda w: w * (1 + 1e-6))
    comparison, reference = wb.compare(faulty, cnn()), wb.run(cnn())
    assert wb.save_reproduction(comparison, "bug.onnx")[2].name == "bug.expected.npz"
    np.testing.assert_array_equal(np.load("bug.npz")["pool"], reference.value("pool"))
    np.testing.assert_allclose(in_onnxruntime()[0], -np.load("bug.expected.npz")["conv2"], atol=1e-6)
    assert list(wb.load("bug.onnx").weights) == ["w2"]
    assert wb.compare(wb.load("bug.onnx"), "bug.expected.npz", "bug.npz").culprit == "conv2"


def test_the_suspects_come_too():
    reference = wb.run(mlp())
    some = {name: reference.value(name) for name in ("fc1", "relu2")}
    wb.save_reproduction(wb.compare(with_node(mlp(), "relu1", op="Abs"), some), "bug")
    assert again().order() == ["relu1", "fc2", "relu2"]
    assert not wb.compare(again(), "bug.expected.npz").ok


def test_a_gradient():
    b = wb.Builder()
    graph = b.build(b.Sqrt(b.input("x", (2,)) * 2, name="root") * 3)
    wb.save_reproduction(wb.run(graph, [1, 0], backward=True), "bug")
    assert np.load("bug.seeds.npz")["root"].tolist() == [3, 3]
    finding = only_finding(again(backward=dict(np.load("bug.seeds.npz"))))
    assert (finding.node, finding.phase) == ("root", "backward")


def test_nothing_is_left_of_an_earlier_reproduction(tmp_path):
    graph = from_text("y = Sqrt(x)")
    assert wb.save_reproduction(wb.run(graph, [1, 0], backward=True), "bug")[2].name == "bug.seeds.npz"
    np.savez("bug.expected.npz", mine=[1])
    wb.save_reproduction(wb.run(graph, [1, -1]), "bug")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bug.expected.npz", "bug.npz", "bug.onnx"]


def test_a_forward_nan_that_only_the_gradient_shows():
    b = wb.Builder()
    x = b.input("x", (2,))
    wb.save_reproduction(wb.run(b.build(b.Where(x > 0, b.Sqrt(x, name="root"), x)), [-1, 4], backward=True), "bug")
    assert np.isnan(again(backward=dict(np.load("bug.seeds.npz"))).grad("x")[0])


def test_a_wrong_gradient_in_a_later_iteration_of_training():
    wb.save_golden(mlp(), "golden.npz", None, 3, wb.SGD(0.5))
    arrays = dict(np.load("golden.npz"))
    wb.save_reproduction(wb.compare(mlp(), arrays | {"2/gradient/w2": -arrays["2/gradient/w2"]}), "bug")
    np.testing.assert_array_equal(wb.load("bug.onnx").weights["w2"], arrays["1/weight/w2"])
    trace = again(backward=dict(np.load("bug.seeds.npz")))
    np.testing.assert_array_equal(trace.grad("w2"), arrays["2/gradient/w2"])
    with pytest.raises(wb.WorkbenchError, match='update of "w2"'):
        wb.save_reproduction(wb.compare(mlp(), arrays | {"2/weight/w2": -arrays["2/weight/w2"]}), "bug")


def test_the_turn_of_a_loop_that_went_wrong():
    b = wb.Builder()
    rows = b.Log(b.pop(b.input("x", (3, 1))), name="log")
    wb.save_reproduction(wb.run(b.build(b.stack(rows, count=3)), [[1], [-2], [3]]), "bug")
    assert [array.tolist() for array in np.load("bug.npz").values()] == [[-2]]


def test_the_turn_of_a_loop_whose_gradient_went_wrong():
    b = wb.Builder()
    rows = b.Sqrt(b.pop(b.input("x", (3, 1))), name="root")
    wb.save_reproduction(wb.run(b.build(b.stack(rows, count=3)), [[1], [0], [3]], backward=True), "bug")
    assert only_finding(again(backward=dict(np.load("bug.seeds.npz")))).node == "root"


def test_a_node_that_failed():
    graph = from_text("s = Sin(x)  i = Constant<value = int64[1] {5}>()  e = Abs(i)  [pick] y = Gather(s, e)")
    trace = wb.run(graph)
    wb.save_reproduction(trace, "bug")
    assert only_finding(again()).node == trace.findings[0].node == "pick"


def test_the_node_at_which_a_comparison_stopped():
    comparison = wb.compare(with_node(mlp(), "fc2", inputs=("relu1", "w1", "b2")), mlp())
    assert [path.name for path in wb.save_reproduction(comparison, "bug")] == ["bug.onnx", "bug.npz"]
    assert (only_finding(again()).node, only_finding(again()).kind) == ("fc2", "shape")


def test_a_branch_takes_what_it_reads_from_outside():
    graph = from_text(
        """yes = Constant<value = bool {1}>()  s = Neg(x)
        [choice] y = If(yes) <then_branch = a () => (float[2] r) { r = Log(s) },
            else_branch = b () => (float[2] t) { t = Abs(s) }>"""
    )
    wb.save_reproduction(wb.run(graph, [1, -1]), "bug")
    np.testing.assert_array_equal(in_onnxruntime()[0], [np.nan, 0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_named_node_in_half_precision(dtype):
    trace = wb.run(wb.with_precision(mlp(), dtype))
    wb.save_reproduction(trace, "bug", node="fc2")
    np.testing.assert_array_equal(again().value("fc2"), trace.value("fc2"))


def test_names_that_numpy_would_take_for_arguments_or_folders():
    b = wb.Builder()
    graph = b.build(b.Div(b.input("file", (1,)), b.input("../allow_pickle", (1,)), name="<b>"))
    wb.save_reproduction(wb.run(graph, {"file": [0], "../allow_pickle": [0]}), "bug")
    assert only_finding(again()).node == "<b>"


def test_an_error_in_a_weight_is_not_put_on_a_node_with_a_warning():
    b = wb.Builder()
    x = b.input("x", (2,))
    graph = b.build(b.Tanh(b.Exp(x * 100)) + b.parameter("w", np.float32([np.nan, 1])))
    with pytest.raises(wb.WorkbenchError, match='weight "w" holds NaN'):
        wb.save_reproduction(wb.run(graph, [1, 1]), "bug")


def test_no_model_is_written_without_its_data(tmp_path):
    graph = from_text("q = SequenceConstruct(x)  i = Constant<value = int64 {0}>()  [at] y = SequenceAt(q, i)")
    with pytest.raises(wb.WorkbenchError, match="sequence"):
        wb.save_reproduction(wb.run(graph), "bug", node="at")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.save_reproduction(mlp(), "bug"), "a trace or a comparison"),
        (lambda: wb.save_reproduction(wb.run(mlp()), "bug"), "No node is blamed"),
        (lambda: wb.save_reproduction(wb.compare(mlp(), mlp()), "bug"), "No node is blamed"),
        (lambda: wb.save_reproduction(wb.run(mlp()), "bug", node="fc9"), "no node"),
        (lambda: wb.save_reproduction(wb.run(without_its_source()), "bug"), "never computed"),
        (lambda: wb.save_reproduction(wb.run(mlp()), "absent/bug", node="fc1"), "absent"),
        (lambda: wb.save_reproduction(wb.run(mlp()), ".", node="fc1"), "folder"),
    ],
)
def test_a_wrong_call_writes_nothing(call, message, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=message):
        call()
    assert not list(tmp_path.iterdir())
