import numpy as np
import pytest

import workbench as wb
from tests.support.examples import from_text, only_finding

INF, NAN = np.inf, np.nan


def floats(*values):
    return np.array(values, np.float32)


def run(build, x, dtype="float32", **options):
    b = wb.Builder()
    graph = b.build(build(b, b.input("x", np.shape(x), dtype=dtype)))
    return wb.run(graph, {"x": x}, **options)


def only(trace):
    (finding,) = trace.findings
    assert finding.kind == "nonfinite"
    return finding


def log_of_relu(b, x):
    log = b.Log(b.Relu(x, name="relu"), name="log")
    return b.Softmax(b.MatMul(log, b.parameter("w", floats([1, -1], [2, 3])), name="fc"), name="softmax")


@pytest.mark.parametrize("backward", [False, True])
def test_log_of_zero_is_blamed_once(backward):
    finding = only(run(log_of_relu, [[2, -1]], backward=backward))
    assert (finding.severity, finding.node, finding.tensor, finding.phase) == ("error", "log", "log", "forward")
    assert finding.path == ("log", "fc", "softmax")
    for part in ("-Inf at [0, 1]", "logarithm of zero", '"relu" is 0', "test_nonfinite.py"):
        assert part in finding.message


def test_a_mask_is_not_blamed_for_a_later_square_root():
    finding = only(run(lambda b, x: b.Sqrt(b.Softmax(x + floats(0, 0, -INF)) - 0.2, name="root"), [1, 2, 3]))
    assert finding.node == "root"
    assert "NaN at [2]" in finding.message
    assert "Sqrt(-0.2)" in finding.message


def guarded_root(b, x):
    return b.Where(x > 0, b.Sqrt(x, name="root"), x, name="y")


def test_the_branch_not_taken_spoils_only_the_gradient():
    forward = run(guarded_root, [-1, 4])
    assert forward.findings == []
    assert forward.outputs["y"].tolist() == [-1, 2]
    finding = only(run(guarded_root, [-1, 4], backward=True))
    assert (finding.severity, finding.node, finding.phase) == ("error", "root", "backward")
    assert "branch not taken" in finding.message
    assert (finding.path[0], finding.path[-1]) == ("root", "d(x)")


def test_an_absorbed_overflow_is_a_warning():
    trace = run(
        lambda b, x: b.Div(x, b.Sqrt(b.ReduceMean(b.Mul(x, x, name="square"))), name="y"), [300, 1, 1, 1], "float16"
    )
    assert trace.ok
    assert not trace.outputs["y"].any()
    finding = only(trace)
    assert (finding.severity, finding.node, finding.path[-1]) == ("warning", "square", "y")
    assert "300 × 300 overflows float16" in finding.message


LOWEST = np.finfo(np.float32).min
HARMLESS = {
    "absorbed mask": lambda b, x: b.Softmax(x + floats(0, 0, -INF)),
    "masked logits as the output": lambda b, x: b.LogSoftmax(b.Where(x > 1, x, -INF)),
    "two masks of the lowest float": lambda b, x: b.Softmax(x + floats(0, 0, LOWEST) + floats(0, LOWEST, LOWEST)),
    "a mask narrowed to float16": lambda b, x: b.Softmax(b.Cast(b.Where(x > 1, x, -1e9), to="float16")),
    "a mask made by Log": lambda b, x: b.Softmax(x + b.Log(floats(1, 1, 0))),
    "a mask that is a parameter": lambda b, x: b.Softmax(x + b.parameter("bias", floats(0.5, 1, -INF))),
    "a NaN that is sliced off": lambda b, x: b.Sqrt(floats(1, 1, -1))[0:2] + x[0:2],
}


@pytest.mark.parametrize("build", HARMLESS.values(), ids=HARMLESS)
def test_no_false_alarm(build):
    assert run(build, [1, 2, 3], backward=True, wrt="x").findings == []


def test_the_first_node_to_make_a_nan_of_a_mask():
    finding = only(run(lambda b, x: b.Softmax(x + floats([0, 0], [-INF, -INF]), name="soft") * 2, np.ones((2, 2))))
    assert finding.node == "soft"
    assert "[1, 0]" in finding.message
    assert "every element of that row is -Inf" in finding.message
    assert only(run(lambda b, x: b.Relu(b.Mul(x, -INF, name="mask")), [0, 1])).node == "mask"


def test_an_infinite_loss_made_of_a_mask_is_an_error():
    assert only(run(lambda b, x: b.Neg(b.LogSoftmax(x + floats(0, -INF))[1], name="loss"), [1, 2])).node == "loss"


def test_a_fault_beside_a_mask_in_one_tensor():
    assert only(run(lambda b, x: b.Add(x + floats(-INF, 0), x, name="twice"), [1, -3e38])).node == "twice"


