"""Bodies, edits and orders on the screen."""

import numpy as np
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.support.examples import decoder, from_text
from tests.support.viewer import (
    click_button,
    expect_place,
    expect_queue,
    expect_states,
    expect_values,
    node,
    open_tab,
    press,
    select,
    type_into_cell,
)


def expect_branch(viewer, taken):
    expect(viewer.locator("[data-branch][data-ran]")).to_have_attribute("data-branch", taken)


def choose_iteration(viewer, holder, iteration):
    viewer.get_by_label(f"Iteration of {holder}", exact=True).fill(str(iteration))
    viewer.page.keyboard.press("Enter")


def walk_through_the_decoder(viewer):
    """From [1, 2] it goes to [2, 4], [-4, -8] and [-8, -16]: only iteration 1 takes the then branch."""
    select(viewer, "decode")
    select(viewer, "gate")
    expect_branch(viewer, "else")
    select(viewer, "double")
    click_button(viewer, "value")
    expect_values(viewer, "value", ["-8", "-16"])
    choose_iteration(viewer, "decode", 1)
    expect_branch(viewer, "then")
    expect(viewer.locator(".wb-inspector .wb-scope")).to_have_text("decode › iteration 1")
    expect_values(viewer, "value", ["4", "8"])
    click_button(viewer, "gradient")
    expect_values(viewer, "gradient", ["32", "64"])

    press(viewer, "Escape", "Home", "i", *["ArrowRight"] * 7, "i")
    expect_place(viewer, "decode › iteration 1 › gate › then", 0)
    expect_states(viewer, decode="running", gate="running", flip="ready", square="waiting")
    press(viewer, "o")
    expect_place(viewer, "decode › iteration 1", 4)
    press(viewer, "o", *["ArrowRight"] * 4, "i")
    expect_place(viewer, "decode › iteration 2", 4)  # It counts on from the forward steps, as the log does.
    expect(viewer).to_have_attribute("data-phase", "backward")
    expect_queue(viewer, "new.seed", "ten.zeros")


@pytest.mark.parametrize("shown", ["trace", "wb.open_trace('t.wbtrace')", "debugger"])
def test_bodies_open_in_place_and_are_stepped_through_in_both_passes(notebook, shown):
    viewer = notebook.show(f"""
debugger = wb.debug(decoder(), [1, 2], backward=True); debugger.resume()
trace = debugger.trace; trace.save("t.wbtrace")
view = wb.show({shown}, height=700); view""")
    walk_through_the_decoder(viewer)
    notebook.expect_python("debugger.stack", '[<"decode", iteration 2>]' if shown == "debugger" else "[]")
    notebook.python("view.cursor = 2; view.address = [('decode', 1), 'gate', 'flip']")
    expect(viewer.locator(".wb-inspector .wb-scope")).to_have_text("decode › iteration 1 › gate › then")
    click_button(viewer, "Earlier iteration of decode")
    select(viewer, "total")
    notebook.expect_python(
        "view.address[1:], view.address.scope[1:], view.selection", "('total', -1) ('decode', 0) decode"
    )


def test_an_export_holds_bodies_and_says_which_it_left_out(exported):
    walk_through_the_decoder(exported(wb.run(decoder(), [1, 2], backward=True)))
    viewer = exported(wb.run(decoder(2000), np.zeros(2)))
    select(viewer, "decode")
    choose_iteration(viewer, "decode", 500)
    expect(viewer.locator(".wb-sentence")).to_contain_text("not in this file")
    expect(viewer.get_by_label("Iteration of decode", exact=True)).to_have_value("1999")


@pytest.mark.parametrize("shown", ["trace", "debugger", "export"])
@pytest.mark.parametrize("flip", ["flipped = Sqrt(twice)", "flipped = Gather(twice, n)"])
def test_a_finding_inside_a_body_is_shown_at_the_inner_node(notebook, request, flip, shown):
    if shown == "export":
        viewer = request.getfixturevalue("exported")(wb.run(decoder(flip=flip), [4, -1]))
    else:
        start = f"debugger = wb.debug(decoder(flip={flip!r}), [4, -1]); debugger.resume(); trace = debugger.trace"
        viewer = notebook.show(f"{start}; wb.show({shown}, height=700)")
    click_button(viewer, "Show this finding")
    expect(viewer.locator(".wb-inspector .wb-scope")).to_have_text("decode › iteration 1 › gate › then")
    expect(viewer.locator(".wb-inspector")).to_contain_text("flip")
    if "Sqrt" in flip:
        expect_values(viewer, "value", ["4", "NaN"])


def test_a_node_opens_on_the_output_that_holds_the_nan(exported):
    graph = from_text("""kept, y = Scan(x, x) <num_scan_inputs = 1,
        body = step (float[2] old, float item) => (float[2] new, float z) { new = Identity(old)  z = Log(item) }>""")
    expect_values(exported(wb.run(graph, [1, -1])), "value", ["0", "NaN"])


