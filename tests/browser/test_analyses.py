import re

import numpy as np
import onnx
from playwright.sync_api import expect

import workbench as wb
from tests.support.examples import from_text, mlp, running_sum
from tests.support.viewer import attribute_of_all, click_button, expect_cursor, node, open_tab, press

ONE_WRONG_OPERATOR = """
wb.compare(from_text("a = Relu(x) b = Sigmoid(a) y = Neg(b)"), from_text("a = Relu(x) b = Tanh(a) y = Neg(b)"), [1, 2])
"""


def test_a_comparison_opens_on_its_culprit_and_sorts(notebook):
    viewer = notebook.show(ONE_WRONG_OPERATOR)
    rows = viewer.locator("[data-compared]")
    expect(viewer.locator(".wb-banner")).to_contain_text("Sigmoid")
    expect(viewer.locator("[data-node][data-selected]")).to_contain_text("Sigmoid")
    expect(viewer.locator('[data-compared][data-status="differs"]')).to_have_attribute("data-compared", "b")
    expect(viewer.locator('[data-painted="yes"]').filter(has_text="Sigmoid")).to_have_count(1)
    expect(viewer.locator(".wb-difference")).to_contain_text("0.880797 against 0.9640276")  # Sigmoid and tanh of 2.
    expect(viewer.locator(".wb-difference canvas")).to_have_count(3)

    assert attribute_of_all(rows, "data-compared") == ["b", "a", "y"]
    click_button(viewer, "tensor")
    expect(rows.first).to_have_attribute("data-compared", "a")
    viewer.locator('[data-compared="a"]').click()
    expect(viewer.locator("[data-node][data-selected]")).to_contain_text("Relu")


def test_a_placement_plays_one_decision_at_a_time(notebook):
    viewer = notebook.show("from tests.planning.test_heft import COSTS, TRANSFERS\nwb.heft(COSTS, TRANSFERS)")
    tasks = viewer.locator("[data-task]")
    expect(viewer.locator(".wb-panel")).to_contain_text("Makespan 80")
    expect(tasks).to_have_count(10)
    press(viewer, "Home", "ArrowRight")
    expect(tasks).to_have_count(1)
    expect(tasks).to_have_attribute("data-lane", "2")
    expect(viewer.locator("[data-offer]")).to_have_text(
        [
            "P1 would take 14 (simulated), finishing at 14",
            "P2 would take 16 (simulated), finishing at 16",
            "P3 chosen: takes 9 (simulated), finishing at 9",
        ]
    )
    expect(viewer.locator('[data-painted="yes"]')).to_have_count(1)
    press(viewer, "End")
    viewer.locator('[data-task="8"]').click(force=True)
    expect(node(viewer, "8")).to_have_attribute("data-selected", "")


def test_the_memory_view_says_what_is_alive_and_who_needs_it(notebook):
    viewer = notebook.show("plan = wb.plan_memory(diamond()); plan")
    press(viewer, "End")
    click_button(viewer, "Go to the peak")
    expect(viewer.locator(".wb-memory b").first).to_have_text(f"{notebook.python('print(plan.lower_bound)')} B alive")
    press(viewer, "Home", "ArrowRight", "ArrowRight")
    expect_cursor(viewer, 2)
    viewer.locator('[data-block="a"]').click()
    expect(viewer.locator(".wb-needs")).to_contain_text('still needed by "d" at step 4')
    expect(node(viewer, "a")).to_have_attribute("data-selected", "")


def test_the_banner_table_and_colours_of_a_comparison_give_one_number(exported):
    subject, reference = (from_text(f"a = Relu(x) b = {op}(a) y = Neg(b)") for op in ("Sigmoid", "Tanh"))
    viewer = exported(wb.compare(subject, reference, [1, 2]))
    x = np.array([1, 2])
    error = f"{np.linalg.norm(1 / (1 + np.exp(-x)) - np.tanh(x)) / np.linalg.norm(np.tanh(x)):.3g}"
    culprit = viewer.locator("[data-node][data-selected]")
    for part in viewer.locator(".wb-banner"), viewer.locator("[data-compared]").first, culprit:
        expect(part).to_contain_text(error)
    expect(culprit).to_have_attribute("style", re.compile("100%"))
    assert len(viewer.locator(".wb-message").inner_text()) < 200
    click_button(viewer, "Show all of it, or less")
    expect(viewer.locator(".wb-message")).to_contain_text("0.9640276", use_inner_text=True)


