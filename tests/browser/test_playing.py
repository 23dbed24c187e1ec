import re

import numpy as np
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.support.viewer import (
    attribute_of_all,
    click_button,
    edge,
    expect_cursor,
    expect_states,
    expect_values,
    node,
    open_tab,
    press,
)

RELU_SQRT_RELU = "view = wb.show(wb.run(without_its_source(), {'source': ONE_TO_FIFTY}, backward=True)); view"


def test_forward_and_backward_play_with_their_counters_and_gradients(notebook):
    viewer = notebook.show(RELU_SQRT_RELU)
    press(viewer, "Home")
    expect_cursor(viewer, 0)
    expect_states(viewer, relu0="ready", sqrt0="waiting", relu1="waiting")
    expect(edge(viewer, "relu0")).to_contain_text("C 0 + R 50 > P 0")

    press(viewer, "ArrowRight")
    expect_states(viewer, relu0="done", sqrt0="ready", relu1="waiting")
    expect(edge(viewer, "relu0")).to_contain_text("C 0 + R 50 ≤ P 50")
    expect(viewer.locator('[data-port="sqrt0:0"]')).to_have_text("relu00:0+50:1≤50:1")
    expect(viewer.locator(".wb-sentence")).to_contain_text('Relu "relu0"')

    viewer.get_by_label("Speed").select_option("4")
    click_button(viewer, "Play")
    expect(viewer).to_have_attribute("data-phase", "backward")
    expect(viewer).not_to_have_attribute("data-playing", "")
    expect_cursor(viewer, 7)
    expect(edge(viewer, "source")).to_contain_text("|g| 1.06")  # √(Σ 1/4k) for k up to 50.

    node(viewer, "relu0").click()
    expect_values(viewer, "gradient", ["0.5", "0.35355", "0.28868", "0.25"])
    click_button(viewer, "value")
    expect_values(viewer, "value", ["1", "2", "3", "4"])
    notebook.expect_python("view.cursor, view.selection", "7 relu0")


def test_a_token_travels_unless_motion_is_reduced(notebook):
    viewer = notebook.show(RELU_SQRT_RELU)
    tokens_after_a_step = """async (root) => {
        for (const key of ["Home", "ArrowRight"]) root.dispatchEvent(new KeyboardEvent("keydown", { key }));
        return root.querySelectorAll(".wb-token").length;
    }"""
    try:
        notebook.page.emulate_media(reduced_motion="reduce")
        assert viewer.evaluate(tokens_after_a_step) == 0
    finally:
        notebook.page.emulate_media(reduced_motion="no-preference")
    assert viewer.evaluate(tokens_after_a_step) > 0


def test_the_log_and_the_timeline_seek(notebook):
    viewer = notebook.show(RELU_SQRT_RELU)
    open_tab(viewer, "Log")
    press(viewer, "Home")
    viewer.locator('[data-step="2"]').first.click()
    expect_cursor(viewer, 2)
    expect(node(viewer, "sqrt0")).to_have_attribute("data-selected", "")
    track = viewer.locator('[data-track="backward"]')
    track.click(position={"x": track.bounding_box()["width"] - 3, "y": 5})
    expect_cursor(viewer, 7)


def test_it_plays_while_the_kernel_is_busy(notebook):
    viewer = notebook.show(RELU_SQRT_RELU)
    with notebook.busy("import time; time.sleep(60)"):
        press(viewer, "Home", "ArrowRight", "ArrowRight")
        expect_states(viewer, sqrt0="done", relu1="ready")


def test_axis_names_play_down_and_then_up(notebook):
    viewer = notebook.show("""
b = wb.Builder()
named, plain = b.input("named", (2, 3), axes=("N", "C")), b.input("plain", (2, 3))
b.build(b.Add(b.Relu(named, name="relu"), b.Neg(plain, name="neg"), name="add"))""")
    press(viewer, "Home")
    first_named = {}
    for wave in range(12):
        for tensor in ("named", "relu", "add", "neg", "plain"):
            if "N" in edge(viewer, tensor).locator(".wb-shape").text_content():
                first_named.setdefault(tensor, wave)
        press(viewer, "ArrowRight")
    assert list(first_named) == ["named", "relu", "add", "neg", "plain"]
    assert len(set(first_named.values())) == 5


def test_the_path_of_a_wrong_size_is_lit(notebook):
    viewer = notebook.show("wb.run(conv_then_fc(), np.ones((1, 3, 18, 18)))")
    expect(viewer.locator(".wb-banner")).to_contain_text("1×256 cannot multiply 196×10")
    expect_states(viewer, fc="failed", aside="done")
    assert attribute_of_all(viewer.locator(".wb-edge[data-lit]"), "data-tensor") == ["x", "conv", "flat"]


