"""Numbers on the edges, Predict, and a screen that suits a lecture."""

import numpy as np
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.support.examples import mlp, residual_blocks
from tests.support.viewer import click_button, edge, expect_cursor, expect_states, node, open_tab, press


def root_of_a_sum():
    """sqrt(w·x² + x) at x = 4 and w = 2, which is 6. Its slope is (2·w·x + 1) / 12."""
    b = wb.Builder()
    x = b.input("x", ())
    scaled = b.Mul(b.Mul(x, x, name="square"), b.parameter("w", np.float32(2)), name="scaled")
    return wb.run(b.build(b.Sqrt(b.Add(scaled, x, name="total"), name="root")), 4.0, backward=True)


def test_values_go_down_the_edges_and_gradients_come_back(exported):
    viewer = exported(root_of_a_sum())
    expect(edge(viewer, "square").locator(".wb-value")).to_have_text("16")
    expect(edge(viewer, "square").locator(".wb-shape")).to_have_text("grad 0.167")
    assert sorted(edge(viewer, "x").locator(".wb-shape").all_text_contents()) == ["part 0.0833", "part 1.33"]
    expect(viewer.locator('[data-input="x"] .wb-note')).to_have_text("d(x) = 1.42")
    expect(node(viewer, "scaled").locator(".wb-weight")).to_have_text(["w = 2", "grad 1.33"])
    expect(viewer.locator(".wb-working")).to_contain_text("= 1.417")
    press(viewer, "Home", "ArrowRight")
    expect(edge(viewer, "square").locator(".wb-value")).to_have_text("16")
    expect(edge(viewer, "scaled").locator(".wb-value")).to_have_text("")
    expect(viewer.locator(".wb-surface")).not_to_contain_text("grad")


def test_in_a_loop_a_gradient_stands_beside_the_value_of_its_own_iteration(exported):
    b = wb.Builder()
    state = b.memorize(np.float32(1), steps=3)
    state.update(b.Neg(b.Mul(b.input("x", ()), state.feedback, name="product"), name="negated"))
    viewer = exported(wb.run(b.build(b.stack(state.feedback, count=3)), 2.0, backward=True))
    expect(edge(viewer, "product").locator(".wb-value")).to_have_text("iter. 0: 2")  # Of 2, -4 and 8, the first.


def test_an_edit_changes_the_numbers_on_the_edges(notebook):
    viewer = notebook.show("""
b = wb.Builder()
debugger = wb.debug(b.build(b.Neg(b.Abs(b.input("x", (2,)), name="abs"), name="neg")), [1, -2]); debugger""")
    press(viewer, "ArrowRight")
    expect(edge(viewer, "abs").locator(".wb-value")).to_have_text("[1, 2]")
    notebook.python("debugger.set_value('abs', [5, 6]); debugger.resume()")
    expect(edge(viewer, "neg").locator(".wb-value")).to_have_text("[-5, -6]")
    expect(edge(viewer, "abs").locator(".wb-value")).to_have_text("[5, 6]")


def test_predict_hides_the_next_step_until_it_is_named(exported):
    viewer = exported(root_of_a_sum())
    viewer.get_by_role("switch", name="Predict").click()
    expect_cursor(viewer, 0)
    expect_states(viewer, square="waiting")
    assert "square" not in viewer.locator(".wb-toolbar").inner_text()
    for key in ("ArrowRight", "End", " "):
        viewer.page.keyboard.press(key)
    viewer.locator('[data-track="backward"]').click()
    node(viewer, "scaled").click()
    expect(viewer.locator(".wb-reply")).to_have_text('"scaled" still waits for "square": C 0 + R 1 > P 0.')
    expect_cursor(viewer, 0)
    for step, name in enumerate(("square", "scaled", "total", "root"), start=1):
        node(viewer, name).click()
        expect_cursor(viewer, step)
    click_button(viewer, "Show me")
    field = viewer.get_by_label("Your gradient")
    expect(viewer.locator(".wb-predict")).to_contain_text("d(total) =")
    field.fill("1/6")
    field.press("Enter")
    expect(viewer.locator(".wb-reply")).to_contain_text("not it")
    expect_cursor(viewer, 5)
    field.fill("1/12")
    field.press("Enter")
    expect_cursor(viewer, 6)
    expect(viewer.locator(".wb-reply")).to_have_text("Right: d(total) = 0.0833.")


