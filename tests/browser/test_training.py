from playwright.sync_api import expect

from tests.support.jupyterlab import PRELUDE

PICTURES = ".jp-OutputArea-output img"
TRAINING = """
import pathlib, time
from tests.support.training import regression

graph, data = regression()

def batch(step):
    time.sleep(0 if pathlib.Path("seen").exists() else 0.1)
    return data

history = wb.train(graph, batch, 600, keep=[0, -1])
"""


def run_cell(lab, code):
    lab._set_cells([PRELUDE + code])
    lab.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")


def test_the_plot_follows_the_training_in_place(notebook):
    run_cell(notebook, TRAINING)
    picture, outputs = notebook.page.locator(PICTURES), notebook.page.locator(".jp-OutputArea")
    expect(picture).not_to_have_attribute("src", picture.get_attribute("src"))
    expect(outputs).not_to_contain_text("600/600")
    (notebook.folder / "seen").touch()
    expect(outputs).to_contain_text("600/600")
    notebook.wait_until_idle()
    expect(picture).to_have_count(1)


def test_a_figure_that_ends_a_cell_appears_once(notebook):
    code = "from tests.support.training import regression\n"
    run_cell(notebook, code + "wb.plot.heatmap(wb.train(*regression(), 2, keep=[0, 1], progress=False), 'w')")
    expect(notebook.page.locator(PICTURES).first).to_be_visible()
    notebook.wait_until_idle()
    assert notebook.page.locator(PICTURES).count() == 1
