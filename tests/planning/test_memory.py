import random
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.examples import cnn, diamond, from_text, mlp, only_finding, rnn, without_its_source
from tests.support.oracles import as_onnx, onnxruntime_tensors
from tests.support.random_graphs import shape_changing_graphs, wirings
from workbench.planning.memory import offsets as offsets_module
from workbench.planning.memory.blocks import Block
from workbench.planning.memory.offsets import offsets_in_sequence


def share_bytes(a, b):
    return a.offset < b.offset + b.size and b.offset < a.offset + a.size


def assert_sound(plan):
    for a, b in combinations(plan.blocks, 2):
        assert not share_bytes(a, b) or a.last < b.first or b.last < a.first
    steps = range(plan.trace.step + 1)
    assert plan.lower_bound == max(sum(b.size for b in plan.blocks if b.first <= at <= b.last) for at in steps)
    assert plan.lower_bound <= plan.arena_bytes
    assert all(block.size % 64 == block.offset % 64 == 0 for block in plan.blocks)
    check = plan.check()
    assert check.ok, check
    for name, value in plan.trace.outputs.items():
        np.testing.assert_allclose(check.outputs[name], value, rtol=1e-5, atol=1e-6)


def moved(plan, tensor, **changes):
    block = plan.block_of(tensor)
    return replace(plan, blocks=tuple(replace(b, **changes) if b is block else b for b in plan.blocks))


def matmuls(*widths):
    b = wb.Builder()
    h = b.input("x", (1, widths[0]))
    for layer, (rows, columns) in enumerate(pairwise(widths)):
        h = b.MatMul(h, np.full((rows, columns), 0.1, "f"), name=f"h{layer}")
    return b.build(h)


def test_the_largest_block_goes_first_and_sizes_round_up():
    plan = wb.plan_memory(matmuls(10, 64, 17, 32))
    assert [(b.tensors, b.offset, b.size, b.first, b.last) for b in plan.blocks] == [
        (("x",), 256, 64, 0, 1),
        (("h0",), 0, 256, 1, 2),
        (("h1",), 256, 128, 2, 3),
        (("h2",), 0, 128, 3, 3),
    ]
    assert (plan.arena_bytes, plan.lower_bound, plan.live_bytes) == (384, 384, (64, 320, 384, 256))
    assert repr(plan) == (
        '<MemoryPlan of "graph": arena 384 bytes in 4 blocks; lower bound 384 bytes, at step 2 (MatMul "h1")>'
    )


def test_what_is_alive_at_the_peak_and_who_still_needs_it():
    plan = wb.plan_memory(diamond())
    assert plan.peak_step == 2 and [block.tensors for block in plan.alive()] == [("x", "a", "d"), ("b", "c", "add")]
    assert plan.needed_by("a") == (("d", 4),) and plan.needed_by("a", 1) == (("b", 2), ("d", 4))
    assert plan.needed_by("a", 4) == () and len(plan.alive(0)) == 1
    with pytest.raises(wb.WorkbenchError, match="no step 9"):
        plan.alive(9)
    with pytest.raises(wb.WorkbenchError, match="zzz"):
        plan.needed_by("zzz")


def test_a_view_owns_nothing_and_keeps_its_base_alive():
    b = wb.Builder()
    view = b.Transpose(b.Reshape(b.input("x", (16,)), [4, 4], name="square"), name="turned")
    plan = wb.plan_memory(b.build(b.Softmax(view, name="y")))
    block = plan.block_of("x")
    assert (block.tensors, block.last, plan.arena_bytes) == (("x", "square", "turned"), 3, 128)
    assert plan.needed_by("x", 2) == (("y", 3),)
    assert_sound(plan)


def test_a_reshape_that_has_to_copy_is_no_view():
    b = wb.Builder()
    plan = wb.plan_memory(b.build(b.Reshape(b.Transpose(b.input("x", (4, 4))), [16], name="y")))
    assert plan.block_of("y") is not plan.block_of("x")


