import numpy as np
import pytest

import workbench as wb
from tests.support import models, sliced
from tests.support.examples import cnn, from_text, mlp, only_finding, rnn
from tests.support.training import deep_mlp, small_cnn


def around(op, dtype="float32", shape=(4, 6)):
    """A small network with one node of the operator, "mine", in its middle."""
    random = np.random.default_rng(0)
    b = wb.Builder()
    h = b.input("x", shape, dtype) @ b.parameter("w", random.normal(size=(shape[1], shape[1])).astype(dtype) / 3)
    return b.build(b.Tanh(b.Relu(b.op(op, h, name="mine")) * 0.1))


def assert_all_right(graph, inputs=None):
    check = wb.check_gradients(graph, inputs)
    assert check.ok and check.culprit is None and check.checked and not check.skipped, check


@pytest.mark.parametrize(
    "graph",
    [mlp(), mlp("float16"), cnn(), cnn("float64"), rnn(), small_cnn()[0], deep_mlp("Sigmoid"), sliced.shifted_pair()],
)
def test_the_built_in_rules_are_right(graph):
    assert_all_right(graph)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_users_faulty_operator_is_the_culprit(dtype):
    wb.register("Cube", kernel=lambda x: x**3, gradient=lambda dy, x: dy * 2 * x**2)
    check = wb.check_gradients(around("Cube", dtype))
    assert not check.ok and check.culprit == "mine" and len(check.checked) == 4
    assert (only_finding(check).kind, only_finding(check).severity) == ("gradient", "error")
    wb.register("Cube", gradient=lambda dy, x: dy * 3 * x**2)
    assert_all_right(around("Cube", dtype))


def test_the_message_gives_one_wrong_slope():
    wb.register("Cube", kernel=lambda x: x**3, gradient=lambda dy, x: dy * 3 * x * np.abs(x))
    b = wb.Builder()
    graph = b.build(b.Cube(b.Cube(b.input("x", (2, 2)), name="first"), name="second"))
    check = wb.check_gradients(graph, [[1, 0.5], [-1, 1.2]])
    assert check.culprit == "second"
    for words in (
        '"second"[1, 0] in "first"[1, 0], which is -1, is 3 by',
        "the rule gives -3.",
        'also wrong at "first"',
    ):
        assert words in repr(check)


def one_element_lost(dy, x):
    gradient = dy * np.cos(x)
    gradient[-1, -1] = 0
    return gradient


@pytest.mark.parametrize(
    "rule",
    [
        lambda dy, x: dy * np.cos(x) * 1.01,
        lambda dy, x: np.cos(x),
        lambda dy, x: dy.T * np.cos(x),
        lambda dy, x: (None,),
        lambda dy, x: dy * np.nan,
        one_element_lost,
    ],
    ids=["one per cent", "no chain rule", "transposed", "none", "NaN", "one element"],
)
def test_kinds_of_mistake(rule):
    wb.register("Sin", gradient=rule)
    assert wb.check_gradients(around("Sin", shape=(24, 24))).culprit == "mine"


def test_a_mistake_in_the_second_input_of_an_operator_with_two_outputs():
    wb.register("Both", kernel=lambda a, b: (a + b, a * b), gradient=lambda d, a, b: (d[0] + d[1] * b, d[0]), outputs=2)
    b = wb.Builder()
    check = wb.check_gradients(b.build(*b.Both(b.input("a", (3,)), b.input("b", (3,)), name="both")))
    assert check.culprit == "both" and '"both.1"[' in repr(check) and 'in "b"[' in repr(check)


def test_a_mistake_in_a_loop():
    wb.register("Tanh", gradient=lambda dy, x: dy)
    assert wb.check_gradients(rnn()).culprit == "h"


@pytest.mark.parametrize(
    ("kernel", "dtypes"),
    [
        (np.sin, ["float32"]),
        (lambda x: np.sin(x.astype("float32")), None),
        (lambda x: np.sin(x.astype("float32")).astype(x.dtype), None),
        (lambda x: np.sin(x.astype("float32").astype(x.dtype)), None),
    ],
    ids=["refuses float64", "returns float32", "rounds inside", "rounds its input"],
)
@pytest.mark.parametrize("shape", [(1, 1), (4, 6)])
def test_a_kernel_that_works_in_float32(kernel, dtypes, shape):
    wb.register("Wave", kernel=kernel, gradient=lambda dy, x: dy * np.cos(x), dtypes=dtypes)
    assert_all_right(around("Wave", shape=shape))
    wb.register("Wave", gradient=lambda dy, x: dy * np.cos(x) * 1.5)
    assert wb.check_gradients(around("Wave", shape=shape)).culprit == "mine"


def test_the_kernel_that_ran_is_the_one_that_is_checked():
    wb.register("Sin", kernel=lambda x: 2 * np.sin(x), dtypes=["float32"])
    assert wb.check_gradients(around("Sin")).culprit == "mine"


