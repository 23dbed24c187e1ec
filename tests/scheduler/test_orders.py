"""Policies, workers, and replaying the order of another runtime."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support import models
from tests.support.examples import diamond, from_text, running_sum
from tests.support.random_graphs import wirings
from workbench.scheduler.orders import POLICIES

X = {"x": [1, 2]}


def tree():
    """Written level by level, so that the file's order is breadth-first."""
    nodes = "[l] l = Neg(x) [r] r = Abs(x) [l1] l1 = Exp(l) [r1] r1 = Exp(r) [r2] r2 = Neg(r1) [y] y = Add(l1, r2)"
    return from_text(nodes, "(float[2] x) => (float[2] y)")


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("file", "l r l1 r1 r2 y"),
        ("depth-first", "l l1 r r1 r2 y"),
        ("breadth-first", "l r l1 r1 r2 y"),
        ("critical-path", "r l r1 l1 r2 y"),
        (lambda ready: ready[-1], "r r1 r2 l l1 y"),
        (lambda ready: max(node.name for node in ready), "r r1 r2 l l1 y"),
    ],
)
def test_a_policy_chooses_among_the_ready_nodes(order, expected):
    assert wb.run(tree(), X, order=order).order() == expected.split()


def test_the_queue_is_in_order_and_says_why_the_first_is_first(tmp_path):
    debugger = wb.debug(tree(), X, order="critical-path")
    assert debugger.ready == ["r", "l"]
    assert debugger.why("r") == 'Abs "r" is ready, and fires next, as it has the longest chain of nodes behind it.'
    assert debugger.why("l").behind == ("r",)
    wb.run(tree(), X, order=lambda ready: ready[-1], workers=2).save(tmp_path / "t.wbtrace")
    opened = wb.open_trace(tmp_path / "t.wbtrace")
    assert (opened.ready(0), [slot.worker for slot in opened.schedule()]) == (["r", "l"], [0, 1, 0, 1, 0, 0])


def test_another_ready_node_can_be_fired_also_after_stepping_back():
    debugger = wb.debug(tree(), X)
    assert debugger.step("r").node == "r"
    debugger.resume()
    before = debugger.trace
    debugger.seek(1)
    debugger.step("r1")
    with pytest.raises(wb.WorkbenchError, match=r'cannot fire now\. Add "y" waits'):
        debugger.step("y")
    debugger.resume()
    assert (before.order()[:3], debugger.trace.order()[:3]) == (["r", "l", "l1"], ["r", "r1", "l"])


def test_a_node_that_was_chosen_by_hand_heads_the_queue(tmp_path):
    debugger = wb.debug(tree(), X)
    debugger.step("r")
    debugger.trace.save(tmp_path / "t.wbtrace")
    debugger.step_back()
    assert (debugger.next_node, debugger.ready, debugger.why("l").behind) == ("r", ["r", "l"], ("r",))
    assert wb.open_trace(tmp_path / "t.wbtrace").ready(0) == ["r", "l"]


def test_workers_run_side_by_side():
    slots = wb.run(tree(), X, workers=2).schedule()
    assert [(slot.node, slot.worker, slot.start, slot.finish) for slot in slots] == [
        ("l", 0, 0, 1), ("r", 1, 0, 1), ("l1", 0, 1, 2), ("r1", 1, 1, 2), ("r2", 0, 2, 3), ("y", 0, 3, 4)
    ]  # fmt: skip


