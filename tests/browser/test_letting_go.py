"""A viewer keeps its run for as long as it can be seen, and no longer."""

import pytest
from playwright.sync_api import expect

from tests.support.viewer import expect_cursor, expect_values, node, press

CELL = """
import weakref
def show(trace):
    runs.append(weakref.ref(trace.recording))
    display(trace)
    return trace
"""
ALIVE = "[run() is not None for run in runs]"
PAST_THE_ROLL_CALL = 3500


@pytest.fixture
def lab_with_runs(notebook):
    """With a notebook of its own, since these tests close it and change its settings."""
    notebook.command("notebook:clear-all-cell-outputs")  # So that the page has no other viewer, also after a reload.
    notebook.command("docmanager:save")
    notebook.new_notebook("letting-go.ipynb")
    notebook.python("runs = []")
    yield notebook
    notebook.close_notebook()


def expect_values_of_x(viewer):
    press(viewer, "Home", "ArrowDown")
    expect_values(viewer, "value", ["1", "2"])


def command_on_first_cell(lab, name):
    lab.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 0")
    lab.command(name)


def test_running_again_and_clearing_let_go_also_after_a_reload(lab_with_runs):
    lab = lab_with_runs
    viewer = lab.show(CELL + "show(wb.run(diamond(), [1, 2]));")
    lab.command("notebook:run-all-cells")
    lab.expect_python(ALIVE, "[False, True]")
    lab.reload()
    expect(viewer).to_be_visible()
    lab.page.wait_for_timeout(PAST_THE_ROLL_CALL)
    expect_values_of_x(viewer)
    lab.command("notebook:clear-all-cell-outputs")
    lab.expect_python(ALIVE, "[False, False]")


def test_a_closed_notebook_keeps_its_viewers(lab_with_runs):
    lab = lab_with_runs
    viewer = lab.show(CELL + "show(wb.run(diamond(), [1, 2]));")
    lab.command("docmanager:save")
    lab.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    lab.page.wait_for_timeout(PAST_THE_ROLL_CALL)
    lab.open("letting-go.ipynb")
    expect_values_of_x(viewer)


def test_a_cell_that_is_moved_or_scrolled_away_keeps_its_run(lab_with_runs):
    lab = lab_with_runs
    viewer = lab.show(CELL + "show(wb.run(diamond(), [1, 2]));")
    lab.page.evaluate("""() => {
        const {content} = jupyterapp.shell.currentWidget;
        content.notebookConfig = {...content.notebookConfig, windowingMode: "full"};
        content.model.sharedModel.insertCells(1, Array(200).fill({cell_type: "code", source: "1"}));
    }""")
    command_on_first_cell(lab, "notebook:move-cell-down")
    lab.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 200")
    lab.page.evaluate("jupyterapp.shell.currentWidget.content.scrollToItem(200)")
    expect(viewer).not_to_be_in_viewport()
    lab.page.wait_for_timeout(PAST_THE_ROLL_CALL)
    lab.page.evaluate("jupyterapp.shell.currentWidget.content.scrollToItem(1)")
    expect_values_of_x(viewer)


@pytest.mark.parametrize("is_in_a_variable", [False, True])
def test_a_deleted_cell_lets_go_and_comes_back_without_an_error(lab_with_runs, is_in_a_variable):
    lab = lab_with_runs
    viewer = lab.show(CELL + f"{'kept = ' if is_in_a_variable else ''}show(wb.run(diamond(), [1, 2]));")
    command_on_first_cell(lab, "notebook:delete-cell")
    lab.page.wait_for_timeout(PAST_THE_ROLL_CALL)
    lab.expect_python(ALIVE, f"[{is_in_a_variable}]")
    lab.command("notebook:undo-cell-action")
    if is_in_a_variable:
        expect_values_of_x(viewer)
    else:
        press(viewer, "Home", "ArrowRight")
        expect_cursor(viewer, 1)
        node(viewer, "a").click()
        expect(viewer).to_contain_text("Run the cell again")