def test_weights_and_their_views_are_not_in_the_arena():
    b = wb.Builder()
    turned = b.Transpose(b.parameter("w", np.ones((64, 64), "f")), name="turned")
    plan = wb.plan_memory(b.build(b.input("x", (1, 64)) @ b.Relu(turned, name="relu")))
    assert plan.block_of("w") is plan.block_of("turned") is None and plan.block_of("relu").size == 64 * 64 * 4
    assert_sound(plan)


@pytest.mark.parametrize(
    ("make", "in_place"),
    [
        (lambda b, h: [b.Relu(h, name="y")], True),
        (lambda b, h: [b.Mul(h, h, name="y")], True),
        (lambda b, h: [b.Add(np.ones(4, "f"), h, name="y")], True),
        (lambda b, h: [b.Relu(b.Reshape(h, [16]), name="y")], True),
        (lambda b, h: [b.Softmax(h, name="y")], False),
        (lambda b, h: [b.Relu(h, name="y"), h], False),
        (lambda b, h: [b.Relu(h, name="y") @ h], False),
        (lambda b, h: [b.Reshape(h, [16]), b.Relu(h, name="y")], False),
        (lambda b, h: [b.Add(h, b.Transpose(h), name="y")], False),
        (lambda b, h: [b.Add(h, b.Slice(h, [0], [1]), name="y")], False),
        (lambda b, h: [b.Add(h, np.ones((2, 4, 4), "f"), name="y")], False),
        (lambda b, h: [b.Cast(h, to=11, name="y")], False),
    ],
)
def test_only_the_last_elementwise_reader_writes_in_place(make, in_place):
    b = wb.Builder()
    plan = wb.plan_memory(b.build(*make(b, b.Exp(b.input("x", (4, 4)), name="h"))))
    assert (plan.block_of("y") is plan.block_of("h")) == in_place
    assert_sound(plan)


def test_nothing_is_assumed_about_a_kernel_of_the_user():
    wb.register("Relu", kernel=lambda x: x[::-1].copy())
    b = wb.Builder()
    assert wb.plan_memory(b.build(b.Relu(b.input("x", (4,))))).arena_bytes == 128


@pytest.mark.parametrize("make", [mlp, cnn, rnn])
def test_the_backward_pass_keeps_activations_alive(make):
    graph = make()
    forward, both = wb.plan_memory(graph), wb.plan_memory(graph, backward=True)
    assert both.lower_bound > forward.lower_bound and both.block_of("x").last > forward.trace.step
    assert_sound(both)
    np.testing.assert_allclose(both.check().outputs["d(x)"], wb.run(graph, backward=True).grad("x"), rtol=1e-5)


def test_a_run_whose_tensors_went_to_disk_gives_the_same_plan():
    graph = cnn()
    plan = wb.plan_memory(graph, backward=True, limits=wb.Limits(memory_bytes=0))
    assert plan.blocks == wb.plan_memory(graph, backward=True).blocks and plan.check().ok


def test_a_tensor_written_in_slices():
    b = wb.Builder()
    y, c = b.Exp(b.input("x", (2, 3))), b.buffer("c", (4,))
    c[0:2], c[2:4] = b.Log(y[0, 0:2]), y[1, 1:3]
    assert_sound(wb.plan_memory(b.build(b.Relu(c)), backward=True))


def test_the_run_in_the_arena_agrees_with_onnxruntime():
    plan = wb.plan_memory(cnn())
    expected = onnxruntime_tensors(as_onnx(plan.graph), plan.trace.inputs)["y"]
    np.testing.assert_allclose(plan.check().outputs["y"], expected, rtol=1e-5)


def test_the_kernels_of_a_check_really_read_one_buffer():
    addresses = []
    wb.register("Spy", kernel=lambda x: addresses.append(x.ctypes.data) or np.tile(x, 2))
    b = wb.Builder()
    plan = wb.plan_memory(b.build(b.Spy(b.Spy(b.Spy(b.input("x", (16,)), name="a"), name="b"))))
    addresses.clear()
    assert plan.check().ok and len(addresses) == 3
    assert len({at - plan.block_of(name).offset for at, name in zip(addresses, "xab", strict=True)}) == 1


