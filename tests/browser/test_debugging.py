import pytest
from playwright.sync_api import expect

from tests.support.viewer import click_button, edge, expect_cursor, expect_states, expect_values, node, press


def test_a_breakpoint_is_set_by_clicking_and_continued_to(notebook):
    viewer = notebook.show("dbg = wb.debug(diamond(), [1, 2], backward=True); dbg")
    expect_cursor(viewer, 0)
    node(viewer, "c").locator(".wb-dot").click()
    expect(node(viewer, "c")).to_have_attribute("data-breakpoint", "")
    click_button(viewer, "Continue")
    expect_cursor(viewer, 2)
    expect(viewer.locator(".wb-sentence")).to_contain_text("Stopped at the breakpoint")
    expect_states(viewer, b="done", c="ready", add="waiting")
    notebook.expect_python("dbg.next_node, dbg.trace.order()", "c ['a', 'b']")

    click_button(viewer, "Step back")
    expect_states(viewer, b="ready", c="waiting")
    notebook.expect_python("dbg.trace.order()", "['a']")
    node(viewer, "add").click()
    expect(viewer.locator(".wb-why").first).to_have_text(notebook.python("print(dbg.why('add'))"))

    click_button(viewer, "Run to here")
    expect_cursor(viewer, 2)  # The breakpoint comes first.


def test_the_viewer_follows_python_through_steps_and_an_edit(notebook):
    viewer = notebook.show("dbg = wb.debug(diamond(), [1, 2]); dbg")
    notebook.python("dbg.break_at('add'); dbg.resume()")
    expect_cursor(viewer, 4)
    expect(node(viewer, "add")).to_have_attribute("data-breakpoint", "")
    notebook.python("dbg.set_value('b', [5, 6])")
    expect_states(viewer, b="done", c="ready", d="done")
    press(viewer, "End")
    expect_states(viewer, add="done")
    node(viewer, "c").click()
    expect_values(viewer, "value", ["-5", "-6"])


def test_a_flood_of_moves_from_python_ends_on_the_kernels_step(notebook):
    viewer = notebook.show("dbg = wb.debug(residual_blocks(100)); dbg")
    flood = "import time\nfor count in range(7000): dbg.seek(count % 97)\ntime.sleep(60)"
    with notebook.busy(flood):
        expect_cursor(viewer, 6999 % 97)
    assert notebook.python("for count in range(7000): dbg.seek(count % 89)") == ""  # The server warns in this stream.
    expect_cursor(viewer, 6999 % 89)


@pytest.mark.parametrize("made", ["wb.debug(graph)", "wb.debug(graph); shown.seek(45); shown.seek(0)", "wb.run(graph)"])
def test_a_held_key_loses_no_step(notebook, made):
    viewer = notebook.show(
        f"graph = residual_blocks(100); shown = {made}\nview = wb.show(shown); view.cursor = 0; view"
    )
    viewer.focus()
    for _ in range(90):
        notebook.page.keyboard.down("ArrowRight")
        notebook.page.wait_for_timeout(10)
    notebook.page.keyboard.up("ArrowRight")
    notebook.expect_python("view.cursor", "90")
    expect_cursor(viewer, 90)


@pytest.mark.parametrize("step", [2, 5], ids=["another step", "the step that it had"])
@pytest.mark.parametrize("made", ["wb.run(diamond())", "wb.debug(diamond())"])
def test_a_cursor_from_python_holds_against_earlier_steps_of_the_page(notebook, made, step):
    viewer = notebook.show(f"view = wb.show({made}); view.cursor = 5; view")
    with notebook.busy(f"import time\ntry: time.sleep(60)\nfinally: view.cursor = {step}"):
        press(viewer, "ArrowLeft", "ArrowLeft")
        expect_cursor(viewer, 3)
    expect_cursor(viewer, step)
    assert notebook.python("print(view.cursor)") == str(step)
    press(viewer, "ArrowLeft")
    notebook.expect_python("view.cursor", str(step - 1))


def test_it_stops_after_the_first_nan(notebook):
    viewer = notebook.show("""wb.debug(from_text("a = Neg(x) r = Sqrt(a) y = Tanh(r)"), [-1, 4])""")
    viewer.get_by_label("Add a breakpoint").select_option(label="after the first NaN or Inf")
    expect(viewer.locator(".wb-chip")).to_have_count(1)
    press(viewer, "c")
    expect_cursor(viewer, 2)
    expect_values(viewer, "value", ["1", "NaN"])


def test_a_stall_explains_itself(notebook):
    viewer = notebook.show("wb.debug(without_its_source(), backward=True)")
    banner = viewer.locator(".wb-banner")
    expect(banner).to_contain_text("C 0:0 + R 50:1 > P 0:0")
    expect(banner).to_contain_text('"source"')
    expect_states(viewer, relu0="stalled")
    expect(edge(viewer, "source")).to_have_attribute("data-starved", "")
    expect(node(viewer, "relu1")).to_have_attribute("data-dimmed", "")
    node(viewer, "relu1").click()
    expect(viewer.locator(".wb-why").first).to_contain_text('"relu0"')


def test_an_interrupt_leaves_the_debugger_usable(notebook):
    viewer = notebook.show("""
import pathlib, time
started = pathlib.Path("started")
def slow_once(x):
    if not started.exists():
        started.touch()
        time.sleep(60)
    return x + 1
wb.register("SlowOnce", slow_once)
b = wb.Builder()
dbg = wb.debug(b.build(b.SlowOnce(b.Neg(b.input("x", (2,)), name="neg"), name="slow")), [1, 2]); dbg""")
    click_button(viewer, "Continue")
    while not (notebook.folder / "started").exists():
        expect(viewer.locator(".wb-position")).to_contain_text("running")
    notebook.interrupt()
    expect(viewer.locator(".wb-sentence")).to_have_text("Interrupted.")
    expect_states(viewer, neg="done", slow="ready")
    click_button(viewer, "Continue")
    expect_states(viewer, slow="done")
    notebook.expect_python("dbg.trace.ok, dbg.trace.value('slow')", "True [ 0. -1.]")
