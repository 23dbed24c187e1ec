"""A saved notebook plays without its kernel, in JupyterLab and as nbconvert's HTML."""

import subprocess
import sys

import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.examples import AWKWARD_NAMES
from tests.support.jupyterlab import PRELUDE, checkout_environment, write_notebook
from tests.support.viewer import attribute_of_all, expect_cursor, expect_states, expect_values, node, open_tab, press
from workbench.views.jupyter.saved import MIME_TYPE

CELLS = [
    PRELUDE + "import ipywidgets\nwb.run(diamond(), [1, 2])",
    "wb.show(wb.run(awkwardly_named()), height=400)",
    "ipywidgets.VBox([ipywidgets.IntSlider(), wb.show(wb.run(diamond()), height=330)])",
    "wb.run(residual_blocks(2004))",
]


def nbconvert(folder, *arguments):
    command = [sys.executable, "-m", "nbconvert", *arguments]
    subprocess.run(command, cwd=folder, env=checkout_environment(folder), check=True, capture_output=True)


@pytest.fixture(scope="module")
def executed(tmp_path_factory):
    """As someone else would send it: not trusted, and with the state of its widgets."""
    folder = tmp_path_factory.mktemp("executed")
    write_notebook(folder / "sent.ipynb", CELLS)
    nbconvert(folder, "--execute", "--inplace", "sent.ipynb")
    return folder / "sent.ipynb"


def expect_to_play_without_values(viewer):
    expect_cursor(viewer, 5)
    press(viewer, "Home", "ArrowRight")
    expect_states(viewer, a="done", b="ready", add="waiting")
    open_tab(viewer, "Counters")
    expect(viewer.locator(".wb-panel")).to_contain_text("2:1")
    node(viewer, "a").click()
    expect(viewer.locator(".wb-panel")).to_contain_text("Run the cell")


def expect_all_cells(page):
    outputs = page.locator(".wb-saved")
    expect(outputs).to_have_count(len(CELLS))
    bare, shown, boxed, large = outputs.all()
    expect(bare).to_contain_text("Run the cell to see values")
    expect_to_play_without_values(bare.locator("[data-workbench-ready]"))
    shown.scroll_into_view_if_needed()
    expect(shown.locator("[data-node]")).to_have_count(len(AWKWARD_NAMES))
    assert attribute_of_all(shown.locator("[data-node]"), "data-node") == AWKWARD_NAMES
    boxed.scroll_into_view_if_needed()
    expect_cursor(boxed.locator("[data-workbench-ready]"), 5)
    large.scroll_into_view_if_needed()
    expect(large).to_contain_text("Saved as a picture")
    assert large.locator("img").evaluate("async (image) => { await image.decode(); return image.naturalHeight }") > 300
    expect(page.get_by_text("Error displaying widget")).to_have_count(0)


def test_it_is_live_after_a_reload_plays_after_a_restart_and_is_live_once_run(notebook):
    notebook.new_notebook("restarted.ipynb")
    notebook.show("wb.run(diamond(), [1, 2])")
    viewer = notebook.page.locator(".jp-Notebook:visible [data-workbench-ready]")
    saved = notebook.page.locator(".wb-saved:visible")
    notebook.reload()
    expect(viewer).to_be_visible()
    expect(saved).to_have_count(0)
    node(viewer, "a").click()
    expect_values(viewer, "value", ["1", "2"])

    notebook.restart_kernel()
    expect_to_play_without_values(viewer)
    notebook.reload()
    expect(saved).to_contain_text("Run the cell to see values")
    expect_to_play_without_values(viewer)

    notebook.command("notebook:run-all-cells")
    expect(saved).to_have_count(0)
    node(viewer, "a").click()
    expect_values(viewer, "value", ["1", "2"])
    notebook.close_notebook()


def test_a_scan_and_an_interact_ask_for_their_cell_to_be_run(notebook):
    notebook.new_notebook("controls.ipynb")
    notebook.show("""
import ipywidgets
ipywidgets.interact(lambda x=1: wb.run(diamond(), [x, 2]))
wb.scan(diamond(), [np.float32([1, 2]), np.float32([3, 4])])""")
    notebook.wait_until_idle()
    summary = notebook.python("print(repr(_).splitlines()[0])")
    notebook.restart_kernel()
    notebook.reload()
    saved = notebook.page.locator(".wb-saved:visible")
    expect(saved).to_contain_text(["Run the cell", summary])
    expect(notebook.page.get_by_text("Error displaying widget")).to_have_count(0)
    notebook.close_notebook()


def test_a_debugger_is_saved_as_far_as_it_has_come(notebook):
    notebook.new_notebook("debugged.ipynb")
    notebook.show("dbg = wb.debug(diamond(), [1, 2]); dbg")
    viewer = notebook.page.locator(".jp-Notebook:visible [data-workbench-ready]")
    notebook.python("dbg.set_value('x', [3, 4]); dbg.seek(4); dbg.step_back()")
    expect_cursor(viewer, 3)
    element = viewer.element_handle()
    notebook.page.wait_for_function("(viewer) => viewer.progress?.cursor === 3", arg=element)
    notebook.command("docmanager:save")
    assert element.evaluate("(viewer) => viewer.isConnected")
    notebook.restart_kernel()
    notebook.reload()
    expect(notebook.page.locator(".wb-saved:visible")).to_be_visible()
    expect_cursor(viewer, 3)
    press(viewer, "End")
    expect_states(viewer, d="done", add="ready")
    notebook.close_notebook()


def test_a_notebook_that_is_not_trusted_plays_with_no_kernel(notebook, executed):
    (notebook.folder / executed.name).write_bytes(executed.read_bytes())
    without = {"shouldStart": False, "canStart": False}
    notebook.command("docmanager:open", {"path": executed.name, "kernelPreference": without})
    expect_all_cells(notebook.page.locator(".jp-Notebook:visible"))
    assert notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session") is None
    notebook.close_notebook()


@pytest.mark.parametrize("change", [{"version": 0}, {"runs": [{"scene": "damaged"}]}])
def test_what_cannot_be_played_shows_its_picture(notebook, executed, change):
    content = nbformat.read(executed, 4)
    content.cells, content.metadata.widgets = content.cells[:1], {}
    content.cells[0].outputs[0].data[MIME_TYPE].update(change)
    nbformat.write(content, notebook.folder / "other.ipynb")
    notebook.open("other.ipynb")
    expect(notebook.page.locator(".wb-saved:visible img")).to_be_visible()
    notebook.close_notebook()


def test_nbconvert_gives_a_page_that_plays_offline_with_the_code_once(lab, executed):
    plain = nbformat.read(executed, 4)
    plain.cells = []
    nbformat.write(plain, executed.with_name("plain.ipynb"))
    nbconvert(executed.parent, "--to", "html", executed.name, "plain.ipynb")
    context, errors = lab.page.context.browser.new_context(offline=True), []

    def requests_of(path):
        page, requests = context.new_page(), set()
        page.on("request", lambda request: requests.add(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())
        if path.stem == "sent":
            expect_all_cells(page)
        return {url for url in requests if not url.startswith("data:")} - {path.as_uri()}

    ours, without = executed.with_suffix(".html"), executed.with_name("plain.html")
    assert requests_of(ours) == requests_of(without)  # nbconvert's own, for MathJax and the like.
    context.close()
    assert errors == []
    assert (ours.read_text().count("{ playSaved }"), without.read_text().count("{ playSaved }")) == (1, 0)