def test_only_the_elements_that_reach_the_output_count():
    def selected(b, x):
        return b.Where(x > 0, b.Sqrt(x, name="root"), b.Log(x, name="log"))

    def sliced(b, x):
        return b.Transpose(b.Concat(b.Sqrt(x, name="root"), b.Log(x, name="log"), axis=0))[2:4]

    for build in (selected, sliced):
        finding = only(run(build, [-1, 4]))
        assert finding.node == "log"
        assert 'Sqrt "root"' not in finding.message


def test_a_second_origin_is_named():
    finding = only(run(lambda b, x: b.Sqrt(x, name="root") + b.Log(x, name="log"), [-1]))
    assert finding.node == "root"
    assert 'More comes from Log "log"' in finding.message


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_a_weight_or_an_input_is_blamed_itself(bad):
    finding = only(run(lambda b, x: b.MatMul(x, b.parameter("w", floats([1, 2], [bad, 3])), name="y"), [[1, 1]]))
    assert (finding.node, finding.tensor, finding.path) == (None, "w", ("w", "y"))
    assert 'weight "w"' in finding.message
    assert "It is read by " in finding.message
    assert "[1, 0]" in finding.message
    for build in (lambda b, x: x, lambda b, x: b.Transpose(x) * 2):
        assert only(run(build, [1, bad])).tensor == "x"


def test_a_nan_that_a_decision_swallows_is_a_warning():
    finding = only(run(lambda b, x: b.ArgMax(b.Sqrt(x, name="root"), name="best"), [4, -1]))
    assert (finding.severity, finding.node, finding.path) == ("warning", "root", ("root", "best"))


def test_a_gradient_made_of_finite_values():
    finding = only(run(lambda b, x: b.Sqrt(x * 2, name="root"), [1, 0], backward=True))
    assert (finding.node, finding.phase) == ("root", "backward")
    assert 'The gradient of Sqrt "root" made Inf at [1]' in finding.message
    assert "1 / 0 is a division by zero" in finding.message


def test_a_gradient_made_of_a_mask():
    def scaled(b, x):
        return b.Softmax(b.Mul(x + floats(0, -INF), b.parameter("scale", floats(2)), name="scaled"))

    finding = only(run(scaled, [1, 2], backward=True))
    assert (finding.node, finding.phase) == ("scaled", "backward")
    assert "0 × -Inf" in finding.message


def test_a_seed():
    assert "seed" in only(run(lambda b, x: b.Neg(x, name="y"), [1], backward={"y": [NAN]})).message


def test_the_iteration_of_a_loop():
    def loop(b, x):
        state = b.memorize(floats(0), steps=3)
        state.update(b.Log(b.pop(x), name="log") + state.feedback)
        return b.stack(state.value, count=4)

    finding = only(run(loop, [[1], [-2], [-3]], backward=True))
    assert finding.node == "log"
    assert "iteration 1" in finding.message
    assert "Log(-2)" in finding.message


@pytest.mark.parametrize("tensor", ["x", "relu"])
def test_an_edited_tensor_is_blamed_and_not_its_node(tensor):
    b = wb.Builder()
    debugger = wb.debug(b.build(b.Exp(b.Relu(b.input("x", (2,)), name="relu"))), {"x": [1, 2]})
    debugger.step()
    debugger.set_value(tensor, [1, NAN])
    debugger.resume()
    finding = only(debugger.trace)
    assert finding.tensor == tensor
    assert "set by hand" in finding.message


def test_a_nan_in_a_weight_or_input_that_a_decision_swallows_is_a_warning():
    def classifier(b, x):
        return b.ArgMax(b.MatMul(x, b.parameter("w", floats([1, NAN], [2, 3])), name="fc"), axis=1, name="best")

    finding = only(run(classifier, [[1, 1]]))
    assert (finding.severity, finding.tensor, finding.path) == ("warning", "w", ("w", "fc", "best"))
    finding = only(run(lambda b, x: b.ArgMax(x, name="best"), [1, NAN]))
    assert (finding.severity, finding.tensor, finding.path) == ("warning", "x", ("x", "best"))


@pytest.mark.parametrize("guard", [lambda b, x: b.Where(b.IsNaN(x), 0.0, x), lambda b, x: x[0:1] * 2])
def test_a_missing_value_that_the_model_expects_is_nothing(guard):
    assert run(guard, [1, NAN]).findings == []


def branch(body):
    return from_text(
        f"""yes = Constant<value = bool {{1}}>()
        [choice] y = If(yes) <then_branch = a () => (float[2] r) {{ {body} }},
            else_branch = b () => (float[2] s) {{ s = Neg(x) }}>
        """
    )


