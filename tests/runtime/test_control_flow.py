import numpy as np
import onnx
import onnxruntime
import pytest

import workbench as wb
from tests.support.control import BRANCH, CASES, COUNTED, FUNCTIONS, LOCAL, NESTED, SCAN, WHILE, parsed


def load(text, opset=18):
    return wb.load(parsed(text, opset))


def by_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def found(trace):
    """BRANCH is out of order on purpose, which is a warning."""
    return [finding for finding in trace.findings if "comes before the writer" not in finding.message]


def only(trace):
    (finding,) = found(trace)
    return finding


@pytest.mark.parametrize("name", CASES)
def test_outputs_match_onnxruntime_and_the_inferred_dims(name):
    text, inputs = CASES[name]
    graph = load(text)
    trace = wb.run(graph, inputs)
    assert found(trace) == []
    for output, expected in zip(graph.outputs, by_onnxruntime(parsed(text), inputs), strict=True):
        np.testing.assert_allclose(trace.value(output), expected, rtol=1e-6, strict=True)
        assert trace.dims.dtype(output) == expected.dtype
        for inferred, size in zip(trace.dims.shape(output) or (), expected.shape, strict=False):
            assert inferred in (None, size)


@pytest.mark.parametrize("name", CASES)
def test_a_saved_model_runs_the_same(name, tmp_path):
    text, inputs = CASES[name]
    wb.save(load(text), tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx")
    again = by_onnxruntime(onnx.load(tmp_path / "m.onnx"), inputs)
    for actual, expected in zip(again, by_onnxruntime(parsed(text), inputs), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_shapes_are_known_through_bodies_before_the_run():
    assert wb.infer_dims(load(BRANCH)).shape("y") == (3,)
    assert wb.infer_dims(load(COUNTED)).shape("all") == (None, 2)
    assert wb.infer_dims(load(SCAN)).shape("zs") == (2, 3)
    assert wb.infer_dims(load(FUNCTIONS)).shape("y") == (3,)
    assert wb.infer_dims(load(CASES["growing"][0])).shape("y") is None


def test_a_capture_is_a_dependency():
    trace = wb.run(load(BRANCH), CASES["then"][1])
    assert trace.order() == ["w2", "y"]
    assert {counter.tensor for counter in trace.counters("y")} == {"c", "x", "w2"}
    stalled = wb.run(load(BRANCH), {"x": [1, 2, 3], "c": False})
    assert (only(stalled).kind, only(stalled).waiting) == ("stall", ("y",))


def test_each_iteration_can_be_inspected():
    inputs = CASES["counted"][1]
    trace, state = wb.run(load(COUNTED), inputs), inputs["h0"]
    assert trace.iterations_inside("h") == 4
    for iteration in range(4):
        inside = trace.inside("h", iteration)
        np.testing.assert_allclose(inside.value("mixed"), state @ inputs["w"])
        assert inside.value("i") == iteration
        assert inside.order() == ["on", "mixed", "new", "count", "row"]
        state = np.tanh(state @ inputs["w"])
    assert trace.inside("h").value("i") == 3
    with pytest.raises(wb.WorkbenchError, match="ran 4 times, so it has no iteration 4"):
        trace.inside("h", 4)


def test_inside_goes_to_any_depth_and_says_when_there_is_nothing():
    inputs = CASES["nested"][1]
    trace = wb.run(load(NESTED), inputs)
    assert [trace.inside("y", i).inside("new").graph.name for i in range(4)] == ["yes", "yes", "no", "no"]
    np.testing.assert_allclose(trace.inside("y", 0).inside("new").inside("a").value("sine"), np.sin(inputs["x"]))
    with pytest.raises(wb.WorkbenchError, match="no graph inside"):
        trace.inside("y").inside("early")
    with pytest.raises(wb.WorkbenchError, match="is ready"):
        wb.debug(load(NESTED), inputs).trace.inside("y")


def test_the_viewer_shows_the_inside():
    assert wb.show(wb.run(load(NESTED), CASES["nested"][1], backward=True).inside("y", 1)).cursor > 0


FAULTY = """
g (float[3] x, int64 n) => (float y, float z) <float zero = {0}> {
    y = Loop(n, "", zero) <body = step (int64 i, bool go, float old) => (bool go, float new) {
        pick = Gather(x, i)
        log = Log(pick)
        new = Add(old, log)
    }>
    z = Neg(y)
}"""


def test_a_fault_inside_names_the_iteration_and_the_inner_node():
    trace = wb.run(load(FAULTY), {"x": [1, 2, 3], "n": 5})
    assert only(trace).message.startswith('In iteration 3 of Loop "y": Gather "pick"')
    assert (only(trace).node, only(trace).phase, only(trace).waiting) == ("y", "forward", ("z",))
    assert (only(trace.inside("y")).node, only(trace).inside) == ("pick", (("y", 3), ("pick", 0)))
    assert trace.inside("y", 2).value("new") == pytest.approx(np.log(6))


def test_a_nan_is_blamed_on_the_inner_node_that_made_it():
    finding = only(wb.run(load(FAULTY), {"x": [1, -2, -3], "n": 3}))
    assert (finding.kind, finding.severity, finding.node) == ("nonfinite", "error", "y")
    assert finding.message.startswith('In iteration 1 of Loop "y": Log "log" made NaN')
    assert finding.inside == (("y", 1), ("log", 0))


def test_a_nan_that_only_passes_through_is_blamed_outside():
    finding = only(wb.run(load(BRANCH), {"x": [np.nan, 1, 2], "w": [1, 1, 1], "c": True}))
    assert finding.message.startswith('The input "x" holds NaN')


def test_a_mask_made_in_a_function_is_no_fault():
    text = f"""
    g (float[2] x) => (float[2] y) {{ masked = local.Mask(x)  p = Softmax(masked)  less = Sub(p, x)  y = Sqrt(less) }}
    {LOCAL} Mask (a) => (out) {{ mask = Constant<value = float[2] {{0, -inf}}>()  out = Add(a, mask) }}"""
    assert wb.run(load(text), {"x": [0, 0]}).findings == []
    assert only(wb.run(load(text), {"x": [0, 1]})).node == "y"


MISMATCH = f"""
g (float[2, 3] x) => (float[2, 2] y) {{ y = local.Outer(x) }}
{LOCAL} Outer (a) => (out) {{ out = local.Square(a) }}
{LOCAL} Square (a) => (fc) {{ relu = Relu(a)  fc = MatMul(relu, a) }}"""


def test_a_mismatch_in_a_function_is_found_with_and_without_a_run():
    trace = wb.run(load(MISMATCH))
    for finding in only(trace), only(wb.infer_dims(load(MISMATCH))):
        assert (finding.kind, finding.node) == ("shape", "y")
        assert finding.message.startswith('In the function Outer "y", in the function Square "out": MatMul "fc": 2×3')
    assert trace.inside("y").inside("out").order() == ["relu"]


def test_a_branch_that_is_not_taken_may_be_wrong():
    text = """g (float[2, 3] x, bool c) => (float[2, 3] y) {
        y = If(c) <then_branch = t () => (float[] a) { a = Relu(x) },
                   else_branch = e () => (float[] b) { b = MatMul(x, x) }> }"""
    inputs = {"x": np.ones((2, 3))}
    assert wb.infer_dims(load(text)).findings == wb.run(load(text), {**inputs, "c": True}).findings == []
    assert only(wb.run(load(text), {**inputs, "c": False})).message.startswith('In the else branch of If "y": MatMul')


def test_a_loop_stops_at_the_firing_limit():
    limits = wb.Limits(firings=20)
    endless = wb.run(load(WHILE), {"x": 1, "rate": 1}, limits=limits)
    assert only(endless).kind == "stall"
    assert "limit of 20 firings" in only(endless).message
    assert endless.iterations_inside("y") == 20
    counted = CASES["counted"][1]
    assert wb.run(load(COUNTED), {**counted, "n": 20}, limits=limits).ok
    refused = wb.run(load(COUNTED), {**counted, "n": 2**62})
    assert "would run 4,611,686,018,427,387,904 times" in only(refused).message
    assert refused.iterations_inside("h") == 0


def test_loops_within_loops_share_the_limit():
    text = """g (float x) => (float y) <int64 n = {5}> {
        y = Loop(n, "", x) <body = outer (int64 i, bool a, float p) => (bool a, float q) {
            q = Loop(n, "", p) <body = inner (int64 j, bool b, float r) => (bool b, float s) { s = Add(r, x) }> }> }"""
    assert wb.run(load(text), 1.0, limits=wb.Limits(firings=25)).value("y") == 26
    assert "24 times in all" in only(wb.run(load(text), 1.0, limits=wb.Limits(firings=24))).message


def test_with_no_condition_input_the_body_cannot_stop_a_counted_loop():
    text = WHILE.replace('Loop("", yes, x)', 'Loop(n, "", x)').replace("bool yes = {1}", "int64 n = {6}")
    trace = wb.run(load(text), {"x": 1, "rate": 2})
    assert trace.value("y") == 64
    assert (only(trace).severity, "iteration 3" in only(trace).message) == ("warning", True)
    assert by_onnxruntime(parsed(text), {"x": np.array(1.0), "rate": np.array(2.0)}) == [16]  # As the warning says.


@pytest.mark.parametrize(
    ("text", "old", "new", "words"),
    [
        (COUNTED, '"", h0)', '"", h0, h0)', "must have 4 inputs"),
        (COUNTED, "int64 n", "int64[2] n", "trip count must be one integer"),
        (BRANCH, "bool c", "float c", "condition must be one boolean"),
        (BRANCH, "y = If", "y, more = If", "it has 2 outputs"),
        (SCAN, "double[3, 2] ys", "double[4, 2] ys", "3 rows of one input and 4 of another"),
        (SCAN, "num_scan_inputs = 2", "num_scan_inputs = 9", "between 1 and 3"),
        (SCAN, "scan_output_axes = [1]", "scan_output_axes = [5]", "along axis 5"),
        (FUNCTIONS, "(first, first)", "(first, first, x)", "more than its function takes"),
    ],
    ids=range(8),
)
def test_a_node_that_does_not_fit_its_body_is_a_finding(text, old, new, words):
    assert words in only(wb.run(load(text.replace(old, new)))).message


def test_rows_of_different_shapes_cannot_be_stacked():
    text = CASES["growing"][0].replace("y = Loop", "y, rows = Loop").replace("[?] new)", "[?] new, double[?] sine)")
    assert "1 in iteration 0 and 2 in iteration 1" in only(wb.run(load(text))).message


def test_the_scan_of_opset_8_pads_short_sequences():
    text = """g (int64[2] lengths, float[2, 1] s0, float[2, 3, 1] xs) => (float[2, 1] s, float[2, 3, 1] ys) {
        s, ys = Scan(lengths, s0, xs) <num_scan_inputs = 1, directions = [1],
            body = b (float[1] old, float[1] x) => (float[1] new, float[1] y) { new = Add(old, x)  y = Neg(new) }> }"""
    xs = np.arange(6, dtype=np.float32).reshape(2, 3, 1)
    trace = wb.run(load(text, 8), {"lengths": [3, 2], "s0": [[0], [10]], "xs": xs})
    assert trace.value("s").tolist() == [[3], [17]]
    assert trace.value("ys")[..., 0].tolist() == [[-2, -3, -3], [-14, -17, 0]]


def test_a_registered_kernel_takes_the_place_of_a_function():
    wb.register("Block", kernel=lambda a, b, slope=0: a + b, domain="local")
    trace = wb.run(load(FUNCTIONS), {"x": [1, 2, 3], "w": [1, 1, 1]})
    assert (trace.value("y").tolist(), trace.iterations_inside("y")) == ([4, 6, 8], 0)


def test_an_edit_elsewhere_keeps_what_ran_inside():
    debugger = wb.debug(load(FUNCTIONS), CASES["functions"][1], backward=True)
    debugger.resume()
    before = debugger.trace.inside("first").value("product")
    debugger.set_value("y", [1, 1, 1])
    debugger.resume()
    np.testing.assert_array_equal(debugger.trace.inside("first").value("product"), before)
    np.testing.assert_array_equal(
        debugger.trace.grad("x"), wb.run(load(FUNCTIONS), CASES["functions"][1], True).grad("x")
    )


def test_a_name_from_inside_a_body_leads_there():
    trace = wb.run(wb.load(parsed(COUNTED)))
    for ask in trace.value, trace.why:
        with pytest.raises(wb.WorkbenchError, match=r'inside Loop "h": see trace\.inside\("h"\)'):
            ask("mixed")


@pytest.mark.parametrize("output", ["seq(float[2]) s", "float[4] y"])
def test_a_nan_is_followed_through_a_sequence(output):
    text = f"""g (float[2] x) => ({output}) {{
        log = Log(x)  s = SequenceConstruct(x, log)  y = ConcatFromSequence<axis = 0>(s) }}"""
    trace = wb.run(wb.load(parsed(text)), [-1, 1])
    assert [(found.severity, found.node) for found in trace.findings] == [("error", "log")]
    trace.value("s").clear()
    assert [item.flags.writeable for item in trace.value("s")] == [False, False]


def test_a_nan_that_a_loop_appends_is_blamed_inside_it():
    text, inputs = CASES["appending"]
    (finding,) = wb.run(wb.load(parsed(text.replace("Sin", "Log"))), inputs).findings
    assert finding.node == "h"
    assert 'Log "new" made NaN' in finding.message


def test_each_iteration_draws_other_random_numbers_and_the_gradient_uses_them():
    graph = load("""g (float[64] x) => (float[3,2,64] y) <int64 three = {3}, int64 two = {2}, float half = {0.5}> {
        y = Loop(three, "") <body = outer (int64 i, bool a) => (bool a, float[2,64] q) {
            q = Loop(two, "") <body = inner (int64 j, bool b) => (bool b, float[64] s) {
                s = Dropout(x, half, b) }> }> }""")
    ones = {"x": np.ones(64, np.float32)}
    trace = wb.run(graph, ones, backward=True)
    rows = trace.value("y").reshape(6, 64)
    assert len(np.unique(rows, axis=0)) == 6
    np.testing.assert_array_equal(trace.grad("x"), rows.sum(0))
    np.testing.assert_array_equal(wb.run(graph, ones).value("y"), trace.value("y"))
    assert only(wb.run(graph, ones, limits=wb.Limits(firings=5))).kind == "stall"
