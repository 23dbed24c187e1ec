"""The product as a user gets it: outside the checkout, with no Node and no system Graphviz on the PATH."""

import subprocess
import sys
import zipfile

import pytest
from playwright.sync_api import expect

from tests.support.jupyterlab import REPOSITORY, Lab, chromium, isolated_environment, serving

pytestmark = pytest.mark.models


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def contents(wheel):
    return set(zipfile.ZipFile(wheel).namelist())


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that is tested too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, REPOSITORY)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", [str(REPOSITORY), f"git+{REPOSITORY.as_uri()}"], ids=["folder", "git"])
def test_a_folder_and_a_git_url_give_what_the_wheel_has(source, wheel, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    assert contents(next(tmp_path.glob("*.whl"))) == contents(wheel)
    assert {"workbench/py.typed", "workbench/views/static/viewer.js"} <= contents(wheel)


def test_the_wheel_alone_runs_the_tour(wheel, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", "--no-compile", wheel)
    (folder := tmp_path / "empty").mkdir()
    environment = {**isolated_environment(folder), "PATH": str(tmp_path / "venv/bin"), "PYTHONPATH": ""}
    with (
        serving([tmp_path / "venv/bin/workbench", "lab"], folder, environment) as (address, token),
        chromium() as browser,
    ):
        page = browser.new_page()
        page.goto(f"{address}/lab?token={token}")
        lab = Lab(page, folder)
        lab.open("workbench-notebooks/01-tour.ipynb")
        lab.command("notebook:run-all-cells")
        expect(page.locator("[data-workbench-ready]").first).to_be_attached()
        assert lab.python("print(trace.grad('x')[0, :2], wb.__file__)").startswith(f"[0.5  0.25] {tmp_path}")