def test_predict_takes_a_debugger_on_and_tells_ready_from_first(notebook):
    viewer = notebook.show("""
b = wb.Builder()
x = b.input("x", (2,))
debugger = wb.debug(b.build(b.Abs(x, name="left") + b.Neg(x, name="right"))); debugger""")
    press(viewer, "p")
    node(viewer, "right").click()
    expect(viewer.locator(".wb-reply")).to_contain_text('"right" is ready too, but another goes first')
    node(viewer, "left").click()
    notebook.expect_python("debugger.trace.order()", "['left']")


def test_the_keys_work_after_any_click(exported):
    viewer = exported(wb.run(mlp(), backward=True))
    press(viewer, "Home")
    clicks = [
        lambda: viewer.get_by_label("backward nodes").click(),
        lambda: open_tab(viewer, "Log"),
        lambda: click_button(viewer, "Zoom in"),
        lambda: (viewer.get_by_role("searchbox").fill("fc"), viewer.page.keyboard.press("Escape")),
    ]
    for step, click in enumerate(clicks, start=1):
        click()
        viewer.page.keyboard.press("ArrowRight")
        expect_cursor(viewer, step)
    click_button(viewer, "Zoom in")
    viewer.page.keyboard.press(" ")
    expect(viewer).to_have_attribute("data-playing", "")


def smallest_text(viewer):
    return viewer.evaluate("""(root) => Math.min(...[...root.querySelectorAll(".wb-surface text")]
        .map((text) => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a))""")


@pytest.mark.parametrize("blocks", [1, 12])
def test_an_export_can_be_read_at_720_lines(exported, blocks):
    viewer = exported(wb.run(residual_blocks(4 * blocks), backward=True))
    assert viewer.page.viewport_size == {"width": 1280, "height": 720}
    assert smallest_text(viewer) > 10


def test_it_fits_a_low_window_and_fills_the_screen(notebook):
    size = notebook.page.viewport_size
    notebook.page.set_viewport_size({"width": 1366, "height": 650})
    try:
        viewer = notebook.show("wb.run(mlp(), backward=True)")
        viewer.evaluate("(root) => root.scrollIntoView()")
        for part in (".wb-controls", ".wb-sentence", ".wb-timeline"):
            expect(viewer.locator(part)).to_be_in_viewport(ratio=1)
        click_button(viewer, "Full screen")
        notebook.page.wait_for_function("document.fullscreenElement?.clientHeight === innerHeight")
        notebook.page.wait_for_function("document.querySelector('.wb-surface > g').getScreenCTM().a >= 1.2")
        assert smallest_text(viewer) > 11
        click_button(viewer, "Full screen")
        notebook.page.wait_for_function("!document.fullscreenElement")
    finally:
        notebook.page.set_viewport_size(size)


def test_the_dot_stops_both_passes_wherever_it_was_set(notebook):
    viewer = notebook.show("debugger = wb.debug(diamond(), backward=True); debugger.resume(); debugger")
    node(viewer, "b").locator(".wb-dot").click()
    expect(node(viewer, "b")).to_have_attribute("data-breakpoint", "")
    press(viewer, "Home", "c")
    notebook.expect_python("debugger.next_node", "b")
    press(viewer, "c")
    notebook.expect_python("debugger.next_node", "b.grad")
    press(viewer, "b")
    notebook.expect_python("len(debugger.breakpoints)", "0")


def test_whole_numbers_and_truth_values_are_written_as_they_are(exported):
    b = wb.Builder()
    doubled = b.Add(x := b.input("x", (), "int64"), x, name="doubled")
    viewer = exported(wb.run(b.build(b.Greater(doubled, x, name="larger")), 1234567))
    expect(edge(viewer, "doubled").locator(".wb-value")).to_have_text("2469134")
    expect(edge(viewer, "larger").locator(".wb-value")).to_have_text("True")
