import os

import pytest
from playwright.sync_api import expect

import workbench as wb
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


@pytest.fixture
def exported(lab, tmp_path):
    """Opens an export with the network off. It must ask for nothing, and raise nothing."""
    context = lab.page.context.browser.new_context(offline=True)
    page, requests, errors = context.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    path = tmp_path / "export.html"

    def open_export(subject, **options):
        wb.export_html(subject, path, **options)
        page.goto(path.as_uri())
        expect(page.locator("[data-workbench-ready]")).to_be_visible()
        return page.locator("[data-workbench-ready]")

    yield open_export
    context.close()
    assert {url for url in requests if not url.startswith("data:")} == {path.as_uri()}
    assert errors == []