def test_an_overlapping_plan_fails_the_check():
    plan = wb.plan_memory(diamond())
    with pytest.warns(wb.WorkbenchWarning, match="not ok"):
        check = moved(plan, "b", offset=plan.block_of("a").offset).check()
    assert not check.ok and not check and not check.outputs
    assert only_finding(check).message == (
        '"a", in the bytes 0 to 64, is lost though Tanh "d" reads it at step 4: Exp "b" writes "b" there at step 2.'
    )


def test_an_overlap_fails_even_if_these_values_survive_it():
    b = wb.Builder()
    x = b.input("x", (4,))
    plan = wb.plan_memory(b.build(b.Relu(x, name="relu") + x), [1, 2, 3, 4])
    assert not moved(plan, "relu", offset=plan.block_of("x").offset).check().ok


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"last": 1}, "was given up after step 1"),
        ({"size": 64}, "takes 256 bytes, which do not fit"),
        ({"offset": 4}, "multiple of 64"),
        ({"offset": -64}, "must start at 0"),
        ({"members": ()}, "is in no block"),
    ],
)
def test_other_faults_of_a_plan_fail_the_check(changes, message):
    assert message in only_finding(moved(wb.plan_memory(matmuls(10, 64, 17)), "h0", **changes).check()).message


@pytest.mark.parametrize("make", [mlp, cnn])
def test_every_overlap_of_two_live_blocks_fails_the_check(make):
    plan = wb.plan_memory(make(), backward=True)
    pairs = [(a, b) for a, b in combinations(plan.blocks, 2) if a.first < b.first < a.last]
    assert len(pairs) > 40
    for a, b in pairs:
        assert not moved(plan, b.tensors[0], offset=a.offset).check().ok


def test_outputs_that_differ_from_a_plain_run_are_reported():
    calls = []
    wb.register("Drift", kernel=lambda x: calls.append(x) or x * len(calls))
    b = wb.Builder()
    check = wb.plan_memory(b.build(b.Drift(b.input("x", (4,)), name="y"))).check()
    assert check.difference == 1 and '"y" differs from a plain run' in only_finding(check).message


def test_under_a_placement_side_by_side_branches_share_nothing():
    b = wb.Builder()
    x = b.input("x", (16,))
    ends = [b.Softmax(b.Softmax(b.Softmax(x, name=f"{side}1"), name=f"{side}2"), name=f"{side}3") for side in "ab"]
    graph = b.build(b.Add(*ends))
    alone, placed = wb.plan_memory(graph), wb.plan_memory(graph, placement=wb.place(graph, "numpy"))
    assert not any(share_bytes(placed.block_of(f"a{i}"), placed.block_of(f"b{j}")) for i in "123" for j in "123")
    assert share_bytes(placed.block_of("a1"), placed.block_of("a3"))
    assert (alone.arena_bytes, placed.arena_bytes) == (192, 320)


def test_under_a_placement_the_check_follows_its_order_too():
    graph = diamond()
    placement = wb.place(graph, wb.Backend("a", costs=diamond_costs(slow="Tanh")))
    assert placement.slots["d"].start < placement.slots["b"].start
    assert wb.plan_memory(graph, placement=placement).check().ok
    assert not replace(wb.plan_memory(graph), placement=placement).check().ok


def diamond_costs(slow):
    return {(op, "float32"): {1: 9 if op == slow else 1} for op in ("Relu", "Exp", "Neg", "Tanh", "Add")}


def test_a_graph_that_cannot_be_planned_gives_findings_and_no_sizes():
    sequence = from_text("s = SequenceConstruct(x, x) y = ConcatFromSequence <axis = 0> (s)", "(float[2] x) => (y)")
    unplaced = wb.place(diamond(), wb.Backend("idle"))
    for graph, placement, cause in (
        (without_its_source(), None, "relu0"),
        (sequence, None, "is a sequence"),
        (unplaced.graph, unplaced, "No backend takes"),
    ):
        with pytest.warns(wb.WorkbenchWarning, match=cause):
            plan = wb.plan_memory(graph, placement=placement)
        assert not plan.ok and not plan.blocks and "not planned" in repr(plan)
        for size in ("arena_bytes", "lower_bound"):
            with pytest.raises(wb.WorkbenchError, match=cause):
                getattr(plan, size)


