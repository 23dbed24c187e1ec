"""The JupyterLab extension, used as a person would use it."""

import json
import time
from urllib.parse import quote, urljoin

import numpy as np
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.support.examples import diamond, from_text, relu_sqrt_relu
from tests.support.jupyterlab import Lab
from tests.support.viewer import node, open_tab, press

ODD_FOLDER = "it's $HOME"
ODD_NAME = """a "b" '); 1÷0 #% $x {y} <i>模型.onnx"""


def square_root():
    body = "[root] r = Sqrt(x)  [negate] y = Neg(r)"
    return from_text(body, "(float[batch, width] x) => (float[batch, width] y)")


class Tab:
    """The tab in front."""

    def __init__(self, lab):
        self.lab, self.page = lab, lab.page
        self.root = lab.page.locator(".wb-tab:visible")
        self.viewer = self.root.locator("[data-workbench-ready]")
        self.error = self.root.locator(".wb-tab-notice[role=alert]")
        self.progress = self.root.locator(".wb-tab-notice[role=status]:visible")
        self.form = self.root.locator(".wb-tab-form")

    def open(self, path):
        self.lab.command("docmanager:open", {"path": path})

    def field(self, label):
        return self.form.get_by_label(label, exact=True)

    def press(self, label):
        self.root.locator(".wb-tab-form, .wb-tab-notice").get_by_role("button", name=label).click()

    def expect_step(self, step):
        expect(self.viewer).to_have_attribute("data-cursor", str(step))

    def close(self):
        self.page.locator("#jp-main-dock-panel .lm-TabBar-tab.lm-mod-current .lm-TabBar-tabCloseIcon").click()

    def go_to(self, address):
        self.page.goto(urljoin(self.page.url, address))
        self.page.wait_for_function("window.jupyterapp !== undefined")
        self.page.evaluate("jupyterapp.restored")

    def kernels(self):
        return {kernel["id"] for kernel in self.page.request.get(urljoin(self.page.url, "/api/kernels")).json()}

    def wait_until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            self.page.wait_for_timeout(50)


@pytest.fixture
def tab(notebook: Lab):
    """Whatever a test leaves open is closed, and no kernel may stay behind."""
    tab = Tab(notebook)
    before = tab.kernels()
    yield tab
    notebook.page.evaluate(
        """() => {
            for (const widget of [...jupyterapp.shell.widgets("main")]) {
                if (widget.context && widget.context.path !== "test.ipynb") widget.close();
            }
            jupyterapp.shell.collapseLeft();
        }"""
    )
    tab.wait_until(lambda: tab.kernels() == before)
    assert not [error for error in notebook.errors if "nn-workbench" in error]


def test_a_double_click_opens_the_model_and_closing_ends_its_kernel(lab, tab):
    folder = lab.folder / ODD_FOLDER
    folder.mkdir()
    wb.save(diamond(), folder / ODD_NAME)
    (folder / "onnx.py").write_text("raise SystemExit('A file beside the model was imported.')")
    content, before, responses = (folder / ODD_NAME).read_bytes(), tab.kernels(), []
    lab.command("filebrowser:go-to-path", {"path": ODD_FOLDER})

    def note(response):
        responses.append(response)

    lab.page.on("response", note)
    lab.page.locator(".jp-DirListing-item", has_text="模型").dblclick()
    tab.expect_step(5)
    expect(tab.viewer.locator("[data-node=add]")).to_have_attribute("data-state", "done")
    lab.page.keyboard.press("ArrowLeft")
    tab.expect_step(4)

    area, form, viewer = (part.bounding_box() for part in (tab.root, tab.form, tab.viewer))
    assert area["height"] > 700
    assert (viewer["width"], viewer["height"]) == pytest.approx((area["width"], area["height"] - form["height"]), abs=1)

    lab.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    lab.page.remove_listener("response", note)
    about_the_file = [response for response in responses if quote("模型") in response.url]
    assert about_the_file
    assert all(each.request.method == "GET" and each.json()["content"] is None for each in about_the_file)
    assert sorted(path.name for path in folder.iterdir()) == [ODD_NAME, "onnx.py"]
    assert (folder / ODD_NAME).read_bytes() == content

    assert len(tab.kernels() - before) == 1
    tab.close()
    tab.wait_until(lambda: tab.kernels() == before)
    lab.command("filebrowser:go-to-path", {"path": "/"})


