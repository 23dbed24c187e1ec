"""A ```python block is run, and a ```text block right after it is what it prints. A line of … stands for any lines."""

import inspect
import re

import pytest

import workbench as wb
from tests.support.jupyterlab import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n?```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text("utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(read(page))], ids=lambda page: page.name)
def test_the_examples_run_and_print_what_the_page_says(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "example"}
    for code, expected in EXAMPLE.findall(read(page)):
        exec(compile(code, page.name, "exec"), namespace)
        printed = "".join(f"{line.rstrip()}\n" for line in capsys.readouterr().out.splitlines())
        pattern = "".join("(?:.*\n)*" if line == "…" else re.escape(f"{line}\n") for line in expected.splitlines())
        assert not expected or re.fullmatch(pattern, printed), f"It prints:\n{printed}\nThe page says:\n{expected}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", read(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in read(PAGES[0])] == []


def test_the_reference_has_every_public_name_and_event():
    reference, events = (read(REPOSITORY / "docs" / name) for name in ("reference.md", "events.md"))
    assert [name for name in wb.__all__ if not re.search(rf"`(wb\.)?{name}\b", reference)] == []
    assert [name for name in wb.events.__all__ if not re.search(rf"`{name}\b", events)] == []


@pytest.mark.parametrize("name", wb.__all__)
def test_every_public_name_has_a_docstring(name):
    public = getattr(wb, name)
    members = inspect.getmembers(public, lambda member: inspect.isfunction(member) or isinstance(member, property))
    own = {key: member for key, member in members if not key.startswith("_") and inspect.isclass(public)}
    assert [key for key, member in {name: public, **own}.items() if not inspect.getdoc(member)] == []
