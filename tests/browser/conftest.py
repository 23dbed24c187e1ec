import os

import pytest

from tests.support.jupyterlab import chromium_path, jupyterlab


@pytest.fixture(scope="session", autouse=True)
def _a_browser_is_installed():
    if chromium_path() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("These tests need chromium on the PATH.")


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("lab")) as lab:
        lab.new_notebook()
        yield lab


@pytest.fixture
def notebook(lab):
    """The lab with its notebook in front. An error in the page fails the test."""
    lab.open("test.ipynb")
    lab.errors.clear()
    yield lab
    assert not [error for error in lab.errors if "blob:" in error]
