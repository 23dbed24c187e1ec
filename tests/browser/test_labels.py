"""No label is drawn over another label, a node or a control."""

import ast
import re

import nbformat
import pytest

import workbench as wb
from tests.support.jupyterlab import REPOSITORY
from tests.support.models import minilm_inputs, minilm_path
from tests.support.viewer import expect_nothing_covered, press
from workbench.display import Displayable

LESSONS = sorted((REPOSITORY / "notebooks").glob("0[1-46-8]*.ipynb"))  # The fifth has only plots.


def shown_in(lesson, monkeypatch):
    """What ends its cells, and what they pass to `wb.show`."""
    shown, names, show = [], {"display": lambda *_: None}, wb.show
    monkeypatch.setattr(wb, "show", lambda obj, **options: shown.append(obj) or show(obj, **options))
    for cell in nbformat.read(lesson, 4).cells:
        if cell.cell_type == "code":
            *body, last = ast.parse(re.sub(r"(?m)^%.*", "", cell.source) + "\n").body or [ast.Pass()]
            exec(compile(ast.Module(body if isinstance(last, ast.Expr) else [*body, last], []), "", "exec"), names)
            if isinstance(last, ast.Expr):
                shown.append(eval(compile(ast.Expression(last.value), "", "eval"), names))
            yield from (obj for obj in shown if isinstance(obj, Displayable))
            shown.clear()


def check(viewer, *keys):
    press(viewer, *keys)
    viewer.evaluate("() => new Promise(requestAnimationFrame)")
    expect_nothing_covered(viewer)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
def test_in_the_lessons(lesson, exported, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    checked = 0
    for obj in shown_in(lesson, monkeypatch):
        viewer = exported(obj)
        check(viewer, "End")
        check(viewer, "]", "Home", "ArrowRight", "ArrowRight")
        if (backward := viewer.get_by_label("backward nodes")).count():
            backward.click()
            check(viewer, "End")
        checked += 1
    assert checked


@pytest.mark.models
def test_in_minilm_with_its_groups_closed_and_open(exported):
    viewer = exported(wb.run(wb.load(minilm_path()), minilm_inputs(), backward=True), value_bytes=0)
    viewer.page.set_viewport_size({"width": 2400, "height": 2400})
    viewer.get_by_label("Colour by").select_option("gradient norm")
    for _ in range(5):
        for _ in range(4):
            check(viewer)
            viewer.locator(".wb-surface").dispatch_event("wheel", {"deltaY": 2000})
        labels = viewer.locator(".wb-label")
        assert labels.and_(viewer.locator("[hidden]")).count() <= labels.count() / 10
        press(viewer, "]", "End")
