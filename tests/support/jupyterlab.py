"""Real JupyterLab in Chromium, for the browser tests and the pictures in the docs."""

import atexit
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import tomllib
import urllib.request
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

REPOSITORY = Path(__file__).parents[2]
PRELUDE = "import numpy as np, workbench as wb\nfrom tests.support.examples import *\n"
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_PATIENCE_SECONDS = 90
_KERNEL = "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel"

expect.set_options(timeout=30_000)


def chromium_path():
    return shutil.which("chromium") or shutil.which("chromium-browser")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def isolated_environment(folder):
    """Keeps Jupyter away from the settings of whoever runs the tests."""
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    return {**os.environ, **{name: str(folder / f".{name.lower()}") for name in names}}


def checkout_environment(folder):
    """With what a wheel of this checkout puts under share/jupyter. An editable install has a copy, which may be old."""
    prefix = folder / ".prefix"
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    for source, target in project["tool"]["hatch"]["build"]["targets"]["wheel"]["shared-data"].items():
        shutil.copytree(REPOSITORY / source, prefix / target, dirs_exist_ok=True)
    paths = {"JUPYTER_PATH": str(prefix / "share/jupyter"), "PYTHONPATH": str(REPOSITORY)}
    return isolated_environment(folder) | paths


def write_notebook(path, sources):
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    cells = list(map(nbformat.v4.new_code_cell, sources))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


def server_options(port, token):
    return [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        f"--IdentityProvider.token={token}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]


@contextmanager
def serving(command, folder, environment):
    """Starts a command that takes JupyterLab's options, and yields its address and token once it answers."""
    port, token = free_port(), secrets.token_hex()
    with (folder / ".server.log").open("w") as log:
        server = subprocess.Popen(
            [*command, *server_options(port, token)], cwd=folder, env=environment, stdout=log, stderr=log
        )
        try:
            address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _PATIENCE_SECONDS
            while not _answers(address):
                assert server.poll() is None and time.monotonic() < deadline, (folder / ".server.log").read_text()
                time.sleep(0.2)
            yield address, token
        finally:
            server.terminate()
            server.wait()


def _answers(address):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/api", timeout=5):
            return True
    except OSError:
        return False


@cache
def _playwright():
    """A process can have only one, and a lab may be open while another browser starts."""
    playwright = sync_playwright().start()
    atexit.register(playwright.stop)
    return playwright


def chromium():
    """For a `with` block."""
    return closing(_playwright().chromium.launch(executable_path=chromium_path(), args=_QUIET))


@contextmanager
def jupyterlab(folder, scale=1):
    environment = checkout_environment(folder)
    settings = Path(environment["JUPYTER_CONFIG_DIR"], "lab/user-settings/@jupyterlab/apputils-extension")
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text(json.dumps({"fetchNews": "false"}))
    with serving([sys.executable, "-m", "jupyterlab"], folder, environment) as (address, token), chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 860}, device_scale_factor=scale)
        page.goto(f"{address}/lab?token={token}")
        yield Lab(page, folder)


class Lab:
    """One page and one notebook, which a test fills with cells."""

    def __init__(self, page, folder):
        self.page = page
        self.folder = folder
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error.stack or str(error)))
        self._wait_until_started()

    def reload(self):
        name = self.page.evaluate("jupyterapp.shell.currentWidget.context.path")
        self.command("docmanager:save")
        self.page.reload()
        self._wait_until_started()
        self.open(name)

    def restart_kernel(self):
        self.page.evaluate("async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel() }")
        self.wait_until_idle()

    def _wait_until_started(self):
        self.page.wait_for_function("window.jupyterapp !== undefined", timeout=_PATIENCE_SECONDS * 1000)
        self.page.evaluate("jupyterapp.restored")
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def command(self, name, arguments=None):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments or {}]
        )

    def open(self, name):
        self.command("docmanager:open", {"path": name})
        self.wait_until_idle()

    def new_notebook(self, name="test.ipynb"):
        write_notebook(self.folder / name, [])
        self.open(name)

    def close_notebook(self):
        """Ends its kernel too."""
        self.page.evaluate("""async () => {
            const notebook = jupyterapp.shell.currentWidget;
            await notebook.sessionContext.shutdown();
            notebook.dispose();
        }""")

    def wait_until_idle(self):
        idle = f"{_KERNEL}?.connectionStatus === 'connected' && {_KERNEL}.status === 'idle'"
        self.page.wait_for_function(idle, timeout=_PATIENCE_SECONDS * 1000)

    def show(self, code):
        """Replaces the notebook with one cell, runs it, and returns its viewer."""
        self._set_cells([PRELUDE + code])
        self.page.evaluate("jupyterapp.shell.currentWidget.content.widgets[0].inputHidden = true")
        self.command("notebook:run-all-cells")
        expect(self.page.locator(".jp-Notebook:visible .jp-OutputArea-output").first).to_be_attached()
        errors = self.page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts()
        assert not any("Traceback" in text for text in errors), errors
        viewer = self.page.locator(".jp-Notebook:visible [data-workbench-ready]").first
        expect(viewer).to_be_visible()
        return viewer

    def python(self, code):
        """Runs code in the notebook's kernel, and returns what it prints."""
        script = """async (code) => {
            const future = jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({code});
            let text = "";
            future.onIOPub = ({content}) => { text += content.text ?? content.traceback?.join("\\n") ?? "" };
            await future.done;
            return text.trim();
        }"""
        return self.page.evaluate(script, code)

    @contextmanager
    def busy(self, code):
        """Starts code in the kernel, and interrupts it on leaving."""
        self.page.evaluate(f"(code) => {{ {_KERNEL}.requestExecute({{code, stop_on_error: false}}) }}", code)
        self.page.wait_for_function(f"{_KERNEL}.status === 'busy'")
        try:
            yield
        finally:
            self.interrupt()

    def interrupt(self):
        self.page.evaluate(f"{_KERNEL}.interrupt()")
        self.wait_until_idle()

    def expect_python(self, expression, expected):
        """Waits for it, since what the page tells the kernel takes a moment to arrive."""
        deadline = time.monotonic() + 20
        while (printed := self.python(f"print({expression})")) != expected and time.monotonic() < deadline:
            time.sleep(0.1)
        assert printed == expected

    def set_theme(self, name):
        self.command("apputils:change-theme", {"theme": f"JupyterLab {name}"})
        self.page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def _set_cells(self, sources):
        script = """(sources) => {
            const {sharedModel} = jupyterapp.shell.currentWidget.content.model;
            const old = sharedModel.cells.length;
            const cell = (source) => ({cell_type: "code", source, metadata: {trusted: true}});
            sharedModel.insertCells(old, sources.map(cell));
            sharedModel.deleteCellRange(0, old);
        }"""
        self.page.evaluate(script, sources)