def test_the_form_sets_sizes_inputs_and_backward(lab, tab):
    (lab.folder / "form").mkdir()
    wb.save(square_root(), lab.folder / "form/model.onnx")
    inputs = """it's "$x" 值.npz"""
    np.savez(lab.folder / "form" / inputs, x=np.float32([[4, 9, -0.25]]))
    (lab.folder / "form/test_data_set_0").mkdir()
    tab.open("form/model.onnx")
    tab.expect_step(2)
    expect(tab.field("batch")).to_have_attribute("placeholder", "1")

    tab.field("batch").fill("13")
    tab.field("width").fill("17")
    tab.field("Backward").check()
    tab.press("Run")
    expect(tab.viewer).to_have_attribute("data-phase", "backward")
    expect(tab.viewer).to_contain_text(f"P {13 * 17}")
    expect(tab.field("width")).to_have_attribute("placeholder", "17")

    tab.field("Inputs file").fill("absent.npz")
    expect(tab.field("batch")).to_be_disabled()
    tab.field("Inputs file").press("Enter")
    expect(tab.error).to_contain_text('Cannot read "absent.npz": No such file or directory. The viewer still shows')
    expect(tab.viewer).to_contain_text(f"P {13 * 17}")

    offered = tab.form.locator("datalist option")
    expect(offered).to_have_count(2)
    assert [option.get_attribute("value") for option in offered.all()] == [inputs, "test_data_set_0"]
    tab.field("Inputs file").fill(inputs)
    tab.press("Run")
    expect(tab.viewer.locator(".wb-banner")).to_contain_text("0.25")
    expect(tab.error).to_be_hidden()
    expect(tab.field("width")).to_have_attribute("placeholder", "3")


def test_an_address_opens_its_model_and_the_reload_keeps_a_debugger_with_its_kernel(lab, tab):
    wb.save(square_root(), lab.folder / "paused.onnx")
    wb.save(diamond(), lab.folder / "linked model.onnx")
    before = tab.kernels()
    tab.open("paused.onnx")
    tab.expect_step(2)
    tab.field("batch").fill("13")
    tab.press("Debug")
    tab.expect_step(0)
    lab.page.keyboard.press("ArrowRight")
    tab.expect_step(1)
    kernels = tab.kernels()
    assert len(kernels - before) == 1

    # JupyterLab saves its layout a moment after it changes.
    workspace = urljoin(lab.page.url, "/lab/api/workspaces/default")
    tab.wait_until(lambda: '"current": "workbench:paused' in json.dumps(lab.page.request.get(workspace).json()))
    tab.go_to("/lab/tree/linked%20model.onnx")
    tab.expect_step(5)
    tab.close()
    lab.page.locator("#jp-main-dock-panel .lm-TabBar-tab", has_text="paused.onnx").click()
    tab.expect_step(1)
    expect(tab.field("batch")).to_have_value("13")
    tab.viewer.press("ArrowRight")
    tab.expect_step(2)
    tab.wait_until(lambda: tab.kernels() == kernels)


def test_a_bad_file_shows_its_error_and_opens_once_it_is_mended(lab, tab):
    path = lab.folder / "<b>bad.wbtrace"
    wb.run(relu_sqrt_relu(), backward=True).save(path)
    whole = path.read_bytes()
    path.write_bytes(whole[:200])
    tab.open(path.name)
    expect(tab.error).to_contain_text('"<b>bad.wbtrace"')
    expect(tab.error).not_to_contain_text("Error")

    path.write_bytes(whole)
    tab.press("Try again")
    expect(tab.viewer).to_have_attribute("data-phase", "backward")
    expect(tab.error).to_be_hidden()
    expect(tab.form).to_be_hidden()


def test_a_long_run_can_be_stopped_and_a_lost_kernel_is_replaced(lab, tab):
    products = "  ".join(f"p{index} = MatMul(x, x)  s{index} = ReduceMax(p{index})" for index in range(100))
    wb.save(
        from_text(f"{products}  y = Neg(s99)", "(float[size, size] x) => (float[1, 1] y)"), lab.folder / "long.onnx"
    )
    tab.open("long.onnx")
    tab.expect_step(201)
    tab.field("size").fill("2000")
    tab.press("Run")
    expect(tab.progress).to_contain_text("Running, at step")
    tab.press("Stop")
    expect(tab.error).to_contain_text("The run was stopped. The viewer still shows the run before.")
    tab.expect_step(201)
    press(tab.viewer, "ArrowDown")
    expect(tab.viewer.locator(".wb-tensor td").first).to_be_visible()

    lab.page.evaluate("jupyterapp.serviceManager.sessions.stopIfNeeded('long.onnx')")
    expect(tab.error).to_contain_text("The kernel was shut down.")
    expect(tab.viewer).to_have_count(0)
    tab.field("size").fill("2")
    tab.press("Run")
    tab.expect_step(201)


def test_a_model_is_drawn_while_its_first_run_goes_on(lab, tab):
    products = "  ".join(f"p{index} = MatMul(x, x)  s{index} = ReduceMax(p{index})" for index in range(100))
    wb.save(from_text(f"{products}  y = Neg(s99)", "(float[3000, 3000] x) => (float[1, 1] y)"), lab.folder / "big.onnx")
    tab.open("big.onnx")
    tab.expect_step(-1)
    expect(tab.progress).to_contain_text("Running, at step")
    tab.press("Stop")
    expect(tab.error).to_contain_text("The run was stopped.")
    tab.expect_step(-1)