ORDERS = st.sampled_from([*POLICIES, lambda ready: ready[-1], lambda ready: ready[len(ready) // 2]])


@settings(max_examples=200)
@given(wirings(), ORDERS, st.sampled_from([1, 2, 3, 100]))
def test_values_are_the_same_bit_for_bit_under_every_order_and_number_of_workers(graph, order, workers):
    def values(trace):
        return {value: trace.recording.load(value).tobytes() for value in trace.recording.values}

    plain, other = wb.run(graph, backward=True), wb.run(graph, backward=True, order=order, workers=workers)
    assert (values(other), other.ok) == (values(plain), plain.ok)
    for step in range(other.step):
        assert other.ready(step)[0] == other.recording.firings[step + 1].node.name
    for phase in "forward", "backward":
        slots = other.schedule(phase)
        assert len({(slot.worker, slot.start) for slot in slots}) == len(slots)
        assert all(slot.worker < workers and slot.finish >= slot.early for slot in slots)
        assert workers < 100 or all(slot.finish == slot.early for slot in slots)
    if listed := [firing.node.name for firing in other.recording.firings if firing]:
        again = wb.run(graph, backward=True, order=listed)
        assert (values(again), again.findings) == (values(other), other.findings)


@st.composite
def graphs_of_many_sizes(draw):
    b = wb.Builder()
    tensors = [(b.input("x", (1, 16)), 16)]
    for number in range(draw(st.integers(3, 7))):
        (first, width), (second, other) = (tensors[draw(st.integers(0, len(tensors) - 1))] for _ in range(2))
        size, kind = 16 * draw(st.integers(1, 9)), draw(st.integers(0, 3))
        if kind == 0:
            tensors.append((b.Tanh(first), width))
        elif kind == 1:
            tensors.append((b.Concat(first, second, axis=1), width + other))
        else:
            tensors.append((first @ b.parameter(f"w{number}", np.ones((width, size), "float32")), size))
    return b.build(tensors[-1][0], tensors[-2][0])


@settings(max_examples=25)
@given(graphs_of_many_sizes())
def test_the_memory_order_is_as_good_as_an_exhaustive_search(graph):
    def is_valid(order):
        return all(graph.writer.get(name) not in order[at:] for at, node in enumerate(order) for name in node.inputs)

    orders = list(filter(is_valid, itertools.permutations(graph.nodes)))
    if len(orders) <= 80:
        best = min(wb.plan_memory(graph, order=order).lower_bound for order in orders)
        assert wb.plan_memory(graph, order=wb.run(graph, order="memory").order()).lower_bound == best


@settings(max_examples=40)
@given(graphs_of_many_sizes(), st.booleans())
def test_the_memory_order_is_never_worse_than_the_files(graph, backward):
    frugal, usual = (wb.plan_memory(graph, backward=backward, order=order) for order in ("memory", "file"))
    assert frugal.lower_bound <= usual.lower_bound and frugal.arena_bytes <= usual.arena_bytes


def test_the_memory_order_finishes_one_branch_of_many_before_the_next():
    b = wb.Builder()
    x, up = b.input("x", (1, 16)), b.parameter("up", np.ones((16, 1024), "float32"))
    graph = b.build(b.Sum(*[b.ReduceSum(wide) for wide in [x @ up for _ in range(100)]]))
    assert wb.plan_memory(graph).lower_bound > 100 * 4096
    assert wb.plan_memory(graph, order="memory").lower_bound <= 4096 + 101 * 64


@pytest.mark.parametrize(
    ("order", "node", "words"),
    [
        (
            "a c b d add",
            "c",
            'before its input exists, at place 2 of the order: input 0, "b", has C 0:0 + R 2:1 > P 0:0',
        ),
        (
            "a b b c d add",
            "b",
            'fires twice, at place 3 of the order, and has nothing left to do: input 0, "a", has C 2:1',
        ),
        ("a b c d add add", "add", "fires twice"),
        ("a b c d", "add", "never fires in this order"),
        ("a b c add", "d", 'C 0:0 + R 2:1 ≤ P 2:1. So Add "add", at place 4, reads "d" before it exists'),
    ],
)
def test_an_order_that_breaks_the_rule_is_a_stall_at_that_node(order, node, words):
    trace = wb.run(diamond(), X, order=order.split())
    (finding,) = trace.findings
    assert (trace.ok, finding.kind, finding.node, finding.phase) == (False, "stall", node, "forward")
    assert words in finding.message
    assert (trace.why(node), trace.why(node).state) == (finding.message, "stalled")


def test_the_backward_pass_is_replayed_too():
    right = wb.run(diamond(), X, backward=True)
    forward, backward = right.order(), right.order("backward")
    assert wb.run(diamond(), X, backward=True, order=forward).order("backward") == backward
    (finding,) = wb.run(diamond(), X, backward=True, order=[*forward, *backward[1::-1], *backward[2:]]).findings
    assert (finding.kind, finding.node, finding.phase) == ("stall", backward[1], "backward")


def test_a_gradient_may_not_fire_before_the_forward_value_that_it_reads():
    graph = from_text("[a] a = Exp(x) [y] y = Exp(a) [z] z = Neg(x)", "(float[2] x) => (float[2] y, float[2] z)")
    backward = wb.run(graph, X, backward="y").order("backward")
    assert wb.run(graph, X, backward="y", order=["a", "y", *backward, "z"]).ok
    (finding,) = wb.run(graph, X, backward="y", order=["x", "a", *backward, "y", "z"]).findings
    assert (finding.node, finding.phase) == (backward[0], "backward")
    assert 'at place 3 of the order: input 0, "y", has C 0:0 + R 2:1 > P 0:0' in finding.message


@pytest.mark.parametrize(("forward", "node"), [("a c b d add", "c"), ("a b c d", "add"), ("a b c d add", "a")])
def test_a_fault_of_the_forward_order_is_not_blamed_on_the_backward_one(forward, node):
    order = [*forward.split(), *wb.run(diamond(), X, backward=True).order("backward"), *["a"] * (node == "a")]
    assert [finding.node for finding in wb.run(diamond(), X, backward=True, order=order).findings] == [node]


def test_a_loop_must_be_listed_as_often_as_it_fires():
    right = wb.run(running_sum()).order()
    assert wb.run(running_sum(), order=right).ok
    assert (
        "never fires again: the order has it only 3 times"
        in wb.run(running_sum(), order=right[:-1]).findings[0].message
    )


def test_the_order_is_not_blamed_for_a_fault_of_the_model():
    graph = from_text("[g] g = Gather(x, i) [n] n = Neg(g) [o] y = Abs(x)", "(float[2] x, int64 i) => (n, y)")
    trace = wb.run(graph, {**X, "i": 7}, order=["g", "n", "o"])
    assert ([finding.node for finding in trace.findings], trace.order()) == (["g"], ["o"])
    assert "was not fed" in wb.run(graph, X, order=["g", "n", "o"]).findings[0].message


@pytest.mark.parametrize(
    ("order", "words"),
    [
        (["a", "ad"], 'There is no node "ad". Did you mean "add"?'),
        ("deep-first", 'Did you mean "depth-first"?'),
        ([], "names no node"),
        ([1, 2], "holds 1"),
        ({"a", "b"}, "takes a policy"),
        (lambda ready: "add", 'one of the ready nodes ("a")'),
    ],
)
def test_a_wrong_order_is_a_clear_error(order, words):
    with pytest.raises(wb.WorkbenchError) as error:
        wb.run(diamond(), X, order=order)
    assert words in str(error.value)


@pytest.mark.parametrize(
    "content",
    [
        b"a\nd\nb\nc\nadd",
        b"\xef\xbb\xbfa \r\n\r\n d\r\nb\r\nc\r\nadd\r\n",
        "a\r\nd\r\nb\r\nc\r\nadd\r\n".encode("utf-16"),
        b"# from our runtime\na, d, b, c, add\n",
        b'["a", "d",\n "b", "c", "add"]',
        b"['a', 'd', 'b', 'c', 'add']\n",
        b'step;node;ms\n1;"a";0,5\n2;"d";1\n3;"b";1\n4;"c";1\n5;"add";1\n;;\n',
        b"1. a\n2. d\n3. b\n4. c\n5. add\n",
        b"a -> d -> b -> c -> add",
        b"a->d->b->c->add",
        b"('a', 'd', 'b', 'c', 'add')",
        b"a\nd  # before b\nb\nc\nadd",
        b"layer,ms\na,1\nd,1\nb,1\nc,1\nadd,1",
        b"| # | node |\n|---|---|\n| 1 | `a` |\n| 2 | `d` |\n| 3 | `b` |\n| 4 | `c` |\n| 5 | `add` |",
        b"a: 1 ms\nd: 2 ms\nb: 1 ms\nc: 1 ms\nadd: 3 ms",
        b"| node | op |\n|---|---|\n|a|Relu|\n|d|Tanh|\n|b|Exp|\n|c|Neg|\n|add|Add|",
    ],
)
def test_a_list_as_people_save_it(content, tmp_path):
    (tmp_path / "order.txt").write_bytes(content)
    assert wb.run(diamond(), X, order=tmp_path / "order.txt").order() == ["a", "d", "b", "c", "add"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"1,a\n2,dd\n", 'no node "dd"'),
        (b"aa\nd\n", 'no node "aa"'),
        (b"1,a,b\n2,d,c", "Keep one column"),
        (b"a,b\nc,dd\nadd", 'no node "dd"'),
        (b"[{", "no whole"),
    ],
)
def test_a_list_that_cannot_be_read_says_why(content, words, tmp_path):
    (tmp_path / "order.txt").write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.run(diamond(), X, order=str(tmp_path / "order.txt"))


def test_the_number_of_a_line_is_not_taken_for_a_tensor_of_that_name(tmp_path):
    graph = from_text('[a] "1" = Neg(x)  [b] "2" = Abs(x)  [c] y = Add("1", "2")', "(float[2] x) => (float[2] y)")
    (tmp_path / "order.txt").write_text("1 b\n2 a\n3 c\n")
    assert wb.run(graph, X, order=tmp_path / "order.txt").order() == ["b", "a", "c"]


def profile(path, inputs, folder, *, parallel=False, optimised=False):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if parallel:
        options.execution_mode, options.inter_op_num_threads = onnxruntime.ExecutionMode.ORT_PARALLEL, 2
    session = onnxruntime.InferenceSession(path, options)
    for _ in range(2):
        session.run(None, inputs)
    return session.end_profiling()


def test_a_profile_of_nodes_that_have_no_names_and_of_bodies(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 18, "f" : 1]> g (float[2] x) => (float[2] y) {
        n = Constant<value_int=3>()  a = Relu(x)  b = Neg(x)  c = Relu(b)
        l = Loop(n, "", a) <body = s (int64 i, bool go, float[2] old) => (bool on, float[2] new) {
            on = Identity(go)  r = Relu(old)  new = Add(r, c) }>
        y = Add(l, c) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "m.onnx")
    trace = wb.run(graph := wb.load(path), X, order=profile(path, {"x": np.float32([1, 2])}, tmp_path))
    assert trace.findings == [] and sorted(trace.order()) == sorted(graph.by_name)


def profiled(nodes, folder, dtype="float", **options):
    text = f"""<ir_version: 10, opset_import: ["" : 18, "f" : 1]> g ({dtype}[2] x) => ({dtype}[2] y) {{ {nodes} }}
        <domain: "f", opset_import: ["" : 18]> F (p) => (r) {{ t = Sin(p) [last] r = Neg(t) }}"""
    onnx.save(onnx.parser.parse_model(text), path := folder / "m.onnx")
    inputs = {"x": np.ones(2, "float32" if dtype == "float" else dtype)}
    return wb.run(wb.load(path), inputs, backward=True, order=profile(path, inputs, folder, **options))


@pytest.mark.parametrize(
    ("nodes", "dtype"),
    [
        ("a = Sin(x) b = f.F(a) c = Sin(b) d = f.F(c) y = Add(d, a)", "float"),
        ("y = f.F(x)", "float"),
        ("a = Mish(x) b = HardSwish(a) y = Neg(b)", "float"),
        ("a = Sin(x) b = Exp(a) c = Relu(b) y = Add(a, c)", "float16"),
        ("h = Cast<to=10>(x) a = Sin(h) y = Cast<to=1>(a)", "float"),
        ("a = Cast<to=1>(x) b = CastLike(a, a) y = Mul(a, b)", "float"),
    ],
)
def test_a_profile_of_what_onnxruntime_rewrites_even_with_optimisation_off(nodes, dtype, tmp_path):
    trace = profiled(nodes, tmp_path, dtype)
    assert (trace.findings, [slot.node for slot in trace.schedule()]) == ([], list(trace.graph.by_name))


@pytest.mark.parametrize("nodes", ["y = Add(late, c)", "y = Add(c, late)", "y = Neg(c)"])
def test_an_inlined_node_that_did_not_wait_for_an_input_is_no_stall(nodes, tmp_path):
    trace = profiled(f"a = Sin(x) late = Exp(a) b = CastLike(x, late) c = Mul(b, b) {nodes}", tmp_path)
    assert trace.ok and sorted(trace.order()) == sorted(trace.graph.by_name)


def test_a_node_that_a_profile_lacks_may_have_been_optimised_away(tmp_path):
    (finding,) = profiled("a = Neg(x) [same] b = Identity(a) y = Sin(b)", tmp_path, optimised=True).findings
    assert finding.node == "same" and "ORT_DISABLE_ALL" in finding.message


@pytest.mark.models
@pytest.mark.parametrize("parallel", [False, True])
def test_a_profile_of_minilm_is_replayed_with_its_times(parallel, tmp_path):
    graph, inputs = wb.load(models.minilm_path()), models.minilm_inputs()
    path = profile(models.minilm_path(), inputs, tmp_path, parallel=parallel)
    trace, events = wb.run(graph, inputs, order=path), json.loads(Path(path).read_text())
    assert trace.findings == [] and trace.order() != wb.run(graph, inputs).order()
    last = {e["name"].removesuffix("_kernel_time"): e["dur"] for e in events if e["name"].endswith("_kernel_time")}
    assert {s.node: round((s.finish - s.start) * 1e6) for s in trace.schedule() if s.node in last} == last

    names = [name for name in trace.order() if name in last]
    softmax = next(at for at, name in enumerate(names) if name.endswith("Softmax"))
    names[softmax - 1 : softmax + 1] = names[softmax], names[softmax - 1]
    assert wb.run(graph, inputs, order=names).findings[0].node == names[softmax - 1]


@pytest.mark.models
def test_a_profile_of_fused_nodes_says_how_to_get_one_that_fits(tmp_path):
    path = profile(models.minilm_path(), models.minilm_inputs(), tmp_path, optimised=True)
    with pytest.raises(wb.WorkbenchError, match="ORT_DISABLE_ALL"):
        wb.run(wb.load(models.minilm_path()), order=path)


AIDGE = """
import sys, aidge_backend_cpu, aidge_core, aidge_onnx
graph = aidge_onnx.load_onnx(sys.argv[1])
graph.set_backend("cpu")
graph.forward_dtype([aidge_core.dtype.int64] * 3)
scheduler = aidge_core.SequentialScheduler(graph)
scheduler.generate_scheduling()
with open(sys.argv[2], "w") as file:
    file.writelines(f"{node.name()}\\n" for node in scheduler.get_sequential_static_scheduling())
"""


@pytest.mark.models
def test_the_schedule_of_eclipse_aidge_for_minilm_keeps_the_rule(tmp_path):
    subprocess.run([sys.executable, "-c", AIDGE, models.minilm_path(), path := tmp_path / "aidge.txt"], check=True)
    graph, inputs = wb.load(models.minilm_path()), models.minilm_inputs()
    trace, usual = wb.run(graph, inputs, order=path), wb.run(graph, inputs)
    assert trace.findings == [] and trace.order() != usual.order()
    np.testing.assert_equal(dict(trace.outputs), dict(usual.outputs))
    path.write_text(path.read_text().replace("\nencoder_layer_3_attention_self_Softmax\n", "\n"))
    assert wb.run(graph, inputs, order=path).findings[0].node == "/encoder/layer.3/attention/self/Softmax"
