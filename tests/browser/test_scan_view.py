import time

from playwright.sync_api import expect

from tests.support.jupyterlab import Lab

MODELS = "from tests.support.scanning import *\n"


def test_a_click_on_a_sample_opens_it_in_the_viewer(notebook: Lab):
    view = notebook.show(MODELS + "scan = wb.scan(two_faults(), [*mixed()[0], '<b>gone</b>.npz'])\nscan")
    page, viewer = notebook.page, notebook.page.locator(".wb[data-workbench-ready]")
    expect(page.locator(".widget-hprogress")).to_be_visible()
    for words in ("13 of 60 samples failed", '9 at Log "log"', "<b>gone</b>.npz"):
        expect(view).to_contain_text(words)
    view.locator("circle[data-position='27']").click()
    expect(viewer).to_contain_text("overflows float32")
    view.locator("button[data-position='3']").click()
    expect(viewer).to_contain_text("logarithm")
    view.locator("button[data-position='60']").click()
    expect(view.get_by_role("status")).to_contain_text("is unreadable")
    expect(viewer).to_have_count(0)


def test_a_scan_is_let_go_with_its_output(notebook: Lab):
    code = "import gc, weakref\nheld = weakref.ref(scan := wb.scan(two_faults(), mixed()[0]))\ndisplay(scan)\ndel scan"
    view = notebook.show(MODELS + code)
    view.locator("button[data-position='3']").click()
    expect(notebook.page.locator(".wb[data-workbench-ready]")).to_be_visible()
    notebook.expect_python("gc.collect() < 0 or held() is None", "False")
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.expect_python("gc.collect() < 0 or held() is None", "True")


def test_workers_take_a_function_from_a_cell_and_an_interrupt_returns_what_is_done(notebook: Lab):
    marker = notebook.folder / "reached"
    code = f"""{MODELS}import itertools, workbench as wb
def reference(inputs):
    if inputs["x"].max() > 100:
        open({str(marker)!r}, "w").close()
    return np.sqrt(inputs["x"])
scan = wb.scan(clipped(1e9), map(sample, itertools.count(1)), reference, workers=2, progress=False)"""
    with notebook.busy(code):
        deadline = time.monotonic() + 120
        while not marker.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
    notebook.expect_python("scan.interrupted, scan.count > 0, scan.failing, scan.inconclusive", "True True [] {}")
