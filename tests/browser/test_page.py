"""The viewer as a citizen of a notebook: gestures, keys, other widgets, a reload."""

import pytest
from playwright.sync_api import expect

from tests.support.examples import AWKWARD_NAMES
from tests.support.viewer import attribute_of_all, expect_cursor, expect_states, expect_values, node, press


def test_drag_pans_and_the_wheel_scrolls_and_zooms(notebook):
    viewer = notebook.show("wb.run(residual_blocks(80))")
    press(viewer, "Home")
    mouse, keyboard, box = notebook.page.mouse, notebook.page.keyboard, node(viewer, "0.relu")
    pane = viewer.locator(".wb-graph").bounding_box()

    def settled():
        before, now = None, box.bounding_box()
        while now != before:
            notebook.page.wait_for_timeout(150)
            before, now = now, box.bounding_box()
        return now

    start = settled()
    mouse.move(pane["x"] + 30, pane["y"] + 200)
    mouse.down()
    mouse.move(pane["x"] + 60, pane["y"] + 120, steps=4)
    mouse.up()
    dragged = settled()
    assert (dragged["x"] - start["x"], dragged["y"] - start["y"]) == pytest.approx((30, -80), abs=1)
    mouse.wheel(0, 50)
    assert settled()["y"] - dragged["y"] == pytest.approx(-50, abs=1)
    keyboard.down("Control")
    mouse.wheel(0, -100)
    keyboard.up("Control")
    assert settled()["width"] > 1.1 * start["width"]
    press(viewer, "f")
    assert settled()["width"] < 0.5 * start["width"]


def test_keys_do_not_reach_the_notebook(notebook):
    viewer = notebook.show("wb.run(diamond())")
    node(viewer, "a").click()
    for key in ("d", "d", "a", "x", "m", "ArrowDown", "Home", "ArrowRight"):
        notebook.page.keyboard.press(key)
    expect_cursor(viewer, 1)
    expect(node(viewer, "b")).to_have_attribute("data-selected", "")
    assert notebook.page.evaluate("jupyterapp.shell.currentWidget.content.widgets.length") == 1


def test_two_narrow_viewers_are_independent_until_linked(notebook):
    notebook.show("""
import ipywidgets
left, right = (wb.show(wb.run(diamond(), x), height=420) for x in ([1, 2], [3, 4]))
ipywidgets.VBox([left, right], layout={"width": "700px"})""")
    viewers = notebook.page.locator("[data-workbench-ready]")
    expect(viewers).to_have_count(2)
    left, right = viewers.all()
    press(left, "Home")
    expect_cursor(left, 0)
    expect_cursor(right, 5)
    notebook.expect_python("left.cursor", "0")
    notebook.python("links = [ipywidgets.link((left, name), (right, name)) for name in ('cursor', 'selection')]")
    press(right, "ArrowRight", "ArrowDown")
    expect_cursor(left, 1)
    expect_values(left, "value", ["1", "2"])
    expect_values(right, "value", ["3", "4"])
    assert left.bounding_box()["width"] <= 700
    assert left.evaluate("(root) => root.scrollWidth <= root.clientWidth")


def test_after_a_reload_a_debugger_is_where_it_was(notebook):
    viewer = notebook.show("dbg = wb.debug(diamond(), [1, 2]); dbg")
    notebook.python("dbg.step(); dbg.step(); dbg.step()")
    expect_cursor(viewer, 3)
    notebook.reload()
    expect_cursor(viewer, 3)
    expect_states(viewer, a="done", c="done", d="ready")
    press(viewer, "ArrowRight")
    notebook.expect_python("dbg.next_node", "add")


def test_names_stay_text(notebook):
    viewer = notebook.show("wb.run(awkwardly_named(), backward=True)")
    assert attribute_of_all(viewer.locator("[data-node]"), "data-node") == AWKWARD_NAMES
    viewer.locator("[data-node]").nth(1).click()
    for tab in viewer.get_by_role("tab").all():
        tab.click()
        expect(viewer.locator(".wb-panel")).to_contain_text("</script>")
        expect(viewer.locator("img, script, mjx-container")).to_have_count(0)
