"""Beyond JupyterLab in Chromium: the export in Firefox, and a viewer in Notebook 7."""

import os
import sys

import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.support.firefox import firefox, firefox_path
from tests.support.jupyterlab import PRELUDE, checkout_environment, chromium, serving, write_notebook
from tests.support.viewer import expect_cursor, expect_values, node, press


def test_the_export_plays_in_firefox(tmp_path):
    if firefox_path() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("This test needs firefox-esr on the PATH.")
    b = wb.Builder()
    graph = b.build(b.Neg(b.Sqrt(b.input("x", (2,)), name="root"), name="negate"))
    trace = wb.run(graph, [16, 25], backward=True)
    wb.export_html(trace, tmp_path / "run.html")
    with firefox(tmp_path) as browser:
        browser.open(tmp_path / "run.html")
        browser.expect(f'[data-workbench-ready][data-cursor="{trace.step}"]')
        browser.click('[data-node="root"]')
        browser.expect('[data-showing="gradient"] td', "1")
        browser.press("Home", "ArrowRight")
        browser.expect('[data-node="negate"][data-state="ready"]')
        browser.expect('[data-showing="value"] td', "4")
        browser.press(" ")
        browser.expect(f'[data-cursor="{trace.step}"][data-phase="backward"]')
        assert browser.errors == []


def test_notebook_7_shows_a_viewer_live_and_saved(tmp_path):
    write_notebook(tmp_path / "seven.ipynb", [PRELUDE + "wb.run(diamond(), [1, 2])"])
    command = [sys.executable, "-m", "notebook", "--JupyterNotebookApp.expose_app_in_browser=True"]
    with serving(command, tmp_path, checkout_environment(tmp_path)) as (address, token), chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.goto(f"{address}/notebooks/seven.ipynb?token={token}")
        session = "window.jupyterapp?.shell.currentWidget?.sessionContext"
        page.wait_for_function(f"{session}?.session?.kernel?.status === 'idle'", timeout=90_000)
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        viewer = page.locator("[data-workbench-ready]")
        node(viewer, "a").click()
        press(viewer, "d", "d", "Home", "ArrowRight")  # To the notebook, the first two would delete the cell.
        expect_cursor(viewer, 1)
        expect_values(viewer, "value", ["1", "2"])

        page.evaluate("jupyterapp.commands.execute('docmanager:save')")
        page.evaluate(f"{session}.restartKernel()")
        page.reload()
        expect(page.locator(".wb-saved")).to_contain_text("Run the cell to see values")
        press(viewer, "Home", "ArrowRight")
        expect_cursor(viewer, 1)
        press(viewer, "Shift+Enter")
        expect(page.locator(".wb-saved")).to_have_count(0)