def test_sizes_that_depend_on_the_data_are_a_warning():
    b = wb.Builder()
    graph = b.build(b.NonZero(b.input("x", (40,)), name="where"))
    plan = wb.plan_memory(graph, np.ones(40))
    assert plan.ok and plan.block_of("where").size == 320 and "holds for these inputs" in only_finding(plan).message
    assert_sound(wb.plan_memory(graph, np.zeros(40)))


def test_tensors_inside_a_branch_are_a_warning():
    branches = "then_branch = a () => (float[2] t) { t = Neg(x) }, else_branch = b () => (float[2] e) { e = Abs(x) }"
    plan = wb.plan_memory(from_text(f"y = If(c) <{branches}>", "(float[2] x, bool c) => (float[2] y)"))
    assert any("not counted" in finding.message for finding in plan.findings)
    assert_sound(plan)


def test_a_placement_must_belong_to_the_call():
    graph = mlp()
    placement = wb.place(graph, "numpy")
    for wrong in (wb.place(cnn(), "numpy"), wb.heft({}, {}), "numpy"):
        with pytest.raises(wb.WorkbenchError, match="this same graph"):
            wb.plan_memory(graph, placement=wrong)
    with pytest.raises(wb.WorkbenchError, match="its own inputs"):
        wb.plan_memory(graph, backward=True, placement=placement)


def test_too_many_steps_under_a_placement_are_refused(monkeypatch):
    monkeypatch.setattr(offsets_module, "MOST_STEPS", 4)
    graph = diamond()
    with pytest.raises(wb.WorkbenchError, match="up to 4 steps, and this run has 5"):
        wb.plan_memory(graph, placement=wb.place(graph, "numpy"))


@pytest.mark.parametrize("seed", range(20))
def test_each_block_gets_the_lowest_offset_that_is_free(seed):
    draw = random.Random(seed)
    steps = draw.randint(0, 70)
    lifetimes = [sorted(draw.choices(range(steps + 1), k=2)) for _ in range(60)]
    blocks = [Block(0, 64 * draw.randint(1, 9), first, last, ()) for first, last in lifetimes]
    placed = []
    for block, offset in sorted(
        zip(blocks, offsets_in_sequence(blocks, steps), strict=True), key=lambda pair: (-pair[0].size, pair[0].first)
    ):
        rivals = [other for other in placed if other.first <= block.last and block.first <= other.last]
        tries = (replace(block, offset=at) for at in sorted({0, *(other.offset + other.size for other in rivals)}))
        placed.append(next(trial for trial in tries if not any(share_bytes(trial, other) for other in rivals)))
        assert offset == placed[-1].offset


@settings(max_examples=80)
@given(wirings(), st.booleans())
def test_random_wirings_have_sound_plans(graph, backward):
    plan = wb.plan_memory(graph, backward=backward)
    if plan.ok:
        assert_sound(plan)
    else:
        assert plan.findings[0].kind == "stall"


@settings(max_examples=80)
@given(shape_changing_graphs(), st.booleans())
def test_random_views_have_sound_plans(case, backward):
    graph, shape = case
    assert_sound(wb.plan_memory(graph, np.random.default_rng(0).normal(size=shape), backward))


@settings(max_examples=50)
@given(wirings(loops=False), st.booleans())
def test_under_a_placement_only_dependencies_let_blocks_share(graph, backward):
    placement = wb.place(graph, "numpy", backward=backward)
    plan = wb.plan_memory(graph, placement=placement)
    assert_sound(plan)
    before = {slot.step: set() for slot in placement.slots.values()}
    for parent, child in sorted((placement.slots[a].step, placement.slots[b].step) for a, b in placement.dependencies):
        before[child] |= {parent, *before[parent]}

    def done_before(members, step):
        users = {at for member in members for at in (member.step, *(reader.step for reader in member.readers))}
        return not any(member.kept for member in members) and users - {0, step} <= before[step]

    for a, b in combinations(plan.blocks, 2):
        assert not share_bytes(a, b) or done_before(a.members, b.first)
    for block in plan.blocks:
        for at, member in enumerate(block.members):
            assert member.role != "in place" or done_before(block.members[:at], member.step)