@pytest.mark.parametrize(
    "make",
    [
        lambda b, x: b.Relu(x),
        lambda b, x: b.Abs(x),
        lambda b, x: b.Clip(x, 0, 1),
        lambda b, x: b.Max(x, x * 0),
        lambda b, x: b.ReduceMax(x),
        lambda b, x: b.ReduceL1(x),
        lambda b, x: b.MaxPool(x, kernel_shape=[2, 2]),
        lambda b, x: b.TopK(x, [3])[0],
        lambda b, x: b.Softmax(x + np.array([0, -np.inf, 0, -3e38], "float32")),
        lambda b, x: b.Cast(b.Cast(x, to="float16"), to="float32"),
        lambda b, x: b.Resize(x, None, np.array([1, 1, 2, 2], "float32"), mode="linear"),
        lambda b, x: b.Dropout(x, 0.5, True),
        lambda b, x: b.Tanh(x * 1000 + 1e4),
    ],
)
@pytest.mark.parametrize("values", [[0], [0, 1, 0, -1, 1, 1, 1]], ids=["zeros", "ties"])
def test_kinks_ties_and_masks_are_no_alarm(make, values):
    b = wb.Builder()
    assert_all_right(b.build(make(b, b.input("x", (1, 2, 4, 4)))), np.resize(values, (1, 2, 4, 4)))


def test_a_branch_is_checked_as_a_whole():
    body = """
        total = ReduceSum<keepdims=0>(x) zero = Constant<value_float=0.0>() positive = Greater(total, zero)
        y = If(positive) <
            then_branch=t () => (float[2] a) { two = Constant<value_float=2.0>() s = Sin(x) a = Mul(s, two) },
            else_branch=e () => (float[2] b) { b = Neg(x) }
        >
    """
    assert_all_right(from_text(body))
    wb.register("Sin", gradient=lambda dy, x: -dy)
    assert wb.check_gradients(from_text(body)).culprit == "If_1"


@pytest.mark.parametrize(("rule", "kind"), [(None, "unsupported"), (lambda dy, x: 1 / 0, "kernel")])
def test_a_rule_that_is_missing_or_raises(rule, kind):
    wb.register("Cube", kernel=lambda x: x**3, gradient=rule)
    check = wb.check_gradients(around("Cube"))
    assert (check.ok, check.culprit, only_finding(check).kind) == (False, "mine", kind)


def test_judging_nothing_is_not_ok():
    random = np.random.default_rng(0)
    wb.register("Noisy", kernel=lambda x: x + random.random(x.shape).astype(x.dtype), gradient=lambda dy, x: dy)
    b = wb.Builder()
    check = wb.check_gradients(b.build(b.Noisy(b.input("x", (50,)), name="noisy")))
    assert (check.ok, check.culprit, list(check.skipped)) == (False, None, ["noisy"])


def test_a_broken_model_is_not_ok():
    assert only_finding(wb.check_gradients(mlp(), np.ones((4, 5)))).kind == "shape"


@pytest.mark.models
@pytest.mark.parametrize(
    ("path", "inputs"),
    [(models.minilm_path, models.minilm_inputs(2, padding=5)), (models.resnet_path, models.resnet_inputs())],
    ids=["MiniLM", "ResNet-50"],
)
def test_real_models(path, inputs):
    assert_all_right(wb.load(path()), inputs)


@pytest.mark.models
def test_a_faulty_rule_in_a_real_model():
    wb.register("Erf", gradient=lambda dy, x: dy * np.exp(-x * x))
    graph = wb.load(models.minilm_path())
    check = wb.check_gradients(graph, models.minilm_inputs())
    assert check.culprit == [node.name for node in graph.nodes if node.op == "Erf"][-1] and len(check.findings) == 1


@pytest.mark.parametrize("op", ["Abs", "Relu"])
@pytest.mark.parametrize(
    "nodes",
    [
        "[mine] y = {op}(x)",
        "s = Sigmoid(x) [mine] a = {op}(s) y = Log(a)",
        "c = Constant<value = bool {{1}}>() [mine] y = If(c) <then_branch = t () => (a) {{ s = Exp(x) a = {op}(s) }}, "
        "else_branch = e () => (b) {{ b = Neg(x) }}>",
    ],
    ids=["at the input", "behind a Sigmoid", "in a branch"],
)
def test_both_signs_are_tried_at_any_depth(op, nodes):
    graph = from_text(nodes.format(op=op))
    assert_all_right(graph)
    wb.register(op, gradient=lambda dy, x: dy)
    assert wb.check_gradients(graph).culprit == "mine"
    assert wb.check_gradients(graph, [1, 2]).ok


def test_a_rule_that_is_wrong_only_when_another_operand_is_negative():
    wb.register("Mul", gradient=lambda dy, a, b: (dy * b, dy * np.abs(a)))
    assert not wb.check_gradients(from_text("y = Mul(a, b)", "(float a, float b) => (float y)")).ok