def test_a_debugger_stops_inside_and_is_edited_there(notebook):
    viewer = notebook.show("dbg = wb.debug(decoder(), [1, 2]); wb.show(dbg, height=700)")
    select(viewer, "decode")
    expect(viewer.get_by_label("Add a breakpoint")).to_contain_text("before every Greater")
    node(viewer, "large").locator(".wb-dot").click()
    expect(node(viewer, "large")).to_have_attribute("data-breakpoint", "")
    press(viewer, "c", "c")
    expect_place(viewer, "decode › iteration 1", 2)
    expect(viewer.locator(".wb-why")).to_have_text(notebook.python("print(dbg.why('large'))"))
    open_tab(viewer, "Counters")
    expect(viewer.locator('[data-port="large:0"]')).to_have_attribute("data-verdict", "met")

    select(viewer, "double")
    expect_values(viewer, "value", ["4", "8"])
    type_into_cell(viewer, "value", 1, "one")
    expect(viewer.locator(".wb-sentence")).to_contain_text('"one" is not a number')
    type_into_cell(viewer, "value", 1, "0.5")
    expect_states(viewer, double="done", total="ready", large="waiting")
    expect_values(viewer, "value", ["4", "0.5"])
    expect(viewer.locator("[data-edited]")).to_have_count(2)  # The node, and the Loop around it.
    press(viewer, "u")
    expect(viewer.locator("[data-edited]")).to_have_count(0)
    click_button(viewer, "Redo")
    open_tab(viewer, "Edits")
    click_button(viewer, 'Remove the breakpoint before "large" inside "decode"')
    click_button(viewer, "Continue")
    expect_states(viewer, square="done")
    notebook.expect_python("dbg.value('last')", "[8. 1.]")

    click_button(viewer, "Show decode › iteration 1 › twice")
    expect_values(viewer, "value", ["4", "0.5"])
    click_button(viewer, "Earlier iteration of decode")
    expect_values(viewer, "value", ["2", "4"])
    click_button(viewer, "Set all to zero")  # In a run that is over, so the debugger goes back there.
    expect_place(viewer, "decode › iteration 0", 1)
    open_tab(viewer, "Edits")
    click_button(viewer, "Remove the edit decode › iteration 0 › twice")
    notebook.expect_python("dbg.resume(), dbg.edits, dbg.value('last')", "None [] [ -8. -16.]")


def test_the_queue_is_that_of_the_engine_and_any_of_it_can_be_fired(notebook):
    viewer = notebook.show("dbg = wb.debug(branches(), order='depth-first'); dbg")
    expect_queue(viewer, "wide0", "wide1", "wide2")
    click_button(viewer, "Fire wide2 now")
    expect_queue(viewer, "narrow2", "wide0", "wide1")
    expect(viewer.locator(".wb-queue")).to_contain_text("it became ready last")
    node(viewer, "wide1").locator(".wb-fire").click()
    notebook.expect_python("dbg.trace.order()", "['wide2', 'wide1']")
    press(viewer, "Home")
    expect(viewer.locator(".wb-queue")).to_contain_text("wide2 was fired out of turn")

    for order in "'critical-path', workers=2", "lambda ready: ready[-1]", "wb.run(branches(), order='memory').order()":
        viewer = notebook.show(f"trace = wb.run(branches(), backward=True, order={order}); trace")
        press(viewer, "Home")
        for queue in notebook.python("for step in range(12): print(*trace.ready(step))").splitlines():
            expect_queue(viewer, *queue.split())
            press(viewer, "ArrowRight")

    viewer = notebook.show("wb.run(branches(), order='wide0 narrow1 wide1'.split())")
    expect_states(viewer, narrow1="stalled")
    expect(viewer.locator('[data-tensor="wide1"][data-starved]')).to_contain_text("C 0 + R 256 > P 0")


def test_the_schedule_has_memory_beside_another_order_and_a_lane_for_each_worker(notebook):
    viewer = notebook.show("wb.debug(branches(), workers=2)")
    open_tab(viewer, "Schedule")
    click_button(viewer, "Play")
    expect(viewer.locator('[data-state="running"]')).to_have_count(2)
    expect(viewer).to_have_attribute("data-playing", "")
    expect_states(viewer, sum="done")
    expect(viewer.locator("[data-worker]")).to_have_count(2)
    expect(viewer.locator('[data-order="own"]')).to_contain_text("3.06 KiB4 ticks")
    viewer.get_by_label("Another order").select_option("memory")
    viewer.get_by_label("Its workers").fill("1")
    viewer.page.keyboard.press("Enter")
    expect(viewer.locator('[data-order="other"]')).to_contain_text("1.19 KiB7 ticks")

    viewer = notebook.show("wb.run(diamond(), workers=2)")
    open_tab(viewer, "Schedule")
    press(viewer, "ArrowLeft")
    expect(viewer.locator('[data-doing="1"]')).to_contain_text('the next node, "add", waits for "c", on worker 0')

    viewer = notebook.show("""
import json
ran = zip("a b d c add".split(), [7, 7, 8, 7, 8], [0, 100, 150, 1000, 1200], [100, 900, 50, 100, 100])
args = {node.name: {"op_name": node.op, "node_index": at} for at, node in enumerate(diamond().nodes)}
events = [dict(cat="Node", name=f"{n}_kernel_time", tid=tid, ts=ts, dur=dur, args=args[n]) for n, tid, ts, dur in ran]
with open("profile.json", "w") as file: json.dump(events, file)
wb.run(diamond(), order="profile.json")""")
    open_tab(viewer, "Schedule")
    press(viewer, "ArrowLeft")
    expect(viewer.locator('[data-doing="0"]')).to_have_text('thread 0 runs "c", for 100 µs.')
    expect(viewer.locator('[data-doing="1"]')).to_contain_text('"add", waits for "c", on thread 0')
