import numpy as np
import pytest

import workbench as wb
from tests.support.examples import from_text, only_finding


def applied(op, dtype="float32", **attributes):
    b = wb.Builder()
    return b.build(y=b.Neg(b.op(op, b.input("x", (2,), dtype), name="node", **attributes)))


def test_a_new_operator_with_attributes_and_a_gradient():
    wb.register("Power", kernel=lambda x, n: x**n, gradient=lambda dy, x, n: dy * n * x ** (n - 1))
    trace = wb.run(applied("Power", n=3), {"x": [1, 2]}, backward=True)
    assert (trace.findings, trace.outputs["y"].tolist(), trace.grad("x").tolist()) == ([], [-1, -8], [-3, -12])


def test_registering_again_replaces():
    wb.register("Mine", kernel=lambda x: x + 1)
    graph = applied("Mine")
    assert wb.run(graph, [1, 2]).value("node").tolist() == [2, 3]
    wb.register("Mine", kernel=lambda x: x + 2)
    trace = wb.run(graph, [1, 2])
    assert trace.value("node").tolist() == [3, 4]
    assert [candidate.kernel for candidate in trace.kernels("node")].count("user") == 1


def test_every_candidate_says_why_it_matched_or_not():
    wb.register("Relu", kernel=np.abs, name="wide", dtypes=["float64"])
    wb.register("Relu", kernel=np.abs, name="long", supports=lambda x: None if x.shape[0] > 9 else "it is too short")
    trace = wb.run(applied("Relu"), [-1, 2])
    assert list(map(str, trace.kernels("node")[:3])) == [
        "long refuses (it is too short)",
        "wide refuses (it takes float64, not float32)",
        "numpy matches (it takes these dtypes and attributes)",
    ]
    assert trace.value("node").tolist() == [0, 2]
    assert wb.run(applied("Relu", "float64"), [-1, 2]).value("node").tolist() == [1, 2]
    wb.unregister("Relu")
    assert wb.run(applied("Relu", "float64"), [-1, 2]).value("node").tolist() == [0, 2]


def test_no_match_lists_what_is_registered():
    wb.register("Mine", kernel=np.abs, dtypes=["float64"])
    finding = only_finding(wb.run(applied("Mine")))
    assert (finding.kind, finding.node, finding.waiting) == ("unsupported", "node", ("Neg_1",))
    assert "user refuses (it takes float64, not float32)" in finding.message


def test_an_unknown_operator_in_a_file_can_be_supplied():
    graph = from_text("y = acme.Twice(x)")
    assert 'wb.register("Twice", kernel=..., domain="acme")' in only_finding(wb.run(graph)).message
    wb.register("Twice", kernel=lambda x: 2 * x, domain="acme")
    assert wb.run(graph, [1, 2]).outputs["y"].tolist() == [2, 4]


def test_a_kernel_that_raises_is_a_finding_with_its_traceback():
    def broken(x):
        return x[5]

    wb.register("Mine", kernel=broken)
    trace = wb.run(applied("Mine"), backward=True)
    finding = only_finding(trace)
    assert (finding.kind, finding.node, finding.phase) == ("kernel", "node", "forward")
    assert "raised IndexError on 2 float32" in finding.message
    assert "return x[5]" in finding.details
    assert trace.value("x").shape == (2,)


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        ({"kernel": lambda x: x[:1]}, 'gave 1 float32 for "node", which must be 2 float32'),
        ({"kernel": lambda x: x.astype("float64")}, "gave 2 float64"),
        ({"kernel": lambda x: np.negative(x, out=x)}, "read-only"),
        ({"kernel": lambda x: None}, "returned None"),
        ({"gradient": lambda dy, x: np.ones(3)}, "gave shape (3,) for input 0"),
    ],
)
def test_a_kernel_or_rule_that_breaks_its_contract_is_a_finding(parts, text):
    wb.register("Relu", **parts)
    finding = only_finding(wb.run(applied("Relu"), backward=True))
    assert (finding.kind, finding.node) == ("kernel", "node")
    assert text in finding.message


def test_a_shape_rule_makes_dims_known():
    wb.register("Twice", kernel=lambda x: np.tile(x, 2), shape=lambda x: (2 * x[0],))
    assert wb.infer_dims(applied("Twice")).shape("y") == (4,)


def test_a_result_for_which_there_is_no_output_is_not_dropped():
    wb.register("Pair", lambda x: (x, x * 9))
    b = wb.Builder()
    assert "2 results for 1 output" in wb.run(b.build(b.Pair(b.input("x", (2,))))).findings[0].message


def test_facts_let_nan_blame_explain_a_new_operator():
    def below_two(x):
        return "the root of a number below 2" if x < 2 else None

    wb.register("Root", kernel=lambda x: np.sqrt(x - 2), elementwise=True, domain_error=below_two)
    try:
        b = wb.Builder()
        (finding,) = wb.run(b.build(b.Root(b.input("x", (2,)))), [3, 1]).findings
    finally:
        wb.unregister("Root")
    assert "Root(1) is the root of a number below 2" in finding.message