def test_unnamed_axes_have_fields_and_run_keeps_what_was_chosen(lab, tab):
    wb.save(from_text("[root] r = Sqrt(x)  y = Neg(r)", "(float[?, 2, ?] x) => (y)"), lab.folder / "unnamed.onnx")
    tab.open("unnamed.onnx")
    tab.expect_step(2)
    node(tab.viewer, "root").click()
    tab.viewer.get_by_label("Colour by").select_option("memory")
    open_tab(tab.viewer, "Log")
    tab.field("x axis 2").fill("19")
    tab.press("Run")
    expect(tab.viewer).to_contain_text("1×2×19")
    expect(tab.field("x axis 0")).to_have_attribute("placeholder", "1")
    expect(node(tab.viewer, "root")).to_have_attribute("data-selected", "")
    expect(tab.viewer.get_by_label("Colour by")).to_have_value("memory")
    expect(tab.viewer.get_by_role("tab", name="Log")).to_have_attribute("aria-selected", "true")


def test_compare_with_opens_on_the_verdict(lab, tab):
    (folder := lab.folder / "comparing/older").mkdir(parents=True)
    for path, alpha in ((folder.parent / "ours.onnx", 0.5), (folder.parent / "b.onnx", 0.1), (folder / "c.onnx", 0.5)):
        body = f"[leak] h = LeakyRelu<alpha={alpha}>(x)  [out] y = Tanh(h)"
        wb.save(from_text(body, "(float[batch, 4] x) => (float[batch, 4] y)"), path)
    tab.open("comparing/ours.onnx")
    tab.expect_step(2)
    node(tab.viewer, "out").click()
    banner, menu = tab.viewer.locator(".wb-banner"), tab.field("Compare with…")
    expect(menu.locator("option:not([hidden])")).to_have_text(["onnxruntime", "b.onnx", "Another file…"])
    menu.select_option("onnxruntime")
    expect(banner).to_contain_text("onnxruntime")
    expect(banner).to_have_attribute("data-severity", "info")

    tab.field("batch").fill("3")  # The first inputs that are generated are positive, and hide this fault.
    menu.select_option("b.onnx")
    expect(banner).to_have_attribute("data-severity", "error")
    expect(node(tab.viewer, "leak")).to_have_attribute("data-selected", "")
    expect(tab.viewer.get_by_role("tab", name="Compare")).to_have_attribute("aria-selected", "true")
    expect(tab.viewer).to_contain_text("batch=3")

    menu.select_option(label="Another file…")
    lab.page.locator(".jp-Dialog input[type=text]").fill("older/c.onnx")
    lab.page.keyboard.press("Enter")
    expect(banner).to_have_attribute("data-severity", "info")
    tab.press("Run")
    expect(tab.viewer.get_by_role("tab", name="Compare")).to_have_count(0)
    tab.expect_step(2)


def test_a_tab_that_is_closed_while_its_kernel_starts_leaves_none(lab, tab):
    wb.save(diamond(), lab.folder / "brief.onnx")
    before, held = tab.kernels(), []
    sessions = "**/api/sessions?*"
    lab.page.route(sessions, lambda route: held.append(route) if route.request.method == "POST" else route.continue_())
    tab.open("brief.onnx")
    tab.wait_until(lambda: held)
    tab.close()
    expect(tab.root).to_have_count(0)
    with lab.page.expect_response(lambda response: response.request.method == "DELETE"):
        held[0].continue_()
    lab.page.unroute(sessions)
    assert tab.kernels() == before
    # JupyterLab itself throws this when any document is closed at that moment, from a promise that it hands to nobody.
    lab.errors[:] = [error for error in lab.errors if not ("Disposed" in error and "._handleSessionError" in error)]


def test_the_launcher_opens_the_tour_and_keeps_edits(lab, tab):
    copies = lab.folder / "lessons" / ODD_FOLDER / "workbench-notebooks"
    copies.mkdir(parents=True)
    edited = {"cell_type": "markdown", "id": "mine", "metadata": {}, "source": "My own notes"}
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = {"cells": [edited], "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    (copies / "01-tour.ipynb").write_text(json.dumps(notebook))
    before = tab.kernels()
    lab.command("filebrowser:go-to-path", {"path": f"lessons/{ODD_FOLDER}", "dontShowBrowser": True})
    lab.command("launcher:create")
    lab.page.locator(".jp-LauncherCard:visible", has_text="Workbench Tour").click()
    expect(lab.page.locator(".jp-Notebook:visible")).to_contain_text("My own notes")
    lab.wait_until_idle()
    tab.wait_until(lambda: len(tab.kernels() - before) == 1)
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    lab.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    lab.command("filebrowser:go-to-path", {"path": "/", "dontShowBrowser": True})