def test_the_node_inside_a_branch_is_named():
    finding = only(wb.run(branch("[root] r = Sqrt(x)"), {"x": [4, -1]}))
    assert (finding.severity, finding.node) == ("error", "choice")
    assert 'In the then branch of If "choice": Sqrt "root" made NaN at [1]' in finding.message
    finding = only(wb.run(branch("[root] r = Sqrt(x)"), {"x": [4, 0]}, backward=True))
    assert (finding.node, finding.phase) == ("choice", "backward")
    assert 'The gradient of Sqrt "root"' in finding.message


def test_a_mask_inside_a_branch_is_nothing():
    assert wb.run(branch("m = Constant<value = float[2] {0, -inf}>()  r = Add(x, m)"), {"x": [4, 1]}).findings == []


@pytest.mark.parametrize("seed", range(20))
def test_a_domain_error_is_found_wherever_it_lies_in_a_chain(seed):
    random = np.random.default_rng(seed)
    at, element = int(random.integers(12)), int(random.integers(6))
    shift = np.where(np.arange(6) == element, -2, 2).astype(np.float32)

    def chain(b, x):
        for layer in range(12):
            x = b.Log(b.Tanh(x) + (shift if layer == at else 2), name=f"log{layer}")
            x = b.Softmax(x @ random.normal(size=(6, 6)).astype(np.float32) + floats(0, 0, 0, 0, 0, -INF))
        return x

    finding = only(run(chain, [random.normal(size=6)]))
    assert finding.node == finding.path[0] == f"log{at}"
    assert f"NaN at [0, {element}]" in finding.message
    assert len(finding.path) == 4 + 6 * (11 - at)


def test_a_guarded_nan_does_not_hide_a_later_one_that_is_absorbed():
    b = wb.Builder()
    x = b.input("x", (2,))
    guarded, absorbed = b.Sqrt(x), b.Log(x, name="log")
    both = guarded + absorbed
    graph = b.build(b.Where(b.IsNaN(both), x, both), b.Greater(b.Neg(absorbed), x))
    assert [(found.severity, found.node) for found in wb.run(graph, [-1, 1]).findings] == [("warning", "log")]


def test_a_weights_nan_that_a_comparison_swallows():
    b = wb.Builder()
    above = b.Greater(b.input("x", (2,)), b.parameter("threshold", np.float32([0, np.nan])), name="above")
    finding = only_finding(wb.run(b.build(above), [1, 1]))
    assert (finding.tensor, finding.severity) == ("threshold", "warning") and '"above" absorbs it' in finding.message


def test_a_sliced_weight_of_minus_infinity_is_a_mask_only_if_it_is_added():
    b = wb.Builder()
    x, part = b.input("x", (2,)), b.Slice(b.parameter("w", np.float32([1, -np.inf, 2])), [0], [2])
    assert wb.run(b.build(x + part), [1, 1]).findings == []
    assert only_finding(wb.run(b.build(x * part), [1, 1])).tensor == "w"


def test_a_nan_on_generated_inputs_says_so():
    graph = from_text("n = Neg(x) y = Log(n)")
    assert only_finding(wb.run(graph)).message.startswith("Could not generate inputs on which Log")
    assert "generate" not in only_finding(wb.run(graph, [1, 1])).message
    overflow = from_text("a = Exp(x) b = Exp(a) c = Exp(b) d = Exp(c) y = Exp(d)")
    assert "inputs were generated" in only_finding(wb.run(overflow)).message


def test_elements_are_followed_through_a_broadcast_from_an_axis():
    signature = "(float[2, 2] a, float[2] b) => (y)"
    divided = from_text("y = Div<broadcast=1, axis=0>(a, b)", signature, opset=6)
    assert "[1, 0]" in (message := only(wb.run(divided, ([[1, 2], [3, 4]], [1, 0]))).message)
    assert "3 / 0 is a division by zero" in message
    nodes = """
        [kept] k = Log(a) [dropped] d = Log(b)
        sum = Add<broadcast=1, axis=0>(k, d) y = Slice<axes=[0], starts=[0], ends=[1]>(sum)
    """
    finding = only(wb.run(from_text(nodes, signature, opset=6), ([[1, -2], [3, 4]], [1, 0])))
    assert finding.node == "kept" and "dropped" not in finding.message


def test_an_imputer_is_meant_to_absorb_nan():
    b = wb.Builder()
    filled = b.op(
        "Imputer", b.input("x", (1, 2)), domain="ai.onnx.ml", imputed_value_floats=[5.0], replaced_value_float=NAN
    )
    trace = wb.run(b.build(y=filled), [[NAN, 1]])
    assert trace.outputs["y"].tolist() == [[5, 1]] and not trace.findings