def test_signs_at_which_an_operator_is_not_defined_are_no_alarm():
    wb.register(
        "Root", kernel=lambda a, b: a * np.sqrt(b), gradient=lambda dy, a, b: (dy * b**0.5, dy * a / 2 / b**0.5)
    )
    b = wb.Builder()
    assert_all_right(b.build(b.Root(b.Log(b.input("a", (3,))), b.input("b", (3,)))))


@pytest.mark.parametrize(
    ("rule", "words"), [(lambda dy, x: 3 * x**2, "ignores dy"), (lambda dy, x: dy**2 * 3 * x**2, "not proportional")]
)
def test_a_rule_that_misuses_dy_is_told_so(rule, words):
    wb.register("Cube", kernel=lambda x: x**3, gradient=rule)
    assert words in only_finding(wb.check_gradients(around("Cube"))).message


@pytest.mark.parametrize("size", [1000, 100_000])
@pytest.mark.parametrize("at", [0, 333, 617, 999])
def test_one_per_cent_in_one_element_of_many(size, at):
    wb.register("Sin", gradient=lambda dy, x: dy * np.cos(x) * np.where(np.arange(size) == at, 1.01, 1))
    check = wb.check_gradients(from_text("y = Sin(x)", f"(float[{size}] x) => (y)"))
    assert f'"y"[{at}] in "x"[{at}]' in only_finding(check).message


def test_one_wrong_operand_of_many():
    b = wb.Builder()
    graph = b.build(b.Sum(*(b.input(f"x{n}", (3,)) for n in range(40))))
    assert_all_right(graph)
    wb.register("Sum", gradient=lambda dy, *xs: [dy * (1.01 if n == 29 else 1) for n in range(len(xs))])
    assert 'in "x29"' in only_finding(wb.check_gradients(graph)).message


@pytest.mark.parametrize(("nodes", "size"), [("y = Floor(x)", 2), ("y = Sin(x)", 0)])
def test_having_nothing_to_check_is_not_ok(nodes, size):
    check = wb.check_gradients(from_text(nodes, f"(float[{size}] x) => (y)"))
    assert (check.ok, check.checked) == (False, [])


def test_skipping_the_users_rule_is_not_ok():
    random = np.random.default_rng(0)
    wb.register("Noisy", kernel=lambda x: x + random.random(x.shape).astype(x.dtype), gradient=lambda dy, x: dy)
    check = wb.check_gradients(around("Noisy"))
    assert check.checked and list(check.skipped) == ["mine"] and not check.ok


@pytest.mark.parametrize("at", [0, 125, 225])
def test_one_per_cent_in_one_term_of_a_long_sum(at):
    factors = np.where(np.arange(1000) == at, 1.01, 1)
    wb.register("MatMul", gradient=lambda dy, x, w: (dy @ w.T * factors, x.T @ dy))
    check = wb.check_gradients(from_text("y = MatMul(x, w)", "(float[1, 1000] x, float[1000, 4] w) => (y)"))
    assert f'in "x"[0, {at}]' in only_finding(check).message


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("kernel", "wrong", "right"),
    [
        (lambda x: np.clip(x, 0, 6), lambda dy, x: dy * (x > 0), lambda dy, x: dy * (abs(x - 3) < 3)),
        (lambda x: np.clip(x, -1, 1), lambda dy, x: dy, lambda dy, x: dy * (abs(x) < 1)),
        (lambda x: (x * x).sum(), lambda dy, x: 2 * x, lambda dy, x: dy * 2 * x),
    ],
    ids=["relu6", "hardtanh", "a loss that ignores dy"],
)
def test_faults_that_small_operands_or_a_dy_of_one_would_hide(kernel, wrong, right, dtype):
    b = wb.Builder()
    wb.register("Mine", kernel=kernel, gradient=wrong)
    graph = b.build(b.Mine(b.input("x", (3,), dtype), name="mine"))
    assert wb.check_gradients(graph).culprit == "mine"
    wb.register("Mine", gradient=right)
    assert_all_right(graph)


def test_a_seed_that_is_no_number_is_a_finding():
    b = wb.Builder()
    graph = b.build(b.Dropout(b.input("x", (2,)), 0.5, True, seed=[1, 2]))
    assert '"seed" must be one' in only_finding(wb.run(graph, backward=True)).message


@pytest.mark.parametrize("shape", [(1,), (4, 5)])
@pytest.mark.parametrize(
    ("kernel", "rule"),
    [
        (lambda x: 1 + np.tanh(2 * x), lambda dy, x: dy * 2 / np.cosh(2 * x) ** 2),
        (lambda x: np.log(1 + np.exp(2 * x)), lambda dy, x: dy * 2 / (1 + np.exp(-2 * x))),
    ],
)
def test_a_kernel_that_cancels_far_out_raises_no_alarm(kernel, rule, shape):
    wb.register("Mine", kernel=kernel, gradient=rule)
    b = wb.Builder()
    assert_all_right(b.build(b.Mine(b.input("x", shape))))
