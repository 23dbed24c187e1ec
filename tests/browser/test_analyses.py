from playwright.sync_api import expect

from tests.support.viewer import attribute_of_all, click_button, expect_cursor, node, press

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

    assert attribute_of_all(rows, "data-compared") == ["a", "b", "y"]
    click_button(viewer, "isolated")
    expect(rows.first).to_have_attribute("data-compared", "b")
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
