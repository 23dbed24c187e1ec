import re

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.support.control import CASES, LOCAL, parsed
from tests.support.examples import only_finding

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(64, 32))
TURN = np.linalg.qr(RANDOM.normal(size=(32, 32)))[0]
HEAD = "g (double[64, 32] x) => (y) <int64 n = {30}, bool yes = {1}>"


def run(text, x=X, **weights):
    model = parsed(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(w), name) for name, w in weights.items())
    return wb.run(wb.load(model), {"x": x}, backward=True)


def loop(step, outputs="y", rows=""):
    return f"""{HEAD} {{ {outputs} = Loop(n, "", x) <body = step (int64 i, bool go, old) => (go, new{rows}) {{
        {step} }}> }}"""


def scan(step):
    return f"{HEAD} {{ y = Scan(x, ws) <num_scan_inputs = 1, body = step (old, w) => (new) {{ {step} }}> }}"


def branch(step):
    return f"""{HEAD} {{ old = Identity(x)  y = If(yes) <then_branch = t () => (new) {{ {step} }},
        else_branch = e () => (other) {{ other = MatMul(old, spare) }}> }}"""


def calls(step, times=1):
    chain = " ".join(f"h{at + 1} = local.Block(h{at}, w, bias)" for at in range(times))
    function = f"{LOCAL} Block (old, w, bias) => (new) {{ {step} }}"
    return f"{HEAD} {{ h0 = Identity(x) {chain} y = Identity(h{times}) }} {function}"


PLACES = {
    loop: '(iteration \\d+|the body) of Loop "y"',
    branch: 'the then branch of If "y"',
    calls: 'the function Block "h1"',
}


def everywhere(place, step, w=TURN, bias=0.0):
    return run(place(step), w=w, bias=bias, **({"spare": TURN} if place is branch else {}))


@pytest.mark.parametrize(("gain", "word"), [(0.5, "Vanishing"), (2, "Exploding")])
def test_drift_over_iterations_has_the_true_norms(gain, word):
    step = "new = MatMul(old, w)"
    for trace, kind in ((run(loop(step), w=gain * TURN), "Loop"), (run(scan(step), ws=[gain * TURN] * 30), "Scan")):
        finding = only_finding(trace)
        assert (finding.message.split()[0], finding.node) == (word, "y")
        ends = re.findall(rf'(?:from|to) (\S+) at MatMul "new" in iteration (\d+) of {kind} "y"', finding.message)
        assert [int(iteration) for _, iteration in ends] == [29, 0]
        assert [float(norm) for norm, _ in ends] == pytest.approx([X.size**0.5 * gain**k for k in (0, 29)], rel=0.01)


def test_a_recurrence_with_no_matrix():
    assert "Exploding" in only_finding(run(loop("new = Mul(old, w)"), w=np.full(32, 2.0))).message


def test_drift_through_calls_and_a_branch():
    message = only_finding(everywhere(lambda s: calls(s, 12), "z = MatMul(old, w) new = Sigmoid(z)")).message
    assert re.search(r'Vanishing.*begins at Sigmoid "new" in the function Block "h11"', message)
    layers = " ".join(f"z{at} = MatMul(a{at}, w) a{at + 1} = Sigmoid(z{at})" for at in range(12))
    message = only_finding(everywhere(branch, f"a0 = Identity(old) {layers} new = Identity(a12)")).message
    assert re.search(r'Vanishing.*begins at Sigmoid "a11" in the then branch of If "y"', message)


def test_drift_through_inner_loops():
    b = wb.Builder()
    outer, w = b.memorize(b.input("x", X.shape, "float64"), steps=5), b.parameter("w", TURN / 2)
    inner = b.memorize(outer.feedback, steps=5, name="inner")
    inner.update(b.MatMul(inner.feedback, w, name="fc"))
    outer.update(b.stack(inner.value, 6)[-1])
    message = only_finding(wb.run(b.build(outer.value), backward=True)).message
    assert re.search(r'Vanishing.*"fc" in the inner loop "inner.loop" \(outer iteration 4\).*24 layers', message)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("step", "bias", "words"),
    [
        ("z = MatMul(old, w) s = Add(z, bias) new = Relu(s)", -99.0, 'Dead units: 32 of the 32 units of Relu "new"'),
        ("z = MatMul(old, w) r = Round(z) new = Add(r, old)", 0.0, '"w" gets no gradient.*here Round "r"'),
        ("z = MatMul(old, w) new = Identity(old)", 0.0, '"w" gets no gradient: no output depends on MatMul "z"'),
        ("z = MatMul(old, w) m = Mul(z, bias) new = Add(m, old)", 0.0, '"w" gets no gradient: it is lost at Mul "m"'),
        ("z = MatMul(old, w) new = Softmax(z)", 0.0, 'No gradient passes Softmax "new"'),
    ],
)
def test_a_cause_inside(place, step, bias, words):
    text = place(step).replace("y = Identity(h1)", "").replace("=> (y)", "=> (h1)" if place is calls else "=> (y)")
    finding = only_finding(run(text, w=TURN, bias=bias, spare=TURN))
    assert re.search(f"{words} in {PLACES[place]}", finding.message)
    assert (finding.kind, finding.node) == ("gradient", "h1" if place is calls else "y")


def test_a_parameter_outside_is_cut_off_inside():
    text = calls("new = Round(old)").replace("h0 = Identity(x)", "h0 = MatMul(x, first)")
    message = only_finding(run(text, first=TURN, w=1.0, bias=1.0)).message
    assert re.search('"first" gets no gradient.*Round "new" in the function', message)


@pytest.mark.parametrize("place", PLACES)
def test_healthy_layers_inside(place):
    assert not everywhere(place, "z = MatMul(old, w) a = Relu(z) new = Sub(old, a)", w=TURN / 20).findings


def test_a_loss_on_every_iteration_is_healthy_though_each_fades():
    assert not run(loop("z = MatMul(old, w) new = Tanh(z)", "last, y", ", new"), w=TURN / 2).findings


def test_units_that_are_off_in_some_iterations_are_alive():
    weights = [-np.eye(32), np.eye(32)]
    assert not run(scan("z = MatMul(old, w) a = Relu(z) new = Add(old, a)"), np.abs(X), ws=weights).findings


@pytest.mark.parametrize("case", CASES)
def test_healthy_control_flow_with_its_floats_as_weights(case):
    text, inputs = CASES[case]
    model = parsed(text)
    floats = {name: array for name, array in inputs.items() if array.dtype == float}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in floats.items())
    trace = wb.run(wb.load(model), {name: inputs[name] for name in inputs.keys() - floats}, backward=True)
    assert trace.ok
    assert "gradient" not in {finding.kind for finding in trace.findings}
