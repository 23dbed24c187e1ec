import pytest
from playwright.sync_api import expect

from tests.support.examples import residual_blocks
from tests.support.viewer import click_button, expect_cursor, node, open_tab, press


def test_groups_open_and_close_and_show_their_progress(notebook):
    viewer = notebook.show("view = wb.show(wb.run(residual_blocks(400, scoped=True))); view")
    stage = viewer.locator('[data-group="/stage0"]')
    notebook.python("view.cursor = 20")
    expect(stage).to_have_attribute("data-state", "ready")
    expect(stage).to_contain_text("40 nodes")
    whole = float(stage.locator(".wb-body").last.get_attribute("width")) - 22
    assert float(stage.locator(".wb-group-progress").get_attribute("width")) == pytest.approx(whole / 2)
    stage.click()
    viewer.locator('[data-group="/stage0/block0"]').click()
    expect(node(viewer, "/stage0/block0/fc")).to_have_attribute("data-state", "done")
    press(viewer, "[", "[")
    expect(stage).to_be_attached()
    expect(viewer.locator("[data-node]")).to_have_count(0)


def test_a_search_opens_the_groups_around_its_match(notebook):
    viewer = notebook.show("wb.run(residual_blocks(400, scoped=True))")
    search = viewer.get_by_role("searchbox")
    search.fill("8x8")
    expect(viewer.locator(".wb-panel")).to_contain_text("100 matches")
    search.fill("stage7 block3 relu")
    search.press("Enter")
    expect(node(viewer, "/stage7/block3/relu")).to_be_in_viewport()


def test_of_a_flat_graph_only_what_is_visible_is_drawn(notebook):
    viewer = notebook.show("wb.run(residual_blocks(2000))")
    press(viewer, "Home")
    expect(node(viewer, "0.fc")).to_be_in_viewport()
    assert viewer.locator("[data-node]").count() < 40
    press(viewer, "End")
    expect(node(viewer, "499.tanh")).to_be_in_viewport()
    expect(node(viewer, "0.fc")).to_have_count(0)
    viewer.locator(".wb-minimap").click()
    expect(node(viewer, "499.tanh")).to_have_count(0)


def test_a_long_run_gets_its_sentences_and_its_log_as_they_are_needed(notebook):
    viewer = notebook.show("view = wb.show(wb.run(residual_blocks(4400))); view")
    sentence = viewer.locator(".wb-sentence")
    expect(sentence).to_contain_text('Tanh "1099.tanh" fired')
    notebook.python("view.cursor = -2000")
    expect(sentence).to_contain_text("Axis names travel")
    notebook.python("view.cursor = 2001")
    expect(sentence).to_contain_text('MatMul "500.fc" fired')
    open_tab(viewer, "Log")
    expect(viewer.locator('.wb-log [data-step="2001"]').filter(has_text="fired")).to_contain_text('"500.fc"')


def test_a_large_graph_is_laid_out_as_one_comes_to_each_part(notebook):
    viewer = notebook.show("view = wb.show(wb.run(residual_blocks(6000))); view")
    expect(node(viewer, "1499.tanh")).to_be_in_viewport()
    expect_cursor(viewer, 6000)
    expect(node(viewer, "1499.tanh")).to_have_attribute("data-state", "done")
    notebook.python("view.selection = '700.relu'")
    expect(node(viewer, "700.relu")).to_be_in_viewport()
    viewer.locator(".wb-surface").hover()
    viewer.focus()
    seen = []
    while len(seen) < 130:  # Through two seams between sections, with no node skipped.
        expect(viewer.locator(".wb-section > rect")).to_have_count(0)
        seen += [name for name in nodes_on_screen(viewer) if name not in seen]
        viewer.locator(".wb-surface").dispatch_event("wheel", {"deltaY": 200})
    order = [each.name for each in residual_blocks(6000).nodes]
    assert seen == order[order.index(seen[0]) :][: len(seen)]
    press(viewer, "Home", "ArrowRight")
    expect(node(viewer, "0.fc")).to_be_in_viewport()
    expect(node(viewer, "0.relu")).to_have_attribute("data-state", "ready")


def nodes_on_screen(viewer):
    return viewer.evaluate("""(root) => {
        const pane = root.querySelector(".wb-pane").getBoundingClientRect();
        return [...root.querySelectorAll("[data-node]")]
            .map((each) => [each.dataset.node, each.getBoundingClientRect()])
            .filter(([, {top, bottom}]) => bottom > pane.top && top < pane.bottom)
            .sort((a, b) => a[1].top - b[1].top).map(([name]) => name);
    }""")


def test_the_groups_of_a_large_graph_are_fetched_when_they_open(notebook):
    viewer = notebook.show("debugger = wb.debug(residual_blocks(2400, scoped=True)); debugger")
    press(viewer, "ArrowRight", "ArrowRight")
    expect_cursor(viewer, 2)
    search = viewer.get_by_role("searchbox")
    search.fill("stage37 block3 relu")
    search.press("Enter")
    expect(node(viewer, "/stage37/block3/relu")).to_be_in_viewport()
    search.press("Escape")
    viewer.page.keyboard.press("b")
    viewer.page.keyboard.press("c")
    expect(node(viewer, "/stage37/block3/relu")).to_have_attribute("data-state", "ready")


def test_a_big_tensor_stays_in_the_kernel_and_is_seen_by_slices(notebook):
    viewer = notebook.show("""
b = wb.Builder()
x = np.arange(3 * 1000 * 1000, dtype=np.float32).reshape(3, 1000, 1000) // 1000**2 + 7
wb.run(b.build(b.Relu(b.input("x", x.shape, axes=("C", "H", "W")), name="relu")), x)""")
    node(viewer, "relu").click()
    first = viewer.locator("[data-showing] td").first
    expect(first).to_have_text("7")
    viewer.locator(".wb-slicer input").fill("2")
    expect(first).to_have_text("9")
    notebook.command("docmanager:save")
    assert (notebook.folder / "test.ipynb").stat().st_size < 50_000


@pytest.mark.models
def test_minilm_opens_and_steps(notebook):
    viewer = notebook.show("""
from tests.support.models import minilm_inputs, minilm_path
trace = wb.run(wb.load(minilm_path()), minilm_inputs(), backward=True)
view = wb.show(trace); view""")
    expect(viewer.locator(".wb-banner")).to_be_hidden()
    press(viewer, "Home", "ArrowRight", "ArrowRight", "ArrowRight")
    expect_cursor(viewer, 3)
    notebook.expect_python("view.cursor", "3")
    expect(viewer.locator(".wb-sentence")).to_contain_text(notebook.python("print(trace.order()[2])"))
    softmax = "/encoder/layer.3/attention/self/Softmax"
    notebook.python(f"view.cursor = trace.order().index({softmax!r}); view.selection = {softmax!r}")
    expect(node(viewer, softmax)).to_have_attribute("data-state", "ready")
    click_button(viewer, "Step")
    expect(node(viewer, softmax)).to_have_attribute("data-state", "done")
    expected = float(notebook.python(f"print(trace.value('{softmax}_output_0').flat[0])"))
    assert float(viewer.locator("[data-showing] td").first.inner_text()) == pytest.approx(expected, rel=1e-3)