def test_it_opens_on_the_node_that_made_the_nan(notebook):
    viewer = notebook.show("""wb.run(from_text("a = Neg(x) r = Sqrt(a) y = Tanh(r)"), [-1, 4])""")
    expect(viewer.locator("[data-node][data-selected]")).to_contain_text("Sqrt")
    expect_values(viewer, "value", ["1", "NaN"])
    assert {"r", "y"} <= set(attribute_of_all(viewer.locator(".wb-edge[data-lit]"), "data-tensor"))


def test_the_gradient_panel_fills_in_and_the_graph_takes_its_colours(notebook):
    viewer = notebook.show("trace = wb.run(mlp(), backward=True); view = wb.show(trace); view")
    open_tab(viewer, "Gradients")
    notebook.python("view.cursor = len(trace.order())")
    first_layer = viewer.locator('[data-gradient="fc1"]')
    expect(first_layer).to_have_attribute("data-future", "")
    press(viewer, "End")
    expect(first_layer).not_to_have_attribute("data-future", "")
    norm = float(notebook.python("print(np.linalg.norm(trace.grad('fc1')))"))
    assert float(first_layer.locator("> span").last.inner_text()) == pytest.approx(norm, rel=5e-3)

    viewer.get_by_label("Colour by").select_option("gradient norm")
    expect(node(viewer, "fc1")).to_have_attribute("data-painted", "yes")
    expect(viewer.locator(".wb-legend")).to_be_visible()
    note = node(viewer, "fc1").locator(".wb-note").text_content()
    assert float(note.removeprefix("|g| ")) == pytest.approx(norm, rel=5e-3)


def test_the_gradient_of_a_slice_travels_back_on_its_own_edge(notebook):
    viewer = notebook.show("""
b = wb.Builder()
x = b.input("x", (2,))
wb.run(b.build(x[0:1] * 3 + x[1:2] * 4), backward=True)""")
    expect(viewer.locator('[data-input="x"]')).to_contain_text("d(x) = [3, 4]")
    assert sorted(edge(viewer, "x").locator(".wb-shape").all_text_contents()) == ["part [3]", "part [4]"]


def test_an_edge_carries_the_sum_of_all_that_its_reader_hands_back(exported):
    b = wb.Builder()
    x = b.input("x", (1,))
    viewer = exported(wb.run(b.build(x * x), [3], backward=True))
    expect(edge(viewer, "x").locator(".wb-shape")).to_have_text("grad [6]")

    b = wb.Builder()
    x = b.input("x", (16,))
    viewer = exported(wb.run(b.build(x * x), np.full(16, 3, "float32"), backward=True))
    expect(edge(viewer, "x").locator(".wb-shape")).to_have_text("|g| 24")

    b = wb.Builder()
    state = b.memorize(np.ones(1, "float32"), steps=3)
    state.update(power := b.input("x", (1,)) * state.feedback)
    viewer = exported(wb.run(b.build(b.stack(power, count=3)), [-2], backward=True))
    expect(edge(viewer, "x").locator(".wb-shape")).to_have_text("grad [9]")  # 1 + 2x + 3x².
    press(viewer, "ArrowLeft", "ArrowLeft")
    expect(edge(viewer, "x").locator(".wb-shape")).to_have_text("part [2]")  # Of iteration 1: x · (1 + x).


def test_the_gradient_of_a_sequence_is_not_shown_as_nan(exported):
    b = wb.Builder()
    items = b.SequenceConstruct(b.input("x", (2,)), name="items")
    viewer = exported(wb.run(b.build(b.SequenceAt(items, np.int64(0))), [3, 4], backward=True))
    expect(edge(viewer, "x")).to_contain_text("grad [1, 1]")
    expect(edge(viewer, "items")).not_to_contain_text("NaN")


def test_the_backward_nodes_can_be_drawn_with_their_sum(notebook):
    viewer = notebook.show("wb.run(diamond(), backward=True)")
    viewer.get_by_label("backward nodes").check()
    expect(viewer.locator('[data-family="gradient"]').filter(has_text=re.compile("Sum"))).to_have_count(1)


def test_a_loop_s_values_are_read_per_iteration(notebook):
    viewer = notebook.show("wb.run(running_sum(), LOOP_INPUTS)")
    node(viewer, "add").click()
    expect_values(viewer, "value", ["9", "12"])
    viewer.get_by_label("iteration").fill("1")
    expect_values(viewer, "value", ["4", "6"])


def test_the_schedule_shows_slack_and_marks_the_critical_path(notebook):
    viewer = notebook.show("wb.run(diamond())")
    open_tab(viewer, "Schedule")
    expect(viewer.locator('[data-slot="d"]')).to_have_attribute("title", "early 2, late 3, slack 1")
    expect(node(viewer, "d")).to_have_attribute("data-dimmed", "")
    viewer.locator('[data-slot="b"]').click()
    expect(node(viewer, "b")).to_have_attribute("data-selected", "")