def test_an_epsilon_that_float16_loses_tops_no_column_under_ok(exported):
    graph = from_text("e = Constant<value = float {1e-12}>() a = Exp(x) y = Add(a, e)")
    viewer = exported(wb.compare(wb.with_precision(graph, "float16"), graph, [0.3, 0.7]))
    expect(viewer.locator(".wb-message")).to_contain_text("Ok.")
    rows = viewer.locator("[data-compared]")
    expect(rows.last).to_have_attribute("data-compared", "e")
    for column in ("accumulated", "SQNR"):
        click_button(viewer, column)
        expect(viewer.locator(".wb-head")).to_contain_text(f"{column} ↓")
        expect(rows.last).to_have_attribute("data-compared", "e")


def test_a_click_on_a_block_explains_that_block_and_its_bytes(exported):
    plan = wb.plan_memory(mlp(), backward=True)
    viewer = exported(plan)
    viewer.page.set_viewport_size({"width": 1024, "height": 500})
    press(viewer, "End")
    for name in ("d(x)", "d(w1)", "d(b1)"):  # One node makes all three.
        block = next(block for block in plan.blocks if name in block.tensors)
        viewer.locator(".wb-memory .wb-list").evaluate("(list) => list.scrollTo(0, 0)")
        viewer.locator(f'[data-block="{name}"]').click()
        expect(viewer.locator(".wb-needs")).to_contain_text(f"{name}: {block.size} B at offset {block.offset:,},")
        ours = set(range(block.offset, block.offset + block.size))
        sharing = [each for each in plan.blocks if ours & set(range(each.offset, each.offset + each.size))]
        named = re.findall(r'"(.*?)"', viewer.locator(".wb-needs").inner_text().partition("its bytes hold")[2])
        assert set(named) == {each.tensors[0] for each in sharing if each is not block}
    assert viewer.locator(".wb-memory .wb-list").bounding_box()["height"] >= 3 * 22
    viewer.page.set_viewport_size({"width": 1366, "height": 700})
    expect(viewer.locator(".wb-block-name")).to_have_count(len(plan.blocks))


def test_a_click_on_a_task_explains_that_iteration(exported):
    viewer = exported(wb.place(running_sum(), "numpy"))
    for task in ("pop[1]", "pop[0]", "add[2]"):
        viewer.locator(f'[data-task="{task}"]').click(force=True)
        expect(viewer.locator(".wb-offers b").first).to_have_text(task)


def test_a_stalled_node_s_weight_is_not_shown_as_starved(exported):
    viewer = exported(wb.run(from_text("y = Mul(absent, x)")))
    open_tab(viewer, "Counters")
    expect(viewer.locator('[data-verdict="stuck"]')).to_contain_text(re.compile("absent.*>"))
    expect(viewer.locator('[data-verdict="on demand"]')).to_contain_text(re.compile("x.*≤on demand"))


def test_find_knows_modules_and_opens_a_match_s_values(exported, tmp_path):
    b = wb.Builder()
    h = b.input("x", (2,))
    for letter in "cd":
        for _ in range(9):  # A small graph is drawn without its modules.
            h = b.Neg(h)
        h = b.Softmax(h, name=f"node_{letter}")
    wb.save(b.build(h), tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    for at, each in enumerate(model.graph.node):
        scopes = ["", f"h.{(30, 3)[at // 10]}", each.name]
        each.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
    viewer = exported(trace := wb.run(wb.load(model), [1, 2]))
    viewer.get_by_role("searchbox").fill("h.3 softmax")
    expect(viewer.locator("[data-match]")).to_have_count(2)
    viewer.get_by_role("searchbox").press("Enter")
    expect(viewer.locator(".wb-subject")).to_contain_text("node_d")
    expect(viewer.locator("[data-showing] td")).to_have_text([f"{value:.5g}" for value in trace.value("node_d")])
    viewer.get_by_role("searchbox").press("Escape")
    viewer.page.keyboard.press("ArrowLeft")
    expect_cursor(viewer, trace.step - 1)
    expect(viewer.locator(".wb-subject")).to_contain_text("node_d")


def test_no_line_of_the_log_is_cut_and_its_last_can_be_reached(exported):
    viewer = exported(trace := wb.run(mlp(), backward=True))
    open_tab(viewer, "Log")
    log = viewer.locator(".wb-log .wb-list")
    expect(log.locator("[data-current]").first).to_be_in_viewport()
    assert log.evaluate("(list) => list.scrollWidth <= list.clientWidth")
    log.evaluate("(list) => list.scrollTo(0, list.scrollHeight)")
    expect(log.locator(".wb-row").last).to_be_in_viewport(ratio=1)
    expect(log.locator(".wb-row").last).to_contain_text("finished")
    log.evaluate("(list) => list.scrollTo(0, list.scrollHeight / 2)")
    expect(log.locator(f'[data-step="{trace.step}"]')).to_have_count(0)
    step = log.locator(".wb-row").nth(3).get_attribute("data-step")
    log.locator(".wb-row").nth(3).click()
    expect_cursor(viewer, step)
