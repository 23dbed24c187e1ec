"""The runs that the lessons ask a student to call, played with Predict and with the answers that their text gives."""

import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.browser.test_labels import LESSONS, shown_in
from tests.support.viewer import expect_cursor, node


@pytest.mark.parametrize(
    ("lesson", "graph", "nodes", "gradients"),
    [
        (0, "hypotenuse", ["square", "total", "root"], ["1", "1/10", "0.1", "0.8"]),
        (3, "neuron", ["product", "guess", "error", "loss"], ["1", "3", "6", "6", "6", "18"]),
    ],
)
def test_a_student_can_call_every_step(lesson, graph, nodes, gradients, exported, monkeypatch):
    runs = (obj for obj in shown_in(LESSONS[lesson], monkeypatch) if isinstance(obj, wb.Trace))
    viewer = exported(next(run for run in runs if run.graph.name == graph))
    viewer.get_by_label("Predict").check()
    for step, answer in enumerate([*nodes, *gradients]):
        expect_cursor(viewer, step)
        if answer in nodes:
            node(viewer, answer).click()
        else:
            viewer.get_by_label("Your gradient").fill(answer)
            viewer.get_by_label("Your gradient").press("Enter")
    expect(viewer.locator(".wb-predict")).to_contain_text("Nothing more fires")
